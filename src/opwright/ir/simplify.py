"""Merges views and shares equal nodes, without changing any value."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from opwright.ir import shapes
from opwright.ir.kinds import Derived
from opwright.ir.node import Node, walk
from opwright.ir.rewrite import Rewrite


def computed_from(node: Node) -> Sequence[Node]:
    return node.computed_from()


def simplified(outputs: Sequence[Node], replaced: Mapping[Node, Node], keeps_rules: bool) -> dict[Node, Node]:
    """What each node becomes. `replaced` puts nodes in place of others.

    Without its derivative rules, a graph is smaller and more of its nodes are equal, but it can only be computed.
    """
    result = dict(replaced)
    shared: dict[Hashable, Node] = {}
    rewrite = Rewrite(result)

    def args_of(node: Node) -> Sequence[Node]:
        return () if node in replaced else node.args if keeps_rules else node.computed_from()

    for node in walk(outputs, args_of):
        if node in result:
            continue
        if type(node) is Derived:
            args = tuple([result[arg] for arg in args_of(node)])
            result[node] = rewrite.copy(node, args) if keeps_rules else args[0]
            continue
        if not node.size:
            simple = shapes.zeros_like(node)
        elif node.args:
            simple = node.with_args(tuple([result[arg] for arg in node.args])).simplified()
        else:
            simple = node
        result[node] = shared.setdefault((simple.kind, simple.shape, simple.dtype, simple.label, simple.args), simple)
    return result


def simplify(outputs: Sequence[Node], replaced: Mapping[Node, Node] = {}, keeps_rules: bool = True) -> list[Node]:
    result = simplified(outputs, replaced, keeps_rules)
    return [result[output] for output in outputs]


def fingerprint(outputs: Sequence[Node]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Equal for simplified graphs that compute the same from their inputs."""
    order = walk(outputs)
    position = {node: i for i, node in enumerate(order)}
    nodes = tuple([((n.kind, n.shape, n.dtype, n.label), *[position[arg] for arg in n.args]) for n in order])
    return nodes, tuple([position[output] for output in outputs])
