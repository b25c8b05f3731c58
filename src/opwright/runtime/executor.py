"""Generates the code that runs a plan's launches, block by block and tile by tile.

Together with `workers`, it needs nothing of Python's, so any program can call `run_plan`. `calls` does so for Python.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from llvmlite import ir

from opwright.backends.cpu.code import Cell, Code, Word
from opwright.backends.cpu.status import Status
from opwright.backends.cpu.vectors import I8, I64
from opwright.runtime.float_mode import default_float_mode
from opwright.runtime.words import TILE_VARIABLES, CutWord, Header, Hooks, LaunchWord, NestCall, Repeat, Slot

_POLL_NS = 20_000_000  # of estimated work between polls; estimates can be ten times too low
_STEP_NS = 30  # of a loop whose launches do next to nothing
_COPIED_WORDS = 4  # at a time; the end of a plan has at least three words after the last call

_START, _SIZE, _CHUNK, _STEP = range(len(TILE_VARIABLES))


class _Job(IntEnum):
    LAUNCH = 0
    SLOTS = 1
    PLAN = 2
    STATUS = 3
    POLL = 16  # the hook; these two words are the caller's alone, so they have their own cache line
    UNTIL_POLL = 17
    SIZE = 24


def _cut(launch: Word, position: Word) -> Word:
    return launch + (position * CutWord.SIZE + LaunchWord.SIZE) * 8


def _extent(code: Code, cut: Word, slots: Word) -> Word:
    return code.select(cut[CutWord.EXTENT] < 0, slots[Slot.LENGTH] * cut[CutWord.EXTENT] * -1, cut[CutWord.EXTENT])


def _chunks(code: Code, cut: Word, slots: Word) -> Word:
    extent, chunk, chunks = _extent(code, cut, slots), cut[CutWord.TILE] * cut[CutWord.TILES_PER_CHUNK], Cell(code, 1)
    with code.when(extent > chunk):
        chunks.value = (extent - 1) // chunk + 1
    return chunks.value


def estimated_nanoseconds(plan: Word, slots: Word) -> Word:
    return plan[Header.NANOSECONDS] + (slots[Slot.LENGTH] * plan[Header.PICOSECONDS_EACH] >> 10)


def _poll(code: Code) -> None:
    """poll_caller(job, nanoseconds since the last call)"""
    job, elapsed = code.args
    job[_Job.UNTIL_POLL] -= elapsed
    with code.when((job[_Job.UNTIL_POLL] < 0) & job[_Job.POLL].ne(0) & job[_Job.STATUS].eq(Status.DONE)):
        job[_Job.UNTIL_POLL] = _POLL_NS
        with code.when(code.call(job[_Job.POLL], job[_Job.SLOTS][Slot.HOOKS])):
            (job + 8 * _Job.STATUS).atomic("max", Status.RAISED)
    code.ret(0)


def _run_calls(code: Code, launch: Word, slots: Word, variables: Word, arguments: Word) -> Word:
    """A `Status`. No call follows a failed check, as it might take what was left unwritten for indices."""
    status = Cell(code, 0)
    cursor = Cell(code, _cut(launch, launch[LaunchWord.CUTS]))
    with code.filled_range(0, launch[LaunchWord.CALLS]), code.when(status.value.ne(Status.FAILED_CHECK)):
        call = cursor.value
        constants = call + 8 * NestCall.SIZE
        with code.filled_range(0, call[NestCall.ARGUMENTS] * 8, 8 * _COPIED_WORDS) as offset:
            (arguments + offset).store((constants + offset).load(ir.VectorType(I64, _COPIED_WORDS)))
        terms = constants + call[NestCall.ARGUMENTS] * 8
        cursor.value = terms + call[NestCall.TERMS] * 24
        with code.range(terms, cursor.value, 24) as term:
            source = code.select(term[1] < 0, variables + (term[1] ^ -1) * 8, slots + term[1] * 8)
            arguments[term[0]] += source[0] * term[2]
        status.value = code.call(call[NestCall.FUNCTION], arguments)
    return status.value


def _run_block(code: Code) -> None:
    """run_block(job, block, thread): the job's status."""
    job, block, thread = code.args
    launch, slots, plan = job[_Job.LAUNCH], job[_Job.SLOTS], job[_Job.PLAN]
    cuts = launch[LaunchWord.CUTS]
    variables = code.stack((cuts * len(TILE_VARIABLES) + 1) * 8)
    arguments = code.stack((launch[LaunchWord.MOST_ARGUMENTS] + _COPIED_WORDS) * 8)
    variables[0] = slots[Slot.ARENA] + plan[Header.SCRATCH_AT] + thread * plan[Header.SCRATCH_BYTES]

    @contextmanager
    def each_cut() -> Iterator[tuple[Word, Word]]:
        with code.range(0, cuts) as position:
            yield _cut(launch, position), variables + (position * len(TILE_VARIABLES) + 1) * 8

    rest = Cell(code, block)
    with each_cut() as (cut, tile):
        tile[_CHUNK] = tile[_STEP] = 0
        with code.when(rest.value):
            chunks = _chunks(code, cut, slots)
            tile[_CHUNK], rest.value = rest.value % chunks, rest.value // chunks
    with code.loop() as leave_if:
        with each_cut() as (cut, tile):
            tile[_START] = (tile[_CHUNK] * cut[CutWord.TILES_PER_CHUNK] + tile[_STEP]) * cut[CutWord.TILE]
            tile[_SIZE] = code.min(cut[CutWord.TILE], _extent(code, cut, slots) - tile[_START])
        with code.when(status := _run_calls(code, launch, slots, variables, arguments)):
            (job + 8 * _Job.STATUS).atomic("max", status)
        with code.when(thread.eq(0)), code.when(job[_Job.POLL]):
            code.call("poll_caller", job, launch[LaunchWord.TILE_NANOSECONDS])
        carry = Cell(code, 1)
        with each_cut() as (cut, tile):
            step = tile[_STEP] + carry.value
            ended = tile[_START] + tile[_SIZE] >= _extent(code, cut, slots)
            carry.value &= ended | (step >= cut[CutWord.TILES_PER_CHUNK])
            tile[_STEP] = code.select(carry.value, 0, step)
        status = (job + 8 * _Job.STATUS).atomic_load()
        leave_if(carry.value | status)
    code.ret(status)


