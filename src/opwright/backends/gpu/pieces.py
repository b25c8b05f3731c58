"""Moves up to 16 neighbouring bytes in one access, wherever they are all there and aligned."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from opwright.backends.gpu.body import Body, element_at
from opwright.backends.gpu.dialect import stored_name, type_name
from opwright.backends.gpu.source import Source
from opwright.dtypes import BOOL, DType
from opwright.ir.nest import Address
from opwright.maths.scalar import Value

PIECE_BYTES = 16
LOAD, STORE = "{registers} = {memory}", "{memory} = {registers}"


def piece_type(source: Source, dtype: DType, width: int) -> str:
    members = f"{{ {stored_name(dtype)} at[{width}]; }}"
    return source.define(f"typedef struct ALIGNED({width * dtype.itemsize}) {members} NAME;", "piece")


def move(source: Source, form: str, address: str, dtype: DType, width: int, piece: str, filled: str) -> None:
    """`filled` has a bit for each element that is there. Others are loaded as 0."""
    pointer = source.let("GLOBAL char*", address, "p")
    with source.block(f"if ({filled} == {(1 << width) - 1} && !((size_t){pointer} & {width * dtype.itemsize - 1}))"):
        source.do(form.format(memory=f"*(GLOBAL {piece_type(source, dtype, width)}*){pointer}", registers=piece))
    with source.block("else"), source.unrolled(width) as k:
        assignment = form.format(
            memory=element_at(f"{pointer} + {k} * {dtype.itemsize}", dtype), registers=f"{piece}.at[{k}]"
        )
        source.do(f"if ({filled} >> {k} & 1) {assignment}")
        if form == LOAD:
            source.do(f"else {piece}.at[{k}] = 0")


def element_of(source: Source, piece: str, position: object, dtype: DType) -> str:
    return source.let(type_name(dtype), f"{piece}.at[{position}]" + (" != 0" if dtype is BOOL else ""))


def load_neighbours(body: Body, loads: Iterable[Value]) -> None:
    """Load by pieces whatever a point reads side by side, such as a short row that is summed."""
    runs: dict[tuple[Address, Sequence[Value]], dict[int, Value]] = {}
    for value in loads:
        read = body.loops.reads[value.attr]
        runs.setdefault((read._replace(offset=0), value.args), {})[read.offset] = value
    for (family, _), run in runs.items():
        spacing = math.gcd(*family.strides, *family.indirect)
        for offset, first in sorted(run.items()):
            size, width = first.dtype.itemsize, PIECE_BYTES // first.dtype.itemsize
            while width > 1 and (spacing % (width * size) or not all(offset + k * size in run for k in range(width))):
                width //= 2
            if width == 1 or first in body.print.known:
                continue
            source, address = body.source, body.address(body.loops.reads[first.attr], first.args)
            source.do(f"{piece_type(source, first.dtype, width)} {(piece := source.fresh())}")
            filled = f"({body.guard or 'true'} ? {(1 << width) - 1} : 0)"
            move(source, LOAD, address, first.dtype, width, piece, filled)
            for k in range(width):
                body.print.known[run[offset + k * size]] = element_of(source, piece, k, first.dtype)
