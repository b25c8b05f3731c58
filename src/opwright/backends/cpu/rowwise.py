"""Shares out the rows of cumulative ops, sorts and selections where there are too few for the threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from opwright.backends.cpu.program import SELECT_BATCH, SORT_SLACK, SPARE_CANDIDATES, Scheduled
from opwright.backends.cpu.tiling import BLOCKS, OWNERS, PARALLEL_NS, Cut, Tiling, nanoseconds
from opwright.compiler.loops import Loops
from opwright.ir.kinds.rowwise import Order
from opwright.ir.nest import Address, Buffer
from opwright.ir.sizes import LONGEST_RUN, SMALL, block_length
from opwright.maths.keys import key_type, spare_bits
from opwright.maths.scalar import Value
from opwright.symbolic.size import maximum, minimum

if TYPE_CHECKING:
    from opwright.ir.accumulator import Accumulator

_FEWEST_BLOCKS, _MOST_BLOCKS = 4, 64
_LEAST_BLOCK_NS = 16 * PARALLEL_NS
_MOST_OWNERS = 8  # Each reads the whole row, so more would gain little.
_LEAST_OWNED = 2048  # elements


def _with_numbers(loops: Loops, *numbers: int) -> Loops:
    return replace(loops, nest=replace(loops.nest, numbers=[*loops.nest.numbers, *numbers]))


def _with_number(scheduled: Scheduled, place: int, number: int) -> Scheduled:
    numbers = list(scheduled.loops.nest.numbers)
    numbers[place] = number
    return scheduled._replace(loops=replace(scheduled.loops, nest=replace(scheduled.loops.nest, numbers=numbers)))


def _with_extent(scheduled: Scheduled, axis: int, extent: int) -> Scheduled:
    extents = [extent if i == axis else n for i, n in enumerate(scheduled.loops.extents)]
    return scheduled._replace(loops=replace(scheduled.loops, extents=extents))


def _with_totals(loops: Loops, record: Accumulator) -> Loops:
    rows, writes = [1 if is_along else n for n, is_along in zip(loops.extents, loops.reduced, strict=True)], []
    for dtype in record.state_types(tuple([value.dtype for value in loops.nest.values])):
        totals = Buffer((_MOST_BLOCKS, *rows), dtype)
        totals.lay_out()
        strides = [0 if is_along else s for s, is_along in zip((totals.strides or ())[1:], loops.reduced, strict=True)]
        writes.append(Address(totals, 0, tuple(strides), ()))
    return _with_numbers(replace(loops, writes=[*loops.writes, *writes]), math.prod(rows), 1)


def _has_few_long_rows(loops: Loops) -> bool:
    """Those that share the lanes count as one."""
    if any((n > SMALL) != is_along for n, is_along in zip(loops.extents, loops.reduced, strict=True)):
        return False
    return math.prod([n for n in loops.extents[:-1] if n <= SMALL]) < _FEWEST_BLOCKS


def prepared(loops: Loops, is_alone: bool) -> Loops:
    """With the streams and the numbers that its schedule needs. Any other nest stays as it is."""
    nest, record = loops.nest, loops.nest.effect.record
    if record is None:
        return loops
    if not isinstance(record, Order):
        return _with_totals(loops, record) if is_alone and _has_few_long_rows(loops) else loops
    if nest.effect.kind == "sort":
        dtype, length = nest.values[0].dtype, loops.meeting[0][1]
        size = 8 if record.gives_positions else key_type(dtype).itemsize
        if record.gives_positions and dtype.bits <= 16 and length <= 1 << spare_bits(dtype):  # The positions fit too.
            loops, size = replace(loops, nest=replace(nest, effect=nest.effect._replace(phase="narrow"))), 4
        return _with_numbers(loops, 1, 2 * ((length * size + 63) // 64 * 64 + SORT_SLACK))
    room = (2 * nest.numbers[-1] + SPARE_CANDIDATES + SELECT_BATCH + 7) // 8 * 8 + SORT_SLACK // 8
    return _with_numbers(loops, room, 6 * 8 * room)  # There are two lists each of entries, elements and positions.


def _in_blocks(scheduled: Scheduled, tiles: Tiling) -> list[tuple[Scheduled, Tiling]]:
    """For a nest that has totals. The blocks depend on its sizes alone, as the bits then do."""
    loops = scheduled.loops
    axis = loops.reduced.index(True)
    length, each = loops.extents[axis], nanoseconds(_with_extent(scheduled, axis, LONGEST_RUN)) / LONGEST_RUN
    size = block_length(length, _MOST_BLOCKS, math.ceil(_LEAST_BLOCK_NS / each))
    if length <= (_FEWEST_BLOCKS - 1) * size:
        return [(scheduled, tiles)]
    cut = scheduled._replace(loops=replace(loops, shared=[*loops.shared[:axis], BLOCKS, *loops.shared[axis + 1 :]]))
    before_last = (length - 1) // size * size
    return [
        (_with_number(cut, -1, 0), Tiling([Cut(BLOCKS, before_last, size)], tiles.nanoseconds / 2)),
        (cut, Tiling([Cut(BLOCKS, length, size)], tiles.nanoseconds)),
    ]


def _with_owners(scheduled: Scheduled, tiles: Tiling, threads: int) -> tuple[Scheduled, Tiling]:
    """It takes just enough to give each thread a block."""
    wanted = -(-threads // tiles.blocks)
    owners = maximum(minimum(minimum(wanted, _MOST_OWNERS), scheduled.loops.extents[-1] // _LEAST_OWNED), 1)
    return _with_number(scheduled, -2, owners), tiles._replace(cuts=[Cut(OWNERS, owners, 1), *tiles.cuts])


def shared_out(scheduled: Scheduled, tiles: Tiling, threads: int) -> list[tuple[Scheduled, Tiling]]:
    """The launches of a sort or a cumulate nest that has a kernel to itself."""
    program, loops = scheduled
    if program.effect.kind == "sort":
        return [_with_owners(scheduled, tiles, threads)]
    return _in_blocks(scheduled, tiles) if len(loops.writes) > len(loops.nest.writes) else [(scheduled, tiles)]


def merging_selection(loops: Loops, partials: Sequence[Buffer]) -> Loops:
    """Selects from the states of a row's chunks, one after the other."""
    values = tuple([Value("load", partial.dtype, (), i) for i, partial in enumerate(partials)])
    nest = replace(loops.nest, values=values, reads=[], numbers=loops.nest.numbers[-3:], cost=0)
    rows, pairs = len(loops.extents) - 1, list(zip(loops.writes, partials, strict=True))
    reads = [Address(p, w.offset, (*w.strides[:-1], p.nbytes // p.shape[0], *w.indirect), ()) for w, p in pairs]
    writes = [write._replace(strides=(*write.strides, 0)) for write in loops.writes]
    extents = [*loops.extents[:-1], partials[0].shape[0], nest.numbers[0]]
    return Loops(nest, extents, [False] * rows + [True, True], [*range(rows), None, None], reads, writes)
