import math

import ml_dtypes
import numpy as np
import pytest
from layouts import FLOATS, INTEGERS, TYPES, assert_same, held_somehow, random_shape, random_values

import opwright as ow


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_fills_are_exact_or_refused(dtype):
    x, info = np.zeros((2, 19), dtype), np.iinfo(dtype)
    for value in (info.min, info.max, 1.9, True, np.int8(3)):
        assert_same(ow.full_like(x, value), np.full_like(x, value))
        assert_same(ow.full(3, value, dtype), np.full(3, value, dtype))
    for value in (info.min - 1, info.max + 1, math.nan, math.inf, -1e30, np.float32("nan"), np.array(2.0**64)):
        for call in (lambda v: ow.full_like(x, v), lambda v: ow.full(3, v, dtype), lambda v: ow.pad(x, 1, v)):
            with pytest.raises(ValueError, match=f"{dtype} cannot hold"):
                call(value)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floating_fills_round_once_or_are_refused(dtype):
    x, largest = np.zeros(37, dtype), float(ml_dtypes.finfo(dtype).max)
    for value in (largest, -largest, math.inf, math.nan, -0.0, 0.1, 7, 1e-50):
        assert_same(ow.full_like(x, value), np.full(37, value).astype(dtype))
    for value in (2 * int(largest), -(10**400), *[largest * 1.01] * (dtype.itemsize < 8)):
        with pytest.raises(ValueError, match=f"{dtype} cannot hold"):
            ow.full_like(x, value)


def test_a_repeated_fill_checks_each_value():
    x = np.zeros(3, np.float16)
    for value in (1.0, 2.0, 1, 3):
        assert ow.full_like(x, value).tolist() == [value] * 3
    for value in (70_000.0, 70_000):
        with pytest.raises(ValueError, match="cannot hold"):
            ow.full_like(x, value)


def test_types_shapes_and_memory_order_of_fills():
    for value in (True, 3, 2.5, np.float32(2), 2**63, [1, 2, 3]):
        assert_same(ow.full((2, 3), value), np.full((2, 3), value))
    for shape in ((), 0, (2, 0), np.int64(4), [1, 2]):
        assert_same(ow.full(shape, 1.5), np.full(shape, 1.5))
    x = np.zeros((20, 30), np.float32).T
    assert ow.full_like(x, 2).strides == ow.zeros_like(x).strides == x.strides
    assert_same(ow.ones_like(x, bool), np.ones(x.shape, bool))
    assert_same(ow.zeros_like([1, 2]), [0, 0])
    assert_same(ow.full_like(x, 2, out=np.ones_like(x), accumulate=True), x + 3)
    for shape, error in ((-1, ValueError), (2.0, TypeError), ((2**40, 2**40), ValueError)):
        with pytest.raises(error, match="full"):
            ow.full(shape, 0)


@pytest.mark.parametrize("seed", range(13))
@pytest.mark.sampled(2)
def test_concatenate_stack_and_pad_agree_with_numpy(seed):
    random, dtype = np.random.default_rng(seed), TYPES[seed]
    shape = random_shape(random, random.integers(1, 4), 3000)
    axis = int(random.integers(-len(shape), len(shape)))
    x = random_values(random, shape, dtype)
    pieces = [np.take(x, random.integers(shape[axis], size=n), axis) for n in random.choice([0, 1, 3, 40], 3)]
    assert_same(ow.concatenate([held_somehow(p, random) for p in pieces], axis), np.concatenate(pieces, axis))
    for new in (axis, -1):
        assert_same(ow.stack([x, x[::-1], x], new), np.stack([x, x[::-1], x], new))
    widths = random.choice([0, 1, 2, 20], (len(shape), 2)).tolist()
    assert_same(ow.pad(held_somehow(x, random), widths, 1), np.pad(x, widths, constant_values=1))


