"""Backward passes after an operand or a result was changed in place, against the libraries' own ops."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opwright as ow

INDEX = torch.tensor([2, 0, 2])
WEIGHTS = torch.linspace(-1, 1, 16, dtype=torch.float64).reshape(4, 4)

cube = ow.op(lambda x: ow.exp(3 * x))
cube.vjp(lambda primals, result, cotangent: 3 * result * cotangent)

ALLOWED = {
    name: (getattr(ow, name), getattr(torch, name))
    for name in ("exp", "exp2", "expm1", "tanh", "tan", "sigmoid", "relu", "sqrt", "rsqrt", "negative", "sum", "mean")
} | {
    "softmax": (ow.softmax, lambda x: x.softmax(-1)),
    "log_softmax": (lambda x: ow.log_softmax(x, 0), lambda x: x.log_softmax(0)),
    "add": (lambda x: ow.add(x, x), lambda x: x + x),
    "scale": (lambda x: ow.multiply(x, 1.5), lambda x: x * 1.5),
    "take": (lambda x: ow.take(x, INDEX, 0), lambda x: x[INDEX]),
    "stack": (lambda x: ow.stack([x, x]).sum(0), lambda x: x + x),
    "matmul": (lambda x: ow.matmul(x, WEIGHTS), lambda x: x @ WEIGHTS),
    "own rule": (cube, lambda x: (3 * x).exp()),
    "chain": (ow.op(lambda x: -ow.tanh(2 * x + 1).T * 0.3), lambda x: -(2 * x + 1).tanh().T * 0.3),
    "reciprocal": (ow.op(lambda x: 2 / (x + 1)), lambda x: 2 / (x + 1)),
    "scaled softmax": (ow.op(lambda x: ow.softmax(x / 2) * 4), lambda x: (x / 2).softmax(-1) * 4),
    "two results": (
        lambda x, f=ow.op(lambda x: (y := ow.tanh(x), ow.sigmoid(y * y))): torch.mul(*f(x)),  # noqa: B008
        lambda x: x.tanh() * (x.tanh() ** 2).sigmoid(),
    ),
}


def sample(dtype=torch.float64):
    return (torch.rand(3, 4, generator=torch.Generator().manual_seed(0), dtype=dtype) + 0.1).requires_grad_()


def loss(function, x):
    h = x * 1
    y = function(h)
    h.mul_(-2)
    return y.sin().sum() + h.sum()


def slopes(value, x):
    (first,) = torch.autograd.grad(value, x, create_graph=True)
    return first, torch.autograd.grad(first.square().sum(), x)[0]


@pytest.mark.parametrize("name", ALLOWED)
@pytest.mark.sampled(2)
def test_a_change_that_pytorch_allows_gives_its_gradients_to_second_order(name):
    x = sample()
    torch.testing.assert_close(*[slopes(loss(function, x), x) for function in ALLOWED[name]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_other_types(dtype):
    x = sample(dtype)
    for ours, theirs in [ALLOWED["tanh"], ALLOWED["exp" if dtype.is_complex else "softmax"]]:
        found, expected = (torch.autograd.grad(loss(function, x).real, x) for function in (ours, theirs))
        torch.testing.assert_close(found, expected)


def residual(tanh, x):
    h = x * 1
    for _ in range(3):
        h += tanh(h)
    return h.sin().sum()


def hooked(pack):
    def run(tanh, x):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
            return residual(tanh, x)

    return run


def offloaded_checkpoint(tanh, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda packed: packed):
        return checkpoint(lambda h: residual(tanh, ow.square(h)), (x * 1).sqrt_(), use_reentrant=False)


@pytest.mark.parametrize(
    "run",
    [
        residual,
        hooked(torch.detach),
        hooked(torch.clone),
        offloaded_checkpoint,
        lambda tanh, x: checkpoint(residual, tanh, x, use_reentrant=False),
        lambda tanh, x: checkpoint(residual, tanh, x, use_reentrant=True),
        lambda tanh, x: torch.func.grad(residual, 1)(tanh, x).sum(),
        lambda tanh, x: torch.compile(residual, backend="aot_eager", fullgraph=True)(tanh, x),
    ],
)
def test_a_residual_sum_in_place(run):
    ours, theirs = sample(), sample()
    run(ow.tanh, ours).backward()
    run(torch.tanh, theirs).backward()
    torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize(
    "run",
    [residual, hooked(torch.detach), lambda f, x: checkpoint(residual, f, x, use_reentrant=False)],
)
def test_an_operand_that_is_needed_is_an_error(run):
    with pytest.raises(TypeError, match=r"sin: .* shape \(3, 4\).*x\.clone\(\)") as caught:
        run(ow.sin, sample()).backward()
    assert isinstance(caught.value, RuntimeError)


def test_either_the_operand_or_the_result_may_change_but_not_both():
    x = sample()
    h = x * 1
    y = ow.tanh(h).mul_(2)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], 2 / x.cosh() ** 2)
    h += 1
    with pytest.raises(TypeError, match="tanh: its gradient needs"):
        y.sum().backward()


def test_only_the_gradients_that_are_wanted_count():
    x, factors = sample(), torch.full((3, 4), 2.0, dtype=torch.float64)
    h = x * 1
    y = ow.multiply(h, factors)
    h += 1
    assert torch.equal(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], factors)
    factors += 1
    with pytest.raises(TypeError, match="multiply: its gradient needs"):
        y.sum().backward()


def test_a_second_backward_pass_without_the_graph_is_still_pytorchs_error():
    total = ow.sum(ow.tanh(sample()))
    total.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        total.backward()


def test_an_unchanged_operand_gives_the_more_accurate_slope():
    x = torch.tensor(20.0, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(ow.tanh(x), x)[0], 1 / x.cosh() ** 2, atol=0, rtol=1e-6)


@contextlib.contextmanager
def no_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def test_results_are_not_kept_in_cycles_or_in_vain():
    x = sample()
    with no_collection():
        memory = weakref.ref(ow.tanh(x).untyped_storage())
        assert memory() is None
    for function in (ow.sin, ow.gelu, ow.sum, ow.logsumexp, ow.op(lambda x: ow.tanh(x * x))):
        assert len(function(x).grad_fn.saved_tensors) == 1


@pytest.mark.parametrize("prepare", [lambda h: h, lambda h: h.view(-1, 4)])
def test_a_large_result_is_kept_only_while_its_operand_can_change(prepare):
    x = torch.linspace(-1, 1, 1 << 17, requires_grad=True)
    ow.tanh(prepare(x * 1))  # a first call's trace holds its operands until it is collected
    total, memories, alive = 0, [], x * 1
    for kind in ("gone", "alive", "changed"):
        h = alive if kind == "alive" else x * 1
        y = ow.tanh(prepare(h))
        if kind == "changed":
            h += 1
        memories.append(weakref.ref(y.untyped_storage()))
        total = total + y.sum()
    del y, h
    for _ in range(8):
        ow.tanh(x)
    assert [memory() is None for memory in memories] == [True, False, False]
    alive += 1
    total.backward()
    torch.testing.assert_close(x.grad, 3 / x.cosh() ** 2)
    gc.collect()
    assert not any(memory() is not None for memory in memories)


def test_paddle_allows_a_change_that_the_gradient_does_not_see():
    import paddle

    x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    h = x * 1
    y = ow.mean(ow.multiply(h, 3.0))
    h.add_(x)
    y.backward()
    assert x.grad.tolist() == [1.5, 1.5]
