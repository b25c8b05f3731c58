"""Tuples, lists and dictionaries of arrays, as a flat list and a hashable structure."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Branch(NamedTuple):
    kind: Any  # a type
    keys: tuple[Any, ...]  # of a dictionary
    children: tuple[Structure, ...]
    attributes: tuple[tuple[str, Any], ...] = ()  # of an instance of a subclass, which are kept as they are
    is_standard: bool = True  # whether its constructor does nothing but store the items

    def make(self, *items: Any) -> Any:
        """torch.compile follows this, and can follow only a constructor. A user's own might do anything."""
        kind = self.kind
        if self.is_standard and issubclass(kind, dict):
            return kind(zip(self.keys, items, strict=True))
        if self.is_standard:
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        made = _allocator(kind)(kind, items) if issubclass(kind, tuple) else _allocator(kind)(kind)
        if issubclass(kind, list):
            list.extend(made, items)
        for key, item in zip(self.keys, items, strict=False):
            _dictionary_base(kind).__setitem__(made, key, item)
        for name, value in self.attributes:
            if value is _Mirror:
                value = made if name == "__dict__" else items[self.keys.index(name)]
            if name == "__dict__" or name in _slots(kind):
                object.__setattr__(made, name, value)
            else:
                vars(made)[name] = value
        return made


class _Mirror:
    """Stands for an attribute that is the dictionary's item of the same name."""


@functools.lru_cache(256)
def _allocator(kind: type) -> Any:
    return next(new for base in kind.__mro__ if type(new := vars(base).get("__new__")) is BuiltinFunctionType)


@functools.lru_cache(256)
def _slots(kind: type) -> list[str]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base) or base is collections.defaultdict]
    return [name for base in bases for name, member in vars(base).items() if type(member) is MemberDescriptorType]


@functools.lru_cache(256)
def _has_standard_constructor(kind: Any) -> bool:
    """As `OrderedDict`, a plain named tuple and PyTorch's result tuples have."""
    if issubclass(kind, dict):
        return kind is collections.OrderedDict
    if kind.__init__ not in (tuple.__init__, list.__init__) or type(kind) is not type:
        return False
    if hasattr(kind, "_fields"):
        return str(kind.__new__.__module__).startswith("namedtuple_")
    return type(kind.__new__) is BuiltinFunctionType


def _dictionary_base(kind: type) -> Any:
    return collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict


def _attributes(item: Any, items: dict[Any, Any]) -> tuple[tuple[str, Any], ...]:
    kind: Any = type(item)
    space = vars(item) if kind.__dictoffset__ else {}
    found = {"__dict__": _Mirror} if space is item else dict(space)
    for name in _slots(kind):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(item, name)
    return tuple([(name, _Mirror if items.get(name, _Mirror) is value else value) for name, value in found.items()])


Structure: TypeAlias = Branch | None  # None is a leaf

_BRANCHES = (tuple, list, dict)
_REALS = {bool, int, float}


def _is_branch(item: Any) -> bool:
    return issubclass(type(item), _BRANCHES)  # a traced list of numbers is a leaf, though it passes for a list


def is_plain(structure: Structure) -> bool:
    """Whether equal structures are alike in every way, which those with the keys 1 and True are not."""
    if structure is None:
        return True
    has_plain_keys = all(type(key) is str for key in structure.keys)
    return has_plain_keys and not structure.attributes and all(map(is_plain, structure.children))


def attributes_in(structure: Structure) -> list[Any]:
    """The values of its containers' attributes."""
    if structure is None:
        return []
    inner = [value for child in structure.children if child for value in attributes_in(child)]
    return [value for _, value in structure.attributes if value is not _Mirror] + inner


def is_array(items: list[Any]) -> bool:
    """Whether a list has rows of one length and nothing but numbers, all of which an array can hold exactly."""
    kinds = set(map(type, items))
    while kinds == {list} and len(set(map(len, items))) == 1:
        items = list(itertools.chain.from_iterable(items))
        kinds = set(map(type, items))
    if not kinds <= _REALS and not all(kind in _REALS or issubclass(kind, np.number | np.bool_) for kind in kinds):
        return False
    if kinds == {int}:
        return bool(min(items) >= -(1 << 63) and max(items) < 1 << 63)
    return len(kinds) < 2 or all(abs(int(item)) <= 1 << 53 for item in items if isinstance(item, (int, np.integer)))


def _visit(item: Any, leaves: list[Any], lists_are_arrays: bool) -> Structure:
    kind = type(item)
    if not issubclass(kind, _BRANCHES) or (lists_are_arrays and kind is list and is_array(item)):
        leaves.append(item)
        return None
    if issubclass(kind, dict):
        keyed = item if kind is dict else dict(_dictionary_base(kind).items(item))
        items = keyed.values()
    else:
        keyed, items = {}, (list if issubclass(kind, list) else tuple).__iter__(item)
    children = tuple([_visit(child, leaves, lists_are_arrays) for child in items])
    if kind in _BRANCHES:
        return Branch(kind, tuple(keyed), children)
    attributes = _attributes(item, keyed)
    return Branch(kind, tuple(keyed), children, attributes, not attributes and _has_standard_constructor(kind))


def flatten(tree: Any, lists_are_arrays: bool = False) -> tuple[list[Any], Structure]:
    """With `lists_are_arrays`, a list of nothing but numbers is a leaf, to be read as NumPy reads it."""
    leaves: list[Any] = []
    return leaves, _visit(tree, leaves, lists_are_arrays)


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    return structure.make(*[_build(child, leaves) for child in structure.children])


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def count(structure: Structure) -> int:
    """How many leaves it has."""
    return 1 if structure is None else sum(map(count, structure.children))


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if not _is_branch(tree):
        return function(tree)
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def leaves_like(structure: Structure, tree: Any, what: str) -> list[Any]:
    """The items of `tree` that stand where `structure` has leaves."""
    if structure is None:
        return [tree]
    if issubclass(structure.kind, dict):
        fits = isinstance(tree, dict) and set(tree) == set(structure.keys)
        items = [tree[key] for key in structure.keys] if fits else []
    else:
        fits = isinstance(tree, tuple | list) and len(tree) == len(structure.children)
        items = tree
    if not fits:
        expected = f"a {structure.kind.__name__} of {structure.keys or len(structure.children)}"
        size = f" of {tuple(tree) if isinstance(tree, dict) else len(tree)}" if isinstance(tree, _BRANCHES) else ""
        found = "one array" if hasattr(tree, "shape") else type(tree).__name__ + size
        raise TypeError(f"{what} must be {expected} here, but it is {found}; give the same structure")
    pairs = zip(structure.children, items, strict=True)
    return [leaf for child, item in pairs for leaf in leaves_like(child, item, what)]
