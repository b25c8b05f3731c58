"""What external functions returned in a forward pass.

A library's backward pass recomputes what it needs of the forward one. An external function may be slow, or draw random
numbers, so it gets the first results back instead.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

from opwright.ir.kinds.external import Tick
from opwright.ir.node import Node, walk


class Tape:
    """The results of each call, or None for one that ran more than once, as it does in a loop."""

    def __init__(self) -> None:
        self.results: dict[Hashable, list[Any] | None] = {}


_writing: ContextVar[Tape | None] = ContextVar("writing", default=None)
_reading: ContextVar[Tape | None] = ContextVar("reading", default=None)


def is_needed(outputs: Sequence[Node]) -> bool:
    """Whether a traced graph calls an external function."""
    return any(isinstance(node, Tick) for node in walk(outputs))


def _with(variable: ContextVar[Tape | None], tape: Tape | None, function: Callable[..., Any], *args: Any) -> Any:
    token = variable.set(tape)
    try:
        return function(*args)
    finally:
        variable.reset(token)


def forward(run: Callable[..., Any], *operands: Any) -> Any:
    """Autograd keeps the tape as it keeps a number, as one more operand."""
    return _with(_writing, operands[-1], run, *operands[:-1])


def backward(run: Callable[..., Any], needs: Sequence[bool], operands: Sequence[Any], cotangents: Any) -> Any:
    return *_with(_reading, operands[-1], run, needs[: len(operands) - 1], operands[:-1], cotangents), None


def results_of(call: Hashable, run: Callable[[], list[Any]], copy: Callable[[Any], Any]) -> list[Any]:
    """`run()`, unless a forward pass has made this call. The ops that `run` itself calls get no tape."""
    writing, reading = _writing.get(), _reading.get()
    if not writing and not reading:
        return run()
    known = reading.results.get(call) if reading else None
    results: list[Any] = [*map(copy, known)] if known else _with(_writing, None, _with, _reading, None, run)
    if writing:
        writing.results[call] = None if call in writing.results else [*map(copy, results)]
    return results
