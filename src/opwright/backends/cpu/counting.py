"""A compact nest as two passes over the same tiles.

The first marks the points that are kept, and counts them in each tile. The executor then turns the counts into each
tile's first place, and allocates the results. The second pass writes them from the marks alone, so it stays within
them even if another thread changes the input.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opwright.backends.cpu.program import Scheduled
from opwright.backends.cpu.schedule import schedule
from opwright.backends.cpu.target import host_target
from opwright.backends.cpu.tiling import Cut, Tiling, nanoseconds
from opwright.compiler.loops import Loops
from opwright.dtypes import BOOL, FLOAT64, INT64, UINT16, UINT64
from opwright.ir.nest import Access, Address, Buffer, Effect, Nest
from opwright.maths.scalar import Rewriter, Value, fma
from opwright.symbolic.size import maximum, minimum

_GRAIN = 4096  # points; a tile has a multiple of it, so that no two share a line of marks
_TILES = 32
_MOST_TILE = 64 * _GRAIN
_NS_PER_COLUMN = 0.05  # for each point, if about a third of them are kept


class Phase(NamedTuple):
    scheduled: Scheduled
    tiling: Tiling
    per_tile: dict[Buffer | None, int]  # how far the streams that do not follow the points move from tile to tile


def _step_by_rows(read: Access, nest: Nest) -> int | None:
    """The one stride with which a read goes through all points in row-major order, if it is 0 or an element."""
    strides, rows = (nest.strides(access) for access in (read, nest.reads[-1]))
    steps = (0, read.buffer.dtype.itemsize) if read.buffer and not read.indirect else ()
    return next((step for step in steps if strides == tuple([step * stride for stride in rows])), None)


def with_packed_mask(nests: Sequence[Nest]) -> list[Nest]:
    """Unless the last nest's operands are packed by rows, an ordinary nest first stores its mask that way."""
    *earlier, nest = nests
    if all(_step_by_rows(read, nest) is not None for read in nest.reads[:-1]):
        return list(nests)
    mask = Buffer(nest.extents, BOOL)
    mask.lay_out()
    whole = Access.whole(mask)
    store = replace(nest, effect=Effect("store"), values=nest.values[:1], reads=nest.reads[:-1], writes=[whole])
    values = (Value("load", BOOL, (), 0), *nest.values[1:])
    return [*earlier, store, replace(nest, values=values, reads=[whole, nest.reads[-1]], cost=0)]


def _from_list(value: Value) -> Value | None:
    """A point's number is its batch's plus an entry of a list. No vector instruction divides integers."""
    if value.op == "position" and value.attr != "batch":  # the mark keeps it from being replaced in turn
        return Value("load", UINT16, (), 0).to(INT64) + Value("position", INT64, (), "batch")
    if value.op == "div" and value.dtype is INT64:  # exact below 2**50, and so many marks could not be allocated
        dividend, inverse = value.args[0].to(FLOAT64), 1 / value.args[1].to(FLOAT64)
        return fma(dividend, inverse, inverse * 0.5).to(INT64)
    return None


def phases(nest: Nest) -> tuple[Phase, Phase, Buffer]:
    """And the buffer of the tiles' counts."""
    size, rank = math.prod(nest.extents), len(nest.extents)
    tile = minimum(_GRAIN * maximum(size // (_TILES * _GRAIN), 2), _MOST_TILE)
    cuts, tiles = [Cut(0, size, tile)] if size > tile else [], -(-size // tile)
    marks, counts = Buffer((-(-size // 64),), UINT64), Buffer((tiles,), INT64)
    kept = [Address(buffer, 0, (0,), ()) for buffer in (marks, counts)]
    per_tile: dict[Buffer | None, int] = {marks: tile // 8, counts: 8}

    def scheduled(name: str, values: Sequence[Value], reads: list[Address], writes: list[Address]) -> Scheduled:
        part = replace(nest, effect=Effect("compact", phase=name), values=tuple(values))
        part.writes = nest.writes if name == "write" else []
        return schedule(Loops(part, [size], [False], [0], reads, writes), host_target())

    reads = [read.address(rank)._replace(strides=(_step_by_rows(read, nest) or 0,)) for read in nest.reads[:-1]]
    mark = scheduled("mark", nest.values[:1], reads, kept)

    numbered = Rewriter(lambda value: Value("position", INT64, (), 1) if value.attr == "batch" else None)
    values = map(numbered, map(Rewriter(_from_list), nest.values[1:]))
    reads = [Address(Buffer((1,), UINT16), 0, (2,), ()), Address(None, 0, (0,), ()), *kept]
    writes = [Address(a.buffer, a.offset, a.indirect, ()) for a in (write.address(rank) for write in nest.writes)]
    write = scheduled("write", list(values), reads, writes)
    return (
        Phase(mark, Tiling(cuts, nanoseconds(mark)), per_tile),
        Phase(
            write,
            Tiling(cuts, size * _NS_PER_COLUMN * max(len(writes), 1)),
            {**per_tile, None: tile, **dict.fromkeys(nest.written, 0)},
        ),
        counts,
    )
