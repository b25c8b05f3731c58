"""Merges views and shares equal nodes, without changing any value."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

from opwright.ir import shapes
from opwright.ir.kinds import Derived, View
from opwright.ir.node import Node, walk
from opwright.ir.rewrite import Rewrite
from opwright.symbolic.tables import table

Expansion: TypeAlias = Callable[[Node], "Node | None"]  # None keeps the node


def computed_from(node: Node) -> Sequence[Node]:
    return node.computed_from()


class _Simplifier:
    """`result` holds what each node has become. `expand` may put other nodes in place of each simplified one."""

    def __init__(self, replaced: Mapping[Node, Node], keeps_rules: bool, expand: Expansion | None = None) -> None:
        self.result = dict(replaced)
        self._keeps_rules, self._expand = keeps_rules, expand
        self._shared: MutableMapping[Hashable, Node] = table()
        self._rewrite = Rewrite(self.result)

    def __call__(self, outputs: Sequence[Node]) -> list[Node]:
        result, keeps_rules, expand = self.result, self._keeps_rules, self._expand
        for node in walk(outputs, lambda n: () if n in result else n.args if keeps_rules else n.computed_from()):
            if node in result:
                continue
            if type(node) is Derived and keeps_rules:
                result[node] = self._rewrite.copy(node, tuple([result[arg] for arg in node.args]))
                continue
            if type(node) is Derived:
                result[node] = result[node.value]
                continue
            if not node.size:
                simple = shapes.zeros_like(node)
            elif node.args:
                copied = node.with_args(tuple([result[arg] for arg in node.args]))
                simple = copied.simplified()
                if type(simple) is View and simple.indices and simple.indices[0].serial > copied.serial:
                    simple = simple.with_args((simple.source, *self(simple.indices)))  # a new window's are shared too
            else:
                simple = node
            simple = self._shared.setdefault(
                (simple.kind, simple.dtype, simple.label, simple.args, simple.shape), simple
            )
            if expand:
                expanded = expand(simple)
                simple = simple if expanded is None else self([expanded])[0]
                result[simple] = simple  # so that an expansion that reads it leaves it alone
            result[node] = simple
        return [result[output] for output in outputs]


def simplify(outputs: Sequence[Node], replaced: Mapping[Node, Node] = {}, keeps_rules: bool = True) -> list[Node]:
    """`replaced` puts nodes in place of others.

    Without its derivative rules, a graph is smaller and more of its nodes are equal, but it can only be computed.
    """
    return _Simplifier(replaced, keeps_rules)(outputs)


def simplified_since(outputs: Sequence[Node], since: int) -> list[Node]:
    """Without derivative rules. Nodes from before that serial stay as they are."""
    read = [*outputs, *[arg for node in walk(outputs, since=since) for arg in node.args]] if since else ()
    return simplify(outputs, {node: node for node in read if node.serial < since}, keeps_rules=False)


def simplest_forms(outputs: Sequence[Node]) -> dict[Node, Node]:
    """What each node that is computed becomes, without derivative rules."""
    simplifier = _Simplifier({}, False)
    simplifier(outputs)
    return simplifier.result


def expanded(outputs: Sequence[Node], expand: Expansion) -> list[Node]:
    """A graph without derivative rules, with `expand(node)` in place of each node, and of those in that, in turn."""
    return _Simplifier({}, False, expand)(outputs)


def fingerprint(outputs: Sequence[Node]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Equal for simplified graphs that compute the same from their inputs."""
    order = walk(outputs)
    position = {node: i for i, node in enumerate(order)}
    nodes = tuple([((n.kind, n.shape, n.dtype, n.label), *[position[arg] for arg in n.args]) for n in order])
    return nodes, tuple([position[output] for output in outputs])
