"""The scatter schedule: every call goes through all updates in order, and applies those whose first index it owns.

Indices are taken in batches. Their lanes find the destinations and list those that are owned, so no branch depends on
an index. Updates are then applied one after another, since several may meet in one element.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opwright.backends.cpu import bits, vectors
from opwright.backends.cpu.code import Word
from opwright.backends.cpu.frame import ROWS_AHEAD, Frame
from opwright.backends.cpu.memory import Span
from opwright.backends.cpu.vectors import Register
from opwright.dtypes import UINT8
from opwright.maths.combine import COMBINE

_BATCH = 512  # its destinations and updates stay in the first-level cache
# Destinations that are read before any of them is written. Where a load may not pass a store to an unknown
# address, as in many virtual machines, each would otherwise wait for the one before.
_GROUP = 8
_MOST_GROUPED_COST = 96  # instructions in a group, which compile time limits


class Scatter:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.code = frame, frame.code
        self.indices = frame.values[0][1:]
        self.dtype = frame.values[0][0].dtype
        self.stream = frame.program.copies[0].writes[0].stream
        self.axis = frame.program.index_axis
        self.by_rows = self.axis < frame.rank - 1
        self.jumps, self.bits = self.code.stack(_BATCH * 8), self.code.stack(_BATCH // 8)
        self.listed = self.code.stack(_BATCH * 2 + bits.SPARE_BYTES)
        self.updates = [self.code.stack(_BATCH * self.dtype.itemsize) for _ in frame.values if not self.by_rows]
        self.single = frame.streams[self.stream]._replace(step=0)
        self.packed = self.single._replace(step=1, swapped=False)

    def _combined(self, old: Register, update: Register) -> Register:
        combine = COMBINE[self.frame.program.effect.combine]
        return self.frame.apply(lambda a, b: [combine(a[0], b[0])], [self.dtype], [old], [update])[0]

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
        frame, code, extent = self.frame, self.code, self.frame.extents[self.axis]
        with code.filled_range(0, extent, _BATCH) as start, frame.moved(self.axis, start, binds=False):
            length = code.min(extent - start, _BATCH)
            self.bits.store(vectors.uniform(0, UINT8, _BATCH // 8))
            with frame.lanes_along(self.axis):
                frame.steps(length, self._find, 8, 8 if frame.program.registers else 0)  # a byte of bits each
            count = bits.list_set(code, frame.target, self.bits, length, self.listed)
            if not self.by_rows:
                self._in_groups(count, 3 * len(self.updates), self._update_element)
            elif frame.program.row and self.axis == frame.rank - 2:
                self._in_groups(count, frame.cost + 8, lambda position, jump: self._visit_row(position, jump, outer))
            else:
                self._long_rows(count, outer)

    def _find(self, position: Word) -> None:
        frame, builder, width = self.frame, self.frame.builder, self.frame.span.width
        jumps = vectors.spread(builder, frame.jump(self.stream, self.indices), width)
        if not self.by_rows:
            stride = frame.strides[self.stream][-1]
            jumps = builder.add(jumps, frame.memory.ramp(position * stride, stride, width))
        (self.jumps + position * 8).store(jumps)
        owned = builder.and_(self._owned(width), frame.memory.mask(frame.span))
        (self.bits + (position >> 3)).store(builder.bitcast(owned, vectors.I8))
        for updates, values in zip(self.updates, frame.values, strict=False):
            size = self.code.word(self.dtype.itemsize)
            frame.memory.store(self.packed, updates + position * size, size, {0: frame.emit(values[0])}, Span(width))

    def _in_groups(self, count: Word, cost: int, update: Callable[[Word, Word], None]) -> None:
        group = max([size for size in (1, 2, 4, _GROUP) if size == 1 or size * cost <= _MOST_GROUPED_COST])
        done = self.code.word(0)
        for size in dict.fromkeys((group, 1)):
            with self.code.range(done, count & -size, size) as entry:
                positions = [bits.position(self.listed, entry + member) for member in range(size)]
                for position, jump in [(position, self.jumps[position]) for position in positions]:
                    update(position, jump)
            done = count & -size

    def _update_element(self, position: Word, jump: Word) -> None:
        frame, unused = self.frame, self.code.word(0)
        for copy, updates in zip(frame.program.copies, self.updates, strict=True):
            stream, offset = copy.writes[0]
            address = frame.addresses[stream] + jump
            old = frame.memory.load(self.single, address, unused, offset, Span(1))
            new = frame.memory.load(self.packed, updates + position * self.dtype.itemsize, unused, 0, Span(1))
            frame.memory.store(self.single, address, unused, {offset: self._combined(old, new)}, Span(1))

    def _long_rows(self, count: Word, outer: Sequence[Word]) -> None:
        frame, code = self.frame, self.code
        with code.range(0, count) as entry:
            with code.when(frame.is_far), frame.unchecked():
                ahead = bits.position(self.listed, code.min(entry + ROWS_AHEAD, count - 1))
                with frame.moved(self.axis, ahead):
                    frame.prefetch_row(self.stream, self.jumps[ahead])
                    frame.prefetch_gathered_rows(self.axis)
                    for number, stream in enumerate(frame.streams):
                        if stream.moves[self.axis] and not stream.indirect:  # other threads' rows leave gaps in it
                            frame.prefetch_row(number)
            position = bits.position(self.listed, entry)
            self._visit_row(position, self.jumps[position], outer)

    def _visit_row(self, position: Word, jump: Word, outer: Sequence[Word]) -> None:
        with self.frame.unchecked(), self.frame.moved(self.axis, position):
            self._update_row(jump, [*outer, position])

    def _update_row(self, jump: Word, positions: Sequence[Word]) -> None:
        frame = self.frame

        def body(_: Word) -> None:
            pairs = zip(frame.program.copies, frame.values, strict=True)
            results = [[self._combined(frame.load_written(c.writes[0], jump), frame.emit(v[0]))] for c, v in pairs]
            frame.store(results, jump)

        frame.all_loops(body, positions)
