"""What a `for` statement takes its items from, with the item of any step as a function of the counter."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright import interop
from opwright.frontend.rolling.ranges import MovingRange
from opwright.frontend.rolling.rows import Positions, Rows
from opwright.frontend.rolling.values import Detached, Unlike, is_array, lifted, tabulated
from opwright.ir import context
from opwright.ir.node import OPS
from opwright.ir.runs import runs
from opwright.ir.traced import Traced, Variable
from opwright.symbolic.size import example, pinned

_RANGES = type(iter(range(0)))
_FORWARD: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(np.empty(0))))
_BACKWARD: tuple[type, ...] = (type(reversed([])), reversed)


def item_of(items: Any, index: Any, roots: set[Variable]) -> Any:
    """`items[index]` for an index that changes between steps. `roots` gets the memory that must not change."""
    if isinstance(items, Traced):
        return items[index]  # type: ignore[index]
    if interop.is_plain(type(items)) and hasattr(items, "shape") and (whole := lifted(items)) is not None:
        return whole[index]
    kinds = set(map(type, items))
    if kinds in ({int}, {float}):
        return tabulated(tuple(items).__getitem__, [index])
    if len(kinds) == 1 and isinstance(items[0], np.number) and not isinstance(items[0], Traced):
        return item_of(np.array(items), index, roots)
    if kinds == {tuple} and len(set(map(len, items))) == 1:
        return tuple([item_of(column, index, roots) for column in zip(*items, strict=True)])
    are_alike = all(map(is_array, items)) and len({item.traits() for item in items}) == 1
    if not are_alike or not runs(nodes := [item.node for item in items]):
        raise Unlike("it goes through a list of different things")
    roots.update([item.variable.root for item in items])
    present = items[index.node.formula(context.current().operands)]
    row = OPS["subscript"](OPS["stack"](nodes), index.node)
    return present.with_memory(Detached(row, present.variable.root))


def _advanced(values: range, count: Any) -> Any:
    scaled = count if values.step == 1 else count * values.step
    return scaled + values.start if values.start else scaled


class Source(NamedTuple):
    """What an iterator has left."""

    length: int
    item: Callable[[Any, set[Variable]], Any]  # given the counter, and what `item_of` fills
    leaves: Sequence[tuple[Iterator[Any], Any]]  # the innermost iterators, each with what it goes through

    @property
    def _counts(self) -> list[Positions]:
        inner = [leaf.positions if type(leaf) is Rows else leaf for leaf, _ in self.leaves]
        return [each for each in inner if type(each) is Positions]

    def size(self) -> Any:
        """Its length, which is symbolic if all its iterators go up to the same size. Otherwise those are pinned."""
        sizes = [each.stop - each.start for each in self._counts]
        if len(sizes) == len(self.leaves) and all(size == sizes[0] for size in sizes):
            return sizes[0]
        for size in sizes:
            pinned(size)
        return self.length

    def finish(self) -> None:
        """Skips all that is left of a symbolic length."""
        for each in self._counts:
            each.finish()


def _leaf(iterator: Iterator[Any], items: Any, positions: range, position: int) -> Source:
    from_first = range(positions.start - position * positions.step, positions.stop, positions.step)

    def item(counter: Any, roots: set[Variable]) -> Any:
        index = _advanced(from_first, counter)
        return index if items is None else item_of(items, index, roots)

    return Source(len(positions), item, [(iterator, items)])


def _left_in(iterator: Any) -> range:
    if type(iterator) is Positions:
        return range(iterator.start, example(iterator.stop))
    _, (values,), start = iterator.__reduce__()
    left: range = values[start:]
    return left


def source_of(iterator: Any, position: int) -> Source:
    """Its next item is that of the step at `position`. Python's iterators say what they hold when they are pickled."""
    kind = type(iterator)
    if kind in (_RANGES, Positions):
        return _leaf(iterator, None, _left_in(iterator), position)
    if kind is Rows:
        return _leaf(iterator, iterator.whole, _left_in(iterator.positions), position)
    if kind is MovingRange:
        return Source(len(_left_in(iterator.positions)), lambda counter, _: iterator.item(counter), [(iterator, None)])
    if kind is enumerate:
        inner, count = iterator.__reduce__()[1]
        source = source_of(inner, position)
        counts = _leaf(iterator, None, range(count, count + source.length), position)
        return source._replace(item=lambda *given: (counts.item(*given), source.item(*given)))
    if kind is zip and (sources := [source_of(inner, position) for inner in iterator.__reduce__()[1]]):
        leaves = [leaf for source in sources for leaf in source.leaves]
        if len({id(inner) for inner, _ in leaves}) == len(leaves):
            length = min([source.length for source in sources])
            return Source(length, lambda *given: tuple([source.item(*given) for source in sources]), leaves)
    if kind in (*_FORWARD, *_BACKWARD):
        _, (items,), *state = iterator.__reduce__()
        if type(items) in (list, tuple, np.ndarray) or isinstance(items, Traced):
            start = state[0] if state else 0
            left = range(start, len(items)) if kind in _FORWARD or not state else range(start, -1, -1)
            return _leaf(iterator, items, left, position)
    raise Unlike("its items come from an iterator")


def skip(iterator: Iterator[Any], source: Source, count: int) -> None:
    if isinstance(iterator, Rows | MovingRange):
        iterator = iterator.positions
    rows = [leaf for leaf, _ in source.leaves if isinstance(leaf, Rows)]
    for each in rows:
        each.is_skipping = True
    collections.deque(itertools.islice(iterator, count), 0)
    for each in rows:
        each.is_skipping = False
