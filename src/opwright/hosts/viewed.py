"""Other libraries' arrays in the CPU's memory, which run as NumPy arrays that share it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opwright.dtypes import DType
from opwright.graph.recording import Apply, Output
from opwright.hosts.foreign import ForeignHost, result_of
from opwright.hosts.host import Plan, Work
from opwright.hosts.numpy import NUMPY
from opwright.runtime.native import runtime
from opwright.runtime.plan import CpuPlan


class ViewedHost(ForeignHost):
    def viewer(self, dtype: DType) -> Callable[[Any], Any]:
        """A function from an array of this type to a NumPy array on its memory."""
        raise NotImplementedError

    def wrapper(self, dtype: DType) -> Callable[[Any], Any]:
        """The other way round."""
        raise NotImplementedError

    def from_numpy(self, array: Any) -> Any:
        return self.wrapper(NUMPY.describe("to_device", array).dtype)(array)

    def plan(self, work: Work, planner: Callable[[Work], Plan] = NUMPY.plan) -> Plan:
        return _ViewedPlan(work, self, planner)


def _unchanged(thing: Any) -> Any:
    return thing


class _ViewedPlan:
    def __init__(self, work: Work, host: ViewedHost, planner: Callable[[Work], Plan]) -> None:
        self._work, self._host = work, host
        self._views = [_unchanged if b.position in work.numbers else host.viewer(b.dtype) for b in work.inputs]
        outputs = [Output(output.node) for output in work.recording.outputs]  # no other library has read-only arrays
        self._wraps = [host.wrapper(output.node.dtype) for output in outputs]
        self._is_single = type(work.form) is Output
        captured = [*map(operator.call, self._views[len(work.inputs) - len(work.captured) :], work.captured)]
        form = outputs[0] if self._is_single else Apply(None, outputs)
        plan = planner(
            replace(work, host=NUMPY, recording=replace(work.recording, outputs=outputs), form=form, captured=captured)
        )
        self._run = functools.partial(runtime().run, plan.holder(b"")) if isinstance(plan, CpuPlan) else plan
        self.explain = plan.explain

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        views = map(operator.call, self._views, operands)
        if out is not None:
            assert self._work.out is not None
            self._run(static, self._host.viewer(self._work.out.dtype)(out), accumulate, *views)
            self._host.wrote([out], None)
            return result_of(self._work, [out], operands)
        if self._is_single:
            return self._wraps[0](self._run(static, None, False, *views))
        arrays = [*map(operator.call, self._wraps, self._run(static, None, False, *views))]
        form = self._work.form
        is_tuple = type(form) is Apply and form.function is None and form.items is self._work.recording.outputs
        return tuple(arrays) if is_tuple else result_of(self._work, arrays, operands)
