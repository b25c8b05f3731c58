"""The gamma function and its kin."""

from __future__ import annotations

import functools
import operator

from opwright.dispatch.entry import Entry, builtin
from opwright.ir.elementwise import Elementwise, floating
from opwright.ir.node import Node
from opwright.maths import gamma as maths
from opwright.maths.polygamma import polygamma as higher_polygamma
from opwright.maths.scalar import Value
from opwright.ops.define import ELEMENTWISE, Array, binary, helper, unary

_HIGHEST_ORDER = 170  # the next factorial overflows float64


def _derivative(n: int, x: Node) -> Node:
    """Of digamma."""
    return _of_order(n)(x)


@unary(floating, lambda t, _, x: t * _derivative(0, x), cost=56)
def lgamma(x: Value) -> Value:
    """log(|gamma(x)|), which is infinite at 0 and at the negative integers."""
    return maths.lgamma(x)


@unary(floating, lambda t, result, x: t * (result * _derivative(0, x)), cost=90)
def gamma(x: Value) -> Value:
    """The gamma function. At the integers up to 31 it is the factorial of x - 1, correctly rounded."""
    return maths.gamma(x)


@unary(floating, lambda t, _, x: t * _derivative(1, x), cost=54)
def digamma(x: Value) -> Value:
    """The derivative of lgamma."""
    return maths.digamma(x)


@functools.cache
def _of_order(n: int) -> Elementwise:
    if not n:
        return ELEMENTWISE["digamma"].record
    body = maths.trigamma if n == 1 else functools.partial(higher_polygamma, n)
    cost = 36 if n == 1 else 100 + 50 * n.bit_length()
    return Elementwise(f"polygamma_{n}", body, floating, cost, [lambda t, _, x: t * _derivative(n + 1, x)])


def _polygamma(x: Node, n: int) -> Node:
    try:
        order = operator.index(n)
    except TypeError:
        raise TypeError(f"polygamma: n is {n!r}; it must be one integer, and comes before x") from None
    if not 0 <= order <= _HIGHEST_ORDER:
        raise ValueError(f"polygamma: n is {order}; it must be from 0 to {_HIGHEST_ORDER}")
    return _of_order(order)(x)


_polygamma_entry = Entry("polygamma", _polygamma, elementwise=True)


@builtin(2)
def polygamma(n: int, x: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """The nth derivative of digamma, for an integer n from 0 to 170."""
    return _polygamma_entry.call((n,), out, accumulate, x)


_betaln_slope = helper(
    maths.betaln_slope,
    lambda t, _, a, b: t * (_derivative(1, a) - _derivative(1, a + b)),
    lambda t, _, a, b: -t * _derivative(1, a + b),
    cost=140,
)


@binary(floating, lambda t, _, x, y: t * _betaln_slope(x, y), lambda t, _, x, y: t * _betaln_slope(y, x), cost=240)
def betaln(x: Value, y: Value) -> Value:
    """lgamma(x) + lgamma(y) - lgamma(x + y), accurate however large either is."""
    return maths.betaln(x, y)
