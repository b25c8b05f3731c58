"""Trigonometric and hyperbolic functions, and their inverses."""

from __future__ import annotations

from opwright.ir.elementwise import Elementwise, floating
from opwright.ir.node import OPS
from opwright.maths import exact, hyperbolic, inverse_trig, trig
from opwright.maths.scalar import Value
from opwright.ops.activation import sigmoid_slope
from opwright.ops.define import binary, helper, unary
from opwright.ops.exponential import sqrt

_gap = helper(exact.one_minus_square, lambda t, _, x: t * (-2 * x))
_atan_slope = helper(inverse_trig.atan_slope, lambda t, slope, x: t * (-2 * (x * slope) * slope), cost=12)
_asinh_slope = helper(hyperbolic.asinh_slope, lambda t, slope, x: t * (-(x * slope) * slope * slope), cost=18)
_acosh_slope = helper(hyperbolic.acosh_slope, lambda t, slope, x: t * (-(x * slope) * slope * slope), cost=18)
_atan2_slope: Elementwise = helper(
    inverse_trig.atan2_slope,
    lambda t, slope, a, b: t * ((_atan2_slope(b, a) - slope) * (_atan2_slope(b, a) + slope)),
    lambda t, slope, a, b: t * (-2 * slope * _atan2_slope(b, a)),
    cost=18,
)


@unary(floating, lambda t, _, x: t * OPS["cos"](x), cost=22)
def sin(x: Value) -> Value:
    """The sine of an angle in radians, however large."""
    return trig.sin(x)


@unary(floating, lambda t, _, x: t * -sin(x), cost=22)
def cos(x: Value) -> Value:
    """The cosine of an angle in radians, however large."""
    return trig.cos(x)


@unary(floating, lambda t, result, x: t * (1 + result * result), cost=30)
def tan(x: Value) -> Value:
    """The tangent of an angle in radians, however large."""
    return trig.tan(x)


@unary(floating, lambda t, _, x: t / sqrt(_gap(x)), cost=22)
def asin(x: Value) -> Value:
    """The inverse sine, in [-pi/2, pi/2]."""
    return inverse_trig.asin(x)


@unary(floating, lambda t, _, x: -t / sqrt(_gap(x)), cost=22)
def acos(x: Value) -> Value:
    """The inverse cosine, in [0, pi]."""
    return inverse_trig.acos(x)


@unary(floating, lambda t, _, x: t * _atan_slope(x), cost=20)
def atan(x: Value) -> Value:
    """The inverse tangent, in [-pi/2, pi/2]."""
    return inverse_trig.atan(x)


@binary(floating, lambda t, _, x, y: t * _atan2_slope(y, x), lambda t, _, x, y: -t * _atan2_slope(x, y), cost=38)
def atan2(x: Value, y: Value) -> Value:
    """The angle in [-pi, pi] whose sine and cosine are in proportion to x and y."""
    return inverse_trig.atan2(x, y)


@unary(floating, lambda t, _, x: t * OPS["cosh"](x), cost=26)
def sinh(x: Value) -> Value:
    """The hyperbolic sine."""
    return hyperbolic.sinh(x)


@unary(floating, lambda t, _, x: t * sinh(x), cost=18)
def cosh(x: Value) -> Value:
    """The hyperbolic cosine."""
    return hyperbolic.cosh(x)


@unary(floating, lambda t, _, x: t * (4 * sigmoid_slope(2 * x)), cost=30)  # 1 - tanh(x)**2 cancels
def tanh(x: Value) -> Value:
    """The hyperbolic tangent."""
    return hyperbolic.tanh(x)


@unary(floating, lambda t, _, x: t * _asinh_slope(x), cost=32)
def asinh(x: Value) -> Value:
    """The inverse hyperbolic sine."""
    return hyperbolic.asinh(x)


@unary(floating, lambda t, _, x: t * _acosh_slope(x), cost=30)
def acosh(x: Value) -> Value:
    """The inverse hyperbolic cosine."""
    return hyperbolic.acosh(x)


@unary(floating, lambda t, _, x: t / _gap(x), cost=24)
def atanh(x: Value) -> Value:
    """The inverse hyperbolic tangent."""
    return hyperbolic.atanh(x)
