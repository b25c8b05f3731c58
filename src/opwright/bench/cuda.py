"""`opwright bench --device cuda`: our ops beside PyTorch's on its own CUDA tensors."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import opwright as ow
from opwright.bench.case import Random, about, new_seed
from opwright.bench.interfaces import OURS
from opwright.bench.peers import Call
from opwright.bench.timing import Measurement, Trial, medians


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


def _clock() -> float:
    """It waits for the work that has been queued."""
    torch.cuda.synchronize()
    return time.perf_counter()


def _trial(group: str, name: str, calls: Callable[[], tuple[Call, Call]]) -> Trial:
    return Trial(group, name, lambda: Measurement(medians(dict(zip((OURS, "torch"), calls(), strict=True)), _clock)))


def cases(random: Random) -> Iterator[Trial]:
    torch.manual_seed(new_seed(random.spawn(1)[0]))
    for name in ("exp", "relu", "sin", "tanh", "log", "asin", "atan", "asinh"):
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            size = about(random, 1 << 27)
            calls = functools.partial(_elementwise, name, dtype, size)
            yield _trial(f"elementwise {dtype}, against a copy", f"{name} {size}", calls)
    shapes = [((1 << 15, 1024), 1), ((4096, 50_000), 1), ((1 << 21, 16), 1), ((8, 1 << 23), 1), ((4096, 8192), 0)]
    for name in ("logsumexp", "softmax"):
        for (rows, columns), axis in shapes:
            for dtype in (torch.float32, torch.bfloat16):
                shape = about(random, rows), about(random, columns) if columns > 16 else columns
                calls = functools.partial(_with_gradient, name, shape, axis, dtype)
                yield _trial(f"{name} with its gradient", f"{shape} axis {axis} {dtype}", calls)
    for places, count, row in [
        (10_000, 200_000, 64),
        (1 << 20, 1 << 23, 1),
        (100_000, 1 << 21, 3),
        (50_000, 1 << 19, 256),
    ]:
        for skew in (1, 8):
            extents = about(random, places), about(random, count), row
            name = "{1} rows of {2} into {0}".format(*extents) + (", skewed" if skew > 1 else "")
            yield _trial("scatter, against the deterministic mode", name, functools.partial(_scatter, *extents, skew))
    for count, depth in [(about(random, 4096), 2), (about(random, 32768), 3)]:
        calls = functools.partial(_sinkhorn, count, depth)
        yield _trial("Sinkhorn step, against torch.compile", f"{count} points in {depth} dimensions", calls)
