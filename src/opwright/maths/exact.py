"""Sums and products together with their rounding errors: each returns (high, low), whose sum is exact."""

from __future__ import annotations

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
