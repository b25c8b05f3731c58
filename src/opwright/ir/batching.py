"""Turns the graph of one example into the graph of a batch, whose examples lie along a new first axis."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.cotangents import gathered
from opwright.ir.kinds import Constant, Derived, Placeholder
from opwright.ir.kinds.derived import Rule
from opwright.ir.node import Node, walk

_Batched = TypeVar("_Batched", bound=Node)
_ESCAPED = "vmap: a value of one example was used outside the mapped function; return it from there instead"


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(_ESCAPED)


_EXAMPLE = Rule(_refuse, _refuse)


def is_example(node: Node) -> bool:
    return isinstance(node, Derived) and node.rule is _EXAMPLE


class Batch:
    """What a batching rule is given."""

    def __init__(self, size: int, since: int = 0) -> None:
        self.size, self._since = size, since  # nodes from before that serial are known to be shared
        self._batched: dict[Node, Node] = {}  # for each node that differs between examples
        self._shared: set[Node] = set()  # the others, as far as they have been looked at

    def example(self, batched: Node) -> Node:
        """A node that stands for each of the examples along the first axis."""
        values = Placeholder(batched, _ESCAPED, batched.shape[1:])
        node = Derived(values, [batched], _EXAMPLE)  # so that it is seen to have a gradient
        self._batched[node] = batched
        return node

    def adopted(self, node: Node, batched: _Batched) -> _Batched:
        """For a node whose batch is already there."""
        self._batched[node] = batched
        return batched

    def varies(self, node: Node) -> bool:
        """Whether it differs between examples. Its node for the batch is made along the way."""
        for each in walk([node], lambda n: () if n in self._batched or n in self._shared else n.args, self._since):
            if each in self._batched or each in self._shared:
                continue
            if any(arg in self._batched for arg in each.args):
                self._batched[each] = each.batched(self)
            else:
                self._shared.add(each)
        return node in self._batched

    def of(self, node: Node) -> Node:
        """Its values for every example."""
        if self.varies(node):
            return self._batched[node]
        if isinstance(node, Constant) and node.is_blank:
            return shapes.blank((self.size, *node.shape), node.dtype)
        return shapes.broadcast_to(node, (self.size, *node.shape))

    def aligned(self, node: Node, rank: int) -> Node:
        """A node that broadcasts against a batch of examples of this rank."""
        if not self.varies(node):
            return node
        return shapes.reshape(self._batched[node], (self.size, *[1] * (rank - node.ndim), *node.shape))

    def share(self, share: Node, operand: Node) -> Node:
        """An operand's share of a cotangent. One that all examples have in common gets the total of theirs."""
        each = self.of(shapes.broadcast_to(share, operand.shape))
        return each if self.varies(operand) else shapes.reshape(gathered(each, [0]), operand.shape)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Around the tracing of one example, whose checks then apply to all."""
        checks = context.current().checks
        first = len(checks)
        yield
        for position, (bad, values, error) in enumerate(checks[first:], first):
            if self.varies(bad):
                checks[position] = Check(self.of(bad), self.aligned(values, bad.ndim), functools.partial(_at, error))


def _at(error: Callable[[tuple[int, ...], Any], Exception], position: tuple[int, ...], value: Any) -> Exception:
    found = error(position[1:], value)
    return type(found)(f"{found}, in example {position[0]}")
