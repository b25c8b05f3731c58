"""Factorisations and Fourier transforms in an op: values, derivatives against differences, batches and errors."""

import os
import zlib

import dask.array as da
import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import torch
from numpy import linalg

import opwright as ow
from opwright.ir.refusals import TraceError

IS_FULL = bool(os.environ.get("OPWRIGHT_TEST_FULL"))


def adjoint(a):
    return a.conj().mT


def definite(a):
    return a @ adjoint(a) + np.eye(a.shape[-2])


def polar(a, library=linalg):
    """These functions of the factors do not depend on the signs and the phases that LAPACK chooses."""
    u, s, vh = library.svd(a, full_matrices=False)
    return (u * np.sqrt(s)[..., None, :]) @ vh


def of_spectrum(w, v, inverse):
    return (v * np.sin(w)[..., None, :]) @ inverse(v)


def complement(basis):
    return basis[:, 3:] @ adjoint(basis[:, 3:])


SQUARE, TALL, WIDE = (4, 4), (5, 3), (2, 4)
FUNCTIONS = {
    "solve": (SQUARE, lambda a: linalg.solve(a, np.stack([a[:, :2] ** 2, a[:, 2:]]))),
    "solve for a vector": (SQUARE, lambda a: linalg.solve(a, a[0])),
    "inv": (SQUARE, linalg.inv),
    "det": (SQUARE, linalg.det),
    "slogdet": (SQUARE, lambda a: sum(linalg.slogdet(a))),
    "cholesky": (SQUARE, lambda a: linalg.cholesky(definite(a) + np.triu(a, 1))),
    "upper cholesky": (SQUARE, lambda a: linalg.cholesky(definite(a), upper=True)),
    "eigh": (SQUARE, lambda a: of_spectrum(*linalg.eigh(a), adjoint)),
    "eigvalsh": (SQUARE, lambda a: linalg.eigvalsh(a, "U")),
    "eig": (
        SQUARE,
        lambda a: of_spectrum(*linalg.eig(a + 0.5j), linalg.inv) + (abs(linalg.eig(a + 0.5j)[1]) ** 3).sum(),
    ),
    "tall svd": (TALL, polar),
    "wide svd": (WIDE, polar),
    "full svd": (TALL, lambda a: complement(linalg.svd(a).U)),
    "svdvals": (WIDE, linalg.svdvals),
    "tall qr": (TALL, lambda a: np.concatenate(linalg.qr(a))),
    "wide qr": (WIDE, lambda a: np.concatenate(linalg.qr(a), 1)),
    "complete qr": (TALL, lambda a: complement(linalg.qr(a, "complete").Q) @ linalg.qr(a, "complete").R),
    "tall pinv": (TALL, linalg.pinv),
    "pinv of low rank": (WIDE, lambda a: linalg.pinv(np.outer(a[0, :3], a[1]), 1e-9)),
    "lstsq": (TALL, lambda a: sum(y.sum() for y in linalg.lstsq(a[:, :2], a[:, 2]))),
    "matrix_power": (SQUARE, lambda a: linalg.matrix_power(a + 3 * np.eye(4), -3)),
    "solve_triangular": (SQUARE, lambda a: scipy.linalg.solve_triangular(a + 3 * np.eye(4), a[0], "C", lower=True)),
    "cho_solve": (SQUARE, lambda a: scipy.linalg.cho_solve(scipy.linalg.cho_factor(definite(a)), a)),
    "SciPy's svd": (TALL, lambda a: polar(a, scipy.linalg)),
    "expm": (SQUARE, scipy.linalg.expm),
    "fft": (TALL, lambda a: np.fft.ifft(np.fft.fft2(a, (4, 4), norm="ortho") ** 2, axis=0)),
    "rfft": (TALL, lambda a: np.fft.irfft(np.fft.rfft(a.real, 4) * a, 5) + np.fft.hfft(a)[:, :1]),
    "rfftn": (TALL, lambda a: scipy.fft.irfftn(scipy.fft.rfftn(a.real, axes=(1, 0)) * a[:3], norm="forward")),
}
CASES = [(name, dtype) for name in FUNCTIONS for dtype in (float, complex)]
QUICK = ["solve", "det", "slogdet", "cholesky", "eigh", "wide svd", "wide qr", "rfft"]


