"""Loops and branches on the arrays of other libraries and devices, against the same on NumPy's."""

import pickle
import re

import array_api_strict
import cloudpickle
import dask
import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import paddle
import pytest
import torch
from numpy.testing import assert_allclose

import opwright as ow
from opwright.backends.vendor.operators import Operators
from opwright.interop.foreign import FallbackWarning

STEPS = 30
X = np.random.default_rng(0).normal(size=(STEPS, 70)).astype(np.float32)
HOSTS = {
    "torch": torch.tensor,
    "paddle": paddle.to_tensor,
    "jax": jnp.asarray,
    "opencl": lambda x: ow.to_device(x, "opencl"),
    "standard": lambda x: array_api_strict.asarray(x, device=array_api_strict.Device("device1")),
    "toy": lambda x: ow.to_device(x, "toy"),
    "dask": lambda x: da.from_array(x, chunks=8),
}


def moved(host, x):
    if host == "opencl" and "opencl:0" not in ow.devices():
        pytest.skip("there is no OpenCL device")
    return HOSTS[host](x)


def in_lanes(x):
    last, ys = ow.scan(lambda c, x: ((c[1], 0.5 * c[0] + x), c[0] * x), (x[0], x[1]), x, reverse=True)
    return last[1] + ys


def across_lanes(x):
    return ow.scan(lambda c, x: (0.5 * ow.concatenate([c[1:], c[:1]]) + x, c * x), x[0], x)[1]


def shrunk(x):
    return ow.vmap(lambda x: ow.while_loop(lambda s: s * s > 0.01, lambda s: s * 0.5, x))(x[0])


def branched(x):
    def body(i, s):
        return ow.cond(x[i, 0] > 0, lambda: ow.fori_loop(0, i, lambda _, s: s * 0.9, s), lambda: s + x[i])

    return ow.fori_loop(0, 6, body, x[0])


def gradient_of(f):
    return ow.grad(ow.op(lambda x: f(x).sum()))


PROGRAMS = {
    "in lanes": ow.op(in_lanes),
    "gradient across lanes": gradient_of(across_lanes),
    "mapped while": ow.op(shrunk),
    "nested": ow.op(branched),
}


