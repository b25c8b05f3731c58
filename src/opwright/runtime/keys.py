"""Generates the code that describes a call as words, such that calls with equal words can share a plan."""

from __future__ import annotations

from typing import Any, NamedTuple

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Cell, Code, Number, Word
from opwright.backends.cpu.vectors import I1, I32, I64
from opwright.ir.shapes import MAX_RANK
from opwright.runtime import objects
from opwright.runtime.objects import Array, has_type, is_none
from opwright.runtime.words import KEY_IS_FLAT, MOST_TENSOR_ARGUMENTS, Argument

STATIC_WORDS = 512
_MOST_SETTINGS = 4  # of a library
_USUAL_RANK = 4  # a key has room for any number of tensors with this many axes,
_MOST_UNUSUAL = 24  # and for this many with any number of axes
_FEW_ARGUMENTS = 8  # for these, allowing the most axes is quicker than counting them
_NONE, _BOOL, _TRUE, _FLOAT, _INT, _TUPLE, _LIST = range(1, 8)  # no address or type description is this small
_APART, _SAME_START, _OVERLAPPING = range(3)


class Key:
    def __init__(self, code: Code, start: Word) -> None:
        self.cursor = Cell(code, start)

    def add(self, *words: Number) -> None:
        for position, word in enumerate(words):
            self.cursor.value[position] = word
        self.cursor.value += 8 * len(words)


def small_integer(code: Code, thing: Word) -> tuple[Word, Word]:
    """A Python integer's value, and whether 64 bits are too few for it."""
    overflow = code.stack(4)
    value = code.call("PyLong_AsLongLongAndOverflow", thing, overflow)
    return value, code.word(overflow.load(I32))


def describe_static(code: Code) -> None:
    """describe_static(object, cursor, end): the new cursor, or 0. Other objects count by their identity."""
    thing, start, end = code.args
    code.ret_if(start + 16 > end, 0)
    key = Key(code, start)
    is_tuple = has_type(thing, "PyTuple_Type")
    with code.when(is_tuple | has_type(thing, "PyList_Type")):
        key.add(code.select(is_tuple, _TUPLE, _LIST) + (objects.length(thing) << 3))
        items = Cell(code, objects.tuple_items(thing))
        with code.when(is_tuple.eq(0)):
            items.value = objects.list_items(thing)
        with code.range(0, objects.length(thing)) as position:
            key.cursor.value = code.call("describe_static", items.value[position], key.cursor.value, end)
            code.ret_if(key.cursor.value.eq(0), 0)
        code.ret(key.cursor.value)
    with code.when(has_type(thing, "PyLong_Type")):
        value, overflow = small_integer(code, thing)
        key.add(_INT, value)
        code.ret(code.select(overflow, 0, key.cursor.value))
    with code.when(has_type(thing, "PyFloat_Type")):
        key.add(_FLOAT, objects.float_data(thing)[0])
        code.ret(key.cursor.value)
    key.add(thing)  # a multiple of 8, unlike the tags
    code.ret(key.cursor.value)


class Extent(NamedTuple):
    """Of an array's memory."""

    first: Word  # the address of its first element
    low: Word
    high: Word


def extent_of(code: Code, first: Word, itemsize: Word, rank: Word, shape: Word, strides: Word, unit: Number) -> Extent:
    low, high = Cell(code, first), Cell(code, first + itemsize)
    with code.range(0, rank) as axis:
        reach = strides[axis] * unit * (shape[axis] - 1)
        low.value, high.value = low.value + code.min(reach, 0), high.value + code.max(reach, 0)
    return Extent(first, low.value, high.value)


def relation(code: Code, a: Extent, b: Extent) -> Word:
    """By their bounds, as `numpy.may_share_memory` tells it."""
    touching = code.select(a.first.eq(b.first), _SAME_START, _OVERLAPPING)
    return code.select((a.high <= b.low) | (b.high <= a.low), _APART, touching)


def _overlap(code: Code) -> None:
    """overlap(array, array): their `relation`."""
    extents = [extent_of(code, x.data, x.itemsize, x.rank, x.shape, x.strides, 1) for x in map(Array, code.args)]
    code.ret(relation(code, *extents))


