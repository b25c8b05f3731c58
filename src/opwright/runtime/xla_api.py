"""The structures of XLA's foreign function interface, as `xla/ffi/api/c_api.h` in jaxlib lays them out.

Each class has the header's name without its prefix and underscores, and the header's first fields.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from typing import Any, ClassVar

VERSION = 0, 3  # A later minor version only adds fields at the end.

METADATA_EXTENSION = 1
INVALID_ARGUMENT = 3
STRING_ATTRIBUTE = 4


class Stage(IntEnum):
    INSTANTIATE = 0  # when a program is compiled or loaded
    EXECUTE = 3


class Extensible(ctypes.Structure):
    """The fields with which most structures begin. One that we make says how many of its bytes we know."""

    _fields_: ClassVar[Any] = (("struct_size", c_size_t), ("extension_start", c_void_p))

    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=size_of(type(self)), **fields)


def size_of(kind: Any) -> int:
    """Without the padding at the end."""
    last = getattr(kind, kind._fields_[-1][0])
    return int(last.offset + last.size)


class ExtensionBase(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p))


class ApiVersion(Extensible):
    _fields_ = (("major_version", c_int), ("minor_version", c_int))


class Metadata(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("api_version", ApiVersion),
        ("traits", ctypes.c_uint32),
        ("state_type_id", c_int64),
    )


class MetadataExtension(ctypes.Structure):
    _fields_ = (("extension_base", ExtensionBase), ("metadata", c_void_p))


class TypeInfo(Extensible):
    _fields_ = (("deleter", c_void_p),)


class ErrorCreateArgs(Extensible):
    _fields_ = (("message", c_char_p), ("errc", c_int))


class StateSetArgs(Extensible):
    _fields_ = (("ctx", c_void_p), ("stage", c_int), ("type_id", c_void_p), ("state", c_void_p))


class StateGetArgs(Extensible):
    _fields_ = StateSetArgs._fields_


class Buffer(Extensible):
    _fields_ = (("dtype", c_int), ("data", c_void_p), ("rank", c_int64), ("dims", c_void_p))


class ByteSpan(ctypes.Structure):
    _fields_ = (("ptr", c_void_p), ("len", c_size_t))


class Args(Extensible):
    _fields_ = (("size", c_int64), ("types", c_void_p), ("args", POINTER(POINTER(Buffer))))


class Rets(Extensible):
    _fields_ = (("size", c_int64), ("types", c_void_p), ("rets", c_void_p))


class Attrs(Extensible):
    _fields_ = (
        ("size", c_int64),
        ("types", POINTER(c_int)),
        ("names", c_void_p),
        ("attrs", POINTER(POINTER(ByteSpan))),
    )


_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)  # from its arguments' structure to an error, or null


class Api(Extensible):
    _fields_ = (
        ("api_version", ApiVersion),
        ("internal_api", c_void_p),
        ("XLA_FFI_Error_Create", _Function),
        ("XLA_FFI_Error_GetMessage", c_void_p),
        ("XLA_FFI_Error_Destroy", c_void_p),
        ("XLA_FFI_Handler_Register", c_void_p),
        ("XLA_FFI_Stream_Get", c_void_p),
        ("XLA_FFI_Type_Register", c_void_p),
        ("XLA_FFI_ExecutionContext_Get", c_void_p),
        ("XLA_FFI_State_Set", _Function),
        ("XLA_FFI_State_Get", c_void_p),
    )


class CallFrame(Extensible):
    _fields_ = (
        ("api", POINTER(Api)),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", Args),
        ("rets", Rets),
        ("attrs", Attrs),
    )
