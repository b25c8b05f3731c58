"""Sorts and splits the signed integers in a few registers, without a branch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opwright.backends.cpu import bits, vectors
from opwright.backends.cpu.code import Code, Word
from opwright.backends.cpu.target import Target
from opwright.backends.cpu.transpose import zipped
from opwright.backends.cpu.vectors import Builder, Register, call, shuffle, suffix
from opwright.dtypes import BOOL, INT32, UINT8


def least(builder: Builder, a: Register, b: Register) -> Register:
    return call(builder, f"llvm.smin.{suffix(a.type)}", a.type, a, b)


def greatest(builder: Builder, a: Register, b: Register) -> Register:
    return call(builder, f"llvm.smax.{suffix(a.type)}", a.type, a, b)


def extreme(code: Code, name: str, vector: Register) -> Word:
    """The least ("smin") or the greatest ("smax") of the lanes."""
    found = call(code.builder, f"llvm.vector.reduce.{name}.{suffix(vector.type)}", vector.type.element, vector)
    return Word(code, code.builder.sext(found, vectors.I64))


def _odd_even_merges(count: int) -> Iterator[tuple[int, int]]:
    """The exchanges of Batcher's network for a power of two."""
    for size in (1 << level for level in range(count.bit_length() - 1)):
        for gap in (size >> level for level in range(size.bit_length())):
            for i in range(gap % size, count - gap):
                if (i - gap % size) // gap % 2 == 0 and i // (2 * size) == (i + gap) // (2 * size):
                    yield i, i + gap


def in_order(builder: Builder, target: Target, registers: Sequence[Register]) -> Sequence[Register]:
    """The same elements, sorted. Both the registers and their lanes are a power of two in number.

    Each lane's column is sorted first, which takes no shuffle, and then the columns go through bitonic merges.
    """
    rows, lanes = list(registers), range(registers[0].type.count)

    has_extremes = target.name == "avx512" or registers[0].type.element.width < 64

    def exchanged(a: Register, b: Register, is_upper: Register) -> tuple[Register, Register]:
        """The lesser and the greater, or the other way round in the upper lanes."""
        if has_extremes:
            low, high = least(builder, a, b), greatest(builder, a, b)
            return builder.select(is_upper, high, low), builder.select(is_upper, low, high)
        # One comparison serves both. If LLVM could see through it, it would make two.
        order = vectors.opaque(builder, builder.sext(builder.icmp_signed(">", a, b), a.type))
        swaps = builder.icmp_signed("<", builder.xor(order, builder.sext(is_upper, a.type)), a.type(None))
        return builder.select(swaps, b, a), builder.select(swaps, a, b)

    def exchange(i: int, j: int) -> None:
        rows[i], rows[j] = exchanged(rows[i], rows[j], vectors.uniform(0, BOOL, len(lanes)))

    def exchange_lanes(i: int, j: int, mask: int) -> None:
        picks, is_upper = [lane ^ mask for lane in lanes], vectors.sequence([n > n ^ mask for n in lanes], BOOL)
        own, other = exchanged(rows[i], shuffle(builder, rows[j], None, picks), is_upper)
        rows[j] = shuffle(builder, other, None, picks)
        rows[i] = own

    for pair in _odd_even_merges(len(rows)):
        exchange(*pair)
    for level in range(len(lanes).bit_length() - 1):
        for i in range((len(rows) + 1) // 2):
            exchange_lanes(i, len(rows) - 1 - i, (2 << level) - 1)
        for bit in reversed(range(level)):
            for i in range(len(rows)):
                exchange_lanes(i, i, 1 << bit)
        for gap in (len(rows) >> shift for shift in range(1, len(rows).bit_length())):
            for i in [i for i in range(len(rows)) if not i & gap]:
                exchange(i, i + gap)
    return zipped(builder, rows)


def _splits() -> bytearray:
    """For each byte, the positions of its set bits and then those of the others."""
    rows = [sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)]
    return bytearray(position for row in rows for position in row)


def compressed(code: Code, target: Target, vector: Register, mask: Register, rest: Register | None = None) -> Register:
    """The lanes of one register at which the mask holds, and then the further lanes of `rest` if that is given."""
    if target.name == "avx2":
        return split(code, target, vector, mask)
    name = f"llvm.experimental.vector.compress.{suffix(vector.type)}"
    return call(code.builder, name, vector.type, vector, mask, vector if rest is None else rest)


def split(code: Code, target: Target, vector: Register, mask: Register) -> Register:
    """The lanes of one register at which the mask holds, and then the others."""
    builder, lanes = code.builder, vector.type.count
    if target.name != "avx2":
        others = compressed(code, target, vector, builder.not_(mask))
        return compressed(code, target, vector, mask, shuffle(builder, others, None, range(lanes - 1, -1, -1)))
    words = vectors.vector_type(INT32, 8)
    each_word = builder.bitcast(builder.sext(mask, vector.type), words)
    byte = bits.packed(code, builder.icmp_signed("<", each_word, vectors.uniform(0, INT32, 8)))
    entry = bits.constant_bytes(code, "splits", _splits) + byte * 8
    picks = builder.zext(entry.load(vectors.vector_type(UINT8, 8)), words)
    moved = call(builder, "llvm.x86.avx2.permd", words, builder.bitcast(vector, words), picks)
    return builder.bitcast(moved, vector.type)
