"""Convolutions, pools, windows and borders, against PyTorch in float64 and NumPy.

OPWRIGHT_TEST_FULL=1 draws many more cases.
"""

import functools
import os
import warnings

import array_api_strict
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from plans import floats, plan_of

import opwright as ow
from opwright.dispatch.entry import forget_plans
from opwright.interop.foreign import FallbackWarning

SEEDS = range(300 if os.environ.get("OPWRIGHT_TEST_FULL") else 3)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def in_torch(function, dims):
    return getattr(F, f"{function.__name__}{dims}d")


def tensors_of(arrays):
    return [torch.tensor(np.ascontiguousarray(a), requires_grad=True) for a in arrays]


def assert_like_torch(ours, theirs, *arrays):
    """The result and the gradients."""
    expected = theirs(*(tensors := tensors_of(arrays)))
    result, pullback = ow.vjp(ours, *arrays)
    assert result.shape == expected.shape
    assert_allclose(result, expected.detach(), 1e-12, 1e-12)
    cotangent = normal(*result.shape)
    gradients = torch.autograd.grad(expected, tensors, torch.tensor(cotangent))
    for found, wanted in zip(pullback(cotangent), gradients, strict=True):
        assert_allclose(found, wanted, 1e-12, 1e-12)


def as_tuples(options):
    return {name: tuple(values.tolist()) for name, values in options.items()}


