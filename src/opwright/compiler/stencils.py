"""The gradient of a stencil adds shifted pieces into one array. This makes that one pass instead of one for each."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from opwright.compiler.borders import WIDEST_BORDER
from opwright.compiler.target import Target
from opwright.dtypes import INT64
from opwright.ir import context, shapes
from opwright.ir.elementwise import Elementwise, same
from opwright.ir.kinds import Constant, Map, Scatter
from opwright.ir.node import OPS, Node, Pick, Shape, walk
from opwright.ir.simplify import simplify
from opwright.ir.sizes import SMALL
from opwright.maths.scalar import Value, select

_FEWEST_PIECES = 3  # with fewer, the passes that are saved do not pay for the borders' kernels


def _shifted(position: Value, start: Value, extent: Value) -> Value:
    at = position + start
    return select(at < 0, -1, select(at < extent, at, -1))


_SHIFTED = Elementwise("shifted", _shifted, same([INT64]))  # as one cheap op, it is never stored


class _Piece(NamedTuple):
    values: Node
    corner: Shape
    replaces: bool = False  # whether it takes the place of the sum so far


def _is_piece(node: Scatter) -> bool:
    """Whether it adds or sets, unturned, an array that leaves only a thin border of its base uncovered."""
    if node.indices or node.combine not in ("sum", "place", "set"):
        return False
    base, piece = node.args
    if node.combine == "place" and base.args:  # that base may be unwritten where the piece goes
        return False
    if node.combine == "set" and type(piece) is not Constant:  # only the gradient of a write is of interest
        return False
    return piece.ndim == node.ndim and all(
        pick == Pick(pick.offset, axis) and (n == extent or (n > SMALL and extent - n <= WIDEST_BORDER))
        for axis, (pick, n, extent) in enumerate(zip(node.picks, piece.shape, node.shape, strict=True))
    )


def _with_piece(total: Node | None, piece: _Piece, corner: Shape, shape: Shape) -> Node:
    """The total with one more piece, as both are seen in a box of the whole."""
    picks, indices = [], list[Node]()
    for axis, extent in enumerate(piece.values.shape):
        start = corner[axis] - piece.corner[axis]
        is_inside = start >= 0 and start + shape[axis] <= extent
        picks.append(Pick(start, axis) if is_inside else Pick(indirect=True))
        if not is_inside:
            args = shapes.iota(shape, axis), shapes.constant(start, INT64), shapes.constant(extent, INT64)
            indices.append(Map(args[0].shape, INT64, args, _SHIFTED))
    seen = shapes.view(piece.values, picks, shape, indices)  # with zeros where it does not reach
    if total is None or (piece.replaces and not indices):
        return seen
    if not piece.replaces:
        added: Node = total + seen
        return added
    is_reached = functools.reduce(operator.and_, [index >= 0 for index in indices])
    chosen: Node = OPS["where"](is_reached, shapes.view(piece.values, [Pick()] * len(shape), ()), total)
    return chosen


def _summed(pieces: Sequence[_Piece], shape: Shape) -> Node:
    """The middle, where all pieces meet, is elementwise work; so is each side of the border, with gathers."""
    low = tuple(map(max, *[piece.corner for piece in pieces]))
    high = tuple(map(min, *[map(operator.add, piece.corner, piece.values.shape) for piece in pieces]))
    boxes = [(low, high)]
    for axis in range(len(shape)):
        for start, stop in (0, low[axis]), (high[axis], shape[axis]):
            if start < stop:
                rest = shape[axis + 1 :]
                boxes.append(((*low[:axis], start, *[0] * len(rest)), (*high[:axis], stop, *rest)))
    whole = shapes.blank(shape, pieces[0].values.dtype)
    for corner, end in boxes:
        extents = tuple(map(operator.sub, end, corner))
        total = _with_piece(None, pieces[0], corner, extents)
        for piece in pieces[1:]:
            total = _with_piece(total, piece, corner, extents)
        whole = shapes.scatter(whole, total, map(Pick, corner, range(len(shape))), "place")
    return whole


def gather_stencils(outputs: list[Node], target: Target) -> list[Node]:
    """It is tuned for the CPU, and leaves the graph alone elsewhere."""
    if target.destination.backend != "cpu":
        return outputs
    order = walk(outputs)
    adding = {node for node in order if isinstance(node, Scatter) and _is_piece(node)}
    if len(adding) < _FEWEST_PIECES:
        return outputs
    uses = Counter([*outputs, *[arg for node in order for arg in node.args]])
    inner = {node.base for node in adding if node.base in adding and uses[node.base] == 1}
    moved: dict[Node, Node] = {}
    for node in order:
        moved[node] = node.with_args(tuple([moved[arg] for arg in node.args])) if node.args else node
        if not isinstance(node, Scatter) or node not in adding or node in inner:
            continue
        chain = [node]
        while isinstance(base := chain[-1].base, Scatter) and base in inner:
            chain.append(base)
        if len(chain) >= _FEWEST_PIECES:
            pieces = [
                _Piece(moved[link.updates], tuple(p.offset for p in link.picks), link.combine == "set")
                for link in reversed(chain)
            ]
            base = moved[base]
            if not (isinstance(base, Constant) and base.value == 0):
                pieces.insert(0, _Piece(base, (0,) * node.ndim))
            with context.building():
                moved[node] = _summed(pieces, node.shape)
    return simplify([moved[output] for output in outputs], keeps_rules=False)
