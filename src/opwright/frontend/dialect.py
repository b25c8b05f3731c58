"""What tracing needs from an array library."""

from __future__ import annotations

import contextlib
import operator
from contextlib import AbstractContextManager
from typing import Any

from opwright.frontend.numbers import TracedList, number_for
from opwright.graph import context
from opwright.graph.differentiate import original
from opwright.graph.node import Node
from opwright.graph.traced import Variable


class Dialect:
    """There is one for each trace. Calling it makes the traced value for a variable."""

    def __init__(self) -> None:
        self.trace = context.current()

    def __call__(self, variable: Variable) -> Any:
        node = variable.latest
        if node.number is not None:
            return number_for(node)
        kind = self.trace.kinds.get(original(node)) if variable.is_argument else None
        if isinstance(kind, tuple):
            return TracedList(variable, kind, operator.itemgetter(original(node).attr))
        return self.array(variable, kind)

    def array(self, variable: Variable, scalar_type: type | None) -> Any:
        """`scalar_type` is given for an argument that was one of NumPy's scalars."""
        raise NotImplementedError

    def memory_order(self, result: Node) -> tuple[int, ...] | None:
        """Of a result's axes, outermost first, if the library's callers can rely on one."""
        return None

    def running(self, differentiates: bool) -> AbstractContextManager[Any]:
        """Entered while a user's function runs. If it `differentiates`, the library's gradients must be on."""
        return contextlib.nullcontext()
