"""The special functions' bounds in docs/accuracy.md, their values at the edges, and their higher derivatives."""

import json
import math
import os
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
from references import FLOATS, SLOPE_ULP, assert_identical, exactly, floored_error, type_name
from scipy import special
from special_references import SPECIAL, betaln, exact_lgamma, exact_log_ndtr, exact_polygamma, special_sample

import opwright as ow

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="the references need a wide long double"),
]
FULL = bool(os.environ.get("OPWRIGHT_TEST_FULL"))
WIDE = [np.float32, np.float64]
each_wide_float = pytest.mark.parametrize("dtype", WIDE, ids=type_name)
INF, NAN = math.inf, math.nan


def assert_below(errors, bound, *inputs):
    worst = errors.argmax()
    assert errors[worst] <= bound, f"at {[x[worst] for x in inputs]!r}"


def with_slope(op, x):
    return ow.op(lambda x: ow.jvp(op, (x,), (ow.ones_like(x),)))(x)


@pytest.mark.parametrize("dtype", FLOATS if FULL else WIDE, ids=type_name)
@pytest.mark.parametrize("name", SPECIAL)
def test_values_and_slopes(name, dtype):
    """A half type runs the code of float32, and then rounds."""
    reference = SPECIAL[name]
    x = special_sample(name, dtype, (300 if dtype is np.float64 else 30_000) * (20 if FULL else 1))
    value, slope = with_slope(getattr(ow, name), x)
    assert value.dtype == slope.dtype == dtype
    assert_below(reference.errors(value, x), reference.bound(dtype), x)
    assert_below(reference.slope_errors(slope, x), SLOPE_ULP, x)


@each_wide_float
@pytest.mark.parametrize("n", [2, 3, 4, 7, 12, 25, 60, 170] if FULL else [2, 7])
def test_polygamma(n, dtype):
    random = np.random.default_rng(n)
    sizes = np.concatenate([2 ** random.uniform(-6, 8, 150), 2 ** random.uniform(-126, 126, 50)])
    x = np.concatenate([sizes, random.uniform(-30, 0, 100), -0.5 - np.arange(5)]).astype(dtype)
    exact, floor = (np.array([exactly(lambda v: exact_polygamma(n, v), v) for v in at]) for at in (x, 1 + abs(x)))
    errors = floored_error(ow.polygamma(n, x), exact, abs(floor))
    assert_below(errors[x > 0], 4, x[x > 0])
    assert_below(errors, 2 * n + 4, x)
    edges = np.array([-INF, -2, -0.0, 0, INF, NAN], dtype)
    assert_identical(ow.polygamma(n, edges), special.polygamma(n, edges).astype(dtype))


def test_the_order_of_polygamma():
    x = np.array([0.3, 2.0, 40.0])
    assert_identical(ow.polygamma(0, x), ow.digamma(x))
    of_order = ow.op(lambda x, n: ow.polygamma(n, x))
    for n in (1, 2):
        np.testing.assert_allclose(of_order(x, n), special.polygamma(n, x), 1e-14)
    np.testing.assert_allclose(ow.vjp(ow.polygamma, 1, x)[1](np.ones(3))[1], special.polygamma(2, x), 1e-14)
    np.testing.assert_allclose(ow.kernel("polygamma_grad")(1, x, np.ones(3))[1], special.polygamma(2, x), 1e-14)
    with pytest.raises(ValueError, match="polygamma: n is -1; it must be from 0 to 170"):
        ow.polygamma(-1, x)
    for n in (1.5, x, None):
        with pytest.raises(TypeError, match=r"(?s)polygamma: n is .*one integer"):
            ow.polygamma(n, x)


@each_wide_float
def test_betaln(dtype):
    random, count = np.random.default_rng(0), 3000 if FULL else 150
    sizes = [2 ** random.uniform(-reach, reach, (2, count)) for reach in (4, 20, 120)]
    a, b = np.concatenate([*sizes, random.uniform(0, 12, (2, count))], 1).astype(dtype)
    assert_below(floored_error(ow.betaln(a, b), betaln(a, b), np.full(a.shape, 8.0)), 4, a, b)
    grid = np.array([-INF, -3, -2.5, -1, -0.25, 0, 1, 2.5, 3, 1e5, NAN], dtype)
    expected = np.where(np.isnan(grid[:, None] + grid), NAN, special.betaln(grid[:, None], grid))
    np.testing.assert_allclose(ow.betaln(grid[:, None], grid), expected, 1e-5, 1e-5)
    assert ow.betaln(np.array([0.5, 7, INF], dtype), INF).tolist() == [-INF] * 3


@each_wide_float
def test_the_slope_of_betaln_does_not_cancel_for_a_large_operand(dtype):
    a, b = (x.ravel().astype(dtype) for x in np.meshgrid([0.01, 1, 4.5, 30, 1e4, 1e12], [1, 2.5, 100, 1e9]))
    exact = np.array([exactly(lambda a, b: mp.digamma(a) - mp.digamma(a + b), *p) for p in zip(a, b, strict=True)])
    by_a, by_b = ow.vjp(ow.betaln, a, b)[1](np.ones_like(a))[0], ow.vjp(ow.betaln, b, a)[1](np.ones_like(a))[1]
    assert_identical(by_a, by_b)
    assert_below(floored_error(by_a, exact, np.where(a < 5, 1.0, 0)), SLOPE_ULP, a, b)


