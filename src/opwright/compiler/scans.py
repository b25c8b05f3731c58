"""Lowers a recurrence to a nest with the effect "scan". All axes but the lanes and the steps are written out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence

from opwright.compiler import indices
from opwright.compiler.indices import Linear, Point
from opwright.compiler.lower import NestBuilder, interned
from opwright.dtypes import BOOL
from opwright.ir.kinds import Constant, Iota, Map, Reduce, Reshape, Scatter, State, View
from opwright.ir.kinds.loop import Step
from opwright.ir.kinds.recurrence import Lanes, Recurrence
from opwright.ir.nest import Access, Buffer, Effect, Nest
from opwright.ir.node import Node, Shape, walk
from opwright.maths.combine import COMBINE
from opwright.maths.scalar import Value, select

MOST_WRITTEN_OUT = 32  # elements of a reduction
_MOST_ELEMENTS = 256  # of an output or of a write, for each lane
_MOST_COST = 4000  # instructions in a step, which compile time limits
_COST_OF_A_NEST = 250  # instructions that take as long as starting a nest, which would then use its vector lanes
_WRITTEN_OUT = (Map, View, Reshape, Reduce, State, Scatter)


class Misfit(Exception):
    """One lane would need another's values, or the step would be too long."""


def _constant(index: Linear) -> int:
    if index.terms:
        raise Misfit
    return index.offset


class StepBuilder(NestBuilder):
    """Evaluates a step. The nest's axes are the lanes, and then the steps."""

    def __init__(
        self,
        buffers: dict[Node, list[Buffer]],
        written: Container[Buffer],
        step: Step,
        lanes: Lanes,
        length: int,
        reverse: bool,
    ) -> None:
        super().__init__(buffers, written, [[extent] for extent in (*lanes.extents, length)])
        *self._along_lanes, time = self.point
        self.time = indices.combined([(time, -1)], length - 1) if reverse else time
        self._step, self._lanes, self._rows = step, lanes, dict(step.scanned)
        self._carries = {carry.variable: k for k, carry in enumerate(step.carries)}
        self._carried: dict[tuple[int, Point], Value] = {}
        self._inside = set(step.variables)
        since = min([x.serial for x in self._inside])
        for node in walk(step.outputs, lambda node: () if node in self._inside else node.args, since):
            if not self._inside.isdisjoint(node.args):
                self._inside.add(node)
        self._is_trial, self._most_cost = False, _MOST_COST

    @classmethod
    def on_trial(cls, step: Step, lanes: Lanes) -> StepBuilder:
        """It takes whatever lies outside the step to be stored."""
        builder = cls({}, (), step, lanes, 2, False)
        builder._is_trial = True
        if not lanes.extents:
            nests = len(step.outputs) + sum([type(node) in (Reduce, Scatter) for node in builder._inside])
            builder._most_cost = min(_MOST_COST, _COST_OF_A_NEST * nests)
        return builder

    def points(self, shape: Shape, axes: Sequence[int]) -> Iterator[Point]:
        """Of an array that has the lanes along `axes`."""
        if math.prod([extent for axis, extent in enumerate(shape) if axis not in axes]) > _MOST_ELEMENTS:
            raise Misfit
        lanes = dict(zip(axes, self._along_lanes, strict=False))
        return itertools.product(*[[lanes[a]] if a in lanes else map(Linear, range(n)) for a, n in enumerate(shape)])

    def output(self, position: int) -> list[tuple[Point, Value]]:
        """Each element of one of the step's outputs, for one lane."""
        node, axes = self._step.outputs[position], self._lanes.axes[position]
        is_going = position == len(self._step.outputs) - 1 and node.dtype is BOOL and not node.shape
        is_row = position >= len(self._step.carries) and not is_going
        if is_row and self._lanes.extents and not axes:  # every lane would write it
            raise Misfit
        return [(point, self.value(node, point)) for point in self.points(node.shape, axes)]

    def item(self, node: Node, position: int, point: Point) -> Value:
        if node not in self._inside:
            if self._is_trial and node not in self._buffers and type(node) not in (Constant, Iota):
                self._buffers[node] = [Buffer(node.shape, node.dtype.working)]
                self._buffers[node][0].lay_out()
            return super().item(node, position, point)
        if self._is_trial and self.cost > self._most_cost:
            raise Misfit
        if node.args and node not in self._rows and type(node) is not Scatter:
            if type(node) not in _WRITTEN_OUT or (type(node) is Reduce and node.count > MOST_WRITTEN_OUT):
                raise Misfit
            return super().item(node, position, point)
        own = point[len(point) - node.ndim :]
        point = tuple([Linear() if n == 1 else index for index, n in zip(own, node.shape, strict=True)])
        if node in self._rows:
            return self.value(self._rows[node], (self.time, *point))
        if (node, point) not in self._values:
            found = self._scattered(node, point) if type(node) is Scatter else self.carried(self._carries[node], point)
            self._values[node, point] = [found]
        return self._values[node, point][0]

    def divided(self, index: Linear, divisor: int) -> Point:
        """Neither the lanes nor the steps can be split into two axes."""
        try:
            return super().divided(index, divisor)
        except indices.SplitAxis:
            return self._divided(index, divisor)

    def _chosen(self, node: Node, point: Point, axis: int) -> Value:
        """The element at an index that is known only at run time, from all those along a short axis."""
        if node.shape[axis] > MOST_WRITTEN_OUT:
            raise Misfit
        index, found = self.position((point[axis],)), None
        for place in range(node.shape[axis]):
            value = self.value(node, (*point[:axis], Linear(place), *point[axis + 1 :]))
            found = value if found is None else select(index.eq(place), value, found)
        assert found is not None
        self.cost += 2 * node.shape[axis]
        return found

    def carried(self, k: int, point: Point) -> Value:
        (variable, initial, _), axes = self._step.carries[k], self._lanes.axes[k]
        if [point[axis] for axis in axes] != self._along_lanes[: len(axes)]:
            raise Misfit
        for axis, index in enumerate(point):
            if index.terms and axis not in axes:
                return self._chosen(variable, point, axis)
        if (k, point) not in self._carried:
            first = self.value(initial, point)
            self._carried[k, point] = Value("carried", first.dtype, (first,), (len(self._carried), bool(axes)))
        return self._carried[k, point]

    def _scattered(self, node: Scatter, point: Point) -> Value:
        """The base's element, with each update that goes there."""
        ranges: list[Sequence[Linear]] = [[*map(Linear, range(min(n, _MOST_ELEMENTS + 1)))] for n in node.updates.shape]
        tests = []  # the direct picks that the element may lie outside
        for axis, (pick, index) in enumerate(zip(node.picks, point, strict=True)):
            if pick.indirect:
                continue
            is_whole = pick.axis is not None and pick.step == 1 and node.updates.shape[pick.axis] == node.shape[axis]
            if pick.axis is not None and is_whole and sum([other.axis == pick.axis for other in node.picks]) == 1:
                ranges[pick.axis] = [index]
            elif index.terms:
                return self._chosen(node, point, axis)
            else:
                tests.append((pick, index.offset))
        if math.prod(map(len, ranges)) > _MOST_ELEMENTS:
            raise Misfit
        value, wanted = (
            self.value(node.base, point),
            [i for pick, i in zip(node.picks, point, strict=True) if pick.indirect],
        )
        for at in itertools.product(*ranges):
            if any(
                pick.offset + (0 if pick.axis is None else pick.step * _constant(at[pick.axis])) != i
                for pick, i in tests
            ):
                continue
            update = self.value(node.updates, at)
            update = update if node.combine in ("set", "place") else COMBINE[node.combine](value, update)
            for given, index in zip(node.indices, wanted, strict=True):
                place = self.position((index,)) if index.terms else index.offset
                update = select(self.value(given, at).eq(place), update, value)
            value, self.cost = update, self.cost + 2 * len(wanted)
        return value


