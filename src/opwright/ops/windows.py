"""Windows that slide along the last axes of an array, and the way back from them to its elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from opwright.dispatch.entry import builtin, entry
from opwright.dtypes import DType
from opwright.ir import shapes
from opwright.ir.affine import Affine, viewed
from opwright.ir.elementwise import cast, given
from opwright.ir.node import Node, Pick, Shape
from opwright.ops.creation import bordered
from opwright.ops.define import Array
from opwright.symbolic.size import maximum, pinned

PerAxis: TypeAlias = int | Sequence[int]


class Slide(NamedTuple):
    """Along an axis of `extent`, tap k of window i reads the element `i * stride + k * dilation - before`."""

    extent: int
    windows: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def reach(self) -> int:
        """The elements from a window's first to its last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """How far the last window goes beyond the end. It is negative if it stops short."""
        return (self.windows - 1) * self.stride + self.reach - self.before - self.extent


class _Grid(NamedTuple):
    """The positions `start + i * steps[0] + j * steps[1]` along one axis, for i and j below `counts`."""

    start: int
    counts: tuple[int, int]
    steps: tuple[int, int]


def _on_grids(x: Node, grids: Sequence[_Grid]) -> Node:
    """The leading axes of x, then the first axis of each grid, and then the second of each."""
    dims = len(grids)
    leading = x.shape[: x.ndim - dims]
    shape = (*leading, *[grid.counts[0] for grid in grids], *[grid.counts[1] for grid in grids])
    places = [Affine(0, {}, {axis - len(shape): 1}) for axis in range(len(leading))]
    for axis, (start, _, steps) in enumerate(grids, -dims):
        places.append(Affine(start, {}, {axis - dims: steps[0], axis: steps[1]}))
    return viewed(x, places, shape)


def _extended(x: Node, widths: Sequence[tuple[int, int]], fill: float) -> Node:
    """With a border along its last axes. A negative width adds nothing."""
    widths = [(maximum(before, 0), maximum(after, 0)) for before, after in widths]
    if not any(before or after for before, after in widths):
        return x
    return bordered(x, [(0, 0)] * (x.ndim - len(widths)) + widths, shapes.constant(fill, x.dtype))


def windows(x: Node, slides: Sequence[Slide], fill: float = 0) -> Node:
    """An array of (*leading axes, *windows, *taps), which has `fill` where a tap is outside x."""
    padded = _extended(x, [(slide.before, slide.after) for slide in slides], fill)
    grids = [_Grid(maximum(-s.before, 0), (s.windows, s.taps), (s.stride, s.dilation)) for s in slides]
    return _on_grids(padded, grids)


class _Run(NamedTuple):
    """Some neighbouring remainders by the stride, whose elements are each read by equally many windows.

    The element `q * stride + first + r` is read by tap (r, t) of `taps` in window (q, t) of `windows`, for each t.
    """

    first: int
    windows: _Grid
    taps: _Grid


