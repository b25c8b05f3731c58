"""Where a call runs: an array library together with a device. Also what is handed to them to be planned."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np

from opwright.backends.device import Device, Repetition
from opwright.backends.steps import Plan, directly
from opwright.compiler.pipeline import Lowered, to_nests
from opwright.interop.library import ArrayLibrary
from opwright.interop.overlap import WriteCheck
from opwright.ir.external import Destination
from opwright.ir.graph import Apply, Graph, Operand, Output, with_outputs
from opwright.ir.nest import Buffer
from opwright.ir.node import walk

__all__ = ["CompilationUnit", "Host", "Plan", "Planner", "directly"]

Planner: TypeAlias = Callable[["CompilationUnit"], Plan]


class Host:
    """The library's methods are also the host's own, so that a call pays nothing to reach them."""

    def __init__(self, library: ArrayLibrary, device: Device[Any]) -> None:
        self.library, self.device, self.capabilities = library, device, device.capabilities
        self.destination = Destination(
            device.backend, library.has_matmul, library.dialect, device.has_recurrences, device.is_lazy
        )
        self.name, self.promotion, self.settings = library.name, library.promotion, library.settings
        self.exchange, self.function_exchange = library.exchange, library.function_exchange
        self.adopt, self.adopt_out, self.to_numpy = library.adopt, library.adopt_out, library.to_numpy
        self.describe = self._describe_aligned if device.needs_alignment else library.describe
        self.needs_gradient, self.requires_gradient = library.needs_gradient, library.requires_gradient
        self.address, self.with_autograd = library.address, library.with_autograd

    def _describe_aligned(self, op: str, array: Any) -> Buffer:
        buffer = self.library.describe(op, array)
        first = self.address(self.library.unwrapped(array))[1]
        steps = [stride for stride, extent in zip(buffer.strides or (), buffer.shape, strict=True) if extent > 1]
        if buffer.swapped or any(distance % buffer.dtype.itemsize for distance in (first, *steps)):
            raise ValueError(f"{op}: a GPU cannot read unaligned or byte-swapped {buffer.dtype}; copy the array first")
        return buffer

    def plan(self, unit: CompilationUnit) -> Plan:
        """For a graph without external nodes."""
        return self.device.plan(unit)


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
    owns_written: bool = False  # whether the inputs that it writes to are known to be writeable and to overlap no other
    repetition: Repetition | None = None
    may_fall_back: bool = True  # to the CPU; a loop's step must not do so alone, or each would copy whole arrays

    @functools.cached_property
    def lowered(self) -> Lowered:
        return to_nests(self.graph, self.inputs, self.out, self.whole, self.packed)

    @property
    def result_form(self) -> Any:
        """`form`, with each output that is written into an input replaced by that operand or captured array."""
        if not self.graph.written:
            return self.form
        given = [*map(Operand, range(len(self.inputs) - len(self.captured))), *self.captured]
        return with_outputs(self.form, {y: given[y.into] for y in self.graph.outputs if y.into is not None})

    @property
    def write_check(self) -> WriteCheck | None:
        """What each call has to pass first, if anything."""
        return WriteCheck(self) if self.graph.written and not self.owns_written else None

    def with_outputs(self, new: Mapping[Output, Output]) -> CompilationUnit:
        graph = replace(self.graph, outputs=[new.get(y, y) for y in self.graph.outputs])
        return replace(self, graph=graph, form=with_outputs(self.form, new)) if new else self

    def without_writes(self) -> CompilationUnit:
        """The unit with new arrays for all its outputs."""
        return self.with_outputs({y: replace(y, into=None) for y in self.graph.outputs if y.into is not None})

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
