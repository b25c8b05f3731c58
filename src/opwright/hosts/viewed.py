"""Other libraries' arrays in the CPU's memory. Generated code takes them itself, or else NumPy arrays that share it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opwright.dtypes import DType
from opwright.graph.recording import Apply
from opwright.hosts.foreign import ForeignHost, result_of
from opwright.hosts.host import Plan, Work
from opwright.hosts.numpy import NUMPY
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

    def plan(self, work: Work) -> Plan:
        form = Apply(self._written, [work.form, *work.recording.outputs]) if work.out else work.form
        return CpuPlan(work.job, form, work.raise_first, views_for(work, self)[1], None, self.exchange)

    def _written(self, result: Any, out: Any) -> Any:
        self.wrote((out,), None)
        return result

    def plan_on_views(self, work: Work, planner: Callable[[Work], Plan]) -> Plan:
        return _ViewedPlan(work, self, planner)


def views_for(work: Work, host: ViewedHost) -> tuple[list[Any], list[Any]]:
    """A viewer for each operand that is an array, and the views of the captured arrays."""
    viewers = [None if buffer.position in work.numbers else host.viewer(buffer.dtype) for buffer in work.inputs]
    given = len(viewers) - len(work.captured)
    return viewers[:given], [view(array) for view, array in zip(viewers[given:], work.captured, strict=True) if view]


class _ViewedPlan:
    def __init__(self, work: Work, host: ViewedHost, planner: Callable[[Work], Plan]) -> None:
        self._work, self._host, (self._viewers, captured) = work, host, views_for(work, host)
        outputs = [replace(y, read_only=False) for y in work.recording.outputs]  # only NumPy has read-only arrays
        recording, form = replace(work.recording, outputs=outputs), Apply(None, outputs)
        self._plan = planner(replace(work, host=NUMPY, recording=recording, form=form, captured=captured))
        self._wrappers, self.explain = [host.wrapper(output.node.dtype) for output in outputs], self._plan.explain

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        work, host = self._work, self._host
        views = [view(operand) if view else operand for view, operand in zip(self._viewers, operands, strict=True)]
        arrays = self._plan(static, work.out and host.viewer(work.out.dtype)(out), accumulate, *views)
        if out is None:
            return result_of(work, [wrap(array) for wrap, array in zip(self._wrappers, arrays, strict=True)], operands)
        host.wrote([out], None)
        return result_of(work, [out], operands)
