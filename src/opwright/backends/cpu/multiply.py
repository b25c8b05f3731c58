"""The inner loops of every matrix product: a block of the result stays in registers while the inner axis goes by."""

from __future__ import annotations

from typing import Any

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Cell, Code, Variable, Word
from opwright.backends.cpu.matrices import panel_vectors
from opwright.backends.cpu.memory import Memory, Span
from opwright.backends.cpu.program import plain_stream
from opwright.backends.cpu.target import LINE, Target
from opwright.backends.cpu.vectors import Register
from opwright.dtypes import DType

_ROWS = 6  # with the widest panel, their totals fill three quarters of the registers
_NARROW_ROWS = 8  # of one vector each, which is enough to hide the latency of a multiply-add
_LAST_ROWS = 2


def define(dtype: DType, module: Any, name: str, target: Target) -> None:
    """name(left, row offsets, rows, inner offsets, depth, panel, pitch, result, its row offsets, columns, adds)

    Some rows of the left operand times one panel, whose rows are `pitch` bytes apart and have whole vectors. The
    product replaces what the result holds, or `adds` to it. Its bits do not depend on the rows or the columns.
    """
    code = Code(module, name, 11)
    _Multiplier(dtype, code, target).run()
    code.ret(0)


class _Multiplier:
    def __init__(self, dtype: DType, code: Code, target: Target) -> None:
        self.code, self.dtype, self.target = code, dtype, target
        self.left, self.row_offsets, self.rows, self.inner_offsets, self.depth = code.args[:5]
        self.panel, self.pitch, self.result, self.result_offsets, self.columns, self.adds = code.args[5:]
        self.lanes = target.vector_bytes // dtype.itemsize
        self.memory, self.kind = Memory(code, self.lanes, target.vector_bytes), vectors.vector_type(dtype, self.lanes)

    def _add(self, a: Register, b: Register) -> Register:
        return (self.code.builder.fadd if self.dtype.is_float else self.code.builder.add)(a, b)

    def _multiply_add(self, a: Register, b: Register, total: Register) -> Register:
        builder = self.code.builder
        if self.dtype.is_float:
            return vectors.call(builder, f"llvm.fmuladd.{vectors.suffix(self.kind)}", self.kind, a, b, total)
        return builder.add(builder.mul(a, b), total)

    def run(self) -> None:
        code = self.code
        for width in range(panel_vectors(self.target), 0, -1):
            with code.when(self.columns > (width - 1) * self.lanes):
                row = Cell(code, 0)
                # Each height is used until the rows that are left would be done sooner by the next.
                for height, spare in [(_NARROW_ROWS, 0)] if width == 1 else [(_ROWS, 2 * _LAST_ROWS), (_LAST_ROWS, 0)]:
                    with code.range(row.value, self.rows - spare, height) as first:
                        self._block(first, height, width)
                        row.value = first + height
                code.ret(0)

    def _block(self, first: Word, height: int, width: int) -> None:
        """A block that reaches past the last row repeats that."""
        code, step = self.code, self.target.vector_bytes
        rows = [code.min(first + i, self.rows - 1) for i in range(height)]
        lefts = [(self.left + self.row_offsets[row]).opaque() for row in rows]
        for row in rows:
            for at in range(0, width * step, LINE):
                self.memory.prefetch(self.result + self.result_offsets[row] + at)
        totals = [[Variable(code, vectors.uniform(0, self.dtype, self.lanes)) for _ in range(width)] for _ in rows]
        panel, following = Cell(code, self.panel), self.row_offsets + (first + height) * 8
        with code.range(self.inner_offsets, self.inner_offsets + self.depth * 8, 8) as entry:
            offset, rights = entry[0], [(panel.value + i * step).load(self.kind) for i in range(width)]
            # The next block's rows are fetched in turn. Past the end, the table has offsets that do no harm.
            self.memory.prefetch(self.left + offset + (following + (entry & 56))[0])
            for left, row_totals in zip(lefts, totals, strict=True):
                element = (left + offset).load(vectors.vector_type(self.dtype, 1))
                factor = vectors.spread(code.builder, element, self.lanes)
                for right, total in zip(rights, row_totals, strict=True):
                    total.set(self._multiply_add(factor, right, total.get()))
            panel.value += self.pitch
        self._store([self.result + self.result_offsets[row] for row in rows], totals)

    def _store(self, rows: list[Word], totals: list[list[Variable]]) -> None:
        """Every load comes before any store, or a repeated row would be added twice."""
        code, stream, width = self.code, plain_stream(self.dtype), len(totals[0])
        spans = [*[Span(self.lanes)] * (width - 1), Span(self.lanes, self.columns - (width - 1) * self.lanes)]
        places = [
            (row, i * self.lanes, spans[i], total)
            for row, row_totals in zip(rows, totals, strict=True)
            for i, total in enumerate(row_totals)
        ]
        with code.when(self.adds):
            for row, column, span, total in places:
                total.set(self._add(self.memory.load(stream, row, row, column, span), total.get()))
        for row, column, span, total in places:
            self.memory.store(stream, row + column * self.dtype.itemsize, row, {0: total.get()}, span)
