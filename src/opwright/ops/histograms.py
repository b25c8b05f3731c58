"""Counts by bins, and interpolation between points."""

from __future__ import annotations

import math
from typing import Any

from opwright import interop
from opwright.dispatch.entry import builtin, entry
from opwright.dtypes import BOOL, INT32, INT64, UINT8, DType
from opwright.ir import context, shapes, traced
from opwright.ir.context import Check
from opwright.ir.elementwise import as_node, cast, given, refuse_complex, rounded
from opwright.ir.node import OPS, Node
from opwright.ir.refusals import refuse
from opwright.ops import ordering
from opwright.ops.arithmetic import on_parts
from opwright.ops.composites import along, choose, diff, fail_if, flatten
from opwright.ops.creation import concatenate
from opwright.ops.define import Array
from opwright.ops.logic import equal, isfinite, isnan
from opwright.ops.rearranging import expand_dims
from opwright.symbolic.size import assumed

_MOST_COMPARED = 64  # points with which each element is compared; among more, a binary search is quicker


def _at(table: Node, positions: Node) -> Node:
    found: Node = OPS["take"](table, positions, 0, mode="skip")  # They are all in range, so they need no check.
    return found


def _reached(points: Node, x: Node) -> Node:
    """How many of the sorted points are not above each element. For NaN, that is none or all."""
    if assumed(points.size) > _MOST_COMPARED:
        return ordering.searched(points, x, True)
    count: Node = OPS["sum"](expand_dims(x, -1) >= points, -1)
    return count


def _real(op: str, x: Node) -> Node:
    if given(op, x).dtype.is_complex:
        refuse_complex(op, x.dtype)
    return cast(x, x.dtype)


def _widest(dtype: DType) -> DType:
    """At least the library's usual floating type, which is float64 for NumPy."""
    promotion = context.promotion()
    return promotion.pair(promotion.quotient(dtype), promotion.quotient(INT64))


def _tally(op: str, bins: Node, weights: Node | None, length: int) -> Node:
    """The count or the weight in each bin. A bin outside [0, length) is left out."""
    if weights is not None and not shapes.are_equal(weights.shape, bins.shape):
        raise ValueError(f"{op}: x has shape {bins.shape}, but the weights have {weights.shape}; give each element one")
    if weights is None:
        weights = shapes.constant(1, INT64, bins.shape)
    weights = cast(weights, _widest(weights.dtype) if weights.dtype.is_inexact else weights.dtype)
    zeros = shapes.constant(0, weights.dtype.part, shapes.checked_shape(op, length))
    return on_parts(lambda part: OPS["scatter_reduce"](zeros, flatten(bins), flatten(part), mode="skip"), weights)


@entry
def _bincount(x: Node, weights: Node | None, length: Any, is_least: bool) -> Node:
    def negative(position: tuple[int, ...], value: int) -> Exception:
        return ValueError(f"bincount: x[{position[0]}] is {value}, but no element may be negative")

    def beyond(position: tuple[int, ...], value: int) -> Exception:
        return TypeError(
            f"bincount: x[{position[0]}] is {value}, but inside an op the result has exactly minlength={length} bins, "
            "since its shape cannot depend on the data; pass a greater minlength"
        )

    if given("bincount", x).dtype.is_inexact and x.size:
        raise TypeError(f"bincount: x must hold integers, but it is {x.dtype}; convert it with astype")
    if x.ndim != 1:
        raise ValueError(f"bincount: x must have one axis, but its shape is {x.shape}")
    x, length = x if x.dtype.is_integer else cast(x, INT32), shapes.integer("bincount", "the length", length)
    if x.dtype.kind == "signed":
        context.current().checks.append(Check(x < 0, x, negative))
    if is_least and length <= x.dtype.largest:
        context.current().checks.append(Check(x >= length, x, beyond))
    return _tally("bincount", x, None if weights is None else cast(weights, _widest(weights.dtype)), length)


