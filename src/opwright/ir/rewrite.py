"""Puts nodes in place of others, and keeps the graph differentiable."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence

from opwright.ir import context
from opwright.ir.cotangents import Cotangent
from opwright.ir.kinds.derived import Closure, Derived
from opwright.ir.node import Node, Tangents, walk


class Rewrite:
    """One pass over a graph, arguments first. `new` holds what has taken the place of each node so far."""

    def __init__(self, new: Mapping[Node, Node]) -> None:
        self.new = new
        self._results: dict[int, list[Derived | None]] = {}  # by the identity of an op's old results, its new ones

    def copy(self, node: Node, args: tuple[Node, ...]) -> Node:
        """The node on other arguments."""
        if type(node) is Derived and isinstance(node.rule, Closure):
            return self._with_closure(node, args)
        return node.with_args(args)

    def _with_closure(self, node: Derived, args: tuple[Node, ...]) -> Node:
        """A closure knows only the old graph. So it runs there, and what it gives is rewritten in turn."""
        rule = node.rule

        def jvp(_: Node, tangents: Tangents) -> Node | None:
            return self._redirected(lambda given: [node.tangent(given)], tangents)[0]

        def vjp(_: Node, cotangent: Node) -> Tangents:
            return self._redirected(lambda given: rule.vjp(node, *given), [cotangent])  # type: ignore[arg-type, misc]

        def masked_parts(given: Tangents) -> Tangents:
            assert rule.masked_vjp is not None and given[0] is not None
            return [part for share in rule.masked_vjp(node, Cotangent(given[0], given[1])) for part in share]

        def masked_vjp(_: Node, ct: Cotangent) -> list[Cotangent]:
            parts = self._redirected(masked_parts, ct)
            return list(map(Cotangent._make, zip(parts[::2], parts[1::2], strict=True)))

        together = None
        if rule.together:
            old, joint = rule.together
            results = self._results.setdefault(id(old), [None] * len(old))
            together = results, lambda cotangents: self._redirected(joint, cotangents)
        closure = Closure(rule.jvp and jvp, rule.vjp and vjp, rule.only_moves, rule.masked_vjp and masked_vjp, together)
        copy = node.with_args(args, closure)
        if together:
            results[old.index(node)] = copy
        return copy

    def _redirected(self, rule: Callable[[Tangents], Tangents], given: Tangents) -> Tangents:
        # The rule gets copies, which cannot be mistaken for nodes of the old graph.
        copies = {t: t.with_args(t.args) for t in given if t is not None}
        checks = context.current().checks
        first = len(checks)
        found = rule([None if t is None else copies[t] for t in given])
        roots = [*[y for y in found if y is not None], *[node for check in checks[first:] for node in check[:2]]]
        replaced = ChainMap({copy: t for t, copy in copies.items()}, self.new)  # type: ignore[arg-type]
        new = dict(zip(roots, substitute(roots, replaced), strict=True))
        checks[first:] = [check._replace(bad=new[check.bad], values=new[check.values]) for check in checks[first:]]
        return [None if y is None else new[y] for y in found]


def substitute(roots: Sequence[Node], replaced: Mapping[Node, Node]) -> list[Node]:
    """The roots, computed from other nodes of the same shapes and types. What does not depend on those is shared."""
    changed: dict[Node, Node] = {}
    rewrite = Rewrite(ChainMap(changed, replaced))  # type: ignore[arg-type]
    for node in walk(roots, lambda node: () if node in replaced else node.args):
        if node in replaced:
            changed[node] = replaced[node]
        elif not changed.keys().isdisjoint(node.args):
            changed[node] = rewrite.copy(node, tuple([changed.get(arg, arg) for arg in node.args]))
    return [changed.get(root, root) for root in roots]
