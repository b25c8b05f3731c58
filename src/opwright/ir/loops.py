"""Makes loops and branches of what has been traced, together with the checks that were made inside them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opwright.dtypes import BOOL
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.cotangents import gathered, like
from opwright.ir.differentiate import alias
from opwright.ir.kinds.cond import either
from opwright.ir.kinds.external import Tick
from opwright.ir.kinds.loop import Carry, Course, Step
from opwright.ir.node import OPS, Node, walk
from opwright.ir.subgraph import stand_in

__all__ = ["Carry", "build_cond", "build_loop", "build_while", "checks_since"]


def checks_since(count: int) -> list[Check]:
    """Takes the checks after the first `count` out of the trace."""
    checks = context.current().checks
    found, checks[count:] = checks[count:], []
    return found


def _ticks(checks: Sequence[Check]) -> list[Node]:
    """The check that keeps a call of `ow.external` alive has that call's tick as its values."""
    return list(dict.fromkeys([check.values for check in checks if isinstance(check.values, Tick)]))


def _once(results: list[Node], checks: Sequence[Check]) -> list[Node]:
    """If a call of `ow.external` is inside the loop or the branch, no derivative may make it again."""
    if not _ticks(checks):
        return results
    from opwright.ir.replay import run_once  # other programs start sooner without it

    return run_once(results)


def _passed_on(check: Check, bad: Node, values: Node, error: Any, tick: Node) -> Check:
    """A check from inside a loop or a branch. `tick` is that of the whole, for a loop round it to find."""
    return Check(bad, tick if isinstance(check.values, Tick) else values, error)


def _in_step(error: Callable[[tuple[int, ...], Any], Exception], position: tuple[int, ...], value: Any) -> Exception:
    found = error(position[1:], value)
    return type(found)(f"{found}, in step {position[0]}")


def build_loop(
    length: int,
    carries: Sequence[Carry],
    scanned: Sequence[tuple[Node, Node]],
    stacked: Sequence[Node],
    checks: Sequence[Check] = (),
    reverse: bool = False,
) -> tuple[list[Node], list[Node]]:
    """The last carries, and the stacks. The step is cut out at its variables, which may be any distinct nodes."""
    tick = Tick()
    # Rows that are plainly all alike would be taken for an invariant.
    ticks = [(each, (shapes.iota((length,), 0) < 0) | alias(tick)) for each in _ticks(checks)]
    step = Step(carries, [*scanned, *ticks], stacked)
    variables = set(step.variables)
    since = min([x.serial for x in variables], default=0)
    own = [check for check in checks if not variables.isdisjoint(walk(check[:2], since=since))]
    rows = [node for bad, values, _ in own for node in (bad, shapes.broadcast_to(values, bad.shape))]
    results = _once(Course(length, reverse).run(step._replace(stacked=[*stacked, *rows])), checks)
    stacks = iter(results[len(results) - len(rows) :])
    for check in checks if length else ():
        is_own, error = any(check is each for each in own), functools.partial(_in_step, check.error)
        whole = _passed_on(check, next(stacks), next(stacks), error, tick) if is_own else check
        context.current().checks.append(whole)
    return results[: len(carries)], results[len(carries) : len(results) - len(rows)]


def build_while(carries: Sequence[Carry], checks: Sequence[Check] = ()) -> list[Node]:
    """The last carries. The first is the condition. The loop also ends with the step in which a check fails."""
    going, extra, tick = carries[0].next, [], Tick()
    for bad, values, _ in checks:
        going = like(going & ~shapes.reshape(gathered(bad, range(bad.ndim)), ()), going)
        extra += [Carry(stand_in(x), shapes.zeros_like(x), x) for x in (bad, values)]
    extra += [Carry(each, tick, ~each) for each in _ticks(checks)]
    results = _once(Course(None).run(Step([carries[0]._replace(next=going), *carries[1:], *extra])), checks)
    found = iter(results[len(carries) :])
    for check in checks:
        context.current().checks.append(_passed_on(check, next(found), next(found), check.error, tick))
    return results[: len(carries)]


def build_cond(predicate: Node, sides: Sequence[tuple[Sequence[Node], Sequence[Check]]], since: int) -> list[Node]:
    """The results of the first side if the predicate holds, or else of the second. Both were traced after `since`."""
    checks = [(position, check) for position, (_, own) in enumerate(sides) for check in own]
    first, second = (
        [*results, *[x if owner == position else shapes.zeros_like(x) for owner, check in checks for x in check[:2]]]
        for position, (results, _) in enumerate(sides)
    )
    truth, tick = like(OPS["astype"](predicate, BOOL), shapes.constant(False, BOOL)), Tick()
    inside = [check for _, check in checks]
    made = _once(either(truth | alias(tick) if _ticks(inside) else truth, first, second, since), inside)
    found = iter(made[len(sides[0][0]) :])
    for _, check in checks:
        context.current().checks.append(_passed_on(check, next(found), next(found), check.error, tick))
    return made[: len(sides[0][0])]
