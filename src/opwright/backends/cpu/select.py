"""The select schedule. Its last three numbers are k, the room for candidates, and the bytes of scratch.

A row goes by in batches, and the elements whose keys are within a bound become candidates. When there are many, they
are sorted, the best k stay, and the last of those tightens the bound. The first bound comes from a sample. A state
with fewer than k elements is filled up with the position -1.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from opwright.backends.cpu import bits, networks, vectors
from opwright.backends.cpu.code import Cell, Variable, Word
from opwright.backends.cpu.frame import AHEAD_BYTES, Frame
from opwright.backends.cpu.memory import Span
from opwright.backends.cpu.program import SELECT_BATCH, SPARE_CANDIDATES, plain_stream
from opwright.backends.cpu.ranking import NestRow, Ranking, Step
from opwright.backends.cpu.vectors import I64, Register
from opwright.dtypes import INT64
from opwright.ir.kinds.rowwise import Order
from opwright.maths.keys import last_element

_CANDIDATE_COST = 256  # A candidate takes as long as sampling so many elements.
_SORTED_WHOLE = 62  # In a row of at most so many elements beyond 2k, all are candidates.
_MOST_ROUNDS = 3  # For a larger k, sorting is quicker than finding the best k times.


class _Candidates:
    """Elements and their positions in the scratch, in the order in which they came."""

    def __init__(self, frame: Frame, start: Word) -> None:
        self._frame, self._room, self._start = frame, frame.numbers[-2], start
        self._stream = plain_stream(frame.values[0][0].dtype)
        self._size, self.length = frame.values[0][0].dtype.itemsize, frame.code.word(0)

    def put(self, place: Word, element: Register, position: Register) -> None:
        self._frame.memory.store_packed(self._stream, self._start + place * self._size, element, element.type.count)
        (self._start + (self._room + place) * 8).store(position)

    def at(self, position: Word) -> Register:
        return self._frame.memory.load_one(self._stream, self._start + position * self._size)

    def position(self, place: Word) -> Register:
        return (self._start + (self._room + place) * 8).load(vectors.vector_type(INT64, 1))

    def each(self, step: Step) -> None:
        code, lanes = self._frame.code, self._frame.program.lanes
        with code.filled_range(0, self.length, lanes) as at:
            elements = self._frame.memory.load(self._stream, self._start + at * self._size, at, 0, Span(lanes))
            step(at, Span(lanes, code.min(self.length - at, lanes)), elements)


class _Selection:
    def __init__(self, frame: Frame, seen: Word) -> None:
        order = frame.program.effect.record
        assert isinstance(order, Order)
        self.frame, self.code, self.builder, self.descending = frame, frame.code, frame.builder, order.descending
        (self.k, room, _), self.writes = frame.numbers[-3:], frame.program.copies[0].writes
        self.buffers = frame.stages, frame.stages + room * 8
        # The candidates move between two places each time that they are sorted.
        self.here, self.there = (Cell(self.code, frame.stages + room * offset) for offset in (16, 32))
        self.keys = Ranking(frame, NestRow(frame), *self.buffers, self.descending, False)
        self.count, self.bound = Cell(self.code, 0), Cell(self.code, self.keys.dtype.largest)
        self.seen, self.is_new = seen, Cell(self.code, seen.eq(0))

    @property
    def candidates(self) -> _Candidates:
        return _Candidates(self.frame, self.here.value)

    def _add(self, element: Register, position: Register) -> None:
        self.candidates.put(self.count.value, element, position)
        self.count.value += self.frame.scalar(position) >= 0

    def _tighten(self, kth: Register) -> None:
        """A later element has to beat the k-th best, since it would lose a tie."""
        key = Word(self.code, self.builder.sext(vectors.lane(self.builder, self.keys.key(kth)), I64))
        self.bound.value = self.code.min(self.bound.value, self.code.max(key, self.keys.dtype.smallest + 1) - 1)

    def _distances(self, place: Word) -> list[Word]:
        return [place * self.frame.indirect_strides[stream][0] for stream, _ in self.writes]

    def _kept(self, place: Word) -> list[Register]:
        """An element of the state that earlier tiles left, and its position."""
        return [*map(self.frame.load_written, self.writes, self._distances(place))]

    def _write_state(self) -> None:
        frame, code, dtype = self.frame, self.code, self.frame.values[0][0].dtype
        with code.range(self.count.value, self.k) as place:
            self.candidates.put(
                place, vectors.uniform(last_element(dtype, self.descending), dtype, 1), vectors.uniform(-1, INT64, 1)
            )
        with code.filled_range(0, self.k) as place:
            items = self.candidates.at(place), self.candidates.position(place)
            for write, item, distance in zip(self.writes, items, self._distances(place), strict=True):
                frame.store_at([write], [item], distance)

    def _keys_here(self) -> Register:
        frame = self.frame
        return self.keys.key(frame.emit(frame.values[0][0], frame.span.width))

    def _sample(self) -> None:
        """Of the best keys of about 2k groups of elements, the k-th is a bound that at least k elements meet."""
        frame, code, builder = self.frame, self.code, self.builder
        lanes, dtype = frame.program.lanes, self.keys.dtype
        groups, length, gap = (2 * self.k + lanes - 1) & -lanes, frame.extents[-1], Cell(code, 1)
        with code.loop() as leave_if:
            leave_if(gap.value * gap.value * self.k * _CANDIDATE_COST >= length)
            gap.value *= 2
        with code.filled_range(0, groups, lanes) as first:
            best = Variable(code, vectors.uniform(dtype.largest, dtype, lanes))
            with code.range(first, length, groups * gap.value) as start:  # noqa: SIM117
                with frame.moved(frame.lane_axis, start, span=Span(lanes, code.min(length - start, lanes))):
                    better = networks.least(builder, best.get(), self._keys_here())
                    best.set(builder.select(frame.memory.mask(frame.span), better, best.get()))
            (self.keys.entries + first * dtype.itemsize).store(best.get())
        self.keys.sort_entries(groups)
        self.bound.value = code.min(self.bound.value, self.keys.read(self.k - 1))

    def _mark(self, length: Word, marks: Word) -> Word:
        """Leaves a bit for each element of a batch that is within the bound, and gives whether there is one."""
        frame, found, width = self.frame, Cell(self.code, 0), self.frame.program.lanes * self.frame.program.registers
        for word in range(0, SELECT_BATCH // 8, 16):
            (marks + word).store(vectors.uniform(0, INT64, 2))

        def step(position: Word) -> None:
            bound = frame.memory.spread(self.bound.value, frame.span.width, self.keys.dtype)
            within = self.builder.icmp_signed("<=", self._keys_here(), bound)
            word = bits.packed(self.code, self.builder.and_(within, frame.memory.mask(frame.span)))
            found.value |= word
            if frame.span.width == bits.WORD:
                marks[position >> 6] = word
            else:
                marks[position >> 6] |= word << (position & 63)
            with self.code.when(frame.is_uncached, likely=False):
                for number in frame.loaded:
                    frame.prefetch_step(number, AHEAD_BYTES)

        frame.steps(length, step, frame.program.lanes, width)
        return found.value

    def _add_listed(self, start: Word, listed: Word, count: Word) -> None:
        frame = self.frame
        with self.code.when(self.is_new.value.eq(0)), self.code.filled_range(0, self.k) as place:
            self._add(*self._kept(place))
        with self.code.filled_range(0, count) as entry:  # noqa: SIM117
            with frame.moved(frame.lane_axis, start + bits.position(listed, entry), span=Span(1)):
                self._add(*map(frame.emit, frame.values[0]))
        self.is_new.value = 1

    def _add_row(self) -> None:
        frame, lanes = self.frame, self.frame.program.lanes

        def step(position: Word) -> None:
            elements, positions = (frame.emit(value, lanes) for value in frame.values[0])
            self.candidates.put(position, elements, positions)
            are_real = self.builder.icmp_signed(">=", positions, vectors.uniform(0, INT64, lanes))
            self.count.value += bits.count(
                bits.packed(self.code, self.builder.and_(are_real, frame.memory.mask(frame.span)))
            )

        frame.steps(frame.extents[-1], step, lanes, 0)

    def _by_sorting(self, old: _Candidates, new: _Candidates) -> None:
        ranking = Ranking(self.frame, old, *self.buffers, self.descending, True)
        ranking.enter_all()
        ranking.sort(old.length, new.length)
        with self.code.filled_range(0, new.length) as place:
            source = ranking.read(place) & ranking.position_mask
            new.put(place, old.at(source), old.position(source))

    def _one_by_one(self, old: _Candidates, new: _Candidates) -> None:
        """Each round takes the first of the best candidates that are left, for which a word has a bit each."""
        code, builder, lanes, dtype = self.code, self.builder, self.frame.program.lanes, self.keys.dtype
        Ranking(self.frame, old, *self.buffers, self.descending, False).enter_all()
        left, kind = Cell(code, (code.word(2) << old.length - 1) - 1), vectors.vector_type(dtype, lanes)
        with code.filled_range(0, new.length) as place:
            best, ties = Variable(code, vectors.uniform(dtype.largest, dtype, lanes)), Cell(code, 0)
            with code.filled_range(0, old.length, lanes) as at:
                better = networks.least(builder, best.get(), (self.keys.entries + at * dtype.itemsize).load(kind))
                best.set(builder.select(bits.unpacked(left.value >> at, lanes), better, best.get()))
            key = self.frame.memory.spread(networks.extreme(code, "smin", best.get()), lanes, dtype)
            with code.filled_range(0, old.length, lanes) as at:
                are_best = builder.icmp_signed("==", key, (self.keys.entries + at * dtype.itemsize).load(kind))
                ties.value |= bits.packed(code, are_best) << at
            source = bits.first(ties.value & left.value)
            left.value ^= code.word(1) << source
            new.put(place, old.at(source), old.position(source))

    def _keep_best(self) -> None:
        frame, code, old, new = self.frame, self.code, self.candidates, _Candidates(self.frame, self.there.value)
        old.length, new.length = self.count.value, code.min(self.count.value, self.k)
        with code.either((old.length <= bits.WORD) & (self.k <= _MOST_ROUNDS)) as (few, many):
            with few, frame.emit.scope():
                self._one_by_one(old, new)
            with many, frame.emit.scope():
                self._by_sorting(old, new)
        self.here.value, self.there.value, self.count.value = self.there.value, self.here.value, new.length
        with code.when(new.length.eq(self.k)), frame.emit.scope():
            self._tighten(new.at(self.k - 1))

    def _add_batch(self, start: Cell, may_sample: Cell, samples: Cell) -> None:
        frame, code = self.frame, self.code
        marks, listed = code.stack(SELECT_BATCH // 8), code.stack(2 * SELECT_BATCH + bits.SPARE_BYTES)
        with code.when(samples.value), frame.emit.scope():
            self._sample()
            samples.value = may_sample.value = 0
        size = code.min(frame.extents[-1] - start.value, SELECT_BATCH)
        with frame.moved(frame.lane_axis, start.value, binds=False):
            found = self._mark(size, marks)
        with code.when(found), frame.emit.scope():
            count = bits.list_set(code, frame.target, marks, size, listed)
            # A row that keeps getting better is sampled too, and the batch is then marked again.
            samples.value = may_sample.value & (count > self.k + SPARE_CANDIDATES)
            with code.when(samples.value.eq(0)), frame.emit.scope():
                self._add_listed(start.value, listed, count)
        start.value += size * samples.value.eq(0)

    def run(self) -> None:
        frame, code, length = self.frame, self.code, self.frame.extents[-1]
        with code.when(self.seen), frame.emit.scope():
            last, position = self._kept(self.k - 1)
            with code.when(frame.scalar(position) >= 0):
                self._tighten(last)
        start, may_sample, samples = Cell(code, 0), Cell(code, 1), Cell(code, self.seen.eq(0))
        with code.loop() as leave_if, frame.emit.scope():
            with code.either(self.seen.eq(0) & (length <= 2 * self.k + _SORTED_WHOLE)) as (short, long):
                with short, frame.emit.scope():
                    self._add_row()
                    start.value = length
                with long, frame.emit.scope():
                    self._add_batch(start, may_sample, samples)
            is_over = start.value >= length
            is_full = self.count.value >= 2 * self.k + SPARE_CANDIDATES
            with code.when(is_full | (is_over & self.is_new.value & (self.count.value > 0))), frame.emit.scope():
                self._keep_best()
            leave_if(is_over)
        with code.when(self.is_new.value), frame.emit.scope():
            self._write_state()


def run(frame: Frame) -> None:
    def row(positions: Sequence[Word]) -> None:
        seen = functools.reduce(operator.or_, itertools.compress(positions, frame.program.reduced), frame.seen)
        _Selection(frame, seen).run()

    frame.outer_loops(frame.rank - 1, row)
