"""Cases for scatters, gathers, nonzero and argwhere."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from opwright.bench.case import Case, Random, between, drawn, new_seed
from opwright.bench.operands import spelled
from opwright.bench.reductions import sizes
from opwright.bench.spellings import spellings

_ROWS = (1, 3, 64, 256)
PATTERNS = ("uniform", "sorted", "repeated")
_SCATTERS, _SELECTIONS = "scatter and gather", "nonzero and argwhere"


def indices(random: Random, slots: int, count: int, pattern: str) -> Any:
    if pattern == "repeated":  # half of them meet in one slot, a sixth in another, and so on
        return (1 / (1 - random.random(count))).astype(np.int64) * 7919 % slots
    index = random.integers(slots, size=count)
    return np.sort(index) if pattern == "sorted" else index


def _moving(random: Random, op: str, size: int, row: int, pattern: str) -> Case:
    """`size` elements are gathered or scattered. The ops ending in nd pick single elements of a matrix."""
    count, seed = max(size // row, 4), new_seed(random)
    slots, trailing, columns = (
        max(count // between(random, 1, 30), 4),
        (row,) if row > 1 else (),
        between(random, 2, 50),
    )
    shape = (-(-slots // columns), columns) if "_nd" in op else (slots, *trailing)

    def arguments() -> list[Any]:
        values = np.random.default_rng(seed)
        x, index = drawn(values, shape, "float32", -1, 1), indices(values, slots, count, pattern)
        index = np.stack(np.divmod(index, columns), -1) if "_nd" in op else index
        return [x, index, drawn(values, (count, *trailing), "float32", -1, 1)] if "scatter" in op else [x, index]

    name = f"{op} {count} rows of {row}, {slots} slots, {pattern}"
    return Case(_SCATTERS, name, arguments, spellings(op), () if "_nd" in op else (0,), shows_out=True)


def _selecting(random: Random, op: str, size: int, rank: int, share: float, dtype: str) -> Case:
    inner = [between(random, 2, round(size ** (1 / rank))) for _ in range(rank - 1)]
    shape, seed = (size // int(np.prod(inner)), *inner), new_seed(random)

    def arguments() -> list[Any]:
        return [(np.random.default_rng(seed).random(shape, np.float32) < share).astype(dtype)]

    name = f"{op} {dtype} {spelled(shape)}, {share:.0%} set"
    return Case(_SELECTIONS, name, arguments, spellings(op))


def cases(random: Random) -> Iterator[Case]:
    for op, row, pattern in itertools.product(("scatter sum", "take"), _ROWS, PATTERNS):
        yield from (_moving(random, op, size, row, pattern) for size in sizes(random))
    for op, row in (("scatter max", 1), ("scatter max", 64), ("scatter_nd_add", 1), ("gather_nd", 1)):
        yield from (_moving(random, op, size, row, "uniform") for size in sizes(random))
    for turn, (rank, share) in enumerate(itertools.product((1, 2, 3), (0.01, 0.5, 0.95))):
        for step, size in enumerate(sizes(random)):
            op, dtype = ("nonzero", "argwhere")[(turn + step) % 2], ("bool", "float32", "int64")[random.integers(3)]
            yield _selecting(random, op, size, rank, share, dtype)
