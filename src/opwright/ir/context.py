"""What is being traced in this thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from opwright.ir.formulas import Applied, level_of
from opwright.ir.node import Formula, Node
from opwright.ir.promotion import NUMPY, Promotion


class Check(NamedTuple):
    """A condition on the data. If `bad` holds anywhere, the call raises what `error` makes of the first place."""

    bad: Node
    values: Node
    error: Callable[[tuple[int, ...], Any], Exception]  # given the position, and the element of `values`


class Checks(list[Check]):
    on_append: Callable[[Check], None] | None = None  # it may refuse one

    def append(self, check: Check) -> None:
        if self.on_append:
            self.on_append(check)
        super().append(check)


class Reading(NamedTuple):
    """Something that Python looked at while tracing. The graph holds only for calls with the same answer."""

    ask: Formula
    answer: Any


@dataclass(eq=False, repr=False)
class Trace:
    promotion: Promotion
    capture: Callable[[Any], Node]  # turns an array that was not an argument into one more input
    operands: Sequence[Any] = ()  # the real ones, followed by the captured arrays
    captured: list[Any] = field(default_factory=list)
    checks: Checks = field(default_factory=Checks)
    # The final values of the written operands, by position. A result that is one of these nodes is that operand.
    writes: dict[int, Node] = field(default_factory=dict)
    written: list[tuple[Any, Node]] = field(default_factory=list)  # each write's root `Variable`, and what it had held
    lent: Sequence[Any] = ()  # the operands of an op that a user's function is calling, until that op takes them
    handed_back: dict[Node, Any] = field(default_factory=dict)  # the traced values that such an op's results are
    readings: list[Reading] = field(default_factory=list)
    is_repeatable: bool = True  # false once it has drawn random numbers, for example
    bounds: dict[Node, tuple[int, int]] = field(default_factory=dict)  # of integers computed from Python's
    formulas: dict[Any, Any] = field(default_factory=dict)  # of run-time numbers, by their functions and parts
    uses_magnitudes: bool = False  # whether it relies on how many bits an integer operand has
    variables: set[Node] = field(default_factory=set)  # that a derivative may be taken with respect to
    kinds: dict[Node, Any] = field(default_factory=dict)  # of the inputs that were NumPy's scalars or lists
    stand_ins: dict[int, Node] = field(default_factory=dict)  # by identity, for closed-over tensors that are operands
    box: Any = None  # makes a traced value of a `Variable`, once a user's function runs
    identity: object = field(default_factory=object)  # its values hold this, which keeps no operand alive
    resumed: set[object] = field(default_factory=set)  # the identities of earlier traces that a rule goes on with
    gives_values: bool = False  # whether the user's code gets real numbers and lists, where they have no derivative
    has_placeholder_text: bool = False  # whether the text of a traced array has been asked for
    may_retry: bool = True  # false after a refusal that those values must not get round
    takes_kernels: bool = True  # false for a pass, whose nodes no registered kernel should replace
    returned_numbers: set[Node] = field(default_factory=set)  # that the caller gets as Python's numbers
    unrolled: str | None = None  # why the latest long Python loop was not rolled
    draws: int = 0  # how often PyTorch has drawn random numbers
    # For a trace that may be kept: by position, what draws each captured random key anew for every call
    keys: dict[int, Callable[[], Any]] | None = None
    step_began: int = 0  # the serial of variables when the innermost step of `ow.scan` or its kin began
    refusal: Exception | None = None  # the latest

    def read(self, ask: Formula) -> Any:
        answer = ask(self.operands)
        self.require(ask, answer)
        return answer

    def require(self, ask: Formula, answer: Any) -> None:
        """The graph holds only where it gives this answer: in other calls, or in the other steps of a loop."""
        if isinstance(ask, Applied) and (level := level_of(ask)):
            level.guards.append((ask, answer))
        elif isinstance(ask, Applied) and not ask.reads_operands:
            return
        elif all(ask is not reading.ask for reading in self.readings):
            self.readings.append(Reading(ask, answer))


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def is_tracing() -> bool:
    return _current.get() is not None


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        raise TypeError("a traced value was used after its function had returned; return it instead")
    return trace


def promotion() -> Promotion:
    trace = _current.get()
    return trace.promotion if trace else NUMPY


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    token = _current.set(trace)
    try:
        yield
    finally:
        _current.reset(token)


def _no_arrays(thing: Any) -> NoReturn:
    raise TypeError(f"a pass can apply ops only to nodes and numbers, but it used {type(thing).__name__}")


def building() -> contextlib.AbstractContextManager[None]:
    """Lets a pass apply ops to nodes, whatever the library of the call is."""
    return tracing(Trace(NUMPY, _no_arrays, takes_kernels=False))
