"""The cumulative ops, against wider types, loops in Python and finite differences."""

import itertools
import os

import numpy as np
import plans
import pytest
from layouts import TYPES, assert_close, assert_same, fenced, held_somehow, random_shape, random_values

import opwright as ow
from opwright.ops.cumulative import cummax, cummin, cumprod, cumsum, logcumsumexp

SEEDS = range(400 if os.environ.get("OPWRIGHT_TEST_FULL") else 15)
UFUNCS = {cumsum: np.add, cumprod: np.multiply, logcumsumexp: np.logaddexp, cummax: np.maximum, cummin: np.minimum}
INF, NAN = np.inf, np.nan


def floats(*values):
    return np.array(values, np.float32)


def exact(op, x, axis, reverse=False):
    x = x.astype(np.longdouble if x.dtype.kind in "fV" or op is logcumsumexp else x.dtype.newbyteorder("="))
    flip = (lambda x: np.flip(x, axis)) if reverse else (lambda x: x)
    with np.errstate(all="ignore"):
        return flip(UFUNCS[op].accumulate(flip(x), axis))


def check(op, x, axis, reverse=False, place=lambda x: x):
    found = ow.to_numpy(op(place(x), axis, reverse=reverse))
    expected = exact(op, x.ravel() if axis is None else x, axis or 0, reverse)
    if expected.dtype.kind != "f":
        return assert_same(found, expected)
    sizes = {cumsum: exact(cumsum, abs(x).ravel() if axis is None else abs(x), axis or 0, reverse)}
    scale = np.maximum(abs(expected), 1) if op is logcumsumexp else sizes.get(op)
    ulps = {cumprod: 4 + np.sqrt(expected.shape[axis or 0]), cummax: 0, cummin: 0}.get(op, 4)
    assert_close(found, expected, x.dtype.newbyteorder("=") if x.dtype.kind in "fV" else found.dtype, ulps, scale)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_type_layout_and_axis(seed):
    random = np.random.default_rng([1, seed])
    op, dtype = list(UFUNCS)[seed % 5], TYPES[random.integers(4 if random.random() < 0.7 else len(TYPES))]
    x = random_values(random, random_shape(random, int(random.integers(1, 4))), dtype)
    x = (1 + x / 16).astype(dtype) if op is cumprod and dtype.kind in "fV" else x
    axis = None if random.random() < 0.15 else int(random.integers(-x.ndim, x.ndim))
    check(op, held_somehow(x, random), axis, bool(random.integers(2)))


@pytest.mark.parametrize("side", ["before", "after"])
def test_lengths_around_each_run_stay_inside_their_arrays(side):
    for length in (17, 31, 32, 33, 63, 64, 65, 129, 1023, 1025):
        for shape, axis in ((length,), 0), ((length, 19), 0), ((19, length), 0):
            x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7
            out = fenced(x, side)
            assert_same(cumsum(fenced(x, side), axis, out=out), np.cumsum(x, axis))


def test_a_long_sum_is_as_accurate_as_sum():
    x = np.full(3_000_000, 0.1, np.float32)
    assert cumsum(x)[-1] == 300000
    check(cumsum, x, 0)
    check(cumsum, np.full((200_000, 19), 0.1, np.float32), 0)


@pytest.mark.parametrize("shape", [(3_000_001,), (19, 5000), (5000, 19), (1_000_000, 3)])
def test_a_sum_of_what_is_not_negative_never_decreases(shape):
    random, axis = np.random.default_rng(0), int(np.argmax(shape))
    x = random.random(shape, np.float32) ** 8 * (random.random(shape) < 0.5)
    steps = np.diff(cumsum(x, axis), axis=axis, prepend=0)
    assert (steps >= 0).all() and not steps[x == 0].any()


def test_nor_does_it_in_short_rows():
    x = np.random.default_rng(0).random((3000, 61), np.float32) ** 8
    assert (np.diff(cumsum(x, 1)) >= 0).all()


def test_the_bits_depend_neither_on_the_threads_nor_on_earlier_sizes():
    x, before = np.random.default_rng(0).standard_normal(3_000_000).astype(np.float32), ow.get_num_threads()
    sizes, found = (100, 70_000, 2_000_003, 3_000_000), []
    try:
        for threads in 1, 3:
            ow.set_num_threads(threads)
            found.append([cumsum(x[:n]).tobytes() for n in sizes[:: 2 - threads]][:: 2 - threads])
    finally:
        ow.set_num_threads(before)
    assert found[0] == found[1]


def test_special_values():
    assert_same(cumsum(floats(-0.0, -0.0, 1, INF, 1, -INF)), floats(-0.0, -0.0, 1, INF, INF, NAN))
    assert (cumsum(floats(INF, *[1] * 300)) == INF).all()
    np.testing.assert_allclose(cumprod(floats(1e-30, 1e-30, 1e30, 1e30)), [1e-30, 0, 1e-30, 1], 3e-7)
    assert cumprod(floats(*[2.0**100] * 3000, *[2.0**-100] * 3000))[[2999, -1]].tolist() == [INF, 1]
    assert_same(cumprod(floats(-2, 0, 3, INF)), floats(-2, -0.0, -0.0, NAN))
    assert_same(logcumsumexp(floats(-INF, -INF, 0, INF, INF, NAN, 1)), floats(-INF, -INF, 0, INF, INF, NAN, NAN))
    assert logcumsumexp(floats(0, -30))[1] == pytest.approx(np.exp(-30.0), rel=3e-7)
    assert_same(cummax(floats(1, NAN, 2)), floats(1, NAN, NAN))
    check(logcumsumexp, np.zeros(1_000_000, np.float32), 0)


