"""Iterating over a traced array. It is apart from the rest, since the arrays' own modules import it."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from types import FrameType
from typing import Any


class Rows:
    """An iterator over the first axis of a traced array or list."""

    def __init__(self, whole: Any, positions: range) -> None:
        self.whole, self.positions = whole, iter(positions)
        self.is_skipping = False  # whether nothing will look at its items

    def __iter__(self) -> Rows:
        return self

    def __next__(self) -> Any:
        position = next(self.positions)
        return None if self.is_skipping else self.whole[position]


def iterate(whole: Any, caller: FrameType) -> Iterator[Any]:
    """The `__iter__` of a traced array or list."""
    rows = Rows(whole, range(len(whole)))
    driven: Iterator[Any] = importlib.import_module(f"{__package__}.session").driven(rows, caller)
    return driven
