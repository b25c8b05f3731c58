"""What is being traced in this thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opwright.graph.node import Node
from opwright.graph.promotion import NUMPY, Habit


class Check(NamedTuple):
    """A condition on the data. If `bad` holds anywhere, the call raises what `error` makes of the first place."""

    bad: Node
    values: Node
    error: Callable[[tuple[int, ...], Any], Exception]  # given the position, and the element of `values`


@dataclass(eq=False)
class Trace:
    habit: Habit
    capture: Callable[[Any], Node]  # turns an array that was not an argument into one more input
    captured: list[Any] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    read_a_number: bool = False
    bounds: dict[Node, tuple[int, int]] = field(default_factory=dict)  # of integers computed from Python's


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def is_tracing() -> bool:
    return _current.get() is not None


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        raise TypeError("a traced value was used after its function had returned; return it instead")
    return trace


def habit() -> Habit:
    trace = _current.get()
    return trace.habit if trace else NUMPY


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    token = _current.set(trace)
    try:
        yield
    finally:
        _current.reset(token)
