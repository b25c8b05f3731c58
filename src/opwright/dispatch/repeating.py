"""Loops on the CPU, whose bodies take the rows themselves as operands.

Generated code repeats a body that has only launches. Python repeats any other, on NumPy's views.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opwright.backends import steps
from opwright.backends.device import Repetition
from opwright.backends.steps import directly
from opwright.compiler.lower import copied_inputs
from opwright.dispatch.bodies import Body, blank_stacks, heading, indented, updates_a_part
from opwright.dispatch.stages import Stages, has_stages, plan_for
from opwright.dtypes import INT64
from opwright.interop.host import CompilationUnit
from opwright.ir import context, shapes
from opwright.ir.graph import Apply, Operand
from opwright.ir.kinds import Input, Scatter, View
from opwright.ir.kinds.loop import Carry, Loop, Step
from opwright.ir.nest import Buffer
from opwright.ir.node import Node
from opwright.ir.rewrite import substitute
from opwright.ir.subgraph import stand_in

Choice = Callable[[Any, Sequence[Any], Sequence[Any]], Sequence[Any]]  # (0 or 1, the arrays for 1, those for 0)


class _Rows(NamedTuple):
    """Where the rows of a scanned array lie in a buffer."""

    buffer: int
    layout: Buffer  # of one row
    start: int  # in bytes from the buffer's first element
    stride: int

    def view(self, length: int, array: Any) -> Any:
        """NumPy's view of all the rows."""
        if not self.layout.nbytes:
            return np.empty((length, *self.layout.shape), array.dtype)
        first = as_strided(array, (2,), (self.start,))[1:]
        return as_strided(first, (length, *self.layout.shape), (self.stride, *(self.layout.strides or ())))


def _rows_of(stages: Stages, wholes: Sequence[Node]) -> list[_Rows]:
    """A view is never copied, since the body can have any strides."""
    views = [
        x if type(x) is View and not x.indices and x not in stages.stored else shapes.rows(x, 0, x.shape[0])
        for x in wholes
    ]
    found = []
    for view, buffer in zip(views, stages.buffers_of([view.args[0] for view in views]), strict=True):
        assert isinstance(view, View)
        layout, start, strides = stages.layouts[buffer], 0, [0] * view.ndim
        for pick, stride in zip(view.picks, layout.strides or (), strict=True):
            start += pick.offset * stride
            if pick.axis is not None:
                strides[pick.axis] += pick.step * stride
        found.append(
            _Rows(buffer, replace(layout, shape=view.shape[1:], strides=tuple(strides[1:])), start, strides[0])
        )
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


def _keeps_the_rest(write: Scatter, position: int) -> bool:
    """Whether it sets the same part of that input in every step."""
    return (
        write.combine == "set" and not write.indices and type(write.base) is Input and write.base.position == position
    )


