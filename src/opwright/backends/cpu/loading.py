"""Finds a program's machine code: in memory, on disk, or by compiling it."""

from __future__ import annotations

import functools
from typing import Any

from opwright.backends import loaded
from opwright.backends.cpu import jit
from opwright.backends.cpu.program import Program
from opwright.backends.cpu.target import host_target

ENTRY = "nest"
_MOST_TEXTS = 1024  # lowering interns as many bodies, and only programs with the same body objects are equal


@functools.lru_cache(maxsize=_MOST_TEXTS)
def _text(program: Program) -> str:
    return program.text


def compiled(program: Program) -> jit.Library:
    def build() -> Any:
        from opwright.backends.cpu import emit  # not needed while the cache on disk is warm

        return emit.module_for(program, host_target(), ENTRY)

    text = _text(program)
    return loaded.shared(text, lambda: jit.load(text, build, [ENTRY]))


def unload_unused() -> None:
    """Give back all code that no plan uses, waiting for another thread's compile if need be."""
    _text.cache_clear()
    loaded.forget_recent()
    jit.unload_dropped(wait=True)
