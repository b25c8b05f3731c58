"""A function from arrays to arrays, as a graph that a node can hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opwright.ir.kinds import Placeholder
from opwright.ir.node import Node, walk
from opwright.ir.rewrite import substitute


class Subgraph:
    """The outputs depend on no array but the inputs, which are placeholders."""

    def __init__(self, inputs: tuple[Node, ...], outputs: tuple[Node, ...]) -> None:
        self.inputs, self.outputs = inputs, outputs

    def applied(self, args: Sequence[Node]) -> list[Node]:
        """The outputs for these arguments, as ordinary nodes with their derivative rules."""
        return substitute(self.outputs, dict(zip(self.inputs, args, strict=True)))


def cut_out(
    operands: Sequence[Node], results: Sequence[Node], stays_outside: Callable[[Node], bool] = lambda node: False
) -> tuple[Subgraph, tuple[Node, ...]]:
    """What leads from the operands to the results, and its arguments: the operands, and then all else that it reads."""
    given = set(operands)
    inside: dict[Node, None] = {}
    for node in walk(results, lambda node: () if node in given or stays_outside(node) else node.args):
        if node not in given and not stays_outside(node) and any(arg in given or arg in inside for arg in node.args):
            inside[node] = None
    read = dict.fromkeys([*[arg for node in inside for arg in node.args], *results])
    args = (*operands, *[node for node in read if node not in given and node not in inside])
    inputs = tuple([Placeholder(arg, "an input of a subgraph was used outside it") for arg in args])
    return Subgraph(inputs, tuple(substitute(results, dict(zip(args, inputs, strict=True))))), args
