"""Statistical models, written as their formulas are, against statsmodels and scikit-learn."""

import numpy as np
import pytest
import scipy.linalg
from scipy.special import gammaln
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from statsmodels.discrete.discrete_model import NegativeBinomial
from statsmodels.duration.hazard_regression import PHReg

import opwright as ow


def fitted(loss, start, *data):
    """The estimates by Newton's method, and their standard errors."""
    gradient, hessian, estimate = ow.grad(loss), ow.hessian(loss), start
    for _ in range(12):
        estimate = estimate - np.linalg.solve(hessian(estimate, *data), gradient(estimate, *data))
    return estimate, np.sqrt(np.diag(np.linalg.inv(hessian(estimate, *data))))


@ow.op
def negative_binomial_loss(parameters, x, y):
    mean, size = np.exp(x @ parameters[:-1]), 1 / parameters[-1]
    chance = size / (size + mean)
    ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return -np.sum(ways + size * np.log(chance) + y * np.log1p(-chance))


def test_negative_binomial_regression():
    random = np.random.default_rng(0)
    x = np.c_[np.ones(500), random.normal(size=(500, 2))]
    y = random.negative_binomial(2, 2 / (2 + np.exp(x @ [1.0, 0.4, -0.3])))
    expected = NegativeBinomial(y, x).fit(method="newton", disp=False)
    estimate, errors = fitted(negative_binomial_loss, np.array([np.log(y.mean()), 0.2, -0.2, 0.4]), x, y)
    np.testing.assert_allclose(estimate, expected.params, 1e-7)
    np.testing.assert_allclose(errors, expected.bse, 1e-6)
    assert -negative_binomial_loss(estimate, x, y) == pytest.approx(expected.llf, 1e-12)


@ow.op
def cox_loss(beta, x, time, is_event):
    """With Breslow's method for ties: whoever has the same time is still at risk."""
    order = np.argsort(-time)
    risk, time = (x @ beta)[order], time[order]
    at_risk = np.cumsum(np.exp(risk))[np.searchsorted(-time, -time, side="right") - 1]
    return -np.sum((risk - np.log(at_risk))[is_event[order]])


def test_a_cox_model():
    random = np.random.default_rng(1)
    x, is_event = random.normal(size=(400, 3)), random.random(400) < 0.7
    time = np.ceil(20 * random.exponential(np.exp(-x @ [0.5, -0.3, 0.0])))
    expected = PHReg(time, x, is_event, ties="breslow").fit()
    estimate, errors = fitted(cox_loss, np.zeros(3), x, time, is_event)
    np.testing.assert_allclose(estimate, expected.params, 1e-7)
    np.testing.assert_allclose(errors, expected.bse, 1e-7)
    assert -cox_loss(estimate, x, time, is_event) == pytest.approx(expected.llf, 1e-12)


def covariance(logarithms, x):
    variance, lengths, noise = np.exp(logarithms[0]), np.exp(logarithms[1:-1]), np.exp(logarithms[-1])
    distances = (((x[:, None] - x[None]) / lengths) ** 2).sum(-1)
    return variance * np.exp(-distances / 2) + noise * np.eye(len(x))


def evidence_by_cholesky(logarithms, x, y):
    factor = np.linalg.cholesky(covariance(logarithms, x))
    weights = scipy.linalg.cho_solve((factor, True), y)
    return -y @ weights / 2 - np.log(np.diag(factor)).sum() - len(y) / 2 * np.log(2 * np.pi)


def evidence_by_determinant(logarithms, x, y):
    k = covariance(logarithms, x)
    return -(y @ np.linalg.solve(k, y) + np.linalg.slogdet(2 * np.pi * k).logabsdet) / 2


@pytest.mark.parametrize("evidence", [evidence_by_cholesky, evidence_by_determinant])
def test_a_gaussian_process(evidence):
    random = np.random.default_rng(2)
    x = random.uniform(-2, 2, (120, 2))
    y = np.sin(2 * x[:, 0]) * x[:, 1] + random.normal(0, 0.1, 120)
    kernel = kernels.ConstantKernel(1.3) * kernels.RBF([0.7, 1.9]) + kernels.WhiteKernel(0.02)
    model = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x, y)
    expected, slopes = model.log_marginal_likelihood(kernel.theta, eval_gradient=True)
    value, gradient = ow.value_and_grad(evidence)(kernel.theta, x, y)
    assert value == pytest.approx(expected, 1e-11)
    np.testing.assert_allclose(gradient, slopes, 1e-9)
