"""Hyperbolic functions and their inverses."""

from __future__ import annotations

import math

from opwright.dtypes import FLOAT32, FLOAT64
from opwright.maths import exp, scalar
from opwright.maths.coefficients.exponential import SINH, TANH
from opwright.maths.exact import exact_fma, fast_two_sum, needs_low_parts, quotient, sqrt_error, two_product
from opwright.maths.log import log_pair
from opwright.maths.polynomial import odd
from opwright.maths.scalar import Value, copysign, fma, greater, ldexp, lesser, rarely, rarely_each, select

# Below these the exponentials cancel, and polynomials take over.
_SINH_SERIES = {FLOAT32: 1.0, FLOAT64: 0.5}
_TANH_SERIES = {FLOAT32: 0.625, FLOAT64: 0.25}
_HUGE = 2.0**40  # 1 is lost beside its square, which is still finite


def _half_sum(size: Value, sign: float) -> Value:
    """(e**size + sign * e**-size) / 2. It is scaled last, so it overflows only if the result does."""
    grown = exp.power(lesser(exp.reach(size.dtype), size), None, 0.5)
    n = scalar.floor(grown.n)
    weight = ldexp(size.like(sign / 4), greater(-80, -2 * n))
    high, low = exact_fma(grown.head, grown.rest, grown.head)
    inverse = 1 / high
    if not needs_low_parts(size):
        return ldexp(fma(weight, inverse, high), n)
    inverse_low = fma(-inverse, low, fma(-inverse, high, 1)) * inverse
    return ldexp(high + fma(weight, inverse, fma(weight, inverse_low, low)), n)


def cosh(x: Value) -> Value:
    return _half_sum(abs(x), 1)


def sinh(x: Value) -> Value:
    size = abs(x)
    return copysign(select(size < _SINH_SERIES[x.dtype], odd(size, SINH[x.dtype]), _half_sum(size, -1)), x)


def tanh(x: Value) -> Value:
    """1 - 2 / (e**2x + 1)"""
    size = abs(x)
    grown = exp.power(2 * lesser(x.dtype.fraction_bits, size))
    if needs_low_parts(x):
        high, low = (ldexp(part, grown.n) for part in exact_fma(grown.head, grown.rest, grown.head))
        total, error = fast_two_sum(high, x.like(1))
        share = 2 / total
        share_low = fma(-share, low + error, fma(-share, total, 2)) * (0.5 * share)
        result, result_low = fast_two_sum(x.like(1), -share)
        result = result + (result_low - share_low)
    else:
        result = 1 - 2 / (grown.value + 1)
    return copysign(select(size < _TANH_SERIES[x.dtype], odd(size, TANH[x.dtype]), result), x)


def _is_tiny(size: Value) -> Value:
    """Whether x**3 is lost beside x."""
    return size < 2.0 ** -(size.dtype.fraction_bits // 2 + 2)


def _log_of_sum(size: Value, larger: Value, smaller: Value, root_low: Value) -> Value:
    """log(larger + smaller + root_low), which is log(2 size) where the square of size may overflow."""
    total, error = fast_two_sum(larger, smaller)
    zero = size.like(0)
    high, low = log_pair(*rarely_each(size > _HUGE, (size, zero, size.like(1)), (total, error + root_low, zero)))
    return high + low


def asinh(x: Value) -> Value:
    size = abs(x)
    square = fma(size, size, 1)
    root = scalar.sqrt(square)
    result = _log_of_sum(size, root, size, sqrt_error(root, square, fma(size, size, 1 - square)))
    return copysign(select(_is_tiny(size) | size.eq(math.inf), size, result), x)


def acosh(x: Value) -> Value:
    product, product_low = two_product(x, x)
    square, square_low = fast_two_sum(product - 1, product_low)
    root = scalar.sqrt(square)
    result = _log_of_sum(x, x, root, sqrt_error(root, square, square_low))
    return select(x >= 1, select(x < math.inf, result, x), math.nan)


def atanh(x: Value) -> Value:
    """log((1 + x) / (1 - x)) / 2"""
    size, one = abs(x), x.like(1)
    high, low = log_pair(*quotient(fast_two_sum(one, size), fast_two_sum(one, -size)))
    result = select(_is_tiny(size), size, 0.5 * (high + low))
    return copysign(rarely(~(size < 1), select(size.eq(1), x.like(math.inf), math.nan), result), x)


def asinh_slope(x: Value) -> Value:
    return 1 / select(abs(x) > _HUGE, abs(x), scalar.sqrt(fma(x, x, 1)))


def acosh_slope(x: Value) -> Value:
    return 1 / select(x > _HUGE, x, select(x < 0, math.nan, scalar.sqrt(fma(x, x, -1))))