class Repeater:
    """The body's inputs are the carries, a row of each stack, a row of each scanned array, and the invariants."""

    def __init__(self, stages: Stages, loop: Loop, step: Step, since: int) -> None:
        if loop.course.length is None:
            with context.building():
                count = stand_in(zero := shapes.constant(0, INT64))
                step = step._replace(carries=[*step.carries, Carry(count, zero, count + 1)])
        self._stages, self._loop, self._step = stages, loop, step
        self._rows, self._body = _rows_of(stages, [whole for _, whole in step.scanned]), Body(stages, since)
        for node in (*[carry.variable for carry in step.carries], *map(stand_in, step.stacked)):
            self._body.own(node)
        for (row, _), rows in zip(step.scanned, self._rows, strict=True):
            self._body.own(row, rows.layout)
        self._body.read_from_outside(step.outputs)
        self._first = [*[carry.initial for carry in step.carries], *blank_stacks(loop, step)]

    def natively(self, choose: Choice) -> list[int] | None:
        """The buffers of the results, or None if the body has more than launches."""
        outputs, swapping = self._step.outputs, _swapping(self._step)
        for source, k in swapping.items():
            outputs[k], outputs[source] = outputs[source], outputs[k]
        unit = self._body.unit(outputs, range(len(outputs)))
        return None if has_stages(unit.graph) else self._repeated(unit, swapping, choose)

    def on_views(self) -> list[int]:
        stages, step, (length, reverse, _) = self._stages, self._step, self._loop.course
        carried, count, rows = len(step.carries), len(step.outputs), self._rows
        into = [k if k >= carried or updates_a_part(step.carries[k]) else None for k in range(count)]
        plan = plan_for(self._body.unit(step.outputs, into))
        run_step = directly(plan)

        def run(static: Any, *operands: Any) -> Any:
            state, stacks, invariants = operands[:carried], operands[carried:count], operands[count + len(rows) :]
            wholes = [*stacks, *[each.view(length or 0, x) for each, x in zip(rows, operands[count:], strict=False)]]
            while length is None and state[0]:
                state = run_step(static, None, False, *state, *invariants)
            for t in range(length or 0)[:: -1 if reverse else 1]:
                state = run_step(static, None, False, *state, *[x[t, ...] for x in wholes], *invariants)[:carried]
            return *state, *stacks

        operands = [*stages.new_buffers(self._first), *[each.buffer for each in rows], *self._body.takes]
        explain = functools.partial(indented, heading(self._loop, "Python"), [plan])
        stages.steps.call(run, steps.STATIC, *operands, explain=explain)
        return stages.steps.unpack(count)

    def _repeated(self, unit: CompilationUnit, swapping: dict[int, int], choose: Choice) -> list[int]:
        """The body writes into its operands. Between steps, the executor moves the rows on, and swaps some carries."""
        stages, body, (length, reverse, _) = self._stages, self._body, self._loop.course
        carried, outputs = len(self._step.carries), unit.graph.outputs
        results = [(y.node, unit.inputs[position]) for position, y in enumerate(outputs)]
        copied = {buffer.position for buffer in copied_inputs(unit.inputs, results, ())}
        doubled = [k for k in range(carried) if k in copied and k not in (*swapping, *swapping.values())]
        spares = [shapes.blank(outputs[k].node.shape, outputs[k].node.dtype) for k in doubled]
        for k, spare in zip(doubled, spares, strict=True):
            swapping[k] = outputs[k].into = body.own(stand_in(spare))
        for place, k in enumerate(doubled):
            if isinstance(new := outputs[k].node, Scatter) and _keeps_the_rest(new, k):
                # If both buffers start alike, they agree for good on whatever the steps leave alone, such as a border.
                in_other = new.with_args((Input(new.shape, new.dtype, swapping[k]), new.updates))
                for output, node in zip(outputs, substitute([y.node for y in outputs], {new: in_other}), strict=True):
                    output.node = node
                spares[place] = self._first[k]
        moves = [(k, 0, unit.inputs[k].nbytes) for k in range(carried, len(outputs))]
        moves += [(position, each.start, each.stride) for position, each in enumerate(self._rows, len(outputs))]
        if reverse and length:
            moves = [(position, start + (length - 1) * stride, -stride) for position, start, stride in moves]
        unit.inputs, unit.repetition = body.layouts, Repetition(length, moves, list(swapping.items()))
        # The plan hands back the operands that it has written, since on XLA those are new arrays.
        written = [*range(len(outputs)), *range(len(unit.inputs) - len(spares), len(unit.inputs))]
        unit.form = Apply(None, list(map(Operand, written)))
        plan, made = unit.host.plan(unit), stages.new_buffers([*self._first, *spares])
        operands = [*made[: len(outputs)], *[each.buffer for each in self._rows], *body.takes, *made[len(outputs) :]]
        explain = functools.partial(indented, heading(self._loop, "generated code"), [plan])
        no_out = stages.steps.constant(None), stages.steps.constant(False)
        stages.steps.call(directly(plan), steps.STATIC, *no_out, *operands, explain=explain)
        last = dict(zip(written, stages.steps.unpack(len(written)), strict=True))
        partners = swapping | {second: first for first, second in swapping.items()}
        after_even = [last[position] for position in range(len(outputs))]
        after_odd = [last[partners.get(position, position)] for position in range(len(outputs))]
        if length is not None:
            return after_odd if length % 2 else after_even
        stages.steps.call(functools.partial(_by_parity, choose), *after_even, *after_odd)
        return stages.steps.unpack(carried)


def _by_parity(choose: Choice, *arrays: Any) -> Sequence[Any]:
    """The carries as they lie after an even number of steps, and then after an odd one. The last counts the steps."""
    carried = len(arrays) // 2
    return choose(arrays[carried - 1] % 2, arrays[carried:], arrays[:carried])
