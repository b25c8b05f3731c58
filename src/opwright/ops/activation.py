"""Activation functions."""

from __future__ import annotations

from typing import Literal

from opwright.dispatch.entry import Entry, builtin
from opwright.dtypes import ALL
from opwright.ir.elementwise import Elementwise, floating, same
from opwright.ir.node import OPS, Node
from opwright.maths import activation, log
from opwright.maths.activation import GELU_CUBIC, GELU_LINEAR
from opwright.maths.scalar import Value, select
from opwright.ops.arithmetic import clip, gate
from opwright.ops.define import ELEMENTWISE, Array, Listing, helper, unary

_FLAT = 1000  # beyond this every slope here is exactly 0 or 1; an infinite x would turn it into NaN


def limited(x: Node, lowest: float = -_FLAT) -> Node:
    clipped: Node = clip(x, lowest, _FLAT)
    return clipped


@unary(same(ALL), lambda t, result, x: gate(result > 0, t), takes_result=True, keeps_zeros=True)
def relu(x: Value) -> Value:
    """x where it is above 0 or NaN, otherwise 0."""
    return select(x <= 0, 0, x)


sigmoid_slope = helper(activation.sigmoid_slope, lambda t, slope, x: t * (slope * OPS["tanh"](-0.5 * x)), cost=22)


@unary(floating, lambda t, _, x: t * sigmoid_slope(x), cost=22)
def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x))."""
    return activation.sigmoid(x)


def _curvature(x: Node, linear: float, cubic: float) -> Node:
    """The second derivative of x * sigmoid(linear * x + cubic * x**3)."""
    x = limited(x)
    gate, rate = x * (linear + cubic * (x * x)), linear + 3 * cubic * (x * x)
    bend = 2 * rate + x * (6 * cubic * x + rate * rate * OPS["tanh"](-0.5 * gate))
    curvature: Node = sigmoid_slope(gate) * bend
    return curvature


_silu_slope = helper(activation.silu_slope, lambda t, _, x: t * _curvature(x, 1, 0), cost=26)
_gelu_tanh_slope = helper(
    activation.gelu_tanh_slope, lambda t, _, x: t * _curvature(x, GELU_LINEAR, GELU_CUBIC), cost=32
)


@unary(floating, lambda t, _, x: t * _silu_slope(x), cost=26)
def silu(x: Value) -> Value:
    """x * sigmoid(x)."""
    return activation.silu(x)


@unary(floating, lambda t, _, x: t * sigmoid(x), cost=36)
def softplus(x: Value) -> Value:
    """log(1 + exp(x))."""
    return activation.softplus(x)


@unary(floating, lambda t, _, x: t * sigmoid(-x), cost=36)
def log_sigmoid(x: Value) -> Value:
    """log(sigmoid(x)), accurate on both sides."""
    return -activation.softplus(-x)


@unary(floating, lambda t, _, x: t / (x * (1 - x)), cost=42)
def logit(x: Value) -> Value:
    """log(x / (1 - x)), the inverse of sigmoid."""
    return log.logit(x)


erf_slope = helper(activation.erf_slope, lambda t, slope, x: t * (-2 * limited(x) * slope), cost=18)
density = helper(activation.normal_density, lambda t, height, x: t * (-limited(x) * height), cost=18)
_gelu_slope = helper(activation.gelu_slope, lambda t, _, x: t * ((2 - limited(x) * limited(x)) * density(x)), cost=38)


@unary(floating, lambda t, _, x: t * erf_slope(x), cost=18)
def erf(x: Value) -> Value:
    """The error function."""
    return activation.erf(x)


_GELUS: dict[str, Elementwise] = {
    "none": helper(activation.gelu, lambda t, _, x: t * _gelu_slope(x), cost=40),
    "tanh": helper(activation.gelu_tanh, lambda t, _, x: t * _gelu_tanh_slope(x), cost=30),
}
ELEMENTWISE["gelu"] = Listing(_GELUS["none"], 1, False)


def _gelu(x: Node, approximate: str) -> Node:
    if not isinstance(approximate, str) or approximate not in _GELUS:
        raise ValueError(f"gelu: approximate is {approximate!r}; it must be 'none' or 'tanh'")
    return _GELUS[approximate](x)


_gelu_entry = Entry("gelu", _gelu, elementwise=True)


@builtin(1)
def gelu(
    x: Array, approximate: Literal["none", "tanh"] = "none", *, out: Array | None = None, accumulate: bool = False
) -> Array:
    """x times the probability that a standard normal variable is below x, or the usual tanh form of that."""
    return _gelu_entry.call((approximate,), out, accumulate, x)
