"""Tuples, lists and dictionaries of arrays, as a flat list and a hashable structure."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Branch(NamedTuple):
    kind: Any  # a type
    keys: tuple[Any, ...]  # of a dictionary
    children: tuple[Structure, ...]

    def make(self, *items: Any) -> Any:
        if issubclass(self.kind, dict):
            return self.kind(zip(self.keys, items, strict=True))
        return self.kind(*items) if hasattr(self.kind, "_fields") else self.kind(items)


Structure: TypeAlias = Branch | None  # None is a leaf

_BRANCHES = (tuple, list, dict)


def _is_branch(item: Any) -> bool:
    return issubclass(type(item), _BRANCHES)  # a traced list of numbers is a leaf, though it passes for a list


def is_plain(structure: Structure) -> bool:
    """Whether equal structures are alike in every way, which those with the keys 1 and True are not."""
    if structure is None:
        return True
    return all(type(key) is str for key in structure.keys) and all(map(is_plain, structure.children))


def _holds_only_numbers(tree: Any) -> bool:
    if type(tree) is list:
        return all(map(_holds_only_numbers, tree))
    return type(tree) in (bool, int, float) or issubclass(type(tree), np.number | np.bool_)


def _visit(item: Any, leaves: list[Any], lists_are_arrays: bool) -> Structure:
    if not _is_branch(item) or (lists_are_arrays and type(item) is list and _holds_only_numbers(item)):
        leaves.append(item)
        return None
    if isinstance(item, dict):
        kind = dict if hasattr(item, "default_factory") else type(item)
        return Branch(kind, tuple(item), tuple([_visit(child, leaves, lists_are_arrays) for child in item.values()]))
    return Branch(type(item), (), tuple([_visit(child, leaves, lists_are_arrays) for child in item]))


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
        found = type(tree).__name__ + size
        raise TypeError(f"{what} must be {expected} here, but it is {found}; give the same structure")
    pairs = zip(structure.children, items, strict=True)
    return [leaf for child, item in pairs for leaf in leaves_like(child, item, what)]
