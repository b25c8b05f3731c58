"""Which axes a nest's values change along."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opwright.maths.scalar import Value, walk


def dependence(roots: Sequence[Value], moves: Callable[[Value], int], carried: int = -1) -> dict[Value, int]:
    """For each value, a bit for each axis along which it changes. `moves` gives them for a read.

    A scan's carries change along the axes of `carried`.
    """
    masks: dict[Value, int] = {}
    for value in walk(roots):
        mask = moves(value) if value.op in ("load", "position") else 0
        mask = carried if value.op == "carried" else mask
        for arg in value.args:
            mask |= masks[arg]
        masks[value] = mask
    return masks


def bit_mask(flags: Sequence[int]) -> int:
    return sum([1 << axis for axis, flag in enumerate(flags) if flag])
