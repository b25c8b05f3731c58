"""Transforms of plain functions, and ops that are given objects, keep their traces and are never stale for that."""

import argparse
import dataclasses
import functools
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import opwright as ow
from opwright.frontend import classes
from opwright.transforms.captures import Captures

X = np.linspace(0.5, 2, 4)


@pytest.fixture(autouse=True)
def no_collections():
    """A full collection forgets what is recent."""
    gc.disable()
    yield
    gc.enable()


@dataclasses.dataclass
class Config:
    scale: float
    data: np.ndarray | float = 1.0

    def loss(self, x):
        return (self.scale * self.data * x**2).sum()


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float
    data: np.ndarray | float = 1.0


SLOPES = {
    "grad": lambda f: ow.grad(f)(X),
    "vjp": lambda f: ow.vjp(f, X)[1](1.0)[0],
    "jvp": lambda f: np.array([ow.jvp(f, (X,), (t,))[1] for t in np.eye(4)]),
}


@pytest.mark.parametrize("way", SLOPES)
def test_a_function_a_method_and_a_lambda_are_found_again(way, traces):
    config = Config(2.0)

    def plain(x):
        return config.loss(x)

    for make in (lambda: plain, lambda: config.loss, lambda: lambda x: config.loss(x)):
        for config.scale in (2.0, 3.0):
            for _ in range(4):
                traces.clear()
                assert_allclose(SLOPES[way](make()), 2 * config.scale * X)
            assert not traces


def closure(scale, data):
    return lambda x: (scale * data * x**2).sum()


@pytest.mark.parametrize("way", ["grad", "vjp"])
@pytest.mark.parametrize("size", [1, 10_000])
def test_a_new_closure_over_other_arrays_needs_no_trace(way, size, traces):
    for turn in range(12):
        traces.clear()
        scale, data = 2.0 if turn < 6 else 3.0, np.full((size, 4), turn / size)
        assert_allclose(SLOPES[way](closure(scale, data)), 2 * scale * turn * X)
        assert turn % 6 < 4 or not traces


def test_a_new_closure_over_the_same_values_needs_no_trace(traces):
    for _ in range(3):
        traces.clear()
        assert_allclose(ow.grad(closure(2.0, 3))(X), 12 * X)
    assert not traces


def test_derivatives_of_one_code_stay_with_their_own_closures():
    def made(scale):
        def change(new):
            nonlocal scale
            scale = new

        return ow.grad(lambda x: (scale * x).sum()), change

    (first, change_first), (second, change_second), (third, _) = made(2.0), made(2.0), made(2.0)
    change_second(3.0)
    assert [first(X)[0], second(X)[0]] == [2, 3]
    change_first(4.0)
    assert [[each(X)[0] for each in (third, first, second)] for _ in range(3)] == [[2, 4, 3]] * 3
    assert [ow.grad(lambda x, k=k: (k * x).sum())(X)[0] for k in (1, 2, 3)] == [1, 2, 3]
    assert [ow.grad(Config(k).loss)(X)[0] for k in (1, 2, 3)] == [1, 2, 3]
    assert [ow.grad(functools.partial(Config.loss, Config(k)))(X)[0] for k in (1, 2, 3)] == [1, 2, 3]


def test_a_closure_counts_its_own_calls():
    def counted():
        calls = 0

        def function(x):
            nonlocal calls
            calls += 1
            return x.sum()

        derivative = ow.grad(function)
        return lambda: (derivative(X), calls)[1]

    assert [each() for each in [counted() for _ in range(3)]] == [1, 1, 1]