@builtin(2)
def bincount(
    x: Array,
    weights: Array | None = None,
    minlength: int = 0,
    *,
    length: int | None = None,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """How often each integer from 0 up occurs in x, or the sum of its weights.

    With `length` there are that many bins, and greater integers are left out. Inside an op, `minlength` must otherwise
    cover every element.
    """
    if length is not None:
        return _bincount.call((length, False), out, accumulate, x, weights)
    if context.is_tracing() and any(map(traced.is_symbolic, (x, weights))):
        if not minlength:
            refuse("bincount without a number of bins, whose shape depends on the data,", "pass minlength")
        return _bincount.call((minlength, True), out, accumulate, x, weights)
    host = interop.host_of("bincount", [x])
    found = host.describe("bincount", x := host.adopt("bincount", x))
    needed = int(host.to_numpy(OPS["max"](x))) + 1 if math.prod(found.shape) and not found.dtype.is_inexact else 0
    least = shapes.checked_shape("bincount", shapes.integer("bincount", "minlength", minlength))[0]
    return _bincount.call((max(needed, least), False), out, accumulate, x, weights)


class Bins:
    """Equal bins between two limits. As in NumPy, the rounded edges decide where an element belongs."""

    def __init__(self, op: str, x: Node, count: Any, low: Node | None, high: Node | None) -> None:
        self.count = shapes.integer(op, "bins", count)
        if self.count < 1:
            raise ValueError(f"{op}: there must be at least one bin, but bins is {count}")
        if low is None or high is None:
            low, high = (OPS["min"](x), OPS["max"](x)) if x.size else (as_node(0), as_node(1))
        if low.shape or high.shape:
            raise ValueError(f"{op}: range must be two numbers, but they have the shapes {low.shape} and {high.shape}")
        promotion = context.promotion()
        self.dtype = promotion.quotient(promotion.common([x, _real(op, low) if low.dtype.is_complex else low, high]))
        is_weak = low.number is not None and high.number is not None
        precise = _widest(self.dtype) if is_weak else promotion.quotient(promotion.common([low, high])).working
        low, high = (cast(limit, precise) for limit in (low, high))
        fail_if(
            ~(isfinite(cast(high, self.dtype) - cast(low, self.dtype)) & (low <= high)),
            ValueError,
            f"{op}: the range is not finite and in order",
        )
        widening = cast(equal(low, high), precise) / 2
        self.low, self.high = low - widening, high + widening
        self.edges = self._edge(shapes.iota((self.count + 1,), 0))
        fail_if(diff(self.edges) <= 0, ValueError, f"{op}: the range is too narrow for {count} bins of {self.dtype}")

    def _edge(self, position: Node) -> Node:
        inner = cast(position, self.low.dtype) * ((self.high - self.low) / self.count) + self.low
        return rounded(choose(equal(position, self.count), self.high, inner), self.dtype)

    def of(self, x: Node) -> Node:
        """Each element's bin, or -1. The quotient is at most one bin off."""
        x, (low, high) = cast(x, self.dtype), (rounded(limit, self.dtype) for limit in (self.low, self.high))
        is_inside = (x >= low) & (x <= high)
        guess = choose(is_inside, (x - low) / (high - low) * self.count, 0)
        bins = OPS["minimum"](cast(guess, INT32 if self.count < INT32.largest else INT64), self.count - 1)
        bins = bins - (x < self._edge(bins)) + ((x >= self._edge(bins + 1)) & (bins < self.count - 1))
        return choose(is_inside, bins, -1)


def binned(op: str, x: Node, bins: Any, low: Node | None, high: Node | None) -> tuple[Node, Node]:
    """Each element's bin, and the edges. `bins` is their number, or a node of the edges."""
    x = _real(op, cast(x, UINT8) if given(op, x).dtype is BOOL else x)
    if not isinstance(bins, Node):
        equal_bins = Bins(op, x, bins, low, high)
        return equal_bins.of(x), equal_bins.edges
    if _real(op, bins).ndim != 1 or not bins.size:
        raise ValueError(f"{op}: bins must be a number or one row of edges, but its shape is {bins.shape}")
    fail_if(
        along(bins, 0, slice(1, None)) < along(bins, 0, slice(-1)), ValueError, f"{op}: the edges must not decrease"
    )
    return choose(equal(x, along(bins, 0, -1)), bins.size - 2, _reached(bins, x) - 1), +bins


def counted(op: str, bins: Node, weights: Node | None, length: int, sizes: Node | None) -> Node:
    """The histogram in the type of the weights, or with the `sizes` of the bins, its density."""
    weights = cast(weights, UINT8) if weights is not None and weights.dtype is BOOL else weights
    counts = _tally(op, bins, weights, length)
    counts = counts if weights is None else cast(counts, weights.dtype)
    return counts if sizes is None else counts / cast(sizes, _widest(sizes.dtype)) / OPS["sum"](counts)


@entry
def _histogram(x: Node, weights: Any, edges: Any, low: Any, high: Any, count: Any, density: Any) -> tuple[Node, Node]:
    bins, edges = binned("histogram", x, count if edges is None else edges, low, high)
    return counted("histogram", bins, weights, edges.size - 1, diff(edges) if density else None), edges


@builtin(1)
def histogram(
    x: Array,
    bins: int | Array = 10,
    range: tuple[Array, Array] | None = None,
    density: bool = False,
    weights: Array | None = None,
) -> tuple[Array, Array]:
    """(counts, edges) of all the elements, as in NumPy. `bins` is the edges, or the number of equal bins in the range.

    An element that moves stays in its bin, as far as the gradient is concerned.
    """
    if isinstance(bins, str):
        raise TypeError(f"histogram: with bins={bins!r}, the shape would depend on the data; pass a number of bins")
    if range is not None and (not hasattr(range, "__len__") or len(range) != 2):
        raise ValueError(f"histogram: range must be (low, high), but it is {range!r}")
    edges, count = (bins, None) if isinstance(bins, list | tuple) or getattr(bins, "ndim", 0) > 0 else (None, bins)
    low, high = (None, None) if range is None else range
    found: tuple[Array, Array] = _histogram.call((count, density), None, False, x, weights, edges, low, high)
    return found


def _periodic(x: Node, xp: Node, fp: Node, period: Node) -> tuple[Node, Node, Node]:
    """Within one period, with one more point beyond each end."""
    fail_if(equal(period, 0), ValueError, "interp: the period must not be 0")
    period = abs(cast(period, x.dtype))
    order = ordering.sorted_positions(xp % period, 0)
    xp, fp = _at(xp % period, order), _at(fp, order)
    (x_first, x_last), (f_first, f_last) = ([along(v, 0, end) for end in (slice(1), slice(-1, None))] for v in (xp, fp))
    return x % period, concatenate([x_last - period, xp, x_first + period]), concatenate([f_last, fp, f_first])


def _between(x: Node, xp: Node, fp: Node) -> Node:
    """The line through the neighbouring points. Beside an infinite value, it is taken from the side that has one."""
    point = OPS["maximum"](_reached(xp, x) - 1, 0)
    first = OPS["minimum"](point, xp.size - 2)
    (x0, x1), (f0, f1) = ([_at(table, i) for i in (first, first + 1)] for table in (xp, fp))
    is_last, slope = point > first, (f1 - f0) / choose(x1 > x0, x1 - x0, 1)
    near_x, near_f = choose(is_last, x1, x0), choose(is_last, f1, f0)
    line, backwards = slope * (x - near_x) + near_f, slope * (x - x1) + f1
    rescued = choose(equal(x, near_x) | (equal(f0, f1) & ~isnan(x)), near_f, backwards)
    return choose(isnan(line), rescued, line)


@entry
def _interp(x: Node, xp: Node, fp: Node, left: Node | None, right: Node | None, period: Node | None) -> Node:
    if given("interp", xp).ndim != 1 or not xp.size or not shapes.are_equal(given("interp", fp).shape, xp.shape):
        raise ValueError(
            f"interp: xp and fp must be rows of one length, but their shapes are {xp.shape} and {fp.shape}"
        )
    if any(each is not None and each.shape for each in (left, right, period)):
        raise ValueError("interp: left, right and period must each be one number")
    dtype = _widest(context.promotion().common([_real("interp", x), _real("interp", xp), fp]))
    x, xp, fp = cast(x, dtype.part), cast(xp, dtype.part), cast(fp, dtype)
    if period is not None:
        (x, xp, fp), left, right = _periodic(x, xp, fp, period), None, None
    left, right = (along(fp, 0, i) if end is None else cast(end, dtype) for i, end in ((0, left), (-1, right)))
    inside = on_parts(lambda part: _between(x, xp, part), fp) if xp.size > 1 else along(fp, 0, 0)
    return choose(x < along(xp, 0, 0), left, choose(x > along(xp, 0, -1), right, inside))


@builtin(3)
def interp(
    x: Array,
    xp: Array,
    fp: Array,
    left: Array | None = None,
    right: Array | None = None,
    period: Array | None = None,
    *,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The broken line through the points (xp, fp) at x, as in NumPy. Without a period, xp must not decrease."""
    return _interp.call((), out, accumulate, x, xp, fp, left, right, period)