def noise(random, shape, dtype):
    return random.normal(size=shape) + (1j * random.normal(size=shape) if dtype is complex else 0)


def problem(name, dtype):
    (shape, function), random = FUNCTIONS[name], np.random.default_rng(zlib.crc32(name.encode()))
    a, direction = noise(random, shape, dtype), noise(random, shape, dtype)
    weights = noise(random, np.shape(function(a)), complex)
    return function, (lambda a: (function(a) * weights).real.sum()), a, direction


def difference(function, a, direction, step=1e-4):
    near, far = (function(a + h * direction) - function(a - h * direction) for h in (step, 2 * step))
    return (8 * near - far) / (12 * step)


def assert_close(found, expected, tolerance=1e-7):
    np.testing.assert_allclose(found, expected, 0, tolerance * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize(("name", "dtype"), CASES if IS_FULL else [(name, float) for name in QUICK])
@pytest.mark.sampled(2)
def test_both_directions(name, dtype):
    function, loss, a, direction = problem(name, dtype)
    value, tangent = ow.jvp(function, (a,), (direction,))
    assert_close(value, function(a), 1e-12)
    assert_close(tangent, difference(function, a, direction))
    assert_close(np.vdot(ow.grad(loss)(a), direction).real, difference(loss, a, direction))


@pytest.mark.parametrize(("name", "dtype"), CASES if IS_FULL else [("solve for a vector", complex)])
def test_second_derivatives_and_batches(name, dtype):
    function, loss, a, direction = problem(name, dtype)
    gradient, batch = ow.grad(loss), np.stack([a, direction])
    expected = difference(gradient, a, direction)
    assert_close(ow.jvp(gradient, (a,), (direction,))[1], expected, 1e-6)
    assert_close(ow.grad(lambda a: (gradient(a) * direction.conj()).real.sum())(a), expected, 1e-6)
    assert_close(ow.vmap(function)(batch), [function(each) for each in batch], 1e-10)
    assert_close(ow.vmap(gradient)(batch), [gradient(each) for each in batch], 1e-10)


def calls(function, *arguments):
    return [line.split("call ")[1] for line in ow.explain(function, *arguments).splitlines() if "call " in line]


def test_a_factorisation_runs_once_and_takes_a_whole_batch():
    a = definite(np.random.default_rng(0).normal(size=(5, 3, 3)))
    assert calls(ow.grad(lambda a: of_spectrum(*linalg.eigh(a), adjoint).sum()), a) == ["numpy's eigh"]
    assert calls(ow.vmap(linalg.cholesky), a) == ["numpy's cholesky"]
    assert calls(lambda a: torch.linalg.inv(a), torch.tensor(a)) == ["torch's inv"]


def test_examples_that_share_a_matrix_share_its_factorisation(monkeypatch):
    from opwright.interop import numpy_routines

    shapes, a, b = [], np.diag([1.0, 2.0, 4.0]), np.arange(30.0).reshape(5, 3, 2)
    monkeypatch.setitem(numpy_routines.ROUTINES, "solve", lambda a, b: shapes.append(b.shape) or linalg.solve(a, b))
    assert_close(ow.vmap(linalg.solve, (None, 0))(a, b), linalg.solve(a, b))
    assert shapes == [(3, 10)]


def test_a_large_triangle_is_solved_by_halves():
    a = definite(np.random.default_rng(0).normal(size=(131, 131)))
    gradient = ow.grad(lambda a: 2 * np.log(np.diag(linalg.cholesky((a + a.T) / 2))).sum())(a)
    assert_close(gradient, linalg.inv(a), 1e-12)


def test_singular_matrices():
    a = np.array([[[1.0, 2.0], [2.0, 4.0]], [[1.0, 2.0], [3.0, 4.0]]])
    assert_close(ow.grad(lambda a: linalg.det(a).sum())(a), [[[4, -2], [-2, 1]], [[4, -3], [-2, 1]]], 1e-14)
    slopes = ow.grad(lambda a: linalg.slogdet(a)[1].sum())(a)
    assert np.isnan(slopes[0]).all()
    assert_close(slopes[1], linalg.inv(a[1]).T)
    assert_close(ow.grad(lambda a: (linalg.eigvalsh(a) ** 2).sum())(np.eye(3)), 2 * np.eye(3))
    assert_close(ow.op(lambda a: linalg.lstsq(a, a[:, 0])[0])(np.ones((3, 2))), [0.5, 0.5])
    with pytest.raises(TypeError, match="residuals would be empty"):
        ow.op(lambda a: linalg.lstsq(a, a[:, 0])[1])(np.ones((3, 2)))


def test_the_librarys_errors():
    @ow.op
    def validated(a):
        linalg.cholesky(a)
        return a + 1

    def with_jitter(a):
        try:
            return linalg.cholesky(a)
        except np.linalg.LinAlgError:
            return linalg.cholesky(a + np.eye(2))

    assert_close(validated(np.eye(2)), np.eye(2) + 1)
    with pytest.raises(linalg.LinAlgError, match="not positive definite"):
        validated(-np.eye(2))
    with pytest.raises(torch.linalg.LinAlgError):
        ow.op(lambda a: torch.linalg.inv(a))(torch.zeros(2, 2))
    with pytest.raises(ValueError, match="infs or NaNs"):
        ow.op(lambda a: scipy.linalg.cholesky(a))(np.full((2, 2), np.nan))
    with pytest.raises(TraceError, match="Catching LinAlgError"):
        ow.op(with_jitter)(np.eye(2))


def test_new_sizes_share_a_plan(traces):
    def smoothed(a):
        return np.fft.irfft(np.fft.rfft(linalg.lstsq(a + 50 * np.eye(len(a)), a[0])[0]) / 2, len(a))

    fused, random = ow.op(smoothed), np.random.default_rng(0)
    for n in (20, 22, 24, 26):
        a = random.normal(size=(n, n))
        assert_close(fused(a), smoothed(a), 1e-12)
        if n == 22:
            traces.clear()
    assert not traces


def test_in_a_loop():
    def filtered(p, ys):
        for y in ys:
            p = linalg.inv(linalg.inv(p) + np.outer(y, y)) + np.eye(2) / 8
        return linalg.slogdet(p)[1]

    ys = np.random.default_rng(0).normal(size=(40, 2))
    value, gradient = ow.value_and_grad(filtered, 1)(np.eye(2), ys)
    assert_close(value, filtered(np.eye(2), ys), 1e-12)
    assert_close(gradient.sum(), difference(lambda ys: filtered(np.eye(2), ys), ys, 1))


@pytest.mark.filterwarnings("ignore::opwright.interop.foreign.FallbackWarning")
@pytest.mark.parametrize("place", ["dask", "opencl", "strided"])
def test_other_arrays(place):
    def function(a):
        return linalg.solve(linalg.cholesky(a @ a.T), np.fft.fft(a).real) * linalg.det(a)

    if place == "opencl" and "opencl:0" not in ow.devices():
        pytest.skip("no OpenCL device")
    a = np.random.default_rng(0).normal(size=(8, 8))[::-2, ::2]
    x = da.from_array(a, 2) if place == "dask" else ow.to_device(a, place) if place == "opencl" else a
    found = ow.op(function)(x)
    assert type(found) is type(x)
    assert_close(ow.to_numpy(found), function(a), 1e-12)


def in_pytorch(a):
    factor = torch.linalg.cholesky(a @ a.mH + torch.eye(3))
    w, v = torch.linalg.eigh(a + a.mH)
    u, s, vh = torch.linalg.svd(a[:2], full_matrices=False)
    total = torch.cholesky_solve(a, factor) + (v * w.sin()) @ v.mH + torch.linalg.qr(a).Q * torch.linalg.det(a)
    return total[:2] + (u * s.sqrt()) @ vh + torch.fft.irfft(torch.fft.fft(a[0]), 3) + torch.linalg.lstsq(a, a[0])[0]


@pytest.mark.skipif(not IS_FULL, reason="it is slow to compile, and PyTorch's own samples cover the first order")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_pytorchs_autograd_to_second_order(dtype):
    a = torch.randn(3, 3, dtype=dtype, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def derivatives(function):
        (first,) = torch.autograd.grad(function(a).abs().square().sum(), a, create_graph=True)
        return first, *torch.autograd.grad(first.abs().square().sum(), a)

    torch.testing.assert_close(derivatives(ow.op(in_pytorch)), derivatives(in_pytorch))
