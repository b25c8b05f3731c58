"""Packs a block of a matrix into panels: strips of a few columns, whose rows follow each other in memory."""

from __future__ import annotations

from typing import Any

from opwright.backends.cpu import offsets, primitives, vectors
from opwright.backends.cpu.code import Cell, Code, Word
from opwright.backends.cpu.memory import Memory, Span
from opwright.backends.cpu.program import Packing, plain_stream
from opwright.backends.cpu.tables import Tables
from opwright.backends.cpu.target import Target
from opwright.backends.cpu.transpose import crossed
from opwright.backends.cpu.vectors import Register
from opwright.dtypes import INT64
from opwright.maths import portable
from opwright.maths.scalar import Value

_STRIP = 8  # rows that are read side by side, while the next so many are fetched
_AHEAD_BYTES = 512  # in each column


def define(packing: Packing, module: Any, name: str, target: Target) -> None:
    """name(panels, source, row offsets, rows, column offsets, columns, bytes in a panel's row)

    It may write a vector's worth of rows beyond the last panel.
    """
    packer = _Packer(packing, Code(module, name, 7), target)
    (packer.by_columns if packing.transposes else packer.by_rows)()
    packer.code.ret(0)


class _Packer:
    def __init__(self, packing: Packing, code: Code, target: Target) -> None:
        self.code, self.stream, self.working = code, packing.stream, packing.working
        self.panels, self.source, self.row_offsets, self.rows, self.column_offsets, self.columns, self.pitch = code.args
        self.size = self.working.itemsize
        self.lanes = target.vector_bytes // self.size
        self.memory = Memory(code, self.lanes, target.vector_bytes)
        self.expand = portable.expander(lambda value: primitives.is_native(target, value))
        self.emit = primitives.Emitter(
            code.builder, target, lambda leaf: None, Tables(code.builder, target, self.expand.made)
        )

    def _widened(self, raw: Register) -> Register:
        assert self.stream.dtype is not None
        given = self.expand(Value("given", self.stream.dtype, (), object()))
        self.emit.known[given] = raw
        return self.emit(self.expand(given.to(self.working)), self.lanes)

    def _load(self, address: Word, count: Word | None) -> Register:
        return self._widened(self.memory.load(self.stream, address, self.code.word(0), 0, Span(self.lanes, count)))

    def _run(self, table: Word, position: Word, most: Word) -> Word:
        assert self.stream.dtype is not None and self.stream.step is not None
        stride = self.stream.step * self.stream.dtype.itemsize
        return offsets.even_run(self.memory, table + position * 8, stride, most, self.lanes)

    def _advance(self, panel: Cell, within: Cell, columns: Word | int) -> None:
        moved = within.value + columns * self.size
        is_full = moved.eq(self.pitch)
        panel.value += is_full * self.pitch * self.rows
        within.value = self.code.select(is_full, 0, moved)

    def by_rows(self) -> None:
        code, lanes = self.code, self.lanes
        with code.filled_range(0, self.rows, _STRIP) as first:
            end = code.min(first + _STRIP, self.rows)
            column, panel, within = Cell(code, 0), Cell(code, self.panels), Cell(code, 0)
            with code.loop() as leave_if:
                most = code.min(code.word(lanes) - (column.value & lanes - 1), self.columns - column.value)
                count = self._copy_run(panel.value + within.value, column.value, most, first, end)
                column.value += count
                leave_if(column.value >= self.columns)
                self._advance(panel, within, count)

    def _copy_run(self, to: Word, column: Word, most: Word, first: Word, end: Word) -> Word:
        """As many columns as one load can take, of the rows from `first` to `end`. It gives their number."""
        code, memory, lanes = self.code, self.memory, self.lanes
        if self.stream.step is None:
            places = (self.column_offsets + column * 8).load(vectors.vector_type(INT64, lanes))
            with code.filled_range(first, end) as row:
                addresses = code.builder.add(places, memory.spread(self.source + self.row_offsets[row], lanes))
                (to + row * self.pitch).store(self._widened(memory.gather(self.stream, addresses, Span(lanes, most))))
            return most
        count, start = self._run(self.column_offsets, column, most), self.source + self.column_offsets[column]
        with code.either(count.eq(lanes)) as (whole, part):
            with whole, code.filled_range(first, end) as row:
                memory.prefetch(start + self.row_offsets[row + _STRIP], 2)
                (to + row * self.pitch).store(self._load(start + self.row_offsets[row], None))
            with part, code.either(column & lanes - 1) as (later, leading):
                # A vector's first run also fills its idle lanes, where leftovers might be slow subnormal numbers.
                with leading, code.filled_range(first, end) as row:
                    (to + row * self.pitch).store(self._load(start + self.row_offsets[row], count))
                with later, code.filled_range(first, end) as row:
                    run = {0: self._load(start + self.row_offsets[row], count)}
                    memory.store(plain_stream(self.working), to + row * self.pitch, count, run, Span(lanes, count))
        return count

    def by_columns(self) -> None:
        """A square of which only some rows exist is written whole, and the next one overwrites the rest."""
        code, lanes = self.code, self.lanes
        panel, within, starts = Cell(code, self.panels), Cell(code, 0), code.stack(8 * lanes)
        with code.filled_range(0, self.columns, lanes) as column:
            with code.filled_range(0, lanes) as lane:
                starts[lane] = self.source + self.column_offsets[code.min(column + lane, self.columns - 1)]
            row, opaque_starts = Cell(code, 0), starts.opaque()
            with code.loop() as leave_if:
                count = self._run(self.row_offsets, row.value, self.rows - row.value)
                offset, to = self.row_offsets[row.value], panel.value + within.value + row.value * self.pitch
                square = [self._load(opaque_starts[i] + offset, count) for i in range(lanes)]
                for i in range(lanes):
                    self.memory.prefetch(opaque_starts[i] + offset + _AHEAD_BYTES)
                for size in (1 << power for power in range(lanes.bit_length() - 1)):
                    for i in (i for i in range(lanes) if not i & size):
                        square[i], square[i + size] = crossed(code.builder, square[i], square[i + size], size)
                for vector in square:
                    to.store(vector)
                    to = (to + self.pitch).opaque()
                row.value += count
                leave_if(row.value >= self.rows)
            self._advance(panel, within, lanes)
