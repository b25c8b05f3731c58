"""The reduce schedule."""

from __future__ import annotations

from collections.abc import Sequence

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Cell, Variable, Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.status import Status
from opwright.backends.cpu.vectors import Register
from opwright.maths.scalar import Value, walk

# The last pass over a tile prefetches a later one, or memory would stand idle while the maths runs.
_AHEAD_BYTES = 4096
_MOST_AHEAD_BYTES = 256 << 10  # longer rows are followed along their length, or the cache would drop them unused
_AHEAD_IN_ROW_BYTES = 512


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
        given = iter(self.operands)
        self.states = [[frame.expand(item) for item in reducer.tile(*[next(given) for _ in v])] for v in frame.values]
        depths: dict[Value, int] = {}
        self.passes: dict[int, list[Value]] = {}
        for value in walk([item for state in self.states for item in state]):
            depths[value] = max([depths[arg] for arg in value.args], default=0) + (value.op == "fold")
            if value.op == "fold":
                self.passes.setdefault(depths[value], []).append(value)
        self.needed: dict[Value, set[int]] = {operand: set() for operand in self.operands}  # by which passes
        for depth, folds in self.passes.items():
            terms = [term for fold in folds for term in fold.args]
            for value in self.operands.keys() & walk(terms, args_of=lambda v: () if v.op == "fold" else v.args):
                self.needed[value].add(depth)
        self.widest = frame.program.lanes * max(frame.program.registers, 1)
        # Rows along which the lanes run may be short, so a tile takes several if they meet in one state.
        self.is_stacked = self.along and frame.program.reduced[-2:-1] == (True,)
        room = (self.widest + frame.program.lanes) * reducer.steps
        self.kept = {
            operand: frame.code.stack(room * operand.dtype.itemsize)
            for operand, value in self.operands.items()
            if len(self.needed[operand]) > 1 and not self._is_plain_load(value)
        }

    def _is_plain_load(self, value: Value) -> bool:
        """Whether reading it again is as quick as reading a copy."""
        return self.along and value.op == "load" and not value.args and self.frame.streams[value.attr.stream].step == 1

    def run(self) -> None:
        frame, code, steps = self.frame, self.frame.code, self.reducer.steps
        size = steps * (self.widest if self.along else 1)
        self.rows = code.word(1)

        def tiles(seen: Word) -> None:
            extent = frame.extents[self.axis]
            with code.filled_range(0, extent, size) as start, frame.moved(self.axis, start, not self.passes):
                count = code.min(extent - start, size)
                if self.along:
                    self._tile(count, seen | start)
                else:
                    frame.vector_loop(frame.extents[-1], lambda _: self._tile(count, seen | start))

        def within(positions: Sequence[Word]) -> None:
            seen = frame.seen
            for position, reduced in zip(positions, frame.program.reduced, strict=False):
                seen = seen | position if reduced else seen
            if not self.is_stacked:
                return tiles(seen)
            with code.filled_range(0, frame.extents[-2], most_rows) as start, frame.moved(self.axis - 1, start, False):
                self.rows = code.min(frame.extents[-2] - start, most_rows)
                tiles(seen | start)

        most_rows = self._most_rows()
        self.ahead = [self._ahead(strides, most_rows) for strides in frame.strides]
        frame.outer_loops(self.axis - self.is_stacked, within)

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
            return self.frame.code.word(_AHEAD_BYTES)
        distance, code = strides[-2] * rows, self.frame.code
        if self.along:
            distance = code.select(rows > 1, distance, _AHEAD_BYTES)
        else:
            distance = code.select(distance < _MOST_AHEAD_BYTES, code.max(distance, _AHEAD_BYTES), _AHEAD_IN_ROW_BYTES)
        # A single pass is short enough to be slowed by lines that the cache had anyway.
        return distance if len(self.passes) > 1 else distance * self.frame.is_far

    def _prefetch(self) -> None:
        frame = self.frame
        written = {place.stream for copy in frame.program.copies for place in copy.writes}
        for number, stream in enumerate(frame.streams):
            if all(stream.moves[self.axis - self.is_stacked :]) and number not in written:
                frame.prefetch_step(number, self.ahead[number])

    def _tile(self, count: Word, seen: Word) -> None:
        frame = self.frame
        for depth, folds in sorted(self.passes.items()):
            self._fold(folds, count, depth)
        if not self.passes:
            frame.emit.known.update({operand: frame.emit(value) for operand, value in self.operands.items()})
        width = 1 if self.along else frame.span.width
        fresh = [[frame.emit(item, width) for item in state] for state in self.states]
        totals = [[Variable(frame.code, register) for register in registers] for registers in fresh]
        with frame.code.when(seen), frame.emit.scope():
            for copy, registers, variables in zip(frame.program.copies, fresh, totals, strict=True):
                earlier = [frame.load_written(place) for place in copy.writes]
                merged = frame.apply(self.reducer.merge, [item.dtype for item in self.states[0]], earlier, registers)
                for variable, register in zip(variables, merged, strict=True):
                    variable.set(register)
        results = [[variable.get() for variable in variables] for variables in totals]
        frame.store(results)
        if frame.program.ends_early and (is_final := self.reducer.is_final):
            (final,) = frame.apply(lambda state: [is_final(state)], [item.dtype for item in self.states[0]], results[0])
            frame.code.give_if(frame.scalar(final), Status.FINISHED)

    def _combined(self, fold: Value, a: Sequence[Register], b: Sequence[Register]) -> list[Register]:
        return self.frame.apply(fold.attr.combine, [term.dtype for term in fold.args], a, b)

    def _narrowed(self, fold: Value, totals: Sequence[Register], width: int) -> Sequence[Register]:
        while (half := totals[0].type.count // 2) >= width:
            low, high = ([vectors.part(self.frame.builder, t, start, half) for t in totals] for start in (0, half))
            totals = self._combined(fold, low, high)
        return totals

    def _fold(self, folds: Sequence[Value], count: Word, depth: int) -> None:
        frame, code, lanes = self.frame, self.frame.code, self.frame.program.lanes
        widths = {self.widest, lanes} if self.along else {frame.span.width}
        totals = {
            width: {fold: [Variable(code, frame.emit(v, width)) for v in fold.attr.start(fold.args)] for fold in folds}
            for width in sorted(widths)
        }
        element = Cell(code, 0)

        def step(_: Word) -> None:
            width = frame.span.width
            if depth == len(self.passes) and self.reducer.cost > 1:  # the hardware keeps up with a plain sum
                self._prefetch()
            for operand, value in self.operands.items():
                if depth not in self.needed[operand]:
                    continue
                slot = self.kept[operand] + element.value * operand.dtype.itemsize if operand in self.kept else None
                if slot is None or depth == min(self.needed[operand]):
                    frame.emit.known[operand] = frame.emit(value, width)
                    if slot is not None:
                        slot.store(frame.emit.known[operand])
                else:
                    frame.emit.known[operand] = slot.load(vectors.vector_type(operand.dtype, width))
            element.value += width
            for fold, variables in totals[width].items():
                before = [variable.get() for variable in variables]
                combine = (not self.is_stacked and fold.attr.extend) or fold.attr.combine
                types, terms = [term.dtype for term in fold.args], [frame.emit(term, width) for term in fold.args]
                after = frame.apply(combine, types, before, terms)
                for variable, old, new in zip(variables, before, after, strict=True):
                    masked = self.along and frame.span.used is not None
                    variable.set(frame.builder.select(frame.memory.mask(frame.span), new, old) if masked else new)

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
