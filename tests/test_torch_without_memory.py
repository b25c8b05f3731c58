"""Tensors whose values are not where their strides say, and tracers that cannot see a kernel."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import opwright as ow


def test_a_zero_tensor_from_autograd_counts_as_zeros():
    x = torch.ones(50, requires_grad=True)
    for _ in range(3):
        assert torch.autograd.grad(ow.exp(x), x, torch.ones(50))[0].min() > 2
        assert not torch.autograd.grad(torch.sgn(ow.exp(x)).sum(), x)[0].any()


def test_freed_storage_is_an_error():
    x = torch.ones(1000)
    assert ow.sum(x) == ow.sum(x) == 1000
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage has been freed"):
        ow.sum(x)


@pytest.mark.filterwarnings("ignore")
def test_tracing_by_example_is_refused():
    x = torch.zeros(3)
    assert ow.exp(x).tolist() == ow.exp(x).tolist() == [1] * 3
    with pytest.raises(TypeError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda x: ow.exp(x) + x, x, check_trace=False)
    with pytest.raises(TypeError, match="make_fx"):
        make_fx(lambda x: ow.exp(x) + x)(x)
