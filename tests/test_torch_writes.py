"""Writes in PyTorch code give eager mode's values, arguments, version counters and gradients."""

import copy
import functools
import os
import random
import re
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_writes
from test_torch_code import X, Y, assert_as_eager, assert_refused, compiled, with_gradients
from torch import nn
from torch.testing import assert_close

import opwright as ow
from opwright.bench import optimisers

PROGRAMS = 1000 if os.environ.get("OPWRIGHT_TEST_FULL") else 2


@pytest.mark.parametrize("seed", range(1, PROGRAMS))
def test_random_programs(seed):
    torch_writes.check(seed)


def statements(code):
    """A function that runs statements on a copy of x, and returns that with the variable r."""
    space = {"torch": torch, "F": F}
    body = code.replace("; ", "\n    ")
    exec(compile(f"def f(x, y):\n    x, r = x * 1, None\n    {body}\n    return x, r", __file__, "exec"), space)
    return space["f"]


@pytest.mark.parametrize(
    "code",
    [
        "d = x.detach(); d += y; r = d.sin() + x",  # a detached view has its own history
        "z = torch.complex(x, y); z.real.mul_(2); z.imag[0] = 1; z.conj()[1] += 1j; r = torch.view_as_real(z)",
        "x[0].expand(2, 3, 5)[1].mul_(2); r = x[1].detach().clone(); r.expand(2, 3, 5).fill_(1)",
        "r = F.pad(x, (1, 2), 'circular'); F.dropout(x, 0.5, False, True).add_(1)",
        "torch.einsum('bii->bi', x[..., :3]).mul_(2)",
        "r = x.view(12, 5).fill_diagonal_(1, wrap=True); x[:3, :, :3].fill_diagonal_(2)",
        "r = torch.index_select(x, 0, torch.arange(4)); r += 1; torch.cat([x]).zero_(); x.repeat(1, 1, 1).zero_()",
        "r = torch.zeros(3, 5).double(); row, first = r[1], r[0, 0].item(); r.t()[2] = x[0, :, 0]; x += row + first",
        "r = torch.arange(30.0); v = r[(x > 0).sum() % 3]; r += 1; x *= v * r.cumsum(0)[3]; v += x.sum()",
        "x[[1, 1]] = y[:2]; x[x[:, 0, 0] > 1] = y[0]; x[:, y[0] > 1] = -y[:, :1, 0]; x[x[0, :, 0].argmax()] = 2",
    ],
)
@pytest.mark.sampled(2)
def test_aliases(code):
    assert_as_eager(statements(code), X, Y + X)


def test_a_large_tensor_made_inside_counts_as_it_was_when_it_was_used():
    def function(x):
        ramp = torch.linspace(0, 1, len(x))
        first = x + ramp
        ramp.mul_(2)
        second = x - ramp
        ramp[1:] += x[1:]
        return first, second, ramp

    assert_as_eager(function, torch.ones(1 << 17))


def test_fills_and_ranges_take_no_memory_and_any_size(traces):
    def function(x):
        total, n = torch.zeros(x.shape), x.shape[1]
        total[0] = x[1] * torch.arange(n) + torch.full((n,), 0.1)
        return total

    fused = ow.op(function)
    assert "input1" not in ow.explain(function, torch.ones(2, 50))
    for n in range(40, 48):
        x = torch.randn(2, n)
        assert_close(fused(x), function(x))
        if n == 42:
            traces.clear()
    assert not traces


def test_run_time_indices_share_a_trace(traces):
    def function(x, t):
        made = torch.zeros(8, 8)
        x[t] += x[:, t].sum(0)
        made[t] = x.select(1, t)[0]
        x[..., t : t + 2] *= x.narrow(2, t - 1, 2) + 1
        return made

    fused, cube = ow.op(function), torch.randn(8, 8, 8, generator=torch.Generator().manual_seed(0))
    for t in (4, 5, 6):
        ours, theirs = cube.clone(), cube.clone()
        assert_close((fused(ours, t), ours), (function(theirs, t), theirs))
    assert len(traces) == 1
    with pytest.raises(IndexError):
        fused(ours, 8)
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    "code",
    [
        "m = x > 1; x[m] = x[m].log() * y[m]; x[~m] *= 2; x[x < 0] += 1",
        "s = x[x > 0].log(); r = s.sum(), s.mean(), s.max(), s.var(), s.std(correction=0), s.norm(), s.logsumexp(0)",
        "m = x[..., 0] > 1; s = x[m]; r = s.mean(0), (s * y[0, 0]).sum(1).min(), s[:, 1:].amax((0, 1), True)",
        "m = y[0] > 1; x[:, m] = x[:, m].softmax(0); r = (x[:, m] > 0).sum(), x.masked_select(m).prod()",
        "m = y > 1; r = F.mse_loss(x[m], y[m]), F.l1_loss(x[m], y[m], reduction='sum'), F.relu(x[m]).long().sum()",
        "m = y[..., 0] > 1; r = F.cross_entropy(x[m], torch.where(m, y.argmax(-1), 99)[m], label_smoothing=0.1)",
    ],
)
@pytest.mark.sampled(2)
def test_selections(code):
    assert_as_eager(statements(code), X, Y + X)


