"""Takes an array that a loop fills slice by slice out of its carries, as in `s[t] = a + b * s[t - 1]`.

Only the few slices that a later step reads are carried. The others are stacked, and written once after the loop.
Otherwise a gradient would save the whole array at each step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from opwright.ir import shapes
from opwright.ir.affine import Affine, accessed_shape, coordinates, route
from opwright.ir.body import Body
from opwright.ir.kinds import Scatter, View
from opwright.ir.node import Node, Pick, Shape

_MOST_SLICES = 32  # that are carried or written; a longer delay leaves the array a carry

Access: TypeAlias = View | Scatter
Places: TypeAlias = Mapping[Access, Sequence[Affine | Node]]


@dataclass
class _Lane:
    """The slices that one line through the array meets. The step at position s calls the slice at s + k its kth."""

    origin: dict[int, Affine]  # the coordinates of slice 0 in step 0, for the axes that a slice lacks
    first: int  # of the slices that are read or written
    written: list[int] = field(default_factory=list)
    carried: dict[int, int] = field(default_factory=dict)  # the key of each slice's carry
    stack: int = 0  # the key of the slice that no later step writes


class Sliding:
    """`strides` has the axes that a slice lacks, with how far a step moves along each."""

    def __init__(self, body: Body, key: int, places: Places, strides: Mapping[int, int]) -> None:
        self._body, self._key, self._places, self._strides = body, key, places, strides
        self._variable, self._initial, self._last = body.carries[key]
        self._kept = [axis for axis in range(self._initial.ndim) if axis not in strides]
        self._shape = tuple([self._initial.shape[axis] for axis in self._kept])
        self._lanes: dict[tuple[int, ...], _Lane] = {}
        self._slices = {access: self._slice_of(access) for access in places}

    def _slice_of(self, access: Access) -> tuple[tuple[int, ...], int]:
        """Its lane, and its slice in that."""
        starts = {
            a: p.without(self._body.position) for a, p in enumerate(self._places[access]) if isinstance(p, Affine)
        }
        k = next(starts[axis].constant // stride for axis, stride in self._strides.items() if stride)
        origin = {axis: starts[axis].plus(Affine(k), -stride) for axis, stride in self._strides.items()}
        name = tuple([place.constant for place in origin.values()])
        lane = self._lanes.setdefault(name, _Lane(origin, k))
        lane.first = min(lane.first, k)
        if isinstance(access, Scatter):
            lane.written.append(k)
        return name, k

    @property
    def size(self) -> int:
        return sum([max(lane.written) + 1 - lane.first for lane in self._lanes.values() if lane.written])

    def _route(self, lane: _Lane, step: Affine, shape: Shape) -> tuple[list[Pick], list[Node]]:
        """To the slices at `step`, from an array whose last axes are a slice's."""
        places = {axis: lane.origin[axis].plus(step, stride) for axis, stride in self._strides.items()}
        places |= {axis: Affine(0, {}, {i - len(self._kept): 1}) for i, axis in enumerate(self._kept)}
        return route([places[axis] for axis in sorted(places)], shape)

    def _old(self, lane: _Lane, step: Affine) -> Node:
        picks, indices = self._route(lane, step, self._shape)
        return shapes.view(self._initial, picks, self._shape, indices)

    def _within(self, access: Access, args: Sequence[Node], whole: Node) -> Node:
        """The same access to a slice."""
        given = iter(args[len(args) - len(access.indices) :])
        pairs = [(pick, next(given) if pick.indirect else None) for pick in access.picks]
        picks = [pairs[axis][0] for axis in self._kept]
        indices = [index for axis in self._kept if (index := pairs[axis][1]) is not None]
        if isinstance(access, View):
            return shapes.view(whole, picks, access.shape, indices)
        if picks:
            return shapes.scatter(whole, args[1], picks, access.combine, indices)
        update = shapes.reshape(args[1], ())
        return update if access.combine == "set" else whole + update

    def apply(self) -> None:
        body, lanes = self._body, {name: lane for name, lane in self._lanes.items() if lane.written}
        first: dict[tuple[tuple[int, ...], int], Node] = {}
        for name, lane in lanes.items():
            newest = max(lane.written)
            lane.carried = {k: body.carry(self._old(lane, Affine(k))) for k in range(lane.first, newest)}
            first |= {(name, k): body.carries[key].variable for k, key in lane.carried.items()}
            first[name, newest] = self._old(lane, Affine(newest, {body.position: 1}))
        versions = {self._variable: first}

        def on_slices(node: Node, args: tuple[Node, ...]) -> Node | None:
            if not isinstance(node, Access) or node.args[0] not in versions:
                return None
            slices, place = versions[node.args[0]], self._slices.get(node)
            if place is None or place not in slices:  # no step so far has written what it reads
                return node.with_args((self._initial, *args[1:]))
            made = self._within(node, args, slices[place])
            if isinstance(node, View):
                return made
            versions[node] = slices | {place: made}
            if node is self._last:
                self._pass_on(lanes, versions[node])
            return self._initial

        del body.carries[self._key]
        body.rewrite(on_slices, {self._variable: self._initial})

    def _pass_on(
        self, lanes: Mapping[tuple[int, ...], _Lane], last: Mapping[tuple[tuple[int, ...], int], Node]
    ) -> None:
        """A step's slice k + 1 is the next one's slice k."""
        for name, lane in lanes.items():
            lane.stack = self._body.stack(last[name, min(lane.written)])
            for k, key in lane.carried.items():
                self._body.carries[key] = self._body.carries[key]._replace(next=last[name, k + 1])

    def result(self, finals: Mapping[int, Node], stacks: Mapping[int, Node]) -> Node:
        """The array after the loop."""
        array = self._initial
        for lane in [lane for lane in self._lanes.values() if lane.written]:
            oldest = min(lane.written)
            pieces = [(Affine(oldest, {}, {-1 - len(self._shape): 1}), stacks[lane.stack])]
            pieces += [(Affine(self._body.length + k), finals[key]) for k, key in lane.carried.items() if k >= oldest]
            for step, piece in pieces:
                picks, indices = self._route(lane, step, piece.shape)
                array = shapes.scatter(array, piece, picks, "set", indices)
        return array


