"""The loops of a contraction. They pack a block of the right operand, and take groups of the left's rows through it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from opwright.backends.cpu import offsets, vectors
from opwright.backends.cpu.code import Cell, Number, Variable, Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.matrices import BLOCK_ROWS, GROUP_ROWS, LONGEST_RUN, MOST_COLUMNS
from opwright.backends.cpu.memory import Span
from opwright.backends.cpu.program import plain_stream, routine_name
from opwright.dtypes import BOOL, UINT8, UINT64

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


class _Block:
    """Some terms and columns of the right operand. They are packed when they are first needed."""

    def __init__(self, whole: _Contraction, column: Word, columns: Word, depth: Word) -> None:
        self.whole, self.code, self.column, self.columns, self.depth = whole, whole.code, column, columns, depth
        # Whole vectors may be read where they are, but a last part of one never is.
        in_place = self.code.select(columns & whole.lanes - 1, columns & -whole.width, columns)
        self._unpacked = self.code.select(whole.packs_right, 0, in_place)
        self._is_ready, self._is_finite = Cell(self.code, self._unpacked.eq(columns)), Cell(self.code, -1)

    @contextmanager
    def panels(self) -> Iterator[tuple[Word, Word, Word, Word]]:
        """A loop that gives each one's first column, its columns, its address and the bytes between its rows."""
        whole, code, frame, unpacked = self.whole, self.code, self.whole.frame, self._unpacked
        with code.when(self._is_ready.value.eq(0)):
            table = whole.columns.tables[_RIGHT] + unpacked * 8
            whole.pack(_RIGHT, whole.panels, self.depth, table, self.columns - unpacked, whole.width)
            self._is_ready.value = 1
        with code.filled_range(0, self.columns, whole.width) as at:
            in_place = frame.addresses[_RIGHT] + whole.inner.tables[_RIGHT][0] + (self.column + at) * whole.size
            address = code.select(at < unpacked, in_place, whole.panels + (at - unpacked) * self.depth * whole.size)
            pitch = code.select(at < unpacked, frame.strides[_RIGHT][whole.inner.axes][-1], whole.width * whole.size)
            yield self.column + at, code.min(self.columns - at, whole.width), address, pitch

    def is_finite(self) -> Word:
        code, builder, lanes = self.code, self.code.builder, self.whole.lanes
        with code.when(self._is_finite.value < 0):
            found = Variable(code, vectors.uniform(False, BOOL, lanes))
            with (
                self.panels() as (_, columns, address, pitch),
                code.filled_range(0, self.depth) as term,
                code.filled_range(0, columns * self.whole.size, lanes * self.whole.size) as at,
            ):
                vector = (address + term * pitch + at).load(vectors.vector_type(self.whole.dtype, lanes))
                zeros = builder.fsub(vector, vector)
                found.set(builder.or_(found.get(), builder.fcmp_unordered("uno", zeros, zeros)))
            self._is_finite.value = code.word(vectors.any_lane(builder, found.get())).eq(0)
        return self._is_finite.value


