"""The step of a counted loop, while it is rewritten and before it is cut out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

from opwright.ir import shapes
from opwright.ir.affine import Affine
from opwright.ir.context import Check
from opwright.ir.loops import Carry, build_loop
from opwright.ir.node import Node, Shape, walk
from opwright.ir.rewrite import Rewrite
from opwright.ir.subgraph import stand_in


class Body:
    """Carries and stacked values keep their keys while others come and go. Those given first are keyed by position."""

    def __init__(
        self,
        length: int,
        counter: Node,
        carries: Sequence[Carry],
        stacked: Sequence[Node],
        checks: Sequence[Check],
        scanned: Sequence[tuple[Node, Node]],
    ) -> None:
        self.length, self.checks, self.scanned = length, list(checks), list(scanned)
        self.carries, self.stacked = dict(enumerate(carries)), dict(enumerate(stacked))
        self._keys = itertools.count(len(carries) + len(stacked))
        self.position = self.scan(counter, shapes.iota((length,), 0))  # of the step, from 0
        self.order: list[Node] = []  # what is computed from the variables, arguments first
        self.varying: set[Node] = set()  # those nodes, and the variables
        self._counter = counter
        self._survey()

    @property
    def results(self) -> list[Node]:
        checked = [node for check in self.checks for node in (check.bad, check.values)]
        return [*[carry.next for carry in self.carries.values()], *self.stacked.values(), *checked]

    def _survey(self) -> None:
        variables = {self._counter, *[carry.variable for carry in self.carries.values()], *[x for x, _ in self.scanned]}
        self.order, self.varying = [], set(variables)
        for node in walk(self.results, lambda n: () if n in variables else n.args, min([x.serial for x in variables])):
            if node not in variables and not self.varying.isdisjoint(node.args):
                self.varying.add(node)
                self.order.append(node)

    def span(self, place: Affine | Node, shape: Shape) -> tuple[int, int] | None:
        """The least and the greatest value of a coordinate over all steps, if those are known."""
        if isinstance(place, Node) or place.without(self.position).terms:
            return None
        (low, high), moved = place.span(shape), place.terms.get(self.position, 0) * (self.length - 1)
        return low + min(moved, 0), high + max(moved, 0)

    def scan(self, like: Node, whole: Node) -> Node:
        """A new variable that is each row of `whole` in turn."""
        self.scanned.append((stand_in(like), whole))
        return self.scanned[-1][0]

    def carry(self, initial: Node) -> int:
        """The key of a new carry, which stays as it is until it is given a next value."""
        key, variable = next(self._keys), stand_in(initial)
        self.carries[key] = Carry(variable, initial, variable)
        return key

    def stack(self, node: Node) -> int:
        self.stacked[key := next(self._keys)] = node
        return key

    def rewrite(self, rule: Callable[[Node, tuple[Node, ...]], Node | None], given: Mapping[Node, Node] = {}) -> None:
        """`rule` gets each varying node with its new arguments, and gives what takes its place, or None for a copy."""
        new = dict(given)
        rewrite = Rewrite(new)
        for node in self.order:
            args = tuple([new.get(arg, arg) for arg in node.args])
            if (made := rule(node, args)) is not None:
                new[node] = made
            elif args != node.args:
                new[node] = rewrite.copy(node, args)
        self.carries = {key: c._replace(next=new.get(c.next, c.next)) for key, c in self.carries.items()}
        self.stacked = {key: new.get(node, node) for key, node in self.stacked.items()}
        self.checks = [c._replace(bad=new.get(c.bad, c.bad), values=new.get(c.values, c.values)) for c in self.checks]
        self._survey()

    def replace(self, given: Mapping[Node, Node]) -> None:
        """Puts nodes in place of variables."""
        self.rewrite(lambda node, args: None, given)

    def build(self) -> tuple[dict[int, Node], dict[int, Node]]:
        """The final carries and the stacks, by their keys."""
        read = {*self.results, *[arg for node in self.order for arg in node.args]}
        scanned = [pair for pair in self.scanned if pair[0] in read]
        carries, stacked = list(self.carries.values()), list(self.stacked.values())
        finals, stacks = build_loop(self.length, carries, scanned, stacked, self.checks)
        return dict(zip(self.carries, finals, strict=True)), dict(zip(self.stacked, stacks, strict=True))
