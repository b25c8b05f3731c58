"""check_op passes right ops, and catches planted faults."""

import numpy as np
import pytest
import scipy.special

import opwright as ow
from opwright.dispatch import overrides

X = np.random.default_rng(0).standard_normal((9, 20)).astype(np.float32)


def test_right_ops_pass():
    ow.testing.check_op(ow.logsumexp, X, axis=1, reference=scipy.special.logsumexp)
    ow.testing.check_op(ow.op(lambda x, gain: {"y": np.tanh(x) * gain, "n": x > 0}), X, X[0].astype(np.float16))


def test_a_wrong_value_is_caught():
    with pytest.raises(AssertionError, match=r"its value: at \[0, 0\]"):
        ow.testing.check_op(ow.op(lambda x: np.exp(x) * 1.0001), X, reference=np.exp)


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_wrong_gradient_is_caught(factor):
    cube = ow.op(lambda x: x**3)
    cube.vjp(lambda primals, result, cotangent: 3 * factor * primals[0] ** 2 * cotangent)
    with pytest.raises(AssertionError, match="finite differences give"):
        ow.testing.check_op(cube, X)


def test_a_kernel_that_ignores_strides_is_caught(monkeypatch):
    monkeypatch.setattr(overrides, "kernels", {})
    double = ow.op(lambda x: x + x)
    ow.register_kernel(double)(lambda x: 2 * x.ravel("K").reshape(x.shape))
    with pytest.raises(AssertionError, match="on transposed arrays"):
        ow.testing.check_op(double, X)


def test_an_op_that_forgets_to_accumulate_is_caught():
    def forgetful(x, out=None, accumulate=False):
        return ow.exp(x, out=out)

    with pytest.raises(AssertionError, match="with accumulate=True"):
        ow.testing.check_op(forgetful, X, reference=np.exp)
