"""Plans for a GPU, whose arrays and queues come from a library."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opwright.backends.gpu.device import Device, Place
from opwright.backends.gpu.launches import launches
from opwright.compiler.nest import Buffer
from opwright.dtypes import FLOAT64, UINT8
from opwright.interop.foreign import FallbackPlan, ForeignHost, result_of
from opwright.interop.host import CompilationUnit, Plan
from opwright.ir.graph import Output
from opwright.maths.scalar import as_word


class GpuHost(ForeignHost):
    device: Device

    def empty(self, buffer: Buffer, queue: Any) -> Any:
        raise NotImplementedError

    def queue(self, arrays: Sequence[Any]) -> Any:
        """The caller's queue, in which what was asked of `arrays` so far comes first."""
        raise NotImplementedError

    def aligned(self, op: str, buffer: Buffer, address: int) -> Buffer:
        """A misaligned access would end all work on the device."""
        steps = [stride for stride, extent in zip(buffer.strides or (), buffer.shape, strict=True) if extent > 1]
        if buffer.swapped or any(distance % buffer.dtype.itemsize for distance in (address, *steps)):
            raise ValueError(f"{op}: a GPU cannot read unaligned or byte-swapped {buffer.dtype}; copy the array first")
        return buffer

    def plan(self, unit: CompilationUnit) -> Plan:
        plan = GpuPlan(unit, self)
        if FLOAT64 not in self.capabilities.dtypes and plan.uses_float64:
            return FallbackPlan(unit, self, "float64")
        return plan.compiled()


class GpuPlan:
    """A call's places are those of its inputs, `out`, the arena and the results, in that order."""

    def __init__(self, unit: CompilationUnit, host: GpuHost) -> None:
        self._unit, self._host, self._device = unit, host, host.device
        self._steps, self._space, self._status, self._total = launches(
            host.device.dialect, unit.lowered.nests, unit.numbers
        )
        self._results = list(unit.lowered.arrays.values())
        self._arena = Buffer((self._space.size,), UINT8, (1,))
        self._checks = self._status in self._space.offsets
        # The host has to wait before `out` is written, or before results whose length was counted are made.
        last_check = max([i + 1 for i, step in enumerate(self._steps) if self._status in step.buffers], default=0)
        self._counts = self._total in self._space.offsets
        self._pause = last_check if unit.out else len(self._steps) - self._counts
        self.uses_float64 = any("typedef double" in step.text for step in self._steps)

    def compiled(self) -> GpuPlan:
        with self._device.entered():
            self._launches = [
                (self._device.launcher(step), [*map(self._located, step.buffers)], step.numbers) for step in self._steps
            ]
        return self

    def _located(self, buffer: Buffer) -> tuple[int, int]:
        """Which of a call's places, and how far from it."""
        slots = {
            "input": buffer.position,
            "out": self._unit.lowered.inputs,
            "temporary": self._unit.lowered.inputs + 1,
        }
        return slots.get(buffer.role, self._unit.lowered.inputs + 2 + buffer.position), self._space.offsets.get(
            buffer, 0
        )

    def _word(self, places: Sequence[Any], buffer: Buffer) -> Place:
        slot, offset = self._located(buffer)
        return places[slot][0], places[slot][1] + offset

    def _launch(self, part: slice, queue: Any, places: Sequence[Any], given: Sequence[Any]) -> None:
        for run, located, numbers in self._launches[part]:
            buffers = [(places[slot][0], places[slot][1] + offset) for slot, offset in located]
            run(queue, buffers, [as_word(given[buffer.position], dtype) for buffer, dtype in numbers])

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        host, device, given = self._host, self._device, (*operands, *self._unit.captured, out)
        is_array = [thing is not None and type(thing) not in (bool, int, float) for thing in given]
        queue = host.queue([thing for thing, counts in zip(given, is_array, strict=True) if counts])
        places = [counts and host.address(thing) for thing, counts in zip(given, is_array, strict=True)]
        arena = host.empty(self._arena, queue) if self._space.size else None
        places.append(arena is not None and host.address(arena))
        results = [] if self._counts else [host.empty(buffer, queue) for buffer in self._results]
        places += map(host.address, results)
        with device.entered():
            if self._checks:
                device.clear_word(queue, self._word(places, self._status))
            self._launch(slice(self._pause), queue, places, given)
            if self._checks and device.read_word(queue, self._word(places, self._status)):
                self._unit.raise_first(static, out, accumulate, *operands)
            if self._counts:
                count = device.read_word(queue, self._word(places, self._total))
                results = [host.empty(replace(b, shape=(count, *b.shape[1:])), queue) for b in self._results]
                places += map(host.address, results)
            self._launch(slice(self._pause, None), queue, places, given)
        results = results if out is None else [out]
        host.wrote(results, queue)
        return results[0] if type(self._unit.form) is Output else result_of(self._unit, results, operands)

    def explain(self, code: bool) -> str:
        results = sum(buffer.nbytes for buffer in self._results)
        lines = [f"backend: {self._device.name}", f"kernels: {len(self._steps)}"]
        lines.append(f"bytes allocated: {results} for results, {self._space.size} for temporaries")
        for number, step in enumerate(self._steps):
            lines += [f"kernel {number}: {step.groups} groups; {step.summary}", *[step.text] * code]
        return "\n".join(lines)
