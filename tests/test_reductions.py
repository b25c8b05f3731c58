import math
import pickle

import numpy as np
import pytest
from layouts import (
    FLOATS,
    TYPES,
    assert_close,
    assert_same,
    held_somehow,
    random_axes,
    random_shape,
    random_values,
)
from ml_dtypes import bfloat16, finfo
from scipy import special

import opwright as ow

INF, NAN = math.inf, math.nan
WIDE = np.longdouble


def f32(values):
    return np.array(values, np.float32)


def drawn(seed, types, most=60_000):
    random = np.random.default_rng(seed)
    dtype = types[seed % len(types)]
    values = random_values(random, random_shape(random, random.choice([0, 1, 2, 2, 3, 3, 4]), most), dtype)
    return random, values, random_axes(random, values.ndim), bool(random.integers(2))


def widened(values):
    return values.astype(np.float64).astype(WIDE)


def logsumexp(x, axis, b=None, keepdims=False):
    """SciPy gives an array of rank 0 an axis."""
    return special.logsumexp(x, axis, b, keepdims).reshape(np.shape(np.sum(x, axis, keepdims=keepdims)))


def floating(dtype):
    return dtype if dtype in FLOATS else np.dtype(np.float64)


def along_every_path(row, filler):
    """(array, axis, index of the result): `row` alone, and among `filler` in each kind of schedule."""
    row = np.asarray(row)
    yield row, None, ()
    yield np.tile(row, (40, 1)), 1, 39
    for length, place in ((37, 0), (700, 450), (70_000, 70_000 - len(row))):
        long = np.full(length, filler, row.dtype)
        long[place : place + len(row)] = row
        yield long, 0, ()
        yield np.tile(long[:, None], (1, 19)), 0, 18


@pytest.mark.parametrize("seed", range(39))
def test_sum_and_mean_agree_with_a_wider_type(seed):
    random, values, axis, keepdims = drawn(seed, [*TYPES[:2], *TYPES])
    x = held_somehow(values, random)
    if values.dtype in FLOATS:
        size = abs(widened(values)).sum(axis, keepdims=keepdims)
        exact = widened(values).sum(axis, keepdims=keepdims)
        assert_close(ow.sum(x, axis, keepdims=keepdims), exact, values.dtype, 3, size)
    else:
        assert_same(ow.sum(x, axis, keepdims=keepdims), values.sum(axis, keepdims=keepdims))
    if seed % 2:
        size = abs(widened(values)).mean(axis)
        assert_close(ow.mean(x, axis), widened(values).mean(axis), floating(values.dtype), 4, size)


@pytest.mark.parametrize("seed", range(100, 139))
@pytest.mark.sampled(2)
def test_extremes_and_their_positions_agree_with_numpy(seed):
    random, values, axis, keepdims = drawn(seed, TYPES)
    if values.dtype in FLOATS and seed % 2:
        values = np.where(random.random(values.shape) < 0.01, NAN, np.round(values) + 0.0).astype(values.dtype)
    x, name = held_somehow(values, random), ["max", "min"][seed // 13 % 2]
    plain = values.astype(np.float32) if values.dtype == bfloat16 else values
    expected = np.asarray(getattr(np, name)(plain, axis, keepdims=keepdims)).astype(values.dtype)
    assert_same(getattr(ow, name)(x, axis, keepdims=keepdims), expected)
    one = axis[0] if isinstance(axis, tuple) and axis else None if axis == () else axis
    expected = getattr(np, f"arg{name}")(plain, one, keepdims=keepdims)
    assert_same(getattr(ow, f"arg{name}")(x, one, keepdims=keepdims), expected)


@pytest.mark.parametrize("seed", range(200, 213))
def test_any_and_all_agree_with_numpy(seed):
    random, values, axis, keepdims = drawn(seed, TYPES)
    rare = random.random(values.shape) < 2 * np.sum(values, axis).size / values.size
    for name, chosen in (("any", rare), ("all", ~rare)):
        x = np.where(chosen, values, np.zeros_like(values))
        found = getattr(ow, name)(held_somehow(x, random), axis, keepdims=keepdims)
        assert_same(found, getattr(np, name)(x != 0, axis, keepdims=keepdims))


@pytest.mark.parametrize("seed", range(300, 321))
def test_prod_agrees_with_a_wider_type(seed):
    random, values, axis, keepdims = drawn(seed, [*FLOATS, *FLOATS, *TYPES], 5000)
    if values.dtype not in FLOATS:
        values = values | np.ones_like(values)  # odd, so that wrapping never gives 0
        assert_same(ow.prod(held_somehow(values, random), axis), np.prod(values, axis))
        return
    values = np.asarray(np.exp(0.1 * widened(values)) * random.choice([-1, 1], values.shape), float).astype(
        values.dtype
    )
    exact = widened(values).prod(axis, keepdims=keepdims)
    found = ow.prod(held_somehow(values, random), axis, keepdims=keepdims)
    assert_close(found, exact, values.dtype, 2 * math.sqrt(values.size / exact.size))


@pytest.mark.parametrize("seed", range(400, 414))
@pytest.mark.sampled(2)
def test_var_and_norm_agree_with_a_wider_type(seed):
    random, values, axis, keepdims = drawn(seed, [*FLOATS, np.dtype("int32"), np.dtype("uint8"), np.dtype(bool)])
    x, wide, dtype = held_somehow(values, random), widened(values), floating(values.dtype)
    assert_close(ow.norm(x, axis, keepdims=keepdims), np.sqrt((wide * wide).sum(axis, keepdims=keepdims)), dtype)
    assert_close(ow.var(x, axis), wide.var(axis), dtype, 6, (wide * wide).mean(axis))
    assert_close(ow.std(x, axis), wide.std(axis), dtype, 6, np.sqrt((wide * wide).mean(axis)))


@pytest.mark.parametrize("seed", range(500, 530))
@pytest.mark.sampled(2)
def test_logsumexp_and_the_softmaxes_agree_with_a_wider_type(seed):
    random, values, axis, keepdims = drawn(seed, [*FLOATS, *FLOATS, np.dtype("int8"), np.dtype(bool)])
    x, wide, dtype = held_somehow(values, random), widened(values), floating(values.dtype)
    shifted = wide - wide.max(axis, keepdims=True)
    logs = shifted - logsumexp(shifted, axis, keepdims=True)
    exact = logsumexp(wide, axis, keepdims=keepdims)
    assert_close(ow.logsumexp(x, axis, keepdims=keepdims), exact, dtype, 3, abs(exact) + 1)
    if seed % 3 == 1:
        assert_close(ow.softmax(x, axis), np.exp(logs), dtype, 4, np.exp(logs) * (1 - shifted / 4))
    if seed % 3 == 2:
        assert_close(ow.log_softmax(x, axis), logs, dtype, 8)


@pytest.mark.parametrize("seed", range(600, 606))
def test_weighted_logsumexp_agrees_with_scipy(seed):
    random, values, axis, keepdims = drawn(seed, FLOATS[:3])
    b = random.choice([0, 0.5, 1, 30], values.shape[seed % 2 :]).astype(values.dtype)
    exact = logsumexp(widened(values), axis, widened(b), keepdims)
    found = ow.logsumexp(held_somehow(values, random), axis, b=b, keepdims=keepdims)
    assert_close(found, exact, values.dtype, 4, abs(exact) + 3)


def test_weights_at_their_edges():
    assert ow.logsumexp(f32([INF, NAN, 1]), b=f32([0, 0, 1])) == 1
    assert ow.logsumexp(f32([1, 2, 3]), b=f32([0, 0, 0])) == -INF
    assert ow.logsumexp(f32([INF, 2, 3]), b=f32([2, 1, 0])) == INF
    assert np.isnan(ow.logsumexp(f32([1, 2, 3]), b=f32([1, NAN, 1])))
    assert ow.logsumexp(f32([0, -45, -INF]), b=f32([1, 2, 1])) == pytest.approx(2 * math.exp(-45), rel=1e-6, abs=0)
    assert ow.logsumexp(f32([1, 2]), b=2) == pytest.approx(special.logsumexp([1, 2], b=2))
    with pytest.raises(ValueError, match=r"b\[1\] is -2"):
        ow.logsumexp(f32([1, 2, 3]), b=f32([1, -2, 1]))


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([-INF, -INF, -INF], -INF),
        ([INF, 1, -INF], INF),
        ([INF, 1, INF], INF),
        ([INF, NAN, 1], NAN),
        ([-INF, -INF, NAN], NAN),
        ([NAN, 1, 2], NAN),
        ([0, -45, -INF], math.exp(-45)),
        ([-80, -80, 0], 2 * math.exp(-80)),
        ([-100, -INF, 0], math.exp(-100)),
        ([3e38, -3e38, 3e38], 3e38),
        ([-3e38, -3e38, -INF], -3e38),
        ([-1e9, -1e9, -1e9], -1e9 + math.log(3)),
    ],
)
def test_logsumexp_at_its_edges(row, expected, dtype):
    for x, axis, place in along_every_path(np.array(row, dtype), -INF):
        assert_close(ow.logsumexp(x, axis)[place], expected, dtype, 2)


