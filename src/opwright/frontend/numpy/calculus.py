"""NumPy's differences, integrals, convolutions and polynomials."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opwright.dtypes import BOOL, FLOAT64, INT64, DType
from opwright.frontend.numpy.binding import Weak, as_array, implements, rewrites
from opwright.frontend.numpy.operands import Unhandled, converted
from opwright.frontend.numpy.rearranging import with_rank
from opwright.ir import context, shapes
from opwright.ir.elementwise import as_node, cast
from opwright.ir.node import OPS, Node
from opwright.ops import rearranging
from opwright.ops.composites import along, choose, diff, flatten
from opwright.ops.creation import concatenate, stack


def _part(x: Node, axis: int, start: int | None, stop: int | None) -> Node:
    return along(x, axis, slice(start, stop))


def _lined_up(row: Node, axis: int, rank: int) -> Node:
    """A row that broadcasts along one axis of an array."""
    return shapes.reshape(row, (row.size, *(1,) * (rank - 1 - axis % rank)))


def _slopes(f: Node, axis: int, spacing: Node, edge_order: int) -> Any:
    """Central differences. `spacing` is one distance, or the coordinates of the points."""
    if f.shape[axis] <= edge_order or spacing.shape not in ((), (f.shape[axis],)):
        raise ValueError(
            f"gradient: axis {axis} needs over {edge_order} points, and a coordinate for each or a spacing"
        )
    before, middle, after = _part(f, axis, None, -2), _part(f, axis, 1, -1), _part(f, axis, 2, None)
    if spacing.shape:
        steps = _lined_up(diff(cast(spacing, context.promotion().quotient(spacing.dtype))), axis, f.ndim)
        h, k = _part(steps, 0, None, -1), _part(steps, 0, 1, None)
        # With equal steps NumPy does not read the middle point, which matters if that is not finite.
        middle = choose(OPS["all"](OPS["equal"](h, k)) & ~OPS["isfinite"](middle), 0, middle)
        inner = -k / (h * (h + k)) * before + (k - h) / (h * k) * middle + h / (k * (h + k)) * after
    else:
        inner = (after - before) / (2.0 * spacing)

    def at_end(sign: int) -> Any:
        """One-sided, from the points and the steps that lie inwards."""
        inwards = [(i, i + 1) if sign > 0 else (-i - 1, -i or None) for i in range(edge_order + 1)]
        points = [_part(f, axis, *ends) for ends in inwards]
        h, k = [_part(steps, 0, *inwards[i]) if spacing.shape else spacing for i in (0, edge_order - 1)]
        if edge_order == 1:
            return sign * (points[1] - points[0]) / h
        h, k = h * 1.0, k * 1.0
        weights = -(2 * h + k) / (h * (h + k)), (h + k) / (h * k), -h / (k * (h + k))
        return sign * (weights[0] * points[0] + weights[1] * points[1] + weights[2] * points[2])

    return concatenate([cast(piece, f.dtype) for piece in (at_end(1), inner, at_end(-1))], axis)


@implements(np.gradient, fill=1, order="K")
def gradient(f: Node, spacings: list[Weak], /, axis: Any = None, edge_order: int = 1, *, result_type: DType) -> Any:
    axes = shapes.checked_axes("gradient", axis, f.ndim)
    if not spacings or (len(spacings) == 1 and not spacings[0].shape):
        spacings = (spacings or [as_node(1.0)]) * len(axes)
    if edge_order not in (1, 2) or f.dtype is BOOL or any(h.dtype is BOOL or h.dtype.is_complex for h in spacings):
        raise ValueError("gradient: edge_order must be 1 or 2, and the values and the spacings numbers")
    return [_slopes(cast(f, result_type), i, h, int(edge_order)) for i, h in zip(axes, spacings, strict=True)]


@implements(np.trapezoid)
def trapezoid(y: Node, /, x: Node | None = None, dx: Weak | None = None, axis: int = -1) -> Any:
    if x is not None:
        dx = _lined_up(diff(x), axis, y.ndim) if x.ndim == 1 else diff(x, 1, axis)
    heights = _part(y, axis, 1, None) + _part(y, axis, None, -1)
    return OPS["sum"]((1.0 if dx is None else dx) * heights / 2.0, axis)


@implements(np.ediff1d)
def ediff1d(ary: Node, /, to_end: Node | None = None, to_begin: Node | None = None) -> Any:
    pieces = [flatten(converted(x, ary.dtype)) for x in (to_begin, diff(flatten(ary)), to_end) if x is not None]
    return concatenate(pieces)


@implements(np.unwrap, fill=1)
def unwrap(
    p: Node, /, discont: Weak | None = None, axis: int = -1, period: Weak | None = None, *, result_type: DType
) -> Any:
    from opwright.ops.cumulative import cumsum  # a program without it starts sooner

    if not result_type.is_float or p.dtype.kind in ("bool", "unsigned") or result_type.is_half:
        raise Unhandled(f"of {p.dtype} with this period", "convert the array to float32 or float64")
    period = cast(as_node(2 * math.pi if period is None else period), result_type)
    half, steps = period / 2, diff(p, 1, axis)
    wrapped = (steps + half) % period - half
    wrapped = choose(OPS["equal"](wrapped, -half) & (steps > 0), half, wrapped)
    jumps = choose(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    later = _part(p, axis, 1, None) + cumsum(jumps, axis)
    return concatenate([cast(x, result_type) for x in (_part(p, axis, None, 1), later)], axis)


def _sliding_dots(a: Node, v: Node, mode: Any) -> Node:
    """The dot products of v with each window of a, which is no shorter. They reach past its ends as the mode says."""
    from opwright.ops.convolution import conv  # a program without it starts sooner

    if a.ndim != 1 or v.ndim != 1 or not v.size or mode not in ("full", "same", "valid"):
        raise ValueError("convolve: it takes two rows that are not empty, and the mode 'full', 'same' or 'valid'")
    reach = {"full": 2 * (v.size - 1), "same": v.size - 1, "valid": 0}[mode]
    widths = reach - reach // 2, reach // 2
    return flatten(conv(shapes.reshape(a, (1, 1, a.size)), shapes.reshape(v, (1, 1, v.size)), padding=[widths]))


@implements(np.convolve)
def convolve(a: Node, v: Node, /, mode: Any = "full", *, result_type: DType) -> Node:
    a, v = (cast(with_rank(x, 1), result_type) for x in ((a, v) if a.size >= v.size else (v, a)))
    return _sliding_dots(a, rearranging.flip(v), mode)


@implements(np.correlate)
def correlate(a: Node, v: Node, /, mode: Any = "valid", *, result_type: DType) -> Node:
    a, v = cast(a, result_type), OPS["conj"](cast(v, result_type))
    return _sliding_dots(a, v, mode) if a.size >= v.size else rearranging.flip(_sliding_dots(v, a, mode))


@implements(np.polyval)
def polyval(p: Node, x: Node, /, *, result_type: DType) -> Node:
    x, y = cast(x, result_type), shapes.constant(0, BOOL, x.shape)
    for position in range(p.shape[0]):
        y = y * x + cast(shapes.row(p, position), result_type)
    return y


@implements(np.vander)
def vander(x: Node, /, N: int | None = None, increasing: bool = False, *, result_type: DType) -> Any:
    x = cast(x, result_type)
    powers = [cast(shapes.constant(1, INT64, x.shape), result_type), x][: x.size if N is None else N]
    while len(powers) < (x.size if N is None else N):
        powers.append(powers[-1] * x)
    return stack(powers if increasing else powers[::-1], 1)


def _row(p: Node) -> Node:
    if p.ndim != 1:
        raise ValueError(f"the coefficients must be one row, but their shape is {p.shape}")
    return p


def _added(sign: str) -> Any:
    def added(a: Node, b: Node, /) -> Any:
        a, b = _row(with_rank(a, 1)), _row(with_rank(b, 1))
        return OPS[sign](*[OPS["pad"](p, (max(a.size, b.size) - p.size, 0)) for p in (a, b)])

    return added


implements(np.polyadd)(_added("add"))
implements(np.polysub)(_added("subtract"))


@implements(np.polyder)
def polyder(p: Node, /, m: int = 1) -> Node:
    for _ in range(int(m)):
        p = _part(_row(p), 0, None, -1)
        p = p * (p.size - shapes.iota(p.shape, 0))
    return p


@implements(np.polyint)
def polyint(p: Node, /, m: int = 1) -> Node:
    for _ in range(int(m)):
        p = OPS["pad"](_row(p) / cast(p.size - shapes.iota(p.shape, 0), FLOAT64), (0, 1))
    return p


@rewrites(np.polyfit)
def polyfit(x: Any, y: Any, deg: Any, rcond: Any = None, w: Any = None) -> Any:
    """Least squares, with each power of x scaled to unit length. It gives no warning of a poor condition."""
    x, y, w = (None if each is None else as_array(each) + 0.0 for each in (x, y, w))
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(y) != len(x) or (w is not None and w.shape != x.shape):
        raise TypeError("polyfit: x must be a row that is not empty, and y and w must have an element for each of its")
    if int(deg) < 0:
        raise ValueError("polyfit: deg must not be negative")
    powers = np.vander(x, int(deg) + 1)
    if w is not None:
        powers, y = powers * w[:, None], (y.T * w).T
    scales = np.sqrt((powers * powers).sum(0))
    rcond = len(x) * float(np.finfo(x.dtype).eps) if rcond is None else rcond
    return (np.linalg.lstsq(powers / scales, y, rcond)[0].T / scales).T
