"""The GPU schedules without a GPU: run on OpenCL, checked for races by Oclgrind, and compiled for CUDA."""

import re
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest

import opwright as ow
from opwright import dtypes, interop
from opwright.backends.capabilities import Capabilities
from opwright.backends.gpu import cuda, dialect, launches
from opwright.interop.foreign import FallbackWarning
from opwright.interop.numpy import NUMPY

needs_opencl = pytest.mark.skipif("opencl:0" not in ow.devices(), reason="there is no OpenCL device")
X = np.random.default_rng(0).standard_normal((300, 70)).astype(np.float32)
INDEX = np.random.default_rng(1).integers(0, 300, (300, 1))

# One case or two of each schedule; `opwright check opencl` runs them all.
CASES = [
    r"^(sin float64|exp bfloat16|pow float32|multiply int8|astype float16 from float64)$",
    r"^multiply \(\(37, 1, 50\).* float16|^argmax axis 0 float32|^sum \(2, 70001\)",
    r"^softmax \(5000, 3\) 1|^logsumexp at the edges",
    r"^scatter_nd_add \((1, 9000|70000).* float32|^bad indices",
    r"^argwhere \(31|^pairwise op in 40|^message",
    r"^(lgamma float32|random normal float32|random integers int64)$",
]


@needs_opencl
@pytest.mark.parametrize("pattern", CASES)
@pytest.mark.sampled(2)
def test_opencl_agrees_with_the_cpu(pattern):
    assert ow.testing.check_backend("opencl", pattern)


@needs_opencl
def test_pyopencl_arrays_keep_their_queue():
    import pyopencl.array

    context = ow.to_device(X, "opencl").context
    queue = pyopencl.CommandQueue(context)
    y = ow.exp(pyopencl.array.to_device(queue, X) * np.float32(2))
    assert y.queue == queue
    np.testing.assert_array_equal((y + y).get(), 2 * ow.exp(2 * X))
    with pytest.raises(ValueError, match=r"cpu \(NumPy\) and opencl:0"):
        ow.add(y, X)


@needs_opencl
def test_an_opencl_kernel_is_released_with_its_plan_but_still_runs_if_it_is_queued(monkeypatch):
    import pyopencl

    from opwright.backends.gpu.opencl import OpenCLDriver

    made, build = [], OpenCLDriver._build
    monkeypatch.setattr(OpenCLDriver, "_build", lambda *args: made.append(weakref.ref(built := build(*args))) or built)
    x = ow.to_device(X, "opencl")
    ow.empty_cache()
    ow.negative(x), ow.negative(x[:200])
    assert len(made) == 1
    x.queue.finish()
    x.add_event(gate := pyopencl.UserEvent(x.context))
    try:
        y = ow.negative(x)
        ow.empty_cache()
        assert made[0]() is None
    finally:
        gate.set_status(pyopencl.command_execution_status.COMPLETE)
    np.testing.assert_array_equal(ow.to_numpy(y), -X)


@needs_opencl
def test_a_device_without_float64(monkeypatch):
    x = ow.to_device(X, "opencl")
    monkeypatch.setattr(interop.host_of("test", [x]).device, "capabilities", Capabilities(dtypes.ALL[:-1]))
    np.testing.assert_array_equal(ow.to_numpy(ow.subtract(x, 0.1)), X - np.float32(0.1))
    with pytest.warns(FallbackWarning, match="no kernel for float64"):
        total = ow.sum(x, dtype="float64")
    assert ow.to_numpy(total) == pytest.approx(X.sum(dtype=np.float64), rel=1e-12)


RACE_CHECK = """
import numpy as np, opwright as ow
random = np.random.default_rng(0)
x, index = random.standard_normal((37, 45)).astype("float32"), random.integers(0, 3, (37, 1))
long = random.standard_normal(40_001).astype("float32")
for f, args in [
    (ow.relu, [x]), (ow.softmax, [x]), (lambda x: ow.max(x, 0), [x]), (ow.sum, [long]),
    (ow.scatter_nd_add, [x[:3, :2], index, x[:, :2]]), (ow.gather_nd, [x, index]), (ow.argwhere, [x > 0]),
    (lambda x: ow.scan(lambda c, x: (c * 0.5 + x, c * x), 0 * x[0], x)[1], [x]),
    (ow.cumsum, [abs(long[:700])]), (ow.sort, [x[:3]]), (lambda x: ow.topk(x, 2)[0], [x]),
]:
    np.testing.assert_allclose(ow.to_numpy(f(*[ow.to_device(a, "opencl") for a in args])), f(*args), 1e-4, 1e-5)
print("finished on", ow.to_device(x, "opencl").queue.device.name)
"""


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_no_races_and_no_overruns():
    command = ["oclgrind", "--data-races", sys.executable, "-W", "ignore", "-c", RACE_CHECK]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
    reports = re.sub(r"\d+ warnings? generated.\n", "", ran.stderr)  # about style, from its compiler
    assert (ran.stdout.strip(), reports[:2000]) == ("finished on Oclgrind Simulator", "")


def cuda_kernels(monkeypatch, f, *args):
    """The text of each kernel that a call would launch."""
    steps, plan = [], NUMPY.plan

    def spy(work):
        steps.extend(launches.launches(dialect.CUDA, work.lowered.nests, work.numbers).kernels)
        return plan(work)

    monkeypatch.setattr(NUMPY, "plan", spy)
    ow.empty_cache()
    f(*args)
    return list(dict.fromkeys(step.text for step in steps))


def write_rows(x, index):
    x[1:] -= x[0]
    x[index] = x * 2


FAMILIES = {
    "write": (ow.op(write_rows), X.copy(), INDEX[:, 0]),
    "map": (ow.op(lambda x, s: ow.tan(x * s + x)), X.astype(np.float16), 0.3),
    "reduce": (lambda x: (ow.softmax(x), ow.argmax(np.tile(x, 9))), X),
    "scatter": (ow.scatter_nd_add, X, INDEX, X),
    "compact": (ow.argwhere, X),
    "scan": (lambda x: ow.scan(lambda c, x: (c * 0.5 + x, c * x), x[0], x), X),
    "inlined": (ow.op(lambda x: ow.logsumexp(ow.sqrt(((x[:, None] - x) ** 2).sum(-1)), 1)), X.astype(np.float64)),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(3)
def test_cuda_kernels_compile_and_use_only_exact_arithmetic(monkeypatch, family):
    texts = cuda_kernels(monkeypatch, *FAMILIES[family])
    assert texts
    for text in texts:
        assert cuda.compiled(text, "sm_80").startswith(b"\x7fELF")
        assert cuda.compiled(text, "sm_90").startswith(b"\x7fELF")
        assembly = cuda.compiled(text, "sm_90", "PTX").decode()
        # Without .rn, the assembler may fuse a product into a sum.
        assert not re.findall(r"\.(?:approx|full|ftz)\b|\b(?:add|sub|mul|mad|div|sqrt)\.f(?:32|64)", assembly)


def test_a_new_size_gives_the_same_cuda_kernel(monkeypatch):
    texts = [cuda_kernels(monkeypatch, ow.softmax, np.zeros(shape, np.float32)) for shape in [(900, 70), (5000, 999)]]
    assert texts[0] == texts[1]
