"""Loads the generated runtime on first use, and makes its entry points into Python functions."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from opwright.backends.cpu import jit
from opwright.runtime.interpreter import METH_FASTCALL, Functions, numpy_symbols, python_api
from opwright.runtime.state import Sized

_ALLOCATOR = ("pool_allocate", "pool_allocate_zeros", "pool_resize", "pool_release")
_METHODS = ("dispatch", "run", "guards_hold")
_EXPORTS = (*_METHODS, "run_plan", "pool_empty", "start_afresh", *_ALLOCATOR)


class _Handler(ctypes.Structure):
    """NumPy's PyDataMem_Handler."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", ctypes.c_void_p),
        ("functions", ctypes.c_void_p * len(_ALLOCATOR)),
    )


def _module() -> Any:
    from llvmlite import ir  # not needed while the cache on disk is warm

    from opwright.runtime import apart, calls, dispatch, executor, guards, keys, pool, workers

    module = ir.Module()
    for part in (pool, workers, executor, keys, guards, apart, calls, dispatch):
        part.define(module)
    return module


def _sizes_module() -> Any:
    from opwright.runtime import sizes

    return sizes.module()


class Runtime:
    def __init__(self) -> None:
        pointer, thing = ctypes.c_void_p, ctypes.py_object
        self._handler, self._capsule, self._capsule_name = _Handler(b"opwright", 1), thing(), b"mem_handler"
        imports = numpy_symbols() | {"pool_handler": ctypes.addressof(self._capsule)}
        self._sized = (ctypes.c_uint64 * len(Sized))()
        imports["sized_functions"] = ctypes.addressof(self._sized)
        library = jit.load("runtime", _module, _EXPORTS, imports)

        self._handler.functions[:] = [library[name] for name in _ALLOCATOR]
        new_capsule = python_api("PyCapsule_New", thing, pointer, ctypes.c_char_p, pointer)
        self._capsule.value = new_capsule(ctypes.addressof(self._handler), self._capsule_name, None)
        self.bind = Functions(library, dict.fromkeys(_METHODS, METH_FASTCALL)).bind
        self.run = self.bind("run", None)
        self.release_address, self.run_plan_address = library["pool_release"], library["run_plan"]
        self.empty_pool = ctypes.PYFUNCTYPE(None)(library["pool_empty"])
        start_afresh = ctypes.PYFUNCTYPE(None, ctypes.c_ulong)(library["start_afresh"])
        start_afresh(threading.main_thread().ident)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: start_afresh(threading.get_ident()))
        jit.keep_forever(self)

    @functools.cached_property
    def first_serving(self) -> Callable[[list[Any], bytes], Any]:
        """The holder of the first variant that serves a key, or None. Reading this loads what variants need."""
        library = jit.load("sizes", _sizes_module, ["first_serving", *[each.name.lower() for each in Sized]], {})
        functions = Functions(library, {"first_serving": METH_FASTCALL})
        jit.keep_forever(functions)
        self._sized[:] = [library[each.name.lower()] for each in Sized]
        return functions.bind("first_serving", None)


_loaded: list[Runtime] = []


def runtime() -> Runtime:
    if not _loaded:
        with jit.lock:  # two threads must not each get their own workers
            _loaded[:] = _loaded or [Runtime()]
    return _loaded[0]
