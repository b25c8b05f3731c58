"""The normal distribution, the complement of erf, and their inverses."""

from __future__ import annotations

import math

from opwright.ir.elementwise import Elementwise, floating
from opwright.ir.node import Node
from opwright.maths import normal
from opwright.maths.scalar import Value, lesser
from opwright.ops.activation import density, erf_slope, limited
from opwright.ops.define import helper, unary

_ROOT_2 = math.sqrt(2)


@unary(floating, lambda t, _, x: -t * erf_slope(x), cost=44)
def erfc(x: Value) -> Value:
    """1 - erf(x), accurate in its tail."""
    return normal.erfc(x)


@unary(floating, lambda t, _, x: t * density(x), cost=44)
def ndtr(x: Value) -> Value:
    """The probability that a standard normal variable is below x."""
    return normal.ndtr(x)


def _log_ndtr_curvature(x: Node) -> Node:
    """Beyond the upper limit it is 0, and an infinite x would turn that into NaN."""
    curvature: Node = -_log_ndtr_slope(x) * _hazard_excess(limited(x, -math.inf))
    return curvature


_hazard_excess: Elementwise = helper(normal.hazard_excess, lambda t, _, x: t * (1 + _log_ndtr_curvature(x)), cost=64)
_log_ndtr_slope: Elementwise = helper(normal.log_ndtr_slope, lambda t, _, x: t * _log_ndtr_curvature(x), cost=62)


@unary(floating, lambda t, _, x: t * _log_ndtr_slope(x), cost=76)
def log_ndtr(x: Value) -> Value:
    """log(ndtr(x)), accurate on both sides."""
    return normal.log_ndtr(x)


# The textbook's slope, 2 x erfcx(x) - 2 / sqrt(pi), cancels.
@unary(floating, lambda t, result, x: t * (result * (-_ROOT_2 * _hazard_excess(-_ROOT_2 * x))), cost=28)
def erfcx(x: Value) -> Value:
    """exp(x**2) * erfc(x), without overflow or underflow on the way."""
    return normal.erfcx(x)


def _erfinv_slope(y: Value, x: Value) -> Value:
    return normal.erfinv_slope(y, 1 - abs(x))


def _erfcinv_slope(y: Value, x: Value) -> Value:
    return -normal.erfinv_slope(y, abs(lesser(x, 2 - x)))


# Each is a function of the result y alone, and reads the operand only to be more accurate.
_of_erfinv, _of_erfcinv = (
    helper(body, lambda t, slope, y, x: t * (2 * y * slope), None, cost=32) for body in (_erfinv_slope, _erfcinv_slope)
)
_of_ndtri = helper(normal.ndtri_slope, lambda t, slope, y, p: t * (y * slope), None, cost=34)


@unary(floating, lambda t, result, x: t * _of_erfinv(result, x), cost=50)
def erfinv(x: Value) -> Value:
    """The inverse of erf."""
    return normal.erfinv(x)


@unary(floating, lambda t, result, x: t * _of_erfcinv(result, x), cost=50)
def erfcinv(x: Value) -> Value:
    """The inverse of erfc, accurate down to the least positive number."""
    return normal.erfcinv(x)


@unary(floating, lambda t, result, x: t * _of_ndtri(result, x), cost=50)
def ndtri(x: Value) -> Value:
    """The inverse of ndtr: the standard normal quantile of the probability x."""
    return normal.ndtri(x)
