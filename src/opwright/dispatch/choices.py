"""Plans for calls that are alike, except in something that Python looked at while it traced them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from opwright.dispatch.cache import plan_in
from opwright.interop.host import Plan, directly
from opwright.ir.context import Reading
from opwright.ir.node import Formula
from opwright.runtime.native import runtime

_MOST_PLANS = 256


class _Fork(NamedTuple):
    ask: Formula
    by_answer: dict[Hashable, Any]  # a further fork, or a plan


def _key(answer: Any) -> Hashable:
    """Text tells -0.0 from 0.0, and makes NaN equal to itself."""
    if type(answer) is float:
        return answer.hex()
    return repr(answer) if type(answer) in (list, complex) else answer


class Choices:
    """A decision tree, since what a function looks at next depends on the answers that it has had so far."""

    def __init__(self, on_miss: Callable[..., Any]) -> None:
        self._on_miss, self._count = on_miss, 0
        self._root: dict[Hashable, Any] = {}

    def add(self, readings: Sequence[Reading], plan: Plan) -> None:
        if self._count >= _MOST_PLANS:
            self._root, self._count = {}, 0
        branches, key = self._root, None
        for ask, answer in readings:
            branches, key = branches.setdefault(key, _Fork(ask, {})).by_answer, _key(answer)
        branches[key] = directly(plan)
        self._count += 1

    def find(self, operands: Sequence[Any]) -> Callable[..., Any] | None:
        found = self._root.get(None)
        while type(found) is _Fork:
            found = found.by_answer.get(_key(found.ask(operands)))
        return found

    def explain(self, code: bool) -> str:
        return f"one of {self._count} plans, chosen by Python"

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        return (self.find(operands) or self._on_miss)(static, out, accumulate, *operands)


class IfAnswered:
    """A plan for many sizes, which also holds only for the answers that its trace got. It is called with the key."""

    def __init__(
        self, readings: Sequence[Reading], plan: Plan, earlier: list[tuple[Any, ...]], on_miss: Callable[..., Any]
    ) -> None:
        """`earlier` has the variants to try otherwise."""
        self._expected = [(ask, _key(answer)) for ask, answer in readings]
        self._run, self.explain, self._earlier, self._on_miss = directly(plan), plan.explain, earlier, on_miss

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        for ask, answer in self._expected:
            if _key(ask(operands)) != answer:
                holder = runtime().first_serving(self._earlier, static)
                return (plan_in(holder) if holder else self._on_miss)(static, out, accumulate, *operands)
        return self._run(static, out, accumulate, *operands)
