"""CPython's and NumPy's objects as generated code sees them. These layouts are part of both C interfaces."""

from __future__ import annotations

from opwright.backends.cpu.code import Code, Word
from opwright.backends.cpu.vectors import I32, VOID

C_CONTIGUOUS, OWNS_DATA, WRITEABLE = 0x1, 0x4, 0x400


def has_type(thing: Word, type_symbol: str) -> Word:
    """Subclasses do not count."""
    return thing[1].eq(thing.code.symbol(type_symbol))


def is_none(thing: Word) -> Word:
    return thing.eq(thing.code.symbol("_Py_NoneStruct"))


def length(sequence: Word) -> Word:
    """Of a tuple, a list or a bytes object."""
    return sequence[2]


def tuple_items(thing: Word) -> Word:
    return thing + 24


def list_items(thing: Word) -> Word:
    return thing[3]


def bytes_data(thing: Word) -> Word:
    return thing + 32


def float_data(thing: Word) -> Word:
    return thing + 16


def cell_contents(thing: Word) -> Word:
    return thing[2]


def called(code: Code, function: Word, arguments: Word, count: Word | int) -> Word:
    """A new reference to the result, or 0."""
    return code.call("PyObject_Vectorcall", function, arguments, count, 0)


def retained(code: Code, thing: Word) -> Word:
    code.call("Py_IncRef", thing, result=VOID)
    return thing


def release(code: Code, thing: Word) -> None:
    """`thing` may be null."""
    code.call("Py_DecRef", thing, result=VOID)


class Array:
    """A NumPy array."""

    def __init__(self, thing: Word) -> None:
        self.data, self.shape, self.strides = thing[2], thing[4], thing[5]
        self.rank = thing.code.word((thing + 24).load(I32))
        self.flags_at = thing + 64
        self.flags = thing.code.word(self.flags_at.load(I32))
        self.allocator_at = thing + 88
        descriptor = thing[7]
        self.type_and_byte_order = descriptor[3]
        self.itemsize = descriptor[5]
