"""Python objects as text for a digest. Two that may behave differently never get the same text, in any two processes.

Plain data and functions are spelled by their contents. Anything else is spelled by its identity in this process, so its
digest is found nowhere else; whoever keeps that digest must keep the object alive.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from opwright.dtypes import DType
from opwright.interop.dynamo import process_name
from opwright.ir.kinds import Constant
from opwright.ir.node import Node

_PLAIN = (bool, int, float, complex, str, bytes, range, slice, type(None), type(...), DType, operator.itemgetter)
_LIBRARIES = {"builtins", "math", "functools", "operator", "_operator", "numpy", "scipy", "torch", "opwright"}

_functions: dict[FunctionType, str] = {}  # users' own, as they were when first spelled


def _library(module: Any) -> str | None:
    """The name and version of the known package that a module's name belongs to."""
    package = str(module).partition(".")[0]
    return f"{package} {getattr(sys.modules.get(package), '__version__', '')}" if package in _LIBRARIES else None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _function(function: FunctionType, within: tuple[int, ...]) -> str:
    if function in _functions:
        return _functions[function]
    code, space = function.__code__, function.__globals__
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    bound = cells, function.__defaults__, function.__kwdefaults__
    if library := _library(space.get("__name__")):
        return spelled((library, space["__name__"], code.co_qualname, code.co_firstlineno, bound), within)
    text = spelled((code, bound, {name: space[name] for name in _names(code) if name in space}), within)
    # Two functions that are alike now may part later, since each has variables of its own.
    twins = sum(other.rpartition("#")[0] == text for other in _functions.values())
    return _functions.setdefault(function, f"{text}#{twins}")


def _parts(thing: Any) -> Any:
    """What an object consists of, or None if that is not known."""
    if isinstance(thing, tuple | list):
        return None if hasattr(thing, "__dict__") else list(thing)
    if type(thing) is dict:
        return list(thing.items())
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames, thing.co_exceptiontable]
    if type(thing) is functools.partial:
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, Node):
        return [thing.kind, thing.shape, thing.dtype, thing.number is None, isinstance(thing, Constant) and thing.label]
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type) and _library(type(thing).__module__):
        return list(vars(thing).values())
    return None


def spelled(thing: Any, within: tuple[int, ...] = ()) -> str:
    """`within` holds the identities of the objects that this one is part of, which ends a cycle."""
    if type(thing) in _PLAIN or isinstance(thing, np.dtype | np.number | np.bool_ | inspect.Signature):
        return repr(thing)
    if id(thing) in within:
        return f"<outer {within.index(id(thing))}>"
    within = (*within, id(thing))
    if isinstance(thing, FunctionType):
        return _function(thing, within)
    if isinstance(thing, ModuleType) and (library := _library(thing.__name__)):
        return f"<{thing.__name__} of {library}>"
    is_bound = isinstance(thing, BuiltinFunctionType) and not isinstance(thing.__self__, ModuleType | None)
    is_named = isinstance(thing, type | BuiltinFunctionType | np.ufunc) and not is_bound
    if is_named and (library := _library(module := getattr(thing, "__module__", None))):
        return f"<{module}.{thing.__name__} of {library}>"
    if (parts := _parts(thing)) is not None:
        return f"{spelled(type(thing))}({', '.join([spelled(part, within) for part in parts])})"
    return f"<{id(thing)} in {process_name()}>"
