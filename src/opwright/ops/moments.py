"""The variance and the standard deviation."""

from __future__ import annotations

from typing import Any

from opwright.entry import Entry, builtin
from opwright.graph.node import OPS, Node
from opwright.ops.arithmetic import imag, real, square
from opwright.ops.define import Array
from opwright.ops.reduction import REDUCTIONS, Axes, AxisArgument, count, real_quotient_type, reduce, total


def _variance(x: Node, axes: Axes, ddof: float) -> Node:
    if x.dtype.is_complex:
        both: Node = _variance(real(x), axes, ddof) + _variance(imag(x), axes, ddof)
        return both
    deviations = x - total(x, axes) / count(x, axes)
    variance: Node = total(square(deviations), axes) / max(count(x, axes) - ddof, 0)
    return variance


def _any_var(x: Node, axis: Any, keepdims: Any, ddof: float, dtype: Any) -> Node:
    return reduce("var", lambda x, axes: _variance(x, axes, ddof), x, axis, keepdims, dtype)


def _any_std(x: Node, axis: Any, keepdims: Any, ddof: float, dtype: Any) -> Node:
    return reduce("std", lambda x, axes: OPS["sqrt"](_variance(x, axes, ddof)), x, axis, keepdims, dtype)


REDUCTIONS.update(var=real_quotient_type, std=real_quotient_type)
_var, _std = Entry("var", _any_var), Entry("std", _any_std)


@builtin(1)
def var(
    x: Array,
    axis: AxisArgument = None,
    *,
    keepdims: bool = False,
    ddof: float = 0,
    dtype: Any = None,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The sum of squared deviations from the mean, over the count less `ddof`."""
    call = _var.call
    return call((axis, keepdims, ddof, dtype), out, accumulate, x)


@builtin(1)
def std(
    x: Array,
    axis: AxisArgument = None,
    *,
    keepdims: bool = False,
    ddof: float = 0,
    dtype: Any = None,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The square root of `var`."""
    call = _std.call
    return call((axis, keepdims, ddof, dtype), out, accumulate, x)
