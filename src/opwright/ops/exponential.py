"""Exponentials, logarithms, roots and powers."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from opwright.dispatch.entry import Entry, builtin
from opwright.ir import context
from opwright.ir.context import Check
from opwright.ir.elementwise import Elementwise, as_node, cast, floating
from opwright.ir.kinds import Constant, Map
from opwright.ir.node import Node
from opwright.ir.traced import is_symbolic, unboxed
from opwright.maths import exp as exponentials
from opwright.maths import log as logarithms
from opwright.maths import pairs, power, scalar
from opwright.maths.scalar import Value
from opwright.ops.activation import sigmoid
from opwright.ops.arithmetic import abs, as_divisor, counting, gate, minimum, square, where
from opwright.ops.define import ELEMENTWISE, Array, Listing, binary, helper, unary
from opwright.ops.logic import equal, isinf

_LN2 = math.log(2)


@unary(floating, lambda t, result, x: t * result, cost=14, takes_result=True)
def exp(x: Value) -> Value:
    """e to the power x."""
    return exponentials.exp(x)


_exp2_slope = helper(exponentials.exp2_slope, lambda t, *_: t * _LN2, None, cost=2)


@unary(floating, lambda t, result, x: t * _exp2_slope(result, x), cost=13, takes_result=True)
def exp2(x: Value) -> Value:
    """2 to the power x, exact on integers."""
    return exponentials.exp2(x)


@unary(floating, lambda t, _, x: t * exp(x), cost=22)
def expm1(x: Value) -> Value:
    """exp(x) - 1, accurate near 0."""
    return exponentials.expm1(x)


@unary(floating, lambda t, _, x: t / x, cost=22)
def log(x: Value) -> Value:
    """The natural logarithm."""
    return logarithms.log(x)


@unary(floating, lambda t, _, x: t / x * (1 / _LN2), cost=24)
def log2(x: Value) -> Value:
    """The logarithm to base 2, exact on powers of two."""
    return logarithms.log2(x)


@unary(floating, lambda t, _, x: t * math.log10(math.e) / x, cost=24)
def log10(x: Value) -> Value:
    """The logarithm to base 10, exact on powers of ten."""
    return logarithms.log10(x)


@unary(floating, lambda t, _, x: t / (1 + x), cost=34)
def log1p(x: Value) -> Value:
    """log(1 + x), accurate near 0."""
    return logarithms.log1p(x)


def _weight(t: Node, mine: Node, other: Node) -> Node:
    """As logsumexp has it: equal infinities share the gradient, unless they are negative."""
    share: Node = t * sigmoid(where(isinf(mine) & equal(mine, other), minimum(mine, 0), mine - other))
    return share


@binary(floating, lambda t, _, x, y: _weight(t, x, y), lambda t, _, x, y: _weight(t, y, x), cost=48)
def logaddexp(x: Value, y: Value) -> Value:
    """log(exp(x) + exp(y)), without overflow."""
    return logarithms.logaddexp(x, y)


@binary(
    floating,
    lambda t, _, x, y: gate(~(equal(x, 0) & (y <= 0)), t * log(y)),
    lambda t, _, x, y: t * (x / where(equal(x, 0) & equal(y, 0), 1, y)),
    cost=26,
)
def xlogy(x: Value, y: Value) -> Value:
    """x * log(y), and 0 where x is 0 unless y is NaN."""
    return logarithms.xlogy(x, y)


@unary(floating, lambda t, result, x: t / (2 * result), cost=10)
def sqrt(x: Value) -> Value:
    """The square root, correctly rounded."""
    return scalar.sqrt(x)


@unary(floating, lambda t, result, x: t * (-0.5 * result / x), cost=16)
def rsqrt(x: Value) -> Value:
    """1 / sqrt(x)."""
    return power.rsqrt(x)


@unary(floating, lambda t, result, x: t / (3 * (result * result)), cost=30)
def cbrt(x: Value) -> Value:
    """The real cube root, exact on cubes."""
    return power.cbrt(x)


@binary(
    floating,
    lambda t, size, x, y: t * (x / as_divisor(size)),
    lambda t, size, x, y: t * (y / as_divisor(size)),
    cost=16,
)
def hypot(x: Value, y: Value) -> Value:
    """sqrt(x**2 + y**2), without overflow or underflow on the way. Its gradient at the origin is 0."""
    return pairs.modulus(pairs.Pair(x, y))


def _by_base(t: Node, result: Node, x: Node, y: Node) -> Node:
    record = _by_number if isinstance(result, Map) and result.record is _by_number else _power
    overflows = abs(x) <= 2.0 ** -(x.dtype.part.working.bias + 1)  # 1 / x does, and 0 times that would be NaN
    share: Node = t * (y * record(x, where(equal(y, 0) & overflows, 1, y - 1)))
    return share


def _by_exponent(t: Node, result: Node, x: Node, y: Node) -> Node:
    share: Node = t * (result * log(where(equal(x, 0) & (y >= 0), 1, x)))
    return share


_power = Elementwise("pow", power.power, counting, 60, (_by_base, _by_exponent))
_by_number = helper(power.power_by_number, _by_base, _by_exponent, cost=60, types=counting)
half_power = helper(power.half_power, lambda t, result, x: t / (2 * result), cost=12)
_QUICK_POWERS: dict[float, Callable[[Node], Node]] = {
    2: square,
    0.5: half_power,
    -1: lambda x: 1 / x,
    3: helper(power.cube, lambda t, _, x: t * (3 * square(x)), cost=3, types=counting),
    -0.5: helper(power.inverse_half_power, lambda t, result, x: t * (-0.5 * result / (x + 0)), cost=18),
}
_ONLY_FOR_REALS = (3, -0.5)
ELEMENTWISE["pow"] = Listing(_power, 2, False)


def _negative_exponent(position: tuple[int, ...], value: int) -> Exception:
    return ValueError(f"pow: an integer cannot be raised to the power {value}; make the base floating with astype")


def _pow(x: Node, y: Node) -> Node:
    result = _power(x, y)
    if not result.dtype.is_inexact and y.dtype.kind == "signed":
        known = y.value if isinstance(y, Constant) and y.size else None if isinstance(y, Map) else y.number
        if known is None:
            context.current().checks.append(Check(y < 0, y, _negative_exponent))
        elif known < 0:
            raise _negative_exponent((), int(known))
    return result


def _quick_pow(x: Node, y: float) -> Node:
    base = cast(x, _pow(x, as_node(y)).dtype)
    return _power(base, y) if base.dtype.is_complex and y in _ONLY_FOR_REALS else _QUICK_POWERS[y](base)


def _pow_by_number(x: Node, y: Node) -> Node:
    """A Python number that a user's op is given, whose value only the kernel sees."""
    result = _pow(x, y)
    return _by_number(x, y) if result.dtype.is_float else result


_PLAIN = frozenset([float, int, np.ndarray])  # quick to rule out
_general, _quick, _by_argument = (Entry("pow", body, elementwise=True) for body in (_pow, _quick_pow, _pow_by_number))


@builtin(2)
def pow(x: Array, y: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """x to the power y. The Python numbers 2, 3, 0.5, -0.5 and -1 are as fast as products, roots and quotients."""
    if type(y) in (int, float) and y in _QUICK_POWERS:
        return _quick.call((y,), out, accumulate, x)
    if type(y) not in _PLAIN and is_symbolic(y) and unboxed(y).formula:
        return _by_argument.call((), out, accumulate, x, y)
    return _general.call((), out, accumulate, x, y)