def drawn_convolution(rng, function):
    dims, groups = rng.choice([1, 2, 3], p=[0.4, 0.5, 0.1]), int(rng.choice([1, 1, 2, 3]))
    taps, stride, dilation = (rng.integers(1, most, dims) for most in (9 - 2 * dims, 6 - dims, 3))
    padding, reach = rng.integers(0, 3, dims), (taps - 1) * dilation + 1
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    channels, filters = rng.choice([1, 1, 2, 3, 9, 18], 2)
    if function is ow.conv:
        sizes = np.maximum(reach - 2 * padding, 1) + rng.integers(0, 21 // dims, dims)
        sides = groups * filters, channels
    else:
        sizes, sides = 2 * padding // stride + rng.integers(1, 5, dims) + (padding > 0), (groups * channels, filters)
        options["output_padding"] = rng.integers(0, np.maximum(stride, dilation))
    x, w = rng.normal(size=(rng.integers(1, 3), groups * channels, *sizes)), rng.normal(size=(*sides, *taps))
    arrays = channels_last(x) if rng.random() < 0.5 else x, w, rng.normal(size=groups * filters)
    return arrays, as_tuples(options) | {"groups": groups}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("function", [ow.conv, ow.conv_transpose])
def test_a_random_convolution(function, seed):
    arrays, options = drawn_convolution(np.random.default_rng(seed), function)
    theirs = in_torch(function, arrays[1].ndim - 2)
    assert_like_torch(functools.partial(function, **options), functools.partial(theirs, **options), *arrays)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("function", [ow.max_pool, ow.avg_pool])
def test_a_random_pool(function, seed):
    """The elements of a max pool have many ties, and some are NaN or -inf."""
    rng = np.random.default_rng(seed)
    dims = rng.choice([1, 2, 3], p=[0.3, 0.6, 0.1])
    taps = rng.integers(1, 9 - 2 * dims + (dims > 1), dims)
    options = {
        "kernel_size": taps,
        "stride": rng.integers(1, 6 - dims, dims),
        "padding": rng.integers(0, taps // 2 + 1),
    }
    x = rng.normal(size=(2, rng.choice([1, 3, 18]), *2 * taps + rng.integers(0, 21 // dims, dims)))
    if function is ow.max_pool:
        x = rng.choice([-np.inf, np.nan, 0, 1, 2], x.shape, p=[0.5, 0.1, 0.2, 0.1, 0.1]) if seed % 3 else x
        own = {"dilation": int(rng.integers(1, 3))}
    else:
        own = {"count_include_pad": bool(rng.integers(2))}
    options = as_tuples(options) | own | {"ceil_mode": bool(rng.integers(2))}
    ours, theirs = (functools.partial(each, **options) for each in (function, in_torch(function, dims)))
    assert_like_torch(ours, theirs, channels_last(x) if rng.random() < 0.5 else x)


@pytest.mark.parametrize(("taps", "stride", "padding"), [(4, 4, 0), (20, 8, 3), (2, 5, 0)])
def test_a_long_stride_takes_few_products(taps, stride, padding):
    options = {"stride": stride, "padding": padding}
    ours, theirs = functools.partial(ow.conv, **options), functools.partial(F.conv1d, **options)
    assert_like_torch(ours, theirs, normal(2, 3, 45), normal(4, 3, taps))
    plan = plan_of(functools.partial(ow.conv_transpose, **options), floats(2, 64, 100), floats(64, 32, taps))
    assert 1 <= [loop.kind for loop in plan.loops].count("contract") <= 3


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_named_and_uneven_padding_without_a_batch():
    x, w = normal(3, 9, 8), normal(2, 3, 4, 2)
    for padding in "same", "valid":
        expected = F.conv2d(torch.tensor(x), torch.tensor(w), padding=padding, dilation=(1, 3))
        assert_allclose(ow.conv(x, w, padding=padding, dilation=(1, 3)), expected, 1e-12)
    assert_allclose(ow.conv(x, w, padding=[(1, 2), 0]), ow.conv(np.pad(x, [(0, 0), (1, 2), (0, 0)]), w), 1e-12)


def network(m, x, w):
    if m is ow:
        y = ow.avg_pool(ow.max_pool(ow.sin(ow.conv(x, w, stride=2, padding=1)), 2, 1), 2, 1, 1)
        return ow.sum(ow.sin(ow.conv_transpose(y, w, stride=2)))
    y = F.avg_pool1d(F.max_pool1d(F.conv1d(x, w, stride=2, padding=1).sin(), 2, 1), 2, 1, 1)
    return F.conv_transpose1d(y, w, stride=2).sin().sum()


def test_second_derivatives_in_both_modes():
    arrays, directions = (normal(2, 2, 9), normal(3, 2, 3)), (normal(2, 2, 9, seed=1), normal(3, 2, 3, seed=1))
    tensors = tensors_of(arrays)
    first = torch.autograd.grad(network(torch, *tensors), tensors, create_graph=True)
    expected = torch.autograd.grad(first, tensors, list(map(torch.tensor, directions)))
    gradients = ow.grad(functools.partial(network, ow), (0, 1))
    for found in ow.jvp(gradients, arrays, directions)[1], ow.vjp(gradients, *arrays)[1](directions):
        for ours, theirs in zip(found, expected, strict=True):
            assert_allclose(ours, theirs, 1e-10, 1e-12)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)])
def test_gradients_of_each_example(in_axes):
    x, w = normal(2, 2, 2, 9), normal(2, 3, 2, 3)
    found = ow.vmap(ow.grad(functools.partial(network, ow), 1), in_axes)(
        *[a if i == 0 else a[0] for a, i in zip((x, w), in_axes, strict=True)]
    )
    for example in range(2):
        tensors = tensors_of([a[example if i == 0 else 0] for a, i in zip((x, w), in_axes, strict=True)])
        assert_allclose(found[example], torch.autograd.grad(network(torch, *tensors), tensors)[1], 1e-10)


@pytest.mark.parametrize("function", [ow.conv, ow.conv_transpose])
def test_what_a_where_leaves_out_adds_exactly_zero(function):
    x, w = normal(2, 2, 12), normal(2, 2, 3)
    x[0, 1, 5] = np.nan
    kept = ~np.isnan(function(x, w))
    gradients = ow.grad(lambda x, w, kept: ow.sum(ow.where(kept, function(x, w), 0)), (0, 1))
    tensors = tensors_of([np.nan_to_num(x), w])
    expected = torch.autograd.grad((in_torch(function, 1)(*tensors) * torch.tensor(kept)).sum(), tensors)
    for found, wanted in zip(gradients(x, w, kept), expected, strict=True):
        assert_allclose(found, wanted, 1e-12, 1e-12)


def test_an_infinite_weight_over_padding_gives_nan():
    assert_array_equal(ow.conv(np.ones((1, 1, 3)), [[[np.inf, 1, 1]]], padding=1), [[[np.nan, np.inf, np.inf]]])
    found = ow.conv_transpose(np.ones((1, 1, 2)), [[[np.inf, 1]]], stride=2)
    assert_array_equal(found, [[[np.inf, 1, np.inf, 1]]])  # the gaps of a stride are never multiplied


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, ml_dtypes.bfloat16, np.complex64])
def test_types(dtype):
    x, w = ((abs(normal(*shape)) * 9).round().astype(dtype) for shape in ((2, 3, 8), (2, 3, 3)))
    if dtype is np.complex64:
        x, w = x + 1j * x[::-1], w - 1j * w[::-1]
    wide = np.complex128 if dtype is np.complex64 else np.int64
    expected = np.einsum("ncwt,fct->nfw", sliding_window_view(x.astype(wide), 3, -1), w.astype(wide))
    assert_array_equal(ow.conv(x, w), expected.astype(dtype), strict=True)
    windows = sliding_window_view(x, 2, -1)[..., ::2, :]
    assert_array_equal(ow.avg_pool(x, 2), ow.mean(windows, -1), strict=True)
    if dtype is not np.complex64:
        assert_array_equal(ow.max_pool(x, 2, padding=1)[..., 1:-1], ow.max_pool(x[..., 1:-1], 2), strict=True)
        assert_array_equal(ow.max_pool(x, 2), windows.max(-1), strict=True)


