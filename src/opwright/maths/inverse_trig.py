"""The inverse trigonometric functions."""

from __future__ import annotations

import math
from typing import NamedTuple

from opwright.maths import scalar
from opwright.maths.coefficients.trigonometric import ASIN, ATAN, ATAN2, ATAN2_BASES, ATAN_CENTRES, HALF_PI
from opwright.maths.exact import exact_fma, fast_two_sum, needs_low_parts, rough_reciprocal, sqrt_error
from opwright.maths.polynomial import horner, odd
from opwright.maths.scalar import Value, copysign, fma, greater, lesser, lookup, rarely_each, select

_HUGE = 2.0**40


class _Arc(NamedTuple):
    """asin(s) = s + cube * series, where s is |x| up to 1/2, and beyond that sqrt((1 - |x|) / 2)."""

    is_central: Value
    s: Value
    cube: Value
    series: Value
    s_low: Value  # what the root lacks


def _arc(x: Value) -> _Arc:
    size = abs(x)
    is_central, half_gap = size <= 0.5, fma(size, -0.5, 0.5)
    root = scalar.sqrt(half_gap)
    s, square = lesser(size, root), lesser(x * x, half_gap)
    s_low = select(is_central, 0, sqrt_error(root, fma(-root, root, half_gap)))
    return _Arc(is_central, s, s * square, horner(square, ASIN[x.dtype]), s_low)


def asin(x: Value) -> Value:
    is_central, s, cube, series, s_low = _arc(x)
    right_angle, right_angle_low = HALF_PI[x.dtype][:2]
    if needs_low_parts(x):
        head, error = exact_fma(s, -2, x.like(right_angle))
        outer = fma(fma(cube, series, fma(error, -0.5, s_low - right_angle_low / 2)), -2, head)
    else:
        outer = fma(s + fma(cube, series, -right_angle_low / 2), -2, right_angle)
    return copysign(select(is_central, fma(cube, series, s), outer), x)


def acos(x: Value) -> Value:
    is_central, s, cube, series, s_low = _arc(x)
    right_angle, right_angle_low = HALF_PI[x.dtype][:2]
    sign = copysign(1, x)
    quarters, factor = select(is_central, 1, 1 - sign), select(is_central, -sign, sign + sign)
    if not needs_low_parts(x):
        return fma(factor, fma(cube, series, s), quarters * right_angle)
    head, error = exact_fma(factor, s, quarters * right_angle)
    return head + fma(factor, fma(cube, series, s_low), fma(quarters, right_angle_low, error))


def atan(x: Value) -> Value:
    """atan(c) + atan((x - c) / (1 + x c)), whose second term is small enough for its errors not to matter."""
    dtype, size = x.dtype, lesser(_HUGE * _HUGE, abs(x))
    index = lesser(8, greater(0.125, size)).unsigned_bits >> (dtype.fraction_bits - 1)
    centre, angle = (lookup(column, index, dtype) for column in ATAN_CENTRES[dtype])
    return copysign(angle + odd((size - centre) / fma(size, centre, 1), ATAN[dtype]), x)


def _angle(small: Value, large: Value, is_steep: Value, is_behind: Value) -> Value:
    """atan(small / large) = atan(c) + atan(t) with c = 0, 1/2 or 1; reflected about pi/4, then about pi/2."""
    dtype, zero = small.dtype, small.bits.like(0)
    past_first, past_second = small > large * 0.3125, small > large * 0.72
    index = select(past_second, 2, select(past_first, 1, zero))
    c = lookup((0, 0.5, 1, 1), index, dtype)
    index = select(is_steep, index + 4, index)
    index = select(is_behind, index + 8, index)
    base, base_low = (lookup(column, index, dtype) for column in ATAN2_BASES[dtype])
    top = fma(-c, large, small)  # exact
    top = select(is_steep ^ is_behind, -top, top)
    bottom, bottom_low = exact_fma(c, small, large)
    t = top / bottom
    series = horner(t * t, ATAN2[dtype])
    if not needs_low_parts(small):
        return base + (t + fma(t * (t * t), series, base_low))
    t_low = fma(-t, bottom_low, fma(-t, bottom, top)) * rough_reciprocal(bottom)
    head, error = fast_two_sum(base, t)
    return head + fma(t * (t * t), series, t_low + base_low + error)


def atan2(y: Value, x: Value) -> Value:
    bias, is_steep = x.dtype.bias, abs(y) > abs(x)
    small, large = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
    # Near either end of the range, a sum could overflow or a residual underflow.
    scale = select(large < 2.0 ** (bias // 2), x.like(2.0 ** (bias // 3)), 0.125)
    is_extreme = large.eq(math.inf) | large.eq(0)
    limit = select(small.eq(math.inf), 1, small * 0)
    fixed = select(is_extreme, limit, small * scale), select(is_extreme, 1, large * scale)
    is_usual = (small > 2.0 ** (-bias * 3 // 4)) & (large < 2.0 ** (bias - 3))
    small, large = rarely_each(~is_usual, fixed, (small, large))
    return copysign(_angle(small, large, is_steep, x.bits < 0), y)


def atan_slope(x: Value) -> Value:
    """1 / (1 + x**2), which is not yet 0 where the square overflows."""
    scale = select(abs(x) > _HUGE, x.like(1 / _HUGE), 1)
    return scale * scale / fma(x * scale, x * scale, scale * scale)


def atan2_slope(a: Value, b: Value) -> Value:
    """a / (a**2 + b**2), with neither square overflowing or vanishing early."""
    large = greater(abs(a), abs(b))
    step = 2.0 ** (a.dtype.bias * 5 // 8)
    edge = 2.0 ** (a.dtype.bias * 3 // 8)
    scale = select(large > edge, 1 / step, select(large < 1 / edge, step, a.like(1)))
    return a * scale / fma(a * scale, a * scale, (b * scale) * (b * scale)) * scale
