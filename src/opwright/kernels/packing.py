"""Buffers that are packed by rows."""

from __future__ import annotations

from dataclasses import replace

from opwright.kernels.nest import Buffer


def row_major(buffer: Buffer) -> Buffer:
    packed = replace(buffer, swapped=False)
    packed.lay_out(range(len(buffer.shape)))
    return packed


def is_row_major(buffer: Buffer) -> bool:
    triples = zip(buffer.shape, buffer.strides or (), row_major(buffer).strides or (), strict=True)
    return not buffer.nbytes or all(extent == 1 or given == wanted for extent, given, wanted in triples)
