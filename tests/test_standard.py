"""`opwright` as a namespace of the Array API standard, against array-api-strict, and code for the standard in an op."""

import inspect

import array_api_strict as strict
import einops
import einops.array_api
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import opwright as ow
from opwright.ir import trees
from opwright.ir.refusals import TraceError

NOT_STANDARD = {"Device", "ArrayAPIStrictFlags", "__version__", "fft", "linalg"}  # the last two are extensions
NAMES = [name for name in strict.__all__ if name not in NOT_STANDARD and "array_api_strict" not in name]
X = np.random.default_rng(0).integers(-8, 9, (2, 3, 4)) / 4


@pytest.mark.parametrize("name", NAMES)
def test_a_name_takes_every_call_that_the_standard_allows(name):
    ours, theirs = getattr(ow, name), getattr(strict, name)
    assert name in dir(ow)
    if not inspect.isfunction(theirs):
        assert (
            str(theirs).rpartition(".")[2] == np.dtype(ours).name
            if isinstance(ours, type)
            else repr(ours) == repr(theirs)
        )
        return
    signature, wanted = inspect.signature(ours), list(inspect.signature(theirs).parameters.values())
    only = [p for p in wanted if p.kind is p.POSITIONAL_ONLY]
    named = {p.name: p for p in wanted if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    signature.bind(*only, **named)
    signature.bind(*[p for p in wanted if p.kind < p.KEYWORD_ONLY and p.default is p.empty])
    for p in named.values():
        if p.default is not p.empty and p.name != "correction" and "Undef" not in repr(p.default):
            assert signature.parameters[p.name].default == p.default, p.name


CALLS = """
xp.zeros((2, 3)) + xp.ones(3, dtype=xp.float32) + xp.sum(x)
xp.empty((2, 0), dtype=xp.int8), xp.empty_like(x, dtype=xp.int16, device=x.device).shape
xp.arange(5), xp.arange(1, 9, 3, dtype=xp.uint8), xp.arange(0.5, stop=2, step=0.25), xp.eye(2, 3, k=1)
xp.linspace(0, 1, num=4, endpoint=False), xp.linspace(-1, 1, 3, dtype=xp.float32)
xp.asarray(x), xp.asarray(x, dtype=xp.float32, copy=True), xp.asarray([[1, 2]]), xp.from_dlpack(x)
xp.full((2,), fill_value=3), xp.full_like(x, fill_value=2.5, device=x.device), xp.ones_like(x, device=x.device)
xp.meshgrid(x[0, 0, :], x[0, :, 0], x[:, 0, 0]), xp.meshgrid(x[0, 0, :], x[0, :, 0], indexing="ij"), xp.meshgrid()
xp.tril(x), xp.triu(x, k=-1), xp.matrix_transpose(x), xp.permute_dims(x, (2, 0, 1)), xp.moveaxis(x, (0, 1), (2, 0))
xp.reshape(x, (4, -1)), xp.reshape(x, shape=(24,), copy=True), xp.expand_dims(x, axis=-1), xp.squeeze(x[:1, ...], 0)
xp.broadcast_to(x, (2, 2, 3, 4)), xp.broadcast_arrays(x[0, :1, :], x[..., :1]), xp.broadcast_shapes((2, 1), (3,))
xp.concat([x, x], axis=1), xp.concat((x, x), axis=None), xp.unstack(x, axis=1), xp.flip(x), xp.flip(x, axis=(0, 2))
xp.roll(x, 5), xp.roll(x, (1, -1), axis=(1, 2)), xp.roll(x, shift=1, axis=(0, 2)), xp.tile(x, (2, 1, 1, 2))
xp.repeat(x, 2), xp.repeat(x, 3, axis=1)
xp.cumulative_sum(x, axis=1), xp.cumulative_prod(x, axis=-1, include_initial=True), xp.cumulative_sum(x[0, 0, :])
xp.cumulative_sum(xp.astype(x, xp.int8), axis=0, dtype=xp.int32, include_initial=True)
xp.diff(x), xp.diff(x, axis=1, n=2, prepend=x[:, :1, :], append=x), xp.count_nonzero(x, axis=0, keepdims=True)
xp.tensordot(x, x, axes=((0, 2), (0, 2))), xp.tensordot(x, x[0, ...].T, axes=1), xp.vecdot(x, x, axis=-2)
xp.isin(i := xp.astype(x, xp.int8), i[0, 0, :]), xp.isin(i, xp.tile(i[0, :1, :], (20, 1))), xp.isin(i, 1)
xp.var(x, axis=1, correction=1), xp.std(x, correction=0.5, keepdims=True)
xp.can_cast(x, xp.float32), xp.can_cast(xp.int8, xp.int16), xp.isdtype(x.dtype, ("integral", "real floating"))
xp.zeros(1, dtype=xp.result_type(x, xp.complex64, 1.0)), float(xp.finfo(x.dtype).eps), xp.iinfo(xp.int8).min
""".strip().splitlines()
UNIQUE = "xp.unique_all(x), xp.unique_counts(x), xp.unique_inverse(x), xp.sort(xp.unique_values(x))"


def function_of(call, xp):
    return eval(f"lambda x: ({call})", {"xp": xp})


def assert_same(found, expected):
    for ours, theirs in zip(trees.flatten(found)[0], trees.flatten(expected)[0], strict=True):
        ours, theirs = (np.from_dlpack(y) if type(y).__name__ == "Array" else np.asarray(y) for y in (ours, theirs))
        assert ours.shape == theirs.shape
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, 1e-6)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.sampled(2)
def test_a_function_agrees_with_the_standard(call):
    expected, ours = function_of(call, strict)(strict.asarray(X)), function_of(call, ow)
    assert_same(ours(X), expected)
    assert_same(ow.op(ours)(X), expected)
    assert_same(ow.op(ours)(torch.tensor(X)), expected)


