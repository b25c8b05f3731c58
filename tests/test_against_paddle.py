"""The ops that take Paddle's signatures, beside the wheel, away from its known faults."""

import numpy as np
import pytest

import opwright as ow

paddle = pytest.importorskip("paddle")

_random = np.random.default_rng(0)
X = _random.uniform(0.5, 1.5, (5, 20, 3))
PAIRS, ROWS = _random.integers(-5, 5, (4, 6, 2)), _random.integers(5, size=(30, 1))

# The name, the arguments, and how many of them are arrays
CALLS = [
    ("logsumexp", (X, 1), 1),
    ("logsumexp", (X, [0, -1]), 1),
    ("prod", (X, -1), 1),
    ("prod", (X, [0, 1]), 1),
    ("prod", (ROWS + 1, 0), 1),
    ("gather_nd", (X, PAIRS), 2),
    ("gather_nd", (X, ROWS.astype(np.int32)), 2),
    ("scatter_nd_add", (X, PAIRS, _random.standard_normal((4, 6, 3))), 3),
    ("scatter_nd_add", (X, ROWS, _random.standard_normal((30, 20, 3))), 3),
    ("scatter_nd", (ROWS, _random.standard_normal((30, 3)), [5, 3]), 2),
    ("slice", (X, [0, 1], [-3, 2], [100, -1]), 1),
    ("slice", (X, [2], [1], [2]), 1),
    ("strided_slice", (X, [0, 1], [4, 1], [0, 100], [-2, 3]), 1),
    ("full_like", (PAIRS, 7), 1),
]


@pytest.mark.parametrize(("name", "arguments", "arrays"), CALLS, ids=[call[0] for call in CALLS])
@pytest.mark.sampled(2)
def test_values_and_gradients_agree(name, arguments, arrays):
    tensors = [paddle.to_tensor(array, stop_gradient=array.dtype != float) for array in arguments[:arrays]]
    expected = getattr(paddle, name)(*tensors, *arguments[arrays:])
    np.testing.assert_allclose(getattr(ow, name)(*arguments), expected.numpy(), rtol=1e-12, strict=True)
    if variables := [tensor for tensor in tensors if not tensor.stop_gradient]:
        cotangent = np.random.default_rng(1).standard_normal(expected.shape)
        found = [g for g in ow.vjp(getattr(ow, name), *arguments)[1](cotangent) if g is not None]
        for ours, theirs in zip(found, paddle.grad(expected, variables, paddle.to_tensor(cotangent)), strict=True):
            np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-10, atol=1e-14, strict=True)


def test_an_index_with_no_columns_agrees_with_the_kernel():
    arguments = X[0], np.zeros((2, 0), np.int64), X[1:3]
    expected = paddle._C_ops.scatter_nd_add(*map(paddle.to_tensor, arguments))  # the Python wrapper is wrong here
    np.testing.assert_allclose(ow.scatter_nd_add(*arguments), expected.numpy(), rtol=1e-12, strict=True)
