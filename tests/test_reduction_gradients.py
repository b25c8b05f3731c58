"""Derivatives of the reductions, the gathers and the scatters, and their kernels in the registry."""

import math
import re
import tracemalloc

import numpy as np
import pytest
from layouts import assert_close, assert_same, held_somehow
from ml_dtypes import bfloat16
from scipy import special

import opwright as ow

INF, NAN = math.inf, math.nan
ROWS = np.array([2, 0, 2, -1, 1, 2])


def _scattered(ufunc, x, updates):
    result = x.copy()
    ufunc.at(result, ROWS, updates)
    return result


def _mixed(x):
    return x[np.array([1, 2, 0, 0, 1, 2])] * np.linspace(0.5, 1.6, 6).reshape(-1, *[1] * (x.ndim - 1))


# Ours, and an independent spelling
FUNCTIONS = {
    "sum": (lambda x, axis: ow.sum(x * x, axis), lambda x, axis: np.sum(x * x, axis)),
    "mean": (lambda x, axis: ow.mean(x * x, axis), lambda x, axis: np.mean(x * x, axis)),
    "var": (ow.var, np.var),
    "prod": (ow.prod, np.prod),
    "max": (lambda x, axis: ow.max(x * x, axis), lambda x, axis: np.max(x * x, axis)),
    "norm": (ow.norm, lambda x, axis: np.sqrt(np.sum(x * x, axis))),
    "logsumexp": (ow.logsumexp, special.logsumexp),
    "weighted": (lambda x, axis: ow.logsumexp(x, axis, b=x * x), lambda x, axis: special.logsumexp(x, axis, x * x)),
    "softmax": (ow.softmax, special.softmax),
    "log_softmax": (ow.log_softmax, special.log_softmax),
    "gather_nd": (lambda x, _: ow.gather_nd(x, ROWS[:, None]) ** 2, lambda x, _: x[ROWS] ** 2),
    "scatter_nd_add": (
        lambda x, _: ow.scatter_nd_add(x, ROWS[:, None], _mixed(x)) ** 2,
        lambda x, _: _scattered(np.add, x, _mixed(x)) ** 2,
    ),
    "scatter_min": (
        lambda x, _: ow.scatter_reduce(x, ROWS, _mixed(x), reduce="min") ** 2,
        lambda x, _: _scattered(np.minimum, x, _mixed(x)) ** 2,
    ),
    "strided_slice": (lambda x, _: ow.strided_slice(x, [0], [-1], [0], [-2]) ** 2, lambda x, _: x[-1:0:-2] ** 2),
    "std": (ow.std, np.std),
    "pad": (lambda x, _: ow.pad(ow.concatenate([x, x * x]), 1) ** 2, lambda x, _: np.pad(np.r_[x, x * x], 1) ** 2),
}
SHAPES = [((5,), None), ((3, 40), 1), ((21, 3), -1), ((19, 18), 0), ((3, 17, 2), (0, 2))]


@pytest.mark.parametrize("turn", range(2))
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(3)
def test_two_orders_of_derivatives_agree_with_finite_differences(name, turn):
    seed = 2 * list(FUNCTIONS).index(name) + turn
    random, (shape, axis), (ours, reference) = np.random.default_rng(seed), SHAPES[seed % 5], FUNCTIONS[name]
    x, u, v = random.uniform(0.5, 1.5, shape).astype(np.longdouble), *random.standard_normal((2, *shape))
    weights = random.standard_normal(np.shape(reference(x, axis)))

    def exact(a, b):
        return np.sum(weights * reference(x + np.longdouble(a) * u + np.longdouble(b) * v, axis))

    def loss(x):
        return (weights * ours(x, axis)).sum()

    h, given = 1e-6, held_somehow(x.astype(float), random)
    if turn:
        gradient, curvature = ow.jvp(ow.grad(loss), (given,), (v,))
    else:
        gradient, pullback = ow.vjp(ow.grad(loss), given)
        (curvature,) = pullback(v)
    assert np.vdot(gradient, u) == pytest.approx(float(exact(h, 0) - exact(-h, 0)) / (2 * h), rel=1e-7)
    mixed = (exact(h, h) - exact(h, -h) - exact(-h, h) + exact(-h, -h)) / (4 * h * h)
    assert np.vdot(curvature, u) == pytest.approx(float(mixed), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([3, 0, 5], [0, 15, 0]),
        ([0, 0, 5], [0, 0, 0]),
        ([1e-30, 1e-30, 2], [2e-30, 2e-30, 0]),
        ([1e30, 1e30, 2], [2e30, 2e30, INF]),
        ([INF, -2, 3], [-6, INF, -INF]),
        ([INF, 0, 3], [0, INF, NAN]),
        ([NAN, 2, 3], [6, NAN, NAN]),
        ([2.0**-149, 2.0**100, 2], [2.0**101, 2.0**-148, 2.0**-49]),
    ],
)
def test_the_gradient_of_prod_is_the_product_of_the_others(row, expected):
    assert_close(ow.grad(ow.prod)(np.array(row, np.float32)), expected, np.float32)
    for length, axis in ((3, 0), (3, 1), (50, 0), (50, 1)):
        x = np.ones((20, length), np.float32)
        x[:, :3] = row
        x = x if axis else np.ascontiguousarray(x.T)
        found = ow.kernel("prod_grad")(x, ow.prod(x, axis), np.ones(20, np.float32), axis=axis)
        assert_close((found if axis else found.T)[19, :3], expected, np.float32)


