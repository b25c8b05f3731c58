"""The graph of a call with its derivative rules, and what JAX's transforms make of it.

A transform is a function of nodes with an entry of its own. So it is traced once, and a call of it is like that of any
op: on real arrays it runs, and on tracers it is one more primitive.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from opwright.compiler.packing import row_major
from opwright.compiler.pipeline import specialise
from opwright.compiler.target import Target
from opwright.dispatch.entry import Entry
from opwright.interop.host import CompilationUnit, Host
from opwright.interop.jax import stored_graph
from opwright.interop.jax_types import JaxPromotion
from opwright.ir import context, differentiate, logs, residuals
from opwright.ir.batching import Batch
from opwright.ir.context import Check
from opwright.ir.elementwise import as_node, cast
from opwright.ir.graph import Apply, Graph, Output
from opwright.ir.kinds import Input
from opwright.ir.kinds.compound import Sources
from opwright.ir.kinds.external import calls_in, has_effects
from opwright.ir.nest import Buffer
from opwright.ir.node import OPS, Node, walk
from opwright.ir.replay import Records
from opwright.ir.rewrite import substitute
from opwright.ir.subgraph import Subgraph
from opwright.ops.rearranging import moveaxis
from opwright.transforms.gradients import gradients_of, matching
from opwright.xla.staging import Staged, staged

_Derived = TypeVar("_Derived")


def _kept(method: Callable[..., _Derived]) -> Callable[..., _Derived]:
    """As `functools.cache`, but the results go when the program does."""

    @functools.wraps(method)
    def cached(program: Program, *args: Hashable) -> Any:
        if (key := (method, *args)) not in program.derived:
            program.derived[key] = method(program, *args)
        return program.derived[key]

    return cached


@dataclass(eq=False, repr=False)
class Program:
    """Every position counts the operands that are Python's numbers or None too."""

    op: str
    host: Host
    entry_for: Callable[..., Entry]  # for a function that may run the user's rules
    buffers: Sequence[Buffer]  # of the operands, packed by rows
    numbers: frozenset[int]
    inputs: Sequence[Input]
    outputs: Sequence[Node]
    checks: Sequence[Check]
    has_rules: bool  # The results of ow.vjp have lost theirs.
    derived: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def promotion(self) -> JaxPromotion:
        assert isinstance(self.host.promotion, JaxPromotion)
        return self.host.promotion

    @functools.cached_property
    def has_effects(self) -> bool:
        return has_effects(*walk([*self.outputs, *[check.bad for check in self.checks]]))

    def applied(self, nodes: Sequence[Any]) -> list[Node]:
        """The outputs for other operands. The checks go along, since JAX may drop the call that had them."""
        roots = [*self.outputs, *[node for check in self.checks for node in check[:2]]]
        new = iter(substitute(roots, {x: nodes[x.position] for x in self.inputs}))
        outputs = [next(new) for _ in self.outputs]
        context.current().checks.extend([Check(next(new), next(new), check.error) for check in self.checks])
        return outputs

    def reading(self, sources: Sources, positions: Sequence[int]) -> list[bool]:
        """For each output, whether it depends on one of these operands by way of `sources`."""
        mask = sum(1 << k for k, x in enumerate(self.inputs) if x.position in positions)
        return [bool(bits & mask) for bits in Subgraph(self.inputs, self.outputs).reach(sources)]

    @functools.cached_property
    def entry(self) -> Entry:
        return Entry(self.op, lambda *nodes: tuple(self.applied(nodes)), shares_plans=True)

    @functools.cached_property
    def staged(self) -> Staged:
        traced = Graph(None, list(map(Output, self.outputs)), list(self.checks))
        graph = stored_graph(self.promotion, specialise(traced, Target(self.host.destination, self.buffers)))
        return staged(
            CompilationUnit(self.op, self.host, graph, Apply(None, graph.outputs), self.buffers, self.numbers)
        )

    @_kept
    def pruned(self, used: tuple[bool, ...]) -> Program:
        return replace(self, outputs=[y for y, is_used in zip(self.outputs, used, strict=True) if is_used])

    @_kept
    def batched(self, axes: tuple[int | None, ...]) -> tuple[Entry, list[bool]]:
        """Given the axis of each operand's examples. Also which results have examples, along their first axis."""
        varies = self.reading(lambda node: node.args, [k for k, axis in enumerate(axes) if axis is not None])

        def mapped(*nodes: Any) -> tuple[Node, ...]:
            batches = {k: moveaxis(nodes[k], axis, 0) for k, axis in enumerate(axes) if axis is not None}
            batch = Batch(next(iter(batches.values())).shape[0])
            with batch.checking():
                outputs = self.applied([batch.example(batches[k]) if k in batches else x for k, x in enumerate(nodes)])
            return tuple([batch.of(y) if does_vary else y for y, does_vary in zip(outputs, varies, strict=True)])

        return self.entry_for(self.op, mapped), varies

    @_kept
    def linearised(self, moving: tuple[int, ...]) -> Linearisation:
        return Linearisation(self, moving)

    @functools.cached_property
    def split(self) -> tuple[Program, Program]:
        """A derivative must not run external functions again. So one program gives all that they return, and another
        has the outputs, with those values as further operands.
        """
        if any(map(logs.is_begun_by, calls_in(walk(self.outputs)))):
            raise TypeError(
                f"{self.op}: JAX cannot differentiate a while_loop that calls an external function; "
                "use ow.grad, or ow.fori_loop or ow.scan with a fixed number of steps"
            )
        records, stored = Records(self.outputs), self.promotion.stored
        given = [Input(y.shape, stored(y.dtype), k) for k, y in enumerate(records.values, len(self.buffers))]
        with context.building():
            outputs = records.replayed([cast(x, y.dtype) for x, y in zip(given, records.values, strict=True)])
        first = replace(self, outputs=list(map(differentiate.stop_gradient, records.values)))
        buffers = [*self.buffers, *[row_major(Buffer(x.shape, x.dtype, None, "input", x.position)) for x in given]]
        return first, replace(self, buffers=buffers, inputs=[*self.inputs, *given], outputs=outputs, checks=())


