"""Places buffers in one allocation, each for as long as it is needed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opwright.ir.nest import Buffer
from opwright.symbolic.size import identity


class Space:
    """Hands out offsets, and takes them back for buffers of the same size."""

    def __init__(self) -> None:
        self.size = 0
        self.offsets: dict[Buffer, int] = {}
        self._free: dict[int, list[int]] = {}

    def place(self, uses: Sequence[Iterable[Buffer]], sizes: dict[Buffer, int]) -> None:
        """`uses` lists the buffers that each step touches."""
        last = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
        for step, buffers in enumerate(uses):
            touched = [buffer for buffer in dict.fromkeys(buffers) if buffer in sizes]
            for buffer in touched:
                if buffer not in self.offsets and (free := self._free.get(identity(sizes[buffer]))):
                    self.offsets[buffer] = free.pop()
                elif buffer not in self.offsets:
                    self.offsets[buffer] = self.size
                    self.size += (
                        sizes[buffer] + 63
                    ) // 128 * 128 + 64  # an odd number of lines, to spread over cache sets
            for buffer in touched:
                if last[buffer] == step:
                    self._free.setdefault(identity(sizes[buffer]), []).append(self.offsets[buffer])
