"""What a backend is given: the nests of a recorded call, and the buffers that they refer to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opwright.compiler.compact import counted_buffer, lower_compact
from opwright.compiler.distinct import distinct_part, without_repeats
from opwright.compiler.layout import lay_out
from opwright.compiler.lower import lower
from opwright.compiler.nest import Buffer, Nest
from opwright.ir.graph import Graph, Output
from opwright.ir.node import Node


class Lowered(NamedTuple):
    nests: list[Nest]
    inputs: int  # the operands and the captured arrays
    arrays: dict[Output, Buffer]  # to be allocated; empty if the call has `out`


def _changes_nothing(nest: Nest) -> bool:
    """A scatter in place starts with a copy of `out` into itself."""
    return nest.effect.kind == "store" and nest.reads == nest.writes and [v.op for v in nest.values] == ["load"]


def _nests(
    inputs: list[Buffer], results: Sequence[tuple[Node, Buffer]], faults: Sequence[Node], whole: bool
) -> list[Nest]:
    distinct = list(map(distinct_part, inputs))
    if distinct != inputs:
        nodes = without_repeats([*[node for node, _ in results], *faults], distinct)
        results, faults = (
            [(node, buffer) for node, (_, buffer) in zip(nodes, results, strict=False)],
            nodes[len(results) :],
        )
        # One nest is needed only for work in place, and an operand with repeats cannot be `out` as well.
        whole = whole and any(b.shape and b in inputs for b in distinct if b.role == "input")
    return lower(distinct, results, faults, whole)


def lower_graph(graph: Graph, inputs: Sequence[Buffer], out: Buffer | None, whole: bool = False) -> Lowered:
    counts = any(output.node.op == "compact" for output in graph.outputs)
    arrays = {
        output: counted_buffer(output.node, position)
        if counts
        else Buffer(output.node.shape, output.node.dtype, None, "result", position)
        for position, output in enumerate(() if out else graph.outputs)
    }
    for output, buffer in arrays.items():
        if output.order and not counts:
            buffer.lay_out(output.order)
    results = [(output.node, out or arrays[output]) for output in graph.outputs]
    if counts:
        nests = lower_compact(inputs, results)
    else:
        nests = _nests([*inputs, *([out] if out else [])], results, [check.bad for check in graph.checks], whole)
    nests = [nest for nest in nests if not _changes_nothing(nest)]
    lay_out(nests)
    for buffer in arrays.values():
        if buffer.strides is None:  # it is empty, so no nest writes it
            buffer.lay_out()
    return Lowered(nests, len(inputs), arrays)
