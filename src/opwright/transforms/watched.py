"""Guards as a search makes them, and as generated code reads them."""

from __future__ import annotations

import array
import itertools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from opwright.frontend.usage import Missing, contents
from opwright.runtime.words import Guard

Watched = tuple[Guard, Any, Any, Any]  # a kind, a holder, a detail and what is expected, as objects and not addresses

_WORDS, _EXPECTED = 4, 3  # of a guard, and the place of the last
_NUMBERS = frozenset([bool, int, float, complex, np.float32, np.float64, np.int64])
_RENEWABLE = (Guard.NAME, Guard.CELL, Guard.ITEMS)


def words_of(guards: Iterable[Watched]) -> list[int]:
    words: list[int] = []
    memory = Guard.MEMORY
    for kind, holder, detail, expected in guards:
        words += kind, detail if kind is memory else id(holder), id(detail), 0 if expected is Missing else id(expected)
    return words


def items_of(container: Any) -> tuple[Any, ...]:
    """Of a list, or the keys and values of a dictionary in turn."""
    return tuple(container.copy() if type(container) is list else itertools.chain(*container.copy().items()))


def _is_alike(before: Any, now: Any) -> bool:
    return now is before or (type(now) in _NUMBERS and type(before) in _NUMBERS)


class Numbers:
    """The guards that expect numbers. A holder that is `unowned` is kept as a weak reference to its object."""

    def __init__(self, unowned: Mapping[int, weakref.ref[Any]]) -> None:
        self._unowned = unowned
        self._guards: list[tuple[int, Watched]] = []

    def add(self, guards: Iterable[Watched], first: int) -> None:
        """Their words begin at `first`."""
        items = Guard.ITEMS
        for position, (kind, holder, detail, expected) in enumerate(guards):
            if type(expected) in _NUMBERS or (kind is items and not _NUMBERS.isdisjoint(map(type, expected))):
                guard = kind, self._unowned.get(id(holder), holder), detail, expected
                self._guards += [(first + _WORDS * position + _EXPECTED, guard)] if kind in _RENEWABLE else ()

    def put_into(self, words: array.array[int]) -> list[Any] | None:
        """Makes the words expect the present numbers, and gives what they refer to. None if more has changed."""
        values = []
        for place, (kind, holder, name, before) in self._guards:
            if type(holder) is weakref.ref:
                holder = getattr(holder(), "__dict__", {})
            if kind is Guard.ITEMS:
                now = items_of(holder)
                is_alike = len(now) == len(before) and all(map(_is_alike, before, now))
            else:
                now = contents(holder) if kind is Guard.CELL else holder.get(name)
                is_alike = type(now) in _NUMBERS
            if not is_alike:
                return None
            values.append(now)
            words[place] = id(now)
        return values
