"""Copies an operand that a nest reads many times or across its rows, so that its lanes are neighbours in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opwright.graph.sizes import SMALL
from opwright.kernels.dependence import dependence
from opwright.kernels.layout import LEAST_ROW
from opwright.kernels.nest import Access, Buffer, Effect, Index, Nest
from opwright.maths.scalar import Value, walk

_LEAST_GATHERED = 2  # times each element, on average


def _short_row(nest: Nest) -> int | None:
    """The axis of a short row that an index finds, if it is written in one piece."""
    if nest.effect.kind not in ("store", "scatter"):
        return None
    found = {axis for access in (*nest.reads, *nest.writes) if access.indirect for axis in access.axes}
    strides, size = nest.writes[0].address(len(nest.extents)).strides, nest.written[0].dtype.itemsize
    return next((axis for axis in found if LEAST_ROW <= nest.extents[axis] <= SMALL and strides[axis] == size), None)


def _likely_vector_axis(nest: Nest) -> int | None:
    """The innermost large axis of a row that an index finds, or else of the access with the most large axes."""
    large, accesses = nest.large_axes, [*nest.writes, *nest.reads]  # a write wins a tie
    rows = [access for access in accesses if access.indirect and access.axes & large]
    if len(large) < 2:
        return _short_row(nest) if large else None
    widest = max(rows or accesses, key=lambda access: len(access.axes & large), default=None)
    strides = widest.address(len(nest.extents)).strides if widest else ()
    return min([axis for axis in large if strides and strides[axis]], key=lambda a: abs(strides[a]), default=None)


def _copy(source: Buffer, innermost: int, by_tiles: bool) -> Nest:
    packed = Buffer(source.shape, source.dtype, recomputed=by_tiles)
    order = [*[d for d in range(len(source.shape)) if d != innermost], innermost]
    packed.lay_out(order)
    index = tuple(Index(0, ((d, 1),)) for d in range(len(source.shape)))
    value = Value("load", source.dtype, (), 0)
    reads, writes = [Access(source, index)], [Access(packed, index)]
    return Nest(source.shape, frozenset(), Effect("store"), (value,), reads, writes, order=tuple(order))


def _is_reread(position: int, nest: Nest, vector: int | None) -> bool:
    """A gather counts if it takes whole rows along the vector axis, and writes them as rows."""
    read = nest.reads[position]
    if not (read.buffer and read.indirect):
        return not nest.large_axes <= read.axes
    indices = [i for value in walk(nest.values) if value.op == "load" and value.attr == position for i in value.args]
    is_row = not any(dependence(indices, lambda value: vector in nest.reads[value.attr].axes).values())
    strides = nest.writes[0].address(len(nest.extents)).strides if nest.writes else (0,) * len(nest.extents)
    is_row = is_row and vector is not None and abs(strides[vector]) == min(map(abs, filter(None, strides)), default=0)
    return is_row and math.prod(nest.extents) >= _LEAST_GATHERED * math.prod(read.buffer.shape)


def _is_transposed(read: Access, nest: Nest, vector: int | None) -> bool:
    """A plain map transposes blocks by itself."""
    is_plain = nest.effect.kind == "store" and not any(other.indirect for other in nest.reads)
    if is_plain or read.buffer is None or read.indirect or vector is None:
        return False
    strides, size = read.address(len(nest.extents)).strides, read.buffer.dtype.itemsize
    is_whole = all(n == 1 or read.plain_axis(d, nest.extents) is not None for d, n in enumerate(read.buffer.shape))
    return is_whole and abs(strides[vector]) > SMALL * size and any(strides[axis] == size for axis in nest.large_axes)


def _continues(read: Access, nest: Nest, vector: int) -> bool:
    """Whether the axes that lie between a read's lanes will merge with the vector axis."""
    strides = read.address(len(nest.extents)).strides
    between = [axis for axis, stride in enumerate(strides) if 0 < abs(stride) < abs(strides[vector])]
    return bool(between) and all(nest.go_together(axis, vector) for axis in between)


def repacked(nests: Sequence[Nest]) -> list[Nest]:
    copies: dict[tuple[Buffer, int, bool], Nest] = {}
    result = []
    for nest in nests:
        vector = _likely_vector_axis(nest)
        for position, read in enumerate(nest.reads if vector is not None else ()):
            buffer = read.buffer
            if buffer is None or buffer.recomputed or buffer in nest.written:
                continue
            is_reread = _is_reread(position, nest, vector)
            if not (is_reread or _is_transposed(read, nest, vector)):
                continue
            for dimension, stride in enumerate(buffer.strides or ()):
                is_spread = read.plain_axis(dimension, nest.extents) == vector and abs(stride) > buffer.dtype.itemsize
                if is_spread and not _continues(read, nest, vector or 0):
                    if (key := (buffer, dimension, not is_reread)) not in copies:
                        copies[key] = _copy(*key)
                        result.append(copies[key])
                    nest.reads[position] = read._replace(buffer=copies[key].written[0])
        result.append(nest)
    return result
