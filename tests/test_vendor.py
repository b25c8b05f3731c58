"""The path for NPUs and XPUs, on stand-ins: PyTorch's CPU tensors, and array-api-strict's extra devices."""

import array_api_strict
import numpy as np
import pytest
import torch

import opwright as ow
from opwright import interop
from opwright.interop import torch as torch_hosts
from opwright.interop.foreign import FallbackWarning

X = np.random.default_rng(0).standard_normal((20, 30)).astype(np.float32)


@pytest.fixture(params=["npu"])
def chip(request, monkeypatch):
    host = torch_hosts.VendorTorch(torch.device("cpu"), request.param)
    monkeypatch.setattr(torch_hosts, "host_at", lambda device: host)
    ow.empty_cache()
    yield host
    ow.empty_cache()


def test_pytorch_passes_the_device_check_without_the_cpu(chip, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "error")
    assert (
        len(ow.testing.check_backend(chip, r"^(?!complex|nonzero|argwhere|astype|floor_div|remainder).* float32$"))
        > 100
    )


def test_the_standard_passes_the_device_check():
    host = interop.host_of("test", [array_api_strict.asarray([1], device=array_api_strict.Device("device1"))])
    assert (
        len(
            ow.testing.check_backend(host, r"^(sin|exp_grad|relu|multiply|sum|logs|softmax|gather|scat|pair).* float32")
        )
        > 30
    )


def test_results_stay_on_their_device():
    device = array_api_strict.Device("device2")
    gradient = ow.grad(lambda x: ow.logsumexp(x * 2.5))(array_api_strict.asarray(X, device=device))
    assert gradient.device == device
    np.testing.assert_allclose(ow.to_numpy(gradient), 2.5 * ow.softmax(X * 2.5, None), rtol=1e-5)


def test_a_missing_type_falls_back_and_keeps_its_type(chip, monkeypatch):
    x = torch.from_numpy(X).double()
    with pytest.warns(FallbackWarning, match="acos: .* has no kernel for .*float64"):
        result = ow.acos(x / 9)
    assert result.dtype is torch.float64
    np.testing.assert_array_equal(result, ow.acos(X.astype(np.float64) / 9))
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "error")
    with pytest.raises(TypeError, match=r"it supports bool, .*float32"):
        ow.acos(x / 9)


def test_autograd_runs_through_the_library(chip):
    x = torch.from_numpy(X).requires_grad_()
    ow.logsumexp(ow.gelu(x), 1).sum().backward()
    expected = ow.grad(lambda x: ow.logsumexp(ow.gelu(x), 1).sum())(X)
    np.testing.assert_allclose(x.grad, expected, rtol=1e-4, atol=1e-7)
    assert "by its library" in ow.explain(ow.exp, x.detach())
