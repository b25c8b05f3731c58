"""Logarithms: x = 2**e * m, and r = m / c - 1 is exact, because a table's 1 / c has only five bits."""

from __future__ import annotations

import math
from typing import NamedTuple

from opwright.maths import scalar, textbook
from opwright.maths.coefficients.exponential import (
    LN2_ON_GRID,
    LOG,
    LOG2_E,
    LOG10_E,
    LOG_AFTER_CUBE,
    LOG_TABLE,
    ROUNDED_LOGS,
    THIRD,
)
from opwright.maths.combine import maximum
from opwright.maths.exact import exact_fma, fast_two_sum, is_beyond, needs_low_parts, quotient, two_product, two_sum
from opwright.maths.exp import exp_nonpositive
from opwright.maths.polynomial import horner
from opwright.maths.scalar import Value, constant_bits, fma, ldexp, lookup, rarely, select


class _Reduced(NamedTuple):
    """log(x) = high + low + log(1 + r). `high` is 0 on both sides of 1, so nothing cancels there."""

    high: Value
    low: Value
    r: Value
    exponent: Value
    reciprocal: Value


def _index(normal: Value) -> Value:
    return normal.unsigned_bits >> (normal.dtype.fraction_bits - len(LOG_TABLE[normal.dtype][0]).bit_length() + 1)


def _base(exponent: Value, index: Value) -> tuple[Value, Value]:
    """The logarithm of 2**e * c in two parts."""
    dtype = exponent.dtype
    high, low = (lookup(column, index, dtype) for column in LOG_TABLE[dtype][1:])
    return fma(exponent, LN2_ON_GRID[dtype][0], high), fma(exponent, LN2_ON_GRID[dtype][1], low)


def _reduced(x: Value) -> _Reduced:
    m, e = scalar.mantissa(x), scalar.exponent(x)
    reciprocal = lookup(LOG_TABLE[x.dtype][0], _index(m), x.dtype)
    return _Reduced(*_base(e, _index(m)), fma(m, reciprocal, -1), e, reciprocal)


def _library_log(x: Value, x_low: Value, doublings: int = 0) -> Value:
    return textbook.library("log", x) + (x_low / x + doublings * math.log(2))


@textbook.form(_library_log)
def log_from_one(x: Value, x_low: Value, doublings: int = 0) -> Value:
    """log((x + x_low) * 2**doublings), for x from 1 to well short of overflow, where nothing cancels."""
    dtype, index, exponent = x.dtype, _index(x), scalar.exponent(x)
    exponent = exponent + doublings if doublings else exponent
    table = [
        constant_bits(reciprocal, dtype) + (dtype.bias << dtype.fraction_bits) for reciprocal in LOG_TABLE[dtype][0]
    ]
    reciprocal = (lookup(table, index, x.bits.dtype) - (x.bits & (-1 << dtype.fraction_bits))).view(dtype)
    r = fma(x, reciprocal, -1)
    if not needs_low_parts(x):
        r = fma(x_low, reciprocal, r)
        near = fma(r * r, horner(r, LOG[dtype]), r)
        return fma(exponent, math.log(2), lookup(ROUNDED_LOGS[dtype], index, dtype) + near)
    high, low = _base(exponent, index)
    high, error = fast_two_sum(high, r)
    low = fma(x_low * reciprocal, fma(r, r, 1 - r), low + error)
    return high + fma(r * r, horner(r, LOG[dtype]), low)


def _library_pair(x: Value, x_low: Value | None = None) -> tuple[Value, Value]:
    return textbook.library("log", x), x.like(0) if x_low is None else x_low / x


@textbook.form(_library_pair)
def log_pair(x: Value, x_low: Value | None = None) -> tuple[Value, Value]:
    """log(x + x_low) as a sum, for finite positive x."""
    high, low, r, exponent, reciprocal = _reduced(x)
    high, error = fast_two_sum(high, r)
    low = fma(r * r, horner(r, LOG[x.dtype]), low + error)
    if x_low is None:
        return high, low
    share = ldexp(x_low * reciprocal, -exponent)  # x_low / x is this over 1 + r
    return high, share + fma(share, fma(r, r, -r), low)


@textbook.form(_library_pair)
def precise_log(x: Value) -> tuple[Value, Value]:
    """As `log_pair`, with a dozen more bits, for a result that will be multiplied and exponentiated."""
    high, low, r, _, _ = _reduced(x)
    third, third_low = THIRD[x.dtype]
    if needs_low_parts(x):
        term, term_low = exact_fma(r, horner(r, LOG_AFTER_CUBE[x.dtype]), x.like(third))
        term_low = term_low + third_low
        for coefficient in (-0.5, 1.0):
            term, error = exact_fma(term, r, x.like(coefficient))
            term_low = fma(term_low, r, error)
        near, near_low = two_product(term, r)
        low = low + fma(term_low, r, near_low)
    else:  # its products are at most 104, not 745, and its bound is wider
        near, near_low = exact_fma(-0.5 * r, r, r)
        low = fma(r * r * r, horner(r, (third, *LOG_AFTER_CUBE[x.dtype])), low + near_low)
    high, error = fast_two_sum(high, near)
    return fast_two_sum(high, error + low)


def _at_edges(x: Value, result: Value) -> Value:
    edge = select(x.eq(0), -math.inf, select(x > 0, x, math.nan))
    return rarely(~((x > 0) & (x < math.inf)), edge, result)


def log(x: Value) -> Value:
    high, low = log_pair(x)
    return _at_edges(x, high + low)


def _times(x: Value, factor: float, factor_low: float) -> Value:
    """The logarithm and the factor each have two parts, so that the product is rounded once."""
    high, low = log_pair(x)
    return _at_edges(x, fma(high, factor, fma(low, factor, high * factor_low)))


def log2(x: Value) -> Value:
    return _times(x, *LOG2_E[x.dtype])


def log10(x: Value) -> Value:
    return _times(x, *LOG10_E[x.dtype])


def log1p(x: Value) -> Value:
    total, error = two_sum(x, x.like(1))
    high, low = log_pair(total, error)
    return _at_edges(total, select(abs(x) < 2.0 ** -(x.dtype.fraction_bits + 1), x, high + low))


def log1p_of_fraction(x: Value) -> Value:
    """For x in [0, 1] or NaN."""
    return log_from_one(*fast_two_sum(x.like(1), x))


def logit(p: Value) -> Value:
    """The odds have two parts, so nothing is lost near 1/2, where they are near 1."""
    high, low = log_pair(*quotient((p, p.like(0)), fast_two_sum(p.like(1), -p)))
    edge = select(p.eq(0), -math.inf, select(p.eq(1), p.like(math.inf), math.nan))
    return rarely(~((p > 0) & (p < 1)), edge, high + low)


def log_ratio(x: Value, y: Value) -> Value:
    """log(x / y) for positive operands, also where that ratio is near 1, overflows or underflows."""
    ratio = x / y
    high, low = log_pair(ratio, fma(-ratio, y, x) / y)
    return rarely(is_beyond(ratio, x.dtype.bias - 2), log(x) - log(y), high + low)


def logaddexp(a: Value, b: Value) -> Value:
    gap = select(a.eq(b), 0, abs(a - b))  # equal infinities too
    return maximum(a, b) + log1p_of_fraction(exp_nonpositive(-gap))


def xlogy(x: Value, y: Value) -> Value:
    return select(x.eq(0) & y.eq(y), 0, x * log(y))