@each_wide_float
def test_gamma_gives_the_factorials(dtype):
    n = np.arange(1, 32)
    assert_identical(ow.gamma(n.astype(dtype)), np.array([float(math.factorial(k - 1)) for k in n], dtype))
    assert_identical(ow.lgamma(np.array([1, 2], dtype)), np.zeros(2, dtype))


def _sinc(x):
    return mp.sinc(mp.pi * x)


def _ndtri(p):
    return mp.sqrt(2) * mp.erfinv(2 * p - 1)


_AROUND_POLES, _ANYWHERE = [-7.3, -0.4, 0.01, 1, 1.5, 4.9, 60], [-30, -6, -1.2, 0, 1e-5, 0.45, 2.1, 5, 20]
_OFF_ZERO, _INSIDE = [x for x in _ANYWHERE if x], [1e-6, 0.2, 0.5, 0.9]
SMOOTH = {
    "lgamma": (exact_lgamma, _AROUND_POLES),
    "gamma": (mp.gamma, _AROUND_POLES),
    "digamma": (mp.digamma, _AROUND_POLES),
    "erfc": (mp.erfc, _ANYWHERE),
    "erfcx": (lambda x: mp.erfc(x) * mp.exp(x * x), _ANYWHERE[1:]),
    "ndtr": (mp.ncdf, _ANYWHERE),
    "log_ndtr": (exact_log_ndtr, _ANYWHERE),
    "erfinv": (mp.erfinv, [-0.999, -0.3, 0, 0.7]),
    "erfcinv": (lambda y: mp.erfinv(1 - y), [*_INSIDE, 1, 1.9]),
    "ndtri": (_ndtri, _INSIDE),
    "logit": (lambda p: mp.log(p / (1 - p)), _INSIDE),
    "i0": (lambda x: mp.besseli(0, x), _ANYWHERE),
    "i1": (lambda x: mp.besseli(1, x), _ANYWHERE),
    "i0e": (lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), _OFF_ZERO),
    "i1e": (lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), _OFF_ZERO),
    "sinc": (_sinc, _ANYWHERE),
}


def _derivatives(op, count):
    """Of the orders from 2 up, with the two modes in turn."""

    def backward(f):
        return ow.grad(lambda x: f(x).sum())

    def forward(f):
        return lambda x: ow.jvp(f, (x,), (ow.ones_like(x),))[1]

    chain = [backward(op)]
    for order in range(count):
        chain.append((forward if order % 2 else backward)(chain[-1]))
    return ow.op(lambda x: [f(x) for f in chain[1:]])


@pytest.mark.parametrize("name", SPECIAL)
def test_higher_derivatives(name):
    (function, points), count = SMOOTH[name], 5 if FULL else 2
    for order, found in enumerate(_derivatives(getattr(ow, name), count)(np.array(points, np.float64)), 2):
        with mp.workprec(100):
            exact = [float(mp.diff(function, point, order)) for point in points]
        np.testing.assert_allclose(found, exact, rtol=10.0 ** (order - 14), atol=10.0 ** (order - 17), err_msg=order)


def test_second_derivatives_of_betaln():
    point = np.array([2.5, 40.0])
    orders = [[(2, 0), (1, 1)], [(1, 1), (0, 2)]]
    with mp.workprec(100):
        exact = [[float(mp.diff(lambda a, b: mp.log(mp.beta(a, b)), point, n)) for n in row] for row in orders]
    np.testing.assert_allclose(ow.hessian(lambda p: ow.betaln(p[0], p[1]))(point), exact, 1e-13)


def test_the_curvature_of_log_ndtr_does_not_cancel():
    (found,) = _derivatives(ow.log_ndtr, 1)(np.array([-1e30, -3000, -30, 1e30, INF], np.float32))
    np.testing.assert_allclose(found, [-1, -0.99999989, -0.99889623, 0, 0], 3e-7)


@pytest.mark.parametrize("name", SPECIAL)
def test_the_worst_inputs_of_the_sweep(name):
    measured = json.loads((Path(__file__).parents[1] / "docs" / "accuracy.json").read_text())[name]
    for dtype, kinds in (np.float32, ("every float32", "float32")), (np.float64, ("float64",)):
        at = [x for kind in kinds for x in measured[kind]["at"]] + measured[f"{type_name(dtype)} slope"]["at"]
        x = np.resize(np.array(at, dtype), 100)  # long enough to share the kernel of the test of values
        value, slope = with_slope(getattr(ow, name), x)
        assert_below(SPECIAL[name].errors(value[:3], x[:3]), 4, x)
        assert_below(SPECIAL[name].slope_errors(slope[:3], x[:3]), SLOPE_ULP, x)


def test_inputs_that_other_libraries_get_wrong():
    np.testing.assert_allclose(ow.lgamma(np.float32(1.0000001)), -6.8809458e-8, 2e-7)
    np.testing.assert_allclose(ow.grad(ow.digamma)(np.float32(-30.5)), 9.8373491, 2e-7)
    np.testing.assert_allclose(ow.grad(ow.log_ndtr)(np.float32(-3000)), 3000.0003, 2e-7)
