"""Sorting, selecting and searching, against NumPy's stable sort."""

import os

import numpy as np
import plans
import pytest
from layouts import TYPES, assert_same, fenced, held_somehow, random_shape, random_values

import opwright as ow
from opwright.ops.ordering import argsort, searchsorted, sort, topk
from opwright.ops.quantiles import median, quantile

SEEDS = range(400 if os.environ.get("OPWRIGHT_TEST_FULL") else 8)
SPECIAL = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-45]
METHODS = """linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf closest_observation hazen weibull
interpolated_inverted_cdf median_unbiased normal_unbiased""".split()  # noqa: SIM905


def stable_order(x, axis=-1, descending=False):
    x = x.astype(np.float64) if x.dtype.kind == "V" else x
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def assert_same_bits(found, expected):
    assert_same(found, expected)
    if found.dtype.itemsize > 2:  # A half type's NaN may change on its way through float32.
        assert np.ascontiguousarray(found).tobytes() == expected.astype(found.dtype, "C").tobytes()


def check(x, axis=-1, descending=False, k=None, place=lambda x: x):
    order = stable_order(x, axis, descending)
    if k is None:
        values, positions = (op(place(x), axis, descending=descending) for op in (sort, argsort))
    else:
        (values, positions), order = topk(place(x), k, axis, largest=descending), np.take(order, range(k), axis)
    assert_same(ow.to_numpy(positions), order)
    assert_same_bits(ow.to_numpy(values), np.take_along_axis(x, order, axis))


def awkward_values(random, shape, dtype):
    """With ties, special values, near neighbours, or an order already."""
    x, kind = random_values(random, shape, dtype), random.integers(5)
    if kind == 1:
        x = random.choice(x.ravel()[: random.integers(1, 9)], shape)
    if kind == 2 and dtype.kind != "b":
        steps = random.integers(0, 50, shape) * (random.random(shape) < 0.9)
        near = (x.ravel()[:1].view(f"u{dtype.itemsize}") + steps.astype(f"u{dtype.itemsize}")).view(dtype)
        x = np.where(steps, near, x)
    if kind == 3:
        x = x.ravel()[stable_order(x.ravel(), 0, random.random() < 0.5)].reshape(shape)
    if dtype.kind in "fV" and random.random() < 0.5:
        x = np.where(random.random(shape) < 0.1, random.choice(SPECIAL, shape).astype(dtype), x)
    return x


