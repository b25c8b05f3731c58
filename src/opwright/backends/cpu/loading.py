"""Finds a program's machine code: in memory, on disk, or by compiling it."""

from __future__ import annotations

import functools
from typing import Any

from opwright.backends import loaded
from opwright.backends.cpu import jit
from opwright.backends.cpu.program import Program, Routine, routine_name
from opwright.backends.cpu.target import host_target

ENTRY = "nest"
_MOST_TEXTS = 1024  # lowering interns as many bodies, and only programs with the same body objects are equal


@functools.lru_cache(maxsize=_MOST_TEXTS)
def _text(program: Program) -> str:
    return program.text


@functools.cache
def _routine(routine: Routine) -> jit.Library:
    """There are only a few, and they stay loaded for the programs that call them."""

    def build() -> Any:
        from opwright.backends.cpu import emit  # not needed while the cache on disk is warm

        return emit.routine_module(routine, host_target(), ENTRY)

    library = jit.load(repr(routine), build, [ENTRY])
    jit.keep_forever(library)
    return library


def compiled(program: Program) -> jit.Library:
    def build() -> Any:
        from opwright.backends.cpu import emit  # not needed while the cache on disk is warm

        return emit.module_for(program, host_target(), ENTRY)

    def load() -> jit.Library:
        return jit.load(text, build, [ENTRY], {routine_name(each): _routine(each)[ENTRY] for each in program.routines})

    text = _text(program)
    return loaded.shared(text, load)


def unload_unused() -> None:
    """Give back all code that no plan uses, waiting for another thread's compile if need be."""
    _text.cache_clear()
    loaded.forget_recent()
    jit.unload_dropped(wait=True)
