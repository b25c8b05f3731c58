"""Sorts a row by way of entries: signed integers in the thread's scratch, which compare as its elements do.

An entry is an element's key, or for a stable order the key above the element's position. A key of 64 bits loses its
last bits to that, so entries that agree in the rest are sorted once more by those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from opwright.backends.cpu import bits, networks, vectors
from opwright.backends.cpu.code import Cell, Number, Variable, Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.memory import Span
from opwright.backends.cpu.program import Sorting, routine_name
from opwright.backends.cpu.vectors import I1, I64, Register
from opwright.dtypes import INT64, DType
from opwright.maths import keys
from opwright.maths.scalar import Value

Step = Callable[[Word, Span, Register], None]  # It is given a position, the lanes from there on, and their elements.


class Row(Protocol):
    length: Word

    def each(self, step: Step) -> None: ...

    def at(self, position: Word) -> Register: ...


class NestRow:
    """The first value of a nest, along its last axis."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self.length = frame, frame.extents[-1]

    def each(self, step: Step) -> None:
        frame, lanes = self._frame, self._frame.program.lanes
        frame.steps(self.length, lambda at: step(at, frame.span, frame.emit(frame.values[0][0], lanes)), lanes, lanes)

    def at(self, position: Word) -> Register:
        with self._frame.moved(self._frame.lane_axis, position, span=Span(1)):
            return self._frame.emit(self._frame.values[0][0])


def _leading_zeros(word: Word) -> Word:
    return Word(word.code, vectors.call(word.code.builder, "llvm.ctlz.i64", I64, word.register, I1(0)))