def scan_nest(
    loop: Node, buffers: dict[Node, list[Buffer]], written: Container[Buffer], results: Mapping[int, Buffer]
) -> Nest:
    """`results` has a buffer for each result that is read. Only the carries among the others are computed."""
    assert isinstance(loop, Recurrence)
    step, lanes, (length, reverse, _) = loop.opened(), loop.lanes, loop.course
    assert length is not None
    at = StepBuilder(buffers, written, step, lanes, length, reverse)
    in_lanes = at.point[:-1]
    carried, nexts, rows = [], [], []
    writes: list[Access] = []
    for position, (shape, dtype) in enumerate(loop.result_types()):
        buffer = results.get(position) or Buffer(shape, dtype.working)
        for point, value in at.output(position) if position < loop.carried or position in results else ():
            if position < loop.carried:
                carried.append(at.carried(position, point))
                nexts.append(value)
                writes.append(at.access(buffer, point if lanes.axes[position] else in_lanes + point)[0])
            else:
                rows.append(value.to(buffer.dtype))
                writes.append(at.access(buffer, (at.time, *point))[0])
    first, *others = [value for _, value in at.output(len(step.outputs) - 1)]
    going = first
    for value in others:
        going |= value
    steps = frozenset([len(lanes.extents)])
    nest = Nest(at.extents, steps, Effect("scan"), interned([*carried, *nexts, *rows, going]), [*at.reads], writes)
    nest.numbers, nest.cost = at.numbers, at.cost
    return nest
