"""Staleness and side effects, where a function uses PyTorch or Paddle."""

import numbers
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_array_equal
from test_side_effects import refused
from test_staleness import is_traced_again, paused

import opwright as ow
from opwright.transforms.captures import Captures

X = torch.tensor([1.0, -2.0])
LARGE = 80_000


class Scaled(torch.autograd.Function):
    slope = 2.0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * Scaled.slope


@torch.no_grad()
def _scale(x):
    return x.abs().amax()


def _normalised(x):
    with torch.no_grad():
        mean = x.mean()
    return F.gelu(x - mean) / _scale(x) if torch.is_tensor(x) and isinstance(x, torch.Tensor) else x


PURE = [
    lambda x: torch.where(x > 0, torch.exp(x), torch.zeros_like(x)).to(torch.float64).clamp(torch.finfo(x.dtype).eps),
    lambda x: torch.nn.functional.softmax(x, -1) * torch.linalg.vector_norm(x) + torch.special.expit(x),
    lambda x: torch.einsum("i,j->ij", x, torch.arange(3.0)) * torch.tensor([1.0, 2.0, 3.0], device=x.device),
    lambda x: F.dropout(torch.Tensor.sin(x), 0.5, training=False) * np.sqrt(2),
    lambda x: Scaled.apply(x),
    _normalised,
]


@pytest.mark.parametrize("function", PURE)
def test_pure_code_keeps_its_trace(function):
    f = ow.op(function)
    assert not is_traced_again(f, X)
    torch.testing.assert_close(f(X), function(X))


def test_code_for_two_libraries_keeps_its_trace_on_numpy():
    assert not is_traced_again(ow.op(lambda x: torch.exp(x) if torch.is_tensor(x) else np.exp(x)), X.numpy())


@pytest.mark.parametrize(
    "noise",
    [
        lambda: torch.empty(64).normal_(),
        lambda: torch.randn(64),
        lambda: torch.normal(0.0, 1.0, (64,)),
        lambda: F.dropout(torch.ones(64)),
        lambda: torch.full((64,), 0.5).bernoulli(),
        lambda: torch.nn.Linear(1, 64).bias.detach(),
    ],
)
def test_random_numbers_are_drawn_anew(noise):
    on_tensors, on_arrays = ow.op(lambda x: x + noise()), ow.op(lambda x: x + noise().numpy())
    assert len({on_tensors(torch.zeros(64)).numpy().tobytes() for _ in range(3)}) == 3
    assert len({on_arrays(np.zeros(64)).tobytes() for _ in range(3)}) == 3


