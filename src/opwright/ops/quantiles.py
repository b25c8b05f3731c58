"""Medians and quantiles, with the definitions that NumPy has. Each is read from the sorted rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from opwright.dispatch.entry import builtin, entry
from opwright.dtypes import FLOAT64, INT64, DType
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.elementwise import cast, given
from opwright.ir.node import Node, Pick
from opwright.ops.arithmetic import floor, maximum, minimum, where
from opwright.ops.define import Array
from opwright.ops.logic import equal, isnan
from opwright.ops.moments import mean
from opwright.ops.ordering import comparable, sorted_elements
from opwright.ops.reduction import Axes, AxisArgument, count, filled, quotient_type, total

Place = Callable[[Node, Node], Node]  # From the count and q, it gives a position that may lie between two elements.


def _linear(n: Node, q: Node) -> Any:
    return (n - 1) * q


def _plotted(alpha: float, beta: float, n: Node, q: Node) -> Any:
    return n * q + (alpha + q * (1 - alpha - beta)) - 1


def _ceil(x: Node) -> Any:
    return -floor(-x)


def _nearest_even(x: Node) -> Any:
    low = floor(x)
    return low + cast((x - low > 0.5) | (equal(x - low, 0.5) & equal(low % 2, 1)), x.dtype)


def _closest_observation(n: Node, q: Node) -> Any:
    x = n * q - 1 - 0.5
    return where(equal(x % 2, 1), x, floor(x) + 1)


def _averaged(n: Node, q: Node) -> Any:
    x = n * q - 1
    return where(equal(floor(x), x), x + 0.5, floor(x) + 1)


# Hyndman and Fan (1996) number the first nine. Those of the first table give an element, and the others interpolate.
PICKING: dict[str, Place] = {
    "inverted_cdf": lambda n, q: _ceil(n * q - 1),
    "closest_observation": _closest_observation,
    "lower": lambda n, q: floor(_linear(n, q)),
    "higher": lambda n, q: _ceil(_linear(n, q)),
    "nearest": lambda n, q: _nearest_even(_linear(n, q)),
}
_INTERPOLATING: dict[str, Place] = {
    "averaged_inverted_cdf": _averaged,
    "interpolated_inverted_cdf": functools.partial(_plotted, 0, 1),
    "hazen": functools.partial(_plotted, 0.5, 0.5),
    "weibull": functools.partial(_plotted, 0, 0),
    "linear": _linear,
    "median_unbiased": functools.partial(_plotted, 1 / 3, 1 / 3),
    "normal_unbiased": functools.partial(_plotted, 3 / 8, 3 / 8),
    "midpoint": lambda n, q: 0.5 * (floor(_linear(n, q)) + _ceil(_linear(n, q))),
}


def sorted_rows(x: Node, axes: Axes) -> Node:
    """With the axes merged into a last one."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = shapes.reshape(shapes.transpose(x, [*kept, *sorted(axes)]), (*[x.shape[i] for i in kept], count(x, axes)))
    return sorted_elements(rows, len(kept))


def _part(rows: Node, start: int, length: int) -> Node:
    picks = [*[Pick(0, axis) for axis in range(rows.ndim - 1)], Pick(start, rows.ndim - 1)]
    return shapes.view(rows, picks, (*rows.shape[:-1], length))


def _unless_nan(rows: Node, found: Node) -> Node:
    """A NaN is sorted to the end of its row."""
    last = _part(rows, rows.shape[-1] - 1, 1)
    return where(isnan(last), last, found) if rows.dtype.is_float else found


def _numbers_in(rows: Node) -> Node:
    return total(cast(~isnan(rows), INT64), (rows.ndim - 1,))


def _as_reduced(found: Node, x: Node, axes: Axes, keepdims: Any, leading: tuple[int, ...] = ()) -> Node:
    shape = shapes.reduced_shape(x.shape, axes) if keepdims else [n for i, n in enumerate(x.shape) if i not in axes]
    return shapes.reshape(found, (*leading, *shape))


