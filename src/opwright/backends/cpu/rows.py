"""The reduce schedule for many short rows, where crossing the lanes of each would take longer than reading it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Code, Number, Variable, Word
from opwright.backends.cpu.frame import AHEAD_BYTES, Frame, Loop
from opwright.backends.cpu.handover import Handover
from opwright.backends.cpu.memory import Span
from opwright.backends.cpu.passes import Pass
from opwright.backends.cpu.reduce import Reduction
from opwright.backends.cpu.sliding import Sliding
from opwright.backends.cpu.transpose import crossed
from opwright.backends.cpu.vectors import Register
from opwright.dtypes import DType
from opwright.maths.scalar import Value

_MOST_VECTORS = 48  # in a row; beyond that, crossing its lanes hardly counts
_MOST_REVISITED = 16  # so that a batch stays in the first-level cache between passes


class _Slots:
    """On the stack, the accumulators of each fold for each row."""

    def __init__(self, code: Code, folds: Sequence[Value], lanes: int) -> None:
        self._lanes = lanes
        self._stacks = {
            fold: [(code.stack(lanes * lanes * term.dtype.itemsize), term.dtype) for term in fold.args]
            for fold in folds
        }

    def _places(self, fold: Value, row: Number) -> list[tuple[Word, DType]]:
        return [(stack + row * self._lanes * dtype.itemsize, dtype) for stack, dtype in self._stacks[fold]]

    def __getitem__(self, key: tuple[Value, Number]) -> list[Register]:
        return [address.load(vectors.vector_type(dtype, self._lanes)) for address, dtype in self._places(*key)]

    def __setitem__(self, key: tuple[Value, Number], registers: Sequence[Register]) -> None:
        for (address, _), register in zip(self._places(*key), registers, strict=True):
            address.store(register)


class _Rows(Reduction):
    """A batch has a row for each lane. Their accumulators are transposed as they are combined, which leaves one vector
    with every row's total. The order of the terms is that of `Reduction`, so either gives the same bits.
    """

    @property
    def lanes(self) -> int:
        return self.frame.program.lanes

    @property
    def longest(self) -> int:
        """Of the rows that it takes."""
        vectors_in_row = _MOST_REVISITED if self.is_revisited or self.keeps else _MOST_VECTORS
        return self.lanes * min(vectors_in_row, self.reducer.steps)

    def _most_kept(self) -> int:
        return self.lanes * self.longest

    def run(self) -> None:
        frame, code, axis, lanes = self.frame, self.frame.code, self.axis - 1, self.lanes

        def batches(positions: Sequence[Word]) -> None:
            with code.filled_range(0, frame.extents[axis], lanes) as start:
                rows = code.min(frame.extents[axis] - start, lanes)
                with frame.moved(axis, start, False, Span(lanes, rows)):
                    states = self._states(lambda each: self._pass(each, rows), lanes)
                    with frame.lanes_along_second_axis():
                        self._merge(states, self._seen(positions))

        self.ahead = [code.max(strides[axis] * lanes, AHEAD_BYTES) for strides in frame.strides]
        frame.outer_loops(axis, batches)

    def _pass(self, current: Pass, rows: Word) -> None:
        frame, code, lanes, folds = self.frame, self.frame.code, self.lanes, current.folds
        earlier, masked = Handover(frame, current.earlier, lanes), _Slots(code, folds, lanes)
        earlier.put(0, lanes)
        wide = _Slots(code, folds, lanes) if self.widest > lanes else masked

        def wide_steps(row: Word, loop: Loop) -> None:
            totals = self._start(folds, self.widest)
            loop(lambda position: self._step(totals, current, row * self.longest + position))
            for fold, variables in totals.items():
                wide[fold, row] = self._narrowed(fold, [variable.get() for variable in variables], lanes)

        def masked_step(row: Word, position: Word) -> None:
            totals = {fold: [Variable(code, register) for register in masked[fold, row]] for fold in folds}
            self._step(totals, current, row * self.longest + position)
            for fold, variables in totals.items():
                masked[fold, row] = [variable.get() for variable in variables]

        for fold, lane in itertools.product(folds, range(lanes)):
            masked[fold, lane] = [frame.emit(value, lanes) for value in fold.attr.start(fold.args)]
        frame.steps_of_rows(rows, frame.extents[-1], earlier.take, wide_steps, masked_step)
        if wide is not masked:
            with code.when(frame.extents[-1] >= self.widest), code.filled_range(0, rows) as row, frame.emit.scope():
                for fold in folds:
                    masked[fold, row] = self._combined(fold, wide[fold, row], masked[fold, row])
        for size in (lanes >> level for level in range(1, lanes.bit_length())):
            with code.filled_range(0, size) as row, frame.emit.scope():
                for fold in folds:
                    pairs = zip(masked[fold, row], masked[fold, row + size], strict=True)
                    even, odd = zip(*[crossed(frame.builder, *pair, size) for pair in pairs], strict=True)
                    masked[fold, row] = self._combined(fold, even, odd)
        frame.emit.known.update({fold: masked[fold, 0] for fold in folds})


def run(frame: Frame) -> None:
    """One function serves rows of any length."""
    if frame.program.window:
        return Sliding(frame).run()
    if frame.program.second_axis < 0:
        return Reduction(frame).run()
    rows = _Rows(frame)
    are_short = (frame.extents[-1] <= rows.longest) & (frame.extents[-2] > rows.lanes // 4)
    with frame.code.either(are_short) as (short, long):
        with short, frame.emit.scope():
            rows.run()
        with long:
            Reduction(frame).run()
