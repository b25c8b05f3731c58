"""Comparisons, logical and bitwise ops, and tests for special values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from opwright.dtypes import ALL, BOOL, FLOAT64, INT64, INTEGERS, UINT64, DType
from opwright.graph import context, shapes
from opwright.graph.elementwise import cast, fits, rounded, same
from opwright.graph.node import Node
from opwright.maths.scalar import Value, constant, select
from opwright.ops.define import binary, unary


def _comparable(x: Node, y: Node) -> list[Node]:
    """A Python number as the array's type holds it; an integer beyond that type's range keeps its value."""
    dtype = context.habit().common([x, y])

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
    if all(node.dtype.is_integer for node in nodes) and context.habit().common(nodes).is_float:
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


@unary(same(ALL, BOOL))
def isnan(x: Value) -> Value:
    """Whether x is NaN."""
    return x.ne(x) if x.dtype.is_float else constant(False, BOOL)


@unary(same(ALL, BOOL))
def isinf(x: Value) -> Value:
    """Whether x is infinite."""
    return abs(x).eq(math.inf) if x.dtype.is_float else constant(False, BOOL)


@unary(same(ALL, BOOL))
def isfinite(x: Value) -> Value:
    """Whether x is neither infinite nor NaN."""
    return abs(x) < math.inf if x.dtype.is_float else constant(True, BOOL)
