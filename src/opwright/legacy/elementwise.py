"""Paddle's elementwise operators, where they differ from ours."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from opwright.legacy.attributes import Flag, Integer, Number, Type
from opwright.legacy.record import fused, ops, type_of
from opwright.ops.define import Array
from opwright.transforms.op import op


def aligned(x: Array, rank: int, axis: int) -> Array:
    """x with its axes moved to start at `axis`, if it has fewer than `rank`."""
    if x.ndim == rank or axis == -1:
        return x
    return ops.reshape(x, (*x.shape, *[1] * (rank - axis - x.ndim)))


def _from_axis(name: str, function: Callable[..., Array], x: Array, y: Array, *, axis: int) -> Array:
    spare, rank = abs(x.ndim - y.ndim), max(x.ndim, y.ndim)
    if not 0 <= axis <= spare:
        raise ValueError(
            f"run_op: axis of {name} is {axis}, but for the shapes {tuple(x.shape)} and {tuple(y.shape)} "
            f"it must be from -1 to {spare}"
        )
    return function(aligned(x, rank, axis), aligned(y, rank, axis))


def broadcasting(name: str, function: Callable[..., Array]) -> Callable[..., Array]:
    """`function` with the attribute that says at which axis of the other operand the one of lower rank starts."""
    from_axis = fused(name, _from_axis, name, function)

    def run(x: Array, y: Array, *, axis: Integer = -1) -> Array:
        return function(x, y) if axis == -1 else from_axis(x, y, axis=axis)

    return run


def _of_float32(function: Callable[..., Array], x: Array) -> Array:
    return function(ops.astype(x, "float32"))


def floating(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function`, whose result for integers is float32 whichever library they come from."""
    of_integers = fused(function.__name__, _of_float32, function)

    def run(x: Array) -> Array:
        return function(x) if type_of(x).is_inexact else of_integers(x)

    return run


def _are_integers(x: Array, y: Array) -> bool:
    return not type_of(x).is_inexact and not type_of(y).is_inexact


@op
def _truncated_quotient(x: Array, y: Array) -> Array:
    if type_of(x).kind == type_of(y).kind == "bool":
        return ops.logical_and(x, y)
    floor = ops.floor_divide(x, y)
    return ops.where(ops.not_equal(ops.remainder(x, y), 0) & (floor < 0), floor + 1, floor)


def divide(x: Array, y: Array) -> Array:
    """Integers are divided as in C."""
    return _truncated_quotient(x, y) if _are_integers(x, y) else ops.divide(x, y)


@op
def _integer_power(x: Array, y: Array) -> Array:
    """A negative exponent leaves 0, unless the base is 1 or -1."""
    return ops.where(y < 0, ops.where(ops.equal(ops.abs(x), 1), ops.pow(x, y & 1), 0), ops.pow(x, ops.maximum(y, 0)))


def elementwise_pow(x: Array, y: Array) -> Array:
    return _integer_power(x, y) if _are_integers(x, y) else ops.pow(x, y)


def as_element(number: float, x: Array) -> Any:
    """An attribute as Paddle's kernel for x sees it: converted to that type."""
    dtype = type_of(x)
    return number if dtype.is_inexact else math.trunc(min(max(number, dtype.smallest), dtype.largest))


def power(x: Array, *, factor: Number = 1.0) -> Array:
    return ops.pow(x, as_element(factor, x))


@op
def _integer_angle(x: Array, y: Array) -> Array:
    return ops.atan2(ops.astype(x, "float64"), ops.astype(y, "float64"))


def atan2(x: Array, y: Array) -> Array:
    return _integer_angle(x, y) if _are_integers(x, y) else ops.atan2(x, y)


def clip(x: Array, *, min: Number, max: Number) -> Array:
    if min > max:
        raise ValueError(f"run_op: min of clip is {min}, which is above its max, {max}")
    return ops.clip(x, as_element(min, x), as_element(max, x))


def cast(x: Array, *, out_dtype: Type) -> Array:
    return ops.astype(x, out_dtype)


def gelu(x: Array, *, approximate: Flag = False) -> Array:
    return ops.gelu(x, "tanh" if approximate else "none")


@op
def softplus(x: Array, *, beta: Number = 1.0, threshold: Number = 20.0) -> Array:
    scaled = x * beta
    curve = ops.softplus(scaled) / beta
    return ops.where(scaled > threshold, x, curve)


def swish(x: Array, *, beta: Number = 1.0) -> Array:
    if beta != 1:  # Earlier versions of Paddle scale the gate by it, and later ones ignore it.
        raise ValueError(f"run_op: beta of swish is {beta}; only 1 is handled")
    return ops.silu(x)


@op
def add_all(*arrays: Array) -> Array:
    if len(shapes := dict.fromkeys(tuple(x.shape) for x in arrays)) > 1:
        raise ValueError(f"run_op: the arrays of sum must have one shape, but they have {', '.join(map(str, shapes))}")
    return functools.reduce(ops.add, arrays[1:], ops.positive(arrays[0]))
