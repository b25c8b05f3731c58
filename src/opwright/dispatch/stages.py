"""Runs a graph with external nodes as ordinary plans, with Python between them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opwright.compiler.nest import Buffer
from opwright.compiler.packing import is_row_major, row_major
from opwright.interop.host import CompilationUnit, Plan
from opwright.ir import shapes, sizes
from opwright.ir.context import Check
from opwright.ir.external import Call
from opwright.ir.graph import OUT, Apply, Graph, Output, assembled, nodes_of
from opwright.ir.node import Node, walk
from opwright.ir.simplify import simplify

# NumPy multiplies by a transposed view without copying it. The key says which operands are transposed.
_PRODUCTS: dict[tuple[bool, ...], Callable[..., Any]] = {
    (True, False): lambda a, b: a.mT @ b,
    (False, True): lambda a, b: a @ b.mT,
    (True, True): lambda a, b: a.mT @ b.mT,
}


class _Stage(NamedTuple):
    """Arrays are numbered: first the operands, and then what each stage gives. `run` takes `static` before them."""

    run: Callable[..., Sequence[Any]]
    takes: list[int]
    explain: Callable[[bool], str]


def _nodes(graph: Graph) -> list[Node]:
    return walk(nodes_of(graph.outputs, graph.checks))


def _is_transpose(node: Node) -> bool:
    """Whether it is a whole array with its last two axes swapped."""
    if node.op != "view" or len(node.args) > 1 or node.args[0].ndim != node.ndim:
        return False
    order = [*range(node.ndim - 2), node.ndim - 1, node.ndim - 2]
    swapped = shapes.transpose(node.args[0], order)
    return (node.shape, node.attr) == (swapped.shape, swapped.attr)


def _has_order(buffer: Buffer, order: Sequence[int] | None) -> bool:
    steps = [buffer.strides[axis] for axis in order or () if buffer.strides and buffer.shape[axis] > 1]
    return steps == sorted(steps, reverse=True)


def has_stages(graph: Graph) -> bool:
    return any(node.op == "external" for node in _nodes(graph))


def plan_for(unit: CompilationUnit) -> Plan:
    if not has_stages(unit.graph):
        return unit.host.plan(unit)
    # On the CPU, a registered kernel gets NumPy arrays whichever library the caller uses.
    host: Any = unit.host
    plan: Plan = host.plan_on_views(unit, _StagedPlan) if hasattr(host, "viewer") else _StagedPlan(unit)
    return plan


def _packed(unit: CompilationUnit, node: Node, static: Any, array: Any) -> Any:
    """What an external function returned, with the layout that later stages were planned for."""
    array = unit.host.adopt(unit.op, array)
    found = unit.host.describe(unit.op, array)
    if node.attr is not operator.matmul and (found.shape, found.dtype) != (node.shape, node.dtype):
        raise TypeError(
            f"{unit.op}: a kernel returned {found.dtype} of shape {found.shape}, "
            f"but it must return {node.dtype} of shape {node.shape}"
        )
    if not found.swapped and is_row_major(found):
        return array
    graph = Graph(None, [Output(Node("input", found.shape, found.dtype, (), 0))])
    copying = CompilationUnit(unit.op, unit.host, graph, graph.outputs[0], [found], packed=1)
    return unit.host.plan(copying)(static, None, False, array)


class _StagedPlan:
    def __init__(self, unit: CompilationUnit) -> None:
        self._unit, order = unit, _nodes(unit.graph)
        self._buffers = list(unit.inputs)
        self._slots = {node: node.attr for node in order if node.op == "input" and node.attr != OUT}
        self._stages: list[_Stage] = []
        costly = sizes.worth_keeping(order, {node for node in order if node.op == "external"})
        for node in order:
            if node.op == "external":
                self._add_external(node, costly)
        self._results: dict[Output, int] = {}  # those that a stage has already made
        for output in () if unit.out else unit.graph.outputs:
            slot = self._slots.get(output.node, -1)
            is_free = slot >= len(unit.inputs) and not output.read_only and slot not in self._results.values()
            if is_free and _has_order(self._buffers[slot], output.order):
                self._results[output] = slot
        self._rest = [output for output in unit.graph.outputs if output not in self._results]
        final, self._final_takes = self._part(self._rest, unit.graph.checks, unit.out)
        self._final = unit.host.plan(final)
        self._last_use = {slot: position for position, stage in enumerate(self._stages) for slot in stage.takes}
        for slot in (*range(len(unit.inputs)), *self._final_takes, *self._results.values()):
            self._last_use[slot] = len(self._stages)
        is_one_call = len(self._stages) == 1 and type(unit.form) is Output and not self._rest
        if is_one_call and not unit.graph.checks and not unit.captured:
            run, takes, _ = self._stages[0]
            self.direct = lambda static, out, accumulate, *operands: run(static, *[operands[slot] for slot in takes])[0]

    def _unstored(self, roots: Sequence[Node]) -> list[Node]:
        return walk(roots, lambda node: () if node in self._slots else node.args)

    def _part(
        self, outputs: Sequence[Output], checks: Sequence[Check] = (), out: Buffer | None = None
    ) -> tuple[CompilationUnit, list[int]]:
        """The work that computes `outputs` from what is stored so far, and which arrays it takes."""
        unit, wanted = self._unit, nodes_of(outputs, checks)
        taken = [node for node in self._unstored(wanted) if node in self._slots]
        slots = [self._slots[node] for node in taken]
        inputs = {node: Node("input", node.shape, node.dtype, (), i) for i, node in enumerate(taken)}
        nodes = iter(simplify(wanted, inputs))
        moved = [replace(output, node=next(nodes)) for output in outputs]
        graph = Graph(None, moved, [Check(next(nodes), next(nodes), c.error) for c in checks])
        buffers = [replace(self._buffers[slot], role="input", position=i) for i, slot in enumerate(slots)]
        numbers = frozenset(i for i, slot in enumerate(slots) if slot in unit.numbers)
        return CompilationUnit(unit.op, unit.host, graph, Apply(None, moved), buffers, numbers, out), slots

    def _add_external(self, node: Node, costly: set[Node]) -> None:
        reads_strides = node.attr is operator.matmul and self._unit.host.destination.backend == "cpu"
        flips = [reads_strides and arg not in self._slots and _is_transpose(arg) for arg in node.args]
        args = [arg.args[0] if is_flipped else arg for arg, is_flipped in zip(node.args, flips, strict=True)]
        slots = {arg: self._slots.get(arg) for arg in args}
        gives_list = isinstance(node.attr, Call)
        packs = gives_list and node.attr.needs_packed
        missing = [arg for arg, at in slots.items() if at is None or (packs and not is_row_major(self._buffers[at]))]
        if missing:
            extra = [found for found in self._unstored(missing) if found in costly and found not in self._slots]
            gives = list(dict.fromkeys([*missing, *extra]))
            part, takes = self._part([Output(given) for given in gives])
            part.packed = len(missing) * packs
            plan = part.host.plan(part)
            self._stages.append(_Stage(lambda static, *xs: plan(static, None, False, *xs), takes, plan.explain))
            for given, buffer in zip(gives, part.lowered.arrays.values(), strict=True):
                slots[given] = len(self._buffers)
                self._buffers.append(row_major(buffer) if hasattr(plan, "falls_back") else buffer)
                if not given.dtype.is_half:  # or it was rounded, which other readers must not see
                    self._slots[given] = len(self._buffers) - 1

        is_packed, function = gives_list, _PRODUCTS[tuple(flips)] if any(flips) else node.attr

        is_product = node.attr is operator.matmul

        def run(static: Any, *arrays: Any) -> list[Any]:
            nonlocal is_packed
            result = function(*arrays)
            if is_packed or (is_product and type(result) is np.ndarray and result.flags.c_contiguous):
                return [result]
            packed = _packed(self._unit, node, static, result)
            is_packed = packed is result and is_product  # a device's plan is for one layout, which gives the same again
            return [packed]

        line = (
            f"call the registered {node.attr.name}" if gives_list else f"get {node.dtype}{list(node.shape)} from Python"
        )
        self._stages.append(_Stage(run, [slots[arg] or 0 for arg in args], lambda code: line))
        self._slots[node] = len(self._buffers)
        self._buffers.append(row_major(Buffer(node.shape, node.dtype)))

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        arrays = [*operands, *self._unit.captured]
        for position, (run, takes, _) in enumerate(self._stages):
            arrays += run(static, *[arrays[slot] for slot in takes])
            for slot in takes:
                if self._last_use[slot] == position:
                    arrays[slot] = None
        rest = self._final(static, out, accumulate, *[arrays[slot] for slot in self._final_takes])
        results = {output: arrays[slot] for output, slot in self._results.items()}
        return assembled(self._unit.form, results | dict(zip(self._rest, rest, strict=True)), operands)

    def explain(self, code: bool) -> str:
        return "\n".join([*[stage.explain(code) for stage in self._stages], self._final.explain(code)])
