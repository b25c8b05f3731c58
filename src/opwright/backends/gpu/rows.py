"""How a nest is shared out: a team of threads takes a row, or a part of one.

A row is a point of the outer axes. The other axes are cut into pieces, and a thread's tile is a few pieces that lie a
team apart. Which thread takes which element depends on shapes and strides alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from opwright.backends.gpu.pieces import PIECE_BYTES
from opwright.backends.gpu.source import FULL, THREADS, ceiling
from opwright.compiler.loops import Loops
from opwright.ir.nest import Address
from opwright.ir.sizes import SMALL

_TILE_COST = 640  # instructions, which registers and compile time limit
_TILE = 16  # elements, at most
_STORED_PIECES = 2  # enough loads in flight; a reduction takes more, since each tile ends in a merge
_WARP = 32
_LEAST_TEAM = 8  # its pieces fill a cache line
_REVISITED_TILES_EACH = 2
_TILES_EACH = 4  # so that merging the team's states costs little


class Rows(NamedTuple):
    """A nest, and which of its axes are outer."""

    loops: Loops
    outer: list[int]

    @property
    def inner(self) -> list[int]:
        return [axis for axis in range(len(self.loops.extents)) if axis not in self.outer]

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.loops.extents[axis] for axis in self.outer)

    @property
    def length(self) -> int:
        return math.prod(self.loops.extents[axis] for axis in self.inner)

    def is_packed(self, address: Address) -> bool:
        """Whether the elements of a piece are neighbours in memory."""
        return bool(self.inner and address.buffer and address.strides[self.inner[-1]] == address.buffer.dtype.itemsize)

    @property
    def tile(self) -> tuple[int, int]:
        """The pieces in a tile, and the elements in a piece."""
        loops, reducer = self.loops, self.loops.nest.effect.reducer
        most = min(reducer.steps, _TILE) if reducer else _TILE
        most = _power_of_two(min(most, _TILE_COST // (loops.nest.cost + 1)))
        sizes = [a.buffer.dtype.itemsize for a in loops.addresses if a.buffer and self.is_packed(a)]
        width = min(most, PIECE_BYTES // max(sizes, default=PIECE_BYTES))
        if self.inner and (extent := loops.extents[self.inner[-1]]) <= SMALL:
            width = math.gcd(width, extent)
        pieces = most // width if reducer else min(most // width, _STORED_PIECES * (1 if width > 1 else 2))
        return (min(pieces, self.length // width) if self.length <= SMALL else pieces), width

    @property
    def pieces(self) -> int:
        extents = [1, *[self.loops.extents[axis] for axis in self.inner]]
        return math.prod(extents[:-1]) * ceiling(extents[-1], self.tile[1])


def rows_of(loops: Loops) -> Rows:
    """For a nest that runs alone."""
    axes = range(len(loops.extents))
    return Rows(loops, [axis for axis in axes if not loops.reduced[axis]] if any(loops.reduced) else [*axes[:-1]])


def _power_of_two(number: int) -> int:
    """The greatest that is not above `number`, or 1."""
    return 1 << max(number.bit_length() - 1, 0)


class Teams(NamedTuple):
    size: int
    across: bool  # whether neighbouring threads take neighbouring rows, rather than neighbouring pieces
    parts: int  # of a row
    part_pieces: int


def _is_across(rows: Rows) -> bool:
    """Also where all that is read along a row is the same for every row, so that one load serves a warp."""
    loops = rows.loops
    large = [[axis for axis in axes if loops.extents[axis] > SMALL] for axes in (rows.outer, rows.inner)]
    addresses = [address for address in loops.addresses if address.buffer]
    both = any(all(any(a.strides[axis] for axis in axes) for axes in large) or a.indirect for a in addresses)
    return len(loops.extents) - 1 in rows.outer or (all(large) and not both)


def teams_for(nests: Sequence[Rows]) -> Teams:
    rows = max(nests, key=lambda rows: rows.length)
    steps = rows.tile[0]
    tiles, across = ceiling(rows.pieces, steps), _is_across(rows)
    if not any(any(each.loops.reduced) for each in nests):
        if len(nests) > 1:
            return Teams(1, False, 1, rows.pieces)
        size = min(THREADS, _power_of_two(2 * tiles - 1))
        return Teams(size, False, ceiling(tiles, size), size * steps)
    idle = FULL // rows.count
    if across:
        size = min(tiles, idle, THREADS // min(_WARP, _power_of_two(rows.count)))
    else:  # a row that is read again should be over before it has left the cache
        tiles_each = _TILES_EACH if len(nests) == 1 else _REVISITED_TILES_EACH
        size = min(THREADS, max(tiles // tiles_each, min(tiles, max(_LEAST_TEAM, idle))))
    size = _power_of_two(size)
    parts = max(1, min(2 * idle // size, tiles // (size * _TILES_EACH))) if len(nests) == 1 else 1
    part_pieces = ceiling(tiles, parts * size) * size * steps
    return Teams(size, across, ceiling(rows.pieces, part_pieces), part_pieces)