@pytest.mark.parametrize("call", CALLS[6:12])
def test_tensors_stay_tensors(call):
    found = function_of(call, ow)(torch.tensor(X))
    assert_same(found, function_of(call, ow)(X))
    assert all(torch.is_tensor(y) or type(y) is int for y in trees.flatten(found)[0])


@pytest.mark.parametrize("x", [X, np.array([2, np.nan, -0.0, 0.0, np.nan, 2]), np.zeros((0, 2), np.int8), np.array(3)])
def test_unique(x):
    assert_same(function_of(UNIQUE, ow)(x), function_of(UNIQUE, strict)(strict.asarray(x)))
    with pytest.raises(TraceError, match="unique_all, whose shape depends on the data"):
        ow.op(function_of(UNIQUE, ow))(x)


def test_views_and_copies():
    assert np.shares_memory(ow.reshape(X, (-1,)), X)
    assert np.shares_memory(ow.flip(X), X)
    assert not np.shares_memory(ow.reshape(X, (-1,), copy=True), X)
    assert ow.asarray(X) is X
    for mistake in (lambda x: ow.reshape(x.T, (-1,), copy=False), lambda x: ow.asarray(x, dtype=ow.int8, copy=False)):
        for function in (mistake, ow.op(mistake)):
            with pytest.raises(ValueError, match="copy"):
                function(X)
    np.testing.assert_array_equal(ow.repeat(X, np.array([2, 0, 1]), axis=1), np.repeat(X, [2, 0, 1], 1))
    np.testing.assert_array_equal(ow.isin(X, X[0], invert=True), ~np.isin(X, X[0]))  # array-api-strict ignores this


def test_inside_torch_compile():
    def function(x):
        return ow.tril(ow.reshape(x, (4, -1)), k=1) * ow.unstack(ow.cumulative_sum(x, axis=0))[1].sum()

    x = torch.tensor(X)
    torch.testing.assert_close(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))


def test_devices():
    assert torch.is_tensor(ow.zeros(2, device=torch.device("cpu")))
    information = ow.__array_namespace_info__()
    assert information.default_device() in information.devices()
    assert set(information.dtypes(kind="numeric")) == set(strict.__array_namespace_info__().dtypes(kind="numeric"))
    with pytest.raises(ValueError, match="no device 'tpu'"):
        ow.ones(2, device="tpu")
    with pytest.raises(ValueError, match="one device"):
        ow.op(lambda x: ow.zeros_like(x, device="cuda"))(X)


def whitened(x):
    """As a library that knows only the standard would write it."""
    xp = x.__array_namespace__()
    x = xp.reshape(xp.asarray(x, device=x.device), (-1, x.shape[-1]))
    centred = x - xp.mean(x, axis=0)
    ridge = xp.eye(x.shape[1], dtype=x.dtype, device=x.device) * xp.finfo(x.dtype).eps
    covariance = xp.matrix_transpose(centred) @ centred / x.shape[0] + ridge
    assert xp.isdtype(x.dtype, "real floating")
    return xp.cumulative_sum(xp.linalg.solve(xp.linalg.cholesky(covariance), centred.mT), axis=1, include_initial=True)


@pytest.mark.filterwarnings("ignore::opwright.interop.foreign.FallbackWarning")
@pytest.mark.parametrize("library", [np, jnp, strict])
def test_code_for_the_standard(library):
    x = library.asarray(X)
    found, expected = ow.op(whitened)(x), whitened(x)
    assert type(found) is type(expected)
    np.testing.assert_allclose(np.from_dlpack(found), np.from_dlpack(expected), atol=1e-5)


def test_an_array_that_the_namespace_makes_takes_writes():
    def framed(x):
        xp = x.__array_namespace__()
        frame = xp.zeros((4, 6), dtype=x.dtype, device=x.device)
        frame[1:, 2:] = x[0]
        return frame, xp == np

    assert_same(ow.op(framed)(X), framed(X))
    assert ow.op(lambda x: (x, x.__array_namespace__() is np))(X)[1]


@pytest.mark.parametrize(
    ("library", "array"), [(einops, np.array), (einops, torch.tensor), (einops.array_api, jnp.array)]
)
def test_einops(library, array, traces):
    def pooled(x):
        halves = library.reduce(x, "b h (w two) -> w h b", "max", two=2)
        return library.pack(
            [library.repeat(halves, "w h b -> b (h r) w", r=2), library.rearrange(x, "b h w -> b w h")], "b *"
        )[0]

    x, fused = array(X), ow.op(pooled)
    assert_same(fused(x), pooled(x))
    traces.clear()
    assert_same(fused(x), pooled(x))
    assert not traces
