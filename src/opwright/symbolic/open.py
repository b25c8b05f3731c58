"""Sizes for a graph that is traced once and must then serve them all, as in an exported program."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from opwright.symbolic import expressions
from opwright.symbolic.scope import Scope
from opwright.symbolic.size import Size

LEAST, _LARGEST = 2, 1 << 60  # As in PyTorch, a graph for any size is traced as if that were neither 0 nor 1.
_MOST_COMBINED = 3  # sizes; with more, only each alone and all together may be 1


class OpenScope(Scope):
    """Its symbols are the dynamic sizes of a library's compiler."""

    is_open = True
    is_derived = False  # whether it gives the symbols of another scope other ranges

    def __init__(self) -> None:
        super().__init__()
        self.extents: set[int] = set()  # the serials of the symbols that are more than a stride

    def size(self, thing: Any) -> Any:
        """It turns one of the library's dynamic sizes into ours, and leaves the rest alone."""
        raise NotImplementedError

    def hand_over_guards(self) -> None:
        raise NotImplementedError

    def new_symbol(self, value: int) -> Size:
        return self.symbol(value, len(self.ranges), LEAST, _LARGEST)

    def _child(self, values: Sequence[int], is_pinned: Callable[[int], bool]) -> Self:
        child = copy.copy(self)
        Scope.__init__(child, self, values)
        child.is_derived = True
        for serial, value in zip(self.ranges, values, strict=True):
            if is_pinned(value):
                child.ranges[serial], child._has_pins = (value, value), True
        return child

    def at(self, values: Sequence[int]) -> Self:
        return self._child(values, lambda value: True)

    def with_shortcuts(self) -> Self:
        """A scope in which tracing takes the ways that it would take for plain numbers."""
        child = self._child(self.symbol_values, lambda value: False)
        child.is_open = False
        return child

    def with_small_sizes(self) -> Iterator[Self]:
        """A scope for each set of sizes that are 1, and for each size that is 0.

        Symbols with one value change together. The library may learn only later that they are the same.
        """
        free = [serial for serial in sorted(self.extents) if self.ranges[serial][0] < self.ranges[serial][1]]
        sizes = list(dict.fromkeys([self.values[serial] for serial in free]))
        counts = range(1, len(sizes) + 1) if len(sizes) <= _MOST_COMBINED else (1, len(sizes))
        ones = [dict.fromkeys(group, 1) for count in counts for group in itertools.combinations(sizes, count)]
        for small in (*ones, *[{size: 0} for size in sizes]):
            pairs = zip(self.ranges, self.symbol_values, strict=True)
            yield self._child([small.get(n, n) if serial in free else n for serial, n in pairs], LEAST.__gt__)

    def conditions(self, symbol: Callable[[Size], Any], among: Callable[[int], bool]) -> list[Any]:
        """The ranges and then the guards, as data. Those that have a symbol which is not `among` these are left out."""
        found: list[Any] = []
        for serial, (low, high) in self.ranges.items():
            if among(serial):
                size = symbol(self.sizes[serial])
                found.append(["equal" if low == high else "less_equal", low, size])
                if low < high < _LARGEST:
                    found.append(["less_equal", size, high])
        for size, value in {size.serial: (size, value) for size, value in self.guards}.values():
            if (serials := expressions.symbols_in(self, size)) and all(map(among, serials)):
                found.append(["equal", expressions.written(size, symbol), value])
        return found
