"""The same elements in another shape."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from opwright.ir import shapes
from opwright.ir.cotangents import Cotangent, Totals, moved
from opwright.ir.node import Evaluator, Node, Point, Shape, Tangents
from opwright.ir.sizes import Span, large_axes
from opwright.maths.scalar import Value

if TYPE_CHECKING:
    from opwright.ir.batching import Batch


class Reshape(Node):
    """The elements of its source in row-major order. With the source's own shape, it is an alias."""

    __slots__ = ()
    kind = "reshape"

    def __init__(self, source: Node, shape: Shape) -> None:
        Node.__init__(self, shape, source.dtype, (source,))

    @property
    def source(self) -> Node:
        return self.args[0]

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Reshape(args[0], self.shape)

    def faults(self) -> Iterator[str]:
        if self.size != self.source.size:
            yield "its source has another number of elements"

    def simplified(self) -> Node:
        source = self.source
        node = shapes.reshape(source.source if isinstance(source, Reshape) else source, self.shape)
        return node if isinstance(node, Reshape) else node.simplified()

    def tangent(self, tangents: Tangents) -> Node | None:
        return None if tangents[0] is None else Reshape(tangents[0], self.shape)

    def transpose(self, ct: Cotangent, totals: Totals) -> None:
        totals.add(self.source, moved(ct, lambda x: shapes.reshape(x, self.source.shape)))

    def batched(self, batch: Batch) -> Node:
        return shapes.reshape(batch.of(self.source), (batch.size, *self.shape))

    def spans(self, known: Mapping[Node, Iterable[Span]]) -> Iterable[Span]:
        return [large_axes(self.shape)] if large_axes(self.source.shape) in known[self.source] else []

    def lowered(self, at: Evaluator, point: Point) -> Sequence[Value]:
        return [at.reshaped(self, self.source, point)]
