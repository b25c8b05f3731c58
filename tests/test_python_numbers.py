"""Python numbers that are run-time values keep Python's arithmetic."""

import numpy as np
import pytest
from layouts import assert_same

import opwright as ow

X = np.arange(1.0, 13.0)


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda x, flag: x * (flag + flag - -flag + True), [True, False]),
        (lambda x, n: x * n**-1, [3, -2]),
        (lambda x, n: x * 10**-n, [0, 2, 3, -2]),
        (lambda x, n: x * 2 ** (n - 3), [2, 3]),
        (lambda x, n: x * (n * n * n), [2**20, 2**21 - 1, 2**21, 2**21 + 1, -(2**40)]),
        (lambda x, n: x * 2**n, [32, 62, 63, 70]),
        (lambda x, n: np.pad(x, n), [2, 3]),
        (lambda x, n: x[: abs(n) ** 2], [-2, -3]),
        (lambda x, n: x.astype("int8") < n * n, [8, 11, 12, 15]),
        (lambda x, n: x.astype("uint8") > n - 7, [4, 7, 9]),
    ],
)
def test_arithmetic_on_numbers_is_pythons(function, numbers):
    fused = ow.op(function)
    for number in numbers * 2:
        np.testing.assert_allclose(fused(X, number), function(X, number), rtol=1e-15, strict=True)


def test_a_computed_integer_must_fit_the_array():
    fused, x = ow.op(lambda x, n: ow.add(x, n * n)), np.ones(2, np.int32)
    assert fused(x, 40_000).tolist() == [1_600_000_001] * 2
    with pytest.raises(OverflowError, match="2500000000 does not fit int32"):
        fused(x, 50_000)


def test_ordinary_integer_arithmetic_is_traced_once():
    fused = ow.op(lambda x, n: x * (n * n - 3) + 2**n)
    for n in range(8, 16):
        assert fused(np.ones(2, np.int32), n).tolist() == [n * n - 3 + 2**n] * 2
    assert len(fused.opwright.entry._state[0]) == 1


def test_a_list_of_numpy_scalars_is_an_array():
    np.testing.assert_array_equal(ow.op(lambda x: x * 2.0)(list(X)), X * 2, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_run_time_exponent_gives_the_bits_of_a_direct_call(dtype):
    x = np.array([*np.random.default_rng(0).uniform(-9, 9, 500), 0, -0.0, np.inf, -np.inf, np.nan], dtype)
    power = ow.op(lambda x, p: x**p)
    slope = ow.grad(lambda x, p: power(x, p).sum())
    for p in (2, 3, 3.0, 4, 2.5, 0):
        assert_same(power(x, p), ow.pow(x, p))
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(slope(x[:500], p), p * x[:500].astype(float) ** (p - 1), rtol=3e-7)
    assert_same(power(x, 1), x)


@pytest.mark.parametrize("number", [0.5, 2])
@pytest.mark.parametrize(
    "factor", [lambda t: 1j * t, lambda t: (t * 1j) ** 2, lambda t: (1j * t).imag, lambda t: t.real]
)
def test_complex_arithmetic_on_numbers_widens_no_array(factor, number):
    z = np.array([1 + 2j, -3j], np.complex64)
    result = ow.op(lambda z, t: z * factor(t))(z, number)
    assert result.dtype == np.complex64
    np.testing.assert_allclose(result, z * factor(number), atol=1e-6)


def test_the_real_part_of_an_integer_must_fit_the_array():
    scaled, x = ow.op(lambda x, n: x * n.real + n.imag), np.array([1, 2], np.int8)
    assert_same(scaled(x, 3), x * 3)
    with pytest.raises(OverflowError, match="300 does not fit int8"):
        scaled(x, 300)
