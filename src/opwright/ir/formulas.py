"""How Python computes a run-time number: from the operands of a call, and from what changes between a loop's steps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

_serials = itertools.count()


class Applied:
    """A function of parts, each of which is a formula or a number.

    A long chain of them is evaluated without recursion, and each link once.
    """

    def __init__(self, function: Callable[..., Any], parts: Sequence[Any]) -> None:
        self.function, self.parts, self.serial = function, parts, next(_serials)  # its parts are older
        self.reads_operands: bool = any(p.reads_operands if isinstance(p, Applied) else callable(p) for p in parts)
        self.levels: frozenset[Level] = frozenset([level for part in parts for level in open_levels(part)])

    def __call__(self, operands: Sequence[Any]) -> Any:
        values: dict[Applied, Any] = {}
        pending = [self]
        while pending:
            parts = pending[-1].parts
            if missing := [part for part in parts if isinstance(part, Applied) and part not in values]:
                pending += missing
                continue
            given = [values[p] if isinstance(p, Applied) else p(operands) if callable(p) else p for p in parts]
            link = pending.pop()
            values[link] = link.function(*given)
        return values[self]


class Level:
    """The step of a Python loop that is being traced in place of all its steps. Loops inside it have deeper levels."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.is_open = True  # once the step has ended, its symbols are constants
        self.guards: list[tuple[Applied, Any]] = []  # what Python has looked at, and the answer in this step
        self.tables: list[Any] = []  # the nodes of numbers that only Python can compute
        self.reason: str | None = None  # why the step is like no other, if that is known


class Symbol(Applied):
    """A number that changes between the steps of a loop. Its one part is its value in the step that is traced."""

    def __init__(self, level: Level, present: Any) -> None:
        super().__init__(lambda value: value, [present])
        self.levels |= {level}
        self.level = level


def open_levels(formula: Any) -> list[Level]:
    return [level for level in formula.levels if level.is_open] if isinstance(formula, Applied) else []


def level_of(formula: Any) -> Level | None:
    """The innermost loop between whose steps it changes."""
    return max(open_levels(formula), key=lambda level: level.depth, default=None)
