"""The dialect of a library that has no protocol by which its functions could hand a traced value over to us."""

from __future__ import annotations

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any, ClassVar

from opwright.frontend.arrays import OTHER_OPS, called_at
from opwright.frontend.dialect import Dialect
from opwright.frontend.methods import LibraryArray
from opwright.ir import numbers, traced
from opwright.ir.node import OPS
from opwright.ir.refusals import TraceError, is_users, package_of, refusal

_OUR_NAMES = {"concat": "concatenate", "arctan2": "atan2", "power": "pow", "getitem": "take"}


class Deferral:
    """While any trace runs, a real array leaves a traced right operand or index to that value's own code.

    They do not by themselves: JAX takes it for a real array, and Paddle's `==` gives False. With any other operand they
    do what they did before, so other threads notice nothing.
    """

    def __init__(self, kinds: Sequence[Any], names: Sequence[str]) -> None:
        self._lock, self._traces = threading.Lock(), 0
        wrappers = {f"__{name}__": _deferring for name in names} | {"__getitem__": _indexing}
        self._real = {(kind, name): getattr(kind, name) for kind in kinds for name in wrappers}
        self._deferring = {(kind, name): wrappers[name](real) for (kind, name), real in self._real.items()}

    def _count(self, change: int) -> None:
        with self._lock:
            self._traces += change
            for (kind, name), operator in (self._deferring if self._traces else self._real).items():
                setattr(kind, name, operator)

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *_: Any) -> None:
        self._count(-1)


def _deferring(real: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(real)
    def operator(self: Any, other: Any) -> Any:
        return NotImplemented if issubclass(type(other), traced.Traced) else real(self, other)

    return operator


def _has_no_value(key: Any) -> bool:
    """A traced number has one, unless it changes inside a loop."""
    if type(key) is slice:
        return _has_no_value((key.start, key.stop))
    if type(key) is tuple:
        return any(map(_has_no_value, key))
    return traced.is_symbolic(key) and ((node := traced.unboxed(key)).number is None or not numbers.are_known([node]))


def _indexing(real: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(real)
    def getitem(self: Any, key: Any) -> Any:
        return traced.boxed(traced.unboxed(self), is_argument=True)[key] if _has_no_value(key) else real(self, key)

    return getitem


class NamedRefusal(TraceError):
    """It already names the function as the user wrote it."""


class EagerDialect(Dialect):
    library: ClassVar[str]
    array_class: ClassVar[type[LibraryArray]]
    deferral: ClassVar[Deferral]

    @contextlib.contextmanager
    def running(self, differentiates: bool) -> Iterator[None]:
        try:
            with self.deferral:
                yield
        except Exception as error:
            if isinstance(error, NamedRefusal) or not (named := self._named(error)):
                raise
            raise named from error.__cause__ or error

    def advice(self, name: str, error: BaseException) -> str:
        """What to write in place of the library's function of this name."""
        if self.array_class._has_method(name):
            return f"call the method, as in x.{name}(...)"
        if name in ("asarray", "array", "to_tensor", "device_put"):
            return "use the value as it is, .astype() to convert it, or ow.stack to join several"
        name = _OUR_NAMES.get(name, name)
        return f"use ow.{name}" if hasattr(OPS.get(name), "array_parameters") else OTHER_OPS

    def is_about_traced(self, error: BaseException) -> bool:
        """For an error that came from the library's C code, and so has no frame of the library."""
        return "Traced" in str(error)

    def _named(self, error: Exception) -> Exception | None:
        """The refusal, if the user called one of the library's functions on a traced value and that failed."""
        cause = error.__cause__ if isinstance(error, TraceError) and error.__cause__ else error
        steps: list[TracebackType] = []
        step = cause.__traceback__
        while step:
            steps, step = [*steps, step], step.tb_next
        users = [i for i, step in enumerate(steps) if is_users(step.tb_frame)]
        if not users:
            return None
        user, inside = steps[users[-1]], [step.tb_frame for step in steps[users[-1] + 1 :]]
        if inside:
            values = [value for frame in inside for value in frame.f_locals.values()]
            is_ours = package_of(inside[0]) == self.library and any(map(_holds_traced, values))
        else:
            is_ours = self.is_about_traced(cause)
        callee = called_at(user.tb_frame) or (inside and f"{self.library}'s {inside[0].f_code.co_name.strip('_')}")
        if not is_ours or not (callee or cause is error):
            return None
        callee = callee or f"This call to {self.library}"
        name = callee.replace(" ", ".").rpartition(".")[2]
        places = list(traceback.walk_tb(user))[::-1]
        return NamedRefusal(*refusal(f"{callee}, which needs a real array,", self.advice(name, cause), places).args)


def _holds_traced(value: Any) -> bool:
    return any(map(traced.is_symbolic, value if type(value) in (list, tuple) else [value]))
