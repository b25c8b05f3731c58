"""Generates the test that the arrays which a plan writes to are writeable, and apart from all its other operands.

It goes by the bounds of their memory. Python has the last word on a call that fails it.
"""

from __future__ import annotations

from typing import Any

from opwright.backends.cpu.code import Cell, Code, Word
from opwright.runtime import objects
from opwright.runtime.words import Argument, Bounds, Slot, Writes

_LOW, _HIGH, _IS_WRITTEN, _WORDS = range(4)  # of an entry on the stack


def _copy(entry: Word, to: Word) -> None:
    for word in range(_WORDS):
        to[word] = entry[word]


def _sort(code: Code, entries: Word, count: Word) -> None:
    """Shell's sort, which is quick for a few entries and for thousands."""
    size, gap, moving = 8 * _WORDS, Cell(code, count), code.stack(8 * _WORDS)
    with code.loop() as leave_if:
        gap.value = gap.value // 3 | 1
        with code.range(gap.value, count) as position:
            place, step = Cell(code, entries + position * size), gap.value * size
            _copy(place.value, moving)
            with code.loop() as stop_if:
                stop_if(place.value - step < entries)
                stop_if((place.value - step)[_LOW] <= moving[_LOW])
                _copy(place.value - step, place.value)
                place.value -= step
            _copy(moving, place.value)
        leave_if(gap.value.eq(1))


def _are_apart(code: Code) -> None:
    """are_apart(a plan's `Writes`, arguments, slots): 0 if in doubt."""
    table, arguments, slots = code.args
    count = table[Writes.ARRAYS]
    entries = code.stack(count * (8 * _WORDS))
    with code.range(0, count) as position:
        row, entry = table + (position * Bounds.SIZE + Writes.SIZE) * 8, entries + position * (8 * _WORDS)
        thing, first = Cell(code, row[Bounds.CAPTURED]), Cell(code, 0)
        with code.when(thing.value.eq(0)):
            operand = row[Bounds.POSITION]
            thing.value, first.value = arguments[operand + Argument.SIZE], slots[operand + Slot.SIZE]
        with code.when(row[Bounds.IS_WRITTEN] & objects.has_type(thing.value, "PyArray_Type")):
            code.ret_if((objects.Array(thing.value).flags & objects.WRITEABLE).eq(0), 0)
        entry[_LOW], entry[_HIGH] = first.value + row[Bounds.LOW], first.value + row[Bounds.HIGH]
        entry[_IS_WRITTEN] = row[Bounds.IS_WRITTEN]
    _sort(code, entries, count)
    end, written_end = Cell(code, 0), Cell(code, 0)
    with code.range(entries, entries + count * (8 * _WORDS), 8 * _WORDS) as entry:
        code.ret_if(entry[_LOW] < code.select(entry[_IS_WRITTEN], end.value, written_end.value), 0)
        end.value = code.max(end.value, entry[_HIGH])
        written_end.value = code.select(entry[_IS_WRITTEN], entry[_HIGH], written_end.value)
    code.ret(1)


def define(module: Any) -> None:
    _are_apart(Code(module, "are_apart", 3))
