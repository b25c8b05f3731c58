"""LLVM modules to machine code in this process, through the cache on disk."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from opwright import cache
from opwright.backends.cpu.target import Target, host_target

_library_names = (f"library{serial}" for serial in itertools.count())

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


@functools.cache
def _engine() -> Any:
    # JITLink maps an object in one piece. The older linker maps each section by itself, and aborts if the
    # constants land more than 2 GiB from the code.
    engine = llvm.create_lljit_compiler(machine(host_target()), use_jit_link=True)
    keep_forever(engine)
    return engine


def keep_forever(thing: object) -> None:
    """Workers and arrays outlive the interpreter's shutdown, so the code that they run is never unloaded."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _optimised(module: Any, target: Target) -> Any:
    """Schedules already vectorise, unroll and hoist, so a few clean-up passes do what -O2 would."""
    module.triple = target.triple
    module.data_layout = str(machine(target).target_data)
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.verify()
    with (
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(machine(target), options) as builder,
        llvm.create_new_module_pass_manager() as passes,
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


def load(key: str, build: Callable[[], Any], exports: Sequence[str], imports: Mapping[str, int] = {}) -> Any:
    """Link the module that `key` identifies; `build` makes it if no process has yet.

    The result maps exported names to addresses, which are valid while it is alive.
    """
    target = host_target()

    def compile_module() -> bytes:
        with lock:  # `build` imports modules, whose locks a forked child could not get either
            return object_code(build(), target)

    code = cache.cached(f"{llvmlite.__version__} {target} {key}", compile_module)
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        library.import_symbol(name, address)
    for name in exports:
        library.export_symbol(name)
    with lock:
        return library.link(_engine(), next(_library_names))
