"""Nests as the plain data that a plug-in receives."""

from __future__ import annotations

import functools
import struct
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from opwright import plugin
from opwright.compiler.passed import passer
from opwright.dtypes import FLOAT32, DType
from opwright.ir.nest import Address, Buffer, Nest
from opwright.maths import portable
from opwright.maths.combine import COMBINE
from opwright.maths.scalar import Rewriter, Value, as_select, constant, walk


class Exported(NamedTuple):
    kernel: plugin.Kernel
    buffers: list[Buffer]
    numbers: list[tuple[Buffer, DType]]


def _plainer(numbers: Sequence[int], value: Value) -> Value | None:
    if value.op == "item":  # of a `rarely`
        return as_select(value)
    if value.op != "number":
        return None
    bits = numbers[value.attr]
    if not value.dtype.is_float:
        return constant(bits, value.dtype)
    return constant(
        struct.unpack_from("<f" if value.dtype is FLOAT32 else "<d", struct.pack("<q", bits))[0], value.dtype
    )


def _program(results: Sequence[Value], arguments: dict[Any, int]) -> plugin.Program:
    """`arguments` numbers the leaves that are passed."""
    positions: dict[Value, int] = {}
    instructions: list[plugin.Instruction] = []
    for value in walk(results):
        op, attribute = value.op, value.number if value.op == "constant" else value.attr
        if op == "passed":
            op, attribute = "argument", arguments.setdefault((attribute, value.dtype), len(arguments))
        positions[value] = len(instructions)
        instructions.append(
            plugin.Instruction(op, value.dtype.name, tuple(map(positions.__getitem__, value.args)), attribute)
        )
    return plugin.Program(tuple(instructions), tuple(map(positions.__getitem__, results)))


def exported(nest: Nest, numbers: Container[Buffer | None]) -> Exported:
    kind, reducer, combine, *_ = nest.effect
    assert kind == "store" or kind == "reduce" or kind == "scatter" or kind == "require"
    reads, writes = ([access.address(len(nest.extents)) for access in part] for part in (nest.reads, nest.writes))
    stages = (
        portable.expander(lambda value: False),
        passer(reads, numbers),
        Rewriter(functools.partial(_plainer, nest.numbers)),
    )

    def plain(values: Sequence[Value]) -> list[Value]:
        return [functools.reduce(lambda value, stage: stage(value), stages, value) for value in values]

    results, merge = plain(reducer.unrolled([nest.values]) if reducer else nest.values), None
    if reducer or combine:
        types = [result.dtype for result in results[: None if reducer else 1]]
        a, b = ([Value("argument", t, (), side * len(types) + i) for i, t in enumerate(types)] for side in (0, 1))
        merge = _program(plain(reducer.merge(a, b) if reducer else [COMBINE[combine](a[0], b[0])]), {})
    buffers = [buffer for buffer in dict.fromkeys(nest.buffers) if buffer not in numbers]

    def access(address: Address) -> plugin.Access:
        position = buffers.index(address.buffer) if address.buffer in buffers else None
        return plugin.Access(position, address.buffer.dtype.name if address.buffer else "int64", *address[1:])

    passed: dict[Any, int] = {}
    accesses = tuple(map(access, reads)), tuple(map(access, writes))
    kernel = plugin.Kernel(kind, nest.extents, tuple(sorted(nest.reduced)), *accesses, _program(results, passed), merge)
    return Exported(kernel, buffers, list(passed))
