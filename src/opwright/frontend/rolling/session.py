"""Whether the loops of a function may be rolled, and running it again without that if it has gone wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any

from opwright.frontend.reach import Reach
from opwright.frontend.retrying import Checkpoint, needs_values
from opwright.frontend.rolling.liveness import Names, Statement, has_loop, statement_at
from opwright.ir import context, handlers, node
from opwright.ir.external import destination
from opwright.ir.formulas import Level
from opwright.ir.refusals import is_users
from opwright.ir.traced import Variable
from opwright.symbolic.size import UnboundSizeError

if TYPE_CHECKING:
    from opwright.frontend.rolling.watched import Growing

FEWEST_STEPS = 6  # that are worth a loop, however much each does
# A generator that a step makes itself draws other numbers each time, and has no state that we could compare.
_UNSEEDED = frozenset(["default_rng", "RandomState", "Random", "SystemRandom", "SeedSequence", "seed", "Generator"])
_TYPE_TESTS = frozenset([
    "isinstance", "hasattr", "getattr", "type", "is_tensor", "isscalar", "__class__", "requires_grad", "is_contiguous",
])  # fmt: skip


class Session:
    """Of the outermost function of a trace, and all that it calls."""

    def __init__(self, reach: Reach) -> None:
        self.reach, self.trace, self.checkpoint = reach, context.current(), Checkpoint(reach, watches_arrays=True)
        self._was_repeatable = self.trace.is_repeatable
        self._allowance = node.allowance.get()
        self._allowed = self._allowance.left if self._allowance else 0
        self.levels: list[Level] = []  # that are open, outermost first
        self.lists: dict[int, Growing] = {}  # by the identity of each growing list, what stands for it
        self.looked_up: set[Variable] = set()  # the memory of the items of lists that the open steps index
        self.idle: set[Statement] = set()  # those that have run without any traced value
        self.tried: list[Statement] = []  # those that have had a symbolic step
        self.interrupted: list[Statement] = []  # those whose symbolic step did not come to its end
        self.banned: dict[Statement, str] = {}  # each with the reason

    @functools.cached_property
    def _names(self) -> dict[Any, set[str]]:
        usages = self.reach.functions.items()
        return {function.__code__: usage.names | {read.name for read in usage.reads} for function, usage in usages}

    @functools.cached_property
    def tests_types(self) -> bool:
        return not all(map(_TYPE_TESTS.isdisjoint, self._names.values()))

    def obstacle(self, statement: Statement, names: Names) -> str | None:
        """Why the statement cannot have a symbolic step now."""
        others = [used for code, used in self._names.items() if code is not statement.code]
        if statement in self.banned:
            return self.banned[statement]
        if needs_values(self.reach):
            return "the function catches errors"
        if self.reach.tests_identity:
            return "the function compares objects with `is`"
        if not all(map(_UNSEEDED.isdisjoint, [names.mentioned, *others])):
            return "a step may make a random generator"
        if not self.checkpoint.has_no_effects():
            return "the function may have side effects, such as printing"
        return None

    def open_level(self) -> Level:
        self.levels.append(Level(len(self.levels)))
        return self.levels[-1]

    def close_level(self, level: Level) -> None:
        level.is_open = False
        self.levels = [each for each in self.levels if each.is_open]
        if not self.levels:
            self.looked_up.clear()

    def gives_up_on(self, error: Exception, is_last_resort: bool) -> bool:
        """Whether rolling may be to blame. If so, a loop is banned, and the function can be run again."""
        needs_real_values = is_last_resort and isinstance(error, TypeError | AttributeError)
        suspects = self.interrupted[:1] or (self.tried if needs_real_values else [])
        is_too_large = self._allowance is not None and self._allowance.left < 0
        if not suspects or is_too_large or isinstance(error, UnboundSizeError) or not self.checkpoint.restore():
            return False
        if self._allowance:
            self._allowance.left = self._allowed
        self.banned |= dict.fromkeys(suspects, "rolling it failed: " + str(error).partition("\n")[0])
        for level in self.levels:
            self.close_level(level)
        self.trace.is_repeatable &= self._was_repeatable
        self.tried, self.interrupted, self.lists = [], [], {}
        return True


current: ContextVar[Session | None] = ContextVar("rolling", default=None)


def driven(iterator: Iterator[Any], frame: FrameType) -> Iterator[Any]:
    """The iterator itself, unless a `for` statement of the user's is about to take it, and might be rolled."""
    session = current.get()
    if not session or not (statement := statement_at(frame)) or statement in session.idle or not is_users(frame):
        return iterator
    if not context.is_tracing() or context.current() is not session.trace:
        return iterator
    from opwright.frontend.rolling.driver import Driver  # which a function without loops should not wait for

    return Driver(session, statement, frame, iterator)


def _rerun(attempt: Callable[..., Any], is_last_resort: bool, *args: Any) -> Any:
    session = current.get()
    while True:
        try:
            return attempt(*args)
        except Exception as error:
            if not session or not session.gives_up_on(error, is_last_resort):
                raise


def outliving_steps(attempt: Callable[..., Any], *args: Any) -> Any:
    """If a symbolic step fails, the function runs again with that loop unrolled, before any other remedy is tried."""
    return _rerun(attempt, False, *args)


def with_rolling(reach: Reach, run: Callable[[], Any]) -> Any:
    """A rolled loop leaves traced values in place of some real ones, so even a later failure may be its fault."""
    codes = [code for function in reach.functions for code in handlers.codes_in(function.__code__)]
    may_roll = any(map(has_loop, codes)) and destination.get().library in ("numpy", "torch")
    token = current.set(Session(reach) if may_roll else None)
    try:
        return _rerun(run, True)
    finally:
        current.reset(token)