@pytest.mark.parametrize(
    "code",
    [
        *["x[x > 0]", "len(x[x > 0])", "x[x > 0].shape", "x[x > 0].numel()", "x[x > 0][0]", "x[x > 0][:2].sum()"],
        *["x[x > 0].argmax()", "x[x > 0].cumsum(0).sum()", "(x[x > 0] + x[x > 1]).sum()", "[*x[x > 0]]"],
        *["x[x > 0].softmax(0).sum()", "torch.cat([x[x > 0], y[0, 0]]).sum()", "x[x > 0].view(-1, 1).sum()"],
    ],
)
def test_what_needs_the_length_of_a_selection_is_refused(code):
    assert_refused(compiled(code), X, Y, saying="torch.where")


def _scale(x, y):
    return x.mul_(y).sin_()


def test_a_written_argument_is_returned_and_counted():
    x, y = X.clone(), X.clone()
    assert ow.op(_scale)(x, y) is x
    assert (x._version, y._version) == (1, 0)
    assert_close(x, _scale(X.clone(), X))


def test_a_leaf_may_be_written_only_with_gradients_off():
    leaf, fused = X.clone().requires_grad_(), ow.op(_scale)
    fused(leaf * 1, X)  # a plan for a tensor that is no leaf must not let one through
    with pytest.raises(RuntimeError, match="leaf Variable"):
        fused(leaf, X)
    with pytest.raises(RuntimeError, match="view of a leaf Variable"):
        fused(leaf[:], X)
    assert_close(leaf, X)
    with torch.no_grad():
        fused(leaf, X)
    ow.op(torch.no_grad()(_scale))(leaf, X)
    ow.op(lambda x, y: _scale(x.data, y))(leaf, X)
    assert leaf.is_leaf
    assert_close(leaf, _scale(_scale(_scale(X.clone(), X), X), X))


def test_gradients_through_a_written_argument_to_second_order():
    def calling(function):
        return lambda x, y: function((z := x * 1)[1:], y[1:]).sum() * z

    assert_close(*[with_gradients(calling(f), X, X + Y, order=2) for f in (ow.op(_scale), _scale)])
    assert_close(*[torch.func.grad(lambda x, f=f: calling(f)(x, X).sum())(X) for f in (ow.op(_scale), _scale)])


def test_an_earlier_backward_pass_notices_the_write():
    x = X.clone().requires_grad_() * 1
    earlier = x.sin()
    ow.op(_scale)(x, X)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.sum().backward()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_arguments_that_cannot_be_written(requires_grad):
    x = X.clone().requires_grad_(requires_grad) * 1
    with pytest.raises(ValueError, match="shares memory"):
        ow.op(_scale)(x[1:], x[:-1])
    z = torch.complex(x, x)
    with pytest.raises(ValueError, match="conjugated"):
        ow.op(_scale)(z.conj(), X)
    assert_close((x, z.imag), (X, X))


class Doubled(torch.autograd.Function):
    """Its gradient is not that of its forward pass."""

    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x + 1)
    backward = staticmethod(lambda ctx, gradient: gradient * ctx.saved_tensors[0])


def test_a_function_sees_that_a_write_has_made_a_tensor_need_a_gradient():
    def function(x):
        whole = x.new_zeros(2, *x.shape)
        other = whole[:]
        whole[1] = x
        return Doubled.apply(other).mul_(2)

    assert_as_eager(function, X)


class Shifted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.zeros(x.shape, dtype=x.dtype)
        result[1:] = x[:-1]
        return result.detach()

    backward = staticmethod(lambda ctx, gradient: gradient * 5)


def test_a_functions_result_keeps_its_derivative_through_a_write():
    def function(x):
        result = Shifted.apply(x)
        result[0] += 1
        return result

    assert_as_eager(function, X)


def test_a_function_cannot_use_a_saved_tensor_that_was_written():
    def function(x):
        return Doubled.apply(y := x * 1) + y.mul_(2)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ow.op(function)(X.clone().requires_grad_()).sum().backward()


