"""Finds what a function reads besides its arguments, so that a stale trace is never used."""

from __future__ import annotations

import array
import dis
import enum
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from opwright.entry import is_immutable
from opwright.runtime.native import runtime
from opwright.runtime.words import Guard
from opwright.transforms.record import record_of


class _Missing:
    """Stands for an unbound name. Unlike an instance, a class keeps its identity when it is pickled."""


# Libraries whose functions depend on their arguments alone, apart from those with the names below
_PURE_PACKAGES = {
    "opwright", "numpy", "scipy", "torch", "ml_dtypes", "builtins", "math", "cmath", "operator", "_operator",
    "functools", "_functools", "itertools", "collections", "typing",
}  # fmt: skip
_IMPURE_NAMES = {
    "open", "input", "eval", "exec", "globals", "vars", "getattr", "__import__", "load", "loadtxt", "genfromtxt",
    "fromfile", "memmap", "stats", "normal", "bernoulli", "multinomial", "poisson", "dropout", "distributions",
    "get_default_dtype", "is_grad_enabled", "hasattr", "dir", "__dict__", "__globals__", "attrgetter", "methodcaller",
}  # fmt: skip
_MOST_ITEMS = 256  # of a list or a dictionary that is watched
_OP_FIELDS = {"jvp", "vjp", "opwright"}  # its record stands for these


def _is_impure(name: str) -> bool:
    return name in _IMPURE_NAMES or "_rand" in f"_{name}"  # but not "operand"


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _Missing


def _encoded(guards: list[tuple[Guard, Any, Any, Any]]) -> tuple[bytes, Any]:
    words = [(kind, *[0 if x is _Missing else id(x) for x in objects]) for kind, *objects in guards]
    return array.array("Q", itertools.chain(*words)).tobytes(), guards


BROKEN = _encoded([(Guard.CELL, CellType(), None, None)])  # guards that never hold


