"""Generates the worker threads. They never touch Python, spin briefly after a job, and then sleep.

The caller works too, and waits only for workers that have joined in, never for one that is still waking.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from opwright.backends.cpu.code import Cell, Code, Word
from opwright.backends.cpu.target import host_target
from opwright.backends.cpu.vectors import I32, VOID
from opwright.runtime import system
from opwright.runtime.float_mode import default_float_mode
from opwright.runtime.pool import zeroed_words
from opwright.runtime.threads import MOST as MOST_THREADS
from opwright.runtime.words import Library

_SPINS = 4000  # about 100 µs: longer than the Python between two calls, and short enough to be polite
_SPINS_PER_YIELD = 128
_SPIN_NS = 100_000
_WORTH_WAKING_NS = 40_000  # waking a thread costs the caller several microseconds, and it arrives some tens later

# The gate counts the workers inside in its low bits, and the jobs so far in its high bits.
_OPEN, _NEXT_JOB = 1 << 16, 1 << 17
_LINE_PAIR = 16  # words; neighbouring cache lines are fetched in pairs


class _Crew(IntEnum):
    GATE = 0
    JOB = 1
    THREADS = 2
    CALLER_CPU = 3
    GUESTS = 4  # the borrowed threads that have finished
    BUSY = _LINE_PAIR
    STARTED = _LINE_PAIR + 1
    MAIN_THREAD = _LINE_PAIR + 2
    LAST_SKIPPED = _LINE_PAIR + 3  # when a job last did without a sleeping worker
    SIZE = 2 * _LINE_PAIR  # a `_Member` for each thread follows, the caller's first


class _Member(IntEnum):
    NEXT_BLOCK = 0
    END_BLOCK = 1
    ASLEEP = 2
    THREAD = 3
    AVOIDED_CPU = 4
    EVENT = 8  # on which it sleeps
    SIZE = EVENT + system.EVENT_BYTES // 8  # a whole number of line pairs


def _field(base: Word, position: int) -> Word:
    return base + 8 * position


def _member(code: Code, thread: Word) -> Word:
    return _field(code.symbol("crew"), _Crew.SIZE) + thread * (8 * _Member.SIZE)


def _spin(code: Code, spins: Cell) -> None:
    """Wait a moment. Now and then offer the CPU to others, such as another library's workers."""
    if host_target().is_x86:
        code.call("llvm.x86.sse2.pause", result=VOID)
    spins.value += 1
    with code.when((spins.value % _SPINS_PER_YIELD).eq(0)):
        system.yield_cpu(code)


def is_main_thread(code: Code) -> Word:
    return system.this_thread(code).eq(code.symbol("crew")[_Crew.MAIN_THREAD])


def _work(code: Code) -> None:
    """work(job, thread, threads): run the thread's own blocks, which keeps its cache warm, then the others'."""
    job, thread, threads = code.args
    with code.filled_range(thread, thread + threads) as turn:
        owner = _member(code, code.select(turn < threads, turn, turn - threads))
        with code.loop() as leave_if:
            leave_if(_field(owner, _Member.NEXT_BLOCK).atomic_load() >= owner[_Member.END_BLOCK])
            block = _field(owner, _Member.NEXT_BLOCK).atomic("add", 1)
            leave_if(block >= owner[_Member.END_BLOCK])
            code.ret_if(code.call("run_block", job, block, thread), 0)
    code.ret(0)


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
                # A worker that spun on the caller's CPU would only hold it up.
                is_in_the_way = system.this_cpu(code).eq(crew[_Crew.CALLER_CPU]) & crew[_Crew.CALLER_CPU].ne(0)
                spins.value = code.select(is_in_the_way, _SPINS, 0)
            gate.atomic("sub", 1)
        _spin(code, spins)
        with code.when(spins.value > _SPINS):
            spins.value = 0
            asleep.atomic("xchg", 1)
            must_wait = Cell(code, 1)
            with code.when(has_news()):  # whoever clears the flag for us also sets the event
                must_wait.value = asleep.atomic("xchg", 0).eq(0)
            with code.when(must_wait.value):
                system.wait_for_event(code, _field(me, _Member.EVENT))
    code.ret(0)


def _start_workers(code: Code, threads: Word) -> None:
    """If the system refuses a thread, the others take its blocks."""
    crew, entry = code.symbol("crew"), code.symbol("worker")
    with code.loop() as leave_if:
        thread = crew[_Crew.STARTED] + 1
        leave_if(thread >= threads)
        member = _member(code, thread)
        system.prepare_event(code, _field(member, _Member.EVENT))
        started = member[_Member.THREAD] = system.start_thread(code, entry, thread)
        leave_if(started.eq(0))
        crew[_Crew.STARTED] = thread


def _wake(code: Code) -> None:
    """wake(member, the caller's CPU)

    Linux often wakes a thread on its waker's CPU, above all in a virtual machine, and leaves it there for
    milliseconds. So a worker may use any of the caller's CPUs but the one that the caller is on.
    """
    member, cpu = code.args
    if system.PLACES_THREADS:
        with code.when(cpu.ne(member[_Member.AVOIDED_CPU])):
            member[_Member.AVOIDED_CPU] = cpu
            system.move_off_cpu(code, member[_Member.THREAD], cpu, may_return=False)
    system.set_event(code, _field(member, _Member.EVENT))
    code.ret(0)


