"""Paddle's reductions and products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opwright.ir.node import OPS
from opwright.legacy.attributes import Flag, Integer, Integers, Number, Text, Type
from opwright.legacy.record import ops, type_of
from opwright.ops.define import Array
from opwright.transforms.op import op

# (x, axes or None, whether to keep them, the type asked for or None) -> the result
Reduction = Callable[[Array, Any, bool, str | None], Array]


def axes_of(x: Array, axes: Sequence[int], is_all: bool = False) -> Sequence[int] | None:
    """No axes mean all of them, and an array of rank 0 answers to the axes 0 and -1."""
    return None if is_all or not axes or (axes in ((0,), (-1,)) and not getattr(x, "ndim", 0)) else axes


def total(x: Array, axes: Any, keeps: bool, dtype: str | None) -> Array:
    """Of the integers, Paddle widens int32 alone. No other reduction heeds the type that is asked for."""
    if dtype is None:
        own = type_of(x)
        dtype = own.name if own.is_integer and own.name != "int32" else None
    return ops.sum(x, axes, keepdims=keeps, dtype=dtype)


def product(x: Array, axes: Any, keeps: bool, dtype: str | None) -> Array:
    own = type_of(x)
    return ops.prod(x, axes, keepdims=keeps, dtype=own.name if own.is_integer else None)


@op
def _integer_mean(x: Array, *, axes: Any, keeps: bool) -> Array:
    return ops.astype(ops.mean(x, axes, keepdims=keeps, dtype="float64"), type_of(x).name)


def mean(x: Array, axes: Any, keeps: bool, dtype: str | None) -> Array:
    return ops.mean(x, axes, keepdims=keeps) if type_of(x).is_inexact else _integer_mean(x, axes=axes, keeps=keeps)


def frobenius_norm(x: Array, axes: Any, keeps: bool, dtype: str | None) -> Array:
    if type_of(x).is_complex:  # Paddle squares the elements and not their moduli, which gives no norm.
        raise TypeError(f"run_op: frobenius_norm takes real arrays, but X is {type_of(x)}; use ow.norm")
    return ops.norm(x, axes, keepdims=keeps)


def plain(function: Callable[..., Array]) -> Reduction:
    return lambda x, axes, keeps, dtype: function(x, axes, keepdims=keeps)


def by_dim(reduction: Reduction) -> Callable[..., Array]:
    """With the attributes of reduce_sum and its kin."""

    def run(
        x: Array, *, dim: Integers = (0,), keep_dim: Flag = False, reduce_all: Flag = False, out_dtype: Type = None
    ) -> Array:
        return reduction(x, axes_of(x, dim, reduce_all), keep_dim, out_dtype)

    return run


def by_axis(reduction: Reduction) -> Callable[..., Array]:
    """With the attributes of the newer operators."""

    def run(x: Array, *, axis: Integers = (), keepdim: Flag = False, reduce_all: Flag = False) -> Array:
        return reduction(x, axes_of(x, axis, reduce_all), keepdim, None)

    return run


@op
def _narrow_position(x: Array, *, name: str, axes: Any, keeps: bool) -> Array:
    return ops.astype(OPS[name](x, axes, keepdims=keeps), "int32")


def _position(name: str, x: Array, axes: Any, keeps: bool, dtype: str | None) -> Array:
    if dtype not in (None, "int32", "int64"):
        raise ValueError(f"run_op: dtype of {name} is {dtype}; it must be int32 or int64")
    if dtype == "int32":
        return _narrow_position(x, name=name, axes=axes, keeps=keeps)
    return OPS[name](x, axes, keepdims=keeps)


def position(name: str) -> Callable[..., Array]:
    def run(x: Array, *, axis: Integer, keepdims: Flag = False, flatten: Flag = False, dtype: Type = "int64") -> Array:
        return _position(name, x, axes_of(x, (axis,), flatten), keepdims, dtype)

    return run


def position_in_pir(name: str) -> Callable[..., Array]:
    def run(
        x: Array, *, axis: Integers = (), keepdims: Flag = False, flatten: Flag = False, dtype: Type = "int64"
    ) -> Array:
        return _position(name, x, axes_of(x, axis, flatten), keepdims, dtype)

    return run


def variance(
    x: Array, *, axis: Integers = (), keepdim: Flag = False, unbiased: Flag = True, correction: Number = 1.0
) -> Array:
    """Paddle's kernel goes by `correction` alone."""
    return ops.var(x, axes_of(x, axis), keepdims=keepdim, ddof=correction)


def along_axis(function: Callable[..., Array]) -> Callable[..., Array]:
    def run(x: Array, *, axis: Integer = -1) -> Array:
        return function(x, axes_of(x, (axis,)))

    return run


@op
def norm(x: Array, *, axis: Integer, epsilon: Number = 1e-10, is_test: Flag = False) -> tuple[Array, Array]:
    """x over its length along the axis, and that length."""
    length = ops.sqrt(ops.sum(ops.square(x), axis, keepdims=True) + epsilon)
    return x / length, None if is_test else length


@op
def dot(x: Array, y: Array) -> Array:
    """The product of two vectors, or of each pair of rows."""
    if tuple(x.shape) != tuple(y.shape) or x.ndim not in (1, 2):
        raise ValueError(
            f"run_op: dot takes two vectors or matrices of one shape, but got {tuple(x.shape)} and {tuple(y.shape)}"
        )
    return ops.einsum("...i,...i->...", x, y)


def _transposed(x: Array, is_wanted: bool) -> Array:
    return ops.swapaxes(x, -1, -2) if is_wanted and x.ndim > 1 else x


@op
def matmul_v2(x: Array, y: Array, *, trans_x: Flag = False, trans_y: Flag = False) -> Array:
    return ops.matmul(_transposed(x, trans_x), _transposed(y, trans_y))


@op
def matmul(x: Array, y: Array, *, transpose_X: Flag = False, transpose_Y: Flag = False, alpha: Number = 1.0) -> Array:
    product = matmul_v2(x, y, trans_x=transpose_X, trans_y=transpose_Y)
    return product if alpha == 1 else product * alpha


def einsum(*operands: Array, equation: Text) -> Array:
    return ops.einsum(equation, *operands)
