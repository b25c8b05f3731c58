import sys
import threading

import numpy as np
import pytest
from layouts import TYPES, assert_same, fenced, held_somehow, random_shape

import opwright as ow


def check(x):
    plain = np.asarray(x).astype(np.float64)
    assert_same(ow.argwhere(x), np.argwhere(plain))
    for found, expected in zip(ow.nonzero(x), np.nonzero(plain), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("seed", range(39))
def test_nonzero_and_argwhere_agree_with_numpy(seed):
    random = np.random.default_rng(seed)
    shape = random_shape(random, random.integers(1, 5), 300_000)
    for share in (0, 0.001, 0.3, 0.97, 1):
        values = ((random.random(shape) < share) * random.integers(1, 100, shape)).astype(TYPES[seed % len(TYPES)])
        check(held_somehow(values, np.random.default_rng(seed)))


@pytest.mark.parametrize("dtype", TYPES[:4])
def test_nan_and_subnormals_count_and_negative_zero_does_not(dtype):
    x = np.array([-0.0, np.nan, 0, -np.inf, 0] * 30, dtype)
    x.view(f"u{dtype.itemsize}")[4::5] = 1
    assert ow.nonzero(x)[0].tolist() == [i for i in range(150) if i % 5 in (1, 3, 4)]


def test_odd_shapes_and_inputs():
    for shape in ((0,), (3, 0), (0, 3, 2), (1,), (1, 1, 1), (1,) * 20 + (2, 3)):
        check(np.ones(shape))
    for x in ([[0, 2], [3, 0]], np.array([0, 2, 128], np.uint8).view(bool), np.array([2**32, 0, -(2**63)])):
        check(x)
    check(np.broadcast_to(np.arange(3), (100, 3)))
    check(np.broadcast_to(1.0, (100, 3)))
    assert ow.argwhere(np.array(2.0)).shape == ow.argwhere(2).shape == (1, 0)
    assert ow.argwhere(np.array(0.0)).shape == (0, 0)
    with pytest.raises(ValueError, match="nonzero: x has no axes"):
        ow.nonzero(np.array(1))


def test_results_are_ordinary_arrays():
    for x in (np.ones((3, 2)), np.ones((300, 200))):
        for result in (*ow.nonzero(x), ow.argwhere(x)):
            assert result.flags.owndata and result.flags.writeable and result.flags.c_contiguous
        del result
        rows, _ = ow.nonzero(x)
        assert sys.getrefcount(rows) == 2


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("dtype", ["bool", "float32", "int64"])
def test_no_tail_reaches_past_the_input(dtype, side):
    for length in [*range(17, 200), 2047, 2049, 8191, 8193]:
        assert_same(ow.nonzero(fenced(np.ones(length, dtype), side))[0], np.arange(length))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_large_results_with_any_number_of_threads(threads):
    before = ow.get_num_threads()
    ow.set_num_threads(threads)
    try:
        check(np.random.default_rng(0).random((257, 49, 107), np.float32) < 0.9)
    finally:
        ow.set_num_threads(before)


def test_positions_beyond_32_bits():
    x = np.zeros((3, 2**31 - 1), bool)  # its pages are never written
    x[0, 5] = x[1, -1] = x[2, 0] = x[2, -1] = True
    assert ow.argwhere(x).tolist() == [[0, 5], [1, 2**31 - 2], [2, 0], [2, 2**31 - 2]]


def test_an_input_that_changes_meanwhile_gives_valid_positions():
    x, done = np.zeros(1 << 20, bool), threading.Event()

    def flip():
        while not done.is_set():
            np.logical_not(x, out=x)

    thread = threading.Thread(target=flip)
    thread.start()
    try:
        for _ in range(30):
            (found,) = ow.nonzero(x)
            assert (np.diff(found, prepend=-1, append=x.size) > 0).all()
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("function", [ow.nonzero, ow.argwhere, np.nonzero, np.argwhere])
def test_tracing_it_points_at_the_line(function):
    with pytest.raises(TypeError, match=r"(?s)depends on the data.*test_selection\.py"):
        ow.op(lambda x: function(x))(np.ones(3))
