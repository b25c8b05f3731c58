"""A scheduled nest without its sizes, from which one function is compiled for them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from opwright.backends.cpu.target import LINE
from opwright.compiler.loops import Loops
from opwright.dtypes import INT64, DType
from opwright.ir.kinds.rowwise import Order
from opwright.ir.nest import Effect
from opwright.ir.nest_printer import spell_values
from opwright.maths.keys import key_type
from opwright.maths.scalar import Value

# What the generated loops and the choice of tiles have to agree on
MOST_STAGED = 4  # streams
STAGED_ROWS = 128  # in a block; shorter runs would leave memory waiting
STAGED_ROW_BYTES = 1024  # of all streams together
STAGE_BYTES = STAGED_ROWS * (STAGED_ROW_BYTES + LINE * MOST_STAGED)  # with a line of padding for each
LONG_ROW = 512  # elements; a map cuts such a row where a cache line starts, and takes shorter ones in batches
LEAST_BATCH = 4  # rows
WINDOWS_AT_ONCE = 7  # their totals hide the latency of a step, and leave room for as many weights in 16 registers
SORT_SLACK = 1024 + LINE  # bytes after a sort's entries, which whole registers may reach into
SELECT_BATCH = 512  # elements that a selection compares with one bound
SPARE_CANDIDATES = 32  # beyond 2k, before a selection sorts them


class Stream(NamedTuple):
    """Memory that the loops move through; several loads or stores may be at fixed distances from it."""

    dtype: DType | None  # None for a position
    swapped: bool
    step: int | None  # in elements along the vector axis; None unless it is -1, 0 or small
    moves: tuple[bool, ...]  # along each axis
    indirect: int
    second_step: int | None = None  # as `step`, along the program's second axis
    indexes_elements: bool = False  # whether its last indirect stride is one element
    is_staged: bool = False  # whether blocks of it are transposed into the thread's scratch, where it has `step`


def plain_stream(dtype: DType, step: int | None = 1) -> Stream:
    """For memory that a schedule keeps for itself."""
    return Stream(dtype, False, step, (), 0)


class Place(NamedTuple):
    stream: int
    offset: int  # in elements


class Copy(NamedTuple):
    """The nest's body at one point of the unrolled axes. A load's attribute is now a `Place`."""

    values: tuple[Value, ...]
    writes: tuple[Place, ...]
    faults: tuple[Value, ...]  # the call fails if one is true


class Packing(NamedTuple):
    """A routine that copies a block of an operand into panels, which all contractions share."""

    stream: Stream  # its step is the usual distance between the elements that one load takes, or None for a gather
    working: DType
    transposes: bool  # whether those elements are in one column, and not in one row


class Multiplying(NamedTuple):
    """A routine that multiplies some rows by one panel, which all contractions share."""

    dtype: DType


class Sorting(NamedTuple):
    """A routine that sorts signed integers, which all sorts and selections share."""

    entry: DType
    is_sorting: bool = True  # Tuples of one type would be equal to a `Multiplying`.


Routine: TypeAlias = Packing | Multiplying | Sorting


def routine_name(routine: Routine | None) -> str:
    return "".join([letter if letter.isalnum() else "_" for letter in repr(routine)])


class Matrices(NamedTuple):
    """How a contraction sees its axes and its operands. Its streams are: left, right, a mask if any, and the result.

    Its numbers are: the terms in a run, the columns in a block, whether it packs the right operand, the bytes of the
    left's panel, and those of all its panels.
    """

    sides: tuple[int, int, int]  # how many of the last axes are rows, inner axes and columns
    packings: tuple[Packing | None, Packing]
    multiplying: Multiplying
    skips_zeros: bool

    @property
    def routines(self) -> list[Packing | Multiplying]:
        return [*filter(None, self.packings), self.multiplying]


@dataclass(frozen=True)
class Program:
    """The loops run outermost first, and the last is on lanes. A reduction's tiles take its last two, if reduced.

    The arguments are: an extent for each axis; whether the written states hold earlier tiles; the size of the written
    buffer if it may bypass the cache; that of the buffers that it reads through; whether indexed rows are worth
    prefetching; the first destination and the number of destinations that this call owns, or its block of a row; where
    its stages are; the numbers; and for each stream its address, a stride for each axis along which it moves, and its
    indirect strides.
    """

    effect: Effect
    reduced: tuple[bool, ...]
    streams: tuple[Stream, ...]
    copies: tuple[Copy, ...]
    numbers: int
    lanes: int  # in one register
    registers: int  # in each step of the main loop; 0 if the masked loop does everything
    row: int = 0  # the extent of the last axis, if it is compiled in
    # An outer axis that also takes a turn on the lanes, or -1: that of the rows of a reduction or a gather. For a
    # scatter it is the last axis along which the indices change, which may be the innermost.
    second_axis: int = -1
    ends_early: bool = False  # whether its launch has nothing more to do once the one state is final
    matrices: Matrices | None = None
    window: tuple[int, int] | None = None  # of a reduction over overlapping windows, the taps and the stride

    @property
    def is_staged(self) -> bool:
        return any(stream.is_staged for stream in self.streams)

    @property
    def routines(self) -> Sequence[Routine]:
        """Those that it calls. A program that has any takes its last number as the bytes of scratch that it needs."""
        if isinstance(order := self.effect.record, Order):
            key = key_type(self.copies[0].values[0].dtype)
            if self.effect.kind == "select":  # It sorts the keys of a sample, and its candidates stably.
                return [*map(Sorting, dict.fromkeys([key, INT64]))]
            return [Sorting(INT64 if order.gives_positions and not self.effect.phase else key)]
        return self.matrices.routines if self.matrices else ()

    @property
    def written(self) -> set[Place]:
        return {place for copy in self.copies for place in copy.writes}

    @property
    def text(self) -> str:
        header = (self.effect, self.reduced, self.streams, self.numbers, self.lanes, self.registers)
        body = spell_values([value for copy in self.copies for value in (*copy.values, *copy.faults)])
        writes = [(copy.writes, len(copy.faults)) for copy in self.copies]
        return (
            f"{header} {self.row} {self.second_axis} {self.ends_early} {self.matrices} {self.window} {writes}\n{body}"
        )


class Scheduled(NamedTuple):
    program: Program
    loops: Loops  # in the program's order; its reads and then its writes are the program's streams

    @property
    def stage_bytes(self) -> int:
        """What it needs of the thread's scratch for itself."""
        return self.loops.nest.numbers[-1] if self.program.routines else STAGE_BYTES * self.program.is_staged
