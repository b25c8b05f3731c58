"""Which values are too large to store.

What is fused depends only on which extents are small, so that a new size compiles nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, TypeAlias

from opwright.ir import kinds
from opwright.symbolic.size import maximum

if TYPE_CHECKING:
    from opwright.ir.node import Node, Shape

Span: TypeAlias = frozenset[int]  # axes, counted from the end so that broadcasting keeps their numbers

# An axis of at most this extent is small. It would not fill the widest vector of float32 more than once, so its
# extent may be compiled in, and it is never cut into tiles. No other threshold on an extent may be higher, or a new
# size above this one could need new code.
SMALL = 16
MOST_UNROLLED = 16  # elements of a reduction that is written out; each takes a copy of the operands' code

# A long chain of enlarged values is stored now and then, or recomputing it would take quadratic time.
_MOST_RECOMPUTED = 1200
_LONG_REDUCTION_COST = 120


def rank(node: Node) -> int:
    """How many large axes it has. Of two nodes, the one with fewer is taken to be far smaller."""
    return len(large_axes(node.shape))


def large_axes(shape: Shape) -> Span:
    return frozenset([axis - len(shape) for axis, extent in enumerate(shape) if extent > SMALL])


def enlarged(order: Sequence[Node], stored: Container[Node]) -> set[Node]:
    """The nodes that broadcasting or gathering has made larger than every array they are computed from."""
    spans: dict[Node, set[Span]] = {}
    costs: dict[Node, int] = {}
    affordable = functools.reduce(maximum, [node.size for node in order if type(node) is kinds.Input], 0)
    for node in order:
        large = large_axes(node.shape)
        spans[node] = {large}
        if not large or node in stored or (type(node) is kinds.State and node.reduction not in costs):
            continue
        read = {span & large for span in node.spans(spans)}
        if large in read:
            continue
        long = type(node) is kinds.Reduce and not node.is_short
        cost = _LONG_REDUCTION_COST if long else node.cost()
        cost += max([costs.get(arg, 0) for arg in node.args], default=0)
        is_worth_storing = cost > _MOST_RECOMPUTED or (long and node.size <= affordable)
        if not is_worth_storing:
            spans[node], costs[node] = read, cost
    return set(costs)


def worth_keeping(order: Sequence[Node], stored: Container[Node]) -> set[Node]:
    """What a later plan should read rather than compute again. A half type would be rounded on the way."""
    large = enlarged(order, stored)
    states = [node for node in order if type(node) is kinds.State and not node.reduction.is_short and node not in large]
    return {*states, *[n for n in order if type(n) is kinds.Scatter and n.indices and not n.dtype.is_half]}
