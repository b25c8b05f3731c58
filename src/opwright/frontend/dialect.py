"""What tracing needs from an array library."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from opwright.frontend.numbers import SHORT, TracedList, given_value, is_differentiated, number_for
from opwright.ir import context, numbers
from opwright.ir.differentiate import original
from opwright.ir.kinds import Input
from opwright.ir.node import Node
from opwright.ir.traced import Variable


def can_be_given(node: Node) -> bool:
    """Whether it stands for a number, a NumPy scalar or a short list, whose real value would lose no derivative."""
    source = original(node)
    was_converted = isinstance(source, Input) and source in context.current().kinds and node.size <= SHORT
    return bool(node.formula or was_converted) and numbers.are_known([node]) and not is_differentiated(node)


class Dialect:
    """There is one for each trace. Calling it makes the traced value for a variable."""

    def __init__(self) -> None:
        self.trace = context.current()
        self.can_retry: Callable[[], bool] = bool  # whether the function could be run again, were it to fail now
        self.wants_real_arrays = False  # from `np.zeros` and its kin, in a second attempt
        self.has_deferred = False  # whether it has traced an array that the function may need as a real one
        self.has_other_orders = False  # whether one of NumPy's arrays may have its axes in memory out of order

    def __call__(self, variable: Variable) -> Any:
        node = variable.latest
        source, trace = original(node), self.trace
        kind = trace.kinds.get(source) if variable.is_argument else None
        if trace.gives_values and can_be_given(node) and (kind or node.formula):
            return given_value(source, kind) if kind and node.number is None else numbers.value_of(node)
        if node.number is not None:
            return number_for(node)
        if isinstance(kind, tuple) and isinstance(source, Input):
            return TracedList(variable, kind, operator.itemgetter(source.position))
        return self.array(variable, kind)

    def array(self, variable: Variable, scalar_type: type | None) -> Any:
        """`scalar_type` is given for an argument that was one of NumPy's scalars."""
        raise NotImplementedError

    def memory_order(self, result: Node) -> tuple[int, ...] | None:
        """Of a result's axes, outermost first, if the library's callers can rely on one."""
        return None

    def may_need_real_arrays(self, error: Exception) -> bool:
        """Whether the function may succeed on another attempt, in which the arrays that it makes are real ones."""
        return self.has_deferred

    def differentiating_through(self, arrays: Sequence[Any]) -> AbstractContextManager[Any]:
        """Inside it, what is computed from these real arrays is traced if the library's autograd would record it."""
        return contextlib.nullcontext()

    def traced(self, array: Any) -> bool:
        """Gives a concrete array that the function has made a `variable`, under all its names. False if it cannot."""
        return False

    def running(self, differentiates: bool) -> AbstractContextManager[Any]:
        """Entered while a user's function runs. If it `differentiates`, the library's gradients must be on."""
        return contextlib.nullcontext()
