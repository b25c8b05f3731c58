"""The modified Bessel functions of the first kind, and sinc."""

from __future__ import annotations

import functools
import math

from opwright.ir.elementwise import Elementwise, floating
from opwright.ir.node import OPS, Node
from opwright.maths import bessel
from opwright.maths.scalar import Value
from opwright.ops.arithmetic import sign
from opwright.ops.define import helper, unary

_RATIO_COST = 90


@functools.cache
def _ratio(family: str, n: int) -> Elementwise:
    """The derivatives of the families in `maths/bessel.py` lead from each order to the next."""

    def partial(t: Node, ratio: Node, x: Node) -> Node:
        step = x * _ratio(family, n + 1)(x)
        share: Node = t * (-step if family == "sinc_ratio" else step if family == "ratio" else step - sign(x) * ratio)
        return share

    return Elementwise(f"{family}_{n}", functools.partial(getattr(bessel, family), n), floating, _RATIO_COST, [partial])


def _i1e_curvature(t: Node, slope: Node, x: Node) -> Node:
    """The slope is i0e(x) - i1e(x) / x - sign(x) i1e(x)."""
    of_ratio = x * _ratio("scaled_ratio", 2)(x) - sign(x) * _ratio("scaled_ratio", 1)(x)
    share: Node = t * (_i0e_slope(x) - of_ratio - sign(x) * slope)
    return share


_i1e_slope: Elementwise = helper(bessel.i1e_slope, _i1e_curvature, cost=24)
_i0e_slope: Elementwise = helper(bessel.i0e_slope, lambda t, slope, x: t * (_i1e_slope(x) - sign(x) * slope), cost=26)
_i1_slope = helper(bessel.i1_slope, lambda t, _, x: t * (OPS["i1"](x) - x * _ratio("ratio", 2)(x)), cost=60)
_sinc_slope = helper(
    bessel.sinc_slope, lambda t, _, x: t * (2 * _ratio("sinc_ratio", 1)(x) - math.pi**2 * OPS["sinc"](x)), cost=54
)


@unary(floating, lambda t, _, x: t * OPS["i1"](x), cost=40)
def i0(x: Value) -> Value:
    """The modified Bessel function of the first kind and order 0."""
    return bessel.i0(x)


@unary(floating, lambda t, _, x: t * _i0e_slope(x), cost=24)
def i0e(x: Value) -> Value:
    """exp(-|x|) * i0(x), without overflow on the way."""
    return bessel.i0e(x)


@unary(floating, lambda t, _, x: t * _i1_slope(x), cost=42)
def i1(x: Value) -> Value:
    """The modified Bessel function of the first kind and order 1."""
    return bessel.i1(x)


@unary(floating, lambda t, _, x: t * _i1e_slope(x), cost=26)
def i1e(x: Value) -> Value:
    """exp(-|x|) * i1(x), without overflow on the way."""
    return bessel.i1e(x)


@unary(floating, lambda t, _, x: t * _sinc_slope(x), cost=26)
def sinc(x: Value) -> Value:
    """sin(pi x) / (pi x), which is 1 at 0 and exactly 0 at the other integers."""
    return bessel.sinc(x)
