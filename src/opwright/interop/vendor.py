"""Plans for a device that is programmed only through its library's ops, such as an NPU or an XPU."""

from __future__ import annotations

from collections import Counter
from typing import Any

from opwright import dtypes
from opwright.backends.capabilities import Capabilities
from opwright.backends.vendor import tables
from opwright.backends.vendor.library import Library
from opwright.backends.vendor.program import Lack, Program
from opwright.backends.vendor.translate import Translation
from opwright.interop.foreign import FallbackPlan, ForeignHost, result_of
from opwright.interop.host import CompilationUnit, Plan

# A library's functions, and ours built from them, are held only to a few digits short of the type's.
_TOLERANCES = {"float16": 2, "bfloat16": 2, "float32": 512, "float64": 4096}


class VendorHost(ForeignHost):
    def use(self, library: Library) -> None:
        self.library, self.table = library, tables.TABLES.get(self.destination.backend, tables.OTHER)
        types = [dtype for dtype in dtypes.ALL if dtype in self.table.usual and library.dtype(dtype) is not None]
        self.capabilities = Capabilities(types, False, _TOLERANCES)

    def assign(self, out: Any, values: Any) -> None:
        out[...] = values

    def plan(self, unit: CompilationUnit) -> Plan:
        try:
            if unit.uses_complex:
                raise Lack("complex numbers")
            return _VendorPlan(unit, self)
        except Lack as lack:
            return FallbackPlan(unit, self, str(lack))


class _VendorPlan:
    def __init__(self, unit: CompilationUnit, host: VendorHost) -> None:
        self._unit, self._host = unit, host
        self._program = Program(host.library, host.table, len(unit.inputs) + 1)
        self._wanted = list(map(Translation(self._program, unit.numbers).result, unit.graph.computed))

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        unit, host = self._unit, self._host
        given = [*operands, *unit.captured, out]
        arrays = self._program.run(
            [host.detached(thing) if host.owns(thing) else thing for thing in given], self._wanted
        )
        results = arrays[: len(unit.graph.outputs)]
        if any(bool(host.library.module.any(bad)) for bad in arrays[len(results) :]):
            unit.raise_first(static, out, accumulate, *operands)
        if out is not None:
            host.assign(out, results[0])
        return result_of(unit, results if out is None else [out], operands)

    def explain(self, code: bool) -> str:
        names = self._program.names
        counted = ", ".join(f"{name} {count}" for name, count in Counter(names).items())
        return "\n".join([f"backend: {self._host.name}, by its library", f"calls: {counted}", *names * code])
