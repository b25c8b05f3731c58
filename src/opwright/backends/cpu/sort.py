"""The sort schedule. Its last two numbers are how many owners share a row, and the bytes of scratch.

Each owner reads the whole row, keeps one range of its entries, and counts those below, which says where its own go. So
owners never wait for each other, and the result does not depend on how many there are.
"""

from __future__ import annotations

from opwright.backends.cpu import bits, vectors
from opwright.backends.cpu.code import Cell, Variable, Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.memory import Span
from opwright.backends.cpu.ranking import NestRow, Ranking
from opwright.backends.cpu.vectors import I64, Register
from opwright.dtypes import BOOL
from opwright.ir.kinds.rowwise import Order
from opwright.maths import keys
from opwright.maths.scalar import Value, constant

_ELEMENTS_PER_SAMPLE, _MOST_SAMPLES = 64, 2048


class _RowSort:
    def __init__(self, frame: Frame) -> None:
        order = frame.program.effect.record
        assert isinstance(order, Order)
        self.frame, self.code, self.builder, self.order = frame, frame.code, frame.builder, order
        self.row, (self.owners, scratch) = NestRow(frame), frame.numbers[-2:]
        self.ranking = Ranking(frame, self.row, frame.stages, frame.stages + (scratch >> 1), *order)
        self.dtype, self.lanes = frame.values[0][0].dtype, frame.program.lanes
        self.keeps_signs = self.dtype.is_float and not order.gives_positions
        self.has_lost = Variable(self.code, vectors.uniform(0, BOOL, self.lanes))  # It says whose key lost some bits.

    def _counted(self, mask: Register) -> Word:
        return bits.count(bits.packed(self.code, mask))

    def _look(self, _: Word, span: Span, elements: Register) -> None:
        def is_lost(x: Value) -> Value:
            return x.bits.eq(x.bits.dtype.smallest) | (x.ne(x) & x.bits.ne(x.like(float("nan")).bits))

        if self.keeps_signs:
            lost = self.builder.and_(self.ranking.computed(is_lost, self.dtype, elements), self.frame.memory.mask(span))
            self.has_lost.set(self.builder.or_(self.has_lost.get(), lost))

    def _bounds(self) -> tuple[Word, Word]:
        """The least entry of this owner and of the next, from a sample that is the same for all."""
        code, ranking, owner, length = self.code, self.ranking, self.frame.first_owned, self.row.length
        samples = code.min(length // _ELEMENTS_PER_SAMPLE + 1, _MOST_SAMPLES)
        gap = length // samples
        with code.filled_range(0, samples) as sample, self.frame.emit.scope():
            position = sample * gap + ((sample * 157 & 255) * gap >> 8)  # No period of the row should hide a value.
            (ranking.entries + sample * ranking.dtype.itemsize).store(ranking.entry(position, self.row.at(position)))
        ranking.sort_entries(samples)
        kept = ranking.position_mask ^ -1 if ranking.is_cut else code.word(-1)  # One owner refines a whole run.
        low, high = (ranking.read(samples * (owner + i) // self.owners) & kept for i in range(2))
        return code.select(owner, low, ranking.dtype.smallest), high

    def _enter_own(self, below: Cell, count: Cell) -> None:
        builder, memory, ranking = self.builder, self.frame.memory, self.ranking
        low, high = (memory.spread(bound, self.lanes, ranking.dtype) for bound in self._bounds())
        is_last = memory.mask(Span(self.lanes, (self.frame.first_owned + 1).eq(self.owners) * self.lanes))
        end = Cell(self.code, ranking.entries)

        def step(position: Word, span: Span, elements: Register) -> None:
            entry, valid = ranking.entry(position, elements), memory.mask(span)
            is_below = builder.and_(builder.icmp_signed("<", entry, low), valid)
            is_under = builder.and_(builder.or_(builder.icmp_signed("<", entry, high), is_last), valid)
            ranking.append(end, entry, builder.and_(is_under, builder.not_(is_below)))
            below.value += self._counted(is_below)
            self._look(position, span, elements)

        self.row.each(step)
        count.value = (end.value - ranking.entries) // ranking.dtype.itemsize

    def _write(self, source: Word, first: Word, count: Word, are_entries: bool = True) -> None:
        frame, ranking, (place,) = self.frame, self.ranking, self.frame.program.copies[0].writes
        stored, kind = frame.streams[place.stream].dtype, ranking.dtype
        assert stored is not None

        def result(entry: Value) -> Value:
            if self.order.gives_positions:
                return (entry & frame.given([kind], [frame.memory.spread(ranking.position_mask, 1, kind)])[0]).to(
                    stored
                )
            if not are_entries:
                return entry.view(self.dtype).to(stored)
            return keys.element_of(entry, self.dtype, self.order.descending).to(stored)

        def step(position: Word) -> None:
            entries = (source + position * kind.itemsize).load(vectors.vector_type(kind, self.lanes))
            frame.store_at([place], [ranking.computed(result, kind, entries)])

        with frame.moved(frame.lane_axis, first, binds=False):
            frame.steps(count, step, self.lanes, self.lanes)

    def _restore_signs(self, count: Word) -> None:
        """The zeros and the NaNs are written once more, as they came."""
        frame, code, builder, ranking = self.frame, self.code, self.builder, self.ranking
        values = [frame.emit(constant(number, self.dtype), self.lanes) for number in (0, float("nan"))]
        with code.filled_range(0, 2) as turn, frame.emit.scope():
            key = ranking.key(builder.select(builder.trunc(turn.register, vectors.I1), *values))
            first, end = Cell(code, 0), Cell(code, ranking.spare)

            def step(_: Word, span: Span, elements: Register) -> None:
                own, valid = ranking.key(elements), frame.memory.mask(span)
                first.value += self._counted(builder.and_(builder.icmp_signed("<", own, key), valid))
                equal = builder.and_(builder.icmp_signed("==", own, key), valid)
                ranking.append(end, builder.bitcast(elements, own.type), equal)

            wanted = Word(code, builder.sext(vectors.lane(builder, key), I64))
            with code.when((ranking.read(0) <= wanted) & (wanted <= ranking.read(count - 1))), frame.emit.scope():
                self.row.each(step)
                self._write(ranking.spare, first.value, (end.value - ranking.spare) // ranking.dtype.itemsize, False)

    def run(self) -> None:
        frame, code = self.frame, self.code
        below, count = Cell(code, 0), Cell(code, self.row.length)
        with code.either(self.owners > 1) as (shared, alone):
            with shared, frame.emit.scope():
                self._enter_own(below, count)
            with alone, frame.emit.scope():
                self.ranking.enter_all(self._look)
        self.ranking.sort(count.value)
        self._write(self.ranking.entries, below.value, count.value)
        if self.keeps_signs:
            has_lost = code.word(vectors.any_lane(self.builder, self.has_lost.get()))
            with code.when(has_lost & (count.value > 0), likely=False), frame.emit.scope():
                self._restore_signs(count.value)


def run(frame: Frame) -> None:
    frame.outer_loops(frame.rank - 1, lambda _: _RowSort(frame).run())
