"""Generates functions that look at a library's tensors, and make new ones, through DLPack's exchange interface."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from llvmlite import ir

from opwright.backends.cpu.code import Cell, Code, Word
from opwright.backends.cpu.vectors import I32, VOID
from opwright.ir.shapes import MAX_RANK
from opwright.runtime import keys, objects
from opwright.runtime.exchange import Probes
from opwright.runtime.objects import called, release, retained
from opwright.runtime.words import MOST_TENSOR_ARGUMENTS, Argument, Library

_CPU = 1  # a device type, with index 0
_VERSION = 1  # 1.0
_COMPLEX = 5  # a type code
_ALIGNMENT = 64


class _Interface(IntEnum):
    MAKE_OBJECT = 4
    DESCRIBE_OBJECT = 5


class _Tensor(IntEnum):
    DATA = 0
    DEVICE = 1
    RANK_AND_TYPE = 2  # 32 bits each
    SHAPE = 3
    STRIDES = 4  # in elements
    OFFSET = 5
    SIZE = 6


class _Managed(IntEnum):
    VERSION = 0
    CONTEXT = 1
    DELETER = 2
    FLAGS = 3
    TENSOR = 4


def _setting(code: Code, position: int) -> Word:
    """A word of the bytes that the function is bound to."""
    return objects.bytes_data(code.args[0])[position]


def _itemsize(tensor: Word) -> Word:
    return tensor[_Tensor.RANK_AND_TYPE] >> 43 & 31


def _probe(code: Code) -> None:
    """probe(functions, arguments, count): a bit for each function's truth; -1 if one has raised an error."""
    functions, arguments, count = code.args
    bits = Cell(code, 0)
    with code.range(0, objects.length(functions)) as position:
        answer = called(code, objects.tuple_items(functions)[position], arguments, count)
        code.ret_if(answer.eq(0), -1)
        bits.value *= 2
        with code.when(answer.ne(code.symbol("_Py_FalseStruct"))):
            bits.value += code.call("PyObject_IsTrue", answer, result=I32).ne(0)
        release(code, answer)
    code.ret(bits.value)


def _describe_tensors(code: Code) -> None:
    """describe_tensors(library, arguments, count, key, addresses): where the key ends, or 0 and perhaps an error.

    It notes where the elements of each tensor among the arguments are.
    """
    library, arguments, count, start, addresses = code.args
    items, tensor, key = (
        objects.tuple_items(library[Library.PROBES]),
        code.stack(8 * _Tensor.SIZE),
        keys.Key(code, start),
    )
    interface, out, flagged = library[Library.INTERFACE], [Cell(code, 0) for _ in keys.Extent._fields], Cell(code, 0)
    code.ret_if(
        (count > MOST_TENSOR_ARGUMENTS) | objects.has_type(arguments[Argument.ACCUMULATE], "PyBool_Type").eq(0), 0
    )
    key.add(interface, code.call("probe", items[Probes.MODES], 0, 0), 0, arguments[Argument.ACCUMULATE])
    code.ret_if(start[1] < 0, 0)
    with code.range(0, objects.length(items[Probes.SETTINGS])) as position:
        setting = called(code, objects.tuple_items(items[Probes.SETTINGS])[position], arguments, 0)
        code.ret_if(setting.eq(0), 0)
        key.add(setting)
        release(code, setting)
    with code.range(Argument.OUT, count) as position:
        thing, is_out = arguments[position], position.eq(Argument.OUT)
        is_tensor = thing[1].eq(items[Probes.CLASS]) | thing[1].eq(items[Probes.SUBCLASS])
        with code.either(is_tensor) as (described, other):
            with described:
                code.ret_if(code.call(interface[_Interface.DESCRIBE_OBJECT], thing, tensor, result=I32), 0)
                kind, first = tensor[_Tensor.RANK_AND_TYPE], tensor[_Tensor.DATA] + tensor[_Tensor.OFFSET]
                rank, shape, strides = kind & 0xFFFFFFFF, tensor[_Tensor.SHAPE], tensor[_Tensor.STRIDES]
                code.ret_if((rank > MAX_RANK) | tensor[_Tensor.DATA].eq(0), 0)
                rest = (rank * 2 + (count - position) * 4) * 8  # no argument has a longer header
                code.ret_if(key.cursor.value + rest > start + keys.tensor_key_bytes(code, count), 0)
                is_unusual, size = (kind >> 32 & 255).eq(_COMPLEX) | is_out, _itemsize(tensor)
                probes = items[code.select(is_unusual, Probes.MORE_FLAGS, Probes.FLAGS)]
                flags = code.call("probe", probes, arguments + position * 8, 1)
                code.ret_if(flags < 0, 0)
                flagged.value, addresses[position] = flagged.value | flags, first
                extent = keys.extent_of(code, first, size, rank, shape, strides, size)
                for cell, word in zip(out, extent, strict=True):
                    cell.value = code.select(is_out, word, cell.value)
                to_out = keys.relation(code, extent, keys.Extent(*[cell.value for cell in out]))
                key.add(kind, tensor[_Tensor.DEVICE], flags * 4 + to_out, first & (size - 1))
                with code.range(0, rank) as axis:
                    key.add(shape[axis], strides[axis])
            with other:
                keys.describe_number(code, thing, key)
    with code.when(flagged.value):
        start[2] = code.call("probe", items[Probes.MORE_MODES], 0, 0)
        code.ret_if(start[2] < 0, 0)
    end = key.cursor.value
    code.ret(code.call("describe_static", arguments[Argument.STATIC], end, end + 8 * keys.STATIC_WORDS))


