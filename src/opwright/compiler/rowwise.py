"""Expands searches into gathers. On a device with no kernels for them, it does that to sorts and cumulative ops too."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from opwright.compiler.target import Target
from opwright.dtypes import INT64
from opwright.ir import context, shapes
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Cumulate, Rowwise, Search, Select, Sort, State
from opwright.ir.kinds.rowwise import Order
from opwright.ir.node import OPS, Node, Pick, walk
from opwright.ir.simplify import expanded, fingerprint
from opwright.ir.sizes import SMALL
from opwright.ir.states import StateFunction
from opwright.maths.keys import comes_before
from opwright.maths.scalar import Value, select

_WITH_KERNELS = ("cpu", "cuda", "opencl")
_MOST_INSERTED = 128  # A GPU selects by insertion, so for a larger k it does better to sort.
_STEPS_AT_A_TIME = 2  # A search takes a multiple of this many, so that few lengths of a table need new code.


def _cumulated(node: Cumulate) -> list[Node]:
    """Sklansky's scan. For ever longer stretches, each state of the second half is joined to the last of the first."""
    record, axis, last = node.record, node.axis, node.count - 1
    state = StateFunction(f"{record}_term", record.term, record.cost)(*node.args)
    places, items = shapes.iota(node.shape, axis), len(state)
    places = last - places if node.reverse else places

    def step(joins: Value, *both: Value) -> list[Value]:
        own = both[items:]
        return [select(joins, new, old) for new, old in zip(record.joined(both[:items], own), own, strict=True)]

    for level in range(last.bit_length()):
        half = 1 << level
        joins, partners = (places & half) > 0, OPS["maximum"]((places & -half) - 1, 0)
        earlier = [shapes.taken_along(item, last - partners if node.reverse else partners, axis) for item in state]
        state = StateFunction(f"{record}_step", step, 4 * record.cost)(joins, *earlier, *state)
    return StateFunction(f"{record}_result", record.results, record.cost)(*state)


def _exchange(descending: bool, is_lower: Value, x: Value, place: Value, other: Value, its_place: Value) -> list[Value]:
    loses, wins = (comes_before(*pair) for pair in ((other, x), (x, other))[:: -1 if descending else 1])
    keeps = is_lower ^ (loses | (~wins & (its_place < place)))
    return [select(keeps, x, other), select(keeps, place, its_place)]


def _sorted_places(x: Node, axis: int, descending: bool) -> Node:
    """Batcher's bitonic network, in the form whose exchanges all go one way. It skips those beyond the end."""
    length, own = x.shape[axis], shapes.iota(x.shape, axis)
    exchange = StateFunction(f"exchange_{descending}", functools.partial(_exchange, descending), 8)
    state = [x, shapes.broadcast_to(own, x.shape)]
    for level in range((length - 1).bit_length()):
        for mask in ((2 << level) - 1, *[1 << bit for bit in reversed(range(level))]):
            partners = OPS["where"]((own ^ mask) < length, own ^ mask, own)
            others = [shapes.taken_along(item, partners, axis) for item in state]
            state = exchange(own < partners, *state, *others)
    return state[1]


def _positions(node: Sort | Select) -> Node:
    return Sort(node.args[0], node.axis, Order(node.record.descending, True)).state()[0]


def _by_places(node: Sort | Select, places: Node) -> list[Node]:
    """The results, from the positions of all the elements in order."""
    if isinstance(node, Sort) and node.record.gives_positions:
        return [places]
    first = shapes.view(places, [Pick(0, axis) for axis in range(node.ndim)], node.shape)
    return [cast(shapes.taken_along(x, first, node.axis), x.dtype.working) for x in node.args]


def _counted(is_right: bool, element: Value, value: Value) -> Value:
    return ~comes_before(value, element) if is_right else comes_before(element, value)


def _probe(low: Value, last: Value, step: Value) -> list[Value]:
    """The middle of what is left. Once that is one element, the step changes nothing."""
    return [low + (((last >> step) + 1) >> 1)]


def _searched(node: Search) -> Node:
    """A short table is counted, and a long one is halved without a branch."""
    (table, values), length = node.args, node.args[0].shape[-1]
    counts = StateFunction(f"counts_{node.is_right}", lambda *pair: [_counted(node.is_right, *pair)], 2)
    rows = [Pick(0, None if n == 1 else axis) for axis, n in enumerate(table.shape[:-1])]
    low = shapes.constant(0, INT64, node.shape)
    if length <= SMALL:
        shape = table.shape[:-1]
        elements = [shapes.view(table, [*rows, Pick(place)], shape) for place in range(length)]
        return sum([cast(counts(element, values)[0], INT64) for element in elements], low)

    def counts_at(places: Node) -> Node:
        return counts(shapes.view(table, [*rows, Pick(indirect=True)], node.shape, [places]), values)[0]

    steps, last = _STEPS_AT_A_TIME, shapes.constant(length - 1, INT64)
    while length > 1 << steps:
        steps += _STEPS_AT_A_TIME
    for step in range(steps):
        (probe,) = StateFunction("probe", _probe)(low, last, shapes.constant(step, INT64))
        low = OPS["where"](counts_at(probe), probe, low)
    found: Node = low + cast(counts_at(low), INT64)
    return found


def _sorted_once(roots: list[Node]) -> list[Node]:
    """Where the positions are needed anyway, as they are for a gradient, the elements are gathered by them."""
    sorts = [node for node in walk(roots) if type(node) is Sort]
    known = [(n.axis, n.record.descending, fingerprint(n.args)) for n in sorts if n.record.gives_positions]

    def gathered(node: Node) -> Node | None:
        sort = node.reduction if type(node) is State else None
        if type(sort) is not Sort or sort.record.gives_positions:
            return None
        if (sort.axis, sort.record.descending, fingerprint(sort.args)) not in known:
            return None
        return _by_places(sort, _positions(sort))[0]

    return expanded(roots, gathered) if 0 < len(known) < len(sorts) else roots


def expand_rowwise(roots: list[Node], target: Target) -> list[Node]:
    backend, is_lazy = target.destination.backend, target.destination.is_lazy
    results: dict[Node, Sequence[Node] | None] = {}

    def in_place_of(node: Rowwise) -> Sequence[Node] | None:
        if is_lazy:
            return None
        if backend in _WITH_KERNELS and node.count > 1:
            if not isinstance(node, Select) or backend == "cpu" or node.k <= _MOST_INSERTED:
                return None
            return _by_places(node, _positions(node))
        if isinstance(node, Cumulate):
            return _cumulated(node)
        assert isinstance(node, Sort | Select)
        return _by_places(node, _sorted_places(node.args[0], node.axis, node.record.descending))

    def chosen(node: Node) -> Node | None:
        if type(node) is Search and not is_lazy:
            return _searched(node)
        if type(node) is not State or not isinstance(whole := node.reduction, Rowwise):
            return None
        if whole not in results:
            results[whole] = in_place_of(whole)
        found = results[whole]
        return None if found is None else found[node.position]

    with context.building():
        return expanded(roots if is_lazy else _sorted_once(roots), chosen)