def median_of(x: Node, axes: Axes, keepdims: Any, skips_nan: bool = False) -> Node:
    x, length = comparable("median", x), count(x, axes)
    dtype = quotient_type(x.dtype)
    if not x.size:
        return _as_reduced(filled(cast(x, dtype), axes, math.nan), x, axes, keepdims)
    rows = sorted_rows(x, axes)
    if skips_nan and x.dtype.is_float:
        n, last = _numbers_in(rows), rows.ndim - 1
        ends = shapes.iota((*rows.shape[:-1], 2), last)
        middle = mean(shapes.taken_along(rows, maximum(n - 1 + ends, 0) // 2, last), -1, keepdims=True)
    else:
        middle = _unless_nan(rows, mean(_part(rows, (length - 1) // 2, 1 if length % 2 else 2), -1, keepdims=True))
    return _as_reduced(cast(middle, dtype), x, axes, keepdims)


def _between(low: Node, high: Node, share: Node) -> Node:
    """From the nearer end, which keeps it monotonic and exact at both."""
    gap = high - low
    found: Node = where(share < 0.5, low + gap * share, high - gap * (1 - share))
    return found


def _out_of_range(position: tuple[int, ...], value: float) -> Exception:
    return ValueError(f"quantile: q{list(position) if position else ''} is {value}, but it must be from 0 to 1")


def quantiles_of(
    x: Node,
    q: Node,
    axes: Axes,
    keepdims: Any,
    method: Any,
    dtype: DType,
    skips_nan: bool = False,
    as_torch: bool = False,
) -> Node:
    """The axes of q come first. An interpolation is done in `dtype`, and the positions are found in the type of q.

    At a whole position NumPy still interpolates towards the next element, while PyTorch reads no other.
    """
    if not isinstance(method, str) or method not in (places := PICKING | _INTERPOLATING):
        raise ValueError(f"quantile: method is {method!r}; it must be one of {', '.join(PICKING | _INTERPOLATING)}")
    x, q = comparable("quantile", x), comparable("quantile", q)
    q = cast(q, q.dtype.working if q.dtype.is_float else FLOAT64)
    context.current().checks.append(Check(~((q >= 0) & (q <= 1)), q, _out_of_range))
    if not x.size or not q.size:
        nothing = _as_reduced(filled(cast(x, dtype), axes, math.nan), x, axes, keepdims)
        return shapes.broadcast_to(nothing, (*q.shape, *nothing.shape))
    rows = sorted_rows(x, axes)
    last, skips_nan = rows.ndim - 1, skips_nan and x.dtype.is_float
    n = _numbers_in(rows) if skips_nan else shapes.constant(rows.shape[-1], INT64)
    place = places[method](cast(n, q.dtype), shapes.reshape(q, (*[1] * last, q.size)))
    below = cast(floor(place), INT64)

    def element(position: Node) -> Node:
        return cast(shapes.taken_along(rows, maximum(minimum(position, n - 1), 0), last), dtype)

    found = element(below)
    if method not in PICKING:
        above = cast(_ceil(place), INT64) if as_torch else minimum(below, n) + 1
        found = _between(found, element(above), cast(place - floor(place), dtype))
    found = found if skips_nan else cast(_unless_nan(rows, found), dtype)
    return _as_reduced(shapes.transpose(found, [last, *range(last)]), x, axes, keepdims, q.shape)


@entry
def _median(x: Node, axis: Any, keepdims: Any) -> Node:
    return median_of(x, shapes.checked_axes("median", axis, given("median", x).ndim), keepdims)


@entry
def _quantile(x: Node, q: Node, axis: Any, keepdims: Any, method: Any) -> Node:
    axes = shapes.checked_axes("quantile", axis, given("quantile", x).ndim)
    is_picked = isinstance(method, str) and method in PICKING and x.size
    return quantiles_of(x, q, axes, keepdims, method, x.dtype if is_picked else quotient_type(x.dtype))


@builtin(1)
def median(
    x: Array, axis: AxisArgument = None, *, keepdims: bool = False, out: Array | None = None, accumulate: bool = False
) -> Array:
    """The middle element, or the mean of the two in the middle. It is NaN if any element is, or if there is none."""
    call = _median.call
    return call((axis, keepdims), out, accumulate, x)


@builtin(2)
def quantile(
    x: Array,
    q: Array,
    axis: AxisArgument = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The value below which each share q of the elements lies, by any of NumPy's methods. The axes of q come first."""
    call = _quantile.call
    return call((axis, keepdims, method), out, accumulate, x, q)
