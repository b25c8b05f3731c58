"""Borders that repeat an array's own elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from opwright.ir import shapes
from opwright.ir.node import OPS, Node, Pick

MODES = ("edge", "reflect", "symmetric", "wrap")
_MOST_AXES = 3  # that are padded at once; each triples the pieces


class _Segment(NamedTuple):
    """`length` elements from `start` on, which are those of the source from `first` on, in steps of 1, 0 or -1."""

    start: int
    length: int
    first: int
    step: int


def _segments(extent: int, before: int, after: int, mode: str) -> list[_Segment]:
    """For borders that go through the array at most once."""
    (left, right), step = {
        "edge": ((0, extent - 1), 0),
        "reflect": ((before, extent - 2), -1),
        "symmetric": ((before - 1, extent - 1), -1),
        "wrap": ((extent - before, 0), 1),
    }[mode]
    borders = _Segment(0, before, left, step), _Segment(before + extent, after, right, step)
    return [_Segment(before, extent, 0, 1), *[border for border in borders if border.length]]


def _pieced(x: Node, widths: dict[int, Sequence[int]], mode: str) -> Node:
    """x itself is placed first, so that the result takes its memory order."""
    ends = [widths.get(axis, (0, 0)) for axis in range(x.ndim)]
    whole = shapes.blank(tuple([n + sum(pair) for n, pair in zip(x.shape, ends, strict=True)]), x.dtype)
    for box in itertools.product(*[_segments(n, a, b, mode) for n, (a, b) in zip(x.shape, ends, strict=True)]):
        picks = [Pick(part.first, axis, part.step) if part.step else Pick(part.first) for axis, part in enumerate(box)]
        piece = shapes.view(x, picks, tuple([part.length for part in box]))
        whole = shapes.scatter(whole, piece, [Pick(part.start, axis) for axis, part in enumerate(box)], "place")
    return whole


def _periodic(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    """For borders of any width, as a gather."""
    extent = x.shape[axis]
    shape = (*x.shape[:axis], before + extent + after, *x.shape[axis + 1 :])
    period = {"reflect": 2 * extent - 2, "symmetric": 2 * extent, "wrap": extent}[mode] or 1
    place = (shapes.iota(shape, axis) - before) % period
    index = OPS["where"](place < extent, place, period - (mode == "symmetric") - place)
    return shapes.view(x, [Pick(indirect=True) if i == axis else Pick(0, i) for i in range(x.ndim)], shape, [index])


def continued(x: Node, widths: Sequence[Sequence[int]], mode: str) -> Node:
    """With (before, after) more elements along each axis, as NumPy's mode of that name has them."""
    if mode not in MODES:
        raise ValueError(f"pad: mode is {mode!r}; use 'constant' or one of {MODES}")
    narrow: list[tuple[int, Sequence[int]]] = []
    for axis, (before, after) in enumerate(widths):
        if (before or after) and not x.shape[axis]:
            raise ValueError(f"pad: axis {axis} of the shape {x.shape} has nothing to repeat; use mode='constant'")
        if mode != "edge" and (before or after) and max(before, after) > x.shape[axis] - (mode == "reflect"):
            x = _periodic(x, axis, before, after, mode)
        elif before or after:
            narrow.append((axis, (before, after)))
    for start in range(0, len(narrow), _MOST_AXES):
        x = _pieced(x, dict(narrow[start : start + _MOST_AXES]), mode)
    return x
