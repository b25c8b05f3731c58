"""Sums and products together with their rounding errors: each returns (high, low), whose sum is exact."""

from __future__ import annotations

from opwright.dtypes import FLOAT64
from opwright.maths.scalar import Operand, Value, fma


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """Knuth's sum, for any finite a and b."""
    high = a + b
    from_b = high - a
    return high, (a - (high - from_b)) + (b - from_b)


def fast_two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """Dekker's sum, which needs |a| >= |b| or a == 0."""
    high = a + b
    return high, b - (high - a)


def two_product(a: Value, b: Operand) -> tuple[Value, Value]:
    """Exact unless the low part underflows."""
    high = a * b
    return high, fma(a, b, -high)


def exact_fma(a: Value, b: Operand, c: Value) -> tuple[Value, Value]:
    """a * b + c and nearly all of its rounding error, if the result is within a factor 2 of c, or c is 0."""
    high = fma(a, b, c)
    return high, fma(a, b, c - high)


def needs_low_parts(x: Value) -> bool:
    """Whether a function must carry rounding errors along to stay within its bound: float64's is the tighter."""
    return x.dtype is FLOAT64


def rough_reciprocal(x: Value) -> Value:
    """1 / x within 13% for a positive normal x, and exactly at powers of two: enough to scale an error."""
    return ((2 * x.dtype.bias << x.dtype.fraction_bits) - x.unsigned_bits).view(x.dtype)


def sqrt_error(root: Value, square: Value, square_low: Value | None = None) -> Value:
    """What `root`, the rounded root of `square`, lacks of the root of square + square_low."""
    residual = fma(-root, root, square)
    return (residual if square_low is None else residual + square_low) * 0.5 * rough_reciprocal(root)


def quotient(top: tuple[Value, Value], bottom: tuple[Value, Value]) -> tuple[Value, Value]:
    """The ratio of two pairs whose low parts are small, with one division."""
    inverse = 1 / bottom[0]
    high = top[0] * inverse
    return high, fma(-high, bottom[1], fma(-high, bottom[0], top[0]) + top[1]) * inverse
