"""Activations, erf, and the normal distribution behind gelu."""

from __future__ import annotations

import math

from opwright.dtypes import FLOAT32, FLOAT64
from opwright.maths import exp
from opwright.maths.coefficients.exponential import ERF, ERF_PIECES, NORMAL_TAIL
from opwright.maths.exact import nearest_product, two_product
from opwright.maths.log import log1p_of_fraction
from opwright.maths.polynomial import horner
from opwright.maths.scalar import Value, copysign, fma, greater, ldexp, lesser, lookup, select

_TAIL_CENTRE = 4
ERF_STEP = {FLOAT32: 17 / 64, FLOAT64: 25 / 64}  # erf rounds to 1 within the last of its pieces
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715


def sigmoid(x: Value) -> Value:
    small = exp.exp_nonpositive(-abs(x))
    share = small / (1 + small)
    return select(x < 0, share, 1 - share)


def sigmoid_slope(x: Value) -> Value:
    small = exp.exp_nonpositive(-abs(x))
    return small / fma(small, small + 2, 1)


def _times_sigmoid(x: Value, gate: Value) -> Value:
    """x * sigmoid(gate), for equal signs. It is scaled last, since the product outlasts a subnormal sigmoid."""
    small, finite = exp.power(greater(-exp.reach(x.dtype), -abs(gate))), exp.clamped(x, exp.reach(x.dtype))
    share = small.unscaled / (1 + small.value)
    return select(gate > 0, fma(-finite, ldexp(share, small.n), x), ldexp(finite * share, small.n))


def _times_sigmoid_slope(x: Value, gate: Value, rate: Value) -> Value:
    """Given the gate at |x|, and |x| times its slope there. The slopes at x and -x add up to 1."""
    small = exp.power(greater(-exp.reach(x.dtype), -gate))
    head = ldexp(small.head, small.n)
    crossing = fma(
        head, small.rest, (1 - lesser(4 * exp.reach(x.dtype), rate)) + head
    )  # the sum is exact near its zero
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


def _bell(x: Value, rate: float) -> exp.Power:
    """e**(-rate x**2), for a power of two as the rate. The square's rounding error would grow with x."""
    size = lesser(math.sqrt(exp.reach(x.dtype) / rate), abs(x))
    return exp.power(*two_product(size, size * -rate))


def erf_slope(x: Value) -> Value:
    bell = _bell(x, 1)
    return ldexp(bell.unscaled * (2 / math.sqrt(math.pi)), bell.n)


def normal_density(x: Value) -> Value:
    bell = _bell(x, 0.5)
    return ldexp(bell.unscaled * (1 / math.sqrt(2 * math.pi)), bell.n)


def _normal_tail(x: Value, factor: Value | None = None) -> Value:
    """factor * P(X > |x|), for |x| >= 1."""
    bell, inverse = _bell(x, 0.5), 1 / (abs(x) + _TAIL_CENTRE)
    ratio = inverse * horner(fma(inverse, -2 * _TAIL_CENTRE, 1), NORMAL_TAIL[x.dtype])
    return ldexp(bell.unscaled * (ratio if factor is None else ratio * factor), bell.n)


def erf(x: Value) -> Value:
    dtype, step = x.dtype, ERF_STEP[x.dtype]
    size = lesser((len(ERF_PIECES[dtype][0]) - 0.6) * step, abs(x))
    piece, n = nearest_product(size, 1 / step)
    coefficients = [lookup(column, piece, dtype) for column in ERF_PIECES[dtype]]
    return copysign(horner(fma(n, -step, size), coefficients), x)


def _central_probability(x: Value) -> Value:
    """P(X < x) for |x| <= 1."""
    scaled = x * math.sqrt(0.125)
    return fma(scaled, horner(0.5 * x * x, ERF[x.dtype]), scaled) + 0.5


def normal_probability(x: Value) -> Value:
    tail = _normal_tail(x)
    return select(abs(x) < 1, _central_probability(x), select(x < 0, tail, 1 - tail))


def gelu(x: Value) -> Value:
    tail = _normal_tail(x, exp.clamped(x, exp.reach(x.dtype)))
    return select(abs(x) < 1, x * _central_probability(x), select(x < 0, tail, x - tail))
