"""Rules for elementwise operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from opwright import dtypes
from opwright.dtypes import BOOL, DType
from opwright.frontend.operands import operand
from opwright.frontend.torch.rules.table import REWRITES, aten, rule, stored, typed
from opwright.frontend.torch.tensor import TORCH_TYPES
from opwright.ir import context
from opwright.ir.context import Check
from opwright.ir.differentiate import stop_gradient
from opwright.ir.elementwise import cast, from_parts, rounded
from opwright.ir.node import OPS, Node
from opwright.ir.traced import unboxed
from opwright.ops import composites
from opwright.ops.arithmetic import as_divisor, where
from opwright.ops.logic import equal, isnan


def promoted(function: Callable[..., Node]) -> Callable[..., Node]:
    """The rule for a function of operands that have the result's type."""
    return lambda dtype, *operands: function(*[typed(x, dtype) for x in operands])


def _sign(x: Node) -> Any:
    if x.dtype.is_complex:
        return x / cast(as_divisor(abs(x)), x.dtype)
    signs: Node = x if x.dtype is BOOL else OPS["sign"](x)
    return where(isnan(x), 0, signs) if x.dtype.is_float else signs


_SAME_NAME = """
    acos acosh asin asinh atan atanh bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor ceil
    copysign cos cosh erf exp exp2 expm1 floor floor_divide fmax fmin fmod hypot log log10 log1p log2
    log_sigmoid logaddexp maximum minimum nextafter reciprocal relu remainder rsqrt sigmoid silu sin sinh sqrt tan tanh
    trunc xlogy
"""
_PROMOTED: dict[Any, Callable[..., Node]] = {
    **{getattr(aten, name): OPS[name] for name in _SAME_NAME.split()},
    aten.deg2rad: composites.deg2rad,
    aten.rad2deg: composites.rad2deg,
    aten.mul: OPS["multiply"],
    aten.neg: OPS["negative"],
    aten.bitwise_not: OPS["bitwise_invert"],
    aten._conj_physical: OPS["conj"],
    aten.round.default: OPS["round"],
    aten.frac: lambda x: x - OPS["trunc"](x),
    aten.mish: lambda x: x * OPS["tanh"](OPS["softplus"](x)),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), OPS["divide"]),
    **dict.fromkeys((aten.sign, aten.sgn), _sign),
    aten.__lshift__: OPS["bitwise_left_shift"],
    aten.__rshift__: OPS["bitwise_right_shift"],
}
# These take their operands in whatever types they have.
_AS_GIVEN: dict[Any, Callable[..., Node]] = {
    **{getattr(aten, name): OPS[name] for name in ("abs", "isnan", "isinf", "isfinite", "signbit")},
    **{getattr(aten, f"logical_{name}"): OPS[f"logical_{name}"] for name in ("and", "or", "xor", "not")},
    aten.complex: from_parts,
}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}


@functools.cache
def _common_type(default_type: Any, *operands: Any) -> DType:
    examples = [
        torch.ones([1] * x[1], dtype=TORCH_TYPES[x[0]], device="cpu") if type(x) is tuple else x() for x in operands
    ]
    return dtypes.parse("result_type", torch.result_type(*examples))


def _compare(name: str, dtype: DType, a: Any, b: Any) -> Node:
    nodes = unboxed(a), unboxed(b)
    kinds: list[Any] = [(x.dtype, min(x.ndim, 1)) if x.number is None else type(x.number) for x in nodes]
    common = _common_type(torch.get_default_dtype(), *kinds)
    result: Node = OPS[name](*[stored(x, common) for x in nodes])
    return result


def _enter() -> None:
    for operator, function in _PROMOTED.items():
        rule(operator)(promoted(function))
    for operator, function in _AS_GIVEN.items():
        rule(operator)(functools.partial(lambda function, dtype, *operands: function(*operands), function))
    for theirs, ours in _COMPARISONS.items():
        rule(getattr(aten, theirs))(functools.partial(_compare, ours))


_enter()


def _scaled(x: Any, factor: Any, dtype: DType) -> Node:
    return typed(x, dtype) if not isinstance(factor, Node) and factor == 1 else typed(x, dtype) * typed(factor, dtype)


@rule(aten.add)
def _add(dtype: DType, a: Any, b: Any, alpha: Any) -> Any:
    return typed(a, dtype) + _scaled(b, alpha, dtype)


@rule(aten.sub)
def _subtract(dtype: DType, a: Any, b: Any, alpha: Any) -> Any:
    return typed(a, dtype) - _scaled(b, alpha, dtype)


@rule(aten.rsub)
def _subtract_from(dtype: DType, a: Any, b: Any, alpha: Any) -> Any:
    return _subtract(dtype, b, a, alpha)


# Optimisers give these three a new number on every step, which a decomposition would have to read.


@rule(aten.addcmul)
def _add_product(dtype: DType, x: Node, a: Node, b: Node, value: Any) -> Any:
    return typed(x, dtype) + _scaled(a, value, dtype) * typed(b, dtype)


@rule(aten.addcdiv)
def _add_quotient(dtype: DType, x: Node, a: Node, b: Node, value: Any) -> Any:
    return typed(x, dtype) + _scaled(a, value, dtype) / typed(b, dtype)


