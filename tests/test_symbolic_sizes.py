"""Plans for many sizes. OPWRIGHT_TEST_FULL=1 runs many more random programs."""

import math
import os
import threading

import numpy as np
import pytest
import torch
from sized_programs import sized_program

import opwright as ow
from opwright.dispatch.entry import forget_plans
from opwright.dispatch.planner import Planner

SEEDS = range(300 if os.environ.get("OPWRIGHT_TEST_FULL") else 6)
X = np.random.default_rng(0).standard_normal((1000, 64), np.float32)
T = torch.from_numpy(X)
ROWS = [500, 501, *np.random.default_rng(1).integers(20, 1000, 60).tolist()]


@pytest.fixture
def planned(monkeypatch):
    """The names of the calls that had no plan."""
    names, prepare = [], Planner.prepare
    monkeypatch.setattr(Planner, "prepare", lambda self, *args: names.append(self.call.op) or prepare(self, *args))
    forget_plans()
    return names


def assert_same_bits(found, expected):
    for ours, wanted in zip(found, expected, strict=True):
        if wanted is None:
            assert ours is None
            continue
        ours, wanted = (x.detach().numpy() if torch.is_tensor(x) else x for x in (ours, wanted))
        assert (ours.shape, ours.dtype, ours.strides) == (wanted.shape, wanted.dtype, wanted.strides)
        assert ours.tobytes() == wanted.tobytes()


def with_gradients(program):
    fused = ow.op(program)
    gradients = ow.grad(ow.op(lambda *given: sum(ow.sin(y).sum() for y in program(*given))), (0, 1))
    return lambda *arrays: (*fused(*arrays), *gradients(*arrays))


def with_autograd(program):
    fused = ow.op(program)

    def run(*arrays):
        tensors = [torch.from_numpy(array).requires_grad_() for array in arrays]
        results = fused(*tensors)
        return *results, *torch.autograd.grad(sum(y.sin().sum() for y in results), tensors, allow_unused=True)

    return run


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled(3)
def test_random_programs_have_the_bits_that_plain_sizes_give(seed):
    """An op's first call always has plain sizes, so a new op is the reference."""
    program, arguments = sized_program(seed)
    make, random = with_autograd if seed % 3 == 2 else with_gradients, np.random.default_rng(seed)
    kept = make(program)
    for sizes in [(70, 41), (77, 50), (64, 24), (33, 33), *random.integers(17, (200, 100), (8, 2)).tolist()]:
        try:
            expected = make(program)(*arguments(*sizes))
        except (ValueError, IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                kept(*arguments(*sizes))
        else:
            assert_same_bits(kept(*arguments(*sizes)), expected)


def _helper(x):
    return x / len(x)


ONE_PLAN = {
    "softmax": lambda x: ow.softmax(x),
    "shape": lambda x: x / x.shape[0],
    "len": lambda x: _helper(x) * len(x),
    "power": lambda x: x * len(x) ** -0.5 + x.shape[0] ** -1,
    "slices": lambda x: x[1:] - x[:-1] * x[-1],
    "reshape": lambda x: ow.exp(x.reshape(-1)).reshape(x.shape[0], 8, -1),
    "slice op": lambda x: ow.strided_slice(x, [0], [1], [2000], [1]) * 2,
    "vmap": lambda x: ow.vmap(lambda row: row * row[0])(x),
    "type tests": lambda x: x * isinstance(x.shape[0], int) + isinstance(x.shape, tuple),
}


@pytest.mark.parametrize("data", [X, T], ids=["numpy", "torch"])
@pytest.mark.parametrize("function", ONE_PLAN.values(), ids=ONE_PLAN)
def test_one_plan_serves_all_sizes(function, data, planned):
    fused = ow.op(function)
    results = [fused(data[:rows]) for rows in ROWS]
    assert len(planned) == 2  # the first has plain sizes
    for rows, result in zip(ROWS, results, strict=True):
        np.testing.assert_allclose(result, function(data[:rows]), 1e-5, 1e-6)


def test_a_product_a_number_and_a_backward_pass_keep_their_plans(planned):
    def loss(w, x, rate):
        return torch.nn.functional.gelu(x @ w).square().sum(1) * (rate / len(x) if rate > 0 else 1)

    fused, w = ow.op(loss), T[:64, :32].clone().requires_grad_()
    for rows in range(100, 130):
        for rate in 0.5, -1.0:
            ours, theirs = (torch.autograd.grad(f(w, T[:rows], rate).sum(), w) for f in (fused, loss))
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-2)
    assert len(planned) < 12


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (2 if x.shape[0] > 300 else 3),
        lambda x: x * (len(x) % 3 == 0),
        lambda x: x * math.sqrt(len(x)) + np.log(x.shape[0]),
        lambda x: x * np.float32(0.1) * (np.float32(0.1) * len(x)),
        lambda x: x + np.arange(len(x))[:, None],
        lambda x: x * len(str(x.shape)) * {500: 1, 501: 2}.get(len(x), 3),
        lambda x: x * (type(x.shape[0]) is int and len(x) > 600),
        lambda x: x[:600] * len([0] * x.shape[0]) * min(len(x), 400) * (len(x) & 4),
        lambda x: x[:, 0] + np.mean(x[len(x) - 20 :]),
        lambda x: (x * np.shape(x)[0] / np.size(x), x.shape[0] // 7),
    ],
)
def test_python_may_look_at_a_size_in_any_way(function):
    fused = ow.op(function)
    for rows in ROWS[:14]:
        ours, theirs = (y if type(y) is tuple else (y, 0) for y in (fused(X[:rows]), function(X[:rows])))
        assert (ours[0].dtype, ours[1], type(ours[1])) == (theirs[0].dtype, theirs[1], int)
        np.testing.assert_allclose(ours[0], theirs[0], 1e-5, 1e-6)


