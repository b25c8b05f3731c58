"""Cumulative ops, sorts and selections. Each goes along the one reduced axis of its nest, and the others make rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from opwright.backends.device import Unsupported
from opwright.backends.gpu.body import Body
from opwright.backends.gpu.dialect import Dialect, stored_name, type_name
from opwright.backends.gpu.sort import sort
from opwright.backends.gpu.source import FULL, GpuKernel, Source, ceiling
from opwright.compiler.loops import Loops
from opwright.dtypes import INT64, UINT64
from opwright.ir.accumulator import Accumulator
from opwright.ir.kinds.rowwise import Order
from opwright.ir.nest import Address, Buffer
from opwright.ir.reducer import State
from opwright.ir.sizes import LONGEST_RUN, SMALL, block_length
from opwright.maths.keys import key_of, key_type
from opwright.maths.scalar import Value

_THREADS = LONGEST_RUN  # A group that shares a row has a thread for each element of a run.
_OWN_RUN = 8  # A thread that has a row to itself takes so many elements at a time.
_ELEMENTS_PER_KEPT = 8  # A part of a row has at least so many times k elements.
_WORD = 32  # A sort's entry has so many bits of a key, above as many of a position.


class _Kernel:
    """One launch for a nest, while its text is written."""

    def __init__(self, dialect: Dialect, loops: Loops, numbers: Container[Buffer | None]) -> None:
        self.source, self.loops, self.axis = Source(dialect, _THREADS), loops, loops.reduced.index(True)
        self.body = Body(self.source, loops, numbers)
        self.print, self.row_axes = self.body.print, [a for a in range(len(loops.extents)) if a != self.axis]

    def thread(self, count: int) -> str:
        """Its number, unless it is one too many."""
        number = self.source.let("i64", f"(i64)GROUP * {_THREADS} + THREAD", "thread")
        self.source.do(f"if ({number} >= {self.source.word(count)}) return")
        return number

    def split(self, number: str, inner: int) -> list[str]:
        return self.source.unflattened(number, ["", self.source.word(inner)])

    def variables(self, values: Sequence[Value], stem: str) -> list[str]:
        return [self.source.let(type_name(v.dtype), self.print(self.print.expand(v)), stem) for v in values]

    def given(self, names: Sequence[str], like: Sequence[Value]) -> list[Value]:
        """Copies, since the variables may be assigned to while these are in use."""
        pairs = zip(names, like, strict=True)
        return [self.print.given(self.source.let(type_name(v.dtype), name), v.dtype) for name, v in pairs]

    def assign(self, variables: Sequence[str], values: Sequence[Value]) -> None:
        self.print.assign(variables, [self.print(self.print.expand(value)) for value in values])

    def write(self, values: Sequence[Value]) -> None:
        pairs = zip(values, self.loops.nest.written, strict=True)
        self.assign([*map(self.body.element, self.loops.writes)], [value.to(buffer.dtype) for value, buffer in pairs])


class _Cumulation(_Kernel):
    """A group takes a block of a row that lies along memory, and one thread takes any other."""

    def launch(self, record: Accumulator, totals: Sequence[Buffer], writes: bool, summary: str) -> GpuKernel:
        """Unless it `writes` the results, it leaves the total of each block."""
        source, body, (blocks, rows) = self.source, self.body, totals[0].shape
        self.record, self.terms, team = record, record.term(*body.values), _team(self.loops)
        self.start, self.is_writing = record.start(self.terms), source.word(writes)
        block, row = self.split("(i64)GROUP" if team > 1 else self.thread(blocks * rows), rows)
        body.move(self.row_axes, row)
        body.hoist(self.row_axes)
        carry, pointers = self.variables(self.start, "carry"), [source.pointer(b, stored_name(b.dtype)) for b in totals]

        def total_of(block: str) -> list[str]:
            return [f"{pointer}[{block} * {source.word(rows, 'rows')} + {row}]" for pointer in pointers]

        with source.loop(0, f"{block} * {self.is_writing}") as earlier, self.print.scope():
            self._update(carry, record.entered, total_of(earlier))
        size = source.word(_block_length(self.loops))
        end = source.let("i64", f"min(({block} + 1) * {size}, {body.extent(self.axis)})", "end")
        with source.loop(f"{block} * {size}", end, team if team > 1 else _OWN_RUN) as first, self.print.scope():
            state = self.variables(record.monoid.start(self.terms), "state")
            last = (self._shared_run if team > 1 else self._own_run)(first, end, carry, state)
            self._update(carry, record.carrying.advanced, last)
        with self.print.when(f"!{self.is_writing}" + (" && THREAD == 0" if team > 1 else "")):
            self.assign(total_of(block), record.total(self.given(carry, self.start), self.terms))
        return source.launch(ceiling(blocks * rows * team, _THREADS), summary)

    def _update(self, carry: Sequence[str], function: Callable[[State, State], State], state: Sequence[str]) -> None:
        self.assign(carry, function(self.given(carry, self.start), self.given(state, self.terms)))

    def _write(self, condition: str, carry: Sequence[str], state: Sequence[str]) -> None:
        with self.print.when(condition):
            applied = self.record.carrying.applied(self.given(carry, self.start), self.given(state, self.terms))
            self.write(self.record.results(*applied))

    def _own_run(self, first: str, end: str, carry: Sequence[str], state: Sequence[str]) -> Sequence[str]:
        with self.source.loop(first, f"min({first} + {_OWN_RUN}, {end})") as position, self.print.scope():
            self.body.point[self.axis] = position
            self.assign(state, self.record.monoid.combine(self.given(state, self.terms), self.terms))
            self._write(self.is_writing, carry, state)
        return state

    def _shared_run(self, first: str, end: str, carry: Sequence[str], state: Sequence[str]) -> Sequence[str]:
        """Sklansky's scan in the group's memory. No thread changes a state in a step in which another reads it."""
        source = self.source
        position = self.body.point[self.axis] = source.let("i64", f"{first} + THREAD", "position")
        for item, term in enumerate(self.terms):
            source.shared(f"{stored_name(term.dtype)} run{item}[{_THREADS}]")

        def of_thread(thread: object) -> list[str]:
            return [f"run{item}[{thread}]" for item in range(len(state))]

        with self.print.when(f"{position} < {end}"):
            self.assign(state, self.terms)
        source.do("BARRIER")
        self.print.assign(of_thread("THREAD"), state)
        with source.unrolled(_THREADS.bit_length() - 1) as level:
            source.do("BARRIER")
            with self.print.when(f"THREAD >> {level} & 1"):
                earlier = self.given(of_thread(f"(THREAD >> {level} << {level}) - 1"), self.terms)
                self.assign(state, self.record.monoid.combine(earlier, self.given(state, self.terms)))
                self.print.assign(of_thread("THREAD"), state)
        source.do("BARRIER")
        self._write(f"{self.is_writing} && {position} < {end}", carry, state)
        return of_thread(_THREADS - 1)


class _Sort(_Kernel):
    """All rows are sorted as one list: by each word of the key from the lowest on, and then by the row."""

    def _go_to(self, number: str) -> list[str]:
        row, self.body.point[self.axis] = found = self.split(number, self.loops.extents[self.axis])
        self.body.move(self.row_axes, row)
        return found

    def _listed(self, entries: Buffer) -> tuple[str, str]:
        """The thread's number, and its entry."""
        number = self.thread(entries.shape[0])
        return number, f"{self.source.pointer(entries, 'u64')}[{number}]"

    def listing(self, order: Order, entries: Buffer, shift: int | None) -> GpuKernel:
        """The entries get the word of the key that is `shift` bits up, or with None the row."""
        number, entry = self._listed(entries)
        number = number if shift == 0 else self.source.let("i64", f"(u32){entry}", "element")
        word, key = self._go_to(number)[0], key_of(self.body.values[0], order.descending)
        if shift is not None:
            word = self.print(self.print.expand((key ^ key.dtype.smallest).unsigned_bits >> shift))
        self.source.do(f"{entry} = (u64){word} << {_WORD} | {number}")
        return self.source.launch(ceiling(entries.shape[0], _THREADS), "list the keys")

    def writing(self, order: Order, entries: Buffer, summary: str) -> GpuKernel:
        number, entry = self._listed(entries)
        position, value = self._go_to(self.source.let("i64", f"(u32){entry}", "element"))[1], self.body.values[0]
        result = self.print.given(position, INT64) if order.gives_positions else value
        self.print(result)
        self._go_to(number)
        self.write([result])
        return self.source.launch(ceiling(entries.shape[0], _THREADS), summary)


