"""Activations, erf, and the normal distribution behind gelu."""

from __future__ import annotations

import math

from opwright.dtypes import FLOAT32, FLOAT64
from opwright.maths import exp, pieces, textbook
from opwright.maths.coefficients.exponential import ERF_PIECES
from opwright.maths.exact import nearest_product, two_product
from opwright.maths.log import log1p_of_fraction
from opwright.maths.polynomial import horner
from opwright.maths.scalar import Value, copysign, fma, greater, ldexp, lesser, lookup, select

ERF_STEP = {FLOAT32: 17 / 64, FLOAT64: 25 / 64}  # erf rounds to 1 within the last of its pieces
GELU_GRID = {FLOAT32: pieces.Grid(rate=1.0), FLOAT64: pieces.Grid(rate=0.375)}  # they end where it underflows
NEAR_PIECES = {FLOAT32: 4, FLOAT64: 3}  # these need no exponential
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715


def sigmoid(x: Value) -> Value:
    small = exp.exp_nonpositive(-abs(x))
    share = small / (1 + small)
    return select(x < 0, share, 1 - share)


def sigmoid_slope(x: Value) -> Value:
    small = exp.exp_nonpositive(-abs(x))
    return small / fma(small, small + 2, 1)


def _gated(x: Value, finite: Value, share: Value, n: Value) -> Value:
    """x * p below 0 and x * (1 - p) above, with p = share * 2**floor(n). The product outlasts a subnormal p."""
    return select(x > 0, fma(-finite, ldexp(share, n), x), ldexp(finite * share, n))


def _times_sigmoid(x: Value, gate: Value) -> Value:
    """x * sigmoid(gate), for equal signs."""
    small = exp.power(greater(-exp.reach(x.dtype), -abs(gate)))
    return _gated(x, exp.clamped(x, exp.reach(x.dtype)), small.unscaled / (1 + small.value), small.n)


def _times_sigmoid_slope(x: Value, gate: Value, rate: Value) -> Value:
    """Given the gate at |x|, and |x| times its slope there. The slopes at x and -x add up to 1."""
    small = exp.power(greater(-exp.reach(x.dtype), -gate))
    head = ldexp(small.head, small.n)
    limited = lesser(4 * exp.reach(x.dtype), rate)
    crossing = fma(head, small.rest, (1 - limited) + head)  # the sum is exact near its zero
    left = ldexp(small.unscaled * crossing / fma(small.value, small.value + 2, 1), small.n)
    return select(x < 0, left, 1 - left)


def silu(x: Value) -> Value:
    return _times_sigmoid(x, x)


def silu_slope(x: Value) -> Value:
    return _times_sigmoid_slope(x, abs(x), abs(x))


def gelu_tanh(x: Value) -> Value:
    """1 + tanh(u) is 2 sigmoid(2u), which does not cancel."""
    return _times_sigmoid(x, x * fma(x * x, GELU_CUBIC, GELU_LINEAR))


def gelu_tanh_slope(x: Value) -> Value:
    gate, rate = (abs(x) * fma(x * x, factor * GELU_CUBIC, GELU_LINEAR) for factor in (1, 3))
    return _times_sigmoid_slope(x, gate, rate)


def softplus(x: Value) -> Value:
    return greater(0, x) + log1p_of_fraction(exp.exp_nonpositive(-abs(x)))


def bell(x: Value, rate: float) -> exp.Power:
    """e**(rate x**2), for a power of two as the rate. The square's rounding error would grow with x."""
    size = lesser(math.sqrt(exp.reach(x.dtype) / abs(rate)), abs(x))
    return exp.power(*two_product(size, size * rate))


def erf_slope(x: Value) -> Value:
    curve = bell(x, -1)
    return ldexp(curve.unscaled * (2 / math.sqrt(math.pi)), curve.n)


def normal_density(x: Value) -> Value:
    curve = bell(x, -0.5)
    return ldexp(curve.unscaled * (1 / math.sqrt(2 * math.pi)), curve.n)


def erf(x: Value) -> Value:
    dtype, step = x.dtype, ERF_STEP[x.dtype]
    size = lesser((len(ERF_PIECES[dtype][0]) - 0.6) * step, abs(x))
    piece, n = nearest_product(size, 1 / step)
    coefficients = [lookup(column, piece, dtype) for column in ERF_PIECES[dtype]]
    return copysign(horner(fma(n, -step, size), coefficients), x)


def _normal_piece(x: Value, table: str) -> tuple[Value, Value, Value]:
    """x limited to the pieces, and a function of |x| as a share and an exponent n."""
    grid = GELU_GRID[x.dtype]
    finite = exp.clamped(x, 14.9 / grid.rate)
    size = abs(finite)
    curve = exp.power(*two_product(size, select(grid.is_from(NEAR_PIECES[x.dtype], size), size * -0.5, 0)))
    share = curve.head * pieces.piece(table, grid, size).value
    return finite, fma(share, curve.rest, share), curve.n


def _library_probability(x: Value) -> Value:
    return 0.5 * textbook.library("erfc", x * -math.sqrt(0.5))


@textbook.form(lambda x: greater(-exp.reach(x.dtype), x) * _library_probability(x))
def gelu(x: Value) -> Value:
    return _gated(x, *_normal_piece(x, "normal.GELU"))


@textbook.form(lambda x: _library_probability(x) + exp.clamped(x, exp.reach(x.dtype)) * normal_density(x))
def gelu_slope(x: Value) -> Value:
    left = ldexp(*_normal_piece(x, "normal.GELU_SLOPE")[1:])
    return select(x < 0, left, 1 - left)
