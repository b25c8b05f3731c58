"""The order of each nest's axes in memory, and from it the layout of each new buffer."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence

from opwright.ir.nest import Access, Buffer, Nest
from opwright.ir.sizes import SMALL

LEAST_ROW = 4  # a shorter row is worth less as a vector than its elements are across rows
_FULL_ROW = 12  # it fills its lanes well enough even where rows cannot be merged


def _laid_out(accesses: Sequence[Access]) -> list[Access]:
    return [access for access in accesses if access.buffer and access.buffer.strides is not None]


def _memory_order(nest: Nest) -> tuple[int, ...]:
    """Sort the axes by stride. The access that moves along the most large axes, and along both, decides."""
    rank, large = len(nest.extents), nest.large_axes
    if rank < 2:
        return tuple(range(rank))
    strides = [access.address(rank).strides for access in _laid_out(nest.accesses)]
    strides.sort(key=lambda steps: -sum(steps[axis] != 0 for axis in large))
    order: list[int] = []
    for axis in range(rank):
        place = len(order)
        for earlier in range(len(order) - 1, -1, -1):
            steps = next((steps for steps in strides if steps[axis] and steps[order[earlier]]), None)
            if steps is not None:
                if abs(steps[axis]) <= abs(steps[order[earlier]]):
                    break
                place = earlier
        order.insert(place, axis)
    return tuple(order)


def _in_rows(nest: Nest) -> list[Buffer]:
    """The buffers that a nest moves through together with the short rows that it finds by index."""
    accesses = nest.accesses
    rows = {axis for access in accesses if access.indirect for axis, _ in access.indices[-1].terms}
    rows = {axis for axis in rows if LEAST_ROW <= nest.extents[axis] <= SMALL}
    return [access.buffer for access in accesses if access.buffer and rows and rows & access.axes]


def _awkward_extents(nests: Sequence[Nest]) -> set[int]:
    """Of the short dimensions that some nest would have to shuffle if they were innermost."""
    found = set()
    for nest in nests:
        kept = set()
        for axis, extent in enumerate(nest.extents if nest.large_axes else ()):
            is_short = extent < _FULL_ROW or (extent <= SMALL and axis in nest.reduced)
            if is_short and not any(nest.go_together(axis, other) for other in nest.large_axes):
                found.add(extent)
                kept |= {axis} - nest.reduced
        for buffer, indices, _ in nest.reads:
            for n, index in zip(buffer.shape, indices, strict=True) if buffer else ():
                slides = len(index.terms) > 1 and any(axis in kept for axis, _ in index.terms)
                if n <= SMALL and (slides or not index.terms):
                    found.add(n)
    return found


def _dimension_order(nest: Nest, write: Access, buffer: Buffer, awkward: Container[int] | None) -> list[int]:
    """`awkward` is None for the order that a result is to follow."""
    order = list(range(len(buffer.shape)))
    if nest.effect.kind == "contract":  # an axis that both operands have cannot go on the lanes
        stack = set.intersection(*[read.axes for read in nest.reads[:2]])
        order.sort(key=lambda d: not stack.issuperset(axis for axis, _ in write.indices[d].terms))
        return order if awkward is None else sorted(order, key=buffer.innermost.__contains__)
    moving = [dimension for dimension in order if write.indices[dimension].terms]
    ranked = sorted(moving, key=lambda d: max(nest.order.index(axis) for axis, _ in write.indices[d].terms))
    for place, dimension in zip(moving, ranked, strict=True):
        order[place] = dimension
    if ranked != moving:  # no order is expected then, and the arrays of a stack are best kept apart
        order.sort(key=moving.__contains__)
    inner = itertools.dropwhile(lambda extent: extent <= SMALL, [buffer.shape[dimension] for dimension in order])
    short = [extent for extent in inner if 1 < extent <= SMALL]
    is_awkward = awkward and any(extent in awkward for extent in short)
    if is_awkward and all(written.role == "temporary" for written in nest.written):
        order.sort(key=lambda dimension: buffer.shape[dimension] > SMALL)
    return order


def _lay_out(nests: Sequence[Nest], awkward: Container[int] | None) -> None:
    scattered = {buffer for nest in nests if nest.effect.kind == "scatter" for buffer in nest.written}
    in_rows = {buffer for nest in nests for buffer in _in_rows(nest)}
    last_writers = {buffer: nest for nest in nests for buffer in nest.written}

    def only_fills_in(nest: Nest) -> bool:
        """Such as a border, which has no order of its own to give its buffer."""
        return not any(read.axes for read in nest.reads) and any(last_writers[b] is not nest for b in nest.written)

    for nest in sorted(nests, key=only_fills_in):
        nest.order = _memory_order(nest)
        for write in nest.writes:
            buffer = write.buffer
            if buffer and buffer.strides is None:
                if buffer in scattered:  # an index should find its row in one piece
                    buffer.lay_out()
                else:
                    buffer.lay_out(_dimension_order(nest, write, buffer, () if buffer in in_rows else awkward))


def lay_out(nests: Sequence[Nest]) -> None:
    """A result keeps the memory order of what it is computed from, whichever order suits the temporaries between."""
    temporaries, awkward = {b for nest in nests for b in nest.written if b.role == "temporary"}, _awkward_extents(nests)
    _lay_out(nests, None)
    if any(b.innermost or any(1 < extent <= SMALL and extent in awkward for extent in b.shape) for b in temporaries):
        for buffer in temporaries:
            buffer.strides = None
        _lay_out(nests, awkward)
