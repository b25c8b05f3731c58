"""Nodes that Python computes between two plans: a host's matrix product, or a hand-tuned kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from opwright.dtypes import DType
from opwright.ir.node import Node, Shape


class Destination(NamedTuple):
    """What a function that is being traced may know about where it will run."""

    backend: str
    has_matmul: bool  # whether the arrays there support `@`
    library: str = "numpy"  # whose methods the traced values imitate


@dataclass(frozen=True)
class Call:
    """A function whose result is a list of arrays, which further external nodes pick from."""

    name: str
    function: Callable[..., Any]
    needs_packed: bool  # whether its operands must be packed by rows

    def __call__(self, *operands: Any) -> Any:
        return self.function(*operands)


destination: ContextVar[Destination] = ContextVar("destination")


def external(function: Callable[..., Any], operands: Sequence[Node], shape: Shape, dtype: DType) -> Node:
    """`function(*arrays)`, which must return a new array. It has no derivative until `derived` gives it one.

    Nothing is fused across it: each operand is stored, and so rounded if its type is a half type.
    """
    return Node("external", shape, dtype, tuple(operands), function)
