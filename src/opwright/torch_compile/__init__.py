"""The backend of `torch.compile`, which finds it by its entry point."""

from opwright.torch_compile.program import backend, explained

__all__ = ["backend", "explained"]
