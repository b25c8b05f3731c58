"""Sizes as plain data: a number, or a list of an op's name and its operands. Stored graphs hold these."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from opwright.symbolic.scope import Scope
from opwright.symbolic.size import Size, maximum, minimum, simplest

# Saved files hold these names, so none may go or change its meaning. Each takes two operands.
OPS: Mapping[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": lambda a, b: a ** float(b),
    "minimum": minimum,
    "maximum": maximum,
    "less": lambda a, b: int(bool(a < b)),
    "less_equal": lambda a, b: int(bool(a <= b)),
    "equal": lambda a, b: int(bool(a == b)),
    "floor": lambda a, _: math.floor(a),
}
_RENAMED = {"is_less": "less", "is_at_most": "less_equal", "is_equal": "equal"}
_LARGEST = 1 << 256  # No size comes near it, and it keeps Python's integers from growing without end.


def _joined(op: str, operands: list[Any]) -> Any:
    return functools.reduce(lambda a, b: [op, a, b], operands)


def written(number: Any, symbol: Callable[[Size], Any]) -> Any:
    """`symbol` gives the data for each symbol. An op that has no name here is a KeyError."""
    number = simplest(number)
    if type(number) is not Size:
        return number
    if number.op == "symbol":
        return symbol(number)
    if number.op == "sum":
        sizes, terms = number.scope.sizes, []
        for monomial, coefficient in number.args:
            factors = [written(sizes[serial], symbol) for serial in monomial]
            terms.append(_joined("multiply", factors if factors and coefficient == 1 else [coefficient, *factors]))
        return _joined("add", terms)
    a, b = (written(operand, symbol) for operand in number.args)
    if number.op == "to_float":
        return ["multiply", a, 1.0]
    if (name := _RENAMED.get(number.op, number.op)) not in OPS:
        raise KeyError(name)
    return [name, a, b]


def evaluated(data: Any, symbol: Callable[..., Any], ops: Mapping[str, Callable[[Any, Any], Any]] = OPS) -> Any:
    """`symbol` takes the items of a list that begins with no op's name. Its values may be any kind of number."""
    if type(data) in (int, float):
        return data
    if type(data) is not list:
        raise TypeError(f"{data!r} is not a size")
    if data[0] not in ops:
        return symbol(*data)
    _, a, b = data
    value = ops[data[0]](evaluated(a, symbol, ops), evaluated(b, symbol, ops))
    if type(value) is complex or (type(value) is int and abs(value) > _LARGEST):
        raise ValueError("a size is out of range")
    return value


def symbols_in(scope: Scope, number: Any) -> set[int]:
    """The serials of those that it depends on."""
    if type(scope.simplest(number)) is not Size:
        return set()
    if number.op == "symbol":
        return {number.serial}
    return {serial for operand in scope.operands(number) for serial in symbols_in(scope, operand)}
