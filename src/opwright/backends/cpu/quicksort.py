"""The routine that sorts signed integers in a thread's scratch, which all sorts and selections share.

It is a quicksort that splits a register at a time, from one buffer into a second and back. Short stretches go through
a sorting network. Each stretch knows the bounds of its keys, which ends the splitting of equal ones.
"""

from __future__ import annotations

import functools
from typing import Any

from opwright.backends.cpu import bits, networks, vectors
from opwright.backends.cpu.code import Cell, Code, Word
from opwright.backends.cpu.memory import Memory, Span
from opwright.backends.cpu.program import plain_stream
from opwright.backends.cpu.target import Target
from opwright.backends.cpu.vectors import I64, Register
from opwright.dtypes import DType

_SAMPLED_LEVELS = 64  # Below so many splits the bounds are halved instead, so no input takes quadratic time.
_MOST_WAITING = _SAMPLED_LEVELS + 66
_SCRAMBLE = 0x2545F4914F6CDD1D  # It is odd, and so spreads the samples in a way that no regular input follows.


class _Quicksort:
    """sort(keys, spare, count). Both buffers may be read a network's worth of registers beyond the count."""

    def __init__(self, code: Code, dtype: DType, target: Target) -> None:
        self.code, self.builder, self.dtype, self.target = code, code.builder, dtype, target
        self.lanes, self.size = target.vector_bytes // dtype.itemsize, dtype.itemsize
        self.registers = 16 if target.name == "avx512" else 8  # That is half of those that there are.
        self.memory, self.kind = Memory(code, self.lanes, target.vector_bytes), vectors.vector_type(dtype, self.lanes)

    def _network(self, source: Word, destination: Word, count: Word, registers: int) -> None:
        """For more elements than half as many registers hold."""
        code, lanes, rows = self.code, self.lanes, []
        starts = range(0, registers * lanes, lanes)
        spans = [Span(lanes, code.max(code.min(count - at, lanes), 0)) for at in starts]
        spans[: registers // 2] = [Span(lanes)] * (registers // 2)
        for start, span in zip(starts, spans, strict=True):
            row = (source + start * self.size).load(self.kind)
            padding = vectors.uniform(self.dtype.largest, self.dtype, lanes)
            rows.append(self.builder.select(self.memory.mask(span), row, padding))
        for start, span, row in zip(starts, spans, networks.in_order(self.builder, self.target, rows), strict=True):
            self.memory.store(plain_stream(self.dtype), destination + start * self.size, count, {0: row}, span)

    def _short(self, source: Word, destination: Word, count: Word, registers: int = 1) -> None:
        if registers == self.registers:
            return self._network(source, destination, count, registers)
        with self.code.either(count <= registers * self.lanes) as (fits, otherwise):
            with fits:
                self._network(source, destination, count, registers)
            with otherwise:
                self._short(source, destination, count, 2 * registers)

    def _pivot(self, source: Word, count: Word) -> Word:
        """Tukey's median of three medians of three."""
        code, gap = self.code, count // 9
        noise = (count + source) * _SCRAMBLE

        def sample(i: int) -> Word:
            place = source + (gap * i + (((noise >> 16 + 4 * i) & 255) * gap >> 8)) * self.size
            return Word(code, self.builder.sext(place.load(self.kind.element), I64))

        def median(a: Word, b: Word, c: Word) -> Word:
            return code.max(code.min(a, b), code.min(code.max(a, b), c))

        return median(*[median(*map(sample, range(i, 9, 3))) for i in range(3)])

    def _split(self, source: Word, destination: Word, count: Word, pivot: Word) -> Word:
        """Gives how many elements are not above the pivot. Each register is written whole to both ends of the gap."""
        code, builder, lanes, size = self.code, self.builder, self.lanes, self.size
        bound, odd = self.memory.spread(pivot, lanes, self.dtype), count & lanes - 1
        split = functools.partial(networks.split, code, self.target)

        def counted(mask: Register) -> Word:
            return bits.count(bits.packed(code, mask)) * size

        # The odd elements go first, so that the two stores of each later step lie either apart or in the same place.
        first, valid = source.load(self.kind), self.memory.mask(Span(lanes, odd))
        is_low = builder.and_(builder.icmp_signed("<=", first, bound), valid)
        is_high = builder.xor(is_low, valid)
        last = destination + (count - lanes) * size
        destination.store(split(first, is_low))
        last.store(split(first, builder.not_(is_high)))
        low, gap = Cell(code, destination + counted(is_low)), Cell(code, (count - odd - lanes) * size)
        with code.filled_range(source + odd * size, source + count * size, lanes * size) as address:
            vector = address.load(self.kind)
            is_low = builder.icmp_signed("<=", vector, bound)
            both = split(vector, is_low)
            low.value.store(both)
            (low.value + gap.value).store(both)
            low.value += counted(is_low)
            gap.value -= lanes * size
        return (low.value - destination) // size

    def _fill(self, destination: Word, count: Word, key: Word) -> None:
        vector = self.memory.spread(key, self.lanes, self.dtype)
        with self.code.filled_range(0, count, self.lanes) as at:
            (destination + self.code.min(at, count - self.lanes) * self.size).store(vector)

    def define(self) -> None:
        code, (keys, spare, whole) = self.code, self.code.args
        stretch = start, count, depth, low, high = [
            Cell(code, first) for first in (0, whole, 0, self.dtype.smallest, self.dtype.largest)
        ]
        waiting = code.stack(_MOST_WAITING * len(stretch) * 8)
        top = Cell(code, waiting)
        with code.loop():
            is_spare, offset = depth.value & 1, start.value * self.size
            source, other = (code.select(is_spare, a, b) + offset for a, b in ((spare, keys), (keys, spare)))
            is_short = count.value <= self.registers * self.lanes
            with code.either(is_short | low.value.eq(high.value)) as (finish, divide):
                with finish:
                    with code.either(is_short) as (short, equal):
                        with short:
                            self._short(source, keys + offset, count.value)
                        with equal:
                            self._fill(keys + offset, count.value, low.value)
                    code.ret_if(top.value.eq(waiting), 0)
                    top.value -= len(stretch) * 8
                    for position, cell in enumerate(stretch):
                        cell.value = top.value[position]
                with divide:
                    middle = (low.value & high.value) + ((low.value ^ high.value) >> 1)
                    pivot = code.select(depth.value < _SAMPLED_LEVELS, self._pivot(source, count.value), middle)
                    pivot = code.min(pivot, high.value - 1)
                    lows = self._split(source, other, count.value, pivot)
                    depth.value += 1
                    upper = start.value + lows, count.value - lows, depth.value, pivot + 1, high.value
                    for position, word in enumerate(upper):
                        top.value[position] = word
                    top.value += len(stretch) * 8
                    count.value, high.value = lows, pivot
        code.ret(0)


def define(dtype: DType, module: Any, name: str, target: Target) -> None:
    _Quicksort(Code(module, name, 3), dtype, target).define()
