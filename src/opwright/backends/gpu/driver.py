"""What a plan needs from a GPU's driver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from opwright.backends.capabilities import Capabilities
from opwright.backends.device import Place
from opwright.backends.gpu.dialect import Dialect
from opwright.backends.gpu.source import GpuKernel

Launcher: TypeAlias = Callable[[Any, Sequence[Place], Sequence[int]], None]  # (queue, buffers, numbers)


class Driver(Protocol):
    """Work runs in the order in which it enters a queue."""

    name: str
    backend: str
    dialect: Dialect
    capabilities: Capabilities

    def launcher(self, kernel: GpuKernel) -> Launcher: ...

    def entered(self) -> AbstractContextManager[Any]:
        """Everything else is called inside this."""

    def clear_word(self, queue: Any, place: Place) -> None: ...

    def read_word(self, queue: Any, place: Place) -> int:
        """Waits for the queue."""
