"""Cuts a graph at its external nodes, loops and branches, into steps for those and steps that run ordinary plans."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opwright.backends import steps
from opwright.backends.device import Unsupported, steps_for
from opwright.compiler.packing import is_row_major, keeps_order, row_major
from opwright.interop.foreign import FallbackPlan, ForeignHost
from opwright.interop.host import CompilationUnit, Plan
from opwright.interop.numpy import NUMPY
from opwright.ir import limits, recomputing
from opwright.ir.context import Check
from opwright.ir.elementwise import cast
from opwright.ir.external import RegisteredKernel
from opwright.ir.graph import OUT, Apply, Graph, Output, nodes_of
from opwright.ir.kinds import Compound, External, Input, Item
from opwright.ir.kinds.external import ExternalCall, calls_in
from opwright.ir.nest import Buffer
from opwright.ir.node import Node, walk
from opwright.ir.simplify import simplify
from opwright.symbolic.size import UnboundSizeError, active


def _nodes(graph: Graph) -> list[Node]:
    return walk(nodes_of(graph.outputs, graph.checks))


def _has_order(buffer: Buffer, order: Sequence[int] | None) -> bool:
    strides = [buffer.strides[axis] for axis in order or () if buffer.strides and buffer.shape[axis] > 1]
    return strides == sorted(strides, reverse=True)


def _is_step(node: Node) -> bool:
    return isinstance(node, External) or (isinstance(node, Compound) and not node.is_in_kernel)


def has_stages(graph: Graph) -> bool:
    return any(map(_is_step, _nodes(graph)))


def calls_registered_kernels(graph: Graph) -> bool:
    pending = _nodes(graph)
    for node in pending:
        pending += [inner for body in node.subgraphs() for inner in walk(body.outputs)]
    return any(isinstance(node, External) and node.is_checked for node in pending)


def plan_for(unit: CompilationUnit) -> Plan:
    with limits.one_program():
        if not has_stages(unit.graph):
            return unit.host.plan(unit)
        return unit.host.device.plan_stages(unit, _in_stages)


def _in_stages(unit: CompilationUnit) -> Plan:
    try:
        return Stages(unit).plan()
    except Unsupported as lack:  # in a loop's step
        assert isinstance(unit.host, ForeignHost)
        return unit.host.fallback(unit, lack, plan_for)


def _packed(unit: CompilationUnit, node: External, static: Any, array: Any) -> Any:
    """What an external function returned, with the layout that later stages were planned for."""
    array = unit.host.adopt(unit.op, array)
    found = unit.host.describe(unit.op, array)
    if node.is_checked and (found.shape, found.dtype) != (node.shape, node.dtype):
        raise TypeError(
            f"{unit.op}: a kernel returned {found.dtype} of shape {found.shape}, "
            f"but it must return {node.dtype} of shape {node.shape}"
        )
    if not found.swapped and is_row_major(found):
        return array
    graph = Graph(None, [Output(Input(found.shape, found.dtype, 0))])
    copying = CompilationUnit(unit.op, unit.host, graph, graph.outputs[0], [found], packed=1)
    return unit.host.plan(copying)(static, None, False, array)


def _packing(unit: CompilationUnit, node: External, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, but it takes `static` first and its result is packed by rows."""
    is_checked, stays_packed = node.is_checked, False

    def run(static: Any, *arrays: Any) -> Any:
        nonlocal stays_packed
        result = function(*arrays)
        if stays_packed:
            return result
        packed = _packed(unit, node, static, result)
        stays_packed = not is_checked and packed is result  # a plan is for one layout, which gives the same again
        return packed

    return run


def _require_single(op: str, calls: Sequence[ExternalCall]) -> None:
    """No transform or pass should copy a call that has effects. If one has, that must not go unnoticed."""
    functions = [call.function for call in calls if call.has_effects]
    if len(set(functions)) < len(functions):
        raise TypeError(
            f"{op}: it would have to run one call of an external function twice; "
            "make that call outside the function that is transformed, and pass its result in"
        )


