"""Families of calls, whose keys differ only in sizes. A size becomes a symbol once it has varied within its family."""

from __future__ import annotations

import array
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opwright.dispatch.call import BoundCall, is_bare
from opwright.ir.nest import Buffer
from opwright.runtime.state import KeyFormat

if TYPE_CHECKING:
    from opwright.symbolic.scope import Scope

_MOST_FAILURES = 2  # in a row; one may be chance, as when the rows are just as many as the columns


class Forward(NamedTuple):
    """What a backward pass takes over from a plan for many sizes. Its last attribute has the values of the symbols."""

    scope: Scope
    extents: Sequence[Any]  # the symbolic ones among the forward pass's operands and results


class History:
    """Of one family, by the places in its keys."""

    def __init__(self, first: Sequence[int]) -> None:
        self._first = first
        self._failures: dict[int, int] = {}  # for each place that has varied, how often its symbol had to be pinned

    def note(self, words: Sequence[int]) -> None:
        for place, (word, first) in enumerate(zip(words, self._first, strict=True)):
            if word != first:
                self._failures.setdefault(place, 0)

    def note_outcome(self, place: int, stayed_symbolic: bool) -> None:
        self._failures[place] = 0 if stayed_symbolic else self._failures.get(place, 0) + 1

    def may_vary(self, place: int) -> bool:
        return self._failures.get(place, _MOST_FAILURES) < _MOST_FAILURES

    @property
    def has_varying(self) -> bool:
        return any(map(self.may_vary, list(self._failures)))  # a copy, since another thread may add to it


class SizedKey:
    """The key of a call, with the places of its arrays' extents, and of the values of a forward pass's symbols."""

    def __init__(self, key: bytes, key_format: KeyFormat, call: BoundCall, inherited: int) -> None:
        self.key, self.format, self.words = key, key_format, array.array("q", key).tolist()
        self.arrays: list[tuple[Buffer, range]] = []
        place, arguments = key_format.header, (call.out, call.accumulate, *call.operands)
        for thing, buffer in zip(arguments, (call.target, None, *call.inputs), strict=True):
            if buffer is None or is_bare(thing):
                place += 2 if type(thing) is int else 1
            else:
                start = place + key_format.array_header
                place = start + 2 * len(buffer.shape)
                self.arrays.append((buffer, range(start, place, 2)))
        # A key ends with the attributes, where each integer is a tag and its value.
        self.inherited = range(len(self.words) - 2 * inherited + 1, len(self.words), 2)

    @property
    def family(self) -> Hashable:
        words = list(self.words)
        for _, places in self.arrays:
            words[places.start : places.stop] = [0] * (2 * len(places))
        for place in self.inherited:
            words[place] = 0
        return tuple(words)