class Ranking:
    """For one row. `entries` and `spare` have room for all its elements, and `program.SORT_SLACK` bytes more."""

    def __init__(self, frame: Frame, row: Row, entries: Word, spare: Word, descending: bool, is_stable: bool) -> None:
        self.frame, self.code, self.builder, self.row = frame, frame.code, frame.builder, row
        self.entries, self.spare, self.descending, self.is_stable = entries, spare, descending, is_stable
        self.element = frame.values[0][0]
        self.key_type = keys.key_type(self.element.dtype)
        is_narrow = frame.program.effect.phase == "narrow"
        self.dtype = INT64 if is_stable and not is_narrow else self.key_type
        self.is_cut = is_stable and self.key_type is INT64
        fixed = keys.spare_bits(self.element.dtype) if is_narrow else 32
        self.position_bits = self.code.word(64) - _leading_zeros(row.length) if self.is_cut else self.code.word(fixed)
        self.position_mask = (self.code.word(1) << self.position_bits) - 1
        if self.is_cut:
            self._least, self._shift = self._range()

    def computed(self, function: Callable[[Value], Value], dtype: DType, register: Register) -> Register:
        return self.frame.apply(lambda given: [function(given[0])], [dtype], [register])[0]

    def key(self, elements: Register) -> Register:
        return self.computed(functools.partial(keys.key_of, descending=self.descending), self.element.dtype, elements)

    def _range(self) -> tuple[Word, Word]:
        """The least key, and how many leading bits no key needs once that is taken off."""
        builder, lanes, ends = self.builder, self.frame.program.lanes, []
        for end in INT64.largest, INT64.smallest:
            ends.append(Variable(self.code, vectors.uniform(end, INT64, lanes)))

        def step(_: Word, span: Span, elements: Register) -> None:
            for end, better in zip(ends, (networks.least, networks.greatest), strict=True):
                found = better(builder, end.get(), self.key(elements))
                end.set(builder.select(self.frame.memory.mask(span), found, end.get()))

        self.row.each(step)
        low, high = (
            networks.extreme(self.code, "smin", ends[0].get()),
            networks.extreme(self.code, "smax", ends[1].get()),
        )
        return low, _leading_zeros((high - low) | 1)

    def _spread(self, word: Word, like: Register) -> Register:
        return self.frame.memory.spread(word, like.type.count)

    def _stretched(self, key: Register) -> Register:
        builder = self.builder
        moved = builder.shl(builder.sub(key, self._spread(self._least, key)), self._spread(self._shift, key))
        return builder.xor(moved, vectors.uniform(INT64.smallest, INT64, key.type.count))

    def entry(self, position: Word, elements: Register) -> Register:
        builder, key, width = self.builder, self.key(elements), elements.type.count
        if not self.is_stable:
            return key
        if self.is_cut:
            upper = builder.and_(self._stretched(key), self._spread(self.position_mask ^ -1, key))
        else:
            wide = builder.zext(key, vectors.vector_type(self.dtype, width))
            upper = builder.shl(wide, self.frame.memory.spread(self.position_bits, width, self.dtype))
        return builder.or_(upper, self.frame.memory.ramp(position, self.code.word(1), width, self.dtype))

    def enter_all(self, visit: Step | None = None) -> None:
        def step(position: Word, span: Span, elements: Register) -> None:
            (self.entries + position * self.dtype.itemsize).store(self.entry(position, elements))
            if visit:
                visit(position, span, elements)

        self.row.each(step)

    def append(self, end: Cell, vector: Register, mask: Register) -> None:
        """Writes the lanes at which the mask holds to an address, and moves that on."""
        size = vectors.bytes_of(vector.type.element)
        lanes = self.frame.target.vector_bytes // size
        for start in range(0, vector.type.count, lanes):
            kept = bits.packed(self.code, mask) >> start & (1 << lanes) - 1
            piece, wanted = vectors.part(self.builder, vector, start, lanes), bits.unpacked(kept, lanes)
            end.value.store(networks.compressed(self.code, self.frame.target, piece, wanted))
            end.value += bits.count(kept) * size

    def read(self, position: Number) -> Word:
        loaded = (self.entries + position * self.dtype.itemsize).load(vectors.element_type(self.dtype))
        return Word(self.code, self.builder.sext(loaded, I64))

    def sort_entries(self, count: Number, first: Number = 0) -> None:
        start = self.entries + first * self.dtype.itemsize
        self.code.call(routine_name(Sorting(self.dtype)), start, self.spare, count)

    def sort(self, count: Word, wanted: Number | None = None) -> None:
        """Only the first `wanted` entries have to end up right."""
        self.sort_entries(count)
        if self.is_cut:
            with self.code.when(self._shift < self.position_bits):
                self._refine(count, count if wanted is None else wanted)

    def _refine(self, count: Word, wanted: Number) -> None:
        code, builder, lanes = self.code, self.builder, self.frame.target.vector_bytes // 8
        at, kind, mask = Cell(code, 0), vectors.vector_type(INT64, lanes), self.position_mask
        with code.loop() as leave_if:
            leave_if(at.value >= wanted)
            pair: Sequence[Register] = [(self.entries + (at.value + i) * 8).load(kind) for i in range(2)]
            agree = builder.icmp_unsigned("<=", builder.xor(*pair), self._spread(mask, pair[0]))
            with code.either(found := bits.packed(code, agree), likely=False) as (some, none):
                with some:
                    at.value = self._refined_run(at.value + bits.first(found), count)
                with none:
                    at.value += lanes

    def _refined_run(self, first: Word, count: Word) -> Word:
        """Gives where the run ends. Mostly its elements are equal, and then it is in order already."""
        code, mask = self.code, self.position_mask
        end, before, disorder, head = Cell(code, first), Cell(code, 0), Cell(code, 0), self.entries[first] | mask
        with code.loop() as leave_if, self.frame.emit.scope():
            leave_if((end.value >= count) | (self.entries[end.value] | mask).ne(head))
            position = self.entries[end.value] & mask
            lost = self.frame.scalar(self._stretched(self.key(self.row.at(position)))) & mask
            entry = self.entries[end.value] = lost << self.position_bits | position
            disorder.value |= entry < before.value
            before.value, end.value = entry, end.value + 1
        with code.when(disorder.value):
            self.sort_entries(end.value - first, first)
        return code.max(end.value, first + 1)
