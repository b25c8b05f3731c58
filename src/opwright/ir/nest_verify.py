"""Checks that nests are well formed. The tests run this after every pass; a call does not."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from opwright.dtypes import INT64
from opwright.ir.accumulator import Accumulator
from opwright.ir.kinds.rowwise import Order
from opwright.ir.nest import Access, Buffer, Nest
from opwright.ir.nest_printer import spell_nest
from opwright.ir.verify import InvalidIR
from opwright.maths.scalar import walk


def _access_faults(access: Access, extents: Sequence[int]) -> Iterator[str]:
    buffer = access.buffer
    if len(access.indices) != (len(buffer.shape) if buffer else 1):
        yield "an access needs an index for each dimension"
    elif not access.axes <= set(range(len(extents))):
        yield "an access follows an axis that does not exist"
    elif buffer:
        indirect = {dimension for dimension, _ in access.indirect}
        for dimension, index in enumerate(access.indices):
            low, high = index.span(extents)
            if dimension not in indirect and (low < 0 or high >= buffer.shape[dimension]):
                yield f"an access runs from {low} to {high} along a dimension of {buffer.shape[dimension]}"


def _value_faults(nest: Nest) -> Iterator[str]:
    for value in walk([*nest.values, *nest.faults]):
        if value.op == "number" and value.attr not in range(len(nest.numbers)):
            yield "a value uses a number that the nest lacks"
        if value.op not in ("load", "position"):
            continue
        if value.attr not in range(len(nest.reads)):
            yield "a value uses a read that the nest lacks"
            continue
        buffer, _, indirect = nest.reads[value.attr]
        if len(value.args) != len(indirect) or (value.op == "load") != bool(buffer):
            yield "a value does not match its read"
        elif buffer and buffer.dtype is not value.dtype:
            yield f"a load of {value.dtype} reads a buffer of {buffer.dtype}"


def _effect_faults(nest: Nest) -> Iterator[str]:
    given, written = [value.dtype for value in nest.values], [buffer.dtype for buffer in nest.written]
    kind, reducer = nest.effect.kind, nest.effect.reducer
    expected = {"store": given, "scatter": given[:1], "contract": given[:1], "require": [], "compact": given[1:]}.get(
        kind
    )
    if kind == "scan":
        expected = given[len(given) - len(written) - 1 : -1]
    if record := nest.effect.record:
        written = [dtype.working for dtype in written]
        expected = record.result_types(given) if isinstance(record, Accumulator) else given
        expected = [INT64] if isinstance(record, Order) and record.gives_positions else expected
        if len(nest.reduced) != 1:
            yield "it needs one axis to go along"
    if written != (reducer.state_types(tuple(given)) if reducer else expected):
        yield f"its values of {given} cannot be written to buffers of {written}"
    if kind == "reduce" and any(write.axes & nest.reduced for write in nest.writes):
        yield "a write moves along a reduced axis"


def _faults(nest: Nest, written: Container[Buffer]) -> Iterator[str]:
    if any(extent < 1 for extent in nest.extents) or not nest.reduced <= set(range(len(nest.extents))):
        yield "its box is empty, or lacks a reduced axis"
    if nest.order and sorted(nest.order) != list(range(len(nest.extents))):
        yield "its order does not list each axis once"
    for access in nest.accesses:
        yield from _access_faults(access, nest.extents)
    if any(b and b.role in ("temporary", "result") and b not in written for b, *_ in nest.reads):
        yield "it reads a buffer that no earlier nest writes"
    yield from _value_faults(nest)
    yield from _effect_faults(nest)


def verify_nests(nests: Sequence[Nest], after: str = "lowering") -> None:
    written: set[Buffer] = set()
    for position, nest in enumerate(nests):
        if faults := list(_faults(nest, written)):
            temporaries: dict[Buffer, int] = {}
            listing = "\n".join([spell_nest(each, temporaries) for each in nests])
            raise InvalidIR(f"after {after}, nest {position}: {'; '.join(faults)}\n{listing}")
        written.update(nest.written)
