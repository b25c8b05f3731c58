"""Rounding to integers, and the ops that work on a floating number's sign and last place."""

from __future__ import annotations

import functools
import math
import operator

from opwright.dispatch.entry import Entry, builtin
from opwright.dtypes import ALL, BOOL, FLOAT32, FLOAT64, DType
from opwright.ir.elementwise import Elementwise, cast, floating, given, partwise, rounded, same
from opwright.ir.node import Node
from opwright.maths import scalar, textbook
from opwright.maths.scalar import Value, select
from opwright.ops.arithmetic import on_parts, sign
from opwright.ops.define import ELEMENTWISE, Array, Listing, binary, unary


@unary(same(ALL))
def ceil(x: Value) -> Value:
    """The least integer that is not below x, in the type of x."""
    return -scalar.floor(-x) if x.dtype.is_float else x


@unary(same(ALL))
def trunc(x: Value) -> Value:
    """x without its fraction, in the type of x."""
    return scalar.copysign(scalar.floor(abs(x)), x) if x.dtype.is_float else x


_nearest = Elementwise("round", lambda x: scalar.rint(x) if x.dtype.is_float else x, same(ALL))
partwise(_nearest)


def _round(x: Node, decimals: int) -> Node:
    """As NumPy and PyTorch do it: scale by a power of ten, round, and scale back."""
    try:
        decimals = operator.index(decimals)
    except TypeError:
        raise TypeError(f"round: decimals is {decimals!r}; it must be an integer") from None
    if not decimals or (decimals > 0 and not given("round", x).dtype.is_inexact):
        return _nearest(x)
    if not given("round", x).dtype.is_inexact:
        return cast(_round(cast(x, FLOAT64), decimals), x.dtype)
    scale = 10.0 ** abs(decimals) if abs(decimals) <= 308 else math.inf
    return on_parts(lambda part: _nearest(part * scale) / scale if decimals > 0 else _nearest(part / scale) * scale, x)


_round_entry = Entry("round", _round, elementwise=True)


@builtin(1)
def round(x: Array, decimals: int = 0, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """The nearest number with so many decimal places, in the type of x. A tie goes to the even one."""
    return _round_entry.call((decimals,), out, accumulate, x)


@binary(floating, lambda t, result, x, y: t * (sign(x) * sign(result)), None)
def copysign(x: Value, y: Value) -> Value:
    """|x| with the sign of y."""
    return scalar.copysign(x, y)


@unary(same(ALL, BOOL))
def signbit(x: Value) -> Value:
    """Whether x has a minus sign, as -0.0 does."""
    return scalar.copysign(1, x) < 0 if x.dtype.is_float else x < 0


def _library_neighbour(x: Value, y: Value, dtype: DType) -> Value:
    return textbook.library("nextafter", x.to(dtype), y.to(dtype)).to(x.dtype)


@textbook.form(_library_neighbour)
def _neighbour(x: Value, y: Value, dtype: DType) -> Value:
    """Neighbours of one sign have neighbouring bits."""
    bits = select(x.eq(0), scalar.copysign(0, y), x).to(dtype).bits
    moved = select(x.eq(0) | ((x < y) ^ (x < 0)), bits + 1, bits - 1).view(dtype).to(x.dtype)
    return select((x < y) | (y < x), moved, select(x.eq(y), y, math.nan))


@functools.cache
def _stepping(dtype: DType) -> Elementwise:
    """A half value is held in float32 inside an op, so each type needs its own record."""
    name = f"nextafter_{dtype}" if dtype.is_half else "nextafter"
    return Elementwise(name, lambda x, y: _neighbour(x, y, dtype if dtype.is_half else x.dtype), floating, 8, _ONLY_X)


def _nextafter(x: Node, y: Node) -> Node:
    result = _stepping(FLOAT32)(x, y)
    dtype = result.dtype
    return _stepping(dtype)(rounded(x, dtype), rounded(y, dtype)) if dtype.is_half else result


_ONLY_X = (lambda t, *_: t, None)
_nextafter_entry = Entry("nextafter", _nextafter, elementwise=True)
ELEMENTWISE.update(round=Listing(_nearest, 1, False), nextafter=Listing(_stepping(FLOAT32), 2, False))


@builtin(2)
def nextafter(x: Array, y: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """The number of their type that follows x on the way to y."""
    return _nextafter_entry.call((), out, accumulate, x, y)
