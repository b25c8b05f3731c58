"""The C interfaces of CPython and NumPy, as far as it takes to make generated code into Python functions."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

METH_O, METH_FASTCALL = 0x8, 0x80
_NUMPY_SLOTS = {"PyArray_Type": 2, "PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def python_api(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


capsule_address = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_new_function = python_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


def numpy_symbols() -> dict[str, int]:
    address = capsule_address(np._core.multiarray._ARRAY_API, None)  # type: ignore[attr-defined]
    table = ctypes.cast(address, ctypes.POINTER(ctypes.c_void_p))
    return {name: table[slot] for name, slot in _NUMPY_SLOTS.items()}


class Functions:
    """A library's functions with their calling conventions. It must outlive all that it binds."""

    def __init__(self, library: Any, conventions: Mapping[str, int]) -> None:
        self.library = library
        self._methods = {name: _MethodDef(name.encode(), library[name], flags) for name, flags in conventions.items()}

    def bind(self, name: str, state: object) -> Callable[..., Any]:
        function: Callable[..., Any] = _new_function(ctypes.addressof(self._methods[name]), state, None)
        return function
