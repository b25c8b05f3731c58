"""A library's tensors as NumPy arrays and back, in a tenth of the time that its Python methods take."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.backends.cpu import jit
from opwright.dtypes import BFLOAT16, DType
from opwright.runtime.native import _MethodDef as MethodDef
from opwright.runtime.native import _python_api as python_api

_METH_O = 0x8
_NUMPY_API = {"PyArray_Type": 2, "PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}
_TYPE_CODES = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "bool": 6}
_BFLOAT_CODE = 4


@functools.cache
def _methods() -> dict[str, MethodDef]:
    def build() -> Any:
        from opwright.runtime import dlpack  # not needed while the cache on disk is warm

        return dlpack.module()

    pointer = python_api("PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_void_p)
    table = pointer(np._core.multiarray._ARRAY_API, None)  # type: ignore[attr-defined]
    library = jit.load(
        "dlpack", build, ("layout", "view", "wrap"), {name: table[slot] for name, slot in _NUMPY_API.items()}
    )
    methods = {name: MethodDef(name.encode(), library[name], _METH_O) for name in ("layout", "view", "wrap")}
    jit.keep_forever((library, methods))
    return methods


class Exchange:
    """For a class with `__dlpack_c_exchange_api__`. The functions check neither the class nor the type."""

    def __init__(self, kind: Any) -> None:
        pointer = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        self._interface = pointer(kind.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
        self.layout = self._bound("layout", 0)
        self.viewer = functools.cache(lambda dtype: self._bound("view", id(dtype.numpy)))
        self.wrapper = functools.cache(lambda dtype: self._bound("wrap", _type_word(dtype)))

    def _bound(self, name: str, setting: int) -> Callable[[Any], Any]:
        new = python_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        settings = struct.pack("QQ", self._interface, setting)
        function: Callable[[Any], Any] = new(ctypes.addressof(_methods()[name]), settings, None)
        return function


def _type_word(dtype: DType) -> int:
    return (_BFLOAT_CODE if dtype is BFLOAT16 else _TYPE_CODES[dtype.kind]) | dtype.bits << 8 | 1 << 16
