"""scan, fori_loop, while_loop and cond, against plain Python loops and PyTorch's autograd of those."""

import numpy as np
import pytest
import torch

import opwright as ow
from opwright.ir import loop_gradients

STEPS = 23  # too many to be written out


def plain_scan(step, init, xs, length=None, reverse=False):
    carry, ys = init, {}
    for t in range(len(xs) if length is None else length)[:: -1 if reverse else 1]:
        carry, ys[t] = step(carry, None if xs is None else xs[t])
    return carry, None if ys[0] is None else torch.stack([ys[t] for t in range(len(ys))])


def plain_while(condition, body, state):
    while condition(state):
        state = body(state)
    return state


def plain_fori(lower, upper, body, state):
    for i in range(lower, upper):
        state = body(i, state)
    return state


class Plain:
    scan, while_loop, fori_loop = map(staticmethod, (plain_scan, plain_while, plain_fori))
    tanh, exp, log, sin, where, concatenate = map(
        staticmethod, (torch.tanh, torch.exp, torch.log, torch.sin, torch.where, torch.cat)
    )
    logsumexp = staticmethod(torch.logsumexp)
    cond = staticmethod(lambda truth, first, second, *operands: (first if truth else second)(*operands))


def garch(m, p, r):
    def step(carry, x):
        h, total = carry
        return (p[0] ** 2 + p[1] ** 2 * x * x + 0.5 * h, total + m.log(h) + x * x / h), None

    return m.scan(step, (p[2] ** 2 + 1, p[0] * 0), r)[0][1]


def kalman(m, a, ys):
    def step(carry, y):
        x, p = carry
        x, p = 0.3 * a @ x, 0.1 * a @ p @ a.T + a @ a.T
        gain = p[:, 0] / (p[0, 0] + 1)
        return (x + gain * (y - x[0]), p - gain[:, None] * p[0]), (y - x[0]) ** 2 / (p[0, 0] + 1)

    return m.scan(step, (a[0], a @ a.T), ys)[1].sum()


def rnn(m, w, xs):
    def step(h, x):
        h = m.tanh(0.2 * (x @ w.T + h @ w))
        return h, h

    return (m.scan(step, xs[0], xs)[1] ** 2).sum()


def backwards(m, decay, xs):
    last, ys = m.scan(lambda h, x: (m.sin(h) * decay + x, h * x), decay, xs, reverse=True)
    return last.sum() + (ys[::2] ** 2).sum()


def markov(m, moves, emitted):
    return m.logsumexp(m.scan(lambda a, e: (m.logsumexp(a[:, None] + moves, 0) + e, None), moves[0], emitted)[0], 0)


def selective(m, a, xs):
    def step(h, x):
        h = m.exp(-((a * x[:, None]) ** 2)) * h + x[:, None] * x[:4]
        return h, (h * x[4:8]).sum(1)

    return m.sin(m.scan(step, a * 0, xs)[1]).sum()


def wave(m, speed, first):
    def step(carry, _):
        old, u = carry
        bent = m.concatenate([u[:1] * 0, u[2:] - 2 * u[1:-1] + u[:-2], u[:1] * 0])
        return (u, 2 * u - old + m.tanh(speed) ** 2 * bent), u[3]

    return (m.scan(step, (first, first), None, length=STEPS)[1] ** 2).sum()


def nested(m, w, xs):
    def outer(h, block):
        h, ys = m.scan(lambda h, x: (m.tanh(h * w + x), h), h, block)
        return h + ys.mean(0), ys[-1]

    return m.scan(outer, w, xs)[1].sum()


def shrinking(m, rate, x):
    count, x = m.while_loop(
        lambda s: (s[1] ** 2).sum() > 0.01, lambda s: (s[0] + 1, m.sin(s[1]) * (0.8 + 0.1 * m.tanh(rate))), (0, x)
    )
    return x.sum() * count


def counted(m, w, xs):
    return m.fori_loop(2, STEPS, lambda i, h: m.tanh(h * w + xs[i] - xs[i - 2] / i), w).sum()


def branching(m, w, xs):
    def step(h, x):
        return m.cond(x.sum() > 0, lambda h: m.tanh(h * w + m.log(x.sum())), lambda h: h * 0.5 + x, h), None

    return m.scan(step, w, xs)[0].sum()


def large_branch(m, w, xs):
    return m.cond(xs.sum() > 0, lambda: m.tanh(xs @ w) * m.log(xs.sum()), lambda: xs * w[0]).sum()


