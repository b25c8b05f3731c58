"""The greatest element and the mean of each window."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from opwright.dispatch.entry import builtin, entry
from opwright.dtypes import BOOL, INT32, INT64
from opwright.ir import context, shapes
from opwright.ir.elementwise import cast, given
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Rule
from opwright.ir.node import Node, Pick, Shape, Tangents
from opwright.ops import reducers
from opwright.ops.arithmetic import maximum, minimum, where
from opwright.ops.define import Array
from opwright.ops.logic import equal, isnan
from opwright.ops.reduction import total
from opwright.ops.windows import PerAxis, Phase, Slide, overlap_added, per_axis, windows


def _last_axes(x: Node, slides: Sequence[Slide]) -> tuple[int, ...]:
    return tuple(range(x.ndim - len(slides), x.ndim))


def _for_each_tap(y: Node, slides: Sequence[Slide]) -> Node:
    return shapes.reshape(y, (*y.shape, *[1] * len(slides)))


def _totals(terms: Node, slides: Sequence[Slide]) -> Node:
    axes = _last_axes(terms, slides)
    return cast(shapes.without_axes(total(terms, axes), axes), terms.dtype)


def _tap_numbers(slides: Sequence[Slide]) -> Node:
    """They count the taps of a window by rows."""
    taps = tuple([slide.taps for slide in slides])
    count = math.prod(taps)
    return shapes.reshape(shapes.iota((count,), 0, INT32 if count <= INT32.largest else INT64), taps)


def _pooled(x: Node, slides: Sequence[Slide], *winners: Node) -> Node:
    """The sum of each window, or given its winner, that tap alone. This and `_spread` are each other's transposes."""
    terms = windows(x, slides)
    for winner in winners:
        terms = where(equal(_for_each_tap(winner, slides), _tap_numbers(slides)), terms, shapes.constant(0, x.dtype))
    rule = Rule(
        lambda y, tangents: None if tangents[0] is None else _pooled(tangents[0], slides, *y.saved),
        lambda y, cotangent: [_spread(cotangent, slides, *y.saved)],
        only_moves=True,
    )
    return Derived(_totals(terms, slides), [x], rule, winners)


def _spread(y: Node, slides: Sequence[Slide], *winners: Node) -> Node:
    """For each element, the sum of y over the windows that hold it, or given their winners, over those that it won."""

    def of_phase(phase: Phase) -> Node:
        terms = phase.of_windows(y)
        for winner in winners:
            has_won = equal(phase.of_windows(winner), phase.of_taps(_tap_numbers(slides)))
            terms = where(has_won, terms, shapes.constant(0, y.dtype))
        return _totals(terms, slides)

    rule = Rule(
        lambda x, tangents: None if tangents[0] is None else _spread(tangents[0], slides, *x.saved),
        lambda x, cotangent: [_pooled(cotangent, slides, *x.saved)],
        only_moves=True,
    )
    return Derived(overlap_added(y.shape[: -len(slides)], y.dtype, slides, of_phase), [y], rule, winners)


def _starts(slides: Sequence[Slide], axis: int) -> Node:
    """Where each window begins along one axis. It is negative in the padding."""
    shape = tuple([slide.windows for slide in slides])
    starts: Node = shapes.iota(shape, axis) * slides[axis].stride - slides[axis].before
    return starts


