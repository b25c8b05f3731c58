"""Lowers the coordinates of a mask's true elements, whose number only the data knows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opwright.compiler.lower import lower
from opwright.dtypes import BOOL, INT64
from opwright.ir.kinds import Compact
from opwright.ir.nest import Access, Buffer, Effect, Index, Nest
from opwright.ir.node import Shape
from opwright.maths.scalar import Value


def counted_buffer(node: Compact, position: int) -> Buffer:
    shape = node.shape if node.axis is not None else (*node.shape, node.mask.ndim)
    buffer = Buffer(shape, INT64, None, "result", position, counted=True)
    buffer.lay_out()
    return buffer


def _coordinates(number: Value, shape: Shape, numbers: list[int]) -> list[Value]:
    found = []
    for extent in shape[:0:-1]:
        divisor = Value("number", INT64, (), len(numbers))
        numbers.append(extent)
        quotient = number / divisor
        found.append(number - quotient * divisor)
        number = quotient
    return [number, *found[::-1]][: len(shape)]


def lower_compact(inputs: Sequence[Buffer], results: Sequence[tuple[Compact, Buffer]]) -> list[Nest]:
    """The nest that would store the mask becomes the compact nest."""
    mask = results[0][0].mask
    stored = Buffer(mask.shape, BOOL)
    stored.lay_out()
    *earlier, nest = lower(inputs, [(mask, stored)], [], whole=True)
    strides = nest.strides(nest.writes[0])
    reads, numbers = [*nest.reads, Access(None, (Index(0, tuple(enumerate(strides))),))], list(nest.numbers)
    coordinates = _coordinates(Value("position", INT64, (), len(nest.reads)), mask.shape, numbers)
    values, writes = list(nest.values), []
    for node, buffer in results:
        for axis in range(mask.ndim) if node.axis is None else [node.axis]:
            values.append(coordinates[axis])
            writes.append(Access(buffer, (Index(), Index(axis))[: len(buffer.shape)], ((0, 1),)))
    compact = replace(nest, effect=Effect("compact"), values=tuple(values), reads=reads, writes=writes, numbers=numbers)
    return [*earlier, compact]
