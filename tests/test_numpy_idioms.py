"""A traced value behaves as the array that NumPy code expects."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import opwright as ow

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.uniform(0.1, 0.9, (2, 4, 3, 5))
ROWS = np.array([2, 0, -1])


def leaves(result):
    return [leaf for item in result for leaf in leaves(item)] if isinstance(result, tuple | list) else [result]


def assert_same(found, expected):
    for ours, theirs in zip(leaves(found), leaves(expected), strict=True):
        assert_allclose(
            np.asarray(ours),
            np.asarray(theirs),
            rtol=1e-6 if "32" in str(ours.dtype) else 1e-12,
            atol=1e-14,
            strict=True,
        )


NUMPY = """
x.shape[0] * len(x) * x.ndim * x / x.size
(x // y + x % y - 2**x + abs(-x) * (1 / y)) * ((x > y) & ~(x == y) | (x <= 0.2))
x.reshape(-1, 5).T, x.reshape((2, -1)), x.ravel(), x.flatten()
x.transpose(2, 0, 1), x.transpose((1, 0, 2)), x.mT, np.moveaxis(x, 0, -1), x.swapaxes(0, 1), x[0].transpose(0, 1)
np.expand_dims(x, (0, 2)).squeeze(0), x[:1].squeeze(), np.broadcast_to(x[0], (2, 3, 5)), np.flip(x, 1)
np.split(x, 2), np.split(x, [1, 4], axis=2), list(x[0])
x.astype(np.float32), (x * 9).astype(int), np.astype(x, bool), x.astype("float32", copy=False)
x.sum(0), x.mean((0, 2), keepdims=True), x.max(-1), x.min(), x.prod(1), x.argmax(1), (x > 0.5).any(0)
x.var(0), x.std(axis=1, ddof=1), np.std(x), np.var(x, 2, keepdims=True)
np.sum(x, axis=1), np.amax(x, 0), np.add.reduce(x), np.logaddexp.reduce(x, axis=1), np.all(x > 0.2, axis=0)
np.linalg.norm(x, axis=1), np.linalg.norm(x[0]), np.linalg.norm(x, 1, 2), np.linalg.vector_norm(x, axis=0)
np.exp(x) + np.log10(x) * np.arctan2(x, y) - np.power(x, y) + np.hypot(x, y) + np.ceil(x) + np.trunc(-3 * x)
scipy.special.expit(x) + scipy.special.erf(x) + scipy.special.xlogy(x, y) + scipy.special.log_expit(x)
np.where(x > y, x, 0) + np.clip(x, 0.3, None) + x.clip(max=0.5) + np.maximum(x, y) + np.zeros_like(x)
np.concatenate([x, y], 1), np.stack((x, y), -1), np.hstack([x, y]), np.vstack([x[0, 0], y[0]])
np.pad(x, 1), np.pad(x[0], ((0, 1), (2, 0)), constant_values=7), np.column_stack([x[0, :, 0], y[0]])
np.diff(x), np.diff(x, 2, 0), np.roll(x, 2, 2), np.roll(x, -1), np.roll(x, (1, 2), (0, 1))
np.tile(x[0], (2, 1, 3)), np.tile(x, 2), np.repeat(x, 2, 1), x[0].repeat(3)
x @ y.mT, x[0] @ y[0, 0], x[0, :, 0] @ y, x[0, 0] @ y[0, 0], Y[0].T @ x, x.dot(y[0].T), np.dot(x, y.mT)
np.outer(x[0], y[1]), np.inner(x, y), np.vdot(x, y), np.tensordot(x, y, ([0, 2], [0, 2])), np.tensordot(x, y[0])
np.rint((x * 9) // 1 / 2 - 2), np.round(x * 9 - 4), np.diagonal(x, 1), np.diag(x[0]), np.diag(x[0, 0]), np.trace(x)
np.tril(x), np.triu(x, 1), np.tril(x[0], k=-1), np.cross(x, y, axis=1), np.subtract.outer(x[0], y[0, 0])
np.nan_to_num(np.where(x > 0.7, np.nan, np.where(x < 0.3, -np.inf, x))), x[Y[..., 0] > 0.5], np.sum(x, 0, np.float64)
np.round(x * 99, 1), np.around(x * 99, -1), np.arctan2(np.rint(-x / 2), -1), np.floor(np.log10(10 ** np.floor(x * 25)))
np.average(x, 1), np.average(x, 2, y[0, 0]), np.average(x, weights=Y), np.ptp(x, 0), np.count_nonzero(x > y, 1)
np.isclose(x, y, atol=0.2), np.nansum(np.where(x > y, np.nan, x), 0), np.atleast_2d(x[0, 0]), np.atleast_1d(x.sum())
np.flipud(x), np.fliplr(x), np.matrix_transpose(x), np.vecdot(x, y), np.deg2rad(x), np.rad2deg(x)
x[:, Y[0, :, 0] > 0.5], x[[True, False, True, True]], x[..., Y[0] > 0.5], x[None, 1, :, Y[0, 0] > 0.5]
np.take(x, ROWS, 1), np.take_along_axis(x, x.argmax(1, keepdims=True), 1)
""".strip().splitlines()


@pytest.mark.parametrize("code", NUMPY)
def test_numpy_spellings(code):
    function = eval(f"lambda x, y: ({code})", {"np": np, "scipy": scipy, "ROWS": ROWS, "Y": Y})
    assert_same(ow.op(function)(X, Y), function(X, Y))


def _random_key(random):
    block = [(), (2,), (2, 1), (3,)][random.integers(4)]
    items = [
        None, ..., -1, 1, slice(None), slice(1, None), slice(None, None, -2), slice(5, 1), np.int64(0),
        [0, -1, 2][: (*block, 1)[0]], random.integers(-3, 3, block), random.integers(-3, 3, block[-1:], np.int32),
        np.arange((*block, 1)[0]),
    ]  # fmt: skip
    return tuple(items[i] for i in random.integers(len(items), size=random.integers(1, 5)))


@pytest.mark.parametrize("seed", range(60))
def test_indexing_and_its_gradient(seed):
    key = _random_key(np.random.default_rng(seed))
    try:
        expected = X[key]
    except IndexError:
        with pytest.raises(IndexError):
            ow.op(lambda x: x[key])(X)
        return
    found, pullback = ow.vjp(lambda x: x[key], X)
    assert_same(found, expected)
    gradient = np.zeros_like(X)
    np.add.at(gradient, key, expected)
    assert_same(pullback(expected)[0], gradient)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(3, 4), (4, 5)]),
        ("ii->i", [(20, 20)]),
        ("ii", [(20, 20)]),
        ("...i,...i->...", [(2, 1, 30), (3, 30)]),
        ("i,j,k->kji", [(2,), (3,), (20,)]),
        ("ij,jk,kl->li", [(20, 21), (21, 22), (22, 23)]),
        ("bqhd,bkhd->bhqk", [(2, 17, 3, 18), (2, 19, 3, 18)]),
        ("abc,cbd->da", [(20, 4, 5), (5, 4, 21)]),
        ("bij,jk->bik", [(5, 6, 20), (20, 21)]),
        ("ij,jk->ik", [(20, 0), (0, 21)]),
    ],
)
def test_einsum_and_its_gradient(subscripts, shapes):
    arrays = [RANDOM.uniform(0.5, 1, shape) for shape in shapes]
    found, pullback = ow.vjp(lambda *given: np.einsum(subscripts, *given), *arrays)
    expected = np.einsum(subscripts, *arrays)
    assert_same(found, expected)
    cotangent = RANDOM.uniform(0.5, 1, expected.shape)
    for position, gradient in enumerate(pullback(cotangent)):
        direction = RANDOM.uniform(0.5, 1, shapes[position])
        moved = np.einsum(subscripts, *arrays[:position], direction, *arrays[position + 1 :])
        assert np.vdot(gradient, direction) == pytest.approx(np.vdot(moved, cotangent), rel=1e-12)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32])
def test_large_products_keep_their_type(dtype):
    a, b = RANDOM.integers(-3, 4, (2, 30, 30)).astype(dtype)
    assert_same(ow.matmul(a, b), a @ b)
    assert "contract over" in ow.explain(ow.matmul, a, b)


@pytest.mark.parametrize("axis", [np.ones((2, 2), int), np.array(1.0), np.ones(1), np.True_, 1.0])
def test_an_axis_that_is_no_integer_names_the_op(axis):
    with pytest.raises(TypeError, match="sum: axis must be an integer"):
        ow.sum(X, axis)


@pytest.mark.parametrize("subscripts", ["ij,jk->iz", "ij,jk->ii", "ij", "ijk,jk", "ij,ik->jk", "i1,1k"])
def test_bad_einsum(subscripts):
    with pytest.raises(ValueError, match="einsum"):
        ow.einsum(subscripts, np.ones((2, 3)), np.ones((3, 4)))
