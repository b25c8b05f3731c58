"""The table of rules, and what rules have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from opwright.dtypes import DType
from opwright.ir import shapes
from opwright.ir.elementwise import cast, rounded
from opwright.ir.node import Node
from opwright.ir.traced import strong, unboxed

aten = torch.ops.aten

# A rule takes the type of the first result and then every argument of the schema, with nodes for tensors and for
# run-time numbers. It gives a node for each result, which is then converted to the type that PyTorch would give.
RULES: dict[Any, Callable[..., Node | Sequence[Node]]] = {}
# Some rules hold only for the arguments that pass a test, and leave others to the decomposition.
CONDITIONS: dict[Any, Callable[..., bool]] = {}
# A rewrite comes first. It takes and gives tensors, or gives NotImplemented to leave the call as it is.
REWRITES: dict[Any, Callable[..., Any]] = {}

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class Unsupported(Exception):
    """A case that a rule cannot handle. Its text goes after the function's name in the refusal."""


def overloads(operator: Any) -> list[Any]:
    """One overload, or all of an operator's that give new tensors from tensors."""
    if not hasattr(operator, "overloads"):
        return [operator]
    schemas = {name: schema for name, schema in operator._schemas.items() if not schema.is_mutable}
    gives_tensor = [name for name, schema in schemas.items() if "Tensor" in str(schema).rpartition("->")[2]]
    return [getattr(operator, name or "default") for name in gives_tensor]


def rule(*operators: Any, when: Callable[..., bool] | None = None) -> Callable[[_Rule], _Rule]:
    def enter(function: _Rule) -> _Rule:
        entered = [overload for operator in operators for overload in overloads(operator)]
        RULES.update(dict.fromkeys(entered, function))
        if when:
            CONDITIONS.update(dict.fromkeys(entered, when))
        return function

    return enter


def typed(x: Any, dtype: DType) -> Node:
    """A node or a number as an operand of this type. An integer that does not fit wraps round, as in PyTorch."""
    return cast(unboxed(x) if dtype.is_inexact else strong(x), dtype)


def stored(x: Any, dtype: DType) -> Node:
    """As `typed`, for a value that is only copied, and so has a half type's rounding."""
    node = unboxed(x)
    return (
        node
        if node.dtype is dtype and node.number is None
        else rounded(node if dtype.is_inexact else strong(node), dtype)
    )


def axes_of(x: Node, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """No axes means all of them, and a tensor of rank 0 may be given the axis 0 or -1."""
    return shapes.checked_axes("dim", None if dims is None or dims == [] or not x.ndim else dims, x.ndim)
