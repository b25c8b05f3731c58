"""Sweeps each size of a product, of attention and of a linear layer's loss, and finds the greatest jump in time.

A sweep has every size up to 17, each power of two and the size after it, and a size between those. It then halves the
step with the greatest jump until that is between neighbouring sizes, so it finds a threshold without being told of it.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright.bench import attention, layers
from opwright.bench.case import Function, Random, about
from opwright.bench.dialects import DIALECTS
from opwright.bench.interfaces import OURS
from opwright.bench.peers import Torch
from opwright.bench.throughput import centred, rates
from opwright.bench.timing import Measurement, Trial, assert_agrees, turn

_MOST_REFINEMENTS = 40
_ROUNDS = 2  # Both sides of the greatest jump are timed this many times more, in case it was noise.


class _Work(NamedTuple):
    function: Function
    reference: Callable[[Any], Function]  # from PyTorch's functions
    arguments: Callable[..., list[Any]]  # from a random generator and the sizes
    factor: int  # The number of operations is this times all the sizes.


def jump(sizes: tuple[int, int], seconds: Mapping[int, float]) -> float:
    """How many times as long each operation takes at the larger size, or the whole call at the smaller one.

    A second row that costs nothing halves the time for each operation, and that is no cliff.
    """
    small, large = sizes
    growth = seconds[large] / seconds[small]
    return max(growth * small / large, 1 / growth)


def greatest_jump(sizes: list[int], time: Callable[[int], float]) -> tuple[tuple[int, int], dict[int, float]]:
    """The sizes on either side of it, and the seconds for each size that was tried."""
    seconds, confirmed = {size: time(size) for size in sizes}, set[int]()

    def worst() -> tuple[int, int]:
        return max(itertools.pairwise(sorted(seconds)), key=lambda pair: jump(pair, seconds))

    for _ in range(_MOST_REFINEMENTS):
        small, large = pair = worst()
        if not confirmed.issuperset(pair):
            confirmed.update(pair)
            for size in pair * _ROUNDS:
                seconds[size] = min(seconds[size], time(size))
        elif large > small + 1:
            seconds[(small + large) // 2] = time((small + large) // 2)
        else:
            break
    return worst(), seconds


def _sizes(least: int, most: int) -> list[int]:
    coarse = [size for power in range(4, 20) for size in (1 << power, (1 << power) + 1, round(2 ** (power + 0.5)))]
    return sorted({size for size in (*range(1, 18), *coarse) if least <= size <= most + 1})


def _swept(work: _Work, fixed: Mapping[str, int], swept: str, least: int, most: int) -> Measurement:
    @functools.lru_cache(2)
    def call(size: int) -> functools.partial[Any]:
        bound = functools.partial(work.function, *work.arguments(np.random.default_rng(size), **{**fixed, swept: size}))
        bound()
        return bound

    pair, seconds = greatest_jump(_sizes(least, most), lambda size: turn(call(size)))
    for size in pair:
        _check(f"{swept} {size}", work, call(size))
    best = max(seconds, key=lambda size: size / seconds[size])
    figures = {"greatest jump": jump(pair, seconds), "from size": pair[0], "to size": pair[1]}
    rate, peak = rates(work.factor * math.prod({**fixed, swept: best}.values()), seconds[best], "float32").values()
    return Measurement({OURS: seconds[pair[1]]}, figures | {"best GFLOP/s": rate, "FMA peak": peak})


def _check(name: str, work: _Work, call: functools.partial[Any]) -> None:
    """The value, against PyTorch's."""
    torch, result = Torch(), call()
    expected = work.reference(DIALECTS["torch"]())(*map(torch.held, call.args))
    assert_agrees(name, result[0] if type(result) is tuple else result, expected.numpy(), "torch")


def _product_arguments(random: Random, rows: int, inner: int, columns: int) -> list[Any]:
    return [centred(random, rows, inner), centred(random, inner, columns)]


def _attention_arguments(random: Random, heads: int, queries: int, keys: int, depth: int) -> list[Any]:
    return [centred(random, heads, length, depth) for length in (queries, keys, keys)]


def _loss_arguments(random: Random, tokens: int, features: int, vocabulary: int) -> list[Any]:
    x, weight = centred(random, tokens, features), centred(random, vocabulary, features, scale=features**-0.5)
    return [x, weight, random.integers(vocabulary, size=tokens)]


def _summed_attention(xp: Any) -> Function:
    plain = attention.ordinary("plain", xp)
    return lambda q, k, v: (plain(q, k, v) ** 2).sum()


def cases(random: Random) -> Iterator[Trial]:
    def sweeps(
        group: str, work: _Work, fixed: dict[str, int], least: int, limits: Mapping[str, int]
    ) -> Iterator[Trial]:
        for swept, most in limits.items():
            others = ", ".join(f"{size} {name}" for name, size in fixed.items() if name != swept)
            measure = functools.partial(_swept, work, fixed, swept, least, most)
            yield Trial(group, f"{swept} from {least} to {most}, with {others}", measure)

    def work(spell: Function, arguments: Function, factor: int, gradient: tuple[int, ...] = ()) -> _Work:
        function = ow.value_and_grad(ow.op(spell(ow)), gradient) if gradient else ow.op(spell(ow))
        return _Work(function, spell, arguments, factor)

    sizes = {name: about(random, 350) for name in ("rows", "inner", "columns")}
    product = _Work(ow.matmul, lambda xp: operator.matmul, _product_arguments, 2)
    yield from sweeps("a product", product, sizes, 1, dict.fromkeys(sizes, 16384))

    sizes = {"heads": 2, "queries": about(random, 400), "keys": about(random, 400), "depth": 64}
    value = work(functools.partial(attention.ordinary, "plain"), _attention_arguments, 4)
    yield from sweeps("attention", value, sizes, 1, {"heads": 32, "queries": 8192, "keys": 8192, "depth": 256})
    both = work(_summed_attention, _attention_arguments, 12, (0, 1, 2))
    yield from sweeps("attention with gradients", both, sizes, 16, {"queries": 8192, "keys": 8192})

    sizes = {"tokens": about(random, 300), "features": 64, "vocabulary": about(random, 2000)}
    value = work(layers.ordinary_loss, _loss_arguments, 2)
    yield from sweeps(
        "linear and cross-entropy", value, sizes, 1, {"tokens": 4096, "features": 1024, "vocabulary": 32768}
    )
    both = work(layers.ordinary_loss, _loss_arguments, 6, (0, 1))
    yield from sweeps("linear and cross-entropy with gradients", both, sizes, 16, {"tokens": 4096, "vocabulary": 32768})
