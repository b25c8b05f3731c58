"""The cost model for storing against recomputing.

A value is enlarged if broadcasting or gathering has made it larger than every array that it is computed from. Each
kernel that needs it then computes it again, which keeps pairwise work in linear memory. That work buys room: a value is
stored after all if it fits in the room that its chain has earned. The room grows by degrees, so a slightly larger array
is only stored slightly later.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from opwright.ir import kinds
from opwright.ir.node import Node
from opwright.ir.sizes import Span, large_axes, rank
from opwright.symbolic.size import maximum

_LONG_REDUCTION_COST = 120  # whatever its length, so that a new length compiles nothing
_MOST_COST = 1200  # of a chain; one that costs more is stored whatever its size
_DEEPEST = 24  # operations in a chain, beyond which it may take as much room as an input
_ROOM_PER_TERM = 1 << 16  # elements of a product; the more terms each has, the dearer it is to recompute
_FREE_FORKS = 5  # a softmax and its gradient have no more, and their kernels mostly share each tile
_STORING_COST = 8  # of writing an element and reading it back
_ROOM_PER_WASTE = 2 << 20  # bytes, for the square root of the waste; a gradient then keeps about 4 MB for each step
_CHEAP = 3  # a chain that costs no more is as quick to compute as to load
_LONG_CHAIN = 8  # steps, each of which joins what several earlier plans have stored


class _Chain(NamedTuple):
    """The work that leads to an enlarged value from stored ones. Costs are instructions for each element."""

    cost: int = 0
    depth: int = 0  # operations
    forks: int = 0  # values that are needed both before and after some reduction; storing does not reset this
    waste: int = 0  # the costs of its forks, each of which is computed from the start; it grows with the square
    has_product: bool = False

    def extended(self, cost: int, is_fork: bool, is_product: bool) -> _Chain:
        total, forks = self.cost + cost, self.forks + is_fork
        wasted = total if is_fork and forks > _FREE_FORKS else 0
        return _Chain(total, self.depth + bool(cost), forks, self.waste + wasted, self.has_product or is_product)


class Choice(NamedTuple):
    enlarged: set[Node]  # never stored whole
    checkpoints: set[Node]  # stored, so that the enlarged values after them are recomputed from there


def _is_long(node: Node) -> bool:
    return type(node) is kinds.Product or (type(node) is kinds.Reduce and not node.is_short)


def _room(node: Node, chain: _Chain, largest_input: int) -> int:
    """How many elements it may have, and be an ordinary value like those computed from an array of its size."""
    if chain.cost > _MOST_COST:
        return node.size
    if type(node) is kinds.Product:
        return maximum(largest_input, node.inner_length * _ROOM_PER_TERM)
    return largest_input if _is_long(node) or chain.depth > _DEEPEST else 0


def _checkpoint_room(node: Node, chain: _Chain) -> int:
    """The same for a fork that is stored alone. A larger array has fewer checkpoints, which take no more in all."""
    return int(_ROOM_PER_WASTE * math.sqrt(max(chain.waste - _STORING_COST, 0))) // node.dtype.working.itemsize


def _forks(order: Sequence[Node]) -> set[Node]:
    """The elementwise results that are needed in several phases. Each reduction or scatter begins a new one."""
    phases: dict[Node, int] = {}
    for node in order:
        phases[node] = max([phases[arg] + arg.is_stored for arg in node.args if arg.args], default=0)
    needed: dict[Node, set[int]] = {}
    for node in reversed(order):
        when = {phases[node]} if node.is_stored or node not in needed else needed[node]
        for arg in node.args:  # a fork answers for its own later uses
            needed.setdefault(arg, set()).update([min(when)] if type(node) is kinds.Map else when)
    return {node for node, when in needed.items() if len(when) > 1 and type(node) is kinds.Map}


def _choice(order: Sequence[Node], stored: Container[Node]) -> tuple[dict[Node, _Chain], set[Node]]:
    """The chain of each enlarged value and checkpoint, and the checkpoints."""
    spans: dict[Node, set[Span]] = {}
    chains: dict[Node, _Chain] = {}
    checkpoints: set[Node] = set()
    forks = functools.cache(lambda: _forks(order))
    largest_input = functools.reduce(maximum, [node.size for node in order if type(node) is kinds.Input], 0)
    for node in order:
        large = large_axes(node.shape)
        spans[node] = {large}
        if not large or node in stored or (type(node) is kinds.State and node.reduction not in chains):
            continue
        read = {span & large for span in node.spans(spans)}
        longest = _Chain(*map(max, zip(*[chains[arg] for arg in node.args if arg in chains], strict=True)))
        # A mask or a bias that all heads share has the large axes of their scores, but is far smaller.
        if large in read and not (longest.has_product and len(read) > 1 and node.size > largest_input):
            continue
        is_fork = type(node) is kinds.Map and node in forks()
        cost = _LONG_REDUCTION_COST if _is_long(node) else node.cost()
        chain = longest.extended(cost, is_fork, type(node) is kinds.Product)
        if node.size <= _room(node, chain, largest_input):
            continue
        if is_fork and chain.waste > _STORING_COST and node.size <= _checkpoint_room(node, chain):
            checkpoints.add(node)
            chain = _Chain(forks=chain.forks)
        spans[node], chains[node] = read - {large}, chain
    return chains, checkpoints


def _repeated_under(reduction: Node, chains: Mapping[Node, _Chain]) -> Iterable[tuple[Node, Span]]:
    """The costly enlarged values that a reduction repeats along a large axis, and the axes that each does have."""
    whole, seen, pending = large_axes(reduction.args[0].shape), set[Node](), list(reduction.args)
    while pending:
        node = pending.pop()
        if node in seen or node not in chains or chains[node].cost <= _CHEAP:
            continue
        seen.add(node)
        if large_axes(node.shape) != whole:
            yield node, large_axes(node.shape)
        elif type(node) is kinds.Map:
            pending += node.args
        elif type(node) is kinds.View and not node.indices and rank(node.source) < len(whole):
            yield from [(node, span) for span in node.spans({node.source: [large_axes(node.source.shape)]})]


def _crossing(reduction: kinds.Reduce, chains: Mapping[Node, _Chain]) -> Iterable[Node]:
    """What every tile of a reduction would need whole, as each row of `a @ b` needs all of b."""
    repeated = [(_beneath(node), span) for node, span in _repeated_under(reduction, chains)]
    if len(repeated) < 2:
        return []
    _, tiled = max(repeated, key=lambda pair: pair[0].size)
    kept = tiled & large_axes(reduction.shape)
    return [node for node, span in repeated if span != tiled and not span & kept]


def _beneath(node: Node) -> Node:
    while type(node) in (kinds.View, kinds.Reshape) and len(node.args) == 1:
        node = node.args[0]
    return node


def choose(order: Sequence[Node], stored: Container[Node]) -> Choice:
    """`order` has arguments first. The nodes in `stored` will be in memory anyway."""
    chains, checkpoints = _choice(order, stored)
    cubic = [node for node in order if type(node) is kinds.Reduce and _is_long(node) and rank(node.args[0]) > 2]
    if needed := {node for reduction in cubic for node in _crossing(reduction, chains)}:
        chains, checkpoints = _choice(order, needed.union(filter(stored.__contains__, order)))
    return Choice(chains.keys() - checkpoints, checkpoints)


def from_products(order: Sequence[Node], enlarged: Container[Node]) -> set[Node]:
    """The products that are too large to store, and what is computed from them element by element."""
    found: set[Node] = set()
    for node in order:
        if node in enlarged and (type(node) is kinds.Product or not found.isdisjoint(node.args)):
            found.add(node)
    return found


def worth_keeping(order: Sequence[Node], stored: Container[Node]) -> set[Node]:
    """What a later plan should read rather than compute again. A half type would be rounded on the way."""
    large = choose(order, stored).enlarged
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
