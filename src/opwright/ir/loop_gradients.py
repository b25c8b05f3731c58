"""Reverse mode through a loop: the forward loop saves its carries, and a second loop goes back through the steps."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from opwright.dtypes import BOOL, INT64
from opwright.ir import shapes
from opwright.ir.cotangents import Cotangent, like, mask_as
from opwright.ir.differentiate import alias, gradient_sources, pull
from opwright.ir.kinds import Product, Reduce, State
from opwright.ir.kinds import loop as loops
from opwright.ir.kinds.compound import value_sources
from opwright.ir.node import OPS, Node, Pick, Shape, walk
from opwright.ir.rewrite import substitute
from opwright.ir.subgraph import Subgraph, stand_in
from opwright.symbolic.size import assumed

if TYPE_CHECKING:
    from opwright.ir.kinds.loop import Carry, Loop

# Beyond this many bytes of saved values, a loop keeps only checkpoints, and takes the steps between them again.
MOST_SAVED = 256 << 20
# A long loop does so as soon as they outgrow the cache, since writing them to memory takes longer than most steps.
_MOST_SAVED_IF_LONG, _LONG = 32 << 20, 256
_FEWEST_STEPS = 8  # checkpoints would save little of a shorter loop
# A loop without a length has two stacks of carries, each of at most this size. Its time is linear up to the square of
# their height, and then grows faster.
_STACK_BYTES, _HIGHEST_STACK, _LOWEST_STACK = 64 << 20, 4096, 8


def _nbytes(nodes: Sequence[Node]) -> int:
    return sum([node.size * node.dtype.working.itemsize for node in nodes])


def _is_costly(node: Node) -> bool:
    """Whether it is saved, and not computed again.

    A maximum is not: the backward step looks for it among its own values, whose sums may have had another order.
    """
    whole = node.reduction if type(node) is State else None
    return type(node) is Product or (type(whole) is Reduce and whole.reducer.name == "logsumexp")


class _Backward:
    """The step of the backward loop. It still reads the nodes of the forward step, `self.forward`.

    It carries the cotangents of the forward carries, and the totals of the invariants' cotangents, with their masks.
    """

    def __init__(self, loop: Loop, seeds: Mapping[int, Cotangent], wanted: Sequence[int]) -> None:
        self._loop, args = loop, loop.apart()
        self.costly = list(filter(_is_costly, walk(loop.body.outputs)))
        self.saving = Subgraph(loop.body.inputs, [*loop.body.outputs, *self.costly])
        variables = list(map(stand_in, loop.body.inputs[: loop.varying]))
        self.inputs = [*variables, *args[loop.varying :]]
        self.forward = self.saving.applied(self.inputs)
        reach = functools.reduce(int.__or__, [loop.reach(gradient_sources)[position] for position in seeds])
        reach |= sum([1 << position for position in seeds if position < loop.carried])
        self._live = [i for i in loop.affected(gradient_sources, wanted) if reach >> i & 1 and args[i].dtype.is_inexact]
        self._held = [i for i in self._live if not loop.carried <= i < loop.varying]
        self.scanned: list[tuple[Node, Node]] = []
        rows = [(self.forward[i], self._row_of(ct)) for i, ct in seeds.items() if i >= loop.carried]
        self._first = {i: seeds.get(i) if i < loop.carried else None for i in self._held}
        self._pull(rows)

    def _row_of(self, ct: Cotangent) -> Cotangent:
        def row(whole: Node) -> Node:
            self.scanned.append((stand_in(shapes.row(whole, 0)), whole))
            return self.scanned[-1][0]

        if ct.mask is None or not ct.mask.shape:
            return Cotangent(row(ct.value), ct.mask)
        return Cotangent(row(ct.value), row(shapes.broadcast_to(ct.mask, ct.value.shape)))

    def _pull(self, rows: Sequence[tuple[Node, Cotangent]]) -> None:
        """A step may give a cotangent a mask, or a larger one, and is then differentiated again with that."""
        masks = {i: _mask_shape(ct) for i, ct in self._first.items()}
        while True:
            given = {i: Cotangent(stand_in(self.inputs[i]), _mask_stand_in(masks[i])) for i in self._held}
            held = [((self.forward if i < self._loop.carried else self.inputs)[i], ct) for i, ct in given.items()]
            found = pull([*held, *rows], [self.inputs[i] for i in self._live])
            self._found = dict(zip(self._live, found, strict=True))
            wider = {i: _joined(shape, _mask_shape(self._found[i])) for i, shape in masks.items()}
            if wider == masks:
                break
            masks = wider
        self.carries: list[Carry] = []
        self._places: dict[int, tuple[int, bool]] = {}  # where each share is among the results, and if its mask follows
        for i, (value, mask) in given.items():
            first, then = self._first[i], self._found[i]
            always_steps = self._loop.course.length is not None
            self._places[i] = (
                len(self.carries),
                mask is not None and (_mask_shape(then) is not None or not always_steps),
            )
            self.carries.append(
                loops.Carry(value, *[ct.value if ct else shapes.zeros_like(value) for ct in (first, then)])
            )
            if mask is not None:
                self.carries.append(loops.Carry(mask, mask_as(first, mask.shape), mask_as(then, mask.shape)))
        self.stacked: list[Node] = []
        for i, ct in self._found.items():
            if ct and i not in given:
                self._places[i] = len(self.carries) + len(self.stacked), ct.mask is not None
                self.stacked.append(ct.value)
                if ct.mask is not None:
                    self.stacked.append(shapes.reshape(ct.mask, (1,) * (ct.value.ndim - ct.mask.ndim) + ct.mask.shape))

    def read(self, saved: Sequence[Node]) -> list[Node]:
        """Those of the forward step's nodes that the backward step needs, if it is given them all."""
        known, since = set(saved), min([x.serial for x in self.inputs])
        outputs = [*[carry.next for carry in self.carries], *self.stacked]
        return [
            x for x in walk(outputs, lambda node: () if node in known else value_sources(node), since) if x in known
        ]

    def shares(self, results: Sequence[Node], wanted: Sequence[int]) -> list[Cotangent | None]:
        places = [self._places.get(position) for position in wanted]
        return [place and Cotangent(results[place[0]], results[place[0] + 1] if place[1] else None) for place in places]


