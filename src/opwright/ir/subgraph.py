"""A function from arrays to arrays, as a graph that a node can hold."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

from opwright.ir.kinds import Placeholder
from opwright.ir.node import Node, walk
from opwright.ir.rewrite import substitute
from opwright.symbolic.size import UnboundSizeError, active, without_scope


class Subgraph:
    """The outputs depend on no array but the inputs, which are placeholders. Two are equal if all their nodes are."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)

    def applied(self, args: Sequence[Node]) -> list[Node]:
        """The outputs for these arguments, as ordinary nodes with their derivative rules."""
        return substitute(self.outputs, dict(zip(self.inputs, args, strict=True)))

    def copied(self, args: Sequence[Node]) -> list[Node]:
        """As `applied`, but even what depends on no input is made anew, and so counts as part of a branch."""
        leaves = {node: node.with_args(()) for node in walk(self.outputs) if not node.args}
        return substitute(self.outputs, leaves | dict(zip(self.inputs, args, strict=True)))

    def reach(self, sources: Callable[[Node], Sequence[Node]]) -> list[int]:
        """For each output, a bit for each input that it depends on by way of `sources`."""
        bits = {x: 1 << position for position, x in enumerate(self.inputs)}
        for node in walk(self.outputs, sources):
            if node not in bits:
                bits[node] = functools.reduce(int.__or__, [bits[source] for source in sources(node)], 0)
        return [bits[y] for y in self.outputs]

    @functools.cached_property
    def _spelling(self) -> tuple[int, Hashable]:
        try:
            spelling: tuple[int, Hashable] = without_scope(self._spelled)
        except UnboundSizeError:  # one with symbolic sizes equals only itself
            # A backward pass inside torch.compile cannot be traced again with plain sizes, so its passes must work.
            nodes = (self.inputs, self.outputs) if (scope := active.get()) and scope.is_open else id(self)
            return hash(nodes), nodes
        return spelling

    def _spelled(self) -> tuple[int, Hashable]:
        places = {x: position for position, x in enumerate(self.inputs)}
        rows: list[Hashable] = [(x.shape, x.dtype) for x in self.inputs]
        for node in walk(self.outputs):
            if node not in places:
                rows.append((node.kind, node.shape, node.dtype, node.label, *[places[arg] for arg in node.args]))
                places[node] = len(places)
        spelling = tuple(rows), tuple([places[y] for y in self.outputs])
        return hash(spelling), spelling

    def __hash__(self) -> int:
        return self._spelling[0]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Subgraph) and self._spelling == other._spelling)


def stand_in(like: Node) -> Node:
    """For an input of a subgraph."""
    return Placeholder(
        like, "a value of a loop's step or of a branch was used outside it; return it from there instead"
    )


def with_inputs(args: Sequence[Node], results: Sequence[Node]) -> Subgraph:
    """The results as a function of `args`, which must be distinct and cut them off from all else."""
    inputs = list(map(stand_in, args))
    return Subgraph(inputs, substitute(results, dict(zip(args, inputs, strict=True))))


def cut_out(
    operands: Sequence[Node], results: Sequence[Node], stays_outside: Callable[[Node], bool] = lambda node: False
) -> tuple[Subgraph, tuple[Node, ...]]:
    """What leads from the operands to the results, and its arguments: the operands, and then all else that it reads."""
    given, since = set(operands), min([x.serial for x in operands], default=1 << 62)
    inside: dict[Node, None] = {}
    for node in walk(results, lambda node: () if node in given or stays_outside(node) else node.args, since):
        if node not in given and not stays_outside(node) and any(arg in given or arg in inside for arg in node.args):
            inside[node] = None
    read = dict.fromkeys([*[arg for node in inside for arg in node.args], *results])
    args = (*operands, *[node for node in read if node not in given and node not in inside])
    return with_inputs(args, results), args
