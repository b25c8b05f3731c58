"""One piece of work, spelled for each library."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opwright import dtypes

Random: TypeAlias = np.random.Generator


@dataclass
class Case:
    group: str  # summarised together
    name: str
    arguments: Callable[[], Sequence[Any]]  # NumPy arrays, made only when the case runs
    spellings: Mapping[str, Callable[[Any], Callable[..., Any]]]  # by peer: from its library to the function
    gradient: Sequence[int] = ()  # the arguments to differentiate
    takes_out: bool = True


def drawn(random: Random, shape: Any, dtype: str, low: float, high: float) -> Any:
    return random.uniform(low, high, shape).astype(dtypes.BY_NAME[dtype].numpy)


def about(random: Random, size: int) -> int:
    """Within a fifth of `size`, so that each seed has its own."""
    return round(size * random.uniform(0.8, 1.2))


def between(random: Random, low: int, high: int) -> int:
    return round(low * math.pow(high / low, random.random()))