def _allocate_counted(code: Code, job: Word, plan: Word, slots: Word) -> None:
    """Replace each count by the total of those before it, and have the caller make the results."""
    counts, total = slots[Slot.ARENA] + plan[Header.COUNTS_AT], Cell(code, 0)
    with code.filled_range(0, plan[Header.COUNTS]) as tile:
        counts[tile], total.value = total.value, total.value + counts[tile]
    slots[Slot.LENGTH] = total.value
    hooks = slots[Slot.HOOKS]
    with code.when(hooks), code.when(hooks[Hooks.ALLOCATE]):
        job[_Job.STATUS] = code.select(code.call(hooks[Hooks.ALLOCATE], hooks, plan, slots), Status.RAISED, Status.DONE)


def _run_launches(code: Code, job: Word, plan: Word, slots: Word) -> None:
    time = estimated_nanoseconds(plan, slots)
    cursor, left = Cell(code, plan + 8 * Header.SIZE), Cell(code, plan[Header.LAUNCHES])
    with code.loop() as leave_if:
        with code.when(plan[Header.COUNTS]), code.when(left.value.eq(1) & job[_Job.STATUS].eq(Status.DONE)):
            _allocate_counted(code, job, plan, slots)
        leave_if(left.value.eq(0) | job[_Job.STATUS])
        launch = job[_Job.LAUNCH] = cursor.value
        blocks = Cell(code, 1)
        with code.range(0, launch[LaunchWord.CUTS]) as position:
            blocks.value *= _chunks(code, _cut(launch, position), slots)
        done = Cell(code, 0)
        with code.when((blocks.value >= launch[LaunchWord.PARALLEL_BLOCKS]) & (plan[Header.THREADS] > 1)):
            threads = code.min(blocks.value, plan[Header.THREADS])
            done.value = code.call("share", job, blocks.value, threads, time, plan[Header.LIBRARY])
        block = Cell(code, code.select(done.value, blocks.value, 0))
        with code.loop() as stop_if:
            stop_if(block.value >= blocks.value)
            stop_if(code.call("run_block", job, block.value, 0))
            block.value += 1
        job[_Job.STATUS] = code.select(job[_Job.STATUS].eq(Status.FINISHED), Status.DONE, job[_Job.STATUS])
        cursor.value, left.value = launch + launch[LaunchWord.WORDS] * 8, left.value - 1