# The gradient's many kernels would take OpenCL seconds to compile.
@pytest.mark.parametrize(
    ("host", "name"),
    [(host, name) for host in HOSTS for name in PROGRAMS if host != "opencl" or "gradient" not in name],
)
@pytest.mark.sampled(2)
def test_each_host_agrees_with_numpy(host, name, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "error")
    x = moved(host, X)
    got = PROGRAMS[name](x)
    assert type(got) is type(x)
    assert_allclose(ow.to_numpy(got), PROGRAMS[name](X), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("host", ["torch", "paddle", "jax"])
def test_the_counter_indexes_an_array_that_a_step_closes_over(host):
    x = moved(host, X)
    got = ow.fori_loop(0, STEPS, lambda i, total: total + x[i, 3], 0.0)
    assert type(got) is type(x)
    assert_allclose(ow.to_numpy(got), X[:, 3].sum(), rtol=1e-5)


def test_a_small_carry_stays_in_one_opencl_kernel():
    text = ow.explain(in_lanes, moved("opencl", X))
    assert "a thread for each of 70 lanes" in text and "repeat" not in text


@pytest.mark.parametrize("host", ["standard", "toy", "dask"])
def test_a_bad_index_in_a_step_is_reported(host):
    with pytest.raises(IndexError, match=f"index is {STEPS}"):
        f = ow.op(lambda x: ow.while_loop(lambda s: s[0] < 99, lambda s: (s[0] + 1, x[s[0]]), (0, x[0]))[1])
        ow.to_numpy(f(moved(host, X)))


def test_a_vendors_library_copies_no_stack_in_a_step(monkeypatch):
    sizes, astype = [], Operators.astype
    monkeypatch.setattr(Operators, "astype", lambda self, x, dtype: sizes.append(x.size) or astype(self, x, dtype))
    PROGRAMS["gradient across lanes"](moved("standard", X))
    assert len(sizes) > STEPS and sizes.count(X.size) < 8


def test_a_plug_in_visits_no_stack_in_a_step():
    step = ow.explain(across_lanes, moved("toy", X)).partition("repeat")[2]
    nests = re.findall(r"^  kernel \d+: \w+ over ([^:]+)", step, re.M)
    assert nests and max(map(int, nests)) == 70


def test_a_loop_falls_back_to_the_cpu_as_a_whole():
    x, f = moved("toy", X.astype(np.float64)), ow.op(across_lanes)
    with pytest.warns(FallbackWarning, match="float64"):
        assert_allclose(ow.to_numpy(f(x)), across_lanes(X), rtol=1e-4, atol=1e-5)
    assert ow.explain(f, x).count("falls back") == 1


def test_dask_stays_lazy_with_a_task_for_each_block_of_steps():
    with dask.config.set(scheduler=lambda *args, **options: pytest.fail("something was computed")):
        PROGRAMS["nested"](moved("dask", X))
        lazy = ow.op(across_lanes)(da.from_array(X, chunks=(10, -1)))
    assert lazy.chunks == ((10, 10, 10), (70,)) and len(lazy.dask) < STEPS
    assert_allclose(pickle.loads(cloudpickle.dumps(lazy)).compute(), across_lanes(X))


def test_dask_keeps_a_large_carry_in_blocks():
    def halved(x):
        x = ow.while_loop(lambda s: abs(s).max() > 1, lambda s: s / 2, x)
        return ow.cond(x.sum() > 0, lambda: x, lambda: -x)

    x = da.from_array(X[:3], chunks=35)
    with dask.config.set({"array.chunk-size": "200B"}):
        for f in gradient_of(across_lanes), ow.op(halved):
            got = f(x)
            assert got.numblocks[1] > 1
            assert_allclose(got.compute(), f(X[:3]), rtol=1e-5, atol=1e-6)


def test_dask_joins_and_pads_by_blocks():
    f = ow.op(lambda x: ow.pad(ow.concatenate([x, 2 * x[:3]]), 1))
    assert_allclose(f(moved("dask", X)).compute(), f(X))


def plain_across_lanes(x):
    c, ys = x[0], []
    for row in x:
        ys.append(c * row)
        c = 0.5 * c.roll(-1) + row
    return torch.stack(ys)


def test_pytorchs_autograd_to_second_order():
    x, found = torch.tensor(X, requires_grad=True), []
    for f in across_lanes, plain_across_lanes:
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        found.append((slope, *torch.autograd.grad((slope * slope).sum(), x)))
    torch.testing.assert_close(*found)


def test_a_closed_over_tensor_gets_exactly_zero_from_the_other_side():
    leaf = torch.zeros(3, requires_grad=True)
    for x in leaf, leaf * 1:
        y = ow.cond(x.sum() > 0, lambda x=x: ow.log(x) + x.sqrt(), lambda x=x: 2 * x)
        assert torch.autograd.grad(y.sum(), leaf)[0].tolist() == [2, 2, 2]


def test_torch_compile_tells_loops_apart_by_their_steps():
    x = torch.tensor(X)
    for scale in 0.5, 0.25:
        f = ow.op(lambda x, scale=scale: ow.scan(lambda c, x: (scale * c.flip(0) + x, c * x), x[0], x)[1])
        torch.testing.assert_close(torch.compile(f, backend="aot_eager", fullgraph=True)(x), f(x))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.scan(lambda c, x: ((c[0] + x, c[1] + 1), (c[1], 1.0)), (0, 0), x),
        lambda m, x: m.fori_loop(0, 9, lambda i, s: (s[0] + i, s[1] + i * 0.5), (0, x[0])),
        lambda m, x: m.cond(x[0] > 0, lambda: (1.0, x), lambda: (2.0, -x)),
    ],
    ids=["scan", "fori_loop", "cond"],
)
def test_types_are_those_of_jax(call, x64):
    with jax.enable_x64(x64):
        got, want = (jax.tree.leaves(call(m, jnp.asarray(X[0, :3]))) for m in (ow, jax.lax))
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.dtype, ours.weak_type) == (theirs.dtype, theirs.weak_type)
        assert_allclose(ours, theirs, rtol=1e-6)
