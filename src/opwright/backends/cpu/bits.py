"""Masks kept as bits in memory, and turned into lists of positions without a branch."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Cell, Code, Word
from opwright.backends.cpu.target import Target
from opwright.backends.cpu.vectors import I1, I8, I16, I64, Register, call
from opwright.dtypes import UINT16

WORD = 64  # bits
SPARE_BYTES = 64  # a list is written by whole vectors, up to so far past its end


def packed(code: Code, mask: Register) -> Word:
    return code.word(code.builder.bitcast(mask, ir.IntType(mask.type.count)))


def count(bits: Word) -> Word:
    return Word(bits.code, call(bits.code.builder, "llvm.ctpop.i64", I64, bits.register))


def unpacked(bits: Word, lanes: int) -> Register:
    return bits.code.builder.bitcast(bits.narrow(ir.IntType(lanes)), ir.VectorType(I1, lanes))


def first(bits: Word) -> Word:
    """The position of the lowest bit that is set."""
    return Word(bits.code, call(bits.code.builder, "llvm.cttz.i64", I64, bits.register, I1(0)))


def constant_bytes(code: Code, name: str, make: Callable[[], bytearray]) -> Word:
    if name not in code.module.globals:
        entries = make()
        table = ir.GlobalVariable(code.module, ir.ArrayType(I8, len(entries)), name)
        table.initializer, table.global_constant = ir.Constant(table.value_type, entries), True
        table.linkage, table.align = "private", 64
    return code.symbol(name)


def _set_bits() -> bytearray:
    """For each byte, the positions of its set bits as eight 16-bit numbers."""
    rows = [([bit for bit in range(8) if byte >> bit & 1] + [0] * 8)[:8] for byte in range(256)]
    return bytearray(byte for row in rows for position in row for byte in position.to_bytes(2, "little"))


def list_set(code: Code, target: Target, words: Word, length: Word, positions: Word) -> Word:
    """Write the position of each set bit as 16 bits, and count them. The last word is 0 beyond `length` bits."""
    builder, compresses = code.builder, "+avx512vbmi2" in target.features and target.name == "avx512"
    width, cursor = 32 if compresses else 8, Cell(code, positions)
    kind = vectors.vector_type(UINT16, width)
    with code.filled_range(0, length, WORD) as start:
        word = words[start >> 6]
        base = vectors.spread(builder, vectors.from_scalar(builder, start.narrow(I16)), width)
        for shift in range(0, WORD, width):
            piece = (word >> shift) & ((1 << width) - 1)
            if compresses:
                mask = unpacked(piece, width)
                every = builder.add(base, vectors.sequence(range(shift, shift + width), UINT16))
                found = call(builder, "llvm.x86.avx512.mask.compress.v32i16", kind, every, every, mask)
            else:
                found = builder.add(base, vectors.uniform(shift, UINT16, width))
                found = builder.add(found, (constant_bytes(code, "set_bits", _set_bits) + piece * 16).load(kind))
            cursor.value.store(found)
            cursor.value += count(piece) * 2
    return (cursor.value - positions) >> 1


def position(positions: Word, entry: Word) -> Word:
    return positions.code.word((positions + entry * 2).load(I16))
