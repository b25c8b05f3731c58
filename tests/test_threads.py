import os
import platform
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import processes
import pytest

import opwright as ow

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks at threads through /proc")


@pytest.fixture
def set_threads():
    before = ow.get_num_threads()
    yield ow.set_num_threads
    ow.set_num_threads(before)


def test_results_do_not_depend_on_the_number_of_threads(set_threads):
    x = np.random.default_rng(0).standard_normal((700, 1001)).astype(np.float32)
    found = set()
    for count in (1, 2, 3, 7):
        set_threads(count)
        assert ow.get_num_threads() == count
        found.add((ow.exp(x).tobytes(), ow.sum(x).tobytes(), ow.logsumexp(x, 0).tobytes()))
    assert len(found) == 1


def test_every_block_runs_once_while_workers_fall_asleep_and_wake(set_threads):
    set_threads(4)
    random, total = np.random.default_rng(0), np.zeros(400_000, np.float32)
    ones, expected = np.ones_like(total), total.copy()
    for length, pause in zip(random.integers(1, total.size, 600), random.uniform(-4e-4, 4e-4, 600), strict=True):
        ow.positive(ones[:length], out=total[:length], accumulate=True)
        expected[:length] += 1
        if pause > 0:
            time.sleep(pause)
    np.testing.assert_array_equal(total, expected)


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (-1, ValueError), (10**6, ValueError), (1.5, TypeError)])
def test_a_bad_thread_count_changes_nothing(count, error):
    before = ow.get_num_threads()
    with pytest.raises(error, match="set_num_threads"):
        ow.set_num_threads(count)
    assert ow.get_num_threads() == before


def test_the_thread_count_comes_from_the_environment():
    def child():
        try:
            print(ow.get_num_threads())
        except ValueError as error:
            print(error)

    settings = [("5", "2"), ("", "4,2"), ("many", "2")]
    started = [processes.start(child, OPWRIGHT_NUM_THREADS=ours, OMP_NUM_THREADS=omp) for ours, omp in settings]
    own, inherited, bad = (processes.finish(process)[0].strip() for process in started)
    assert (own, inherited) == ("5", "4")
    assert "OPWRIGHT_NUM_THREADS is 'many'" in bad


def test_many_threads_call_and_compile_at_once(tmp_path):
    def child():
        import sys
        import threading
        from concurrent.futures import ThreadPoolExecutor

        sys.setswitchinterval(1e-5)
        together = threading.Barrier(8)

        def work(seed):
            random = np.random.default_rng(seed)
            together.wait()  # even the runtime is not compiled yet
            for turn in range(40):
                x = random.standard_normal(random.choice([5, 3000, 200_000]))
                name = ("exp", "abs", "square", "negative")[(seed + turn) % 4]
                np.testing.assert_allclose(getattr(ow, name)(x), getattr(np, name)(x), rtol=1e-15)
                np.testing.assert_allclose(ow.sum(x), x.sum(), atol=1e-9)
                if turn % 13 == seed:
                    ow.empty_cache()

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))

    processes.run(child, OPWRIGHT_CACHE_DIR=tmp_path)


@on_linux
def test_a_forked_child_works_whatever_other_threads_were_doing(tmp_path):
    def child():
        import faulthandler
        import itertools
        import os
        import threading
        import time

        x, stop = np.linspace(0, 1, 1 << 20), threading.Event()
        expected = ow.exp(x)

        def fork_and_check(dtype):
            if (pid := os.fork()) == 0:
                faulthandler.dump_traceback_later(8, exit=True)
                same = np.array_equal(ow.exp(x), expected) and ow.negative(np.ones(3, dtype))[0] == -1
                os._exit(not same or len(os.listdir("/proc/self/task")) != 3 + 1)  # with the watchdog
            assert os.waitpid(pid, 0)[1] == 0

        def call():
            while not stop.is_set():
                assert np.array_equal(ow.exp(x), expected)

        def compile_more():
            for op, dtype in itertools.product((ow.tan, ow.sin, ow.cos, ow.asinh, ow.erf, ow.log), "efd"):
                if not stop.is_set():
                    op(np.ones(3, dtype))

        fork_and_check("i1")
        others = [threading.Thread(target=call), threading.Thread(target=compile_more)]
        for thread in others:
            thread.start()
        for dtype in ("i2", "i4", "i8", "f2", "f4", "f8"):
            time.sleep(0.02)
            fork_and_check(dtype)
        stop.set()
        for thread in others:
            thread.join()

    _, errors = processes.finish(processes.start(child, OPWRIGHT_CACHE_DIR=tmp_path))
    assert "Traceback" not in errors


