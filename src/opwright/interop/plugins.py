"""Devices from other packages."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import numpy as np

from opwright import dtypes, plugin
from opwright.backends.capabilities import COMPACTING_OPS
from opwright.backends.exported import exported
from opwright.compiler.group import group
from opwright.compiler.nest import Buffer
from opwright.compiler.packing import extremes, row_major
from opwright.compiler.passed import number_buffers
from opwright.compiler.printer import spell_nest
from opwright.interop.foreign import FallbackPlan, ForeignHost, result_of
from opwright.interop.host import CompilationUnit, Plan
from opwright.interop.numpy import NUMPY
from opwright.ir import promotion
from opwright.ir.external import Destination
from opwright.maths.scalar import rounded


@functools.cache
def _entry_points() -> dict[str, Any]:
    from importlib import metadata  # slow to import

    return {point.name: point for point in metadata.entry_points(group="opwright.devices")}


def names() -> list[str]:
    return sorted(_entry_points())


@functools.cache
def devices(name: str) -> list[plugin.Device]:
    found = list(_entry_points()[name].load()()) if name in _entry_points() else []
    for device in found:
        if device.version != plugin.VERSION:
            raise ImportError(
                f"the plug-in {name} was written for version {device.version} of the interface, "
                f"but this is version {plugin.VERSION}; upgrade the older of the two"
            )
    return found


class PluginHost(ForeignHost):
    promotion = promotion.NUMPY

    def __init__(self, device: plugin.Device, kind: str, index: int) -> None:
        self.device, self.name, self.capabilities = device, f"{kind}:{index}", device.capabilities
        self.destination, self.synchronize = Destination(kind, has_matmul=False), device.synchronize  # type: ignore[method-assign]

    def describe(self, op: str, array: Any) -> Buffer:
        view = self.device.view(array)
        return Buffer(view.shape, dtypes.parse(op, view.dtype), view.strides, "input")

    def address(self, array: Any) -> tuple[object, int]:
        return self.device.view(array)[:2]

    def wrapped(self, memory: Any, buffer: Buffer) -> Any:
        return self.device.array(plugin.View(memory, 0, buffer.shape, buffer.strides or (), buffer.dtype.name))

    def to_numpy(self, array: Any) -> Any:
        buffer, (memory, first) = self.describe("to_numpy", array), self.address(array)
        low, high = extremes(buffer, first) if buffer.nbytes else (first, first)
        data = bytearray(self.device.read(memory, low, high - low))
        return np.ndarray(buffer.shape, buffer.dtype.numpy, data, first - low, buffer.strides if data else None)

    def from_numpy(self, array: Any) -> Any:
        memory = self.device.allocate(array.nbytes)
        self.device.write(memory, array.tobytes())
        return self.wrapped(memory, row_major(NUMPY.describe("to_device", array)))

    def plan(self, unit: CompilationUnit) -> Plan:
        if unit.uses_complex:
            return FallbackPlan(unit, self, "complex numbers")
        if any(nest.effect.kind == "compact" for nest in unit.lowered.nests):
            return FallbackPlan(unit, self, " or ".join(COMPACTING_OPS))
        plan = _PluginPlan(unit, self)
        for dtype in dtypes.FLOATING:
            if dtype not in self.capabilities.dtypes and dtype.name in plan.types:
                return FallbackPlan(unit, self, dtype.name)
        return plan.compiled()


class _PluginPlan:
    def __init__(self, unit: CompilationUnit, host: PluginHost) -> None:
        self._unit, self._host = unit, host
        # In this order, every check comes before the first write to `out`.
        self._nests = list(dict.fromkeys(nest for kernel in group(unit.lowered.nests) for nest in kernel.nests))
        numbers = number_buffers(self._nests, unit.numbers)
        self._steps = [exported(nest, numbers) for nest in self._nests]
        self._uses = Counter(buffer for step in self._steps for buffer in step.buffers)
        self.types = {instruction.dtype for step in self._steps for instruction in step.kernel.body.instructions}

    def compiled(self) -> _PluginPlan:
        self._runs = [self._host.device.compile(step.kernel) for step in self._steps]
        return self

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        host, given, uses = self._host, (*operands, *self._unit.captured), self._uses.copy()
        made = {buffer: host.device.allocate(buffer.nbytes) for buffer in self._unit.lowered.arrays.values()}
        results = [host.wrapped(memory, buffer) for buffer, memory in made.items()]

        def place(buffer: Buffer) -> tuple[Any, int]:
            if buffer.role in ("input", "out"):
                return host.address(out if buffer.role == "out" else given[buffer.position])
            if buffer not in made:
                made[buffer] = host.device.allocate(buffer.nbytes)
            uses[buffer] -= 1
            return made[buffer] if uses[buffer] else made.pop(buffer), 0

        for run, (_, buffers, numbers) in zip(self._runs, self._steps, strict=True):
            if run([*map(place, buffers)], [rounded(given[buffer.position], dtype) for buffer, dtype in numbers]):
                self._unit.raise_first(static, out, accumulate, *operands)
        return result_of(self._unit, results if out is None else [out], operands)

    def explain(self, code: bool) -> str:
        temporaries: dict[Buffer, int] = {}
        lines = [f"backend: {self._host.name}", f"kernels: {len(self._nests)}"]
        for nest, step in zip(self._nests, self._steps, strict=True):
            lines += [f"  {spell_nest(nest, temporaries)}", *map(str, step.kernel.body.instructions * code)]
        return "\n".join(lines)


@functools.cache
def host_at(kind: str, index: int) -> PluginHost:
    return PluginHost(devices(kind)[index], kind, index)


def host_of(thing: Any) -> PluginHost:
    for kind in names():
        if (device := thing.__opwright_device__) in devices(kind):
            return host_at(kind, devices(kind).index(device))
    raise TypeError(f"no installed plug-in lists the device of this {type(thing).__name__}")
