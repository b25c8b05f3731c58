"""The transpose of a view. It is always the effect of a nest, which `compiler/lower.py` makes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from opwright.ir import shapes
from opwright.ir.cotangents import Cotangent, Totals, moved
from opwright.ir.kinds.view import batched_picks, pick_faults
from opwright.ir.node import Node, Pick, Tangents

if TYPE_CHECKING:
    from opwright.ir.batching import Batch

_LINEAR = ("sum", "place")


class Scatter(Node):
    """`base`, with `updates` combined into the elements that a view with the same picks and indices would read.

    `combine` is sum, max, min, or place: a sum with elements that are known to be 0.
    """

    __slots__ = ("combine", "picks")
    kind, is_stored = "scatter", True

    def __init__(self, args: tuple[Node, ...], picks: tuple[Pick, ...], combine: str) -> None:
        Node.__init__(self, args[0].shape, args[0].dtype, args)
        self.picks, self.combine = picks, combine

    @property
    def base(self) -> Node:
        return self.args[0]

    @property
    def updates(self) -> Node:
        return self.args[1]

    @property
    def indices(self) -> tuple[Node, ...]:
        return self.args[2:]

    @property
    def label(self) -> Hashable:
        return self.picks, self.combine

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Scatter(args, self.picks, self.combine)

    def faults(self) -> Iterator[str]:
        yield from pick_faults(self.picks, self.shape, self.updates.shape, self.indices)
        if self.combine not in (*_LINEAR, "max", "min"):
            yield f"it cannot combine by {self.combine}"
        if self.updates.dtype.working is not self.dtype.working:
            yield "its updates have another type"

    def simplified(self) -> Node:
        return self if self.updates.size else self.base

    def tangent(self, tangents: Tangents) -> Node | None:
        if self.combine not in _LINEAR:
            return super().tangent(tangents)
        given = [shapes.zeros_like(x) if t is None else t for t, x in zip(tangents[:2], self.args, strict=False)]
        return self.with_args((*given, *self.indices))

    def transpose(self, ct: Cotangent, totals: Totals) -> None:
        if self.combine not in _LINEAR:
            return super().transpose(ct, totals)
        if self.base in totals.active:
            totals.add(self.base, ct)
        if self.updates in totals.active:
            totals.add(self.updates, moved(ct, lambda x: shapes.view(x, self.picks, self.updates.shape, self.indices)))

    def batched(self, batch: Batch) -> Node:
        base, updates = batch.of(self.base), batch.of(self.updates)
        indices = [batch.aligned(index, self.updates.ndim) for index in self.indices]
        return shapes.scatter(base, updates, [Pick(0, 0), *batched_picks(self.picks)], self.combine, indices)