@pytest.mark.parametrize(
    ("row", "weights"),
    [
        ([-INF, -INF, -INF], [0, 0, 0]),
        ([0, -INF, -INF], [1, 0, 0]),
        ([INF, 1, INF], [0.5, 0, 0.5]),
        ([-1e9, -1e9, -1e9], [1 / 3] * 3),
        ([3e38, -3e38, 3e38], [0.5, 0, 0.5]),
        ([0, -45, -100], [1, math.exp(-45), math.exp(-100)]),
        ([1, NAN, INF], [NAN] * 3),
    ],
)
def test_softmax_is_the_gradient_of_logsumexp_at_the_edges(row, weights):
    for (x, axis, _), (expected, _, _) in zip(
        along_every_path(f32(row), -INF), along_every_path(np.array(weights, float), weights[0] * 0), strict=True
    ):
        assert_close(ow.softmax(x, axis), expected, np.float32, 2)
        result, pullback = ow.vjp(ow.logsumexp, x, axis)
        assert_close(pullback(np.ones_like(result))[0], expected, np.float32, 2)


def test_log_softmax_at_its_edges():
    assert_close(ow.log_softmax(f32([0, -45, -INF])), [-math.exp(-45), -45, -INF], np.float32)
    assert_close(ow.log_softmax(f32([-INF, -INF, -INF])), [-INF] * 3, np.float32)
    assert_close(ow.log_softmax(f32([INF, 0, INF])), [-math.log(2), -INF, -math.log(2)], np.float32)
    assert_close(ow.log_softmax(f32([1e9, 1e9, 1e9])), [-math.log(3)] * 3, np.float32)


