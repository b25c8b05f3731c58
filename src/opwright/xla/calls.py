"""A CPU plan as a custom call of XLA's, and how long the plan lives.

A program names a plan by a digest of its words and its kernels. So one from JAX's cache on disk, or from another
process, finds the very same work or nothing. When XLA compiles or loads a program, each call gets a binding to its
plan, which lasts until XLA destroys the executable.
"""

from __future__ import annotations

import array
import atexit
import ctypes
import functools
import re
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from opwright.backends import cache
from opwright.backends.cpu import jit
from opwright.backends.cpu.target import LINE
from opwright.interop.host import CompilationUnit
from opwright.interop.numpy import NUMPY
from opwright.ir.graph import assembled, nodes_of
from opwright.ir.kinds import Input
from opwright.ir.node import walk
from opwright.runtime import xla_api as api
from opwright.runtime import xla_handler
from opwright.runtime.native import runtime
from opwright.runtime.plan import CpuPlan
from opwright.runtime.words import STACK_ARENA_BYTES, Header, Slot
from opwright.runtime.xla_handler import Binding, Link

TARGET = "opwright"


class _Work:
    """A plan, with the slot and the type of each of XLA's buffers. The operands that it does not read are left out.

    The types come from the operands, since the body of a loop is planned for one row of some of them.
    """

    def __init__(self, unit: CompilationUnit, plan: CpuPlan, operands: Sequence[Any]) -> None:
        self._unit, self.plan, graph, repetition = unit, plan, unit.graph, unit.repetition
        self._words = np.frombuffer(plan.words, np.int64)
        swapped = [k for pair in repetition.swaps for k in pair] if repetition else []
        read = {node.position for node in walk(nodes_of(graph.outputs, graph.checks)) if isinstance(node, Input)}
        self.written = sorted({*graph.written, *swapped})
        self.given = sorted(read.union(self.written))
        first, arena = Slot.SIZE + len(operands), int(self._words[Header.ARENA_BYTES])
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        new = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype.numpy) for buffer in unit.lowered.arrays.values()]
        self._arguments = {Slot.SIZE + k: types[k] for k in self.given}
        self.results = {Slot.SIZE + k: types[k] for k in self.written} | dict(enumerate(new, first))
        if arena > STACK_ARENA_BYTES:
            self.results[Slot.ARENA] = jax.ShapeDtypeStruct((arena + LINE,), np.uint8)
        self._slots = first + len(new)
        errors = [repr(check.error((0,) * check.bad.ndim, 0)) for check in graph.checks]
        self.name = f"{unit.op} {cache.digest(repr((plan.outline, self._arguments, self.results, errors)))}"

    def binding(self) -> array.array[int]:
        words = [0, self._words.ctypes.data, self._slots, len(self._arguments), len(self.results)]
        for slot, kind in (*self._arguments.items(), *self.results.items()):
            words += slot, kind.size
        return array.array("q", words)

    def raise_first(self, frame: api.CallFrame) -> None:
        operands: list[Any] = [None] * len(self._unit.inputs)
        for position, k in enumerate(self.given):
            buffer = self._unit.inputs[k]
            memory = (ctypes.c_char * buffer.nbytes).from_address(frame.args.args[position].contents.data or 0)
            operands[k] = np.ndarray(buffer.shape, buffer.dtype.numpy, memoryview(memory) if buffer.nbytes else None)
        replace(self._unit, host=NUMPY).raise_first((), None, False, *operands)


def require_version(header: str) -> None:
    """Of the interface, given the text of its header."""
    major, minor = (int(re.findall(rf"#define XLA_FFI_API_{part} (\d+)", header)[0]) for part in ("MAJOR", "MINOR"))
    if major != api.VERSION[0] or minor < api.VERSION[1]:
        raise RuntimeError(
            f"this jaxlib has version {major}.{minor} of XLA's foreign function interface, but ops under jax.jit need "
            f"{api.VERSION[0]}.{api.VERSION[1]} or a later {api.VERSION[0]}.x; upgrade the older of jaxlib and opwright"
        )


