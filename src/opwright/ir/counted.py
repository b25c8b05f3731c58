"""Makes a loop of a step that has a counter."""

from __future__ import annotations

from collections.abc import Sequence

from opwright.ir import shapes
from opwright.ir.context import Check
from opwright.ir.cotangents import like
from opwright.ir.loops import Carry, build_loop
from opwright.ir.node import Node


def counted_loop(
    steps: range, counter: Node, carries: Sequence[Carry], stacked: Sequence[Node], checks: Sequence[Check] = ()
) -> tuple[list[Node], list[Node]]:
    """As `build_loop`, for a step in which `counter`, a scalar of int64, is each of `steps` in turn."""
    numbers = like(shapes.iota((len(steps),), 0) * steps.step + steps.start, shapes.iota((len(steps),), 0))
    return build_loop(len(steps), carries, [(counter, numbers)], stacked, checks)
