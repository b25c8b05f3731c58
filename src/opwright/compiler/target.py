"""What the passes on a graph know about the call that they compile for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opwright.ir.external import Destination
from opwright.ir.nest import Buffer


class Target(NamedTuple):
    destination: Destination
    inputs: Sequence[Buffer]
    is_body: bool = False  # whether the graph is a loop's step or a side of a branch

    @property
    def has_recurrences(self) -> bool:
        """Whether its kernels can hold a loop."""
        return self.destination.has_recurrences
