"""Paddle's fills, slices, gathers and joins."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from opwright.legacy.attributes import Integer, Integers, Number, Text, Type
from opwright.legacy.record import ops
from opwright.ops.define import Array
from opwright.transforms.op import op


def full(*, shape: Integers, value: Number, dtype: Type = "float32") -> Array:
    return ops.full(shape, value, dtype or "float32")


def fill_constant(
    held: Array | None, *, shape: Integers = (), value: Number = 0.0, str_value: Text = "", dtype: Type = "float32"
) -> Array:
    """The value is that of the tensor, or else of the text, which holds any integer exactly, or else the number."""
    if held is not None:
        return _full_of(held, shape=shape, dtype=dtype or "float32")
    try:
        value = int(str_value) if str_value.lstrip("-").isdecimal() else float(str_value) if str_value else value
    except ValueError:
        raise ValueError(f"run_op: str_value of fill_constant is {str_value!r}; it must spell a number") from None
    return full(shape=shape, value=value, dtype=dtype)


@op
def _full_of(held: Array, *, shape: Sequence[int], dtype: str) -> Array:
    return ops.broadcast_to(ops.astype(ops.reshape(held, ()), dtype), shape)


def full_like(x: Array, *, value: Number = 0.0, dtype: Type = None) -> Array:
    return ops.full_like(x, value, dtype)


def zeros_like(x: Array, *, dtype: Type = None) -> Array:
    return ops.zeros_like(x, dtype)


def ones_like(x: Array, *, dtype: Type = None) -> Array:
    return ops.ones_like(x, dtype)


def concat(*arrays: Array, axis: Integer = 0) -> Array:
    return ops.concatenate(arrays, axis)


def stack(*arrays: Array, axis: Integer = 0) -> Array:
    return ops.stack(arrays, axis)


def widths(x: Array, paddings: Sequence[int]) -> tuple[tuple[int, int], ...]:
    if len(paddings) != 2 * x.ndim:
        raise ValueError(f"run_op: paddings of pad is {list(paddings)}; give two for each of the {x.ndim} axes")
    return tuple(zip(paddings[::2], paddings[1::2], strict=True))


def pad(x: Array, *, paddings: Integers, pad_value: Number = 0.0) -> Array:
    return ops.pad(x, widths(x, paddings), pad_value)


def _ends(axes: Sequence[int], starts: Sequence[int], ends: Sequence[int], decreased: Sequence[int]) -> Sequence[int]:
    """Paddle writes x[i] as the slice from i to i + 1, so for x[-1] the end 0 stands for the end of the axis."""
    if not decreased or not len(axes) == len(starts) == len(ends):
        return ends
    items = zip(axes, starts, ends, strict=True)
    return [sys.maxsize if axis in decreased and (start, end) == (-1, 0) else end for axis, start, end in items]


def _decreased(x: Array, axes: Sequence[int]) -> Array:
    if not axes:
        return x
    key: list[Any] = [slice(None)] * x.ndim
    for axis in axes:
        if not -x.ndim <= axis < x.ndim or x.shape[axis] != 1:
            raise ValueError(
                f"run_op: decrease_axis is {list(axes)}, but it may only name axes of size 1 in {tuple(x.shape)}"
            )
        key[axis] = 0
    return x[(*key, ...)]


def sliced(
    x: Array, *, axes: Integers, starts: Integers = (), ends: Integers = (), decrease_axis: Integers = ()
) -> Array:
    return _decreased(ops.slice(x, axes, starts, _ends(axes, starts, ends, decrease_axis)), decrease_axis)


def strided_slice(
    x: Array,
    *,
    axes: Integers,
    starts: Integers = (),
    ends: Integers = (),
    strides: Integers = (),
    decrease_axis: Integers = (),
) -> Array:
    view = ops.strided_slice(x, axes, starts, _ends(axes, starts, ends, decrease_axis), strides)
    # Unlike slice, it never gives rank 0.
    return _decreased(view, decrease_axis[1:] if len(decrease_axis) == view.ndim else decrease_axis)


@op
def _take_by_column(x: Array, index: Array, *, axis: int) -> Array:
    if index.ndim > 2 or index.shape[1] != 1:
        raise ValueError(f"run_op: Index has shape {tuple(index.shape)}; it must be a vector or a single column")
    return ops.take(x, ops.reshape(index, index.shape[0]), axis)


def gather(x: Array, index: Array, *, axis: Integer = 0) -> Array:
    return _take_by_column(x, index, axis=axis) if getattr(index, "ndim", 0) > 1 else ops.take(x, index, axis)


def index_select(x: Array, index: Array, *, dim: Integer = 0) -> Array:
    return gather(x, index, axis=dim)


@op
def take_along_axis(x: Array, index: Array, *, Axis: Integer) -> Array:
    """The index does not broadcast: where it is shorter than x, it reads the start of x."""
    if x.ndim == index.ndim:
        others = [axis for axis in range(x.ndim) if Axis not in (axis, axis - x.ndim)]
        x = ops.slice(x, others, [0] * len(others), [index.shape[axis] for axis in others])
    return ops.take_along_axis(x, index, Axis)