@pytest.mark.parametrize("use", [lambda data: ow.grad(closure(2.0, data))(X), lambda data: given(X, Slotted(2, data))])
def test_what_is_recent_does_not_outlast_a_collection(use):
    data = X + 1
    reference = weakref.ref(data)
    use(data), use(data), use(data)
    del data
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("data", [1.0, X])
def test_a_count_of_the_calls_costs_no_search_and_hides_no_change(data, monkeypatch):
    class Counting:
        def __init__(self):
            self.calls, self.data, self.function = 0, data, np.sin

        @ow.op
        def step(self, x):
            self.calls += 1
            return self.function(x) * self.data + (self.calls > 14)

    model, searches, search = Counting(), [], Captures.__init__
    monkeypatch.setattr(Captures, "__init__", lambda *args, **options: searches.append(1) or search(*args, **options))
    for turn in range(1, 20):
        searches.clear()
        model.function = np.sin if turn < 17 else np.cos
        assert_allclose(model.step(X), model.function(X) * data + (turn > 14))
        assert model.calls == turn
        assert bool(searches) == (turn == 17) or turn < 12


@ow.op
def given(x, config, shift=0.0):
    return config.scale * config.data * x + shift


@pytest.mark.parametrize("kind", [Config, Slotted, types.SimpleNamespace, argparse.Namespace])
@pytest.mark.parametrize("data", [1.0, X])
def test_an_object_may_be_any_argument(kind, data, traces):
    config = kind(scale=2.0, data=data * 1)
    for config.scale in (2.0, 3.0):
        for turn in range(4):
            traces.clear()
            if not turn or data is X:
                config.data *= 2
            assert_allclose(given(X, config, turn / 2), config.scale * config.data * X + turn / 2)
        assert not traces
    assert_allclose(given(X, config=kind(scale=5.0, data=data)), 5 * data * X)


def test_several_objects_among_containers_and_under_a_transform(traces):
    class Model:
        weight = 3.0

        @ow.op
        def loss(self, pair, first, mode, x, second):
            return (self.weight * pair[0] * first.data + pair[1] * second.scale * x**2).sum() * len(mode)

    model, first, second = Model(), Config(0.0, X + 1), Config(2.0)
    slope = ow.grad(lambda config, x: config.loss(x), 1)
    for _ in range(4):
        traces.clear()
        first.data += 1
        expected = Model.loss.__wrapped__(model, (X, 2.0), first, "ab", X, second)
        assert_allclose(model.loss((X, 2.0), first, "ab", X, second), expected)
        assert_allclose(slope(second, X), 4 * X)
    assert not traces
    references = [weakref.ref(each) for each in (model, first, second)]
    del model, first, second
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_an_objects_array_takes_a_traced_index_in_a_call_and_in_its_explanation():
    picked, config = ow.op(lambda i, config: config.data[i] * 2), Config(1.0, X)
    assert_allclose([picked(np.array([i]), config)[0] for i in range(4)], 2 * X)
    assert "kernels: 1" in ow.explain(picked, np.array([1]), config)


def test_jvp_traces_a_plain_function_as_the_other_transforms_do():
    def squares(x):
        y = np.zeros(4)
        y[1:] = x[1:] ** 2
        return y

    assert_allclose(ow.jvp(squares, (X,), (X,))[1], [0, *(2 * X[1:] ** 2)])


def test_a_module_may_be_any_argument(traces):
    layer, x = torch.nn.Linear(4, 1).double(), torch.tensor(X)
    fused = ow.op(lambda x, layer: layer(x).sum())
    for turn in range(1, 5):
        traces.clear()
        fused(x, layer).backward()
        assert_allclose(layer.weight.grad[0], turn * X)
    assert not traces


def test_a_dataclass_of_an_installed_package_is_watched_and_another_class_is_not(monkeypatch, traces):
    class Other:
        scale = data = 2.0

    @dataclasses.dataclass
    class Options:
        scale: float = 2.0
        data: float = 2.0

    monkeypatch.setattr(classes, "is_installed", lambda package: True)
    for config in (Options(), Other()):
        for config.scale in (2.0, 2.0, 3.0, 3.0, 3.0):
            traces.clear()
            assert_allclose(given(X, config), 2 * config.scale * X)
        assert bool(traces) == (type(config) is Other)
