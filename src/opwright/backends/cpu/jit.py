"""LLVM modules to machine code in this process, through the cache on disk."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from opwright.backends import cache
from opwright.backends.cpu.target import Target, host_target

_LIBRARIES_PER_ENGINE = 32  # an engine takes 120 KB, and as long to make as two libraries take to link

# It is held across a fork, so that a child never inherits LLVM in the middle of another thread's compile. It has to
# be llvmlite's own reentrant lock, which finalisers and other libraries take too; there is no public name for it.
lock = llvm.ffi.lib._lock._lock
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)


@functools.cache
def machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    architecture = llvm.Target.from_triple(target.triple)
    return architecture.create_target_machine(target.cpu, target.features, 2, "pic", "small")


class _Linker:
    """Links libraries into one engine after another.

    An engine keeps 9 KB of every library that it ever had, and llvmlite frees that only with the whole engine.
    """

    def __init__(self) -> None:
        self._engine: Any = None
        self._count = 0

    def link(self, builder: Any) -> tuple[Any, Any]:
        """The tracker that keeps the code mapped, and the engine, which has to outlive it. The lock must be held."""
        if self._count % _LIBRARIES_PER_ENGINE == 0:
            # JITLink maps an object in one piece. The older linker maps each section by itself, and aborts if the
            # constants land more than 2 GiB from the code.
            self._engine = llvm.create_lljit_compiler(machine(host_target()), use_jit_link=True)
        self._count += 1
        engine = self._engine
        return builder.link(engine, f"library{self._count}"), engine


_linker = _Linker()
_dropped: list[list[Any]] = []  # the tracker and the engine of each library that waits to be unloaded


def unload_dropped(wait: bool = False) -> None:
    """A finaliser must not wait for the lock, since its thread may hold something that the compiling thread needs."""
    while _dropped and lock.acquire(blocking=wait):
        try:
            with contextlib.suppress(IndexError):  # another thread came first
                parts = _dropped.pop()
                parts[0].close()
                parts.clear()  # the engine goes with its last library, and that too needs the lock
        finally:
            lock.release()


def _drop(parts: list[Any]) -> None:
    _dropped.append(parts)
    unload_dropped()


class Library:
    """Machine code in memory. The addresses of its exported names are valid for as long as it is referred to."""

    def __init__(self, builder: Any, exports: Sequence[str]) -> None:
        with lock:
            parts = list(_linker.link(builder))
        self._names = list(exports)
        self._addresses = np.array([parts[0][name] for name in exports], np.uint64)
        # The collector finalises the members of a cycle in any order, and a user's `__del__` among them may still run
        # this code. It does not track arrays, so this one is finalised only once nothing at all can reach it.
        # Nothing is unloaded at exit, when daemon threads may still be running.
        weakref.finalize(self._addresses, _drop, parts).atexit = False

    def __getitem__(self, name: str) -> int:
        return int(self._addresses[self._names.index(name)])


def keep_forever(thing: object) -> None:
    """Workers and arrays outlive the interpreter's shutdown, so the code that they run is never unloaded."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class _Passes(llvm.ModulePassManager):  # type: ignore[misc]
    """llvmlite's own class inherits an empty `_dispose` before this one, and so leaks 7 KB for each compile."""

    _dispose = llvm.newpassmanagers.NewPassManager._dispose


def _optimised(module: Any, target: Target) -> Any:
    """Schedules already vectorise, unroll and hoist, so a few clean-up passes do what -O2 would."""
    module.triple = target.triple
    module.data_layout = str(machine(target).target_data)
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.verify()
    with (
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(machine(target), options) as builder,
        _Passes() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, builder)
    return parsed


def object_code(module: Any, target: Target) -> bytes:
    with lock, _optimised(module, target) as parsed:
        return bytes(machine(target).emit_object(parsed))


def assembly(module: Any, target: Target) -> str:
    with lock, _optimised(module, target) as parsed:
        return str(machine(target).emit_assembly(parsed))


def load(key: str, build: Callable[[], Any], exports: Sequence[str], imports: Mapping[str, int] = {}) -> Library:
    """Link the module that `key` identifies; `build` makes it if no process has yet."""
    target = host_target()

    def compile_module() -> bytes:
        with lock:  # `build` imports modules, whose locks a forked child could not get either
            return object_code(build(), target)

    code = cache.cached(f"{llvmlite.__version__} {target} {key}", compile_module)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    library = Library(builder, exports)
    unload_dropped()  # those that were dropped during the compile
    return library