def test_half_types_round_only_their_results():
    assert ow.logsumexp(np.zeros(70_000, np.float16)) == np.float16(11.156)
    assert_same(ow.softmax(np.zeros(1024, bfloat16)), np.full(1024, 1 / 1024, bfloat16))
    assert ow.prod(np.array([300, 300, 0.001], np.float16)) == np.float16(90.06)
    assert ow.sum(np.ones((1000, 3), bfloat16), 0).tolist() == [1000] * 3
    assert ow.mean(np.full(70_000, 60_000, np.float16)) == 60_000
    assert ow.norm(np.full(4, 3000, np.float16)) == 6000


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((200_000, 2), 0), ((2, 200_000), 1), ((200_000, 20), 0), ((3_000_000,), 0), ((50_000, 3, 4), (0, 2))],
)
def test_long_sums_do_not_drift(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    assert_close(ow.sum(x, axis), x.sum(axis, dtype=WIDE), np.float32, 2)


@pytest.mark.parametrize(
    ("name", "filler", "row", "expected"),
    [
        ("sum", 0, [INF, 1, 2], INF),
        ("sum", 0, [INF, 1, -INF], NAN),
        ("sum", 0, [3e38, 3e38, 3e38], INF),
        ("max", -INF, [1, NAN, INF], NAN),
        ("max", -INF, [-INF, -INF, -INF], -INF),
        ("min", INF, [1, -INF, NAN], NAN),
        ("prod", 1, [1e30, 1e30, 1e-30], 1e30),
        ("prod", 1, [1e-30, -1e-30, 1e30], -1e-30),
        ("prod", 1, [1e-30, 1e-30, INF], INF),
        ("prod", 1, [1e30, 1e30, 0], 0),
        ("prod", 1, [2.0**-149, 2.0**100, 2.0**50], 2),
        ("prod", 1, [1e-21, 1e-21, 1], 1e-42),
        ("prod", 1, [1e30, -1e30, 1], -INF),
        ("prod", 1, [0, 2, INF], NAN),
        ("norm", 0, [3e30, 0, 4e30], 5e30),
        ("norm", 0, [3e-30, 0, -4e-30], 5e-30),
        ("norm", 0, [3 * 2.0**-149, 0, 4 * 2.0**-149], 5 * 2.0**-149),
        ("norm", 0, [0, 0, 0], 0),
        ("norm", 0, [1, -INF, 0], INF),
        ("norm", 0, [1, NAN, 0], NAN),
    ],
)
def test_special_values_in_any_place(name, filler, row, expected):
    for x, axis, place in along_every_path(f32(row), filler):
        assert_close(getattr(ow, name)(x, axis)[place], expected, np.float32)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_a_product_does_not_overflow_on_the_way(dtype):
    random = np.random.default_rng(0)
    for reach, shape in ((2, (20_000, 2)), (100, (5000, 20)), (10, (8, 40)), (120, (3, 40)), (30, (150_000,))):
        exponents = np.sort(random.integers(0, reach, shape), axis=0)
        x = np.ldexp(1.0, np.concatenate([exponents, -exponents])).astype(dtype)
        assert_same(ow.prod(x, 0), np.ones(shape[1:], dtype))
        assert_same(ow.prod(np.ascontiguousarray(x[::-1].T), -1), np.ones(shape[1:], dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("length", [200, 40_000])
def test_plain_arithmetic_is_not_trusted_near_the_ends_of_the_range(dtype, transposed, length):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    factors, terms = np.ones((20, length), dtype), random.uniform(1, 2, (20, length)).astype(dtype)
    # In one lane, the product sinks among the subnormals and loses bits, and then comes back.
    factors[7, 0:193:64] = info.tiny * 1.2345678, 2.0**-20, 2.0**20, 1 / info.tiny
    for row, power in enumerate([0.9, 0.5, 0.26, 0.24, -0.24, -0.26, -0.5, -0.9]):
        terms[row] *= 2.0 ** int(power * info.maxexp)
        terms[row + 8, length // 2 :] = terms[row, length // 2 :]
    if transposed:
        factors, terms = np.asfortranarray(factors), np.asfortranarray(terms)
    assert_close(ow.prod(factors, 1), factors.astype(WIDE).prod(1), dtype, 1)
    assert_close(ow.norm(terms, 1), np.sqrt((terms.astype(WIDE) ** 2).sum(1)), dtype, 3)


def test_the_first_extreme_wins():
    for x, axis, place in along_every_path(f32([1, 5, 5]), 1):
        assert ow.argmax(x, axis)[place] == np.argmax(x, axis)[place]
        assert ow.argmax(np.full_like(x, -INF), axis)[place] == 0


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3), (40, 0, 2)])
def test_reductions_over_nothing(shape):
    x, axis = np.empty(shape, np.float32), shape.index(0)
    kept = shape[:axis] + shape[axis + 1 :]
    for name, value in (("sum", 0), ("prod", 1), ("logsumexp", -INF), ("norm", 0), ("mean", NAN), ("var", NAN)):
        assert_same(getattr(ow, name)(x, axis), np.full(kept, value, np.float32))
    assert_same(ow.any(x, axis), np.zeros(kept, bool))
    assert_same(ow.all(x, axis), np.ones(kept, bool))
    assert_same(ow.softmax(x, axis), x)
    assert_same(ow.log_softmax(x), x)
    assert_same(ow.sum(x, ()), x)
    for name in ("max", "min", "argmax", "argmin"):
        with pytest.raises(ValueError, match=f"{name}: there are no elements"):
            getattr(ow, name)(x, axis)


def test_dtype_sets_the_result_and_the_precision():
    x = np.full(4097, 1 + 2.0**-10, np.float16)
    assert_same(ow.sum(x, dtype=np.float64), np.float64(4097 * (1 + 2.0**-10)))
    assert_same(ow.mean(np.arange(4), dtype="float32"), np.float32(1.5))
    assert_same(ow.sum(np.array([1e10, 1, -1e10]), dtype=np.float32), np.float32(1))
    assert_same(ow.sum(np.array([100, 100], np.int8), dtype=np.int8), np.int8(-56))
    assert_same(ow.softmax(x[:4], dtype=np.float32), f32([0.25] * 4))
    assert_same(ow.var(np.arange(4.0), ddof=1), np.float64(5 / 3))
    with pytest.raises(TypeError, match="floating"):
        ow.logsumexp(x, dtype=np.int32)


@pytest.mark.parametrize("name", ["sum", "prod", "max", "logsumexp", "softmax", "var", "argmin"])
def test_bad_axes_and_pickling(name):
    function = pickle.loads(pickle.dumps(getattr(ow, name)))
    for axis, error in ((2, ValueError), (-3, IndexError), ((0, -2), ValueError), (1.0, TypeError), (True, TypeError)):
        with pytest.raises(error, match=name):
            function(np.ones((2, 3)), axis)


@pytest.mark.parametrize("name", ["sum", "logsumexp", "softmax"])
def test_out_may_be_strided_or_overlap_the_input(name):
    function, x = getattr(ow, name), np.random.default_rng(0).standard_normal((300, 300))
    for axis in (0, 1):
        expected = function(x, axis)
        out = np.ones((*expected.shape, 2))[..., 0]
        assert function(x, axis, out=out, accumulate=True) is out
        np.testing.assert_allclose(out, expected + 1, rtol=1e-12)
        y = x.copy()
        np.testing.assert_allclose(function(y, axis, out=y if name == "softmax" else y[5]), expected, rtol=1e-12)
    with pytest.raises(ValueError, match="out has shape"):
        function(x, 0, out=np.empty(7))
    with pytest.raises(ValueError, match="out has shape"):
        function(x[:1], 1, out=np.empty((300, 300)))


def test_more_elements_than_32_bits_count():
    ones = np.broadcast_to(np.ones(1 << 16, bool), ((1 << 15) + 1, 1 << 16))
    assert ow.sum(ones) == ones.size > 1 << 31
    rows = np.broadcast_to(np.arange(len(ones), dtype=np.uint16)[:, None], ones.shape)
    assert ow.argmax(rows) == 1 << 31


@pytest.mark.parametrize("dtype", ["bool", "float32"])
def test_any_and_all_end_early_and_only_then(dtype):
    x = np.zeros(3_000_001, dtype)
    for place in (None, 0, 70_000, 1_500_000, -1, None):  # the pool keeps the partial states of the last call
        x[:] = 0
        if place is not None:
            x[place] = 1
        assert ow.any(x) == ow.max(x) == (place is not None)
        assert ow.all(1 - x) == ow.min(x == 0) == (place is None)
        assert ow.op(lambda x: (x.any(), x.sum()))(x) == (place is not None, x.sum())


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int64"])
@pytest.mark.sampled(2)
def test_positions_among_many_ties(dtype):
    random = np.random.default_rng(0)
    for shape in ((70_001,), (300, 81), (3, 20_000), (40, 50, 60)):
        x = random.integers(0, 3, shape).astype(dtype)
        for y in (x, x.T, x[::-1], x * 0, np.where(random.random(shape) < 0.01, NAN, x) if "float" in dtype else x):
            for axis in (None, 0, -1):
                assert_same(ow.argmax(y, axis), np.argmax(y, axis))
                assert_same(ow.argmin(y, axis), np.argmin(y, axis))


@pytest.mark.parametrize("dtype", ["float32", "int32", "float16"])
def test_any_and_all_convert_a_truth(dtype):
    x = np.array([[1.0, -1], [0, 0.25], [0, 0]])
    for ours, right in (ow.any, np.any), (ow.all, np.all):
        np.testing.assert_array_equal(ours(x, 1, dtype=dtype), right(x, 1).astype(dtype), strict=True)


@pytest.mark.parametrize("shape", [(3_000_000,), (7, 100_000), (3, 2, 70_000)])
def test_a_row_of_truths_that_is_settled_early(shape):
    random = np.random.default_rng(0)
    for share in (0, 1e-5, 0.5):
        x = random.random(shape) < share
        for held in (x, x[..., ::-1], x.T, ~x):
            for axis in (0, -1, None):
                for name in ("argmax", "argmin", "any", "all"):
                    assert_same(getattr(ow, name)(held, axis), getattr(np, name)(held, axis))


@pytest.mark.parametrize(("dtype", "edge"), [(np.float16, 65520), (bfloat16, 2.0**128 - 2.0**119)])
def test_a_half_value_is_infinite_once_its_type_cannot_hold_it(dtype, edge):
    largest = float(finfo(dtype).max)
    h = np.array([largest, -largest, 1, NAN], dtype)
    for step in (0, 0.49, 0.51):
        added = np.array([step, -step, 0, 0]) * 2 * (edge - largest)
        found = ow.op(lambda h, a: (ow.isinf(h + a), ow.isfinite(h + a)))(h, added.astype(dtype))
        with np.errstate(over="ignore"):
            right = h + added.astype(dtype)
        assert_same(found[0], np.isinf(right))
        assert_same(found[1], np.isfinite(right))
        assert found[0][0] == (step > 0.5)
