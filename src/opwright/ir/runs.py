"""Finds the rows of one array among many pieces, so that joining them again takes one view."""

from __future__ import annotations

from collections.abc import Sequence

from opwright.ir import shapes
from opwright.ir.kinds import View
from opwright.ir.kinds.view import batched_picks
from opwright.ir.node import Node, Pick

_FEWEST = 8  # pieces; fewer are as quick to place one by one


def _distance(first: Node, second: Node) -> list[int] | None:
    """Along each axis of their source, if the two are the same view but for where they start."""
    if type(first) is not View or type(second) is not View or first.indices or first.args != second.args:
        return None
    if any(a[1:] != b[1:] for a, b in zip(first.picks, second.picks, strict=True)):
        return None
    distance = [b.offset - a.offset for a, b in zip(first.picks, second.picks, strict=True)]
    return None if any(n and pick.axis is not None for n, pick in zip(distance, first.picks, strict=True)) else distance


def _joined(first: Node, distance: Sequence[int] | None, count: int) -> Node:
    if distance is None or not isinstance(first, View):
        return shapes.reshape(first, (1, *first.shape))
    picks = [Pick(p.offset, 0, n) if n else p for p, n in zip(batched_picks(first.picks), distance, strict=True)]
    return shapes.view(first.source, picks, (count, *first.shape))


def runs(pieces: Sequence[Node]) -> list[Node] | None:
    """Arrays that make the stack of the pieces if they are concatenated. None unless they are far fewer."""
    if len(pieces) < _FEWEST or not all(shapes.are_equal(piece.shape, pieces[0].shape) for piece in pieces):
        return None
    pieces = [x.simplified() if type(x) is View and type(x.source) is View else x for x in pieces]
    found, start = [], 0
    while start < len(pieces):
        end = start + 1
        distance = _distance(pieces[start], pieces[end]) if end < len(pieces) else None
        while distance is not None and end < len(pieces) and _distance(pieces[end - 1], pieces[end]) == distance:
            end += 1
        found.append((pieces[start], distance, end - start))
        start = end
    return [_joined(*run) for run in found] if 2 * len(found) <= len(pieces) else None
