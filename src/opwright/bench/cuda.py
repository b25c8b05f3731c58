"""`opwright bench --device cuda`: our ops beside PyTorch's on its own CUDA tensors."""

from __future__ import annotations

import functools
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

import opwright as ow
from opwright.bench.case import about

_ROUNDS, _TURN_SECONDS = 5, 0.01
Call = Callable[[], Any]


class _Case(NamedTuple):
    group: str
    name: str
    calls: Callable[[], tuple[Call, Call]]  # ours, and the one to compare with


def _normal(*shape: int, dtype: Any = torch.float32) -> Any:
    return torch.randn(shape, device="cuda").to(dtype)


def _elementwise(name: str, dtype: Any, size: int) -> tuple[Call, Call]:
    x = _normal(size, dtype=dtype)
    x = x.abs() + 1 if name in ("log", "acosh") else x.tanh() if name in ("asin", "atanh") else x
    torch.testing.assert_close(getattr(ow, name)(x), getattr(torch, name)(x))
    return functools.partial(getattr(ow, name), x), x.clone


def _with_gradient(name: str, shape: tuple[int, ...], axis: int, dtype: Any) -> tuple[Call, Call]:
    x = _normal(*shape, dtype=dtype)
    leaf, seed = x.clone().requires_grad_(), torch.randn_like(getattr(torch, name)(x, axis))

    def ours() -> Any:
        return ow.vjp(getattr(ow, name), x, axis)[1](seed)[0]

    def theirs() -> Any:
        return torch.autograd.grad(getattr(torch, name)(leaf, axis), leaf, seed)[0]

    torch.testing.assert_close(ours(), theirs(), rtol=0.1, atol=0.02 if dtype.itemsize == 2 else 1e-5)
    return ours, theirs


def _scatter(places: int, count: int, row: int, skew: float) -> tuple[Call, Call]:
    x, updates = _normal(places, row), _normal(count, row)
    index = (torch.rand(count, device="cuda") ** skew * places).long().clamp(max=places - 1)

    def theirs() -> Any:
        torch.use_deterministic_algorithms(True)
        result = x.index_add(0, index, updates)
        torch.use_deterministic_algorithms(False)
        return result

    ours = functools.partial(ow.scatter_reduce, x, index, updates)
    torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=0.1)
    return ours, theirs


def _sinkhorn_step(x: Any, y: Any, potential: Any, eps: float) -> Any:
    cost = ((x[:, None, :] - y[None, :, :]) ** 2).sum(-1)
    return -eps * torch.logsumexp((potential - cost) / eps, 1)


def _sinkhorn(count: int, depth: int) -> tuple[Call, Call]:
    args = _normal(count, depth), _normal(count, depth), _normal(count), 0.05
    ours, theirs = ow.op(_sinkhorn_step), torch.compile(_sinkhorn_step, dynamic=False)
    torch.testing.assert_close(ours(*args), theirs(*args), rtol=1e-4, atol=1e-4)
    return functools.partial(ours, *args), functools.partial(theirs, *args)


def _cases(random: np.random.Generator) -> Iterator[_Case]:
    for name in ("exp", "relu", "sin", "tanh", "log", "asin", "atan", "asinh"):
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            size = about(random, 1 << 27)
            calls = functools.partial(_elementwise, name, dtype, size)
            yield _Case(f"elementwise {dtype}, against a copy", f"{name} {size}", calls)
    shapes = [((1 << 15, 1024), 1), ((4096, 50_000), 1), ((1 << 21, 16), 1), ((8, 1 << 23), 1), ((4096, 8192), 0)]
    for name in ("logsumexp", "softmax"):
        for (rows, columns), axis in shapes:
            for dtype in (torch.float32, torch.bfloat16):
                shape = about(random, rows), about(random, columns) if columns > 16 else columns
                calls = functools.partial(_with_gradient, name, shape, axis, dtype)
                yield _Case(f"{name} with its gradient", f"{shape} axis {axis} {dtype}", calls)
    for places, count, row in [
        (10_000, 200_000, 64),
        (1 << 20, 1 << 23, 1),
        (100_000, 1 << 21, 3),
        (50_000, 1 << 19, 256),
    ]:
        for skew in (1, 8):
            extents = about(random, places), about(random, count), row
            name = "{1} rows of {2} into {0}".format(*extents) + ", skewed" * (skew > 1)
            yield _Case("scatter, against the deterministic mode", name, functools.partial(_scatter, *extents, skew))
    for count, depth in [(about(random, 4096), 2), (about(random, 32768), 3)]:
        calls = functools.partial(_sinkhorn, count, depth)
        yield _Case("Sinkhorn step, against torch.compile", f"{count} points in {depth} dimensions", calls)


def _seconds(call: Call, repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _medians(calls: Mapping[str, Call]) -> dict[str, float]:
    repeats = {name: 1 + int(_TURN_SECONDS / min(_seconds(call, 1) for _ in range(3))) for name, call in calls.items()}
    rounds = [{name: _seconds(call, repeats[name]) for name, call in calls.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def run(pattern: str, seed: int) -> None:
    print(f"seed {seed}, {torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(seed)
    ratios: dict[str, list[float]] = {}
    for group, name, calls in _cases(np.random.default_rng(seed)):
        if re.search(pattern, f"{group}: {name}"):
            ours, theirs = _medians(dict(zip(("ours", "theirs"), calls(), strict=True))).values()
            ratios.setdefault(group, []).append(theirs / ours)
            print(
                f"{group}: {name}: {ours * 1e6:.0f} µs, theirs {theirs * 1e6:.0f} µs, {theirs / ours:.2f}", flush=True
            )
    for group, found in ratios.items():
        print(f"{group}: geometric mean {statistics.geometric_mean(found):.2f}, worst {min(found):.2f}")
