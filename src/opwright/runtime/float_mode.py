"""Generates the switch to IEEE 754's own rounding and subnormals, and back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Code
from opwright.backends.cpu.target import host_target
from opwright.backends.cpu.vectors import I32, VOID

_MXCSR_MODES, _MXCSR_DEFAULT = 0xFFC0, 0x1F80


@contextmanager
def default_float_mode(code: Code) -> Iterator[None]:
    """Another library may have turned on flush-to-zero. Workers inherit the mode that is set here."""
    if not host_target().is_x86:
        fpcr = code.call("llvm.aarch64.get.fpcr")
        with code.when(fpcr):
            code.call("llvm.aarch64.set.fpcr", 0, result=VOID)
        yield
        with code.when(fpcr):
            code.call("llvm.aarch64.set.fpcr", fpcr, result=VOID)
        return
    theirs, ours = code.stack(8), code.stack(8)
    vectors.call(code.builder, "llvm.x86.sse.stmxcsr", VOID, theirs.pointer)
    differs = (code.word(theirs.load(I32)) & _MXCSR_MODES).ne(_MXCSR_DEFAULT)
    with code.when(differs, likely=False):
        ours[0] = _MXCSR_DEFAULT
        vectors.call(code.builder, "llvm.x86.sse.ldmxcsr", VOID, ours.pointer)
    yield
    with code.when(differs, likely=False):
        vectors.call(code.builder, "llvm.x86.sse.ldmxcsr", VOID, theirs.pointer)
