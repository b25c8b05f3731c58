"""Cumulative ops, sorts, top-k and nearest neighbours, over drawn shapes, axes and types.

NumPy's default sorts are not stable, but they are its fastest, so they are timed beside its stable ones.
"""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

import opwright as ow
from opwright.bench import peers, timing
from opwright.bench.case import Case, Function, Random, Spellings, about, between, new_seed, one_of, weighted
from opwright.bench.interfaces import OURS
from opwright.bench.timing import Measurement, Trial
from opwright.dtypes import BY_NAME
from opwright.ops.ordering import topk

_TYPES = {"float32": 4, "float64": 3, "int32": 1, "int64": 1, "float16": 0.5, "uint8": 0.5}
_UFUNCS = {
    "cumsum": "add",
    "cumprod": "multiply",
    "logcumsumexp": "logaddexp",
    "cummax": "maximum",
    "cummin": "minimum",
}
_MOST_SECONDS = 1.0  # After so long, a case gets no more rounds than it needs.


def _shape_and_axis(random: Random, most: int, shortest: int) -> tuple[tuple[int, ...], int]:
    size, form = between(random, 1000, most), one_of(random, ["flat", "rows", "rows", "columns", "middle"])
    length = between(random, shortest, max(size // 4, shortest))
    rest = max(size // length, 2)
    inner = between(random, 2, rest)
    shapes = {"flat": (size,), "rows": (rest, length), "columns": (length, rest)}
    return shapes.get(form, (max(rest // inner, 2), length, inner)), int(form in ("rows", "middle"))


def _values(op: str, shape: tuple[int, ...], dtype: str, seed: int) -> list[Any]:
    random, kind = np.random.default_rng(seed), BY_NAME[dtype]
    if kind.is_integer:
        return [random.integers(0, min(kind.largest, 10**9), shape).astype(dtype)]
    values = random.standard_normal(shape)
    return [(np.exp(values / 100) if op == "cumprod" else values).astype(dtype)]  # No peer is slowed by subnormals.


def _cumulative(op: str) -> Spellings:
    def of_jax(jax: Any) -> Function:
        return getattr(jax.lax, op.replace("logcum", "cumlog"))  # type: ignore[no-any-return]

    return {
        OURS: lambda ow: getattr(ow, op),
        "numpy": lambda numpy: getattr(numpy, _UFUNCS[op]).accumulate,
        "torch": lambda torch: getattr(torch, op),
        "jax": of_jax,
    }


def _sorting(op: str) -> Spellings:
    return {
        OURS: lambda ow: getattr(ow, op),
        "numpy": lambda numpy: functools.partial(getattr(numpy, op), kind="stable"),
        "torch": lambda torch: getattr(torch, op),
        "jax": lambda jax: getattr(jax.numpy, op),
    }


def _top_by_sorting(x: Any, k: int, axis: int) -> Any:
    order = np.take(np.argsort(-x.astype(float), axis, kind="stable"), range(k), axis)
    return np.take_along_axis(x, order, axis), order


def _top_by_partition(x: Any, k: int, axis: int) -> Any:
    rows = np.moveaxis(x, axis, -1)
    best = np.argpartition(rows, -k)[..., -k:]
    order = np.take_along_axis(best, np.argsort(np.take_along_axis(rows, best, -1))[..., ::-1], -1)
    return np.take_along_axis(rows, order, -1), order


_TOP: Spellings = {
    OURS: lambda ow: ow.topk,
    "numpy": lambda numpy: _top_by_sorting,
    "torch": lambda torch: torch.topk,
    "jax": lambda jax: lambda x, k, axis: jax.lax.top_k(jax.numpy.moveaxis(x, axis, -1), k),
}
_UNSTABLE: dict[str, Function] = {"sort": np.sort, "argsort": np.argsort, "topk": _top_by_partition}


@functools.cache
def _peers() -> list[peers.Peer]:
    return [peers.PEERS[name]() for name in ("numpy", "torch", "jax") if name in peers.installed()]


def _measure(op: str, case: Case) -> Measurement:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        calls = timing.calls_for(case, _peers())
        del calls[timing.COPY]
        if op in _UNSTABLE:
            calls["numpy, not stable"] = functools.partial(_UNSTABLE[op], *case.arguments(), *case.attributes)
        return Measurement(timing.medians(calls, most_seconds=_MOST_SECONDS))


def _trial(random: Random, group: str, op: str, spellings: Spellings, most: int) -> Trial:
    shape, axis = _shape_and_axis(random, most, 32 if op == "topk" else 4)
    is_floating = op in ("cumprod", "logcumsumexp")
    dtype = weighted(random, {name: n for name, n in _TYPES.items() if "float" in name or not is_floating})
    attributes = (between(random, 1, min(shape[axis] // 4, 200)), axis) if op == "topk" else (axis,)
    name = f"{op} {dtype} {shape} axis {axis}" + (f", k = {attributes[0]}" if op == "topk" else "")
    arguments = functools.partial(_values, op, shape, dtype, new_seed(random))
    return Trial(group, name, functools.partial(_measure, op, Case(group, name, arguments, spellings, attributes)))


@ow.op
def by_differences(x: Any, y: Any, k: int) -> Any:
    return topk(((x[:, None] - y[None]) ** 2).sum(-1), k, largest=False)


@ow.op
def by_products(x: Any, y: Any, k: int) -> Any:
    """This is the form that scikit-learn computes."""
    values, positions = topk((y * y).sum(1) - 2 * (x @ y.T), k, largest=False)
    return values + (x * x).sum(1)[:, None], positions


def _neighbours(nearest: Function, queries: int, points: int, depth: int, k: int, dtype: str, seed: int) -> Measurement:
    random = np.random.default_rng(seed)
    x, y = (random.standard_normal((count, depth)).astype(dtype) for count in (queries, points))
    model = importlib.import_module("sklearn.neighbors").NearestNeighbors(n_neighbors=k, algorithm="brute").fit(y)
    calls = {OURS: functools.partial(nearest, x, y, k), "scikit-learn": functools.partial(model.kneighbors, x)}
    timing.assert_agrees("neighbours", calls[OURS]()[0], calls["scikit-learn"]()[0] ** 2, "scikit-learn")
    return Measurement(timing.medians(calls, rest=timing.wait_until_idle, most_seconds=_MOST_SECONDS))


def _neighbour_trials(random: Random) -> Iterator[Trial]:
    for depth in (3, about(random, 7), about(random, 13), about(random, 30), 64):
        for dtype in "float32", "float64":
            queries, points, k = between(random, 300, 2000), between(random, 5000, 50_000), between(random, 1, 30)
            name, seed = f"{queries} among {points} in {depth} dimensions, {dtype}, k = {k}", new_seed(random)
            for form, nearest in ("differences", by_differences), ("products", by_products):
                measure = functools.partial(_neighbours, nearest, queries, points, depth, k, dtype, seed)
                yield Trial(f"neighbours by {form}", name, measure)


def cases(random: Random) -> Iterator[Trial]:
    for op in ["cumsum", *_UFUNCS] * 5:
        yield _trial(random, "cumulative", op, _cumulative(op), 1_000_000 if op == "logcumsumexp" else 10_000_000)
    for op in ("sort", "argsort", "topk"):
        for _ in range(14):
            yield _trial(random, op, op, _TOP if op == "topk" else _sorting(op), 1_000_000)
    yield from _neighbour_trials(random)
