"""Shared by the examples that check a fused op against PyTorch's own ops."""

import inspect
import timeit

import torch


def compare(op, ours, theirs, arguments, rtol=1e-4):
    """Both functions run on the same tensors, and `backward` differentiates both."""
    variables = [tensor.requires_grad_() for tensor in arguments if tensor.is_floating_point()]
    cotangent = torch.rand(theirs(*arguments).shape, generator=torch.Generator().manual_seed(0))

    def value_and_gradients(function):
        result = function(*arguments)
        return result, *torch.autograd.grad(result, variables, cotangent)

    for found, expected in zip(value_and_gradients(ours), value_and_gradients(theirs), strict=True):
        torch.testing.assert_close(found, expected, rtol=rtol, atol=1e-5 * expected.abs().max().item())
    print(inspect.getsource(op))
    print("The value and the gradients agree for", ", ".join(f"{t.dtype}{list(t.shape)}" for t in arguments))
    for name, function in ("Opwright", ours), ("PyTorch", theirs):
        seconds = min(timeit.repeat(lambda: value_and_gradients(function), number=1, repeat=3))  # noqa: B023
        print(f"{name}: {seconds * 1e3:.1f} ms")
