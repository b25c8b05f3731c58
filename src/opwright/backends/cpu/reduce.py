"""The reduce schedule."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Cell, Variable, Word
from opwright.backends.cpu.frame import AHEAD_BYTES, Frame
from opwright.backends.cpu.passes import Pass, Way, way_to
from opwright.backends.cpu.status import Status
from opwright.backends.cpu.vectors import Register
from opwright.dtypes import BOOL
from opwright.ir.reducer import State
from opwright.maths.scalar import Value, walk

_MOST_AHEAD_BYTES = 256 << 10  # longer rows are followed along their length, or the cache would drop them unused
_AHEAD_IN_ROW_BYTES = 512
_UNGUESSED = 7  # tiles after a guess that failed

Totals: TypeAlias = dict[Value, list[Variable]]  # the accumulators of each fold


class Reduction:
    """Each tile is folded in one pass or more, and merged into the states in memory."""

    def __init__(self, frame: Frame) -> None:
        reducer = frame.program.effect.reducer
        assert reducer is not None
        self.frame, self.reducer = frame, reducer
        self.along = frame.program.reduced[-1]
        self.axis = frame.rank - 1 if self.along else frame.rank - 2
        # Operands are hidden behind leaves, so that later passes can take them from the stack.
        self.operands = {
            frame.expand(Value("given", value.dtype, (), (copy, position))): value
            for copy, values in enumerate(frame.values)
            for position, value in enumerate(values)
        }
        self.sure = self._way(reducer.tile)
        self.guess = self._way(reducer.guess) if reducer.guess and frame.values[0][0].dtype.is_float else None
        self.is_revisited = len((self.guess or self.sure).passes) > 1
        self.unguessed = Cell(frame.code, 0)
        self.types = [item.dtype for item in self.sure.states[0]]
        self.widest = frame.program.lanes * max(frame.program.registers, 1)
        # Rows along which the lanes run may be short, so a tile takes several if they meet in one state.
        self.is_stacked = self.along and frame.program.reduced[-2:-1] == (True,)
        self.keeps = [value for way in (self.sure, self.guess) if way for each in way.passes for value in each.keeps]
        self.kept = {value: frame.code.stack(self._most_kept() * value.dtype.itemsize) for value in self.keeps}

    def _way(self, tile: Callable[..., State]) -> Way:
        frame, given = self.frame, iter(self.operands)
        states = [[frame.expand(item) for item in tile(*[next(given) for _ in values])] for values in frame.values]
        costly = {operand for operand, value in self.operands.items() if not self._is_plain_load(value)}
        return way_to(states, self.operands, costly)

    def _most_kept(self) -> int:
        """Elements of an operand, between the passes over a tile."""
        return (self.widest + self.frame.program.lanes) * self.reducer.steps

    def _is_plain_load(self, value: Value) -> bool:
        """Whether reading it again is as quick as reading a copy."""
        if value.op != "load" or value.args:
            return False
        stream = self.frame.streams[value.attr.stream]
        return not stream.moves[self.axis] or (self.along and stream.step == 1)

    def run(self) -> None:
        frame, steps = self.frame, self.reducer.steps
        size = steps * (self.widest if self.along else 1)

        def tiles(seen: Word) -> None:
            with frame.batches(self.axis, frame.extents[self.axis], size, not self.sure.passes) as (start, count):
                if self.along:
                    with frame.code.when(self._is_open(seen | start)), frame.emit.scope():
                        self._tile(count, seen | start)
                else:
                    frame.vector_loop(frame.extents[-1], lambda _: self._tile(count, seen | start))

        def within(positions: Sequence[Word]) -> None:
            seen = self._seen(positions)
            if not self.is_stacked:
                return tiles(seen)
            with frame.batches(self.axis - 1, frame.extents[-2], most_rows) as (start, self.rows):
                tiles(seen | start)

        most_rows = self._most_rows()
        self.ahead = [self._ahead(strides, most_rows) for strides in frame.strides]
        frame.outer_loops(self.axis - self.is_stacked, within)

    def _is_open(self, seen: Word) -> Word:
        """Whether the rest of a row can still change its state."""
        frame, program, is_settled = self.frame, self.frame.program, self.reducer.is_settled
        is_open = Cell(frame.code, 1)
        if is_settled and self.types[0] is BOOL and sum(program.reduced) == len(program.copies) == 1:
            with frame.code.when(seen), frame.emit.scope():
                earlier = [frame.load_written(place) for place in program.copies[0].writes]
                is_open.value = frame.scalar(*frame.apply(lambda state: [~is_settled(state)], self.types, earlier))
        return is_open.value

    def _seen(self, positions: Sequence[Word]) -> Word:
        """Whether the states in memory hold earlier tiles, at a place in the outer loops."""
        return functools.reduce(
            operator.or_, itertools.compress(positions, self.frame.program.reduced), self.frame.seen
        )

    def _most_rows(self) -> Word:
        """Of a tile, such that neither the wide accumulators nor the masked ones take too many terms."""
        code, lanes, steps = self.frame.code, self.frame.program.lanes, self.reducer.steps
        if not self.is_stacked:
            return code.word(steps)
        length = code.min(self.frame.extents[-1], steps * self.widest)
        wide, masked = length // self.widest, (length % self.widest + lanes - 1) // lanes
        return code.word(steps) // (code.max(wide, masked) if self.widest > lanes else wide + masked)

    def _ahead(self, strides: Sequence[Word], rows: Word) -> Word:
        """How far from an element its like in a tile soon to come is."""
        if self.along and not self.is_stacked:
            return self.frame.code.word(AHEAD_BYTES)
        distance, code = strides[-2] * rows, self.frame.code
        if self.along:
            few = code.min(rows, code.word(AHEAD_BYTES) // (self.frame.extents[-1] * self.types[0].itemsize) + 1)
            distance = code.select(rows > 1, distance if self.is_revisited else strides[-2] * few, AHEAD_BYTES)
        else:
            distance = code.select(distance < _MOST_AHEAD_BYTES, code.max(distance, AHEAD_BYTES), _AHEAD_IN_ROW_BYTES)
        return distance

    def _prefetch(self) -> None:
        frame = self.frame
        written = {place.stream for place in frame.program.written}
        # A single pass is short enough to be slowed by lines that the cache had anyway.
        with frame.code.when(frame.is_uncached | int(self.is_revisited), likely=False):
            for number, stream in enumerate(frame.streams):
                if all(stream.moves[self.axis - self.is_stacked :]) and number not in written:
                    frame.prefetch_step(number, self.ahead[number])

    def _tile(self, count: Word, seen: Word) -> None:
        frame = self.frame
        if not self.sure.passes:
            frame.emit.known.update({operand: frame.emit(value) for operand, value in self.operands.items()})
        width = 1 if self.along else frame.span.width
        self._merge(self._states(lambda each: self._fold(each, count), width), seen)

    def _states(self, run: Callable[[Pass], None], width: int) -> list[list[Variable]]:
        """Of a tile, for each copy."""
        frame, code, builder = self.frame, self.frame.code, self.frame.builder

        def by(way: Way) -> list[list[Register]]:
            for each in way.passes:
                run(each)
            return [[frame.emit(item, width) for item in state] for state in way.states]

        if self.guess is None:
            return [[Variable(code, register) for register in state] for state in by(self.sure)]
        # The last item of each is whether it is in doubt.
        states = [[Variable(code, vectors.uniform(1, v.dtype, width)) for v in state] for state in self.guess.states]
        self.unguessed.value -= 1
        with code.when(self.unguessed.value < 0, likely=True), frame.emit.scope():
            for variable, register in zip(itertools.chain(*states), itertools.chain(*by(self.guess)), strict=True):
                variable.set(register)
        doubted = functools.reduce(builder.or_, [state[-1].get() for state in states])
        doubted = builder.and_(doubted, frame.memory.mask(frame.span)) if width > 1 else doubted
        with code.when(code.word(vectors.any_lane(builder, doubted)), likely=False), frame.emit.scope():
            self.unguessed.value = code.select(self.unguessed.value < 0, _UNGUESSED, self.unguessed.value)
            for (*variables, in_doubt), state in zip(states, by(self.sure), strict=True):
                for variable, register in zip(variables, state, strict=True):
                    variable.set(builder.select(in_doubt.get(), register, variable.get()))
        return [state[:-1] for state in states]

    def _merge(self, totals: Sequence[Sequence[Variable]], seen: Word) -> None:
        frame = self.frame
        with frame.code.when(seen), frame.emit.scope():
            for copy, variables in zip(frame.program.copies, totals, strict=True):
                earlier = [frame.load_written(place) for place in copy.writes]
                merged = frame.apply(
                    self.reducer.merge, self.types, earlier, [variable.get() for variable in variables]
                )
                for variable, register in zip(variables, merged, strict=True):
                    variable.set(register)
        results = [[variable.get() for variable in variables] for variables in totals]
        frame.store(results)
        if frame.program.ends_early and (is_final := self.reducer.is_final):
            (final,) = frame.apply(lambda state: [is_final(state)], self.types, results[0])
            frame.code.ret_if(frame.scalar(final), Status.FINISHED)

    def _combined(self, fold: Value, a: Sequence[Register], b: Sequence[Register]) -> list[Register]:
        return self.frame.apply(fold.attr.combine, [term.dtype for term in fold.args], a, b)

    def _narrowed(self, fold: Value, totals: Sequence[Register], width: int) -> Sequence[Register]:
        while (half := totals[0].type.count // 2) >= width:
            low, high = ([vectors.part(self.frame.builder, t, start, half) for t in totals] for start in (0, half))
            totals = self._combined(fold, low, high)
        return totals

    def _start(self, folds: Sequence[Value], width: int) -> Totals:
        frame = self.frame
        return {
            fold: [Variable(frame.code, frame.emit(v, width)) for v in fold.attr.start(fold.args)] for fold in folds
        }

    def _step(self, totals: Totals, current: Pass, element: Word) -> None:
        """`element` is the step's place among the kept operands."""
        frame, width = self.frame, self.frame.span.width
        for operand in current.computes:
            frame.emit.known[operand] = frame.emit(self.operands[operand], width)
        for operand in (*current.keeps, *current.reloads):
            slot = self.kept[operand] + element * operand.dtype.itemsize
            if operand in current.keeps:
                slot.store(frame.emit.known[operand])
            else:
                frame.emit.known[operand] = slot.load(vectors.vector_type(operand.dtype, width))
        for fold, variables in totals.items():
            before = [variable.get() for variable in variables]
            after = self._extended(fold, before)
            for variable, old, new in zip(variables, before, after, strict=True):
                masked = self.along and frame.span.used is not None
                variable.set(frame.builder.select(frame.memory.mask(frame.span), new, old) if masked else new)
        # Or memory would stand idle while the maths runs. The hardware keeps up with a plain sum of columns.
        if current.is_last and (self.along or self.reducer.cost > 1):
            self._prefetch()

    def _extended(self, fold: Value, totals: Sequence[Register]) -> list[Register]:
        """The accumulators with the terms of the present step."""
        frame, monoid, width = self.frame, fold.attr, self.frame.span.width
        if monoid.fuses and frame.target.has_fma:
            factors = [[frame.emit(factor, width)] for factor in fold.args[0].args]
            return frame.apply(
                lambda total, x, y: monoid.with_next(total, [x[0] * y[0]]), [fold.dtype], totals, *factors
            )
        combine = (not self.is_stacked and monoid.extend) or monoid.combine
        types, terms = [term.dtype for term in fold.args], [frame.emit(term, width) for term in fold.args]
        return frame.apply(combine, types, totals, terms)

    def _fold(self, current: Pass, count: Word) -> None:
        frame, code, folds = self.frame, self.frame.code, current.folds
        widths = {self.widest, frame.program.lanes} if self.along else {frame.span.width}
        totals, element = {width: self._start(folds, width) for width in sorted(widths)}, Cell(code, 0)
        for value in current.earlier:
            frame.emit(value)

        def step(_: Word) -> None:
            self._step(totals[frame.span.width], current, element.value)
            element.value += frame.span.width

        if self.is_stacked:
            with code.filled_range(0, self.rows) as row, frame.moved(self.axis - 1, row):
                frame.vector_loop(count, step)
        elif self.along:
            frame.vector_loop(count, step)
        else:
            with code.filled_range(0, count) as position, frame.moved(self.axis, position):
                step(position)
        for fold in folds:
            groups = [[variable.get() for variable in group[fold]] for group in totals.values()]
            frame.emit.known[fold] = self._total(fold, groups)

    def _total(self, fold: Value, groups: Sequence[Sequence[Register]]) -> Sequence[Register]:
        """Of the masked steps' accumulators, and those of the wide steps if there are any."""
        frame = self.frame
        if self.along and fold.attr.at_once:
            given = [frame.expand(Value("given", term.dtype, (), object())) for term in fold.args]
            state = [frame.expand(item) for item in fold.attr.at_once(*given)]
            for inner in [value for value in walk(state) if value.op == "fold"]:
                terms = []
                for group in groups:
                    with frame.emit.scope():
                        frame.emit.known.update(zip(given, group, strict=True))
                        terms.append([frame.emit(term) for term in inner.args])
                frame.emit.known[inner] = self._total(inner, terms)
            return [frame.emit(item) for item in state]
        total, *wider = groups
        if wider:
            total = self._combined(fold, self._narrowed(fold, wider[0], frame.program.lanes), total)
        return self._narrowed(fold, total, 1 if self.along else frame.span.width)
