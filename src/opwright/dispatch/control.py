"""The steps of a plan that run a loop or a branch. Its body is a plan of its own.

On the CPU, generated code repeats a body that has no external calls. Anywhere else, Python does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opwright.backends import steps
from opwright.backends.device import Repetition
from opwright.backends.steps import directly
from opwright.compiler.lower import copied_inputs
from opwright.compiler.packing import is_row_major, row_major
from opwright.compiler.pipeline import specialise
from opwright.compiler.recurrences import with_one_condition
from opwright.compiler.target import Target
from opwright.dispatch.stages import Stages, has_stages, plan_for
from opwright.dtypes import INT64
from opwright.interop.host import CompilationUnit, Plan
from opwright.ir import context, shapes, sizes
from opwright.ir.elementwise import cast
from opwright.ir.graph import Apply, Graph, Output
from opwright.ir.kinds import Constant, Input, Iota, Map, Reshape, Scatter, View
from opwright.ir.kinds.cond import Cond
from opwright.ir.kinds.loop import Carry, Loop, Step
from opwright.ir.nest import Buffer
from opwright.ir.node import Node, Pick, next_serial, walk
from opwright.ir.rewrite import substitute
from opwright.ir.subgraph import stand_in


class _Body:
    """The inputs of a body's plan. They begin with its own; the values that it reads from outside follow."""

    def __init__(self, stages: Stages, since: int) -> None:
        self._stages, self._since = stages, since
        self.layouts: list[Buffer] = []
        self._numbers: set[int] = set()
        self.takes: list[int] = []  # the outer plan's buffers for the values from outside
        self._inputs: dict[Node, Node] = {}

    def own(self, node: Node, layout: Buffer | None = None, is_number: bool = False) -> int:
        """Its position."""
        position = len(self.layouts)
        self.layouts.append(
            replace(layout or row_major(Buffer(node.shape, node.dtype)), role="input", position=position)
        )
        self._inputs[node] = Input(node.shape, node.dtype, position)
        self._numbers.update([position] if is_number else [])
        return position

    def read_from_outside(self, roots: Sequence[Node]) -> None:
        """What only rearranges, or would be too large to store, is computed in the body. The rest is stored before."""
        stages, inside = self._stages, set(self._inputs)
        order = walk(roots, lambda node: () if node in inside or node in stages.stored else node.args)
        enlarged = sizes.enlarged(walk(roots), {*inside, *stages.stored})

        def stays(node: Node) -> bool:
            is_free = type(node) in (Constant, Iota, Reshape) or (type(node) is View and not node.indices)
            is_cheap = type(node) is Map and node.size == 1
            return node not in stages.stored and (is_free or is_cheap or node in enlarged or node.serial >= self._since)

        read = walk(roots, lambda node: node.args if node not in inside and stays(node) else ()) if order else []
        kept = [node for node in read if node not in inside and not stays(node)]
        with context.building():  # to store a half type would round it
            widened = [node if node in stages.stored else cast(node, node.dtype.working) for node in kept]
        for node, wide, buffer in zip(kept, widened, stages.buffers_of(widened), strict=True):
            self.own(wide, stages.layouts[buffer], buffer in stages.numbers)
            self._inputs[node] = cast(self._inputs[wide], node.dtype)
            self.takes.append(buffer)

    def unit(self, nodes: Sequence[Node], into: Sequence[int | None]) -> CompilationUnit:
        """Its new arrays are packed by rows."""
        unit, layouts = self._stages.unit, list(self.layouts)
        pairs = zip(substitute(nodes, self._inputs), into, strict=True)
        outputs = [Output(y, order=tuple(range(y.ndim)) if at is None else None, into=at) for y, at in pairs]
        graph = specialise(Graph(None, outputs), Target(unit.host.destination, lambda i: is_row_major(layouts[i])))
        return CompilationUnit(
            unit.op, unit.host, graph, Apply(None, outputs), layouts, frozenset(self._numbers), owns_written=True
        )


def _indented(heading: str, plans: Sequence[Plan], code: bool) -> str:
    return "\n".join([heading, *[f"  {line}" for plan in plans for line in plan.explain(code).splitlines()]])