@contextmanager
def _each_step(code: Code, job: Word, plan: Word, slots: Word) -> Iterator[None]:
    """Most plans have just one."""
    repeat, left = plan + plan[Header.REPEAT_AT] * 8, Cell(code, 1)
    moves = repeat + 8 * Repeat.SIZE
    with code.when(plan[Header.REPEAT_AT]):
        left.value = repeat[Repeat.STEPS]
        with code.range(moves, moves + repeat[Repeat.MOVES] * 24, 24) as move:
            slots[move[0]] += move[1]
    with code.loop() as leave_if:
        with code.when(left.value < 0):
            left.value = code.select(code.word(slots[Slot.SIZE].load(I8)), -1, 0)
        leave_if(left.value.eq(0))
        yield
        leave_if(plan[Header.REPEAT_AT].eq(0) | job[_Job.STATUS])
        swaps = moves + repeat[Repeat.MOVES] * 24
        with code.range(moves, swaps, 24) as move:
            slots[move[0]] += move[2]
        with code.range(swaps, swaps + repeat[Repeat.SWAPS] * 16, 16) as pair:
            slots[pair[0]], slots[pair[1]] = slots[pair[1]], slots[pair[0]]
        left.value -= 1
        code.call("poll_caller", job, _STEP_NS)


def _run_lone_tile(code: Code, plan: Word, slots: Word) -> None:
    """Most small calls need no job and no blocks."""
    launch, variables = plan + 8 * Header.SIZE, code.stack((1 + len(TILE_VARIABLES)) * 8)
    tile, arguments = variables + 8, code.stack((launch[LaunchWord.MOST_ARGUMENTS] + _COPIED_WORDS) * 8)
    variables[0] = slots[Slot.ARENA] + plan[Header.SCRATCH_AT]
    tile[_START] = tile[_CHUNK] = tile[_STEP] = 0
    tile[_SIZE] = _extent(code, _cut(launch, code.word(0)), slots)  # unused if there is no cut
    with default_float_mode(code):
        status = _run_calls(code, launch, slots, variables, arguments)
    code.ret(code.select(status.eq(Status.FAILED_CHECK), Status.FAILED_CHECK, Status.DONE))


def _run_plan(code: Code) -> None:
    """run_plan(plan, buffers, scratch): a `Status`, which is RAISED if a hook stopped it.

    `buffers` is laid out as `Slot` says. `scratch` has the plan's ARENA_BYTES, and is aligned to a cache line.
    """
    plan, slots, scratch = code.args
    slots[Slot.ARENA] = scratch
    with code.when(slots[Slot.LENGTH] <= plan[Header.LONE_LENGTH]):
        _run_lone_tile(code, plan, slots)
    job = code.stack(8 * _Job.SIZE)
    job[_Job.SLOTS], job[_Job.PLAN], job[_Job.UNTIL_POLL] = slots, plan, _POLL_NS
    job[_Job.STATUS] = job[_Job.POLL] = 0
    with code.when(slots[Slot.HOOKS]):
        job[_Job.POLL] = slots[Slot.HOOKS][Hooks.POLL]
    with default_float_mode(code), _each_step(code, job, plan, slots):
        _run_launches(code, job, plan, slots)
    code.ret(job[_Job.STATUS])


def define(module: Any) -> None:
    _poll(Code(module, "poll_caller", 2))
    _run_block(Code(module, "run_block", 3))
    _run_plan(Code(module, "run_plan", 3))
