"""A view: a slice, a transpose, a broadcast, a diagonal, sliding windows or a gather."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from opwright.dtypes import BOOL, INT32, INT64
from opwright.ir import affine, kinds, shapes
from opwright.ir.affine import Affine
from opwright.ir.cotangents import Cotangent, Totals, gathered, moved
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Evaluator, Node, Pick, Point, Shape, Tangents
from opwright.ir.sizes import Span, large_axes
from opwright.maths.scalar import Value, greater, select

if TYPE_CHECKING:
    from opwright.ir.batching import Batch

_MOST_PIECES = 16  # that a view looks through, so that many views of a long stack take linear time
_GATHER_COST = 4
_MOST_SLICES = 27  # whose gradients are added as shifted pieces; a longer window's is one scatter


class View(Node):
    """Elements of `source`, with a pick for each of its axes. Each indirect pick takes the next of `indices`.

    An index array that is a scalar plus multiples of iotas may be out of range, or -1, only in a call that fails.
    Without the scalar, and in range, it makes a window: `x[i * stride + k]` is read in place, as a slice is.
    """

    __slots__ = ("picks",)
    kind = "view"

    def __init__(self, shape: Shape, args: tuple[Node, ...], picks: tuple[Pick, ...]) -> None:
        Node.__init__(self, shape, args[0].dtype, args)
        self.picks = picks

    @property
    def source(self) -> Node:
        return self.args[0]

    @property
    def indices(self) -> tuple[Node, ...]:
        return self.args[1:]

    @property
    def is_gather(self) -> bool:
        """Whether it has to compute where it reads."""
        return len(self.args) > 1 and affine.known_places(self) is None

    @property
    def is_window(self) -> bool:
        return len(self.args) > 1 and not self.is_gather

    @property
    def label(self) -> Hashable:
        return self.picks

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return View(self.shape, args, self.picks)

    def faults(self) -> Iterator[str]:
        return pick_faults(self.picks, self.source.shape, self.shape, self.indices)

    def simplified(self) -> Node:
        source, shape = self.source, self.shape
        if not source.size:
            return shapes.zeros_like(self)  # no index can be in range
        if len(self.args) > 1 or (type(source) is View and source.is_window):
            return self._simplified_window()
        picks: Sequence[Pick] = self.picks
        while True:
            if type(source) is View and not source.indices:
                picks, source = [_composed(pick, picks) for pick in source.picks], source.source
            if type(source) is not kinds.Scatter:
                break
            joined, (source, picks) = source, _from_one_piece(source, picks, shape)
            if source is joined:
                break
        if type(source) is kinds.Constant:
            return shapes.constant(source.value, self.dtype, shape)
        picks = plain_picks(picks, shape)
        if picks == tuple([_plain(Pick(0, axis), shape) for axis in range(self.ndim)]) and source.shape == shape:
            return source
        return self if source is self.source and picks == self.picks else View(shape, (source,), picks)

    def _simplified_window(self) -> Node:
        """Windows and slices of one another are one view, which has direct picks where it can."""
        source, places = self.source, affine.known_places(self, is_final=True)
        if places is None:
            return self
        if type(source) is View and (inner := affine.known_places(source, is_final=True)) is not None:
            source, places = source.source, [affine.composed(place, places) for place in inner]
        if type(source) is kinds.Constant:
            return shapes.constant(source.value, self.dtype, self.shape)
        sliding = sum(len(place.axes) > 1 for place in places)
        if sliding and sliding == len(self.indices) and source is self.source:
            return self
        view = affine.viewed(source, places, self.shape)
        return view if sliding else view.simplified()

    def tangent(self, tangents: Tangents) -> Node | None:
        return None if tangents[0] is None else self.with_args((tangents[0], *self.indices))

    def transpose(self, ct: Cotangent, totals: Totals) -> None:
        """Another view, a comparison with the indices, or failing those a scatter."""
        source, indices, picks = self.source, self.indices, self.picks
        if not source.size:  # there is no element to scatter to
            totals.add(source, moved(ct, lambda x: shapes.view(x, [Pick()] * x.ndim, source.shape)))
            return
        if indices and self.size and (slices := self._slices()):
            for part, own in slices:
                part.transpose(moved(ct, functools.partial(shapes.view, picks=own, shape=part.shape)), totals)
            return
        if not indices:
            used = {pick.axis for pick in picks}
            repeated = [axis for axis, n in enumerate(self.shape) if axis not in used and n != 1]
            ct = moved(ct, lambda x: gathered(x, repeated))
        if (inverse := inverse_picks(picks, source.shape, ct.value.shape)) is not None:
            totals.add(source, moved(ct, lambda x: shapes.view(x, inverse, source.shape)))
            return
        # Many comparisons would cost more than scatters do, unless those need an array that is too large.
        # One row, or anything if the total is stored anyway, is added in place, which is far less than a pass over it.
        is_one_row = all(index.size == 1 for index in indices)
        is_in_place = source in totals and (is_one_row or type(totals[source].value) is kinds.Scatter)
        is_worthwhile = (indices and source not in totals.compared and not is_in_place) or totals.is_enlarged(source)
        if is_worthwhile and ct.value.shape == self.shape and (share := by_comparison(self, ct)):
            totals.compared.add(source)
            totals.add(source, share)
            return
        # Adding into the total so far keeps a loop over the rows of one array linear in its length.
        earlier = totals.get(source)
        base = earlier or Cotangent(shapes.zeros_like(source), shapes.constant(False, BOOL))
        if indices or not ct.value.size:
            value = shapes.scatter(base.value, ct.value, picks, "sum", indices)
        else:
            value = totals.with_piece(source, ct.value, picks)
        mask = None
        if ct.mask is not None and base.mask is not None and ct.value.shape and not (ct.mask.shape or base.mask.shape):
            mask = base.mask | ct.mask
        elif ct.mask is not None and base.mask is not None:
            masks = shapes.broadcast_to(base.mask, source.shape), shapes.broadcast_to(ct.mask, ct.value.shape)
            mask = shapes.scatter(*masks, picks, "max", indices)
        totals[source] = Cotangent(value, mask)

    def _slices(self) -> list[tuple[Node, list[Pick]]]:
        """A short window as one direct view for each tap, each with the picks that read it from the whole."""
        places = affine.known_places(self) or []
        taps = sorted({a for place in places for a in sorted(place.axes, key=self.shape.__getitem__)[:-1]})
        if not taps or math.prod([self.shape[axis] for axis in taps]) > _MOST_SLICES:
            return []
        shape, found = shapes.reduced_shape(self.shape, [self.ndim + axis for axis in taps]), []
        for position in itertools.product(*[range(self.shape[axis]) for axis in taps]):
            fixed = dict(zip(taps, position, strict=True))
            own = [Affine(fixed[a]) if a in fixed else Affine(0, {}, {a: 1}) for a in range(-self.ndim, 0)]
            part = affine.viewed(self.source, [affine.composed(place, own) for place in places], shape)
            found.append((part, affine.route(own, shape)[0]))
        return found

    def batched(self, batch: Batch) -> Node:
        source, picks = self.source, batched_picks(self.picks)
        picks = [Pick(0, 0), *picks] if batch.varies(source) else picks
        indices = [batch.aligned(index, self.ndim) for index in self.indices]
        return shapes.view(batch.aligned(source, source.ndim), picks, (batch.size, *self.shape), indices)

    def cost(self) -> int:
        return sum(map(self._cost_of, self.indices)) if self.is_gather else 0

    def _cost_of(self, index: Node) -> int:
        return 1 if index.size < self.size else _GATHER_COST  # a whole row is a load

    def spans(self, known: Mapping[Node, Iterable[Span]]) -> Iterable[Span]:
        if self.indices and (places := affine.known_places(self)) is not None:
            # Windows have more elements than their source only if they are both many and long.
            for span in known[self.source]:
                yield from map(frozenset, itertools.product(*[places[a].axes for a in span if places[a].axes]))
            return
        for span in known[self.source]:
            picks = [self.picks[axis] for axis in span]
            yield frozenset([pick.axis - self.ndim for pick in picks if pick.axis is not None])
        for index in self.indices:
            yield from known[index]

    def lowered(self, at: Evaluator, point: Point) -> Sequence[Value]:
        if not self.indices:
            return [at.value(self.source, at.picked(self.picks, point, ()))]
        extents = [extent for pick, extent in zip(self.picks, self.source.shape, strict=True) if pick.indirect]
        places, given = [], []
        for index, extent in zip(self.indices, extents, strict=True):
            if (window := at.window(index, extent, point)) is None:
                given.append(at.value(index, point))
                at.cost += self._cost_of(index)
            places.append(greater(given[-1], 0) if window is None else window)
        value = at.value(self.source, at.picked(self.picks, point, places))
        return [select(functools.reduce(Value.__and__, [index >= 0 for index in given]), value, 0) if given else value]


def pick_faults(picks: Sequence[Pick], source: Shape, shape: Shape, indices: Sequence[Node]) -> Iterator[str]:
    """What is wrong with reading an array of `shape` from one of the shape `source`."""
    if len(picks) != len(source) or sum(pick.indirect for pick in picks) != len(indices):
        yield "it needs a pick for each axis, and an index array for each indirect pick"
    elif any(index.dtype is not INT64 or not shapes.broadcasts(index.shape, shape) for index in indices):
        yield "an index array must be of int64, and broadcast to the elements that it picks"
    elif any(pick.axis is not None and not 0 <= pick.axis < len(shape) for pick in picks):
        yield "a pick follows an axis that does not exist"
    elif math.prod(shape):
        spans = [(*pick.span(shape), extent) for pick, extent in zip(picks, source, strict=True) if not pick.indirect]
        if any(low < 0 or high >= extent for low, high, extent in spans):
            yield "a pick is out of range"


def batched_picks(picks: Sequence[Pick]) -> list[Pick]:
    """The same picks, after a new first axis."""
    return [pick if pick.axis is None else pick._replace(axis=pick.axis + 1) for pick in picks]


def _plain(pick: Pick, shape: Shape) -> Pick:
    """One spelling for all direct picks that read the same."""
    is_plain = pick.step == 1 if pick.axis is None else shape[pick.axis] != 1
    return pick if is_plain else Pick(pick.offset)


def plain_picks(picks: Sequence[Pick], shape: Shape) -> tuple[Pick, ...]:
    return tuple([_plain(pick, shape) for pick in picks])


def _composed(inner: Pick, outer: Sequence[Pick]) -> Pick:
    if inner.axis is None:
        return inner
    pick = outer[inner.axis]
    return Pick(inner.offset + inner.step * pick.offset, pick.axis, inner.step * pick.step)


def picks_within(picks: Sequence[Pick], shape: Shape, places: Sequence[Pick], piece: Shape) -> list[Pick] | None:
    """How a view reads a piece that is put at `places` of its source, if it lies within that. All picks are direct."""
    found = [Pick()] * len(piece)
    axes = [place.axis for place in places if place.axis is not None and piece[place.axis] != 1]
    if len(set(axes)) < len(axes) or len(axes) < sum([n != 1 for n in piece]):
        return None
    for pick, place in zip(plain_picks(picks, shape), plain_picks(places, piece), strict=True):
        (low, high), (least, greatest) = pick.span(shape), place.span(piece)
        if low < least or high > greatest:
            return None
        if place.axis is not None:
            offset, step = pick.offset - place.offset, place.step if pick.axis is None else pick.step
            if place.step != 1 and (offset % place.step or step % place.step):
                return None
            found[place.axis] = Pick(offset // place.step, pick.axis, step // place.step)
    return found


def _are_apart(picks: Sequence[Pick], shape: Shape, places: Sequence[Pick], piece: Shape) -> bool:
    spans = [(*pick.span(shape), *place.span(piece)) for pick, place in zip(picks, places, strict=True)]
    return any(high < least or low > greatest for low, high, least, greatest in spans)


def _from_one_piece(source: Node, picks: Sequence[Pick], shape: Shape) -> tuple[Node, Sequence[Pick]]:
    """A view of arrays that were joined, or of writes, reads the one piece that it lies in, if there is one."""
    joined, has_set = source, False
    for _ in range(_MOST_PIECES):
        if not isinstance(joined, kinds.Scatter) or joined.combine not in ("place", "set") or joined.indices:
            break
        base, piece = joined.args
        has_set |= joined.combine == "set"
        if (found := picks_within(picks, shape, joined.picks, piece.shape)) is not None:
            is_cheap = type(piece) is kinds.Constant or not large_axes(piece.shape)  # see `compiler/overwritten.py`
            return (piece, found) if not has_set or (is_cheap and piece.dtype is source.dtype) else (source, picks)
        if not _are_apart(picks, shape, joined.picks, piece.shape):
            break
        joined = base
    # Reading any other array as it was before a write could keep that write from being done in place.
    return (joined if has_set and type(joined) is kinds.Constant else source), picks


def inverse_picks(picks: Sequence[Pick], source: Shape, shape: Shape) -> list[Pick] | None:
    """The picks that undo a view, if it reads every element once."""
    inverse = [Pick()] * len(shape)
    for axis, (pick, extent) in enumerate(zip(picks, source, strict=True)):
        if pick.indirect or extent != (1 if pick.axis is None else shape[pick.axis]):
            return None
        if pick.axis is not None and extent > 1:
            if inverse[pick.axis].axis is not None:
                return None
            inverse[pick.axis] = pick._replace(axis=axis)  # the step is 1 or -1
    return inverse


def by_comparison(node: View, ct: Cotangent) -> Cotangent | None:
    """The transpose of a view of one element from each row, as elementwise work that fuses with what follows."""
    source, indices, picks = node.source, node.indices, node.picks
    rows: dict[int | None, int] = {}  # for an axis of the view, the first axis of the source that it runs along
    for axis, pick in enumerate(picks):
        if pick.axis is not None and node.shape[pick.axis] != 1:
            if pick != Pick(0, pick.axis) or node.shape[pick.axis] != source.shape[axis]:
                return None
            rows.setdefault(pick.axis, axis)
    shape = tuple(n if axis in rows.values() else 1 for axis, n in enumerate(source.shape))
    if not rows or node.size != math.prod(shape) or any(n > INT32.largest for n in source.shape):
        return None

    def by_row(x: Node) -> Node:
        whole = shapes.broadcast_to(x, node.shape)
        return shapes.view(whole, [Pick(0, rows.get(axis)) for axis in range(node.ndim)], shape)

    hit, given = None, iter(indices)
    for axis, pick in enumerate(picks):
        if pick.indirect:
            wanted = by_row(cast(next(given), INT32))
        elif shape[axis] == source.shape[axis]:
            continue
        elif pick.axis in rows:  # a diagonal
            wanted = shapes.iota(source.shape, rows[pick.axis], INT32)
        else:
            wanted = shapes.constant(pick.offset, INT32)
        found = OPS["equal"](shapes.iota(source.shape, axis, INT32), wanted)
        hit = found if hit is None else hit & found
    if hit is None:
        return None
    return Cotangent(OPS["where"](hit, by_row(ct.value), 0), None if ct.mask is None else hit & by_row(ct.mask))
