"""Other libraries' arrays in the CPU's memory, which run as NumPy arrays that share it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from opwright.graph.recording import Apply, Output
from opwright.hosts.foreign import ForeignHost, result_of
from opwright.hosts.host import Plan, Work
from opwright.hosts.numpy import NUMPY
from opwright.kernels.nest import Buffer


class ViewedHost(ForeignHost):
    """`to_numpy` and `from_numpy` copy nothing."""

    def describe(self, op: str, array: Any) -> Buffer:
        return NUMPY.describe(op, self.to_numpy(array))

    def address(self, array: Any) -> tuple[object, int]:
        return NUMPY.address(self.to_numpy(array))

    def plan(self, work: Work) -> Plan:
        return _ViewedPlan(work, self)


class _ViewedPlan:
    def __init__(self, work: Work, host: ViewedHost) -> None:
        self._work, self._host = work, host
        outputs = [Output(output.node) for output in work.recording.outputs]  # no other library has read-only arrays
        recording, captured = replace(work.recording, outputs=outputs), [*map(host.to_numpy, work.captured)]
        viewed = replace(work, host=NUMPY, recording=recording, form=Apply(None, outputs), captured=captured)
        self._plan = NUMPY.plan(viewed)
        self._is_array = [position not in work.numbers for position in range(len(work.inputs))]

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        host, work = self._host, self._work
        given = [
            host.to_numpy(o) if flag and o is not None else o for o, flag in zip(operands, self._is_array, strict=False)
        ]
        if out is not None:
            self._plan(static, host.to_numpy(out), accumulate, *given)
            host.wrote([out], None)
            return result_of(work, [out], operands)
        results = self._plan(static, None, False, *given)
        if type(work.form) is Output:
            return host.from_numpy(results[0])
        return result_of(work, [*map(host.from_numpy, results)], operands)

    def explain(self, code: bool) -> str:
        return self._plan.explain(code)
