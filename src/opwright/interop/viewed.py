"""Other libraries' arrays in the CPU's memory. Generated code takes them itself, or else NumPy arrays that share it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opwright.dtypes import DType
from opwright.interop.foreign import ForeignHost, result_of
from opwright.interop.host import CompilationUnit, Plan
from opwright.interop.numpy import NUMPY
from opwright.ir.graph import Apply
from opwright.runtime.plan import CpuPlan


class ViewedHost(ForeignHost):
    def viewer(self, dtype: DType) -> Callable[[Any], Any]:
        """A function from an array of this type to a NumPy array on its memory."""
        return self.exchange.viewer(dtype)  # type: ignore[no-any-return]

    def wrapper(self, dtype: DType) -> Callable[[Any], Any]:
        """The other way round."""
        return self.exchange.wrapper(dtype)  # type: ignore[no-any-return]

    def from_numpy(self, array: Any) -> Any:
        return self.wrapper(NUMPY.describe("to_device", array).dtype)(array)

    def plan(self, unit: CompilationUnit) -> Plan:
        form = Apply(self._written, [unit.form, *unit.graph.outputs]) if unit.out else unit.form
        return CpuPlan(unit.lowered, form, unit.raise_first, views_for(unit, self)[1], None, self.exchange)

    def _written(self, result: Any, out: Any) -> Any:
        self.wrote((out,), None)
        return result

    def plan_on_views(self, unit: CompilationUnit, planner: Callable[[CompilationUnit], Plan]) -> Plan:
        return _ViewedPlan(unit, self, planner)


def views_for(unit: CompilationUnit, host: ViewedHost) -> tuple[list[Any], list[Any]]:
    """A viewer for each operand that is an array, and the views of the captured arrays."""
    viewers = [None if buffer.position in unit.numbers else host.viewer(buffer.dtype) for buffer in unit.inputs]
    given = len(viewers) - len(unit.captured)
    return viewers[:given], [view(array) for view, array in zip(viewers[given:], unit.captured, strict=True) if view]


class _ViewedPlan:
    def __init__(self, unit: CompilationUnit, host: ViewedHost, planner: Callable[[CompilationUnit], Plan]) -> None:
        self._unit, self._host, (self._viewers, captured) = unit, host, views_for(unit, host)
        outputs = [replace(y, read_only=False) for y in unit.graph.outputs]  # only NumPy has read-only arrays
        graph, form = replace(unit.graph, outputs=outputs), Apply(None, outputs)
        self._plan = planner(replace(unit, host=NUMPY, graph=graph, form=form, captured=captured))
        self._wrappers, self.explain = [host.wrapper(output.node.dtype) for output in outputs], self._plan.explain

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        unit, host = self._unit, self._host
        views = [view(operand) if view else operand for view, operand in zip(self._viewers, operands, strict=True)]
        arrays = self._plan(static, unit.out and host.viewer(unit.out.dtype)(out), accumulate, *views)
        if out is None:
            return result_of(unit, [wrap(array) for wrap, array in zip(self._wrappers, arrays, strict=True)], operands)
        host.wrote([out], None)
        return result_of(unit, [out], operands)
