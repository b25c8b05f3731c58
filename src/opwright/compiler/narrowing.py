"""Computes masks and distances of positions in 32 bits where they fit, since 64 would take half the lanes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import cast

from opwright.compiler.target import Target
from opwright.dtypes import BOOL, INT32, INT64
from opwright.ir import sizes
from opwright.ir.elementwise import is_conversion
from opwright.ir.kinds import Constant, Iota, Map, View
from opwright.ir.node import Node, walk
from opwright.ir.rewrite import substitute
from opwright.ir.simplify import simplify
from opwright.symbolic.size import maximum

# How to bound the magnitude of a result by those of its operands
_BOUNDS: dict[str, Callable[[int, int], int]] = {
    **dict.fromkeys(["add", "subtract"], operator.add),
    **dict.fromkeys(["abs", "negative", "floor_divide", "remainder", "maximum", "minimum"], maximum),
    "multiply": operator.mul,
}


def _bound(node: Node, known: dict[Node, int]) -> int | None:
    """Of its magnitude, if it is computed from positions and constants alone."""
    if node.dtype is not INT64 or not all(arg in known for arg in node.args):
        return None
    if type(node) is Map:
        combine = _BOUNDS.get(node.record.name)
        return combine and functools.reduce(combine, [known[arg] for arg in node.args])
    if type(node) is View and not node.indices:
        return known[node.source]
    if type(node) is Constant:
        return cast(int, abs(node.value))
    return node.size if type(node) is Iota else None


def _narrow(node: Node, args: tuple[Node, ...]) -> Node:
    if type(node) is Map:
        return Map(node.shape, INT32, args, node.record)
    if type(node) is Constant:
        return Constant(node.shape, INT32, node.value)
    return Iota(node.shape, INT32) if type(node) is Iota else node.with_args(args)


def _ends_arithmetic(node: Node) -> bool:
    """Whether it compares or converts integers that vary along several large axes."""
    if type(node) is not Map or not (node.dtype is BOOL or is_conversion(node.record, node.dtype)):
        return False
    return any(type(arg) is Map and arg.dtype is INT64 and sizes.rank(arg) > 1 for arg in node.args)


def with_narrow_positions(roots: list[Node], target: Target) -> list[Node]:
    ends = list(filter(_ends_arithmetic, walk(roots))) if target.destination.backend == "cpu" else []
    bounds: dict[Node, int] = {}
    narrow: dict[Node, Node] = {}
    for node in walk([arg for end in ends for arg in end.args], lambda x: x.args if x.dtype is INT64 else ()):
        if (bound := _bound(node, bounds)) is not None and bound <= INT32.largest:
            bounds[node], narrow[node] = bound, _narrow(node, tuple([narrow[arg] for arg in node.args]))
    found = {
        end: end.with_args(tuple(map(narrow.__getitem__, end.args))) for end in ends if narrow.keys() >= {*end.args}
    }
    return simplify(substitute(roots, found), keeps_rules=False) if found else roots