def _flat_model(code: Code) -> None:
    """flat_model(arguments, count): an operand of the shape of all others, if all are packed by rows; or 0.

    Operands of rank 0 may be among them.
    """
    arguments, count = code.args
    model = Cell(code, 0)
    with code.filled_range(Argument.OUT, count) as turn:
        thing = arguments[count - turn]  # backwards, so that `out` is never the model
        with code.when(has_type(thing, "PyArray_Type")):
            array, is_out = Array(thing), turn.eq(count - Argument.OUT)
            with code.when(array.rank | is_out):
                code.ret_if((array.flags & objects.C_CONTIGUOUS).eq(0) | (is_out & model.value.eq(0)), 0)
                model.value = code.select(model.value, model.value, thing)
                other = Array(model.value)
                code.ret_if(other.rank.ne(array.rank), 0)
                with code.range(0, array.rank) as axis:
                    code.ret_if(array.shape[axis].ne(other.shape[axis]) | array.shape[axis].eq(0), 0)
    code.ret(model.value)


def room_for_key(code: Code, arguments: Word, count: Word) -> Word:
    """Stack for the most that `describe` writes."""
    total = Cell(code, STATIC_WORDS + 2 + count * (2 + 2 * MAX_RANK))
    with code.when(count > _FEW_ARGUMENTS, likely=False), code.filled_range(Argument.OUT, count) as position:
        total.value -= 2 * MAX_RANK
        with code.when(has_type(arguments[position], "PyArray_Type")):
            total.value += Array(arguments[position]).rank * 2
    return code.stack(total.value * 8)


def tensor_key_bytes(code: Code, count: Word) -> Word:
    """The room for the key of a call on a library's tensors, without its attributes."""
    usual = code.min(count, MOST_TENSOR_ARGUMENTS) * (4 + 2 * _USUAL_RANK)
    return (usual + (4 + _MOST_SETTINGS + _MOST_UNUSUAL * 2 * MAX_RANK)) * 8


def room_for_tensors(code: Code, count: Word) -> tuple[Word, Word]:
    """Stack for that key with its attributes, and for the addresses of the tensors."""
    key = code.stack(tensor_key_bytes(code, count) + 8 * STATIC_WORDS)
    return key, code.stack(code.min(count, MOST_TENSOR_ARGUMENTS) * 8)


def describe_number(code: Code, thing: Word, key: Key) -> None:
    """Its value is read at run time; only which integer types can hold it matters here, or which bool it is."""
    with code.either(has_type(thing, "PyLong_Type")) as (integer, other):
        with integer:
            value, overflow = small_integer(code, thing)
            code.ret_if(overflow, 0)
            magnitude = (value ^ (value >> 63)).register
            spare_bits = Word(code, vectors.call(code.builder, "llvm.ctlz.i64", I64, magnitude, I1(0)))
            key.add(_INT, spare_bits * 2 + (value < 0))
        with other:
            tag = is_none(thing) * _NONE + has_type(thing, "PyBool_Type") * _BOOL
            tag += has_type(thing, "PyFloat_Type") * _FLOAT
            code.ret_if(tag.eq(0), 0)
            key.add(code.select(thing.eq(code.symbol("_Py_TrueStruct")), _TRUE, tag))


def _describe(code: Code) -> None:
    """describe(arguments, count, flat, key): where the key ends, or 0 if Python must look at the call."""
    arguments, count, flat, start = code.args
    out = arguments[Argument.OUT]
    code.ret_if((is_none(out) | has_type(out, "PyArray_Type")).eq(0), 0)
    code.ret_if(has_type(arguments[Argument.ACCUMULATE], "PyBool_Type").eq(0), 0)
    key = Key(code, start)
    key.add(flat.ne(0) * KEY_IS_FLAT, arguments[Argument.ACCUMULATE])
    with code.filled_range(Argument.OUT, count) as position:
        thing = arguments[position]
        with code.either(has_type(thing, "PyArray_Type")) as (is_array, otherwise):
            with is_array:
                array, to_out = Array(thing), Cell(code, 0)
                with code.when(is_none(out).eq(0)):
                    writeable = (array.flags & objects.WRITEABLE).ne(0)
                    to_out.value = code.select(position.eq(Argument.OUT), writeable, code.call("overlap", thing, out))
                key.add(array.type_and_byte_order, code.select(flat, array.rank.ne(0), array.rank) * 4 + to_out.value)
                with code.range(0, code.select(flat, 0, array.rank)) as axis:
                    key.add(array.shape[axis], array.strides[axis])
            with otherwise:
                describe_number(code, thing, key)
    key.add(0)
    cursor, static = key.cursor.value, arguments[Argument.STATIC]
    with code.when(has_type(static, "PyTuple_Type"), likely=True):
        code.ret_if(objects.length(static).eq(0), cursor)
    code.ret(code.call("describe_static", static, cursor, cursor + 8 * (STATIC_WORDS - 1)))


def define(module: Any) -> None:
    describe_static(Code(module, "describe_static", 3))
    _overlap(Code(module, "overlap", 2))
    _flat_model(Code(module, "flat_model", 2))
    _describe(Code(module, "describe", 4))
