"""What a plan needs from a GPU's driver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from opwright.backends.gpu.dialect import Dialect
from opwright.backends.gpu.source import Launch

Place: TypeAlias = tuple[Any, int]  # some memory, and a position in it in bytes
Launcher: TypeAlias = Callable[[Any, Sequence[Place], Sequence[int]], None]  # (queue, buffers, numbers)


class Device(Protocol):
    """Work runs in the order in which it enters a queue."""

    name: str
    dialect: Dialect

    def launcher(self, launch: Launch) -> Launcher: ...

    def entered(self) -> AbstractContextManager[Any]:
        """Everything else is called inside this."""

    def clear_word(self, queue: Any, place: Place) -> None: ...

    def read_word(self, queue: Any, place: Place) -> int:
        """Waits for the queue."""
