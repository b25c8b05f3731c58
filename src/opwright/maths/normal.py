"""The tails of the normal distribution and of erf, and their inverses.

A tail is a bell curve times a slowly varying factor, which has a table. Its last piece leaves out a further 1 / x.
"""

from __future__ import annotations

import math

from opwright.dtypes import FLOAT32, FLOAT64
from opwright.maths.activation import bell, normal_density
from opwright.maths.exact import fast_two_sum, one_minus_square
from opwright.maths.log import log_pair
from opwright.maths.pieces import Grid, far_piece, piece
from opwright.maths.scalar import Value, fma, greater, lesser, rarely, select

TAIL_GRID: Grid = Grid(rate=1.0)
# The argument is minus a logarithm, so these reach as far as the least subnormal number takes it.
INVERSE_GRID: dict[object, Grid] = {FLOAT32: Grid(rate=2.4375, bits=1), FLOAT64: Grid(rate=0.34, bits=1)}
_ONLY_THE_SQUARE = 2.0**40  # from here log_ndtr(-x) rounds to -x**2 / 2


def _decaying(name: str, size: Value) -> Value:
    far = far_piece(f"normal.{name}", 1 / size).value / size
    return rarely(TAIL_GRID.is_far(size), far, piece(f"normal.{name}", TAIL_GRID, size).value)


def erfc(x: Value) -> Value:
    tail = bell(x, -1).times(_decaying("ERFCX", abs(x)))
    return select(x < 0, 2 - tail, tail)


def erfcx(x: Value) -> Value:
    scaled = _decaying("ERFCX", abs(x))
    return rarely(x < 0, bell(x, 1).times(x.like(2)) - scaled, scaled)


def _tail(x: Value) -> Value:
    """ndtr(-|x|)"""
    return bell(x, -0.5).times(_mills(x))


def _mills(x: Value) -> Value:
    """ndtr(-|x|) / exp(-x**2 / 2)"""
    return _decaying("MILLS", lesser(_ONLY_THE_SQUARE, abs(x)))


def ndtr(x: Value) -> Value:
    return select(x > 0, 1 - _tail(x), _tail(x))


def log_ndtr(x: Value) -> Value:
    """One logarithm serves both sides: of the tail's factor on the left, and of 1 minus the tail on the right."""
    rest, rest_low = fast_two_sum(x.like(1), -_tail(x))
    high, low = log_pair(select(x > 0, rest, _mills(x)), select(x > 0, rest_low, 0))
    left = lesser(0, x)
    return -abs(fma(-0.5 * left, left, high + low))


def _left_hazard(x: Value) -> tuple[Value, Value]:
    """The slope of log_ndtr at -|x|, and how much that exceeds |x|."""
    excess = _decaying("HAZARD_EXCESS", abs(x))
    return abs(x) + excess, excess


def log_ndtr_slope(x: Value) -> Value:
    """The density over ndtr. On the right, ndtr is 1 minus the density over the slope on the left."""
    left, curve = _left_hazard(x)[0], bell(x, -0.5)
    ratio = 1 / (1 - normal_density(x) / left)
    return select(x > 0, curve.times(ratio * (1 / math.sqrt(2 * math.pi))), left)


def hazard_excess(x: Value) -> Value:
    """x plus the slope of log_ndtr, a sum that would cancel on the left."""
    return select(x > 0, x + log_ndtr_slope(x), _left_hazard(x)[1])


def inverse_inside(name: str, x: Value, gap: Value) -> Value:
    """A multiple of erfinv(x), given 1 - x**2, which must be above 0. It is x times a function of -log(1 - x**2)."""
    high, low = log_pair(gap)
    return x * piece(f"normal.{name}", INVERSE_GRID[x.dtype], greater(0, -high - low)).value


def _inverse(name: str, x: Value, gap: Value) -> Value:
    return rarely(~(gap > 0), select(gap.eq(0), x * math.inf, math.nan), inverse_inside(name, x, gap))


def erfinv(x: Value) -> Value:
    return _inverse("ERFINV", x, one_minus_square(x))


def erfcinv(y: Value) -> Value:
    return _inverse("ERFINV", 1 - y, 2 * fma(-0.5 * y, y, y))


def ndtri(p: Value) -> Value:
    return _inverse("NDTRI", fma(p, 2, -1), fma(-4 * p, p, 4 * p))


def erfinv_slope(y: Value, tail: Value) -> Value:
    """Given the result y and erfc(|y|). The textbook's exp(y**2) would magnify the error of y."""
    return select(tail.eq(0), math.inf, _decaying("ERFCX", abs(y)) * (math.sqrt(math.pi) / 2) / tail)


def ndtri_slope(y: Value, p: Value) -> Value:
    tail = lesser(p, 1 - p)
    return select(tail.eq(0), math.inf, _mills(y) * math.sqrt(2 * math.pi) / abs(tail))
