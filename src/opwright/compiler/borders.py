"""Where a write covers nearly all of a new buffer, only the border round it is filled with the old values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opwright.ir.nest import Access, Index, Nest
from opwright.ir.sizes import SMALL

WIDEST_BORDER = 8  # elements along an axis, on both sides together
_MOST_COST = 8  # of a fill that is compiled once for each side


def _box(nest: Nest) -> list[tuple[int, int]] | None:
    """Where the only write of a map starts and stops along each dimension, if it covers a box."""
    if nest.effect.kind != "store" or len(nest.writes) != 1:
        return None
    indices = nest.writes[0].indices
    terms = [term for index in indices for term in index.terms]
    if any(len(index.terms) > 1 for index in indices) or len({axis for axis, step in terms if abs(step) == 1}) < len(
        terms
    ):
        return None
    spans = [index.span(nest.extents) for index in indices]
    return [(low, high + 1) for low, high in spans]


def leaves_a_border(nest: Nest) -> bool:
    """Whether it writes all of a large buffer but for a thin border."""
    box = _box(nest)
    sides = [(stop - start, n) for (start, stop), n in zip(box, nest.written[0].shape, strict=True)] if box else []
    is_thin = all(inner == n or (inner > SMALL and n - inner <= WIDEST_BORDER) for inner, n in sides)
    return is_thin and any(inner > SMALL for inner, _ in sides)


def on_box(nest: Nest, sides: Sequence[tuple[int, Sequence[tuple[int, int]]]]) -> Nest:
    """A part of a map. For each axis, `sides` has where to start, and the extent and step of each new axis along it."""
    points, extents = [], list[int]()
    for start, axes in sides:
        kept = [(extent, step) for extent, step in axes if extent != 1]
        points.append(Index(start, tuple([(axis, step) for axis, (_, step) in enumerate(kept, len(extents))])))
        extents += [extent for extent, _ in kept]

    def moved(access: Access) -> Access:
        indices = []
        for offset, terms in access.indices:
            inner = [(a, factor * step) for axis, factor in terms for a, step in points[axis].terms]
            indices.append(Index(offset + sum(points[axis].offset * factor for axis, factor in terms), tuple(inner)))
        return access._replace(indices=tuple(indices))

    return replace(nest, extents=tuple(extents), reads=[*map(moved, nest.reads)], writes=[*map(moved, nest.writes)])


def border_nests(fill: Nest, cover: Nest) -> list[Nest]:
    """What is needed of a nest that fills a buffer, if `cover` then overwrites all but a border."""
    box, shape = _box(cover), fill.written[0].shape
    if not box or not _box(fill) or fill.cost > _MOST_COST or any(buffer.recomputed for buffer in fill.buffers):
        return [fill]
    spans = [(*span, n) for span, n in zip(box, shape, strict=True) if n != 1]  # for each of the fill's axes
    nests = []
    for axis, (start, stop, n) in enumerate(spans):
        inside = [(low, [(high - low, 1)]) for low, high, _ in spans[:axis]]
        whole = [(0, [(extent, 1)]) for _, _, extent in spans[axis + 1 :]]
        if start == n - stop:  # both sides go in one nest
            sides = [(0, [(2, stop), (start, 1)])] if start else []
        else:
            sides = [(first, [(width, 1)]) for first, width in ((0, start), (stop, n - stop)) if width]
        nests += [on_box(fill, [*inside, side, *whole]) for side in sides]
    return nests
