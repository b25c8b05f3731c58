"""Writes launches, new arrays and the form of a result as the words of a plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from opwright.backends.cpu import launches, loading, tiling
from opwright.backends.cpu.arguments import Sum, TileVariable, Variable
from opwright.backends.cpu.launches import CpuSchedule
from opwright.backends.cpu.tiling import Cut
from opwright.backends.device import Repetition
from opwright.compiler.packing import extremes
from opwright.compiler.pipeline import Lowered
from opwright.ir.graph import Apply, Operand, Output
from opwright.ir.nest import Buffer
from opwright.runtime.words import STACK_ARENA_BYTES, TILE_VARIABLES, Argument, Header, LaunchWord, Result, Slot
from opwright.symbolic.size import maximum, minimum, one_if_less

_NAMED = {"arena": Slot.ARENA, "length": Slot.LENGTH, "scratch": ~0}
_ANY_LENGTH = 1 << 62
_MOST_NANOSECONDS = 1 << 50


def _variable(variable: Variable, cuts: int, operands: int) -> int:
    if isinstance(variable, TileVariable):
        return ~(1 + (cuts - 1 - variable.cut) * len(TILE_VARIABLES) + TILE_VARIABLES.index(variable.name))
    if isinstance(variable, Buffer):
        return (
            Slot.OUT
            if variable.role == "out"
            else Slot.SIZE + variable.position + operands * (variable.role == "result")
        )
    return _NAMED[str(variable)]


def _resolved(argument: Sum, operands: int, captured: Sequence[int]) -> Sum:
    """A captured array's address is a constant."""
    for position, (variable, _) in enumerate(argument.terms if captured else ()):
        if isinstance(variable, Buffer) and variable.role == "input" and variable.position >= operands:
            others = [*argument.terms[:position], *argument.terms[position + 1 :]]
            return Sum(argument.constant + captured[variable.position - operands], others)
    return argument


def _lengths(cut: Cut, flat_length: int | None) -> int:
    """How many times a flat plan's length an axis is: twice if it has the parts of complex numbers."""
    return cut.extent // flat_length if flat_length else 0


def _launch(launch: launches.Launch, operands: int, captured: Sequence[int], flat_length: int | None) -> list[int]:
    cuts, total, _ = launch.tiling
    tiles = math.prod(cut.extent / cut.tile for cut in cuts)
    block_time = total / tiles * math.prod(cut.tiles_per_chunk for cut in cuts)
    words = [0] * LaunchWord.SIZE
    words[LaunchWord.CUTS], words[LaunchWord.CALLS] = len(cuts), len(launch.calls)
    words[LaunchWord.MOST_ARGUMENTS] = max(len(call.arguments) for call in launch.calls)
    words[LaunchWord.PARALLEL_BLOCKS] = maximum(2, math.ceil(tiling.PARALLEL_NS / block_time) + bool(flat_length))
    words[LaunchWord.TILE_NANOSECONDS] = math.floor(minimum(total / tiles, 1e9)) + 1
    for cut in reversed(cuts):
        words += (-_lengths(cut, flat_length) or cut.extent, cut.tile, cut.tiles_per_chunk)
    for _, library, sums in launch.calls:
        arguments = [_resolved(argument, operands, captured) for argument in sums]
        terms = [
            (position, _variable(variable, len(cuts), operands), coefficient)
            for position, argument in enumerate(arguments)
            for variable, coefficient in argument.terms
            if coefficient
        ]
        words += (library[loading.ENTRY], len(arguments), len(terms))
        words += [argument.constant for argument in arguments]
        words += [word for term in terms for word in term]
    words[LaunchWord.WORDS] = len(words)
    return words


def _repeat(repetition: Repetition) -> list[int]:
    steps, moves, swaps = repetition
    words = [-1 if steps is None else steps, len(moves), len(swaps)]
    words += [word for position, start, stride in moves for word in (Slot.SIZE + position, start, stride)]
    return words + [Slot.SIZE + position for pair in swaps for position in pair]


def _result_steps(form: Any, positions: Mapping[Output, int]) -> list[int]:
    if isinstance(form, Output):
        return [Result.ARRAY, positions[form]] if form in positions else [Result.ARGUMENT, Argument.OUT]
    if isinstance(form, Operand):
        return [Result.ARGUMENT, Argument.SIZE + form.position]
    if not isinstance(form, Apply):
        return [Result.OBJECT, id(form)]
    steps = [word for item in form.items for word in _result_steps(item, positions)]
    return [*steps, Result.TUPLE, len(form.items), *((Result.CALL, id(form.function)) if form.function else ())]


