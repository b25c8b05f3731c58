"""Drops the writes that no one needs as part of a whole array.

`View.simplified` cannot do this. If a write has to be done anyway, its readers had better read the array, since
computing the updates again would keep the old values alive.
"""

from __future__ import annotations

from collections.abc import Sequence

from opwright.compiler.target import Target
from opwright.ir import shapes
from opwright.ir.kinds import Map, Scatter, View
from opwright.ir.kinds.view import picks_within
from opwright.ir.node import Node, Pick, walk
from opwright.ir.simplify import simplify


def is_write(node: Node) -> bool:
    return type(node) is Scatter and node.combine == "set"


def _is_copy(node: Node) -> bool:
    """A copy is an op, which gives it a layout of its own. A write starts with a copy anyway."""
    return type(node) is Map and node.record.name == "positive" and node.args[0].dtype is node.dtype


def _covers(user: Node, node: Scatter) -> bool:
    """Whether `user` only overwrites `node`, in every element that this one changed."""
    if not (isinstance(user, Scatter) and is_write(user)) or node in user.args[1:]:
        return False
    if user.indices or node.indices:
        is_alike = (user.picks, user.indices) == (node.picks, node.indices)
        return is_alike and shapes.are_equal(user.updates.shape, node.updates.shape)
    return picks_within(node.picks, node.updates.shape, user.picks, user.updates.shape) is not None


def _forwarded(user: Node, node: Scatter) -> Sequence[Pick] | None:
    """How `user` reads the updates of a write, if it is a view of nothing else."""
    if (
        type(user) is not View
        or user.indices
        or node.indices
        or not is_write(node)
        or node.updates.dtype is not node.dtype
    ):
        return None
    return picks_within(user.picks, user.shape, node.picks, node.updates.shape)


def drop_overwritten(roots: list[Node], target: Target) -> list[Node]:
    order = walk(roots)
    if not any(map(is_write, order)):
        return roots
    needed = set(roots)
    for node in order:
        for arg in node.args:
            if type(arg) is Scatter and not _covers(node, arg) and _forwarded(node, arg) is None:
                needed.add(arg)
    dropped = {node for node in order if type(node) is Scatter and node not in needed}
    copies = {node.base for node in order if isinstance(node, Scatter) and is_write(node) and _is_copy(node.base)}
    copies |= {node for node in order if _is_copy(node) and is_write(node.args[0])}
    if not (dropped or copies):
        return roots
    moved: dict[Node, Node] = {}
    for node in order:
        args = [moved[arg] for arg in node.args]
        if node in copies:
            moved[node] = args[0]
        elif args and (first := node.args[0]) in dropped and isinstance(first, Scatter):
            base, updates, *_ = args[0].args
            picks = _forwarded(node, first)
            moved[node] = (
                node.with_args((base, *args[1:])) if picks is None else shapes.view(updates, picks, node.shape)
            )
        else:
            moved[node] = node.with_args(tuple(args)) if args else node
    return simplify([moved[root] for root in roots], keeps_rules=False)