def _conjugated(x: Node) -> Node:
    """JAX's cotangent of a complex array is the conjugate of ours."""
    return OPS["conj"](x) if x.dtype.is_complex else x


class Linearisation:
    """The derivative of a program with respect to the `moving` operands.

    `forward` also gives the residuals. Both entries take the operands and the residuals. Then `push` takes a tangent
    for each moving operand, and `pull` a cotangent or None for each of the `active` outputs.
    """

    def __init__(self, program: Program, moving: Sequence[int]) -> None:
        outputs, reached = program.outputs, program.reading(differentiate.gradient_sources, moving)
        self._program, self._moving = program, moving
        self.active = [k for k, y in enumerate(outputs) if reached[k] and y.dtype.is_inexact]
        variables, kept = [x for x in program.inputs if x.position in moving], []
        if self.active and not program.has_effects:
            with context.tracing(context.Trace(program.promotion, as_node)):
                kept = residuals.choose([outputs[k] for k in self.active], variables, with_pairwise=True)
        kept = [differentiate.stop_gradient(y) for y in kept if program.promotion.stored(y.dtype) is y.dtype]
        self.forward = replace(program, outputs=[*outputs, *kept]) if kept else program
        self.push = program.entry_for(f"{program.op}_jvp", self._pushed)
        self.pull = program.entry_for(f"{program.op}_backward", self._pulled)

    def _opened(self, nodes: Sequence[Any]) -> tuple[list[Node], list[Node], dict[Node, Node], Sequence[Any]]:
        """The variables, the active outputs, the values of the residuals, and the nodes that follow those."""
        count = len(self._program.buffers)
        operands = [differentiate.variable(x) if k in self._moving else x for k, x in enumerate(nodes[:count])]
        outputs = self.forward.applied(operands)
        stored = dict(zip(outputs[len(self._program.outputs) :], nodes[count:], strict=False))
        rest = nodes[count + len(stored) :]
        return [operands[k] for k in self._moving], [outputs[k] for k in self.active], stored, rest

    def _pushed(self, *nodes: Any) -> tuple[Node, ...]:
        variables, outputs, stored, tangents = self._opened(nodes)
        pairs = zip(differentiate.push_forward(variables, tangents, outputs), outputs, strict=True)
        found = [matching("jvp", "tangent", t, y) for t, y in pairs]
        return tuple(residuals.reading(found, stored) if stored else found)

    def _pulled(self, *arguments: Any) -> tuple[Node, ...]:
        """The last argument says which of the moving operands need a cotangent."""
        variables, outputs, stored, cotangents = self._opened(arguments[:-1])
        seeds = [(y, _conjugated(ct)) for y, ct in zip(outputs, cotangents, strict=True) if ct is not None]
        wanted = [x for x, is_wanted in zip(variables, arguments[-1], strict=True) if is_wanted]
        found = gradients_of([y for y, _ in seeds], [ct for _, ct in seeds], wanted)
        return tuple(map(_conjugated, residuals.reading(found, stored) if stored else found))
