"""Scatter without atomics: sort the updates by destination, and combine each run of equal ones in order.

An item is a point of the axes that decide the destination; the other axes are its columns. A thread takes one column
of a chunk of the sorted items. What a chunk holds of a run that began earlier is carried over by a second kernel.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from opwright.backends.gpu.body import Body, changes, element_at
from opwright.backends.gpu.dialect import Dialect, stored_name, type_name
from opwright.backends.gpu.source import FULL, THREADS, GpuKernel, Source, ceiling
from opwright.compiler.loops import Loops
from opwright.dtypes import INT64, UINT64
from opwright.ir.nest import Address, Buffer, Effect
from opwright.maths.combine import COMBINE
from opwright.maths.scalar import Value, select

_BATCH = 4  # updates whose loads overlap
_SHORTEST_CHUNK, _LONGEST_CHUNK = 8, 256  # longer chunks leave fewer carries, which are combined one by one


class Scatter:
    """An entry has its destination's key above `item_bits`, and the item's number below."""

    def __init__(self, dialect: Dialect, loops: Loops, numbers: Container[Buffer | None]) -> None:
        self.dialect, self.loops, self.numbers = dialect, loops, numbers
        self._indices = loops.nest.values[1:]
        masks, axes = changes(loops, self._indices), range(len(loops.extents))
        self.item_axes = [a for a in axes if loops.reduced[a] or any(masks[i] >> a & 1 for i in self._indices)]
        self.column_axes = [axis for axis in axes if axis not in self.item_axes]
        self.items, self.columns = self._size(self.item_axes), self._size(self.column_axes)
        self._kept = [axis for axis in self.item_axes if not loops.reduced[axis]]
        target = loops.nest.written[0]
        self._radices = [target.shape[dimension] for dimension, _ in loops.nest.writes[0].indirect]
        self.skipped = self._size(self._kept) * math.prod(self._radices)  # the key after the last
        self.item_bits = (self.items - 1).bit_length()
        self.entry_bits = self.item_bits + self.skipped.bit_length()
        if self.entry_bits > 64:
            raise ValueError(f"a scatter of {self.items} items to {self.skipped} places is too large for a GPU")
        self.entries = Buffer((self.items,), UINT64)
        self.chunk = min(max(self.items * self.columns // (2 * FULL), _SHORTEST_CHUNK), _LONGEST_CHUNK)
        self.carries = Buffer((ceiling(self.items, self.chunk), self.columns), target.dtype)

    def _size(self, axes: Sequence[int]) -> int:
        return math.prod(self.loops.extents[axis] for axis in axes)

    def _position(self, axes: Sequence[int], unit: int = 1) -> tuple[int, ...]:
        """The strides of a row-major position in the box of `axes`."""
        return tuple(unit * self._size([a for a in axes if a > axis]) * (axis in axes) for axis in self.item_axes)

    def listing(self) -> Loops:
        """The nest that writes the entries."""
        loops, numbers = self.loops, list(self.loops.nest.numbers)

        def number(value: int) -> Value:
            numbers.append(value)
            return Value("number", INT64, (), len(numbers) - 1)

        reads = [read._replace(strides=tuple(read.strides[axis] for axis in self.item_axes)) for read in loops.reads]
        key, item = (Value("position", INT64, (), len(reads) + i) for i in range(2))
        reads += [Address(None, 0, self._position(axes), ()) for axes in (self._kept, self.item_axes)]
        for index, radix in zip(self._indices, self._radices, strict=True):
            key = key * number(radix) + index
        for index in self._indices:
            key = select(index < 0, number(self.skipped), key)
        entry = ((key << number(self.item_bits)) | item).view(UINT64)
        nest = replace(loops.nest, effect=Effect("store"), values=(entry,), numbers=numbers)
        write = Address(self.entries, 0, self._position(self.item_axes, UINT64.itemsize), ())
        extents = [loops.extents[axis] for axis in self.item_axes]
        if not extents:
            reads, write, extents = [r._replace(strides=(0,)) for r in reads], write._replace(strides=(0,)), [1]
        return Loops(nest, extents, [False] * len(extents), [None] * len(extents), reads, [write])

    def launches(self, entries: Buffer, summary: str) -> list[GpuKernel]:
        groups = ceiling(math.prod(self.carries.shape), THREADS)
        runs, carries = _Chunk(self, entries), _Chunk(self, entries)
        runs.combine_runs()
        carries.carry_over()
        return [runs.source.launch(groups, summary), carries.source.launch(groups, "carry long runs over")]


class _Chunk:
    """One column of one chunk, as the code of its thread."""

    def __init__(self, scatter: Scatter, entries: Buffer) -> None:
        self.source = source = Source(scatter.dialect)
        self.body, self._scatter = Body(source, scatter.loops, scatter.numbers), scatter
        self._dtype = self.body.values[0].dtype
        self._thread = source.let("i64", f"(i64)GROUP * {THREADS} + THREAD", "thread")
        self._columns, self._length = source.word(scatter.columns), source.word(scatter.chunk)
        self._items, self._bits = source.word(scatter.items), source.word(scatter.item_bits)
        self._skipped = source.word(scatter.skipped)
        chunk, column = source.unflattened(self._thread, ["", self._columns])
        self._first = source.let("i64", f"{chunk} * {self._length}", "first")
        source.do(f"if ({self._first} >= {self._items}) return")
        self.body.move(scatter.column_axes, column)
        self._entries = source.pointer(entries, "u64")
        self._carries = source.pointer(scatter.carries, stored_name(self._dtype))

    def _key(self, position: str) -> str:
        return f"(i64)({self._entries}[{position}] >> {self._bits})"

    def _enter(self, position: str) -> None:
        item = self.source.let("i64", f"{self._entries}[{position}] & (((u64)1 << {self._bits}) - 1)", "item")
        self.body.move(self._scatter.item_axes, item)

    def _destination(self) -> str:
        return self.body.address(self.body.loops.writes[0], self.body.values[1:])

    def _combine(self, total: str, update: str) -> None:
        combine = COMBINE[self.body.loops.nest.effect.combine]
        (combined,) = self.body.print.apply(lambda a, b: [combine(a[0], b[0])], [self._dtype], [total], [update])
        self.source.do(f"{total} = {combined}")

    def combine_runs(self) -> None:
        source, printer, first = self.source, self.body.print, self._first
        kind, end = type_name(self._dtype), source.let("i64", f"min({first} + {self._length}, {self._items})", "end")
        key = source.let("i64", f"{first} ? {self._key(f'{first} - 1')} : -1", "key")
        target = source.let("GLOBAL char*", f"(GLOBAL char*)({self._carries} + {self._thread})", "target")
        total, stored = source.let(kind, "0", "total"), element_at(target, self._dtype)
        with source.loop(first, end, _BATCH) as start:
            keys, updates = source.array("i64", _BATCH, "keys"), source.array(kind, _BATCH, "updates")
            with source.unrolled(_BATCH) as k:
                source.do(f"{keys}[{k}] = {start} + {k} < {end} ? {self._key(f'{start} + {k}')} : {self._skipped}")
                with printer.when(f"{keys}[{k}] != {self._skipped}"):
                    self._enter(f"{start} + {k}")
                    source.do(f"{updates}[{k}] = {printer(self.body.values[0])}")
            with source.unrolled(_BATCH) as k, printer.when(f"{keys}[{k}] != {self._skipped}"):
                is_new = source.let("bool", f"{keys}[{k}] != {key}", "new")
                with printer.when(is_new):
                    self._enter(f"{start} + {k}")
                    source.do(f"{stored} = {total}", f"{key} = {keys}[{k}]")
                    source.do(f"{target} = {self._destination()}", f"{total} = {stored}")
                with printer.when(f"{is_new} || {start} + {k} != {first}"):
                    self._combine(total, f"{updates}[{k}]")
                source.do(f"else {total} = {updates}[{k}]")
        source.do(f"{stored} = {total}")

    def carry_over(self) -> None:
        """The first chunk that a run goes on into collects the carries of all that it reaches."""
        source, first, length = self.source, self._first, self._length
        key = source.let("i64", self._key(first), "key")
        source.do(f"if (!{first} || {key} == {self._skipped} || {self._key(f'{first} - 1')} != {key}) return")
        source.do(f"if ({first} > {length} && {self._key(f'{first} - {length} - 1')} == {key}) return")
        # Where the run ends is found by bisection, so that the loads of the carries overlap.
        low, high = source.let("i64", first, "low"), source.let("i64", self._items, "high")
        with source.block(f"if ({first} + {length} < {high} && {self._key(f'{first} + {length}')} != {key})"):
            source.do(f"{high} = {low} + 1")
        with source.block(f"while ({high} - {low} > 1)"):
            middle = source.let("i64", f"({low} + {high}) >> 1", "middle")
            source.do(f"if ({self._key(middle)} == {key}) {low} = {middle}", f"else {high} = {middle}")
        self._enter(first)
        target = element_at(source.let("GLOBAL char*", self._destination(), "target"), self._dtype)
        total = source.let(type_name(self._dtype), target, "total")
        count = source.let("i64", f"divide({low} - {first}, {length}) + 1")
        source.line("#pragma unroll 16")
        with source.loop(0, count) as chunk, self.body.print.scope():
            self._combine(total, f"{self._carries}[{self._thread} + {chunk} * {self._columns}]")
        source.do(f"{target} = {total}")
