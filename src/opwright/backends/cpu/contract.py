"""The loops of a contraction. They pack a block of the right operand, and take groups of the left's rows through it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from opwright.backends.cpu import offsets, vectors
from opwright.backends.cpu.code import Cell, Number, Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.matrices import BLOCK_ROWS, GROUP_ROWS, LONGEST_RUN, MOST_COLUMNS
from opwright.backends.cpu.memory import Span
from opwright.backends.cpu.program import plain_stream, routine_name
from opwright.dtypes import UINT8, UINT64

_LEFT, _RIGHT, _WANTED, _RESULT = 0, 1, 2, -1  # streams
_SLICE = 32  # terms; a run loses so many at a time where the left operand is 0


class _Side:
    """The axes of the rows, the inner side or the columns, and a table of offsets along them for some streams."""

    def __init__(self, frame: Frame, first: int, count: int, streams: list[int], most: int) -> None:
        self.frame, self.axes = frame, slice(first, first + count)
        self.length: Word = math.prod(frame.extents[self.axes])  # type: ignore[assignment]
        self.tables = {stream: offsets.new_table(frame.code, most) for stream in streams}

    @contextmanager
    def pieces(self, size: Number) -> Iterator[tuple[Word, Word]]:
        """A loop that fills the tables for each, and gives its start and its length."""
        frame = self.frame
        with frame.code.filled_range(0, self.length, size) as start:
            count = frame.code.min(self.length - start, size)
            for stream, table in self.tables.items():
                strides = frame.strides[stream][self.axes]
                offsets.fill(frame.memory, table, frame.extents[self.axes], strides, start, count)
            yield start, count


class _Contraction:
    def __init__(self, frame: Frame) -> None:
        matrices = frame.program.matrices
        assert matrices is not None
        self.frame, self.code, self.matrices = frame, frame.code, matrices
        self.dtype = matrices.multiplying.dtype
        self.width = frame.program.lanes * frame.program.registers  # of a panel
        self.run_length, self.block_columns, self.packs_right, left_bytes, _ = frame._numbers
        self.left_panel, self.panels = frame.stages, frame.stages + left_bytes
        self.has_mask = len(frame.streams) > 3
        self.outer = frame.rank - sum(matrices.sides)
        rows, inner, columns = matrices.sides
        self.rows = _Side(frame, self.outer, rows, [_LEFT, _RESULT, *[_WANTED] * self.has_mask], BLOCK_ROWS)
        self.inner = _Side(frame, self.outer + rows, inner, [_LEFT, _RIGHT], LONGEST_RUN)
        self.columns = _Side(frame, frame.rank - columns, columns, [_RIGHT], MOST_COLUMNS)
        self.left_rows, self.left_inner = self.rows.tables[_LEFT], self.inner.tables[_LEFT]
        self.group = self.code.word(0)  # the first row of the present group, within its block
        if matrices.packings[_LEFT]:
            size = self.dtype.itemsize
            self.left_rows = self._even_table(size, self.code.word(GROUP_ROWS), GROUP_ROWS)
            self.left_inner = self._even_table(size * GROUP_ROWS, self.run_length, LONGEST_RUN)
        self.is_finite = Cell(self.code, 0)  # of the packed block; -1 until that has been looked at

    def _even_table(self, stride: int, count: Word, most: int) -> Word:
        table, word = offsets.new_table(self.code, most), self.code.word
        offsets.fill(self.frame.memory, table, [count], [word(stride)], word(0), count)
        return table

    def _pack(self, stream: int, to: Word, depth: Word, table: Word, count: Word, width: int) -> None:
        name, source = routine_name(self.matrices.packings[stream]), self.frame.addresses[stream]
        self.code.call(name, to, source, self.inner.tables[stream], depth, table, count, width * self.dtype.itemsize)

    def run(self, _: object) -> None:
        code = self.code
        with (
            self.columns.pieces(self.block_columns) as (column, columns),
            self.inner.pieces(self.run_length) as (term, depth),
        ):
            # Whole vectors of the right operand may be read where they are, but a last part of one never is.
            is_ragged = columns & self.frame.program.lanes - 1
            unpacked = code.select(self.packs_right, 0, code.select(is_ragged, columns & -self.width, columns))
            with code.when(unpacked < columns):
                table = self.columns.tables[_RIGHT] + unpacked * 8
                self._pack(_RIGHT, self.panels, depth, table, columns - unpacked, self.width)
            self.is_finite.value = self.packs_right * -1
            with self.rows.pieces(BLOCK_ROWS) as (_, rows):
                if self.matrices.packings[_LEFT]:
                    self._pack(_LEFT, self.left_panel, depth, self.rows.tables[_LEFT], rows, GROUP_ROWS)
                with code.filled_range(0, rows, GROUP_ROWS) as self.group:
                    count = code.min(rows - self.group, GROUP_ROWS)
                    self._group(count, column, columns, unpacked, depth, self.frame.seen | term)

    def _row_offsets(self, stream: int) -> Word:
        is_packed = stream == _LEFT and self.matrices.packings[_LEFT]
        return self.left_rows if is_packed else self.rows.tables[stream] + self.group * 8

    def _group(self, rows: Word, column: Word, columns: Word, unpacked: Word, depth: Word, adds: Word) -> None:
        code, frame, size = self.code, self.frame, self.dtype.itemsize
        left = self.left_panel + self.group * depth * size if self.matrices.packings[_LEFT] else frame.addresses[_LEFT]
        first, end = self._trimmed(left, rows, columns, depth) if self.matrices.skips_zeros else (code.word(0), depth)
        with code.when((first < end) | adds.eq(0)), code.filled_range(0, columns, self.width) as at:
            count, is_in_place = code.min(columns - at, self.width), at < unpacked
            in_place = frame.addresses[_RIGHT] + self.inner.tables[_RIGHT][0] + (column + at) * size
            panel = code.select(is_in_place, in_place, self.panels + (at - unpacked) * depth * size)
            pitch = code.select(is_in_place, frame.strides[_RIGHT][self.inner.axes][-1], self.width * size)
            terms = (end - first) * self._is_wanted(rows, column + at, count) if self.has_mask else end - first
            code.call(
                routine_name(self.matrices.multiplying),
                *(
                    left,
                    self._row_offsets(_LEFT),
                    rows,
                    self.left_inner + first * 8,
                    terms,
                    panel + first * pitch,
                    pitch,
                ),
                *(frame.addresses[_RESULT] + (column + at) * size, self._row_offsets(_RESULT), count, adds),
            )

    def _has_bits(self, base: Word, table: Word, runs: Word, size: Word, bits: int = -1) -> Word:
        """Whether any of `bits` is set in the words of some runs of `size` bytes."""
        code, memory, width = self.code, self.frame.memory, self.frame.target.vector_bytes
        found, run, stream = Cell(code, 0), Cell(code, 0), plain_stream(UINT8)
        with code.loop() as leave_if:
            start = base + table[run.value]
            with code.filled_range(0, size, width) as at:
                span = Span(width, code.min(size - at, width))
                raw = code.builder.select(
                    memory.mask(span), memory.load(stream, start + at, at, 0, span), vectors.uniform(0, UINT8, width)
                )
                words = code.builder.bitcast(raw, vectors.vector_type(UINT64, width // 8))
                kept = code.builder.and_(words, vectors.uniform(bits, UINT64, width // 8))
                is_set = code.builder.icmp_unsigned("!=", kept, vectors.uniform(0, UINT64, width // 8))
                found.value |= code.word(vectors.any_lane(code.builder, is_set))
            run.value += 1
            leave_if(found.value | (run.value >= runs))
        return found.value

    def _is_wanted(self, rows: Word, column: Word, count: Word) -> Word:
        return self._has_bits(self.frame.addresses[_WANTED] + column, self._row_offsets(_WANTED), rows, count)

    def _trimmed(self, left: Word, rows: Word, columns: Word, depth: Word) -> tuple[Word, Word]:
        """The terms that are left once those at the ends, whose left factors are all 0, have been dropped."""
        code, size = self.code, self.dtype.itemsize
        unsigned = sum([(1 << 8 * size - 1) - 1 << shift for shift in range(0, 64, 8 * size)])

        def matters(start: Word, end: Word) -> Word:
            if self.matrices.packings[_LEFT]:
                return self._has_bits(left, self.left_inner + start * 8, end - start, rows * size, unsigned)
            return self._has_bits(
                left + self.left_inner[start], self._row_offsets(_LEFT), rows, (end - start) * size, unsigned
            )

        first, end = Cell(code, 0), Cell(code, depth)
        with code.loop() as leave_if:
            after = code.min(first.value + _SLICE, depth)
            leave_if(matters(first.value, after))
            first.value = after
            leave_if(after.eq(depth))
        with code.loop() as leave_if:
            before = end.value - 1 & -_SLICE
            leave_if(before <= first.value)
            leave_if(matters(before, end.value))
            end.value = before
        with code.when((end.value - first.value < depth) & (self.is_finite.value < 0)):
            self.is_finite.value = self._all_finite(columns, depth)
        may_skip = self.is_finite.value > 0  # 0 times an infinity is NaN
        return code.select(may_skip, first.value, 0), code.select(may_skip, end.value, depth)

    def _all_finite(self, columns: Word, depth: Word) -> Word:
        code, lanes, size = self.code, self.frame.program.lanes, self.dtype.itemsize
        found = Cell(code, 0)
        with code.filled_range(0, columns, lanes) as column:
            start = self.panels + ((column & -self.width) * depth + (column & self.width - 1)) * size
            with code.filled_range(start, start + depth * (self.width * size), self.width * size) as at:
                vector = at.load(vectors.vector_type(self.dtype, lanes))
                zeros = code.builder.fsub(vector, vector)
                found.value |= code.word(
                    vectors.any_lane(code.builder, code.builder.fcmp_unordered("uno", zeros, zeros))
                )
        return found.value.eq(0)


def run(frame: Frame) -> None:
    contraction = _Contraction(frame)
    frame.outer_loops(contraction.outer, contraction.run)
