"""Fits the bandwidth of a Gaussian kernel density to handwritten digits, by gradient ascent.

The digits are the UCI "Optical Recognition of Handwritten Digits" test set, which scikit-learn bundles.
"""

import math
import timeit

import numpy as np
import scipy.spatial
import scipy.special
from sklearn.datasets import load_digits
from sklearn.neighbors import KernelDensity

import opwright as ow


@ow.op
def held_out_likelihood(log_bandwidth, test, train):
    """The mean log-density of the test points. No array of pairs is ever stored."""
    count, pixels = train.shape
    distances = ((test[:, None, :] - train[None, :, :]) ** 2).sum(-1)
    log_sums = ow.logsumexp(distances * (-0.5 * ow.exp(-2 * log_bandwidth)), axis=1)
    return log_sums.mean() - math.log(count) - pixels * (log_bandwidth + 0.5 * math.log(2 * math.pi))


def with_scipy(log_bandwidth, test, train):
    """The same value, and its derivative worked out by hand."""
    count, pixels = train.shape
    exponents = scipy.spatial.distance.cdist(test, train, "sqeuclidean") * (-0.5 * math.exp(-2 * log_bandwidth))
    log_sums = scipy.special.logsumexp(exponents, axis=1, keepdims=True)
    value = log_sums.mean() - math.log(count) - pixels * (log_bandwidth + 0.5 * math.log(2 * math.pi))
    return value, -2 * (np.exp(exponents - log_sums) * exponents).sum(1).mean() - pixels


def fit(test, train):
    value_and_slope = ow.value_and_grad(held_out_likelihood)
    log_bandwidth = math.log(10)
    for step in range(100):
        value, slope = value_and_slope(log_bandwidth, test, train)
        print(f"step {step:2}: bandwidth {math.exp(log_bandwidth):7.4f}, log-likelihood {value:9.4f}")
        if abs(slope) < 1e-4:
            break
        log_bandwidth += float(slope) / (2 * train.shape[1])  # about the curvature at the maximum
    return log_bandwidth


def main():
    digits = np.random.default_rng(0).permutation(load_digits().data)
    train, test = digits[:1200], digits[1200:]
    arguments = fit(test, train), test, train

    ours = held_out_likelihood(*arguments)
    # With one leaf, scikit-learn sums every term instead of pruning its tree.
    theirs = KernelDensity(bandwidth=math.exp(arguments[0]), leaf_size=len(train)).fit(train).score_samples(test).mean()
    print(f"\nOpwright {ours:.10f}, scikit-learn's KernelDensity {theirs:.10f}")
    np.testing.assert_allclose(ours, theirs, rtol=1e-10)

    for name, function in ("Opwright", ow.value_and_grad(held_out_likelihood)), ("SciPy", with_scipy):
        seconds = min(timeit.repeat(lambda: function(*arguments), number=5, repeat=5)) / 5  # noqa: B023
        print(f"value and gradient with {name}: {seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
