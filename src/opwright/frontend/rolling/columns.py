"""The values that Python's numbers take over the steps of a loop, computed from their formulas alone."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opwright.ir import context
from opwright.ir.formulas import Applied, Level, Symbol, level_of

_FIRST_LOOK = 8  # steps. Most guards that fail do so at once, and a long loop should not be gone through for that.


class Recurrence(NamedTuple):
    """Of a number that is carried. Each is a formula or a constant."""

    initial: Any
    next: Any


def _alike(answer: Any, column: Sequence[Any]) -> int:
    """How many of the first values are the answer."""
    return next(itertools.compress(itertools.count(), map(operator.ne, column, itertools.repeat(answer))), len(column))


class Columns(NamedTuple):
    """A column has a value for each step. It ends before the first step in which Python would raise an error."""

    level: Level
    counter: Symbol
    steps: range
    recurrences: Mapping[Applied, Recurrence]
    length: Applied | None = None  # if there are other numbers of steps in other steps of an outer loop

    def _varies(self, part: Any) -> bool:
        return isinstance(part, Applied) and self.level in part.levels

    def _parts(self, link: Applied) -> Sequence[Any]:
        return () if link is self.counter else self.recurrences.get(link, link.parts)

    def _links(self, formulas: Iterable[Any]) -> list[Applied]:
        """What they are computed from that changes between the steps, parts first."""
        found, pending = set(), list(formulas)
        while pending:
            if self._varies(link := pending.pop()) and link not in found:
                found.add(link)
                pending += self._parts(link)
        return sorted(found, key=operator.attrgetter("serial"))

    def _carried(self, symbols: Sequence[Applied], fixed: Mapping[Any, Any]) -> dict[Applied, list[Any]]:
        """These go step by step, since each step needs the last."""
        links = [link for link in self._links(symbols) if link is not self.counter and link not in symbols]
        values, columns = dict(fixed), {symbol: list[Any]() for symbol in symbols}

        def value(part: Any) -> Any:
            return values[part] if callable(part) else part

        following = [value(self.recurrences[symbol].initial) for symbol in symbols]
        with contextlib.suppress(Exception):
            for step in self.steps:
                values[self.counter] = step
                for symbol, number in zip(symbols, following, strict=True):
                    values[symbol] = number
                    columns[symbol].append(number)
                for link in links:
                    values[link] = link.function(*map(value, link.parts))
                following = [value(self.recurrences[symbol].next) for symbol in symbols]
        return columns

    def _column(self, formula: Any, links: Sequence[Applied], fixed: Mapping[Any, Any]) -> Sequence[Any]:
        symbols = [link for link in links if link in self.recurrences]
        columns: dict[Applied, Sequence[Any]] = {self.counter: self.steps}
        columns |= self._carried(symbols, fixed) if symbols else {}

        def values(part: Any) -> Iterable[Any]:
            if self._varies(part):
                return columns[part]
            return itertools.repeat(fixed[part] if callable(part) else part, len(self.steps))

        for link in links:
            if link not in columns:
                columns[link] = column = list[Any]()
                with contextlib.suppress(Exception):
                    column.extend(map(link.function, *map(values, link.parts)))
        return list(values(formula))

    def formula(
        self, formula: Any, summary: Callable[[Sequence[Any]], Any], pins: Callable[[Any], bool] = lambda part: False
    ) -> Applied:
        """`summary` of its column, as a formula of what is the same in all steps. What it `pins` is read now."""
        links = self._links([formula])
        parts = [formula, *[part for link in links for part in self._parts(link)]]
        free = list(dict.fromkeys([part for part in parts if callable(part) and not self._varies(part)]))

        def function(length: int, *values: Any) -> Any:
            columns = self._replace(steps=range(self.steps.start, self.steps.start + length))
            return summary(columns._column(formula, links, dict(zip(free, values, strict=True))))

        given = [context.current().read(part) if pins(part) else part for part in free]
        return Applied(function, [self.length or len(self.steps), *given])

    def _holding(self, ask: Applied, answer: Any) -> Applied:
        """Going through all the steps for each call would be slow, so what comes from the operands is pinned."""
        return self.formula(ask, lambda column: _alike(answer, column), lambda part: not level_of(part))

    def count_alike(self) -> int:
        """For how many of the steps all the guards hold."""
        count, operands = len(self.steps), context.current().operands
        for most in _FIRST_LOOK, count:
            for guard in self.level.guards:
                looked = min(most, count)
                holding = self._replace(steps=self.steps[:looked])._holding(*guard)(operands)
                count = holding if holding < looked else count
            if count <= most:
                break
        return count

    def period(self, longest: int) -> int:
        """The fewest steps after which the answers of all the guards repeat, as far as a look shows. Otherwise 1."""
        near, operands = self._replace(steps=self.steps[: 3 * longest]), context.current().operands
        if longest < 2 or near.count_alike() == len(near.steps):
            return 1
        columns = [near.formula(ask, list)(operands) for ask, _ in self.level.guards]
        return next((n for n in range(2, longest + 1) if all(each[n:] == each[:-n] for each in columns)), 1)

    def require_alike(self) -> None:
        """An enclosing loop may be rolled only for those of its steps in which the guards hold throughout."""
        for guard in self.level.guards:
            if level_of(holding := self._holding(*guard)):
                context.current().require(Applied(operator.eq, [holding, self.length or len(self.steps)]), True)