def test_ops_run_in_spawned_processes():
    def child():
        import multiprocessing

        x = np.linspace(0, 1, 1 << 18)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert np.array_equal(pool.apply(ow.exp, (x,)), ow.exp(x))

    processes.run(child)


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize(("threads", "borrows"), [(1, False), (3, False), (3, True)])
def test_ctrl_c_stops_a_long_kernel(threads, borrows):
    def child(borrows):
        import signal

        signal.signal(signal.SIGINT, signal.default_int_handler)
        total = ow.op(lambda x: ow.exp(x[:, None] * x).sum())
        x = np.linspace(0, 1, 3_000_000)  # hours of work
        if borrows:
            import torch

            torch.set_num_threads(3)
            x = torch.from_numpy(x)
        before = total(x[:3000])
        try:
            print("started", flush=True)
            total(x)
        except KeyboardInterrupt:
            print(bool(total(x[:3000]) == before))

    process = processes.start(child, borrows, OPWRIGHT_NUM_THREADS=threads)
    assert process.stdout.readline() == "started\n"
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert processes.finish(process)[0] == "True\n"


def test_other_threads_run_during_a_long_kernel_and_the_process_can_exit():
    def child():
        import threading
        import time

        total = ow.op(lambda x: ow.exp(x[:, None] * x).sum())
        x = np.linspace(0, 1, 3_000_000)
        total(x[:3000])
        thread = threading.Thread(target=total, args=(x,), daemon=True)
        thread.start()
        time.sleep(0.2)
        child.kept_to_the_end = ow.exp(x)
        print(thread.is_alive())

    assert processes.finish(processes.start(child)) == ("True\n", "")


@on_linux
def test_idle_workers_sleep_and_keep_to_the_cpus_of_the_process():
    def child():
        import os
        import pathlib
        import time

        allowed = set(sorted(os.sched_getaffinity(0))[:2])
        os.sched_setaffinity(0, allowed)
        x = np.ones(1 << 20)
        for _ in range(5):
            ow.exp(x)
            time.sleep(0.01)
        workers = set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}
        while any(pathlib.Path(f"/proc/self/task/{w}/stat").read_text().split()[2] != "S" for w in workers):
            time.sleep(0.01)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.03
        assert len(workers) == 2
        assert all(os.sched_getaffinity(worker) <= allowed for worker in workers)
        assert os.sched_getaffinity(0) == allowed

    processes.run(child)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="knows the layout of fenv_t")
def test_the_callers_floating_point_mode_is_ignored_and_kept(tmp_path):
    def child(mode):
        import ctypes
        import hashlib

        from opwright.testing import sample

        x = np.concatenate([sample(np.float32, 200_000), np.linspace(-104, -87, 1000, dtype=np.float32)])
        wide, half = sample(np.float64, 2000), sample(np.float16, 0)
        library, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        library.fegetenv(state)
        state[7] |= mode
        library.fesetenv(state)
        results = [ow.exp(x), ow.log(x), ow.exp(x[-9:]), ow.log(wide), ow.asinh(half), ow.multiply(x, 1e-40)]
        library.fegetenv(state)
        assert state[7] & 0xFFC0 == 0x1F80 | mode
        print([hashlib.sha256(result).hexdigest() for result in results])

    flushing = 0x8040
    assert processes.run(child, flushing, OPWRIGHT_CACHE_DIR=tmp_path) == processes.run(child, 0)


def test_a_call_works_on_a_thread_with_a_small_stack():
    x, before = np.linspace(0, 1, 100_000), threading.stack_size(256 << 10)
    expected = ow.logsumexp(x)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(ow.logsumexp, x).result() == expected
    finally:
        threading.stack_size(before)
