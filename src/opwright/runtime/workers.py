"""Generates the worker threads. They never touch Python, spin briefly after a job, and then sleep on a lock.

The caller works too, and waits only for workers that have joined in, never for one that is still waking.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from opwright.backends.cpu.code import Cell, Code, Word
from opwright.backends.cpu.target import host_target
from opwright.backends.cpu.vectors import I32, VOID
from opwright.runtime.pool import zeroed_words
from opwright.runtime.threads import MOST as MOST_THREADS

_SPINS = 4000  # about 100 µs: longer than the Python between two calls, and short enough to be polite

# The gate counts the workers inside in its low bits, and the jobs so far in its high bits.
_OPEN, _NEXT_JOB = 1 << 16, 1 << 17
_LINE = 16  # words; neighbouring cache lines are fetched in pairs


class _Crew(IntEnum):
    GATE = 0
    JOB = 1
    THREADS = 2
    BUSY = _LINE
    STARTED = _LINE + 1
    SIZE = 2 * _LINE  # a `_Member` for each thread follows, the caller's first


class _Member(IntEnum):
    NEXT_BLOCK = 0
    END_BLOCK = 1
    ASLEEP = 2
    LOCK = 3


def _field(base: Word, position: int) -> Word:
    return base + 8 * position


def _member(code: Code, thread: Word) -> Word:
    return _field(code.symbol("crew"), _Crew.SIZE) + thread * (8 * _LINE)


def _pause(code: Code) -> None:
    if host_target().is_x86:
        code.call("llvm.x86.sse2.pause", result=VOID)


def _work(code: Code) -> None:
    """work(job, thread, threads): run the thread's own blocks, which keeps its cache warm, then the others'."""
    job, thread, threads = code.args
    with code.filled_range(thread, thread + threads) as turn:
        owner = _member(code, code.select(turn < threads, turn, turn - threads))
        with code.loop() as leave_if:
            leave_if(_field(owner, _Member.NEXT_BLOCK).atomic_load() >= owner[_Member.END_BLOCK])
            block = _field(owner, _Member.NEXT_BLOCK).atomic("add", 1)
            leave_if(block >= owner[_Member.END_BLOCK])
            code.give_if(code.call("run_block", job, block, thread), 0)
    code.give(0)


def _worker(code: Code) -> None:
    """worker(thread)"""
    (thread,) = code.args
    crew, me = code.symbol("crew"), _member(code, thread)
    gate, asleep = _field(crew, _Crew.GATE), _field(me, _Member.ASLEEP)
    finished, spins = Cell(code, 0), Cell(code, 0)

    def has_news() -> Word:
        state = gate.atomic_load()
        return (state & _OPEN).ne(0) & (state & -_NEXT_JOB).ne(finished.value)

    with code.loop():
        with code.when(has_news()):
            state = gate.atomic("add", 1)
            finished.value = state & -_NEXT_JOB
            with code.when(state & _OPEN), code.when(thread < crew[_Crew.THREADS]):
                code.call("work", crew[_Crew.JOB], thread, crew[_Crew.THREADS])
                spins.value = 0
            gate.atomic("sub", 1)
        _pause(code)
        spins.value += 1
        with code.when(spins.value > _SPINS):
            spins.value = 0
            asleep.atomic("xchg", 1)
            must_wait = Cell(code, 1)
            with code.when(has_news()):  # whoever clears the flag for us also releases the lock
                must_wait.value = asleep.atomic("xchg", 0).eq(0)
            with code.when(must_wait.value):
                code.call("PyThread_acquire_lock", me[_Member.LOCK], 1, result=I32)
    code.give(0)


def _start_workers(code: Code, threads: Word) -> None:
    """If the system refuses a thread, the others take its blocks."""
    crew = code.symbol("crew")
    with code.loop() as leave_if:
        thread = crew[_Crew.STARTED] + 1
        leave_if(thread >= threads)
        lock = code.call("PyThread_allocate_lock")
        leave_if(lock.eq(0))
        code.call("PyThread_acquire_lock", lock, 1, result=I32)
        _member(code, thread)[_Member.LOCK] = lock
        refused = code.call("PyThread_start_new_thread", code.symbol("worker"), thread).eq(-1)
        with code.when(refused):
            code.call("PyThread_free_lock", lock, result=VOID)
        leave_if(refused)
        crew[_Crew.STARTED] = thread


def _share(code: Code) -> None:
    """share(job, blocks, threads): 1 when the job is done, or 0 if the workers are with another caller."""
    job, blocks, threads = code.args
    crew = code.symbol("crew")
    gate = _field(crew, _Crew.GATE)
    code.give_if(_field(crew, _Crew.BUSY).atomic("xchg", 1), 0)
    _start_workers(code, threads)
    with code.filled_range(0, threads) as thread:
        _member(code, thread)[_Member.NEXT_BLOCK] = blocks * thread // threads
        _member(code, thread)[_Member.END_BLOCK] = blocks * (thread + 1) // threads
    crew[_Crew.JOB], crew[_Crew.THREADS] = job, threads
    gate.atomic("add", _NEXT_JOB + _OPEN)
    with code.filled_range(1, threads) as thread:
        asleep = _field(_member(code, thread), _Member.ASLEEP)
        with code.when(asleep.atomic_load()), code.when(asleep.atomic("xchg", 0)):
            code.call("PyThread_release_lock", _member(code, thread)[_Member.LOCK], result=VOID)
    code.call("work", job, 0, threads)
    gate.atomic("sub", _OPEN)
    spins = Cell(code, 0)
    with code.loop() as leave_if:
        leave_if((gate.atomic_load() & (_OPEN - 1)).eq(0))
        _pause(code)
        spins.value += 1
        with code.when(spins.value > _SPINS):  # the worker may be waiting for this very core
            code.call("sched_yield", result=I32)
            code.call("poll_signals", job, 500)
    _field(crew, _Crew.BUSY).atomic("xchg", 0)
    code.give(1)


def _forget(code: Code) -> None:
    """forget_workers(): a forked child has none."""
    code.give(code.call("memset", code.symbol("crew"), 0, 8 * (_Crew.SIZE + MOST_THREADS * _LINE)))


def define(module: Any) -> None:
    zeroed_words(module, "crew", _Crew.SIZE + MOST_THREADS * _LINE)
    _work(Code(module, "work", 3))
    _worker(Code(module, "worker", 1))
    _share(Code(module, "share", 3))
    _forget(Code(module, "forget_workers", 0))
