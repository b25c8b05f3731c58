"""The kinds of value that an operator's attributes have, and the attributes that any operator may be given."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import numpy as np

from opwright import dtypes

# These steer Paddle's own runtime, and change no value.
HINTS = frozenset({
    "use_mkldnn", "use_onednn", "use_cudnn", "use_quantizer", "mkldnn_data_type", "onednn_data_type", "data_format",
    "x_data_format", "y_data_format", "infer_flags", "in_dtype", "force_cpu", "place", "place_type", "is_test",
    "op_role", "op_role_var", "op_namescope", "op_callstack", "op_device", "with_quant_attr",
})  # fmt: skip
# Only particular builds of Paddle read these, so each is taken at its default alone.
FIXED = {"Scale_x": 1, "Scale_y": 1, "Scale_out": 1, "force_fp32_output": False, "head_number": 1}

_TYPE_CODES = {
    0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64", 20: "uint8", 21: "int8",
    22: "bfloat16", 23: "complex64", 24: "complex128", 36: "uint16", 37: "uint32", 38: "uint64",
}  # fmt: skip

# Gives a value in its plain, immutable form, or raises an error
Reader: TypeAlias = Callable[[Any], Any]


def _only(value: Any) -> Any:
    """A tensor that stands for one number often has the shape (1,)."""
    return value[0] if type(value) is list and len(value) == 1 else value


def _flag(value: Any) -> bool:
    if value not in (False, True):
        raise ValueError
    return bool(value)


def _integer(value: Any) -> int:
    return operator.index(_only(value))


def _integers(value: Any) -> tuple[int, ...]:
    if value is None:
        return ()
    return tuple(map(operator.index, value if np.iterable(value) else [value]))


def _number(value: Any) -> Any:
    value = _only(value)
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    if type(value) is not float and not isinstance(value, numbers.Complex):
        raise TypeError
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return str(value)


def _type_name(value: Any) -> str | None:
    if value is None or type(value) is int or isinstance(value, np.integer):
        return None if value in (None, -1) else _TYPE_CODES[int(value)]
    if getattr(value, "name", None) in ("UNDEFINED", "ALL_DTYPE"):
        return None
    is_variable_type = type(value).__name__ == "VarType"  # the enumeration that the codes come from
    return _TYPE_CODES[int(value)] if is_variable_type else dtypes.parse("run_op", value).name


# An operator's function declares each attribute as a keyword-only parameter of one of these types.
Flag: TypeAlias = Annotated[bool, _flag, "True or False"]
Integer: TypeAlias = Annotated[int, _integer, "an integer"]
Integers: TypeAlias = Annotated[tuple[int, ...], _integers, "a list of integers"]
Number: TypeAlias = Annotated[float, _number, "a number"]
Text: TypeAlias = Annotated[str, _text, "a string"]
Type: TypeAlias = Annotated[str | None, _type_name, "a type, or Paddle's code for one, such as 5 for float32"]
