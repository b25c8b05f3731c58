"""The cotangents of a backward pass, with their masks, and how they add up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opwright.dtypes import BOOL
from opwright.ir import kinds, recomputing, shapes, sizes
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node, Pick, Shape, walk

_MOST_WALKS = 8  # from one node; then the whole graph is taken at once, or a long one would take quadratic time


class Cotangent(NamedTuple):
    """Where `mask` is false, no selected side of a `where` leads here, and `value` is exactly 0."""

    value: Node
    mask: Node | None = None  # broadcasts to the shape of `value`


class _Placed(NamedTuple):
    """A total that is so far only pieces which do not overlap, as the gradient of `split` is."""

    total: Node
    zeros: kinds.Constant
    bounds: Sequence[tuple[int, int]]
    elements: int


class Totals(dict[Node, Cotangent]):
    """What a transpose rule is given: the sum of the shares that each node has had so far."""

    def __init__(self, active: set[Node]) -> None:
        self.active = active  # the nodes that need a cotangent
        self.compared: set[Node] = set()  # those that have had a share by way of a comparison with indices
        self._enlarged: dict[Node, bool] = {}
        self._walks = 0
        self._placed: dict[Node, _Placed] = {}

    def is_enlarged(self, node: Node) -> bool:
        if node not in self._enlarged and sizes.rank(node) > 1:
            self._walks += 1
            order = walk([node] if self._walks < _MOST_WALKS else [node, *self.active])
            enlarged = recomputing.choose(order, ()).enlarged
            self._enlarged |= {each: each in enlarged for each in order}
        return self._enlarged.get(node, False)

    def with_piece(self, source: Node, piece: Node, picks: Sequence[Pick]) -> Node:
        """The total plus a piece, which is only stored where the total is known to be 0."""
        bounds, earlier = [pick.span(piece.shape) for pick in picks], self.get(source)
        zeros, elements = kinds.Constant(source.shape, source.dtype, 0), piece.size
        if earlier:
            placed = self._placed.get(source)
            pairs = list(zip(bounds, placed.bounds, strict=True)) if placed else []
            if not placed or placed.total is not earlier.value or all(a <= d and c <= b for (a, b), (c, d) in pairs):
                return shapes.scatter(earlier.value, piece, picks, "sum")
            bounds = [(min(a, c), max(b, d)) for (a, b), (c, d) in pairs]
            zeros, elements = placed.zeros, elements + placed.elements
        total = shapes.scatter(earlier.value if earlier else zeros, piece, picks, "place")
        self._placed[source] = _Placed(total, zeros, bounds, elements)
        if elements == source.size:
            zeros.is_blank = True  # only these pieces refer to it
        return total

    def add(self, node: Node, share: Cotangent) -> None:
        if earlier := self.get(node):
            mask = None if earlier.mask is None or share.mask is None else earlier.mask | share.mask
            share = Cotangent(earlier.value + share.value, mask)
        self[node] = share


def like(tangent: Node, node: Node) -> Node:
    """A tangent or a cotangent in the shape and the type of its node."""
    return shapes.broadcast_to(cast(tangent, node.dtype), node.shape)


def mask_as(ct: Cotangent | None, shape: Shape) -> Node:
    """Its mask in this shape. That of a missing cotangent is false."""
    if ct and ct.mask is not None:
        return shapes.broadcast_to(ct.mask, shape)
    return shapes.constant(bool(ct), BOOL, shape)


def moved(ct: Cotangent, move: Callable[[Node], Node]) -> Cotangent:
    """A mask of rank 0 holds for the whole of an array, wherever its elements go."""
    if ct.mask is None or (ct.value.shape and not ct.mask.shape):
        return Cotangent(move(ct.value), ct.mask)
    return Cotangent(move(ct.value), move(shapes.broadcast_to(ct.mask, ct.value.shape)))


def distinct(mask: Node) -> Node:
    """With an extent of 1 along the axes over which it only repeats itself."""

    def operands(node: Node) -> Sequence[Node]:
        passes_on = type(node) in (kinds.Map, kinds.Reshape) or (type(node) is kinds.View and not node.indices)
        return node.args if passes_on and node.dtype is BOOL and node.size else ()

    varying: dict[Node, set[int]] = {}  # axes, counted from the end
    for node in walk([mask], operands):
        if type(node) is kinds.View and operands(node):
            picks = [node.picks[axis] for axis in varying[node.source]]
            varying[node] = {pick.axis - node.ndim for pick in picks if pick.axis is not None}
        elif type(node) is kinds.Reshape and operands(node):
            (source,), varying[node] = node.args, set()
            for old, new in shapes.reshape_groups(source.shape, node.shape):
                if any(axis - source.ndim in varying[source] for axis in old):
                    varying[node].update([axis - node.ndim for axis in new])
        elif operands(node):
            varying[node] = {axis for arg in node.args for axis in varying[arg]}
        else:
            varying[node] = {axis for axis in range(-node.ndim, 0) if node.shape[axis] != 1}
    kept = [axis - mask.ndim in varying[mask] for axis in range(mask.ndim)]
    shape = tuple([n if is_kept else 1 for n, is_kept in zip(mask.shape, kept, strict=True)])
    return mask if all(kept) else shapes.view(mask, [Pick(0, axis) for axis in range(mask.ndim)], shape)


def gathered(x: Node, axes: Sequence[int]) -> Node:
    """Undo a broadcast along `axes`, of a cotangent or of its mask."""
    total: Node = OPS["any" if x.dtype is BOOL else "sum"](x, tuple(axes), keepdims=True) if axes else x
    return total


def unbroadcast(x: Node, shape: Shape) -> Node:
    padded = (1,) * (x.ndim - len(shape)) + shape
    return shapes.reshape(gathered(x, [i for i, n in enumerate(x.shape) if n != padded[i]]), shape)
