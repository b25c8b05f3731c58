"""Unrolled programs: the work of compiling them grows as they do, and the largest are refused."""

import numpy as np
import pytest
from plans import floats, plan_of

import opwright as ow
from opwright.ir import limits


def repeated(step, times):
    """A `while` loop is never rolled."""

    def function(state, *others):
        done = 0
        while done < times:
            state, done = step(state, *others), done + 1
        return state.sum()

    return function


def lstm(state, weights):
    gates = np.tanh(state[:, :32]) @ weights
    cell = ow.sigmoid(gates[:, :32]) * state[:, 32:] + np.tanh(gates[:, 32:64])
    return np.concatenate([ow.sigmoid(gates[:, 64:]) * cell, cell], axis=1)


def residual(x, weights):
    return x + np.tanh(x @ weights)


def normalise(x):
    x = x / x.sum(axis=1, keepdims=True)
    return x / x.sum(axis=0, keepdims=True)


def leaky(state, weights):
    return state * 0.9 + np.tanh(np.sin(state) @ weights)


CASES = {
    "sines": (lambda x: x + 0.001 * np.sin(x), floats(1000)),
    "scalars": (lambda x: x + 0.001 * np.sin(x), floats()),
    "normalise": (normalise, floats(50, 60)),
    "lstm": (lstm, floats(32, 64), floats(32, 96)),
    "residual": (residual, floats(32, 32), floats(32, 32)),
    "leaky": (leaky, floats(32, 32), floats(32, 32)),
    "half": (leaky, np.empty((32, 32), np.float16), np.empty((32, 32), np.float16)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_twice_the_steps_give_twice_the_work_and_no_more_code(name):
    step, *arguments = CASES[name]
    short, long = (plan_of(ow.grad(repeated(step, times)), *arguments) for times in (30, 60))
    assert long.ops.total() < 2.2 * short.ops.total()
    assert len(long.loaded) <= len(short.loaded) + 1
    assert max(loop.ops.total() for loop in long.loops) < 30


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-2)])
def test_what_is_kept_between_products_has_the_right_values(dtype, tolerance):
    state, weights = (np.random.default_rng(0).standard_normal((2, 20, 20)) / 20).astype(dtype)
    function = repeated(leaky, 12)
    expected = function(state.astype(float), weights.astype(float))
    np.testing.assert_allclose(ow.op(function)(state, weights), expected, rtol=tolerance)


def test_an_endless_trace_is_refused_at_its_line(monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 500)

    def endless(x, scale):
        while True:
            x = x * scale

    with pytest.raises(TypeError, match=r"(?s)more than 500 operations.*ow\.scan or ow\.fori_loop.*x = x \* scale"):
        ow.op(endless)(np.ones(3), 2.0)
    assert ow.op(repeated(np.negative, 10))(np.ones(3)) == 3


def test_too_many_different_kernels_are_refused_before_any_is_compiled(monkeypatch):
    monkeypatch.setattr(limits, "MOST_CODE", 300)
    assert len(plan_of(repeated(lambda x: np.sin(x[1:]) + x.sum(), 30), floats(100)).loops) > 30

    def varied(x):
        return [function(x) for function in (np.sin, np.cos, np.tan, np.exp, np.log, np.tanh, np.sinh, np.arctan)]

    with pytest.raises(TypeError, match="8 different kernels"):
        plan_of(varied, floats(100))
