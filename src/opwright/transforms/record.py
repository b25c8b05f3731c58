"""What an op carries with it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any


class Record:
    """It names its function, because `functools.wraps` and bound methods pass an op's attributes on to others."""

    def __init__(self, function: Callable[..., Any], entry: Any = None) -> None:
        self.function = function
        self.entry = entry  # a `FunctionEntry`, unless the op is built in
        self.sources = (entry.source,) if entry else ()  # the user's function, and then its rules
        self.remembers = entry.remembers if entry else True  # whether it may keep traces
        self.derivatives: dict[Hashable, Any] = {}
        function.opwright = self  # type: ignore[attr-defined]


def array_parameters(function: Any) -> int | None:
    """How many parameters of a built-in op are arrays; None for any other function."""
    count: int | None = getattr(function, "array_parameters", None)
    return None if hasattr(function, "__wrapped__") else count


def record_of(function: Any) -> Record | None:
    """None unless this is an op, built in or not, or a derivative."""
    record = getattr(function, "opwright", None)
    if isinstance(record, Record) and record.function is function:
        return record
    return None if array_parameters(function) is None else Record(function)


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
