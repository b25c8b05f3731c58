"""Hyperbolic functions and their inverses."""

from __future__ import annotations

import math

from opwright.dtypes import FLOAT32, FLOAT64
from opwright.maths import exp, scalar
from opwright.maths.coefficients.exponential import ATANH, LN2_ON_GRID, SINH, TANH
from opwright.maths.exact import (
    exact_fma,
    fast_two_sum,
    needs_low_parts,
    one_minus_square,
    rough_reciprocal,
    sqrt_error,
)
from opwright.maths.log import log, log_from_one
from opwright.maths.polynomial import horner, odd
from opwright.maths.scalar import Value, copysign, fma, ldexp, lesser, rarely, select

# Below these the exponentials cancel, and polynomials take over.
_SINH_SERIES = {FLOAT32: 1.0, FLOAT64: 0.75}
_TANH_SERIES = {FLOAT32: 0.625, FLOAT64: 0.25}
_EXP_ALONE = 700  # in float64: nearly where e**x overflows, and long after e**-x is lost beside it
_HUGE = 2.0**40  # 1 is lost beside its square, which is still finite


def _half_sum(size: Value, sign: float) -> Value:
    """(e**size + sign * e**-size) / 2. The table is halved, so it overflows only if the result does."""
    half = exp.power(lesser(exp.reach(size.dtype), size), None, 0.5).value
    if not needs_low_parts(size):
        return half + sign / 4 / half
    grown = exp.power(size, None, 0.5)
    head = ldexp(grown.head, grown.n)
    high, low = exact_fma(head, grown.rest, head)
    other = sign / 4 / high
    return rarely(size > _EXP_ALONE, half, high + fma(low, fma(-4 * sign * other, other, 1), other))


def cosh(x: Value) -> Value:
    return _half_sum(abs(x), 1)


def sinh(x: Value) -> Value:
    size = abs(x)
    return copysign(select(size < _SINH_SERIES[x.dtype], odd(size, SINH[x.dtype]), _half_sum(size, -1)), x)


def tanh(x: Value) -> Value:
    """1 - 2 / (e**2x + 1)"""
    size = abs(x)
    felt = select(size < 2.0**-30, 0, size)  # below that the result is x, and subnormal products would be slow
    grown = exp.power(2 * lesser(x.dtype.fraction_bits, felt))
    if needs_low_parts(x):
        high, low = (ldexp(part, grown.n) for part in exact_fma(grown.head, grown.rest, grown.head))
        total, error = fast_two_sum(high, x.like(1))
        share = 2 / total
        share_low = fma(-share, low + error, fma(-share, total, 2)) * (0.5 * share)
        result, result_low = fast_two_sum(x.like(1), -share)
        result = result + (result_low - share_low)
    else:
        result = 1 - 2 / (grown.value + 1)
    series = fma(felt * (felt * felt), horner(felt * felt, TANH[x.dtype]), size)
    return copysign(select(size < _TANH_SERIES[x.dtype], series, result), x)


def _log_of_twice(size: Value) -> Value:
    """log(2 size) for a huge size."""
    return select(size < math.inf, log_from_one(size * 2.0**-32, size.like(0), 33), size)


def asinh(x: Value) -> Value:
    """log(|x| + sqrt(x**2 + 1))"""
    size = abs(x)
    root = scalar.sqrt(fma(size, size, 1))
    total, error = fast_two_sum(root, size)
    result = log_from_one(total, sqrt_error(root, fma(size, size, fma(-root, root, 1)), error))
    if needs_low_parts(x):
        result = select(size < 2.0 ** -(x.dtype.fraction_bits // 2 + 2), size, result)  # x**3 is lost beside x
    return copysign(rarely(size > _HUGE, _log_of_twice(size), result), x)


def acosh(x: Value) -> Value:
    """log(x + sqrt(x**2 - 1)), where x**2 - 1 is also d**2 + 2d with d = x - 1."""
    root, excess = scalar.sqrt(fma(x, x, -1)), x - 1
    total, error = fast_two_sum(x, root)
    result = log_from_one(total, sqrt_error(root, fma(excess, excess, fma(-root, root, excess + excess)), error))
    is_outside = x.unsigned_bits > x.like(_HUGE).unsigned_bits  # negative too
    return rarely(is_outside, select(x > 0, _log_of_twice(x), math.nan), result)


def atanh(x: Value) -> Value:
    """log(k) / 2 + atanh(s), for a power of two k near (1 + x) / (1 - x); then s is from -0.1 to 0.274."""
    dtype, size = x.dtype, abs(x)
    above, below = 1 + size, 1 - size
    # Bit patterns are nearly logarithms. With this bias k is 2 from 1/4 on, which keeps `top` exact.
    k = ((above.bits - below.bits + x.like(1.25).bits) & (-1 << dtype.fraction_bits)).view(dtype)
    top, bottom = fma(size, k + 1, 1 - k), fma(size, 1 - k, k + 1)
    s, doublings = top / bottom, scalar.exponent(k)
    if needs_low_parts(x):
        bottom_low = fma(size, 2, 2 - bottom) - top  # together they are 2 + 2x
        s_low = fma(-s, bottom_low, fma(-s, bottom, top)) * rough_reciprocal(bottom)
        high, error = fast_two_sum(doublings * (LN2_ON_GRID[dtype][0] / 2), s)
        low = fma(doublings, LN2_ON_GRID[dtype][1] / 2, error + s_low)
        result = high + fma(s * (s * s), horner(s * s, ATANH[dtype]), low)
    else:
        result = fma(doublings, math.log(2) / 2, odd(s, ATANH[dtype]))
    is_extreme = below < 2.0 ** (2 - dtype.fraction_bits)  # k + 1 would be rounded
    return copysign(rarely(is_extreme, 0.5 * log(above / below), result), x)


def asinh_slope(x: Value) -> Value:
    return 1 / select(abs(x) > _HUGE, abs(x), scalar.sqrt(fma(x, x, 1)))


def acosh_slope(x: Value) -> Value:
    return 1 / select(x > _HUGE, x, select(x < 0, math.nan, scalar.sqrt(0 - one_minus_square(x))))
