"""Iterating over a traced array. It is apart from the rest, since the arrays' own modules import it."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from opwright.frontend.rolling.liveness import is_getting_iterator
from opwright.symbolic.size import Size, pinned

_MOST_GUARDS = 8  # that an iterator leaves on a symbolic size, one for each step, before it pins that


class Positions:
    """Counts up to a symbolic size, which stays symbolic if one loop takes all the steps."""

    def __init__(self, start: int, stop: Any) -> None:
        self.start, self.stop, self._taken = start, stop, 0

    def __iter__(self) -> Positions:
        return self

    def __next__(self) -> int:
        self._taken += 1
        self.stop = pinned(self.stop) if self._taken > _MOST_GUARDS else self.stop
        if self.start >= self.stop:
            raise StopIteration
        self.start += 1
        return self.start - 1

    def finish(self) -> None:
        self.stop = self.start


class Rows:
    """An iterator over the first axis of a traced array or list."""

    def __init__(self, whole: Any, positions: Iterable[int]) -> None:
        self.whole, self.positions = whole, iter(positions)
        self.is_skipping = False  # whether nothing will look at its items

    def __iter__(self) -> Rows:
        return self

    def __next__(self) -> Any:
        position = next(self.positions)
        return None if self.is_skipping else self.whole[position]


def iterate(whole: Any, caller: FrameType) -> Iterator[Any]:
    """The `__iter__` of a traced array or list."""
    length = whole.shape[0] if hasattr(type(whole), "shape") and whole.ndim else len(whole)
    rows = Rows(whole, Positions(0, length) if type(length) is Size else range(length))
    if not is_getting_iterator(caller):
        return rows
    driven: Iterator[Any] = importlib.import_module(f"{__package__}.session").driven(rows, caller)
    return driven
