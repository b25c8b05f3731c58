"""Computes each distinct element once, where inputs repeat theirs by a stride of 0."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from opwright.compiler.nest import Buffer
from opwright.ir import shapes, sizes
from opwright.ir.node import Node, Pick, Shape, walk
from opwright.ir.simplify import simplify


def distinct_part(buffer: Buffer) -> Buffer:
    """The buffer itself, if no stride repeats its elements."""
    axes = [axis for axis, stride in enumerate(buffer.strides or ()) if not stride and buffer.shape[axis] > 1]
    return replace(buffer, shape=shapes.reduced_shape(buffer.shape, axes)) if axes and buffer.nbytes else buffer


def _common_shape(node: Node, args: Sequence[Node]) -> Shape:
    return shapes.broadcast_shapes(node.op, [(1,) * node.ndim, *[arg.shape for arg in args]])


def _shrunk(node: Node, args: Sequence[Node], inputs: Sequence[Buffer]) -> Node:
    """`node` on shrunk arguments, with an extent of 1 along each axis that then changes nothing."""
    if node.op == "input":
        return Node(node.op, inputs[node.attr].shape, node.dtype, (), node.attr)
    if node.op == "constant":
        return shapes.constant(node.attr, node.dtype, (1,) * node.ndim)
    if node.op == "state" and (times := sizes.count(node.args[0]) // sizes.count(args[0])) > 1:
        reducer = args[0].attr[0]
        types = reducer.state_types(tuple([arg.dtype.working for arg in args[0].args]))
        state = [Node(node.op, args[0].shape, dtype, tuple(args), position) for position, dtype in enumerate(types)]
        item: Node = reducer.repeated(state, times)[node.attr]
        return item
    if node.op in ("map", "state"):
        return Node(node.op, _common_shape(node, args), node.dtype, tuple(args), node.attr)
    if node.op == "view" and len(args) == 1:
        picks = [Pick() if extent == 1 else pick for pick, extent in zip(node.attr, args[0].shape, strict=True)]
        unused = [axis for axis in range(node.ndim) if all(pick.axis != axis for pick in picks)]
        return shapes.view(args[0], picks, shapes.reduced_shape(node.shape, unused))
    if node.op == "reduce":
        (reducer, axes), whole, common = node.attr, node.args[0].shape, _common_shape(node, args)
        skips = (
            reducer.repeated
            and not sizes.is_short(node)
            and sizes.count(node) > sizes.SMALL * math.prod(common[a] for a in axes)
        )
        shape = common if skips else tuple([whole[axis] if axis in axes else n for axis, n in enumerate(common)])
        operands = tuple([shapes.broadcast_to(arg, shape) for arg in args])
        fewer = Node(node.op, shapes.reduced_shape(shape, axes), node.dtype, operands, node.attr)
        if skips or sizes.is_short(fewer) == sizes.is_short(node):  # or its terms would meet in another order
            return fewer
    return node.with_args(
        tuple([shapes.broadcast_to(new, old.shape) for new, old in zip(args, node.args, strict=True)])
    )


def without_repeats(roots: Sequence[Node], inputs: Sequence[Buffer]) -> list[Node]:
    """The same values from the inputs' distinct parts, spread out only at the end."""
    shrunk: dict[Node, Node] = {}
    for node in walk(roots):
        shrunk[node] = _shrunk(node, [shrunk[arg] for arg in node.args], inputs) if node.size else node
    return simplify([shapes.broadcast_to(shrunk[root], root.shape) for root in roots])
