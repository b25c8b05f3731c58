"""Reductions that leave NaN out, histograms and interpolation as ops, on each kind of array."""

import os

import dask.array as da
import numpy as np
import pytest
import torch

import opwright as ow
from opwright.ir import trees
from opwright.ir.refusals import TraceError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
REDUCTIONS = ["nansum", "nanprod", "nanmean", "nanvar", "nanstd", "nanmax", "nanmin", "nanargmax", "nanargmin"]
RANDOM = np.random.default_rng(0)
X = np.where(RANDOM.random((5, 37)) < 0.2, np.nan, RANDOM.normal(1, 0.3, (5, 37)))
BINS, WEIGHTS, KNOTS = RANDOM.integers(0, 9, 300), RANDOM.normal(size=300), np.sort(RANDOM.normal(size=20))


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction(name):
    ours, theirs = getattr(ow, name), getattr(np, name)
    np.testing.assert_allclose(ours(X[::-1].T, 0, keepdims=True), theirs(X[::-1].T, 0, keepdims=True), 1e-13)
    if "arg" in name:
        with pytest.raises(ValueError, match="are NaN"):
            ours(np.full(3, np.nan))
        return
    np.testing.assert_array_equal(ours(np.full(3, np.nan)), theirs(np.full(3, np.nan)))
    gradient, is_present = ow.grad(ours)(X), ~np.isnan(X)
    assert not gradient[~is_present].any()
    np.testing.assert_allclose(gradient[is_present], ow.grad(getattr(ow, name[3:]))(X[is_present]), 1e-10)


def test_spreads_keep_their_accuracy():
    assert ow.nanstd(np.array([1e30, np.nan, 3e30], np.float32)) == pytest.approx(1e30, 1e-6)
    assert not ow.grad(ow.nanstd)(np.array([2.0, np.nan, 2.0])).any()
    assert np.isnan(ow.nanvar(np.array([1.0, np.nan]), ddof=1))
    assert ow.nanvar(np.array([1e7, np.nan, 1e7 + 1, np.nan], np.float32)) == pytest.approx(0.25, 1e-6)
    assert ow.nanvar(np.append(np.full(1000, 1e10 / 3, np.float32), np.float32("nan"))) == 0


def test_bincount():
    np.testing.assert_array_equal(ow.bincount(BINS), np.bincount(BINS), strict=True)
    np.testing.assert_allclose(ow.bincount(BINS, WEIGHTS, 12), np.bincount(BINS, WEIGHTS, 12), 1e-13)
    np.testing.assert_array_equal(ow.bincount(BINS, length=4), np.bincount(BINS)[:4])
    np.testing.assert_array_equal(ow.bincount(BINS[:0], minlength=2), [0, 0])
    np.testing.assert_array_equal(ow.grad(lambda w: ow.bincount(BINS, w, length=9) @ np.arange(9))(WEIGHTS), BINS)
    rows = ow.vmap(lambda i: ow.bincount(i, length=9))(BINS.reshape(3, 100))
    np.testing.assert_array_equal(rows, [np.bincount(row, minlength=9) for row in BINS.reshape(3, 100)])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ow.bincount(np.array([1, -2])), ValueError, r"x\[1\] is -2"),
        (lambda: ow.bincount(WEIGHTS), TypeError, "must hold integers"),
        (lambda: ow.bincount(BINS, WEIGHTS[1:]), ValueError, "weights"),
        (lambda: ow.op(lambda i: ow.bincount(i))(BINS), TraceError, "pass minlength"),
        (lambda: ow.op(lambda i: np.bincount(i, minlength=3))(BINS), TypeError, "greater minlength"),
        (lambda: ow.histogram(X), ValueError, "not finite"),
        (lambda: ow.histogram(WEIGHTS, 0), ValueError, "at least one bin"),
        (lambda: ow.histogram(WEIGHTS, "auto"), TypeError, "number of bins"),
        (lambda: ow.histogram(WEIGHTS, [1, 0]), ValueError, "must not decrease"),
        (lambda: ow.histogram(WEIGHTS, 9, (1, 1 + 1e-15)), ValueError, "too narrow"),
        (lambda: ow.interp(X, KNOTS, KNOTS[1:]), ValueError, "one length"),
        (lambda: ow.interp(X * 1j, KNOTS, KNOTS), TypeError, "complex"),
    ],
)
def test_mistakes(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elements_at_and_beside_the_edges_fall_where_numpy_puts_them(dtype):
    for low, high in np.sort(np.random.default_rng(1).normal(0, 9, (20, 2))).tolist():
        edges = np.linspace(low, high, 98, dtype=dtype)
        x = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)])
        for arguments in ((97, (low, high)), (97,), (edges,), (edges[:20],)):
            for ours, theirs in zip(ow.histogram(x, *arguments), np.histogram(x, *arguments), strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)


def test_interp_at_repeated_points_and_infinities():
    x, xp = np.array([np.nan, -np.inf, np.inf, *np.arange(-1, 6, 0.5)]), np.array([0.0, 1, 1, 2, 3, 4, 4])
    for fp in ([0.0, 1, 5, 2, 3, 1, 7], [np.inf, 1, 0, np.inf, np.inf, -np.inf, 2], [1, np.nan, 2, 3, 4, 5, np.inf]):
        np.testing.assert_array_equal(ow.interp(x, xp, np.array(fp)), np.interp(x, xp, fp))
    slopes = ow.grad(lambda x: ow.interp(x, [0.0, 1, 3], [0.0, 2, 3]).sum())(np.array([-1, 0, 0.5, 1, 3, 4]))
    np.testing.assert_array_equal(slopes, [0, 2, 2, 0.5, 0.5, 0])


def summary(xp, x, bins, weights, knots=None):
    spreads = xp.nanstd(x, 1), xp.nanmax(x, 0), xp.nanargmin(x)
    line = () if knots is None else xp.interp(weights, knots, knots**2)
    return spreads, xp.bincount(bins, weights, 9), xp.histogram(weights, 7), line


@pytest.mark.parametrize("place", ["torch", "dask", "opencl"] if os.environ.get("OPWRIGHT_TEST_FULL") else ["dask"])
def test_other_arrays(place):
    if place == "opencl" and "opencl:0" not in ow.devices():
        pytest.skip("no OpenCL device")
    move = {"torch": torch.tensor, "dask": lambda x: da.from_array(x, 150), "opencl": lambda x: ow.to_device(x, place)}
    given = (X, BINS, WEIGHTS) if place == "dask" else (X, BINS, WEIGHTS, KNOTS)  # Dask has no gathers.
    arrays = list(map(move[place], given))
    found, expected = summary(ow, *arrays), summary(np, *given)
    for ours, theirs in zip(trees.flatten(found)[0], trees.flatten(expected)[0], strict=True):
        assert type(ours) is type(arrays[0])
        np.testing.assert_allclose(ow.to_numpy(ours), theirs, 1e-12)
