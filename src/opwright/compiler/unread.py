"""Drops the operands that only lend a nest their layout, as that of `zeros_like` does, so that its loops can merge."""

from __future__ import annotations

import functools
from dataclasses import replace

from opwright.ir.nest import Nest, renumbered
from opwright.maths.scalar import Rewriter, Value, constant, walk

_MOST_COST = 4  # a longer body is not expanded just to find out
_MOST_BODIES = 256


@functools.lru_cache(maxsize=_MOST_BODIES)
def _without_unread(values: tuple[Value, ...]) -> tuple[tuple[Value, ...], list[int]]:
    """And which reads remain."""
    expand = Rewriter(lambda value: value.attr.body(*value.args) if value.op == "call" else None)
    used = sorted({value.attr for value in walk(map(expand, values)) if value.op in ("load", "position")})

    def dropped(value: Value) -> Value | None:
        is_unread = value.op in ("load", "position") and value.attr not in used
        return constant(0, value.dtype) if is_unread else None

    return renumbered([*map(Rewriter(dropped), values)], used.index), used


def without_unread(nest: Nest) -> Nest:
    if nest.effect.kind != "store" or nest.cost > _MOST_COST or len(nest.extents) < 2:
        return nest
    values, used = _without_unread(nest.values)
    return nest if len(used) == len(nest.reads) else replace(nest, values=values, reads=[nest.reads[i] for i in used])
