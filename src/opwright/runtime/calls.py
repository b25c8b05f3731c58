"""Generates what runs a plan for Python: it finds the operands' memory, makes the results and raises the errors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from opwright.backends.cpu.code import Cell, Code, Number, Word
from opwright.backends.cpu.status import Status
from opwright.backends.cpu.vectors import I32, VOID
from opwright.runtime import executor, keys, objects, pool, workers
from opwright.runtime.objects import called, has_type, is_none, release, retained
from opwright.runtime.state import Holder
from opwright.runtime.words import STACK_ARENA_BYTES, Argument, Array, Header, Hooks, Library, Result, Slot, Writes

_NUMPY_TRACE_DOMAIN = 389047  # `numpy.lib.tracemalloc_domain`
_RELEASE_GIL_NS = 10_000  # shorter work ends before another thread could start


class _Caller(IntEnum):
    """The words that follow Python's `Hooks`."""

    THREAD_STATE = Hooks.SIZE  # 0 unless the GIL has been released
    RESULTS = Hooks.SIZE + 1  # see `new_arrays`
    SIZE = Hooks.SIZE + 2


def _new_array(code: Code) -> None:
    """new_array(description, model, length, library, where its data's address goes): a reference, or 0."""
    description, model, length, library, address = code.args
    rank, shape = Cell(code, description[Array.RANK]), Cell(code, description + 8 * Array.SIZE)
    strides, size = Cell(code, shape.value + rank.value * 8), Cell(code, description[Array.BYTES])
    with code.when(rank.value < 0):
        like = objects.Array(model)
        rank.value, shape.value, strides.value, size.value = like.rank, like.shape, 0, size.value * length
    with code.when(description[Array.RANK] > 0), code.when(shape.value[0] < 0):
        counted = code.stack(16)  # it has two axes at most, and then a stride follows the first
        counted[0], counted[1] = length, shape.value[1]
        shape.value, size.value = counted, size.value * length
    data, layout = Cell(code, 0), (rank.value, shape.value, strides.value)
    # Even for the smallest array, the pool is quicker than NumPy's way to its own.
    is_pooled = size.value >= code.select(library, pool.LARGE_BYTES, 1)
    with code.when(is_pooled):
        data.value = code.call("pool_allocate", 0, size.value)
    with code.when(library):
        with code.when(is_pooled & data.value.eq(0)):
            code.ret(code.call("PyErr_NoMemory"))
        kind, address[0] = description[Array.DESCRIPTOR], data.value
        code.ret(code.call(library[Library.MAKE], library[Library.INTERFACE], kind, *layout, size.value, address, 0))
    kind, descriptor = code.symbol("PyArray_Type"), retained(code, description[Array.DESCRIPTOR])
    # If the pool has failed, so does NumPy, with its own message.
    array = code.call("PyArray_NewFromDescr", kind, descriptor, *layout, data.value, 0, 0)
    with code.when(array.eq(0), likely=False):
        code.call("pool_release", 0, data.value, 0)
        code.ret(0)
    fields = objects.Array(array)
    address[0] = fields.data
    with code.when(data.value):
        fields.allocator_at[0] = retained(code, code.symbol("pool_handler")[0])
        code.call("PyTraceMalloc_Track", _NUMPY_TRACE_DOMAIN, data.value, size.value, result=VOID)
    flags = fields.flags & ~objects.WRITEABLE | code.select(description[Array.READ_ONLY], 0, objects.WRITEABLE)
    fields.flags_at.store((flags | objects.OWNS_DATA).narrow(I32))
    code.ret(array)


def _new_arrays(code: Code) -> None:
    """new_arrays(plan, length, model, results): 0 if one could not be made.

    `results` points at the slots for the arrays' addresses, which are followed by room for the objects.
    """
    plan, length, model, addresses = code.args
    description = Cell(code, plan + plan[Header.ARRAYS_AT] * 8)
    with code.range(0, plan[Header.ARRAYS]) as position:
        library, address = plan[Header.LIBRARY], addresses + position * 8
        array = code.call("new_array", description.value, model, length, library, address)
        code.ret_if(array.eq(0), 0)
        addresses[plan[Header.ARRAYS] + position] = array
        description.value += (code.max(description.value[Array.RANK], 0) * 2 + Array.SIZE) * 8
    code.ret(1)


