"""Finds a program's machine code: in memory, on disk, or by compiling it."""

from __future__ import annotations

import functools
from typing import Any

from opwright.backends.cpu import jit
from opwright.backends.cpu.program import Program
from opwright.backends.cpu.target import host_target

ENTRY = "nest"
_LOADED_NESTS = 4096  # beyond these, code stays loaded only while a plan uses it


class _Keyed(str):
    """A program's text, which is what identifies it, carrying the program along."""

    program: Program


@functools.lru_cache(maxsize=_LOADED_NESTS)
def _load(key: _Keyed) -> Any:
    def build() -> Any:
        from opwright.backends.cpu import emit  # not needed while the cache on disk is warm

        return emit.module_for(key.program, host_target(), ENTRY)

    return jit.load(key, build, [ENTRY])


@functools.lru_cache(maxsize=_LOADED_NESTS)
def _keyed(program: Program) -> _Keyed:
    key = _Keyed(program.text)
    key.program = program
    return key


def compiled(program: Program) -> Any:
    return _load(_keyed(program))
