"""Copies a function, and the objects on the way from it to some arrays, with other values in place of those arrays."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from opwright.frontend.classes import is_plain_class, is_slotted_class
from opwright.frontend.escapes import mapped_state, restore
from opwright.frontend.reach import ATOMS, MANY, is_installed, slot_value, slots_of
from opwright.frontend.rebinding import original_of
from opwright.frontend.usage import contents, usage_of
from opwright.transforms.captures import Captures
from opwright.transforms.record import ObjectOp, record_of


def _globals_read(function: FunctionType) -> set[str]:
    return {read.name for read in usage_of(function.__code__).reads if read.scope == "global"}


class Substitution:
    """`replacements` are by the identity of the arrays, and `captures` is what a search of the function has found.

    Some things cannot be copied, such as a class. The copy still reaches the arrays behind those, as a search of it
    shows. An object that is copied is reached in no other way, or that search would find its arrays too.
    """

    def __init__(self, function: Callable[..., Any], captures: Captures, replacements: Mapping[int, Any]) -> None:
        self._captures, self._replacements, self._copies = captures, replacements, dict[int, Any]()
        self._on_the_way = self._leading_to(replacements, function)
        self._originals: dict[int, Any] = {}  # by the identity of their copies
        self.function: Callable[..., Any] = self._copy(function)
        self.holders = [copy for copy in self._copies.values() if _is_holder(type(copy))]

    def _parts(self, thing: Any) -> Iterable[Any]:
        """Those that a copy can have others in place of."""
        kind: Any = type(thing)
        if kind is CellType:
            return [contents(thing)]
        if kind is ModuleType:
            # A function of the module would not see a change to its copy.
            is_free = not is_installed(thing.__name__.partition(".")[0]) and self._are_steady(vars(thing))
            return self._visited(vars(thing).values()) if is_free else ()
        if kind is ObjectOp:
            return [thing.op]
        if kind is FunctionType:
            return self._function_parts(thing)
        if kind is MethodType:
            return thing.__func__, thing.__self__
        if kind is functools.partial:
            return thing.func, thing.args, thing.keywords
        if kind in (list, dict) or (issubclass(kind, tuple) and not kind.__dictoffset__):
            return () if len(thing) > MANY else self._visited(thing.values() if type(thing) is dict else thing)
        if kind is np.ndarray or id(thing) not in self._captures.visited:
            return ()
        if hasattr(kind, "__del__"):  # which would run when the copy dies
            return ()
        if is_slotted_class(kind):
            return [slot_value(slot, thing) for slot in slots_of(kind)]
        return [vars(thing)] if kind is SimpleNamespace or is_plain_class(kind) else ()

    def _visited(self, items: Iterable[Any]) -> list[Any]:
        """The function cannot get at the others."""
        return [item for item in items if id(item) in self._captures.visited]

    def _are_steady(self, names: Iterable[str]) -> bool:
        """Whether no code assigns to a global of these names while the function runs."""
        return self._captures.assigned.isdisjoint(names)

    def _function_parts(self, function: FunctionType) -> Iterable[Any]:
        if record := record_of(function):
            return [record.entry.source] if record.entry and not record.entry.has_kernels else ()
        if id(function) not in self._captures.functions:
            return ()
        names, function = _globals_read(function), original_of(function)
        if not self._are_steady({*names, *usage_of(function.__code__).rebound}):
            return ()
        found = [function.__globals__.get(name) for name in names]
        return *found, *(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__

    def _leading_to(self, arrays: Collection[int], root: Any) -> set[int]:
        """The identities of all that leads to one of the arrays."""
        seen, pending, holders = {id(root): root}, [root], collections.defaultdict(list)
        while pending:
            thing = pending.pop()
            for part in self._parts(thing):
                if type(part) not in ATOMS:
                    holders[id(part)].append(id(thing))
                    if id(part) not in seen:
                        pending.append(seen.setdefault(id(part), part))
        found, keys = set(), list(arrays)
        while keys:
            if (key := keys.pop()) not in found:
                found.add(key)
                keys += holders[key]
        return found

    def _copy(self, thing: Any) -> Any:
        if id(thing) not in self._on_the_way:
            return thing
        return self._copies[id(thing)] if id(thing) in self._copies else self._entered(thing, self._new_copy(thing))

    def _entered(self, thing: Any, copy: Any) -> Any:
        """A mutable copy is entered before it is filled, since one of its parts may lead back to it."""
        copy = self._copies.setdefault(id(thing), copy)
        self._originals.setdefault(id(copy), thing)
        return copy

    def _new_copy(self, thing: Any) -> Any:
        kind, copy = type(thing), self._copy
        if id(thing) in self._replacements:
            return self._replacements[id(thing)]
        if kind is ObjectOp:
            return copy(thing.op)
        if kind is FunctionType:
            record = record_of(thing)
            return record.with_source(copy(record.entry.source)) if record else self._function(thing)
        if kind is MethodType:
            return MethodType(copy(thing.__func__), copy(thing.__self__))
        if kind is functools.partial:
            return functools.partial(copy(thing.func), *copy(thing.args), **copy(thing.keywords))
        if issubclass(kind, tuple):
            return tuple.__new__(kind, map(copy, thing))
        new = self._entered(thing, ModuleType("") if kind is ModuleType else _allocated(kind))
        if kind is CellType:
            new.cell_contents = copy(thing.cell_contents)
        elif kind is list:
            new.extend(map(copy, thing))
        elif kind is dict:
            new.update(zip(thing, map(copy, thing.values()), strict=True))
        elif kind in (ModuleType, SimpleNamespace):  # whose dictionaries cannot be replaced
            vars(new).update(zip(vars(thing), map(copy, vars(thing).values()), strict=True))
            self._entered(vars(thing), vars(new))
        elif kind.__dictoffset__:
            object.__setattr__(new, "__dict__", copy(vars(thing)))
        else:
            restore(new, mapped_state(thing, copy))
        return new

    def _function(self, given: FunctionType) -> FunctionType:
        function = original_of(given)
        space, cells = function.__globals__.copy(), tuple(map(self._copy, function.__closure__ or ()))
        new: FunctionType = self._entered(given, FunctionType(function.__code__, space, function.__name__, None, cells))
        space.update({name: self._copy(space[name]) for name in _globals_read(function) if name in space})
        new.__defaults__, new.__kwdefaults__ = self._copy(function.__defaults__), self._copy(function.__kwdefaults__)
        new.__dict__ = function.__dict__
        return new

    def write_back(self, holder: Any) -> None:
        """If it is one of the `holders`, its original takes on the changes that the function has made to it."""
        if id(holder) in self._originals:
            restore(self._originals[id(holder)], mapped_state(holder, self._original))

    def _original(self, thing: Any) -> Any:
        return self._originals.get(id(thing), thing)


def _is_holder(kind: type) -> bool:
    return kind in (list, dict, CellType) or is_slotted_class(kind)


def _allocated(kind: Any) -> Any:
    return kind() if kind in (list, dict, CellType, SimpleNamespace) else object.__new__(kind)
