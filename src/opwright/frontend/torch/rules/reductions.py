"""Rules for reductions and normalisations."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from opwright.dtypes import BOOL, DType
from opwright.frontend.torch.rules.table import Unsupported, aten, axes_of, rule, stored, typed
from opwright.frontend.torch.scalars import known
from opwright.ir import shapes
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node
from opwright.ops import composites
from opwright.ops.arithmetic import where
from opwright.ops.logic import equal, isnan

Dims = int | Sequence[int] | None


def _reduced(name: str, x: Node, dims: Dims = None, keepdim: bool = False, **options: Any) -> Node:
    result: Node = OPS[name](x, axes_of(x, dims), keepdims=keepdim, **options)
    return result


def _accumulated(name: str, dtype: DType, x: Node, *arguments: Any) -> Node:
    """The last argument is the type, which x is converted to first."""
    return _reduced(name, stored(x, dtype), *arguments[:-1], dtype=dtype)


def _truth(name: str, dtype: DType, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return cast(x, BOOL) if dims == [] else _reduced(name, x, dims, keepdim)


def _extreme_and_index(name: str, dtype: DType, x: Node, dim: int, keepdim: bool) -> list[Node]:
    """The whole gradient goes to the first of several ties."""
    indices = _reduced(f"arg{name}", x, dim, True)
    found = OPS["take_along_axis"](x, indices, dim, mode="skip") if x.ndim else +x, indices
    return [part if keepdim else shapes.without_axes(part, axes_of(x, dim)) for part in found]


def _spread(name: str, dtype: DType, x: Node, dims: Dims, correction: Any, keepdim: bool) -> Node:
    return _reduced(name, x, dims, keepdim, ddof=1 if correction is None else known(correction))


def _spread_and_mean(name: str, dtype: DType, x: Node, dims: Dims, correction: Any, keepdim: bool) -> list[Node]:
    return [_spread(name, dtype, x, dims, correction, keepdim), _reduced("mean", x, dims, keepdim)]


def _normalised(name: str, dtype: DType, x: Node, dim: int, _: Any) -> Any:
    return OPS[name](stored(x, dtype), axes_of(x, dim))


def _enter() -> None:
    for name in ("sum", "prod", "mean"):
        rule(getattr(aten, name))(functools.partial(_accumulated, name))
    for name in ("any", "all"):
        rule(getattr(aten, name))(functools.partial(_truth, name))
    for name in ("max", "min"):
        whole, along = getattr(aten, name), getattr(aten, f"a{name}")
        rule(whole.default, along)(functools.partial(lambda name, dtype, *args: _reduced(name, *args), name))
        rule(getattr(aten, f"arg{name}"))(functools.partial(lambda name, _, *args: _reduced(name, *args), f"arg{name}"))
        rule(whole.dim)(functools.partial(_extreme_and_index, name))
    for name in ("var", "std"):
        rule(getattr(aten, name).correction)(functools.partial(_spread, name))
        rule(getattr(aten, f"{name}_mean").correction)(functools.partial(_spread_and_mean, name))
    for name in ("softmax", "log_softmax"):
        rule(getattr(aten, name).int, getattr(aten, f"_{name}"))(functools.partial(_normalised, name))


_enter()
rule(aten._safe_softmax)(functools.partial(_normalised, "softmax"))


@rule(aten.logsumexp)
def _logsumexp(dtype: DType, x: Node, dims: Dims, keepdim: bool) -> Node:
    if dtype.is_complex:
        raise Unsupported("of a complex tensor")
    return _reduced("logsumexp", typed(x, dtype), dims, keepdim)


@rule(aten.linalg_vector_norm)
def vector_norm(dtype: DType, x: Node, order: Any, dims: Dims, keepdim: bool, _: Any) -> Any:
    x, order = stored(x, dtype.paired if x.dtype.is_complex else dtype), known(order)
    if order == 2:
        return _reduced("norm", x, dims, keepdim)
    if order == 0:
        return _reduced("sum", where(isnan(x), 1, OPS["sign"](abs(x))), dims, keepdim)
    if order == 1 or abs(order) == math.inf:
        return _reduced("sum" if order == 1 else "max" if order > 0 else "min", abs(x), dims, keepdim)
    # A zero passes no gradient, in PyTorch too, although the powers' slopes there may be infinite.
    total = _reduced("sum", _power_off_zero(abs(x), order), dims, keepdim)
    return _power_off_zero(total, 1 / order)


def _power_off_zero(x: Node, exponent: float) -> Any:
    return where(equal(x, 0), 0 if exponent > 0 else math.inf, x**exponent)


def _last_axes(op: str, x: Node, shape: Sequence[int]) -> tuple[int, ...]:
    if x.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(f"{op}: the input's shape {list(x.shape)} does not end in normalized_shape {list(shape)}")
    return tuple(range(-len(shape), 0))


def affine(y: Node, weight: Node | None, bias: Node | None = None) -> Node:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@rule(aten.layer_norm)
def _layer_norm(dtype: DType, x: Node, shape: Sequence[int], weight: Any, bias: Any, eps: float, _: bool) -> Node:
    axes = _last_axes("layer_norm", x, shape)
    scale = OPS["rsqrt"](_reduced("var", x, axes, True) + eps)
    return affine((x - _reduced("mean", x, axes, True)) * scale, weight, bias)


@rule(aten.group_norm)
def _group_norm(dtype: DType, x: Node, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Node:
    batch, channels, *others = x.shape
    if channels % groups:
        raise RuntimeError(f"group_norm: {channels} channels do not divide into {groups} groups")
    grouped = shapes.reshape(x, (batch, groups, channels // groups, *others))
    scales = [
        None if w is None else OPS["reshape"](w, (*grouped.shape[1:3], *[1] * len(others))) for w in (weight, bias)
    ]
    return shapes.reshape(_layer_norm(dtype, grouped, grouped.shape[2:], scales[0], scales[1], eps, False), x.shape)


@rule(aten.rms_norm)
def _rms_norm(dtype: DType, x: Node, shape: Sequence[int], weight: Any, eps: float | None) -> Node:
    eps = 2.0**-dtype.part.working.fraction_bits if eps is None else eps
    return affine(x * OPS["rsqrt"](_reduced("mean", x * x, _last_axes("rms_norm", x, shape), True) + eps), weight)


rule(aten.trace)(lambda dtype, x: _reduced("sum", typed(composites.diagonal(x), dtype)))