class _Handler:
    """Python's side of `runtime/xla_handler.py`. It is never freed, since XLA's threads may outlive the interpreter."""

    def __init__(self) -> None:
        require_version(Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text("utf-8"))
        self.named: weakref.WeakValueDictionary[str, _Work] = weakref.WeakValueDictionary()
        self._bound: dict[int, tuple[array.array[int], _Work]] = {}  # by the binding's address
        self._next_sweep = 0
        self._link = (ctypes.c_int64 * Link.SIZE)()
        imports = {"xla_link": ctypes.addressof(self._link), "run_plan": runtime().run_plan_address}
        self._library = jit.load("xla", xla_handler.module, ["xla_handle", "xla_release"], imports)
        self._hook = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(self._answer)
        self._last_resort = api.ErrorCreateArgs(message=b"an op has failed", errc=api.INVALID_ARGUMENT)
        self._link[Link.HOOK] = ctypes.cast(self._hook, ctypes.c_void_p).value or 0
        self._link[Link.LAST_RESORT] = ctypes.addressof(self._last_resort)
        self._type_id = ctypes.addressof(self._link) + 8 * Link.TYPE_ID
        self._type = api.TypeInfo(deleter=self._library["xla_release"])
        jit.keep_forever(self)
        atexit.register(self._leave)
        parts = {"type_id": self._type_id, "type_info": ctypes.addressof(self._type)}
        jax.ffi.register_ffi_type(TARGET, {name: jax.ffi.pycapsule(address) for name, address in parts.items()})
        handle = jax.ffi.pycapsule(self._library["xla_handle"])
        jax.ffi.register_ffi_target(TARGET, {"instantiate": handle, "execute": handle})

    def _leave(self) -> None:
        """A thread that asked for the GIL while Python ends would be killed, and take the process with it."""
        self._link[Link.HOOK] = 0
        while self._link[Link.IN_HOOK]:
            time.sleep(0.001)

    def _answer(self, address: int, failed: int | None) -> Any:
        frame = api.CallFrame.from_address(address)
        try:
            if frame.stage == api.Stage.INSTANTIATE:
                return self._instantiate(frame)
            if failed:
                self._bound[failed][1].raise_first(frame)
            raise ValueError(f"{_name_in(frame)}: XLA has given it other buffers than it was planned for")
        except Exception as error:
            message = f"{type(error).__name__}: {error}".encode(errors="replace")
            made = api.ErrorCreateArgs(message=message, errc=api.INVALID_ARGUMENT)
            return frame.api.contents.XLA_FFI_Error_Create(ctypes.addressof(made))

    def _instantiate(self, frame: api.CallFrame) -> Any:
        work = self.named.get(name := _name_in(frame))
        if work is None:
            raise LookupError(
                f"{name.rpartition(' ')[0]}: this process does not have the plan that the program calls; "
                "make the program here with jax.jit, and use JAX's persistent cache to save the compile"
            )
        if len(self._bound) >= self._next_sweep:
            self.sweep()
        binding = work.binding()
        self._bound[address := binding.buffer_info()[0]] = binding, work
        state = api.StateSetArgs(ctx=frame.ctx, stage=frame.stage, type_id=self._type_id, state=address)
        return frame.api.contents.XLA_FFI_State_Set(ctypes.addressof(state))

    def sweep(self) -> None:
        """Lets go of the plans of executables that have gone."""
        for address, (binding, _) in self._bound.copy().items():
            if binding[Binding.IS_RELEASED]:
                self._bound.pop(address, None)
        self._next_sweep = 2 * len(self._bound)  # so that all sweeps together take linear time


def _name_in(frame: api.CallFrame) -> str:
    if frame.attrs.size != 1 or frame.attrs.types[0] != api.STRING_ATTRIBUTE:
        raise ValueError(f"a custom call of {TARGET} must have one attribute, the name of a plan")
    text = frame.attrs.attrs[0].contents
    return ctypes.string_at(text.ptr, text.len).decode()


_lock = threading.Lock()  # XLA refuses a second handler of one name
_handler = functools.cache(_Handler)


class CustomCall:
    """A plan for JAX's tracers. It gives a new array for each operand that it writes, which XLA does in place."""

    def __init__(self, unit: CompilationUnit) -> None:
        self._unit, self._plan = (
            unit,
            CpuPlan(unit.lowered, None, unit.raise_first, (), None, None, None, unit.repetition),
        )
        self._work: _Work | None = None
        self.explain = self._plan.explain

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        with _lock:
            if self._work is None:
                work = _Work(self._unit, self._plan, operands)
                self._work = _handler().named.setdefault(work.name, work)
        unit, work = self._unit, self._work
        aliases = {work.given.index(k): position for position, k in enumerate(work.written)}
        call = jax.ffi.ffi_call(TARGET, list(work.results.values()), input_output_aliases=aliases)
        results: Sequence[Any] = call(*[operands[k] for k in work.given], plan=work.name)
        written = dict(zip(work.written, results, strict=False))
        new = dict(zip(unit.lowered.arrays, results[len(written) :], strict=False))
        return assembled(unit.result_form, new, [written.get(k, x) for k, x in enumerate(operands)])
