"""Tables of byte offsets, by which several axes of any strides pass for one side of a matrix."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Cell, Code, Number, Word
from opwright.backends.cpu.memory import Memory
from opwright.dtypes import INT64

_AT_ONCE = 8  # entries
_SLACK = 16  # entries after the end, which vectors may write or read


def new_table(code: Code, entries: int) -> Word:
    return code.stack(8 * (entries + _SLACK))


def _ramp(memory: Memory, table: Word, first: Number, stride: Word, count: Word) -> None:
    code = memory.code
    with code.filled_range(0, count, _AT_ONCE) as at:
        (table + at * 8).store(memory.ramp(at * stride + first, stride, _AT_ONCE))


def fill(
    memory: Memory, table: Word, extents: Sequence[Word], strides: Sequence[Word], start: Word, count: Word
) -> None:
    """The offsets of `count` points of a box, in row-major order from the one numbered `start`."""
    code = memory.code
    if len(extents) == 1:
        return _ramp(memory, table, start * strides[0], strides[0], count)
    digits, done = [], Cell(code, 0)
    for extent in reversed(extents):
        digits.append(Cell(code, start % extent))
        start //= extent
    with code.loop() as leave_if:
        first = sum([digit.value * stride for digit, stride in zip(digits, reversed(strides), strict=True)])
        run = code.min(extents[-1] - digits[0].value, count - done.value)
        _ramp(memory, table + done.value * 8, first, strides[-1], run)
        done.value += run
        leave_if(done.value >= count)
        digits[0].value, carry = 0, code.word(1)
        for digit, extent in zip(digits[1:], extents[-2::-1], strict=True):
            raised = digit.value + carry
            carry = raised.eq(extent)
            digit.value = code.select(carry, 0, raised)


def even_run(memory: Memory, entries: Word, stride: int, most: Word, lanes: int) -> Word:
    """How many of the offsets at `entries`, up to `most` and `lanes`, are `stride` apart."""
    code, builder = memory.code, memory.builder
    expected = memory.ramp(entries[0], code.word(stride), lanes)
    differs = builder.icmp_unsigned("!=", entries.load(vectors.vector_type(INT64, lanes)), expected)
    bits = code.word(builder.bitcast(differs, ir.IntType(lanes))) | 1 << lanes
    first = vectors.call(builder, "llvm.cttz.i64", vectors.I64, bits.register, vectors.I1(1))
    return code.min(Word(code, first), most)
