"""The schedule of a matrix product: a block of the result stays in registers while the inner axis goes by."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Variable, Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.memory import Span
from opwright.backends.cpu.program import BLOCK_ROWS
from opwright.maths.scalar import Value, fma

_LONGEST_RUN = 256  # terms that are added up by themselves first, which keeps the error of a long sum down


def _multiply_add(left: Sequence[Value], right: Sequence[Value], total: Sequence[Value]) -> list[Value]:
    return [fma(left[0], right[0], total[0])]


@contextmanager
def _runs(frame: Frame, axis: int) -> Iterator[Word]:
    """Loops over the inner axes from this one on. It gives the length of each run along the last."""
    if axis == frame.lane_axis - 1:
        with frame.batches(axis, frame.extents[axis], _LONGEST_RUN) as (_, length):
            yield length
        return
    with frame.code.filled_range(0, frame.extents[axis]) as k, frame.moved(axis, k), _runs(frame, axis + 1) as length:
        yield length


def _block(frame: Frame, row_axis: int, rows: Sequence[Word], span: Span) -> None:
    """The lanes' axis has been moved to the block's first column, but is not open yet."""
    code, (left, right), zero = frame.code, frame.values[0], frame.code.word(0)
    zeros = vectors.uniform(0, left.dtype, span.width)
    totals = [Variable(code, zeros) for _ in rows]
    with _runs(frame, row_axis + 1) as length:
        parts = [Variable(code, zeros) for _ in rows]
        with (
            code.filled_range(0, length) as k,
            frame.moved(frame.lane_axis - 1, k.opaque()),
            frame.moved(frame.lane_axis, zero, span=span),
        ):
            columns = frame.emit(right, span.width)
            for row, part in zip(rows, parts, strict=True):
                with frame.moved(row_axis, row):
                    part.set(*frame.apply(_multiply_add, [left.dtype], [frame.emit(left)], [columns], [part.get()]))
        for total, part in zip(totals, parts, strict=True):
            total.set(frame.builder.fadd(total.get(), part.get()))
    for row, total in zip(rows, totals, strict=True):
        with frame.moved(row_axis, row, binds=False), frame.moved(frame.lane_axis, zero, binds=False, span=span):
            frame.store([[total.get()]])


def run(frame: Frame) -> None:
    """The last axes are the rows, the inner ones and the columns."""
    code, program, lanes = frame.code, frame.program, frame.program.lanes
    row_axis, wide = program.reduced.index(True) - 1, program.lanes * program.registers
    height, width = frame.extents[row_axis], frame.extents[-1]
    rows = BLOCK_ROWS // 2 if frame.target.is_x86 and frame.target.name != "avx512" else BLOCK_ROWS  # for 16 registers

    def down(column: Word, span: Span) -> None:
        """The same columns of the right operand stay in cache for all rows. A last block repeats the last row."""
        with frame.moved(frame.lane_axis, column, binds=False), code.filled_range(0, height, rows) as first:
            _block(frame, row_axis, [code.min(first + i, height - 1) for i in range(rows)], span)

    def across(_: object) -> None:
        with code.range(0, width & -wide, wide) as column:
            down(column, Span(wide))
        with code.range(width & -wide, width, lanes) as column:
            down(column, Span(lanes, code.min(width - column, lanes)))

    frame.outer_loops(row_axis, across)
