"""SciPy's special functions inside an op, on every pair of edge values. `test_numpy_functions.py` draws other calls."""

import mpmath as mp
import numpy as np
import pytest
import torch
from scipy import special

import opwright as ow
from opwright.frontend.numpy.special import SCIPY_UFUNCS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SIZES = np.array([0, 1 / 1024, 0.5, 1, 2, 2.5, 3, 30, 200, np.inf])
EDGES = np.concatenate([SIZES, -SIZES, [np.nan]])


@pytest.mark.parametrize("arity", [1, 2])
def test_ufuncs_at_their_edges(arity):
    functions = [f for f in [*[getattr(special, name) for name in SCIPY_UFUNCS], np.logaddexp2] if f.nin == arity]
    operands = [x.ravel() for x in np.meshgrid(*[EDGES] * arity)]
    for function, found in zip(functions, ow.op(lambda *xs: [f(*xs) for f in functions])(*operands), strict=True):
        np.testing.assert_allclose(found, function(*operands), 1e-10, 1e-300, err_msg=function.__name__)


def test_whole_numbers_give_exact_counts():
    n, k = np.arange(41)[:, None], np.arange(-1, 42)
    found = ow.op(lambda n, k: (special.comb(n, k), special.factorial(k[:20])))(n, k)
    np.testing.assert_array_equal(found[0], [[special.comb(a, b, exact=True) for b in k] for a in n[:, 0]])
    np.testing.assert_array_equal(found[1], special.factorial(k[:20], exact=True))


def test_rows_that_are_not_finite_and_weights_of_either_sign():
    def functions(a, b):
        weighted = special.logsumexp(a, 1, b), *special.logsumexp(a, 1, b, return_sign=True)
        return special.softmax(a, 1), special.log_softmax(a, 1), *special.logsumexp(a, 1, return_sign=True), *weighted

    random = np.random.default_rng(0)
    a = random.choice([-np.inf, -np.inf, -45, 0, 1, 1, 800, np.inf, np.nan], (600, 2))
    b = random.choice([-2.0, -1, 0, 1, 3], a.shape)
    for found, expected in zip(ow.op(functions)(a, b), functions(a, b), strict=True):
        np.testing.assert_allclose(found, expected, 1e-14, 1e-18)


def test_derivatives_of_box_cox_transforms_at_the_power_zero():
    def functions(p):
        return special.boxcox(3.0, p[0]) + special.inv_boxcox(0.5, p[0]) + special.exprel(p[0])

    def exact(p):
        return mp.expm1(p * mp.log(3)) / p + mp.exp(mp.log1p(p / 2) / p) + mp.expm1(p) / p

    for power in (0, 1e-9, 0.06, 0.3):
        with mp.workprec(200):
            expected = float(mp.diff(exact, power or 1e-30, 2, h=1e-15))
        np.testing.assert_allclose(ow.hessian(functions)(np.array([float(power)])), [[expected]], 1e-11)


def test_parts_of_floating_numbers():
    def functions(x, n):
        return *np.frexp(x), *np.modf(x), np.ldexp(x, n)

    x = ow.testing.sample("float32", 5000)
    n = np.random.default_rng(0).integers(-300, 300, x.size)
    for found, expected in zip(ow.op(functions)(x, n), functions(x, n), strict=True):
        assert found.dtype == expected.dtype
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(np.signbit(found)[found == 0], np.signbit(expected)[found == 0])


def test_pytorchs_special_functions_are_our_ops():
    names = [
        "digamma",
        "erfc",
        "erfcx",
        "erfinv",
        "i0",
        "i0e",
        "i1",
        "i1e",
        "log_ndtr",
        "logit",
        "ndtr",
        "ndtri",
        "sinc",
    ]
    x = torch.linspace(0.01, 0.99, 40, dtype=torch.float64)
    functions = [*[getattr(torch.special, name) for name in names], torch.lgamma, lambda x: x.polygamma(2)]
    traced = ow.op(lambda x: [function(x) for function in functions])
    for function, found in zip(functions, traced(x), strict=True):
        torch.testing.assert_close(found, function(x))
    assert all(name in ow.explain(traced, x) for name in [*names, "lgamma", "polygamma_2"])
