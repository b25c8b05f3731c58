"""What only a real NVIDIA GPU can show. `opwright check cuda` covers the kernels themselves."""

import numpy as np
import pytest
from programs import random_program

import opwright as ow

pytestmark = pytest.mark.skipif("cuda:0" not in ow.devices(), reason="there is no NVIDIA GPU")


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_agree_with_the_cpu(seed):
    program, arguments = random_program(seed)
    expected, pullback = ow.vjp(program, *arguments)
    results, on_device = ow.vjp(program, *[ow.to_device(argument, "cuda") for argument in arguments])
    gradients = on_device(tuple(ow.to_device(np.cos(y), "cuda") for y in expected))
    for got, right in zip((*results, *gradients), (*expected, *pullback(tuple(map(np.cos, expected)))), strict=True):
        np.testing.assert_allclose(ow.to_numpy(got), right, rtol=1e-9, atol=1e-9 * abs(right).max())


def test_tensors_stay_on_the_callers_stream():
    import torch

    x = torch.zeros(1 << 20, device="cuda")
    ow.exp(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x += 1
        before = torch.cuda.memory_allocated()
        y = ow.exp(x)
        assert torch.cuda.memory_allocated() - before == x.nbytes
        assert (y == np.float32(np.e)).all()


def test_cupy_arrays_stay_on_the_callers_stream():
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.ones((4096, 4096), "float32")
        y = ow.logsumexp(x @ x, axis=0)
        assert isinstance(y, cupy.ndarray)
        np.testing.assert_allclose(y.get(), 4096 + np.log(4096), rtol=1e-6)


def test_autograd_on_the_gpu():
    import torch

    x = torch.randn(20, 33, device="cuda", dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: ow.logsumexp(ow.sin(x), 1), x, fast_mode=True)


def test_more_than_2_to_the_32_elements():
    import torch

    x = torch.ones((1 << 32) + 5, dtype=torch.int8, device="cuda")
    x[-2] = 3
    doubled = ow.add(x, x)
    assert doubled[-3:].tolist() == [2, 6, 2]
    assert (ow.sum(doubled).item(), ow.argmax(x).item()) == (2 * len(x) + 4, len(x) - 2)
    index = torch.tensor([-2, -2], device="cuda")
    assert ow.take(ow.scatter_reduce(x, index, x[:2]), index).tolist() == [5, 5]


def test_mixed_devices_are_named():
    import torch

    with pytest.raises(ValueError, match=r"cpu \(PyTorch\) and cuda:0 \(PyTorch\)"):
        ow.add(torch.ones(3), torch.ones(3, device="cuda"))