def _runs(slide: Slide) -> list[_Run]:
    """One for each remainder that some tap reads."""
    extent, _, taps, stride, dilation, before = slide
    common = math.gcd(stride, dilation)
    period, shift, runs = stride // common, dilation // common, []
    for tap in range(min(period, pinned(taps))):
        ahead, first = divmod(tap * dilation - before, stride)
        if first < extent:
            count = (taps - tap + period - 1) // period
            read = _Grid(-ahead - (count - 1) * shift, ((extent - first + stride - 1) // stride, count), (1, shift))
            runs.append(_Run(first, read, _Grid(tap + (count - 1) * period, (1, count), (1, -period))))
    return sorted(runs, key=lambda run: run.first)


def _joined(runs: Sequence[_Run], slide: Slide) -> list[_Run]:
    """Fewer runs, which all go on to the end of the last stride. A long stride would otherwise make many sums."""
    joined: list[_Run] = []
    for first, read, taps in runs:
        read = read._replace(counts=(-(-slide.extent // slide.stride), read.counts[1]))
        last = joined[-1] if joined else None
        width = last.taps.counts[0] if last else 0
        if last and (first - width, read, taps.start - width) == (last.first, last.windows, last.taps.start):
            joined[-1] = last._replace(taps=last.taps._replace(counts=(width + 1, taps.counts[1])))
        else:
            joined.append(_Run(first, read, taps))
    return joined


class Phase(NamedTuple):
    """The elements that have some remainders by the strides. Its arrays run over (*quotients, *remainders, *terms).

    Each element has one term for each window that may read it, so no term is spent on the gaps of a stride.
    """

    runs: Sequence[_Run]
    borders: Sequence[tuple[int, int]]  # that all phases together need round an array of windows

    def of_windows(self, y: Node) -> Node:
        """For an array whose last axes run over the windows, its element for each term, or 0 if there is none."""
        pairs = zip(self.runs, self.borders, strict=True)
        grids = [run.windows._replace(start=run.windows.start + before) for run, (before, _) in pairs]
        found, dims = _on_grids(_extended(y, self.borders, 0), grids), len(grids)
        return shapes.reshape(found, (*found.shape[:-dims], *[1] * dims, *found.shape[-dims:]))

    def of_taps(self, w: Node) -> Node:
        """For an array whose last axes run over the taps, its element for each term."""
        found, dims = _on_grids(w, [run.taps for run in self.runs]), len(self.runs)
        return shapes.reshape(found, (*found.shape[: -2 * dims], *[1] * dims, *found.shape[-2 * dims :]))


def _borders(runs: Sequence[_Run], slide: Slide) -> tuple[int, int]:
    before = after = 0
    for _, (start, counts, steps), _ in runs:
        last = start + counts[0] - 1 + (counts[1] - 1) * steps[1]
        before, after = maximum(before, -start), maximum(after, last + 1 - slide.windows)
    return before, after


def overlap_added(leading: Shape, dtype: DType, slides: Sequence[Slide], summed: Callable[[Phase], Node]) -> Node:
    """The transpose of `windows`, as sums that each element gathers for itself.

    `summed` gives an array that broadcasts to (*leading, *quotients, *remainders) for each phase.
    """
    dims, every_run, blocked = len(slides), [], []
    wanted = (*leading, *[slide.extent for slide in slides])
    # The stride of a single window is free, and with this one each element has a single term.
    slides = [slide._replace(stride=slide.reach) if slide.windows == 1 else slide for slide in slides]
    for slide in slides:
        runs = _runs(slide)
        joined = _joined(runs, slide)
        blocked.append(len(joined) < len(runs))
        every_run.append(joined if blocked[-1] else runs)
    if 0 in wanted or not all(every_run):
        return shapes.constant(0, dtype, wanted)
    # An axis that has runs of several remainders is first put together as (quotient, remainder).
    parts = [(-(-s.extent // s.stride), s.stride) if b else (s.extent,) for s, b in zip(slides, blocked, strict=True)]
    shape = (*leading, *itertools.chain(*parts))
    borders = [_borders(runs, slide) for runs, slide in zip(every_run, slides, strict=True)]
    placed = []
    for phase in itertools.product(*every_run):
        picks = [Pick(0, axis) for axis in range(len(leading))]
        for axis, (run, slide, is_blocked) in enumerate(zip(phase, slides, blocked, strict=True), len(leading)):
            picks += (
                [Pick(0, axis), Pick(run.first, axis + dims)] if is_blocked else [Pick(run.first, axis, slide.stride)]
            )
        piece = (*leading, *[run.windows.counts[0] for run in phase], *[run.taps.counts[0] for run in phase])
        placed.append((shapes.broadcast_to(summed(Phase(phase, borders)), piece), picks))
    whole = shapes.reshape(_put_together(shape, placed), (*leading, *map(math.prod, parts)))
    return shapes.view(whole, [Pick(0, axis) for axis in range(len(wanted))], wanted)


def _put_together(shape: tuple[int, ...], placed: Sequence[tuple[Node, Sequence[Pick]]]) -> Node:
    """Pieces that do not overlap, with zeros between them."""
    dtype, is_covered = placed[0][0].dtype, sum(piece.size for piece, _ in placed) == math.prod(shape)
    if is_covered and len(placed) == 1:
        ((piece, picks),) = placed
        order = [pick.axis for pick in picks]
        return shapes.view(piece, [Pick(0, order.index(i) if i in order else None) for i in range(piece.ndim)], shape)
    whole = shapes.blank(shape, dtype) if is_covered else shapes.constant(0, dtype, shape)
    for piece, picks in placed:
        whole = shapes.scatter(whole, piece, picks, "place")
    return whole


def per_axis(op: str, name: str, values: Any, dims: int, least: int) -> tuple[int, ...]:
    """An option that is one integer for all the axes along which windows slide, or one for each."""
    found = shapes.integers(op, name, values)
    if len(found) not in (1, dims) or any(n < least for n in found):
        raise ValueError(
            f"{op}: {name} is {values!r}; give one integer from {least} up, or one for each of {dims} axes"
        )
    return found * dims if len(found) == 1 else found


def sliding(x: Node, axes: Sequence[int], lengths: Sequence[int], step: int = 1) -> Node:
    """Each of the axes runs over the starts of windows that fit it, and a new last axis along each window."""
    shape, rank = [*x.shape, *lengths], x.ndim + len(axes)
    places = [Affine(0, {}, {axis - rank: step if axis in axes else 1}) for axis in range(x.ndim)]
    for own, (axis, length) in enumerate(zip(axes, lengths, strict=True), -len(axes)):
        if not 0 <= length <= shape[axis]:
            raise ValueError(
                f"sliding_window_view: a window of {length} does not fit axis {axis} of the shape {x.shape}"
            )
        shape[axis] = (shape[axis] - length) // step + 1
        places[axis] = places[axis].plus(Affine(0, {}, {own: 1}))
    return viewed(x, places, shapes.checked_shape("sliding_window_view", shape))


def window_view(x: Node, window_shape: Any, axis: Any) -> Node:
    """With NumPy's arguments, which may name an axis twice."""
    op = "sliding_window_view"
    lengths = shapes.integers(op, "window_shape", window_shape)
    named = range(x.ndim) if axis is None else shapes.integers(op, "axis", axis)
    if len(named) != len(lengths):
        raise ValueError(f"{op}: window_shape is {window_shape!r}; give one length for each of the axes {(*named,)}")
    return sliding(x, [shapes.checked_axis(op, each, x.ndim) for each in named], lengths)


@entry
def _sliding_window_view(x: Node, window_shape: Any, axis: Any) -> Node:
    return window_view(cast(given("sliding_window_view", x), x.dtype), window_shape, axis)


@builtin(1)
def sliding_window_view(
    x: Array, window_shape: PerAxis, axis: PerAxis | None = None, *, out: Array | None = None, accumulate: bool = False
) -> Array:
    """Every window of this shape, along new last axes, as in NumPy. Inside an op they are read in place."""
    return _sliding_window_view.call((window_shape, axis), out, accumulate, x)
