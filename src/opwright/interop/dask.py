"""Dask arrays, on which every op stays lazy."""

from __future__ import annotations

import math
from typing import Any

import dask.array as da

from opwright import dtypes
from opwright.blocks.lazy import Lazy
from opwright.compiler.nest import Buffer
from opwright.compiler.packing import row_major
from opwright.interop.foreign import ForeignHost, result_of
from opwright.interop.host import CompilationUnit, Plan
from opwright.interop.numpy import NUMPY
from opwright.ir import promotion
from opwright.ir.external import Destination


class DaskHost(ForeignHost):
    name, promotion, takes_numpy = "Dask", promotion.NUMPY, True
    destination = Destination("dask", has_matmul=False)

    def adopt(self, op: str, thing: Any) -> Any:
        if self.owns(thing):
            NUMPY.adopt(op, thing._meta)  # refuses masked blocks
            if any(map(math.isnan, thing.shape)):
                raise ValueError(f"{op}: the Dask array's shape is unknown; call compute_chunk_sizes() on it first")
        return super().adopt(op, thing)

    def adopt_out(self, op: str, out: Any) -> Any:
        raise TypeError(f"{op}: on Dask arrays the result is lazy; drop out=, and use dask.array.store")

    def describe(self, op: str, array: Any) -> Buffer:
        return row_major(Buffer(tuple(map(int, array.shape)), dtypes.parse(op, array.dtype), None, "input"))

    def plan(self, unit: CompilationUnit) -> Plan:
        return _LazyPlan(unit)

    def to_numpy(self, array: Any) -> Any:
        return array.compute()

    def from_numpy(self, array: Any) -> Any:
        return da.from_array(array)


class _LazyPlan:
    def __init__(self, unit: CompilationUnit) -> None:
        self._unit = unit

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        unit = self._unit
        lazy = Lazy(unit.op, (*operands, *unit.captured))
        arrays = [lazy.result(output.node, output.node.dtype) for output in unit.graph.outputs]
        for check in unit.graph.checks:
            arrays = [lazy.checked(array, check) for array in arrays]
        return result_of(unit, arrays, operands)

    def explain(self, code: bool) -> str:
        return "backend: Dask; each block runs on the CPU, fused up to the next reduction or scatter"


DASK = DaskHost()


def host_of(thing: Any) -> DaskHost | None:
    return DASK if isinstance(thing, da.Array) else None