class _Selection(_Kernel):
    """A thread takes every so many elements of a row, and inserts each that beats its k-th into its sorted state."""

    def launch(self, order: Order, parts: int, summary: str) -> GpuKernel:
        source, body, printer = self.source, self.body, self.print
        threads, k = _rows(self.loops) * parts, source.word(self.loops.nest.numbers[-1])
        row, part = self.split(self.thread(threads), parts)
        body.move(self.row_axes, row)
        body.hoist(self.row_axes)

        def kept(place: str) -> list[str]:
            index = printer.given(source.let("i64", f"{part} * {k} + {place}"), INT64)
            return [body.element(write, [index]) for write in self.loops.writes]

        def beats(other: Sequence[str]) -> str:
            value, position = self.given(other, body.values)
            ours, theirs = (key_of(each, order.descending) for each in (body.values[0], value))
            return printer(printer.expand((ours < theirs) | (ours.eq(theirs) & (body.values[1] < position))))

        count, worst = source.let("i64", "0", "count"), self.variables([v.like(0) for v in body.values], "worst")
        with source.loop(part, body.extent(self.axis), source.word(parts)) as position, printer.scope():
            body.point[self.axis] = position
            own = [*map(printer, body.values)]
            with printer.when(f"{count} < {k} || {beats(worst)}"):
                source.do(f"{count} += {count} < {k}")
                place = source.let("i64", f"{count} - 1", "place")
                with source.block(f"for (; {place} > 0; {place}--)"), printer.scope():
                    before = kept(f"{place} - 1")
                    source.do(f"if (!{beats(before)}) break")
                    printer.assign(kept(place), before)
                printer.assign(kept(place), own)
                printer.assign(worst, kept(f"{count} - 1"))
        return source.launch(ceiling(threads, _THREADS), summary)


