"""NumPy arrays, and whatever NumPy reads as one, and the CPU that runs their plans."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from opwright import dtypes
from opwright.backends.device import Device, Place
from opwright.interop.host import CompilationUnit, Host, Plan
from opwright.interop.library import ArrayLibrary
from opwright.ir.nest import Buffer
from opwright.ir.shapes import MAX_RANK
from opwright.runtime.plan import CpuPlan

_HARMLESS = {
    "__new__",
    "__doc__",
    "__module__",
    "__repr__",
    "__str__",
    "__array_finalize__",
}  # for a subclass to define


def _holds(thing: Any, kind: type, depth: int) -> bool:
    if isinstance(thing, list | tuple) and depth and not set(map(type, thing)) <= {bool, int, float}:
        return any(_holds(item, kind, depth - 1) for item in thing)
    return isinstance(thing, kind)


class NumPyArrays(ArrayLibrary):
    name = "cpu (NumPy)"

    def adopt(self, op: str, thing: Any) -> Any:
        if type(thing) is np.ndarray:
            return thing
        masks = sys.modules.get("numpy.ma")  # slow to import; if it is not loaded, nothing is masked
        if masks and _holds(thing, masks.MaskedArray, MAX_RANK):
            raise TypeError(f"{op}: a masked array would lose its mask; pass x.filled(value) or x.compressed()")
        try:
            return np.asarray(thing)
        except ValueError as error:
            raise ValueError(f"{op}: this {type(thing).__name__} cannot be read as an array: {error}") from None

    def adopt_out(self, op: str, out: Any) -> Any:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"{op}: out must be a NumPy array here, but it is {type(out).__name__}")
        if not out.flags.writeable:
            raise ValueError(f"{op}: out is read-only; pass a writeable array")
        return self.adopt(op, out)

    def is_writeable(self, array: Any) -> bool:
        return bool(array.flags.writeable)

    def describe(self, op: str, array: Any) -> Buffer:
        return Buffer(
            array.shape, dtypes.parse(op, array.dtype), array.strides, "input", swapped=not array.dtype.isnative
        )

    def address(self, array: Any) -> Place:
        return None, array.ctypes.data

    def to_numpy(self, array: Any) -> Any:
        return array

    def from_numpy(self, array: Any) -> Any:
        return array


class Cpu(Device[CompilationUnit]):
    backend, takes_symbolic_sizes, repeats_plans = "cpu", True, True

    def plan(self, unit: CompilationUnit) -> Plan:
        return CpuPlan(
            unit.lowered,
            unit.result_form,
            unit.raise_first,
            unit.captured,
            unit.flat_length,
            None,
            unit.write_check,
            unit.repetition,
        )


NUMPY = Host(NumPyArrays(), Cpu())


def is_plain(kind: type) -> bool:
    """Whether the type's operators and methods are those of an ordinary array or scalar."""
    overridden = {name for base in kind.__mro__ if base not in np.ndarray.__mro__ for name in vars(base)}
    return issubclass(kind, np.generic | np.memmap) or overridden & vars(np.ndarray).keys() <= _HARMLESS


def host_of(thing: Any) -> Host | None:
    return NUMPY if isinstance(thing, np.ndarray) and thing.ndim else None