def _mask_shape(ct: Cotangent | None) -> Shape | None:
    """A missing cotangent is one whose mask is false."""
    return () if not ct else None if ct.mask is None else ct.mask.shape


def _mask_stand_in(shape: Shape | None) -> Node | None:
    return None if shape is None else stand_in(shapes.constant(False, BOOL, shape))


def _joined(first: Shape | None, second: Shape | None) -> Shape | None:
    return None if first is None and second is None else shapes.broadcast_shapes("loop", [first or (), second or ()])


def shares(loop: Loop, seeds: Mapping[int, Cotangent], wanted: Sequence[int]) -> Sequence[Cotangent | None]:
    backward, (length, reverse, _), carried = _Backward(loop, seeds, wanted), loop.course, loop.carried
    if length is None:
        return backward.shares(_back_through_while(loop, backward), wanted)
    count = len(loop.body.outputs)
    saved = [*backward.inputs[:carried], *backward.forward[count:]]
    # A loop that has rows as large as what it saves would gain little from checkpoints.
    rows = _nbytes([*loop.body.inputs[carried : loop.varying], *loop.body.outputs[carried:]])
    is_cheap = assumed(length) >= _LONG and not backward.costly
    each = _nbytes(backward.read(saved))
    if (
        assumed(length) >= _FEWEST_STEPS
        and each > 2 * rows
        and each * length > (_MOST_SAVED_IF_LONG if is_cheap else MOST_SAVED)
    ):
        args = list(map(alias, loop.args))
        results = in_chunks(loop, args, length)
        return pull([(results[position], ct) for position, ct in seeds.items()], [args[i] for i in wanted])
    # A pass merges this loop with the one that it is a copy of.
    saving = Subgraph(loop.body.inputs, [*loop.body.outputs, *loop.body.inputs[:carried], *backward.costly])
    stacks = loops.Loop(loop.args, saving, loop.course, carried, loop.scanned).items()[count:]
    rows_read = zip(backward.inputs[carried : loop.varying], loop.args[carried : loop.varying], strict=True)
    scanned = [*zip(saved, stacks, strict=True), *rows_read, *backward.scanned]
    step = loops.Step(backward.carries, scanned, backward.stacked)
    return backward.shares(loop.course._replace(reverse=not reverse).run(step), wanted)


