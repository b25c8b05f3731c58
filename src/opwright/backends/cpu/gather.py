"""A map that gathers rows first finds and checks many of them, with their indices on the lanes."""

from __future__ import annotations

from collections.abc import Callable

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.handover import Handover
from opwright.dtypes import BOOL
from opwright.maths.scalar import Value

_ROWS, _LANES = 256, 8


class Gather:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.axis = frame, frame.rank - 2
        self.jumps = {
            frame.jump_of(load.attr.stream, load.args): load.attr.stream for load in frame.gathered_rows(self.axis)
        }
        along = [value for value, mask in frame.masks.items() if mask >> self.axis + 1]
        used = [
            *[arg for value in along if value.op != "load" for arg in value.args],
            *[v for vs in frame.values for v in vs],
        ]
        of_rows = [value for value in dict.fromkeys(used) if frame.masks[value] >> self.axis == 1]
        self.certain = [value for value in of_rows if self._is_certain(value)]
        self.found = Handover(frame, [*self.jumps, *[value for value in of_rows if value not in self.certain]], _ROWS)

    def _is_certain(self, value: Value) -> bool:
        """Whether it says that indices are in range, which have been checked."""
        if value.op == "and" and value.dtype is BOOL:
            return all(map(self._is_certain, value.args))
        is_guard = value.op == "le" and value.args[0].op == "constant" and value.args[0].number == 0
        return is_guard and any(value.args[1] in positions for positions in self.frame.checked.values())

    def in_blocks(self, loops: Callable[[Word, Word], None]) -> None:
        """`loops(rows, columns)` runs through the rows that have been found."""
        frame = self.frame

        def blocks(positions: object) -> None:
            with frame.batches(self.axis, frame.extents[-2], _ROWS) as (_, self.rows):
                with frame.lanes_along_second_axis():
                    frame.steps(self.rows, self._find, _LANES, 0)
                with frame.unchecked():
                    loops(self.rows, frame.extents[-1])

        frame.outer_loops(self.axis, blocks)

    def _find(self, position: Word) -> None:
        self.found.put(position, _LANES)
        for number in self.frame.loaded:  # to arrive while this block is gathered
            self.frame.prefetch_step(number, self.frame.strides[number][self.axis] * _ROWS)

    def enter(self, row: Word) -> None:
        self.found.take(row)
        self.frame.emit.known.update(dict.fromkeys(self.certain, vectors.uniform(True, BOOL, 1)))

    def prefetch(self, start: Word, count: Word) -> None:
        """Before a batch, as many rows further on. The first batch of a block also asks for those in between."""
        frame, code = self.frame, self.frame.code
        ahead = frame.rows_ahead()
        with code.range(code.select(start, start + ahead, 0), code.min(start + ahead + count, self.rows)) as row:
            for jump, stream in self.jumps.items():
                frame.prefetch_row(stream, frame.scalar(self.found.of_row(jump, row)))
