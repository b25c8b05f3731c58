"""Dask arrays: lazy, block by block, and on a cluster of local processes."""

import dask.array as da
import distributed
import numpy as np
import pytest
import scipy.special

import opwright as ow

random = np.random.default_rng(0)
X, Y = random.standard_normal((90, 40)), random.standard_normal((50, 40))
INDEX = random.integers(-90, 90, (50, 1))


def chunked(*arrays):
    return [da.from_array(array, (23, 17)[: array.ndim]) for array in arrays]


@ow.op
def soft_distances(x, y, scale):
    return ow.logsumexp(((x[:, None] - y[None]) ** 2).sum(-1) * scale, 1) - x.mean()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: ow.exp(ow.astype(x, "float16")),
        lambda x, y: ow.add(x, Y[0]),
        lambda x, y: ow.logsumexp(x),
        lambda x, y: ow.softmax(x, 0),
        lambda x, y: ow.var(x, 1),
        lambda x, y: ow.argmax(x),
        lambda x, y: ow.prod(x, 0, keepdims=True),
        lambda x, y: soft_distances(x, y, -0.1),
        lambda x, y: ow.grad(lambda x, y: soft_distances(x, y, -0.1).sum(), 1)(x, y),
        ow.op(lambda x, y: (x[::-2, 3] * 2).reshape(5, 9).T + (x @ y.T).max()),
        lambda x, y: ow.scatter_nd_add(x, INDEX, y),
        lambda x, y: ow.scatter_nd_add(x, da.from_array(np.hstack([INDEX, INDEX % 40]), (9, 2)), y[:, 0]),
        lambda x, y: ow.scatter_reduce(x.T, INDEX[:, 0], y.T, 1, reduce="max"),
    ],
)
@pytest.mark.sampled(3)
def test_blocks_agree_with_memory(function):
    lazy, expected = function(*chunked(X, Y)), function(X, Y)
    assert (type(lazy), lazy.shape, lazy.dtype) == (da.Array, expected.shape, expected.dtype)
    np.testing.assert_allclose(lazy.compute(scheduler="synchronous"), expected, rtol=1e-12, atol=1e-13)


def test_nothing_runs_until_it_is_computed():
    def fail(block):
        raise OSError("read")

    lazy = ow.logsumexp(ow.exp(chunked(X)[0].map_blocks(fail, meta=X)), 0)
    assert lazy.chunks == ((17, 17, 6),)
    with pytest.raises(OSError, match="read"):
        lazy.compute()


def test_a_bad_index_is_reported_at_its_place():
    index = INDEX.copy()
    index[37] = 90
    with pytest.raises(IndexError, match=r"index\[37, 0\] is 90"):
        ow.scatter_nd_add(*chunked(X, index, Y)).compute()


@pytest.mark.parametrize("function", [ow.nonzero, lambda x: ow.take(x, [1, 2], 0), lambda x: ow.exp(x, out=x)])
def test_the_rest_fails_clearly(function):
    with pytest.raises(TypeError, match="Dask"):
        function(*chunked(X))


def test_on_a_cluster_of_processes():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        np.testing.assert_allclose(ow.logsumexp(*chunked(X)).compute(), scipy.special.logsumexp(X), rtol=1e-14)
        np.testing.assert_allclose(client.submit(soft_distances, X, Y, -0.1).result(), soft_distances(X, Y, -0.1))
        assert set(client.run(ow.get_num_threads).values()) == {1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ow.sum(x, 0),
        lambda x: ow.var(x, 0),
        ow.logsumexp,
        ow.argmax,
        lambda x: ow.softmax(x, 0),
        lambda x: ow.scatter_nd_add(x, INDEX, Y),
        ow.op(lambda x: x[31::2].sum(0)),
    ],
)
def test_empty_blocks_count_for_nothing(function):
    x = da.from_array(X, ((0, 30, 0, 1, 59, 0), (0, 40)))
    np.testing.assert_allclose(function(x).compute(scheduler="sync"), function(X), rtol=1e-12)
