"""A floating number as a fraction and a power of two, or as a fraction and a whole part."""

from __future__ import annotations

import math

from opwright.dtypes import INT32
from opwright.ir.elementwise import Elementwise, cast, floating
from opwright.ir.node import Node
from opwright.maths import scalar
from opwright.maths.scalar import Value, copysign, select
from opwright.ops.arithmetic import where
from opwright.ops.define import helper
from opwright.ops.logic import isinf
from opwright.ops.rounding import copysign as with_sign
from opwright.ops.rounding import trunc


def _has_exponent(x: Value) -> Value:
    return (abs(x) > 0) & (abs(x) < math.inf)


def _times_power_of_two(x: Value, n: Value) -> Value:
    """Rounded once. Beyond the limit the result is 0 or infinite anyway."""
    limit = 2 * x.dtype.bias - 4
    power = scalar.lesser(scalar.greater(scalar.exponent(x) + n, -limit), limit)
    return select(_has_exponent(x), copysign(scalar.ldexp(scalar.mantissa(x), power), x), x)


def _binary_exponent(x: Value) -> Value:
    return select(_has_exponent(x), scalar.exponent(x) + 1, 0)


_scaled: Elementwise = helper(_times_power_of_two, lambda t, _, x, n: _scaled(t, n), None, cost=12, types=floating)
_exponent = helper(_binary_exponent, cost=6)


def ldexp(x: Node, n: Node) -> Node:
    return _scaled(x, cast(n, x.dtype))


def frexp(x: Node) -> tuple[Node, Node]:
    return _scaled(x, -_exponent(x)), cast(_exponent(x), INT32)


def modf(x: Node) -> tuple[Node, Node]:
    return where(isinf(x) | (x <= trunc(x)) & (x >= trunc(x)), with_sign(0, x), x - trunc(x)), trunc(x)