def test_a_module_updates_its_buffers(traces, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # or a second trace would confirm the first
    theirs = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(3)).double()
    fused = ow.op(ours := copy.deepcopy(theirs))
    for step in range(3):
        for module in (fused, theirs):
            module(X + step).sin().sum().backward()
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(*[[p.grad for p in module.parameters()] for module in (ours, theirs)])
    assert traces.count("Sequential") == 1


def test_a_closed_over_tensor_is_written_on_every_call():
    cache = torch.zeros(4, 3, 5, dtype=X.dtype)

    @ow.op
    def remember(x, t):
        cache[t] = x
        return ow.sum(cache, 0) + cache[0]

    for t in range(4):
        assert_close(remember(X[t], t), X[: t + 1].sum(0) + X[0])
    assert_close(cache, X)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_writes_inside_torch_compile(requires_grad):
    def calling(function):
        return lambda x, y: function(x[1:], y[1:] + 1) * 2

    found = []
    for function in (torch.compile(calling(ow.op(_scale)), backend="aot_eager", fullgraph=True), calling(_scale)):
        leaf = X.clone().requires_grad_(requires_grad)
        result = function(x := leaf * 1, X)
        found.append((result, x, requires_grad and torch.autograd.grad(result.sum() + x.sum(), leaf)))
    assert_close(*found)


def test_overlap_is_noticed_inside_pytorchs_transforms():
    fused = ow.op(_scale)
    for transform in (functools.partial(torch.compile, backend="aot_eager", fullgraph=True), torch.func.grad):
        with pytest.raises((RuntimeError, ValueError), match="shares memory"):
            transform(lambda x: fused((y := x + 1)[1:], y[:-1]).sum())(X)


@pytest.mark.parametrize("spelling", optimisers.SPELLINGS)
def test_adamw_is_traced_once_and_is_one_loop_for_each_parameter(spelling, traces):
    function, generator = optimisers.SPELLINGS[spelling], torch.Generator().manual_seed(0)
    params, grads = ([torch.randn(n, generator=generator) for n in range(100, 108)] for _ in range(2))
    state = [[x.clone() for x in params], grads, *[[torch.zeros_like(x) for x in params] for _ in range(2)]]
    state = [[x.numpy() for x in tensors] for tensors in state] if spelling == "NumPy" else state
    for p, g in zip(params, grads, strict=True):
        p.grad = g
    optimiser, fused = torch.optim.AdamW(params, optimisers.RATE, foreach=False), ow.op(function)
    for step in range(1, 10):
        optimiser.step()
        fused(*state, optimisers.RATE, step)
    assert_close([torch.as_tensor(x) for x in state[0]], params)
    assert len(traces) == 1
    plan = ow.explain(function, *state, optimisers.RATE, 1)
    loops = re.findall(r"store over 10\d: .* -> (.*?);", plan)
    assert "0 for results" in plan and [written.count("input") for written in loops] == [3] * len(params)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_updates_that_share_a_loop_see_old_and_new_values_in_order(seed):
    chooser, names = random.Random(seed), ["a", "b", "c", "d", "a[::-1]", "b[:1]"]
    lines = [
        f"{chooser.choice('abcd')}[...] = {' - 2 * '.join(chooser.choices(names, [4] * 4 + [1] * 2, k=2))}"
        for _ in range(5)
    ]
    space = {}
    exec(f"def f(a, b, c, d): {'; '.join(lines)}", space)
    ours, theirs = (list(np.random.default_rng(seed).random((4, 37))) for _ in range(2))
    ow.op(space["f"])(*ours)
    space["f"](*theirs)
    assert np.array_equal(ours, theirs)


def test_generated_code_takes_hundreds_of_tensors(monkeypatch):
    fused, tensors = ow.op(lambda xs: torch._foreach_add_(xs, 1) and None), [torch.zeros(2) for _ in range(100)]
    for _ in range(2):
        fused(tensors)
    monkeypatch.setattr("opwright.interop.signatures", None)  # by which Python would describe the call
    fused(tensors)
    assert np.array_equal(torch.stack(tensors), np.full((100, 2), 3))


def test_a_plan_that_relies_on_the_length_of_an_integer_serves_no_longer_one():
    narrow, cube = ow.op(lambda x, n: x + n), ow.op(lambda x, n: x + n * n * n)
    assert narrow(np.int8([1]), 2) == 3 and cube(np.zeros(1), 2) == 8
    with pytest.raises(OverflowError):
        narrow(np.int8([1]), 300)
    assert cube(np.zeros(1), 1 << 30) == 2.0**90