def _length(loops: Loops) -> int:
    return loops.meeting[0][1]


def _rows(loops: Loops) -> int:
    return math.prod(loops.extents) // _length(loops)


def _team(loops: Loops) -> int:
    return _THREADS if loops.reduced[-1] and _length(loops) > SMALL else 1


def _block_length(loops: Loops) -> int:
    """Each block goes through the totals of all before it, which should take no longer than its own elements."""
    most = min(FULL // (_rows(loops) * _team(loops)), 2 * math.isqrt(_length(loops) // _team(loops)))
    return block_length(_length(loops), max(most, 1), 4 * LONGEST_RUN)


def _in_parts(loops: Loops, parts: int) -> tuple[Loops, Loops]:
    """A selection that leaves a state for each part of a row, and the one that selects from those."""
    reads, writes, axis = [], [], loops.reduced.index(True)
    rows, length = loops.extents[:axis] + loops.extents[axis + 1 :], parts * loops.nest.numbers[-1]
    for value in loops.nest.values:
        states = Buffer((*rows, length), value.dtype)
        states.lay_out()
        *strides, step = states.strides or ()
        writes.append(Address(states, 0, (*strides[:axis], 0, *strides[axis:]), (step,)))
        reads.append(Address(states, 0, (*strides[:axis], step, *strides[axis:]), ()))
    nest = replace(loops.nest, values=tuple([Value("load", v.dtype, (), i) for i, v in enumerate(loops.nest.values)]))
    extents = [*rows[:axis], length, *rows[axis:]]
    return replace(loops, writes=writes), replace(loops, nest=nest, extents=extents, reads=reads)


def rowwise(dialect: Dialect, loops: Loops, numbers: Container[Buffer | None], summary: str) -> Iterator[GpuKernel]:
    record, rows, length = loops.nest.effect.record, _rows(loops), _length(loops)
    assert record is not None
    types = tuple([value.dtype for value in loops.nest.values])
    if isinstance(record, Accumulator):
        blocks = ceiling(length, _block_length(loops))
        totals = [Buffer((blocks, rows), dtype) for dtype in record.state_types(types)]
        if blocks > 1:
            yield _Cumulation(dialect, loops, numbers).launch(record, totals, False, "total each block")
        yield _Cumulation(dialect, loops, numbers).launch(record, totals, True, summary)
    elif loops.nest.effect.kind == "select":
        while (parts := min(FULL // rows, _length(loops) // (_ELEMENTS_PER_KEPT * loops.nest.numbers[-1]))) > 1:
            partial, loops = _in_parts(loops, parts)
            yield _Selection(dialect, partial, numbers).launch(record, parts, summary)
            summary = "select from the parts' states"
        yield _Selection(dialect, loops, numbers).launch(record, 1, summary)
    else:
        if rows * length >> _WORD:
            raise Unsupported("a sort of 2**32 elements")
        entries = Buffer((rows * length,), UINT64)
        stages = [(shift, _WORD) for shift in range(0, key_type(types[0]).bits, _WORD)]
        for shift, bits in [*stages, (None, (rows - 1).bit_length())] if rows > 1 else stages:
            yield _Sort(dialect, loops, numbers).listing(record, entries, shift)
            passes, entries = sort(dialect, entries, _WORD, _WORD + bits)
            yield from passes
        yield _Sort(dialect, loops, numbers).writing(record, entries, summary)
