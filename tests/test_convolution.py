"""Convolutions, against PyTorch in float64."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opwright as ow

CASES = 400 if os.environ.get("OPWRIGHT_TEST_FULL") else 5


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def reference(function, x, w, *bias, **options):
    return getattr(F, function.__name__ + f"{w.ndim - 2}d")(x, w, *bias, **options)


def drawn(rng, function):
    dims, groups = rng.choice([1, 2, 3], p=[0.4, 0.5, 0.1]), int(rng.choice([1, 1, 2, 3]))
    taps, stride, dilation = (rng.integers(1, most, dims) for most in (6 - dims, 5 - dims // 2, 3))
    padding, reach = rng.integers(0, 3, dims), (taps - 1) * dilation + 1
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    channels, filters = rng.integers(1, 4, 2)
    if function is ow.conv:
        sizes, sides = np.maximum(reach - 2 * padding, 1) + rng.integers(0, 7, dims), (groups * filters, channels)
    else:
        sizes, sides = 2 * padding // stride + rng.integers(1, 5, dims) + (padding > 0), (groups * channels, filters)
        options["output_padding"] = rng.integers(0, np.maximum(stride, dilation))
    x, w = rng.normal(size=(rng.integers(1, 3), groups * channels, *sizes)), rng.normal(size=(*sides, *taps))
    options = {name: tuple(values.tolist()) for name, values in options.items()} | {"groups": groups}
    return [channels_last(x) if rng.random() < 0.5 else x, w, rng.normal(size=groups * filters)], options


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.parametrize("function", [ow.conv, ow.conv_transpose])
def test_values_and_gradients(function, seed):
    rng = np.random.default_rng(seed)
    arrays, options = drawn(rng, function)
    tensors = [torch.tensor(np.ascontiguousarray(a), requires_grad=True) for a in arrays]
    expected = reference(function, *tensors, **options)
    result, pullback = ow.vjp(lambda *given: function(*given, **options), *arrays)
    np.testing.assert_allclose(result, expected.detach(), 1e-12, 1e-12)
    cotangent = rng.normal(size=result.shape)
    for ours, theirs in zip(
        pullback(cotangent), torch.autograd.grad(expected, tensors, torch.tensor(cotangent)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, 1e-12, 1e-12)
