"""What a library's forward mode and `vmap` call in place of a recorded op.

As the backward pass does, they transform the graph that the op traced, and are calls like any other. So the library's
transforms nest in any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opwright.ir import context, differentiate, shapes
from opwright.ir.batching import Batch
from opwright.ir.context import Check
from opwright.ir.graph import nodes_of
from opwright.ir.kinds import Compact, Input
from opwright.ir.node import Node, walk


def _inputs(roots: Sequence[Node]) -> list[Input]:
    """Each trace has its own node for an operand, and a graph of derivatives has those of several."""
    return [node for node in walk(roots) if isinstance(node, Input)]


def _moved_first(x: Node, axis: int) -> Node:
    return shapes.transpose(x, [axis, *range(axis), *range(axis + 1, x.ndim)])


def tangents_of(outputs: Sequence[Node], *arguments: Any) -> tuple[Node | None, ...]:
    """The arguments are the operands, a tangent or None for each, and how many operands there are."""
    *given, count = arguments
    tangents = given[count:]
    moving = [x for x in _inputs(outputs) if tangents[x.position] is not None and x.dtype.is_inexact]
    found = differentiate.push_forward(moving, [tangents[x.position] for x in moving], outputs)
    pairs = zip(outputs, found, strict=True)
    return tuple([(shapes.zeros_like(y) if t is None else t) if y.dtype.is_inexact else None for y, t in pairs])


def batch_of(op: str, outputs: Sequence[Node], checks: Sequence[Check], *arguments: Any) -> Any:
    """The arguments are the operands, and then the axis along which each has its examples, or None.

    It gives the outputs, and the same for them.
    """
    *operands, axes = arguments
    if any(isinstance(y, Compact) for y in outputs):
        raise TypeError(f"{op}: the result's shape depends on the data, so it has no batch; call it outside vmap")
    batches = {i: _moved_first(operands[i], axis) for i, axis in enumerate(axes) if axis is not None}
    batch = Batch(next(iter(batches.values())).shape[0])
    for x in _inputs([*outputs, *nodes_of((), checks)]):
        if x.position in batches:
            batch.adopted(x, batches[x.position])
    with batch.checking():
        context.current().checks.extend(checks)
    results = tuple([batch.of(y) if batch.varies(y) else y for y in outputs])
    return results, tuple([0 if batch.varies(y) else None for y in outputs])
