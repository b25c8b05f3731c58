"""The gradient of shifted slices, which is gathered in one pass."""

import numpy as np
import pytest

import opwright as ow


@pytest.mark.parametrize(
    ("shape", "corners", "dtype", "is_dense"),
    [
        ((40,), [(0,), (1,), (4,)], "float64", False),
        ((30, 41), [(0, 1), (2, 1), (1, 0), (1, 2), (1, 1)], "float32", False),
        ((30, 41), [(1, 1), (2, 1), (3, 3)], "float64", True),
        ((3, 25, 2, 26), [(0, 0, 0, 8), (0, 8, 0, 0), (0, 3, 0, 3)], "float16", False),
        ((17, 25), [(0, 0), (0, 8), (0, 8), (0, 1)], "float32", False),
    ],
)
@pytest.mark.sampled(2)
def test_shifted_slices(shape, corners, dtype, is_dense):
    random, reach = np.random.default_rng(0), np.max(corners, 0)
    keys = [tuple(slice(c, c + n) for c, n in zip(corner, shape - reach, strict=True)) for corner in corners]
    x = random.integers(-3, 4, shape).astype(dtype)  # small integers, so that every sum is exact
    weights = random.integers(-3, 4, (len(keys), *shape - reach)).astype(dtype)
    expected = x * 2 * is_dense
    for key, weight in zip(keys, weights, strict=True):
        expected[key] += weight

    def f(x, weights):
        return sum((x[key] * w).sum() for key, w in zip(keys, weights, strict=True)) + (x * x).sum() * is_dense

    np.testing.assert_array_equal(ow.grad(f)(x, weights), expected, strict=True)
    np.testing.assert_array_equal(ow.vjp(f, x, weights)[1](1.0)[0], expected, strict=True)


def test_steps_of_a_stencil_in_place():
    def smooth(u):
        return u[2:] + 2 * u[1:-1] + u[:-2]

    def energy(u):
        return (smooth(smooth(u)) ** 2).sum()

    u = np.random.default_rng(0).integers(-3, 4, 50).astype(float)
    kernel = [1, 4, 6, 4, 1]
    expected = np.convolve(2 * np.convolve(u, kernel, "valid"), kernel)
    assert ow.explain(ow.grad(energy), u).count("shifted") == 4
    ow.grad(energy)(u, out=u)
    np.testing.assert_array_equal(u, expected)


def test_shifted_slices_on_top_of_a_split():
    def f(u):
        return u[:-1].sum() + 2 * u[1:].sum() + 4 * u[2:].sum() + 8 * u[1:].sum() + 16 * u[:1].sum()

    for _ in range(3):
        ow.full(40, np.nan)  # for the result to find in its memory
        assert ow.grad(f)(np.ones(40)).tolist() == [17, 11, *[15] * 37, 14]
