"""The iterator of a `for` statement. Between two steps it can look at the variables, change them, and skip steps."""

from __future__ import annotations

import contextlib
from types import FrameType
from typing import Any

from opwright.frontend.rolling import session as sessions
from opwright.frontend.rolling.columns import Columns
from opwright.frontend.rolling.liveness import Statement, names_of
from opwright.frontend.rolling.ranges import MovingRange
from opwright.frontend.rolling.session import FEWEST_STEPS
from opwright.frontend.rolling.sources import Source, skip, source_of
from opwright.frontend.rolling.state import ITERATED, State
from opwright.frontend.rolling.step import Step
from opwright.frontend.rolling.values import Unlike
from opwright.ir.node import next_serial
from opwright.ir.traced import Traced
from opwright.symbolic.size import example, pinned

MOST_UNROLLED = 400  # nodes in all the steps. Up to this, fusing across steps gains more than compiling them costs.
_LONGEST_PERIOD, _MOST_IN_A_PERIOD = 128, 1500  # steps and nodes that are traced as one step, for `if t % 10 == 0`
_EAGER_TRIES = 3  # after which each further try waits twice as long


def _is_worthwhile(steps: int, work: int) -> bool:
    return steps >= FEWEST_STEPS and steps * work > MOST_UNROLLED


class Driver:
    """Nothing but the frame's stack holds it, so it is freed as soon as the statement is left in any way."""

    def __init__(self, session: sessions.Session, statement: Statement, frame: FrameType, iterator: Any) -> None:
        self._session, self._statement, self._frame, self._iterator = session, statement, frame, iterator
        self._open_end = iterator.open_end if type(iterator) is MovingRange else None
        self._position = 0  # of the next step
        self._period, self._origin = 1, 0  # from that position on, so many of Python's steps count as one
        self._wakes_at = 0  # the next position before which there is something to do
        self._history: list[State] = []  # before each of the latest steps
        self._step: Step | None = None
        self._source: Source  # of the symbolic step
        self._failures = 0
        self._first = self._serial = next_serial()
        self._looks = 0  # at the serials, each of which uses one up
        self._work = 0  # the nodes that the latest step has made

    def __iter__(self) -> Driver:
        return self

    def __next__(self) -> Any:
        if self._position >= self._wakes_at and (item := self._between_steps()) is not self:
            self._position += 1
            return item
        self._position += 1
        return next(self._iterator)

    def __del__(self) -> None:
        if self._step and sessions.current.get() is self._session:
            self._session.interrupted.append(self._statement)
            with contextlib.suppress(TypeError):  # a refusal stays with the trace
                self._step.close()
        elif self._position > 1 and next_serial() - self._first <= self._looks + 1:
            self._session.idle.add(self._statement)

    def _state(self, names: frozenset[str], source: Source | None = None) -> State:
        """With the arrays that the source goes through, since it holds them as a variable would."""
        iterated = tuple([items for _, items in source.leaves if isinstance(items, Traced)]) if source else ()
        variables = {**self._frame.f_locals, ITERATED: iterated}
        return State(variables, {*names, ITERATED}, self._session.reach, self._session.checkpoint.effects())

    def _between_steps(self) -> Any:
        """The item of a symbolic step, or else itself."""
        if (self._position - self._origin) % self._period:
            return self._symbolic_item(self._step) if self._step else self
        self._looks += 1
        serial = next_serial()
        try:
            if self._step:
                self._finish(self._step)
            else:
                self._work = serial - self._serial - 1
            return self._prepare()
        except Unlike as reason:
            self._fail(str(reason))
            return self
        finally:
            self._looks += 1
            self._serial = next_serial()

    def _fail(self, reason: str) -> None:
        code = self._statement.code
        line = next(line for start, end, line in code.co_lines() if start <= self._statement.offset < end)
        self._session.trace.unrolled = f"the loop at {code.co_filename}:{line} was not rolled, because {reason}"
        self._wait()

    def _wait(self) -> None:
        self._failures += 1
        if self._failures >= _EAGER_TRIES:
            self._wakes_at, self._history = self._position + (self._period << self._failures), []

    def _prepare(self) -> Any:
        if self._position < self._wakes_at:
            return self
        source = source_of(self._iterator, self._position)
        first, left = (self._position - self._origin) // self._period, source.size()
        left = left if self._period == 1 else pinned(left) // self._period
        if left < (2 if self._open_end else FEWEST_STEPS) - len(self._history) or not left:
            self._wakes_at = self._position + source.length + 1
            return self
        self._history.append(self._state(names_of(self._statement).inputs, source))
        if len(self._history) < 2:
            return self
        if not (self._open_end or _is_worthwhile(left + 1, self._work)):
            self._wait()  # a later step may do more
            return self
        names = names_of(self._statement)
        if reason := self._session.obstacle(self._statement, names):
            raise Unlike(reason)
        self._history[-1].require_transparent()
        steps, self._source = range(first, first + example(left)), source
        step = Step(self._session, self._frame, names, self._history, steps, self._open_end, first + left)
        self._session.tried.append(self._statement)
        try:
            if any(id(items) in step.grown for _, items in source.leaves):
                raise Unlike("it appends to the list that it goes through")
            step.begin()
            item = self._item(step)  # only now, since it may be an element of an array that the steps write to
        except Unlike:
            step.close()
            raise
        skip(self._iterator, source, 1)
        self._step = step
        return item

    def _item(self, step: Step) -> Any:
        counter: Any = step.counter
        if self._period > 1:
            counter = counter * self._period + (self._position - step.steps.start * self._period)
        return self._source.item(counter, self._session.looked_up)

    def _symbolic_item(self, step: Step) -> Any:
        skip(self._iterator, self._source, 1)
        return self._item(step)

    def _takes_period(self, columns: Columns) -> bool:
        """If what Python looks at comes round again every few steps, those are taken as one from now on."""
        longest = min(
            _LONGEST_PERIOD, _MOST_IN_A_PERIOD // max(self._work, 1), len(columns.steps) // (FEWEST_STEPS + 1)
        )
        if self._period > 1 or self._open_end or (period := columns.period(longest)) == 1:
            return False
        self._period, self._origin, self._history, self._failures = period, self._position, [], 0
        return True

    def _finish(self, step: Step) -> None:
        from opwright.frontend.rolling.segment import Segment  # which loads the code for loops

        columns = Columns(step.level, step.symbol, step.steps, {})
        try:
            segment = Segment(step, self._state(step.names.inputs, self._source), self._state(step.names.outputs))
            columns = segment.columns._replace(steps=step.steps)
            if segment.count < min(_LONGEST_PERIOD, len(step.steps) - 1) and self._takes_period(columns):
                self._step = None
                step.close()
                return
            is_long = segment.count > 1 and _is_worthwhile(segment.count + len(self._history) - 1, self._work)
            if not (is_long or (self._open_end and segment.count == len(step.steps))):
                raise Unlike(step.level.reason or "Python looks at its counter, as in a condition or `int(t)`")
        except Unlike as reason:
            self._step = None
            step.close()
            if not self._takes_period(columns):
                self._fail(str(reason))
            return
        is_finished = segment.roll()
        self._step = None
        step.close(has_rolled=True)
        if is_finished:
            self._source.finish()
        skip(self._iterator, self._source, skipped := (segment.count - 1) * self._period)
        self._position += skipped
        self._history, self._failures = [], 0
