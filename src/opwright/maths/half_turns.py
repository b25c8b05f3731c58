"""Sines and cosines of pi x. The angle is reduced exactly, by taking off the nearest integer."""

from __future__ import annotations

import math

from opwright.maths.coefficients.trigonometric import HALF_PI
from opwright.maths.exact import exact_fma, pair_product, quotient
from opwright.maths.pieces import fitted
from opwright.maths.polynomial import horner
from opwright.maths.scalar import Value, floor, rint, select


def remainder(x: Value) -> Value:
    """In [-1/2, 1/2], or NaN for an infinity."""
    return x - rint(x)


def with_parity(x: Value, value: Value) -> Value:
    """The value times cos(pi n), for the integer n that is nearest to x."""
    half = rint(x) * 0.5
    return select(floor(half).eq(half), value, -value)


def sine_pair(r: Value) -> tuple[Value, Value]:
    """sin(pi r) / pi and its last rounding error, for a remainder r."""
    square = r * r
    return exact_fma(r * square, horner(square, fitted("gamma.SIN_PI", r.dtype)), r)


def sine(r: Value) -> Value:
    return sine_pair(r)[0]


def _cosine_pair(r: Value) -> tuple[Value, Value]:
    """The subtraction is exact wherever its error would show."""
    high, low = (r.like(2 * part) for part in HALF_PI[r.dtype][:2])
    return pair_product(sine_pair(0.5 - abs(r)), (high, low))


def cosine(r: Value) -> Value:
    """cos(pi r), for a remainder r."""
    high, low = _cosine_pair(r)
    return high + low


def cotangent(r: Value) -> tuple[Value, Value]:
    """pi cot(pi r) in two parts, for a remainder r. The second is 0 where the first overflows."""
    high, low = quotient(_cosine_pair(r), sine_pair(r))
    return high, select(abs(high) < math.inf, low, 0)
