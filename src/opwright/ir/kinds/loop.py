"""Loops that stay loops. `ir/loops.py` builds them, and `ir/loop_gradients.py` has their reverse mode."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from opwright.dtypes import BOOL, DType
from opwright.ir import loop_gradients, shapes
from opwright.ir.batching import Batch
from opwright.ir.cotangents import Cotangent, like
from opwright.ir.differentiate import alias, gradient_sources, push_forward
from opwright.ir.kinds import Placeholder
from opwright.ir.kinds.compound import Compound, Sources, value_sources
from opwright.ir.kinds.external import example_by_example, has_effects
from opwright.ir.node import OPS, Node, Shape, Tangents
from opwright.ir.subgraph import Subgraph, cut_out, stand_in


class Carry(NamedTuple):
    """A value that each step hands to the next. The step reads it as `variable`."""

    variable: Node
    initial: Node
    next: Node


class Step(NamedTuple):
    """One step of a loop as ordinary nodes, which may also read any node from outside the loop."""

    carries: Sequence[Carry]
    scanned: Sequence[tuple[Node, Node]] = ()  # a variable, and the array of which it is each row in turn
    stacked: Sequence[Node] = ()  # each becomes a row of a result

    @property
    def variables(self) -> list[Node]:
        return [*[carry.variable for carry in self.carries], *[variable for variable, _ in self.scanned]]

    @property
    def outputs(self) -> list[Node]:
        return [*[carry.next for carry in self.carries], *self.stacked]


class Course(NamedTuple):
    """Which steps a loop takes."""

    # None is for as long as the first carry is true. If that is an array, its elements belong to separate examples: the
    # loop goes on while any is true, and a step changes nothing of an example whose own is false.
    length: int | None
    reverse: bool = False  # whether it begins with the last row
    steps_in_all: int = 0  # of the loop that it stands for, if each of its own steps is a chunk of that

    def run(self, step: Step) -> list[Node]:
        """The carries after the last step, and then the stacks."""
        if self.length == 0:
            empty = [shapes.constant(0, y.dtype, (0, *y.shape)) for y in step.stacked]
            return [*[carry.initial for carry in step.carries], *empty]
        body, args = cut_out(step.variables, step.outputs)
        given = [*[carry.initial for carry in step.carries], *[whole for _, whole in step.scanned]]
        return Loop((*given, *args[len(given) :]), body, self, len(step.carries), len(step.scanned)).items()


class Loop(Compound):
    """The arguments are the first carries, the scanned arrays, and the invariants.

    The body takes the carries, a row of each scanned array, and the invariants. It gives the next carries, and a row
    of each stack. The results are the last carries and the stacks. A loop without a length has neither kind of row.
    """

    __slots__ = ("body", "carried", "course", "scanned")
    kind = "loop"

    def __init__(self, args: tuple[Node, ...], body: Subgraph, course: Course, carried: int, scanned: int) -> None:
        Compound.__init__(self, args)
        self.body, self.course, self.carried, self.scanned = body, course, carried, scanned

    @property
    def varying(self) -> int:
        """How many of the body's inputs change from step to step."""
        return self.carried + self.scanned

    @property
    def label(self) -> Hashable:
        return self.body, self.course, self.carried, self.scanned

    def subgraphs(self) -> Sequence[Subgraph]:
        return [self.body]

    def result_types(self) -> Sequence[tuple[Shape, DType]]:
        rows = (self.course.length or 0,)
        return [(y.shape if i < self.carried else rows + y.shape, y.dtype) for i, y in enumerate(self.body.outputs)]

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return type(self)(args, self.body, self.course, self.carried, self.scanned)

    def faults(self) -> Iterator[str]:
        inputs, rows = self.body.inputs, range(self.carried, self.varying)
        expected = [((self.course.length, *x.shape) if i in rows else x.shape, x.dtype) for i, x in enumerate(inputs)]
        if [(x.shape, x.dtype) for x in self.args] != expected:
            yield "its arguments do not suit its body's inputs"
        if self.result_types()[: self.carried] != expected[: self.carried]:
            yield "a step changes the shape or the type of a carry"
        has_rows = self.scanned or len(self.body.outputs) > self.carried
        if self.course.length is None and (has_rows or inputs[0].dtype is not BOOL):
            yield "without a length it can have only carries, of which the first is its condition"

    def opened(self, args: Sequence[Node] | None = None, variables: Sequence[Node] | None = None) -> Step:
        """The step of this loop on `args`. Unless they are given, it has new variables."""
        args, carried, varying = self.args if args is None else args, self.carried, self.varying
        variables = list(map(stand_in, self.body.inputs[:varying])) if variables is None else variables
        outputs = self.body.applied([*variables, *args[varying:]])
        scanned = list(zip(variables[carried:], args[carried:varying], strict=True))
        return Step(list(map(Carry, variables[:carried], args, outputs)), scanned, outputs[carried:])

    def apart(self) -> list[Node]:
        """The arguments, with an alias for each invariant, which keeps their derivatives apart."""
        return [*self.args[: self.varying], *map(alias, self.args[self.varying :])]

    def _reach(self, sources: Sources) -> Sequence[int]:
        found, carried = self.body.reach(sources), range(self.carried)
        if self.course.length is None:  # it may take no step at all
            found = [bits | 1 << k | (sources is value_sources) for k, bits in enumerate(found)]
        while True:
            wider = [functools.reduce(int.__or__, [found[k] for k in carried if bits >> k & 1], bits) for bits in found]
            if wider == found:
                return found
            found = wider

    def affected(self, sources: Sources, positions: Sequence[int]) -> list[int]:
        """The positions of these arguments, and of the carries that come to depend on them."""
        bits, reach = sum([1 << position for position in positions]), self.reach(sources)
        return sorted({*positions, *[k for k in range(self.carried) if reach[k] & bits]})

    def result_tangents(self, tangents: Tangents) -> Tangents:
        """A second loop carries the tangents beside the values."""
        args, carried = self.apart(), self.carried
        moving = self.affected(gradient_sources, [i for i, t in enumerate(tangents) if t is not None])
        wholes = {i: shapes.zeros_like(args[i]) if (t := tangents[i]) is None else t for i in moving}
        step = self.opened(args)
        inputs = [*step.variables, *args[self.varying :]]
        given = {i: stand_in(inputs[i]) if i < self.varying else wholes[i] for i in moving}
        found = push_forward([inputs[i] for i in moving], list(given.values()), step.outputs)
        kept = [i for i in moving if i < carried]
        stacked = {i: t for i, t in enumerate(found) if i >= carried and t is not None}
        nexts = [shapes.zeros_like(inputs[i]) if (t := found[i]) is None else t for i in kept]
        carries = [Carry(given[i], wholes[i], t) for i, t in zip(kept, nexts, strict=True)]
        scanned = [(given[i], wholes[i]) for i in moving if carried <= i < self.varying]
        results = self.course.run(Step([*step.carries, *carries], [*step.scanned, *scanned], list(stacked.values())))
        by_position = dict(zip([*kept, *stacked], results[carried:], strict=True))
        return [by_position.get(position) for position in range(len(found))]

    def shares(self, seeds: Mapping[int, Cotangent], wanted: Sequence[int]) -> Sequence[Cotangent | None]:
        return loop_gradients.shares(self, seeds, wanted)

    def batched_results(self, batch: Batch) -> Sequence[Node]:
        carried = self.carried
        differing = self.affected(value_sources, [i for i, arg in enumerate(self.args) if batch.varies(arg)])
        if self.course.length is None and 0 in differing and has_effects(self):  # no finished example may go on
            return example_by_example(self, batch)
        inputs = self.body.inputs[: self.varying]
        variables = [
            Placeholder(x, x.refusal, (batch.size, *x.shape)) if i in differing else stand_in(x)  # type: ignore[attr-defined]
            for i, x in enumerate(inputs)
        ]
        step = self.opened(None, [batch.example(x) if i in differing else x for i, x in enumerate(variables)])
        # A derivative rule may read what differs, though the value does not.
        nexts = [
            batch.of(y) if k in differing else _one_for_all(batch, y) for k, y in enumerate(step.outputs[:carried])
        ]
        if self.course.length is None and 0 in differing:
            nexts = [kept_unless(variables[0], new, old) for new, old in zip(nexts, variables, strict=True)]
        initial = [batch.of(x) if k in differing else x for k, x in enumerate(self.args[:carried])]
        wholes = [
            _swapped(batch.of(x)) if i in differing else x
            for i, x in enumerate(self.args[: self.varying])
            if i >= carried
        ]
        scanned = list(zip(variables[carried:], wholes, strict=True))
        results = self.course.run(
            Step(list(map(Carry, variables, initial, nexts)), scanned, [*map(batch.of, step.stacked)])
        )
        finals = [
            y if k in differing else shapes.broadcast_to(y, (batch.size, *y.shape))
            for k, y in enumerate(results[:carried])
        ]
        return [*finals, *map(_swapped, results[carried:])]


def _one_for_all(batch: Batch, node: Node) -> Node:
    """A value that is the same in every example, even if it was made together with some that are not."""
    if not batch.varies(node):
        return node
    return shapes.row(batch.of(node), 0) if batch.size else shapes.zeros_like(node)


def _swapped(x: Node) -> Node:
    return shapes.transpose(x, [1, 0, *range(2, x.ndim)])


def kept_unless(condition: Node, new: Node, old: Node) -> Node:
    """`new` for the examples whose condition holds. Those lie along the first axes."""
    aligned = shapes.reshape(condition, (*condition.shape, *[1] * (old.ndim - condition.ndim)))
    return like(OPS["where"](aligned, new, old), old)
