"""Cumulative ops, sorts, top-k and searches away from the CPU: on GPUs, plug-ins, vendor libraries and Dask."""

import os

import array_api_strict
import dask.array as da
import numpy as np
import pytest
import test_cumulative as cumulative
import test_gpu
import test_ordering as ordering
from layouts import assert_same

import opwright as ow
from opwright.backends.gpu import cuda
from opwright.ops.cumulative import cummin, cumprod, cumsum, logcumsumexp
from opwright.ops.ordering import searchsorted, sort, topk

IS_FULL = bool(os.environ.get("OPWRIGHT_TEST_FULL"))
PLACES = {
    "opencl": lambda x: ow.to_device(x, "opencl"),
    "toy": lambda x: ow.to_device(x, "toy"),
    "vendor": lambda x: array_api_strict.asarray(x),
    "dask": lambda x: da.from_array(x, [max(n // 11, 4) for n in x.shape]),
}


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    if request.param == "opencl" and "opencl:0" not in ow.devices():
        pytest.skip("there is no OpenCL device")
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "error")
    return PLACES[request.param]


def test_cumulative_ops(place):
    x = np.random.default_rng(0).standard_normal((3, 1500)).astype(np.float32)
    cumulative.check(cumprod, 1 + x / 16, 1, True, place)
    cumulative.check(cumsum, x.T.copy(), 0, False, place)
    if IS_FULL:
        cumulative.check(logcumsumexp, x, 1, False, place)
        cumulative.check(cummin, x.astype(np.int32), 0, True, place)
    assert (np.diff(ow.to_numpy(cumsum(place(x[0] ** 8 * (x[1] > 0))))) >= 0).all()


@pytest.mark.sampled(2)
def test_ordering(place):
    random = np.random.default_rng(0)
    x = random.choice([*ordering.SPECIAL[:-1], *range(40)], (3, 200)).astype(np.float32)
    ordering.check(x, 1, True, None, place)
    ordering.check(x, 1, False, 3, place)
    if IS_FULL:
        ordering.check(random.integers(-(2**62), 2**62, (200, 3)), 0, False, None, place)
        ordering.check(x.T.copy(), 0, True, 150, place)
    table = np.sort(x[0])
    assert_same(ow.to_numpy(searchsorted(place(table), place(x), "right")), np.searchsorted(table, x, "right"))


@pytest.mark.parametrize("name", ["opencl", "dask"] if "opencl:0" in ow.devices() else ["dask"])
def test_fused_work_and_gradients(name):
    x, y = (np.random.default_rng(n).integers(-9, 9, (n, 20)).astype(np.float32) for n in (18, 700))
    gradient = ow.grad(lambda x: logcumsumexp(x).sum())
    for function, arguments in (lambda x, y: ordering.nearest(x, y, 4)[1], [x, y]), (gradient, [x]):
        found = ow.to_numpy(function(*map(PLACES[name], arguments)))
        np.testing.assert_allclose(found, function(*arguments), 1e-5)


def test_quantiles_and_the_gradient_of_a_sort_on_dask():
    x = np.random.default_rng(0).standard_normal((40, 9))
    found = ow.quantile(da.from_array(x, 5), np.array([0.3, 0.9]), 0)
    np.testing.assert_allclose(found.compute(), np.quantile(x, [0.3, 0.9], 0))
    gradient = ow.grad(lambda x: sort(x, 0)[:3].sum())
    assert_same(gradient(da.from_array(x, 5)).compute(), gradient(x))


def test_a_small_table_is_looked_up_block_by_block_on_dask():
    table, indices = np.arange(50.0) ** 2, np.random.default_rng(0).integers(-50, 50, (20, 9))
    assert_same(ow.take(da.from_array(table, 7), da.from_array(indices, 5)).compute(), table[indices])


def every_kernel(x):
    return cumsum(x, 0), cumprod(x, 1), sort(x), topk(x, 2)


def test_they_compile_for_cuda(monkeypatch):
    x = np.zeros((20, 3000), np.float16)
    for text in test_gpu.cuda_kernels(monkeypatch, every_kernel, x):
        assert cuda.compiled(text, "sm_80").startswith(b"\x7fELF")
