"""Keeps a loop inside one kernel if its carries fit registers, apart from axes along which nothing depends on another.

Whether a step fits is found by lowering it: `compiler/scans.py` gives up on one that does not.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from opwright.compiler.scans import Misfit, StepBuilder
from opwright.compiler.target import Target
from opwright.dtypes import BOOL
from opwright.ir import context, shapes
from opwright.ir.cotangents import gathered
from opwright.ir.elementwise import is_cast
from opwright.ir.kinds import Item, Map
from opwright.ir.kinds.loop import Carry, Course, Loop, Step
from opwright.ir.kinds.recurrence import Lanes, Recurrence
from opwright.ir.node import Node, Shape, walk
from opwright.ir.simplify import expanded
from opwright.ir.sizes import SMALL
from opwright.ir.subgraph import cut_out, stand_in

# Without lanes, and with them. Those that find no register are spilled in every step, but to the nearest cache.
_MOST_CARRIED, _MOST_VECTORS = 192, 48
_MOST_SHARED = 4  # values without the lanes' axes, which each vector of lanes computes again
_MOST_DEPTH = 150  # lowering recurses
_STEPS_AT_ONCE = 1 << 12  # of a loop without a length, which then leaves its kernel so that Ctrl-C can end it


class Fit(NamedTuple):
    lanes: Shape
    takes: list[bool]  # for each output, whether the kernel can compute it


def _axes_in(shape: Shape, lanes: Shape) -> tuple[int, ...]:
    """The first axes that have the lanes' extents, or none."""
    found: list[int] = []
    for axis, extent in enumerate(shape):
        if len(found) < len(lanes) and extent == lanes[len(found)]:
            found.append(axis)
    return tuple(found) if len(found) == len(lanes) else ()


def _candidates(carries: Sequence[Node]) -> Iterator[Shape]:
    """The most lanes first."""
    shape = tuple([n for n in max(carries, key=lambda x: x.size).shape if n != 1])
    large = tuple([n for n in shape if n > SMALL])
    for lanes in dict.fromkeys([*[shape[:rank] for rank in range(len(shape), 0, -1)], large, ()]):
        held = [x.size // functools.reduce(int.__mul__, lanes if _axes_in(x.shape, lanes) else (), 1) for x in carries]
        shared = sum([x.size for x in carries if lanes and not _axes_in(x.shape, lanes)])
        if sum(held) <= (_MOST_VECTORS if lanes else _MOST_CARRIED) and shared <= _MOST_SHARED and 0 not in lanes:
            yield lanes


def _lanes(step: Step, extents: Shape) -> Lanes:
    return Lanes(extents, tuple([_axes_in(y.shape, extents) for y in step.outputs]))


def _depth(step: Step) -> int:
    depths = dict.fromkeys(step.variables, 0)
    since = min([x.serial for x in depths])
    for node in walk(step.outputs, lambda node: () if node in depths else node.args, since):
        depths.setdefault(node, 1 + max([depths.get(arg, 0) for arg in node.args], default=0))
    return max(depths.values())


def _taken(step: Step, lanes: Lanes, required: Container[int]) -> list[bool] | None:
    builder, takes = StepBuilder.on_trial(step, lanes), [False] * len(step.outputs)
    for position in sorted(range(len(takes)), key=lambda position: position not in required):
        cost = builder.cost
        try:
            builder.output(position)
            takes[position] = True
        except Misfit:
            if position in required:
                return None
            builder.cost = cost
    return takes


def best_fit(step: Step, required: Sequence[int]) -> Fit | None:
    """The lanes with which a kernel can compute the `required` outputs, and as many of the others as possible."""
    best, carries = None, [step.carries[k].variable for k in required if k < len(step.carries)]
    for extents in _candidates(carries) if _depth(step) <= _MOST_DEPTH else ():
        takes = _taken(step, _lanes(step, extents), required)
        if takes and (best is None or sum(takes) > sum(best.takes)):
            best = Fit(extents, takes)
        if takes and all(takes):
            break
    return best


def _changes_only_if(carry: Carry) -> Node | None:
    """A mask where which alone a step changes the carry, as in `x[mask] = y` or `count += mask`."""
    variable, _, new = carry
    if type(new) is not Map or variable not in new.args:
        return None
    if new.record.selects and new.args[2] is variable:
        return new.args[0]
    other = new.args[new.args[0] is variable and len(new.args) > 1]
    is_count = new.record.name == "add" and new.dtype.is_integer and is_cast(other) and other.args[0].dtype is BOOL
    return other.args[0] if is_count else None


def _unsettled(step: Step) -> Node:
    """A mask that stays false once it is, and without which nothing changes. Failing that, true."""
    masks = {_changes_only_if(carry) for carry in step.carries}
    mask, rows = masks.pop(), {variable for variable, _ in step.scanned}
    if masks or step.stacked or mask is None or not rows.isdisjoint(walk([mask], since=step.variables[0].serial)):
        return shapes.constant(True, BOOL)
    # Each lane stops by its own elements of the mask, so that must lie along the first axes of every carry.
    rank = max([axis + 1 for axis, extent in enumerate(mask.shape) if extent != 1], default=0)
    is_aligned = all(x.ndim == mask.ndim and x.shape[:rank] == mask.shape[:rank] for x, _, _ in step.carries)
    return mask if is_aligned or not rank else shapes.constant(True, BOOL)


def _recurrence(course: Course, step: Step, going: Node) -> list[Node] | None:
    step = step._replace(stacked=[*step.stacked, going])
    fit = best_fit(step, range(len(step.outputs)))
    if fit is None:
        return None
    lanes, (body, args) = _lanes(step, fit.lanes), cut_out(step.variables, step.outputs)
    given = [*[carry.initial for carry in step.carries], *[whole for _, whole in step.scanned]]
    loop = Recurrence((*given, *args[len(given) :]), body, course, len(step.carries), len(step.scanned), lanes)
    results = loop.items()
    for k, carry in enumerate(step.carries):
        while results[k].ndim > carry.variable.ndim:
            results[k] = shapes.row(results[k], 0)
    return results


def _in_kernel(loop: Loop) -> list[Node] | None:
    step = loop.opened()
    if not step.carries or not all(y.size for y in step.outputs):
        return None
    if loop.course.length is not None:
        return _recurrence(loop.course, step, _unsettled(step))
    state = [stand_in(carry.variable) for carry in step.carries]
    inner = loop.opened([*state, *loop.args[loop.carried :]])
    results = _recurrence(Course(_STEPS_AT_ONCE), inner, inner.variables[0])
    return results and loop.course.run(Step(list(map(Carry, state, loop.args, results))))


def with_one_condition(loop: Loop) -> Step:
    """The step of a loop without a length, with a first carry of rank 0."""

    def anywhere(condition: Node) -> Node:
        return shapes.reshape(gathered(condition, range(condition.ndim)), ())

    step = loop.opened()
    if not step.variables[0].shape:
        return step
    with context.building():
        first, following = anywhere(step.carries[0].initial), anywhere(step.carries[0].next)
    return step._replace(carries=[Carry(stand_in(first), first, following), *step.carries])


def with_recurrences(roots: list[Node], target: Target) -> list[Node]:
    """A loop inside another comes here when the step of that one is planned."""
    results: dict[Node, list[Node] | None] = {}

    def chosen(node: Node) -> Node | None:
        if type(node) is not Item or type(loop := node.compound) is not Loop:
            return None
        if loop not in results:
            results[loop] = _in_kernel(loop)
        found = results[loop]
        return found[node.position] if found else None

    return expanded(roots, chosen) if target.has_recurrences else roots
