"""Splits complex values into their parts, so that no backend sees a complex type.

An array of the caller's gets a last dimension of 2. A temporary becomes two, which spares its readers a shuffle.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opwright.ir.elementwise import Elementwise
from opwright.ir.nest import Access, Buffer, Index, Nest, renumbered
from opwright.maths.pairs import Pair
from opwright.maths.scalar import Rewriter, Value, constant, select, walk


class _Part(NamedTuple):
    """A part of the result of an op on complex values, as an op on real ones. The expander shares the rest."""

    record: Elementwise
    paired: tuple[bool, ...]  # for each operand
    position: int | None  # None if the result is real

    def __repr__(self) -> str:
        operands = "".join("c" if is_pair else "r" for is_pair in self.paired)
        return f"{self.record}_{operands}" + ("" if self.position is None else f".{Pair._fields[self.position]}")

    def body(self, *args: Value) -> Value:
        result = _applied(self.record, self.paired, args)
        return result if isinstance(result, Value) else result[self.position or 0]


@functools.lru_cache(maxsize=1)  # the two parts come one after the other
def _applied(record: Elementwise, paired: tuple[bool, ...], args: tuple[Value, ...]) -> Value | Pair:
    pending = iter(args)
    operands = [Pair(next(pending), next(pending)) if is_pair else next(pending) for is_pair in paired]
    result: Value | Pair = record.body(*operands)
    return result


def _parts(value: Value, args: Sequence[Sequence[Value]]) -> Sequence[Value]:
    """One value or two. A read is now (which read, which part)."""
    dtype, is_complex, flat = value.dtype.part, value.dtype.is_complex, tuple([part for arg in args for part in arg])
    if value.op in ("load", "position"):
        return [Value(value.op, dtype, flat, (value.attr, part)) for part in range(1 + is_complex)]
    if not is_complex and len(flat) == len(args):
        return [Value(value.op, dtype, flat, value.attr)]
    if value.op == "call":
        paired = tuple([len(arg) == 2 for arg in args])
        return [Value("call", dtype, flat, _Part(value.attr, paired, i)) for i in ((0, 1) if is_complex else (None,))]
    if value.op == "carried":
        number, has_lanes = value.attr
        return [Value("carried", dtype, (part,), (number + i / 2, has_lanes)) for i, part in enumerate(flat)]
    if value.op == "constant":
        return [constant(value.number, dtype), constant(0, dtype)]
    if value.op == "select":
        return [select(args[0][0], a, b) for a, b in zip(*args[1:], strict=True)]
    assert value.op == "add", value
    return [a + b for a, b in zip(*args, strict=True)]


def as_parts(buffer: Buffer) -> Buffer:
    """The same memory as real numbers."""
    dtype = buffer.dtype.part
    return replace(buffer, shape=(*buffer.shape, 2), dtype=dtype, strides=(*(buffer.strides or ()), dtype.itemsize))


def _is_alike_in_parts(value: Value, nest: Nest) -> bool:
    """Whether a value only moves or adds the caller's complex numbers."""
    if value.op == "carried":
        return False
    if value.op == "load":
        buffer = nest.reads[value.attr].buffer
        return buffer is not None and buffer.role != "temporary"
    if value.op == "call":
        return value.attr.on_parts is not None and all(arg.dtype.is_complex for arg in value.args)
    return value.op != "constant" or value.number == 0


def _either_part(value: Value) -> Value | None:
    if not value.dtype.is_complex:
        return None
    return Value(value.op, value.dtype.part, value.args, value.attr.on_parts if value.op == "call" else value.attr)


class _Splitter:
    def __init__(self) -> None:
        self._buffers: dict[Buffer, Sequence[Buffer]] = {}

    def _paired(self, access: Access, part: Index) -> Access:
        if access.buffer is None or not access.buffer.dtype.is_complex:
            return access
        (paired,) = self._buffers.setdefault(access.buffer, [as_parts(access.buffer)])
        return Access(paired, (*access.indices, part), access.indirect)

    def _along_parts(self, nest: Nest) -> Nest:
        """The parts become one more axis, which mostly merges with the others, so that nothing is shuffled."""
        axis = len(nest.extents)
        reads, writes = ([self._paired(a, Index(0, ((axis, 1),))) for a in side] for side in (nest.reads, nest.writes))
        values = tuple(map(Rewriter(_either_part), nest.values))
        return replace(
            nest, extents=(*nest.extents, 2), values=values, reads=reads, writes=writes, order=(*nest.order, axis)
        )

    def _accesses(self, access: Access) -> Sequence[Access]:
        buffer = access.buffer
        if buffer is None or not buffer.dtype.is_complex:
            return [access]
        dtype, strides = buffer.dtype.part, buffer.strides or ()
        if buffer.role == "temporary":
            planes = [
                replace(buffer, dtype=dtype, strides=tuple([stride // 2 for stride in strides])) for _ in range(2)
            ]
            return [access._replace(buffer=plane) for plane in self._buffers.setdefault(buffer, planes)]
        return [self._paired(access, Index(part)) for part in range(2)]

    def _nest(self, nest: Nest, values: Sequence[Value], writes: Sequence[Access]) -> Nest:
        used = sorted({value.attr for value in walk(values) if value.op in ("load", "position")})
        reads = [self._accesses(nest.reads[read])[part] for read, part in used]
        return replace(nest, values=renumbered(values, used.index), reads=reads, writes=[*writes])

    def __call__(self, nest: Nest) -> list[Nest]:
        order = walk(nest.values)
        if not any(value.dtype.is_complex for value in order):
            return [nest]
        if all(buffer.dtype.is_complex and buffer.role != "temporary" for buffer in nest.written):
            paired = [value for value in order if value.dtype.is_complex]
            takes_apart = any(a.dtype.is_complex for v in order if not v.dtype.is_complex for a in v.args)
            if nest.written and not takes_apart and all(_is_alike_in_parts(value, nest) for value in paired):
                return [self._along_parts(nest)]
        parts: dict[Value, Sequence[Value]] = {}
        for value in order:
            parts[value] = _parts(value, [parts[arg] for arg in value.args])
        values = [part for value in nest.values for part in parts[value]]
        writes = [part for write in nest.writes for part in self._accesses(write)]
        if nest.effect.kind == "scatter" and len(writes) == 2:
            return [self._nest(nest, [values[i], *values[2:]], [writes[i]]) for i in range(2)]
        return [self._nest(nest, values, writes)]


def split_complex(nests: Sequence[Nest]) -> list[Nest]:
    """The buffers must have their layouts."""
    split = _Splitter()
    return [part for nest in nests for part in split(nest)]
