"""NumPy code means what NumPy says: cases that random calls would seldom find, and the wording of refusals."""

import ml_dtypes
import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats as st
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright.ir.refusals import TraceError

X = np.arange(1.0, 7.0).reshape(2, 3)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (np.linalg.trace, np.arange(8).reshape(2, 2, 2), np.array([3, 11])),
        (np.trace, np.arange(8).reshape(2, 2, 2), np.array([6, 8])),
        (np.linalg.diagonal, np.arange(8).reshape(2, 2, 2), np.array([[0, 3], [4, 7]])),
        (lambda x: x.transpose(-2, -1), X, X),
        (lambda x: np.average(x, weights=np.uint8([2, 3])), np.uint8([200, 100]), np.float64(140)),
        (np.round, np.array([1.4 + 2.6j]), np.array([1 + 3j])),
        (lambda h: np.nan_to_num(h * h), np.float16([300, 3]), np.float16([65504, 9])),
        (lambda x: x**0.5, np.array([-np.inf, 4]), np.array([np.nan, 2])),
        (lambda x: x ** np.int8(2), np.int32([3, -4]), np.int32([9, 16])),
        (lambda x: np.take(x, -2), X, np.float64(5)),
        (lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0), np.array([0, 4.0]), np.array([0, 0.25])),
    ],
)
def test_known_values(function, x, expected):
    assert_array_equal(ow.op(lambda x: function(x))(x), expected, strict=True)


@pytest.mark.parametrize(
    ("function", "start", "advice"),
    [
        (lambda x, n: np.emath.sqrt(-x), "np.lib.scimath.sqrt ", "opwright ops"),
        (lambda x, n: np.frompyfunc(np.exp, 1, 1)(x), "The ufunc exp", "opwright ops"),
        (lambda x, n: np.var(x, mean=x.mean()), "np.var with the parameter mean", "without it"),
        (lambda x, n: np.linalg.eig(x @ x.T), "np.linalg.eig of a real matrix", "use eigh"),
        (lambda x, n: np.roll(x, x.argmax()), "np.roll with a traced array", "Python value"),
        (lambda x, n: x.astype(object), ".astype() with the type object", "float32"),
        (lambda x, n: x.sum(dim=0), ".sum() with the parameter dim", "without it"),
        (lambda x, n: x * 1j < 0, "The operator < of complex numbers", "abs"),
        (lambda x, n: x * np.ma.array(X), "A numpy MaskedArray", "filled"),
        (lambda x, n: np.asarray_chkfinite(x), "np.asarray_chkfinite, which", "use it as it is"),
        (lambda x, n: st.norm.logpdf(x), "st.norm.logpdf, which", "opwright ops"),
        (lambda x, n: scipy.linalg.norm(x, 1), "scipy.linalg.norm, which", "opwright ops"),
        (lambda x, n: scipy.special.diric(x, 3), "scipy.special.diric, which", "ow.external"),
        (lambda x, n: setattr(x, "shape", (6,)), "Assigning to .shape", "reshape"),
        (lambda x, n: np.allclose(x, x) is True, "np.allclose in a function that uses `is`", ".all()"),
        (lambda x, n: x if np.array_equal(x, x) else -x, "A branch on a traced value", "ow.where"),
        (lambda x, n: np.where(x), "np.where(mask), whose shape", "ow.where"),
        (lambda x, n: f"{x.sum():.2f}", "Formatting", "outside"),
        (lambda x, n: np.power(n, -1, out=x * 1, where=x < 0), "np.power of integers with where", "np.where"),
    ],
)
def test_a_refusal_names_the_function(function, start, advice):
    with pytest.raises(TraceError) as caught:
        ow.op(function)(X, 1)
    message, place = str(caught.value).split("\n")
    assert message.startswith(start)
    assert advice in message
    assert __file__ in place


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_the_advice_for_scipy_gives_its_result(name):
    assert_allclose(getattr(ow, name)(X, axis=None), getattr(scipy.special, name)(X), rtol=1e-14)


def test_our_ops_are_methods_and_pytorchs_are_not():
    assert_allclose(ow.op(lambda x: x.exp().logsumexp(1))(X), scipy.special.logsumexp(np.exp(X), 1), rtol=1e-14)
    with pytest.raises(AttributeError, match="unsqueeze"):
        ow.op(lambda x: x.unsqueeze(0))(X)


def test_weights_that_sum_to_zero_raise_as_in_numpy():
    with pytest.raises(ZeroDivisionError):
        ow.op(lambda x, w: np.average(x, weights=w))(X[0], np.array([1.0, -1, 0]))


def test_a_parameter_that_is_a_run_time_number_is_followed():
    def function(x, n, p):
        return np.roll(x, n, n - 1) * np.linspace(0, p, 3) + scipy.special.gammaln(p) + np.full(3, p)

    fused = ow.op(function)
    for numbers in [(1, 2.5), (2, 2.5), (1, 4.0), (1, 2.5)]:
        assert_allclose(fused(X, *numbers), function(X, *numbers), rtol=1e-14)


def test_tracing_makes_no_array_of_the_real_size():
    def function(x):
        big = np.tile(np.take(x[:, None, None] * x[:, None] * x, 9, axis=0) * x[:, None, None], 2)
        parts = np.split(np.ravel(np.pad(big, 1)).reshape(2, -1), 2)
        return str(np.var(np.concatenate(parts).astype("float32"), ddof=5, axis=1).shape)

    assert ow.op(function)(np.ones(50_000)) == "(2,)"


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "paddle", "dask.array"])
def test_numpys_functions_take_another_librarys_arrays(library):
    module = pytest.importorskip(library)
    x = (getattr(module, "asarray", None) or module.to_tensor)(X.astype(np.float32))
    found = ow.op(lambda x, p: np.sqrt(p) * np.sum(np.exp(x), axis=1, keepdims=True) * x)(x, 4.0)
    assert type(found) is type(x)
    assert_allclose(np.asarray(found), 2 * np.exp(X).sum(1, keepdims=True) * X, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log10_and_hypot_are_accurate(dtype):
    random, limits = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    x = np.concatenate([np.exp2(random.uniform(limits.minexp, limits.maxexp - 1, 200)), random.uniform(0.5, 2, 200)])
    x, y = x.astype(dtype), (x * random.random(400)).astype(dtype)
    found = ow.op(lambda x, y: (np.log10(x), np.hypot(x, y)))(x, y)
    with mpmath.workprec(120):
        for ours, function, bound in zip(found, (lambda a, b: mpmath.log10(a), mpmath.hypot), (1, 1.5), strict=True):
            for value, a, b in zip(ours, x.tolist(), y.tolist(), strict=True):
                assert abs(float(value) - function(a, b)) <= bound * float(np.spacing(abs(value)))
    powers = np.arange(-37, 39)
    tens = np.array([float(f"1e{power}") for power in powers], dtype)
    assert_array_equal(ow.op(lambda x: np.log10(x))(tens), powers)


@pytest.mark.parametrize("step", [np.rint, np.ceil, np.trunc, np.floor, lambda x: np.round(x, 1)])
def test_a_step_keeps_the_sign_of_zero_and_has_no_slope(step):
    x = np.array([-0.5, -0.04, -0.0, 0.0, 0.04, 0.5, 1.5, 2.5, np.inf, 2.0**52 + 1])
    assert ow.op(lambda x: step(x))(x).tobytes() == step(x).tobytes()
    assert not ow.grad(lambda x: step(x).sum())(x).any()
