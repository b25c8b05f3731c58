"""Cases for logsumexp, the softmaxes, sum, prod and the moments, over every kind of shape."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opwright.bench.case import Case, Random, about, between, drawn, new_seed
from opwright.bench.operands import spelled
from opwright.bench.spellings import spellings


class _Work(NamedTuple):
    shape: tuple[int, ...]
    axis: int | tuple[int, ...] | None
    transposed: bool = False


def sizes(random: Random) -> list[int]:
    """From tiny, through the caches, to memory."""
    tiny, small, cached = between(random, 50, 500), between(random, 5000, 50_000), between(random, 300_000, 1_500_000)
    return [tiny, small, cached, about(random, 16_000_000)]


def _works(random: Random) -> Iterator[_Work]:
    def split(size: int, rank: int) -> tuple[int, ...]:
        inner = [max(2, round(size ** (1 / rank) * 2 ** random.uniform(-1, 1))) for _ in range(rank - 1)]
        return (max(2, size // int(np.prod(inner))), *inner)

    for n in sizes(random):
        short, narrow, few = between(random, 2, 16), between(random, 2, 16), between(random, 2, 6)
        yield from (_Work(split(n, 2), 1), _Work(split(n, 2), 0), _Work(split(n, 3), 1), _Work(split(n, 3), (0, 2)))
        yield from (_Work(split(n, 2), None), _Work((n // short, short), 1), _Work((n // narrow, narrow), 0))
        yield from (_Work((few, n // few), 1), _Work(split(n, 2), 1, True))


def _case(group: str, op: str, work: _Work, dtype: str, seed: int, gradient: bool) -> Case:
    def arguments() -> list[Any]:
        shape = work.shape[::-1] if work.transposed else work.shape
        values = np.random.default_rng(seed)
        x = drawn(values, shape, dtype, *((0.95, 1.05) if op == "prod" else (-4, 6)))
        if op == "prod":  # few enough roundings for the result to be checked
            x[values.random(shape, np.float32) > 2000 / x.size] = 1
        return [x.T if work.transposed else x]

    name = f"{op} {dtype} {spelled(work.shape)}{' transposed' if work.transposed else ''}, axis {work.axis}"
    if gradient:
        return Case(group, name, arguments, spellings(op), (work.axis,), gradient=(0,), interface="@ow.op")
    return Case(group, name, arguments, spellings(op), (work.axis,), shows_out=True)


def cases(random: Random) -> Iterator[Case]:
    def group(name: str, ops: list[str], gradient: bool = False) -> Iterator[Case]:
        for work, op in zip(_works(random), itertools.cycle(ops)):
            dtype = "float64" if random.random() < 0.25 else "float32"
            yield _case(name, op, work, dtype, new_seed(random), gradient)

    yield from group("logsumexp", ["logsumexp"])
    yield from group("logsumexp and its gradient", ["logsumexp"], True)
    yield from group("softmax and log_softmax", ["softmax", "log_softmax"])
    yield from group("sum and prod", ["sum"])
    yield from group("sum and prod", ["prod"])
    yield from group("mean, var, std and norm", ["mean", "var", "std", "norm"])
    yield from group("mean, var, std and norm, value and gradient", ["mean", "var", "std", "norm"], True)
    yield from group("log_softmax and its gradient", ["log_softmax"], True)
