"""What has lately been derived from plain functions, so that `ow.grad(f)(x)` in a loop need not trace f each time.

A derivative refers to its function, so no weak reference to either would do. They are held as a cache may be: only the
latest for each piece of code, and only until Python's next full collection of garbage.
"""

from __future__ import annotations

import gc
import operator
from collections.abc import Callable, Hashable
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from opwright.dispatch.cache import remember
from opwright.frontend.usage import contents

_MOST = 64
_OLDEST_GENERATION = 2


class Recent(NamedTuple):
    function: Callable[..., Any]
    kept: Any

    def is_of(self, function: Callable[..., Any]) -> bool:
        """Whether the two will always do the same, as a lambda does that is made again in the same scope."""
        return self._is_like(function, operator.is_)

    def is_for_now_of(self, function: Callable[..., Any]) -> bool:
        """Whether the two do the same until a variable that one closes over gets another value."""
        return self._is_like(function, _hold_the_same)

    def _is_like(self, function: Callable[..., Any], are_alike: Callable[[CellType, CellType], bool]) -> bool:
        earlier = self.function
        if type(function) is MethodType and type(earlier) is MethodType:
            return function.__self__ is earlier.__self__ and function.__func__ is earlier.__func__
        if function is earlier or type(function) is not FunctionType or type(earlier) is not FunctionType:
            return function is earlier
        return (
            function.__code__ is earlier.__code__
            and function.__globals__ is earlier.__globals__
            and function.__name__ == earlier.__name__
            and all(map(are_alike, function.__closure__ or (), earlier.__closure__ or ()))
            and not any(each.__defaults__ or each.__kwdefaults__ or vars(each) for each in (function, earlier))
        )


def _hold_the_same(first: CellType, second: CellType) -> bool:
    return contents(first) is contents(second)


_recent: dict[Hashable, Recent] = {}


def _place(function: Callable[..., Any], key: Hashable) -> Hashable:
    inner = function.__func__ if type(function) is MethodType else function
    return id(inner.__code__ if type(inner) is FunctionType else type(inner)), key


def clear() -> None:
    _recent.clear()


def _on_collection(phase: str, info: dict[str, int]) -> None:
    if info["generation"] == _OLDEST_GENERATION and phase == "start":
        clear()


def find(function: Callable[..., Any], key: Hashable) -> Recent | None:
    """The latest of this kind for the same code. It may be that of another closure, or of another object's method."""
    return _recent.get(_place(function, key))


def add(function: Callable[..., Any], key: Hashable, kept: Any) -> None:
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)
    remember(_recent, _place(function, key), Recent(function, kept), _MOST)
