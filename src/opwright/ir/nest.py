"""The kernel IR: buffers, and loop nests that read and write them.

A nest's values are scalar IR with four more leaves, none of which holds a size:

| op       | args            | attr                                          |
|----------|-----------------|-----------------------------------------------|
| load     | indirect indices| which of the nest's reads                     |
| position |                 | which of the nest's reads; it has no buffer   |
| number   |                 | which of the nest's numbers                   |
| carried  | its first value | which carry of a scan, and if it has the lanes|
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from opwright.dtypes import DType
from opwright.ir.node import Shape
from opwright.ir.reducer import Reducer
from opwright.ir.sizes import SMALL
from opwright.maths.scalar import Rewriter, Value, walk

if TYPE_CHECKING:
    from opwright.ir.accumulator import Accumulator
    from opwright.ir.kinds.rowwise import Order

IN_ORDER = ("scan", "cumulate", "sort", "select")  # the effects whose reduced axis has an order


@dataclass(eq=False)
class Buffer:
    """An array in memory."""

    shape: Shape
    dtype: DType
    strides: tuple[int, ...] | None = None  # in bytes; None until a layout is chosen
    role: Literal["input", "out", "result", "temporary"] = "temporary"
    position: int = 0  # among the inputs or the results
    swapped: bool = False  # whether its bytes are in the other order
    recomputed: bool = False  # too large to store, so each kernel that reads it makes its own tiles
    counted: bool = False  # a compact nest decides the first extent, of which `shape` has only the upper bound
    innermost: tuple[int, ...] = ()  # the dimensions that its writer needs there

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def lay_out(self, order: Sequence[int] = ()) -> None:
        """Pack the dimensions with the first of `order` outermost, or else by rows."""
        strides, stride = [0] * len(self.shape), self.dtype.itemsize
        for dimension in reversed(order or range(len(self.shape))):
            strides[dimension] = stride
            stride *= self.shape[dimension] or 1
        self.strides = tuple(strides)


class Index(NamedTuple):
    """offset + the sum of coefficient * axis."""

    offset: int = 0
    terms: tuple[tuple[int, int], ...] = ()  # (axis, coefficient)

    def span(self, extents: Sequence[int]) -> tuple[int, int]:
        """Its least and its greatest value in a box."""
        low = high = self.offset
        for axis, coefficient in self.terms:
            reach = coefficient * (extents[axis] - 1)
            low, high = (low, high + reach) if coefficient > 0 else (low + reach, high)
        return low, high


class Access(NamedTuple):
    """Which element of a buffer belongs to each point of a nest."""

    buffer: Buffer | None  # without one, the only index is itself the value
    indices: tuple[Index, ...]
    indirect: tuple[tuple[int, int], ...] = ()  # (dimension, coefficient) of each index known only at run time

    @classmethod
    def whole(cls, buffer: Buffer) -> Access:
        """For a nest with the buffer's own axes."""
        return cls(buffer, tuple([Index(0, ((axis, 1),)) for axis in range(len(buffer.shape))]))

    def plain_axis(self, dimension: int, extents: Sequence[int] | None) -> int | None:
        """The axis that runs once over a dimension, or with `extents` over the whole, if that is all of its index."""
        offset, terms = self.indices[dimension]
        if len(terms) != 1 or terms[0][1] != 1 or any(dimension == other for other, _ in self.indirect):
            return None
        axis = terms[0][0]
        is_whole = extents and not offset and self.buffer and self.buffer.shape[dimension] == extents[axis]
        return axis if extents is None or is_whole else None

    def address(self, rank: int) -> Address:
        scales = (1,) if self.buffer is None else self.buffer.strides
        assert scales is not None
        offset, strides = 0, [0] * rank
        for index, scale in zip(self.indices, scales, strict=True):
            offset += index.offset * scale
            for axis, coefficient in index.terms:
                strides[axis] += coefficient * scale
        indirect = tuple([coefficient * scales[dimension] for dimension, coefficient in self.indirect])
        return Address(self.buffer, offset, tuple(strides), indirect)

    @property
    def axes(self) -> set[int]:
        return {axis for index in self.indices for axis, _ in index.terms}


