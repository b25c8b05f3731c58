"""Comparisons, logical and bitwise ops, and tests for special values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from opwright.dispatch.entry import Entry, builtin
from opwright.dtypes import ALL, BOOL, FLOAT64, INT64, INTEGERS, UINT64, DType
from opwright.ir import context, shapes
from opwright.ir.elementwise import Elementwise, cast, fits, given, rounded, same
from opwright.ir.kinds import Input
from opwright.ir.node import Node
from opwright.maths.scalar import Value, constant, select
from opwright.ops.define import ELEMENTWISE, Array, Listing, binary, unary


def _comparable(x: Node, y: Node) -> list[Node]:
    """A Python number as the array's type holds it; an integer beyond that type's range keeps its value."""
    dtype = context.promotion().common([x, y])

    def prepared(node: Node) -> Node:
        if node.number is None:
            return node
        if fits(node, dtype):
            return rounded(node, dtype)
        wide = next((wide for wide in (INT64, UINT64) if fits(node, wide)), None)
        return cast(node, wide) if wide else shapes.constant(math.inf if node.number > 0 else -math.inf, FLOAT64)

    return [prepared(x), prepared(y)]


def _comparing(op: str, nodes: Sequence[Node]) -> tuple[Sequence[DType], DType]:
    """No type holds both int64 and uint64, and float64 would round them."""
    if all(node.dtype.is_integer for node in nodes) and context.promotion().common(nodes).is_float:
        return [INT64 if node.dtype.kind == "signed" else UINT64 for node in nodes], BOOL
    return same(ALL, BOOL)(op, nodes)


def _compared(relation: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    if x.dtype is y.dtype:
        return relation(x, y)
    signed = x if x.dtype is INT64 else y
    ranks = constant(int(signed is y), INT64), constant(int(signed is x), INT64)
    return select(signed < 0, relation(*ranks), relation(x.to(UINT64), y.to(UINT64)))


_comparison = binary(_comparing, prepare=_comparable)


@_comparison
def equal(x: Value, y: Value) -> Value:
    """x == y."""
    return _compared(Value.eq, x, y)


@_comparison
def not_equal(x: Value, y: Value) -> Value:
    """x != y."""
    return _compared(Value.ne, x, y)


@_comparison
def less(x: Value, y: Value) -> Value:
    """x < y."""
    return _compared(Value.__lt__, x, y)


@_comparison
def less_equal(x: Value, y: Value) -> Value:
    """x <= y."""
    return _compared(Value.__le__, x, y)


@_comparison
def greater(x: Value, y: Value) -> Value:
    """x > y."""
    return _compared(Value.__gt__, x, y)


@_comparison
def greater_equal(x: Value, y: Value) -> Value:
    """x >= y."""
    return _compared(Value.__ge__, x, y)


def _logical(op: str, nodes: Sequence[Node]) -> tuple[Sequence[DType], DType]:
    return [BOOL] * len(nodes), BOOL


@binary(_logical)
def logical_and(x: Value, y: Value) -> Value:
    """Whether neither is 0."""
    return x & y


@binary(_logical)
def logical_or(x: Value, y: Value) -> Value:
    """Whether either is not 0."""
    return x | y


@binary(_logical)
def logical_xor(x: Value, y: Value) -> Value:
    """Whether exactly one is not 0."""
    return x ^ y


@unary(_logical)
def logical_not(x: Value) -> Value:
    """Whether x is 0."""
    return ~x


_bitwise = same((BOOL, *INTEGERS))


@binary(_bitwise)
def bitwise_and(x: Value, y: Value) -> Value:
    """x & y."""
    return x & y


@binary(_bitwise)
def bitwise_or(x: Value, y: Value) -> Value:
    """x | y."""
    return x | y


@binary(_bitwise)
def bitwise_xor(x: Value, y: Value) -> Value:
    """x ^ y."""
    return x ^ y


@unary(_bitwise)
def bitwise_invert(x: Value) -> Value:
    """~x."""
    return ~x


def _is_within_width(count: Value) -> Value:
    return (count >= 0) & (count < count.dtype.bits)


def _shifting(op: str, nodes: Sequence[Node]) -> tuple[Sequence[DType], DType]:
    dtype = context.promotion().counting(_bitwise(op, nodes)[1])
    return [dtype] * len(nodes), dtype


@binary(_shifting, cost=3)
def bitwise_left_shift(x: Value, y: Value) -> Value:
    """x << y. A count that is negative or too large shifts every bit out."""
    return select(_is_within_width(y), x << (y & (x.dtype.bits - 1)), 0)


@binary(_shifting, cost=3)
def bitwise_right_shift(x: Value, y: Value) -> Value:
    """x >> y, which keeps the sign. A count that is negative or too large shifts every bit out."""
    return select(_is_within_width(y), x >> (y & (x.dtype.bits - 1)), select(x < 0, x.like(-1), 0))


@unary(same(ALL, BOOL))
def isnan(x: Value) -> Value:
    """Whether x is NaN."""
    return x.ne(x) if x.dtype.is_float else constant(False, BOOL)


def _size_test(name: str, body: Callable[[Value], Value]) -> Entry:
    """A half value is held in float32 inside an op, so it shows that it has overflowed only once it is rounded."""
    record = Elementwise(name, body, same(ALL, BOOL))
    ELEMENTWISE[name] = Listing(record, 1, False)
    return Entry(
        name, lambda x: record(x if isinstance(given(name, x), Input) else rounded(x, x.dtype)), elementwise=True
    )


_isinf = _size_test("isinf", lambda x: abs(x).eq(math.inf) if x.dtype.is_float else constant(False, BOOL))
_isfinite = _size_test("isfinite", lambda x: abs(x) < math.inf if x.dtype.is_float else constant(True, BOOL))


@builtin(1)
def isinf(x: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """Whether x is infinite."""
    call = _isinf.call
    return call((), out, accumulate, x)


@builtin(1)
def isfinite(x: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """Whether x is neither infinite nor NaN."""
    call = _isfinite.call
    return call((), out, accumulate, x)
