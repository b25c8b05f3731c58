"""Where the writes of a user's function to its arguments go.

| The function is                       | It writes to                                                      |
|---------------------------------------|-------------------------------------------------------------------|
| an op that is called on real arrays   | the caller's arrays, by way of `Trace.writes`                     |
| an op that is called within a trace   | the caller's traced values, which it is given as they are         |
| under `grad`, `vmap` and their kin    | a private copy of each argument                                   |
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

from opwright.dispatch import concrete
from opwright.frontend.numbers import TracedList, TracedNumber
from opwright.ir import context, traced, trees
from opwright.ir.differentiate import alias, original
from opwright.ir.kinds import Input
from opwright.ir.node import Node
from opwright.ir.traced import Traced, Variable

_OUTSIDE = "Writing to an array from outside a function that is being transformed", "pass it in, and return it"


def _is_array(thing: Any) -> bool:
    return isinstance(thing, Traced) and type(thing) not in (TracedNumber, TracedList)


def _has_variable(thing: Any) -> bool:
    return _is_array(thing) and not thing.is_concrete


class Arguments:
    """Of one call. It `is_op` unless a transform has made it, and `is_outermost` unless a user's function has."""

    def __init__(self, is_op: bool, is_outermost: bool, differentiates: bool) -> None:
        self._trace, self._is_op, self._is_outermost = context.current(), is_op, is_outermost
        self._differentiates = differentiates
        self._lent, self._trace.lent = self._trace.lent, ()
        self._since, self._logged = traced.next_serial(), len(self._trace.written)

    def boxed(self, args: Sequence[Any]) -> tuple[Any, ...]:
        leaves, structure = trees.flatten(tuple(args))
        lent = iter([each for each in self._lent if each is not None] if self._is_op else ())
        given = [self._boxed(leaf, next(lent, None)) if isinstance(leaf, Node) else leaf for leaf in leaves]
        return tuple(trees.unflatten(structure, given))

    def _boxed(self, node: Node, lent: Any) -> Any:
        variable = Variable(node, None, is_argument=True)
        value = self._trace.box(variable)
        variable.is_private = not self._is_op
        # An op with rules gets other nodes, and may not write: the new values would have no derivative of theirs.
        variable.is_lent = self._is_op and self._is_outermost and isinstance(node, Input)
        return lent if _is_array(lent) and isinstance(lent, type(value)) and lent.node is node else value

    def results(self, result: Any, as_node: Callable[[Any], Any], refusal: Callable[[str, str], Exception]) -> Any:
        """The function's result as a tree of nodes, once it has returned."""
        written = dict(reversed(self._trace.written[self._logged :]))  # each with its first value
        changed = [] if self._is_op else [root for root, first in written.items() if root.latest is not first]
        buffers = [root for root in changed if self._is_own_buffer(root, written[root])]
        if any(root.is_lent or root.serial < self._since for root in changed if root not in buffers):
            raise refusal(*_OUTSIDE)
        leaves, structure = trees.flatten(result)
        nodes = list(map(as_node, leaves))
        for root in buffers:
            root.replace(written[root])
        if self._is_op and self._is_outermost:
            finals = self._published(written)
            nodes = [
                finals.get(x.variable, node) if _has_variable(x) else node
                for x, node in zip(leaves, nodes, strict=True)
            ]
        elif self._is_op:
            self._hand_back(leaves, nodes)
        return trees.unflatten(structure, nodes)

    def _is_own_buffer(self, root: Variable, first: Node) -> bool:
        """A closed-over array is as private to a transform as an argument is. To a loop's step it is not."""
        return root.is_private and (self._differentiates or self._is_outermost) and first in concrete.current.get().held

    def _published(self, written: dict[Variable, Node]) -> dict[Variable, Node]:
        """Each final value is a node of its own, since a result that is this node is taken for the argument."""
        finals = {}
        for root, first in written.items():
            if root.is_lent and root.latest is not first and isinstance(source := original(first), Input):
                finals[root] = self._trace.writes[source.position] = alias(root.latest)
        return finals

    def _hand_back(self, leaves: Sequence[Any], nodes: list[Any]) -> None:
        """A result that shares its memory with anything else reaches the caller as the traced value that it is."""
        roots = collections.Counter(leaf.variable.root for leaf in leaves if _has_variable(leaf))
        for position, leaf in enumerate(leaves):
            if _is_array(leaf) and (
                leaf.is_concrete or roots[root := leaf.variable.root] > 1 or root.serial < self._since
            ):
                nodes[position] = alias(nodes[position])
                self._trace.handed_back[nodes[position]] = leaf
