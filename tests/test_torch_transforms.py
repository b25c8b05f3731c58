"""Ops under torch.vmap, the transforms of torch.func and forward mode, against the same code without Opwright."""

import itertools

import pytest
import torch
from test_torch import normal
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import opwright as ow


def with_duals(f):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.detach().cos()))).tangent

    return tangent


TRANSFORMS = {
    "vmap": lambda f: lambda x: torch.vmap(f, 1, 1)(torch.stack([x, x * 2, x + 1], 1)),
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "grad": lambda f: func.grad(lambda x: f(x).square().sum()),
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.cos(),))[1],
}
WITH_DUALS = {**TRANSFORMS, "duals": with_duals}
each_transform = pytest.mark.parametrize("transform", WITH_DUALS.values(), ids=WITH_DUALS)


def waves(x):
    return x.sin() * x.sum()


fused_waves = ow.op(waves)


@pytest.mark.parametrize(
    "names",
    [
        *itertools.product(["vmap", "grad", "jvp"], repeat=2),
        ("jacrev", "jacfwd"),
        ("jacfwd", "jacfwd"),
        ("grad", "jvp", "vmap"),
    ],
    ids="-".join,
)
@pytest.mark.sampled(2)
def test_transforms_nest(names):
    ours, theirs = fused_waves, waves
    for name in names:
        ours, theirs = TRANSFORMS[name](ours), TRANSFORMS[name](theirs)
    assert_close(ours(normal(4)), theirs(normal(4)))


def test_later_calls_trace_nothing(traces):
    hessians = torch.vmap(func.hessian(lambda x: ow.sin(x).sum()))
    for _ in range(3):
        traces.clear()
        assert_close(hessians(normal(2, 3)), torch.diag_embed(-normal(2, 3).sin()))
    assert traces == []


def test_numbers_shared_operands_and_several_results():
    def plain(x, w, scale):
        return {"best": (x * w * scale).max(0), "shared": w.exp()}

    def mapped(f):
        return torch.vmap(f, (1, None, None), {"best": 0, "shared": None})(normal(4, 3), normal(4), 2.0)

    def pushed(f):
        return func.jvp(lambda w: f(normal(4) * 3, w, 2.0)["best"].values, (normal(4),), (normal(4),))

    assert_close((mapped(ow.op(plain)), pushed(ow.op(plain))), (mapped(plain), pushed(plain)))
    assert torch.vmap(fused_waves)(torch.ones(0, 4)).shape == (0, 4)


def test_per_sample_gradients_with_residuals():
    def loss(weights, x):
        return ((x @ weights[0]).tanh() @ weights[1]).square().sum()

    args = [normal(80, 20), normal(20, 5)], normal(3, 20, 80)
    assert_close(*[torch.vmap(func.grad(f), (None, 0))(*args) for f in (ow.op(loss), loss)])


def test_an_op_may_close_over_a_batch():
    x, batch = normal(4), normal(3, 4)
    assert_close(torch.vmap(lambda w: ow.op(lambda x: x * w)(x))(batch), x * batch)
    assert_close(torch.vmap(lambda w: ow.op(lambda x, *, w: x * w.sin())(x, w=w))(batch), x * batch.sin())

    def adding(x, *, total):
        total += x

    with pytest.raises(TypeError, match="Writing"):
        torch.vmap(lambda w: ow.op(adding)(x, total=w))(batch)


def test_plans_for_many_sizes_serve_duals_and_batched_cotangents():
    for size in (20, 30, 40):
        x, found = normal(size, grad=True), []
        for f in (fused_waves, waves):
            tangent, y = with_duals(f)(x), f(x)
            rows = torch.vmap(lambda v, x=x, y=y: torch.autograd.grad(y, x, v))(normal(3, size))
            found.append((tangent, torch.autograd.grad(tangent.sum(), x), rows))
        assert_close(*found)


@each_transform
def test_turning_gradients_off_does_not_stop_forward_mode(transform):
    def plain(x):
        y = x * 3
        with torch.no_grad():
            twice = x * 2
            y += x
        return x * twice + x.detach() + y

    fused = ow.op(plain)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            assert_close(transform(fused)(normal(4)), transform(plain)(normal(4)))


def test_a_batch_without_gradients_leaves_no_plan_for_one_with_them():
    x, mapped = normal(2, 3, grad=True), torch.vmap(ow.op(lambda x: x.sin()))
    with torch.no_grad():
        assert not mapped(x).requires_grad
    assert_close(torch.autograd.grad(mapped(x).sum(), x)[0], x.cos())


@each_transform
def test_a_write_reaches_the_argument(transform):
    def plain(x):
        x *= 3
        return x.sin()

    def calling(f):
        return lambda x: f(y := x * 2) * y

    assert_close(transform(calling(ow.op(plain)))(normal(4)), transform(calling(plain))(normal(4)))


@each_transform
def test_an_external_function_runs_once_and_its_rule_is_used(transform):
    calls = []

    @ow.external(result=lambda x: (x.shape, x.dtype))
    def exp(x):
        calls.append(x)
        return x.exp()

    exp.jvp(lambda primals, tangents, result: tangents[0] * result)
    assert_close(transform(exp)(normal(4)), transform(torch.exp)(normal(4)))
    assert len(calls) == (3 if transform is TRANSFORMS["vmap"] else 1)
    calls.clear()
    x = normal(2, 4, grad=True)
    assert_close(torch.vmap(func.grad(lambda x: exp(x).sum()))(x), x.exp())
    assert len(calls) == 2


def test_duals_pass_through_an_autograd_function():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = jvp = staticmethod(lambda context, t: t)

    def plain(x):
        return Rounded.apply(x * 3) * x

    assert_close(with_duals(ow.op(plain))(normal(4)), with_duals(plain)(normal(4)))


def test_random_numbers_follow_vmaps_setting():
    noisy, x = ow.op(lambda x: x + torch.rand(x.shape)), torch.zeros(2, 8)
    assert torch.equal(*torch.vmap(noisy, randomness="same")(x))
    assert not torch.equal(*torch.vmap(noisy, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(noisy)(x)


def test_transforms_inside_torch_compile():
    for transform in (torch.vmap, func.jacfwd):
        compiled = torch.compile(transform(fused_waves), backend="aot_eager", fullgraph=True)
        assert_close(compiled(normal(2, 3)), transform(waves)(normal(2, 3)))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: ow.take(x, (x * 100).long(), 0), IndexError, r"take: indices\[0\] is .* in example 0"),
        (ow.nonzero, TypeError, "depends on the data"),
        (lambda x: ow.sin(x, out=torch.empty_like(x)), ValueError, "cannot record a write to out"),
        (lambda x: ow.vjp(ow.sin, x)[0], TypeError, "cannot pass through ow.vjp"),
    ],
)
def test_errors_under_vmap(function, error, message):
    with pytest.raises(error, match=message):
        torch.vmap(function)(normal(2, 3))


def test_the_old_vmap_is_refused():
    with pytest.raises(TypeError, match=r"use torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(ow.sin, normal(3), vectorize=True)