def outcome(function, *arguments):
    try:
        return repr(function(*arguments))
    except (RuntimeError, OverflowError) as error:
        return repr(error)


def _or_else(attempt):
    def function(x):
        try:
            return attempt(x)
        except (ValueError, RuntimeError, ZeroDivisionError):
            return -x

    return function


INDEPENDENT = {
    "NumPy's error is caught": (X, _or_else(lambda x: x.reshape(-1, 7) * 2)),
    "PyTorch's error is caught": (T, _or_else(lambda x: x.view(-1, 7) * 2)),
    "Python's error is caught": (X, _or_else(lambda x: x * (1 / (len(x) - 33)))),
    "size in a slice": (X, lambda x: (x * 2, slice(len(x)))),
    "size in a key": (X, lambda x: {x.shape[1]: x * 2}),
    "shape in a result": (T, lambda x: (x * 2, x.shape[1:], x.shape[1:] * 2)),
    "inexact as a float": (X, lambda x: x.astype(float) * (len(x) * 2**47 + 1)),
    "beyond 64 bits": (X, lambda x: x * x.size**4 * x.size**2 / (len(x) ** 4 * x.size**4)),
    "too large for the tensor": (T, lambda x: x.to(torch.int8).masked_fill(x > 0, len(x) * 3)),
}


@pytest.mark.parametrize(("data", "function"), INDEPENDENT.values(), ids=INDEPENDENT)
def test_a_call_does_not_depend_on_earlier_sizes(data, function):
    fused = ow.op(function)
    for rows, columns in (40, 24), (33, 29), (34, 29), (35, 29), (700, 60):
        x = data[:rows, :columns] * 1
        assert outcome(fused, x) == outcome(ow.op(function), x)


def test_an_integer_argument_may_meet_a_size(planned):
    fused = ow.op(lambda x, k: x * (k + len(x)))
    for rows in ROWS:
        assert (fused(X[:rows], 5) == X[:rows] * (5 + rows)).all()
    assert len(planned) == 2


def test_paddles_operators_keep_their_plan(planned):
    paddle = pytest.importorskip("paddle")
    fused = ow.op(lambda x: (x[1:] * x[:-1]).tanh() / len(x))
    for rows in ROWS:
        np.testing.assert_allclose(fused(paddle.to_tensor(X[:rows])), np.tanh(X[1:rows] * X[: rows - 1]) / rows, 1e-5)
    assert len(planned) == 2


def test_a_function_with_effects_runs_once_for_each_call():
    def draws_when_long(x):
        return x + torch.rand(64) if len(x) > 500 else x

    fused = ow.op(draws_when_long)
    results = [(torch.manual_seed(0), [f(T[:n]) for n in (400, 450, 600, 700)])[1] for f in (fused, draws_when_long)]
    assert_same_bits(*results)


