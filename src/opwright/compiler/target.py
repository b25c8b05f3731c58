"""What the passes on a graph know about the call that they compile for."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from opwright.ir.external import Destination


class Target(NamedTuple):
    destination: Destination
    is_packed: Callable[[int], bool]  # whether the input at a position is packed by rows
    is_body: bool = False  # whether the graph is a loop's step or a side of a branch

    @property
    def has_recurrences(self) -> bool:
        """Whether its kernels can hold a loop."""
        return self.destination.has_recurrences
