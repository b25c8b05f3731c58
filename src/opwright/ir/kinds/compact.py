"""The coordinates of a mask's true elements. It is always the effect of a nest, which `compiler/compact.py` makes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from opwright.dtypes import BOOL, INT64
from opwright.ir.node import Node


class Compact(Node):
    """The coordinates along `axis`, or with None a column for each axis.

    Only the data knows how many there are. So it can only be a result, and its shape is an upper bound.
    """

    __slots__ = ("axis",)
    kind, is_stored = "compact", True

    def __init__(self, mask: Node, axis: int | None) -> None:
        Node.__init__(self, (mask.size,), INT64, (mask,))
        self.axis = axis

    @property
    def mask(self) -> Node:
        return self.args[0]

    @property
    def label(self) -> Hashable:
        return self.axis

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Compact(args[0], self.axis)

    def faults(self) -> Iterator[str]:
        if self.mask.dtype is not BOOL or self.axis not in (None, *range(self.mask.ndim)):
            yield "it needs a mask of truths, and one of its axes"