def test_settings_are_followed():
    autocast = ow.op(lambda x: x * 2 if torch.is_autocast_enabled("cpu") else x)
    gradients = ow.op(lambda x: x * 2 if torch.is_grad_enabled() else x)
    for is_on in (False, False, True, False):
        with torch.autocast("cpu", enabled=is_on), torch.set_grad_enabled(is_on):
            assert_array_equal([autocast(X.numpy()), gradients(X.numpy())], [X * (1 + is_on)] * 2)
            assert_array_equal(autocast(X), X * (1 + is_on))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x * torch.tensor([0.1, 0.2]), torch.ones(2, dtype=torch.int32)),
        (lambda x: x * torch.tensor([0.1, 0.2]).numpy(), np.ones(2)),
        (lambda x: x * torch.finfo().eps, np.ones(2)),
    ],
)
def test_the_default_type_is_followed(function, x):
    f = ow.op(function)
    try:
        for dtype in (torch.float32, torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            torch.testing.assert_close(f(x), function(x), rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_autograd_functions_attributes_are_watched(monkeypatch):
    f = ow.op(lambda x: Scaled.apply(x).sum())
    for slope in (2.0, 2.0, 2.0, 3.0):
        monkeypatch.setattr(Scaled, "slope", slope)
        x = X.clone().requires_grad_()
        assert_array_equal(torch.autograd.grad(f(x), x)[0], slope)


def test_a_rule_that_draws_random_numbers_draws_them_for_each_backward_pass():
    f = ow.op(lambda x: x * 2)
    f.vjp(lambda primals, result, cotangent: cotangent * np.random.default_rng().random())
    x = X.clone().requires_grad_()
    y = f(x).sum()
    assert len({torch.autograd.grad(y, x, retain_graph=True)[0][0].item() for _ in range(4)}) == 4


def test_a_backward_plan_that_is_made_during_a_change_is_not_kept(monkeypatch):
    slope = 2.0
    f = ow.op(lambda x: x + 1)
    f.vjp(lambda primals, result, cotangent: cotangent * slope)

    def gradient():
        x = X.clone().requires_grad_()
        return torch.autograd.grad(f(x).sum(), x)[0]

    gradient()  # only the second backward pass makes a plan of its own
    with paused(monkeypatch, vars(ow.ir.differentiate), "pull_back", gradient):
        slope = 7.0
    slope = 2.0
    assert_array_equal(gradient(), 2)


def _uses_twice(c, change):
    def f(x):
        y = ow.multiply(x, c)
        change(c)
        return y + ow.multiply(x, c)

    return ow.op(f)


@pytest.mark.parametrize("change", [lambda c: c.add_(1), lambda c: c[:].fill_(2), lambda c: c.numpy().fill(2)])
def test_a_small_tensor_counts_as_it_was_when_it_was_used(change):
    assert_array_equal(_uses_twice(torch.ones(2), change)(X), 3 * X)


def test_a_tensor_that_is_no_operand_and_was_not_copied_may_not_change():
    """One that is not a leaf is never an operand."""
    with pytest.raises(TypeError, match="after it has been used"):
        _uses_twice(torch.ones(2, requires_grad=True) * 1, lambda c: c.detach().add_(1))(X)


def test_an_argument_that_is_changed_by_another_name_is_refused():
    shared = torch.ones(2)

    def f(x):
        y = x * 2
        shared.add_(1)
        return y + x

    refused(f, shared)


class Averaging(torch.nn.Module):
    def __init__(self, as_buffer):
        super().__init__()
        self.register_buffer("ema", torch.zeros(2)) if as_buffer else setattr(self, "ema", torch.zeros(2))

    def forward(self, x):
        self.ema = 0.9 * self.ema + x.mean(0)
        return x


@pytest.mark.parametrize("as_buffer", [False, True])
def test_no_traced_value_is_left_in_a_module(as_buffer):
    model = torch.nn.Sequential(torch.nn.ReLU(), Averaging(as_buffer))
    before = model[1].ema
    for function in (model, lambda x: model(x)):
        assert "self.ema = 0.9" in refused(function, torch.ones(3, 2))[1]
        assert model[1].ema is before


def test_a_hook_may_not_keep_an_activation():
    model, activations = torch.nn.Sequential(torch.nn.ReLU()), {}
    model[0].register_forward_hook(lambda module, args, result: activations.update(relu=result.detach()))
    assert "activations.update" in refused(lambda x: model(x), X)[1]
    assert not activations


def test_paddle():
    paddle = pytest.importorskip("paddle")
    x = paddle.to_tensor(X.numpy())
    assert_array_equal(_uses_twice(paddle.ones([2]), lambda c: c.add_(paddle.ones([2])))(x).numpy(), 3 * X)
    with pytest.raises(TypeError, match="after it has been used"):
        _uses_twice(paddle.ones([LARGE]), lambda c: c.scale_(2.0))(paddle.ones([LARGE]))
    assert Captures(lambda x: (paddle.no_grad(), x.astype(paddle.float64), paddle.is_tensor(x))).is_fixed
    assert not Captures(lambda x: x + paddle.rand([2])).is_fixed


def test_an_op_with_a_closure_compiles_while_other_threads_exist():
    factor, done = 2.0, threading.Event()
    f = ow.op(lambda x: x * np.full(2, factor, np.float32) * (c := torch.tensor([1.0, -1.0])) * c)
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        assert_array_equal(torch.compile(lambda x: f(x), backend="aot_eager")(X), 2 * X)
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize(
    "alias",
    [
        lambda c: c.as_subclass(torch.Tensor),
        lambda c: torch.Tensor._make_subclass(torch.Tensor, c),
        lambda c: torch.nn.Parameter(c, requires_grad=False),
        lambda c: torch.nn.Buffer(c),
        lambda c: torch.Tensor(c),
        lambda c: torch.FloatTensor(c),
        lambda c: torch.autograd.Variable(c),
        lambda c: torch.from_dlpack(c),
        lambda c: torch.asarray(c),
        lambda c: torch.tensor([c[0], c[1]]),
        lambda c: torch.ones(2).new(c),
        lambda c: torch.ones(2).set_(c),
        lambda c: c.data,
    ],
)
def test_an_alias_of_a_closed_over_tensor_is_never_stale(alias):
    c = torch.ones(2)
    f = ow.op(lambda x: x * alias(c))
    for step in range(1, 5):
        assert_array_equal(f(X), step * X)
        c.add_(1)


def test_tensors_that_are_one_object():
    f = ow.op(lambda q, k: q * k if q is k else q + k)
    x, y = X.clone().requires_grad_(), X.clone().requires_grad_()
    for other, gradient in [(x, 2 * X), (y, 1)] * 3:
        assert_array_equal(torch.autograd.grad(f(x, other).sum(), x)[0], gradient)
        assert_array_equal(f(X, X), X * X)


def test_a_closed_over_numpy_array_is_watched():
    array = np.ones(2, np.float32)
    f = ow.op(lambda x: x * torch.from_numpy(array))
    for step in (1, 2):
        assert not is_traced_again(f, X)
        assert_array_equal(f(X), step * X)
        array += 1


def test_a_rule_that_prints_does_so_in_each_backward_pass(capsys):
    f = ow.op(lambda x: x * 2)
    f.vjp(lambda primals, result, cotangent: print("said") or cotangent)
    for _ in range(4):
        f(X.clone().requires_grad_()).sum().backward()
    assert capsys.readouterr().out.count("said") == 4


def test_an_op_compiles_with_an_array_and_with_output_that_does_not_happen():
    array = np.ones(2, np.float32)

    @ow.op
    def f(x):
        if x.ndim > 1 or isinstance(x, numbers.Number):
            print("said")
        return x * torch.from_numpy(array)

    compiled = torch.compile(lambda x: f(x) + 1, backend="aot_eager", fullgraph=True)
    for step in (1, 2):
        assert_array_equal(compiled(X), step * X + 1)
        array += 1