@pytest.mark.parametrize("selects", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_any_type_layout_and_axis(seed, selects):
    random = np.random.default_rng([2, seed, selects])
    dtype = TYPES[random.integers(2 if random.random() < 0.4 else len(TYPES))]
    shape = random_shape(random, int(random.integers(1, 4))) if seed % 4 else (int(random.integers(2, 200_000)),)
    x, axis = awkward_values(random, shape, dtype), int(random.integers(-len(shape), len(shape)))
    k = min(int(random.choice([1, 2, 5, 16, 17, 100, 3000])), shape[axis]) if selects else None
    check(held_somehow(x, random), axis, bool(random.integers(2)), k)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lengths_around_each_network_and_every_kind_of_row(dtype):
    random = np.random.default_rng(0)
    for length in (*range(17, 600, 7), 32, 64, 128, 129, 256, 257, 4096, 9001, 30_011, 70_000, 70_001, 300_000):
        x = fenced(awkward_values(random, (length,), np.dtype(dtype)), "after")
        check(x)
        check(x, descending=True, k=5)
        check(x, descending=True, k=3)
        check(x, descending=True, k=length // 3 + 17 if length > 30 else 17)


def test_narrow_integers_share_a_word_with_their_positions():
    random = np.random.default_rng(0)
    for dtype, length in (np.uint8, 70_000), (np.int16, 32_768), (np.int16, 32_769):
        check(random_values(random, (length,), dtype), descending=dtype is np.uint8)


def test_a_new_size_is_seldom_planned(traces):
    random = np.random.default_rng(0)
    for shape in random.integers(17, 500, (30, 2)):
        x = random.random(shape)
        sort(x), topk(x, 5), ow.cumsum(x, 0)
    assert len(traces) <= 9


def test_ties_and_nan():
    assert topk(np.ones(40, np.float32), 3)[1].tolist() == [0, 1, 2]
    assert topk(np.array([2, -np.nan, np.inf, np.nan, 1], np.float32), 3)[1].tolist() == [1, 3, 2]
    check(np.full(300_001, -np.inf, np.float32), descending=True, k=100)


def test_the_threads_change_nothing():
    x, before = awkward_values(np.random.default_rng(3), (100_003,), np.dtype("f8")).round(2), ow.get_num_threads()
    try:
        for threads in 1, 3, 8:
            ow.set_num_threads(threads)
            check(x)
    finally:
        ow.set_num_threads(before)


def test_empty_arrays_out_and_bad_arguments():
    x = np.arange(40.0)[::-1].copy()
    assert sort(x[:0]).shape == argsort(x[:0]).shape == topk(x, 0)[1].shape == (0,)
    assert sort(x, out=x) is x and x.tolist() == list(range(40))
    assert searchsorted(x[:0], x[:2]).tolist() == [0, 0] and np.isnan(median(x[:0]))
    for error, text, call in [
        (ValueError, "topk: k is 41, but axis 0 of x has size 40", lambda: topk(x, 41)),
        (TypeError, "sort: complex128 is not supported", lambda: sort(x + 1j)),
        (ValueError, "searchsorted: side is 'up'", lambda: searchsorted(x, x, "up")),
        (ValueError, r"quantile: q\[1\] is 1.5", lambda: quantile(x, np.array([0, 1.5]))),
        (ValueError, "quantile: method is 'mean'", lambda: quantile(x, 0.5, method="mean")),
    ]:
        with pytest.raises(error, match=text):
            call()


def test_gradients_are_gathers():
    x, weights = np.random.default_rng(0).standard_normal((2, 20, 30))
    ranks = np.argsort(np.argsort(-x))
    of_sort = ow.op(lambda x: (sort(x, descending=True) ** 2 * weights).sum())
    placed = np.take_along_axis(weights, ranks, -1)
    np.testing.assert_allclose(ow.grad(of_sort)(x), 2 * x * placed)
    np.testing.assert_allclose(ow.jvp(ow.grad(of_sort), (x,), (x + 1,))[1], 2 * (x + 1) * placed)
    assert_same(ow.vmap(ow.grad(lambda row: topk(row, 3)[0].sum()))(x), (ranks < 3) * 1.0)
    assert_same(ow.grad(lambda x: median(x, 1).sum())(x), np.isin(ranks, [14, 15]) / 2)
    assert ow.grad(quantile, (0, 1))(np.array([4.0, 0, 2]), np.array(0.25))[1] == 4
    kinds = [loop.kind for k in plans.plan_of(ow.value_and_grad(of_sort), x).kernels for loop in k.loops]
    assert kinds.count("sort") == 1


@ow.op
def nearest(x, y, k):
    return topk(((x[:, None] - y[None]) ** 2).sum(-1), k, largest=False)


@pytest.mark.parametrize("depth", [3, 40])
def test_nearest_neighbours_need_no_table_of_distances(depth):
    random = np.random.default_rng(depth)
    x, y = (random.integers(-9, 9, (n, depth)).astype(np.float32) for n in (50, 20_000))
    distances = (x**2).sum(1)[:, None] - 2 * x @ y.T + (y**2).sum(1)
    values, positions = nearest(x, y, 7)
    assert_same(positions, stable_order(distances)[:, :7])
    assert_same(values, np.sort(distances)[:, :7])
    plan = plans.plan_of(nearest, plans.floats(100_000, depth), plans.floats(1_000_000, depth), 7)
    assert plan.temporary_bytes <= 4 * depth * 1_001_000 and plan.tile_bytes < 4 << 20


def test_their_gradient_needs_none_either():
    gradient = ow.grad(lambda x, y: ow.sqrt(nearest(x, y, 4)[0]).sum(), (0, 1))
    x, y = (np.random.default_rng(n).standard_normal((n, 3)) for n in (50, 300))
    order = np.argsort(((x[:, None] - y) ** 2).sum(-1))[:, :4]
    units = (steps := x[:, None] - y[order]) / np.linalg.norm(steps, axis=-1, keepdims=True)
    of_y = np.zeros_like(y)
    np.subtract.at(of_y, order, units)
    for found, expected in zip(gradient(x, y), (units.sum(1), of_y), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-13)
    assert plans.plan_of(gradient, plans.floats(100_000, 3), plans.floats(100_000, 3)).temporary_bytes < 50 << 20


@pytest.mark.parametrize("length", [1, 16, 17, 64, 65, 5000])
def test_searchsorted(length):
    random = np.random.default_rng(length)
    table, values = (random.choice([*SPECIAL, *range(length)], n).astype(np.float32) for n in (length, (20, 30)))
    side = "left" if length % 2 else "right"
    assert_same(searchsorted(np.sort(table), values, side), np.searchsorted(np.sort(table), values, side))


def test_searchsorted_with_a_sorter_and_row_by_row():
    table, values = np.random.default_rng(0).integers(0, 50, (2, 4, 40))
    order = np.argsort(table[0])
    assert searchsorted(table[0], 20.5, sorter=order) == np.searchsorted(table[0], 20.5, sorter=order)
    expected = np.array([*map(np.searchsorted, np.sort(table), values)])
    assert_same(searchsorted(np.sort(table), values), expected)
    assert_same(ow.vmap(searchsorted)(np.sort(table), values), expected)


@pytest.mark.parametrize("method", METHODS[: len(SEEDS) - 3])
def test_quantiles(method):
    x, q = np.random.default_rng(0).standard_normal((5, 3, 4)), np.linspace(0, 1, 81)
    x[0, 0, 0] = np.nan
    np.testing.assert_allclose(quantile(x, q, (0, 2), method=method), np.quantile(x, q, (0, 2), method=method), 1e-14)


def test_medians():
    x = np.random.default_rng(0).integers(0, 99, (20, 21))
    for axis in None, 0, 1:
        assert_same(median(x, axis, keepdims=True), np.median(x, axis, keepdims=True))
    assert median(np.full(20, 3e38, np.float32)) == np.float32(3e38)
    assert np.isnan(median(np.array([1, np.nan, 2])))
