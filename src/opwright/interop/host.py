"""What the rest of the package needs from an array library on a device, and what it hands over."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol

import numpy as np

from opwright.backends.capabilities import Capabilities
from opwright.compiler.nest import Buffer
from opwright.compiler.pipeline import Lowered, lower_graph
from opwright.compiler.split import split_complex
from opwright.compiler.unread import without_unread
from opwright.ir.external import Destination
from opwright.ir.graph import Apply, Graph, Output
from opwright.ir.node import walk
from opwright.ir.promotion import Promotion


class Plan(Protocol):
    """`static` is opaque to a plan, which passes it unchanged to each plan that it runs."""

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any: ...

    def explain(self, code: bool) -> str: ...


def directly(plan: Plan) -> Callable[..., Any]:
    """Some plans have the same call with less Python in it."""
    return getattr(plan, "direct", plan)


class Host(Protocol):
    name: str
    promotion: Promotion
    destination: Destination
    capabilities: Capabilities

    def adopt(self, op: str, thing: Any) -> Any:
        """`thing` as a plain array of this host; the very same object if it is one."""

    def adopt_out(self, op: str, out: Any) -> Any:
        """As `adopt`, for an array that will be written."""

    def describe(self, op: str, array: Any) -> Buffer: ...

    def address(self, array: Any) -> tuple[object, int]:
        """The memory that an array is in, and where in it the first element is."""

    def plan(self, unit: CompilationUnit) -> Plan: ...

    def to_numpy(self, array: Any) -> Any: ...

    def needs_gradient(self, thing: Any) -> bool:
        """Whether the library's autograd must see a call with this operand."""

    def requires_gradient(self, thing: Any) -> bool:
        """Whether an operand is marked as wanting a gradient, whether or not gradients are on."""

    def settings(self) -> Hashable:
        """The library's global settings that change what a user's function does."""


@dataclass(eq=False)
class CompilationUnit:
    """A recorded call, to be planned."""

    op: str
    host: Host
    graph: Graph
    form: Any
    inputs: Sequence[Buffer]
    numbers: frozenset[int] = frozenset()  # the inputs that arrive as Python numbers or as None
    out: Buffer | None = None
    captured: Sequence[Any] = ()  # the last inputs; the plan keeps them, and calls do not pass them
    whole: bool = False  # whether it must be one nest, as work in place must
    flat_length: int | None = None
    packed: int = 0  # how many of the first results must be packed by rows

    @functools.cached_property
    def lowered(self) -> Lowered:
        lowered = lower_graph(self.graph, self.inputs, self.out, self.whole)
        for buffer in list(lowered.arrays.values())[: self.packed]:
            buffer.lay_out()
        return lowered._replace(nests=list(map(without_unread, split_complex(lowered.nests))))

    @property
    def uses_complex(self) -> bool:
        return any(node.dtype.is_complex for node in walk(self.graph.computed))

    def raise_first(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> NoReturn:
        """A kernel reports only that a check failed, so compute each check's arrays to say where."""
        for check in self.graph.checks:
            outputs = [Output(check.bad), Output(check.values)]
            graph = Graph(None, outputs)
            unit = replace(self, graph=graph, form=Apply(None, outputs), out=None)
            bad, values = map(self.host.to_numpy, self.host.plan(unit)(static, None, False, *operands))
            if bad.any():
                position = tuple(map(int, np.unravel_index(bad.argmax(), bad.shape)))
                raise check.error(position, np.broadcast_to(values, bad.shape)[position].item())
        raise IndexError("an index was out of range, and another thread has changed it since")
