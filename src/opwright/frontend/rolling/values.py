"""The traced values that a rolled loop hands to the user's code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from opwright import dtypes, interop
from opwright.dtypes import INT32
from opwright.frontend.numbers import TracedNumber
from opwright.ir import context, numbers
from opwright.ir.differentiate import alias
from opwright.ir.elementwise import as_node
from opwright.ir.formulas import Applied, level_of
from opwright.ir.node import Node
from opwright.ir.refusals import refuse
from opwright.ir.traced import Traced, Variable, unboxed

# What an integer that changes between steps is taken to lie in, unless more is known. A product of two fits 64 bits.
_BOUNDS = INT32.smallest, INT32.largest


class Unlike(Exception):
    """The steps of a loop are not alike. Its text says why, in words that can follow "because"."""


def _is_special(thing: Traced) -> bool:
    return thing.is_concrete or getattr(type(thing), "is_selection", False)


def is_array(thing: Any) -> bool:
    """Whether it is a traced one of which another can be made."""
    return isinstance(thing, Traced) and hasattr(type(thing), "with_memory") and not _is_special(thing)


def is_number(thing: Any) -> bool:
    return type(thing) in (int, float, TracedNumber)


def formula_of(number: Any) -> Any:
    return number.node.formula if type(number) is TracedNumber else number


def varies(thing: Any) -> bool:
    """Whether it is a number that changes between the steps of a loop that is being traced."""
    return type(thing) is TracedNumber and level_of(thing.node.formula) is not None


def is_known(formula: Any) -> bool:
    """Whether it has one value, in all calls and all steps."""
    return not callable(formula) or (isinstance(formula, Applied) and not (formula.reads_operands or level_of(formula)))


def changing(node: Node, formula: Applied) -> TracedNumber | None:
    """The number of a node now, and of any step later. None for an integer that is too large."""
    kind, (low, high) = node.number.__class__, _BOUNDS
    if kind is int and not context.current().read(Applied(lambda n: type(n) is int and low <= n <= high, [formula])):
        return None
    return TracedNumber(Variable(numbers.counted(node, formula, _BOUNDS if kind is int else None)))


def tabulated(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """A pure function of numbers that change between steps. Python will compute it for each, and the loop read that."""
    trace, formula = context.current(), Applied(function, list(map(formula_of, args)))
    value, level = formula(trace.operands), level_of(formula)
    if not level or type(value) not in (int, float) or (number := changing(as_node(value), formula)) is None:
        return trace.read(formula)
    trace.read(Applied(type, [formula]))  # which also ends the loop before a step in which the function fails
    level.tables.append(number.node)
    return number


class Detached(Variable):
    """The memory of an array that would share some with another, in a way that is no longer known."""

    __slots__ = ()

    def __init__(self, node: Node, other: Variable | None = None) -> None:
        super().__init__(node)
        if other:
            self.pair_with(other)

    def replace(self, value: Node) -> NoReturn:
        refuse("Writing to an array that shares its memory with one from another step of a loop", "write to a copy")


def is_concrete(thing: Any) -> bool:
    """Whether it is an array, or one of NumPy's scalars, whose values Python can see."""
    kind = type(thing)
    if issubclass(kind, Traced):
        return bool(thing.is_concrete)
    return issubclass(kind, np.generic) or (bool(interop.module_of(kind)) and hasattr(kind, "shape"))


def lifted(thing: Any) -> Any:
    """A concrete array or scalar as a traced one, or None if that would pass for something else."""
    if isinstance(thing, np.ndarray | np.generic) and thing.dtype.name not in dtypes.BY_NAME:
        return None
    made = context.current().box(Detached(alias(unboxed(thing))))
    return made if is_array(made) and isinstance(made, thing.__class__) else None
