"""Threads and memory."""

from __future__ import annotations

from opwright.backends.cpu.loading import unload_unused
from opwright.dispatch.entry import forget_plans
from opwright.ir import shapes
from opwright.runtime import threads
from opwright.runtime.native import runtime


def get_num_threads() -> int:
    """The most threads that one call uses, the caller's included."""
    return threads.count()


def set_num_threads(count: int) -> None:
    """Use at most `count` threads for each call. No result depends on it."""
    count = shapes.integer("set_num_threads", "the count", count)
    if not 1 <= count <= threads.MOST:
        raise ValueError(f"set_num_threads: the count is {count}; it must be from 1 to {threads.MOST}")
    if count != threads.count():
        threads.choose(count)
        forget_plans()


def empty_cache() -> None:
    """Give back the memory that is kept for later results, and forget all plans and their machine code."""
    forget_plans()
    unload_unused()
    runtime().empty_pool()
