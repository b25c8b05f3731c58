"""The record of an elementwise op: its body, its types and its derivative."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias, TypeVar

from opwright import dtypes
from opwright.dtypes import BOOL, COMPLEX128, FLOAT64, INT32, INT64, DType
from opwright.ir import context, kinds, shapes
from opwright.ir.node import OPS, Node
from opwright.maths import conversion, pairs
from opwright.maths.pairs import Pair
from opwright.maths.scalar import Value
from opwright.symbolic.size import Size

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
    body: Callable[..., Any]  # from `Value`s to a `Value`; a complex one is a `Pair` of them
    types: TypeRule
    cost: int = 1  # roughly the instructions in the body
    partials: Sequence[Partial | None] = ()
    keeps_zeros: bool = False  # whether the partials turn 0 into 0 whatever the operands are
    selects: bool = False  # whether the first operand chooses which of the other two counts
    on_complex: Elementwise | None = None  # the record that serves if an operand is complex
    is_symmetric: bool = False  # whether the partials, though complex, take a cotangent back unchanged
    on_parts: Elementwise | None = None  # the record for real operands, if this one just applies it to each part
    is_serial: bool = False  # whether nearly each of its many instructions waits for the one before

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Any) -> Node:
        nodes = [as_node(given(self.name, operand)) for operand in operands]
        record = self.chosen(nodes)
        inputs, result = record.types(self.name, nodes)
        shape = shapes.broadcast_shapes(self.name, [node.shape for node in nodes])
        args = tuple([cast(node, dtype, self.name) for node, dtype in zip(nodes, inputs, strict=True)])
        node = kinds.Map(shape, result, args, record)
        if all(x.number is not None for x in nodes):
            return node
        return context.promotion().promoted(node, nodes[1:] if self.selects else nodes)

    def chosen(self, nodes: Sequence[Node]) -> Elementwise:
        """This record, or the one for complex operands."""
        for node in nodes:
            if node.dtype.is_complex and any(dtype.is_complex for dtype in self.types(self.name, nodes)[0]):
                if self.on_complex is None:
                    refuse_complex(self.name, node.dtype)
                return self.on_complex
        return self

    def for_complex(self, body: Callable[..., Any], cost: int, *partials: Partial | None, **changes: Any) -> None:
        """Let the op take complex operands. What is not given is as for real ones."""
        partials = partials or tuple(self.partials)
        self.on_complex = replace(self, name=f"complex_{self}", body=body, cost=cost, partials=partials, **changes)

    def pulled_back(self, position: int, cotangent: Node, result: Node, *operands: Node) -> Node:
        """An operand's share of a cotangent. As in PyTorch, a complex derivative is conjugated."""
        partial = self.partials[position]
        assert partial is not None
        if self.is_symmetric or not (result.dtype.is_complex or operands[position].dtype.is_complex):
            return partial(cotangent, result, *operands)
        conjugate = OPS["conj"]
        share: Node = conjugate(partial(conjugate(cotangent), result, *operands))
        return share


def refuse_complex(op: str, dtype: DType) -> NoReturn:
    raise TypeError(f"{op}: {dtype} is not supported; take its real, imag or abs first")


def partwise(record: Elementwise) -> None:
    """Let an op that only moves or adds values do that to each part of complex ones."""

    def body(*operands: Value | Pair) -> Value | Pair:
        results = [record.body(*[x[i] if isinstance(x, Pair) else x for x in operands]) for i in range(2)]
        return Pair(*results)

    record.for_complex(body, 2 * record.cost, is_symmetric=True, on_parts=record)


def given(op: str, operand: _Operand | None) -> _Operand:
    if operand is None:
        raise TypeError(f"{op}: an operand is None; pass an array or a number")
    return operand


def number_type(number: complex) -> DType:
    return {bool: BOOL, int: INT64, complex: COMPLEX128}.get(number.__class__, FLOAT64)


def complex_constant(number: complex, dtype: DType) -> Node:
    return from_parts(shapes.constant(number.real, dtype.part), shapes.constant(number.imag, dtype.part))


def as_node(operand: Any) -> Node:
    if isinstance(operand, Node):
        return operand
    if type(operand) not in (bool, int, float, complex, Size):
        return context.current().capture(operand)
    dtype = number_type(operand)
    node = complex_constant(operand, dtype) if dtype.is_complex else shapes.constant(operand, dtype)
    node.number = operand
    return node


def fits(node: Node, dtype: DType) -> bool:
    """False for a Python integer that `dtype` cannot hold."""
    if node.number.__class__ is not int:
        return True
    if dtype.is_inexact:
        return type(node.number) is Size or abs(node.number) <= FLOAT64.largest
    if node.formula and dtype is not BOOL and dtype.largest < INT32.largest and context.is_tracing():
        context.current().uses_magnitudes = True
    return dtype is BOOL or dtype.smallest <= node.number <= dtype.largest


