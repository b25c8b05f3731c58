"""Integer nodes as sums of multiples, which shows where an index goes without computing it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opwright.dtypes import INT64
from opwright.ir import context, kinds, shapes
from opwright.ir.elementwise import is_cast
from opwright.ir.node import Node, Pick, Shape

_DEEPEST = 10  # operations that are looked through, so that a long chain of sums costs no more than a short one


class Affine(NamedTuple):
    """`constant`, plus a multiple of each of some scalar nodes, plus a multiple of the position along some axes."""

    constant: int
    terms: Mapping[Node, int] = {}
    axes: Mapping[int, int] = {}  # counted from the end, as broadcasting does, so the last is -1

    @property
    def is_constant(self) -> bool:
        return not self.terms and not self.axes

    def plus(self, other: Affine, factor: int = 1) -> Affine:
        terms, axes = dict(self.terms), dict(self.axes)
        for node, n in other.terms.items():
            terms[node] = terms.get(node, 0) + factor * n
        for axis, n in other.axes.items():
            axes[axis] = axes.get(axis, 0) + factor * n
        constant = self.constant + factor * other.constant
        return Affine(constant, {k: n for k, n in terms.items() if n}, {k: n for k, n in axes.items() if n})

    def without(self, term: Node) -> Affine:
        return self._replace(terms={node: n for node, n in self.terms.items() if node is not term})

    def span(self, shape: Shape) -> tuple[int, int]:
        """Its least and its greatest value in an array of that shape, if its terms are 0."""
        ends = [n * (shape[axis] - 1) for axis, n in self.axes.items()]
        return self.constant + sum([min(end, 0) for end in ends]), self.constant + sum([max(end, 0) for end in ends])

    def node(self, shape: Shape = ()) -> Node:
        """Its values, in a shape that broadcasts to `shape`."""
        parts = [*self.terms.items(), *[(shapes.iota(shape, len(shape) + a), n) for a, n in self.axes.items()]]
        addends = [part if n == 1 else part * n for part, n in parts]
        if self.constant or not addends:
            addends.append(shapes.constant(self.constant, INT64))
        return sum(addends[1:], addends[0])


def _along(pick: Pick, shape: Shape) -> Affine:
    if pick.axis is None or shape[pick.axis] == 1:
        return Affine(pick.offset)
    return Affine(pick.offset, {}, {pick.axis - len(shape): pick.step})


def _of_view(view: kinds.View, source: Affine) -> Affine:
    total = source._replace(axes={})
    for axis, n in source.axes.items():
        total = total.plus(_along(view.picks[axis], view.shape), n)
    return total


def _of_map(node: kinds.Map, args: Sequence[Affine]) -> Affine | None:
    name, first, last = node.record.name, args[0], args[-1]
    if name in ("add", "subtract"):
        return first.plus(last, 1 if name == "add" else -1)
    if name == "negative":
        return Affine(0).plus(first, -1)
    if name == "multiply" and (first.is_constant or last.is_constant):
        return Affine(0).plus(last, first.constant) if first.is_constant else Affine(0).plus(first, last.constant)
    return None if name == "multiply" else first


def affine(node: Node, is_final: bool = False, depth: int = _DEEPEST) -> Affine | None:
    """None unless it is of int64, and has that form. A scalar always has, since it can be a term itself.

    While a step of a loop is traced, `+x` and an alias of x stand for the values of all steps. So `+x` is x only in a
    graph that `is_final`, which has no aliases left.
    """
    if node.dtype is not INT64:
        return None
    found = None
    if type(node) is kinds.Constant and type(node.value) is int:
        found = Affine(node.value)
    elif type(node) is kinds.Iota:
        found = _along(Pick(0, 0), node.shape)
    elif depth and type(node) is kinds.View and not node.indices:
        source = affine(node.source, is_final, depth - 1)
        found = None if source is None else _of_view(node, source)
    elif depth and type(node) is kinds.Map:
        is_plain = is_cast(node) or (is_final and node.record.name == "positive")
        if is_plain or node.record.name in ("add", "subtract", "multiply", "negative"):
            args = [form for arg in node.args if (form := affine(arg, is_final, depth - 1)) is not None]
            found = _of_map(node, args) if len(args) == len(node.args) else None
    return Affine(0, {node: 1}) if found is None and not node.shape else found


def accessed_shape(access: kinds.View | kinds.Scatter) -> Shape:
    """That of the elements that it reads or writes."""
    return access.shape if isinstance(access, kinds.View) else access.updates.shape


def coordinates(access: kinds.View | kinds.Scatter, is_final: bool = False) -> list[Affine | Node]:
    """Where it reads or writes, along each axis of the array. An index that is not affine is given as it is."""
    indices, shape = iter(access.indices), accessed_shape(access)
    return [
        (affine(index := next(indices), is_final) or index) if pick.indirect else _along(pick, shape)
        for pick in access.picks
    ]


def route(places: Sequence[Affine | Node], shape: Shape) -> tuple[list[Pick], list[Node]]:
    """The picks and the indices of an access to elements of that shape. Each pick is direct if it can be."""
    picks, indices = [], []
    for place in places:
        if isinstance(place, Node) or place.terms or len(place.axes) > 1:
            picks.append(Pick(indirect=True))
            indices.append(place if isinstance(place, Node) else place.node(shape))
        else:
            along = [Pick(place.constant, len(shape) + axis, n) for axis, n in place.axes.items()]
            picks.append(along[0] if along else Pick(place.constant))
    return picks, indices


def known_places(access: kinds.View | kinds.Scatter, is_final: bool = False) -> list[Affine] | None:
    """Its coordinates, if each depends on the position alone and is in range."""
    shape, places = accessed_shape(access), []
    for place, extent in zip(coordinates(access, is_final), access.args[0].shape, strict=True):
        if isinstance(place, Node) or place.terms:
            return None
        low, high = place.span(shape)
        if low < 0 or high >= extent:
            return None
        places.append(place)
    return places


def composed(inner: Affine, outer: Sequence[Affine]) -> Affine:
    """`inner`, where the position along each of its axes is given by `outer`."""
    total = inner._replace(axes={})
    for axis, n in inner.axes.items():
        total = total.plus(outer[axis], n)
    return total


def _as_sum_of_views(place: Affine, shape: Shape, extent: int) -> Node:
    """The values of a place that is in range. They take no multiplication, and so are too cheap to be stored."""
    positions, parts = kinds.Iota((extent,), INT64), list[Node]()
    for axis, step in sorted(place.axes.items()):
        start = (0 if parts else place.span(shape)[0]) + (0 if step > 0 else step * (1 - shape[axis]))
        own = tuple([n if i - len(shape) == axis else 1 for i, n in enumerate(shape)])
        parts.append(shapes.view(positions, [Pick(start, len(shape) + axis, step)], own))
    with context.building():
        return sum(parts[1:], parts[0])


def viewed(x: Node, places: Sequence[Affine], shape: Shape) -> Node:
    """The elements of x at places that are in range. It is a window where a place moves along several axes."""
    if 0 in shape:
        return shapes.view(x, [Pick()] * x.ndim, shape)
    picks, indices = [], []
    for place, extent in zip(places, x.shape, strict=True):
        axes = {axis: n for axis, n in place.axes.items() if shape[axis] != 1}
        if len(axes) > 1:
            picks.append(Pick(indirect=True))
            indices.append(_as_sum_of_views(place._replace(axes=axes), shape, extent))
        else:
            picks += route([place._replace(axes=axes)], shape)[0]
    return shapes.view(x, picks, shape, indices)


def folded(scatter: kinds.Scatter) -> Node:
    """With direct picks in place of all its indices, if they are known, in range and distinct. Otherwise itself."""
    shape, places = scatter.updates.shape, known_places(scatter, is_final=True)
    if places is None or any(len(place.axes) > 1 for place in places):
        return scatter
    if len({axis for place in places for axis in place.axes}) < sum([n != 1 for n in shape]):
        return scatter
    return shapes.scatter(scatter.base, scatter.updates, route(places, shape)[0], scatter.combine)
