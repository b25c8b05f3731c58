"""What every library and every host other than NumPy's has in common, and the fallback to the CPU."""

from __future__ import annotations

import functools
import os
import warnings
from dataclasses import replace
from typing import Any, TypeGuard

from opwright import dtypes, interop
from opwright.backends.device import Unsupported, assigned, converted_inputs, result_of, steps_for
from opwright.backends.steps import StepPlan
from opwright.compiler.packing import row_major
from opwright.compiler.split import as_parts
from opwright.interop.host import CompilationUnit, Host, Plan, Planner
from opwright.interop.library import ArrayLibrary
from opwright.interop.numpy import NUMPY
from opwright.interop.overlap import CheckedPlan
from opwright.ir import context
from opwright.ir.context import Check
from opwright.ir.graph import Apply, Graph, Output, nodes_of
from opwright.ir.kinds import Input, Scatter
from opwright.ir.node import Node, walk
from opwright.ir.simplify import expanded


class FallbackWarning(UserWarning):
    """A device lacks a kernel, so the work ran on the CPU."""


class ForeignLibrary(ArrayLibrary):
    def owns(self, thing: Any) -> bool:
        module = interop.module_of(type(thing))
        host = module and module.host_of(thing)
        return bool(host) and host.library is self

    def adopt(self, op: str, thing: Any) -> Any:
        """A captured NumPy array is copied to the device, as a list is."""
        if self.owns(thing):
            return thing
        if (other := interop.host_of(op, [thing])) is not NUMPY:
            raise interop.mixed(op, [self.name, other.name])
        array = NUMPY.adopt(op, thing)
        return self.from_numpy(array.astype(NUMPY.describe(op, array).dtype.numpy, "C"))

    def adopt_out(self, op: str, out: Any) -> Any:
        if not self.owns(out):
            raise TypeError(f"{op}: out must be an array on {self.name} here, but it is {type(out).__name__}")
        return self.adopt(op, out)


class ForeignHost(Host):
    def plan(self, unit: CompilationUnit) -> Plan:
        unit = unit if self.library.has_writes else unit.without_writes()
        check = None if self.device.checks_writes else unit.write_check
        try:
            plan = self.device.plan(self._with_gathers(unit))
        except Unsupported as error:
            return self.fallback(unit, error, NUMPY.plan)
        return CheckedPlan(check, plan) if check else plan

    def fallback(self, unit: CompilationUnit, lack: Unsupported, planner: Planner) -> Plan:
        """`planner` plans the unit once it has been moved to the CPU."""
        if not unit.may_fall_back:
            raise lack
        plan, check = FallbackPlan(unit, self, str(lack), planner), unit.write_check
        return CheckedPlan(check, plan) if check else plan

    def _with_gathers(self, unit: CompilationUnit) -> CompilationUnit:
        """With a gather for each write that the device has no kernel for."""

        def is_missing(node: Node) -> TypeGuard[Scatter]:
            return isinstance(node, Scatter) and node.combine == "set" and not self.device.can_set(node)

        outputs, checks = unit.graph.outputs, unit.graph.checks
        roots = nodes_of(outputs, checks)
        if not any(map(is_missing, walk(roots))):
            return unit
        with context.building():
            new = iter(expanded(roots, lambda node: node.as_gather() if is_missing(node) else None))
        unit = unit.with_outputs({output: replace(output, node=next(new)) for output in outputs})
        return replace(unit, graph=replace(unit.graph, checks=[Check(next(new), next(new), c.error) for c in checks]))

    def assign(self, out: Any, values: Any) -> None:
        """From an array of the same shape and type. A plan moves it as bits, whatever types the device lacks."""
        if self.device.assign:
            self.device.assign(out, values)
            return
        source, target = (self.describe("copy", array) for array in (values, out))
        source, target = (as_parts(buffer) if buffer.dtype.is_complex else buffer for buffer in (source, target))
        bits = dtypes.unsigned(source.dtype.bits)
        output = Output(Input(source.shape, bits, 0))
        unit = CompilationUnit("copy", self, Graph(None, [output]), output, [replace(source, dtype=bits)])
        unit.out = replace(target, dtype=bits, role="out")
        self.plan(unit)((), out, False, values)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message}, so it runs on the CPU (OPWRIGHT_FALLBACK=error forbids this)", FallbackWarning, 2)


def announce_fallback(message: str, supported: str) -> None:
    policy = os.environ.get("OPWRIGHT_FALLBACK") or "warn"
    if policy not in ("warn", "error"):
        raise ValueError(f"OPWRIGHT_FALLBACK is {policy!r}; set it to 'warn' or 'error', or leave it unset")
    if policy == "error":
        raise TypeError(f"{message}, and OPWRIGHT_FALLBACK is 'error'; it supports {supported}")
    _warn_once(message)


class FallbackPlan(StepPlan):
    """Copies the operands to the CPU, and the results back, packed by rows. The device has no kernel for `lack`."""

    def __init__(self, unit: CompilationUnit, host: ForeignHost, lack: str, planner: Planner) -> None:
        steps, library = steps_for(unit), host.library
        message, supported = f"{unit.op}: {host.name} has no kernel for {lack}", map(str, host.capabilities.dtypes)
        steps.call(functools.partial(announce_fallback, message, ", ".join(supported)))
        inputs, out = converted_inputs(unit, steps, lambda array: library.to_numpy(array).copy("C"))
        moved = replace(unit, host=NUMPY, form=Apply(None, unit.graph.outputs), captured=())
        moved.inputs, moved.out = [*map(row_major, unit.inputs)], unit.out and row_major(unit.out)
        results = steps.run_plan(planner(moved), inputs, len(unit.graph.outputs), out)
        arrays = [steps.call(lambda array: library.from_numpy(array.copy("C")), result) for result in results]
        new = assigned(unit, steps, arrays, host.assign)
        super().__init__(steps, result_of(unit, steps, new), [f"{message}, so it falls back to the CPU"])
