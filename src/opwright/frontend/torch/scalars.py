"""Run-time numbers on their way through PyTorch, whose symbolic numbers can carry anything past its argument parser."""

from __future__ import annotations

from typing import Any

import torch

from opwright.frontend.numbers import exact_value
from opwright.frontend.torch.sizes import is_size
from opwright.ir.node import Node

SYMBOLIC = (torch.SymInt, torch.SymFloat)


class _Carrier:
    """The little of PyTorch's `SymNode` that its parser asks for. A guard is how it asks for the value."""

    def __init__(self, number: Node) -> None:
        self.number = number

    def is_int(self) -> bool:
        return type(self.number.number) is int

    def is_float(self) -> bool:
        return not self.is_int()

    def is_bool(self) -> bool:
        return False

    is_nested_int = is_bool

    def guard_int(self, *place: Any) -> Any:
        return exact_value(self.number)

    guard_float = guard_int


def carried(number: Node) -> Any:
    carrier = _Carrier(number)
    return (torch.SymInt if carrier.is_int() else torch.SymFloat)(carrier)


def known(scalar: Any) -> Any:
    """The value of a Python number, of a node that stands for one, or of one that is being carried."""
    if is_size(scalar):
        return scalar
    node = scalar.node.number if isinstance(scalar, SYMBOLIC) else scalar
    return exact_value(node) if isinstance(node, Node) else node
