"""The scatter schedule: every call goes through all updates in order, and applies those whose first index it owns.

Indices are taken in batches. Their lanes find the destinations and list those that are owned, so no branch depends on
an index. Updates are then applied one after another, since several may meet in one element.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opwright.backends.cpu import bits, vectors
from opwright.backends.cpu.code import Cell, Variable, Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.memory import Span
from opwright.backends.cpu.program import plain_stream
from opwright.backends.cpu.vectors import Register
from opwright.dtypes import INT64, UINT8
from opwright.maths.combine import COMBINE
from opwright.maths.scalar import Value, greater, lesser, rarely

_BATCH = 256  # indices; with fewer, mispredicting the end of each list would show
_SHORT_AHEAD = 24  # elements or short rows that are prefetched; the spare bytes of a list hold so many
_SAMPLES, _LEAST_SAMPLED = 16, 128  # of a batch, in looking for its busiest destination
_UNSAMPLED = 7  # batches after one that had none
_KEEPS_OLD_NAN = {"max": greater, "min": lesser}


class Scatter:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.code = frame, frame.code
        self.indices = frame.values[0][1:]
        self.dtype = frame.values[0][0].dtype
        self.stream = frame.program.copies[0].writes[0].stream
        self.axis = frame.program.second_axis
        self.by_rows = self.axis < frame.rank - 1
        self.jumps, self.bits = self.code.stack(_BATCH * 8), self.code.stack(_BATCH // 8)
        self.listed = self.code.stack(_BATCH * 2 + bits.SPARE_BYTES)
        self.updates = [self.code.stack(_BATCH * self.dtype.itemsize) for _ in frame.values if not self.by_rows]
        self.unsampled = Cell(self.code, 0)
        self.packed = plain_stream(self.dtype)

    def _combined(self, old: Register, update: Register) -> Register:
        name = self.frame.program.effect.combine
        if name == "set":
            return update

        def combine(a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
            if name in _KEEPS_OLD_NAN and self.dtype.is_float and old.type.count == 1:  # x86 has no scalar blend
                return [rarely(b[0].ne(b[0]), b[0], _KEEPS_OLD_NAN[name](b[0], a[0]))]
            return [COMBINE[name](b[0], a[0])]

        return self.frame.apply(combine, [self.dtype], [old], [update])[0]

    def _owned(self, width: int) -> Register:
        frame, builder = self.frame, self.frame.builder
        first, count = (frame.memory.spread(word, width) for word in (frame.first_owned, frame.owned))
        owned = builder.icmp_unsigned("<", builder.sub(frame.emit(self.indices[0], width), first), count)
        for index in self.indices[1:]:
            owned = builder.and_(owned, frame.emit(index >= 0, width))
        return owned

    def run(self) -> None:
        frame = self.frame
        if self.axis >= 0:
            return frame.outer_loops(self.axis, self._batches)
        with self.code.when(frame.scalar(self._owned(1))):
            self._update_row(frame.scalar(frame.jump(self.stream, self.indices)), [])

    def _batches(self, outer: Sequence[Word]) -> None:
        frame = self.frame
        with frame.batches(self.axis, frame.extents[self.axis], _BATCH) as (_, length):
            self.bits.store(vectors.uniform(0, UINT8, _BATCH // 8))
            with frame.lanes_along_second_axis():
                frame.steps(length, self._find, 8, 8 if frame.program.registers else 0)  # a byte of bits each
            if self.by_rows:
                self._rows(length, outer)
            else:
                self._elements(length)

    def _find(self, position: Word) -> None:
        frame, builder, width = self.frame, self.frame.builder, self.frame.span.width
        jumps = vectors.spread(builder, frame.jump(self.stream, self.indices), width)
        if not self.by_rows:
            stride = frame.strides[self.stream][-1]
            jumps = builder.add(jumps, frame.memory.ramp(position * stride, stride, width))
        (self.jumps + position * 8).store(jumps)
        for stream, address in zip(frame.streams, frame.addresses, strict=True):
            if stream.dtype and stream.step and not stream.indirect:  # to arrive while this batch is applied
                frame.memory.prefetch(address + 2 * _BATCH * stream.step * stream.dtype.itemsize)
        owned = builder.and_(self._owned(width), frame.memory.mask(frame.span))
        (self.bits + (position >> 3)).store(builder.bitcast(owned, vectors.I8))
        for updates, values in zip(self.updates, frame.values, strict=False):
            frame.memory.store_packed(
                self.packed, updates + position * self.dtype.itemsize, frame.emit(values[0]), width
            )

    def _list(self, marks: Word, length: Word) -> Word:
        return bits.list_set(self.code, self.frame.target, marks, length, self.listed)

    def _each_short(self, count: Word, update: Callable[[Word], None]) -> None:
        frame, code = self.frame, self.code
        with code.either(frame.is_far) as (far, near):
            with far, code.range(0, count) as entry:
                ahead = bits.position(self.listed, entry + _SHORT_AHEAD) & (_BATCH - 1)  # it may be past the end
                frame.memory.prefetch(frame.addresses[self.stream] + self.jumps[ahead])
                update(bits.position(self.listed, entry))
            with near, code.range(0, count) as entry:
                update(bits.position(self.listed, entry))

    def _updates_at(self, position: Word) -> list[Register]:
        return [self.frame.memory.load_one(self.packed, each + position * self.dtype.itemsize) for each in self.updates]

    def _update_elements(self, jump: Word, change: Callable[[list[Register]], list[Register]]) -> None:
        memory, places = self.frame.memory, [copy.writes[0] for copy in self.frame.program.copies]
        written = self.frame.streams[self.stream]
        targets = [(self.frame.addresses[stream] + jump, offset) for stream, offset in places]
        old = [memory.load_one(written, address, offset) for address, offset in targets]
        for (address, offset), new in zip(targets, change(old), strict=True):
            memory.store_packed(written, address, new, 1, offset)

    def _elements(self, length: Word) -> None:
        def update(position: Word) -> None:
            updates = self._updates_at(position)
            self._update_elements(self.jumps[position], lambda old: list(map(self._combined, old, updates)))

        code = self.code
        if len(self.updates) == 1:
            self.unsampled.value -= 1
            with code.when((length >= _LEAST_SAMPLED) & (self.unsampled.value < 0)):
                self._busiest_element(length)
        count = self._list(self.bits, length)
        with code.either(count.eq(length) & self.frame.is_far.eq(0)) as (all_of_them, some):
            with all_of_them, code.filled_range(0, length) as position:
                update(position)
            with some:
                self._each_short(count, update)

    def _busiest_element(self, length: Word) -> None:
        """If many updates meet in one element, combine them in a register, and take them out of the batch.

        Through memory, each would wait a dozen cycles for the last. Every element still gets its own in order.
        """
        code, builder, memory = self.code, self.frame.builder, self.frame.memory

        def matches(jumps: Register, jump: Word) -> Word:
            return bits.packed(code, builder.icmp_signed("==", jumps, memory.spread(jump, jumps.type.count)))

        spacing, stream = length // _SAMPLES, plain_stream(INT64, None)
        samples = memory.load(stream, self.jumps, spacing * 8, 0, Span(_SAMPLES))
        most, busiest = Cell(code, 0), Cell(code, 0)
        with code.filled_range(0, _SAMPLES // 2) as sample:
            votes = bits.count(matches(samples, jump := self.jumps[sample * spacing]))
            most.value, busiest.value = (
                code.max(votes, most.value),
                code.select(votes > most.value, jump, busiest.value),
            )
        self.unsampled.value = _UNSAMPLED
        with code.when(most.value >= _SAMPLES // 4):
            self.unsampled.value = 0
            marks = code.stack(_BATCH // 8)
            with code.filled_range(0, length, bits.WORD) as first:
                jumps = (self.jumps + first * 8).load(vectors.vector_type(INT64, bits.WORD))
                found = marks[first >> 6] = matches(jumps, busiest.value) & self.bits[first >> 6]
                self.bits[first >> 6] ^= found
            count = self._list(marks, length)

            def with_all(old: list[Register]) -> list[Register]:
                total = Variable(code, old[0])
                with code.filled_range(0, count) as entry:
                    total.set(self._combined(total.get(), *self._updates_at(bits.position(self.listed, entry))))
                return [total.get()]

            with code.when(count):
                self._update_elements(busiest.value, with_all)

    def _rows(self, length: Word, outer: Sequence[Word]) -> None:
        def update(position: Word) -> None:
            with frame.unchecked(), frame.moved(self.axis, position):
                self._update_row(self.jumps[position], [*outer, position])

        frame, code, count = self.frame, self.code, self._list(self.bits, length)
        if frame.program.row and frame.program.registers:
            return self._each_short(count, update)
        distance = frame.rows_ahead()
        with code.range(0, count) as entry:
            with code.when(frame.is_far), frame.unchecked():
                ahead = bits.position(self.listed, code.min(entry + distance, count - 1))
                with frame.moved(self.axis, ahead):
                    frame.prefetch_row(self.stream, self.jumps[ahead])
                    frame.prefetch_gathered_rows(self.axis)
                    for number, stream in enumerate(frame.streams):
                        if stream.moves[self.axis] and not stream.indirect:  # other threads' rows leave gaps in it
                            frame.prefetch_row(number)
            update(bits.position(self.listed, entry))

    def _update_row(self, jump: Word, positions: Sequence[Word]) -> None:
        frame = self.frame

        def body(_: Word) -> None:
            pairs = zip(frame.program.copies, frame.values, strict=True)
            results = [[self._combined(frame.load_written(c.writes[0], jump), frame.emit(v[0]))] for c, v in pairs]
            frame.store(results, jump)

        frame.all_loops(body, positions)
