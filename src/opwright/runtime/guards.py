"""Generates the test of whether all that a trace depends on is as it was."""

from __future__ import annotations

from typing import Any

from opwright.backends.cpu.code import Cell, Code, Word
from opwright.backends.cpu.vectors import I32
from opwright.runtime import objects
from opwright.runtime.words import DICTIONARY_VERSION, Guard


def _has_items(code: Code, container: Word, items: Word) -> Word:
    """Whether a list has a tuple's items, or a dictionary has them as its keys and values in turn."""
    count, differs = objects.length(items), Cell(code, 0)
    with code.either(objects.has_type(container, "PyList_Type")) as (is_list, is_dictionary):
        with is_list:
            differs.value = objects.length(container) ^ count
            with code.range(0, code.select(differs.value, 0, count)) as position:
                differs.value |= objects.list_items(container)[position] ^ objects.tuple_items(items)[position]
        with is_dictionary:
            differs.value, entry = code.call("PyDict_Size", container) * 2 ^ count, code.stack(24)
            entry[0] = 0
            with code.range(0, code.select(differs.value, 0, count), 2) as position:
                code.call("PyDict_Next", container, entry, entry + 8, entry + 16, result=I32)
                expected = objects.tuple_items(items) + position * 8
                differs.value |= entry[1] ^ expected[0] | entry[2] ^ expected[1]
    return differs.value.eq(0)


def _found(code: Code, guard: Guard, holder: Word, detail: Word, expected: Word) -> Word:
    if guard is Guard.NAME:
        return code.call("PyDict_GetItem", holder, detail)
    if guard is Guard.CELL:
        return objects.cell_contents(holder)
    if guard is Guard.MEMORY:
        order = code.call("memcmp", holder, objects.bytes_data(expected), objects.length(expected), result=I32)
        return order.eq(0) * expected
    if guard is Guard.ATTRIBUTES:
        attributes = code.call("PyObject_GenericGetDict", holder, 0)
        objects.release(code, attributes)  # the instance still has it
        return attributes
    if guard is Guard.COUNTER:
        count = code.call("PyObject_CallNoArgs", holder)
        is_same = code.call("PyLong_AsLongLong", count).eq(code.call("PyLong_AsLongLong", expected))
        objects.release(code, count)
        return is_same * expected
    if guard is Guard.ITEMS:
        return _has_items(code, holder, expected) * expected
    return code.call("PyFunction_GetCode" if guard is Guard.CODE else "PyFunction_GetDefaults", holder)


def _hold(code: Code) -> None:
    """hold(guards): they are a list that starts with bytes, which have four words for each `Guard`."""
    words = objects.list_items(code.args[0])[0]
    cursor, end = Cell(code, objects.bytes_data(words)), objects.bytes_data(words) + objects.length(words)
    with code.loop() as leave_if:
        leave_if(cursor.value >= end)
        kind, holder, detail, expected = (cursor.value[i] for i in range(4))
        cursor.value += 32
        for guard in Guard:
            with code.when(kind.eq(guard)):
                if guard is Guard.VERSION:
                    with code.when(holder[DICTIONARY_VERSION].eq(expected), likely=True):
                        cursor.value += detail * 32
                else:
                    code.ret_if(_found(code, guard, holder, detail, expected).ne(expected), 0)
    code.ret(1)


def define(module: Any) -> None:
    _hold(Code(module, "hold", 1))
    code = Code(module, "guards_hold", 3)  # a METH_FASTCALL function that is bound to guards
    code.ret(code.call("PyBool_FromLong", code.call("hold", code.args[0])))
