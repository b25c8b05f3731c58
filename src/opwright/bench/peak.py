"""The most floating-point operations a second that our threads can do, measured with generated code."""

from __future__ import annotations

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llvmlite import ir

import opwright as ow
from opwright.backends.cpu import jit, vectors
from opwright.backends.cpu.code import Code, Variable
from opwright.backends.cpu.target import host_target
from opwright.bench.timing import once, wait_until_idle

_STEPS, _ROUNDS = 1 << 23, 20  # A round takes about 20 ms.


def _multiply_adds(bits: int, lanes: int, chains: int) -> Any:
    """A function that takes a number of steps. Each is one multiply-add on each of some independent registers."""
    code = Code(ir.Module(), "multiply_adds", 1)
    kind = ir.VectorType(ir.DoubleType() if bits == 64 else ir.FloatType(), lanes)
    half, totals = kind([0.5] * lanes), [Variable(code, kind([float(2 + i)] * lanes)) for i in range(chains)]
    with code.filled_range(0, code.args[0]):
        for total in totals:
            total.set(vectors.call(code.builder, f"llvm.fmuladd.v{lanes}f{bits}", kind, total.get(), half, half))
    for total in totals:
        code.stack(lanes * bits // 8).opaque().store(total.get())  # LLVM would drop a chain that goes nowhere.
    code.ret(0)
    return code.module


@functools.cache
def gigaflops(bits: int) -> float:
    """For floats of 32 or 64 bits, with the vectors that our kernels use. A multiply-add counts as two operations."""
    target, threads = host_target(), ow.get_num_threads()
    lanes = 8 * target.vector_bytes // bits
    chains = 12 if target.is_x86 else 24  # These hide the latency, and still fit in the registers.
    library = jit.load(f"peak {bits}", lambda: _multiply_adds(bits, lanes, chains), ["multiply_adds"])
    run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library["multiply_adds"])
    wait_until_idle()
    with ThreadPoolExecutor(threads) as pool:
        seconds = min(once(lambda: [*pool.map(run, [_STEPS] * threads)]) for _ in range(_ROUNDS))
    return 2e-9 * lanes * chains * _STEPS * threads / seconds
