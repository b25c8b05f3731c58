"""Puts registered kernels in place of the ops that have one for the target, and inlines the other ops."""

from __future__ import annotations

import operator

from opwright.compiler.packing import is_row_major
from opwright.compiler.target import Target
from opwright.dtypes import BOOL
from opwright.ir.kinds import Composite, External, Input, Item
from opwright.ir.node import Node
from opwright.ir.simplify import expanded


def _results(node: Composite, target: Target) -> list[Node]:
    """Whatever is not an input is stored by rows if a kernel needs that."""
    operands = node.args[: node.offer.operands]
    may_pack = all(is_row_major(target.inputs[x.position]) for x in operands if isinstance(x, Input))
    for backend, kernel in node.offer.kernels:
        if backend == target.destination.backend and (may_pack or not kernel.needs_packed):
            call = External(kernel, operands, (), BOOL)  # it gives a list
            return [External(operator.itemgetter(i), [call], y.shape, y.dtype) for i, y in enumerate(node.body.outputs)]
    return node.body.applied(node.args)


def choose_kernels(roots: list[Node], target: Target) -> list[Node]:
    results: dict[Node, list[Node]] = {}

    def chosen(node: Node) -> Node | None:
        if not isinstance(node, Item) or not isinstance(composite := node.compound, Composite):
            return None
        if composite not in results:
            results[composite] = _results(composite, target)
        return results[composite][node.position]

    return expanded(roots, chosen)