@contextmanager
def _holding_gil(code: Code, caller: Word) -> Iterator[None]:
    with code.when(caller[_Caller.THREAD_STATE]):
        code.call("PyEval_RestoreThread", caller[_Caller.THREAD_STATE], result=VOID)
    yield
    with code.when(caller[_Caller.THREAD_STATE]):
        code.call("PyEval_SaveThread")


def _check_signals(code: Code) -> None:
    """check_signals(hooks): the hook by which Ctrl-C stops a plan."""
    # Only the main thread handles signals. Another could be ended here, at exit, while workers use its stack.
    code.ret_if(workers.is_main_thread(code).eq(0), 0)
    with _holding_gil(code, code.args[0]):
        raised = code.call("PyErr_CheckSignals", result=I32)
    code.ret(raised)


def _new_counted_arrays(code: Code) -> None:
    """new_counted_arrays(hooks, plan, slots): the hook that makes results whose length the plan has counted."""
    caller, plan, slots = code.args
    with _holding_gil(code, caller):
        made = code.call("new_arrays", plan, slots[Slot.LENGTH], 0, caller[_Caller.RESULTS])
    code.ret(made.eq(0))


def _run_with_hooks(code: Code) -> None:
    """run_with_hooks(plan, slots, results): a `Status`. It finds the scratch, and releases the GIL for long work."""
    plan, slots, results = code.args
    scratch = Cell(code, code.stack(STACK_ARENA_BYTES))
    with code.when(slots[Slot.LENGTH] <= plan[Header.LONE_LENGTH]):
        slots[Slot.HOOKS] = 0
        code.ret(code.call("run_plan", plan, slots, scratch.value))
    is_pooled = plan[Header.ARENA_BYTES] > STACK_ARENA_BYTES
    with code.when(is_pooled):
        scratch.value = code.call("pool_allocate", 0, plan[Header.ARENA_BYTES])
        with code.when(scratch.value.eq(0)):
            code.call("PyErr_NoMemory")
            code.ret(Status.RAISED)
    caller = slots[Slot.HOOKS] = code.stack(8 * _Caller.SIZE)
    caller[Hooks.ALLOCATE], caller[_Caller.RESULTS] = code.symbol("new_counted_arrays"), results
    caller[Hooks.POLL] = caller[_Caller.THREAD_STATE] = 0
    with code.when(executor.estimated_nanoseconds(plan, slots) > _RELEASE_GIL_NS):
        caller[Hooks.POLL], caller[_Caller.THREAD_STATE] = code.symbol("check_signals"), code.call("PyEval_SaveThread")
    status = code.call("run_plan", plan, slots, scratch.value)
    with code.when(caller[_Caller.THREAD_STATE]):
        code.call("PyEval_RestoreThread", caller[_Caller.THREAD_STATE], result=VOID)
    with code.when(is_pooled):
        code.call("pool_release", 0, scratch.value, 0)
    code.ret(status)


def _assemble(code: Code) -> None:
    """assemble(steps, arguments, arrays): the call's result, or 0. The first word counts the steps."""
    steps, arguments, arrays = code.args
    stack, height = code.stack(steps[0] * 8), Cell(code, 0)
    with code.filled_range(steps + 8, steps + 8 + steps[0] * 16, 16) as step:
        kind, word, made = step[0], step[1], Cell(code, 0)
        with code.when(kind <= Result.OBJECT):
            listed = code.select(kind.eq(Result.ARRAY), arrays, arguments) + word * 8
            made.value = retained(code, code.select(kind.eq(Result.OBJECT), step + 8, listed)[0])
        with code.when(kind.eq(Result.TUPLE)):
            made.value = code.call("PyTuple_New", word)
            with code.when(made.value):
                height.value -= word
                code.call("memcpy", objects.tuple_items(made.value), stack + height.value * 8, word * 8)
        with code.when(kind.eq(Result.CALL)):
            height.value -= 1
            made.value = code.call("PyObject_Call", word, stack[height.value], 0)
            release(code, stack[height.value])
        with code.when(made.value.eq(0)):
            with code.range(0, height.value) as position:
                release(code, stack[position])
            code.ret(0)
        stack[height.value] = made.value
        height.value += 1
    code.ret(stack[0])


