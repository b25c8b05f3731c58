"""Python's lists and real arrays tell nobody how they are used, so a symbolic step gets these in their place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from opwright.frontend.rolling.sources import item_of
from opwright.frontend.rolling.values import Unlike, is_array, lifted, varies
from opwright.ir.refusals import refuse
from opwright.ir.traced import Traced, Variable


class Watched(Traced):
    """It counts as traced, so that a function which lets it escape is refused, and then run without rolling."""

    __slots__ = ("real",)
    real: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    @property
    def variable(self) -> NoReturn:  # type: ignore[override]
        refuse("Using the whole of a list that a loop indexes or appends to", "do so after the loop")

    def __len__(self) -> int:
        return len(self.real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


class Table(Watched):
    """One that the step only reads items of."""

    __slots__ = ("_roots",)

    def __init__(self, real: Any, roots: set[Variable]) -> None:
        self.real, self._roots = real, roots

    def __getitem__(self, key: Any) -> Any:
        if type(self.real) not in (list, tuple):
            items = key if type(key) is tuple else [key]
            parts = [end for item in items for end in ((item.start, item.stop) if type(item) is slice else [item])]
            whole = lifted(self.real) if any(varies(x) or is_array(x) for x in parts) else None
            return (self.real if whole is None else whole)[key]
        if varies(key):
            try:
                return item_of(self.real, key, self._roots)
            except Unlike:
                pass
        return self.real[key]


def _as_a_whole(function: Any) -> Any:
    def method(self: Growing, *args: Any) -> Any:
        self.is_exposed = True
        return function(self.real, *args)

    return method


class Growing(Watched):
    """A list that each step appends to. Only its last few items can be read alike by all the steps."""

    __slots__ = ("_distance", "_tail", "is_exposed", "length", "needs")

    def __init__(self, real: list[Any], tail: Callable[[int], Any], distance: Callable[[Any], int | None]) -> None:
        """`tail` gives an item by how far it was from the end, and `distance` says that for a changing index."""
        self.real, self._tail, self._distance, self.length = real, tail, distance, len(real)
        self.is_exposed = False  # whether the step has used it in a way that depends on its length
        self.needs = 0  # how many items the step must find there, to do what it has done

    def append(self, item: Any) -> None:
        self.real.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self.real.extend(items)

    def __iadd__(self, items: Any) -> Any:
        self.extend(items)
        return self

    def __add__(self, items: Any) -> Any:
        self.is_exposed = True
        return self.real + items

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice:
            self.is_exposed = True
            return self.real[key]
        distance = self._distance(key) if varies(key) else None
        if distance is None and (key := operator.index(key)) >= 0:
            self.is_exposed |= key >= self.length or not is_array(self.real[key])  # anything else might be changed
            return self.real[key]
        position = len(self.real) + key if distance is None else self.length + distance
        if not 0 <= position < self.length:
            return self.real[key if distance is None else position]
        self.needs = max(self.needs, self.length - position)
        return self._tail(position - self.length)

    def __bool__(self) -> bool:
        self.is_exposed |= not self.real
        self.needs = max(self.needs, 1)
        return bool(self.real)

    def __getattr__(self, name: str) -> Any:
        self.is_exposed = True
        return getattr(self.real, name)

    __len__, __iter__, __reversed__, __repr__ = map(_as_a_whole, (len, iter, reversed, repr))
    __contains__, __eq__ = map(_as_a_whole, (operator.contains, operator.eq))
    __setitem__, __delitem__ = map(_as_a_whole, (operator.setitem, operator.delitem))
