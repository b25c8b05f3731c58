"""What every host other than NumPy has in common, and the fallback to the CPU."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from opwright import dtypes, interop
from opwright.backends.capabilities import Capabilities
from opwright.compiler.nest import Buffer
from opwright.compiler.packing import row_major
from opwright.compiler.split import as_parts
from opwright.interop.host import CompilationUnit, Plan
from opwright.interop.numpy import NUMPY
from opwright.ir.external import Destination
from opwright.ir.graph import Apply, Graph, Output
from opwright.ir.node import Node
from opwright.ir.promotion import Promotion

# (which operands need a gradient, the operands, the results' cotangents or None) -> a gradient or None for each operand
Backward = Callable[[Sequence[bool], Sequence[Any], Sequence[Any]], Sequence[Any]]


class FallbackWarning(UserWarning):
    """A device lacks a kernel, so the work ran on the CPU."""


class ForeignHost:
    name: str
    promotion: Promotion
    destination: Destination
    capabilities = Capabilities()
    exchange: Any = None  # an `Exchange`, if generated code can look at the library's arrays
    function_exchange: Any = None  # a second one for users' functions, if they depend on more of its settings

    def owns(self, thing: Any) -> bool:
        module = interop.module_of(type(thing))
        return bool(module) and module.host_of(thing) is self

    def adopt(self, op: str, thing: Any) -> Any:
        """A captured NumPy array is copied to the device, as a list is."""
        if self.owns(thing):
            return thing
        if (other := interop.host_of(op, [thing])) is not NUMPY:
            raise interop.mixed(op, [self, other])
        array = NUMPY.adopt(op, thing)
        return self.from_numpy(array.astype(NUMPY.describe(op, array).dtype.numpy, "C"))

    def adopt_out(self, op: str, out: Any) -> Any:
        if not self.owns(out):
            raise TypeError(f"{op}: out must be an array on {self.name} here, but it is {type(out).__name__}")
        return self.adopt(op, out)

    def describe(self, op: str, array: Any) -> Buffer:
        raise NotImplementedError

    def address(self, array: Any) -> tuple[object, int]:
        raise NotImplementedError

    def plan(self, unit: CompilationUnit) -> Plan:
        raise NotImplementedError

    def to_numpy(self, array: Any) -> Any:
        raise NotImplementedError

    def from_numpy(self, array: Any) -> Any:
        """A new array from one that is packed by rows."""
        raise NotImplementedError

    def assign(self, out: Any, values: Any) -> None:
        """From an array of the same shape and type. It is moved as bits, which every device can do."""
        source, target = (self.describe("copy", array) for array in (values, out))
        source, target = (as_parts(buffer) if buffer.dtype.is_complex else buffer for buffer in (source, target))
        bits = dtypes.unsigned(source.dtype.bits)
        output = Output(Node("input", source.shape, bits, (), 0))
        unit = CompilationUnit("copy", self, Graph(None, [output]), output, [replace(source, dtype=bits)])
        unit.out = replace(target, dtype=bits, role="out")
        self.plan(unit)((), out, False, values)

    def synchronize(self) -> None:
        """Wait for the device."""

    def wrote(self, arrays: Sequence[Any], queue: Any) -> None:
        """Tell the library that a kernel writes to these."""

    def detached(self, array: Any) -> Any:
        """The same memory, apart from any autograd."""
        return array

    def needs_gradient(self, thing: Any) -> bool:
        return False

    def requires_gradient(self, thing: Any) -> bool:
        return False

    def settings(self) -> Hashable:
        return None

    def with_autograd(
        self,
        forward: Callable[..., Any],
        backward: Backward,
        is_array: Sequence[bool],
        spares: Sequence[int],
        until: Sequence[int],
    ) -> Any:
        """A function like `forward`, from operands to a tuple of arrays, that is one step of the library's autograd.

        It may keep the results at `spares`, to stand in for operands, until those at `until` can no longer change.
        """
        raise NotImplementedError


def result_of(unit: CompilationUnit, arrays: Sequence[Any], operands: Sequence[Any]) -> Any:
    return unit.graph.assembled(unit.form, arrays, operands)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message}, so it runs on the CPU (OPWRIGHT_FALLBACK=error forbids this)", FallbackWarning, 2)


def _announce_fallback(message: str, supported: str) -> None:
    policy = os.environ.get("OPWRIGHT_FALLBACK") or "warn"
    if policy not in ("warn", "error"):
        raise ValueError(f"OPWRIGHT_FALLBACK is {policy!r}; set it to 'warn' or 'error', or leave it unset")
    if policy == "error":
        raise TypeError(f"{message}, and OPWRIGHT_FALLBACK is 'error'; it supports {supported}")
    _warn_once(message)


class FallbackPlan:
    """Copies the operands to the CPU, and the results back. `lack` is what the device has no kernel for."""

    falls_back = True  # so its results are packed by rows, whatever the job says

    def __init__(self, unit: CompilationUnit, host: ForeignHost, lack: str) -> None:
        self._unit, self._host, self._supported = unit, host, ", ".join(map(str, host.capabilities.dtypes))
        self._message = f"{unit.op}: {host.name} has no kernel for {lack}"
        moved = replace(unit, host=NUMPY, form=Apply(None, unit.graph.outputs), captured=())
        moved.inputs, moved.out = [*map(row_major, unit.inputs)], unit.out and row_major(unit.out)
        self._plan = NUMPY.plan(moved)

    def _downloaded(self, thing: Any) -> Any:
        return self._host.to_numpy(thing).copy("C") if self._host.owns(thing) else thing

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        _announce_fallback(self._message, self._supported)
        given = map(self._downloaded, (*operands, *self._unit.captured))
        results = self._plan(static, self._downloaded(out), accumulate, *given)
        arrays = [self._host.from_numpy(array.copy("C")) for array in results]
        if out is not None:
            self._host.assign(out, arrays[0])
        return result_of(self._unit, arrays if out is None else [out], operands)

    def explain(self, code: bool) -> str:
        return f"{self._message}, so it falls back to the CPU\n{self._plan.explain(code)}"
