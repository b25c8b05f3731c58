"""A loop whose carries are small enough for registers. It is the effect of one nest; see `compiler/recurrences.py`."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from opwright.dtypes import BOOL, DType
from opwright.ir import shapes
from opwright.ir.kinds.loop import Course, Loop
from opwright.ir.node import Node, Shape
from opwright.ir.subgraph import Subgraph


class Lanes(NamedTuple):
    """The axes along which a loop's elements do not depend on each other."""

    extents: Shape
    axes: tuple[tuple[int, ...], ...]  # where each output of the body has them; a carry may have none


class Recurrence(Loop):
    """The body's last output is no row. Once it is false throughout, this step and all later ones would change nothing.

    A carry without the lanes' axes gets them in front, in its result.
    """

    __slots__ = ("lanes",)
    kind, is_in_kernel = "recurrence", True

    def __init__(
        self, args: tuple[Node, ...], body: Subgraph, course: Course, carried: int, scanned: int, lanes: Lanes
    ) -> None:
        Loop.__init__(self, args, body, course, carried, scanned)
        self.lanes = lanes

    @property
    def label(self) -> Hashable:
        return self.body, self.course, self.carried, self.scanned, self.lanes

    def result_types(self) -> Sequence[tuple[Shape, DType]]:
        pairs = zip(super().result_types()[:-1], self.lanes.axes, strict=False)
        return [(shape if axes else self.lanes.extents + shape, dtype) for (shape, dtype), axes in pairs]

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Recurrence(args, self.body, self.course, self.carried, self.scanned, self.lanes)

    def best_stored(self) -> Sequence[Node]:
        """Without lanes, it would compute its rows one element at a time."""
        return () if self.lanes.extents else shapes.computed_under(self.args[self.carried : self.varying])

    def faults(self) -> Iterator[str]:
        if self.course.length is None or self.body.outputs[-1].dtype is not BOOL:
            yield "it needs a length, and a truth as its last output"
        for y, axes in zip(self.body.outputs, self.lanes.axes, strict=True):
            if axes and tuple([y.shape[axis] for axis in axes]) != self.lanes.extents:
                yield "an output has other lanes"
