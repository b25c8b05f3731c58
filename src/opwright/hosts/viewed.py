"""Other libraries' arrays in the CPU's memory, which run as NumPy arrays that share it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opwright.dtypes import DType
from opwright.graph.recording import Apply, Output
from opwright.hosts.foreign import ForeignHost, result_of
from opwright.hosts.host import Plan, Work
from opwright.hosts.numpy import NUMPY
from opwright.runtime.exchange import converting
from opwright.runtime.native import runtime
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

    def plan(self, work: Work, planner: Callable[[Work], Plan] = NUMPY.plan) -> Plan:
        return _ViewedPlan(work, self, planner)


def _wrap_each(wraps: Sequence[Callable[[Any], Any]], arrays: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(operator.call, wraps, arrays))


class _ViewedPlan:
    """`direct` is the same call without any Python, where the form of the result allows that."""

    def __init__(self, work: Work, host: ViewedHost, planner: Callable[[Work], Plan]) -> None:
        self._work, self._host = work, host
        views = [None if buffer.position in work.numbers else host.viewer(buffer.dtype) for buffer in work.inputs]
        given = len(views) - len(work.captured)
        captured = [view(array) for view, array in zip(views[given:], work.captured, strict=True) if view]
        outputs = [Output(output.node) for output in work.recording.outputs]  # no other library has read-only arrays
        recording, is_single = replace(work.recording, outputs=outputs), type(work.form) is Output
        form = outputs[0] if is_single else Apply(None, outputs)
        plan = planner(replace(work, host=NUMPY, recording=recording, form=form, captured=captured))
        run = functools.partial(runtime().run, plan.holder(b"")) if isinstance(plan, CpuPlan) else plan
        wraps = [host.wrapper(output.node.dtype) for output in outputs]
        finish = type if work.out else wraps[0] if is_single else functools.partial(_wrap_each, wraps)
        self._run = converting(run, finish, [None, work.out and host.viewer(work.out.dtype), None, *views[:given]])
        is_tuple = work.form == Apply(None, work.recording.outputs)
        self.direct, self.explain = self._run if (is_single or is_tuple) and not work.out else None, plan.explain

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        result = self._run(static, out, accumulate, *operands)
        if out is None:
            return result if self.direct else result_of(self._work, result, operands)
        self._host.wrote([out], None)
        return result_of(self._work, [out], operands)
