import ctypes
import pathlib
import sys

import numpy as np
import processes
import pytest

import opwright as ow

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")


def test_a_kernel_loads_when_the_free_addresses_are_far_apart():
    """Code reaches its constants by 32-bit offsets, so the two must not be mapped separately."""

    def child():
        import ctypes
        import mmap

        library, address, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
        library.mmap.restype = address

        def reserve(length):
            return library.mmap(None, size(length), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, size(0))

        x = np.linspace(0, 1, 50)
        ow.negative(x)
        for name, pages in (("exp", 1), ("sin", 2), ("tanh", 3)):
            wall = reserve(8 << 30)
            for bits in range(30, 11, -1):  # fill every gap above the wall
                while reserve(1 << bits) > wall:
                    pass
            library.munmap(address(wall + (7 << 30)), size(pages * mmap.PAGESIZE))
            np.testing.assert_allclose(getattr(ow, name)(x), getattr(np, name)(x), rtol=1e-15)

    processes.run(child)


def executable_bytes():
    """Of the code that comes from no file."""
    rows = [line.split() for line in pathlib.Path("/proc/self/maps").read_text().splitlines()]
    spans = [[int(end, 16) for end in row[0].split("-")] for row in rows if "x" in row[1] and len(row) == 5]
    return sum(end - start for start, end in spans)


def heap_bytes():
    """What C's allocator has handed out, which unlike the resident size does not depend on fragmentation."""

    class Totals(ctypes.Structure):
        _fields_ = (("words", ctypes.c_size_t * 10),)

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Totals
    words = mallinfo2().words
    return words[4] + words[7]  # in mappings of their own, and in the heap


def test_code_goes_with_the_last_plan_that_uses_it():
    def child():
        import gc

        from test_linking import executable_bytes

        from opwright.backends import loaded

        def after_collecting():
            gc.collect()
            loaded.forget_recent()
            return executable_bytes()

        ow.empty_cache()  # this loads the runtime, which stays
        x, before = np.ones((40, 40)), executable_bytes()
        first, second = (ow.op(lambda x: np.exp(x - 1).sum(0)) for _ in range(2))
        first(x), first(x)
        with_one = after_collecting()
        second(x), second(x)
        assert before < with_one == after_collecting()
        del first
        assert after_collecting() == with_one
        assert second(x).tolist() == [40] * 40
        del second
        assert after_collecting() == before

        ow.softmax(x), ow.sum(x), ow.argwhere(x), ow.vjp(ow.tanh, x)[1](x)
        assert executable_bytes() > before
        ow.empty_cache()
        assert executable_bytes() == before

    processes.run(child)


@pytest.mark.skipif(sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc")
def test_the_linker_and_the_compiler_keep_little_of_what_was_unloaded():
    def child():
        from llvmlite import ir
        from test_linking import heap_bytes

        from opwright.backends.cpu import jit
        from opwright.backends.cpu.code import Code
        from opwright.backends.cpu.target import host_target

        def growth(action, times):
            for _ in range(64):
                action()
            before = heap_bytes()
            for _ in range(times):
                action()
            return (heap_bytes() - before) / times

        module = ir.Module()
        Code(module, "nothing", 1).ret(0)
        assert growth(lambda: jit.load("nothing", lambda: module, ["nothing"]), 320) < 1000
        assert growth(lambda: jit.object_code(module, host_target()), 100) < 3000  # llvmlite's pass builder leaks 1,500

    processes.run(child)


def test_a_new_size_loads_nothing_without_recent_kernels_or_a_disk():
    def child():
        from opwright.backends import loaded

        def calls(rows):
            x, table = np.ones((rows, 40)), np.ones((40, 900)).T
            assert ow.sum(x) == x.size
            np.testing.assert_allclose(ow.logsumexp(x, 0), 1 + np.log(rows))
            assert ow.gather_nd(table, np.zeros((rows, 1), int)).sum() == x.size

        calls(20)
        before = loaded.loads
        for rows in 300, 50_000:
            loaded.forget_recent()
            calls(rows)
        ow.set_num_threads(2)  # this drops the plans, but not the recent kernels
        calls(50_000)
        assert loaded.loads == before

    processes.run(child, OPWRIGHT_CACHE_DIR="/dev/null/nowhere")


def test_code_stays_while_a_thread_a_pullback_or_a_fork_can_run_it():
    def child():
        import os
        import threading

        x, wrong, calls = np.zeros(400_000), [], threading.Semaphore(0)
        pullback = ow.vjp(ow.sin, x)[1]

        def work():
            while True:
                wrong.extend(np.flatnonzero(ow.exp(x) != 1))
                calls.release()

        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()  # they are still running at exit
        for turn in range(60):
            assert calls.acquire(timeout=60)
            ow.empty_cache()
            if turn % 20 == 0:
                if not (process := os.fork()):
                    ow.empty_cache()
                    os._exit(int(ow.sum(pullback(x + 1)[0]) != x.size))
                assert os.waitpid(process, 0)[1] == 0
        assert not wrong
        assert (pullback(x + 1)[0] == 1).all()

    processes.run(child)


def test_a_finaliser_can_run_code_that_is_collected_with_it():
    def child():
        import gc

        from opwright.backends import loaded

        class Owner:
            def __del__(self):
                print(self.op(np.zeros(3)))

        gc.disable()
        op = ow.op(lambda x: np.exp(x) + 1)
        op(np.zeros(3)), op(np.zeros(3))
        owner = Owner()
        owner.op, owner.cycle = op, owner
        loaded.forget_recent()
        del op, owner
        gc.collect()

    assert processes.run(child) == "[2. 2. 2.]\n"


def test_dropping_a_plan_does_not_wait_for_another_threads_compile():
    def child():
        import gc
        import threading

        from test_linking import executable_bytes

        from opwright.backends import loaded
        from opwright.backends.cpu import jit

        ow.empty_cache()
        before, ops = executable_bytes(), [ow.op(lambda x: np.exp(x) + 1)]
        ops[0](np.zeros(3))
        loaded.forget_recent()
        gc.collect()
        dropping = threading.Thread(target=lambda: ops.clear() or gc.collect())
        with jit.lock:
            dropping.start()
            dropping.join()
            assert executable_bytes() > before
        ow.empty_cache()
        assert executable_bytes() == before

    processes.run(child)
