"""What every traced value can do, whichever library it passes for."""

from __future__ import annotations

import dis
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from opwright.ir.handlers import is_caught
from opwright.ir.node import OPS
from opwright.ir.numbers import OPERATORS
from opwright.ir.traced import Traced

_ATTRIBUTE_SYNTAX = {dis.opmap["LOAD_ATTR"], dis.opmap.get("LOAD_METHOD")}
_OPERATOR_SYNTAX = {dis.opmap["BINARY_OP"], dis.opmap["COMPARE_OP"]}
_UFUNC_OPS = {"power": "pow"}  # the other operators' ufuncs have the names of our ops


def is_written_with_a_dot() -> bool:
    """Whether the `__getattr__` that asks was reached by `x.name`, and not by `hasattr`, `getattr` or a `try`.

    A traced value has some attributes that the real thing lacks, and code that probes for them must not find them.
    """
    frame = sys._getframe(2)
    return frame.f_code.co_code[frame.f_lasti] in _ATTRIBUTE_SYNTAX and not is_caught(AttributeError)


def operator_at_caller(ufunc: Any, method: str, options: Any) -> str | None:
    """The name of our op, if the `__array_ufunc__` that asks was reached by an operator, and not by a call."""
    frame, name = sys._getframe(2), _UFUNC_OPS.get(ufunc.__name__, ufunc.__name__)
    is_operator = method == "__call__" and not options and frame.f_code.co_code[frame.f_lasti] in _OPERATOR_SYNTAX
    return name if is_operator and name in OPERATORS else None


def op_as_method(value: Traced, name: str) -> Callable[..., Any]:
    """Each of our ops is also a method, where the library has none of that name."""
    if name not in OPS:
        raise AttributeError(f"{value.__class__.__name__!r} object has no attribute {name!r}")
    return functools.partial(OPS[name], value)


def _front_end(library: str) -> Any:
    return importlib.import_module(f"opwright.frontend.{library}.dispatch")


class Dispatching(Traced):
    """NumPy's and PyTorch's functions take any traced value, whichever library the call is on."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return _front_end("numpy").call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _front_end("numpy").call_function(function, args, options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        return _front_end("torch").call_function(function, args, options or {})