def test_strided_operands_and_out():
    x, w, memory = normal(4, 6, 20)[::-2, ::2, ::-1], np.broadcast_to(normal(3, 1), (2, 3, 4)), np.ones((2, 2, 34))
    expected = F.conv1d(torch.tensor(x.copy()), torch.tensor(w.copy())).numpy()
    ow.conv(x, w, out=memory[..., ::2], accumulate=True)
    assert_allclose(memory[..., ::2], expected + 1, 1e-12)
    assert (memory[..., 1::2] == 1).all()
    x = normal(2, 3, 40)
    expected = ow.max_pool(x, 3, 1, 1)
    assert_array_equal(ow.max_pool(x, 3, 1, 1, out=x), expected)


@pytest.mark.parametrize(("count", "inputs", "outputs"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_empty_arrays(count, inputs, outputs):
    x, w = normal(count, inputs, 7, 7), normal(outputs, inputs, 3, 3)
    y, pullback = ow.vjp(lambda x, w: ow.avg_pool(ow.max_pool(ow.conv(x, w, stride=2), 2, 1), 2), x, w)
    for found, shape in zip((y, *pullback(np.ones_like(y))), ((count, outputs, 1, 1), x.shape, w.shape), strict=True):
        assert_array_equal(found, np.zeros(shape), strict=True)


LAYERS = {
    "dense": lambda x: ow.conv(x, floats(24, 32, 3, 3), padding=1),
    "pointwise": lambda x: ow.conv(ow.relu(x), floats(24, 32, 1, 1)),
    "few filters": lambda x: ow.conv(x, floats(2, 32, 3, 3)),
    "groups": lambda x: ow.conv(x, floats(64, 8, 3, 3), groups=4),
    "depthwise": lambda x: ow.conv(x, floats(32, 1, 3, 3), floats(32), padding=1, groups=32),
    "large depthwise": lambda x: ow.conv(x, floats(32, 1, 7, 7), padding=3, groups=32),
    "transposed": lambda x: ow.conv_transpose(x, floats(32, 24, 3, 3), stride=2),
    "patches": lambda x: ow.conv_transpose(x, floats(32, 24, 2, 2), stride=2),
    "two layers": lambda x: ow.conv(ow.max_pool(ow.conv(x, floats(32, 8, 3, 3), groups=4), 2), floats(8, 32, 3, 3)),
    "pools": lambda x: ow.avg_pool(ow.max_pool(x, 3, 2, 1), 3, 1, 1, count_include_pad=False),
    "gradient": ow.grad(lambda x: ow.sum(ow.max_pool(ow.conv(x, floats(24, 32, 3, 3), stride=2), 3, 2) ** 2)),
    "reflect": lambda x: ow.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], mode="reflect"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_result_keeps_the_memory_order_and_no_window_is_stored_or_gathered(name):
    x = floats(4, 32, 40, 40)
    for given, order in (x, [0, 1, 2, 3]), (channels_last(x), [0, 2, 3, 1]):
        plan = plan_of(LAYERS[name], given)
        assert np.argsort(plan.result_strides[0])[::-1].tolist() == order
        assert plan.temporary_bytes < 6 * x.nbytes  # the windows alone would take nine times as many
        assert not any(loop.kind == "scatter" or "index" in loop.reads for loop in plan.loops)


def test_new_batch_sizes_need_no_new_code_and_keep_the_bits():
    def layer(x, w):
        return ow.sum(ow.max_pool(ow.relu(ow.conv(x, w, padding=1)), 2))

    gradients, w = ow.grad(layer, (0, 1)), normal(20, 3, 3)
    first, second = (plan_of(gradients, np.empty((count, 3, 24)), w) for count in (40, 57))
    assert {loop.identity for loop in second.loops} <= first.loaded | {loop.identity for loop in first.loops}
    images = [normal(count, 3, length) for count, length in ((20, 24), (21, 26), (30, 31))]
    found = [gradients(x, w) for x in images][-1]
    forget_plans()
    for ours, plain in zip(found, gradients(images[-1], w), strict=True):
        assert_array_equal(ours, plain)


X, W = np.zeros((1, 4, 5, 5)), np.zeros((6, 4, 3, 3))


@pytest.mark.parametrize(
    ("call", "saying"),
    [
        (lambda: ow.conv(X, W[0, 0]), r"conv: w has shape \(3, 3\)"),
        (lambda: ow.conv(X[0, 0], W), r"conv: x has shape \(5, 5\)"),
        (lambda: ow.conv(X, W, groups=2), "has 4 channels, but w .* takes 8"),
        (lambda: ow.conv(X, W, groups=4), "groups is 4"),
        (lambda: ow.conv(X, W, np.zeros(4)), r"bias has shape \(4,\), but it needs \(6,\)"),
        (lambda: ow.conv(X, W, stride=0), "stride is 0"),
        (lambda: ow.conv(X, W, padding=(1, 1, 1)), "one for each of 2 axes"),
        (lambda: ow.conv(X, W, padding="full"), "'same', 'valid' or integers"),
        (lambda: ow.conv(X, W, padding="same", stride=2), "needs a stride of 1"),
        (lambda: ow.conv(X, W, dilation=3), r"spans \(7, 7\)"),
        (lambda: ow.conv_transpose(X, W[:4], output_padding=1), "below the stride"),
        (lambda: ow.conv_transpose(X, W[:4], padding=4), "leave nothing"),
        (lambda: ow.max_pool(X, 3, padding=2), "at most half"),
        (lambda: ow.max_pool(X, 6), "does not fit"),
        (lambda: ow.avg_pool(X, 2, divisor_override=0), "divisor_override is 0"),
        (lambda: ow.sliding_window_view(X, 2), "one length for each"),
        (lambda: ow.sliding_window_view(X, 6, -1), "a window of 6 does not fit axis 3"),
        (lambda: ow.pad(X, 1, mode="mirror"), "mode is 'mirror'"),
        (lambda: ow.pad(X, 1, 2.0, mode="edge"), "only with mode='constant'"),
        (lambda: ow.pad(X[:0], 1, "wrap"), "nothing to repeat"),
    ],
)
def test_mistakes(call, saying):
    with pytest.raises(ValueError, match=saying):
        call()


@pytest.mark.parametrize(("lengths", "axis"), [((2, 3), None), (30, 1), ((2, 2), (1, -1)), (0, 0)])
def test_sliding_windows_and_their_gradient(lengths, axis):
    x = normal(4, 35)
    result, pullback = ow.vjp(lambda x: ow.sliding_window_view(x, lengths, axis), x)
    assert_array_equal(result, sliding_window_view(x, lengths, axis), strict=True)
    places, cotangent = sliding_window_view(np.arange(x.size).reshape(x.shape), lengths, axis), normal(*result.shape)
    assert_allclose(pullback(cotangent)[0].ravel(), np.bincount(places.ravel(), cotangent.ravel(), x.size), 1e-12)


def test_views_of_windows_are_read_in_place():
    def smoothed(x):
        inner = sliding_window_view(np.exp(x)[::-1], 40)[3::2, ::-2]
        return sliding_window_view(inner, 5, 0)[:, 1:].max((1, 2))

    x = normal(300)
    assert_allclose(ow.op(smoothed)(x), smoothed(x), 1e-15)
    plan = plan_of(smoothed, floats(100_000))
    assert plan.temporary_bytes <= 2 * 400_000 and plan.ops["exp"] == 1
    assert not any("index" in loop.reads for loop in plan.loops)


def test_windows_see_later_writes():
    def function(x):
        y = x + 1
        windows = sliding_window_view(y[1:], 3)
        y[4] = 100
        return windows.sum(1)

    assert_allclose(ow.op(function)(normal(9)), function(normal(9)), 1e-14)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("widths", [((0, 2), (3, 1)), ((7, 3), (0, 12))])
def test_borders_and_their_gradient(mode, widths):
    x = normal(3, 5)
    result, pullback = ow.vjp(lambda x: ow.pad(x, widths, mode=mode), x)
    assert_array_equal(result, np.pad(x, widths, mode), strict=True)
    places, cotangent = np.pad(np.arange(x.size).reshape(x.shape), widths, mode), normal(*result.shape)
    assert_allclose(pullback(cotangent)[0].ravel(), np.bincount(places.ravel(), cotangent.ravel()), 1e-12)


def written_through_windows(x, w):
    y = x * 2
    y.unfold(3, 2, 3).mul_(w[0, 0, 0, :2])
    return y


IN_TORCH = {
    "conv": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], 2, 1),
    "depthwise": lambda x, w: F.conv2d(x, w[:, :1], padding="same", groups=4),
    "transposed": lambda x, w: F.conv_transpose2d(x, w, stride=2, output_padding=1),
    "max": lambda x, w: torch.mul(*F.max_pool2d(x, 3, 2, 1, return_indices=True)),
    "adaptive": lambda x, w: F.adaptive_avg_pool2d(x, (4, 3)) * torch.mul(*F.adaptive_max_pool2d(x, (4, 3), True)),
    "unfold": lambda x, w: F.unfold(x, (2, 3), (2, 1), 1, 2) * x.unfold(2, 3, 2).square().mean(),
    "written": written_through_windows,
    "pad": lambda x, w: F.pad(F.pad(x, (2, 0, 0, 1), "reflect"), (0, 1, 1, 0), "replicate"),
    "circular": lambda x, w: F.pad(x, (2, 1, 0, 1), "circular"),
}


