"""`len` gives a real int, which would pin a symbolic size. So a function is traced as a copy that has another `len`."""

from __future__ import annotations

import functools
import operator
from types import CellType, FunctionType, MethodType
from typing import Any

from opwright.frontend.arrays import TracedArray
from opwright.frontend.purity import NOT_OPS
from opwright.frontend.usage import contents
from opwright.ir.handlers import codes_in
from opwright.ir.refusals import is_library
from opwright.ir.traced import Traced
from opwright.symbolic.size import simplest


def _len(thing: Any, /) -> Any:
    is_array = isinstance(thing, TracedArray) or (isinstance(thing, Traced) and hasattr(type(thing), "shape"))
    return simplest(thing.variable.latest.shape[0]) if is_array and thing.ndim else len(thing)


def _referred(function: FunctionType) -> dict[Any, Any]:
    """The values of its cells by position, and those of its globals by name unless it is a library's wrapper."""
    space = function.__globals__
    is_users = not is_library(space) or space["__name__"].startswith(NOT_OPS)
    names = {name for code in codes_in(function.__code__) for name in code.co_names} if is_users else ()
    found: dict[Any, Any] = {name: space.get(name, len) for name in names if name in space or name == "len"}
    return found | dict(enumerate(map(contents, function.__closure__ or ())))


class _Copier:
    def __init__(self) -> None:
        self._copies: dict[FunctionType, Any] = {}
        self._open: set[int] = set()

    def __call__(self, thing: Any) -> Any:
        """What stands for a value that a function refers to. It is the value itself unless that leads to `len`."""
        if thing is len:
            return _len
        if type(thing) is MethodType and (function := self(thing.__func__)) is not thing.__func__:
            return MethodType(function, thing.__self__)
        if type(thing) is functools.partial and (function := self(thing.func)) is not thing.func:
            return functools.partial(function, *thing.args, **thing.keywords)
        if type(thing) in (tuple, list) and id(thing) not in self._open:
            self._open.add(id(thing))  # a list may hold itself
            items = type(thing)(map(self, thing))
            self._open.remove(id(thing))
            return thing if all(map(operator.is_, items, thing)) else items
        if type(thing) is not FunctionType or "opwright" in vars(thing):  # an op makes a copy of its own
            return thing
        if thing not in self._copies:
            self._copies[thing] = thing  # which is what a function that calls itself then finds
            self._copies[thing] = self._copy(thing)
        return self._copies[thing]

    def _copy(self, function: FunctionType) -> FunctionType:
        changed = {place: new for place, old in _referred(function).items() if (new := self(old)) is not old}
        if not changed:
            return function
        space = function.__globals__ | {name: value for name, value in changed.items() if type(name) is str}
        cells = [CellType(changed[i]) if i in changed else cell for i, cell in enumerate(function.__closure__ or ())]
        copy = FunctionType(function.__code__, space, function.__name__, function.__defaults__, tuple(cells))
        copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        return copy


def with_symbolic_len(function: Any) -> Any:
    """It must change no global. The methods of objects keep the real `len`, which pins what it is asked."""
    return _Copier()(function)