def test_errors_have_the_sizes_of_their_own_call():
    halves, picked = ow.op(lambda x: np.split(x, 2)[1] * 2), ow.op(lambda x, i: (x @ x[:64])[i])
    for rows in 100, 120, 140:
        ow.take(X[:rows], np.arange(rows), 0), ow.add(X[:rows], X[:rows, :1]), halves(X[:rows])
        picked(X[:rows], np.arange(rows))
    with pytest.raises(IndexError, match=r"indices\[76\] is 77, but axis 0 of x has size 77"):
        ow.take(X[:77], np.arange(77) + 1, 0)
    with pytest.raises(IndexError, match="axis 0 of x has size 77"):
        picked(X[:77], np.arange(77) + 1)
    with pytest.raises(ValueError, match=r"\(77, 64\) and \(78, 1\) do not broadcast"):
        ow.add(X[:77], X[:78, :1])
    with pytest.raises(ValueError, match="equal division"):
        halves(X[:77])
    narrow = ow.op(lambda x: x + len(x))
    assert [narrow(np.zeros(n, np.int8))[0] for n in (100, 101, 127)] == [100, 101, 127]
    with pytest.raises(OverflowError):
        narrow(np.zeros(128, np.int8))


def test_out_may_overlap_in_a_new_way_at_new_sizes():
    def columns(memory, rows, step):
        return np.lib.stride_tricks.as_strided(memory, (rows, 2), (4, 4 * step))

    for rows, step in (30, 40), (35, 50), (40, 60):
        memory = np.arange(200, dtype=np.float32)
        ow.negative(columns(memory, rows, step), out=columns(memory, rows, step))
    for rows, step, other in (45, 70, 50), (45, 50, 70):
        memory = np.arange(200, dtype=np.float32)
        expected = -columns(memory, rows, step)
        assert (ow.negative(columns(memory, rows, step), out=columns(memory, rows, other)) == expected).all()
    with pytest.raises(ValueError, match="share their memory"):
        ow.negative(columns(memory, 50, 30), out=columns(memory, 50, 30))


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.rows = len(x)
        return x * 2

    @staticmethod
    def backward(context, cotangent):
        return cotangent * torch.arange(context.rows)[:, None] * math.sqrt(cotangent.shape[0])


@pytest.mark.parametrize("function", [lambda x: x.tanh() / len(x), lambda x: _Scaled.apply(x).sin()])
def test_backward_passes_of_several_sizes_may_be_pending_and_differentiated(function):
    def derivatives(f):
        inputs = [T[:rows].double().requires_grad_() for rows in (40, 50, 64, 300, 31)]
        firsts = torch.autograd.grad(sum(f(x).square().sum() for x in inputs), inputs, create_graph=True)
        return firsts, torch.autograd.grad(sum(g.sin().sum() for g in firsts), inputs)

    torch.testing.assert_close(derivatives(ow.op(function)), derivatives(function))


def test_a_changed_operand_is_done_without_at_any_size():
    for rows in 40, 50, 60:
        x = T[:rows].clone().requires_grad_()
        operand = x * 1
        result = ow.tanh(operand)
        operand.zero_()
        torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], 1 - T[:rows].tanh() ** 2)


def test_threads_may_meet_new_sizes_together():
    fused, wrong = ow.op(lambda x: (x * x).sum(0) / len(x)), []

    def work(first):
        for rows in range(first, 1000, 4):
            if not np.allclose(fused(X[:rows]), (X[:rows] ** 2).mean(0), 1e-4):
                wrong.append(rows)

    threads = [threading.Thread(target=work, args=(first,)) for first in range(20, 24)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_len_keeps_its_plan_in_a_method_that_is_an_op(planned):
    class Scaled(torch.nn.Module):
        @ow.op
        def forward(self, x):
            return x / len(x)

    module = Scaled()
    for rows in ROWS:
        torch.testing.assert_close(module(T[:rows]), T[:rows] / rows)
    assert len(planned) == 2


def test_is_on_sizes_does_not_depend_on_earlier_calls():
    def doubled_if_square(x):
        return x * 2 if x.shape[0] is x.shape[1] else x

    fused = ow.op(doubled_if_square)
    for rows in 30, 40, 50, 64:
        assert_same_bits([fused(X[:rows])], [doubled_if_square(X[:rows])])
