"""A large mask that a function makes from positions takes no memory, and is still real if the function needs that."""

import math
import tracemalloc

import numpy as np
import pytest
import torch

import opwright as ow

N = 2100
X = np.random.default_rng(0).integers(9, size=N).astype(np.float32)


def _window(i, j):
    return (j <= i) & (abs(i - j) < 70)


def _holds_a_matrix(function, x):
    lines = ow.explain(function, x, code=True).partition("graph:")[2].splitlines()
    return any("input[" in line and f"{N}, {N}" in line for line in lines)


@pytest.mark.parametrize(
    "mask",
    [
        lambda n: _window(np.arange(n)[:, None], np.arange(n)),
        lambda n: np.tri(n, k=2, dtype=bool),
        lambda n: np.tril(np.ones((n, n))) > 0,
    ],
)
def test_numpy_never_computes_it(mask):
    def function(x):
        return np.where(mask(len(x)), x.reshape(30, 70).T.reshape(-1), 0).sum(1)

    np.testing.assert_array_equal(ow.op(function)(X), function(X))
    tracemalloc.start()
    try:
        assert not _holds_a_matrix(function, X)
        assert tracemalloc.get_traced_memory()[1] < N * N // 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "masked",
    [
        lambda x, n: x.where(_window(torch.arange(n)[:, None], torch.arange(n)), 0),
        lambda x, n: x * (torch.arange(n)[:, None] // 64 == torch.arange(n) // 64),
        lambda x, n: x.expand(n, n).masked_fill(torch.ones(n, n, dtype=torch.bool).triu(1), 0),
        lambda x, n: x.expand(n, n).masked_fill(torch.tril(torch.ones(n, n)) == 0, 0),
        lambda x, n: (x + torch.full((n, n), -math.inf).triu_(1)).relu(),
    ],
)
def test_a_plan_on_tensors_does_not_keep_it(masked):
    def function(x):
        return masked(x, len(x)).sum(1)

    x = torch.from_numpy(X)
    assert torch.equal(ow.op(function)(x), function(x))
    assert not _holds_a_matrix(function, x)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, mask: x * mask.sum().item(),
        lambda x, mask: x if mask[5, 3] else -x,
        lambda x, mask: x[mask[7]],
        lambda x, mask: x + (mask + 2.0).log()[9],
        lambda x, mask: x + int(mask.numpy()[4].sum()),
    ],
)
def test_a_function_that_needs_a_real_tensor_gets_one(use):
    def function(x):
        return use(x, torch.arange(len(x)) <= torch.arange(len(x))[:, None])

    x = torch.from_numpy(X)
    assert torch.equal(ow.op(function)(x), function(x))


def test_a_function_may_keep_its_mask():
    kept = {}

    def function(x):
        if "mask" not in kept:
            kept["mask"] = torch.ones(N, N).tril()
        return kept["mask"] @ x

    x = torch.from_numpy(X)
    assert torch.equal(ow.op(function)(x), x.cumsum(0))
    assert type(kept["mask"]) is torch.Tensor


def test_another_mistake_is_reported_as_itself():
    def function(x):
        return (torch.ones(N, N).tril().exp() @ x).tolist()

    with pytest.raises(TypeError, match="tolist"):
        ow.op(function)(torch.from_numpy(X))
