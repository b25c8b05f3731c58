"""The forward algorithm for a batch of sequences, with the posteriors as its gradient. Needs hmmlearn."""

import inspect
import timeit

import numpy as np
from hmmlearn.hmm import CategoricalHMM

import opwright as ow
from opwright.recipes import hmm_log_likelihood

SYMBOLS = 30


@ow.op
def score(log_start, log_transition, log_symbol, observed):
    """Each sequence's log-likelihood, and the posterior of each state at each step."""
    likelihoods, pullback = ow.vjp(hmm_log_likelihood, log_start, log_transition, log_symbol.T[observed])
    return likelihoods, pullback(1.0)[2]


def banded_model(random, states):
    """A state can move on by three places at most, so most log-transitions are -inf."""
    model = CategoricalHMM(states, n_features=SYMBOLS)
    weights = random.random((states, states)) * ((np.arange(states) - np.arange(states)[:, None]) % states < 4)
    model.startprob_, model.transmat_ = np.eye(states)[0], weights / weights.sum(1, keepdims=True)
    model.emissionprob_ = random.dirichlet(np.ones(SYMBOLS), states)
    return model


def compare(states, sequences, steps):
    random = np.random.default_rng(states)
    model, observed = banded_model(random, states), random.integers(0, SYMBOLS, (steps, sequences))
    with np.errstate(divide="ignore"):
        parameters = [np.log(p) for p in (model.startprob_, model.transmat_, model.emissionprob_)]

    def with_hmmlearn():
        return model.score_samples(observed.T.reshape(-1, 1), [steps] * sequences)

    (likelihoods, posteriors), (total, expected) = score(*parameters, observed), with_hmmlearn()
    np.testing.assert_allclose(likelihoods.sum(), total, rtol=1e-12)
    np.testing.assert_allclose(posteriors.swapaxes(0, 1).reshape(-1, states), expected, atol=1e-11)
    ours, theirs = (
        min(timeit.repeat(f, number=1, repeat=2)) for f in (lambda: score(*parameters, observed), with_hmmlearn)
    )
    print(
        f"{states:3} states: log-likelihood {total:.6f}; Opwright {ours * 1e3:.2f} ms, hmmlearn {theirs * 1e3:.2f} ms"
    )


def main(sequences=32, steps=40, states=(8, 64, 256)):
    print(inspect.getsource(hmm_log_likelihood))
    for count in states:
        compare(count, sequences, steps)


if __name__ == "__main__":
    main()
