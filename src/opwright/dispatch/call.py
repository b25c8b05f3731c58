"""One call on concrete arrays, from its operands to a plan."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from opwright import interop
from opwright.compiler.packing import extremes
from opwright.compiler.pipeline import specialise
from opwright.compiler.target import Target
from opwright.dispatch import concrete
from opwright.dispatch.stages import plan_for
from opwright.dtypes import INT64
from opwright.interop.host import CompilationUnit, Host, Plan
from opwright.interop.numpy import NUMPY
from opwright.interop.overlap import overlaps_itself
from opwright.ir import context, trees
from opwright.ir.elementwise import cast, number_type
from opwright.ir.external import destination
from opwright.ir.graph import OUT, Apply, Graph, Operand, record, written_to
from opwright.ir.kinds import Input
from opwright.ir.nest import Buffer
from opwright.ir.node import Node
from opwright.ir.refusals import TraceError
from opwright.symbolic.size import without_scope

NUMBERS = (bool, int, float, complex)

input_buffers: ContextVar[Sequence[Buffer]] = ContextVar("input_buffers")  # of the call that is being traced


def is_bare(operand: Any) -> bool:
    """Whether it is a Python number or None, which belong to no host."""
    return operand is None or type(operand) in NUMBERS


def _is_baked(thing: Any, host: Host) -> bool:
    """Whether a number cannot be passed at run time, and so is part of the graph."""
    if type(thing) is complex:
        return host is not NUMPY
    return type(thing) is int and not INT64.smallest <= thing <= INT64.largest


def _left_to_python(operands: int, leaf: Any) -> Any:
    """A Python number in a result is computed by Python, from the operands of each call."""
    if not isinstance(leaf, Node) or not leaf.formula or leaf not in context.current().returned_numbers:
        return leaf
    formula, captured = leaf.formula, context.current().captured
    try:
        without_scope(formula, context.current().operands)
    except TraceError:  # it comes from one of NumPy's scalars, whose value only a kernel has
        return cast(leaf, leaf.dtype)
    return Apply(lambda *given: formula([*given, *captured]), list(map(Operand, range(operands))))


class BoundCall:
    """The operands are plain arrays of the host, Python numbers or None."""

    def __init__(self, op: str, host: Host, out: Any, accumulate: bool, operands: Sequence[Any]) -> None:
        self.op, self.host, self.out, self.accumulate = op, host, out, accumulate
        self.baked = {position: operand for position, operand in enumerate(operands) if _is_baked(operand, host)}
        self.operands = [0.0 if position in self.baked else operand for position, operand in enumerate(operands)]
        self.inputs = [self._describe(operand, position) for position, operand in enumerate(self.operands)]
        self.target = None if out is None else replace(host.describe(op, out), role="out")
        self._given = len(operands)  # captured arrays follow
        self.flat_length: int | None = None
        self.result: Any = None  # of the function that was recorded, with its derivative rules
        self.uses_magnitudes = False  # whether that trace holds only for integers with as many bits as these
        self.lasting: Graph | None = None  # what was recorded, if it holds for later calls too
        self.writes: dict[int, Node] = {}  # as `result`, the final values of the operands that it wrote to
        self.checks: Sequence[context.Check] = ()  # as `result`
        self.input_nodes: Sequence[Input] = ()  # as `result`; a rule may read one that no output does
        self.output_nodes: Sequence[Node] = ()  # as `result`, one for each output of the graph
        if self.target and overlaps_itself(self.target):
            raise ValueError(f"{op}: several elements of out share their memory; pass an array that has its own")

    def _describe(self, operand: Any, position: int) -> Buffer:
        if is_bare(operand):
            return Buffer((), number_type(operand), (), "input", position)
        return replace(self.host.describe(self.op, operand), position=position)

    def overwritten(self, in_place_is_safe: bool) -> list[int]:
        """The operands that writing to `out` could change before they are read."""
        if self.target is None or not self.target.nbytes:
            return []
        memory, first = self.host.address(self.out)
        low, high = extremes(self.target, first)
        found = []
        for operand, buffer in zip(self.operands, self.inputs, strict=True):
            if is_bare(operand) or not buffer.nbytes:
                continue
            other, start = self.host.address(operand)
            begin, end = extremes(buffer, start)
            layouts = [(b.shape, b.strides, b.dtype.itemsize) for b in (buffer, self.target)]
            in_place = in_place_is_safe and start == first and layouts[0] == layouts[1]
            if other == memory and begin < high and low < end and not in_place:
                found.append(buffer.position)
        return found

    def flatten(self, length: int) -> None:
        """Plan for arrays of any one shape that are packed by rows, by way of an example."""
        self.flat_length = length
        for buffer in (*self.inputs, self.target):
            if buffer and buffer.shape:
                buffer.shape, buffer.strides = (length,), (buffer.dtype.itemsize,)

    @property
    def signature(self) -> tuple[Any, ...]:
        layouts = [b and (b.shape, b.strides, b.dtype, b.swapped) for b in (*self.inputs, self.target)]
        return self.host, self.accumulate, *layouts

    @property
    def description(self) -> tuple[Any, ...]:
        """Equal for calls whose traces would see the same."""
        kinds = [interop.number_class(o) if is_bare(o) else self.host.requires_gradient(o) for o in self.operands]
        needs = tuple(map(self.host.needs_gradient, (self.out, *self.operands)))
        return self.signature, needs, self.host.settings(), *kinds

    @property
    def needs_gradient(self) -> bool:
        return any(map(self.host.needs_gradient, (self.out, *self.operands)))

    def _node(self, operand: Any, buffer: Buffer) -> Input | None:
        node = Input(buffer.shape, buffer.dtype, buffer.position)
        if type(operand) in NUMBERS:
            node.number, node.formula = operand, operator.itemgetter(buffer.position)
        elif self.host.requires_gradient(operand):
            context.current().variables.add(node)
        return None if operand is None else node

    def _require_writes(self) -> None:
        if not self.host.library.has_writes:
            raise TypeError(
                f"{self.op}: it writes to an argument, but arrays on {self.host.name} cannot be written; "
                "write to a copy, and return that"
            )
        if self.target:
            raise TypeError(f"{self.op}: it writes to an argument, so it cannot also take out=; use its result")

    def record(self, function: Callable[..., Any]) -> Graph:
        """Arrays that the function captures become further operands."""

        def run() -> Any:
            given, trace = len(self.operands), context.current()
            nodes.extend(map(self._node, self.operands, self.inputs))
            result = self.result = function(*nodes)
            self.writes, self.checks, self.uses_magnitudes = trace.writes, trace.checks, trace.uses_magnitudes
            if trace.writes:
                self._require_writes()
            if self.target is None and trace.returned_numbers:
                result = self.result = trees.mapped(functools.partial(_left_to_python, given), result)
            if self.target is None:
                return result
            out = Input(self.target.shape, self.target.dtype, OUT)
            return written_to(self.op, result, out, self.accumulate)

        def adopt(thing: Any) -> tuple[Any, Any]:
            self.operands.append(self.host.adopt(self.op, thing))
            self.inputs.append(self._describe(self.operands[-1], len(self.inputs)))
            nodes.append(self._node(self.operands[-1], self.inputs[-1]))
            return self.operands[-1], nodes[-1]

        nodes: list[Input | None] = []
        arrays = concrete.Concrete(self.op, self.host, adopt)
        token, uses = destination.set(self.host.destination), concrete.current.set(arrays)
        described = input_buffers.set(self.inputs)
        try:
            graph = record(run, self.operands, self.host.promotion, arrays.capture)
        finally:
            destination.reset(token)
            concrete.current.reset(uses)
            input_buffers.reset(described)
        self.input_nodes = [node for node in nodes if node is not None]
        self.output_nodes = [output.node for output in graph.outputs]
        return self.specialised(graph)

    def specialised(self, graph: Graph) -> Graph:
        return specialise(graph, Target(self.host.destination, self.inputs))

    def copy(self, buffers: Mapping[Buffer | None, Buffer] = {}) -> BoundCall:
        """As it was before any function was recorded, and with other descriptions of some arrays."""
        other = copy.copy(self)
        other.operands, other.target = self.operands[: self._given], buffers.get(self.target, self.target)
        other.inputs = [buffers.get(buffer, buffer) for buffer in self.inputs[: self._given]]
        return other

    def keeps_out_apart(self) -> bool:
        """Whether `out` overlaps neither itself nor an operand, other than one that it is in every element."""
        if self.target is None:
            return True
        arrays = [pair for pair in zip(self.operands, self.inputs, strict=True) if not is_bare(pair[0])]
        same = [buffer for operand, buffer in arrays if self.host.address(operand) == self.host.address(self.out)]
        is_in_place = all((b.shape, b.strides) == (self.target.shape, self.target.strides) for b in same)
        return is_in_place and not overlaps_itself(self.target)

    def are_alike(self, graph: Graph, other: Graph) -> bool:
        """Whether two traces of this call did the same."""
        pairs = zip(graph.captured, other.captured, strict=False)
        same_orders = [y.order for y in graph.outputs] == [y.order for y in other.outputs]
        return same_orders and graph.outline == other.outline and all(concrete.are_equal(self.host, *p) for p in pairs)

    def plan(self, graph: Graph, form: Any, keeps_captured: bool, whole: bool = False) -> Plan:
        return plan_for(self.unit(graph, form, keeps_captured, whole))

    def unit(self, graph: Graph, form: Any, keeps_captured: bool, whole: bool = False) -> CompilationUnit:
        numbers = frozenset(i for i, o in enumerate(self.operands) if is_bare(o))
        bare = replace(graph, form=None, captured=[])  # a plan must not keep this call's arrays alive
        unit = CompilationUnit(self.op, self.host, bare, form, self.inputs, numbers, self.target)
        unit.captured, unit.whole, unit.flat_length = graph.captured * keeps_captured, whole, self.flat_length
        return unit
