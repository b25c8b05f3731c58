"""Puts a buffer's producer in place of each read of it. A GPU has arithmetic to spare, and no cache for tiles.

A reduction becomes one more kind of value, "inner", whose arguments are the extents of the reduced axes, a
"counter" for each, and the operands. Its attribute is (the reducer, the number of axes).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opwright.compiler import indices
from opwright.compiler.indices import Linear, Point
from opwright.compiler.layout import lay_out
from opwright.dtypes import INT64, DType
from opwright.ir.nest import Access, Buffer, Index, Nest
from opwright.maths.scalar import Value, walk

_CHEAP = 40  # instructions, which take a GPU about as long as writing an element and reading it back
_FEW_ARRAYS = 2


class _Inliner:
    def __init__(self, producers: Mapping[Buffer, Nest]) -> None:
        self._producers = producers
        self.reads: dict[Access, int] = {}
        self.numbers: list[int] = []
        self.cost = 0
        self._loads: dict[tuple[Buffer | None, Point], Value] = {}
        self._produced: dict[tuple[Nest, Point], Sequence[Value]] = {}

    def _number(self, bits: int, dtype: DType = INT64) -> Value:
        self.numbers.append(bits)
        return Value("number", dtype, (), len(self.numbers) - 1)

    def evaluate(self, nest: Nest, point: Point) -> list[Value]:
        self.cost += nest.cost
        new: dict[Value, Value] = {}
        for value in walk(nest.values):
            args = tuple([new[arg] for arg in value.args])
            if value.op == "number":
                new[value] = self._number(nest.numbers[value.attr], value.dtype)
            elif value.op in ("load", "position"):
                new[value] = self._load(nest.reads[value.attr].buffer, _element(nest.reads[value.attr], point, args))
            else:
                new[value] = Value(value.op, value.dtype, args, value.attr)
        return [new[value] for value in nest.values]

    def _load(self, buffer: Buffer | None, element: Point) -> Value:
        if buffer and buffer in self._producers:
            producer = self._producers[buffer]
            if (producer, element) not in self._produced:
                self._produced[producer, element] = self._produce(producer, element)
            return self._produced[producer, element][producer.written.index(buffer)]
        if (buffer, element) not in self._loads:
            linear = [Index(offset, tuple((a, c) for a, c in terms if isinstance(a, int))) for offset, terms in element]
            jumps = [(d, c, a) for d, (_, terms) in enumerate(element) for a, c in terms if isinstance(a, Value)]
            access = Access(buffer, tuple(linear), tuple([(d, c) for d, c, _ in jumps]))
            op, dtype = ("load", buffer.dtype) if buffer else ("position", INT64)
            read = self.reads.setdefault(access, len(self.reads))
            self._loads[buffer, element] = Value(op, dtype, tuple([a for _, _, a in jumps]), read)
        return self._loads[buffer, element]

    def _produce(self, producer: Nest, element: Point) -> Sequence[Value]:
        point = [Linear()] * len(producer.extents)
        for index, wanted in zip(producer.writes[0].indices, element, strict=True):
            axes = [axis for axis, _ in sorted(index.terms, key=lambda term: term[1])]
            for axis in axes[:-1]:  # a reshape has split this dimension
                whole, extent = self._load(None, (wanted,)), self._number(producer.extents[axis])
                quotient = whole / extent
                point[axis], wanted = indices.along(whole - quotient * extent), indices.along(quotient)
            if axes:
                point[axes[-1]] = wanted
        reducer = producer.effect.reducer
        if reducer is None:
            return self.evaluate(producer, tuple(point))
        reduced = sorted(producer.reduced)
        counters = [Value("counter", INT64, (), object()) for _ in reduced]
        for axis, counter in zip(reduced, counters, strict=True):
            point[axis] = indices.along(counter)
        extents = [self._number(producer.extents[axis]) for axis in reduced]
        args = (*extents, *counters, *self.evaluate(producer, tuple(point)))
        inner = Value("inner", INT64, args, (reducer, len(reduced)))
        self.cost += 4 * _CHEAP  # so that the loop is not unrolled
        return [Value("item", state.dtype, (inner,), position) for position, state in enumerate(producer.written)]


def _element(access: Access, point: Point, jumps: Sequence[Value]) -> Point:
    parts = [[(point[axis], factor) for axis, factor in index.terms] for index in access.indices]
    for (dimension, factor), jump in zip(access.indirect, jumps, strict=True):
        parts[dimension].append((indices.along(jump), factor))
    return tuple([indices.combined(part, index.offset) for part, index in zip(parts, access.indices, strict=True)])


def _producers(nests: Sequence[Nest]) -> dict[Buffer, Nest]:
    """Of the buffers that are too large to store, and of those that are cheaper to compute than to read."""
    writers = Counter(buffer for nest in nests for buffer in nest.written)
    repeated = {r.buffer for nest in nests for r in nest.reads if r.indirect or not nest.large_axes <= r.axes}
    found: dict[Buffer, Nest] = {}
    costs: dict[Buffer | None, tuple[int, int]] = {}  # (instructions, whole arrays read) of each cheap one
    for nest in nests:
        found.update({buffer: nest for buffer in nest.written if buffer.recomputed})
        if nest.effect.kind != "store" or len(nest.written) != 1:
            continue
        buffer, write = nest.written[0], nest.writes[0]
        shares = [costs.get(r.buffer, (0, int(nest.large_axes <= r.axes))) for r in nest.reads]
        cost, arrays = nest.cost + sum(cost for cost, _ in shares), sum(arrays for _, arrays in shares)
        fills = all(n == 1 or write.plain_axis(d, nest.extents) is not None for d, n in enumerate(buffer.shape))
        settled = all(
            writers[r.buffer] <= (r.buffer.role != "input") and r.buffer.role != "out" for r in nest.reads if r.buffer
        )
        private = buffer.role == "temporary" and writers[buffer] == 1 and buffer not in repeated
        direct = not any(read.indirect or (read.buffer and read.buffer.recomputed) for read in nest.reads)
        if private and fills and settled and direct and nest.large_axes and cost <= _CHEAP and arrays <= _FEW_ARRAYS:
            found[buffer], costs[buffer] = nest, (cost, arrays)
    return found


def inlined(nests: Sequence[Nest]) -> list[Nest]:
    producers, result = _producers(nests), []
    for nest in nests:
        if any(buffer in producers for buffer in nest.written):
            continue
        if any(buffer in producers for buffer in nest.buffers):
            inliner = _Inliner(producers)
            values = inliner.evaluate(nest, tuple(map(indices.along, range(len(nest.extents)))))
            nest = replace(
                nest, values=tuple(values), reads=[*inliner.reads], numbers=inliner.numbers, cost=inliner.cost
            )
        result.append(nest)
    lay_out(result)  # for the order of the axes, which a buffer that is gone may have decided
    return result
