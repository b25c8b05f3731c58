"""Which values are too large to store.

What is fused depends only on which extents are small, so that a new size compiles nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterable, Sequence

from opwright.ir.node import Node, Shape

SMALL = 16

# A long chain of enlarged values is stored now and then, or recomputing it would take quadratic time.
_MOST_RECOMPUTED = 1200
_LONG_REDUCTION_COST = 120
_GATHER_COST = 4
_SATURATION_COST = 6  # of a float that becomes an integer


def count(reduce: Node) -> int:
    """How many elements a reduction combines into each result."""
    return math.prod(reduce.args[0].shape[axis] for axis in reduce.attr[1])


def is_short(reduce: Node) -> bool:
    """Whether a reduction is written out like elementwise work, which leaves the lanes to its many results."""
    return count(reduce) <= SMALL < reduce.size


def own_cost(node: Node) -> int:
    if node.op == "map":
        saturates = node.dtype.is_integer and node.args[0].dtype.is_float
        return int(node.attr.cost) + saturates * _SATURATION_COST
    if node.op == "reduce":
        return int(node.attr[0].cost)
    if node.op != "view":
        return 0
    return sum([1 if index.size < node.size else _GATHER_COST for index in node.args[1:]])  # a whole row is a load


def rank(node: Node) -> int:
    """How many large axes it has. Of two nodes, the one with fewer is taken to be far smaller."""
    return len(_large_axes(node.shape))


@functools.lru_cache(maxsize=256)
def _large_axes(shape: Shape) -> frozenset[int]:
    """Counted from the end, so that broadcasting keeps their numbers."""
    return frozenset([axis - len(shape) for axis, extent in enumerate(shape) if extent > SMALL])


def _spans(node: Node, known: dict[Node, set[frozenset[int]]]) -> Iterable[frozenset[int]]:
    """For each stored array that `node` is computed from, the axes of `node` along which it is read."""
    if node.op == "view":
        source, *indices = node.args
        for span in known[source]:
            picks = [node.attr[axis] for axis in span]
            yield frozenset([pick.axis - node.ndim for pick in picks if pick.axis is not None])
        for index in indices:
            yield from known[index]
    elif node.op == "reshape":
        if _large_axes(node.args[0].shape) in known[node.args[0]]:
            yield _large_axes(node.shape)
    elif node.op in ("input", "iota", "scatter", "external"):
        yield _large_axes(node.shape)
    else:
        for arg in node.args[:1] if node.op == "derived" else node.args:
            yield from known[arg]


def enlarged(order: Sequence[Node], stored: Container[Node]) -> set[Node]:
    """The nodes that broadcasting or gathering has made larger than every array they are computed from."""
    spans: dict[Node, set[frozenset[int]]] = {}
    costs: dict[Node, int] = {}
    affordable = max([node.size for node in order if node.op == "input"], default=0)
    for node in order:
        large = _large_axes(node.shape)
        spans[node] = {span & large for span in _spans(node, spans)}
        long = node.op == "reduce" and not is_short(node)
        cost = _LONG_REDUCTION_COST if long else own_cost(node)
        cost += max([costs.get(arg, 0) for arg in node.args], default=0)
        follows = node.op == "state" and node.args[0] not in costs
        is_worth_storing = cost > _MOST_RECOMPUTED or (long and node.size <= affordable)
        if not large or large in spans[node] or node in stored or is_worth_storing or follows:
            spans[node] = {large}
        else:
            costs[node] = cost
    return set(costs)


def worth_keeping(order: Sequence[Node], stored: Container[Node]) -> set[Node]:
    """What a later plan should read rather than compute again. A half type would be rounded on the way."""
    large = enlarged(order, stored)
    states = {node for node in order if node.op == "state" and not is_short(node.args[0]) and node not in large}
    return states | {node for node in order if node.op == "scatter" and node.args[2:] and not node.dtype.is_half}
