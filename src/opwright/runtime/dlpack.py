"""Generates functions that look at a library's tensors, and make new ones, through DLPack's exchange interface."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from llvmlite import ir

from opwright.backends.cpu.code import Cell, Code, Word
from opwright.backends.cpu.vectors import I32, VOID
from opwright.runtime import objects
from opwright.runtime.objects import release, retained

_MOST_AXES = 64
_CPU = 1  # a device type, with index 0
_VERSION = 1  # 1.0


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
    """Each function is bound to bytes: the interface's address, and what it needs to know of the type."""
    return objects.bytes_data(code.args[0])[position]


def _described(code: Code) -> tuple[Word, Word, Word]:
    """The argument as a DLTensor, its rank, and whether the library has raised an error instead."""
    tensor = code.stack(8 * _Tensor.SIZE)
    tensor[_Tensor.RANK_AND_TYPE] = 0
    failed = code.call(_setting(code, 0)[_Interface.DESCRIBE_OBJECT], code.args[1], tensor, result=I32)
    return tensor, tensor[_Tensor.RANK_AND_TYPE] & 0xFFFFFFFF, failed


def _layout(code: Code) -> None:
    """layout(tensor): bytes that tell its device, type, shape and strides; None if it has no plain memory."""
    tensor, rank, failed = _described(code)
    with code.when(failed | (rank > _MOST_AXES)):
        code.call("PyErr_Clear", result=VOID)
        code.give(retained(code, code.symbol("_Py_NoneStruct")))
    key = code.stack(8 * (3 + 2 * _MOST_AXES))
    key[0], key[1] = tensor[_Tensor.DEVICE], tensor[_Tensor.RANK_AND_TYPE]
    key[2] = (tensor[_Tensor.DATA] + tensor[_Tensor.OFFSET]) & ((key[1] >> 43 & 31) - 1)  # its misalignment
    with code.range(0, rank) as axis:
        key[axis * 2 + 3], key[axis * 2 + 4] = tensor[_Tensor.SHAPE][axis], tensor[_Tensor.STRIDES][axis]
    code.give(code.call("PyBytes_FromStringAndSize", key, (rank * 2 + 3) * 8))


def _view(code: Code) -> None:
    """view(tensor): a NumPy array on its memory, which is the CPU's. It is bound to the array's descriptor."""
    tensor, rank, failed = _described(code)
    code.give_if(failed, 0)
    strides, itemsize = code.stack(8 * _MOST_AXES), tensor[_Tensor.RANK_AND_TYPE] >> 43 & 31
    with code.range(0, code.min(rank, _MOST_AXES)) as axis:  # NumPy refuses more
        strides[axis] = tensor[_Tensor.STRIDES][axis] * itemsize
    kind, descriptor = code.symbol("PyArray_Type"), retained(code, _setting(code, 1))
    data = tensor[_Tensor.DATA] + tensor[_Tensor.OFFSET]
    flags = data.ne(0) * objects.WRITEABLE  # without data they would ask for Fortran order
    array = code.call("PyArray_NewFromDescr", kind, descriptor, rank, tensor[_Tensor.SHAPE], strides, data, flags, 0)
    with code.when(array):
        code.call("PyArray_SetBaseObject", array, retained(code, code.args[1]), result=I32)
    code.give(array)


def _delete(code: Code) -> None:
    """delete(managed tensor), on any thread."""
    (managed,) = code.args
    with code.when(code.call("Py_IsInitialized", result=I32)):
        state = code.call("PyGILState_Ensure", result=I32)
        release(code, managed[_Managed.CONTEXT])
        code.call("PyGILState_Release", state, result=VOID)
    code.give(code.call("free", managed, result=VOID))


def _wrap(code: Code) -> None:
    """wrap(array): a tensor on its memory. It is bound to DLPack's word for the type."""
    array, made = objects.Array(code.args[1]), code.stack(8)
    managed = code.call("malloc", (array.rank * 2 + _Managed.TENSOR + _Tensor.SIZE) * 8)
    with code.when(managed.eq(0)):
        code.give(code.call("PyErr_NoMemory"))
    managed[_Managed.VERSION], managed[_Managed.FLAGS] = _VERSION, 0
    managed[_Managed.CONTEXT], managed[_Managed.DELETER] = retained(code, code.args[1]), code.symbol("delete")
    tensor = managed + 8 * _Managed.TENSOR
    shape = tensor[_Tensor.SHAPE] = tensor + 8 * _Tensor.SIZE
    strides = tensor[_Tensor.STRIDES] = shape + array.rank * 8
    tensor[_Tensor.DATA], tensor[_Tensor.DEVICE], tensor[_Tensor.OFFSET] = array.data, _CPU, 0
    tensor[_Tensor.RANK_AND_TYPE] = array.rank | _setting(code, 1) << 32
    with code.range(0, array.rank) as axis:
        shape[axis], strides[axis] = array.shape[axis], array.strides[axis] // array.itemsize
    result = Cell(code, 0)
    with code.when(code.call(_setting(code, 0)[_Interface.MAKE_OBJECT], managed, made, result=I32).eq(0)):
        result.value = made[0]
    code.give(result.value)


def module() -> Any:
    made = ir.Module()
    _layout(Code(made, "layout", 2))
    _view(Code(made, "view", 2))
    _delete(Code(made, "delete", 1))
    _wrap(Code(made, "wrap", 2))
    return made
