"""What every schedule promises: bits that depend on no thread count or address, and no access out of bounds."""

import numpy as np
import processes
import pytest
from layouts import assert_same, fenced, held

import opwright as ow
from opwright.backends.cpu.target import host_target


@pytest.fixture
def restored_threads():
    before = ow.get_num_threads()
    yield
    ow.set_num_threads(before)


def _everything(arrays):
    flat, wide, tall, cube, index = arrays
    yield from (ow.sum(flat), ow.logsumexp(flat), ow.prod(1 + flat / 1000), ow.softmax(flat), ow.var(flat))
    for x in (wide, tall, cube):
        for axis in (0, -1):
            yield from (ow.sum(x, axis), ow.logsumexp(x, axis))
    yield from (ow.sum(cube, (0, 2)), ow.log_softmax(cube, 1), ow.grad(ow.logsumexp)(cube))
    for updates in (flat, tall, cube, cube.reshape(-1, 50)):
        for slots in (5, 400_000 * len(updates) // updates.size):
            yield ow.scatter_nd(index[: len(updates), None] % slots, updates, (slots, *updates.shape[1:]))


def test_bits_depend_on_neither_threads_nor_addresses(restored_threads):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(s, np.float32) for s in (900_001, (3, 300_001), (300_001, 3), (90, 100, 110))]
    arrays.append(random.integers(1 << 30, size=900_001))
    results = []
    for threads, layout in ((1, "packed"), (2, "unaligned"), (7, "packed")):
        ow.set_num_threads(threads)
        results.append([result.tobytes() for result in _everything([held(array, layout) for array in arrays])])
    assert [position for position, bits in enumerate(zip(*results, strict=True)) if len(set(bits)) > 1] == []


LENGTHS = [*range(17, 150), 255, 256, 257, 1023, 1025, 4097]


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8"])
@pytest.mark.sampled(3)
def test_no_tail_reaches_past_an_array(dtype, side):
    random = np.random.default_rng(0)
    for length in LENGTHS:
        x = fenced(random.integers(4, size=length).astype(dtype), side)
        assert ow.sum(x) == np.sum(x, dtype=float).astype(ow.sum(x).dtype)
        assert ow.max(x[::-1]) == x.max()
        assert ow.max(x[(length + 1) % 2 :: 2]) == x[(length + 1) % 2 :: 2].max()
        index = fenced(random.permutation(length).astype(np.int32), side)
        out = fenced(np.zeros_like(x), side)
        assert_same(ow.take(x, index, out=out), x[index])
        assert_same(ow.scatter_nd(index[:, None], x, (length,), out=out)[index], x)
        if dtype != "uint8":
            assert ow.softmax(x, out=out).sum(dtype=float) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("row", [2, 3, 7, 16, 17, 40])
@pytest.mark.sampled(2)
def test_no_row_reaches_past_an_array(row, side):
    random = np.random.default_rng(0)
    for length in [1, *range(17, 67)]:
        x = fenced(random.integers(4, size=(length, row)).astype(np.float32), side)
        for axis in (0, 1):
            assert_same(ow.sum(x, axis, out=fenced(x.max(axis), side)), x.sum(axis))
        assert_same(ow.sum(x[:, 1:], 1), x[:, 1:].sum(1))
        out, index = fenced(np.zeros_like(x), side), fenced(random.permutation(length), side)
        np.testing.assert_allclose(ow.softmax(x, out=out).sum(1), 1, rtol=1e-5)
        assert_same(ow.take(x, index, 0, out=out), x[index])
        assert_same(ow.scatter_nd(index[:, None], x, x.shape, out=out)[index], x)


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("row", [(), (3,), (40,)])
def test_a_bad_index_is_never_followed(row, side):
    x = fenced(np.ones((20, *row), np.float32), side)
    for bad in (20, -21, 1000, -1000, 2**40, -(2**62)):
        index, updates = np.array([0, 19, bad] * 11), np.ones((33, *row), np.float32)
        assert ow.take(x, index, 0, mode="skip").sum() == 22 * x[0].size
        out = fenced(np.zeros_like(x), side)
        assert ow.scatter_nd(index[:, None], updates, x.shape, mode="skip", out=out).sum() == 22 * x[0].size
        with pytest.raises(IndexError):
            ow.take(x, index, 0)
        with pytest.raises(IndexError):
            ow.scatter_reduce(x, index, updates)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
