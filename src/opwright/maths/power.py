"""Powers and roots."""

from __future__ import annotations

import math

from opwright.maths import exp, scalar, textbook
from opwright.maths.coefficients.exponential import CBRT
from opwright.maths.exact import needs_low_parts, two_product
from opwright.maths.log import precise_log
from opwright.maths.polynomial import horner
from opwright.maths.scalar import Value, copysign, fma, rarely, select

_USUAL_EXPONENT_BITS = 6  # any larger power of an integer beyond 1 overflows


def rsqrt(x: Value) -> Value:
    estimate = 1 / scalar.sqrt(x)
    if not needs_low_parts(x):
        return estimate
    root, root_low = two_product(x, estimate)
    error = fma(-root_low, estimate, fma(-root, estimate, 1))
    return select(error.eq(error), fma(0.5 * estimate, error, estimate), estimate)


def cbrt(x: Value) -> Value:
    """With |x| = 8**n * a, a polynomial estimates the root of a, and one step of Halley's method triples its bits."""
    m, e = scalar.mantissa(x), scalar.exponent(x)
    n = scalar.rint((e - 1) * (1 / 3))
    doublings = fma(n, -3, e)
    a = scalar.ldexp(m, doublings)
    factor = select(doublings < 1, 1, select(doublings < 2, x.like(2 ** (1 / 3)), 2 ** (2 / 3)))
    estimate = horner(m, CBRT[x.dtype]) * factor
    square, square_low = two_product(estimate, estimate)
    excess = fma(square_low, estimate, fma(square, estimate, -a))
    root = fma(-estimate, excess / fma(2 * estimate, square, a), estimate)
    return select((abs(x) > 0) & (abs(x) < math.inf), copysign(scalar.ldexp(root, n), x), x)


def _special_power(x: Value, y: Value, of_size: Value) -> Value:
    """C99's rules, given the power of |x| wherever x and y are finite and x is not 0."""
    size, is_whole = abs(x), scalar.floor(y).eq(y)
    is_odd = is_whole & scalar.floor(y * 0.5).ne(y * 0.5)
    extreme = size.eq(0) | size.eq(math.inf) | abs(y).eq(math.inf)
    result = select(extreme, select((size > 1) ^ (y < 0), x.like(math.inf), 0), of_size)
    result = select(size.eq(1), 1, result)
    result = select(is_odd, copysign(result, x), result)
    undefined = x.ne(x) | y.ne(y) | ((x < 0) & (size < math.inf) & ~is_whole)
    return select(y.eq(0) | x.eq(1), 1, select(undefined, math.nan, result))


def _real_power(x: Value, y: Value) -> Value:
    logarithm, logarithm_low = precise_log(abs(x))
    product, product_low = two_product(logarithm, y)
    limit = exp.reach(x.dtype)
    low = select(abs(product) < limit, fma(logarithm_low, y, product_low), 0)
    result = exp.power(exp.clamped(product, limit), low).value
    usual = (x > 0) & (x < math.inf) & (abs(y) < math.inf)
    return rarely(~usual, _special_power(x, y, result), result)


def _integer_power(x: Value, y: Value) -> Value:
    """By squaring; it wraps. The op refuses negative exponents."""
    result = usual = x.like(1)
    for bit in range(y.dtype.bits):
        result = select((y & (1 << bit)).ne(0), result * x, result)
        x = x * x
        usual = result if bit < _USUAL_EXPONENT_BITS else usual
    return rarely((y >> _USUAL_EXPONENT_BITS).ne(0), result, usual)


def power(x: Value, y: Value) -> Value:
    return _real_power(x, y) if x.dtype.is_float else _integer_power(x, y)


def half_power(x: Value) -> Value:
    """pow(x, 0.5), which unlike the root is positive at -0 and at -inf."""
    return select(x.eq(-math.inf), math.inf, scalar.sqrt(x) + 0)


def inverse_half_power(x: Value) -> Value:
    """pow(x, -0.5), which is positive there too."""
    return select(x.eq(-math.inf), 0, rsqrt(x + 0))


@textbook.form(lambda x, y: textbook.library("pow", x, y))
def power_by_number(x: Value, y: Value) -> Value:
    """For a floating x, and a y that is the same everywhere and often small and whole."""
    product = select(y.eq(3), cube(x), select(y.eq(2), x * x, x))
    return rarely(y.ne(1) & y.ne(2) & y.ne(3), _real_power(x, y), product)


def cube(x: Value) -> Value:
    rough = x * x * x
    if not needs_low_parts(x):
        return rough
    square, low = two_product(x, x)
    return select(abs(rough) < math.inf, fma(square, x, low * x), rough)
