"""Generates the pool of aligned buffers, whose pages are already mapped when they are used again.

The GIL guards it. NumPy knows it as an allocator, so an array from the pool owns its data like any other.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from opwright.backends.cpu.code import Cell, Code, Word
from opwright.backends.cpu.target import LINE
from opwright.backends.cpu.vectors import I64, VOID
from opwright.runtime import system

MOST_BYTES = 520 << 20
# Small buffers have a shelf of their own, so that a burst of them does not push out the large ones.
LARGE_BYTES = 32 << 10
_MOST_LARGE, _MOST_SMALL = 64, 16
_HUGE_PAGE_BYTES = 4 << 20  # where NumPy also starts to ask for huge pages
_PAGE = 4096
# Other large arrays start near the beginning of a page. A store just ahead of a load, modulo the page size,
# stalls the load on x86.
_OFFSET_IN_PAGE = 2048

_COUNT, _TOTAL, _IDLE = 0, 1, 2  # words of a shelf; the idle buffers are listed oldest first
_ALLOCATION, _CAPACITY = -2, -1  # words before a buffer


def zeroed_words(module: Any, name: str, count: int) -> None:
    variable = ir.GlobalVariable(module, ir.ArrayType(I64, count), name)
    variable.initializer, variable.align = ir.Constant(variable.value_type, None), 128


def _shelf(code: Code, size: Word) -> Word:
    return code.select(size < LARGE_BYTES, code.symbol("small_shelf"), code.symbol("large_shelf"))


def _take(code: Code, shelf: Word, position: Word | int) -> Word:
    buffer = shelf[_IDLE + position]
    shelf[_COUNT] -= 1
    shelf[_TOTAL] -= buffer[_CAPACITY]
    with code.range(position, shelf[_COUNT]) as later:
        shelf[_IDLE + later] = shelf[_IDLE + later + 1]
    return buffer


def _free_oldest(code: Code, shelf: Word, most_bytes: Word | int, most_buffers: Word | int) -> None:
    with code.loop() as leave_if:
        leave_if((shelf[_TOTAL] <= most_bytes) & (shelf[_COUNT] < most_buffers))
        code.call("free", _take(code, shelf, 0)[_ALLOCATION], result=VOID)


def _empty(code: Code) -> None:
    """pool_empty()"""
    for name in ("small_shelf", "large_shelf"):
        _free_oldest(code, code.symbol(name), 0, 1)
    code.ret(0)


def _allocate(code: Code) -> None:
    """pool_allocate(context, bytes): an address aligned to 64, or 0."""
    size = code.max(code.args[1], 1)
    shelf = _shelf(code, size)
    with code.range(0, shelf[_COUNT]) as age:
        position = shelf[_COUNT] - 1 - age
        spare = shelf[_IDLE + position][_CAPACITY] - size
        with code.when(spare.below((size >> 2) + 1)):
            code.ret(_take(code, shelf, position))
    period = code.select(size < LARGE_BYTES, LINE, _PAGE)
    allocation = Cell(code, code.call("malloc", size + period + 16))
    with code.when(allocation.value.eq(0)):
        code.call("pool_empty")
        allocation.value = code.call("malloc", size + period + 16)
        code.ret_if(allocation.value.eq(0), 0)
    buffer = ((allocation.value + 16 - _OFFSET_IN_PAGE + period - 1) & period * -1) + _OFFSET_IN_PAGE
    buffer[_ALLOCATION], buffer[_CAPACITY] = allocation.value, size
    with code.when(size >= _HUGE_PAGE_BYTES):
        system.ask_for_huge_pages(code, buffer, size)
    code.ret(buffer)


def _release(code: Code) -> None:
    """pool_release(context, address, bytes)"""
    buffer = code.args[1]
    code.ret_if(buffer.eq(0), 0)
    with code.when(buffer[_CAPACITY] > MOST_BYTES):
        code.ret(code.call("free", buffer[_ALLOCATION], result=VOID))
    shelf = _shelf(code, buffer[_CAPACITY])
    shelf[_IDLE + shelf[_COUNT]] = buffer
    shelf[_COUNT] += 1
    shelf[_TOTAL] += buffer[_CAPACITY]
    _free_oldest(code, shelf, MOST_BYTES, code.select(buffer[_CAPACITY] < LARGE_BYTES, _MOST_SMALL, _MOST_LARGE))
    code.ret(0)


def _allocate_zeros(code: Code) -> None:
    """pool_allocate_zeros(context, count, bytes each)"""
    size = code.args[1] * code.args[2]
    buffer = code.call("pool_allocate", 0, size)
    code.ret_if(buffer.eq(0), 0)
    code.ret(code.call("memset", buffer, 0, size))


def _resize(code: Code) -> None:
    """pool_resize(context, address, bytes)"""
    _, old, size = code.args
    new = code.call("pool_allocate", 0, size)
    with code.when(new.ne(0) & old.ne(0)):
        code.call("memcpy", new, old, code.min(size, old[_CAPACITY]))
        code.call("pool_release", 0, old, 0)
    code.ret(new)


def define(module: Any) -> None:
    zeroed_words(module, "small_shelf", _IDLE + _MOST_SMALL)
    zeroed_words(module, "large_shelf", _IDLE + _MOST_LARGE)
    _empty(Code(module, "pool_empty", 0))
    _allocate(Code(module, "pool_allocate", 2))
    _release(Code(module, "pool_release", 3))
    _allocate_zeros(Code(module, "pool_allocate_zeros", 3))
    _resize(Code(module, "pool_resize", 3))
