"""A product of matrices. `compiler/products.py` chooses between a nest, the host's product and a fused sum for it."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from opwright.dtypes import DType
from opwright.ir import kinds, shapes
from opwright.ir.cotangents import Cotangent, Totals, distinct, gathered, unbroadcast
from opwright.ir.differentiate import sum_of
from opwright.ir.elementwise import is_conversion
from opwright.ir.node import OPS, Node, Tangents
from opwright.ir.reducer import Reducer, State, monoid
from opwright.ir.sizes import Span
from opwright.maths.scalar import Value

if TYPE_CHECKING:
    from opwright.ir.batching import Batch


_SUM = monoid(lambda dtype: 0, operator.add)
_RUN = 256  # terms, as in a BLAS, which keeps the rounding error small


def _products(left: Value, right: Value, *_: Value) -> State:
    return replace(_SUM, fuses=left.dtype.is_float).fold(left * right)


# The effect of a contract nest. Its parts along the inner axes are merged as any reduction's are.
SUM_OF_PRODUCTS = Reducer("products", _products, _SUM.combine, _RUN, cost=2)


def is_widening(record: object, source: DType, target: DType) -> bool:
    """Whether an elementwise op only gives a half type or an integer more bits."""
    is_wider = source.working is target or (source.is_integer and target.is_integer and source.bits <= target.bits)
    return is_wider and is_conversion(record, target)


def _only_reads(node: Node) -> bool:
    """Whether a contraction can take its elements straight from its first argument."""
    if type(node) is kinds.Map:
        return is_widening(node.record, node.args[0].dtype, node.dtype)
    if type(node) is kinds.View:
        return not node.is_gather
    return type(node) is kinds.Reshape


def source_of(operand: Node) -> Node:
    """The array that a contraction reads for an operand."""
    while _only_reads(operand):
        operand = operand.args[0]
    return operand


class Sides(NamedTuple):
    """The axes that make up each side of the matrices. Any other axis runs along a stack of them."""

    rows: tuple[int, ...]
    inner: tuple[int, ...]
    columns: tuple[int, ...]
    # Whether each operand is best stored as its transpose. A gradient then shares the forward product's matrices.
    flips: tuple[bool, bool] = (False, False)
    is_partial: bool = False  # whether the third argument says which elements of the result are needed at all


def _order_in_source(x: Node) -> list[int]:
    """Its axes, as the array that it is a view of has them."""
    places: list[int | None] = list(range(x.ndim))
    while type(x) in (kinds.View, kinds.Map) and len(x.args) == 1:
        if type(x) is kinds.View:
            axes = [pick.axis for pick in x.picks]
            places = [axes.index(place) if place is not None and place in axes else None for place in places]
        x = x.args[0]
    return sorted(range(len(places)), key=lambda axis: -1 if places[axis] is None else places[axis] or 0)


def _in_order(args: Sequence[Node], sides: Sides, order: list[int]) -> Node:
    """A product that is computed with its axes in that order, so that a gradient lies in memory as its array does."""
    rows, inner, columns = (tuple([order.index(axis) for axis in side]) for side in sides[:3])
    product = Product(tuple([shapes.transpose(x, order) for x in args]), Sides(rows, inner, columns, sides.flips))
    return shapes.transpose(product, [order.index(axis) for axis in range(len(order))])


class Product(Node):
    """The sum of `left * right` over the inner axes, which stay with an extent of 1. All three have one rank.

    A third argument is a mask, which is false only where a factor is 0. A fused sum leaves those terms out, even if the
    other factor is NaN.
    """

    __slots__ = ("sides",)
    kind, is_stored = "product", True

    def __init__(self, args: tuple[Node, ...], sides: Sides) -> None:
        extents = enumerate(zip(args[0].shape, args[1].shape, strict=True))
        shape = tuple([1 if axis in sides.inner else n if m == 1 else m for axis, (m, n) in extents])
        Node.__init__(self, shape, args[0].dtype, args)
        self.sides = sides

    @property
    def left(self) -> Node:
        return self.args[0]

    @property
    def right(self) -> Node:
        return self.args[1]

    @property
    def mask(self) -> Node | None:
        return self.args[2] if len(self.args) > 2 and not self.sides.is_partial else None

    @property
    def stack(self) -> list[int]:
        rows, inner, columns = self.sides[:3]
        return [axis for axis in range(self.ndim) if axis not in (*rows, *inner, *columns)]

    @property
    def label(self) -> Hashable:
        return self.sides

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Product(args, self.sides)

    def faults(self) -> Iterator[str]:
        left, right, (rows, inner, columns) = self.left, self.right, self.sides[:3]
        if left.dtype is not right.dtype or left.dtype.is_complex or left.dtype.itemsize < 4:
            yield "its operands need one real type of at least 32 bits"
        elif any(m != n and 1 not in (m, n) for m, n in zip(left.shape, right.shape, strict=True)):
            yield "its operands do not broadcast"
        elif any(left.shape[axis] != right.shape[axis] for axis in inner):
            yield "its operands differ along an inner axis"
        elif any(right.shape[axis] != 1 for axis in rows) or any(left.shape[axis] != 1 for axis in columns):
            yield "an operand runs along the other's own side"

    def simplified(self) -> Node:
        return self if self.left.size else shapes.zeros_like(self)

    def best_stored(self) -> Sequence[Node]:
        """The factors that are no larger than the result, which leaves nothing to gain by recomputing them."""
        return [x for x in map(source_of, self.args[:2]) if x in self.sources and x.size <= self.size]

    @property
    def sources(self) -> list[Node]:
        """What has to be in memory for a contraction, at least tile by tile, and is not there anyway."""
        return [x for x in map(source_of, self.args) if not x.is_stored and type(x) is not kinds.State]

    @property
    def ends_in_a_side(self) -> bool:
        """Whether its last axis of more than one element is one of the rows or the columns."""
        return all(axis not in self.stack for axis in [axis for axis, n in enumerate(self.shape) if n != 1][-1:])

    @property
    def inner_length(self) -> int:
        return math.prod([self.left.shape[axis] for axis in self.sides.inner])

    def spans(self, known: Mapping[Node, Iterable[Span]]) -> Iterable[Span]:
        """Those of its factors, since it may be computed tile by tile."""
        return [span for arg in self.args[:2] for span in known[arg]]

    def differentiable_args(self) -> Sequence[Node]:
        return self.args[:2]

    def tangent(self, tangents: Tangents) -> Node | None:
        (by_left, by_right), (left, right, *mask) = tangents, self.args
        pairs = (by_left, right), (left, by_right)
        return sum_of([self.with_args((a, b, *mask)) for a, b in pairs if a is not None and b is not None])

    def transpose(self, ct: Cotangent, totals: Totals) -> None:
        rows, inner, columns, (flips_left, flips_right), _ = self.sides
        for_left = Sides(rows, columns, inner, (False, not flips_right))
        for_right = Sides(inner, rows, columns, (not flips_left, False))
        if self.left in totals.active:
            totals.add(self.left, self._share(ct, self.left, self.right, for_left, 0))
        if self.right in totals.active:
            totals.add(self.right, self._share(ct, self.right, self.left, for_right, 1))

    def _share(self, ct: Cotangent, operand: Node, other: Node, sides: Sides, position: int) -> Cotangent:
        """It is a product in which the cotangent takes the operand's position."""

        def product(factor: Node, *mask: Node) -> Node:
            args = (factor, ct.value, *mask) if position else (ct.value, factor, *mask)
            return _in_order(args, sides, _order_in_source(operand))

        if ct.mask is None:
            return Cotangent(unbroadcast(product(other), operand.shape))
        if not ct.mask.shape:
            return Cotangent(OPS["where"](ct.mask, unbroadcast(product(other), operand.shape), 0), ct.mask)
        # Even through the host's product, a row or a column that a `where` left out altogether adds exactly 0.
        mask, where = distinct(ct.mask), OPS["where"]
        mask = shapes.reshape(mask, (1,) * (self.ndim - mask.ndim) + mask.shape)
        own_side = sides.columns if position else sides.rows
        inner, own = ([axis for axis in side if mask.shape[axis] != 1] for side in (sides.inner, own_side))
        is_reached, factor = gathered(mask, inner), where(gathered(mask, own), other, 0) if inner else other
        share = product(factor, mask) if inner and own else product(factor)
        share = where(is_reached, share, 0) if own or not inner else share
        is_reached = shapes.broadcast_to(is_reached, share.shape)
        return Cotangent(unbroadcast(share, operand.shape), unbroadcast(is_reached, operand.shape))

    def batched(self, batch: Batch) -> Node:
        rows, inner, columns = (tuple([axis + 1 for axis in side]) for side in self.sides[:3])
        sides = Sides(rows, inner, columns, self.sides.flips)
        left, right, *mask = (batch.of(x) if batch.varies(x) else shapes.reshape(x, (1, *x.shape)) for x in self.args)
        if not batch.varies(self.right):
            left = batch.of(self.left)  # it may be the mask that varies
            if all(self.shape[axis] == 1 for axis in self.stack):  # with one matrix for all, a batch is only more rows
                sides = Sides((0, *rows), inner, columns, (False, self.sides.flips[1]))
        return Product((left, right, *mask), sides)