def _accesses(body: Body, key: int) -> list[Access] | None:
    """The reads and the writes of a carry, or None if anything else uses it, or it does not become the next one."""
    variable, _, node = body.carries[key]
    versions = {variable}
    while node is not variable:
        if type(node) is not Scatter or node not in body.varying:
            return None
        versions.add(node)
        node = node.base
    found = []
    for node in body.order:
        if versions.isdisjoint(node.args):
            continue
        if not isinstance(node, Access) or not versions.isdisjoint(node.args[1:]):
            return None
        if not node.size or not (isinstance(node, View) or (node in versions and node.updates.size)):
            return None
        found.append(node)
    return found if len(versions) > 1 and sum([node in versions for node in body.results]) == 1 else None


def _are_apart(a: Access, b: Access, places: Places, body: Body) -> bool:
    for first, second in zip(places[a], places[b], strict=True):
        one, other = body.span(first, accessed_shape(a)), body.span(second, accessed_shape(b))
        if one and other and (one[1] < other[0] or other[1] < one[0]):
            return True
    return False


def _stride(along: Sequence[Affine | Node], body: Body) -> int | None:
    """How far all the accesses move along an axis in a step, if each has one position and they keep their distances."""
    first = along[0]
    if isinstance(first, Node) or not body.varying.isdisjoint(first.without(body.position).terms):
        return None
    is_alike = all(isinstance(place, Affine) and not place.axes and place.terms == first.terms for place in along)
    return first.terms.get(body.position, 0) if is_alike else None


def sliding(body: Body, key: int) -> Sliding | None:
    """Rewrites the step without that carry, if it can."""
    accesses = _accesses(body, key)
    if not accesses:
        return None
    places = {access: coordinates(access) for access in accesses}
    writes = [access for access in accesses if isinstance(access, Scatter)]
    places = {a: p for a, p in places.items() if not all(_are_apart(a, write, places, body) for write in writes)}
    found = enumerate([_stride(along, body) for along in zip(*places.values(), strict=True)])
    strides = {axis: stride for axis, stride in found if stride is not None}
    if not any(strides.values()):
        return None
    is_scalar = len(strides) == writes[0].ndim
    if is_scalar and not all(write.updates.size == 1 and write.combine in ("set", "sum") for write in writes):
        return None
    window = Sliding(body, key, places, strides)
    if window.size > _MOST_SLICES:
        return None
    window.apply()
    return window
