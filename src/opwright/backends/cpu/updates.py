"""Merges the stores that update several operands in place, point by point, as an optimiser's do.

Apart, one of them waits for memory and the next for the divider. In one loop, those waits overlap.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opwright.compiler.lower import interned
from opwright.ir.nest import Access, Buffer, Nest, renumbered
from opwright.maths.scalar import Value, walk

_MOST_WRITES, _MOST_COST = 4, 100  # a larger body would run out of registers


def _is_update(nest: Nest) -> bool:
    """Whether it is a plain store into operands, which keep all the bits of its values."""
    types = [buffer.dtype for buffer in nest.written]
    is_plain = nest.effect.kind == "store" and not nest.faults and not any(each.indirect for each in nest.accesses)
    is_in_place = all(buffer.role == "input" and not buffer.swapped for buffer in nest.written)
    is_exact = all(dtype.is_float and not dtype.is_half for dtype in types)
    return is_plain and is_in_place and is_exact and not any(buffer.recomputed for buffer in nest.buffers)


def _can_merge(first: Nest, second: Nest) -> bool:
    """Each point must read only the elements that it writes itself, and the writes must lie alike in memory."""
    writes = first.writes + second.writes
    if len(writes) > _MOST_WRITES or first.cost + second.cost > _MOST_COST or set(first.written) & set(second.written):
        return False
    if len(first.extents) != len(second.extents) or (first.extents, first.order) != (second.extents, second.order):
        return False
    places = {access.buffer: access for access in writes}
    is_pointwise = all(places.get(access.buffer, access) == access for access in first.reads + second.reads)
    return is_pointwise and all(first.strides(access) == first.strides(writes[0]) for access in writes)


def _merged(first: Nest, second: Nest) -> Nest:
    """The second takes the first one's values in place of loading them."""
    reads: list[Access] = [*first.reads, *[access for access in second.reads if access not in first.reads]]
    stored = {
        reads.index(access): value for access, value in zip(first.writes, first.values, strict=True) if access in reads
    }
    later = renumbered(second.values, lambda read: reads.index(second.reads[read]), len(first.numbers).__add__)
    moved: dict[Value, Value] = {}
    for value in walk(later):
        copy = Value(value.op, value.dtype, tuple([moved[arg] for arg in value.args]), value.attr)
        moved[value] = stored.get(value.attr, copy) if value.op == "load" else copy
    both = replace(first, reads=reads, writes=first.writes + second.writes, numbers=first.numbers + second.numbers)
    both.cost += second.cost
    both = both.with_values([*first.values, *[moved[value] for value in later]])
    return replace(both, values=interned(both.values))  # equal loops then share their schedule


def with_merged_updates(nests: Sequence[Nest]) -> list[Nest]:
    """An update moves down into a later one that shares an array with it, if no nest in between would notice."""
    kept: list[Nest | None] = []
    users: dict[Buffer, list[int]] = collections.defaultdict(list)
    writers: dict[Buffer, list[int]] = collections.defaultdict(list)

    def after(position: int, others: list[int]) -> Iterator[Nest | None]:
        return (kept[i] for i in itertools.takewhile(position.__lt__, reversed(others)))

    def can_wait(position: int, nest: Nest) -> bool:
        others = [*[users[buffer] for buffer in nest.written], *[writers[buffer] for buffer in nest.buffers]]
        return not any(any(after(position, each)) for each in others)

    for nest in nests:
        if _is_update(nest):
            related = [*[writers[buffer] for buffer in nest.buffers], *[users[buffer] for buffer in nest.written]]
            for position in sorted({each[-1] for each in related if each}, reverse=True):
                earlier = kept[position]
                if earlier and _is_update(earlier) and can_wait(position, earlier) and _can_merge(earlier, nest):
                    nest, kept[position] = _merged(earlier, nest), None
        for buffer in set(nest.buffers):
            users[buffer].append(len(kept))
        for buffer in nest.written:
            writers[buffer].append(len(kept))
        kept.append(nest)
    return [nest for nest in kept if nest]
