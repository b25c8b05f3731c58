import gc
import pickle
import sys
import tracemalloc

import numpy as np
import processes
import pytest

import opwright as ow

LENGTHS = [5, 300, 5000, 1 << 20]  # NumPy's allocator, the small shelf, the large one, and huge pages
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="measures memory through /proc")


@pytest.mark.parametrize("length", LENGTHS)
def test_a_result_is_an_ordinary_array(length):
    x = np.arange(length, dtype=np.float64)
    result = ow.negative(x)
    assert type(result) is np.ndarray and result.base is None
    assert result.flags == (-x).flags
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)), -x)
    for new_length in (3 * length, 2):
        result.resize(new_length, refcheck=False)
        np.testing.assert_array_equal(result, np.pad(-x, (0, 2 * length))[:new_length])
    result.__setstate__(x.__reduce__()[2])
    np.testing.assert_array_equal(result, x)


@pytest.mark.parametrize("length", LENGTHS[1:])
def test_a_buffer_is_aligned_and_used_again_once_no_view_holds_it(length):
    x = np.arange(length, dtype=np.float64)
    view = ow.negative(x)[1:]
    address = view.ctypes.data - 8
    others = [ow.positive(x) for _ in range(3)]
    ow.empty_cache()
    assert address % 64 == 0 and address not in [other.ctypes.data for other in others]
    np.testing.assert_array_equal(view, -x[1:])
    del view
    assert ow.positive(x).ctypes.data == address


def test_live_results_never_share_memory():
    random, live = np.random.default_rng(0), {}
    for turn in range(3000):
        length = int(2 ** random.uniform(6, 15))
        live[random.integers(200)] = turn, ow.add(np.zeros(length), turn)
        if turn % 500 == 499:
            assert all((array == value).all() for value, array in live.values())
            live.clear()


def test_tracemalloc_sees_pooled_results():
    x = np.ones(1 << 18)
    ow.negative(x)
    tracemalloc.start()
    try:
        result = ow.negative(x)
        held = tracemalloc.get_traced_memory()[0]
        del result
        assert held - tracemalloc.get_traced_memory()[0] >= x.nbytes
    finally:
        tracemalloc.stop()


@on_linux
def test_the_pool_is_bounded_and_can_be_emptied():
    def child():
        import mmap
        import pathlib

        from opwright.runtime.pool import MOST_BYTES

        def resident():
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

        x = np.ones(48 << 20, np.int8)
        ow.negative(x[:99])
        before = resident()
        results = [ow.negative(x) for _ in range(MOST_BYTES // x.nbytes + 4)]
        del results
        assert x.nbytes < resident() - before < MOST_BYTES + (16 << 20)
        ow.empty_cache()
        assert resident() - before < 16 << 20

    processes.run(child)


@on_linux
def test_a_million_calls_leak_neither_memory_nor_references():
    def child():
        import contextlib
        import gc
        import resource
        import sys

        small, pooled, out, index = np.ones(9), np.ones(200), np.ones(9), np.array([99])
        failing = [lambda: ow.add(small, pooled), lambda: ow.exp(small, out=index), lambda: ow.take(small, index, 0)]

        def calls(count):
            for turn in range(count // 5):
                ow.exp(small), ow.exp(pooled), ow.add(small, turn, out=out), ow.vjp(ow.exp, pooled)[1](pooled)
                if turn % 1000 == 0:
                    for call in failing:
                        with contextlib.suppress(ValueError, IndexError, TypeError):
                            call()
            gc.collect()
            sys._clear_type_cache()  # it keeps the names that were last looked up
            watched = small, pooled, out, index, small.dtype, ow.exp
            return list(map(sys.getrefcount, watched)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        calls(1_000_000)
        references, kibibytes = calls(5000)
        nones, blocks = sys.getrefcount(None), sys.getallocatedblocks()
        references_after, kibibytes_after = calls(1_000_000)
        assert references_after == references
        assert abs(sys.getrefcount(None) - nones) < 100 and sys.getallocatedblocks() - blocks < 100
        assert kibibytes_after - kibibytes < 1024

    processes.run(child)


@pytest.mark.parametrize("sizes", [(1 << 25, 1 << 25), (1 << 31, 1 << 29), (1 << 40, 1 << 40)], ids=str)
def test_an_impossible_size_is_an_error(sizes):
    column, row = np.broadcast_to(1.0, (sizes[0], 1)), np.broadcast_to(1.0, sizes[1])
    gc.collect()
    with pytest.raises((MemoryError, ValueError)):
        ow.add(column, row)
    assert ow.add(column[:2], row[:2]).tolist() == [[2, 2], [2, 2]]


@on_linux
def test_more_elements_than_fit_32_bits():
    def child():
        import mmap

        length = (1 << 31) + 77
        x = np.frombuffer(mmap.mmap(-1, length, mmap.MAP_PRIVATE), np.int8)  # pages that are never written cost nothing
        marks = [5, (1 << 31) - 1, 1 << 31, length - 1]
        x[marks] = 1, 2, 3, 4
        result = ow.negative(x)
        assert result[marks].tolist() == [-1, -2, -3, -4] and np.count_nonzero(result) == 4

    processes.run(child)


@on_linux
def test_nothing_is_touched_past_the_ends_of_an_array():
    def child():
        import ctypes
        import mmap

        def fenced():
            pages = np.frombuffer(mmap.mmap(-1, 4 * mmap.PAGESIZE), np.uint8)
            for start in (0, 3 * mmap.PAGESIZE):
                assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + start), mmap.PAGESIZE, 0) == 0
            return pages[mmap.PAGESIZE : -mmap.PAGESIZE]

        source, target = fenced(), fenced()
        for dtype in ("i1", "f2", "f4", "f8"):
            for step in (1, -1, 3):
                for length in [*range(1, 70), 127, 129, 255, 257]:
                    span = (length - 1) * abs(step) + 1
                    for end in (slice(span), slice(-span, None)):
                        x, out = source.view(dtype)[end][::step], target.view(dtype)[end][::step]
                        target[:], x[:] = 0, np.arange(length) % 100 + 1
                        ow.negative(x, out=out)
                        assert (out == -x).all() and np.count_nonzero(target.view(dtype)) == length

    processes.run(child)
