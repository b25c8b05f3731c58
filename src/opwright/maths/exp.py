"""Exponentials: e**x = 2**n * e**r, where n is a multiple of 1/8 (1/16 in float64) and a table has 2**frac(n)."""

from __future__ import annotations

import math
from typing import NamedTuple

from opwright.dtypes import FLOAT32, DType
from opwright.maths import textbook
from opwright.maths.coefficients.exponential import EXP, EXP2, EXPM1, LN2, LOG2_E, POWERS_OF_TWO
from opwright.maths.exact import exact_fma, needs_low_parts, two_sum
from opwright.maths.polynomial import horner
from opwright.maths.scalar import Value, copysign, fma, greater, ldexp, lesser, lookup, rarely


class Power(NamedTuple):
    """2**floor(n) * head * (1 + rest)"""

    n: Value
    head: Value
    rest: Value

    @property
    def unscaled(self) -> Value:
        return fma(self.head, self.rest, self.head)

    @property
    def value(self) -> Value:
        return ldexp(self.unscaled, self.n)

    def _times_in_textbook(self, factor: Value) -> Value:
        return self.head * factor

    @textbook.form(_times_in_textbook)
    def times(self, factor: Value) -> Value:
        """The product overflows or underflows only if its true value does."""
        share = self.head * factor
        return ldexp(fma(share, self.rest, share), self.n)


def reach(dtype: DType) -> float:
    """Beyond this, e**x is 0 or infinite even after a multiplication by x or by 2**31."""
    return 128.0 if dtype is FLOAT32 else 800.0


def clamped(x: Value, limit: float) -> Value:
    return lesser(limit, greater(-limit, x))


def _rounder(dtype: DType) -> float:
    """Adding this rounds to a step of the table, whose index is then in the lowest bits."""
    return 1.5 * 2.0**dtype.fraction_bits / len(POWERS_OF_TWO[dtype][0])


def _table(shifted: Value, scale: float = 1) -> tuple[Value, Value, Value]:
    """n, scale * 2**frac(n) rounded, and the relative error of that."""
    dtype = shifted.dtype
    heads, errors = POWERS_OF_TWO[dtype]
    head = lookup([scale * head for head in heads], shifted.bits, dtype)
    return shifted - _rounder(dtype), head, lookup(errors, shifted.bits, dtype)


def _library_power(x: Value, low: Value | None = None, scale: float = 1) -> Power:
    return Power(x.like(0), textbook.library("exp", x if low is None else x + low) * scale, x.like(0))


@textbook.form(_library_power)
def power(x: Value, low: Value | None = None, scale: float = 1) -> Power:
    """scale * e**(x + low), for |x| <= reach and a power of two as the scale."""
    n, head, error = _table(fma(x, LOG2_E[x.dtype][0], _rounder(x.dtype)), scale)
    r = fma(n, -LN2[x.dtype][0], x)  # exact
    r = fma(n, -LN2[x.dtype][1], r) if low is None else r + fma(n, -LN2[x.dtype][1], low)
    return Power(n, head, fma(r, horner(r, EXP[x.dtype]), error))


def exp(x: Value) -> Value:
    return power(clamped(x, reach(x.dtype))).value


def exp_nonpositive(x: Value, scale: float = 1) -> Value:
    """scale * exp(x) for x <= 0 or NaN. A large scale keeps the result normal, which some CPUs need for speed."""
    return power(greater(-reach(x.dtype), x), None, scale).value


@textbook.form(textbook.exp2)
def exp2(x: Value) -> Value:
    x = clamped(x, reach(x.dtype) * 1.5)
    n, head, error = _table(x + _rounder(x.dtype))
    r = x - n
    return Power(n, head, fma(r, horner(r, EXP2[x.dtype]), error)).value


def exp2_slope(result: Value, x: Value) -> Value:
    """It stays finite for half a unit of x after the result has overflowed."""
    return rarely(x > x.dtype.bias, exp2(x - 1) * (2 * math.log(2)), result * math.log(2))


def expm1(x: Value) -> Value:
    """(s - 1) + s r + s (e**r - 1 - r) with s = 2**n, of which the first two terms are added exactly."""
    dtype = x.dtype
    limit = 2.0 * dtype.fraction_bits  # beyond it, either e**x or 1 is lost in rounding
    near = greater(-limit, x)
    n, head, error = _table(fma(near, LOG2_E[dtype][0], _rounder(dtype)))
    r_high, r_low = fma(n, -LN2[dtype][0], near), n * -LN2[dtype][1]
    r, s = r_high + r_low, ldexp(head, n)
    rest = fma(r * r, horner(r, EXPM1[dtype]), fma(error, r, error) + r_low)
    if needs_low_parts(x):
        base, base_low = two_sum(s, x.like(-1))
        high, low = exact_fma(s, r_high, base)
        result = high + fma(s, rest, low + base_low)
    else:
        result = fma(s, r_high + rest, s - 1)
    return copysign(rarely(x > limit, exp(x), result), x)