def _address(code: Code, arguments: Word, noted: Word, position: Number, library: Word, spare: Word) -> Word:
    """Where an operand's elements are. A Python integer or bool is copied to `spare`."""
    thing = arguments[position]
    address = Cell(code, objects.float_data(thing))
    with code.either(has_type(thing, "PyArray_Type"), likely=True) as (is_array, otherwise):
        with is_array:
            address.value = objects.Array(thing).data
        with otherwise:
            is_integer = has_type(thing, "PyLong_Type") | has_type(thing, "PyBool_Type")
            with code.when(is_integer):
                spare[0], address.value = keys.small_integer(code, thing)[0], spare
            with code.when(library), code.when((is_integer | has_type(thing, "PyFloat_Type") | is_none(thing)).eq(0)):
                with code.either(noted) as (is_noted, is_new):
                    with is_noted:
                        address.value = noted[position]
                    with is_new:
                        address.value = code.call(library[Library.FIND], library[Library.INTERFACE], thing)
                code.ret_if(address.value.eq(-1), 0)
    return address.value


def _execute(code: Code) -> None:
    """execute(plan, arguments, count, flat model, the tensors' addresses if known): the call's result, or 0."""
    holder, arguments, count, model, noted = code.args
    words = objects.tuple_items(holder)[Holder.WORDS]
    with code.when(has_type(words, "PyBytes_Type").eq(0)):
        code.ret(called(code, words, arguments, count))
    plan = objects.bytes_data(words)
    operands, wanted = count - Argument.SIZE, plan[Header.ARRAYS]
    slots = code.stack((Slot.SIZE + operands * 2 + wanted * 2) * 8)
    arrays = slots + (Slot.SIZE + operands + wanted) * 8
    numbers = arrays + wanted * 8
    slots[Slot.LENGTH] = model.ne(0)
    with code.when(model), code.range(0, objects.Array(model).rank) as axis:
        slots[Slot.LENGTH] *= objects.Array(model).shape[axis]
    library = plan[Header.LIBRARY]
    with code.when(is_none(arguments[Argument.OUT]).eq(0)):
        slots[Slot.OUT] = _address(code, arguments, noted, Argument.OUT, library, numbers)
    with code.range(0, operands) as position:
        spare = numbers + position * 8
        slots[Slot.SIZE + position] = _address(code, arguments, noted, Argument.SIZE + position, library, spare)
    with code.when(plan[Header.WRITES_AT]):
        writes = plan + plan[Header.WRITES_AT] * 8
        with code.when(code.call("are_apart", writes, arguments, slots).eq(0), likely=False):
            answer = called(code, writes[Writes.ON_DOUBT], arguments, count)
            code.ret_if(answer.eq(0), 0)
            release(code, answer)

    results = arrays - wanted * 8
    with code.range(0, wanted) as position:
        arrays[position] = 0
    is_ready, result = Cell(code, 1), Cell(code, 0)
    with code.when(plan[Header.COUNTS].eq(0)):
        is_ready.value = code.call("new_arrays", plan, slots[Slot.LENGTH], model, results)
    with code.when(is_ready.value):
        status = code.call("run_with_hooks", plan, slots, results)
        with code.when(status.eq(Status.DONE)):
            steps = plan + plan[Header.RESULT_AT] * 8
            code.ret_if(wanted.eq(1) & steps[0].eq(1) & steps[1].eq(Result.ARRAY), arrays[0])
            result.value = code.call("assemble", steps, arguments, arrays)
        with code.when(status.eq(Status.FAILED_CHECK)):
            result.value = called(code, objects.tuple_items(holder)[Holder.ON_FAILURE], arguments, count)
    with code.range(0, wanted) as position:
        release(code, arrays[position])
    code.ret(result.value)


def define(module: Any) -> None:
    _new_array(Code(module, "new_array", 5))
    _new_arrays(Code(module, "new_arrays", 4))
    _check_signals(Code(module, "check_signals", 1))
    _new_counted_arrays(Code(module, "new_counted_arrays", 3))
    _run_with_hooks(Code(module, "run_with_hooks", 3))
    _assemble(Code(module, "assemble", 3))
    _execute(Code(module, "execute", 5))