@pytest.mark.parametrize("name", IN_TORCH)
@pytest.mark.sampled(2)
def test_pytorchs_functions(name):
    x, w = tensors_of([normal(2, 4, 7, 9), normal(4, 4, 3, 3)])
    x = x.contiguous(memory_format=torch.channels_last)
    found, expected = (function(x, w) for function in (ow.op(IN_TORCH[name]), IN_TORCH[name]))
    torch.testing.assert_close(found, expected, check_stride=True)
    cotangent = torch.tensor(normal(*found.shape))
    gradients = [torch.autograd.grad(y, (x, w), cotangent, materialize_grads=True) for y in (found, expected)]
    torch.testing.assert_close(*gradients)


HOSTS = {
    "opencl": lambda x: ow.to_device(x, "opencl"),
    "standard": lambda x: array_api_strict.asarray(x, device=array_api_strict.Device("device1")),
    "dask": lambda x: da.from_array(x, chunks=(1, 2, 8)),
}


@pytest.mark.parametrize("host", HOSTS)
def test_other_hosts(host):
    if host == "opencl" and "opencl:0" not in ow.devices():
        pytest.skip("there is no OpenCL device")

    def loss(x, w):
        return ow.sum(
            ow.max_pool(ow.conv(ow.pad(x, [(0, 0), (0, 0), (1, 0)], mode="wrap"), w, stride=2, padding=1), 2) ** 2
        )

    arrays, gradients = [normal(2, 3, 14).astype(np.float32), normal(2, 3, 3).astype(np.float32)], ow.grad(loss, (0, 1))
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        found = gradients(*map(HOSTS[host], arrays))
    for ours, expected in zip(found, gradients(*arrays), strict=True):
        assert_allclose(ours.compute() if host == "dask" else ow.to_numpy(ours), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(("taps", "stride"), [((7, 7), 1), ((5, 5), 2), ((3, 3), 1), ((3, 3), 2), ((3, 4, 3), 1)])
@pytest.mark.sampled(3)
def test_windows_that_are_folded_side_by_side(taps, stride, is_last):
    """With fewer windows than go together, just as many, and a last group that goes back over some."""
    dims, layer = len(taps), getattr(torch.nn.functional, f"conv{len(taps)}d")
    for count in 3, 7, 19:
        extents = [(count - 1) * stride + n for n in taps]
        x, w = (
            np.random.default_rng(count).integers(-9, 9, s).astype("f") for s in ((2, 21, *extents), (21, 1, *taps))
        )
        expected = layer(torch.tensor(x), torch.tensor(w), stride=stride, groups=21)
        greatest = getattr(torch.nn.functional, f"max_pool{dims}d")(torch.tensor(x), taps, stride)
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if is_last else x
        np.testing.assert_array_equal(ow.conv(x, w, stride=stride, groups=21), expected)
        np.testing.assert_array_equal(ow.max_pool(x, taps, stride=stride), greatest)


@pytest.mark.parametrize(("taps", "is_last"), [(7, False), (7, True), (3, True)])
def test_a_depthwise_convolution_loads_each_vector_once_for_several_windows(taps, is_last):
    x, w = floats(2, 32, 40, 40), floats(32, 1, taps, taps)
    plan = plan_of(lambda x, w: ow.conv(x, w, groups=32), channels_last(x) if is_last else x, w)
    (loop,) = [loop for loop in plan.loops if loop.kind == "reduce"]
    assert set(loop.reads) <= {0, 1}
    assert loop.count(r"call .*llvm\.fma") == 8 * taps  # for seven windows, and for one
    assert loop.count(r"call .*llvm\.masked\.load") < 5 * taps + 16


def test_a_dense_convolution_has_its_filters_on_the_lanes_in_either_order():
    x, w = floats(2, 32, 40, 40), floats(48, 32, 3, 3)
    for given in x, channels_last(x):
        plan = plan_of(lambda x, w: ow.conv(x, w), given, w)
        assert [loop.extents[-1] for loop in plan.loops if loop.kind == "contract"] == [48]
