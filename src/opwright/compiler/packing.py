"""How a buffer lies in memory."""

from __future__ import annotations

from dataclasses import replace

from opwright.ir.kinds import Reshape, View
from opwright.ir.nest import Buffer
from opwright.ir.node import Node


def row_major(buffer: Buffer) -> Buffer:
    packed = replace(buffer, swapped=False)
    packed.lay_out()
    return packed


def is_row_major(buffer: Buffer) -> bool:
    packed = buffer.dtype.itemsize
    for extent, stride in zip(buffer.shape[::-1], (buffer.strides or ())[::-1], strict=True):
        if extent != 1 and stride != packed:
            return not buffer.nbytes
        packed *= extent
    return True


def extremes(buffer: Buffer, first: int) -> tuple[int, int]:
    """Where its bytes begin and end, if its first element is at `first`."""
    reaches = [stride * (extent - 1) for stride, extent in zip(buffer.strides or (), buffer.shape, strict=True)]
    return first + sum(min(r, 0) for r in reaches), first + sum(max(r, 0) for r in reaches) + buffer.dtype.itemsize


def keeps_order(node: Node) -> bool:
    """Whether it has all the elements of its only argument, in the same row-major order."""
    if type(node) is not View or node.indices or node.size != node.source.size:
        return type(node) is Reshape
    picks = [pick[:3] for pick, extent in zip(node.picks, node.source.shape, strict=True) if extent != 1]
    return picks == [(0, axis, 1) for axis, extent in enumerate(node.shape) if extent != 1]
