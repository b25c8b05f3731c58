"""A step of AdamW that is written as a plain loop over the parameters, beside PyTorch's fused optimiser."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

import opwright as ow
from opwright.bench.case import Function, Random, about, between, new_seed
from opwright.bench.interfaces import OURS
from opwright.bench.timing import Measurement, Trial, assert_agrees, medians

RATE, BETAS, EPSILON, DECAY = 1e-3, (0.9, 0.999), 1e-8, 1e-2
_CHECKED_STEPS = 3


def with_methods(params: Any, grads: Any, means: Any, squares: Any, rate: float, step: int) -> None:
    for p, g, m, v in zip(params, grads, means, squares, strict=True):
        p.mul_(1 - rate * DECAY)
        m.lerp_(g, 1 - BETAS[0])
        v.mul_(BETAS[1]).addcmul_(g, g, value=1 - BETAS[1])
        scale = (v.sqrt() / math.sqrt(1 - BETAS[1] ** step)).add_(EPSILON)
        p.addcdiv_(m, scale, value=-rate / (1 - BETAS[0] ** step))


def with_foreach(params: Any, grads: Any, means: Any, squares: Any, rate: float, step: int) -> None:
    torch._foreach_mul_(params, 1 - rate * DECAY)
    torch._foreach_lerp_(means, grads, 1 - BETAS[0])
    torch._foreach_mul_(squares, BETAS[1])
    torch._foreach_addcmul_(squares, grads, grads, 1 - BETAS[1])
    scales = torch._foreach_sqrt(squares)
    torch._foreach_div_(scales, (1 - BETAS[1] ** step) ** 0.5)
    torch._foreach_add_(scales, EPSILON)
    torch._foreach_addcdiv_(params, means, scales, [-rate / (1 - BETAS[0] ** step) for _ in params])


def with_numpy(params: Any, grads: Any, means: Any, squares: Any, rate: float, step: int) -> None:
    for p, g, m, v in zip(params, grads, means, squares, strict=True):
        p *= 1 - rate * DECAY
        m += (1 - BETAS[0]) * (g - m)
        v[...] = BETAS[1] * v + (1 - BETAS[1]) * g * g
        p -= rate / (1 - BETAS[0] ** step) * m / (np.sqrt(v) / (1 - BETAS[1] ** step) ** 0.5 + EPSILON)


SPELLINGS = {"tensor methods": with_methods, "torch._foreach": with_foreach, "NumPy": with_numpy}


def _measure(name: str, function: Function, sizes: Sequence[int], seed: int) -> Measurement:
    random = np.random.default_rng(seed)
    params, grads = ([torch.tensor(random.standard_normal(n, np.float32)) for n in sizes] for _ in range(2))
    state: Any = [[x.clone() for x in params], [x.clone() for x in grads]]
    state += [[torch.zeros_like(x) for x in params] for _ in range(2)]
    if function is with_numpy:
        state = [[x.numpy() for x in tensors] for tensors in state]
    else:
        state[0] = list(map(torch.nn.Parameter, state[0]))
        function = torch.no_grad()(function)
    for p, g in zip(params, grads, strict=True):
        p.grad = g
    optimiser = torch.optim.AdamW(params, RATE, BETAS, EPSILON, DECAY, fused=True)
    fused, steps = ow.op(function), itertools.count(1)
    calls = {OURS: lambda: fused(*state, RATE, next(steps)), "torch": optimiser.step}
    for call in [*calls.values()] * _CHECKED_STEPS:
        call()
    assert_agrees(name, tuple([torch.as_tensor(x).detach() for x in state[0]]), tuple(params), "torch")
    return Measurement(medians(calls))


def cases(random: Random, count: int = 200, large: int = 4_000_000) -> Iterator[Trial]:
    models = {
        f"{count} tensors of 100 to 100,000": [between(random, 100, 100_000) for _ in range(count)],
        f"4 tensors of about {large:,}": [about(random, large) for _ in range(4)],
    }
    for (model, sizes), (spelling, function) in itertools.product(models.items(), SPELLINGS.items()):
        name = f"{model}, {spelling}"
        yield Trial("a step of AdamW", name, functools.partial(_measure, name, function, sizes, new_seed(random)))