class Stages:
    def __init__(self, unit: CompilationUnit) -> None:
        self.unit, self._order, self.steps = unit, _nodes(unit.graph), steps_for(unit)
        inputs = self.steps.inputs
        self.layouts = dict(zip(inputs, unit.inputs, strict=True))  # by the number of the buffer
        self.numbers = {inputs[position] for position in unit.numbers}
        self.stored: dict[Node, int] = {
            x: inputs[x.position] for x in self._order if isinstance(x, Input) and x.position != OUT
        }
        self._costly = recomputing.worth_keeping(self._order, set(filter(_is_step, self._order)))
        self._widened: dict[Node, int] = {}  # costly values of a half type, which are kept in float32
        self._held = ChainMap(self.stored, self._widened)
        self._items: dict[Node, list[Item]] = {}
        for node in self._order:
            if type(node) is Item:
                self._items.setdefault(node.compound, []).append(node)
        self._calls = list(calls_in(self._order))
        _require_single(unit.op, self._calls)

    def plan(self) -> Plan:
        unit = self.unit
        for node in filter(_is_step, self._order):
            if isinstance(node, External):
                self._add_external(node)
            else:
                self._add_control(node)
        # A lazy result is checked only if it comes from the part that has the checks.
        results = {} if unit.out or (unit.graph.checks and unit.host.device.is_lazy) else self._finished_outputs()
        rest, heading = [output for output in unit.graph.outputs if output not in results], []
        if rest or unit.graph.checks:
            last, takes = self._part(rest, unit.graph.checks, unit.out)
            made = self.steps.run_plan(unit.host.plan(last), takes, len(rest), steps.OUT)
            results.update(zip(rest, made, strict=True))
        else:
            heading.append(f"backend: {unit.host.name}")
        return steps.StepPlan(self.steps, self.steps.assemble(unit.form, results), heading, self._context())

    def _context(self) -> steps.Context | None:
        """What the plan must run in, if a loop in it keeps logs."""
        if not self._calls:
            return None
        from opwright.ir import logs  # a program without external functions starts sooner without it

        return logs.kept if any(map(logs.is_begun_by, self._calls)) else None

    def _finished_outputs(self) -> dict[Output, int]:
        """Those for which a step has already made a suitable array."""
        found: dict[Output, int] = {}
        for output in self.unit.graph.outputs:
            buffer = self.stored.get(output.node)
            if buffer is None or output.into is not None or buffer in self.steps.inputs or buffer in found.values():
                continue
            if not output.read_only and _has_order(self.layouts[buffer], output.order):
                found[output] = buffer
        return found

    def _unstored(self, roots: Sequence[Node]) -> list[Node]:
        return walk(roots, lambda node: () if node in self.stored or node in self._widened else node.args)

    def _part(
        self, outputs: Sequence[Output], checks: Sequence[Check] = (), out: Buffer | None = None
    ) -> tuple[CompilationUnit, list[int]]:
        """The work that computes `outputs` from what is stored so far, and which buffers it takes."""
        unit, wanted = self.unit, nodes_of(outputs, checks)
        taken = [node for node in self._unstored(wanted) if node in self._held]
        # A part that writes to inputs takes them all, in their places, so that its plan sees whether any overlap.
        given = self.steps.inputs if any(output.into is not None for output in outputs) else ()
        places = {buffer: i for i, buffer in enumerate(dict.fromkeys([*given, *map(self._held.__getitem__, taken)]))}
        takes = list(places)
        inputs: dict[Node, Node] = {
            x: cast(Input(x.shape, self.layouts[self._held[x]].dtype, places[self._held[x]]), x.dtype) for x in taken
        }
        nodes = iter(simplify(wanted, inputs, keeps_rules=False))
        moved = [replace(output, node=next(nodes)) for output in outputs]
        graph = Graph(None, moved, [Check(next(nodes), next(nodes), c.error) for c in checks])
        layouts = [replace(self.layouts[buffer], role="input", position=i) for i, buffer in enumerate(takes)]
        numbers = frozenset(i for i, buffer in enumerate(takes) if buffer in self.numbers)
        return CompilationUnit(
            unit.op,
            unit.host,
            graph,
            Apply(None, moved),
            layouts,
            numbers,
            out,
            owns_written=unit.owns_written,
            may_fall_back=unit.may_fall_back,
        ), takes

    def _store(self, nodes: Sequence[Node], packed: bool, are_shared: bool = True) -> list[int]:
        """Add a plan that computes `nodes`, and also keeps the costly values that it meets on the way.

        If they `are_shared`, later plans read them too.
        """
        met = [found for found in self._unstored(nodes) if found not in self._held]
        extra = [kept for found in met for kept in ([found] if found in self._costly else self._items.get(found, ()))]
        halves = {cast(node, node.dtype.working): node for node in extra if node in self._costly and node.dtype.is_half}
        extra = [node for node in extra if not (node in self._costly and node.dtype.is_half)]
        gives = [*nodes, *[node for node in extra if not (are_shared and node in nodes)], *halves]
        part, takes = self._part([Output(node) for node in gives])
        part.packed = len(nodes) if packed else 0
        plan = part.host.plan(part)
        buffers = self.steps.run_plan(plan, takes, len(gives))
        for position, (node, buffer, layout) in enumerate(
            zip(gives, buffers, part.lowered.arrays.values(), strict=True)
        ):
            self.layouts[buffer] = row_major(layout) if isinstance(plan, FallbackPlan) else layout
            # A half type has been rounded, which other readers must not see.
            if node in halves:
                self._widened[halves[node]] = buffer
            elif not node.dtype.is_half and (are_shared or position >= len(nodes)):
                self.stored[node] = buffer
        return buffers[: len(nodes)]

    def _without_a_copy(self, node: Node) -> int | None:
        """Its buffer, if it is stored or if NumPy can give a stored array its shape."""
        source = node
        while source not in self.stored and keeps_order(source):
            source = source.args[0]
        buffer = self.stored.get(source)
        if buffer is None or source is node:
            return buffer
        layout = self.layouts[buffer]
        if self.unit.host is not NUMPY or buffer in self.numbers or not is_row_major(layout) or active.get():
            return None
        reshaped = self.steps.call(operator.methodcaller("reshape", node.shape), buffer)
        self.layouts[reshaped] = replace(row_major(Buffer(node.shape, node.dtype)), swapped=layout.swapped)
        return reshaped

    def buffers_of(self, nodes: Sequence[Node], packed: bool = False) -> list[int]:
        """Those that are not stored yet, or are not `packed` by rows if they must be, are computed now."""
        stored = {node: found for node in nodes if (found := self._without_a_copy(node)) is not None}
        buffers = {node: buffer for node, buffer in stored.items() if not packed or is_row_major(self.layouts[buffer])}
        if missing := [node for node in dict.fromkeys(nodes) if node not in buffers]:
            buffers.update(zip(missing, self._store(missing, packed), strict=True))
        return [buffers[node] for node in nodes]

    def new_buffers(self, nodes: Sequence[Node]) -> list[int]:
        """Arrays that are packed by rows, and that nothing else reads, so that a loop may write to them."""
        return self._store(nodes, True, are_shared=False)

    def _add_control(self, node: Node) -> None:
        from opwright.dispatch.control import add_control  # a program without loops starts sooner without it

        if active.get():  # the plan of a body is for one size
            raise UnboundSizeError
        buffers = add_control(self, node)
        for item in self._items[node]:
            self.stored[item] = buffers[item.position]
            self.layouts[buffers[item.position]] = row_major(Buffer(item.shape, item.dtype))

    def _add_external(self, node: External) -> None:
        registered = node.function if isinstance(node.function, RegisteredKernel) else None
        takes = self.buffers_of(node.args, registered is not None and registered.needs_packed)
        if registered:  # it gives a list, from which further external nodes pick
            name = f"the registered {registered.name}" if node.is_checked else registered.name
            result = self.steps.call(registered, *takes, explain=lambda code: f"call {name}")
        else:
            run = _packing(self.unit, node, node.function)
            result = self.steps.call(
                run, steps.STATIC, *takes, explain=lambda code: f"get {node.dtype}{list(node.shape)} from Python"
            )
        self.stored[node], self.layouts[result] = result, row_major(Buffer(node.shape, node.dtype))
