"""Integers that compare as sorted elements do: NaN of either sign is the largest, and -0.0 equals 0.0."""

from __future__ import annotations

import math

from opwright import dtypes
from opwright.dtypes import BOOL, DType
from opwright.maths.scalar import Value, select


def key_type(dtype: DType) -> DType:
    return dtypes.signed(max(dtype.bits, 32))


def spare_bits(dtype: DType) -> int:
    """How far the key of an integer can be shifted up without overflow. It is negative for 32 bits and more."""
    return 31 - dtype.bits


def _mirrored(bits: Value) -> Value:
    """Between sign and magnitude and two's complement, either way."""
    return bits ^ ((bits >> bits.dtype.bits - 1) & bits.dtype.largest)


def key_of(x: Value, descending: bool = False) -> Value:
    kind = key_type(x.dtype)
    if x.dtype.is_float:
        key = select(x.eq(x), _mirrored((x + 0.0).bits), kind.largest)
    else:
        key = x.to(kind) ^ kind.smallest if x.dtype.kind == "unsigned" and x.dtype.bits == kind.bits else x.to(kind)
    return ~key if descending else key


def element_of(key: Value, dtype: DType, descending: bool = False) -> Value:
    """The inverse of `key_of`, except that all zeros have one sign, and all NaNs one pattern."""
    key = ~key if descending else key
    if dtype.is_float:
        return select(key.eq(key.dtype.largest), math.nan, _mirrored(key).view(dtype))
    return (key ^ key.dtype.smallest if dtype.kind == "unsigned" and dtype.bits == key.dtype.bits else key).to(dtype)


def last_element(dtype: DType, descending: bool) -> float:
    """What nothing comes after."""
    return dtype.ends[0] if descending else math.nan if dtype.is_float else dtype.ends[1]


def comes_before(a: Value, b: Value) -> Value:
    """Whether the key of a is the lower."""
    if a.dtype is BOOL:
        return ~a & b
    return ~(a >= b) & a.eq(a) if a.dtype.is_float else a < b
