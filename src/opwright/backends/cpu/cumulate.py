"""The cumulate schedule: runs of a row go through the monoid, and a carry takes each over.

If rows are cut into blocks for the threads, the last streams hold each block's total, and the last two numbers are
the totals of one block and whether this launch writes the results. The launch before it writes only the totals.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from opwright.backends.cpu import bits, vectors
from opwright.backends.cpu.code import Cell, Variable, Word
from opwright.backends.cpu.frame import AHEAD_BYTES, Frame
from opwright.backends.cpu.maps import Map
from opwright.backends.cpu.vectors import Register
from opwright.dtypes import BOOL
from opwright.ir.accumulator import Accumulator, Guess
from opwright.ir.reducer import Monoid, State
from opwright.ir.sizes import LONGEST_RUN
from opwright.maths.scalar import Value

_COLUMNS = 1024  # So many are taken down the rows together, and their carries stay in the first-level cache.
_ROWS = 8  # These make a run down the columns. Each is a stream of its own for the hardware to follow.
_NARROW_ROWS = 16  # With one register of columns, a run has to hide the latency of the carry by itself.

Registers = Sequence[Register]


class Cumulation:
    def __init__(self, frame: Frame) -> None:
        record = frame.program.effect.record
        assert isinstance(record, Accumulator)
        self.frame, self.code, self.record, self.stores = frame, frame.code, record, Map(frame)
        self.terms = [frame.expand(term) for term in record.term(*frame.values[0])]
        self.identity = record.monoid.start(self.terms)
        self.start = record.start(self.terms)
        self.types, self.carried = ([item.dtype for item in items] for items in (self.terms, self.start))
        places, count = frame.program.copies[0].writes, len(record.results(*self.terms))
        self.results, self.totals = places[:count], places[count:]

    def _apply(self, function: Callable[[State, State], State], first: Registers, second: Registers) -> list[Register]:
        """To a carry and a state."""
        given = self.frame.given(self.carried, first), self.frame.given(self.types, second)
        return self._emitted(function(*given), max(register.type.count for register in (*first, *second)))

    def _emitted(self, values: State, width: int) -> list[Register]:
        return [self.frame.emit(self.frame.expand(value), width) for value in values]

    def _if_writing(self) -> AbstractContextManager[Any]:
        return self.code.when(self.frame.numbers[-1]) if self.totals else contextlib.nullcontext()

    def _store(self, results: State, misfit: Word | None) -> None:
        pairs = zip(results, self.results, strict=True)
        values = [result.to(self.frame.streams[place.stream].dtype or result.dtype) for result, place in pairs]
        self.frame.store_at(self.results, self._emitted(values, self.frame.span.width), misfit=misfit)

    def _write(self, carry: Registers, state: Registers) -> None:
        frame = self.frame
        with self._if_writing(), frame.emit.scope():
            applied = frame.given(self.types, self._apply(self.record.carrying.applied, carry, state))
            may_bypass = frame.target.is_x86 and not frame.program.row
            self._store(self.record.results(*applied), self.stores.bypasses.eq(0) if may_bypass else None)

    def _distances(self, block: Word) -> list[Word]:
        return [block * self.frame.numbers[-2] * term.dtype.itemsize for term in self.terms]

    def _first_carry(self, width: int) -> list[Variable]:
        frame, code = self.frame, self.code
        carry = [Variable(code, register) for register in self._emitted(self.start, width)]
        if self.totals:
            with code.range(0, frame.first_owned * frame.numbers[-1]) as block, frame.emit.scope():
                total = [*map(frame.load_written, self.totals, self._distances(block))]
                _assign(carry, self._apply(self.record.entered, _read(carry), total))
        return carry

    def _leave_total(self, carry: Registers) -> None:
        frame = self.frame
        if self.totals:
            with self.code.when(frame.numbers[-1].eq(0)), frame.emit.scope():
                state = self.record.total(frame.given(self.carried, carry), self.terms)
                total = self._emitted(state, carry[0].type.count)
                for place, item, distance in zip(self.totals, total, self._distances(frame.first_owned), strict=True):
                    frame.store_at([place], [item], distance)

    def _lane(self, state: Registers, lane: int) -> list[Register]:
        return [vectors.part(self.frame.builder, item, lane, 1) for item in state]

    def _prefixes(self, monoid: Monoid, terms: State, is_padded: bool = False) -> list[Register]:
        """Sklansky's scan of the present step: first within each register, and then from one to the next.

        If it `is_padded`, the last lane has the state of the whole step even where the row ends before that.
        """
        frame, builder, width = self.frame, self.frame.builder, self.frame.span.width
        state, lanes = self._emitted(terms, width), min(width, frame.program.lanes)
        combine = functools.partial(frame.apply, monoid.combine, [term.dtype for term in terms])
        if is_padded and frame.span.used is not None:
            pairs = zip(state, self._emitted(monoid.start(terms), width), strict=True)
            state = [builder.select(frame.memory.mask(frame.span), *pair) for pair in pairs]
        parts = [[vectors.part(builder, item, start, lanes) for item in state] for start in range(0, width, lanes)]
        for half in (1 << level for level in range(lanes.bit_length() - 1)):
            picks = [(lane & -half) - 1 if lane & half else lane for lane in range(lanes)]
            joins = vectors.sequence([bool(lane & half) for lane in range(lanes)], BOOL)
            for part in parts:
                joined = combine([vectors.shuffle(builder, item, None, picks) for item in part], part)
                part[:] = [builder.select(joins, new, old) for new, old in zip(joined, part, strict=True)]
        for half in (1 << level for level in range(len(parts).bit_length() - 1)):
            for i in [i for i in range(len(parts)) if i & half]:
                parts[i] = combine(self._lane(parts[(i & -half) - 1], lanes - 1), parts[i])
        return [vectors.join(builder, items) for items in zip(*parts, strict=True)]

    def _one_run(self, monoid: Monoid, terms: State, write: Callable[[Registers], None]) -> None:
        """A row that needs no carry. What lies beyond its end changes no lane before it."""
        frame, lanes, types = self.frame, self.frame.program.lanes, [term.dtype for term in terms]
        if frame.program.row:
            return frame.vector_loop(frame.extents[-1], lambda _: write(self._prefixes(monoid, terms)))
        last = [Variable(self.code, register) for register in self._emitted(monoid.start(terms), 1)]

        def step(_: Word) -> None:
            state = frame.apply(monoid.combine, types, _read(last), self._prefixes(monoid, terms))
            _assign(last, self._lane(state, lanes - 1))
            write(state)

        frame.steps(frame.extents[-1], step, lanes, 0)

    def _guessed(self, guess: Guess) -> Word:
        """Writes a short row the quick way, and gives whether that is in doubt."""
        frame, in_doubt, operands = self.frame, Cell(self.code, 0), self.frame.values[0]

        def write(state: Registers) -> None:
            (result,) = frame.given([operands[0].dtype], state)
            (doubted,) = self._emitted([guess.is_in_doubt(operands[0], result, frame.span.width)], frame.span.width)
            in_doubt.value |= bits.packed(self.code, frame.builder.and_(doubted, frame.memory.mask(frame.span)))
            self._store([result], None)

        self._one_run(guess.monoid, operands, write)
        return in_doubt.value

    def _short_row(self) -> None:
        frame, record = self.frame, self.record

        def write(state: Registers) -> None:
            self._store(record.results(*frame.given(self.types, state)), None)

        with self.code.when(self._guessed(record.guess) if record.guess else self.code.word(1)), frame.emit.scope():
            self._one_run(record.monoid, self.terms, write)

    def _long_row(self) -> None:
        """The lanes hold one run."""
        frame, carry = self.frame, self._first_carry(1)

        def step(_: Word) -> None:
            state, before = self._prefixes(self.record.monoid, self.terms, is_padded=True), _read(carry)
            last = self._lane(state, frame.span.width - 1)
            _assign(carry, self._apply(self.record.carrying.advanced, before, last))
            self._write(before, state)
            self._prefetch(lambda number: AHEAD_BYTES)

        frame.vector_loop(frame.extents[-1], step)
        self._leave_total(_read(carry))

    def _along(self) -> None:
        frame, rows = self.frame, self.frame.rank - 1
        if frame.program.row or self.totals or not rows:  # A few short rows are not worth more code.
            return frame.outer_loops(rows, lambda _: self._short_row() if frame.program.row else self._long_row())
        with self.code.either(frame.extents[-1] <= LONGEST_RUN) as (short, long):
            with short, frame.emit.scope():
                frame.outer_loops(rows, lambda _: self._short_row())
            with long, frame.emit.scope():
                frame.outer_loops(rows, lambda _: self._long_row())

    def _prefetch(self, distance: Callable[[int], Word | int]) -> None:
        with self.code.when(self.frame.is_uncached, likely=False):
            for number in self.frame.loaded:
                self.frame.prefetch_step(number, distance(number), level=2)

    def _across(self, _: object) -> None:
        """Each lane has a row of its own."""
        frame, code, axis = self.frame, self.code, self.frame.rank - 2
        kept = [code.stack(_COLUMNS * item.dtype.itemsize) for item in self.start]

        def places(column: Word) -> list[tuple[Word, Value]]:
            return [(stack + column * item.dtype.itemsize, item) for stack, item in zip(kept, self.start, strict=True)]

        def carry_of(column: Word) -> list[Register]:
            return [place.load(vectors.vector_type(item.dtype, frame.span.width)) for place, item in places(column)]

        def keep(column: Word, carry: Registers) -> None:
            for (place, _), register in zip(places(column), carry, strict=True):
                place.store(register)

        def run(column: Word) -> None:
            carry, width = carry_of(column), frame.span.width
            state = [Variable(code, register) for register in self._emitted(self.identity, width)]
            with code.filled_range(0, rows) as row, frame.moved(axis, row):
                terms = self._emitted(self.terms, width)
                _assign(state, frame.apply(self.record.monoid.combine, self.types, _read(state), terms))
                self._write(carry, _read(state))
                if not frame.program.row:
                    self._prefetch(lambda number: frame.strides[number][axis] * _ROWS)
            keep(column, self._apply(self.record.carrying.advanced, carry, _read(state)))

        with frame.batches(axis + 1, frame.extents[-1], _COLUMNS) as (_, count):
            frame.vector_loop(count, lambda column: keep(column, _read(self._first_carry(frame.span.width))))
            with frame.batches(axis, frame.extents[axis], _NARROW_ROWS if frame.program.row else _ROWS) as (_, rows):
                frame.vector_loop(count, run)
            if self.totals:
                frame.vector_loop(count, lambda column: self._leave_total(carry_of(column)))

    def run(self) -> None:
        if self.frame.program.reduced[-1]:
            self._along()
        else:
            self.frame.outer_loops(self.frame.rank - 2, self._across)
        self.stores.finish()


def _read(variables: Sequence[Variable]) -> list[Register]:
    return [variable.get() for variable in variables]


def _assign(variables: Sequence[Variable], registers: Registers) -> None:
    for variable, register in zip(variables, registers, strict=True):
        variable.set(register)
