"""Where a call runs, and the kernels that users register for such places."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple


class Destination(NamedTuple):
    """Where a call will run. Tracing needs only the library; the rest is for the compiler's passes."""

    backend: str
    has_matmul: bool  # whether the arrays there support `@`
    library: str = "numpy"  # whose methods the traced values imitate
    has_recurrences: bool = True  # whether its kernels can hold a loop
    is_lazy: bool = False  # whether a call only says what will be computed


@dataclass(frozen=True)
class RegisteredKernel:
    """A function whose result is a list of arrays, which further external nodes pick from."""

    name: str
    function: Callable[..., Any]
    needs_packed: bool  # whether its operands must be packed by rows

    def __call__(self, *operands: Any) -> Any:
        return self.function(*operands)


destination: ContextVar[Destination] = ContextVar("destination")
