"""Dask arrays, on which every op stays lazy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
from dask.delayed import delayed

from opwright import dtypes
from opwright.backends.device import Device, result_of, steps_for
from opwright.backends.steps import StepPlan
from opwright.blocks import control
from opwright.blocks.lazy import Lazy
from opwright.compiler.packing import row_major
from opwright.interop.foreign import ForeignHost, ForeignLibrary
from opwright.interop.host import CompilationUnit, Plan
from opwright.interop.numpy import NUMPY
from opwright.ir.kinds import Compound
from opwright.ir.nest import Buffer


class DaskArrays(ForeignLibrary):
    name, takes_numpy, has_matmul, has_writes = "Dask", True, False, False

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

    def to_numpy(self, array: Any) -> Any:
        return array.compute()

    def from_numpy(self, array: Any) -> Any:
        return da.from_array(array)

    def copy(self, array: Any) -> Any:
        return array.copy()


def in_one_task(function: Callable[..., Any], arrays: Sequence[Any], likes: Sequence[Any]) -> list[Any]:
    """The results of a function that needs its arrays whole. `likes` has the shape and the type of each."""
    results = delayed(function)(*arrays)
    return [da.from_delayed(results[i], shape, dtype.numpy) for i, (shape, dtype) in enumerate(likes)]


def _lazy_results(unit: CompilationUnit, *inputs: Any) -> list[Any]:
    lazy = Lazy(unit.op, inputs)
    arrays = [lazy.result(output.node, output.node.dtype) for output in unit.graph.outputs]
    for check in unit.graph.checks:
        arrays = [lazy.checked(array, check) for array in arrays]
    return arrays


class _Scheduler(Device[CompilationUnit]):
    """A call only adds tasks to Dask's graph."""

    backend, is_lazy = "dask", True

    def add_control(self, stages: Any, node: Compound) -> list[int] | None:
        return control.add_control(stages, node)

    def plan(self, unit: CompilationUnit) -> Plan:
        steps = steps_for(unit)
        steps.call(functools.partial(_lazy_results, unit), *steps.inputs)
        result = result_of(unit, steps, steps.unpack(len(unit.graph.outputs)))
        heading = "backend: Dask; each block runs on the CPU, fused up to the next reduction or scatter"
        return StepPlan(steps, result, [heading])


DASK = ForeignHost(DaskArrays(), _Scheduler())


def host_of(thing: Any) -> ForeignHost | None:
    return DASK if isinstance(thing, da.Array) else None
