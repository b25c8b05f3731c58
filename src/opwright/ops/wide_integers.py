"""Integers that a floating result type cannot hold are subtracted or added exactly, before they are rounded to it."""

from __future__ import annotations

import functools

from opwright.dtypes import INT64, DType, signed
from opwright.ir import shapes
from opwright.ir.elementwise import Elementwise, cast
from opwright.ir.node import Node, Pick
from opwright.maths.scalar import Value, copysign, select
from opwright.ops import reducers
from opwright.ops.define import helper

_HALF = 32  # bits
MOST_TERMS = 1 << 31  # so that the sum of their halves fits int64


@functools.cache
def _gap_as(dtype: DType) -> Elementwise:
    def gap(x: Value, pivot: Value) -> Value:
        wrapped = (x - pivot).to(signed(x.dtype.bits)).to(dtype)
        turn = wrapped.like(2.0**x.dtype.bits)
        return select((wrapped < 0) ^ (x < pivot), wrapped - copysign(turn, wrapped), wrapped)

    return Elementwise(f"gap_as_{dtype}", gap, lambda op, nodes: ([node.dtype for node in nodes], dtype), 6)


def less_greatest(x: Node, axes: tuple[int, ...], dtype: DType) -> Node:
    """x - max(x) as a floating type, which is exact for the elements that a softmax gives any weight."""
    return _gap_as(dtype)(x, reducers.MAX(axes, x)[0])


def less_first(x: Node, axes: tuple[int, ...], dtype: DType) -> Node:
    """x less the first element of its row, as a floating type. The rounding errors are small beside the spread."""
    picks = [Pick() if axis in axes else Pick(0, axis) for axis in range(x.ndim)]
    return _gap_as(dtype)(x, shapes.view(x, picks, shapes.reduced_shape(x.shape, axes)))


def _upper_half(x: Value) -> Value:
    return x >> _HALF


_upper = helper(_upper_half, types=reducers.as_given)
_TWO_SUMS = reducers.paired(reducers.SUM)


@functools.cache
def _unwrapped_as(dtype: DType) -> Elementwise:
    def unwrapped(wrapped: Value, upper: Value) -> Value:
        rough = upper.to(dtype) * 2.0**_HALF + (wrapped - (upper << _HALF)).to(dtype)
        return select(abs(rough) < 0.75 * 2.0**63, wrapped.to(dtype), rough)

    return Elementwise(f"unwrapped_as_{dtype}", unwrapped, lambda op, nodes: ([INT64, INT64], dtype), 10)


def exact_sum(x: Node, axes: tuple[int, ...], dtype: DType) -> Node:
    """The sum of at most `MOST_TERMS` as a floating type. It may wrap, but that of the upper halves tells how often."""
    if x.dtype.bits <= _HALF:
        return cast(reducers.SUM(axes, cast(x, INT64))[0], dtype)
    return _unwrapped_as(dtype)(*_TWO_SUMS(axes, cast(x, INT64), cast(_upper(x), INT64)))
