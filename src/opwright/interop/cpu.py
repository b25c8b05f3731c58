"""The CPU as the device of other libraries' arrays. Generated code takes them itself, or else NumPy's views of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opwright.backends.device import Device, new_arrays, result_of, steps_for, written_arrays
from opwright.backends.steps import OUT, StepPlan, Steps
from opwright.dtypes import DType
from opwright.interop.host import CompilationUnit, Plan, Planner
from opwright.interop.numpy import NUMPY
from opwright.ir.graph import Apply, Graph
from opwright.runtime.exchange import Exchange
from opwright.runtime.plan import CpuPlan

Viewer = Callable[[DType], Callable[[Any], Any]]  # for a type, a function that gives a NumPy array on an array's memory


def _captured_views(unit: CompilationUnit, viewer: Viewer) -> list[Any]:
    buffers = unit.inputs[len(unit.inputs) - len(unit.captured) :]
    return [viewer(buffer.dtype)(array) for buffer, array in zip(buffers, unit.captured, strict=True)]


def on_numpy(unit: CompilationUnit, graph: Graph, viewer: Viewer) -> CompilationUnit:
    """A unit for `graph` that takes NumPy's views of the operands, and gives a tuple."""
    captured = _captured_views(unit, viewer)
    return replace(unit, host=NUMPY, graph=graph, form=Apply(None, graph.outputs), captured=captured)


def run_on_views(unit: CompilationUnit, steps: Steps, viewer: Viewer, plan: Plan) -> Sequence[int]:
    """Add the steps that run a plan for `on_numpy`. The buffers of its results are returned."""
    operands = steps.inputs[: len(unit.inputs) - len(unit.captured)]
    views = [x if i in unit.numbers else steps.call(viewer(unit.inputs[i].dtype), x) for i, x in enumerate(operands)]
    out = steps.call(viewer(unit.out.dtype), OUT) if unit.out else None
    return steps.run_plan(plan, views, len(unit.graph.outputs), out)


class ExchangeCpu(Device[CompilationUnit]):
    """For a library whose tensors generated code can read and make. `wrote` is that of its `ArrayLibrary`."""

    backend, takes_symbolic_sizes, checks_writes = "cpu", True, True

    def __init__(self, exchange: Exchange, wrote: Callable[..., None]) -> None:
        self._exchange, self._wrote = exchange, functools.partial(wrote, None)

    def _written(self, result: Any, *arrays: Any) -> Any:
        self._wrote(*arrays)
        return result

    def plan(self, unit: CompilationUnit) -> Plan:
        written = [y for y in unit.graph.outputs if unit.out or y.into is not None]
        form = replace(unit, form=Apply(self._written, [unit.form, *written]) if written else unit.form).result_form
        captured = _captured_views(unit, self._exchange.viewer)
        return CpuPlan(unit.lowered, form, unit.raise_first, captured, None, self._exchange, unit.write_check)

    def plan_stages(self, unit: CompilationUnit, planner: Planner) -> Plan:
        """On the CPU, a registered kernel gets NumPy arrays whichever library the caller uses."""
        steps, viewer, wrapper = steps_for(unit), self._exchange.viewer, self._exchange.wrapper
        outputs = [replace(y, read_only=False) for y in unit.graph.outputs]  # only NumPy has read-only arrays
        plan = planner(on_numpy(unit, replace(unit.graph, outputs=outputs), viewer))
        arrays = run_on_views(unit, steps, viewer, plan)
        if written := written_arrays(unit, steps):
            steps.call(self._wrote, *written)
        new = [steps.call(wrapper(y.node.dtype), array) for y, array in new_arrays(unit, arrays)]
        return StepPlan(steps, result_of(unit, steps, new))
