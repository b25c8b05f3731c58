"""vmap against a Python loop, and Jacobians and Hessians against PyTorch's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from programs import random_program

import opwright as ow
from opwright.dispatch import overrides
from opwright.dispatch.entry import forget_plans

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((5, 4, 3)), RANDOM.standard_normal((3, 6))


def assert_close(found, expected):
    for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (found, expected)), strict=True):
        assert_allclose(ours, np.asarray(theirs), rtol=1e-9, atol=1e-9, strict=True)


def looped(function, in_axes, *args):
    size = next(x.shape[axis] for x, axis in zip(args, in_axes, strict=True) if axis is not None)
    each = [
        function(*[x if axis is None else np.take(x, i, axis) for x, axis in zip(args, in_axes, strict=True)])
        for i in range(size)
    ]
    return tuple(map(np.stack, zip(*each, strict=True)))


@pytest.mark.parametrize("seed", range(100, 112))
@pytest.mark.sampled(3)
def test_random_programs_agree_with_a_loop_in_either_order_with_grad(seed):
    (program, arguments), random = random_program(seed, 6), np.random.default_rng(seed)
    size = [1, 2, 3, 19][seed % 4]
    in_axes = [
        int(random.integers(x.ndim + 1)) if i == seed % 3 or random.random() < 0.5 else None
        for i, x in enumerate(arguments)
    ]
    args = [
        x if axis is None else np.stack([x * random.uniform(0.5, 1) for _ in range(size)], axis)
        for x, axis in zip(arguments, in_axes, strict=True)
    ]
    assert_close(ow.vmap(program, tuple(in_axes))(*args), looped(program, in_axes, *args))

    def loss(*given):
        return sum(np.sin(y).sum() for y in program(*given))

    gradients = looped(ow.grad(loss, (0, 1, 2)), in_axes, *args)
    if seed % 2:
        assert_close(ow.vmap(ow.grad(loss, (0, 1, 2)), tuple(in_axes))(*args), gradients)
    else:
        totals = [
            g.sum(0) if axis is None else np.moveaxis(g, 0, axis) for g, axis in zip(gradients, in_axes, strict=True)
        ]
        assert_close(ow.grad(lambda *given: ow.vmap(loss, tuple(in_axes))(*given).sum(), (0, 1, 2))(*args), totals)


def test_trees_of_axes_shared_arguments_and_constant_results():
    def f(tree, scale, *, power):
        return {"y": (tree["x"] @ tree["w"]) ** power * scale, "shared": tree["w"].sum(), "one": 1.0}

    found = ow.vmap(f, ({"x": -2, "w": None}, None), {"y": 1, "shared": None, "one": 0})({"x": X, "w": W}, 0.5, power=2)
    assert_close(found, {"y": (X @ W) ** 2 * 0.5, "shared": W.sum(), "one": np.ones(4)})


def test_nested_maps_close_over_each_others_examples():
    distances = ow.vmap(lambda a: ow.vmap(lambda b: ow.norm(a - b))(X[1]))
    expected = np.linalg.norm(X[0][:, None] - X[1], axis=-1)
    assert_close(distances(X[0]), expected)
    assert_close(ow.vmap(ow.vmap(lambda a, b: ow.norm(a - b), (None, 0)), (0, None))(X[0], X[1]), expected)


def test_built_in_ops_and_empty_batches():
    assert_close(ow.vmap(ow.sum, 1)(X, 0), X.sum(0))
    assert_close(ow.vmap(ow.matmul, (0, None))(X[:0], W), X[:0] @ W)
    assert_close(ow.vmap(ow.argmax)(X), X.reshape(5, -1).argmax(1))


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
def test_products_by_the_host(in_axes):
    a, b = (RANDOM.standard_normal((20, 20) if axis is None else (3, 20, 20)) for axis in in_axes)
    mapped = ow.vmap(lambda a, b: ow.where(np.arange(20) < 9, a @ b, 0), in_axes)

    def plain(a, b):
        return ow.where(np.arange(20) < 9, a @ b, 0)

    assert_close(*[ow.value_and_grad(lambda a, b, f=f: np.sin(f(a, b)).sum(), (0, 1))(a, b) for f in (mapped, plain)])


def test_a_bad_index_names_its_example():
    with pytest.raises(IndexError, match=r"indices\[1\] is 7, but axis 0 of x has size 4 .*, in example 2"):
        ow.vmap(lambda x, i: ow.take(x, i, 0))(X[:3], np.array([[0, 1], [2, 3], [0, 7]]))


def test_rules_are_kept():
    @ow.op
    def pair(x, w):
        return ow.floor(x * w), x + w

    @pair.vjp
    def clipped(primals, results, cotangents):
        total = ow.clip(cotangents[0] + cotangents[1], -1, 1)
        return total * primals[1], total

    def loss(x, w):
        first, second = pair(x, w)
        return (first * x + ow.stop_gradient(x) * second).sum()

    by_x, by_w = looped(ow.grad(loss, (0, 1)), (0, None), X, X[0])
    assert_close(ow.grad(lambda x, w: ow.vmap(loss, (0, None))(x, w).sum(), (0, 1))(X, X[0]), (by_x, by_w.sum(0)))


def test_the_unselected_side_still_adds_nothing():
    x = np.array([[-1.0, 4.0], [9.0, -2.0]])
    found = ow.grad(lambda x: ow.where(x > 0, ow.vmap(ow.sqrt)(x), 0).sum())(x)
    assert_close(found, np.array([[0, 0.25], [1 / 6, 0]]))


def test_a_registered_kernel_is_not_given_a_batch(monkeypatch):
    monkeypatch.setattr(overrides, "kernels", {})
    ow.register_kernel("softmax")(lambda x, *args, **options: np.exp(x) / np.exp(x).sum())
    try:
        assert_close(ow.vmap(ow.softmax)(X[0]), np.exp(X[0]) / np.exp(X[0]).sum(1, keepdims=True))
    finally:
        forget_plans()


def test_tensors_go_through_autograd():
    x, w = (torch.from_numpy(a).requires_grad_() for a in (X, W))

    def f(x, w):
        return (x @ w).tanh().logsumexp(0)

    found, expected = (vmap(f, (0, None))(x, w) for vmap in (ow.vmap, torch.vmap))
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y.sin().sum(), (x, w))) for y in (found, expected)])


def _leaks(x):
    kept = []
    ow.vmap(lambda row: kept.append(row) or row)(x)
    return kept[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ow.vmap(ow.add)(X, W), ValueError, "sizes are 5 and 3"),
        (lambda: ow.vmap(ow.exp, None)(X), ValueError, "no array is mapped"),
        (lambda: ow.vmap(ow.multiply)(X, 2.0), ValueError, "rank 0"),
        (lambda: ow.vmap(ow.add, (0,))(X, X), TypeError, "in_axes must be a tuple of 2"),
        (lambda: ow.vmap(ow.exp, ((0, 0),))(X), TypeError, "for one array"),
        (lambda: ow.vmap(ow.exp, 0.5), TypeError, "in_axes must be an integer"),
        (lambda: ow.vmap(ow.exp, 0, None)(X), ValueError, "differs between the examples"),
        (lambda: ow.op(_leaks)(X), TypeError, "outside the mapped function"),
        (lambda: ow.jacobian(ow.exp)(X * 1j), TypeError, "real and floating"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ((x @ w).tanh().softmax(-1), x.prod(0)),  # more results than arguments
        lambda x, w: (x @ w).logsumexp(1) * x.var(),
        lambda x, w: (x[[0, 0, 2]].sin() @ w).max(),
    ],
)
def test_jacobians_and_hessians(function):
    x, w = torch.from_numpy(X[0]), torch.from_numpy(W[:, :3].copy())
    for ours, theirs in (ow.jacobian, torch.func.jacrev), (ow.hessian, torch.func.hessian):
        for argnums in 1, (0, 1):
            torch.testing.assert_close(ours(function, argnums)(x, w), theirs(function, argnums)(x, w))


def test_they_nest_in_any_order():
    def f(x):
        return (x.sin() * x.sum()).logsumexp(0)

    x, func = torch.from_numpy(X[0]), torch.func
    torch.testing.assert_close(ow.vmap(ow.hessian(f))(x), torch.vmap(func.hessian(f))(x))
    torch.testing.assert_close(ow.jacobian(ow.vmap(ow.grad(f)))(x), func.jacrev(torch.vmap(func.grad(f)))(x))
    found = ow.grad(lambda x: ow.vmap(ow.jacobian(f))(x).square().sum())(x)
    torch.testing.assert_close(found, func.grad(lambda x: torch.vmap(func.jacrev(f))(x).square().sum())(x))
    assert_close(ow.hessian(lambda t: t**3)(2.0), 12.0)
