"""`range(i)` and `range(i, n)` inside a loop over i, while that has a symbolic step."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from opwright.frontend.rolling.values import formula_of, varies
from opwright.ir import context, numbers
from opwright.ir.affine import affine
from opwright.ir.formulas import Applied, level_of
from opwright.ir.node import Node
from opwright.ir.traced import strong, unboxed


class OpenEnd(NamedTuple):
    """The number of steps of a loop, which differs between the steps of one round it."""

    node: Node  # it is negative for some loops without steps
    formula: Applied
    most: int

    def release(self) -> None:
        """Takes back the guard that keeps it at its present value."""
        if level := level_of(self.formula):
            level.guards[:] = [guard for guard in level.guards if guard[0] is not self.formula]


def _length(step: int, start: int, stop: int) -> int:
    return len(range(start, stop, step))


class MovingRange:
    """An iterator whose items follow the counter of the outer loop."""

    def __init__(self, args: Sequence[Any]) -> None:
        given = [arg if varies(arg) else operator.index(arg) for arg in args[:2]]
        self.start, stop = given if len(given) > 1 else [0, *given]
        self.step = operator.index(args[2]) if len(args) > 2 else 1
        formula = Applied(functools.partial(_length, self.step), [formula_of(self.start), formula_of(stop)])
        self.positions = iter(range(context.current().read(formula)))
        self.open_end: OpenEnd | None = None
        distance = unboxed(stop - self.start if self.step > 0 else self.start - stop)
        if not ((form := affine(distance)) and form.is_constant) and (level := level_of(formula)):
            level.reason = "the number of steps of a loop inside it changes with its counter"
            count = strong(distance) if abs(self.step) == 1 else -(-strong(distance) // abs(self.step))
            self.open_end = OpenEnd(count, formula, -(-numbers.bounds_of(distance)[1] // abs(self.step)))

    def __iter__(self) -> MovingRange:
        return self

    def __next__(self) -> Any:
        return self.item(next(self.positions))

    def item(self, position: Any) -> Any:
        scaled = position if self.step == 1 else position * self.step
        return scaled if type(self.start) is int and not self.start else scaled + self.start
