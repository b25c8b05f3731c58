"""Functions of NumPy and PyTorch that are no op of ours, written with those that are. They take traced values."""

from __future__ import annotations

import itertools
import math
import string
from typing import Any

import numpy as np

from opwright import dtypes
from opwright.graph import shapes
from opwright.graph.node import OPS


def apply(name: str, *args: Any, **options: Any) -> Any:
    return OPS[name](*args, **options)


def flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end = start_dim % max(x.ndim, 1), end_dim % max(x.ndim, 1) + 1
    return apply("reshape", x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


def _along(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[(*[slice(None)] * shapes.checked_axis("slice", axis, x.ndim), slice(start, stop))]


def diff(x: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        x = _along(x, axis, 1, None) - _along(x, axis, None, -1)
    return x


def roll(x: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return roll(flatten(x), shift, 0).reshape(x.shape)
    axes, shifts = shapes.integers("roll", "axis", axis), shapes.integers("roll", "shift", shift)
    for at, by in zip(axes, shifts * (len(axes) if len(shifts) == 1 else 1), strict=True):
        cut = -by % max(x.shape[at], 1)
        x = apply("concatenate", [_along(x, at, cut, None), _along(x, at, None, cut)], at)
    return x


def tile(x: Any, reps: Any) -> Any:
    counts = shapes.integers("tile", "reps", reps)
    pairs = list(itertools.zip_longest(counts[::-1], x.shape[::-1], fillvalue=1))[::-1]
    spread = x.reshape([n for _, extent in pairs for n in (1, extent)]).broadcast_to([n for p in pairs for n in p])
    return spread.reshape([count * extent for count, extent in pairs])


def repeat(x: Any, repeats: Any, axis: Any = None) -> Any:
    x, at = (flatten(x), 0) if axis is None else (x, shapes.checked_axis("repeat", axis, x.ndim))
    before, count, after = x.shape[:at], shapes.integer("repeat", "repeats", repeats), x.shape[at + 1 :]
    spread = x.expand_dims(at + 1).broadcast_to((*before, x.shape[at], count, *after))
    return spread.reshape((*before, x.shape[at] * count, *after))


def tensordot(a: Any, b: Any, axes: Any = 2, axis: Any = None) -> Any:
    axes = axes if axis is None else axis
    mine, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    mine, theirs = shapes.checked_axes("tensordot", mine, a.ndim), shapes.checked_axes("tensordot", theirs, b.ndim)
    left, right = string.ascii_lowercase[: a.ndim], list(string.ascii_uppercase[: b.ndim])
    for i, j in zip(mine, theirs, strict=True):
        right[j] = left[i]
    kept = [label for label in (*left, *right) if (label in left) != (label in right)]
    return apply("einsum", f"{left},{''.join(right)}->{''.join(kept)}", a, b)


def ceil(x: Any) -> Any:
    return -apply("floor", -x)


def rint(x: Any) -> Any:
    """The nearest integer, with ties to the even one."""
    below = apply("floor", x)
    rest = x - below
    above = apply("where", below == -1, below * 0, below + 1)  # zero keeps the sign of x
    return apply("where", (rest > 0.5) | ((rest == 0.5) & (below % 2 == 1)), above, below)


def round_to(x: Any, decimals: int = 0) -> Any:
    if not dtypes.parse("round", x.dtype).is_float:
        return +x if decimals >= 0 else round_to(x.astype("float64"), decimals).astype(x.dtype)
    scale = 10.0 ** abs(decimals)
    return rint(x * scale) / scale if decimals > 0 else rint(x / scale) * scale if decimals else rint(x)


def log10(x: Any) -> Any:
    """Exact at powers of ten, where it is so often rounded down."""
    y = apply("log", x) / math.log(10)
    whole = apply("floor", y + 0.5)
    is_power = apply("isfinite", y) & (10**whole == x)
    return y + apply("stop_gradient", apply("where", is_power, whole - y, 0))


def average(x: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return apply("mean", x, axis, keepdims=keepdims)
    weights = apply("expand_dims", weights, ())
    if weights.shape != x.shape:
        at = shapes.checked_axis("average", axis, x.ndim)
        weights = weights.reshape([n if i == at else 1 for i, n in enumerate(x.shape)])
    return apply("sum", weights * x, axis, keepdims=keepdims) / apply("sum", weights, axis, keepdims=keepdims)


def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    a, b = a * 1.0, b * 1.0
    return (a == b) | (apply("isfinite", a - b) & (abs(a - b) <= abs(b) * rtol + atol))


def narrow(x: Any, axis: int, start: int, length: int) -> Any:
    first = start + x.shape[axis] * (start < 0)
    if not 0 <= first <= first + length <= x.shape[axis]:
        raise IndexError(f"narrow: {length} elements from {start} do not lie in an axis of size {x.shape[axis]}")
    return _along(x, axis, first, first + length)


def unflatten(x: Any, axis: int, sizes: Any) -> Any:
    at = shapes.checked_axis("unflatten", axis, x.ndim)
    return x.reshape((*x.shape[:at], *sizes, *x.shape[at + 1 :]))


def elu(x: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    return apply("where", x > 0, x, alpha * apply("expm1", x))


def rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    axes = tuple(range(-len(normalized_shape), 0))
    eps = float(np.finfo(dtypes.parse("rms_norm", x.dtype).working.numpy).eps) if eps is None else eps
    y = x * apply("rsqrt", (x * x).mean(axes, keepdims=True) + eps)
    return y if weight is None else y * weight


def diagonal(x: Any, offset: int = 0) -> Any:
    square = x[max(-offset, 0) :, max(offset, 0) :]
    side = min(square.shape[:2])
    return apply("einsum", "ii...->...i", square[:side, :side])


def triangle(is_upper: bool, x: Any, k: int = 0, diagonal: int = 0) -> Any:
    above = shapes.iota(x.shape, x.ndim - 1) - shapes.iota(x.shape, x.ndim - 2) - (k + diagonal)
    return apply("where", above >= 0 if is_upper else above <= 0, x, apply("zeros_like", x))


def diag(x: Any) -> Any:
    if x.ndim != 1:
        return diagonal(x)
    return triangle(True, triangle(False, x.broadcast_to((len(x), len(x)))))


def cross(a: Any, b: Any, axis: int = -1) -> Any:
    (ax, ay, az), (bx, by, bz) = (apply("moveaxis", v, axis, 0) for v in (a, b))
    return apply("stack", [ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], axis)


def nan_to_num(x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Any:
    dtype = dtypes.parse("nan_to_num", x.dtype)
    if not dtype.is_float:
        return +x
    x = apply("where", x == math.inf, float(dtype.largest) if posinf is None else posinf, x)
    x = apply("where", x == -math.inf, -float(dtype.largest) if neginf is None else neginf, x)
    return apply("where", apply("isnan", x), nan, x)


def normalize(x: Any, p: float = 2, axis: int = 1, eps: float = 1e-12, out: None = None) -> Any:
    return x / apply("clip", x.norm(p, axis, True), eps, None)


def layer_norm(x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    axes = tuple(range(-len(normalized_shape), 0))
    y = (x - x.mean(axes, keepdims=True)) * apply("rsqrt", apply("var", x, axes, keepdims=True) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias
