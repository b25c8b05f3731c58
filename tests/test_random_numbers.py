"""`ow.random`: its bits against JAX's Threefry, its distributions, and its place in ops and transforms."""

import math

import dask.array
import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from references import assert_identical, type_name
from scipy import special, stats

import opwright as ow
from opwright import random

KEY = random.key(2024)
COUNT = 200_000
UNLIKELY = 1e-4  # The keys are fixed, so no test here fails by chance.


def blocks(key, counters):
    """JAX's Threefry of 64-bit counters, as Python integers."""
    from jax.extend.random import threefry_2x32

    words = np.array([[n >> 32 for n in counters], [n & 0xFFFFFFFF for n in counters]], np.uint32)
    high, low = np.asarray(threefry_2x32(key, words.ravel())).reshape(2, -1).tolist()
    return [a << 32 | b for a, b in zip(high, low, strict=True)]


@pytest.mark.parametrize("seed", [0, 42, -1, 2**40 + 3, 2**64 - 2])
def test_keys_bits_and_uniform_numbers_are_jaxs(seed):
    with jax.enable_x64(True), jax.threefry_partitionable(True):
        ours, theirs = random.key(seed), jax.random.PRNGKey(np.uint64(seed) if seed >> 63 == 1 else seed)
        assert_identical(ours, theirs)
        assert_identical(random.split(ours, (3, 2)), jax.random.split(theirs, (3, 2)))
        assert_identical(random.fold_in(ours, 77), jax.random.fold_in(theirs, 77))
        for name, dtype in ("bits", "uint8"), ("bits", "uint64"), ("uniform", "float32"), ("uniform", "float64"):
            draws = [getattr(m, name)(key, (5, 67), dtype) for m, key in ((random, ours), (jax.random, theirs))]
            assert_identical(*draws)


def test_positions_beyond_32_bits():
    far = ow.op(lambda key: random.bits(key, (5, 2**31), "uint64")[4, :40])(KEY)
    assert far.tolist() == blocks(KEY, range(2**33, 2**33 + 40))
    near = ow.op(lambda key: random.bits(key, (5, 2**31), "uint64")[0, :40])(KEY)
    assert_identical(near, random.bits(KEY, 40, "uint64"))


@pytest.mark.parametrize("span", [1, 6, 2**31 + 1, 2**32, 3 << 61, 2**64 - 1, 2**64])
def test_integers_are_a_fraction_of_128_bits_times_their_number(span):
    pairs = zip(blocks(KEY, range(500)), blocks(KEY, range(2**63, 2**63 + 500)), strict=True)
    assert random.integers(KEY, 0, span, 500, "uint64").tolist() == [(a << 64 | b) * span >> 128 for a, b in pairs]


@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=type_name)
def test_normal_numbers_invert_the_distribution(dtype):
    drawn = np.array(blocks(KEY, range(5000)), np.uint64)
    tails = (drawn >> 33) * 2.0**-31 + ((drawn & 0xFFFFFFFF) >> 1) * 2.0**-62 + 2.0**-63
    expected = np.where(drawn >> 32 & 1, 1, -1) * special.ndtri(tails / 2)
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(random.normal(KEY, 5000, dtype), expected, 8 * eps, 2 * eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=type_name)
@pytest.mark.parametrize(("name", "law"), [("uniform", stats.uniform), ("normal", stats.norm)])
def test_distributions_and_independence(name, law, dtype):
    draw = getattr(random, name)
    x = draw(KEY, COUNT, dtype)
    assert stats.kstest(x, law.cdf).pvalue > UNLIKELY
    others = [np.roll(x, 1), np.roll(x, 16), draw(random.key(2025), COUNT, dtype)]
    for y in [*others, *[draw(key, COUNT, dtype) for key in random.split(KEY)]]:
        cells = np.histogram2d(law.cdf(x), law.cdf(y), 16, [(0, 1), (0, 1)])[0]
        assert stats.chisquare(cells.ravel()).pvalue > UNLIKELY


def test_the_tails_of_the_normal_distribution():
    beyond = ow.op(lambda key: (abs(random.normal(key, 50_000_000, "float32")) > 4.5).sum())(KEY)
    assert stats.binomtest(int(beyond), 50_000_000, 2 * special.ndtr(-4.5)).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16], ids=type_name)
def test_half_types_round_the_numbers_of_float32_and_stay_below_one(dtype):
    below_one = np.nextafter(dtype(1), dtype(0))
    assert_identical(
        random.uniform(KEY, COUNT, dtype), np.minimum(random.uniform(KEY, COUNT, "f").astype(dtype), below_one)
    )
    widened = ow.op(lambda key: random.normal(key, 99, dtype) * np.float32(1))(KEY)
    assert_identical(widened, random.normal(KEY, 99, "f").astype(dtype).astype(np.float32))


def test_bernoulli():
    p = np.array([-1, 0, 1e-3, 0.3, 0.5, 1, 2, math.nan])
    drawn = random.bernoulli(KEY, p, (COUNT, 8))
    assert drawn.sum(0)[[0, 1, 5, 6, 7]].tolist() == [0, 0, COUNT, COUNT, 0]
    assert all(stats.binomtest(int(drawn[:, i].sum()), COUNT, p[i]).pvalue > UNLIKELY for i in (2, 3, 4))
    # It tells apart probabilities that differ far below the last place of a uniform number.
    least = min(enumerate(blocks(KEY, range(20_000))), key=lambda pair: pair[1])
    for step in (0, 1):
        assert random.bernoulli(KEY, (least[1] + step) * 2.0**-64, 20_000).nonzero()[0].tolist() == [least[0]] * step


def test_integers():
    counts = np.bincount(random.integers(KEY, -3, 4, COUNT, "int8") + 3)
    assert len(counts) == 7 and stats.chisquare(counts).pvalue > UNLIKELY
    # Taking 32 bits modulo this would give the lowest third half of the draws.
    thirds = random.integers(KEY, 3 << 30, shape=COUNT, dtype="uint32")
    assert all(stats.chisquare(np.bincount(part)).pvalue > UNLIKELY for part in (thirds >> 30, thirds % 3))
    low, high = np.array([[0], [-100]], np.int8), np.array([1, 5, 1000])
    drawn = random.integers(KEY, low, high, (20_000, 2, 3))
    assert (drawn.min(0) == low).all() and (drawn.max(0) == high - 1).all()
    assert random.integers(KEY, low, high).shape == (2, 3)


@ow.op
def _noisy(x, key, p):
    keep, noise = random.split(key)
    return ow.where(random.bernoulli(keep, p, x.shape), x / p, 0) + random.normal(noise, x.shape, x.dtype)


def test_draws_fuse_and_a_new_key_traces_nothing(traces):
    x = np.ones((300, 70), np.float32)
    _noisy(x, KEY, 0.5), random.integers(random.fold_in(KEY, 0), 0, 9, 5), traces.clear()
    results = [_noisy(x, random.key(seed), p) for seed, p in ((1, 0.5), (2, 0.25))]
    random.integers(random.fold_in(KEY, 700), 0, 12, 5)
    assert not traces
    keep, noise = random.split(random.key(2))
    assert_identical(
        results[1], np.where(random.bernoulli(keep, 0.25, x.shape), x * 4, 0) + random.normal(noise, x.shape, "f")
    )
    assert "64 for temporaries" in ow.explain(_noisy, x, KEY, 0.5)  # the two keys
    assert_identical(
        ow.grad(lambda x: _noisy(x, random.key(2), 0.25).sum())(x), random.bernoulli(keep, 0.25, x.shape) * x * 4
    )


def test_a_key_that_is_made_inside_an_op_fuses_too():
    noisy, x = ow.op(lambda x: x + random.uniform(random.key(-7), x.shape)), np.zeros(500)
    assert "random_uniform" in ow.explain(noisy, x)
    for found in noisy(x), noisy(torch.from_numpy(x)).numpy():
        assert_identical(found, random.uniform(random.key(-7), 500))


def test_other_generators_still_draw_anew():
    class Holder:
        random = np.random.default_rng(0).random

    for function in (lambda x: x + np.random.random(3), lambda x: x + Holder.random(3)):
        op = ow.op(function)
        assert not np.array_equal(op(np.zeros(3)), op(np.zeros(3)))


def test_numbers_depend_only_on_their_position():
    flat = random.normal(KEY, 6000, "f")
    for shape in (17,), (20, 300), (2000, 3), (3, 40, 50), (), (0, 4):
        assert_identical(random.normal(KEY, shape, "f"), flat[: math.prod(shape)].reshape(shape))
    out = np.zeros((300, 20), np.float32).T
    assert random.normal(np.repeat(KEY, 2)[::2], (20, 300), "f", out=out) is out
    assert_identical(out, flat.reshape(20, 300))


def test_loops_and_vmap():
    keys = random.split(KEY, 30)
    each = np.stack([random.uniform(key, 3) for key in keys])
    assert_identical(ow.vmap(lambda key: random.uniform(key, 3))(keys), each)
    assert_identical(ow.vmap(random.key)(np.arange(3)), np.stack([random.key(seed) for seed in range(3)]))
    assert_identical(ow.scan(lambda _, key: (0, random.uniform(key, 3)), 0, keys)[1], each)

    def walk(key, x):
        for _ in range(30):
            key, step = random.split(key)
            x = x + random.uniform(step, 3)
        return x

    np.testing.assert_allclose(ow.op(walk)(KEY, np.zeros(3)), walk(KEY, np.zeros(3)), 1e-15)
    total = ow.fori_loop(0, 30, lambda i, x: x + random.uniform(random.fold_in(KEY, i), 3), np.zeros(3))
    np.testing.assert_allclose(total, each.sum(0), 1e-15)


def test_other_libraries_get_the_same_numbers():
    x = np.ones((40, 30), np.float32)
    expected = _noisy(x, KEY, 0.5)
    tensor = _noisy(torch.from_numpy(x).requires_grad_(), random.key(torch.tensor(2024)), 0.5)
    assert tensor.requires_grad
    assert_identical(tensor.detach().numpy(), expected)
    assert_identical(np.asarray(_noisy(jax.numpy.asarray(x), jax.random.PRNGKey(2024), 0.5)), expected)
    assert_identical(_noisy(dask.array.from_array(x, (15, 20)), KEY, 0.5).compute(), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random.key(1.5), TypeError, "key: seed must be one integer"),
        (lambda: random.key(None), TypeError, "key: an operand is None"),
        (lambda: random.key(2**64), ValueError, "key: the integer .* does not fit 64 bits"),
        (lambda: random.uniform(0, 3), TypeError, r"uniform: a key is two uint32, .* use ow.random.key\(seed\)"),
        (lambda: random.normal(random.split(KEY)), TypeError, r"shape \(2, 2\); use ow.vmap"),
        (lambda: random.normal(KEY, -1), ValueError, "normal: no array can have the shape"),
        (lambda: random.uniform(KEY, 3, "int32"), TypeError, "uniform: dtype is int32; it must be one of float16"),
        (lambda: random.bernoulli(KEY, np.ones(3), 4), ValueError, "bernoulli: parameters of shape"),
        (lambda: random.integers(KEY, 3, 3), ValueError, "integers: low is 3, and high is not above it"),
        (lambda: random.integers(KEY, 2, np.array([5, 1])), ValueError, "integers: low is 2"),
        (lambda: random.integers(KEY, 0, 300, 4, "uint8"), ValueError, "integers: uint8 cannot hold 299"),
        (lambda: random.integers(KEY, 0, 2.5), TypeError, "integers: high is float64"),
        (lambda: ow.op(lambda key, n: random.integers(key, n))(KEY, 0), ValueError, "integers: low is 0"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
