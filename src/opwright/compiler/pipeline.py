"""The way from a traced graph to the nests that a backend is given. `passes` lists the steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opwright.compiler import layout
from opwright.compiler.compact import counted_buffer, lower_compact
from opwright.compiler.distinct import distinct_part, without_repeats
from opwright.compiler.lower import lower
from opwright.compiler.overwritten import drop_overwritten
from opwright.compiler.products import choose_products
from opwright.compiler.registered import choose_kernels
from opwright.compiler.split import split_complex
from opwright.compiler.stencils import gather_stencils
from opwright.compiler.target import Target
from opwright.compiler.unread import without_unread
from opwright.ir import kinds
from opwright.ir.context import Check
from opwright.ir.graph import Graph, Output, nodes_of
from opwright.ir.nest import Buffer, Nest
from opwright.ir.node import Node, walk
from opwright.ir.simplify import simplify

# Each is told the name of every pass that has run, and the graph's roots or the nests after it. The tests verify those.
observers: list[Callable[[str, Sequence[Node] | Sequence[Nest]], None]] = []


class GraphPass(NamedTuple):
    run: Callable[[list[Node], Target], list[Node]]
    rewrites: tuple[str, ...] = ()  # it is skipped for a graph that has no node of these kinds


@dataclass(eq=False, repr=False)
class Lowered:
    """One plan's work on its way from a graph to nests. The passes change it in place."""

    roots: list[Node]  # the results, and then the conditions under which the call fails
    results: list[Buffer]
    sources: list[Buffer]  # of the inputs, and then `out`
    inputs: int  # the operands and the captured arrays
    arrays: dict[Output, Buffer]  # to be allocated; empty if the call has `out`
    whole: bool  # whether it must be one nest, as work in place must
    packed: int  # how many of the first arrays must be packed by rows
    nests: list[Nest] = field(default_factory=list)


@functools.cache
def passes() -> tuple[list[GraphPass], list[Callable[[Lowered], None]]]:
    """All passes in their order: those on the whole graph, and those for each plan.

    Between the two lists, a graph with external nodes is cut into several plans. Dask and the vendor libraries take
    the graph as it is then. A backend groups the nests into kernels and schedules them.
    """
    on_graph = [
        GraphPass(drop_rules),
        GraphPass(tidy_loops, ("loop", "cond")),
        GraphPass(choose_kernels, ("composite",)),
        GraphPass(refuse_placeholders, ("placeholder",)),
        GraphPass(fit_rowwise, ("cumulate", "sort", "select", "search")),
        GraphPass(choose_products, ("product",)),
        GraphPass(fit_chains, ("product",)),
        GraphPass(narrow_positions, ("iota",)),
        GraphPass(loop_windows, ("iota",)),
        GraphPass(drop_overwritten, ("scatter",)),
        GraphPass(gather_stencils, ("scatter",)),
        GraphPass(keep_in_kernels, ("loop",)),
    ]
    return on_graph, [drop_repeats, fuse, drop_idle_copies, lay_out, split_parts, drop_unread]


def specialise(graph: Graph, target: Target) -> Graph:
    """Makes a traced graph ready for one target. It changes in place, since its form refers to its outputs."""
    roots, present = nodes_of(graph.outputs, graph.checks), set[str]()
    _observe("tracing", roots)
    for run, rewrites in passes()[0]:
        if not rewrites or not present.isdisjoint(rewrites):
            before, roots = roots, run(roots, target)
            present = present if roots is before else {node.kind for node in walk(roots)}
            _observe(run.__name__, roots)
    found = iter(roots)
    for output in graph.outputs:
        output.node = next(found)
    checks: dict[Node, Check] = {}  # of equal ones, only the first can fail
    for check in graph.checks:
        bad, values = next(found), next(found)
        checks.setdefault(bad, Check(bad, values, check.error))
    graph.checks = list(checks.values())
    return graph


