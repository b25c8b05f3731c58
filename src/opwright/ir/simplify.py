"""Prepares a differentiated graph for fusion, without changing any value."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from opwright.ir import shapes
from opwright.ir.node import EXAMPLE, Node, Pick, Shape, refuse_example, walk

_MOST_PIECES = 16  # that a view looks through, so that many views of a long stack take linear time


def computed_from(node: Node) -> Sequence[Node]:
    return node.args[:1] if node.op == "derived" else node.args if node.size else ()


def _label(node: Node) -> Hashable:
    """What tells a node from others with the same arguments. Text keeps -0.0 apart from 0.0."""
    return node.op, node.shape, node.dtype, repr(node.attr) if node.op == "constant" else node.attr


def _composed(inner: Pick, outer: Sequence[Pick]) -> Pick:
    if inner.axis is None:
        return inner
    pick = outer[inner.axis]
    return Pick(inner.offset + inner.step * pick.offset, pick.axis, inner.step * pick.step)


def _from_one_piece(source: Node, picks: Sequence[Pick], shape: Shape) -> tuple[Node, Sequence[Pick]]:
    """A view of arrays that were joined reads the one that it lies in, if there is one."""
    joined = source
    for _ in range(_MOST_PIECES):
        if joined.op != "scatter" or joined.attr[1] != "place":
            break
        base, piece = joined.args
        corner = [place.offset for place in joined.attr[0]]
        if piece.ndim != base.ndim or joined.attr[0] != tuple(map(Pick, corner, range(piece.ndim))):
            break
        spans = [pick.span(shape) for pick in picks]
        sides = [
            (low - start, high - start, n) for (low, high), start, n in zip(spans, corner, piece.shape, strict=True)
        ]
        if all(low >= 0 and high < n for low, high, n in sides):
            return piece, [pick._replace(offset=pick.offset - start) for pick, start in zip(picks, corner, strict=True)]
        if all(high >= 0 and low < n for low, high, n in sides):
            break
        joined = base
    return source, picks


def _simpler_view(node: Node) -> Node:
    source, *indices = node.args
    if not source.size:
        return shapes.zeros_like(node)  # no index can be in range
    if indices:
        return node
    picks: Sequence[Pick] = node.attr
    while True:
        if source.op == "view" and len(source.args) == 1:
            source, picks = source.args[0], [_composed(pick, picks) for pick in source.attr]
        joined, (source, picks) = source, _from_one_piece(source, picks, node.shape)
        if source is joined:
            break
    if source.op == "constant":
        return shapes.constant(source.attr, node.dtype, node.shape)
    picks = [Pick(p.offset) if p.axis is None or node.shape[p.axis] == 1 else p for p in picks]
    unmoved = [Pick() if extent == 1 else Pick(0, axis) for axis, extent in enumerate(node.shape)]
    return source if source.shape == node.shape and picks == unmoved else shapes.view(source, picks, node.shape)


def _simpler(node: Node) -> Node:
    if node.op == "reshape":
        source = node.args[0]
        node = shapes.reshape(source.args[0] if source.op == "reshape" else source, node.shape)
    if node.op == "view":
        return _simpler_view(node)
    if node.op == "scatter" and not node.args[1].size:
        return node.args[0]
    return node


def simplify(outputs: Sequence[Node], replaced: Mapping[Node, Node] = {}) -> list[Node]:
    """Drop derivative rules, merge views, and share equal nodes. `replaced` puts nodes in place of others."""
    result = dict(replaced)
    shared: dict[Hashable, Node] = {}
    for node in walk(outputs, lambda node: () if node in replaced else computed_from(node)):
        if node in result:
            continue
        if node.op == "derived":
            result[node] = result[node.args[0]]
            continue
        if not node.size:
            simple = shapes.zeros_like(node)
        elif node.args:
            simple = _simpler(node.with_args(tuple([result[arg] for arg in node.args])))
        elif node.attr is EXAMPLE:
            refuse_example()
        else:
            simple = node
        result[node] = shared.setdefault((_label(simple), simple.args), simple)
    return [result[output] for output in outputs]


def fingerprint(outputs: Sequence[Node]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Equal for simplified graphs that compute the same from their inputs."""
    order = walk(outputs)
    position = {node: i for i, node in enumerate(order)}
    nodes = tuple([(_label(node), *[position[arg] for arg in node.args]) for node in order])
    return nodes, tuple([position[output] for output in outputs])
