"""Thin products, which are fused sums."""

import numpy as np
import pytest

import opwright as ow
from opwright.dispatch.entry import entry
from opwright.ops.dots import dot_total

_dot_total = entry(dot_total)


def dot(a, b, axes):
    return _dot_total.call((axes,), None, False, a, b)


def normal(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


CASES = [
    ((37, 70), (1, 70), (1,)),
    ((70, 37), (70, 1), (0,)),
    ((40, 3, 4, 1), (40, 1, 4, 2), (2,)),
    ((5, 6, 40), (5, 6, 1), (0, 1)),
]


@pytest.mark.parametrize(("left", "right", "axes"), CASES)
@pytest.mark.sampled(2)
def test_values_and_derivatives_are_those_of_a_sum_of_products(left, right, axes):
    a, b = normal(left, right)

    def derivatives(summed):
        def loss(a, b):
            return ow.sum(ow.sin(summed(a, b)))

        def curvature(a, b):
            return ow.sum(ow.grad(loss)(a, b) ** 2)

        return [summed(a, b), *ow.grad(loss, (0, 1))(a, b), *ow.grad(curvature, (0, 1))(a, b)]

    expected = derivatives(lambda a, b: ow.sum(a * b, axes, keepdims=True))
    for found, wanted in zip(derivatives(lambda a, b: dot(a, b, axes)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)


def test_a_row_that_is_not_selected_adds_exactly_zero():
    matrix, vector = normal((20, 30), (1, 30))
    is_kept = np.arange(20)[:, None] % 2 == 0
    broken = np.where(is_kept, matrix, np.nan)

    def loss(matrix, vector):
        return ow.sum(ow.where(is_kept, dot(ow.sqrt(matrix * matrix), vector, (1,)), 0))

    by_matrix, by_vector = ow.grad(loss, (0, 1))(broken, vector)
    np.testing.assert_allclose(by_matrix, is_kept * np.sign(matrix) * vector)
    np.testing.assert_allclose(by_vector, (is_kept * abs(matrix)).sum(0, keepdims=True))
    batch = ow.grad(lambda m, v: ow.sum(ow.vmap(lambda v: loss(m, v))(v)), 1)(broken, np.stack([vector] * 3))
    np.testing.assert_allclose(batch, [by_vector] * 3)


@pytest.mark.parametrize("length", [2, 40])
def test_a_product_is_not_rounded_before_it_is_added(length):
    column, matrix = np.zeros((length, 1), np.float32), np.zeros((length, 20), np.float32)
    column[:2, 0], matrix[0], matrix[1] = (1, 1 + 2**-12), -1, 1 + 2**-12
    assert (dot(column, matrix, (0,)) == 2**-11 + 2**-24).all()


@pytest.mark.parametrize("shape", [(200, 40), (200, 700), (40, 20000)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("mean", [0, 3])
def test_the_error_is_within_twice_that_of_numpy(shape, order, mean):
    matrix, vector = (x + mean for x in normal(shape, shape[1:], dtype=np.float32))
    matrix = np.asarray(matrix, order=order)
    exact = matrix.astype(np.float64) @ vector
    ours = dot(matrix, vector[None], (1,))[:, 0]
    assert np.linalg.norm(ours - exact) <= 2 * np.linalg.norm(matrix @ vector - exact)


def test_half_types_add_up_in_float32():
    ones = np.ones(5000, np.float16)
    assert dot(ones * 300, ones * 300, (0,)) == pytest.approx(5000 * 300 * 300, rel=1e-6)


def test_integers_are_exact_and_no_terms_give_zero():
    large = np.full((1, 3), 2**30 + 1)
    assert dot(large, large, (1,)) == 3 * (2**30 + 1) ** 2
    assert dot(np.ones((2, 0)), np.ones((1, 0)), (1,)).tolist() == [[0], [0]]
