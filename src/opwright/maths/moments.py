"""A variance from sums of deviations, and the rest of what a mean, a spread or a norm does with its scaled sums.

The deviations d are taken from a mean that has been rounded, so their sum is not 0, and n times the variance is
sum(d**2) - sum(d)**2 / n. Those two terms cancel only where the elements are a few last places apart. Both sums are
then exact, and so the difference is taken in twice the precision.
"""

from __future__ import annotations

import math

from opwright.maths import textbook
from opwright.maths.exact import as_pair, two_sum
from opwright.maths.scalar import Value, fma, greater, lesser, select


def unscaled_within_range(value: Value, unit: Value) -> Value:
    """value * unit, for a result that is no larger than the elements, and so overflows only by its rounding errors."""
    largest = float(value.dtype.largest)
    return select(abs(value) < math.inf, greater(-largest, lesser(largest, value * unit)), value)


@textbook.form(lambda x, n: x / n)
def _near_quotient(x: Value, n: Value) -> Value:
    """Its remainder makes up for the second rounding, but only where there is a true `fma`."""
    return x * (1 / n)


def _divided(high: Value, low: Value, count: Value) -> tuple[Value, Value]:
    """The quotient and the remainder."""
    n, n_low = as_pair(count, high.dtype)
    quotient = _near_quotient(high, n)
    return quotient, fma(-quotient, n, high) + fma(-quotient, n_low, low)


def central_squares(squares: Value, squares_low: Value, high: Value, low: Value, count: Value) -> Value:
    """The sum of squared deviations from the true mean. What is within the rounding errors of 0 is 0."""
    shift, remainder = _divided(high, low, count)
    rest = fma(-shift, high, squares) + fma(-shift, low + remainder, squares_low)
    return select(rest < squares * 2.0 ** (4 - 2 * squares.dtype.fraction_bits), 0, rest)


def centre_high(mean: Value, high: Value, low: Value, count: Value) -> Value:
    """The true mean, rounded."""
    return mean + _divided(high, low, count)[0]


def centre_low(mean: Value, high: Value, low: Value, count: Value) -> Value:
    """What `centre_high` lacks."""
    shift, remainder = _divided(high, low, count)
    rest: Value = _near_quotient(remainder, count.to(mean.dtype))
    return two_sum(mean, shift)[1] + rest


def scaled_deviation(x: Value, scale: Value, high: Value, low: Value) -> Value:
    return fma(x, scale, -high) - low


def weighted_gap(x: Value, mean: Value, weight: Value) -> Value:
    """(x - mean) * weight, even if the difference overflows."""
    return select(abs(x - mean) < math.inf, (x - mean) * weight, (x * 0.5 - mean * 0.5) * weight * 2)
