"""Which of a function's arguments are operands, and what they were before they became arrays."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from opwright import interop
from opwright.dispatch.call import is_bare
from opwright.ir import traced
from opwright.ir.node import Node
from opwright.ir.refusals import refuse

# The type of a NumPy scalar or of a number in a list. For a list, the kinds of its items, or one if all are alike.
Kind: TypeAlias = "type | tuple[Kind, ...]"

_ARRAY_MARKS = ("__array__", "__array_interface__", "__cuda_array_interface__", "__dlpack__", "toarray")
_CONVERSIONS = {"pandas": "x.to_numpy()", "xarray": "x.to_numpy()", "scipy": "x.toarray()"}


def is_array(thing: Any) -> bool:
    """A shape alone does not make one. JAX's random keys hold no numbers, so a function gets them as they are."""
    kind = type(thing)
    if not (interop.module_of(kind) or kind is memoryview or any(hasattr(kind, name) for name in _ARRAY_MARKS)):
        return False
    is_key = type(getattr(thing, "dtype", None)).__name__ == "KeyTy"
    return hasattr(thing, "shape") and not is_key and not isinstance(thing, type | np.dtype)


def is_operand(leaf: Any) -> bool:
    if type(leaf) is np.ndarray:
        return True
    return is_bare(leaf) or traced.is_symbolic(leaf) or isinstance(leaf, list | np.generic) or is_array(leaf)


def kind_of(operand: Any) -> Kind | None:
    """None for an array or a Python number, whose node says all that there is to know."""
    if type(operand) is list:
        kinds: tuple[Any, ...] = tuple(map(type, operand)) or (float,)
        kinds = tuple(map(kind_of, operand)) if kinds[0] is list else kinds
        return kinds[:1] if len(set(kinds)) == 1 else kinds
    return type(operand) if issubclass(type(operand), np.generic) else None


def require_plain(thing: Any) -> None:
    """Refuse a container that can be read as an array, but whose operators mean something else."""
    kind = type(thing)
    if interop.is_plain(kind) or issubclass(kind, Node | traced.Traced) or not is_array(thing):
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