def in_chunks(loop: Loop, args: Sequence[Node], length: int) -> list[Node]:
    """The loop's results from a loop of loops, so that reverse mode saves the carries only between the inner ones."""
    root, reverse, carried = math.isqrt(length), loop.course.reverse, loop.carried
    chunk = next((n for n in range(root, root // 2, -1) if length % n == 0), root)
    chunks, rest = divmod(length, chunk)
    wholes, invariants = args[carried : loop.varying], args[loop.varying :]

    def inner(steps: int, carries: Sequence[Node], rows: Sequence[Node]) -> list[Node]:
        course = loops.Course(steps, reverse)
        return loops.Loop((*carries, *rows, *invariants), loop.body, course, carried, loop.scanned).items()

    # The steps that are left over come last.
    start, rest_start = (rest, 0) if reverse else (0, length - rest)
    parts = [shapes.reshape(shapes.rows(x, start, length - rest), (chunks, chunk, *x.shape[1:])) for x in wholes]
    variables, rows = list(map(stand_in, args[:carried])), [stand_in(shapes.row(part, 0)) for part in parts]
    outputs = inner(chunk, variables, rows)
    step = loops.Step(
        list(map(loops.Carry, variables, args, outputs)), [*zip(rows, parts, strict=True)], outputs[carried:]
    )
    results = loops.Course(chunks, reverse, length).run(step)
    stacks = [shapes.reshape(y, (length - rest, *y.shape[2:])) for y in results[carried:]]
    if not rest:
        return [*results[:carried], *stacks]
    last = inner(rest, results[:carried], [shapes.rows(x, rest_start, rest) for x in wholes])
    pairs = zip(last[carried:], stacks, strict=True)
    return [*last[:carried], *[OPS["concatenate"](pair if reverse else pair[::-1], 0) for pair in pairs]]


def _repeated(count: Node, initial: Sequence[Node], step: Callable[[Node, list[Node]], Sequence[Node]]) -> list[Node]:
    """The state after `count` steps. Each is given its number and the state."""
    zero = shapes.constant(0, INT64)
    going, number, state = stand_in(count > 0), stand_in(zero), list(map(stand_in, initial))
    counting = [loops.Carry(going, count > 0, number + 1 < count), loops.Carry(number, zero, like(number + 1, zero))]
    return loops.Course(None).run(loops.Step([*counting, *map(loops.Carry, state, initial, step(number, state))]))[2:]


def _row_at(stack: Node, number: Node) -> tuple[list[Pick], list[Node]]:
    """Under vmap, an example that has finished goes on with numbers that are out of range."""
    index = like(OPS["where"]((number >= 0) & (number < stack.shape[0]), number, -1), shapes.constant(0, INT64))
    return [Pick(indirect=True), *[Pick(0, axis) for axis in range(stack.ndim - 1)]], [index]


def _taken(stack: Node, number: Node) -> Node:
    picks, indices = _row_at(stack, number)
    return shapes.view(stack, picks, stack.shape[1:], indices)


def _steps_taken(loop: Loop) -> Node:
    """The most of any example. Each counts its own, since a kernel may leave one as soon as its condition is false."""
    step = loop.opened()
    going = step.variables[0]
    counter = stand_in(zeros := shapes.constant(0, INT64, going.shape))
    counting = loops.Carry(counter, zeros, like(counter + going, zeros))
    counts = loop.course.run(loops.Step([*step.carries, counting]))[-1]
    most: Node = OPS["max"](counts) if counts.size else shapes.constant(0, INT64)
    return most


def _back_through_while(loop: Loop, backward: _Backward) -> list[Node]:
    """The steps are counted, and then taken back in chunks that fit a stack. A second stack has the checkpoints."""
    carried, invariants = loop.carried, loop.args[loop.carried :]
    variables, where, lesser = backward.inputs[:carried], OPS["where"], OPS["minimum"]
    each = max(_nbytes(backward.read(variables)), 1)
    height = min(max(_STACK_BYTES // each, _LOWEST_STACK), _HIGHEST_STACK)

    def stepped(_: Node, state: Sequence[Node]) -> list[Node]:
        return loop.body.applied([*state, *invariants])

    def recorded(count: Node, first: Sequence[Node], move: Callable[[Node, list[Node]], Sequence[Node]]) -> list[Node]:
        def step(number: Node, both: list[Node]) -> list[Node]:
            picks = [_row_at(stack, number) for stack in both[carried:]]
            rows = zip(both[carried:], both[:carried], picks, strict=True)
            return [*move(number, both[:carried]), *[shapes.scatter(s, x, p, "set", i) for s, x, (p, i) in rows]]

        return _repeated(count, [*first, *[shapes.blank((height, *x.shape), x.dtype) for x in first]], step)[carried:]

    steps = _steps_taken(loop)
    chunks = (steps + (height - 1)) // height
    apart = OPS["maximum"]((chunks + (height - 1)) // height, 1)  # the chunks from one checkpoint to the next
    count = (chunks + apart - 1) // apart

    def to_next_checkpoint(number: Node, state: list[Node]) -> list[Node]:
        return _repeated(where(number + 1 < count, apart * height, 0), state, stepped)

    checkpoints = recorded(count, loop.args[:carried], to_next_checkpoint)

    def back_through_chunk(number: Node, cotangents: list[Node]) -> list[Node]:
        chunk = chunks - 1 - number
        first = _repeated(chunk % apart * height, [_taken(stack, chunk // apart) for stack in checkpoints], stepped)
        length = lesser(steps - chunk * height, height)
        stacks = recorded(length, first, stepped)

        def back(number: Node, cotangents: list[Node]) -> list[Node]:
            known = dict(zip(variables, [_taken(stack, length - 1 - number) for stack in stacks], strict=True))
            known.update(zip([carry.variable for carry in backward.carries], cotangents, strict=True))
            return substitute([carry.next for carry in backward.carries], known)

        return _repeated(length, cotangents, back)

    return _repeated(chunks, [carry.initial for carry in backward.carries], back_through_chunk)
