"""Printing, warning and logging make a trace unrepeatable only if they happen, so a profiler looks out for them."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any

from opwright.frontend.usage import home_of
from opwright.ir import context
from opwright.ir.refusals import refuse

_IN_C = [function for function in (print, warnings.warn) if type(function) is BuiltinFunctionType]
_READ_PRINT_OPTIONS = {"numpy._core.arrayprint", "torch._tensor_str"}

# An op that is called on real arrays within another has a trace of its own, and what it does counts for both.
_traces: ContextVar[tuple[context.Trace, ...]] = ContextVar("traces", default=())


def is_noticed(function: Any) -> bool:
    """Whether a direct call of it is seen."""
    is_logging = type(function) is FunctionType and home_of(function) == "logging"
    return is_logging or any(function is each for each in _IN_C)


@contextlib.contextmanager
def noticing_output(callers: Collection[Any], refuses: bool = False) -> Iterator[None]:
    """`callers` has the names of the modules to watch, since libraries keep logs of their own.

    If it `refuses`, output is stopped before it happens.
    """
    traces, previous = (*_traces.get(), context.current()), sys.getprofile()

    def is_watched(frame: FrameType) -> bool:
        return frame.f_globals.get("__name__") in callers

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            module, caller = frame.f_globals.get("__name__"), frame.f_back or frame
            has_happened = module in _READ_PRINT_OPTIONS or (module == "logging" and is_watched(caller))
        else:
            has_happened = event == "c_call" and is_watched(frame) and function in _IN_C
        if has_happened and refuses:
            refuse("Output, beside arrays that the function closes over,", "print outside the function")
        if has_happened:
            for trace in traces:
                trace.is_repeatable = False
            sys.setprofile(None)

    token = _traces.set(traces)
    sys.setprofile(on_event)
    try:
        yield
    finally:
        _traces.reset(token)
        if previous is None or callable(previous):
            sys.setprofile(previous)
        else:  # `cProfile` installs itself from C
            sys.setprofile(None)
            getattr(previous, "enable", bool)()
