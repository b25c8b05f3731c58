"""Keeps traced values out of the user's objects, where they would be of no use once the function has returned."""

from __future__ import annotations

import collections
import gc
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from opwright.frontend.purity import package_of
from opwright.frontend.reach import ATOMS, CONTAINERS, Reach, slot_value, slots_of
from opwright.frontend.usage import Missing, contents
from opwright.ir import traced
from opwright.ir.refusals import TraceError


def holds_traced(things: Iterable[Any], known: Collection[int] = ()) -> bool:
    """Whether there is a traced value among them, or inside one. Objects with the `known` ids are passed over."""
    pending, seen = list(things), set()
    while pending:
        thing = pending.pop()
        kind = type(thing)
        if kind in ATOMS or id(thing) in seen or id(thing) in known:
            continue
        seen.add(id(thing))
        if traced.is_symbolic(thing):
            return True
        if kind is FunctionType:
            pending += [thing.__closure__, thing.__defaults__, thing.__kwdefaults__]
        elif kind is np.ndarray:
            pending += thing.flat if thing.dtype == object else ()
        elif not issubclass(kind, type | ModuleType | FrameType) and package_of(kind) not in ("opwright", "logging"):
            pending += gc.get_referents(thing)
    return False


def _state(holder: Any) -> dict[Any, Any] | list[Any]:
    kind = type(holder)
    if issubclass(kind, dict):
        return dict(holder.items()) if kind is collections.OrderedDict else dict.copy(holder)
    if issubclass(kind, CONTAINERS):
        return list(holder)
    if kind is CellType:
        return {"cell_contents": contents(holder)}
    if kind is np.ndarray:
        return list(holder.flat)
    if issubclass(kind, type):
        return dict(vars(holder))
    return {slot.__name__: slot_value(slot, holder) for slot in slots_of(kind)}


def _flat(state: dict[Any, Any] | list[Any]) -> list[Any]:
    return [*state, *state.values()] if isinstance(state, dict) else state


def mapped_state(holder: Any, function: Callable[[Any], Any]) -> Any:
    """What it holds now, as `restore` takes it, with `function` applied to each item."""
    state = _state(holder)
    return {key: function(item) for key, item in state.items()} if isinstance(state, dict) else [*map(function, state)]


def new_items(holder: Any, before: Any) -> list[Any]:
    old = set(map(id, _flat(before)))
    return [item for item in _flat(_state(holder)) if id(item) not in old]


def restore(holder: Any, state: Any) -> None:
    if isinstance(holder, dict):  # key by key, since it may be a module that other threads are using
        for key in [key for key in holder if key not in state]:
            del holder[key]
        holder.update(state)
    elif isinstance(holder, set | list | collections.deque):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(state)
    elif type(holder) is np.ndarray:
        for position, item in enumerate(state):
            holder.flat[position] = item
    else:
        now: Any = _state(holder)
        base: Any = type if isinstance(holder, type) else object  # whose methods get past a frozen dataclass's
        for name in state.keys() | now.keys():
            if (value := state.get(name, Missing)) is Missing and now.get(name, Missing) is not Missing:
                base.__delattr__(holder, name)
            elif value is not now.get(name, Missing):
                base.__setattr__(holder, name, value)


class Snapshot:
    """What some objects hold now, each with its name."""

    def __init__(self, holders: Iterable[tuple[Any, str]]) -> None:
        self._states: list[tuple[Any, str, Any]] = []
        self._empty: list[tuple[Any, str]] = []  # dictionaries, which are common enough to have a quicker way
        for holder, name in holders:
            if type(holder) in (dict, collections.OrderedDict) and not holder:
                self._empty.append((holder, name))
            else:
                self._states.append((holder, name, _state(holder)))

    def changes(self) -> list[tuple[Any, str, Any]]:
        """Each that has changed, with its name and what it held."""
        found: list[tuple[Any, str, Any]] = [(holder, name, {}) for holder, name in self._empty if holder]
        for holder, name, state in self._states:
            before, now = _flat(state), _flat(_state(holder))
            if len(before) != len(now) or any(map(operator.is_not, before, now)):
                found.append((holder, name, state))
        return found

    def restore(self) -> None:
        for holder, _, state in self.changes():
            restore(holder, state)


def containers_in(tree: Any) -> Iterator[tuple[Any, str]]:
    kind = type(tree)
    if issubclass(kind, dict | list):
        yield tree, ""
    if issubclass(kind, dict | list | tuple):
        items = tree.values() if issubclass(kind, dict) else tree
        for item in () if ATOMS.issuperset(map(type, items)) else items:
            yield from containers_in(item)


def changed_names(holder: Any, before: Any) -> list[Any]:
    """The keys or the attributes that have new values. If some of those hold traced values, they alone."""
    now = _state(holder)
    if not isinstance(now, dict):
        return []
    names = [key for key in now if type(key) is str and now[key] is not before.get(key)]
    return [name for name in names if holds_traced([now[name]])] or names


class Escapes:
    """Made before a function runs."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._misses = [function.cache_info().misses for function in reach.cached]
        self._snapshot = Snapshot(
            (holder, name)
            for holder, name in (reach.holders if reach.stores or reach.runs_other_code else ())
            if not reach.is_passed_over(holder)
        )

    def undo(self) -> TraceError | None:
        """If a traced value has been left anywhere, put everything back as it was, and give the refusal."""
        self._clear_caches()
        changes = self._snapshot.changes()
        for holder, name, before in changes:
            if holds_traced(new_items(holder, before), self._reach.seen):
                names = [] if type(holder) is CellType else changed_names(holder, before)
                self._snapshot.restore()
                where = "".join(f" (`{each}`)" for each in (*names, name)[:1] if each)
                return self._reach.refusal(
                    f"Keeping a traced value in an object that outlives the call{where}",
                    "return the value, and store it outside the function",
                    name,
                    *names,
                )
        return None

    def _clear_caches(self) -> None:
        """`functools.cache` keeps the traced number that it was given, and nothing is lost by forgetting it."""
        for function, misses in zip(self._reach.cached, self._misses, strict=True):
            if function.cache_info().misses != misses and holds_traced(gc.get_referents(function), self._reach.seen):
                function.cache_clear()
