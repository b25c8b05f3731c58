"""NumPy's reductions and norms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.dtypes import BOOL, DType
from opwright.frontend.numpy.binding import Correction, Weak, implements
from opwright.frontend.numpy.operands import Unhandled, converted
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.elementwise import as_node, cast, rounded
from opwright.ir.kinds import Input
from opwright.ir.node import OPS, Node, walk
from opwright.ops import composites, masked, rearranging


def axes_of(x: Node, axis: Any) -> tuple[int, ...]:
    """NumPy lets most reductions name axis 0 or -1 of an array that has none."""
    return shapes.checked_axes("reduce", axis, x.ndim) if x.ndim else ()


def _masked(x: Node, where: Node | None, otherwise: Any) -> Node:
    return x if where is None else OPS["where"](shapes.broadcast_to(where, x.shape), x, otherwise)


def folded(op: str, combine: str, identity: float | None, default_axis: int | None) -> Callable[..., Node]:
    """The reduction by a ufunc, which is our `combine` on two arrays and our `op` along axes."""

    def fold(
        a: Node,
        /,
        axis: Any = default_axis,
        dtype: DType | None = None,
        keepdims: bool = False,
        initial: Weak | None = None,
        where: Weak | None = None,
        *,
        result_type: DType,
    ) -> Node:
        axes, start = axes_of(a, axis), None if initial is None else rounded(initial, result_type)
        # Sums and products take the type themselves, and accumulate in the more precise one.
        is_typed = op in ("sum", "prod") and a.dtype.is_inexact and result_type.is_inexact
        a = a if is_typed else converted(a, result_type)
        if start is not None and not all(a.shape[i] for i in axes):
            shape = shapes.reduced_shape(a.shape, axes)
            result = shapes.broadcast_to(start, shape)
            return result if keepdims else shapes.without_axes(result, axes)
        if where is not None and (identity is not None or start is not None):  # otherwise NumPy allows only True
            a = _masked(a, where, start if identity is None else cast(as_node(identity), a.dtype))
        found = cast(OPS[op](a, axes, keepdims=bool(keepdims), dtype=dtype if is_typed else None), result_type)
        return found if start is None else OPS[combine](found, start)

    return fold


def _reduce(array, axis=0, dtype=None, out=None, **options):  # type: ignore[no-untyped-def]
    """The signature of `ufunc.reduce`, for which NumPy always passes the options by name."""


_FOLDS: list[tuple[np.ufunc, str, float | None, list[Any]]] = [
    (np.add, "sum", 0, [np.sum, np.ndarray.sum]),
    (np.multiply, "prod", 1, [np.prod, np.ndarray.prod]),
    (np.maximum, "max", None, [np.max, np.amax, np.ndarray.max]),
    (np.minimum, "min", None, [np.min, np.amin, np.ndarray.min]),
    (np.logical_and, "all", 1, [np.all, np.ndarray.all]),
    (np.logical_or, "any", 0, [np.any, np.ndarray.any]),
    (np.logaddexp, "logsumexp", -math.inf, []),
]
for _ufunc, _op, _identity, _functions in _FOLDS:
    implements(_ufunc.reduce, like=_reduce)(folded(_op, _ufunc.__name__, _identity, 0))
    implements(*_functions)(folded(_op, _ufunc.__name__, _identity, None))
_sum = folded("sum", "add", 0, None)


def _floating(dtype: DType | None) -> DType | None:
    if dtype is not None and not dtype.is_inexact:
        raise Unhandled(f"with the type {dtype}", "use a floating type")
    return dtype


@implements(np.mean, np.ndarray.mean, fill=1)
def mean(
    a: Node, /, axis: Any = None, dtype: DType | None = None, keepdims: bool = False, where: Node | None = None
) -> Any:
    axes, keepdims = axes_of(a, axis), bool(keepdims)
    if where is None:
        return OPS["mean"](a, axes, keepdims=keepdims, dtype=dtype)
    return masked.reduced("mean", a, cast(where, BOOL), axes, keepdims, _floating(dtype))


def _spread(op: str) -> Callable[..., Node]:
    def spread(
        a: Node,
        /,
        axis: Any = None,
        dtype: DType | None = None,
        ddof: Correction = 0,
        keepdims: bool = False,
        correction: Correction = 0,
        where: Node | None = None,
    ) -> Any:
        if a.dtype.is_complex and dtype is not None and not dtype.is_complex:
            raise Unhandled("of complex numbers with a real dtype", "leave dtype out")
        axes, ddof = axes_of(a, axis), float(ddof or correction)
        if where is None:
            return OPS[op](a, axes, keepdims=bool(keepdims), ddof=ddof, dtype=dtype)
        return masked.reduced(op, a, cast(where, BOOL), axes, bool(keepdims), _floating(dtype), ddof)

    return spread


def _along(op: str, a: Node, axis: Any, keepdims: bool) -> Any:
    return OPS[op](a, axes_of(a, axis), keepdims=bool(keepdims))


implements(np.var, np.ndarray.var, fill=1)(_spread("var"))
implements(np.std, np.ndarray.std, fill=1)(_spread("std"))
implements(np.argmax, np.ndarray.argmax)(lambda a, /, axis=None, keepdims=False: _along("argmax", a, axis, keepdims))
implements(np.argmin, np.ndarray.argmin)(lambda a, /, axis=None, keepdims=False: _along("argmin", a, axis, keepdims))


@implements(np.ptp)
def ptp(a: Node, /, axis: Any = None, keepdims: bool = False) -> Any:
    return _along("max", a, axis, keepdims) - _along("min", a, axis, keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Node, /, axis: Any = None, keepdims: bool = False) -> Any:
    return _along("sum", OPS["not_equal"](a, 0), axis, keepdims)


def _no_weight(position: tuple[int, ...], value: Any) -> Exception:
    return ZeroDivisionError("average: the weights sum to zero")


@implements(np.average, fill=1)
def average(
    a: Node,
    /,
    axis: Any = None,
    weights: Weak | None = None,
    returned: bool = False,
    keepdims: bool = False,
    *,
    result_type: DType,
) -> Any:
    axes = axes_of(a, axis)
    if weights is None:
        result = mean(a, axes, keepdims=keepdims)
        scale = cast(as_node(math.prod(a.shape[i] for i in axes)), result_type)
    else:
        if weights.shape != a.shape:
            if axis is None or weights.shape != tuple([a.shape[i] for i in axes]):
                raise ValueError(f"average: weights of shape {weights.shape} do not fit the shape {a.shape}")
            weights = shapes.transpose(weights, sorted(range(len(axes)), key=axes.__getitem__))
            weights = shapes.reshape(weights, tuple([n if i in axes else 1 for i, n in enumerate(a.shape)]))
        weights = cast(weights, result_type)
        scale = _along("sum", weights, axes, keepdims)
        if any(isinstance(node, Input) for node in walk([weights])):
            context.current().checks.append(Check(OPS["equal"](scale, 0), OPS["real"](scale), _no_weight))
        result = _along("sum", weights * cast(a, result_type), axes, keepdims) / scale
    return (result, shapes.broadcast_to(scale, result.shape)) if returned else result


@implements(np.trace, np.ndarray.trace)
def trace(
    a: Node, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DType | None = None, *, result_type: DType
) -> Node:
    return _sum(composites.diagonal(a, int(offset), axis1, axis2), -1, dtype, result_type=result_type)


@implements(np.linalg.trace)
def trace_of_last_axes(x: Node, /, offset: int = 0, dtype: DType | None = None, *, result_type: DType) -> Node:
    return trace(x, offset, -2, -1, dtype, result_type=result_type)


def _inexact(x: Node, result_type: DType) -> Node:
    return x if x.dtype.is_complex else cast(x, result_type)


@implements(np.linalg.vector_norm)
def vector_norm(x: Node, /, axis: Any = None, keepdims: bool = False, ord: Any = 2, *, result_type: DType) -> Any:
    x = _inexact(x, result_type)
    along = functools.partial(_along, axis=axis, keepdims=keepdims)
    if ord is None or ord == 2:
        return along("norm", x)
    if ord == 0:
        return along("sum", OPS["not_equal"](x, 0))
    if ord in (1, math.inf, -math.inf):
        return along({1: "sum", math.inf: "max", -math.inf: "min"}[ord], abs(x))
    return along("sum", abs(x) ** float(ord)) ** (1 / float(ord))


def _by_singular_values(x: Node, ord: Any, axes: tuple[int, ...], keepdims: bool) -> Node:
    from opwright.ops.linalg import Linalg  # a program without factorisations starts sooner without it

    values = Linalg("numpy").svdvals(rearranging.moveaxis(x, axes, (-2, -1)))
    is_empty = not values.shape[-1] and ord == 2
    result: Node = _along("sum" if ord == "nuc" or is_empty else "max" if ord == 2 else "min", values, -1, False)
    return rearranging.expand_dims(result, axes) if keepdims else result


@implements(np.linalg.norm)
def norm(x: Node, /, ord: Any = None, axis: Any = None, keepdims: bool = False, *, result_type: DType) -> Any:
    axes = axes_of(x, axis)
    if ord is None or len(axes) != 2:
        return vector_norm(x, axes, keepdims, ord, result_type=result_type)
    if ord in ("fro", "f"):
        return vector_norm(x, axes, keepdims, result_type=result_type)
    if ord not in (1, -1, math.inf, -math.inf):
        return _by_singular_values(_inexact(x, result_type), ord, axes, keepdims)
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    sums = _along("sum", abs(_inexact(x, result_type)), summed, True)
    result = _along("max" if ord > 0 else "min", sums, compared, True)
    return result if keepdims else rearranging.squeeze(result, axes)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Node, /, keepdims: bool = False, ord: Any = "fro", *, result_type: DType) -> Any:
    return norm(x, ord, (-2, -1), keepdims, result_type=result_type)
