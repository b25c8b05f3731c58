"""Reductions that leave NaN out. An element that is NaN gets the gradient 0."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, SupportsFloat

from opwright.dispatch.entry import Entry, builtin
from opwright.dtypes import INT32, INT64
from opwright.ir import shapes
from opwright.ir.differentiate import stop_gradient
from opwright.ir.elementwise import cast, given
from opwright.ir.node import OPS, Node
from opwright.ops.arithmetic import on_parts
from opwright.ops.composites import choose, fail_if
from opwright.ops.define import Array, like
from opwright.ops.logic import isnan
from opwright.ops.reduction import (
    NAN_REDUCTIONS,
    Axes,
    AxisArgument,
    count,
    quotient_type,
    real_quotient_type,
    reduce,
    reduction,
    total,
    total_type,
)


def without_nans(x: Node, instead: Any) -> Node:
    return choose(isnan(x), instead, x) if x.dtype.is_inexact else x


def _along(op: str, x: Node, axes: Axes, **options: Any) -> Node:
    result: Node = OPS[op](x, axes, keepdims=True, **options)
    return result


def _count(x: Node, axes: Axes) -> Node:
    """Of the elements that are not NaN, in the type of x. Narrow integers count exactly, and fill the lanes."""
    counter = INT32 if count(x, axes) <= INT32.largest else INT64
    return cast(total(cast(~isnan(x), counter), axes), x.dtype.part)


def _mean(x: Node, axes: Axes, values: Node | None = None) -> Node:
    """Of x or of other values, where x is not NaN."""
    present = _count(x, axes)
    return on_parts(lambda part: part / present, total(choose(isnan(x), 0, x if values is None else values), axes))


def _spread_of(op: str, x: Node, axes: Axes, ddof: float) -> Node:
    """With the mean in place of each NaN, `var` and `std` keep their accuracy and their derivatives.

    The mean is taken off first. What is left has a tiny mean, whose own rounding adds nothing to the spread.
    """
    freedom, is_nan, gaps = _count(x, axes) - ddof, isnan(x), x - stop_gradient(_mean(x, axes))
    scale = count(x, axes) / OPS["maximum"](freedom, 0)
    spread = _along(op, choose(is_nan, _mean(x, axes, gaps), gaps), axes)
    return choose(freedom > 0, spread * (scale if op == "var" else OPS["sqrt"](scale)), math.nan)


@reduction(total_type)
def nansum(x: Node, axes: Axes) -> Node:
    """`sum`, with NaN as 0."""
    return total(without_nans(x, 0), axes)


@reduction(total_type)
def nanprod(x: Node, axes: Axes) -> Node:
    """`prod`, with NaN as 1."""
    return _along("prod", without_nans(x, 1), axes)


@reduction(quotient_type)
def nanmean(x: Node, axes: Axes) -> Node:
    """The mean of the elements that are not NaN, or NaN if there is none."""
    return _mean(x, axes)


def _extreme(op: str, x: Node, axes: Axes) -> Node:
    found = _along(op, without_nans(x, -math.inf if op == "max" else math.inf), axes)
    return choose(_count(x, axes) > 0, found, math.nan) if x.dtype.is_inexact else found


@reduction(lambda dtype: dtype)
def nanmax(x: Node, axes: Axes) -> Node:
    """The greatest element that is not NaN, or NaN if there is none."""
    return _extreme("max", x, axes)


@reduction(lambda dtype: dtype)
def nanmin(x: Node, axes: Axes) -> Node:
    """The least element that is not NaN, or NaN if there is none."""
    return _extreme("min", x, axes)


def _position(op: str, instead: float) -> Entry:
    def function(x: Node, axis: Any, keepdims: Any) -> Any:
        axes = shapes.checked_axes(f"nan{op}", axis, given(f"nan{op}", x).ndim)
        found = OPS[op](without_nans(x, instead), axes, keepdims=keepdims)
        if x.dtype.is_inexact:
            fail_if(OPS["all"](isnan(x), axes), ValueError, f"nan{op}: all the elements along the axes {axes} are NaN")
        return found

    return Entry(f"nan{op}", function)


_nanargmax, _nanargmin = _position("argmax", -math.inf), _position("argmin", math.inf)


@builtin(1)
def nanargmax(
    x: Array, axis: AxisArgument = None, *, keepdims: bool = False, out: Array | None = None, accumulate: bool = False
) -> Array:
    """`argmax`, with NaN as -inf. It is an error if all the elements are NaN."""
    return _nanargmax.call((axis, keepdims), out, accumulate, x)


@builtin(1)
def nanargmin(
    x: Array, axis: AxisArgument = None, *, keepdims: bool = False, out: Array | None = None, accumulate: bool = False
) -> Array:
    """`argmin`, with NaN as inf. It is an error if all the elements are NaN."""
    return _nanargmin.call((axis, keepdims), out, accumulate, x)


def _spread(op: str, description: str) -> Callable[..., Array]:
    name = f"nan{op}"
    NAN_REDUCTIONS[name] = real_quotient_type

    def function(x: Node, axis: Any, keepdims: Any, ddof: Any, dtype: Any) -> Any:
        def body(x: Node, axes: Axes) -> Node:
            return _spread_of(op, x, axes, float(ddof))

        if not isinstance(ddof, SupportsFloat):
            raise TypeError(f"{name}: ddof must be a real number, but it is {ddof!r}")
        if not given(name, x).dtype.is_inexact:
            return OPS[op](x, axis, keepdims=keepdims, ddof=ddof, dtype=dtype)
        return reduce(name, body, x, axis, keepdims, dtype)

    entry = Entry(name, function)

    def spread(
        x: Array,
        axis: AxisArgument = None,
        *,
        keepdims: bool = False,
        ddof: float = 0,
        dtype: Any = None,
        out: Array | None = None,
        accumulate: bool = False,
    ) -> Array:
        return entry.call((axis, keepdims, ddof, dtype), out, accumulate, x)

    spread.__name__, spread.__doc__ = name, description
    public: Callable[..., Array] = builtin(1)(like(spread, spread))
    return public


nanvar = _spread("var", "`var` of the elements that are not NaN, or NaN if there are no more of them than `ddof`.")
nanstd = _spread("std", "The square root of `nanvar`.")
