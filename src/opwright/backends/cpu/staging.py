"""A map's operands in another memory order are transposed into the thread's scratch, a block at a time."""

from __future__ import annotations

from collections.abc import Callable

from opwright import dtypes
from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.program import STAGED_ROW_BYTES, STAGED_ROWS, Stream
from opwright.backends.cpu.target import LINE
from opwright.backends.cpu.transpose import transposed

_MOST_COLUMNS = 128
_LEAST_AHEAD_BYTES = 256
_MOST_SIDE = 16  # of a square that is transposed in registers


def _record_bytes(stream: Stream) -> int:
    assert stream.dtype and stream.step
    return stream.dtype.itemsize * stream.step


class _Stage:
    """A block of one stream."""

    def __init__(self, frame: Frame, number: int, columns: int, start: Word) -> None:
        self.frame, self.number, self.size = frame, number, _record_bytes(frame.streams[number])
        self.pitch = columns * self.size + LINE  # rows that are a power of two apart would compete for the cache
        self.start = start

    def fill(self, rows: Word, columns: Word) -> None:
        frame, code, size = self.frame, self.frame.code, self.size
        first, stride = frame.addresses[self.number], frame.strides[self.number][-1]
        unit = dtypes.unsigned(8 * min(size, 8))
        units, run = size // unit.itemsize, frame.target.vector_bytes // size
        side = min(run, _MOST_SIDE) if frame.target.name == "avx512" else 16 // size  # shuffles stay within 16 bytes
        # Then the next block goes on down the same columns, which are too many for the hardware to follow.
        is_narrow, ahead = columns.eq(frame.extents[-1]), code.max(rows * size, _LEAST_AHEAD_BYTES)
        with code.either(rows >= run) as (in_vectors, one_by_one):
            with in_vectors, code.filled_range(0, columns, side) as column:
                sources = [first + code.min(column + i, columns - 1) * stride for i in range(side)]
                with code.filled_range(0, rows, run) as wanted:
                    row = code.min(wanted, rows - run)  # the last vectors overlap those before
                    loaded = [(source + row * size).load(vectors.vector_type(unit, run * units)) for source in sources]
                    with code.when(is_narrow):
                        for source in sources:
                            frame.memory.prefetch(source + row * size + ahead, level=2)
                    corner = self.start + row * self.pitch + column * size
                    for i, vector in enumerate(transposed(frame.builder, loaded, units)):
                        for square in range(0, run, side):
                            piece = vectors.part(frame.builder, vector, square * units, side * units)
                            (corner + (square + i) * self.pitch).store(piece)
            with one_by_one, code.filled_range(0, rows) as row, code.filled_range(0, columns) as column:
                record = (first + row * size + column * stride).load(vectors.vector_type(unit, units))
                (self.start + row * self.pitch + column * size).store(record)


def in_blocks(frame: Frame, loops: Callable[[Word, Word], None]) -> None:
    """`loops(rows, columns)` runs through one block."""
    code, axis, (rows, columns) = frame.code, frame.rank - 2, frame.extents[-2:]
    staged = {number: _record_bytes(stream) for number, stream in enumerate(frame.streams) if stream.is_staged}
    width = min(STAGED_ROW_BYTES >> (sum(staged.values()) - 1).bit_length(), _MOST_COLUMNS)
    stages: list[_Stage] = []
    for number in staged:
        stages.append(_Stage(frame, number, width, frame.stages + STAGED_ROWS * sum(stage.pitch for stage in stages)))

    def block(rows: Word, columns: Word) -> None:
        strides, frame.strides = frame.strides, [*frame.strides]
        for stage in stages:
            stage.fill(rows, columns)
            frame.addresses[stage.number] = stage.start
            frame.strides[stage.number] = [*strides[stage.number][:-2], code.word(stage.pitch), code.word(stage.size)]
        loops(rows, columns)
        frame.strides = strides

    def blocks(positions: object) -> None:
        with frame.batches(axis, rows, STAGED_ROWS) as (_, high), frame.batches(axis + 1, columns, width) as (_, wide):
            block(high, wide)

    frame.outer_loops(axis, blocks)
