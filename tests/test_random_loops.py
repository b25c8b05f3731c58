"""Random steps for scan, while_loop and cond, against plain loops and PyTorch's autograd of those."""

import os
import random

import numpy as np
import pytest
import torch
from test_loops import Plain, close

import opwright as ow
from opwright.ir import loop_gradients

SEEDS = range(400 if os.environ.get("OPWRIGHT_TEST_FULL") else 10)


def fitted(x, shape):
    """x in the shape, by sums and broadcasting."""
    while x.ndim > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        x = x.mean(-1)
    return x.broadcast_to(shape) if isinstance(x, torch.Tensor) else np.broadcast_to(x, shape)


def turned(m, x):
    return m.concatenate([x[1:], x[:1]]) if x.ndim else x


def written(m, x, y):
    if not x.ndim:
        return x
    x = x * 1
    x[1:] = fitted(y, x.shape)[:-1]
    x[0] += 1
    return x


UNARY = [
    lambda m, x: m.tanh(x),
    lambda m, x: m.log(1 + x * x),
    lambda m, x: m.where(x > 0, m.log(m.where(x > 0, x, 1.0) + 1), x),
    lambda m, x: x.T if x.ndim == 2 else x,
    lambda m, x: x.mean(0) if x.ndim else x,
    lambda m, x: m.logsumexp(x, -1) if x.ndim else x,
    lambda m, x: x[-1] if x.ndim else x,
    lambda m, x: x.reshape(-1)[:3] if x.ndim == 2 else x,
    turned,
]
BINARY = [
    lambda m, x, y: 0.5 * (x + fitted(y, x.shape)),
    lambda m, x, y: m.sin(x) * fitted(y, x.shape),
    lambda m, x, y: m.where(fitted(y, x.shape) > 0.1, x, -x / 2),
    lambda m, x, y: m.tanh(x @ y / len(y)) if x.ndim and y.ndim and x.shape[-1] == len(y) else x,
    lambda m, x, y: x[:, None] * m.sin(y) if x.ndim == y.ndim == 1 else y,
    lambda m, x, y: m.cond(y.sum() > 0.1, lambda: m.sin(x), lambda: x * m.tanh(y.mean())),
    written,
]


def grown(m, draw, pool, count, depth):
    pool = list(pool)
    for _ in range(count):
        kind, x, y = draw.random(), draw.choice(pool[-4:]), draw.choice(pool)
        if kind < 0.06 and depth:
            pool += looped(m, random.Random(draw.random()), [x, y], depth - 1)
        elif kind < 0.4:
            pool.append(draw.choice(UNARY)(m, x))
        else:
            pool.append(draw.choice(BINARY)(m, *draw.sample([x, y], 2)))
    return pool


def looped(m, draw, pool, depth, xs=None):
    """The last carries and the stack of a loop whose step makes the same draws each time."""
    first, seed = [draw.choice(pool) for _ in range(draw.randint(1, 3))], draw.random()

    def step(state, x):
        draw = random.Random(seed)
        rows = [] if x is None else [x]
        values = grown(m, draw, draw.sample(v := [*pool, *rows, *state], len(v)), draw.randint(1, 6), depth)
        new = []
        for old in state:
            way, value = draw.random(), draw.choice(values[-3:])
            alike = [other for other in state if other.shape == old.shape]
            term = fitted(value, old.shape)
            new.append(draw.choice(alike) if way < 0.2 else old + m.sin(term) / 9 if way < 0.45 else m.tanh(term))
        return new, draw.choice(values[-5:])

    if xs is None and draw.random() < 0.4:
        count = draw.randint(0, 4)
        return m.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, step(s[1], None)[0]), (0, first))[1]
    length = draw.choice([2, 9, 11]) if xs is None else None
    last, ys = m.scan(step, first, xs, length=length, reverse=draw.random() < 0.3)
    return [*last, ys[len(ys) // 2 :].mean(0)]


def program(m, seed, xs, *others):
    draw = random.Random(seed)
    results = looped(m, draw, others, 1, xs if draw.random() < 0.85 else None)
    return sum([m.sin(y).sum() for y in draw.sample(results, draw.randint(1, len(results)))]) + xs[0].sum()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled(3)
def test_random_loops(seed, monkeypatch):
    draw, rng = random.Random(-seed), np.random.default_rng(seed)
    if seed % 3 == 0:  # every loop keeps only checkpoints
        monkeypatch.setattr(loop_gradients, "MOST_SAVED", 0)
    n = draw.choice([2, 5, 19, 70])
    shapes = [draw.choice([(), (3,), (3, 3), (n,), (n,), (n, 3), (n, n)]) for _ in range(3)]
    arrays = [rng.normal(size=shape) for shape in ((draw.choice([13, 24]), *shapes[0]), *shapes[1:])]
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    want = program(Plain, seed, *tensors)
    got, gradients = ow.value_and_grad(lambda *args: program(ow, seed, *args), (0, 1, 2))(*arrays)
    close(got, want.detach())
    for gradient, slope in zip(gradients, torch.autograd.grad(want, tensors, materialize_grads=True), strict=True):
        close(gradient, slope)
