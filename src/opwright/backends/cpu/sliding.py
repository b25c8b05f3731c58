"""The reduce schedule for windows that overlap. Several are folded side by side, and share what is loaded."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from opwright.backends.cpu.code import Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.program import WINDOWS_AT_ONCE
from opwright.backends.cpu.reduce import Reduction, Totals
from opwright.backends.cpu.vectors import Register
from opwright.maths.scalar import Value


class Sliding(Reduction):
    """The last axes are the windows, a reduced axis that is a loop, the taps, which are written out, and the lanes."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        assert frame.program.window is not None
        self.taps, self.stride = frame.program.window
        self.windows_axis, self.looped_axis, self.is_stacked = frame.rank - 4, frame.rank - 3, True
        (self.only_pass,) = self.sure.passes
        self.loads = [value for value in frame.masks if value.op == "load"]

    def _prefetch(self) -> None:
        """Most of what a window reads was read by the one before."""

    def run(self) -> None:
        frame, code = self.frame, self.frame.code
        count = frame.extents[self.windows_axis]

        def blocks(height: int, seen: Word) -> None:
            """The last one goes back over some windows, and stores only those that are new."""
            with code.filled_range(0, count, height) as wanted:
                first = code.min(wanted, count - height)
                with frame.moved(self.windows_axis, first, binds=False):
                    frame.vector_loop(frame.extents[-1], lambda _: self._block(height, wanted - first, seen))

        def within(positions: Sequence[Word]) -> None:
            with code.either(count >= WINDOWS_AT_ONCE) as (many, few):
                with many:
                    blocks(WINDOWS_AT_ONCE, self._seen(positions))
                with few:
                    blocks(1, self._seen(positions))

        frame.outer_loops(self.windows_axis, within)

    def _block(self, height: int, repeated: Word, seen: Word) -> None:
        frame, code, axis, width = self.frame, self.frame.code, self.looped_axis, self.frame.span.width
        with frame.batches(axis, frame.extents[axis], max(self.reducer.steps // self.taps, 1)) as (start, count):
            totals = [self._start(self.only_pass.folds, width) for _ in range(height)]
            with code.filled_range(0, count) as position, frame.moved(axis, position):
                self._all_taps(totals)
            for window, own in enumerate(totals):
                with code.when(repeated <= window), frame.moved(self.windows_axis, code.word(window), binds=False):
                    frame.emit.known.update({fold: [total.get() for total in own[fold]] for fold in own})
                    self._merge(self._states(lambda _: None, width), seen | start)

    def _all_taps(self, totals: Sequence[Totals]) -> None:
        """In the order of the elements, so that each is soon out of its register again."""
        frame, word = self.frame, self.frame.code.word
        loaded: dict[tuple[Value, int], Register] = {}
        pairs = itertools.product(range(len(totals)), range(self.taps))
        for window, tap in sorted(pairs, key=lambda pair: pair[0] * self.stride + pair[1]):
            places = [(load, self._place(load, window, tap)) for load in self.loads]
            with frame.emit.scope():
                frame.emit.known.update({place[0]: loaded[place] for place in places if place in loaded})
                with frame.moved(self.windows_axis, word(window)), frame.moved(self.axis, word(tap)):
                    self._step(totals[window], self.only_pass, word(0))
                    loaded |= {place: frame.emit.known[place[0]] for place in places if place[0] in frame.emit.known}

    def _place(self, load: Value, window: int, tap: int) -> int:
        moves: Sequence[bool] = self.frame.streams[load.attr.stream].moves
        return moves[self.windows_axis] * window * self.stride + moves[self.axis] * tap
