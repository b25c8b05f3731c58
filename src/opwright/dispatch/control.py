"""The steps of a plan that run a loop or a branch. Its body is a plan of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opwright.backends import steps
from opwright.backends.steps import directly
from opwright.compiler.recurrences import with_one_condition
from opwright.dispatch.bodies import Body, blank_stacks, heading, indented, updates_a_part
from opwright.dispatch.repeating import Repeater
from opwright.dispatch.stages import Stages, calls_registered_kernels, plan_for
from opwright.dtypes import INT64
from opwright.ir import shapes
from opwright.ir.kinds import Compound
from opwright.ir.kinds.cond import Cond
from opwright.ir.kinds.loop import Course, Loop, Step
from opwright.ir.node import Node, Pick, next_serial
from opwright.ir.rewrite import substitute
from opwright.ir.subgraph import stand_in

Run = Callable[..., Any]


class Driver:
    """Runs the plans of a loop's step and of a branch's sides. This one does so in Python."""

    name = "Python"

    def __init__(self, stages: Stages) -> None:
        self.stages = stages

    def branch(self, if_true: Run, if_false: Run, is_number: bool) -> Run:
        """A step from (static, the truth, the operands) to the results of one of the two plans."""
        to_numpy = self.stages.unit.host.to_numpy

        def run(static: Any, truth: Any, *operands: Any) -> Any:
            return (if_true if (truth if is_number else to_numpy(truth)) else if_false)(static, None, False, *operands)

        return run

    def loop(self, run_step: Run, course: Course, count: int) -> Run:
        """A step from (static, `count` arrays of state, the invariants) to the last state."""
        (length, reverse, _), to_numpy = course, self.stages.unit.host.to_numpy

        def run(static: Any, *operands: Any) -> Any:
            state, invariants = operands[:count], operands[count:]
            if length is None:
                while to_numpy(state[0]):
                    state = run_step(static, None, False, 0, *state, *invariants)
            for position in range(length or 0)[:: -1 if reverse else 1]:
                state = run_step(static, None, False, position, *state, *invariants)
            return state

        return run

    def repeat(self, loop: Loop, step: Step, since: int) -> list[int]:
        if not self.stages.unit.host.device.repeats_plans:
            return self.step_by_step(loop, step, since)
        repeater = Repeater(self.stages, loop, step, since)
        return repeater.natively(_chosen) or repeater.on_views()

    def step_by_step(self, loop: Loop, step: Step, since: int) -> list[int]:
        """The body takes whole arrays and the number of the step, and picks its rows by that."""
        stages, body = self.stages, Body(self.stages, since)
        blanks, number = blank_stacks(loop, step), stand_in(shapes.constant(0, INT64))
        stacks = list(map(stand_in, blanks))
        body.own(number, is_number=True)
        places = [body.own(x) for x in (*[carry.variable for carry in step.carries], *stacks)]

        def picks(row: Node) -> list[Pick]:
            return [Pick(indirect=True), *[Pick(0, axis) for axis in range(row.ndim)]]

        rows = {row: shapes.view(whole, picks(row), row.shape, [number]) for row, whole in step.scanned}
        outputs, carried = substitute(step.outputs, rows), len(step.carries)
        pairs = zip(stacks, outputs[carried:], strict=True)
        outputs[carried:] = [shapes.scatter(stack, y, picks(y), "set", [number]) for stack, y in pairs]
        body.read_from_outside(outputs)
        into = [place if k >= carried or updates_a_part(step.carries[k]) else None for k, place in enumerate(places)]
        # All of the call falls back to the CPU if the step does, unless some function needs the device's arrays.
        body.may_fall_back &= calls_registered_kernels(stages.unit.graph)
        plan = plan_for(body.unit(outputs, into))
        first = stages.new_buffers([*[carry.initial for carry in step.carries], *blanks])
        run = self.loop(directly(plan), loop.course, len(places))
        explain = functools.partial(indented, heading(loop, self.name), [plan])
        stages.steps.call(run, steps.STATIC, *first, *body.takes, explain=explain)
        return stages.steps.unpack(len(places))

    def _add_cond(self, cond: Cond) -> list[int]:
        stages, body = self.stages, Body(self.stages, next_serial())
        sides = [side.copied(cond.args[1:]) for side in cond.sides]
        (predicate,) = stages.buffers_of([cond.predicate])
        body.read_from_outside([*sides[0], *sides[1]])
        plans = [plan_for(body.unit(side, [None] * len(side))) for side in sides]
        run = self.branch(directly(plans[0]), directly(plans[1]), predicate in stages.numbers)
        explain = functools.partial(indented, "run one of these two plans:", plans)
        stages.steps.call(run, steps.STATIC, predicate, *body.takes, explain=explain)
        return stages.steps.unpack(len(sides[0]))

    def add(self, node: Compound) -> list[int]:
        if isinstance(node, Cond):
            return self._add_cond(node)
        assert isinstance(node, Loop)
        since = next_serial()
        step = node.opened() if node.course.length is not None else with_one_condition(node)
        return self.repeat(node, step, since)[len(step.carries) - node.carried :]


def _chosen(truth: Any, if_true: Sequence[Any], if_false: Sequence[Any]) -> Sequence[Any]:
    return if_true if truth else if_false


def add_control(stages: Stages, node: Node) -> list[int]:
    """The buffers of its results, which are packed by rows."""
    assert isinstance(node, Compound)
    own = stages.unit.host.device.add_control(stages, node)
    return Driver(stages).add(node) if own is None else own
