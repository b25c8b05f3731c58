"""What the variables of a running function hold, as far as a step of a loop could change it or read it."""

from __future__ import annotations

import collections
import ctypes
import functools
import operator
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import BuiltinFunctionType, CellType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from opwright.dispatch.entry import is_immutable
from opwright.frontend.numbers import TracedList, TracedNumber
from opwright.frontend.purity import is_library_constant, is_pure
from opwright.frontend.reach import ATOMS, MANY, Reach, slot_value, slots_of
from opwright.frontend.rebinding import unwrapped
from opwright.frontend.retrying import contents_of
from opwright.frontend.rolling.values import Unlike, is_array, is_concrete
from opwright.frontend.rolling.watched import Watched
from opwright.frontend.usage import Missing, contents
from opwright.ir import context, trees
from opwright.ir.node import Node
from opwright.ir.traced import Traced, next_serial

Path: TypeAlias = tuple[Any, ...]  # the name of a variable, and then keys

ITERATED = "for ... in"  # the name of no variable, under which a state has the arrays that the loop goes through

_FIXED = (tuple, MethodType, BuiltinFunctionType, functools.partial, slice)  # their parts cannot be changed in place
_DEEPEST = 32  # containers inside one another


def _parts(thing: Any) -> dict[Any, Any]:
    """Of a container, a function, or an object of the user's. The key of an attribute is its name, in a tuple."""
    kind = type(thing)
    if kind is FunctionType:
        cells = dict(enumerate(thing.__closure__ or ()))
        return cells | {(name,): getattr(thing, name) for name in ("__defaults__", "__kwdefaults__", *vars(thing))}
    if kind is CellType:
        return {("cell_contents",): contents(thing)}
    names = {slice: ("start", "stop", "step"), functools.partial: ("func", "args", "keywords")}.get(kind)
    if names or kind in (MethodType, BuiltinFunctionType):
        return {(name,): getattr(thing, name) for name in names or ("__self__", "__name__")}
    found: dict[Any, Any] = {}
    if issubclass(kind, dict):
        found |= {(None, key): item for key, item in thing.items()}
    elif issubclass(kind, list | tuple | collections.deque):
        found |= dict(enumerate(thing))
    found |= {(slot.__name__,): slot_value(slot, thing) for slot in slots_of(kind)}
    return found | {(name,): item for name, item in (vars(thing) if kind.__dictoffset__ else {}).items()}


def _with_part(whole: Any, key: Any, part: Any) -> Any:
    """It is changed in place if it can be."""
    if isinstance(whole, tuple):
        structure = trees.flatten(whole)[1]
        assert structure is not None
        return structure.make(*whole[:key], part, *whole[key + 1 :])
    if type(whole) in (MethodType, BuiltinFunctionType):  # appending needs no watching
        return whole if whole.__name__ in ("append", "extend") else getattr(part, whole.__name__)
    if isinstance(whole, _FIXED):
        start, *others = (_parts(whole) | {key: part}).values()
        return slice(start, *others) if type(whole) is slice else functools.partial(start, *others[0], **others[1])
    if type(key) is tuple and len(key) == 1:
        object.__setattr__(whole, key[0], part)
    elif type(whole) is not FunctionType:
        whole[key if type(key) is int else key[1]] = part
    return whole


def _put(whole: Any, keys: Sequence[Any], thing: Any) -> Any:
    if not keys:
        return thing
    old = unwrapped(_parts(whole)[keys[0]])
    return whole if (new := _put(old, keys[1:], thing)) is old else _with_part(whole, keys[0], new)


def put(frame: FrameType, things: Mapping[Path, Any]) -> None:
    """Puts each thing where its path leads."""
    variables = frame.f_locals
    for (name, *keys), thing in things.items():
        if (new := _put(old := unwrapped(variables[name]), keys, thing)) is not old:
            variables[name] = new
    if things and sys.version_info < (3, 13):  # from then on, the frame sees each assignment by itself
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


class Held:
    """One thing at one time."""

    __slots__ = ("contents", "items", "node", "parts", "thing")

    def __init__(self, thing: Any, node: Node | None = None, contents: Any = None) -> None:
        self.thing, self.node = thing, node
        self.contents = contents  # of a NumPy array that is concrete, or was until a traced value was written to it
        self.items: list[Any] = []  # of a sequence or a set
        self.parts: dict[Any, Held] | None = None

    @property
    def is_mutable(self) -> bool:
        return self.parts is not None and not isinstance(self.thing, _FIXED)

    def is_same(self, later: Held) -> bool:
        """Whether a step could not tell them apart, but for their parts and for traced writes."""
        a, b = self.thing, later.thing
        if self.contents != later.contents or type(a) is not type(b):
            return False
        if self.parts is not None and later.parts is not None:
            has_same_code = type(a) is not FunctionType or a.__code__ is b.__code__
            return has_same_code and list(self.parts) == list(later.parts)
        if a is b:
            return len(self.items) == len(later.items) and all(map(operator.is_, self.items, later.items))
        if self.node is not None or later.node is not None or issubclass(type(a), Traced | tuple | frozenset):
            return False
        return is_immutable(a) and repr(a) == repr(b)