@functools.cache
def _conversion(dtype: DType, rounds: bool) -> Elementwise:
    def body(x: Value) -> Value:
        return conversion.convert(x, dtype if rounds else dtype.working).to(dtype.working)

    record = Elementwise(f"{'round' if rounds else 'cast'}_{dtype}", body, same(dtypes.ALL), keeps_zeros=True)
    record.partials = (lambda t, result, x: t,)  # differentiation itself gives a tangent its node's type
    return record


@functools.cache
def _complex_conversion(dtype: DType) -> Elementwise:
    """From a complex type. A real type gets the real part."""

    def body(z: Pair) -> Value | Pair:
        if dtype.is_complex:
            return Pair(z.re.to(dtype.part), z.im.to(dtype.part))
        return ~pairs.is_zero(z) if dtype is BOOL else z.re

    return Elementwise(f"complex_cast_{dtype}", body, floating, 2, [lambda t, *_: t], True, is_symmetric=True)


def cast(x: Node, dtype: DType, op: str = "astype") -> Node:
    """x as `dtype`, without rounding to a half type."""
    if not fits(x, dtype):
        raise RangeError(f"{op}: the Python integer {x.number} does not fit {dtype}; use a wider type")
    if dtype.is_complex and not x.dtype.is_complex:
        return from_parts(cast(x, dtype.part), shapes.constant(0, dtype.part))
    if x.dtype.is_complex and (x.dtype is not dtype or x.number is not None):
        target = dtype if dtype.is_complex or dtype is BOOL else x.dtype.part
        return cast(kinds.Map(x.shape, target, (x,), _complex_conversion(target)), dtype)
    if type(x) is kinds.Constant and x.number is not None and (dtype.is_float or not x.dtype.is_float):
        return shapes.constant(x.value, dtype, x.shape)
    if x.dtype is dtype and x.number is None:
        return x
    return kinds.Map(x.shape, dtype, (x,), _conversion(dtype, False))


def is_conversion(record: object, dtype: DType) -> bool:
    return record is _conversion(dtype, False)


def is_cast(x: Node) -> bool:
    """Whether x is just its argument in another real type."""
    return type(x) is kinds.Map and is_conversion(x.record, x.dtype)


def rounded(x: Node, dtype: DType, op: str = "astype") -> Node:
    """x as `dtype`, holding only values of that type."""
    if not dtype.is_half:
        return context.promotion().with_weakness(cast(x, dtype, op), False)
    source = cast(x, FLOAT64, op) if x.dtype.is_complex or (type(x) is kinds.Constant and x.number is not None) else x
    return kinds.Map(x.shape, dtype, (source,), _conversion(dtype, True))


def require(op: str, dtype: DType, supported: Sequence[DType]) -> DType:
    if dtype.part not in supported:  # whether an op takes a complex type is for its record to say
        listed = ", ".join(map(str, supported))
        raise TypeError(f"{op}: {dtype} is not supported; convert with astype to one of {listed}")
    return dtype


def same(supported: Sequence[DType], result: DType | None = None) -> TypeRule:
    """Operands are promoted to one type, which is also the result's unless that is given."""

    def rule(op: str, nodes: Sequence[Node]) -> tuple[Sequence[DType], DType]:
        dtype = require(op, context.promotion().common(nodes), supported)
        return [dtype] * len(nodes), result or dtype

    return rule


def floating(op: str, nodes: Sequence[Node]) -> tuple[Sequence[DType], DType]:
    """As `same`, with integers taken as floating numbers."""
    promotion = context.promotion()
    dtype = promotion.floating(promotion.common(nodes))
    arrays = [node.dtype for node in nodes if node.number is None]
    if promotion.integers_widen_floats and len(arrays) > 1 and not any(node.dtype.is_inexact for node in nodes):
        dtype = functools.reduce(promotion.pair, map(promotion.floating, arrays))  # float16 holds both int8 and uint8
    return [dtype] * len(nodes), dtype


def _pairing(op: str, nodes: Sequence[Node]) -> tuple[Sequence[DType], DType]:
    return [nodes[0].dtype] * 2, nodes[0].dtype.paired


times_i: Elementwise = Elementwise("times_i", pairs.turned, floating, 1, [lambda t, *_: times_i(t)], True)
times_i.on_complex = times_i
from_parts = Elementwise("from_parts", Pair, _pairing, 0, keeps_zeros=True)
from_parts.partials = (lambda t, *_: t, lambda t, result, *_: times_i(cast(t, result.dtype)))
