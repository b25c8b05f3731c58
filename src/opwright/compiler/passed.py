"""Python numbers as arguments of a kernel, for devices that cannot read the interpreter's memory."""

from __future__ import annotations

from collections.abc import Container, Sequence

from opwright.dtypes import FLOAT32, FLOAT64
from opwright.ir.nest import Address, Buffer, Nest
from opwright.maths.scalar import Rewriter, Value


def passer(reads: Sequence[Address], numbers: Container[Buffer | None]) -> Rewriter:
    """Turns loads of `numbers` into "passed" values, whose attribute is the buffer.

    The host does the rounding to float32, since the device may have no float64.
    """

    def rule(value: Value) -> Value | None:
        if value.op == "load" and reads[value.attr].buffer in numbers:
            return Value("passed", value.dtype, (), reads[value.attr].buffer)
        narrows = value.op == "convert" and (value.args[0].dtype, value.dtype) == (FLOAT64, FLOAT32)
        return Value("passed", FLOAT32, (), value.args[0].attr) if narrows and value.args[0].op == "passed" else None

    return Rewriter(rule)


def number_buffers(nests: Sequence[Nest], positions: Container[int]) -> set[Buffer]:
    return {b for nest in nests for b in nest.buffers if b.role == "input" and b.position in positions}