class Captures:
    """`is_fixed` says whether all is immutable or watched. If so, a trace holds for as long as `is_unchanged()`."""

    def __init__(self, *things: Any, watches_containers: bool = True) -> None:
        self._guards: list[tuple[Guard, Any, Any, Any]] = []
        self._watches_containers = watches_containers
        self.is_fixed = True
        self._seen: dict[int, Any] = {}
        self._attributes: set[str] = set()  # any of these may be read from any namespace that was reached
        self._namespaces: list[Mapping[str, Any]] = []
        for thing in things:
            self._visit(thing)
        done: set[tuple[int, str]] = set()
        while pending := [
            (space, name)
            for space in self._namespaces
            for name in self._attributes
            if name in space and (id(space), name) not in done and not (name in _OP_FIELDS and "opwright" in space)
        ]:
            for space, name in pending:
                done.add((id(space), name))
                self._watch(space, name)
        self.guards = _encoded(self._guards)
        self.is_unchanged = runtime().bind("guards_hold", self.guards)

    def _watch(self, space: Mapping[str, Any], name: str) -> None:
        value = space.get(name, _Missing)
        self._guards.append((Guard.NAME, space, name, value))
        self._visit(value)

    def _visit(self, thing: Any) -> None:
        if thing is _Missing or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        name = getattr(thing, "__name__", "") if callable(thing) or isinstance(thing, ModuleType) else ""
        home = name if isinstance(thing, ModuleType) else _home(thing)
        is_library = callable(thing) or isinstance(thing, ModuleType)
        is_library = is_library and home.partition(".")[0] in _PURE_PACKAGES
        if isinstance(thing, FunctionType) and (record := record_of(thing)):
            if record.sources:
                self._watch(vars(record), "sources")
                self._namespaces.append(vars(thing))
        elif isinstance(thing, tuple | frozenset):
            for item in thing:
                self._visit(item)
            self._visit(type(thing))
            self.is_fixed &= not hasattr(thing, "__dict__")
        elif type(thing) in (list, dict, SimpleNamespace) and self._watches_containers:
            self._visit_container(vars(thing) if type(thing) is SimpleNamespace else thing)
        elif isinstance(thing, type) and thing.__bases__ == (tuple,) and not is_library:
            self.is_fixed &= all(map(_is_generated, vars(thing).values()))  # a named tuple without methods
        elif isinstance(thing, functools.partial):
            self._visit((thing.func, thing.args))
            self._visit_container(thing.keywords)
        elif isinstance(thing, BuiltinFunctionType) and not isinstance(thing.__self__, ModuleType | type | None):
            self._visit(thing.__self__)  # a bound method, such as a dictionary's get
        elif is_library and (isinstance(thing, ModuleType | BuiltinFunctionType | type) or _is_plain_function(thing)):
            self.is_fixed &= not _is_impure(name) and "rand" not in home
        elif isinstance(thing, FunctionType):
            self._visit_function(thing)
        elif isinstance(thing, ModuleType):
            self._namespaces.append(vars(thing))
            self.is_fixed &= "__getattr__" not in vars(thing)
        else:
            self.is_fixed &= self._is_constant(thing)

    @staticmethod
    def _is_constant(thing: Any) -> bool:
        if isinstance(thing, np.ufunc):
            return not thing.__name__.endswith("(vectorized)")  # which calls the user's function
        if isinstance(thing, enum.Enum):
            members = [member for member in vars(type(thing)).values() if isinstance(member, FunctionType | property)]
            return is_immutable(thing.value) and all(_home(member) == "enum" for member in members)
        return isinstance(thing, slice) or (is_immutable(thing) and not isinstance(thing, type))

    def _visit_container(self, container: Any) -> None:
        self.is_fixed &= len(container) <= _MOST_ITEMS
        if self.is_fixed:
            items = tuple(container if type(container) is list else itertools.chain(*container.items()))
            self._guards.append((Guard.ITEMS, container, None, items))
            self._visit(items)

    def _visit_function(self, function: FunctionType) -> None:
        self._namespaces.append(vars(function))
        self._guards.append((Guard.CODE, function, None, function.__code__))  # notebooks reload code in place
        defaults = _Missing if function.__defaults__ is None else function.__defaults__
        self._guards.append((Guard.DEFAULTS, function, None, defaults))
        self._visit(function.__defaults__)
        for name in function.__kwdefaults__ or ():
            self._watch(function.__kwdefaults__ or {}, name)
        for cell in function.__closure__ or ():
            self._guards.append((Guard.CELL, cell, None, _contents(cell)))
            self._visit(_contents(cell))
        for code in _codes(function.__code__):
            self._attributes.update(code.co_names)
            self.is_fixed &= not any(map(_is_impure, code.co_names))
            loads = {(step.opname, step.argval) for step in dis.get_instructions(code) if step.opcode in dis.hasname}
            for opname, name in loads:
                if opname in ("LOAD_GLOBAL", "LOAD_NAME"):  # a built-in name too, which a global may come to hide
                    self._watch(function.__globals__, name)
                elif opname == "IMPORT_NAME":
                    for module in name.partition(".")[0], name:  # one that is not loaded yet counts as mutable
                        self._visit(sys.modules.get(module, object()))


def _home(thing: Any) -> str:
    """The module that defines it, whatever `functools.wraps` has made it claim."""
    found = thing.__globals__.get("__name__") if isinstance(thing, FunctionType) else getattr(thing, "__module__", "")
    return found if isinstance(found, str) else ""


def _is_generated(member: Any) -> bool:
    function = getattr(member, "__func__", member)
    if isinstance(function, FunctionType):
        return _home(function).startswith(("collections", "namedtuple_"))
    return not isinstance(member, property) and not callable(member)


def _is_plain_function(thing: Any) -> bool:
    """A library's own function, rather than an object with state or a wrapper around the user's code."""
    is_function = isinstance(thing, FunctionType)
    return type(thing) is type(np.sum) or (is_function and "<locals>" not in thing.__code__.co_qualname)
