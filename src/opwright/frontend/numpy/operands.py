"""Reads operands and types as NumPy does."""

from __future__ import annotations

from collections.abc import Sequence
from types import NoneType
from typing import Any, NoReturn

import numpy as np

from opwright import dtypes
from opwright.dispatch.call import NUMBERS
from opwright.dtypes import DType
from opwright.frontend.arrays import TracedArray, refuse_real_target
from opwright.frontend.numbers import TracedList, TracedNumber, exact_value
from opwright.frontend.operands import operand
from opwright.ir import numbers, shapes, traced, trees
from opwright.ir.elementwise import as_node, cast, fits, rounded
from opwright.ir.kinds import Constant
from opwright.ir.node import OPS, Node
from opwright.ir.refusals import TraceError, refuse
from opwright.symbolic.size import Size

WITHOUT_IT = "write the same thing without it"


class Unhandled(Exception):
    """NumPy can do this, and we cannot. The arguments say what it is, after the function's name, and what to write."""

    def refuse(self, label: str) -> NoReturn:
        refuse(f"{label} {self.args[0]}", self.args[1])


def weak(thing: Any) -> Node:
    """An operand as a node. A Python number still takes its type from the arrays that it meets."""
    if isinstance(thing, traced.Traced):
        return thing.node
    if type(thing) in (*NUMBERS, Size):
        return as_node(thing)
    if isinstance(thing, list | tuple) and any(map(traced.is_symbolic, trees.flatten(thing)[0])):
        stacked: Node = OPS["stack"]([strong(item) for item in thing])
        return stacked
    try:
        return operand(thing)
    except TraceError:
        raise
    except TypeError:
        held = f" of {thing.dtype}" if type(thing) is np.ndarray else ""
        raise Unhandled(f"with a {type(thing).__name__}{held}", "pass an array of a numeric type") from None


def strong(thing: Any) -> Node:
    """An operand as `np.asarray` reads it."""
    node = weak(thing)
    if node.number is None:
        return node
    if not fits(node, node.dtype) and not fits(node, dtypes.UINT64):
        raise Unhandled("with an integer beyond 64 bits", "write it as a float")
    return cast(node, node.dtype if fits(node, node.dtype) else dtypes.UINT64)


def our_type(dtype: np.dtype[Any]) -> DType:
    if dtype.name not in dtypes.BY_NAME or not dtype.isnative:
        raise Unhandled(f"with the type {dtype}", f"use one of {', '.join(dtypes.BY_NAME)}")
    return dtypes.BY_NAME[dtype.name]


def converted(x: Node, dtype: DType) -> Node:
    """x as `dtype`. It is rounded to a half type only if it comes from a more precise one."""
    if (
        isinstance(x, Constant)
        and x.dtype.is_integer
        and dtype.is_integer
        and dtype.smallest <= x.value <= dtype.largest
    ):
        return shapes.constant(x.value, dtype, x.shape)  # an op can check a constant while it is traced
    is_exact = x.dtype is dtype or x.dtype.itemsize == 1 or x.number is not None
    return cast(x, dtype) if is_exact else rounded(x, dtype)


def promoted(dtype: DType, nodes: Sequence[Node]) -> list[Node]:
    """Operands with which one of our ops computes in `dtype`. Numbers stay numbers wherever that gives the same."""
    kinds = [x.number.__class__ for x in nodes]
    if NoneType not in kinds:
        return [cast(x, dtype) for x in nodes]
    arrays = [x if x.dtype is dtype or x.number is not None else converted(x, dtype) for x in nodes]
    return [x for x in numbers.settled(arrays) if x is not None] if int in kinds and dtype.is_integer else arrays


def concrete(value: Any) -> Any:
    """With the value of each traced number in place of it."""
    if type(value) is TracedNumber:
        return exact_value(value.node)
    if type(value) is TracedList:
        return [concrete(item) for item in value]
    if isinstance(value, traced.Traced) and value.is_concrete:
        return np.array(value)
    if isinstance(value, traced.Traced):
        raise Unhandled("with a traced array for a parameter that is fixed while tracing", "pass a Python value")
    return type(value)(map(concrete, value)) if type(value) in (tuple, list) else value


def read_type(value: Any) -> DType:
    """Another library's types are understood too, since its arrays may be traced as NumPy's."""
    try:
        found = np.dtype(value)
    except TypeError:
        return dtypes.parse("dtype", value)
    return our_type(found)


def require_traced_target(out: Any) -> None:
    if not isinstance(out, traced.Traced):
        refuse_real_target()
    if not isinstance(out, TracedArray) or isinstance(out, np.generic):
        raise TypeError(f"out must be an array, but it is {out.__class__.__name__}")