class _Contraction:
    def __init__(self, frame: Frame) -> None:
        matrices = frame.program.matrices
        assert matrices is not None
        self.frame, self.code, self.matrices = frame, frame.code, matrices
        self.dtype, self.lanes = matrices.multiplying.dtype, frame.program.lanes
        self.size, self.width = self.dtype.itemsize, self.lanes * frame.program.registers  # that of a panel
        self.run_length, self.block_columns, self.packs_right, left_bytes, _ = frame.numbers
        self.left_panels, self.panels = frame.stages, frame.stages + left_bytes
        self.packs_left, self.has_mask = matrices.packings[_LEFT] is not None, len(frame.streams) > 3
        self.outer = frame.rank - sum(matrices.sides)
        rows, inner, columns = matrices.sides
        self.rows = _Side(frame, self.outer, rows, [_LEFT, _RESULT, *[_WANTED] * self.has_mask], BLOCK_ROWS)
        self.inner = _Side(frame, self.outer + rows, inner, [_LEFT, _RIGHT], LONGEST_RUN)
        self.columns = _Side(frame, frame.rank - columns, columns, [_RIGHT], MOST_COLUMNS)
        self.left_rows, self.left_inner = self.rows.tables[_LEFT], self.inner.tables[_LEFT]
        if self.packs_left:
            self.left_rows = self._even_table(self.size, self.code.word(GROUP_ROWS), GROUP_ROWS)
            self.left_inner = self._even_table(self.size * GROUP_ROWS, self.run_length, LONGEST_RUN)

    def _even_table(self, stride: int, count: Word, most: int) -> Word:
        table, word = offsets.new_table(self.code, most), self.code.word
        offsets.fill(self.frame.memory, table, [count], [word(stride)], word(0), count)
        return table

    def pack(self, stream: int, to: Word, depth: Word, table: Word, count: Word, width: int) -> None:
        name, source = routine_name(self.matrices.packings[stream]), self.frame.addresses[stream]
        self.code.call(name, to, source, self.inner.tables[stream], depth, table, count, width * self.size)

    def run(self, _: object) -> None:
        with (
            self.columns.pieces(self.block_columns) as (column, columns),
            self.inner.pieces(self.run_length) as (term, depth),
        ):
            block = _Block(self, column, columns, depth)
            with self.rows.pieces(BLOCK_ROWS) as (_, rows):
                if self.packs_left:
                    self.pack(_LEFT, self.left_panels, depth, self.rows.tables[_LEFT], rows, GROUP_ROWS)
                with self.code.filled_range(0, rows, GROUP_ROWS) as row:
                    self._group(block, row, self.code.min(rows - row, GROUP_ROWS), self.frame.seen | term)

    def _group(self, block: _Block, row: Word, rows: Word, adds: Word) -> None:
        """What the mask does not want is left unwritten."""
        code, frame = self.code, self.frame
        left, left_rows = frame.addresses[_LEFT], self.left_rows + row * 8
        if self.packs_left:
            left, left_rows = self.left_panels + row * block.depth * self.size, self.left_rows

        def is_wanted(column: Word, columns: Word) -> Word:
            if not self.has_mask:
                return code.word(1)
            table = self.rows.tables[_WANTED] + row * 8
            return _has_bits(frame, frame.addresses[_WANTED] + column, table, rows, columns, -1)

        with code.when(is_wanted(block.column, block.columns)):
            first, end = code.word(0), block.depth
            if self.matrices.skips_zeros:
                first, end = self._trimmed(block, left, left_rows, rows)
            with (
                code.when((first < end) | adds.eq(0)),
                block.panels() as (column, columns, panel, pitch),
                code.when(is_wanted(column, columns)),
            ):
                code.call(
                    routine_name(self.matrices.multiplying),
                    *(left, left_rows, rows, self.left_inner + first * 8, end - first, panel + first * pitch, pitch),
                    *(
                        frame.addresses[_RESULT] + column * self.size,
                        self.rows.tables[_RESULT] + row * 8,
                        columns,
                        adds,
                    ),
                )

    def _trimmed(self, block: _Block, left: Word, left_rows: Word, rows: Word) -> tuple[Word, Word]:
        """The terms that are left once those at the ends, whose left factors are all 0, have been dropped."""
        code, frame, size, depth = self.code, self.frame, self.size, block.depth
        magnitudes = sum([(1 << 8 * size - 1) - 1 << shift for shift in range(0, 64, 8 * size)])

        def matters(start: Word, end: Word) -> Word:
            if self.packs_left:
                return _has_bits(frame, left, self.left_inner + start * 8, end - start, rows * size, magnitudes)
            return _has_bits(frame, left + self.left_inner[start], left_rows, rows, (end - start) * size, magnitudes)

        first, end = Cell(code, 0), Cell(code, 0)
        with code.when(matters(code.word(0), depth)):
            with code.loop() as leave_if:
                leave_if(matters(first.value, code.min(first.value + _SLICE, depth)))
                first.value += _SLICE
            end.value = depth
            with code.loop() as leave_if:
                before = end.value - 1 & -_SLICE
                leave_if(matters(before, end.value))
                end.value = before
        with code.when(end.value - first.value < depth), code.when(block.is_finite().eq(0)):
            first.value, end.value = 0, depth  # 0 times an infinity is NaN
        return first.value, end.value


def _has_bits(frame: Frame, base: Word, table: Word, runs: Word, size: Word, bits: int) -> Word:
    """Whether any of `bits` is set in the words of some runs of `size` bytes."""
    code, builder, memory, width = frame.code, frame.builder, frame.memory, frame.target.vector_bytes
    found, run, whole = Cell(code, 0), Cell(code, 0), size & -width
    zeros, tail = vectors.uniform(0, UINT8, width), Span(width, size - whole)
    with code.loop() as leave_if:
        start, seen = base + table[run.value], Variable(code, zeros)
        with code.range(start, start + whole, width) as at:
            seen.set(builder.or_(seen.get(), at.load(zeros.type)))
        with code.when(whole < size):
            raw = memory.load(plain_stream(UINT8), start + whole, start, 0, tail)
            seen.set(builder.or_(seen.get(), builder.select(memory.mask(tail), raw, zeros)))
        words = builder.bitcast(seen.get(), vectors.vector_type(UINT64, width // 8))
        kept = builder.and_(words, vectors.uniform(bits, UINT64, width // 8))
        is_set = builder.icmp_unsigned("!=", kept, vectors.uniform(0, UINT64, width // 8))
        found.value = code.word(vectors.any_lane(builder, is_set))
        run.value += 1
        leave_if(found.value | (run.value >= runs))
    return found.value


def run(frame: Frame) -> None:
    contraction = _Contraction(frame)
    frame.outer_loops(contraction.outer, contraction.run)