def _key(code: Code) -> None:
    """key(static, out, accumulate, *operands): the key as bytes, or None. It is bound to the library's address."""
    _, arguments, count = code.args
    start, addresses = keys.room_for_tensors(code, count)
    end = code.call("describe_tensors", _setting(code, 0), arguments, count, start, addresses)
    with code.when(end.eq(0)):
        code.call("PyErr_Clear", result=VOID)
        code.ret(retained(code, code.symbol("_Py_NoneStruct")))
    code.ret(code.call("PyBytes_FromStringAndSize", start, end - start))


def _find_data(code: Code) -> None:
    """find_data(interface, tensor): the address of its first element, or -1 with an error set."""
    (interface, thing), tensor = code.args, code.stack(8 * _Tensor.SIZE)
    code.ret_if(code.call(interface[_Interface.DESCRIBE_OBJECT], thing, tensor, result=I32), -1)
    code.ret(tensor[_Tensor.DATA] + tensor[_Tensor.OFFSET])


def _view(code: Code) -> None:
    """view(tensor): a NumPy array on its memory, which is the CPU's. It is bound to the interface and a descriptor."""
    tensor, strides = code.stack(8 * _Tensor.SIZE), code.stack(8 * MAX_RANK)
    code.ret_if(code.call(_setting(code, 0)[_Interface.DESCRIBE_OBJECT], code.args[1], tensor, result=I32), 0)
    rank, itemsize = tensor[_Tensor.RANK_AND_TYPE] & 0xFFFFFFFF, _itemsize(tensor)
    with code.range(0, code.min(rank, MAX_RANK)) as axis:  # NumPy refuses more
        strides[axis] = tensor[_Tensor.STRIDES][axis] * itemsize
    kind, descriptor = code.symbol("PyArray_Type"), retained(code, _setting(code, 1))
    data = tensor[_Tensor.DATA] + tensor[_Tensor.OFFSET]
    flags = data.ne(0) * objects.WRITEABLE  # without data they would ask for Fortran order
    array = code.call("PyArray_NewFromDescr", kind, descriptor, rank, tensor[_Tensor.SHAPE], strides, data, flags, 0)
    with code.when(array):
        code.call("PyArray_SetBaseObject", array, retained(code, code.args[1]), result=I32)
    code.ret(array)


def _disown(code: Code, owner: Word, data: Word) -> None:
    release(code, owner)
    code.call("pool_release", 0, code.select(owner, 0, data), 0)


def _delete(code: Code) -> None:
    """delete(managed tensor), on any thread."""
    (managed,) = code.args
    with code.when(code.call("Py_IsInitialized", result=I32)):
        state = code.call("PyGILState_Ensure", result=I32)
        _disown(code, managed[_Managed.CONTEXT], managed[_Managed.TENSOR + _Tensor.DATA])
        code.call("PyGILState_Release", state, result=VOID)
    code.ret(code.call("free", managed, result=VOID))


def _make_tensor(code: Code) -> None:
    """make_tensor(interface, type, rank, shape, strides in bytes, bytes, where the data's address is, owner).

    It gives a reference, or 0. It takes over the reference to the owner; without one, the data is the pool's. If there
    is no data yet, it comes in one piece with the description, so that freeing them does not need the GIL.
    """
    (interface, kind, rank, extents, steps, size, address, owner), made = code.args, code.stack(8)
    header, is_joined = (rank * 2 + _Managed.TENSOR + _Tensor.SIZE) * 8, (address[0] | owner).eq(0)
    managed = code.call("malloc", header + is_joined * (size + _ALIGNMENT))
    with code.when(managed.eq(0)):
        _disown(code, owner, address[0])
        code.ret(code.call("PyErr_NoMemory"))
    data = address[0] = code.select(is_joined, managed + header + (_ALIGNMENT - 1) & -_ALIGNMENT, address[0])
    managed[_Managed.VERSION], managed[_Managed.FLAGS], managed[_Managed.CONTEXT] = _VERSION, 0, owner
    managed[_Managed.DELETER] = code.select(is_joined, code.symbol("free"), code.symbol("delete"))
    tensor = managed + 8 * _Managed.TENSOR
    shape = tensor[_Tensor.SHAPE] = tensor + 8 * _Tensor.SIZE
    strides = tensor[_Tensor.STRIDES] = shape + rank * 8
    tensor[_Tensor.DATA], tensor[_Tensor.DEVICE], tensor[_Tensor.OFFSET] = data, _CPU, 0
    tensor[_Tensor.RANK_AND_TYPE] = rank | kind << 32
    with code.range(0, rank) as axis:
        shape[axis], strides[axis] = extents[axis], steps[axis] // _itemsize(tensor)
    code.ret_if(code.call(interface[_Interface.MAKE_OBJECT], managed, made, result=I32), 0)
    code.ret(made[0])


def _wrap(code: Code) -> None:
    """wrap(array): a tensor on its memory. It is bound to the interface and DLPack's word for the type."""
    array, owner = objects.Array(code.args[1]), retained(code, code.args[1])
    layout, address = (array.rank, array.shape, array.strides), code.stack(8)
    address[0] = array.data
    code.ret(code.call("make_tensor", _setting(code, 0), _setting(code, 1), *layout, 0, address, owner))


def module() -> Any:
    made = ir.Module()
    keys.describe_static(Code(made, "describe_static", 3))
    _probe(Code(made, "probe", 3))
    _describe_tensors(Code(made, "describe_tensors", 5))
    _key(Code(made, "key", 3))
    _find_data(Code(made, "find_data", 2))
    _view(Code(made, "view", 2))
    _delete(Code(made, "delete", 1))
    _make_tensor(Code(made, "make_tensor", 8))
    _wrap(Code(made, "wrap", 2))
    return made
