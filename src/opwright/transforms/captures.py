"""Finds what a function reads besides its arguments, so that a stale trace is never used."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from opwright.entry import is_immutable

MISSING = object()

# Libraries whose functions depend on their arguments alone, apart from those with the names below
_PURE_PACKAGES = {
    "opwright", "numpy", "scipy", "torch", "ml_dtypes", "builtins", "math", "cmath", "operator", "_operator",
    "functools", "_functools", "itertools", "collections", "typing",
}  # fmt: skip
_IMPURE_NAMES = {
    "open", "input", "eval", "exec", "globals", "vars", "getattr", "__import__", "load", "loadtxt", "genfromtxt",
    "fromfile", "memmap", "stats", "normal", "bernoulli", "multinomial", "poisson", "dropout", "distributions",
    "get_default_dtype", "is_grad_enabled",
}  # fmt: skip


def _is_impure(name: str) -> bool:
    return name in _IMPURE_NAMES or "rand" in name


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class Captures:
    """`is_fixed` says whether all is immutable. If so, a trace holds for as long as `is_unchanged()`."""

    def __init__(self, *things: Any) -> None:
        self.names: list[tuple[dict[str, Any], str, Any]] = []
        self.cells: list[tuple[CellType, Any]] = []
        self.is_fixed = True
        self._seen: dict[int, Any] = {}
        self._attributes: set[str] = set()  # any of these may be read from any namespace that was reached
        self._namespaces: list[dict[str, Any]] = []
        for thing in things:
            self._visit(thing)
        done: set[tuple[int, str]] = set()
        while pending := [
            (space, name)
            for space in self._namespaces
            for name in self._attributes
            if name in space and (id(space), name) not in done
        ]:
            for space, name in pending:
                done.add((id(space), name))
                self._watch(space, name)

    def is_unchanged(self) -> bool:
        for space, name, value in self.names:
            if space.get(name, MISSING) is not value:
                return False
        return all(contents(cell) is value for cell, value in self.cells)

    def _watch(self, space: dict[str, Any], name: str) -> None:
        value = space.get(name, MISSING)
        self.names.append((space, name, value))
        self._visit(value)

    def _visit(self, thing: Any) -> None:
        if thing is MISSING or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        name = getattr(thing, "__name__", "") if callable(thing) or isinstance(thing, ModuleType) else ""
        home = name if isinstance(thing, ModuleType) else getattr(thing, "__module__", None) or ""
        is_library = callable(thing) or isinstance(thing, ModuleType)
        is_library = is_library and home.partition(".")[0] in _PURE_PACKAGES
        if isinstance(thing, FunctionType) and "opwright_sources" in vars(thing):
            self._watch(vars(thing), "opwright_sources")
        elif isinstance(thing, tuple | frozenset):
            for item in thing:
                self._visit(item)
        elif isinstance(thing, functools.partial):
            self._visit((thing.func, thing.args, tuple(thing.keywords.values())))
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
            constant = isinstance(thing, np.ufunc | enum.Enum | slice) or is_immutable(thing)
            self.is_fixed &= constant and not isinstance(thing, type)

    def _visit_function(self, function: FunctionType) -> None:
        self._namespaces.append(vars(function))
        self._visit((function.__defaults__, tuple((function.__kwdefaults__ or {}).values())))
        for cell in function.__closure__ or ():
            self.cells.append((cell, contents(cell)))
            self._visit(contents(cell))
        for code in _codes(function.__code__):
            self._attributes.update(code.co_names)
            self.is_fixed &= not any(map(_is_impure, code.co_names))
            loads = {(step.opname, step.argval) for step in dis.get_instructions(code) if step.opcode in dis.hasname}
            for opname, name in loads:
                is_builtin = name not in function.__globals__ and hasattr(builtins, name)
                if opname in ("LOAD_GLOBAL", "LOAD_NAME") and not is_builtin:
                    self._watch(function.__globals__, name)
                elif opname == "IMPORT_NAME":
                    self._visit(sys.modules.get(name.partition(".")[0], []))


def _is_plain_function(thing: Any) -> bool:
    """A library's own function, rather than an object with state or a wrapper around the user's code."""
    return type(thing) is type(np.sum) or (isinstance(thing, FunctionType) and "<locals>" not in thing.__qualname__)