def _lone_length(schedule: CpuSchedule, flat_length: int | None) -> int:
    if len(schedule.steps) != 1 or any(schedule.counts):
        return -1
    fits = one_if_less(schedule.arena_bytes + schedule.scratch_bytes, STACK_ARENA_BYTES + 1)
    cuts, nanoseconds, _ = schedule.steps[0].tiling
    if flat_length:
        return cuts[0].tile // _lengths(cuts[0], flat_length) if fits and len(cuts) == 1 else -1
    is_lone = fits * one_if_less(nanoseconds, tiling.PARALLEL_NS) * one_if_less(schedule.steps[0].tiling.tiles, 2)
    return is_lone * (_ANY_LENGTH + 1) - 1 if len(cuts) <= 1 else -1


class WriteCheck(Protocol):
    """It is called with the arguments of a call whose arrays may overlap or be read-only."""

    written: set[int]
    arrays: list[Buffer]


def with_writes(words: list[int], check: WriteCheck, operands: int, captured: Sequence[Any]) -> list[int]:
    """The words of a plan, followed by its `Writes`."""
    words[Header.WRITES_AT] = len(words)
    words += (id(check), len(check.arrays))
    for buffer in check.arrays:
        array = captured[buffer.position - operands] if buffer.position >= operands else None
        thing, first = (0, 0) if array is None else (id(array), array.ctypes.data)
        words += (buffer.position, thing, *extremes(buffer, first), buffer.position in check.written)
    return words


def encode(
    schedule: CpuSchedule,
    lowered: Lowered,
    captured: Sequence[int],
    form: Any,
    threads: int,
    flat_length: int | None,
    exchange: Any,
    repetition: Repetition | None,
) -> list[int]:
    """The words refer to objects in `form` and to code in `schedule`, which must be kept alive with them."""
    words, arrays = [0] * Header.SIZE, lowered.arrays
    most_blocks = functools.reduce(maximum, [step.tiling.blocks for step in schedule.steps], 1)
    busiest = threads if flat_length else minimum(threads, most_blocks)
    words[Header.ARENA_BYTES] = minimum(schedule.arena_bytes + busiest * schedule.scratch_bytes, 1 << 62)
    words[Header.SCRATCH_AT], words[Header.SCRATCH_BYTES] = schedule.arena_bytes, schedule.scratch_bytes
    words[Header.THREADS], words[Header.LAUNCHES], words[Header.ARRAYS] = threads, len(schedule.steps), len(arrays)
    words[Header.COUNTS_AT], words[Header.COUNTS] = schedule.counts
    words[Header.LIBRARY] = exchange.address if exchange else 0
    time = sum(step.tiling.nanoseconds for step in schedule.steps)
    if repetition:
        time *= repetition.steps or _MOST_NANOSECONDS
    if flat_length:
        words[Header.PICOSECONDS_EACH] = math.ceil(1024 * time / flat_length)
    else:
        words[Header.NANOSECONDS] = math.floor(minimum(time, _MOST_NANOSECONDS))
    words[Header.LONE_LENGTH] = -1 if repetition else _lone_length(schedule, flat_length)
    for step in schedule.steps:
        words += _launch(step, lowered.inputs - len(captured), captured, flat_length)
    if repetition:
        words[Header.REPEAT_AT] = len(words)
        words += _repeat(repetition)
    words[Header.ARRAYS_AT] = len(words)
    for output, buffer in arrays.items():
        layout: Sequence[int] = (*buffer.shape, *(buffer.strides or ()))
        words.append(exchange.type_word(buffer.dtype) if exchange else id(buffer.dtype.numpy))
        if flat_length and buffer.shape:
            words += (-1, buffer.dtype.itemsize, output.read_only)
        elif buffer.counted:
            words += (len(buffer.shape), buffer.nbytes // buffer.shape[0], 0, -1, *layout[1:])
        else:
            words += (len(buffer.shape), buffer.nbytes, output.read_only, *layout)
    words[Header.RESULT_AT] = len(words)
    steps = _result_steps(form, {output: position for position, output in enumerate(arrays)})
    return [*words, len(steps) // 2, *steps]
