"""NumPy's cumulative functions, sorts, searches and quantiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.dtypes import BOOL, FLOAT64, DType
from opwright.frontend.numpy.binding import Weak, implements
from opwright.frontend.numpy.operands import Unhandled, converted
from opwright.ir import context, shapes
from opwright.ir.accumulator import Accumulator
from opwright.ir.context import Check
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node
from opwright.ops import accumulators, composites, cumulative, ordering, quantiles, rearranging
from opwright.ops.arithmetic import where
from opwright.ops.cumulative import Along
from opwright.ops.logic import isnan


def _with_an_axis(x: Node) -> Node:
    return x if x.ndim else composites.flatten(x)


def _running(op: Callable[..., Any], a: Node, axis: Any, result_type: DType) -> Any:
    """Sums and products take the type themselves, and accumulate in the more precise one."""
    is_typed = a.dtype.is_inexact and result_type.is_inexact and a.dtype.is_complex <= result_type.is_complex
    return op(_with_an_axis(a if is_typed else converted(a, result_type)), axis, dtype=result_type)


def _accumulate(array, axis=0, dtype=None, out=None):  # type: ignore[no-untyped-def]
    """The signature of `ufunc.accumulate`."""


def _enter_running(op: Callable[..., Any], identity: int, ufunc: np.ufunc, standard: str) -> None:
    def plain(a: Node, /, axis: Any = None, dtype: DType | None = None, *, result_type: DType) -> Any:
        return _running(op, a, axis, result_type)

    def without_nan(a: Node, /, axis: Any = None, dtype: DType | None = None, *, result_type: DType) -> Any:
        return _running(op, where(isnan(a), identity, a) if a.dtype.is_inexact else a, axis, result_type)

    def accumulate(a: Node, /, axis: Any = 0, dtype: DType | None = None, *, result_type: DType) -> Any:
        return _running(op, a, _only_axis(a, axis), result_type)

    def with_initial(
        x: Node, /, axis: Any = None, dtype: DType | None = None, include_initial: bool = False, *, result_type: DType
    ) -> Any:
        found = _running(op, x, axis, result_type)
        return cumulative.with_initial(found, axis or 0, identity) if include_initial else found

    name = op.__name__
    implements(getattr(np, name), getattr(np.ndarray, name))(plain)
    implements(getattr(np, f"nan{name}"))(without_nan)
    implements(ufunc.accumulate, like=_accumulate)(accumulate)
    if hasattr(np, standard):  # It is there from NumPy 2.1 on.
        implements(getattr(np, standard))(with_initial)


def _only_axis(x: Node, axis: Any) -> int:
    (found,) = shapes.checked_axes("accumulate", axis, x.ndim)
    return found


def _accumulated(function: Callable[[Node, int], Any]) -> Callable[..., Node]:
    def accumulate(a: Node, /, axis: Any = 0, dtype: DType | None = None, *, result_type: DType) -> Any:
        return function(converted(a, result_type), _only_axis(a, axis)) if a.size else a

    return accumulate


def _bitwise(accumulator: Accumulator, x: Node, axis: int) -> Node:
    return Along(axis)(accumulator, x)[0]


def _passing_nan(op: Callable[..., Any], least: float, x: Node, axis: int) -> Any:
    """A result is NaN only if all the elements so far are."""
    if not x.dtype.is_float:
        return op(x, axis)
    return where(cumulative.cummin(isnan(x), axis), x, op(where(isnan(x), least, x), axis))


def _differences(x: Node, axis: int) -> Any:
    return cumulative.cumsum(where(shapes.iota(x.shape, axis) > 0, -x, x), axis)


_enter_running(cumulative.cumsum, 0, np.add, "cumulative_sum")
_enter_running(cumulative.cumprod, 1, np.multiply, "cumulative_prod")
_ACCUMULATED: dict[np.ufunc, Callable[[Node, int], Any]] = {
    np.maximum: cumulative.cummax,
    np.minimum: cumulative.cummin,
    np.fmax: functools.partial(_passing_nan, cumulative.cummax, -math.inf),
    np.fmin: functools.partial(_passing_nan, cumulative.cummin, math.inf),
    np.logaddexp: cumulative.logcumsumexp,
    np.subtract: _differences,
    **dict.fromkeys((np.logical_and, np.bitwise_and), functools.partial(_bitwise, accumulators.AND)),
    **dict.fromkeys((np.logical_or, np.bitwise_or), functools.partial(_bitwise, accumulators.OR)),
    **dict.fromkeys((np.logical_xor, np.bitwise_xor), functools.partial(_bitwise, accumulators.XOR)),
}
for _ufunc, _function in _ACCUMULATED.items():
    implements(_ufunc.accumulate, like=_accumulate)(_accumulated(_function))


@implements(np.sort, order="K")
def sort(a: Node, /, axis: Any = -1, kind: Any = None, stable: Any = None) -> Any:
    return ordering.sort(a, axis)


@implements(np.argsort, np.ndarray.argsort, order="C")
def argsort(a: Node, /, axis: Any = -1, kind: Any = None, stable: Any = None) -> Any:
    """NumPy leaves the order of equal elements open unless it is asked for a stable sort. Ours always is one."""
    return ordering.argsort(_with_an_axis(a), axis)


@implements(np.lexsort, like=lambda keys, axis=-1: None, order="C")
def lexsort(keys: list[Node], /, axis: Any = -1) -> Node:
    if not all(shapes.are_equal(key.shape, keys[0].shape) for key in keys) or not keys[0].ndim:
        raise ValueError("lexsort: the keys need one shape, with at least one axis")
    at = shapes.checked_axis("lexsort", axis, keys[0].ndim)
    order: Node = ordering.argsort(keys[0], at)
    for key in keys[1:]:
        order = shapes.taken_along(order, ordering.argsort(shapes.taken_along(key, order, at), at), at)
    return order


@implements(np.searchsorted, np.ndarray.searchsorted)
def searchsorted(a: Node, v: Node, /, side: Any = "left", sorter: Node | None = None) -> Any:
    return ordering.searchsorted(a, v, side, sorter)


def _not_monotonic(position: tuple[int, ...], value: Any) -> Exception:
    return ValueError("digitize: bins must be monotonically increasing or decreasing")


@implements(np.digitize)
def digitize(x: Node, bins: Node, /, right: bool = False) -> Any:
    if bins.size < 2:
        return ordering.searched(bins, x, not right)
    first, earlier, later = (composites.along(bins, 0, key) for key in (0, slice(-1), slice(1, None)))
    falls = ~(first <= OPS["take"](later, OPS["argmax"](OPS["not_equal"](later, first)), mode="skip"))
    bad = OPS["any"](where(falls, earlier < later, earlier > later))
    context.current().checks.append(Check(bad, first, _not_monotonic))
    found = ordering.searched(where(falls, rearranging.flip(bins), bins), x, not right)
    return where(falls, bins.size - found, found)


def _median(skips_nan: bool) -> Callable[..., Node]:
    def median(a: Node, /, axis: Any = None, overwrite_input: bool = False, keepdims: bool = False) -> Node:
        return quantiles.median_of(a, shapes.checked_axes("median", axis, a.ndim), keepdims, skips_nan)

    return median


def _quantile(whole: int, skips_nan: bool) -> Callable[..., Node]:
    def quantile(
        a: Node,
        q: Weak,
        /,
        axis: Any = None,
        overwrite_input: bool = False,
        method: Any = "linear",
        keepdims: bool = False,
        *,
        result_type: DType,
    ) -> Node:
        if not a.size or q.dtype.is_half or q.dtype is BOOL:
            raise Unhandled("of an empty array" if not a.size else f"with a q of {q.dtype}", "call it outside")
        is_whole = whole == 1 and q.dtype.is_integer and method == "linear"  # NumPy then interpolates nothing.
        shares = cast(q, q.dtype if q.dtype.is_float else FLOAT64) / whole
        axes = shapes.checked_axes("quantile", axis, a.ndim)
        return quantiles.quantiles_of(
            a, shares, axes, keepdims, "lower" if is_whole else method, result_type, skips_nan
        )

    return quantile


for _prefix in "", "nan":
    implements(getattr(np, f"{_prefix}median"))(_median(bool(_prefix)))
    implements(getattr(np, f"{_prefix}quantile"))(_quantile(1, bool(_prefix)))
    implements(getattr(np, f"{_prefix}percentile"))(_quantile(100, bool(_prefix)))
