"""A product of matrices that is large enough for a library to do better than a fused loop.

`compiler/products.py` turns it into the host's product where the target has one, and elsewhere into a fused sum. In
and around a loop on the CPU, a small one stays, and becomes a nest.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from opwright.ir import shapes
from opwright.ir.cotangents import Cotangent, Totals, gathered, unbroadcast
from opwright.ir.differentiate import sum_of
from opwright.ir.node import OPS, Node, Tangents

if TYPE_CHECKING:
    from opwright.ir.batching import Batch


class Sides(NamedTuple):
    """The axes that make up each side of the matrices. Any other axis runs along a stack of them."""

    rows: tuple[int, ...]
    inner: tuple[int, ...]
    columns: tuple[int, ...]
    # Whether each operand is best stored as its transpose. A gradient then shares the forward product's matrices.
    flips: tuple[bool, bool] = (False, False)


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
        return self.args[2] if len(self.args) > 2 else None

    @property
    def stack(self) -> list[int]:
        rows, inner, columns, _ = self.sides
        return [axis for axis in range(self.ndim) if axis not in (*rows, *inner, *columns)]

    @property
    def label(self) -> Hashable:
        return self.sides

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Product(args, self.sides)

    def faults(self) -> Iterator[str]:
        left, right, (rows, inner, columns, _) = self.left, self.right, self.sides
        if left.dtype is not right.dtype or not left.dtype.is_float or left.dtype.is_half:
            yield "its operands need one floating type that is not a half type"
        elif any(m != n and 1 not in (m, n) for m, n in zip(left.shape, right.shape, strict=True)):
            yield "its operands do not broadcast"
        elif any(left.shape[axis] != right.shape[axis] for axis in inner):
            yield "its operands differ along an inner axis"
        elif any(right.shape[axis] != 1 for axis in rows) or any(left.shape[axis] != 1 for axis in columns):
            yield "an operand runs along the other's own side"

    def simplified(self) -> Node:
        return self if self.left.size else shapes.zeros_like(self)

    def best_stored(self) -> Sequence[Node]:
        return shapes.computed_under(self.args)

    def differentiable_args(self) -> Sequence[Node]:
        return self.args[:2]

    def tangent(self, tangents: Tangents) -> Node | None:
        (by_left, by_right), (left, right, *mask) = tangents, self.args
        pairs = (by_left, right), (left, by_right)
        return sum_of([self.with_args((a, b, *mask)) for a, b in pairs if a is not None and b is not None])

    def transpose(self, ct: Cotangent, totals: Totals) -> None:
        rows, inner, columns, (flips_left, flips_right) = self.sides
        for_left = Sides(rows, columns, inner, (False, not flips_right))
        for_right = Sides(inner, rows, columns, (not flips_left, False))
        if self.left in totals.active:
            totals.add(self.left, self._share(ct, self.left, self.right, for_left, 0))
        if self.right in totals.active:
            totals.add(self.right, self._share(ct, self.right, self.left, for_right, 1))

    def _share(self, ct: Cotangent, operand: Node, other: Node, sides: Sides, position: int) -> Cotangent:
        """It is a product in which the cotangent takes the operand's position."""

        def product(factor: Node, *mask: Node) -> Node:
            return Product((factor, ct.value, *mask) if position else (ct.value, factor, *mask), sides)

        if ct.mask is None:
            return Cotangent(unbroadcast(product(other), operand.shape))
        if not ct.mask.shape:
            return Cotangent(OPS["where"](ct.mask, unbroadcast(product(other), operand.shape), 0), ct.mask)
        # Even through the host's product, a row or a column that a `where` left out altogether adds exactly 0.
        mask, where = shapes.reshape(ct.mask, (1,) * (self.ndim - ct.mask.ndim) + ct.mask.shape), OPS["where"]
        own_side = sides.columns if position else sides.rows
        is_reached = gathered(mask, sides.inner)
        share = where(is_reached, product(where(gathered(mask, own_side), other, 0), mask), 0)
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
