"""Copies an operand that a nest reads many times or across its rows, so that its lanes are neighbours in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from opwright.backends.cpu.target import LINE
from opwright.compiler.layout import LEAST_ROW
from opwright.ir.nest import Access, Buffer, Effect, Nest
from opwright.ir.sizes import SMALL
from opwright.maths.scalar import Value, walk

_LEAST_GATHERED = 2  # times each element, on average

Order = tuple[int, ...]  # of a buffer's dimensions, outermost first


def _index_axes(nest: Nest) -> set[int]:
    """Those along which some index changes."""
    indices = [index for value in walk(nest.values) if value.op == "load" for index in value.args]
    indices += nest.scatter_indices
    return {axis for value in walk(indices) if value.op in ("load", "position") for axis in nest.reads[value.attr].axes}


def _row(nest: Nest) -> list[int]:
    """The axes of the rows that indices find, outermost first, if those are written in one piece."""
    found = {axis for access in nest.accesses if access.indirect for axis in access.axes}
    if not found or nest.effect.kind not in ("store", "scatter"):
        return []
    strides = nest.strides(nest.writes[0])
    row = sorted(found - _index_axes(nest), key=lambda axis: -abs(strides[axis]))
    is_innermost = row and abs(strides[row[-1]]) == min(map(abs, filter(None, strides)), default=0)
    return row if is_innermost and math.prod(nest.extents[axis] for axis in row) >= LEAST_ROW else []


def _likely_vector_axis(nest: Nest) -> int | None:
    """The innermost large axis of a row that an index finds, or else of the access with the most large axes."""
    if nest.effect.record:
        axis = nest.order[-1] if nest.effect.kind == "cumulate" else min(nest.reduced)
        return axis if axis in nest.large_axes else None
    large, accesses = nest.large_axes, [*nest.writes, *nest.reads]  # a write wins a tie
    rows = [access for access in accesses if access.indirect and access.axes & large]
    widest = max(rows or accesses, key=lambda access: len(access.axes & large), default=None)
    strides = nest.strides(widest) if widest else ()
    return min([axis for axis in large if strides and strides[axis]], key=lambda a: abs(strides[a]), default=None)


def _copy(source: Buffer, order: Order, by_tiles: bool, is_gathered: bool) -> Nest:
    shape, lanes = list(source.shape), LINE // source.dtype.itemsize
    if not (by_tiles or is_gathered) and shape[order[-1]] > SMALL:
        # Each row starts a cache line, and has an odd number of them, which spreads a column over the cache's sets.
        shape[order[-1]] = (shape[order[-1]] + lanes - 1) // (2 * lanes) * 2 * lanes + lanes
    packed = Buffer(tuple(shape), source.dtype, recomputed=by_tiles)
    packed.lay_out(order)
    value = Value("load", source.dtype, (), 0)
    reads, writes = [Access.whole(source)], [Access.whole(packed)]
    return Nest(source.shape, frozenset(), Effect("store"), (value,), reads, writes, order=order)


def _continues(read: Access, nest: Nest, vector: int) -> bool:
    """Whether the axes that lie between a read's lanes will merge with the vector axis."""
    strides = nest.strides(read)
    between = [axis for axis, stride in enumerate(strides) if 0 < abs(stride) < abs(strides[vector])]
    return bool(between) and all(nest.go_together(axis, vector) for axis in between)


def _wanted(read: Access, buffer: Buffer, nest: Nest, inner: Sequence[int], flips: bool) -> tuple[Order, bool] | None:
    """The order of a copy that has the axes `inner` innermost, and whether it is made tile by tile; or None.

    With `flips`, a table is copied only if too few rows are taken from it.
    """
    vector, size, strides = inner[-1], buffer.dtype.itemsize, nest.strides(read)
    axes = [read.plain_axis(dimension, nest.extents) for dimension in range(len(buffer.shape))]
    if vector not in axes or abs(strides[vector]) <= size:
        return None
    order = tuple(sorted(range(len(axes)), key=lambda d: [None, *inner].index(axes[d]) if axes[d] in inner else 0))
    elements, covered = math.prod(buffer.shape), math.prod(nest.extents[axis] for axis in read.axes)
    if read.indirect:
        return (order, False) if (math.prod(nest.extents) >= _LEAST_GATHERED * elements) != flips else None
    if _continues(read, nest, vector) or elements > SMALL * covered:
        return None
    if not nest.large_axes <= read.axes or math.prod(nest.extents) > SMALL * covered:
        return order, False
    # A plain map transposes blocks by itself.
    is_plain = nest.effect.kind == "store" and not any(other.indirect for other in nest.reads)
    is_whole = all(n == 1 or axis is not None for n, axis in zip(buffer.shape, axes, strict=True))
    is_transposed = abs(strides[vector]) > SMALL * size and any(strides[axis] == size for axis in nest.large_axes)
    return (order, True) if is_whole and is_transposed and not is_plain and vector not in _index_axes(nest) else None


def _may_repack(nest: Nest) -> bool:
    """With one large axis, the lanes are sure to go along it only if the results do."""
    if nest.effect.kind == "contract":  # it packs for itself
        return False
    if len(nest.large_axes) != 1 or not nest.written or len(nest.extents) < 3:
        return len(nest.large_axes) > 1
    return nest.strides(nest.writes[0])[min(nest.large_axes)] == nest.written[0].dtype.itemsize


def _with_copies(nests: Sequence[Nest], flips: bool) -> tuple[list[Nest], set[tuple[Buffer, Order, bool]]]:
    copied: set[tuple[Buffer, Order, bool]] = set()
    latest: dict[Buffer, dict[tuple[Order, bool], Nest]] = {}  # the copies that no write has outdated
    result = []
    for nest in nests:
        row, reads = _row(nest) if nest.large_axes else [], list(nest.reads)
        has_choice = not row and _may_repack(nest)
        vector = _likely_vector_axis(nest) if has_choice else None
        for position, read in enumerate(nest.reads if row or vector is not None else ()):
            buffer = read.buffer
            if buffer is None or buffer.recomputed or buffer in nest.written or (read.indirect and not row):
                continue
            if wanted := _wanted(read, buffer, nest, row or [vector or 0], flips):
                if wanted not in (copies := latest.setdefault(buffer, {})):
                    copies[wanted] = _copy(buffer, *wanted, bool(read.indirect))
                    result.append(copies[wanted])
                    copied.add((buffer, *wanted))
                reads[position] = read._replace(buffer=copies[wanted].written[0])
        result.append(nest if reads == nest.reads else replace(nest, reads=reads))
        for written in nest.written:
            latest.pop(written, None)
    return result, copied


def repacked(nests: Sequence[Nest]) -> list[list[Nest]]:
    """The nests to run; and then those for another number of indices, if they differ."""
    chosen, copied = _with_copies(nests, False)
    gathers = any(read.indirect for nest in nests for read in nest.reads)
    other, otherwise = _with_copies(nests, True) if gathers else (chosen, copied)
    return [chosen] if copied == otherwise else [chosen, other]