def to_nests(graph: Graph, inputs: Sequence[Buffer], out: Buffer | None, whole: bool, packed: int) -> Lowered:
    """For a specialised graph that has no external nodes."""
    new = [output for output in graph.outputs if output.into is None and not out]
    arrays = {output: _result_buffer(output, i) for i, output in enumerate(new)}
    results = [out or arrays[y] if y.into is None else inputs[y.into] for y in graph.outputs]
    work = Lowered(graph.computed, results, [*inputs, out] if out else [*inputs], len(inputs), arrays, whole, packed)
    for step in passes()[1]:
        step(work)
        _observe(step.__name__, work.nests or work.roots)
    return work


def _observe(name: str, ir: Sequence[Node] | Sequence[Nest]) -> None:
    for observer in observers:
        observer(name, ir)


def _result_buffer(output: Output, position: int) -> Buffer:
    if isinstance(output.node, kinds.Compact):
        return counted_buffer(output.node, position)
    buffer = Buffer(output.node.shape, output.node.dtype, None, "result", position)
    if output.order:
        buffer.lay_out(output.order)
    return buffer


def drop_rules(roots: list[Node], target: Target) -> list[Node]:
    return simplify(roots, keeps_rules=False)


def tidy_loops(roots: list[Node], target: Target) -> list[Node]:
    from opwright.compiler import control  # a program without loops starts sooner without their passes

    return control.tidied(roots, target)


def fit_rowwise(roots: list[Node], target: Target) -> list[Node]:
    from opwright.compiler import rowwise  # other programs start sooner without it

    return rowwise.expand_rowwise(roots, target)


def fit_chains(roots: list[Node], target: Target) -> list[Node]:
    from opwright.compiler import chains  # a program without products starts sooner without it

    return chains.fitted(roots, target)


def narrow_positions(roots: list[Node], target: Target) -> list[Node]:
    from opwright.compiler import narrowing

    return narrowing.with_narrow_positions(roots, target)


def loop_windows(roots: list[Node], target: Target) -> list[Node]:
    from opwright.compiler import windows

    return windows.with_looped_windows(roots, target)


def keep_in_kernels(roots: list[Node], target: Target) -> list[Node]:
    from opwright.compiler import recurrences

    return recurrences.with_recurrences(roots, target)


def refuse_placeholders(roots: list[Node], target: Target) -> list[Node]:
    for node in walk(roots):
        if isinstance(node, kinds.Placeholder):
            raise TypeError(node.refusal)
    return roots


def drop_repeats(work: Lowered) -> None:
    distinct = list(map(distinct_part, work.sources))
    if distinct != work.sources and not any(buffer.counted for buffer in work.results):
        # One nest is needed only for work in place, and an operand with repeats cannot be `out` as well.
        work.whole = work.whole and any(b.shape and b in work.sources for b in distinct if b.role == "input")
        work.roots, work.sources = without_repeats(work.roots, distinct), distinct


def fuse(work: Lowered) -> None:
    results = list(zip(work.roots, work.results, strict=False))
    if compacts := [(node, buffer) for node, buffer in results if isinstance(node, kinds.Compact)]:
        work.nests = lower_compact(work.sources, compacts)
    else:
        work.nests = lower(work.sources, results, work.roots[len(results) :], work.whole)


def drop_idle_copies(work: Lowered) -> None:
    """A scatter in place starts with a copy of `out` into itself."""

    def is_idle(nest: Nest) -> bool:
        return nest.effect.kind == "store" and nest.reads == nest.writes and [v.op for v in nest.values] == ["load"]

    work.nests = [nest for nest in work.nests if not is_idle(nest)]


def lay_out(work: Lowered) -> None:
    layout.lay_out(work.nests)
    for position, buffer in enumerate(work.arrays.values()):
        if buffer.strides is None or position < work.packed:  # no nest has given an empty one a layout
            buffer.lay_out()


def split_parts(work: Lowered) -> None:
    work.nests = split_complex(work.nests)


def drop_unread(work: Lowered) -> None:
    work.nests = list(map(without_unread, work.nests))
