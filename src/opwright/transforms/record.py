"""What an op carries with it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any


class OpInfo:
    """It names its function, because `functools.wraps` and bound methods pass an op's attributes on to others."""

    def __init__(self, function: Callable[..., Any], entry: Any = None) -> None:
        self.function = function
        self.entry = entry  # a `FunctionEntry`, unless the op is built in
        self.sources = (entry.source,) if entry else ()  # the user's function, and then its rules
        self.remembers = entry.remembers if entry else True  # whether it may keep traces
        self.derivatives: dict[Hashable, Any] = {}
        self.with_source: Any = None  # makes the same op of another function; that one is traced on every call
        function.opwright = self  # type: ignore[attr-defined]


class ObjectOp:
    """The op of a bound method or a callable object. Unlike a function, it is copied and pickled with that object."""

    def __init__(self, op: Any, rules: dict[str, Any], reduced: tuple[Any, ...]) -> None:
        self.op, self.jvp, self.vjp, self.rules, self._reduced = op, op.jvp, op.vjp, rules, reduced
        functools.update_wrapper(self, op, updated=())

    def __call__(self, /, *args: Any, **attributes: Any) -> Any:
        return self.op(*args, **attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class WeaklyBound:
    """A method that does not keep its object alive, since it belongs to an entry that lasts as long as the object."""

    def __init__(self, function: Callable[..., Any], owner: Any) -> None:
        self.function, self.reference = function, weakref.ref(owner)

    def strongly(self) -> MethodType:
        return MethodType(self.function, self.reference())

    def __call__(self, /, *args: Any, **attributes: Any) -> Any:
        return self.strongly()(*args, **attributes)


class WeaklyGiven:
    """A function and some objects among its arguments, for an entry that lasts as long as they all do."""

    def __init__(self, function: Callable[..., Any], objects: Sequence[Any]) -> None:
        self.function, self.references = function, list(map(weakref.ref, objects))

    def strongly(self) -> Callable[..., Any]:
        return holding(self.function, *[reference() for reference in self.references])

    def __call__(self, /, *args: Any, **attributes: Any) -> Any:
        return self.strongly()(*args, **attributes)


def strongly(function: Any) -> Any:
    return function.strongly() if type(function) in (WeaklyBound, WeaklyGiven) else function


def hold(*args: Any, **attributes: Any) -> None:
    """It is never called."""


def holding(*things: Any) -> functools.partial[None]:
    """A source for an entry, which searches and copies its `args`. The entry's transform takes them out again."""
    return functools.partial(hold, *map(strongly, things))


class Opaque:
    """Stands for a function that runs with the plan, and not with the trace. Only `result` runs on traced values."""

    def __init__(self, body: Callable[..., Any], result: Callable[..., Any]) -> None:
        functools.update_wrapper(self, body, updated=())
        self.body, self.result = body, result

    def __call__(self, /, *args: Any, **attributes: Any) -> Any:
        raise NotImplementedError


def array_parameters(function: Any) -> int | None:
    """How many parameters of a built-in op are arrays; None for any other function."""
    count: int | None = getattr(function, "array_parameters", None)
    return None if hasattr(function, "__wrapped__") else count


def is_module_op(thing: Any) -> bool:
    """Whether `ow.op` has made it of one of PyTorch's modules."""
    return "fused_op" in vars(type(thing))


def record_of(function: Any) -> OpInfo | None:
    """None unless this is an op, built in or not, or a derivative."""
    function = function.fused_op if is_module_op(function) else function
    function = function.op if type(function) is ObjectOp else function
    record = getattr(function, "opwright", None)
    if isinstance(record, OpInfo) and record.function is function:
        return record
    return None if array_parameters(function) is None else OpInfo(function)


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
