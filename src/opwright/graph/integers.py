"""Arithmetic on Python numbers that are run-time values. Python's integers never wrap, so neither may these."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from opwright.dtypes import BOOL, INT64, DType
from opwright.graph import context
from opwright.graph.elementwise import as_node, cast, fits
from opwright.graph.node import OPS, Node, walk

_MONOTONIC: dict[str, Callable[..., int]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "negative": operator.neg,
}  # fmt: skip
_OPERATIONS: dict[str, Callable[..., int]] = _MONOTONIC | {
    "floor_divide": operator.floordiv, "remainder": operator.mod, "abs": abs, "pow": pow, "square": lambda n: n * n,
    "bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor, "positive": int,
    "cast_int64": int, "reshape": int, "real": int, "imag": lambda n: 0,
}  # fmt: skip


def value_of(node: Node) -> int | None:
    """The value of an integer argument, or of arithmetic on such. The trace then holds for that value alone."""
    values: dict[Node, int] = {}
    for step in walk([node]):
        operation = _OPERATIONS.get(step.attr.name if step.op == "map" else step.op)
        if step.shape or step.dtype not in (INT64, BOOL):
            return None
        if operation and step.dtype is INT64:
            values[step] = operation(*[values[arg] for arg in step.args])
        elif step.op == "constant" or (step.op == "input" and step.number is not None):
            values[step] = int(step.attr if step.number is None else step.number)
        else:
            return None
    context.current().read_a_number = True
    return values[node]


def _as_number(node: Node, number: Any) -> Node:
    """A copy that stands for a Python number."""
    copy = node.with_args(node.args)
    copy.number = number
    return copy


def _as_integer(flag: Node) -> Node:
    return as_node(int(flag.attr)) if flag.op == "constant" else _as_number(cast(flag, INT64), 0)


def _source(node: Node) -> Node:
    while node.op in ("reshape", "derived"):
        node = node.args[0]
    return node


def _bounds(node: Node) -> tuple[int, int]:
    """Over all the calls that share a plan, whose arguments agree in sign and in length."""
    node = _source(node)
    if node.op == "constant":
        return int(node.attr), int(node.attr)
    if node.op == "map" or node.dtype is BOOL:
        return context.current().bounds.get(node, (0, 1))  # otherwise it is a bool
    number = int(node.number or 0)
    limit = 1 << max(number, ~number).bit_length()
    return (-limit, ~(limit // 2)) if number < 0 else (limit // 2, limit - 1)


def _holds(dtype: DType, bounds: tuple[int, int]) -> bool:
    return dtype.smallest <= bounds[0] and bounds[1] <= dtype.largest


def _is_negative(node: Node) -> bool:
    low, high = _bounds(node)
    return low < 0 and (high < 0 or (value_of(node) or 0) < 0)


def operate(name: str, operands: Sequence[Node]) -> Node:
    """An operator on Python numbers, by Python's rules rather than NumPy's."""
    if not name.startswith("bitwise_"):
        operands = [_as_integer(x) if x.dtype is BOOL else x for x in operands]
    if name == "pow" and all(x.dtype is INT64 for x in operands) and _is_negative(operands[1]):
        operands = [operate("multiply", [operands[0], as_node(1.0)]), operands[1]]
    if name in _OPERATIONS and all(x.dtype is INT64 for x in operands) and not all(fits(x, INT64) for x in operands):
        values = list(map(value_of, operands))
        if None not in values:
            return as_node(_OPERATIONS[name](*values))
    result: Node = OPS[name](*operands)
    if result.dtype.is_integer:
        return _integer_result(name, operands, result)
    return _as_number(result, False if result.dtype is BOOL else 0j if result.dtype.is_complex else 0.0)


def _integer_result(name: str, operands: Sequence[Node], result: Node) -> Node:
    given = list(map(_bounds, operands))
    if name in _MONOTONIC:
        corners = list(itertools.starmap(_MONOTONIC[name], itertools.product(*given)))
    else:
        sizes = [max(-low, high) for low, high in given]
        most = max(sizes[0], 1) ** min(sizes[1], INT64.bits) if name == "pow" else 2 * max(sizes) + 1
        corners = [-most * any(low < 0 or name == "bitwise_invert" for low, _ in given), most]
    bounds = min(corners), max(corners)
    if not _holds(INT64, bounds) and (value := value_of(result)) is not None:
        bounds = value, value
        if not _holds(INT64, bounds):
            return as_node(value)
    node = _as_number(result, 0)
    context.current().bounds[node] = max(bounds[0], INT64.smallest), min(bounds[1], INT64.largest)
    return node


def settled(operands: Sequence[Node | None]) -> list[Node | None]:
    """A computed integer that an array's type may not hold is told its value, to be checked as an argument is."""
    types = [x.dtype for x in operands if x is not None and x.number is None and x.dtype.is_integer]

    def settle(x: Node | None) -> Node | None:
        if x is None or type(x.number) is not int or _source(x).op != "map":
            return x
        value = None if all(_holds(dtype, _bounds(x)) for dtype in types) else value_of(x)
        return x if value is None else _as_number(x, value)

    return list(map(settle, operands))
