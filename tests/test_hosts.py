"""Paddle and JAX arrays."""

import os
import subprocess
import sys

import jax
import numpy as np
import paddle
import pytest
import scipy.special

import opwright as ow
from opwright.interop import paddle as paddle_hosts

X = np.random.default_rng(0).standard_normal((6, 20)).astype(np.float32)


def test_paddle_tensors_go_in_and_out():
    x = paddle.to_tensor(X)
    for view, values in [(x, X), (x.T, X.T), (x[1:, ::3], X[1:, ::3]), (x[0, 0], X[0, 0]), (x[:0], X[:0])]:
        y = ow.exp(view)
        assert isinstance(y, paddle.Tensor)
        np.testing.assert_array_equal(y.numpy(), ow.exp(values))
        np.testing.assert_allclose((y + 1).numpy(), np.exp(values) + 1, rtol=1e-6)
    assert ow.exp(x.astype("bfloat16")).dtype == paddle.bfloat16
    assert ow.exp(paddle.arange(3)).dtype == paddle.float32
    assert ow.exp(x, out=x) is x
    np.testing.assert_array_equal(x.numpy(), ow.exp(X))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_importing_paddle_does_not_take_our_threads():
    environment = {name: value for name, value in os.environ.items() if not name.endswith("NUM_THREADS")}
    program = "import paddle, opwright; print(opwright.get_num_threads())"
    assert int(subprocess.check_output([sys.executable, "-c", program], env=environment)) == len(
        os.sched_getaffinity(0)
    )


def test_paddle_backward():
    x, index = paddle.to_tensor(X, stop_gradient=False), paddle.to_tensor([0, 3, 3])
    total, count = ow.op(lambda x, index, scale: (ow.logsumexp(x[index] * scale), (x > 0).sum()))(x, index, 0.5)
    (total * 2).backward()
    expected = np.zeros_like(X)
    np.add.at(expected, [0, 3, 3], scipy.special.softmax(X[[0, 3, 3]] * 0.5))
    np.testing.assert_allclose(x.grad.numpy(), expected, rtol=1e-5)
    assert count.stop_gradient
    with paddle.no_grad():
        assert ow.exp(x).stop_gradient


def test_paddle_catches_a_changed_input():
    x = paddle.to_tensor(X, stop_gradient=False) * 1
    y = ow.sin(x)
    with paddle.no_grad():
        ow.exp(x, out=x)
    with pytest.raises((RuntimeError, OSError), match="changed in place"):
        y.sum().backward()


def test_paddle_stands_in_for_an_xpu(monkeypatch):
    chip = paddle_hosts.VendorPaddle(paddle.CPUPlace(), "xpu")
    monkeypatch.setattr(paddle_hosts, "host_of", lambda thing: chip)
    ow.empty_cache()
    try:
        pattern = (
            r"^(sin|sin_grad|relu|sigmoid|multiply|sum|logs|softmax|max|gather|scatter_nd|bad|pair|mess).* float32"
        )
        assert len(ow.testing.check_backend(chip, pattern)) > 40
    finally:
        ow.empty_cache()


def test_jax_arrays_go_in_and_out():
    x = jax.numpy.asarray(X)
    for _ in range(2):
        y = ow.add(ow.logsumexp(x.T, 0, keepdims=True).T, X)
        assert isinstance(y, jax.Array)
        np.testing.assert_allclose(y, scipy.special.logsumexp(X, 1, keepdims=True) + X, rtol=1e-5, atol=1e-6)
    assert ow.exp(x.astype("bfloat16")).dtype == "bfloat16"
    np.testing.assert_array_equal(ow.grad(lambda x: ow.exp(x).sum())(x), ow.exp(X))


def test_jax_refusals_say_why():
    x = jax.numpy.asarray(X)
    with pytest.raises(TypeError, match="cannot be written"):
        ow.exp(x, out=x)


def test_paddle_splits_by_sizes():
    parts = ow.op(lambda x: x.split([2, -1, 3], 1))(paddle.to_tensor(X))
    assert [part.numpy().tolist() for part in parts] == [part.tolist() for part in np.split(X, [2, 17], 1)]


def test_a_traced_paddle_tensor_has_paddles_type():
    halved = ow.op(lambda x: x / x.itemsize if x.dtype == paddle.float32 else x)
    np.testing.assert_array_equal(halved(paddle.to_tensor(X)).numpy(), X / 4)


def test_complex64_on_jax_needs_no_64_bit_types():
    with jax.enable_x64(False):
        z = jax.numpy.asarray(np.array([1 + 2j, 3], np.complex64))
        by_array, by_number = ow.vjp(ow.multiply, z, 2.0)[1](z)
    np.testing.assert_array_equal(by_array, 2 * np.asarray(z))
    assert (by_number.dtype, by_number) == (np.float32, 14)