def test_higher_derivatives_of_prod_are_right_at_zeros():
    x, second = np.array([0.0, 0, 5]), ow.grad(lambda x: ow.grad(ow.prod)(x)[0])
    assert second(x).tolist() == [0, 5, 0]
    assert ow.grad(lambda x: second(x)[1])(x).tolist() == [0, 0, 1]


def test_gradients_at_kinks():
    x = np.array([3.0, 1, 3, 3])
    assert_close(ow.grad(ow.max)(x), [1 / 3, 0, 1 / 3, 1 / 3], float)
    assert ow.grad(ow.min)(x).tolist() == [0, 1, 0, 0]
    assert ow.grad(ow.norm)(0 * x).tolist() == [0] * 4
    assert_close(ow.grad(ow.norm)(np.array([3e200, 4e200])), [0.6, 0.8], float)
    _, pullback = ow.vjp(lambda x, u: ow.scatter_reduce(x, np.array([0, 1, 1]), u, reduce="max"), x[:2], x[[0, 2, 3]])
    assert [g.tolist() for g in pullback(np.ones(2))] == [[0.5, 0], [0.5, 0.5, 0.5]]


def test_gradient_kernels_of_the_reductions():
    random = np.random.default_rng(0)
    x, dout = random.standard_normal((30, 40), np.float32), random.standard_normal(30, np.float32)
    expected, kernel = special.softmax(x.astype(float), 1) * dout[:, None], ow.kernel("logsumexp_grad")
    assert_close(kernel(x, ow.logsumexp(x, 1), dout, axis=1, keepdims=False), expected, np.float32, 8)
    out = np.ones_like(x)
    kernel(x, ow.logsumexp(x, 1, keepdims=True), dout[:, None], axis=1, keepdims=True, out=out, accumulate=True)
    assert_close(out, expected + 1, np.float32)
    far = np.full(4, -1e9, np.float32)
    assert_same(kernel(far, ow.logsumexp(far), np.float32(1)), np.full(4, 0.25, np.float32))
    half = np.zeros(1024, bfloat16)
    assert_same(kernel(half, ow.logsumexp(half), np.ones((), bfloat16)), np.full(1024, 1 / 1024, bfloat16))


def test_gradient_kernels_of_gather_and_scatter():
    index, updates, dout = np.array([[2], [0], [2]]), np.ones((3, 2)), np.arange(8.0).reshape(4, 2)
    dx, dupdates = ow.kernel("scatter_nd_add_grad")(index, updates, dout)
    assert_same(dx, dout)
    assert_same(dupdates, dout[[2, 0, 2]])
    dx, dupdates = ow.kernel("scatter_nd_add_grad")(index, updates, dout, needs=(False, True))
    assert dx is None
    assert_same(dupdates, dout[[2, 0, 2]])
    dupdates = ow.kernel("scatter_nd_add_grad")(np.zeros((2, 0), int), np.ones((2, 4, 2)), dout)[1]
    assert_same(dupdates, np.stack([dout, dout]))
    assert ow.kernel("gather_nd_grad")(dout, index, updates).tolist() == [[1, 1], [0, 0], [2, 2], [0, 0]]
    many = np.zeros((1000, 1), int)
    assert ow.kernel("gather_nd_grad")(np.ones(2, bfloat16), many, np.ones(1000, bfloat16)).tolist() == [1000, 0]
    with pytest.raises(IndexError):
        ow.kernel("gather_nd_grad")(dout, index + 2, updates)
    assert ow.grad(lambda x: ow.take(x, np.array([-1, 1, 4]), mode="skip").sum())(np.ones(4)).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2000, 1000), 1), ((2000, 1000), 0), ((2_000_000,), None), ((3, 700_000), 1), ((100, 200, 100), (0, 2))],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_logsumexp_and_its_gradient_allocate_only_their_results(shape, axis, dtype):
    x = np.zeros(shape, dtype)

    def both(x):
        result, pullback = ow.vjp(lambda x: ow.logsumexp(x, axis), x)
        return result, pullback(result)

    sizes = re.search(r"(\d+) for results, (\d+) for temporaries, (\d+) for each", ow.explain(both, x)).groups()
    assert sum(map(int, sizes)) < 1.25 * x.nbytes
    ow.vjp(ow.logsumexp, x, axis)
    tracemalloc.start()
    ow.vjp(ow.logsumexp, x, axis)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10
