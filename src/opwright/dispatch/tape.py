"""What external functions returned in a forward pass.

A library's backward pass recomputes what it needs of the forward one. An external function may be slow, or draw random
numbers, so it gets the first results back instead. A call in a loop gets them in turn, since a graph has each call in
one place, and so makes it either for the same steps in the same order or not at all.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from opwright.ir.kinds.external import has_effects
from opwright.ir.node import Node, walk

_Results = dict[Hashable, list[list[Any]]]  # for each call, what it returned each time


class Tape:
    def __init__(self) -> None:
        self.results: _Results = {}


class _Replay(NamedTuple):
    results: _Results
    remaining: dict[Hashable, Iterator[list[Any]]]


_writing: ContextVar[Tape | None] = ContextVar("writing", default=None)
_reading: ContextVar[_Replay | None] = ContextVar("reading", default=None)


def is_needed(outputs: Sequence[Node]) -> bool:
    """Whether a traced graph calls an external function."""
    return has_effects(*walk(outputs))


def _with(variable: ContextVar[Any], value: Any, function: Callable[..., Any], *args: Any) -> Any:
    token = variable.set(value)
    try:
        return function(*args)
    finally:
        variable.reset(token)


def forward(run: Callable[..., Any], *operands: Any) -> Any:
    """Autograd keeps the tape as it keeps a number, as one more operand."""
    if reading := _reading.get():  # this is a backward pass, and its own may need a result that it does not
        operands[-1].results.update(reading.results)
    results = _with(_writing, operands[-1], run, *operands[:-1])
    if outer := _writing.get():  # this is the batch of a call that is recorded too
        outer.results.update(operands[-1].results)
    return results


def replayed(tape: Tape, run: Callable[..., Any], *args: Any) -> Any:
    return _with(_reading, _Replay(tape.results, {}), run, *args)


def backward(run: Callable[..., Any], needs: Sequence[bool], operands: Sequence[Any], cotangents: Any) -> Any:
    return *replayed(operands[-1], run, needs[: len(operands) - 1], operands[:-1], cotangents), None


def results_of(call: Hashable, run: Callable[[], list[Any]], copy: Callable[[Any], Any]) -> list[Any]:
    """`run()`, unless a forward pass has made this call."""
    writing, reading = _writing.get(), _reading.get()
    if reading and call in reading.results:
        known = next(reading.remaining.setdefault(call, iter(reading.results[call])), None)
        if known is None:
            raise RuntimeError("the backward pass needs more results of an external function than the forward one got")
        return [*map(copy, known)]
    results = outside(run)
    if writing:
        writing.results.setdefault(call, []).append([*map(copy, results)])
    return results


def outside(run: Callable[[], list[Any]]) -> list[Any]:
    """`run()`, with no tape for the ops that it calls."""
    return list(_with(_writing, None, _with, _reading, None, run)) if _writing.get() or _reading.get() else run()
