"""Buffers that are packed by rows."""

from __future__ import annotations

from dataclasses import replace

from opwright.kernels.nest import Buffer


def row_major(buffer: Buffer) -> Buffer:
    packed = replace(buffer, swapped=False)
    packed.lay_out(range(len(buffer.shape)))
    return packed


def is_row_major(buffer: Buffer) -> bool:
    packed = buffer.dtype.itemsize
    for extent, stride in zip(buffer.shape[::-1], (buffer.strides or ())[::-1], strict=True):
        if extent != 1 and stride != packed:
            return not buffer.nbytes
        packed *= extent
    return True
