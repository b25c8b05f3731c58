"""The record of an elementwise op: its body, its types and its derivative."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from opwright import dtypes
from opwright.dtypes import BOOL, FLOAT64, INT64, DType
from opwright.graph import context, shapes
from opwright.graph.node import Node
from opwright.maths import conversion
from opwright.maths.scalar import Value

# (op, operands) -> (the type to cast each operand to, the result's type)
TypeRule: TypeAlias = Callable[[str, Sequence[Node]], tuple[Sequence[DType], DType]]
# (tangent of one operand, result, *operands) -> its share of the result's tangent. It scales each element by
# itself, so it is its own transpose and also takes a cotangent back.
Partial: TypeAlias = Callable[..., Node]
_Operand = TypeVar("_Operand")


class RangeError(OverflowError, ValueError):
    """A number that its type cannot hold. NumPy raises the first kind."""


@dataclass(eq=False, repr=False)
class Elementwise:
    name: str
    body: Callable[..., Value]
    types: TypeRule
    cost: int = 1  # roughly the instructions in the body
    partials: Sequence[Partial | None] = ()
    keeps_zeros: bool = False  # whether the partials turn 0 into 0 whatever the operands are
    selects: bool = False  # whether the first operand chooses which of the other two counts

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Any) -> Node:
        nodes = [as_node(given(self.name, operand)) for operand in operands]
        inputs, result = self.types(self.name, nodes)
        shape = shapes.broadcast_shapes(self.name, [node.shape for node in nodes])
        args = tuple([cast(node, dtype, self.name) for node, dtype in zip(nodes, inputs, strict=True)])
        return Node("map", shape, result, args, self)


def given(op: str, operand: _Operand | None) -> _Operand:
    if operand is None:
        raise TypeError(f"{op}: an operand is None; pass an array or a number")
    return operand


def number_type(number: float) -> DType:
    return BOOL if isinstance(number, bool) else INT64 if isinstance(number, int) else FLOAT64


def as_node(operand: Any) -> Node:
    if isinstance(operand, Node):
        return operand
    if type(operand) not in (bool, int, float):
        return context.current().capture(operand)
    node = shapes.constant(operand, number_type(operand))
    node.number = operand
    return node


def fits(node: Node, dtype: DType) -> bool:
    """False for a Python integer that `dtype` cannot hold."""
    if type(node.number) is not int:
        return True
    if dtype.is_float:
        return abs(node.number) <= FLOAT64.largest
    return dtype is BOOL or dtype.smallest <= node.number <= dtype.largest


@functools.cache
def _conversion(dtype: DType, rounds: bool) -> Elementwise:
    def body(x: Value) -> Value:
        return conversion.convert(x, dtype if rounds else dtype.working).to(dtype.working)

    record = Elementwise(f"{'round' if rounds else 'cast'}_{dtype}", body, same(dtypes.ALL), keeps_zeros=True)
    record.partials = (lambda t, result, x: t,)  # differentiation itself gives a tangent its node's type
    return record


def cast(x: Node, dtype: DType, op: str = "astype") -> Node:
    """x as `dtype`, without rounding to a half type."""
    if not fits(x, dtype):
        raise RangeError(f"{op}: the Python integer {x.number} does not fit {dtype}; use a wider type")
    if x.op == "constant" and x.number is not None and (dtype.is_float or not x.dtype.is_float):
        return shapes.constant(x.attr, dtype, x.shape)
    if x.dtype is dtype and x.number is None:
        return x
    return Node("map", x.shape, dtype, (x,), _conversion(dtype, False))


def rounded(x: Node, dtype: DType, op: str = "astype") -> Node:
    """x as `dtype`, holding only values of that type."""
    if not dtype.is_half:
        return cast(x, dtype, op)
    source = cast(x, FLOAT64, op) if x.op == "constant" and x.number is not None else x
    return Node("map", x.shape, dtype, (source,), _conversion(dtype, True))


def require(op: str, dtype: DType, supported: Sequence[DType]) -> DType:
    if dtype not in supported:
        listed = ", ".join(map(str, supported))
        raise TypeError(f"{op}: {dtype} is not supported; convert with astype to one of {listed}")
    return dtype


def same(supported: Sequence[DType], result: DType | None = None) -> TypeRule:
    """Operands are promoted to one type, which is also the result's unless that is given."""

    def rule(op: str, nodes: Sequence[Node]) -> tuple[Sequence[DType], DType]:
        dtype = require(op, context.habit().common(nodes), supported)
        return [dtype] * len(nodes), result or dtype

    return rule


def floating(op: str, nodes: Sequence[Node]) -> tuple[Sequence[DType], DType]:
    """As `same`, with integers taken as floating numbers."""
    habit = context.habit()
    dtype = habit.floating(habit.common(nodes))
    arrays = [node.dtype for node in nodes if node.number is None]
    if len(arrays) > 1 and not any(node.dtype.is_float for node in nodes):  # float16 holds both int8 and uint8
        dtype = functools.reduce(habit.pair, map(habit.floating, arrays))
    return [dtype] * len(nodes), dtype