class Address(NamedTuple):
    """An access in bytes."""

    buffer: Buffer | None
    offset: int
    strides: tuple[int, ...]
    indirect: tuple[int, ...]


class Effect(NamedTuple):
    """What a nest does with its values.

    store: writes each value. reduce: the values are the reducer's operands, and each item of its state is
    written. scatter: combines the first value into the element that the others index, unless one of them is
    -1. require: fails if its value is true anywhere. compact: keeps the points at which the first value is true, in
    row-major order; the others, which use only the last read (the point's row-major number), are written for the
    j-th of them at the indirect index j. scan: goes along its one reduced axis in order. The values are the carries,
    their next values, the rows, and a truth; the writes are the last carries and the rows. It may stop at a step in
    which that truth is false. contract: writes the sum of the products of its two values, each added with one rounding.
    cumulate: writes the accumulator's results for each prefix along its one reduced axis. sort: writes the value's
    elements along that axis in order, or their positions. select: writes the first k of those and of the second value,
    at the indirect indices from 0 to k, which is the last number.
    """

    kind: Literal["store", "reduce", "scatter", "require", "compact", "scan", "contract", "cumulate", "sort", "select"]
    reducer: Reducer | None = None
    combine: str = ""  # for a scatter, a key of `COMBINE`
    phase: str = ""  # which pass of a compact nest, once a backend has split it, or how it sorts
    record: Accumulator | Order | None = None


@dataclass(eq=False)
class Nest:
    """Loops over a box, which may run in any order and be cut into tiles."""

    extents: tuple[int, ...]
    reduced: frozenset[int]  # the axes along which points meet in one element of a write
    effect: Effect
    values: tuple[Value, ...]
    reads: list[Access]
    writes: list[Access]
    numbers: list[int] = field(default_factory=list)  # the bits of each
    cost: int = 0  # roughly the instructions for each point
    faults: tuple[Value, ...] = ()  # the values of require nests that a backend has moved into this one
    order: tuple[int, ...] = ()  # the axes as memory has them, outermost first; set with the layout

    @property
    def large_axes(self) -> set[int]:
        return {axis for axis, extent in enumerate(self.extents) if extent > SMALL}

    @property
    def accesses(self) -> list[Access]:
        return self.reads + self.writes

    @property
    def scatter_indices(self) -> tuple[Value, ...]:
        return self.values[1:] if self.effect.kind == "scatter" else ()

    def with_values(self, values: Sequence[Value]) -> Nest:
        """With other values on the same reads, of which it keeps those that they use."""
        used = sorted({value.attr for value in walk(values) if value.op in ("load", "position")})
        return replace(self, values=renumbered(values, used.index), reads=[self.reads[read] for read in used])

    def strides(self, access: Access) -> tuple[int, ...]:
        """In bytes, along each axis."""
        return access.address(len(self.extents)).strides

    def go_together(self, axis: int, other: int) -> bool:
        """Whether the reduction and each access have both axes or neither, so that the two may merge."""
        groups = [self.reduced, *[access.axes for access in self.accesses]]
        return all((axis in axes) == (other in axes) for axes in groups)

    @property
    def written(self) -> list[Buffer]:
        return [access.buffer for access in self.writes if access.buffer]

    @property
    def overwrites_given(self) -> bool:
        """Whether it writes to an array of the caller's."""
        return any(buffer.role in ("input", "out") for buffer in self.written)

    @property
    def buffers(self) -> list[Buffer]:
        return [access.buffer for access in self.accesses if access.buffer]


def renumbered(
    values: Sequence[Value], read: Callable[[Any], Any], number: Callable[[int], int] = lambda same: same
) -> tuple[Value, ...]:
    """The values with other names for their reads and their numbers, and with equal nodes shared."""
    names = {"load": read, "position": read, "number": number}
    moved: dict[Value, Value] = {}
    for value in walk(values):
        attr = names[value.op](value.attr) if value.op in names else value.attr
        moved[value] = Value(value.op, value.dtype, tuple([moved[arg] for arg in value.args]), attr)
    return tuple(map(Rewriter(), [moved[value] for value in values]))
