"""The functions of `scipy.special` that are written in Python."""

from __future__ import annotations

import importlib
import math
from typing import Any

import numpy as np

from opwright.dtypes import FLOAT64, DType
from opwright.frontend.numpy import dispatch
from opwright.frontend.numpy.binding import Weak, implements
from opwright.frontend.numpy.operands import Unhandled
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.differentiate import stop_gradient
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node
from opwright.ops import reducers, special_composites
from opwright.ops.arithmetic import sign, where
from opwright.ops.exponential import exp, log
from opwright.ops.logic import equal, isfinite
from opwright.ops.softmax import weight_below, weighted_logsumexp

_special = importlib.import_module("scipy.special")
_IN_DOMAIN = 100  # an argument of multigammaln for any usual number of dimensions


def _entered(implementation: Any, **traits: Any) -> Any:
    function = getattr(_special, implementation.__name__)
    dispatch.intercept(function)
    return implements(function, order="?", **traits)(implementation)


def _real(x: Node, dtype: DType) -> Node:
    if dtype.is_complex:
        raise Unhandled("of complex numbers", "take their real, imag or abs first")
    return cast(x, dtype)


def _peak(x: Node, axes: tuple[int, ...]) -> Node:
    """Our ops find the same one, so it is computed once."""
    return stop_gradient(reducers.PEAK(axes, x)[0])


def _signed(a: Node, b: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    """The logarithm of the size of the sum, and its sign. As in SciPy, the plain sum decides all that is not finite."""
    counted = where(equal(b, 0), -math.inf, a)
    signs = sign(OPS["sum"](b * weight_below(counted, _peak(counted, axes)), axes, keepdims=True))
    shifted, plain = weighted_logsumexp(a, b * signs, axes), OPS["sum"](b * exp(a), axes, keepdims=True)
    return where(isfinite(shifted), shifted, log(abs(plain))), where(isfinite(shifted), signs, sign(plain))


@_entered
def logsumexp(
    a: Weak,
    /,
    axis: Any = None,
    b: Weak | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    *,
    result_type: DType,
) -> Any:
    shape = shapes.broadcast_shapes("logsumexp", [(1,), a.shape, () if b is None else b.shape])
    axes, a = shapes.checked_axes("logsumexp", axis, len(shape)), shapes.broadcast_to(_real(a, result_type), shape)
    if not a.size:
        if type(axis) is not int and len(axes) != 1:
            raise Unhandled("of an empty array over several axes", "reduce one axis at a time")
        result, signs = (shapes.constant(n, result_type, shapes.reduced_shape(shape, axes)) for n in (-math.inf, -1))
    elif b is None:
        result = OPS["logsumexp"](a, axes, keepdims=True)
        signs = where(equal(result, -math.inf), 0, sign(abs(result) + 1))
    else:
        result, signs = _signed(a, shapes.broadcast_to(cast(b, result_type), shape), axes)
        result = result if return_sign else where(signs < 0, math.nan, result)
    found = [x if keepdims else shapes.without_axes(x, axes) for x in (result, signs)]
    return found if return_sign else found[0]


def _normalised(name: str, x: Node, axis: Any, dtype: DType) -> Any:
    axes = shapes.checked_axes(name, axis if x.ndim else None, x.ndim)
    if not x.dtype.is_inexact:  # SciPy subtracts in the integer type, which may wrap round
        shifted = cast(x - OPS["max"](x, axes, keepdims=True), dtype)
        total = OPS["sum"](OPS["astype"](exp(shifted), dtype), axes, keepdims=True)
        return OPS["astype"](exp(shifted), dtype) / total if name == "softmax" else shifted - log(total)
    x = _real(x, dtype)
    if not x.size:
        OPS["max"](x, axes)  # which has no value along an empty axis
        return x
    peak = _peak(x, axes)
    return where(isfinite(peak), OPS[name](x, axes), math.nan if name == "softmax" else x - peak)


@_entered
def softmax(x: Node, /, axis: Any = None, *, result_type: DType) -> Any:
    return _normalised("softmax", x, axis, result_type)


@_entered
def log_softmax(x: Node, /, axis: Any = None, *, result_type: DType) -> Any:
    return _normalised("log_softmax", x, axis, result_type)


@_entered
def polygamma(n: int, x: Node, /, *, result_type: DType) -> Any:
    if np.ndim(n) or n != int(n):
        raise Unhandled("with an order that is not one integer", "call it once for each order")
    return OPS["polygamma"](int(n), _real(x, result_type))


@_entered
def factorial(n: Node, /, *, result_type: DType) -> Any:
    return where(n < 0, 0, OPS["gamma"](_real(n, result_type) + 1))


@_entered
def comb(n: Node, k: Node, /, *, result_type: DType) -> Any:
    if not (n.shape or k.shape) and result_type is not FLOAT64:
        raise Unhandled("of narrow scalars, whose type depends on their values,", "convert them to float64")
    return where((k <= n) & (k >= 0), special_composites.binom(_real(n, result_type), _real(k, result_type)), 0)


def _outside_domain(position: tuple[int, ...], value: float) -> Exception:
    return ValueError(f"multigammaln: a{list(position)} is {value}, but it must exceed (d - 1) / 2")


def multigammaln(a: Node, d: int, /, *, result_type: DType) -> Any:
    if (dimensions := int(d)) < 1:
        raise Unhandled("without a dimension", "pass a d of 1 or more")
    context.current().checks.append(Check(a <= (dimensions - 1) / 2, a, _outside_domain))
    return special_composites.multigammaln(_real(a, result_type), dimensions)


_entered(multigammaln, fill=_IN_DOMAIN)
