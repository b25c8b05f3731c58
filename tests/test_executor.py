"""The executor's core, linked by itself and called as a program without Python would call it."""

import ctypes
import os
import sys

import numpy as np
import pytest
from llvmlite import ir

import opwright as ow
from opwright.backends.cpu import jit
from opwright.backends.cpu.status import Status
from opwright.interop.numpy import NUMPY
from opwright.runtime import executor, workers
from opwright.runtime.state import Holder
from opwright.runtime.words import Header, Hooks, Slot

ADDRESS = ctypes.c_void_p


def core_module():
    module = ir.Module()
    workers.define(module)
    executor.define(module)
    return module


@pytest.fixture
def run_plan():
    """Each copy of the core starts its own workers. ctypes releases the GIL for the call."""
    library = jit.load("executor core", core_module, ["run_plan"])
    jit.keep_forever(library)  # its workers never end
    return ctypes.CFUNCTYPE(ctypes.c_int64, ADDRESS, ADDRESS, ADDRESS)(library["run_plan"])


@pytest.fixture
def run(run_plan, monkeypatch):
    """Runs the plan of `function(*operands)` on three threads into `results`, and gives its status and its slots."""
    plans, plan, threads = [], NUMPY.plan, ow.get_num_threads()
    monkeypatch.setattr(NUMPY, "plan", lambda unit: plans.append(plan(unit)) or plans[-1])

    def run(function, operands, results, hooks=None):
        if function is ow.argwhere:  # it cannot be traced
            ow.empty_cache()
            function(*operands)
        else:
            ow.explain(function, *operands)
        words = np.frombuffer(plans[-1].holder[Holder.WORDS], np.int64)
        slots = np.array([0] * Slot.SIZE + [array.ctypes.data for array in (*operands, *results)])
        slots[Slot.HOOKS] = ctypes.addressof(hooks) if hooks else 0
        scratch = np.empty(words[Header.ARENA_BYTES] + 64, np.uint8)
        return run_plan(words.ctypes.data, slots.ctypes.data, (scratch.ctypes.data + 63) & -64), slots

    ow.set_num_threads(3)
    yield run
    ow.set_num_threads(threads)


def test_the_core_imports_nothing_of_pythons():
    symbols = core_module().globals.values()
    functions = {symbol.name for symbol in symbols if isinstance(symbol, ir.Function) and symbol.is_declaration}
    variables = {symbol.name for symbol in symbols if isinstance(symbol, ir.GlobalVariable) and not symbol.initializer}
    assert "pthread_create" in functions and not variables
    assert [name for name in functions if not name.startswith(("llvm.", "pthread_", "sched_", "clock_", "mem"))] == []


@pytest.mark.skipif(sys.platform != "linux", reason="looks at threads through /proc")
def test_a_plan_runs_on_several_threads_without_the_gil(run):
    x = np.random.default_rng(0).standard_normal((700, 1001)).astype(np.float32)
    function = ow.op(lambda x: (ow.softmax(x, 1), ow.logsumexp(x)))
    expected, results = function(x), [np.empty_like(x), np.empty((), np.float32)]
    before = set(os.listdir("/proc/self/task"))
    assert run(function, [x], results)[0] == Status.DONE
    assert len(set(os.listdir("/proc/self/task")) - before) == 2
    assert [result.tobytes() for result in results] == [result.tobytes() for result in expected]


def test_a_failed_check_is_a_status(run):
    x, result = np.arange(9.0), np.empty(2)
    assert run(ow.take, [x, np.array([1, 9])], [result])[0] == Status.FAILED_CHECK
    assert run(ow.take, [x, np.array([1, -1])], [result])[0] == Status.DONE
    assert result.tolist() == [1, 8]


def test_counted_results_need_no_hook_if_they_have_room(run):
    mask = np.random.default_rng(0).random((300, 700)) < 0.3
    result = np.empty((mask.size, 2), np.int64)
    status, slots = run(ow.argwhere, [mask], [result])
    assert status == Status.DONE
    np.testing.assert_array_equal(result[: slots[Slot.LENGTH]], np.argwhere(mask))


def test_a_hook_can_stop_a_long_plan(run):
    seen, hooks = [], (ADDRESS * Hooks.SIZE)()
    poll = ctypes.CFUNCTYPE(ctypes.c_int64, ADDRESS)(lambda given: seen.append(given) or 1)
    hooks[Hooks.POLL] = ctypes.cast(poll, ADDRESS)
    x = np.linspace(0, 1, 300_000)  # minutes of work
    assert run(lambda x: ow.exp(x[:, None] * x).sum(), [x], [np.empty(())], hooks)[0] == Status.RAISED
    assert seen == [ctypes.addressof(hooks)]
