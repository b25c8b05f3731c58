"""The ways in which reductions and scatters combine two values."""

from __future__ import annotations

from collections.abc import Callable

from opwright.dtypes import BOOL, DType
from opwright.maths.scalar import Value, greater, lesser, select


def add(a: Value, b: Value) -> Value:
    return a | b if a.dtype is BOOL else a + b


def multiply(a: Value, b: Value) -> Value:
    return a & b if a.dtype is BOOL else a * b


def maximum(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return select(a.ne(a), a, greater(a, b)) if a.dtype.is_float else greater(a, b)


def minimum(a: Value, b: Value) -> Value:
    return select(a.ne(a), a, lesser(a, b)) if a.dtype.is_float else lesser(a, b)


def later(a: Value, b: Value) -> Value:
    return b


# Each takes the earlier value first.
COMBINE: dict[str, Callable[[Value, Value], Value]] = {"sum": add, "max": maximum, "min": minimum, "set": later}


def identity(combine: str, dtype: DType) -> float:
    """What leaves any value as it is when combined with it. Adding +0.0 would change -0.0."""
    least, greatest = dtype.ends
    return {"sum": -0.0, "max": least, "min": greatest}[combine]
