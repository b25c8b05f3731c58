"""Cases for scatters, gathers, nonzero and argwhere."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from opwright.bench.case import Case, Random, between, drawn
from opwright.bench.reductions import Spellings, sizes

_ROWS = (1, 3, 64, 256)
_PATTERNS = ("uniform", "sorted", "repeated")
_SCATTERS, _SELECTIONS = "scatter and gather", "nonzero and argwhere"


def _numpy_scatter(ufunc: Any) -> Any:
    def scatter(x: Any, index: Any, updates: Any) -> Any:
        result = x.copy()
        if x.ndim > 1 and index.size > 8:  # only the flat form has a fast loop
            index = (index[:, None] * x.shape[1] + np.arange(x.shape[1])).ravel()
            ufunc.at(result.ravel(), index, updates.ravel())
        else:
            ufunc.at(result, index, updates)
        return result

    return scatter


def _torch_maximum(x: Any, index: Any, updates: Any) -> Any:
    return x.scatter_reduce(0, index if x.ndim == 1 else index[:, None].expand_as(updates), updates, "amax")


def _numpy_scatter_nd(x: Any, index: Any, updates: Any) -> Any:
    result = x.copy()
    np.add.at(result.ravel(), index[:, 0] * x.shape[1] + index[:, 1], updates)
    return result


_SPELLINGS: dict[str, Spellings] = {
    "scatter sum": {
        "opwright": lambda ow: ow.scatter_reduce,
        "numpy": lambda numpy: _numpy_scatter(numpy.add),
        "torch": lambda torch: lambda x, index, updates: x.index_add(0, index, updates),
        "jax": lambda jax: lambda x, index, updates: x.at[index].add(updates),
        # Its index_add takes seconds for millions of rows.
        "paddle": lambda paddle: lambda x, index, updates: paddle.scatter_nd_add(x, index.unsqueeze(1), updates),
    },
    "scatter max": {
        "opwright": lambda ow: lambda x, index, updates: ow.scatter_reduce(x, index, updates, reduce="max"),
        "numpy": lambda numpy: _numpy_scatter(numpy.maximum),
        "torch": lambda torch: _torch_maximum,
        "jax": lambda jax: lambda x, index, updates: x.at[index].max(updates),
    },
    "take": {
        "opwright": lambda ow: lambda x, index: ow.take(x, index, 0),
        "numpy": lambda numpy: lambda x, index: x.take(index, 0),
        "torch": lambda torch: lambda x, index: x.index_select(0, index),
        "jax": lambda jax: lambda x, index: x[index],
        "paddle": lambda paddle: paddle.gather,
    },
    "scatter_nd_add": {
        "opwright": lambda ow: ow.scatter_nd_add,
        "numpy": lambda numpy: _numpy_scatter_nd,
        "torch": lambda torch: lambda x, index, updates: x.index_put(index.unbind(1), updates, accumulate=True),
        "jax": lambda jax: lambda x, index, updates: x.at[index[:, 0], index[:, 1]].add(updates),
        "paddle": lambda paddle: paddle.scatter_nd_add,
    },
    "gather_nd": {
        "opwright": lambda ow: ow.gather_nd,
        **dict.fromkeys(("numpy", "torch", "jax"), lambda _: lambda x, index: x[index[:, 0], index[:, 1]]),
        "paddle": lambda paddle: paddle.gather_nd,
    },
}


def _indices(random: Random, slots: int, count: int, pattern: str) -> Any:
    if pattern == "repeated":  # half of them meet in one slot, a sixth in another, and so on
        return (1 / (1 - random.random(count))).astype(np.int64) * 7919 % slots
    index = random.integers(slots, size=count)
    return np.sort(index) if pattern == "sorted" else index


def _moving(random: Random, op: str, size: int, row: int, pattern: str) -> Case:
    """`size` elements are gathered or scattered. The ops ending in nd pick single elements of a matrix."""
    count, seed = max(size // row, 4), int(random.integers(1 << 30))
    slots, trailing, columns = max(count // between(random, 1, 30), 4), (row,) * (row > 1), between(random, 2, 50)
    shape = (-(-slots // columns), columns) if "_nd" in op else (slots, *trailing)

    def arguments() -> list[Any]:
        values = np.random.default_rng(seed)
        x, index = drawn(values, shape, "float32", -1, 1), _indices(values, slots, count, pattern)
        index = np.stack(np.divmod(index, columns), -1) if "_nd" in op else index
        return [x, index, drawn(values, (count, *trailing), "float32", -1, 1)] if "scatter" in op else [x, index]

    hopeless = "paddle" if "scatter" in op and count > 2_000_000 else None  # it takes a second for each call
    spellings = {name: spelling for name, spelling in _SPELLINGS[op].items() if name != hopeless}
    name = f"{op} {count} rows of {row}, {slots} slots, {pattern}"
    return Case(_SCATTERS, name, arguments, spellings, takes_out=op not in ("take", "scatter max"))


def _selecting(random: Random, op: str, size: int, rank: int, share: float, dtype: str) -> Case:
    inner = [between(random, 2, round(size ** (1 / rank))) for _ in range(rank - 1)]
    shape, seed = (size // int(np.prod(inner)), *inner), int(random.integers(1 << 30))
    found: list[int] = []

    def arguments() -> list[Any]:
        x = (np.random.default_rng(seed).random(shape, np.float32) < share).astype(dtype)
        found[:] = [int(np.count_nonzero(x))]  # JAX has to be told
        return [x]

    spellings: Spellings = {
        "opwright": lambda ow: getattr(ow, op),
        "numpy": lambda numpy: numpy.ndarray.nonzero if op == "nonzero" else numpy.argwhere,
        "torch": lambda torch: torch.nonzero,
        "jax": lambda jax: lambda x: jax.numpy.argwhere(x, size=found[0]),
        "paddle": lambda paddle: paddle.nonzero,
    }
    name = f"{op} {dtype} {' x '.join(map(str, shape))}, {share:.0%} set"
    return Case(_SELECTIONS, name, arguments, spellings, takes_out=False)


def cases(random: Random) -> Iterator[Case]:
    for op, row, pattern in itertools.product(("scatter sum", "take"), _ROWS, _PATTERNS):
        yield from (_moving(random, op, size, row, pattern) for size in sizes(random))
    for op, row in (("scatter max", 1), ("scatter max", 64), ("scatter_nd_add", 1), ("gather_nd", 1)):
        yield from (_moving(random, op, size, row, "uniform") for size in sizes(random))
    for turn, (rank, share) in enumerate(itertools.product((1, 2, 3), (0.01, 0.5, 0.95))):
        for step, size in enumerate(sizes(random)):
            op, dtype = ("nonzero", "argwhere")[(turn + step) % 2], ("bool", "float32", "int64")[random.integers(3)]
            yield _selecting(random, op, size, rank, share, dtype)
