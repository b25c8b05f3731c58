"""Plans for a device from another package."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from opwright import dtypes, plugin
from opwright.backends.capabilities import COMPACTING_OPS
from opwright.backends.device import Device, Place, Unit, Unsupported, converted_inputs, result_of, steps_for
from opwright.backends.exported import Exported, exported
from opwright.backends.steps import Plan, StepPlan
from opwright.compiler.group import group
from opwright.compiler.passed import number_buffers
from opwright.ir.kinds import Scatter
from opwright.ir.nest import Buffer, Nest
from opwright.ir.nest_printer import spell_nest
from opwright.maths.scalar import rounded


def place_of(device: plugin.Device, array: Any) -> Place:
    return device.view(array)[:2]


def array_at(device: plugin.Device, buffer: Buffer, place: Place) -> Any:
    return device.array(plugin.View(*place, buffer.shape, buffer.strides or (), buffer.dtype.name))


def _explain(nest: Nest, names: dict[Buffer, int], kernel: plugin.Kernel, code: bool) -> str:
    return "\n".join([spell_nest(nest, names), *map(str, kernel.body.instructions if code else ())])


class PluggedDevice(Device[Unit]):
    def __init__(self, name: str, backend: str, device: plugin.Device) -> None:
        self._name, self.backend, self._device, self.capabilities = name, backend, device, device.capabilities

    def can_set(self, node: Scatter) -> bool:
        """A plug-in may take a scatter's points in any order, so no two may reach one element."""
        return not node.indices or not node.meeting_axes()

    def _kernels(self, unit: Unit) -> dict[Nest, Exported]:
        """In this order, every check comes before the first write to `out`."""
        if unit.uses_complex:
            raise Unsupported("complex numbers")
        if any(nest.effect.kind == "compact" for nest in unit.lowered.nests):
            raise Unsupported(" or ".join(COMPACTING_OPS))
        nests = list(dict.fromkeys(nest for kernel in group(unit.lowered.nests) for nest in kernel.nests))
        numbers = number_buffers(nests, unit.numbers)
        kernels = {nest: exported(nest, numbers) for nest in nests}
        types = {instruction.dtype for each in kernels.values() for instruction in each.kernel.body.instructions}
        for dtype in dtypes.FLOATING:
            if dtype not in self.capabilities.dtypes and dtype.name in types:
                raise Unsupported(dtype.name)
        return kernels

    def _allocate(self, size: int) -> Place:
        return self._device.allocate(size), 0

    def _launcher(self, kernel: Exported) -> Callable[..., bool | None]:
        """A function of the places of the kernel's buffers, and then its numbers."""
        run, count = self._device.compile(kernel.kernel), len(kernel.buffers)
        types = [dtype for _, dtype in kernel.numbers]
        return lambda *given: run(list(given[:count]), list(map(rounded, given[count:], types)))

    def plan(self, unit: Unit) -> Plan:
        kernels, steps = self._kernels(unit), steps_for(unit)
        inputs, out = converted_inputs(unit, steps, functools.partial(place_of, self._device))
        allocated: dict[Buffer, int] = {}  # each just before its first use
        names: dict[Buffer, int] = {}

        def place(buffer: Buffer) -> int:
            if buffer.role in ("input", "out"):
                return out if buffer.role == "out" else inputs[buffer.position]
            if buffer not in allocated:
                allocated[buffer] = steps.call(functools.partial(self._allocate, buffer.nbytes))
            return allocated[buffer]

        for nest, kernel in kernels.items():
            takes = [*map(place, kernel.buffers), *[steps.inputs[buffer.position] for buffer, _ in kernel.numbers]]
            explain = functools.partial(_explain, nest, names, kernel.kernel)
            failed = steps.launch(self._launcher(kernel), *takes, explain=explain)
            if nest.effect.kind == "require":
                steps.raise_if(failed, unit.raise_first)
        results = unit.lowered.arrays.values()
        arrays = [steps.call(functools.partial(array_at, self._device, buffer), place(buffer)) for buffer in results]
        return StepPlan(steps, result_of(unit, steps, arrays), [f"backend: {self._name}"])