def _contents(thing: Any) -> Any:
    """PyTorch's dialect counts the writes to real tensors, so those need none."""
    thing = thing.concrete_contents() if hasattr(type(thing), "concrete_contents") else thing
    if issubclass(type(thing), Traced) or not isinstance(thing, np.ndarray | np.generic):
        return thing if type(thing) is int else None
    return contents_of(thing)


class State:
    """Of some variables. What the function could reach before it ran is left to `retrying.Checkpoint`."""

    def __init__(self, variables: Mapping[str, Any], names: Iterable[str], reach: Reach, effects: Any = None) -> None:
        trace = context.current()
        self._reach, self.effects = reach, effects
        self._reads = effects is not None  # or else it serves only to find things
        self.logged, self.checks, self.serial = len(trace.written), len(trace.checks), next_serial()
        self.containers: dict[int, Held] = {}  # by identity
        self.opaque: str | None = None  # the type of something that may change unseen
        self.variables = {name: self.held(variables[name]) for name in sorted(names) if name in variables}

    def held(self, thing: Any, depth: int = 0) -> Held:
        thing = unwrapped(thing)
        kind = type(thing := thing.real if issubclass(type(thing), Watched) else thing)
        if kind in ATOMS or kind is TracedList or thing is Missing:
            return Held(thing)
        if is_array(thing) or kind is TracedNumber:
            return Held(thing, thing.node, _contents(thing)) if self._reads else Held(thing)
        if getattr(kind, "is_selection", False) and hasattr(thing, "whole"):
            held = Held(thing)
            held.items = [thing.whole]  # which `x[mask] += 1` replaces
            return held
        if id(thing) in self.containers:
            return self.containers[id(thing)]
        if is_concrete(thing) and not (kind is np.ndarray and thing.dtype.hasobject):
            return Held(thing, None, _contents(thing) if self._reads and id(thing) not in self._reach.seen else None)
        if id(thing) in self._reach.seen or issubclass(kind, type | ModuleType | Traced):
            held = Held(thing)
            if issubclass(kind, type) and id(thing) not in self._reach.seen and self._reach.is_users(thing):
                held.items = list(vars(thing).values())  # the function has made this class
            return held
        held = self.containers[id(thing)] = Held(thing)
        if issubclass(kind, list | tuple | set | frozenset | collections.deque):
            held.items = list(thing)
            is_flat = len(thing) > MANY or issubclass(kind, set | frozenset)
            if is_flat and all(issubclass(each, (*ATOMS, Traced, np.generic)) for each in set(map(type, thing))):
                return held
        is_container = issubclass(kind, (*_FIXED, list, dict, collections.deque, CellType, SimpleNamespace))
        if depth < _DEEPEST and (is_container or kind is FunctionType or self._reach.is_users(kind)):
            held.parts = {key: self.held(part, depth + 1) for key, part in _parts(thing).items()}
        elif not (is_immutable(thing) or is_library_constant(thing) or is_pure(thing)):
            self.opaque = kind.__name__
        return held

    def grown_since(self, earlier: State) -> dict[int, int]:
        """By identity, the lists that have only been appended to, with how many items each has gained."""
        found = {}
        for key, held in self.containers.items():
            old = earlier.containers.get(key) if type(held.thing) is list else None
            if old and len(held.items) > len(old.items) and all(map(operator.is_, old.items, held.items)):
                found[key] = len(held.items) - len(old.items)
        return found

    def flat(self, closed: Collection[int] = ()) -> dict[Path, Held]:
        """Everything by its path. It leaves out the parts of the `closed` containers, and those that it has met."""
        found: dict[Path, Held] = {}
        pending: list[tuple[Path, Held]] = [((name,), held) for name, held in self.variables.items()][::-1]
        opened = set(closed)
        while pending:
            path, held = pending.pop()
            found[path] = held
            if held.parts and id(held.thing) not in opened:
                opened.update([id(held.thing)] if held.is_mutable else ())
                pending += [((*path, key), part) for key, part in held.parts.items()][::-1]
        return found

    def require_transparent(self) -> None:
        if self.opaque:
            raise Unlike(f"its steps use a {self.opaque}, which may change between them")
