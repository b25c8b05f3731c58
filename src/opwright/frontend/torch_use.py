"""PyTorch's functions in a call on another library's arrays."""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

from opwright.ir import context


class Noticing(TorchFunctionMode):  # type: ignore[misc]
    """Such a call's key has none of PyTorch's settings, so a trace in which PyTorch has done anything is not kept."""

    def __init__(self) -> None:
        super().__init__()
        self._trace = context.current()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        self._trace.is_repeatable = False
        return function(*args, **options or {})
