"""One piece of work, spelled for each library."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from opwright import dtypes

Random: TypeAlias = np.random.Generator
Function: TypeAlias = Callable[..., Any]
Spellings: TypeAlias = Mapping[str, Callable[[Any], Function]]  # by peer: from its library to the function

_Item = TypeVar("_Item")
_MOST_DRAWN = 1_000_003  # values; more repeat, far beyond what a branch predictor can learn


class View(NamedTuple):
    """An argument that each library is to take out of the same memory: `base[key]`, broadcast to `shape`."""

    base: Any
    key: tuple[slice, ...]
    shape: tuple[int, ...]


class Arithmetic(NamedTuple):
    """What the matrix products of a case have to do."""

    operations: int
    dtype: str = "float32"


@dataclass
class Case:
    group: str  # summarised together
    name: str
    arguments: Callable[[], Sequence[Any]]  # NumPy arrays, views of them and numbers, made only when the case runs
    spellings: Spellings
    attributes: tuple[Any, ...] = ()  # further arguments, which a compiler may take for constants
    gradient: tuple[int, ...] = ()  # the arguments to differentiate
    interface: str = "NumPy"  # how ours is called; see `interfaces`
    shows_out: bool = False  # whether ours is also timed with `out`
    arithmetic: Arithmetic | None = None  # A case that has it is measured by `throughput`.
    shows_memory: bool = False  # whether `throughput` also gives our peak memory


def repeated(draw: Callable[[int], Any], shape: Any, dtype: str) -> Any:
    values = draw(min(int(np.prod(shape)), _MOST_DRAWN))
    with np.errstate(all="ignore"):
        return np.resize(values.astype(dtypes.BY_NAME[dtype].numpy), shape).copy()


def drawn(random: Random, shape: Any, dtype: str, low: float, high: float) -> Any:
    return repeated(lambda size: random.uniform(low, high, size), shape, dtype)


def about(random: Random, size: int) -> int:
    """Within a fifth of `size`, so that each seed has its own."""
    return round(size * random.uniform(0.8, 1.2))


def between(random: Random, low: int, high: int) -> int:
    return round(low * math.pow(high / low, random.random()))


def one_of(random: Random, items: Sequence[_Item]) -> _Item:
    return items[int(random.integers(len(items)))]


def weighted(random: Random, weights: Mapping[_Item, float]) -> _Item:
    chances = np.array([*weights.values()], float)
    return [*weights][random.choice(len(weights), p=chances / chances.sum())]


def new_seed(random: Random) -> int:
    return int(random.integers(1 << 30))
