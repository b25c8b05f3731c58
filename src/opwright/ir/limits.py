"""The sizes past which a program is refused, since tracing and compiling it would seem to hang."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import NoReturn

from opwright.ir import context, node
from opwright.ir.refusals import refusal, refuse

# A line of array code makes five to ten nodes, and as many again for its gradient. Tracing and planning this many takes
# a few seconds.
MOST_NODES = 50_000
# A program over very many arrays, such as an optimiser's step, may have this many for each instead.
_NODES_PER_OPERAND, _MOST_OPERANDS = 32, 4096
# The instructions of all distinct nests, with `_PER_NEST` more for each. A thousand take LLVM about a second.
MOST_CODE, _PER_NEST = 30_000, 25

_INSTEAD = "write its long loop with ow.scan or ow.fori_loop, or keep that loop outside the op"

_compiled: ContextVar[dict[Hashable, int] | None] = ContextVar("compiled", default=None)


def _refuse_size(most: int) -> NoReturn:
    trace = context.current()
    trace.may_retry = False
    why = f" ({trace.unrolled})" if trace.unrolled else ""
    refuse(f"A program of more than {most:,} operations", _INSTEAD + why)


@contextlib.contextmanager
def limited(operands: int) -> Iterator[None]:
    """Refuses the trace as soon as it makes one node too many."""
    most = max(MOST_NODES, _NODES_PER_OPERAND * min(operands, _MOST_OPERANDS))
    token = node.allowance.set(node.Allowance(most, lambda: _refuse_size(most)))
    try:
        yield
    finally:
        node.allowance.reset(token)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For nodes that are unlikely to reach the compiler."""
    token = node.allowance.set(None)
    try:
        yield
    finally:
        node.allowance.reset(token)


@contextlib.contextmanager
def one_program() -> Iterator[None]:
    """The plans that are made meanwhile share one limit on their code."""
    token = _compiled.set({} if (outer := _compiled.get()) is None else outer)
    try:
        yield
    finally:
        _compiled.reset(token)


def admit_code(costs: Mapping[Hashable, int]) -> None:
    """Call it before compiling the nests, given as their instructions by their identities."""
    if (compiled := _compiled.get()) is not None:
        compiled.update(costs)
        if sum(compiled.values()) + _PER_NEST * len(compiled) > MOST_CODE:
            what = f"A program with {len(compiled):,} different kernels, which would take minutes to compile,"
            raise refusal(what, f"split it into several ops, or {_INSTEAD}")
