"""Random programs and their gradients. OPWRIGHT_TEST_FULL=1 runs many more of them."""

import ctypes
import os

import numpy as np
import pytest
from programs import random_program

import opwright as ow

# PoCL takes up to a minute to compile one program, so the usual seeds are quick ones.
IS_FULL = bool(os.environ.get("OPWRIGHT_TEST_FULL"))
OPENCL_SEEDS = range(100) if IS_FULL else (20, 21, 34, 57)


@pytest.mark.parametrize("seed", range(200 if IS_FULL else 17))
@pytest.mark.sampled(4)
def test_fused_values_and_gradients_agree_with_numpy(seed):
    program, arguments = random_program(seed)
    expected = program(*arguments)
    results, pullback = ow.vjp(program, *arguments)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-10, atol=1e-10, strict=False)
        assert result.shape == wanted.shape

    random = np.random.default_rng(seed)
    cotangents = tuple(random.standard_normal(wanted.shape) for wanted in expected)
    tangents = [random.standard_normal(argument.shape) for argument in arguments]

    def along(step):
        moved = program(*[a + step * t for a, t in zip(arguments, tangents, strict=True)])
        return sum(np.vdot(c, y) for c, y in zip(cotangents, moved, strict=True))

    slope = (along(1e-7) - along(-1e-7)) / 2e-7
    backward = sum(np.vdot(g, t) for g, t in zip(pullback(cotangents), tangents, strict=True))
    assert backward == pytest.approx(slope, rel=1e-4, abs=1e-4)

    def loss(*given):
        return sum((c * y).sum() for c, y in zip(cotangents, program(*given), strict=True))

    if seed % 2:
        other = ow.jvp(loss, arguments, tangents)[1]
    else:
        other = sum(np.vdot(g, t) for g, t in zip(ow.grad(loss, (0, 1, 2))(*arguments), tangents, strict=True))
    assert other == pytest.approx(backward, rel=1e-8, abs=1e-8)


def on_opencl(array):
    """With the same strides, if a GPU can read them."""
    import pyopencl.array

    if not (array.flags.aligned and array.dtype.isnative):
        return ow.to_device(array.astype(np.float64), "opencl")
    low, high = np.lib.array_utils.byte_bounds(array)
    memory = ow.to_device(np.frombuffer(ctypes.string_at(low, high - low)), "opencl")
    place = {"strides": array.strides, "data": memory.base_data, "offset": array.ctypes.data - low}
    return pyopencl.array.Array(memory.queue, array.shape, array.dtype, **place)


@pytest.mark.skipif("opencl:0" not in ow.devices(), reason="there is no OpenCL device")
@pytest.mark.parametrize("seed", OPENCL_SEEDS)
@pytest.mark.sampled(2)
def test_opencl_agrees_with_numpy_and_with_the_gradients_of_the_cpu(seed):
    program, arguments = random_program(seed)
    expected, random = program(*arguments), np.random.default_rng(seed)
    cotangents = tuple(random.standard_normal(wanted.shape) for wanted in expected)
    expected += ow.vjp(program, *arguments)[1](cotangents)

    results, pullback = ow.vjp(program, *map(on_opencl, arguments))
    results += pullback(tuple(map(on_opencl, cotangents)))
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape
        np.testing.assert_allclose(ow.to_numpy(result), wanted, rtol=1e-9, atol=1e-9)
