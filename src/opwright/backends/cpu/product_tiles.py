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


class _Limit(NamedTuple):
    """How far an axis may be cut."""

    axis: int
    least: int
    multiple: int
    is_for_cache: bool  # if not, it is cut only to give the threads more blocks


def _limits(scheduled: Scheduled, side: int, least: int, multiple: int, is_for_cache: bool) -> Iterator[_Limit]:
    """For a side of a product to keep `least` elements. Its outer axes are cut first."""
    program, loops = scheduled
    assert program.matrices is not None
    first, end = (len(loops.extents) - sum(program.matrices.sides[i:]) for i in (side, side + 1))
    for place in range(first, end):
        if (axis := loops.shared[place]) is not None:
            unit = math.prod(loops.extents[place + 1 : end])
            yield _Limit(axis, -(-least // unit), multiple if place == end - 1 else 1, is_for_cache)


def _in_turn(products: Sequence[Scheduled], lead: Scheduled) -> list[_Limit]:
    """The cuts that cost least come first."""
    program, loops = lead
    assert program.matrices is not None
    lengths = [side_lengths(each.extents, made.matrices.sides) for made, each in products if made.matrices]
    outer = loops.shared[: len(loops.extents) - sum(program.matrices.sides)]
    width, shortest = program.lanes * program.registers, functools.reduce(minimum, itertools.chain(*lengths))
    limits = [_Limit(axis, 1, 1, True) for axis in outer if axis is not None]
    limits += _limits(lead, 2, 8 * width, width, True)
    limits += _limits(lead, 0, fewest_rows(shortest), 6, True)
    if len(products) > 1:  # the products of a chain do better apart than in thin tiles
        return [*limits, *_limits(lead, 1, _LEAST_INNER, SMALL, True)]
    return [
        *limits,
        *_limits(lead, 2, 2 * width, width, False),
        *_limits(lead, 0, 2 * GROUP_ROWS, 6, False),
        *_limits(lead, 1, _LEAST_INNER, SMALL, True),
        *_limits(lead, 2, width, width, False),
        *_limits(lead, 0, _LEAST_ROWS, 6, False),
    ]


def wanted_blocks(nanoseconds: float) -> int:
    few = minimum(math.floor(minimum(nanoseconds / _BLOCK_NS, _FEW_BLOCKS)), _FEW_BLOCKS)
    return maximum(maximum(few, 1), math.floor(minimum(nanoseconds / _LONG_BLOCK_NS, _MOST_BLOCKS)))


def tile_sizes(
    products: Sequence[Scheduled], lead: Scheduled, extents: dict[int, int], nanoseconds: float, passed_bytes: int
) -> dict[int, int]:
    """For the shared axes that are cut, outermost first. `passed_bytes` is the most that a nest shares with others."""
    sizes: dict[int, int] = {}
    for_cache = -(-passed_bytes // _TILE_BYTES)
    wanted = wanted_blocks(nanoseconds)
    meeting = {axis for _, loops in products for axis, _ in loops.meeting}
    for axis, least, multiple, is_for_cache in _in_turn(products, lead):
        if axis not in extents:
            continue
        others = math.prod([-(-extents[other] // size) for other, size in sizes.items() if other != axis])
        most = maximum(wanted if axis not in meeting else minimum(wanted, _FEW_BLOCKS), for_cache * is_for_cache)
        tiles = minimum(-(-most // others), maximum(extents[axis] // least, 1))
        tiles += tiles * others % 2 * one_if_less(1, tiles)  # an even number keeps two threads busy to the end
        size = -(-extents[axis] // (tiles * multiple)) * multiple
        sizes[axis] = minimum(size, sizes.get(axis, extents[axis]))
    return sizes
