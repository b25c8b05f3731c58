"""Conversions with one result on every device."""

from __future__ import annotations

from opwright.dtypes import INT32, INT64, DType
from opwright.maths.scalar import Value, select


def convert(x: Value, dtype: DType) -> Value:
    """Like `x.to(dtype)`. A float wraps, as an integer does, while it fits int64 (int32 for types under 32
    bits); beyond that it saturates first, and NaN gives 0.
    """
    if not (x.dtype.is_float and dtype.is_integer):
        return x.to(dtype)
    wide = INT32 if dtype.bits < 32 or dtype is INT32 else INT64
    limit = 2.0 ** (wide.bits - 1)
    whole = select(abs(x) < limit, x.to(wide), 0)
    whole = select(x >= limit, wide.largest, select(x <= -limit, wide.smallest, whole)).to(dtype)
    if dtype.kind == "unsigned" and dtype.bits == 64:
        return select(x >= limit, select(x < 2 * limit, x.to(dtype), dtype.largest), whole)
    return whole
