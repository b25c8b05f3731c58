"""Which of two axes of a value lies further in, before any layout has been chosen."""

from __future__ import annotations

from collections.abc import Sequence

from opwright.ir import affine, shapes
from opwright.ir.kinds import Derived, Input, Map, Product, Reduce, Reshape, Scatter, State, View
from opwright.ir.nest import Buffer
from opwright.ir.node import Node


def _origins(node: Node, axis: int) -> dict[Node, int]:
    """The arguments that give a node its order, each with the axis that runs along this one. Axes are negative."""
    if isinstance(node, Derived | State):
        return {node.args[0]: axis}
    if isinstance(node, Map | Reduce | Product):
        return {arg: axis for arg in node.args if arg.ndim >= -axis and arg.shape[axis] != 1}
    if isinstance(node, View):
        places = enumerate(affine.coordinates(node), -node.source.ndim)
        found = [i for i, place in places if not isinstance(place, Node) and axis in place.axes]
        return {node.source: found[-1]} if found else {}
    if isinstance(node, Scatter):
        along = node.picks[axis].axis
        is_placed = node.combine == "place" and along is not None and node.updates.shape[along] != 1
        return {node.updates: (along or 0) - node.updates.ndim, node.base: axis} if is_placed else {node.base: axis}
    if isinstance(node, Reshape):
        groups = shapes.reshape_groups(node.source.shape, node.shape)
        (merged,) = [inner for inner, outer in groups if node.ndim + axis in outer]
        return {node.source: merged[-1] - node.source.ndim}
    return {}


def lies_inside(node: Node, first: int, second: int, inputs: Sequence[Buffer]) -> bool:
    """Whether the first of two axes has the shorter stride in what the node is computed from. Neither has extent 1.

    Where that is not known, the later axis is the inner one.
    """
    first, second = first - node.ndim, second - node.ndim
    while node.size:
        firsts, seconds = _origins(node, first), _origins(node, second)
        origin = next((arg for arg in firsts if seconds.get(arg, firsts[arg]) != firsts[arg]), None)
        if origin is None:
            break
        node, first, second = origin, firsts[origin], seconds[origin]
    buffer = inputs[node.position] if type(node) is Input and 0 <= node.position < len(inputs) else None
    strides = buffer.strides if buffer and shapes.are_equal(buffer.shape, node.shape) else None
    if strides and strides[first] and strides[second]:
        return abs(strides[first]) < abs(strides[second])
    return first > second
