"""The steps of a plan that run a loop or a branch. Its body is a plan of its own."""

from __future__ import annotations

import functools
from typing import Any

from opwright.backends import steps
from opwright.backends.steps import directly
from opwright.compiler.recurrences import with_one_condition
from opwright.dispatch.bodies import Body, blank_stacks, heading, indented, updates_a_part
from opwright.dispatch.repeating import repeat_on_cpu
from opwright.dispatch.stages import Stages, calls_registered_kernels, plan_for
from opwright.dtypes import INT64
from opwright.ir import shapes
from opwright.ir.kinds import Compound
from opwright.ir.kinds.cond import Cond
from opwright.ir.kinds.loop import Loop, Step
from opwright.ir.node import Node, Pick, next_serial
from opwright.ir.rewrite import substitute
from opwright.ir.subgraph import stand_in


def _add_cond(stages: Stages, cond: Cond) -> list[int]:
    body, to_numpy = Body(stages, next_serial()), stages.unit.host.to_numpy
    sides = [side.copied(cond.args[1:]) for side in cond.sides]
    (predicate,) = stages.buffers_of([cond.predicate])
    body.read_from_outside([*sides[0], *sides[1]])
    plans = [plan_for(body.unit(side, [None] * len(side))) for side in sides]
    if_true, if_false = map(directly, plans)
    is_number = predicate in stages.numbers

    def run(static: Any, truth: Any, *operands: Any) -> Any:
        return (if_true if (truth if is_number else to_numpy(truth)) else if_false)(static, None, False, *operands)

    explain = functools.partial(indented, "run one of these two plans:", plans)
    stages.steps.call(run, steps.STATIC, predicate, *body.takes, explain=explain)
    return stages.steps.unpack(len(sides[0]))


def _repeat_in_python(stages: Stages, loop: Loop, step: Step, since: int) -> list[int]:
    """The body takes whole arrays and the number of the step, and picks its rows by that."""
    body, (length, reverse, _), to_numpy = Body(stages, since), loop.course, stages.unit.host.to_numpy
    blanks, number = blank_stacks(loop, step), stand_in(shapes.constant(0, INT64))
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
        place if k >= len(step.carries) or updates_a_part(step.carries[k]) else None for k, place in enumerate(places)
    ]
    # All of the call falls back to the CPU if the step does, unless some function needs the device's arrays.
    body.may_fall_back &= calls_registered_kernels(stages.unit.graph)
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
    explain = functools.partial(indented, heading(loop, "Python"), [plan])
    stages.steps.call(run, steps.STATIC, *first, *body.takes, explain=explain)
    return stages.steps.unpack(count)


def add_control(stages: Stages, node: Node) -> list[int]:
    """The buffers of its results, which are packed by rows."""
    assert isinstance(node, Compound)
    if (own := stages.unit.host.device.add_control(stages, node)) is not None:
        return own
    if isinstance(node, Cond):
        return _add_cond(stages, node)
    assert isinstance(node, Loop)
    since = next_serial()
    step = node.opened() if node.course.length is not None else with_one_condition(node)
    repeat = repeat_on_cpu if stages.unit.host.device.repeats_plans else _repeat_in_python
    return repeat(stages, node, step, since)[len(step.carries) - node.carried :]