def _wake_sleepers(code: Code, threads: Word, nanoseconds: Word) -> None:
    """A short job wakes them only if it closely follows another, as more are then likely to come."""
    crew, worthwhile = code.symbol("crew"), Cell(code, nanoseconds > _WORTH_WAKING_NS)
    with code.loop() as leave_if, code.filled_range(1, threads) as thread:
        asleep = _field(_member(code, thread), _Member.ASLEEP)
        with code.when(asleep.atomic_load()):
            with code.when(worthwhile.value.eq(0)):
                now = system.nanoseconds(code)
                worthwhile.value, crew[_Crew.LAST_SKIPPED] = now - crew[_Crew.LAST_SKIPPED] < _SPIN_NS, now
            leave_if(worthwhile.value.eq(0))
            with code.when(asleep.atomic("xchg", 0)):
                code.call("wake", _member(code, thread), crew[_Crew.CALLER_CPU])
        leave_if(thread.eq(threads - 1))


def _guest(code: Code) -> None:
    """guest(library): what each of OpenMP's threads runs.

    Two of them on one CPU would spin in turn at its barrier, for milliseconds. So the caller waits here, where it
    yields and can poll, and one that finds itself on the caller's CPU moves.
    """
    (library,), crew, spins = code.args, code.symbol("crew"), Cell(code, 0)
    thread, finished = code.call(library[Library.THREAD], result=I32), _field(crew, _Crew.GUESTS)
    if system.PLACES_THREADS:
        with code.when(thread.ne(0) & system.this_cpu(code).eq(crew[_Crew.CALLER_CPU])):
            system.move_off_cpu(code, system.this_thread(code), crew[_Crew.CALLER_CPU], may_return=True)
    with code.when(thread < crew[_Crew.THREADS]), default_float_mode(code):
        code.call("work", crew[_Crew.JOB], thread, crew[_Crew.THREADS])
    finished.atomic("add", 1)
    with code.when(thread.eq(0)), code.loop() as leave_if:
        leave_if(finished.atomic_load() >= code.call(library[Library.TEAM], result=I32))
        _spin(code, spins)
        code.call("poll_caller", crew[_Crew.JOB], _SPIN_NS // _SPINS)
    code.ret(0)


def _borrow(code: Code, library: Word, threads: Word) -> None:
    """Run a job of the main thread on a library's OpenMP threads. Any other caller would get a team of its own."""
    with (
        code.when(library),
        code.when(library[Library.PARALLEL]),
        code.when(is_main_thread(code)),
        code.when(code.call(library[Library.MOST_THREADS], result=I32) >= threads),
    ):
        code.symbol("crew")[_Crew.GUESTS] = 0
        # The team keeps its size, since OpenMP would end and start threads to change it.
        code.call(library[Library.PARALLEL], code.symbol("guest"), library, 0, 0, result=VOID)
        _field(code.symbol("crew"), _Crew.BUSY).atomic("xchg", 0)
        code.ret(1)


def _share(code: Code) -> None:
    """share(job, blocks, threads, nanoseconds, library): 1 when it is done, or 0 if another caller has the workers."""
    job, blocks, threads, nanoseconds, library = code.args
    crew = code.symbol("crew")
    gate = _field(crew, _Crew.GATE)
    code.ret_if(_field(crew, _Crew.BUSY).atomic("xchg", 1), 0)
    with code.filled_range(0, threads) as thread:
        _member(code, thread)[_Member.NEXT_BLOCK] = blocks * thread // threads
        _member(code, thread)[_Member.END_BLOCK] = blocks * (thread + 1) // threads
    crew[_Crew.JOB], crew[_Crew.THREADS], crew[_Crew.CALLER_CPU] = job, threads, system.this_cpu(code)
    _borrow(code, library, threads)
    _start_workers(code, threads)
    gate.atomic("add", _NEXT_JOB + _OPEN)
    _wake_sleepers(code, threads, nanoseconds)
    code.call("work", job, 0, threads)
    gate.atomic("sub", _OPEN)
    spins = Cell(code, 0)
    with code.loop() as leave_if:
        leave_if((gate.atomic_load() & (_OPEN - 1)).eq(0))
        _spin(code, spins)
        code.call("poll_caller", job, _SPIN_NS // _SPINS)
    _field(crew, _Crew.BUSY).atomic("xchg", 0)
    code.ret(1)


def _start_afresh(code: Code) -> None:
    """start_afresh(main thread): a new process has no workers, even if it is a fork of one that had."""
    code.call("memset", code.symbol("crew"), 0, 8 * (_Crew.SIZE + MOST_THREADS * _Member.SIZE))
    code.symbol("crew")[_Crew.MAIN_THREAD] = code.args[0]
    code.ret(0)


def define(module: Any) -> None:
    zeroed_words(module, "crew", _Crew.SIZE + MOST_THREADS * _Member.SIZE)
    _work(Code(module, "work", 3))
    _worker(Code(module, "worker", 1))
    _wake(Code(module, "wake", 2))
    _guest(Code(module, "guest", 1))
    _share(Code(module, "share", 5))
    _start_afresh(Code(module, "start_afresh", 1))