def test_joining_promotes_and_checks():
    a, b = np.arange(6, dtype=np.int8).reshape(2, 3), np.ones((2, 3), np.float32)
    assert_same(ow.concatenate([a, b], None), np.concatenate([a, b], None))
    assert_same(ow.stack([1, 2.5]), [1, 2.5])
    assert_same(ow.pad(a[:0], (1, 2)), np.pad(a[:0], (1, 2)))
    y = np.arange(40.0)
    assert_same(ow.stack([a, b], -1), np.stack([a, b], -1))
    assert_same(ow.grad(lambda y: (ow.stack([y, y * y], -1) * np.array([3.0, 1])).sum())(y), 3 + 2 * y)
    assert_same(ow.concatenate([y[25:], y[:25]], out=y), np.roll(np.arange(40.0), 15))
    for call in (
        lambda: ow.concatenate([]),
        lambda: ow.concatenate([a, b.T]),
        lambda: ow.concatenate([a, b[0]]),
        lambda: ow.stack([a, a[:1]]),
        lambda: ow.pad(a, -1),
        lambda: ow.pad(a, [(1, 1)] * 3),
        lambda: ow.pad(a, [(1, 1), (1,)]),
    ):
        with pytest.raises(ValueError, match=r"^(concatenate|stack|pad): "):
            call()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[(name, "x") for name in ("sum", "var", "argmax", "logsumexp", "softmax", "nonzero", "argwhere", "stack")],
        *[(name, "xi") for name in ("take", "take_along_axis", "gather_nd", "full_like")],
        *[(name, "xix") for name in ("scatter_nd_add", "scatter_reduce")],
        ("pad", "x1"),
        ("scatter_nd", "ix1"),
        ("slice", "x000"),
    ],
)
def test_none_for_an_array_names_the_op(name, arguments):
    meanings = {"x": np.ones(1), "i": np.zeros((1, 1) if "_nd" in name else 1, int), "0": [0], "1": [1]}
    for missing in [position for position, letter in enumerate(arguments) if letter.isalpha()]:
        with pytest.raises(TypeError, match=f"^{name}: "):
            getattr(ow, name)(*[None if i == missing else meanings[letter] for i, letter in enumerate(arguments)])


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [("float16", [65504.0, math.inf], [65520.0, 70000]), ("int8", [127.9, -128.9], [128.0, -129.0, math.nan])],
)
def test_a_number_passed_at_run_time_is_checked_too(dtype, good, bad):
    fill, x = ow.op(lambda x, value: ow.full_like(x, value)), np.zeros(3, dtype)
    for value in good:
        assert_same(fill(x, value), ow.full_like(x, value))
    for value in bad:
        with pytest.raises(ValueError, match=f"full_like: {dtype} cannot hold"):
            fill(x, value)


def test_padding_keeps_the_memory_order():
    x = np.arange(600.0).reshape(20, 30)
    assert ow.pad(x, 2).flags.c_contiguous and ow.pad(x.T, 2).flags.f_contiguous
    assert (ow.pad(x.T, 2) == np.pad(x.T, 2)).all()


@pytest.mark.parametrize("count", [2, 6, 7])
def test_derivatives_of_a_stack_along_the_last_axis(count):
    x, weights = np.arange(1.0, 41), np.arange(count) + 1.0

    def powers(x):
        return ow.stack([np.ones(40, np.int8), *[x**n for n in range(1, count)]], -1)

    slopes = np.stack([n * x ** (n - 1) for n in range(count)], -1)
    np.testing.assert_allclose(ow.jvp(powers, (x,), (np.ones(40),))[1], slopes, rtol=1e-14)
    np.testing.assert_allclose(ow.grad(lambda x: (powers(x) * weights).sum())(x), slopes @ weights, rtol=1e-14)
    first = ow.grad(lambda x: ow.where(weights == 1, ow.stack([x, *[ow.sqrt(-x)] * (count - 1)], -1), 0).sum())
    assert_same(first(x), np.ones(40))
