"""The passes over a tile that a reducer's folds take."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from opwright.maths.scalar import Value, walk


class Pass(NamedTuple):
    folds: list[Value]
    earlier: list[Value]  # what it takes from earlier folds, once for each state
    computes: list[Value]  # operands
    keeps: list[Value]  # those of them that a later pass reloads
    reloads: list[Value]
    is_last: bool


class Way(NamedTuple):
    """To the state of each copy."""

    states: Sequence[Sequence[Value]]
    passes: list[Pass]


def _within_pass(folds: Iterable[Value]) -> list[Value]:
    """What the terms are made of, as far back as the earlier folds."""
    return walk([term for fold in folds for term in fold.args], args_of=lambda v: () if v.op == "fold" else v.args)


def _earlier(folds: Sequence[Value], operands: Container[Value]) -> list[Value]:
    of_states: set[Value] = set()
    of_elements: set[Value] = set()
    for value in _within_pass(folds):
        if value in operands or (value.op != "fold" and not of_elements.isdisjoint(value.args)):
            of_elements.add(value)
        elif value.op == "fold" or not of_states.isdisjoint(value.args):
            of_states.add(value)
    terms = [term for fold in folds for term in fold.args]
    met = [*terms, *[arg for value in walk(terms, of_states) for arg in value.args]]
    return [value for value in dict.fromkeys(met) if value in of_states]


def way_to(states: Sequence[Sequence[Value]], operands: Container[Value], costly: Container[Value]) -> Way:
    """A costly operand is computed by the first pass that needs it, and any other by each."""
    depths: dict[Value, int] = {}
    levels: dict[int, list[Value]] = {}
    for value in walk([item for state in states for item in state]):
        depths[value] = max([depths[arg] for arg in value.args], default=0) + (value.op == "fold")
        if value.op == "fold":
            levels.setdefault(depths[value] - 1, []).append(value)
    needs = [[value for value in _within_pass(levels[level]) if value in operands] for level in range(len(levels))]
    passes = []
    for level, needed in enumerate(needs):
        reloads = [v for v in needed if v in costly and any(v in earlier for earlier in needs[:level])]
        computes = [v for v in needed if v not in reloads]
        keeps = [v for v in computes if v in costly and any(v in later for later in needs[level + 1 :])]
        passes.append(
            Pass(levels[level], _earlier(levels[level], operands), computes, keeps, reloads, level == len(needs) - 1)
        )
    return Way(states, passes)
