"""Whether arrays share memory. A function that writes to an argument is traced as if none did."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opwright.backends.steps import Plan, directly
from opwright.compiler.packing import extremes
from opwright.ir.nest import Buffer

if TYPE_CHECKING:
    from opwright.interop.host import CompilationUnit

_MOST_WORK = 100_000  # candidates that NumPy tries; two arrays that need more are taken to overlap
_ANY_ADDRESS = 1 << 12  # NumPy refuses an array at address 0


class OverlapError(ValueError):
    """A call would write to memory that it also knows by another name. Nothing has been written."""


def overlaps_itself(buffer: Buffer) -> bool:
    """Whether it may: each stride of an array that does not clears all the smaller ones."""
    reach = buffer.dtype.itemsize
    for stride, extent in sorted(zip(map(abs, buffer.strides or ()), buffer.shape, strict=True)):
        if extent > 1 and stride < reach:
            return buffer.nbytes > 0 and (stride == 0 or _repeats_an_address(buffer))
        reach += stride * (extent - 1)
    return False


def _repeats_an_address(buffer: Buffer) -> bool:
    offsets = [np.arange(extent) * stride for extent, stride in zip(buffer.shape, buffer.strides or (), strict=True)]
    everywhere = np.sort(functools.reduce(np.add.outer, offsets), axis=None)
    return bool((np.diff(everywhere) < buffer.dtype.itemsize).any())


class _Placed(NamedTuple):
    low: int
    high: int
    first: int
    buffer: Buffer

    def as_numpy(self) -> Any:
        """An array that lies as this one does, on any device. It must never be read."""
        interface = {"version": 3, "shape": self.buffer.shape, "strides": self.buffer.strides}
        interface |= {"typestr": f"|V{self.buffer.dtype.itemsize}", "data": (self.first + _ANY_ADDRESS, True)}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def shares_memory(self, other: _Placed) -> bool:
        try:
            return np.shares_memory(self.as_numpy(), other.as_numpy(), max_work=_MOST_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


class WriteCheck:
    """Takes the arguments of a call, and raises ValueError unless the unit's writes give the function's result."""

    def __init__(self, unit: CompilationUnit) -> None:
        self._op, self._host, self._captured = unit.op, unit.host, unit.captured
        self.written = set(unit.graph.written)
        self.arrays = [buffer for i, buffer in enumerate(unit.inputs) if i not in unit.numbers and buffer.nbytes]
        for position in self.written:
            if overlaps_itself(unit.inputs[position]):
                raise OverlapError(
                    f"{unit.op}: it writes to operand {position}, several elements of which share their memory; "
                    "pass an array that has its own"
                )

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> None:
        host, given = self._host, (*operands, *self._captured)
        memories: dict[Hashable, list[_Placed]] = {}
        for position in [buffer.position for buffer in self.arrays]:
            array = given[position]
            if position in self.written and not host.library.is_writeable(array):
                raise ValueError(f"{self._op}: it writes to operand {position}, which is read-only; pass a copy")
            array = host.library.unwrapped(array)
            (memory, first), buffer = host.address(array), host.describe(self._op, array)
            buffer.position = position
            name = memory if isinstance(memory, Hashable) else id(memory)
            memories.setdefault(name, []).append(_Placed(*extremes(buffer, first), first, buffer))
        for arrays in memories.values():
            self._require_apart(sorted(arrays, key=operator.itemgetter(0)))

    def _require_apart(self, arrays: Sequence[_Placed]) -> None:
        unfinished: list[_Placed] = []
        for array in arrays:
            unfinished = [other for other in unfinished if other.high > array.low]
            for other in unfinished:
                pair = sorted([array.buffer.position, other.buffer.position], key=self.written.__contains__)
                if pair[1] in self.written and array.shares_memory(other):
                    raise OverlapError(
                        f"{self._op}: it writes to operand {pair[1]}, which shares memory with operand {pair[0]}; "
                        "pass a copy of one, or pass the whole array and take the views inside the function"
                    )
            unfinished.append(array)


class CheckedPlan:
    """A plan that is run only after its `WriteCheck`."""

    def __init__(self, check: WriteCheck, plan: Plan) -> None:
        self._check, self._run, self.explain = check, directly(plan), plan.explain

    def __call__(self, *arguments: Any) -> Any:
        self._check(*arguments)
        return self._run(*arguments)
