"""What the compiler rewrites, and that the results do not change."""

import numpy as np
import pytest
import scipy.spatial
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright import recipes

RANDOM = np.random.default_rng(0)


def temporary_bytes(function, *args, **attributes):
    line = next(line for line in ow.explain(function, *args, **attributes).splitlines() if "allocated" in line)
    return sum([int(word) for word in line.split() if word.isdigit()][1:])


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, index: np.take_along_axis(x, index[:, None], 1),
        lambda x, index: np.take_along_axis(x.T, index[None], 0),
        lambda x, index: x[np.arange(len(index)), index],
        lambda x, index: x.reshape(20, 20, 2, -1)[
            np.arange(20)[:, None], np.arange(20), index[:20] % 2, index[:1] // 2
        ],
        lambda x, index: x[:, index[0]] + x[:, index[1]],
    ],
)
def test_one_element_of_each_row_needs_no_array_of_all(pick):
    x, index = RANDOM.standard_normal((400, 600)), RANDOM.integers(-600, 600, 400)
    result, pullback = ow.vjp(lambda x, index: pick(np.sin(x), index), x, index)
    assert_allclose(result, pick(np.sin(x), index), atol=1e-15)
    direction = RANDOM.standard_normal(x.shape)
    assert np.vdot(pullback(result)[0], direction) == pytest.approx(np.vdot(result, pick(np.cos(x) * direction, index)))
    assert temporary_bytes(lambda x, index: pick(np.sin(x), index), x, index) < x.nbytes / 20


def test_cross_entropy_stores_only_its_gradient():
    logits, labels = RANDOM.standard_normal((300, 5000)), RANDOM.integers(0, 5000, 300)
    assert temporary_bytes(ow.value_and_grad(recipes.cross_entropy), logits, labels) < logits.nbytes / 10


def test_counting_indices_are_checked_and_copy():
    def f(x):
        y = x[np.arange(3)]
        y += 1
        return y

    assert_array_equal(ow.op(f)(np.zeros(3)), [1, 1, 1])
    with pytest.raises(IndexError, match="index 2 is out of range"):
        ow.op(f)(np.zeros(2))


@pytest.mark.parametrize("key", [np.s_[:3], np.s_[4:20:3], np.s_[25:2:-1], np.s_[22], np.s_[::-1], np.s_[-2:, 1]])
def test_views_of_joined_arrays(key):
    def f(x):
        return np.pad(np.concatenate([x[:3], np.sin(x), 2 * x[::-1]]), ((0, 2), (0, 0)))[key]

    x = RANDOM.standard_normal((20, 3))
    assert_allclose(ow.op(f)(x), f(x), rtol=1e-15)


@pytest.mark.parametrize(
    "keys",
    [
        [np.s_[:10], np.s_[10:25], np.s_[25:]],
        [np.s_[:10], np.s_[25:], np.s_[10:25]],
        [np.s_[:10], np.s_[11:]],
        [np.s_[:16], np.s_[15:29]],
        [np.s_[::2], np.s_[1::2]],
        [np.s_[:, 0], np.s_[:, 1], np.s_[::-1, 2]],
        [np.s_[:15], np.s_[15:], np.s_[3]],
        [np.s_[:15], np.s_[...], np.s_[15:], np.s_[4:4]],
    ],
)
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.sampled(2)
def test_gradients_of_pieces_add_up(keys, dtype):
    x, expected = RANDOM.integers(1, 9, (30, 3)).astype(dtype), np.zeros((30, 3))
    for weight, key in enumerate(keys, 1):
        expected[key] += 2 * weight
    gradient = ow.grad(lambda x: sum((weight * x[key] ** 2).sum() for weight, key in enumerate(keys, 1)))
    assert_array_equal(gradient(x), expected * x)
    assert_array_equal(ow.grad(lambda x: gradient(x).sum())(x), expected)


def test_message_passing_stores_nothing_for_each_edge_and_feature():
    nodes, weights, ends = np.ones((500, 64)), np.ones(20_000), RANDOM.integers(0, 500, (2, 20_000))
    both = ow.value_and_grad(lambda *args: (recipes.pass_messages(*args) ** 2).sum(), (0, 1))
    assert temporary_bytes(both, nodes, weights, *ends) < 20_000 * 64 * 8 / 8


def _distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


PAIRWISE = {
    "components": lambda x, y: (lambda d: np.arctan2(d[..., 0], 2 + d[..., 2] ** 2).sum())(x[:, None] - y),
    "diagonal": lambda x, y: ow.log_softmax(x @ y.T, axis=1)[np.arange(len(x)), np.arange(len(x))].sum(),
    "transposed": lambda x, y: (lambda k: (k * k.T).sum())(np.exp(-_distances(x, y))),
    "triangle": lambda x, y: np.tril(np.exp(-_distances(x, y))).ravel().sum(),
    "attention": lambda x, y: ((ow.softmax(x @ y.T, axis=1) @ y) ** 2).sum(),
}


@pytest.mark.parametrize("name", PAIRWISE)
def test_pairwise_gradients_need_linear_memory(name):
    f, (x, y, direction) = PAIRWISE[name], RANDOM.standard_normal((3, 300, 3))
    slope = (f(x + 1e-6 * direction, y) - f(x - 1e-6 * direction, y)) / 2e-6
    assert np.vdot(ow.grad(f)(x, y), direction) == pytest.approx(slope, rel=1e-6)
    large = np.zeros((30_000, 3))
    assert temporary_bytes(ow.grad(f), large, large) < 50e6


def test_a_recomputed_maximum_finds_its_element():
    x, y = RANDOM.standard_normal((2, 700, 40)).astype(np.float32)
    gradient = ow.grad(lambda x, y: ((x[:, None] - y) ** 2).sum(-1).min(1).sum())(x, y)
    nearest = scipy.spatial.distance.cdist(x, y).argmin(1)
    assert_allclose(gradient, 2 * (x - y[nearest]), rtol=1e-6)


def test_a_diagonal_is_not_cut_into_tiles():
    def ridged(a, v):
        d = np.outer(v, v)
        np.fill_diagonal(d, v)
        return a.T @ d

    random = np.random.default_rng(0)
    a, v = random.normal(size=(120, 120)), random.normal(size=120)
    np.testing.assert_allclose(ow.op(ridged)(a, v), ridged(a, v), atol=1e-11)
