"""The map schedule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opwright.backends.cpu import staging, vectors
from opwright.backends.cpu.code import Number, Word
from opwright.backends.cpu.frame import AHEAD_BYTES, UNCACHED_BYTES, Frame
from opwright.backends.cpu.gather import Gather
from opwright.backends.cpu.memory import to_next_line
from opwright.backends.cpu.program import LEAST_BATCH, LONG_ROW, Stream
from opwright.backends.cpu.target import LINE
from opwright.backends.cpu.vectors import VOID
from opwright.dtypes import UINT8
from opwright.ir.sizes import SMALL

_ALONE = 2  # times as large, if there is no input of its size
_BATCH_ELEMENTS = LEAST_BATCH * LONG_ROW  # at most, so that its lines stay in the first-level cache between steps
_COLLECTED_BYTES = 32 << 10
_BYTES_FOR_AN_INDEX, _MOST_INDEXED_BYTES = 2 * LINE, 16 << 10  # in a row that is worth fetching whole
_RECORD_BYTES = 8 * SMALL
_MOST_AHEAD_BYTES = 64 << 10


class Map:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.code = frame, frame.code
        # Smaller results are likely to be in cache for their reader; larger ones would only push the input out.
        streams_in = any(all(frame.streams[stream].moves) for stream in frame.loaded)
        limit = UNCACHED_BYTES * (1 if streams_in else _ALONE)
        self.is_large = frame.written_bytes >= limit if frame.target.is_x86 else self.code.word(0)
        self.bypasses = self.is_large  # whether aligned stores now go round the cache
        if frame.rank > 1:
            self.collecting = self.code.stack(self.is_large * (_COLLECTED_BYTES + LINE))
        self.gather: Gather | None = None
        self.streamed = [n for n in frame.loaded if self._is_streamed(frame.streams[n])]
        self.prefetches = frame.is_uncached  # and only if the lines that follow are soon needed
        for number in self.streamed if frame.rank > 1 else ():
            pitch, row = frame.strides[number][-2], frame.strides[number][-1] * frame.extents[-1]
            self.prefetches &= ((pitch < 2 * row) & (frame.extents[-2] > 1)) | (row > 2 * AHEAD_BYTES)
        self.ahead = {number: self._ahead(frame.strides[number]) for number in self.streamed}

    @staticmethod
    def _is_streamed(stream: Stream) -> bool:
        is_plain = not (stream.is_staged or stream.indirect)
        return is_plain and all(stream.moves[-2:]) and (stream.step or 0) > 0

    def _ahead(self, strides: Sequence[Word]) -> Number:
        """To the next tile if it follows this one, so that it arrives while an input that is in cache is read again."""
        if self.frame.rank != 2:
            return AHEAD_BYTES
        tile = self.frame.extents[0] * strides[0]
        return self.code.select((tile > AHEAD_BYTES) & (tile < _MOST_AHEAD_BYTES), tile, AHEAD_BYTES)

    def _is_apart(self) -> Word:
        """Whether no result replaces an operand. The two streams would then start within a record of each other."""
        frame, found = self.frame, self.code.word(1)
        for written in {place.stream for place in frame.program.written}:
            for read in [read for read in frame.loaded if not frame.streams[read].indirect]:
                distance = frame.addresses[read] - frame.addresses[written]
                found &= (distance >= _RECORD_BYTES) | (distance <= -_RECORD_BYTES)
        return found

    def run(self) -> None:
        frame = self.frame
        if frame.target.name != "avx512":  # only there are masked stores quick
            frame.may_overlap = self._is_apart()
        if frame.program.is_staged:
            staging.in_blocks(frame, self._batches)
        elif frame.program.second_axis >= 0:
            self.gather = Gather(frame)
            self.gather.in_blocks(self._batches)
        elif frame.rank == 1 or any(stream.indirect for stream in frame.streams):
            frame.outer_loops(frame.rank - 1, self._row)
        else:
            frame.outer_loops(frame.rank - 2, lambda _: self._batches(frame.extents[-2], frame.extents[-1]))
        self.finish()

    def finish(self) -> None:
        if self.frame.target.is_x86:
            with self.code.when(self.is_large):
                self.code.call("llvm.x86.sse.sfence", result=VOID)

    def step(self, *_: Word) -> None:
        frame = self.frame
        misfit = self.bypasses.eq(0) if frame.target.is_x86 and not frame.program.row else None
        frame.store([[frame.emit(value) for value in values] for values in frame.values], misfit=misfit)
        if frame.span.used is None and not frame.program.row and self.streamed:
            with self.code.when(self.prefetches, likely=False):
                for number in self.streamed:
                    frame.prefetch_step(number, self.ahead[number], level=2)

    def _row(self, positions: Sequence[Word]) -> None:
        """If each row gathers from a row of its own, the hardware sees no order in that, so a later one is fetched."""
        frame, code, count = self.frame, self.code, self.frame.extents[-1]
        for number in frame.loaded if positions else ():
            if frame.streams[number].indirect and frame.streams[number].moves[-2:] == (True, False):
                pitch, most = frame.strides[number][-2], code.min(count * _BYTES_FOR_AN_INDEX, _MOST_INDEXED_BYTES)
                with code.range(0, pitch * (pitch <= most), LINE) as offset:
                    frame.memory.prefetch(frame.addresses[number] + 2 * pitch + offset)
        frame.vector_loop(count, self.step)

    def _batches(self, rows: Word, count: Word) -> None:
        frame, code, axis = self.frame, self.code, self.frame.rank - 2
        several = code.select(count < _BATCH_ELEMENTS // SMALL, SMALL, LEAST_BATCH)
        several = code.select(count < LONG_ROW, several, 1)  # a long row is cut where its own lines start
        size = code.word(_BATCH_ELEMENTS // SMALL) if frame.program.row else several
        with frame.batches(axis, rows, size) as (start, batch):
            with code.when(frame.is_uncached & (frame.extents[-2] > 1)):
                self._prefetch(size, count)
            if self.gather and not frame.program.row:  # short rows overlap by themselves
                with code.when(frame.is_far):
                    self.gather.prefetch(start, batch)

            def enter(row: Word) -> None:
                if self.gather:
                    self.gather.enter(start + row)

            with self._collected(batch, count):
                if frame.program.row:
                    with frame.each_row(batch, enter):
                        frame.vector_loop(count, self.step)
                else:
                    with frame.in_parts(count) as length:
                        frame.steps_of_rows(batch, length, enter, lambda _, loop: loop(self.step), self.step)

    def _prefetch(self, size: Word, count: Word) -> None:
        """A batch soon to come. The hardware follows neither the order in which one is read, nor rows far apart."""
        frame, code = self.frame, self.code
        for number in self.streamed:
            address, (*_, pitch, stride) = frame.addresses[number], frame.strides[number]
            row = stride * count
            with code.either(pitch.below(2 * row)) as (close, apart):
                with close, code.range(0, pitch * size * (size > 1), LINE) as offset:
                    frame.memory.prefetch(address + code.max(pitch * size, AHEAD_BYTES) + offset, level=2)
                with apart, code.range(0, size * (row <= 2 * AHEAD_BYTES) * (count > SMALL)) as position:
                    first = address + (position + code.max(size, code.word(AHEAD_BYTES) // row)) * pitch
                    with code.filled_range(first & -LINE, first + row, LINE) as line:
                        frame.memory.prefetch(line, level=2)

    @contextmanager
    def _collected(self, rows: Word, count: Word) -> Iterator[None]:
        """Short rows seldom start a cache line. So those of a large result meet on the stack, and leave it together."""
        frame, code, number = self.frame, self.code, len(self.frame.streams) - 1
        step = frame.streams[number].step or 0
        if not frame.target.is_x86 or frame.program.written != {(number, offset) for offset in range(step)}:
            yield
            return
        target, (*_, pitch, stride) = frame.addresses[number], frame.strides[number]
        length = rows * pitch
        collects = self.is_large & pitch.eq(count * stride) & (rows > 1) & (length <= _COLLECTED_BYTES)
        if not frame.program.row:
            collects &= ((target | pitch) & (LINE - 1)).ne(0)
        source = self.collecting + (target & (LINE - 1))
        frame.addresses = [*frame.addresses[:number], code.select(collects, source, target)]
        self.bypasses = self.is_large & collects.eq(0)
        yield  # the loop that is open restores the addresses
        with code.when(collects):
            head = code.min(to_next_line(target), length)
            end = head + ((length - head) & -LINE)
            with code.range(head, end, LINE) as offset:
                frame.memory.bypass(target + offset, (source + offset).load(vectors.vector_type(UINT8, LINE)))
            for start, stop in (code.word(0), head), (end, length):
                with code.when(stop > start):
                    code.call("memcpy", target + start, source + start, stop - start)