def _winners(x: Node, greatest: Node, slides: Sequence[Slide]) -> Node:
    """The number of the tap that each window takes: as in PyTorch, the last NaN, or else the first greatest element."""
    seen, numbers = windows(x, slides, x.dtype.ends[0]), _tap_numbers(slides)
    keys = where(equal(seen, _for_each_tap(greatest, slides)), numbers, numbers.dtype.largest)
    keys = where(isnan(seen), ~numbers, keys) if x.dtype.is_float else keys
    axes = _last_axes(keys, slides)
    least = shapes.without_axes(reducers.MIN(axes, keys)[0], axes)
    found: Node = maximum(least, ~least)
    if not any(slide.before for slide in slides):
        return found
    # The padding ties with a window whose elements are all -inf, and the first that is not padding must win.
    first = shapes.constant(0, INT64)
    for axis, slide in enumerate(slides):
        first = first * slide.taps + maximum(-(_starts(slides, axis) // slide.dilation), 0)
    inside: Node = maximum(found, cast(first, found.dtype))
    return inside


def greatest(x: Node, slides: Sequence[Slide]) -> Node:
    """The greatest element of each window."""
    seen = windows(x, slides, x.dtype.ends[0])
    if x.dtype is BOOL:
        return _totals(seen, slides)

    def tangent(y: Derived, tangents: Tangents) -> Node | None:
        return None if tangents[0] is None else _pooled(tangents[0], slides, _winners(y.operands[0], y, slides))

    rule = Rule(tangent, lambda y, ct: [_spread(ct, slides, _winners(y.operands[0], y, slides))], only_moves=True)
    axes = _last_axes(seen, slides)
    return Derived(cast(shapes.without_axes(reducers.MAX(axes, seen)[0], axes), x.dtype), [x], rule)


def _winning_places(x: Node, result: Node, slides: Sequence[Slide]) -> list[Node]:
    """Along each axis, the position in x of the element that a window takes."""
    rest, places = cast(_winners(x, result, slides), INT64), list[Node]()
    for axis, slide in reversed(list(enumerate(slides))):
        rest, tap = rest // slide.taps, rest % slide.taps
        places.insert(0, _starts(slides, axis) + tap * slide.dilation)
    return places


def _by_rows(places: Sequence[Node], extents: Shape) -> Node:
    flat = places[0]
    for place, extent in zip(places[1:], extents[1:], strict=True):
        flat = flat * extent + place
    return flat


def greatest_with_positions(x: Node, slides: Sequence[Slide]) -> tuple[Node, Node]:
    """The positions count by rows over the axes along which the windows slide."""
    result = greatest(x, slides)
    return result, _by_rows(_winning_places(x, result, slides), x.shape[-len(slides) :])


def pool_slides(op: str, x: Node, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any) -> list[Slide]:
    """An option with an item for each axis says how many there are. Otherwise x is (batch, channels, *sizes)."""
    listed = [len(shapes.integers(op, "kernel_size", kernel))] if hasattr(kernel, "__len__") else []
    listed += [len(option) for option in (stride, padding, dilation) if isinstance(option, tuple | list)]
    dims = max(listed, default=max(given(op, x).ndim - 2, 1))
    if not 1 <= dims <= given(op, x).ndim or 0 in x.shape[-dims:]:
        raise ValueError(
            f"{op}: windows of size {kernel!r} need {dims} last axes with elements, not the shape {x.shape}"
        )
    taps = per_axis(op, "kernel_size", kernel, dims, 1)
    strides = taps if stride is None else per_axis(op, "stride", stride, dims, 1)
    options = taps, strides, per_axis(op, "dilation", dilation, dims, 1), per_axis(op, "padding", padding, dims, 0)
    slides = []
    for extent, *rest in zip(x.shape[-dims:], *options, strict=True):
        slide = Slide(extent, 0, *rest)
        if 2 * slide.before > slide.taps:
            raise ValueError(f"{op}: padding is {padding!r}, but it may be at most half of the kernel_size {kernel!r}")
        room = extent + 2 * slide.before - slide.reach
        count = (room + (slide.stride - 1 if ceil_mode else 0)) // slide.stride + 1
        if ceil_mode and (count - 1) * slide.stride >= extent + slide.before:  # it would begin beyond the end
            count -= 1
        if count < 1:
            raise ValueError(f"{op}: a window of size {kernel!r} does not fit the shape {x.shape} and its padding")
        slides.append(slide._replace(windows=count))
    return slides


@entry
def _max_pool(x: Node, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any) -> Node:
    slides = pool_slides("max_pool", x, kernel_size, stride, padding, dilation, ceil_mode)
    if x.dtype.is_complex:
        raise TypeError(f"max_pool: x is {x.dtype}, which has no order; take its real, imag or abs first")
    return greatest(x, slides)


@builtin(1)
def max_pool(
    x: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    *,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The greatest element of each window of x (batch, channels, *sizes), with PyTorch's options and gradient."""
    return _max_pool.call((kernel_size, stride, padding, dilation, ceil_mode), out, accumulate, x)


def _counts(slides: Sequence[Slide], counts_padding: bool) -> Any:
    """The elements of each window. What `ceil_mode` adds beyond the padding never counts."""
    counts: list[Any] = []
    for axis, slide in enumerate(slides):
        margin = slide.before if counts_padding else 0
        if slide.before <= margin and slide.after <= margin:
            counts.append(slide.taps)
        else:
            starts = _starts(slides, axis)
            counts.append(minimum(starts + slide.taps, slide.extent + margin) - maximum(starts, -margin))
    return functools.reduce(operator.mul, counts)


def _means(x: Node, slides: Sequence[Slide], counts: Any) -> Node:
    dtype = context.promotion().quotient(x.dtype)
    divisors = cast(counts, dtype.working.part) if isinstance(counts, Node) else counts
    return cast(_pooled(cast(x, dtype.working), slides) / divisors, dtype)


@entry
def _avg_pool(x: Node, kernel_size: Any, stride: Any, padding: Any, ceil_mode: Any, counts: Any, divisor: Any) -> Node:
    slides = pool_slides("avg_pool", x, kernel_size, stride, padding, 1, ceil_mode)
    if divisor is not None and not shapes.integer("avg_pool", "divisor_override", divisor):
        raise ValueError("avg_pool: divisor_override is 0; give another integer, or None")
    return _means(x, slides, _counts(slides, counts) if divisor is None else divisor)


@builtin(1)
def avg_pool(
    x: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The mean of each window of x (batch, channels, *sizes), with PyTorch's options."""
    attributes = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return _avg_pool.call(attributes, out, accumulate, x)


def _bounds(extent: int, count: int, window: Node) -> tuple[Node, Node]:
    """Where one of `count` windows that share out an axis begins and ends."""
    return window * extent // count, ((window + 1) * extent + (count - 1)) // count


def _evened(x: Node, counts: Sequence[int], repeats_last: bool) -> tuple[Node, list[Slide]]:
    """Where the windows differ in length, they are set side by side and filled up with 0 or with their last element."""
    slides = []
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        extent = x.shape[axis]
        taps = extent // count
        if extent % count:
            taps += 1 if count % (extent % count) == 0 else 2
            shape = (*x.shape[:axis], count * taps, *x.shape[axis + 1 :])
            position = shapes.iota(shape, axis)
            start, end = _bounds(extent, count, position // taps)
            index = start + position % taps
            index = where(index < end, index, end - 1 if repeats_last else -1)
            x = shapes.view(
                x, [Pick(indirect=True) if i == axis else Pick(0, i) for i in range(x.ndim)], shape, [index]
            )
        slides.append(Slide(count * taps, count, taps, taps))
    return x, slides


def adaptive_means(x: Node, counts: Sequence[int]) -> Node:
    """PyTorch's adaptive pooling, which cuts each of the last axes into so many windows."""
    evened, slides = _evened(x, counts, repeats_last=False)
    lengths: list[Any] = []
    for axis, (extent, slide) in enumerate(zip(x.shape[-len(counts) :], slides, strict=True)):
        start, end = _bounds(extent, slide.windows, shapes.iota(tuple(counts), axis))
        lengths.append(end - start if extent % slide.windows else slide.taps)
    return _means(evened, slides, functools.reduce(operator.mul, lengths))


def adaptive_greatest(x: Node, counts: Sequence[int]) -> tuple[Node, Node]:
    """As `greatest_with_positions`, for the windows of `adaptive_means`."""
    evened, slides = _evened(x, counts, repeats_last=True)
    result, extents, places = greatest(evened, slides), x.shape[-len(counts) :], []
    for axis, place in enumerate(_winning_places(evened, result, slides)):
        start, end = _bounds(extents[axis], counts[axis], shapes.iota(tuple(counts), axis))
        places.append(minimum(start + place - _starts(slides, axis), end - 1))
    return result, _by_rows(places, extents)
