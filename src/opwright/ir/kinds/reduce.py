"""A reduction, and the items of its state.

Neither has a derivative of its own. The op that uses them gives its result one, with a `Derived` node.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from opwright.dtypes import DType
from opwright.ir import shapes
from opwright.ir.kinds.rowwise import Rowwise
from opwright.ir.node import Evaluator, Node, Point
from opwright.ir.sizes import MOST_UNROLLED, SMALL, Span
from opwright.maths.scalar import Value

if TYPE_CHECKING:
    from opwright.ir.batching import Batch
    from opwright.ir.reducer import Reducer


class Reduce(Node):
    """The state of `reducer` over `axes`, which stay with an extent of 1. Its operands have one shape."""

    __slots__ = ("axes", "count", "reducer")
    kind = "reduce"

    def __init__(self, operands: tuple[Node, ...], reducer: Reducer, axes: tuple[int, ...]) -> None:
        whole = operands[0].shape
        Node.__init__(self, shapes.reduced_shape(whole, axes), operands[0].dtype, operands)
        self.reducer, self.axes = reducer, axes
        self.count = math.prod([whole[axis] for axis in axes])  # the elements that go into each result

    @property
    def label(self) -> Hashable:
        return self.reducer, self.axes

    @property
    def is_short(self) -> bool:
        """Whether it is written out like elementwise work, which leaves the lanes to its many results."""
        return self.count <= MOST_UNROLLED and self.size > SMALL and self.reducer.may_be_written_out

    @property
    def is_stored(self) -> bool:  # type: ignore[override]
        return not self.is_short

    @property
    def state_types(self) -> list[DType]:
        return self.reducer.state_types(tuple([arg.dtype.working for arg in self.args]))

    def state(self) -> list[Node]:
        return [State(self, position, dtype) for position, dtype in enumerate(self.state_types)]

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Reduce(args, self.reducer, self.axes)

    def faults(self) -> Iterator[str]:
        if any(arg.shape != self.args[0].shape for arg in self.args):
            yield "its operands differ in shape"
        if list(self.axes) != sorted(set(self.axes) & set(range(self.ndim))):
            yield "its axes must be distinct, in range and in order"
        if not self.count:
            yield "it has no elements to combine"

    def batched(self, batch: Batch) -> Node:
        return Reduce(tuple(map(batch.of, self.args)), self.reducer, tuple([axis + 1 for axis in self.axes]))

    def cost(self) -> int:
        return self.reducer.cost

    def spans(self, known: Mapping[Node, Iterable[Span]]) -> Iterable[Span]:
        """Those of its operands, since even a long one may be computed tile by tile."""
        return [span for arg in self.args for span in known[arg]]

    def lowered(self, at: Evaluator, point: Point) -> Sequence[Value]:
        """For a short one. A long one is the effect of a nest."""
        points = at.along(point, self.axes, self.args[0].shape)
        elements = [[at.value(arg, each) for arg in self.args] for each in points]
        at.cost += self.cost() * len(elements)
        return self.reducer.unrolled(elements)


class State(Node):
    """The item at `position` of a reduction's state, or of the results of a `Rowwise` node."""

    __slots__ = ("position", "reduction")
    kind = "state"

    def __init__(self, reduction: Node, position: int, dtype: DType) -> None:
        assert isinstance(reduction, Reduce | Rowwise)
        Node.__init__(self, reduction.shape, dtype, (reduction,))
        self.reduction, self.position = reduction, position

    @property
    def label(self) -> Hashable:
        return self.position

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return State(args[0], self.position, self.dtype)

    def faults(self) -> Iterator[str]:
        if self.reduction.state_types[self.position : self.position + 1] != [self.dtype]:
            yield "its reducer's state has no such item"

    def batched(self, batch: Batch) -> Node:
        return State(batch.of(self.reduction), self.position, self.dtype)

    def lowered(self, at: Evaluator, point: Point) -> Sequence[Value]:
        return [at.item(self.reduction, self.position, point)]
