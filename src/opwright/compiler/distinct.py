"""Computes each distinct element once, where inputs repeat theirs by a stride of 0."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from opwright.ir import shapes
from opwright.ir.kinds import Constant, Input, Map, Reduce, State, View
from opwright.ir.nest import Buffer
from opwright.ir.node import Node, Pick, Shape, walk
from opwright.ir.simplify import simplify

_FEWEST_REPEATS = 16  # a reduction skips its repeated elements only beyond this many, since that changes its rounding


def distinct_part(buffer: Buffer) -> Buffer:
    """The buffer itself, if no stride repeats its elements."""
    axes = [axis for axis, stride in enumerate(buffer.strides or ()) if not stride and buffer.shape[axis] > 1]
    return replace(buffer, shape=shapes.reduced_shape(buffer.shape, axes)) if axes and buffer.nbytes else buffer


def _common_shape(node: Node, args: Sequence[Node]) -> Shape:
    return shapes.broadcast_shapes(node.kind, [(1,) * node.ndim, *[arg.shape for arg in args]])


def _shrunk_reduction(node: Reduce, args: Sequence[Node]) -> Node | None:
    axes, whole, common = node.axes, node.args[0].shape, _common_shape(node, args)
    may_skip = node.reducer.repeated and not node.is_short
    skips = may_skip and node.count > _FEWEST_REPEATS * math.prod(common[axis] for axis in axes)
    shape = common if skips else tuple([whole[axis] if axis in axes else n for axis, n in enumerate(common)])
    fewer = Reduce(tuple([shapes.broadcast_to(arg, shape) for arg in args]), node.reducer, axes)
    return fewer if skips or fewer.is_short == node.is_short else None  # or its terms would meet in another order


def _shrunk(node: Node, args: Sequence[Node], inputs: Sequence[Buffer]) -> Node:
    """`node` on shrunk arguments, with an extent of 1 along each axis that then changes nothing.

    Any kind that is not named here gets its arguments spread out again.
    """
    match node, *args:
        case (Input() as given,):
            return Input(inputs[given.position].shape, node.dtype, given.position)
        case (Constant(is_blank=False) as constant,):
            return shapes.constant(constant.value, node.dtype, (1,) * node.ndim)
        case State() as item, Reduce() as fewer:
            if fewer.reducer.repeated and (times := item.reduction.count // fewer.count) > 1:
                return fewer.reducer.repeated(fewer.state(), times)[item.position]
            return item.with_args((fewer,))
        case Map() as op, *_:
            return Map(_common_shape(node, args), node.dtype, tuple(args), op.record)
        case View() as view, source:
            picks = [Pick() if extent == 1 else pick for pick, extent in zip(view.picks, source.shape, strict=True)]
            unused = [axis for axis in range(node.ndim) if all(pick.axis != axis for pick in picks)]
            return shapes.view(source, picks, shapes.reduced_shape(node.shape, unused))
        case Reduce() as reduction, *_ if (smaller := _shrunk_reduction(reduction, args)) is not None:
            return smaller
    spread = [shapes.broadcast_to(new, old.shape) for new, old in zip(args, node.args, strict=True)]
    return node.with_args(tuple(spread))


def without_repeats(roots: Sequence[Node], inputs: Sequence[Buffer]) -> list[Node]:
    """The same values from the inputs' distinct parts, spread out only at the end."""
    shrunk: dict[Node, Node] = {}
    for node in walk(roots):
        shrunk[node] = _shrunk(node, [shrunk[arg] for arg in node.args], inputs) if node.size else node
    return simplify([shapes.broadcast_to(shrunk[root], root.shape) for root in roots], keeps_rules=False)
