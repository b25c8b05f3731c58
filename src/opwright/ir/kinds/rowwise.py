"""The kinds that go through each row of an axis in order. Each is the effect of a nest.

None has a derivative of its own. The op that uses one gives its result a rule, with a `Derived` node.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from opwright.dtypes import INT64, DType
from opwright.ir import kinds, shapes
from opwright.ir.node import Node, Shape

if TYPE_CHECKING:
    from opwright.ir.accumulator import Accumulator
    from opwright.ir.batching import Batch


class Order(NamedTuple):
    """How a row is sorted. It is stable in both directions; `maths/keys.py` compares the elements."""

    descending: bool
    gives_positions: bool = False

    def __repr__(self) -> str:
        return ("descending" if self.descending else "ascending") + " positions" * self.gives_positions


class Rowwise(Node):
    """Its operands have one shape. A `State` stands for each of its results, which have the node's own shape."""

    __slots__ = ("axis", "count", "record", "reverse")
    record: Accumulator | Order
    is_stored, is_short = True, False

    def __init__(self, operands: tuple[Node, ...], axis: int, shape: Shape | None = None) -> None:
        Node.__init__(self, operands[0].shape if shape is None else shape, operands[0].dtype, operands)
        self.axis, self.count, self.reverse = axis, operands[0].shape[axis], False

    @property
    def label(self) -> Hashable:
        return self.record, self.axis, self.reverse

    @property
    def state_types(self) -> list[DType]:
        raise NotImplementedError

    def state(self) -> list[Node]:
        return [kinds.State(self, position, dtype) for position, dtype in enumerate(self.state_types)]

    def along(self, args: tuple[Node, ...], axis: int) -> Rowwise:
        """The same work on other operands."""
        raise NotImplementedError

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return self.along(args, self.axis)

    def batched(self, batch: Batch) -> Node:
        return self.along(tuple(map(batch.of, self.args)), self.axis + 1)

    def faults(self) -> Iterator[str]:
        if any(arg.shape != self.args[0].shape for arg in self.args):
            yield "its operands differ in shape"
        if any(arg.dtype.is_complex for arg in self.args):
            yield "its operands must be real"


class Cumulate(Rowwise):
    """The results of `accumulator` for each prefix of a row, or with `reverse` for each suffix."""

    __slots__ = ()
    record: Accumulator
    kind = "cumulate"

    def __init__(self, operands: tuple[Node, ...], axis: int, accumulator: Accumulator, reverse: bool) -> None:
        Rowwise.__init__(self, operands, axis)
        self.record, self.reverse = accumulator, reverse

    @property
    def state_types(self) -> list[DType]:
        return self.record.result_types([arg.dtype.working for arg in self.args])

    def along(self, args: tuple[Node, ...], axis: int) -> Rowwise:
        return Cumulate(args, axis, self.record, self.reverse)

    def cost(self) -> int:
        return 8 * self.record.cost  # An element takes part in several combinations across the lanes.


class Sort(Rowwise):
    """The elements of each row in order, or their positions."""

    __slots__ = ()
    record: Order
    kind = "sort"

    def __init__(self, x: Node, axis: int, order: Order) -> None:
        Rowwise.__init__(self, (x,), axis)
        self.record = order

    @property
    def state_types(self) -> list[DType]:
        return [INT64 if self.record.gives_positions else self.dtype.working]

    def along(self, args: tuple[Node, ...], axis: int) -> Rowwise:
        return Sort(args[0], axis, self.record)

    def best_stored(self) -> Sequence[Node]:
        """A row is read several times."""
        return shapes.computed_under(self.args)


class Select(Rowwise):
    """The first k elements of each sorted row, and the positions that the second operand gives for them.

    The positions rise along the row. Like a reducer's state, the results for two parts of a row merge: they are
    joined, and selected from again.
    """

    __slots__ = ()
    record: Order
    kind = "select"

    def __init__(self, operands: tuple[Node, ...], axis: int, order: Order, k: int) -> None:
        shape = operands[0].shape
        Rowwise.__init__(self, operands, axis, (*shape[:axis], k, *shape[axis + 1 :]))
        self.record = order

    @property
    def k(self) -> int:
        return self.shape[self.axis]

    @property
    def state_types(self) -> list[DType]:
        return [self.dtype.working, INT64]

    def along(self, args: tuple[Node, ...], axis: int) -> Rowwise:
        return Select(args, axis, self.record, self.k)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.k > self.count or self.args[1].dtype is not INT64:
            yield "it needs at least k elements, and positions of int64"


class Search(Node):
    """For each of `values`, how many elements of a sorted row come before it. With `is_right`, equal ones count too.

    The rows are along the last axis of `table`, whose other axes broadcast to the values. A pass expands it.
    """

    __slots__ = ("is_right",)
    kind = "search"

    def __init__(self, table: Node, values: Node, is_right: bool) -> None:
        Node.__init__(self, values.shape, INT64, (table, values))
        self.is_right = is_right

    @property
    def label(self) -> Hashable:
        return self.is_right

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Search(args[0], args[1], self.is_right)

    def faults(self) -> Iterator[str]:
        table, values = self.args
        if table.ndim != self.ndim + 1 or not shapes.broadcasts(table.shape[:-1], self.shape):
            yield "its table needs a row for each value"
        if table.dtype.working is not values.dtype.working:
            yield "its operands differ in type"

    def batched(self, batch: Batch) -> Node:
        table, values = self.args
        rows = batch.of(table) if batch.varies(table) else shapes.reshape(table, (1, *table.shape))
        return Search(rows, batch.of(values), self.is_right)
