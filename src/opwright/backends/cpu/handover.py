"""Values that are computed for many rows at once, with a row in each lane, and then used a row at a time."""

from __future__ import annotations

from collections.abc import Iterable

from opwright.backends.cpu.code import Number, Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.program import plain_stream
from opwright.backends.cpu.vectors import Register
from opwright.maths.scalar import Value


class Handover:
    def __init__(self, frame: Frame, values: Iterable[Value], rows: int) -> None:
        self._frame = frame
        self._stacks = {value: frame.code.stack(rows * value.dtype.itemsize) for value in values}

    def put(self, first: Number, lanes: int) -> None:
        for value, stack in self._stacks.items():
            address = stack + first * value.dtype.itemsize
            self._frame.memory.store_packed(plain_stream(value.dtype), address, self._frame.emit(value), lanes)

    def of_row(self, value: Value, row: Word) -> Register:
        return self._frame.memory.load_one(plain_stream(value.dtype), self._stacks[value] + row * value.dtype.itemsize)

    def take(self, row: Word) -> None:
        self._frame.emit.known.update({value: self.of_row(value, row) for value in self._stacks})
