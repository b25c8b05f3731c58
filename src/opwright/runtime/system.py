"""Generates every call that the executor makes to the operating system: threads, sleep, the clock and the CPUs."""

from __future__ import annotations

import mmap
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from opwright.backends.cpu.code import Code, Word
from opwright.backends.cpu.vectors import I32

PLACES_THREADS = sys.platform == "linux"  # whether a thread's CPU can be found and chosen
_CPU_SET_BYTES = 128

# An event is a flag, a mutex and a condition variable, since macOS has no unnamed semaphores. These are their offsets.
_MUTEX, _CONDITION = 64, 128
EVENT_BYTES = 192


def this_thread(code: Code) -> Word:
    """The number that `threading.get_ident` gives."""
    return code.call("pthread_self")


def start_thread(code: Code, function: Word, argument: Word) -> Word:
    """The new thread, which must never end, or 0 if the system refuses."""
    thread = code.stack(8)
    return code.select(code.call("pthread_create", thread, 0, function, argument, result=I32), 0, thread[0])


def yield_cpu(code: Code) -> None:
    code.call("sched_yield", result=I32)


def prepare_event(code: Code, event: Word) -> None:
    """An event is `EVENT_BYTES` of memory on which one thread can sleep until another sets it."""
    event[0] = 0
    code.call("pthread_mutex_init", event + _MUTEX, 0, result=I32)
    code.call("pthread_cond_init", event + _CONDITION, 0, result=I32)


@contextmanager
def _locked(code: Code, event: Word) -> Iterator[None]:
    code.call("pthread_mutex_lock", event + _MUTEX, result=I32)
    yield
    code.call("pthread_mutex_unlock", event + _MUTEX, result=I32)


def wait_for_event(code: Code, event: Word) -> None:
    """Sleep until the event is set, and then clear it."""
    with _locked(code, event):
        with code.loop() as leave_if:
            leave_if(event[0])
            code.call("pthread_cond_wait", event + _CONDITION, event + _MUTEX, result=I32)
        event[0] = 0


def set_event(code: Code, event: Word) -> None:
    with _locked(code, event):
        event[0] = 1
    # The signal comes after the unlock, or the sleeper would wake only to wait for the mutex.
    code.call("pthread_cond_signal", event + _CONDITION, result=I32)


def nanoseconds(code: Code) -> Word:
    """The time on a clock that never goes back."""
    moment = code.stack(16)
    code.call("clock_gettime", time.CLOCK_MONOTONIC, moment, result=I32)
    return moment[0] * 10**9 + moment[1]


def this_cpu(code: Code) -> Word:
    """The number of this thread's CPU, counted from 1; 0 if it is not known."""
    return code.call("sched_getcpu", result=I32) + 1 if PLACES_THREADS else code.word(0)


def move_off_cpu(code: Code, thread: Word, cpu: Word, may_return: bool) -> None:
    """Move a thread to any of the present thread's CPUs but one. If there is no other, nothing changes."""
    allowed, is_known = code.stack(_CPU_SET_BYTES), (cpu - 1).below(8 * _CPU_SET_BYTES)
    with code.when(is_known), code.when(code.call("sched_getaffinity", 0, _CPU_SET_BYTES, allowed, result=I32).eq(0)):
        before = allowed[(cpu - 1) >> 6]
        without = before & ((code.word(1) << ((cpu - 1) & 63)) ^ -1)
        for bits in (without, before) if may_return else (without,):
            allowed[(cpu - 1) >> 6] = bits
            code.call("pthread_setaffinity_np", thread, _CPU_SET_BYTES, allowed, result=I32)


def ask_for_huge_pages(code: Code, address: Word, size: Word) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        code.call("madvise", address & -mmap.PAGESIZE, size, mmap.MADV_HUGEPAGE, result=I32)
