"""What the rest of the package needs from an array library on a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from opwright.graph.promotion import Habit
from opwright.kernels.job import Job
from opwright.kernels.nest import Buffer


class Plan(Protocol):
    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any: ...

    def explain(self, code: bool) -> str: ...


class Host(Protocol):
    name: str
    habit: Habit

    def adopt(self, op: str, thing: Any) -> Any:
        """`thing` as a plain array of this host; the very same object if it is one."""

    def adopt_out(self, op: str, out: Any) -> Any:
        """As `adopt`, for an array that will be written."""

    def describe(self, op: str, array: Any) -> Buffer: ...

    def address(self, array: Any) -> tuple[object, int]:
        """The memory that an array is in, and where in it the first element is."""

    def plan(
        self, job: Job, form: Any, on_failure: Callable[..., Any], captured: Sequence[Any], flat_length: int | None
    ) -> Plan:
        """`captured` arrays are the job's last inputs; the plan keeps them, and calls do not pass them."""

    def to_numpy(self, array: Any) -> Any: ...
