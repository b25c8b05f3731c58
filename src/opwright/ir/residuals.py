"""Residuals: what a forward pass keeps for a library's backward pass, which would otherwise multiply matrices again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opwright.ir import recomputing
from opwright.ir.differentiate import pull_back
from opwright.ir.kinds import Derived, Placeholder, Product, State
from opwright.ir.kinds.derived import Closure, unrecorded
from opwright.ir.node import Node, walk
from opwright.ir.rewrite import substitute
from opwright.ir.simplify import simplest_forms, simplify

_MOST_RECOMPUTED_TERMS = 64  # so many multiply-adds are as quick as an element's way to memory and back


def _is_dear(product: Product) -> bool:
    is_no_larger = product.size <= product.left.size or product.size <= product.right.size
    return is_no_larger or product.inner_length > _MOST_RECOMPUTED_TERMS


def _candidates(outputs: Sequence[Node], with_pairwise: bool) -> set[Node]:
    """The products that are worth storing, and the states of the reductions over those that are not."""
    order = walk(outputs)
    small, found, multiplied = recomputing.worth_keeping(order, outputs), set[Node](), set[Node]()
    if with_pairwise:
        multiplied.update(recomputing.choose(order, outputs).enlarged)
    for node in order:
        if type(node) is Product:
            (found if node in small and _is_dear(node) else multiplied).add(node)
        elif not multiplied.isdisjoint(node.args):
            (found if type(node) is State and node in small else multiplied).add(node)
    return found


def choose(outputs: Sequence[Node], variables: Sequence[Node], with_pairwise: bool = False) -> list[Node]:
    """Nodes without derivative rules, which the gradients with respect to `variables` read.

    `with_pairwise` adds the states of reductions over any enlarged value, such as the distances between all points.
    """
    order = walk(outputs)
    # A user's rule must not run before the backward pass does.
    has_users_rule = any(type(node) is Derived and isinstance(node.rule, Closure) for node in order)
    if has_users_rule or not (with_pairwise or any(type(node) is Product for node in order)):
        return []
    if not _candidates(simplify(outputs, keeps_rules=False), with_pairwise):
        return []
    try:
        gradients = pull_back(outputs, [Placeholder(y, "") for y in outputs], variables)
    except TypeError:  # it is for the backward pass to refuse, if there ever is one
        return []
    simple = simplify([*outputs, *gradients], keeps_rules=False)
    kept = _candidates(simple[: len(outputs)], with_pairwise)
    return [node for node in walk(simple[len(outputs) :], lambda x: () if x in kept else x.args) if node in kept]


def reading(gradients: Sequence[Node], stored: Mapping[Node, Node]) -> list[Node]:
    """The gradients, with each residual read from memory. A higher derivative still goes through its definition."""
    simple = simplest_forms([*stored, *gradients])
    values = {simple[residual]: value for residual, value in stored.items()}
    return substitute(gradients, {x: unrecorded(values[same], x) for x, same in simple.items() if same in values})
