"""Products and their chains in a GPU's tiles: run on OpenCL, checked for races by Oclgrind, and compiled for CUDA."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from product_programs import Program, transformed
from test_gpu import cuda_kernels, needs_opencl

import opwright as ow
from opwright.backends.gpu import cuda

TIMES = 40 if os.environ.get("OPWRIGHT_TEST_FULL") else 1


def on_opencl(function, *arrays):
    return [ow.to_numpy(y) for y in function(*[ow.to_device(x, "opencl") for x in arrays])]


@needs_opencl
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_a_product_is_exact_at_the_edges_of_its_tiles(dtype):
    random = np.random.default_rng(0)
    for m, k, n in (64, 32, 64), (65, 33, 17), (130, 300, 63):
        a, b = (random.integers(-2, 3, shape).astype(dtype) for shape in ((2, m, k), (n, k)))
        np.testing.assert_array_equal(on_opencl(ow.op(lambda a, b: [a @ b.T]), a, b)[0], a @ b.T)


@needs_opencl
@pytest.mark.parametrize("seed", range(4 * TIMES))
@pytest.mark.sampled(2)
def test_a_random_chain_agrees_with_the_cpu(seed):
    program = Program(seed)
    function = transformed(["grad", "value"][seed % 2], program.function(ow), ow)
    arrays = program.arrays(program.extents(1500 if seed % 4 < 2 else 200))
    for found, expected in zip(on_opencl(function, *arrays), function(*arrays), strict=True):
        np.testing.assert_allclose(found, expected, 0, 1e-9 * max(abs(expected).max(), 0.01), err_msg=program.text)


PAIRWISE = "ow.grad(lambda x, y: ow.logsumexp(-((x[:, None] - y) ** 2).sum(-1), 1).sum(), (0, 1))"


def _under_oclgrind(option, dimensions):
    program = f"""
import numpy as np, opwright as ow
x, y = (ow.to_device(np.ones((n, {dimensions}), "f"), "opencl") for n in (40, 70))
print([ow.to_numpy(g).any() for g in {PAIRWISE}(x, y)], ow.to_numpy(ow.matmul(x, ow.op(lambda y: y.T)(y))).mean())
"""
    command = ["oclgrind", option, sys.executable, "-W", "ignore", "-c", program]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    return ran.stdout, re.sub(r"\d+ warnings? generated.\n", "", ran.stderr)


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_no_races_and_no_overruns():
    assert _under_oclgrind("--data-races", 19) == ("[np.False_, np.False_] 19.0\n", "")


@pytest.mark.skipif(TIMES == 1 or not shutil.which("oclgrind"), reason="it is slow, and needs Oclgrind")
def test_the_work_of_a_pairwise_gradient_is_linear_in_the_dimensions():
    few, many = (sum(map(int, re.findall(r"(\d+) - ", _under_oclgrind("--inst-counts", d)[0]))) for d in (32, 128))
    assert many < 4.5 * few


def test_a_pairwise_gradient_is_staged_in_shared_memory_and_compiles_for_cuda(monkeypatch):
    def kernels(count, dimensions):
        x = np.zeros((count, dimensions), np.float32)
        return cuda_kernels(monkeypatch, eval(PAIRWISE), x, x[1:])

    texts = kernels(300, 40)
    assert texts == kernels(500, 70)
    assert sum("__shared__" in text for text in texts) >= 3
    assert all(cuda.compiled(text, "sm_90").startswith(b"\x7fELF") for text in texts)
