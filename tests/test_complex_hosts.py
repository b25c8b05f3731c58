"""Complex arrays of other libraries and on other devices."""

import numpy as np
import pytest
from references import COMPLEX, complex_sample, type_name

import opwright as ow
from opwright.interop.foreign import FallbackWarning

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
random = np.random.default_rng(0)
Z = (random.standard_normal((40, 30)) + 1j * random.standard_normal((40, 30))).astype(np.complex64)
INDEX = random.integers(0, 40, (200, 1))
each_gpu = pytest.mark.parametrize("device", ["opencl:0", "cuda:0"])


@ow.op
def program(z, factor):
    return (ow.exp(z * factor) / (3 + abs(z))).sum(1) * z.conj().mean()


def require(device):
    if device not in ow.devices():
        pytest.skip(f"there is no {device}")


@each_gpu
@pytest.mark.parametrize("dtype", COMPLEX, ids=type_name)
@pytest.mark.parametrize("name", ["exp", "log", "acos", "square"])
def test_a_gpu_gives_the_same_bits(name, dtype, device):
    require(device)
    z, op = complex_sample(name, dtype, 2000), getattr(ow, name)
    np.testing.assert_array_equal(ow.to_numpy(op(ow.to_device(z, device))).view(z.real.dtype), op(z).view(z.real.dtype))


@each_gpu
def test_fused_ops_scatters_and_gradients_on_a_gpu(device):
    require(device)
    ow.testing.check_op(program, Z, 0.5j, reference=program, device=device)
    ow.testing.check_op(ow.square, Z, device=device, checks=["layouts", "out"])
    ow.testing.check_op(ow.prod, Z, axis=1, device=device, checks=[])
    ow.testing.check_op(ow.scatter_nd_add, Z, INDEX, Z[INDEX[:, 0]], device=device)
    np.testing.assert_array_equal(ow.to_numpy(ow.argwhere(ow.to_device(Z, device))), np.argwhere(Z))


def test_check_op_catches_a_rule_without_its_conjugate():
    @ow.op
    def cube(z):
        return z * z * z

    ow.testing.check_op(cube, Z)
    cube.vjp(lambda args, result, cotangent: (3 * args[0] ** 2 * cotangent,))
    with pytest.raises(AssertionError, match="finite differences"):
        ow.testing.check_op(cube, Z)


def test_pytorch_tensors_with_lazy_conjugates_and_autograd():
    torch = pytest.importorskip("torch")
    z = torch.tensor(Z)
    for given in (z, z, z.conj(), z.conj().imag, z):
        torch.testing.assert_close(ow.multiply(given, given), given * given)
        for number in (2j, 3j):
            torch.testing.assert_close(ow.multiply(given, number), given * number)
    z.requires_grad_()
    ours, theirs = (torch.autograd.grad((library.exp(z.conj()) * 1j).real.sum(), z) for library in (ow, torch))
    torch.testing.assert_close(ours, theirs)
    with pytest.raises(ValueError, match="conjugated"):
        ow.exp(z.detach(), out=z.detach().conj())


def test_paddle_tensors_and_autograd():
    paddle = pytest.importorskip("paddle")
    z = paddle.to_tensor(Z, stop_gradient=False)
    result = program(z, 0.5j)
    np.testing.assert_array_equal(result.numpy(), program(Z, 0.5j))
    result.real().sum().backward()
    np.testing.assert_allclose(z.grad.numpy(), ow.grad(lambda z: program(z, 0.5j).real.sum())(Z), atol=1e-6)


def test_jax_arrays():
    jax = pytest.importorskip("jax")
    result = program(jax.numpy.asarray(Z), 0.5j)
    assert isinstance(result, jax.Array)
    np.testing.assert_array_equal(result, program(Z, 0.5j), strict=True)


def test_dask_arrays():
    z = pytest.importorskip("dask.array").from_array(Z, (23, 17))
    np.testing.assert_allclose(program(z, 0.5j).compute(), program(Z, 0.5j), rtol=1e-5, strict=True)
    np.testing.assert_allclose(ow.prod(z, 1).compute(), Z.prod(1), rtol=1e-5, strict=True)


def test_a_plug_in_falls_back_to_the_cpu():
    require("toy:0")
    z = Z.astype(np.complex128)
    placed = ow.to_device(z, "toy")
    with pytest.warns(FallbackWarning, match="complex numbers"):
        ow.multiply(placed, 2j, out=placed)
    np.testing.assert_array_equal(ow.to_numpy(placed), z * 2j)


def test_a_vendors_library_falls_back_to_the_cpu():
    strict = pytest.importorskip("array_api_strict")
    with pytest.warns(FallbackWarning, match="complex numbers"):
        result = ow.exp(strict.asarray(Z, device=strict.Device("device1")))
    np.testing.assert_array_equal(ow.to_numpy(result), ow.exp(Z))
