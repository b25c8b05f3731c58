"""Puts registered kernels in place of the ops that have one for the target, and inlines the other ops."""

from __future__ import annotations

import operator

from opwright.compiler.target import Target
from opwright.dtypes import BOOL
from opwright.ir.kinds import Composite, External, Input, Item
from opwright.ir.node import Node, walk
from opwright.ir.rewrite import expand
from opwright.ir.simplify import simplify


def _call(node: Composite, target: Target) -> External | None:
    """Whatever is not an input is stored by rows if a kernel needs that."""
    operands = node.args[: node.offer.operands]
    may_pack = all(target.is_packed(x.position) for x in operands if isinstance(x, Input))
    for backend, kernel in node.offer.kernels:
        if backend == target.destination.backend and (may_pack or not kernel.needs_packed):
            return External(kernel, operands, (), BOOL)
    return None


def choose_kernels(roots: list[Node], target: Target) -> list[Node]:
    results: dict[Node, list[Node]] = {}

    def chosen(node: Node) -> Node:
        if isinstance(node, Composite):
            call = _call(node, target)
            if call is None:
                results[node] = node.body.applied(node.args)
            else:
                outputs = enumerate(node.body.outputs)
                results[node] = [External(operator.itemgetter(i), [call], y.shape, y.dtype) for i, y in outputs]
        return results[node.composite][node.position] if isinstance(node, Item) else node

    while any(isinstance(node, Composite) for node in walk(roots)):  # a body may hold further ones
        roots = simplify(expand(roots, chosen), keeps_rules=False)
    return roots
