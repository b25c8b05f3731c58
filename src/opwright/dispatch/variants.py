"""Plans a call with symbolic sizes. Such a plan, a variant, serves each call of its family that passes its guards."""

from __future__ import annotations

import array
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opwright.dispatch.cache import plan_in
from opwright.dispatch.choices import IfAnswered
from opwright.dispatch.families import Forward, History, SizedKey
from opwright.dispatch.stages import calls_registered_kernels
from opwright.interop.host import Plan
from opwright.ir import trees
from opwright.ir.graph import Apply, Graph, Output
from opwright.ir.nest import Buffer
from opwright.ir.sizes import SMALL
from opwright.runtime.state import Variant
from opwright.symbolic import program
from opwright.symbolic.scope import Scope
from opwright.symbolic.size import Size, is_symbolic, unguarded, without_scope

if TYPE_CHECKING:
    from opwright.dispatch.call import BoundCall
    from opwright.dispatch.planner import Planner

_LARGEST = 1 << 60
_MOST_WITH_READINGS = 8  # variants; a call tries these one after the other, in Python


class Symbols:
    """A key and its arrays, with sizes in place of the words that may vary. Equal extents are one symbol.

    A symbol is a word of the key, so generated code needs nothing else to evaluate it.
    """

    def __init__(self, key: SizedKey, history: History, forward: Forward | None) -> None:
        self.key, self._history, self._words = key, history, list[Any](key.words)
        self.scope = Scope(forward.scope, [key.words[place] for place in key.inherited]) if forward else Scope()
        self._extents: dict[int, Size] = {}  # by their values
        self._strides: dict[int, Size] = {}
        with self.scope.entered():
            for serial, place in zip(self.scope.ranges, key.inherited, strict=True):
                self.scope.positions[serial], self._words[place] = place, self.scope.sizes[serial]
            self._inherited = {self.scope.value(extent): extent for extent in forward.extents} if forward else {}
            self.buffers: dict[Buffer | None, Buffer] = {buffer: self._sized(buffer, at) for buffer, at in key.arrays}

    def _symbol(self, place: int, known: dict[int, Size], least: int) -> Any:
        """Small sizes are compiled into kernels, so they stay numbers."""
        value = self._words[place]
        if abs(value) < least or not self._history.may_vary(place):
            return value
        if value not in known:
            low, high = (least, _LARGEST) if value > 0 else (-_LARGEST, -least)
            known[value] = self.scope.symbol(value, place, low, high)
        return known[value]

    def _sized(self, buffer: Buffer, places: range) -> Buffer:
        """`places` are those of its extents, each of which its stride follows."""
        words, itemsize = self._words, buffer.dtype.itemsize
        unit = 1 if self.key.format.strides_are_bytes else itemsize
        for place in places:
            inherited = self._inherited.get(words[place])
            words[place] = self._symbol(place, self._extents, SMALL + 1) if inherited is None else inherited
        following: dict[int, Any] = {}  # the strides that would follow from those of the inner axes, by their values
        for place in sorted(places, key=lambda place: (abs(words[place + 1]), -place)):
            stride: Any = following.get(abs(words[place + 1]))
            if type(stride) is Size:
                stride = stride if words[place + 1] > 0 else -stride
            else:
                stride = self._symbol(place + 1, self._strides, (SMALL + 1) * itemsize // unit)
            words[place + 1] = stride
            following |= {self.scope.value(each): each for each in (abs(stride), abs(stride) * words[place])}
        pairs = zip(places, buffer.strides or (), strict=True)
        strides = [words[place + 1] * unit if type(words[place + 1]) is Size else own for place, own in pairs]
        return replace(buffer, shape=tuple([words[place] for place in places]), strides=tuple(strides))

    def note_outcome(self, has_plan: bool) -> None:
        for place, word in enumerate(self._words):
            if type(word) is Size:
                self._history.note_outcome(place, has_plan and is_symbolic(word))

    @property
    def pattern(self) -> bytes:
        pairs = [(0, 0) if type(word) is Size else (word, -1) for word in self._words]
        return array.array("q", [word for pair in pairs for word in pair]).tobytes()

    @property
    def guards(self) -> bytes:
        return program.guarding(self.scope, self._words)


def add_variant(planner: Planner, symbols: Symbols, plain: Graph | None, on_miss: Callable[..., Any]) -> Plan | None:
    """The plan, which is now in the cache; or None if something needs plain sizes.

    `plain` is the graph that those gave, if a user's code has had a hand in it.
    """
    plan = None
    with symbols.scope.entered():
        # Whatever goes wrong here, the call is planned with plain sizes, which raises the error if it is the caller's.
        with contextlib.suppress(Exception):
            made = _planned(planner, symbols, plain, on_miss)
            if made and planner.cache.add_variant(
                symbols.pattern, symbols.guards, made, planner.static, symbols.key.key
            ):
                plan = made
        symbols.note_outcome(plan is not None)
    return plan


def _planned(planner: Planner, symbols: Symbols, plain: Graph | None, on_miss: Callable[..., Any]) -> Plan | None:
    earlier = _with_readings(planner.cache.variants)
    if plain and plain.readings and len(earlier) >= _MOST_WITH_READINGS:
        return None
    call = planner.call.copy(symbols.buffers)
    graph = planner.record(call)
    if not planner.is_lasting(graph) or symbols.scope.is_pinned or not call.keeps_out_apart():
        return None
    if calls_registered_kernels(graph):  # their results are checked against shapes while the plan runs
        return None
    with unguarded():  # a size only passes for an int, so the user's code may have treated it in another way
        if plain and not (call.are_alike(plain, graph) and _containers(planner.call) == _containers(call)):
            return None
    for ask, _ in graph.readings:  # one that involves a size fails here, and not in a later call
        without_scope(ask, call.operands)
    without_scope(repr, _besides_arrays(graph.form))  # so does a size in a result, as in a dictionary's key
    plan = planner.plan(call, graph)
    return IfAnswered(graph.readings, plan, earlier, on_miss) if graph.readings else plan


def _containers(call: BoundCall) -> trees.Structure:
    """Those of its result. A shape with symbolic sizes in it may have a type of our own."""
    return trees.flatten(call.result)[1]


def _besides_arrays(form: Any) -> Any:
    if isinstance(form, Apply):
        return form.function, *map(_besides_arrays, form.items)
    return None if isinstance(form, Output) else form


def _with_readings(variants: Sequence[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    return [variant for variant in variants if type(plan_in(variant[Variant.HOLDER])) is IfAnswered]
