"""The modified Bessel functions of orders 0 and 1, and sinc, which is the spherical Bessel function of order 0.

Their higher derivatives are made of the ratios f(n, x) = I(n, x) / x**n, for which f(n)' = x f(n + 1), and of the like
ratios for sinc. Those have no pole at 0, as the usual formulas with 1 / x do.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from opwright.dtypes import FLOAT32, FLOAT64
from opwright.maths import exp, half_turns
from opwright.maths.pieces import Grid, far_piece, piece
from opwright.maths.polynomial import horner
from opwright.maths.scalar import Value, copysign, fma, lesser, rarely, select, sqrt

GRID: dict[object, Grid] = {FLOAT32: Grid(rate=1.0), FLOAT64: Grid(rate=0.75)}


def _tabled(name: str, x: Value, is_slope: bool = False) -> Value:
    """At |x|. The last piece leaves out 1 / sqrt(x), and for a slope a further 1 / x."""
    size, grid = abs(x), GRID[x.dtype]
    far = far_piece(f"bessel.{name}", 1 / size).value / sqrt(size)
    return rarely(grid.is_far(size), far / size if is_slope else far, piece(f"bessel.{name}", grid, size).value)


def _unscaled(scaled: Callable[[Value], Value], x: Value) -> Value:
    size = lesser(exp.reach(x.dtype), abs(x))
    return exp.power(size).times(scaled(size))


def i0e(x: Value) -> Value:
    return _tabled("I0E", x)


def i1e(x: Value) -> Value:
    return copysign(_tabled("I1E", x), x)


def i0(x: Value) -> Value:
    return _unscaled(i0e, x)


def i1(x: Value) -> Value:
    return copysign(_unscaled(lambda size: _tabled("I1E", size), x), x)


def i0e_slope(x: Value) -> Value:
    """It is 0 at the corner, as the slope of abs is."""
    return select(x.eq(0), 0, copysign(_tabled("I0E_SLOPE", x, True), -x))


def i1e_slope(x: Value) -> Value:
    return _tabled("I1E_SLOPE", x, True)


def i1_slope(x: Value) -> Value:
    return _unscaled(lambda size: _tabled("I1E", size) + i1e_slope(size), x)


def _series(x: Value, reach: float, first: float, rate: float, order: float) -> Value:
    """first * 0F1(; order + 1; rate * x**2), for |x| up to `reach`."""
    terms = [first]
    while abs(terms[-1]) > first * 2.0 ** -(x.dtype.fraction_bits + 4):
        terms.append(terms[-1] * rate * reach**2 / (len(terms) * (len(terms) + order)))
    return horner(x * x * reach**-2, terms)


def scaled_ratio(n: int, x: Value) -> Value:
    """exp(-|x|) I(n, x) / x**n, for n >= 1. The recurrence is stable enough from where the series ends."""
    size, reach = abs(x), 2 + n * n / 4
    before, ratio = i0e(x), _tabled("I1E", x) / size
    for k in range(1, n):
        before, ratio = ratio, fma(ratio, -2 * k, before) / (x * x)
    near = _series(x, reach, 1 / (2**n * math.factorial(n)), 0.25, n) * exp.exp_nonpositive(-size)
    return select(size < reach, near, ratio)


def ratio(n: int, x: Value) -> Value:
    return _unscaled(lambda size: scaled_ratio(n, size), x)


def sinc(x: Value) -> Value:
    """Adding 0 makes every zero positive."""
    return select(x.eq(0), 1, half_turns.with_parity(x, half_turns.sine(half_turns.remainder(x))) / x + 0)


def _sinc_difference(x: Value) -> Value:
    return sinc(x) - half_turns.with_parity(x, half_turns.cosine(half_turns.remainder(x)))


def _sinc_series(n: int, x: Value) -> tuple[Value, Value]:
    """Whether x is near enough to 0 for it, and its sum."""
    reach, first = 0.5 + (n - 1) / math.pi, math.pi ** (2 * n) / math.prod(range(1, 2 * n + 2, 2))
    return abs(x) < reach, _series(x, reach, first, -(math.pi**2) / 4, n + 0.5)


def sinc_slope(x: Value) -> Value:
    is_near, near = _sinc_series(1, x)
    return -select(is_near, x * near, _sinc_difference(x) / x)


def sinc_ratio(n: int, x: Value) -> Value:
    """h(n) for n >= 1, where h(0) is sinc and h(n)' = -x h(n + 1)."""
    before, ratio = sinc(x), _sinc_difference(x) / (x * x)
    for k in range(1, n):
        before, ratio = ratio, fma(ratio, 2 * k + 1, -(math.pi**2) * before) / (x * x)
    return select(*_sinc_series(n, x), ratio)
