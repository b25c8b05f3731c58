"""What can be computed from sizes. Python evaluates it while planning, and generated code does for later calls."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any


class Opcode(IntEnum):
    """An instruction is one of these and two registers, and gives the next register. Floats are held as their bits."""

    INPUT = 0  # its first operand is a position in the key
    STORE = 1  # its first operand is a position in the plan
    ADD = 2
    MULTIPLY = 3
    FLOOR_DIVIDE = 4
    REMAINDER = 5
    MINIMUM = 6
    MAXIMUM = 7
    IS_LESS = 8
    IS_EQUAL = 9
    REQUIRE_EQUAL = 10  # the program fails unless this holds
    REQUIRE_AT_MOST = 11
    TO_FLOAT = 12
    FLOAT_ADD = 13
    FLOAT_SUBTRACT = 14
    FLOAT_MULTIPLY = 15
    FLOAT_DIVIDE = 16
    FLOAT_MINIMUM = 17
    FLOAT_MAXIMUM = 18
    FLOAT_IS_LESS = 19
    FLOAT_IS_AT_MOST = 20
    FLOAT_IS_EQUAL = 21
    FLOAT_FLOOR = 22
    FLOAT_TO_SINGLE = 23  # rounds to float32
    FLOAT_SINGLE_BITS = 24
    FLOAT_BITS = 25
    FLOAT_POWER = 26  # by the C library's `pow`, which Python calls too


def float_bits(number: float) -> int:
    bits: int = struct.unpack("<q", struct.pack("<d", number))[0]
    return bits


# An op with one operand ignores its second.
ON_VALUES: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "minimum": min,
    "maximum": max,
    "is_less": lambda a, b: int(a < b),
    "is_at_most": lambda a, b: int(a <= b),
    "is_equal": lambda a, b: int(a == b),
    "to_float": lambda a, _: float(a),
    "floor": lambda a, _: math.floor(a),
    "to_single": lambda a, _: struct.unpack("<f", struct.pack("<f", a))[0],
    "single_bits": lambda a, _: int.from_bytes(struct.pack("<f", a), "little"),
    "bits": lambda a, _: float_bits(a),
}
