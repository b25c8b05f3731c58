"""What a traced function gets for some of Python's own functions. Outside a `for` statement they give what those do."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FrameType
from typing import Any

import numpy as np

from opwright.dtypes import FLOAT64
from opwright.frontend.arrays import TracedArray
from opwright.frontend.numbers import TracedNumber, is_differentiated, number_for
from opwright.frontend.rebinding import StandIn, replace
from opwright.frontend.rolling.liveness import statement_at
from opwright.frontend.rolling.ranges import MovingRange
from opwright.frontend.rolling.rows import Positions, Rows
from opwright.frontend.rolling.session import FEWEST_STEPS, current, driven
from opwright.frontend.rolling.values import is_array, is_number, tabulated, varies
from opwright.ir import numbers
from opwright.ir.context import Check
from opwright.ir.differentiate import alias
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node
from opwright.ir.runs import runs
from opwright.symbolic.size import Size

_LONGEST_SUM = 64  # of a list that is added up item by item


def _caller() -> FrameType:
    """Of the function that asks."""
    frame = sys._getframe(2)
    return frame.f_back or frame if frame.f_code is StandIn.__call__.__code__ else frame


def _range(*args: Any) -> Any:
    if any(map(varies, args[:2])) and len(args) <= 3 and statement_at(_caller()):
        return driven(MovingRange(args), _caller())
    if [*map(type, args)] in ([Size], [int, Size]) and statement_at(_caller()):
        return driven(Positions(args[0] if len(args) > 1 else 0, args[-1]), _caller())
    values = range(*args)
    iterator = iter(values)
    made = driven(iterator, _caller()) if values[FEWEST_STEPS - 1 :] else iterator
    return values if made is iterator else made


def _wrapping(kind: Callable[..., Iterator[Any]]) -> Callable[..., Any]:
    def make(*args: Any, **options: Any) -> Any:
        return driven(kind(*args, **options), _caller())

    return make


def _reversed(items: Any, /) -> Iterator[Any]:
    is_traced = isinstance(items, TracedArray) and items.ndim
    return Rows(items, range(len(items))[::-1]) if is_traced else reversed(items)


def _sum(items: Any, /, *args: Any, **options: Any) -> Any:
    """A long list that a rolled loop has filled is added up as the one array that it is."""
    is_long = type(items) is list and len(items) > _LONGEST_SUM and all(map(is_array, items))
    nodes = [item.node for item in items] if is_long else []
    if len({node.dtype for node in nodes}) == 1 and nodes[0].dtype.is_inexact and runs(nodes):
        items = [OPS["sum"](OPS["stack"](items), 0)]
    return sum(items, *args, **options)


def _sqrt(x: Any, /) -> Any:
    """Ours has the same bits, so it needs no value."""
    if type(x) is not TracedNumber or x.node.dtype.is_complex or x < 0:
        return math.sqrt(x)
    root = OPS["sqrt"](cast(x.node, FLOAT64))
    return number_for(numbers.as_number(root, 0.0, numbers.applied(math.sqrt, [x.node])))


def _of_an_element(function: Callable[[Any], Any], name: str, x: Any) -> Any:
    """`math.sin(times[t])`. The element of a concrete array is traced only because the step is symbolic."""
    session = current.get()
    if not (session and session.levels and is_array(x) and issubclass(x.__class__, np.float64)):
        return function(x)
    result: Node = OPS[name](x.node)
    error = OverflowError("math range error") if name == "exp" else ValueError("math domain error")
    is_bad = ~OPS["isfinite"](result) & (OPS["isfinite"](x.node) if name == "exp" else ~OPS["isnan"](x.node))
    session.trace.checks.append(Check(is_bad, x.node, lambda *_: error))
    return number_for(numbers.as_unknown(alias(result)))


def _tabulating(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        if options or not any(map(varies, args)) or not all(map(is_number, args)):
            return function(*args, **options)
        if any(type(arg) is TracedNumber and is_differentiated(arg.node) for arg in args):
            return function(*args)
        return tabulated(function, args)

    return call


def _float(*args: Any) -> Any:
    return operator.mul(args[0], 1.0) if len(args) == 1 and varies(args[0]) and is_number(args[0]) else float(*args)


replace(range, _range)
replace(enumerate, _wrapping(enumerate))
replace(zip, _wrapping(zip))
replace(reversed, _wrapping(_reversed))
replace(sum, _sum)
replace(float, _float)
for _function in (int, round, min, max, *vars(math).values()):
    if _function is int or type(_function) is BuiltinFunctionType:
        replace(_function, _tabulating(_function))
replace(math.sqrt, _sqrt)
for _name in "sin", "cos", "exp":
    _function = getattr(math, _name)
    replace(_function, functools.partial(_of_an_element, _tabulating(_function), _name))