def _add_cond(stages: Stages, cond: Cond) -> list[int]:
    body, to_numpy = _Body(stages, next_serial()), stages.unit.host.to_numpy
    sides = [side.copied(cond.args[1:]) for side in cond.sides]
    (predicate,) = stages.buffers_of([cond.predicate])
    body.read_from_outside([*sides[0], *sides[1]])
    plans = [plan_for(body.unit(side, [None] * len(side))) for side in sides]
    if_true, if_false = map(directly, plans)
    is_number = predicate in stages.numbers

    def run(static: Any, truth: Any, *operands: Any) -> Any:
        return (if_true if (truth if is_number else to_numpy(truth)) else if_false)(static, None, False, *operands)

    explain = functools.partial(_indented, "run one of these two plans:", plans)
    stages.steps.call(run, steps.STATIC, predicate, *body.takes, explain=explain)
    return stages.steps.unpack(len(sides[0]))


def _heading(loop: Loop, where: str) -> str:
    length = loop.course.length
    return f"repeat {'while a condition holds' if length is None else f'{length} times'}, from {where}:"


def _updates_a_part(carry: Carry) -> bool:
    """Whether a step writes to less than half of the carry, which should then stay where it is."""
    node: Node = carry.next
    written = 0
    while isinstance(node, Scatter):
        written += node.updates.size
        node = node.base
    return node is carry.variable and 2 * written < node.size


def _blank_stacks(loop: Loop, step: Step) -> list[Node]:
    return [shapes.blank((loop.course.length or 0, *y.shape), y.dtype) for y in step.stacked]


def _repeat_in_python(stages: Stages, loop: Loop, step: Step, since: int) -> list[int]:
    """The body takes whole arrays and the number of the step, and picks its rows by that."""
    body, (length, reverse), to_numpy = _Body(stages, since), loop.course, stages.unit.host.to_numpy
    blanks, number = _blank_stacks(loop, step), stand_in(shapes.constant(0, INT64))
    stacks = list(map(stand_in, blanks))
    body.own(number, is_number=True)
    places = [body.own(x) for x in (*[carry.variable for carry in step.carries], *stacks)]

    def picks(row: Node) -> list[Pick]:
        return [Pick(indirect=True), *[Pick(0, axis) for axis in range(row.ndim)]]

    rows = {row: shapes.view(whole, picks(row), row.shape, [number]) for row, whole in step.scanned}
    outputs = substitute(step.outputs, rows)
    pairs = zip(stacks, outputs[len(step.carries) :], strict=True)
    outputs[len(step.carries) :] = [shapes.scatter(stack, y, picks(y), "set", [number]) for stack, y in pairs]
    body.read_from_outside(outputs)
    into = [
        place if k >= len(step.carries) or _updates_a_part(step.carries[k]) else None for k, place in enumerate(places)
    ]
    plan = plan_for(body.unit(outputs, into))
    run_step, count = directly(plan), len(places)

    def run(static: Any, *operands: Any) -> Any:
        state, invariants = operands[:count], operands[count:]
        if length is None:
            while to_numpy(state[0]):
                state = run_step(static, None, False, 0, *state, *invariants)
        for position in range(length or 0)[:: -1 if reverse else 1]:
            state = run_step(static, None, False, position, *state, *invariants)
        return state

    first = stages.new_buffers([*[carry.initial for carry in step.carries], *blanks])
    explain = functools.partial(_indented, _heading(loop, "Python"), [plan])
    stages.steps.call(run, steps.STATIC, *first, *body.takes, explain=explain)
    return stages.steps.unpack(count)


def _rows_of(stages: Stages, wholes: Sequence[Node]) -> list[tuple[int, Buffer, int, int]]:
    """For each scanned array: a buffer, the layout of a row, where the first lies in the buffer, and their distance."""
    views = [
        x if type(x) is View and not x.indices and x not in stages.stored else shapes.rows(x, 0, x.shape[0])
        for x in wholes
    ]
    found = []
    for view, buffer in zip(views, stages.buffers_of([view.args[0] for view in views]), strict=True):
        assert isinstance(view, View)
        layout, strides = stages.layouts[buffer], [0] * view.ndim
        for pick, stride in zip(view.picks, layout.strides or (), strict=True):
            if pick.axis is not None:
                strides[pick.axis] += pick.step * stride
        start = sum([pick.offset * stride for pick, stride in zip(view.picks, layout.strides or (), strict=True)])
        found.append((buffer, replace(layout, shape=view.shape[1:], strides=tuple(strides[1:])), start, strides[0]))
    return found


