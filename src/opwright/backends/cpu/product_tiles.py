"""The tiles of a kernel that mostly multiplies matrices. They are large, since each packs its operands again."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opwright.backends.cpu.matrices import GROUP_ROWS, side_lengths
from opwright.backends.cpu.program import Scheduled
from opwright.compiler.group import fewest_rows
from opwright.ir.sizes import SMALL
from opwright.symbolic.size import maximum, minimum, one_if_less

_BLOCK_NS = 3000  # the least that is worth a block
_LONG_BLOCK_NS = 1_500_000  # blocks beyond the first few are at least so long
_FEW_BLOCKS, _MOST_BLOCKS = 8, 256
_TILE_BYTES = 512 << 10  # of what one nest takes from others and leaves for them
_LEAST_ROWS, _LEAST_INNER = 12, 1024
_TERMS_PER_ROW = 3  # with more for each row of a tile, packing takes longer than a result's way to memory and back


class _Limit(NamedTuple):
    """How far an axis may be cut."""

    axis: int
    least: int
    multiple: int
    most_blocks: int | None  # if it is cut only for the threads' sake, and not for the cache's


def _limits(
    scheduled: Scheduled, side: int, least: int, multiple: int, most_blocks: int | None = None
) -> Iterator[_Limit]:
    """For a side of a product to keep `least` elements. Its outer axes are cut first."""
    program, loops = scheduled
    assert program.matrices is not None
    first, end = (len(loops.extents) - sum(program.matrices.sides[i:]) for i in (side, side + 1))
    for place in range(first, end):
        if (axis := loops.shared[place]) is not None:
            unit = math.prod(loops.extents[place + 1 : end])
            yield _Limit(axis, -(-least // unit), multiple if place == end - 1 else 1, most_blocks)


def _in_turn(products: Sequence[Scheduled], lead: Scheduled) -> list[_Limit]:
    """The cuts that cost least come first."""
    program, loops = lead
    assert program.matrices is not None
    lengths = [side_lengths(each.extents, made.matrices.sides) for made, each in products if made.matrices]
    outer = loops.shared[: len(loops.extents) - sum(program.matrices.sides)]
    width, shortest = program.lanes * program.registers, functools.reduce(minimum, itertools.chain(*lengths))
    limits = [_Limit(axis, 1, 1, None) for axis in outer if axis is not None]
    limits += _limits(lead, 2, 8 * width, width)
    limits += _limits(lead, 0, fewest_rows(shortest), 6)
    if len(products) > 1:  # the products of a chain do better apart than in thin tiles
        return [*limits, *_limits(lead, 1, _LEAST_INNER, SMALL)]
    return [
        *limits,
        *_limits(lead, 2, 2 * width, width, _MOST_BLOCKS),
        *_limits(lead, 0, 2 * GROUP_ROWS, 6, 2 * _FEW_BLOCKS),
        *_limits(lead, 1, _LEAST_INNER, SMALL),
        *_limits(lead, 2, width, width, _FEW_BLOCKS),
        *_limits(lead, 0, _LEAST_ROWS, 6, _FEW_BLOCKS),
    ]


def wanted_blocks(nanoseconds: float) -> int:
    few = minimum(math.floor(minimum(nanoseconds / _BLOCK_NS, _FEW_BLOCKS)), _FEW_BLOCKS)
    return maximum(maximum(few, 1), math.floor(minimum(nanoseconds / _LONG_BLOCK_NS, _MOST_BLOCKS)))


def is_too_thin(product: Scheduled, sizes: dict[int | None, int]) -> bool:
    """Whether packing for each of its tiles costs more than storing its result would, and it could do without."""
    program, loops = product
    assert program.matrices is not None
    tile = [sizes.get(axis, extent) for axis, extent in zip(loops.shared, loops.extents, strict=True)]
    rows, inner, columns = side_lengths(tile, program.matrices.sides)
    if (
        loops.shared[-program.matrices.sides[2]] is not None
        or columns < _FEW_BLOCKS * program.lanes * program.registers
    ):
        return False
    return rows < side_lengths(loops.extents, program.matrices.sides)[0] and _TERMS_PER_ROW * rows < inner


def tile_sizes(
    products: Sequence[Scheduled], lead: Scheduled, extents: dict[int, int], nanoseconds: float, passed_bytes: int
) -> dict[int, int]:
    """For the shared axes that are cut, outermost first. `passed_bytes` is the most that a nest shares with others."""
    sizes: dict[int, int] = {}
    for_cache = -(-passed_bytes // _TILE_BYTES)
    wanted = wanted_blocks(nanoseconds)
    meeting = {axis for _, loops in products for axis, _ in loops.meeting}
    for axis, least, multiple, most_blocks in _in_turn(products, lead):
        if axis not in extents:
            continue
        others = math.prod([-(-extents[other] // size) for other, size in sizes.items() if other != axis])
        most = minimum(wanted, _FEW_BLOCKS if axis in meeting else most_blocks or _MOST_BLOCKS)
        most = most if most_blocks else maximum(most, for_cache)
        tiles = maximum(most // others, 1) if most_blocks == _FEW_BLOCKS else -(-most // others)
        tiles = minimum(tiles, maximum(extents[axis] // least, 1))
        tiles += tiles * others % 2 * one_if_less(1, tiles)  # an even number keeps two threads busy to the end
        size = -(-extents[axis] // (tiles * multiple)) * multiple
        sizes[axis] = minimum(size, sizes.get(axis, extents[axis]))
    return sizes
