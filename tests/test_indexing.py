import math
import mmap

import numpy as np
import pytest
from layouts import FLOATS, INTEGERS, TYPES, assert_same, fenced, held, held_somehow, random_shape, random_values
from ml_dtypes import bfloat16

import opwright as ow

UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def random_indices(random, extents, leading, mode):
    """An index array with a column for each extent, and which of its rows count."""
    dtype = random.choice([t for t in (*INTEGERS, *INTEGERS[2:4] * 3) if np.iinfo(t).max > max(extents, default=0) + 2])
    extents = np.array(extents, int)
    low = -extents if dtype.kind == "i" else 0
    index = random.integers(low // (1 if mode == "raise" else 8), extents + (mode == "skip"), (*leading, len(extents)))
    counts = ((index >= 0) & (index < extents)).all(-1) | (mode == "raise")
    return index.astype(dtype), counts


def drawn(seed, least_rank=1):
    random = np.random.default_rng(seed)
    shape = random_shape(random, random.integers(least_rank, 4), 6000)
    return random, random_values(random, shape, TYPES[seed % len(TYPES)]), "skip" if seed % 3 == 0 else "raise"


def in_input_order(ufunc, x, where, updates):
    """Half types are combined in float32."""
    result = x.astype(np.float32 if x.dtype in FLOATS[2:] else x.dtype)
    ufunc.at(result, where, updates.astype(result.dtype))
    return result.astype(x.dtype)


@pytest.mark.parametrize("seed", range(39))
@pytest.mark.sampled(2)
def test_gather_nd_and_scatter_nd_add_agree_with_numpy(seed):
    random, x, mode = drawn(seed)
    depth = random.integers(1, x.ndim + 1)
    leading = random_shape(random, random.choice([0, 1, 1, 1, 2]), 200_000 // math.prod(x.shape[depth:]))
    index, counts = random_indices(random, x.shape[:depth], leading, mode)
    where = tuple(index[counts].astype(int).T)
    expected = np.zeros((*leading, *x.shape[depth:]), x.dtype)
    expected[counts] = x[where]
    assert_same(ow.gather_nd(held_somehow(x, random), held_somehow(index, random), mode=mode), expected)

    updates = random_values(random, expected.shape, x.dtype)
    given = [held_somehow(array, random) for array in (x, index, updates)]
    if seed % 4:
        assert_same(ow.scatter_nd_add(*given, mode=mode), in_input_order(np.add, x, where, updates[counts]))
        assert_same(given[0].astype(x.dtype), x)
    else:
        expected = in_input_order(np.add, np.zeros_like(x), where, updates[counts])
        assert_same(ow.scatter_nd(*given[1:], x.shape, mode=mode), expected)


@pytest.mark.parametrize("seed", range(100, 126))
@pytest.mark.sampled(2)
def test_take_and_scatter_reduce_agree_with_numpy(seed):
    random, x, mode = drawn(seed)
    axis, reduce = int(random.integers(-x.ndim, x.ndim)), random.choice(list(UFUNCS)).item()
    index, counts = random_indices(
        random, [x.shape[axis]], random_shape(random, 1, 200_000 * x.shape[axis] // x.size), mode
    )
    index, before = index[:, 0], (slice(None),) * (axis % x.ndim)
    expected = np.take(x, index.astype(int) * counts, axis)
    expected[(*before, ~counts)] = 0
    assert_same(ow.take(held_somehow(x, random), held_somehow(index, random), axis, mode=mode), expected)

    updates = random_values(random, expected.shape, x.dtype)
    expected = in_input_order(UFUNCS[reduce], x, (*before, index[counts].astype(int)), updates[(*before, counts)])
    given = [held_somehow(array, random) for array in (x, index, updates)]
    assert_same(ow.scatter_reduce(*given, axis, reduce=reduce, mode=mode), expected)


@pytest.mark.parametrize("seed", range(200, 213))
def test_take_along_axis_and_flat_take_agree_with_numpy(seed):
    random, x, _ = drawn(seed)
    axis = int(random.integers(x.ndim))
    shape = [random.choice([1, 5, 40]) if i == axis else random.choice([n, n, 1]) for i, n in enumerate(x.shape)]
    index = random_indices(random, [x.shape[axis]], shape, "raise")[0][..., 0]
    given = held_somehow(x, random), held_somehow(index, random)
    assert_same(ow.take_along_axis(*given, axis), np.take_along_axis(x, index.astype(int), axis))
    assert_same(ow.take(*given), np.take(x, index.astype(int)))


@pytest.mark.parametrize("row", [(), (3,), (20,), (64,), (300,)])
@pytest.mark.parametrize("pattern", ["uniform", "sorted", "repeated"])
def test_large_scatters_and_gathers(row, pattern):
    random = np.random.default_rng(0)
    count = 1_200_001 // math.prod(row)
    x, updates = (random.standard_normal((n, *row), np.float32) for n in (count // 3, count))
    index = random.integers(len(x), size=count) if pattern != "repeated" else random.zipf(1.5, count) % len(x)
    index = np.sort(index) if pattern == "sorted" else index
    assert_same(ow.scatter_nd_add(x, index[:, None], updates), in_input_order(np.add, x, index, updates))
    assert_same(ow.gather_nd(x, index[:, None]), x[index])


@pytest.mark.parametrize("leading", [(3, 5), (40, 3), (3, 40), (700, 300)])
def test_duplicates_add_up_in_input_order_whatever_the_memory_order(leading):
    random = np.random.default_rng(0)
    index, updates = random.integers(2, size=(*leading, 1)), random.standard_normal(leading, np.float32)
    expected = in_input_order(np.add, np.zeros(2, np.float32), index[..., 0], updates)
    for order in "CF":
        assert_same(ow.scatter_nd(np.array(index, order=order), np.array(updates, order=order), (2,)), expected)


def test_half_types_add_up_in_float32():
    ones, index = np.ones(1000, bfloat16), np.zeros((1000, 1), int)
    assert ow.scatter_nd_add(np.zeros(2, bfloat16), index, ones).tolist() == [1000, 0]
    out = np.zeros(2, bfloat16)
    assert ow.scatter_nd_add(out, index, ones, out=out).tolist() == [1000, 0]


def test_an_index_with_no_columns_picks_the_whole_array():
    index = np.zeros((2, 2, 0), int)
    assert ow.scatter_nd_add(np.zeros(3, np.float32), index, np.ones((2, 2, 3), np.float32)).tolist() == [4, 4, 4]
    assert_same(ow.scatter_nd(index, np.ones((2, 2, 3), np.int8), (3,)), np.full(3, 4, np.int8))
    assert_same(ow.gather_nd(np.arange(3), index), np.broadcast_to(np.arange(3), (2, 2, 3)))
    assert_same(ow.gather_nd(np.float32(2), np.zeros(0, int)), np.float32(2))


def test_nothing_to_gather_or_scatter():
    x, none = np.arange(6.0).reshape(3, 2), np.zeros((0, 1), int)
    copy = ow.scatter_nd_add(x, none, np.zeros((0, 2)))
    assert_same(copy, x)
    assert not np.shares_memory(copy, x)
    assert_same(ow.scatter_nd_add(x, np.zeros((0, 0), int), np.zeros((0, 3, 2))), x)
    assert_same(ow.gather_nd(x, none), np.zeros((0, 2)))
    assert_same(ow.take(x, [], 1), np.zeros((3, 0)))
    assert_same(ow.take(x[:0], [0, 1], 0, mode="skip"), np.zeros((2, 2)))
    assert_same(ow.scatter_reduce(x[:0], [0, 1], x[:2], mode="skip"), x[:0])
    for empty in (x[:0], x[:, :0]):
        with pytest.raises(IndexError):
            ow.take(empty, [3], 0)
        with pytest.raises(IndexError):
            ow.scatter_reduce(empty, [3], np.zeros((1, empty.shape[1])))


def test_scatter_extremes_pass_nan_through():
    x, updates = np.array([np.nan, 0, 0]), np.array([1, np.nan, 2, -3])
    assert_same(ow.scatter_reduce(x, [0, 1, 1, 2], updates, reduce="max"), [np.nan, np.nan, 0])
    assert_same(ow.scatter_reduce(x, [0, 1, 1, 2], updates, reduce="min"), [np.nan, np.nan, -3])


BAD = [(3, "i8"), (-4, "i8"), (2**63 - 1, "i8"), (-(2**63), "i8"), (2**32, "i8"), (2**64 - 1, "u8"), (-128, "i1")]


@pytest.mark.parametrize(("value", "dtype"), BAD)
@pytest.mark.parametrize(("count", "row"), [(2, ()), (100_000, ()), (5000, (40,))])
def test_a_bad_index_raises_and_leaves_out_alone(value, dtype, count, row):
    x, index, updates = np.ones((3, *row)), np.zeros((count, 1), dtype), np.ones((count, *row))
    index[-1] = value
    for function, arguments, shape in ((ow.gather_nd, (), updates.shape), (ow.scatter_nd_add, (updates,), x.shape)):
        message = (
            rf"{function.__name__}: index\[{count - 1}, 0\] is {value}, but axis 0 of x has size 3 \(valid: -3 to 2\)"
        )
        for out in (None, np.ones(shape), *[x] * len(arguments)):
            with pytest.raises(IndexError, match=message):
                function(x, index, *arguments, out=out)
            assert out is None or (out == 1).all()
    assert ow.gather_nd(x, index, mode="skip").sum() == (count - 1) * math.prod(row)
    assert ow.scatter_nd_add(x, index, updates, mode="skip").sum() == (count + 2) * math.prod(row)


def test_every_column_and_every_op_checks_its_indices():
    x = np.ones((4, 2))
    with pytest.raises(IndexError, match=r"index\[1, 1\] is 2, but axis 1 of x has size 2"):
        ow.gather_nd(x, [[3, 1], [0, 2]])
    for call in (
        lambda: ow.take(x, [8]),
        lambda: ow.take(x, 2**70, 0),
        lambda: ow.take_along_axis(x, np.full((4, 1), 2), 1),
        lambda: ow.scatter_reduce(x, [4], x[:1], reduce="max"),
        lambda: ow.scatter_nd([[0, 2]], [1.0], (4, 2)),
        lambda: ow.op(lambda x, i: ow.where(i < 4, ow.take(x[:, 0], i), 0))(x, np.array([9])),
        lambda: ow.grad(lambda x, i: x[i].sum())(x, np.array([9])),
    ):
        with pytest.raises(IndexError):
            call()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: ow.gather_nd(x, [[0.0]]), TypeError),
        (lambda x: ow.take(x, [True]), TypeError),
        (lambda x: ow.gather_nd(x, [[0, 0, 0]]), ValueError),
        (lambda x: ow.gather_nd(x, 0), ValueError),
        (lambda x: ow.take(x, [0], 2), ValueError),
        (lambda x: ow.take(x, [0], mode="clip"), ValueError),
        (lambda x: ow.take_along_axis(x, [0], 0), ValueError),
        (lambda x: ow.scatter_nd_add(x, [[0]], np.ones((1, 3), int)), ValueError),
        (lambda x: ow.scatter_nd_add(x, [[0]], np.ones((1, 2))), TypeError),
        (lambda x: ow.scatter_reduce(x, [0], x[:1], reduce="mean"), ValueError),
        (lambda x: ow.scatter_reduce(x, [[0]], x[:1]), ValueError),
        (lambda x: ow.scatter_nd([[0]], x[:1], (-1, 2)), ValueError),
        (lambda x: ow.slice(x, [0, -2], [0, 0], [1, 1]), ValueError),
        (lambda x: ow.slice(x, [2], [0], [1]), ValueError),
        (lambda x: ow.slice(x, [0], [0, 1], [1]), ValueError),
        (lambda x: ow.slice(x, [0], [0.5], [1]), TypeError),
        (lambda x: ow.strided_slice(x, [0], [0], [1], [0]), ValueError),
    ],
)
def test_bad_arguments_name_the_op(call, error):
    with pytest.raises(error, match=r"^(gather|take|scatter|slice|strided)\w*: "):
        call(np.ones((4, 2), int))


def test_out_may_be_an_operand():
    random = np.random.default_rng(0)
    x, index = random.standard_normal((50, 20)), random.integers(50, size=(50, 1))
    for updates_are_x in (False, True):
        y, updates = x.copy(), x if updates_are_x else x * 2
        assert ow.scatter_nd_add(y, index, y if updates_are_x else updates, out=y) is y
        assert_same(y, in_input_order(np.add, x, index[:, 0], updates))
    y = x.copy()
    assert_same(ow.scatter_nd_add(y, index, x, out=y, accumulate=True), x + in_input_order(np.add, x, index[:, 0], x))
    y = x.copy()
    assert_same(ow.scatter_nd_add(y, index, x, out=y[::-1]), in_input_order(np.add, x, index[:, 0], x))
    y = x.copy()
    assert_same(ow.gather_nd(y, index, out=y), x[index[:, 0]])
    order = random.permutation(50)
    expected = order[order]
    assert_same(ow.take(order, order, out=order), expected)


@pytest.mark.parametrize("layout", ["packed", "transposed", "stepped", "swapped"])
def test_a_scatter_in_place(layout):
    random = np.random.default_rng(0)
    values, index = random.standard_normal((50, 20)), random.integers(50, size=30)
    updates, x = values[:30] * 3, held(values, layout)
    assert ow.scatter_reduce(x, index, updates, reduce="max", out=x) is x
    expected = in_input_order(np.maximum, values, index, updates)
    assert_same(x.astype(float), expected)
    ow.scatter_nd_add(x, np.zeros((0, 1), int), np.zeros((0, 20)), out=x)
    ow.scatter_nd_add(x, np.zeros((1, 0), int), values[None], out=x)
    assert_same(x.astype(float), expected + values)


def test_a_scatter_in_place_touches_only_what_it_updates():
    ow.devices()  # plug-ins register kernels, which must not matter here
    x = fenced(np.zeros(3 * mmap.PAGESIZE, np.uint8), "after")
    beyond = np.lib.stride_tricks.as_strided(x, (x.size + mmap.PAGESIZE,))  # its end cannot be read
    ow.scatter_nd_add(beyond, [[5], [5]], np.ones(2, np.uint8), out=beyond)
    assert x.sum() == x[5] == 2


@pytest.mark.parametrize("seed", range(300, 313))
def test_slices_and_their_gradients_clamp_as_python_does(seed):
    random, values, _ = drawn(seed)
    x = held_somehow(values.astype(FLOATS[seed % 4]) if seed % 2 else values, random)
    axes = [int(axis) - x.ndim * (seed % 2) for axis in random.permutation(x.ndim)[: random.integers(1, x.ndim + 1)]]
    steps = [1 if seed % 3 == 0 else int(random.choice([1, 2, 5, -1, -3])) for _ in axes]
    bounds = [[int(random.choice([0, 1, -(2**70)])), int(random.choice([-1, 9, 2**63]))][:: np.sign(s)] for s in steps]
    key = [slice(None)] * x.ndim
    for axis, (start, end), step in zip(axes, bounds, steps, strict=True):
        key[axis] = slice(start, end, step)
    function, lists = ow.strided_slice, [axes, *map(list, zip(*bounds, strict=True)), steps]
    if seed % 3 == 0:
        function, lists = ow.slice, lists[:3]
    expected, view = x[tuple(key)], function(x, *lists)
    assert view.__array_interface__ == expected.__array_interface__
    assert_same(function(x, *lists, out=np.empty(expected.shape, x.dtype.newbyteorder("="))), expected)
    if x.dtype in FLOATS:
        gradient = np.zeros(x.shape, x.dtype)
        gradient[tuple(key)] = expected
        assert_same(ow.kernel(f"{function.__name__}_grad")(x, expected, *lists), gradient)


def test_a_slice_of_a_tensor_is_a_view():
    torch = pytest.importorskip("torch")
    x = torch.arange(12.0).reshape(3, 4)
    view = ow.strided_slice(x, [1], [1], [9], [2])
    assert view.tolist() == x[:, 1::2].tolist()
    assert view.data_ptr() == x[:, 1::2].data_ptr()
    assert ow.strided_slice(x, [0], [-1], [-9], [-1]).tolist() == x.flip(0).tolist()
