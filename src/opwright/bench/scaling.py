"""Streaming work beside a copy, heavy work on one thread and on two, and time and memory at ten times the size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

import opwright as ow
from opwright import recipes
from opwright.bench import fused
from opwright.bench.case import Function, Random, drawn
from opwright.bench.interfaces import OURS
from opwright.bench.timing import COPY, Measurement, Trial, copying, mebibytes, medians, turn

# It gives a function and then its arguments, so that large arrays exist only while their case runs.
_Work: TypeAlias = Callable[[], tuple[Any, ...]]

_LARGE = 1 << 26
_THREAD_ROUNDS, _GROWTH_ROUNDS = 15, 5


def _uniform(random: Random, *shape: int, dtype: str = "float32") -> Any:
    return drawn(random, shape, dtype, -3, 3)


def _sinkhorn_with_gradient() -> Function:
    return ow.value_and_grad(ow.op(lambda *args: recipes.sinkhorn_step(*args).sum()), (0, 1, 2))


def _streaming(random: Random) -> dict[str, _Work]:
    uniform = functools.partial(_uniform, random)
    vector, matrix = functools.partial(uniform, _LARGE), functools.partial(uniform, _LARGE // 1024, 1024)

    def on_vector(op: str) -> _Work:
        return lambda: (getattr(ow, op), vector())

    return {
        **{op: on_vector(op) for op in ("negative", "relu", "exp", "sum", "max", "argmax", "logsumexp")},
        "add": lambda: (ow.add, vector(), vector()),
        "add to a row": lambda: (ow.add, matrix(), uniform(1024)),
        "where": lambda: (ow.where, vector() > 0, vector(), vector()),
        "relu, bfloat16": lambda: (ow.relu, vector(dtype="bfloat16")),
        "relu, transposed": lambda: (ow.relu, matrix().T),
        "relu, windowed": lambda: (ow.relu, matrix()[3:, 5:-7]),
        "relu_grad": lambda: (ow.kernel("relu_grad"), vector(), vector()),
        "astype float16": lambda: (ow.astype, vector(), "float16"),
        "sum along rows": lambda: (ow.sum, matrix(), 1),
        "sum along columns": lambda: (ow.sum, matrix(), 0),
        "softmax along rows": lambda: (ow.softmax, matrix(), 1),
        "concatenate": lambda: (lambda *pieces: ow.concatenate(pieces), uniform(_LARGE // 2), uniform(_LARGE // 2)),
        "pad": lambda: (ow.pad, matrix(), 2),
    }


def _heavy(random: Random) -> dict[str, _Work]:
    uniform, size = functools.partial(_uniform, random), 1 << 20
    return {
        "sin": lambda: (ow.sin, uniform(size)),
        "asinh, float64": lambda: (ow.asinh, uniform(size, dtype="float64")),
        "atan2": lambda: (ow.atan2, uniform(size), uniform(size)),
        "logsumexp along rows": lambda: (ow.logsumexp, uniform(1024, 1024), 1),
        "logsumexp along columns": lambda: (ow.logsumexp, uniform(1024, 1024), 0),
        "Sinkhorn step": lambda: (recipes.sinkhorn_step, *fused.clouds(random, 2000, 2000)),
        "Sinkhorn step with its gradient": lambda: (_sinkhorn_with_gradient(), *fused.clouds(random, 2000, 2000)),
    }


def _growing(random: Random, scale: int) -> dict[str, _Work]:
    uniform, size, rows = functools.partial(_uniform, random), scale * 12_000_000, scale * 200_000
    index = functools.partial(random.integers, 10_000, size=rows)
    clouds = functools.partial(fused.clouds, random, 4000 * scale, 4000)
    return {
        "exp": lambda: (ow.exp, uniform(size)),
        "softmax along rows": lambda: (ow.softmax, uniform(size // 1000, 1000), 1),
        "logsumexp with its gradient": lambda: (ow.value_and_grad(ow.logsumexp), uniform(size)),
        "scatter": lambda: (ow.scatter_reduce, uniform(10_000, 64), index(), uniform(rows, 64)),
        "take": lambda: (ow.take, uniform(10_000, 64), index(), 0),
        "nonzero": lambda: (ow.nonzero, uniform(size) > 2),
        "Sinkhorn step with its gradient": lambda: (_sinkhorn_with_gradient(), *clouds()),
    }


def _bound(work: _Work) -> functools.partial[Any]:
    function, *arguments = work()
    return functools.partial(function, *arguments)


def _beside_a_copy(work: _Work) -> Measurement:
    call = _bound(work)
    arrays = [x for x in (*call.args, call()) if isinstance(x, np.ndarray)]
    seconds = medians({OURS: call, COPY: copying(arrays)})
    return Measurement(seconds, {"times as long": seconds[OURS] / seconds[COPY]})


def _on_two_threads(work: _Work) -> Measurement:
    call, usual = _bound(work), ow.get_num_threads()

    def on_threads(count: int) -> float:
        ow.set_num_threads(count)
        call()
        return turn(call)

    try:
        one, two = np.min([[on_threads(1), on_threads(2)] for _ in range(_THREAD_ROUNDS)], 0)
    finally:
        ow.set_num_threads(usual)
    return Measurement({OURS: two, "one thread": one})


def _at_ten_times_the_size(*works: _Work) -> Measurement:
    calls = list(map(_bound, works))
    memory = dict(zip(("MiB", "tenfold, MiB"), map(mebibytes, calls), strict=True))
    usual, tenfold = np.median([[*map(turn, calls)] for _ in range(_GROWTH_ROUNDS)], 0)
    return Measurement({OURS: usual}, {"tenfold, times as long": tenfold / usual, **memory})


def cases(random: Random) -> Iterator[Trial]:
    for name, work in _streaming(random).items():
        yield Trial("streaming through 2^26 elements", name, functools.partial(_beside_a_copy, work))
    for name, work in _heavy(random).items():
        yield Trial("two threads", name, functools.partial(_on_two_threads, work))
    tenfold = _growing(random, 10)
    for name, work in _growing(random, 1).items():
        yield Trial("ten times the size", name, functools.partial(_at_ten_times_the_size, work, tenfold[name]))
