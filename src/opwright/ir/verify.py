"""Checks that a graph is well formed. The tests run this after every pass; a call does not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opwright.ir.kinds import Compact, Input, Placeholder
from opwright.ir.node import Node, walk
from opwright.ir.printer import names_of, spell_graph
from opwright.ir.subgraph import Subgraph


class InvalidIR(AssertionError):
    """A fault of the compiler, and never of its user."""


def _faults(node: Node) -> Iterator[str]:
    if any(arg.serial >= node.serial for arg in node.args):
        yield "an argument is not older than it, so passes would visit them in the wrong order"
    if any(isinstance(arg, Compact) for arg in node.args):
        yield "it reads an array whose length only the data knows"
    yield from node.faults()
    copy = node.with_args(node.args)
    if (type(copy), copy.shape, copy.dtype) != (type(node), node.shape, node.dtype):
        yield f"its arguments would make it {copy}"
    for body in node.subgraphs():
        yield from _subgraph_faults(body)


def _subgraph_faults(body: Subgraph) -> Iterator[str]:
    if len(set(body.inputs)) < len(body.inputs) or not all(isinstance(x, Placeholder) for x in body.inputs):
        yield "the inputs of its subgraph must be distinct placeholders"
    for node in walk(body.outputs):
        if isinstance(node, Input | Placeholder) and node not in body.inputs:
            yield f"its subgraph reads {node}, which is not among that subgraph's inputs"
        yield from (f"in its subgraph, {node}: {fault}" for fault in _faults(node))


def verify_graph(roots: Sequence[Node], after: str = "tracing") -> None:
    inputs: dict[int, Node] = {}
    for node in walk(roots):
        faults = list(_faults(node))
        first = inputs.setdefault(node.position, node) if isinstance(node, Input) else node
        if (first.shape, first.dtype) != (node.shape, node.dtype):
            faults.append(f"the same operand is also {first}")
        if faults:
            raise InvalidIR(f"after {after}, {names_of(roots)[node]}: {'; '.join(faults)}\n{spell_graph(roots)}")
