"""Generates the function that Python calls, which finds the plan for a call."""

from __future__ import annotations

from typing import Any

from opwright.backends.cpu.code import Cell, Code, Number, Word
from opwright.backends.cpu.vectors import I32, VOID
from opwright.runtime import keys, objects
from opwright.runtime.objects import called, is_none, release, retained
from opwright.runtime.state import MOST_PLANS, Holder, Sized, State
from opwright.runtime.words import Argument, Library


def _described(code: Code, model: Word) -> tuple[Word, Word, Word]:
    """Where the key of a call to `dispatch` starts and ends, and the addresses of its tensors if it has some."""
    state, arguments, count = code.args
    key, addresses, turn = Cell(code, keys.room_for_key(code, arguments, count)), Cell(code, 0), Cell(code, 0)
    end = Cell(code, code.call("describe", arguments, count, model, key.value))
    with code.loop() as leave_if:
        libraries = objects.list_items(state)[State.LIBRARIES]  # a probe may let another thread replace them
        leave_if(end.value | (turn.value * 8 >= objects.length(libraries)))
        library, turn.value = objects.bytes_data(libraries)[turn.value], turn.value + 1
        key.value, addresses.value = keys.room_for_tensors(code, count)
        end.value = code.call(library[Library.DESCRIBE], library, arguments, count, key.value, addresses.value)
        with code.when(end.value.eq(0)):
            code.call("PyErr_Clear", result=VOID)  # a tensor without plain memory; Python has a better message
    return key.value, end.value, addresses.value


def _executed(code: Code, holder: Word, arguments: Word, count: Word, model: Number, addresses: Number) -> Word:
    sizes, given = objects.tuple_items(holder)[Holder.SIZES], Cell(code, arguments)
    with code.when(is_none(sizes).eq(0)):
        given.value = code.stack(count * 8)
        with code.filled_range(0, count) as position:
            given.value[position] = code.select(position.eq(Argument.STATIC), sizes, arguments[position])
    return code.call("execute", holder, given.value, count, model, addresses)


def _on_new_sizes(code: Code, items: Word, key: Word, addresses: Word) -> None:
    """If a variant serves the call, this releases the key and returns the call's result."""
    _, arguments, count = code.args
    variant = code.call(code.symbol("sized_functions")[Sized.SERVING], items[State.VARIANTS], key)
    with code.when(variant):
        # Allocating may run Python code, which may replace the items.
        instances, result = retained(code, items[State.INSTANCES]), Cell(code, 0)
        holder = code.call(code.symbol("sized_functions")[Sized.INSTANCE], retained(code, variant), key)
        with code.when(holder):
            with code.when(code.call("PyDict_Size", instances) >= MOST_PLANS):
                code.call("PyDict_Clear", instances, result=VOID)
            with code.when(code.call("PyDict_SetItem", instances, key, holder, result=I32).eq(0)):
                result.value = _executed(code, holder, arguments, count, 0, addresses)
        for reference in holder, variant, instances, key:
            release(code, reference)
        code.ret(result.value)


def _dispatch(code: Code) -> None:
    """dispatch(state, arguments, count): a METH_FASTCALL function."""
    state, arguments, count = code.args
    items = objects.list_items(state)
    with code.when(is_none(items[State.GUARDS]).eq(0)), code.when(code.call("hold", items[State.GUARDS]).eq(0)):
        answer = called(code, items[State.ON_CHANGE], arguments, 0)
        code.ret_if(answer.eq(0), 0)
        release(code, answer)
    model = Cell(code, 0)
    with code.when(items[State.IS_ELEMENTWISE].eq(code.symbol("_Py_TrueStruct"))):
        model.value = code.call("flat_model", arguments, count)
    key, end, addresses = _described(code, model.value)
    plan, latest = Cell(code, 0), objects.tuple_items(items[State.LATEST])[Holder.KEY]
    with code.when(objects.length(latest).eq(end - key) & end.ne(0), likely=True):
        # Word by word: memcmp's wide loads would stall on the narrow stores that have just made the key.
        differs = Cell(code, 0)
        with code.filled_range(0, end - key, 8) as offset:
            differs.value |= (key + offset)[0] ^ (objects.bytes_data(latest) + offset)[0]
        plan.value = code.select(differs.value, 0, items[State.LATEST])
    with code.when(plan.value.eq(0), likely=False):
        spelled = Cell(code, 0)
        with code.either(end) as (described, undescribed):
            with described:
                spelled.value = code.call("PyBytes_FromStringAndSize", key, end - key)
                code.ret_if(spelled.value.eq(0), 0)
                plan.value = code.call("PyDict_GetItem", items[State.PLANS], spelled.value)
                with code.when(plan.value.eq(0)):
                    plan.value = code.call("PyDict_GetItem", items[State.INSTANCES], spelled.value)
                with code.when(plan.value.eq(0) & objects.length(items[State.VARIANTS]).ne(0)):
                    _on_new_sizes(code, items, spelled.value, addresses)
            with undescribed:
                spelled.value = retained(code, code.symbol("_Py_NoneStruct"))
        with code.when(plan.value.eq(0)):
            extended = code.stack((count + 1) * 8)
            # Python makes the key of tensors itself, once it has adopted them.
            extended[0] = code.select(addresses, code.symbol("_Py_NoneStruct"), spelled.value)
            code.call("memcpy", extended + 8, arguments, count * 8)
            result = called(code, items[State.ON_MISS], extended, count + 1)
            release(code, spelled.value)
            code.ret(result)
        release(code, spelled.value)
    retained(code, plan.value)  # another thread may evict it while the GIL is released
    with code.when(plan.value.ne(items[State.LATEST]), likely=False):
        code.call("PyList_SetItem", state, State.LATEST, retained(code, plan.value), result=I32)
    result = _executed(code, plan.value, arguments, count, model.value, addresses)
    release(code, plan.value)
    code.ret(result)


def _run(code: Code) -> None:
    """run(None, arguments, count): a METH_FASTCALL function whose first argument is the holder of the plan to run."""
    _, arguments, count = code.args
    with code.when(is_none(objects.tuple_items(arguments[0])[Holder.FILLING]).eq(0)):
        holder = code.call(code.symbol("sized_functions")[Sized.INSTANCE], arguments[0], arguments[1 + Argument.STATIC])
        code.ret_if(holder.eq(0), 0)
        result = code.call("execute", holder, arguments + 8, count - 1, 0, 0)
        release(code, holder)
        code.ret(result)
    model = code.call("flat_model", arguments + 8, count - 1)
    code.ret(code.call("execute", arguments[0], arguments + 8, count - 1, model, 0))


def define(module: Any) -> None:
    _dispatch(Code(module, "dispatch", 3))
    _run(Code(module, "run", 3))
