"""Generates the handler through which XLA runs a plan, as `calls` does for Python.

It enters Python only while a program is being compiled, and to put a failure into words.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum
from typing import Any

from llvmlite import ir

from opwright.backends.cpu.code import Cell, Code, Number, Word
from opwright.backends.cpu.target import LINE
from opwright.backends.cpu.vectors import I32
from opwright.runtime import xla_api as api
from opwright.runtime.words import STACK_ARENA_BYTES, Slot


class Link(IntEnum):
    """The words at the symbol `xla_link`, which Python fills in."""

    TYPE_ID = 0  # XLA's number for the type of a `Binding`
    HOOK = 1  # hook(frame, the binding whose check has failed or 0) gives an error or 0; it is 0 once Python is ending
    IN_HOOK = 2  # how many threads have called it or are about to
    LAST_RESORT = 3  # the address of the arguments that make an error without Python
    SIZE = 4


class Binding(IntEnum):
    """What an executable holds for one call. For each argument and then each result, (slot, elements) follow.

    A result for `Slot.ARENA` is the scratch, with a cache line to spare. Without one, the scratch is on the stack.
    """

    IS_RELEASED = 0  # whether the executable has gone
    PLAN = 1
    SLOTS = 2
    ARGUMENTS = 3
    RESULTS = 4
    SIZE = 5


def _read(structure: Word, field: Any) -> Word:
    """`field` is one of a class in `xla_api`."""
    address = structure + field.offset
    return address[0] if field.size == 8 else structure.code.word(address.load(I32))


def _write(structure: Word, field: Any, value: Number) -> None:
    word = structure.code.word(value) if isinstance(value, int) else value
    (structure + field.offset).store(word.register if field.size == 8 else word.narrow(I32))


def _begin(structure: Word, kind: Any) -> Word:
    _write(structure, kind.struct_size, api.size_of(kind))
    _write(structure, kind.extension_start, 0)
    return structure


def _call_xla(code: Code, frame: Word, function: Any, arguments: Word) -> Word:
    return code.call(_read(_read(frame, api.CallFrame.api), function), arguments)


def _describe(code: Code, metadata: Word) -> None:
    """XLA asks this when the handler is registered, and refuses a version that it no longer supports."""
    version = _begin(metadata + api.Metadata.api_version.offset, api.ApiVersion)
    _write(version, api.ApiVersion.major_version, api.VERSION[0])
    _write(version, api.ApiVersion.minor_version, api.VERSION[1])
    _write(metadata, api.Metadata.traits, 0)
    _write(metadata, api.Metadata.state_type_id, code.symbol("xla_link")[Link.TYPE_ID])


def _ask_python(code: Code) -> None:
    """ask_python(frame, binding): an error, or 0 if a call has been instantiated."""
    (frame, binding), link, error = code.args, code.symbol("xla_link"), Cell(code, 0)
    (link + 8 * Link.IN_HOOK).atomic("add", 1)
    with code.when(hook := (link + 8 * Link.HOOK).atomic_load()):
        error.value = code.call(hook, frame, binding)
    (link + 8 * Link.IN_HOOK).atomic("sub", 1)
    code.ret_if(error.value | _read(frame, api.CallFrame.stage).eq(api.Stage.INSTANTIATE), error.value)
    code.ret(_call_xla(code, frame, api.Api.XLA_FFI_Error_Create, link[Link.LAST_RESORT]))


def _binding(code: Code, frame: Word) -> Word:
    asked = _begin(code.stack(ctypes.sizeof(api.StateGetArgs)), api.StateGetArgs)
    _write(asked, api.StateGetArgs.ctx, _read(frame, api.CallFrame.ctx))
    _write(asked, api.StateGetArgs.stage, api.Stage.INSTANTIATE)
    _write(asked, api.StateGetArgs.type_id, code.symbol("xla_link") + 8 * Link.TYPE_ID)
    error = _call_xla(code, frame, api.Api.XLA_FFI_State_Get, asked)
    code.ret_if(error, error)
    return _read(asked, api.StateGetArgs.state)


def _fill_slots(code: Code, frame: Word, binding: Word, slots: Word) -> None:
    """A call whose buffers are not those that were planned is an error."""
    row = Cell(code, binding + 8 * Binding.SIZE)
    for field, count in (api.CallFrame.args, Binding.ARGUMENTS), (api.CallFrame.rets, Binding.RESULTS):
        buffers = frame + field.offset  # both lists have one layout
        with code.when(_read(buffers, api.Args.size).ne(binding[count]), likely=False):
            code.ret(code.call("ask_python", frame, 0))
        with code.range(0, binding[count]) as position:
            buffer, elements = _read(buffers, api.Args.args)[position], Cell(code, 1)
            with code.range(0, _read(buffer, api.Buffer.rank)) as axis:
                elements.value *= _read(buffer, api.Buffer.dims)[axis]
            with code.when(elements.value.ne(row.value[1]), likely=False):
                code.ret(code.call("ask_python", frame, 0))
            slots[row.value[0]] = _read(buffer, api.Buffer.data)
            row.value += 16


def _handle(code: Code) -> None:
    """xla_handle(frame): an error, or 0. It serves every stage, and any number of threads at once."""
    (frame,) = code.args
    extension = _read(frame, api.CallFrame.extension_start)
    with code.when(extension), code.when(_read(extension, api.ExtensionBase.type).eq(api.METADATA_EXTENSION)):
        _describe(code, _read(extension, api.MetadataExtension.metadata))
        code.ret(0)
    with code.when(_read(frame, api.CallFrame.stage).ne(api.Stage.EXECUTE), likely=False):
        code.ret(code.call("ask_python", frame, 0))
    binding = _binding(code, frame)
    slots = code.stack(binding[Binding.SLOTS] * 8)
    slots[Slot.LENGTH] = slots[Slot.OUT] = slots[Slot.HOOKS] = 0
    slots[Slot.ARENA] = code.stack(STACK_ARENA_BYTES)
    _fill_slots(code, frame, binding, slots)
    scratch = (slots[Slot.ARENA] + LINE - 1) & -LINE
    code.ret_if(code.call("run_plan", binding[Binding.PLAN], slots, scratch).eq(0), 0)
    code.ret(code.call("ask_python", frame, binding))


def _release(code: Code) -> None:
    """xla_release(binding): XLA calls it on any thread, even after Python has ended, so it only leaves a mark."""
    (code.args[0] + 8 * Binding.IS_RELEASED).atomic("xchg", 1)
    code.ret(0)


def module() -> Any:
    made = ir.Module()
    _ask_python(Code(made, "ask_python", 2))
    _handle(Code(made, "xla_handle", 1))
    _release(Code(made, "xla_release", 1))
    return made