@rule(aten.lerp)
def _interpolate(dtype: DType, a: Node, b: Node, weight: Any) -> Any:
    """It starts from the nearer end, and so is exact at both."""
    start, end, share = typed(a, dtype), typed(b, dtype), stored(weight, dtype)
    is_far = abs(share) >= 0.5
    return where(is_far, share - 1, share) * (end - start) + where(is_far, end, start)


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(dtype: DType, a: Any, b: Any, rounding_mode: str | None) -> Any:
    x, y = typed(a, dtype), typed(b, dtype)
    if rounding_mode == "trunc":
        return OPS["trunc"](x / y) if dtype.is_inexact else (x - OPS["fmod"](x, y)) // y
    return x // y if rounding_mode else x / y


@rule(aten.pow)
def _power(dtype: DType, base: Any, exponent: Any) -> Any:
    x = typed(base, dtype)
    if unboxed(exponent).number is not None and dtype is not BOOL:
        root = None if isinstance(exponent, Node) else {0.5: "sqrt", -0.5: "rsqrt"}.get(exponent)
        return OPS[root](x) if root else x**exponent
    y = typed(exponent, dtype)
    if dtype.kind != "signed":
        return x**y
    # Only 1 and -1 have a whole number as a negative power.
    return where((y < 0) & OPS["not_equal"](abs(x), 1), 0, x ** where(y < 0, y & 1, y))


@rule(aten.atan2)
def _angle(dtype: DType, a: Node, b: Node) -> Any:
    """PyTorch's gradient at the origin is 0."""
    y, x = typed(a, dtype), typed(b, dtype)
    angle = OPS["atan2"](y, x)
    return where(equal(x, 0) & equal(y, 0), stop_gradient(angle), angle)


@rule(aten.round.decimals)
def _round(dtype: DType, x: Node, decimals: int) -> Any:
    return OPS["round"](x, decimals)


@rule(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def _where(dtype: DType, condition: Node, a: Any, b: Any) -> Any:
    return where(condition, stored(a, dtype), stored(b, dtype))


@rule(aten.masked_fill)
def _masked_fill(dtype: DType, x: Node, mask: Node, value: Any) -> Any:
    return where(mask, stored(value, dtype), x)


@rule(aten.clamp)
def _clamp(dtype: DType, x: Node, low: Any, high: Any) -> Any:
    return OPS["clip"](*[None if each is None else stored(each, dtype) for each in (x, low, high)])


rule(aten.clamp_min)(lambda dtype, x, low: _clamp(dtype, x, low, None))
rule(aten.clamp_max)(lambda dtype, x, high: _clamp(dtype, x, None, high))


@rule(aten.nan_to_num)
def _nan_to_num(dtype: DType, x: Node, nan: float | None, above: float | None, below: float | None) -> Node:
    return composites.nan_to_num(x, nan or 0.0, above, below)


@rule(aten._to_copy)
def _convert(dtype: DType, x: Node, *options: Any) -> Node:
    return +x if x.dtype is dtype else rounded(x, dtype)


rule(aten.clone, aten.lift_fresh_copy)(lambda dtype, x, *memory_format: +x)


def _check_probabilities(*arguments: Any) -> Any:
    """The decomposition leaves this out."""

    def error(position: tuple[int, ...], value: float) -> Exception:
        return RuntimeError(f"binary_cross_entropy: inputs and targets must be between 0 and 1, but one is {value}")

    for x in map(operand, arguments[:2]):
        context.current().checks.append(Check(~((x >= 0) & (x <= 1)), x, error))
    return NotImplemented


REWRITES[aten.binary_cross_entropy.default] = _check_probabilities


# Activations. PyTorch's decompositions of those with corners give another gradient there than its own kernels do.


@rule(aten.gelu)
def _gelu(dtype: DType, x: Node, approximate: str) -> Any:
    return OPS["gelu"](x, approximate)


@rule(aten.softplus)
def _softplus(dtype: DType, x: Node, beta: Any, threshold: Any) -> Any:
    is_plain = not isinstance(beta, Node) and beta == 1
    smooth = OPS["softplus"](x) if is_plain else OPS["softplus"](x * beta) / beta
    # Beyond this, softplus and its slope round to x and 1 anyway.
    if is_plain and not isinstance(threshold, Node) and threshold >= 0.75 * dtype.working.fraction_bits + 1:
        return smooth
    return where(x * beta > threshold, x, smooth)


@rule(aten.leaky_relu)
def _leaky_relu(dtype: DType, x: Node, slope: Any) -> Any:
    return where(x > 0, x, x * typed(slope, dtype))


@rule(aten.elu)
def _elu(dtype: DType, x: Node, alpha: Any, scale: Any, input_scale: Any) -> Node:
    below = OPS["expm1"](_scaled(x, input_scale, dtype)) * typed(alpha, dtype)
    return _scaled(where(x > 0, x, below), scale, dtype)


@rule(aten.hardtanh)
def _hardtanh(dtype: DType, x: Node, low: Any, high: Any) -> Any:
    low, high = stored(low, dtype), stored(high, dtype)
    return where(x >= high, high, where(x <= low, low, x))


@rule(aten.hardsigmoid)
def _hardsigmoid(dtype: DType, x: Node) -> Any:
    return _hardtanh(dtype, x + 3, 0, 6) / 6


@rule(aten.hardswish)
def _hardswish(dtype: DType, x: Node) -> Any:
    return x * _hardsigmoid(dtype, x)