@pytest.mark.parametrize("name", ["sum", "max", "argmin", "norm", "prod", "logsumexp"])
def test_a_row_has_the_same_bits_alone_and_among_many(name, dtype):
    """A gradient recomputes such results in tiles of another size, and compares them with the forward pass's."""
    random, op = np.random.default_rng(0), getattr(ow, name)
    for length in (17, 32, 63, 64, 65, 129, 256, 257, 1024):
        x = fenced(random.uniform(0.5, 3, (random.integers(65, 130), length)).astype(dtype), "after")
        if dtype != "uint8":
            x[3], x[20, -1], x[21, 0], x[40, 5] = 0, np.nan, np.inf, np.finfo(dtype).max / 2
        assert_same(op(x, 1), np.array([op(row) for row in x]))


@pytest.mark.parametrize("row", [4, 10, 40, 300])
def test_operands_in_two_memory_orders(row):
    random = np.random.default_rng(0)
    x, updates = (np.asfortranarray(random.integers(9, size=(n, row)).astype(np.float32)) for n in (700, 3001))
    index, expected = random.integers(700, size=3001), x.copy("C")
    np.add.at(expected, index, updates)
    assert_same(ow.scatter_reduce(x, index, updates), expected)
    assert_same(ow.take(x, index, 0), x[index])
    assert_same(ow.op(lambda a, b: (a * b).sum(1))(expected, x), (expected * x).sum(1))
    others = [x + shift for shift in range(6)]  # more than are staged
    assert_same(ow.op(lambda *arrays: sum(arrays))(*others, out=expected), sum(others))


@pytest.mark.parametrize("distinct", [(1, 40, 50), (30, 1, 50), (30, 40, 1), (1, 1, 1)])
@pytest.mark.sampled(2)
def test_elements_that_a_broadcast_repeats_are_computed_once(distinct):
    random = np.random.default_rng(0)
    x, y = np.broadcast_to(random.integers(-3, 4, distinct).astype(float), (30, 40, 50)), random.random((30, 40, 50))
    index, packed = random.integers(40, size=25), x.copy()
    mixed = ow.op(lambda x, y: (ow.exp(x.T)[5:] + y.T[5:], ow.take(x * 2, index, 1), (x * x).reshape(60, -1).sum(0)))
    for found, expected in zip(mixed(x, y), mixed(packed, y), strict=True):
        assert_same(found, expected)
    for axis in (0, 2, (0, 1), None):
        for op in (
            ow.sum,
            ow.var,
            ow.min,
            ow.any,
            ow.argmax,
            ow.softmax,
            ow.grad(lambda x, *, axis: ow.max(x, axis).sum()),
        ):
            np.testing.assert_allclose(op(x, axis=axis), op(packed, axis=axis), rtol=1e-14)
        for dtype in (np.int8, np.complex64):
            typed = np.broadcast_to(x[: distinct[0], : distinct[1], : distinct[2]].astype(dtype), x.shape)
            assert np.array_equal(ow.sum(typed, axis, dtype=dtype), typed.sum(axis, dtype))
    assert_same(ow.sin(x, out=y.copy(), accumulate=True), y + ow.sin(packed))
    assert distinct == (1, 1, 1) or "30 x 40 x 50: input0 -> result0; fused: sin" not in ow.explain(ow.sin, x)


