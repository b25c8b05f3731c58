"""A library's tensors as NumPy arrays and back, in a tenth of the time that its Python methods take."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from opwright.backends.cpu import jit
from opwright.dtypes import BFLOAT16, DType
from opwright.runtime.native import _MethodDef as MethodDef
from opwright.runtime.native import _python_api as python_api

_METH_O, _METH_FASTCALL = 0x8, 0x80
_CONVENTIONS = {"view": _METH_O, "wrap": _METH_O} | dict.fromkeys(("key", "shortcut", "converting"), _METH_FASTCALL)
_NUMPY_API = {"PyArray_Type": 2, "PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}
_TYPE_CODES = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "bool": 6}
_BFLOAT_CODE = 4


class Shortcut(IntEnum):
    """The items of the tuple that `key` and `shortcut` are bound to."""

    SETTINGS = 0
    CLASS = 1
    SUBCLASS = 2
    FLAGS = 3
    MODES = 4
    PLANS = 5  # by key, each as a tuple that starts with it
    OTHERWISE = 6


@functools.cache
def _methods() -> dict[str, MethodDef]:
    def build() -> Any:
        from opwright.runtime import dlpack  # not needed while the cache on disk is warm

        return dlpack.module()

    pointer = python_api("PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_void_p)
    table = pointer(np._core.multiarray._ARRAY_API, None)  # type: ignore[attr-defined]
    library = jit.load("dlpack", build, [*_CONVENTIONS], {name: table[slot] for name, slot in _NUMPY_API.items()})
    methods = {name: MethodDef(name.encode(), library[name], flags) for name, flags in _CONVENTIONS.items()}
    jit.keep_forever((library, methods))
    return methods


def _bound(name: str, state: object) -> Callable[..., Any]:
    new = python_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    function: Callable[..., Any] = new(ctypes.addressof(_methods()[name]), state, None)
    return function


def converting(function: Any, finish: Any, conversions: Sequence[Any]) -> Callable[..., Any]:
    """`finish(function(...))`, with each argument first converted, unless its conversion is None."""
    return _bound("converting", (function, finish, *conversions))


class Exchange:
    """For a class with `__dlpack_c_exchange_api__`, and one subclass that behaves as it does.

    Calls share a plan only if the truths of `flags(tensor)` and of `modes()` agree. Viewers and wrappers check nothing.
    """

    def __init__(self, kinds: tuple[Any, Any], flags: Sequence[Any], modes: Sequence[Any]) -> None:
        pointer = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        settings = functools.partial(
            struct.pack, "QQ", pointer(kinds[0].__dlpack_c_exchange_api__, b"dlpack_exchange_api")
        )
        self._state = (settings(0), *kinds, tuple(flags), tuple(modes))
        self.key = _bound("key", self._state)
        self.viewer = functools.cache(lambda dtype: _bound("view", settings(id(dtype.numpy))))
        self.wrapper = functools.cache(lambda dtype: _bound("wrap", settings(_type_word(dtype))))

    def shortcut(self, plans: dict[Any, Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
        """What an entry's generated function calls when the operands are not NumPy's."""
        return _bound("shortcut", (*self._state, plans, otherwise))


def _type_word(dtype: DType) -> int:
    return (_BFLOAT_CODE if dtype is BFLOAT16 else _TYPE_CODES[dtype.kind]) | dtype.bits << 8 | 1 << 16