PROGRAMS = [
    (garch, (3,), (STEPS,)),
    (kalman, (3, 3), (STEPS,)),
    (rnn, (20, 20), (STEPS, 18, 20)),
    (backwards, (37,), (STEPS, 37)),
    (markov, (19, 19), (STEPS, 19)),
    (selective, (21, 4), (STEPS, 21)),
    (wave, (70,), (70,)),
    (nested, (5,), (STEPS, 19, 5)),
    (shrinking, (3,), (3,)),
    (counted, (18,), (STEPS, 18)),
    (branching, (3,), (STEPS, 3)),
    (large_branch, (20, 20), (18, 20)),
]
each_program = pytest.mark.parametrize("case", PROGRAMS, ids=lambda case: case[0].__name__)


def prepared(case, seed=0, batch=()):
    program, *shapes = case
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=(*batch, *shape)) for shape in shapes]
    return (lambda a, b: program(ow, a, b)), (lambda a, b: program(Plain, a, b)), arrays


def close(got, want):
    np.testing.assert_allclose(np.asarray(got), np.asarray(want), rtol=1e-9, atol=1e-11)


def plain_gradients(plain, arrays):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    value = plain(*tensors)
    return value.detach(), torch.autograd.grad(value, tensors)


@each_program
@pytest.mark.sampled(3)
def test_value_and_gradient(case):
    ours, plain, arrays = prepared(case)
    want, slopes = plain_gradients(plain, arrays)
    got, gradients = ow.value_and_grad(ours, (0, 1))(*arrays)
    close(got, want)
    for gradient, slope in zip(gradients, slopes, strict=True):
        close(gradient, slope)


@each_program
@pytest.mark.sampled(2)
def test_forward_mode(case):
    ours, plain, arrays = prepared(case, 1)
    directions = prepared(case, 2)[2]
    want = sum(
        (slope.numpy() * d).sum() for slope, d in zip(plain_gradients(plain, arrays)[1], directions, strict=True)
    )
    close(ow.jvp(ours, arrays, directions)[1], want)


@each_program
@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.sampled(4)
def test_second_order(case, mode):
    ours, plain, (a, b) = prepared(case)
    direction = prepared(case, 3)[2][0]
    want = torch.autograd.functional.hvp(lambda a: plain(a, torch.tensor(b)), torch.tensor(a), torch.tensor(direction))[
        1
    ]
    if mode == "forward":
        close(ow.jvp(ow.grad(ours), (a, b), (direction, None))[1], want)
    else:
        close(ow.grad(lambda a, b, d: (ow.grad(ours)(a, b) * d).sum())(a, b, direction), want)


@each_program
@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
@pytest.mark.sampled(4)
def test_with_vmap(case, order):
    ours, plain, (a, b) = prepared(case, 4, (3,))
    want = np.stack([plain_gradients(plain, [a[0], each])[1][0] for each in b])
    if order == "vmap of grad":
        close(ow.vmap(ow.grad(ours), (None, 0))(a[0], b), want)
    else:
        close(ow.grad(lambda a, b: ow.vmap(ours, (None, 0))(a, b).sum())(a[0], b), want.sum(0))


@pytest.mark.parametrize("count", [0, 1, 3, 4, 9, 10, 50])
def test_gradient_of_a_while_loop_that_outgrows_its_stacks(count, monkeypatch):
    def program(m, w, x, count):
        return m.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, m.sin(s[1] + w) * 1.5), (0, x))[1].sum() + w

    monkeypatch.setattr(loop_gradients, "_HIGHEST_STACK", 3)
    arrays = [np.array(0.1), np.array([0.5, -1.0])]
    got = ow.grad(lambda *args: program(ow, *args), (0, 1))(*arrays, np.array(count))
    for gradient, slope in zip(got, plain_gradients(lambda w, x: program(Plain, w, x, count), arrays)[1], strict=True):
        close(gradient, slope)


@pytest.mark.parametrize(("rows", "size", "stack"), [(17, 17, ()), (40, 100, ()), (19, 64, (2,)), (24, 500, ())])
def test_products_in_a_step_are_as_accurate_as_the_library_s(rows, size, stack):
    rng = np.random.default_rng(size)
    w, xs = (rng.random(shape, np.float32) for shape in ((*stack, size, size), (STEPS, *stack, rows, size)))

    def step(h, x):
        return x, (h @ w.mT, h[..., ::-1, :] @ w)

    got, earlier = ow.scan(step, xs[0], xs)[1], np.concatenate([xs[:1], xs[:-1]])
    for ours, single, double in zip(got, step(earlier, None)[1], step(earlier.astype(float), None)[1], strict=True):
        assert np.linalg.norm(ours - double) < 2 * np.linalg.norm(single - double)
