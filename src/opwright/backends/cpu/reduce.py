"""The reduce schedule."""

from __future__ import annotations

from collections.abc import Sequence

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Variable, Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.vectors import Register
from opwright.maths.scalar import Value, walk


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
        self.widest = frame.program.lanes * max(frame.program.registers, 1)
        room = self.widest * reducer.steps
        self.kept = {operand: frame.code.stack(room * operand.dtype.itemsize) for operand in self.operands}

    def run(self) -> None:
        frame, code = self.frame, self.frame.code
        size = self.reducer.steps * (self.widest if self.along else 1)

        def tiles(positions: Sequence[Word]) -> None:
            extent, seen = frame.extents[self.axis], frame.seen
            for position, reduced in zip(positions, frame.program.reduced, strict=False):
                seen = seen | position if reduced else seen
            with code.filled_range(0, extent, size) as start, frame.moved(self.axis, start, not self.passes):
                count = code.min(extent - start, size)
                if self.along:
                    self._tile(count, seen | start)
                else:
                    frame.vector_loop(frame.extents[-1], lambda _: self._tile(count, seen | start))

        frame.outer_loops(self.axis, tiles)

    def _tile(self, count: Word, seen: Word) -> None:
        frame = self.frame
        for depth, folds in sorted(self.passes.items()):
            self._fold(folds, count, depth == 1)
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
        frame.store([[variable.get() for variable in variables] for variables in totals])

    def _combined(self, fold: Value, a: Sequence[Register], b: Sequence[Register]) -> list[Register]:
        return self.frame.apply(fold.attr.combine, [term.dtype for term in fold.args], a, b)

    def _narrowed(self, fold: Value, totals: Sequence[Register], width: int) -> Sequence[Register]:
        totals = self.frame.apply(fold.attr.settle, [term.dtype for term in fold.args], totals)
        while (half := totals[0].type.count // 2) >= width:
            low, high = ([vectors.part(self.frame.builder, t, start, half) for t in totals] for start in (0, half))
            totals = self._combined(fold, low, high)
        return totals

    def _fold(self, folds: Sequence[Value], count: Word, is_first: bool) -> None:
        frame, code = self.frame, self.frame.code
        width = self.widest if self.along else frame.span.width
        totals = {fold: [Variable(code, frame.emit(v, width)) for v in fold.attr.start(fold.args)] for fold in folds}

        def step(element: Word) -> None:
            width = frame.span.width
            for operand, value in self.operands.items():
                slot = self.kept[operand] + element * operand.dtype.itemsize
                if is_first:
                    frame.emit.known[operand] = frame.emit(value, width)
                    if len(self.passes) > 1:
                        slot.store(frame.emit.known[operand])
                else:
                    frame.emit.known[operand] = slot.load(vectors.vector_type(operand.dtype, width))
            for fold, variables in totals.items():
                before = [variable.get() for variable in variables]
                after = self._combined(fold, before, [frame.emit(term, width) for term in fold.args])
                for variable, old, new in zip(variables, before, after, strict=True):
                    masked = self.along and frame.span.used is not None
                    variable.set(frame.builder.select(frame.memory.mask(frame.span), new, old) if masked else new)

        def narrow() -> None:
            for fold, variables in totals.items():
                narrowed = self._narrowed(fold, [variable.get() for variable in variables], frame.program.lanes)
                totals[fold] = [Variable(code, register) for register in narrowed]

        if self.along:
            frame.vector_loop(count, step, narrow)
        else:
            with code.filled_range(0, count) as position, frame.moved(self.axis, position):
                step(position * width)
        for fold, variables in totals.items():
            frame.emit.known[fold] = self._narrowed(fold, [v.get() for v in variables], 1 if self.along else width)
