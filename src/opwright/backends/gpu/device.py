"""Plans for a GPU, whose arrays and queues come from a library."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from opwright.backends.device import (
    Device,
    Place,
    Unit,
    Unsupported,
    converted_inputs,
    given_arrays,
    result_of,
    steps_for,
    written_arrays,
)
from opwright.backends.gpu.driver import Driver
from opwright.backends.gpu.launches import GpuSchedule, launches
from opwright.backends.gpu.source import GpuKernel
from opwright.backends.steps import Plan, StepPlan
from opwright.dtypes import FLOAT64, UINT8
from opwright.ir.nest import Buffer
from opwright.maths.scalar import as_word


class GpuArrays(Protocol):
    """What a GPU needs from an array library."""

    def address(self, array: Any) -> Place: ...

    def empty(self, buffer: Buffer, queue: Any) -> Any: ...

    def queue(self, *arrays: Any) -> Any:
        """The caller's queue, in which what was asked of `arrays` so far comes first."""

    def wrote(self, queue: Any, *arrays: Any) -> None: ...


class Gpu(Device[Unit]):
    needs_alignment = True  # a misaligned access would end all work on the device

    def __init__(self, driver: Driver, arrays: GpuArrays) -> None:
        self.driver, self.arrays = driver, arrays
        self.backend, self.capabilities = driver.backend, driver.capabilities

    @property
    def has_recurrences(self) -> bool:
        return True

    def plan(self, unit: Unit) -> Plan:
        schedule = launches(self.driver.dialect, unit.lowered.nests, unit.numbers)
        if FLOAT64 not in self.capabilities.dtypes and any("typedef double" in k.text for k in schedule.kernels):
            raise Unsupported("float64")
        with self.driver.entered():
            return _Writer(self, unit, schedule).plan()


class _Writer:
    """Writes the steps of one plan."""

    def __init__(self, gpu: Gpu, unit: Unit, schedule: GpuSchedule) -> None:
        self._driver, self._arrays, self._unit, self._schedule = gpu.driver, gpu.arrays, unit, schedule
        self._steps = steps = steps_for(unit)
        self._queue = steps.call(gpu.arrays.queue, *given_arrays(unit, steps))
        self._inputs, self._out = converted_inputs(unit, steps, gpu.arrays.address)
        self._arena = self._allocate(Buffer((schedule.arena.size,), UINT8, (1,)))[1] if schedule.arena.size else -1
        self._results: list[tuple[int, int]] = []

    def _allocate(self, buffer: Buffer, count: int | None = None) -> tuple[int, int]:
        """The buffers of a new array and of its place. The buffer `count` has its length, if that was counted."""
        steps, empty = self._steps, self._arrays.empty
        if count is None:
            array = steps.call(functools.partial(empty, buffer), self._queue)
        else:
            array = steps.call(lambda n, q: empty(replace(buffer, shape=(n, *buffer.shape[1:])), q), count, self._queue)
        steps.kept.add(array)  # its place does not keep it alive
        return array, steps.call(self._arrays.address, array)

    def _place(self, buffer: Buffer) -> int:
        if buffer.role == "input":
            return self._inputs[buffer.position]
        if buffer.role == "result":
            return self._results[buffer.position][1]
        return self._out if buffer.role == "out" else self._arena

    def _on_word(self, action: Any, word: Buffer) -> int:
        """Have the driver clear or read a word of the arena."""
        offset = self._schedule.arena.offsets[word]
        return self._steps.call(lambda queue, at: action(queue, (at[0], at[1] + offset)), self._queue, self._arena)

    def _launch(self, kernel: GpuKernel) -> None:
        launcher = self._driver.launcher(kernel)
        offsets = list(enumerate(self._schedule.arena.offsets.get(buffer, 0) for buffer in kernel.buffers))
        types = list(enumerate((dtype for _, dtype in kernel.numbers), len(offsets)))

        def run(queue: Any, *given: Any) -> None:
            places = [(given[i][0], given[i][1] + offset) for i, offset in offsets]
            launcher(queue, places, [as_word(given[i], dtype) for i, dtype in types])

        def explain(code: bool) -> str:
            return f"{kernel.groups} groups; {kernel.summary}" + (f"\n{kernel.text}" if code else "")

        numbers = [self._steps.inputs[buffer.position] for buffer, _ in kernel.numbers]
        self._steps.launch(run, self._queue, *map(self._place, kernel.buffers), *numbers, explain=explain)

    def _launch_all(self, kernels: Sequence[GpuKernel]) -> None:
        for kernel in kernels:
            self._launch(kernel)

    def plan(self) -> Plan:
        unit, steps, driver, (kernels, arena, status, total) = self._unit, self._steps, self._driver, self._schedule
        results, checks, counts = unit.lowered.arrays.values(), status in arena.offsets, total in arena.offsets
        # The host has to wait before the caller's arrays are written, or before results of a counted length are made.
        if written := written_arrays(unit, steps):
            pause = max([i + 1 for i, kernel in enumerate(kernels) if status in kernel.buffers], default=0)
        else:
            pause = len(kernels) - 1 if counts else len(kernels)
        if not counts:
            self._results = [self._allocate(buffer) for buffer in results]
        if checks:
            self._on_word(driver.clear_word, status)
        self._launch_all(kernels[:pause])
        if checks:
            steps.raise_if(self._on_word(driver.read_word, status), unit.raise_first)
        if counts:
            count = self._on_word(driver.read_word, total)
            self._results = [self._allocate(buffer, count) for buffer in results]
        self._launch_all(kernels[pause:])
        arrays = [array for array, _ in self._results]
        steps.call(self._arrays.wrote, self._queue, *written, *arrays)
        sizes = f"bytes allocated: {sum(buffer.nbytes for buffer in results)} for results, {arena.size} for temporaries"
        return StepPlan(steps, result_of(unit, steps, arrays), [f"backend: {driver.name}", sizes], driver.entered)
