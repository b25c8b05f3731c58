"""What Python computes between two plans: a host's matrix product, or a registered kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from opwright.dtypes import DType
from opwright.ir.node import Node, Shape


class External(Node):
    """`function(*arrays)`, which must return a new array. The passes that know the target make these.

    Nothing is fused across it: each operand is stored, and so rounded if its type is a half type.
    """

    __slots__ = ("function",)
    kind, is_stored = "external", True

    def __init__(self, function: Callable[..., Any], operands: Sequence[Node], shape: Shape, dtype: DType) -> None:
        Node.__init__(self, shape, dtype, tuple(operands))
        self.function = function

    @property
    def label(self) -> Hashable:
        return self.function

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return External(self.function, args, self.shape, self.dtype)

    def faults(self) -> Iterator[str]:
        if not callable(self.function):
            yield "it has no function to call"
