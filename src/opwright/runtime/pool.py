"""Generates the pool of large buffers, whose pages are already mapped when they are used again.

The GIL guards it. NumPy knows it as an allocator, so an array from the pool owns its data like any other.
"""

from __future__ import annotations

import mmap
from typing import Any

from llvmlite import ir

from opwright.backends.cpu.code import Cell, Code, Word
from opwright.backends.cpu.vectors import I32, I64, VOID

MOST_BYTES = 520 << 20
_MOST_BUFFERS = 64
_HUGE_PAGE_BYTES = 4 << 20  # where NumPy also starts to ask for huge pages
_PAGE = 4096
# Other large arrays start near the beginning of a page. A store just ahead of a load, modulo the page size,
# stalls the load on x86.
_OFFSET_IN_PAGE = 2048

_COUNT, _TOTAL, _IDLE = 0, 1, 2  # words of the pool; the idle buffers are listed oldest first
_ALLOCATION, _CAPACITY = -2, -1  # words before a buffer


def zeroed_words(module: Any, name: str, count: int) -> None:
    variable = ir.GlobalVariable(module, ir.ArrayType(I64, count), name)
    variable.initializer, variable.align = ir.Constant(variable.value_type, None), 128


def _take(code: Code, pool: Word, position: Word | int) -> Word:
    buffer = pool[_IDLE + position]
    pool[_COUNT] -= 1
    pool[_TOTAL] -= buffer[_CAPACITY]
    with code.range(position, pool[_COUNT]) as later:
        pool[_IDLE + later] = pool[_IDLE + later + 1]
    return buffer


def _trim(code: Code) -> None:
    """pool_trim(bytes): free the oldest buffers until the rest fit."""
    pool = code.symbol("pool")
    with code.loop() as leave_if:
        leave_if((pool[_TOTAL] <= code.args[0]) & (pool[_COUNT] < _MOST_BUFFERS))
        code.call("free", _take(code, pool, 0)[_ALLOCATION], result=VOID)
    code.give(0)


def _allocate(code: Code) -> None:
    """pool_allocate(context, bytes): an address aligned to 64, or 0."""
    pool, size = code.symbol("pool"), code.max(code.args[1], 1)
    with code.range(0, pool[_COUNT]) as age:
        position = pool[_COUNT] - 1 - age
        spare = pool[_IDLE + position][_CAPACITY] - size
        with code.when(spare.below((size >> 2) + 1)):
            code.give(_take(code, pool, position))
    allocation = Cell(code, code.call("malloc", size + _PAGE + 16))
    with code.when(allocation.value.eq(0)):
        code.call("pool_trim", 0)
        allocation.value = code.call("malloc", size + _PAGE + 16)
        code.give_if(allocation.value.eq(0), 0)
    buffer = ((allocation.value + 16 - _OFFSET_IN_PAGE + _PAGE - 1) & -_PAGE) + _OFFSET_IN_PAGE
    buffer[_ALLOCATION], buffer[_CAPACITY] = allocation.value, size
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with code.when(size >= _HUGE_PAGE_BYTES):
            code.call("madvise", buffer & -mmap.PAGESIZE, size, mmap.MADV_HUGEPAGE, result=I32)
    code.give(buffer)


def _release(code: Code) -> None:
    """pool_release(context, address, bytes)"""
    pool, buffer = code.symbol("pool"), code.args[1]
    code.give_if(buffer.eq(0), 0)
    with code.when(buffer[_CAPACITY] > MOST_BYTES):
        code.give(code.call("free", buffer[_ALLOCATION], result=VOID))
    pool[_IDLE + pool[_COUNT]] = buffer
    pool[_COUNT] += 1
    pool[_TOTAL] += buffer[_CAPACITY]
    code.give(code.call("pool_trim", MOST_BYTES))


def _allocate_zeros(code: Code) -> None:
    """pool_allocate_zeros(context, count, bytes each)"""
    size = code.args[1] * code.args[2]
    buffer = code.call("pool_allocate", 0, size)
    code.give_if(buffer.eq(0), 0)
    code.give(code.call("memset", buffer, 0, size))


def _resize(code: Code) -> None:
    """pool_resize(context, address, bytes)"""
    _, old, size = code.args
    new = code.call("pool_allocate", 0, size)
    with code.when(new.ne(0) & old.ne(0)):
        code.call("memcpy", new, old, code.min(size, old[_CAPACITY]))
        code.call("pool_release", 0, old, 0)
    code.give(new)


def define(module: Any) -> None:
    zeroed_words(module, "pool", _IDLE + _MOST_BUFFERS)
    _trim(Code(module, "pool_trim", 1))
    _allocate(Code(module, "pool_allocate", 2))
    _release(Code(module, "pool_release", 3))
    _allocate_zeros(Code(module, "pool_allocate_zeros", 3))
    _resize(Code(module, "pool_resize", 3))