@pytest.mark.parametrize(("row", "dtype"), [(3, "float64"), (21, "float32"), (131, "int16"), (20, "complex64")])
def test_short_rows_of_a_result_too_large_for_the_cache(row, dtype):
    rows = (25 << 20) // (row * np.dtype(dtype).itemsize) + 1
    x, bias = np.resize(np.arange(1009).astype(dtype), (rows, row)), np.arange(row).astype(dtype)
    for side in ("before", "after"):
        assert np.array_equal(ow.add(x, bias, out=fenced(np.zeros_like(x), side)), x + bias)


def test_a_gather_of_rows_also_makes_the_checks_along_them():
    x, index, exponents = np.full((50, 40), 2), np.arange(30), np.ones((30, 40), int)
    exponents[3, 5] = -1
    with pytest.raises(ValueError, match="power -1"):
        ow.op(lambda x, i, y: x[i] ** y)(x, index, exponents)
    with pytest.raises(IndexError):
        ow.op(lambda x, i, j: (x[i] * (j >= 0), x[0][j]))(x, index, np.arange(1, 41))


def test_kernels_need_little_stack():
    def child():
        import threading

        x, found = np.ones((300, 300), complex), []

        def work():
            found.extend(
                [ow.multiply(x, x.T).sum(), ow.add(x.real, x.real.T).sum(), ow.logsumexp(x.real[:, :40], 1).size]
            )

        work()
        threading.stack_size(64 << 10)
        (thread := threading.Thread(target=work)).start()
        thread.join()
        assert found == [90_000, 180_000, 300] * 2

    processes.run(child, OPWRIGHT_NUM_THREADS="1")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "uint8", "float64", "complex64"])
@pytest.mark.sampled(2)
def test_large_results_of_every_type_go_round_the_cache(dtype):
    x, narrowed = np.resize(np.arange(251, dtype=np.float32), 26 << 20), ow.op(lambda x: ow.astype(x, dtype))
    assert np.array_equal(narrowed(x), x.astype(dtype))
    assert "movnt" in ow.explain(narrowed, x, code=True) or not host_target().is_x86


@pytest.mark.parametrize("function", [ow.isnan, ow.isfinite, ow.ones_like])
def test_an_operand_that_only_lends_its_layout_is_not_read(function):
    x = np.arange(6000).reshape(6, 1000)[::-1, ::2].T
    assert_same(function(x), getattr(np, function.__name__)(x))
    assert function(x).flags.f_contiguous
    assert "- -> result0" in ow.explain(function, x)


@pytest.mark.parametrize("shape", [(100, 3), (3, 100), (40, 5, 30), (40, 30, 8)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.sampled(2)
def test_a_result_does_not_take_the_memory_order_of_a_temporary(shape, order):
    x = np.ones(shape, order=order)
    for axis in range(x.ndim):
        assert ow.softmax(x, axis).strides == x.strides
        assert ow.grad(lambda x, axis=axis: (ow.softmax(x, axis) ** 2).sum())(x).strides == x.strides
    for count in (2, 3, 6):
        assert ow.stack([np.broadcast_to(x[0].copy(), shape)] * count, -1).flags.c_contiguous


def test_columns_of_an_array_too_large_for_the_cache():
    x = np.resize(np.arange(1009, dtype=np.float32), (500, 9001))
    assert_same(ow.argmax(x, 0), x.argmax(0))
    assert_same(ow.sum(x, 0), x.sum(0, np.float64).astype(np.float32))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.complex64])
def test_one_index_into_an_operand_in_another_memory_order(dtype):
    x, y = (np.random.default_rng(seed).integers(100, size=(5, 40, 50)).astype(dtype) for seed in range(2))
    turned, added = np.ascontiguousarray(x.mT).mT, ow.op(lambda a, b, i: a[i] + b[0])
    for index in (np.array(3), np.array(-1, np.int16)):
        assert_same(ow.take(turned, index, 0, out=np.empty((40, 50), dtype)), x[index])
        assert_same(added(turned, y, index), x[index] + y[0])
        assert_same(added(y, turned, index), y[index] + x[0])
