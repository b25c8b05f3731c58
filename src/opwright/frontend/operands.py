"""Which of a function's arguments are operands, and what they were before they became arrays."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from opwright import hosts
from opwright.graph import traced
from opwright.graph.node import Node
from opwright.graph.refusals import refuse
from opwright.request import is_bare

# The type of a NumPy scalar or of a number in a list. For a list, the kinds of its items, or one if all are alike.
Kind: TypeAlias = "type | tuple[Kind, ...]"

_CONVERSIONS = {"pandas": "x.to_numpy()", "xarray": "x.to_numpy()", "scipy": "x.toarray()"}


def is_operand(leaf: Any) -> bool:
    if is_bare(leaf) or traced.is_symbolic(leaf) or isinstance(leaf, list | np.generic):
        return True
    return hasattr(leaf, "shape") and not isinstance(leaf, type | np.dtype)


def kind_of(operand: Any) -> Kind | None:
    """None for an array or a Python number, whose node says all that there is to know."""
    if type(operand) is list:
        kinds = tuple([kind_of(item) or type(item) for item in operand]) or (float,)
        return kinds[:1] if len(set(kinds)) == 1 else kinds
    return type(operand) if issubclass(type(operand), np.generic) else None


def require_plain(thing: Any) -> None:
    """Refuse a container that can be read as an array, but whose operators mean something else."""
    kind = type(thing)
    if hosts.is_plain(kind) or traced.is_symbolic(thing) or not hasattr(thing, "shape"):
        return
    package = kind.__module__.partition(".")[0]
    conversion = _CONVERSIONS.get(package, "x.filled(value)" if hasattr(kind, "filled") else "np.asarray(x)")
    if hasattr(kind, "as_subclass"):
        conversion = "x.as_subclass(torch.Tensor)"
    refuse(f"A {package} {kind.__name__}, whose operators are its own,", f"pass {conversion}")


def operand(thing: Any) -> Node:
    """What a library's function or operator was given as an array, as a node."""
    require_plain(thing)
    return traced.unboxed(thing)
