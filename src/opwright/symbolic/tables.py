"""Dictionaries whose keys may hold sizes.

An ordinary one would hash a size, and so pin it. These compare sizes instead, which leaves guards both where two keys
are equal and where they are not.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, MutableMapping
from typing import Any, TypeVar

from opwright.symbolic.size import Size, active

_NUMBERS = (int, float, Size)

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


def spelled(number: Any) -> Hashable:
    """A number as part of a key. It tells 1 from 1.0 and 0.0 from -0.0, and makes NaN equal to itself."""
    if active.get() is None or number != number or number == 0:
        return repr(number)
    return number.__class__, number


def _without_numbers(key: Any) -> Hashable:
    if isinstance(key, tuple):
        return tuple([None if type(item) in _NUMBERS else _without_numbers(item) for item in key])
    return None if type(key) in _NUMBERS else key


class _Compared(MutableMapping[_Key, _Item]):
    def __init__(self) -> None:
        self._places: dict[Hashable, list[int]] = {}  # of the keys that differ only in their numbers
        self._keys: list[_Key] = []
        self._items: list[_Item] = []

    def _place(self, key: _Key) -> tuple[int | None, list[int]]:
        alike = self._places.setdefault(_without_numbers(key), [])
        return next((place for place in alike if self._keys[place] == key), None), alike

    def __getitem__(self, key: _Key) -> _Item:
        place = self._place(key)[0]
        if place is None:
            raise KeyError
        return self._items[place]

    def __setitem__(self, key: _Key, item: _Item) -> None:
        place, alike = self._place(key)
        if place is not None:
            self._items[place] = item
            return
        alike.append(len(self._keys))
        self._keys.append(key)
        self._items.append(item)

    def __delitem__(self, key: _Key) -> None:
        raise TypeError("nothing is removed from a table")

    def __iter__(self) -> Iterator[_Key]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def table() -> MutableMapping[Any, Any]:
    return {} if active.get() is None else _Compared()