@pytest.mark.parametrize("length", [4, 23, 64])
def test_short_products_leave_the_range_only_where_their_results_do(length):
    random = np.random.default_rng(length)
    spread = random.choice([0.1, 3, 20], (300, 1))
    x = np.exp(np.clip(random.standard_normal((300, length)) * spread, -85, 85)).astype(np.float32)
    x[::7, 2] = 0
    check(cumprod, x, 1)


def test_types_empty_arrays_and_out():
    x = np.arange(6, dtype=np.int8).reshape(2, 3) * 20
    assert_same(cumsum(x, dtype="int8"), np.cumsum(x, dtype=np.int8))
    np.testing.assert_array_equal(cumsum(x + 1j, 1), np.cumsum(x + 1j, 1))
    assert_same(cumprod(x[:, :0], 0), np.cumprod(x[:, :0], 0))
    y = np.ones((40, 50), np.float32)
    assert cumsum(y, 0, out=y) is y and y[-1, -1] == 40
    assert cumsum(np.ones((40, 50), np.float16), 1, out=y, accumulate=True)[-1, -1] == 90
    with pytest.raises(ValueError, match="cummax: axis 2 is out of range"):
        cummax(x, 2)
    with pytest.raises(TypeError, match="cumprod: complex128 is not supported"):
        cumprod(x + 1j)


@pytest.mark.parametrize("op", UFUNCS)
@pytest.mark.sampled(2)
def test_two_orders_of_derivatives_both_ways(op):
    random = np.random.default_rng(0)
    x, weights, t = random.standard_normal((3, 70))
    x = np.sign(x) * (1 + x / 9) if op is cumprod else x
    reverse = op in (cumprod, cummin)
    loss = ow.op(lambda x: (op(x, 0, reverse=reverse) ** 2 * weights).sum())
    gradient, step = ow.grad(loss), 1e-6
    slope = float((exact(op, x + step * t, 0, reverse) ** 2 - exact(op, x - step * t, 0, reverse) ** 2) @ weights)
    assert [gradient(x) @ t, ow.jvp(loss, (x,), (t,))[1]] == pytest.approx([slope / (2 * step)] * 2, rel=1e-6)
    curvature = (gradient(x + step * t) - gradient(x - step * t)) / (2 * step)
    for found in ow.jvp(gradient, (x,), (t,))[1], ow.grad(lambda x: gradient(x) @ t)(x):
        np.testing.assert_allclose(found, curvature, 1e-5, 1e-6 * abs(curvature).max())


def test_gradients_at_zeros_infinities_and_ties():
    of_last = {op: ow.grad(lambda x, op=op: op(x)[-1]) for op in (cumprod, logcumsumexp, cummax)}
    assert ow.grad(lambda x: cumprod(x).sum())(floats(3, 0, 5, 0, 2)).tolist() == [1, 18, 0, 0, 0]
    for x in itertools.product([0, INF, 1e-30, -1e30], repeat=3):
        x = floats(*x, 1e30)
        np.testing.assert_allclose(of_last[cumprod](x), ow.grad(ow.prod)(x), 1e-6, 1e-44)
    assert of_last[logcumsumexp](floats(-INF, -INF, 0, 0)).tolist() == [0, 0, 0.5, 0.5]
    assert of_last[logcumsumexp](floats(1, INF, 2, INF)).tolist() == [0, 0.5, 0, 0.5]
    assert of_last[logcumsumexp](floats(*[-1e9] * 4)).tolist() == [0.25] * 4
    assert of_last[cummax](floats(3, 1, 3, 2)).tolist() == [0.5, 0, 0.5, 0]


@pytest.mark.parametrize("op", [cumsum, logcumsumexp])
def test_what_is_not_selected_adds_nothing_to_a_gradient(op):
    gradient = ow.grad(lambda x: ow.where(x > 0, op(ow.sqrt(x)), 0).sum())(floats(1, 4, -1, -1))
    assert np.isfinite(gradient).all() and not gradient[2:].any()


def test_jax_arrays_get_jaxs_types():
    import jax.numpy as jnp

    for dtype in "bool", "int8":
        assert_same(cumsum(x := jnp.ones(3, dtype)), jnp.cumsum(x))


def test_vmap_and_loops():
    x = np.random.default_rng(0).integers(0, 9, (20, 30))
    assert_same(ow.vmap(cumsum, in_axes=1, out_axes=1)(x), np.cumsum(x, 0))
    assert_same(ow.scan(lambda c, row: (c, cumsum(row + c)), x[0], x)[1], np.cumsum(x + x[0], 1))


def test_producers_are_fused_and_long_rows_are_shared_out():
    plan = plans.plan_of(lambda x: cumsum(ow.exp(x), 1) * 2, plans.floats(5000, 1000))
    assert [[loop.kind for loop in kernel.loops] for kernel in plan.kernels] == [["cumulate", "store"]]
    assert not plan.temporary_bytes
    assert [kernel.blocks for kernel in plans.plan_of(cumsum, plans.floats(50_000_000)).kernels] == [47, 48]
    plan = plans.plan_of(cumsum, np.empty(10_000, np.float16))
    assert [loop.kind for kernel in plan.kernels for loop in kernel.loops] == ["cumulate"]
