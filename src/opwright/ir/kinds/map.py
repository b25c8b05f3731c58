"""An elementwise op."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from opwright.dtypes import DType
from opwright.ir import shapes
from opwright.ir.cotangents import Cotangent, Totals, moved, unbroadcast
from opwright.ir.differentiate import sum_of
from opwright.ir.elementwise import Elementwise, cast
from opwright.ir.node import OPS, Evaluator, Node, Point, Shape, Tangents
from opwright.maths.scalar import Value

if TYPE_CHECKING:
    from opwright.ir.batching import Batch

_SATURATION_COST = 6  # of a float that becomes an integer


class Map(Node):
    """The op of `record`, on arguments that broadcast to the node's shape."""

    __slots__ = ("record",)
    kind = "map"

    def __init__(self, shape: Shape, dtype: DType, args: tuple[Node, ...], record: Elementwise) -> None:
        Node.__init__(self, shape, dtype, args)
        self.record = record

    @property
    def label(self) -> Hashable:
        return self.record

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Map(self.shape, self.dtype, args, self.record)

    def faults(self) -> Iterator[str]:
        if not all(shapes.broadcasts(arg.shape, self.shape) for arg in self.args):
            yield "an argument does not broadcast to it"

    def gradient_sources(self) -> Sequence[Node]:
        """An operand without a partial only lends its shape, unless the op is a step function, whose gradient is 0."""
        if not any(self.record.partials):
            return self.args
        return [arg for arg, partial in zip(self.args, self.record.partials, strict=False) if partial]

    def tangent(self, tangents: Tangents) -> Node | None:
        pairs = zip(self.record.partials, tangents, strict=False)
        return sum_of([partial(t, self, *self.args) for partial, t in pairs if partial and t is not None])

    def transpose(self, ct: Cotangent, totals: Totals) -> None:
        record = self.record
        for position, (partial, arg) in enumerate(zip(record.partials, self.args, strict=False)):
            if partial is None or arg not in totals.active:
                continue
            value, mask = record.pulled_back(position, ct.value, self, *self.args), ct.mask
            if mask is not None and not record.keeps_zeros:
                value = OPS["where"](mask, value, 0)
            if record.selects:
                chosen = self.args[0] if position == 1 else ~self.args[0]
                mask = chosen if mask is None else mask & chosen
            share = Cotangent(shapes.broadcast_to(cast(value, arg.dtype), self.shape), mask)
            if not shapes.are_equal(arg.shape, self.shape):
                share = moved(share, lambda x: unbroadcast(x, arg.shape))  # noqa: B023  # called at once
            totals.add(arg, share)

    def batched(self, batch: Batch) -> Node:
        args = tuple([batch.aligned(arg, self.ndim) for arg in self.args])
        return Map((batch.size, *self.shape), self.dtype, args, self.record)

    def cost(self) -> int:
        saturates = self.dtype.is_integer and self.args[0].dtype.is_float
        return self.record.cost + _SATURATION_COST if saturates else self.record.cost

    def lowered(self, at: Evaluator, point: Point) -> Sequence[Value]:
        at.cost += self.cost()
        return [Value("call", self.dtype.working, tuple([at.value(arg, point) for arg in self.args]), self.record)]
