"""No derivative runs the body of an `ow.external` function again, and each uses what the body returned."""

import gc
import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import opwright as ow
from opwright.ir import logs, loop_gradients

X = np.array([0.5, -0.75, 1.25])


class Noisy:
    """`sin(factor * x)`, with another factor on each call. Only its rule reads the second result."""

    def __init__(self):
        self.calls = 0

        @ow.external(result=lambda x: ((x.shape, x.dtype), ((), float)))
        def both(x):
            factor = self.factor()
            return np.sin(factor * np.asarray(x)), factor

        @both.jvp
        def _(primals, tangents, result):
            factor = ow.stop_gradient(result[1])
            return factor * ow.cos(factor * primals[0]) * tangents[0], None

        self.external = lambda x: both(x)[0]

    def factor(self):
        self.calls += 1
        return 1 + self.calls % 7 / 8

    def plain(self, x):
        return torch.sin(self.factor() * x)


class Eager:
    """The same loops in plain Python, for PyTorch's own autograd."""

    @staticmethod
    def fori_loop(lower, upper, body, state):
        for i in range(lower, upper):
            state = body(i, state)
        return state

    @staticmethod
    def while_loop(condition, body, state):
        while condition(state):
            state = body(state)
        return state

    @staticmethod
    def scan(step, carry, xs, reverse):
        ys = {}
        for i in range(len(xs))[:: -1 if reverse else 1]:
            carry, ys[i] = step(carry, xs[i])
        return carry, torch.stack([ys[i] for i in range(len(xs))])

    @staticmethod
    def cond(predicate, if_true, if_false, *operands):
        return (if_true if predicate else if_false)(*operands)

    @staticmethod
    def vmap(function):
        return lambda xs: torch.stack([function(x) for x in xs])


def python_loop(m, f, x):
    y = x
    for _ in range(8):
        y = f(y) * x + y
    return y


def until_large(m, f, x):
    return m.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1 + (x * x).sum(), f(s[1]) * x + s[1]), (x.sum(), x))[1]


def branch(m, f, x):
    return m.cond(x.sum() > 0, lambda y: f(y) ** 2, lambda y: f(f(y) * y), x)


PROGRAMS = {
    "fori_loop": lambda m, f, x: m.fori_loop(0, 9, lambda _, y: f(y) * x + y, x),
    "while_loop": until_large,
    "cond": branch,
    "scan": lambda m, f, x: m.scan(lambda c, v: (c * f(v) + v, f(c) * c), x.sum(), x, reverse=True)[1],
    "python loop": python_loop,
    "vmap": lambda m, f, x: m.vmap(lambda v: f(v) ** 2)(x),
    "cond in a loop": lambda m, f, x: m.fori_loop(0, 4, lambda _, y: branch(m, f, y) - 0.6 * x, x),
    "while in a loop": lambda m, f, x: m.fori_loop(0, 2, lambda _, y: until_large(m, f, y) / 3, x),
    "loop in a while": lambda m, f, x: until_large(m, lambda y: m.fori_loop(0, 2, lambda _, z: f(z) * y, y), x),
    "vmap in a loop": lambda m, f, x: m.fori_loop(0, 3, lambda _, y: m.vmap(f)(y) * y, x),
    "mapped cond": lambda m, f, x: m.vmap(lambda v: branch(m, f, v))(x),
    "mapped while": lambda m, f, x: m.vmap(lambda v: until_large(m, f, v))(x),
}


def by_autograd(function):
    x = torch.tensor(X, requires_grad=True)
    value = function(x)
    return value.detach(), torch.autograd.grad(value, x)[0]


def by_vjp(function):
    value, pullback = ow.vjp(function, X)
    gc.collect(0)
    assert_allclose(pullback(2.0)[0], 2 * pullback(1.0)[0])
    return value, pullback(1.0)[0]


def by_jvp(function):
    value, slopes = ow.op(lambda x: ow.vmap(lambda t: ow.jvp(function, (x,), (t,)))(np.eye(3)))(X)
    return value[0], slopes


WAYS = {
    "value_and_grad": lambda function: ow.value_and_grad(function)(X),
    "vjp": by_vjp,
    "jvp": by_jvp,
    "autograd": lambda function: by_autograd(ow.op(function)),
}


def compare(name, way, reference=by_autograd):
    ours, theirs = Noisy(), Noisy()
    external = ours.external
    found = way(lambda x: (PROGRAMS[name](ow, external, x) ** 2).sum())
    expected = reference(lambda x: (PROGRAMS[name](Eager, theirs.plain, x) ** 2).sum())
    assert ours.calls == theirs.calls
    for pair in zip(found, expected, strict=True):
        assert_allclose(*pair, rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "way"), [*itertools.product(list(PROGRAMS)[:3], WAYS), *zip(list(PROGRAMS)[3:], itertools.cycle(WAYS))]
)
@pytest.mark.sampled(4)
def test_a_first_derivative(name, way):
    before = len(logs._logs)
    compare(name, WAYS[way])
    assert len(logs._logs) <= before


@pytest.mark.parametrize("name", ["fori_loop", "cond"])
def test_a_second_derivative(name):
    def twice_by_autograd(function):
        x = torch.tensor(X, requires_grad=True)
        (slope,) = torch.autograd.grad(function(x), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    compare(name, lambda f: ow.jvp(ow.grad(f), (X,), (np.ones(3),))[1:], twice_by_autograd)
    compare(name, lambda f: twice_by_autograd(ow.op(f)), twice_by_autograd)


def test_a_backward_pass_of_torch_compile():
    def compiled(function):
        return by_autograd(torch.compile(ow.op(function), backend="aot_eager", fullgraph=True))

    compare("fori_loop", compiled)


def test_dask_keeps_the_results_of_a_loop_only_if_it_has_a_length():
    dask, arrays = pytest.importorskip("dask"), pytest.importorskip("dask.array")

    def on_dask(function):
        return dask.compute(*ow.value_and_grad(function)(arrays.asarray(X)), scheduler="synchronous")

    compare("fori_loop", on_dask)
    with pytest.raises(TypeError, match=r"use ow\.fori_loop or ow\.scan"):
        compare("while_loop", on_dask)


def test_checkpoints_do_not_call_it_again(monkeypatch):
    monkeypatch.setattr(loop_gradients, "MOST_SAVED", 0)
    chunked, in_chunks = [], loop_gradients.in_chunks
    monkeypatch.setattr(loop_gradients, "in_chunks", lambda *args: chunked.append(1) or in_chunks(*args))
    wide = np.linspace(0, 1, 50)[:, None]

    def program(m, f, x):
        first = x * (wide if m is ow else torch.tensor(wide))
        return m.fori_loop(0, 10, lambda _, y: y * f(y.mean()) + x, first)

    monkeypatch.setitem(PROGRAMS, "wide", program)
    compare("wide", WAYS["value_and_grad"])
    assert chunked
