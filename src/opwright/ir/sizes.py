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
_DEEPEST = 24  # operations, if the value is no larger than an input
_LONG_REDUCTION_COST = 120
_STORED_PER_TERM = 1 << 16  # elements of a product; the more terms each has, the dearer it is to recompute
_LONG_CHAIN = 8  # steps, each of which joins what several earlier plans have stored


def rank(node: Node) -> int:
    """How many large axes it has. Of two nodes, the one with fewer is taken to be far smaller."""
    return len(large_axes(node.shape))


def large_axes(shape: Shape) -> Span:
    return frozenset([axis - len(shape) for axis, extent in enumerate(shape) if extent > SMALL])


def enlarged(order: Sequence[Node], stored: Container[Node]) -> set[Node]:
    """The nodes that broadcasting or gathering has made larger than every array they are computed from."""
    spans: dict[Node, set[Span]] = {}
    costs: dict[Node, int] = {}
    depths: dict[Node, int] = {}
    affordable = functools.reduce(maximum, [node.size for node in order if type(node) is kinds.Input], 0)
    for node in order:
        large = large_axes(node.shape)
        spans[node] = {large}
        if not large or node in stored or (type(node) is kinds.State and node.reduction not in costs):
            continue
        read = {span & large for span in node.spans(spans)}
        if large in read:
            continue
        if type(node) is kinds.Product and node.size <= maximum(affordable, node.inner_length * _STORED_PER_TERM):
            continue
        long = type(node) is kinds.Product or (type(node) is kinds.Reduce and not node.is_short)
        cost = _LONG_REDUCTION_COST if long else node.cost()
        cost += max([costs.get(arg, 0) for arg in node.args], default=0)
        depth = bool(node.cost()) + max([depths.get(arg, 0) for arg in node.args], default=0)
        is_worth_storing = cost > _MOST_RECOMPUTED or ((long or depth > _DEEPEST) and node.size <= affordable)
        if not is_worth_storing:
            spans[node], costs[node], depths[node] = read, cost, depth
    return set(costs)


def worth_keeping(order: Sequence[Node], stored: Container[Node]) -> set[Node]:
    """What a later plan should read rather than compute again. A half type would be rounded on the way."""
    large = enlarged(order, stored)
    states = [node for node in order if type(node) is kinds.State and not node.reduction.is_short and node not in large]
    scatters = [n for n in order if type(n) is kinds.Scatter and n.indices and not n.dtype.is_half]
    return {
        *states,
        *scatters,
        *[node for node in order if type(node) is kinds.Product and node not in large],
        *_carried(order, stored, large),
    }


def _carried(order: Sequence[Node], stored: Container[Node], large: Container[Node]) -> set[Node]:
    """What a later plan needs of an earlier one's work, if a chain runs through many, as an unrolled recurrence does.

    Each plan would otherwise go through that chain from its start.
    """
    links: dict[Node, int] = {}  # on the longest way to a node from those in `stored`, 0 if there is none
    for node in order:
        joined = [links[arg] for arg in set(node.args) if links[arg]]
        links[node] = 1 if node in stored else max(joined, default=0) + (len(joined) > 1)
    # The plans that compute a node are named by the places of the stored nodes that they are for.
    first: dict[Node, int] = {}
    last: dict[Node, int] = {}
    found = set()
    for place, node in reversed(list(enumerate(order))):
        own = (place, place) if node in stored else (first.get(node, len(order)), last.get(node, len(order)))
        is_work = type(node) in (kinds.Map, kinds.Scatter, kinds.State)
        if own[0] < own[1] and is_work and node not in large:
            found.add(node)
            own = own[0], own[0]
        for arg in node.args:
            first[arg], last[arg] = min(first.get(arg, own[0]), own[0]), max(last.get(arg, own[1]), own[1])
    return found if any(links[node] >= _LONG_CHAIN for node in found) else set()