def _swapping(step: Step) -> dict[int, int]:
    """For a carry that only passes its value on to another, as in `old, new = new, f(old, new)`, that other one.

    Its own next value can then go where the other's present one is, after which the two change places.
    """
    positions = {carry.variable: k for k, carry in enumerate(step.carries)}
    found: dict[int, int] = {}
    for k, carry in enumerate(step.carries):
        source = positions.get(carry.next, k)
        if source != k and {k, source}.isdisjoint([*found, *found.values()]):
            found[source] = k
    return found


def _repeat_natively(stages: Stages, loop: Loop, step: Step, since: int) -> list[int]:
    """The body writes into its operands. Between steps, the executor moves those that are rows, and swaps others."""
    body, (length, reverse), carried = _Body(stages, since), loop.course, len(step.carries)
    blanks, swapping = _blank_stacks(loop, step), _swapping(step)
    rows = _rows_of(stages, [whole for _, whole in step.scanned])
    into: list[int | None] = [body.own(carry.variable) for carry in step.carries]
    into += [body.own(stand_in(y)) for y in step.stacked]
    moves = [(carried + i, 0, y.size * y.dtype.itemsize) for i, y in enumerate(step.stacked)]
    for (row, _), (_, layout, start, stride) in zip(step.scanned, rows, strict=True):
        moves.append((body.own(row, layout), start, stride))
    body.read_from_outside(step.outputs)
    outputs = step.outputs
    for source, k in swapping.items():
        outputs[k], outputs[source] = outputs[source], outputs[k]
    unit = body.unit(outputs, into)
    results = [(y.node, unit.inputs[position]) for position, y in enumerate(unit.graph.outputs)]
    copied = {buffer.position for buffer in copied_inputs(unit.inputs, results, ())}
    doubled = [k for k in range(carried) if k in copied and k not in (*swapping, *swapping.values())]
    spares = [shapes.blank(outputs[k].shape, outputs[k].dtype) for k in doubled]
    for k, spare in zip(doubled, spares, strict=True):
        swapping[k] = unit.graph.outputs[k].into = body.own(stand_in(spare))
    if reverse and length:
        moves = [(position, start + (length - 1) * stride, -stride) for position, start, stride in moves]
    unit.inputs, unit.repetition = body.layouts, Repetition(length, moves, list(swapping.items()))
    plan = unit.host.plan(unit)
    made = stages.new_buffers([*[carry.initial for carry in step.carries], *blanks, *spares])
    operands = [*made[: len(outputs)], *[buffer for buffer, *_ in rows], *body.takes, *made[len(outputs) :]]
    explain = functools.partial(_indented, _heading(loop, "generated code"), [plan])
    nothing = stages.steps.constant(None), stages.steps.constant(False)
    stages.steps.call(directly(plan), steps.STATIC, *nothing, *operands, explain=explain)
    partners = swapping | {second: first for first, second in swapping.items()}
    after_odd = [operands[partners.get(position, position)] for position in range(len(outputs))]
    if length is not None:
        return after_odd if length % 2 else made[: len(outputs)]
    stages.steps.call(functools.partial(_by_parity, carried), *made[:carried], *after_odd)
    return stages.steps.unpack(carried)


def _by_parity(carried: int, *arrays: Any) -> Sequence[Any]:
    """The last carry counts the steps."""
    return arrays[carried:] if arrays[carried - 1] % 2 else arrays[:carried]


def _add_loop(stages: Stages, loop: Loop) -> list[int]:
    since, unit = next_serial(), stages.unit
    step = loop.opened() if loop.course.length is not None else with_one_condition(loop)
    skipped = len(step.carries) - loop.carried
    repeat: Callable[[Stages, Loop, Step, int], list[int]] = _repeat_in_python
    if unit.host.device.repeats_plans and not _leaves_generated_code(unit, loop):
        repeat = _repeat_natively
        if loop.course.length is None:
            with context.building():
                count = stand_in(zero := shapes.constant(0, INT64))
                step = step._replace(carries=[*step.carries, Carry(count, zero, count + 1)])
    return repeat(stages, loop, step, since)[skipped:]


def _leaves_generated_code(unit: CompilationUnit, loop: Loop) -> bool:
    inputs = [Input(x.shape, x.dtype, position) for position, x in enumerate(loop.body.inputs)]
    graph = Graph(None, list(map(Output, loop.body.applied(inputs))))
    return has_stages(specialise(graph, Target(unit.host.destination, lambda _: True)))


def add_control(stages: Stages, node: Node) -> list[int]:
    """The buffers of its results, which are packed by rows."""
    if isinstance(node, Cond):
        return _add_cond(stages, node)
    assert isinstance(node, Loop)
    return _add_loop(stages, node)
