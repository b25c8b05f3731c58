"""Vector loads and stores for each kind of stride. None of them touches a byte beyond the elements it names,
except the gaps between them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from llvmlite import ir

from opwright import dtypes
from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Code, Number, Variable, Word
from opwright.backends.cpu.program import Stream
from opwright.backends.cpu.target import LINE
from opwright.backends.cpu.transpose import unzipped, zipped
from opwright.backends.cpu.vectors import I32, I64, POINTER, VOID, Register, bytes_of, call, opaque, shuffle, suffix
from opwright.dtypes import BOOL, INT64, UINT8, UINT32, DType


class Span(NamedTuple):
    """The lanes of one step."""

    width: int
    used: Number | None = None  # up to `width`; None is all of them

    @property
    def length(self) -> Number:
        return self.width if self.used is None else self.used


def to_next_line(address: Word) -> Word:
    return (address * -1) & (LINE - 1)


def _stored_type(stream: Stream) -> DType:
    assert stream.dtype is not None
    return UINT8 if stream.dtype is BOOL else dtypes.unsigned(stream.dtype.bits) if stream.swapped else stream.dtype


class Memory:
    def __init__(self, code: Code, lanes: int, vector_bytes: int) -> None:
        self.code, self.builder, self._lanes, self._vector_bytes = code, code.builder, lanes, vector_bytes
        self._counter = dtypes.signed(min(32, max(8, 8 * vector_bytes // lanes)))  # lanes of it fill one register
        self._has_mask_registers = vector_bytes == 64
        self._masks_words_only = vector_bytes == 32

    def spread(self, word: Word, width: int, dtype: DType = INT64) -> Register:
        scalar = word.narrow(vectors.element_type(dtype))
        return vectors.spread(self.builder, vectors.from_scalar(self.builder, scalar), width)

    def mask(self, span: Span) -> Register:
        width, used = span
        if not isinstance(used, Word):
            return vectors.sequence([used is None or lane < used for lane in range(width)], BOOL)
        if self._has_mask_registers and 8 <= width <= 64:
            bits = call(self.builder, "llvm.x86.bmi.bzhi.64", I64, I64(-1), used.register)
            return self.builder.bitcast(self.builder.trunc(bits, ir.IntType(width)), vectors.vector_type(BOOL, width))
        counter = self._counter if width <= self._counter.largest else dtypes.INT16
        return self.builder.icmp_signed("<", vectors.sequence(range(width), counter), self.spread(used, width, counter))

    def ramp(self, start: Word, stride: Word, width: int, dtype: DType = INT64) -> Register:
        """start + lane * stride."""
        steps = self.builder.mul(vectors.sequence(range(width), dtype), self.spread(stride, width, dtype))
        return self.builder.add(self.spread(start, width, dtype), steps)

    def prefetch(self, address: Word, level: int = 1) -> None:
        """Any address will do; nothing is read."""
        call(self.builder, "llvm.prefetch.p0", VOID, address.pointer, I32(0), I32(4 - level), I32(1))

    def _reversed(self, vector: Register) -> Register:
        return shuffle(self.builder, vector, None, range(vector.type.count - 1, -1, -1))

    def _decoded(self, raw: Register, stream: Stream) -> Register:
        assert stream.dtype is not None
        if stream.dtype is BOOL:
            return self.builder.icmp_unsigned("!=", raw, vectors.uniform(0, UINT8, raw.type.count))
        if stream.swapped:
            raw = call(self.builder, f"llvm.bswap.{suffix(raw.type)}", raw.type, raw)
        return self.builder.bitcast(raw, vectors.vector_type(stream.dtype, raw.type.count))

    def _encoded(self, vector: Register, stream: Stream) -> Register:
        kind = vectors.vector_type(_stored_type(stream), vector.type.count)
        if stream.dtype is BOOL:
            # Without mask registers, truths would be carried to the store's own branch one by one.
            raw = self.builder.zext(vector, kind)
            return raw if self._has_mask_registers else opaque(self.builder, raw)
        raw = self.builder.bitcast(vector, kind)
        return call(self.builder, f"llvm.bswap.{suffix(kind)}", kind, raw) if stream.swapped else raw

    def _masked_read(self, name: str, where: Register, dtype: DType, mask: Register) -> Register:
        idle = vectors.uniform(1, dtype, mask.type.count)  # keeps idle lanes off the maths' rare paths
        if name == "load":  # on AMD's cores a masked load that misses the cache is twice as slow without this
            self.prefetch(self.code.word(where))
        name = f"llvm.masked.{name}.{suffix(idle.type)}.{suffix(where.type)}"
        return call(self.builder, name, idle.type, where, I32(1), mask, idle)

    def _masked_write(self, name: str, where: Register, raw: Register, mask: Register) -> None:
        call(
            self.builder, f"llvm.masked.{name}.{suffix(raw.type)}.{suffix(where.type)}", VOID, raw, where, I32(1), mask
        )

    def _pointers(self, addresses: Register) -> Register:
        return self.builder.inttoptr(addresses, ir.VectorType(POINTER, addresses.type.count))

    def _whole(self, address: Word, dtype: DType, width: int) -> Register:
        """LLVM would load the last register first, which confuses the hardware's prefetching."""
        piece = min(width, self._lanes) if width & (width - 1) == 0 else width
        kind, starts = vectors.vector_type(dtype, piece), range(0, width * dtype.itemsize, piece * dtype.itemsize)
        return vectors.join(
            self.builder, [vectors.load_in_order(self.builder, (address + at).pointer, kind) for at in starts]
        )

    def _run(self, address: Word, dtype: DType, width: int, count: Number) -> Register:
        """The first `count` of `width` neighbouring elements, as `Span.used` has them."""
        if isinstance(count, int) and count >= width:
            return self._whole(address, dtype, width)
        if isinstance(count, int) and count > 0 and not self._has_mask_registers:
            piece = 1 << count.bit_length() - 1
            ends = [self._run(address + at * dtype.itemsize, dtype, piece, piece) for at in (0, count - piece)]
            picks = [i if i < piece else min(i, count - 1) + 2 * piece - count for i in range(width)]
            return shuffle(self.builder, ends[0], ends[1], picks)
        if self._masks_words_only and dtype.itemsize < 4 <= width * dtype.itemsize and not isinstance(count, int):
            found = Variable(self.code, vectors.poison(vectors.vector_type(dtype, width)))
            with self.code.either(count.eq(width)) as (whole, part):
                with whole:
                    found.set(self._run(address, dtype, width, width))
                with part:
                    found.set(self._run_of_words(address, dtype, width, count))
            return found.get()
        return self._masked_read("load", address.pointer, dtype, self.mask(Span(width, count)))

    def _clamped(self, count: Number, width: int) -> Number:
        return count if isinstance(count, int) else self.code.max(self.code.min(count, width), 0)

    def _run_of_words(self, address: Word, dtype: DType, width: int, count: Word) -> Register:
        """The whole 32-bit words under a mask, and in each other word the elements that are left over."""
        code, size, words = self.code, dtype.itemsize, width * dtype.itemsize // 4
        end, rest = count * size, code.word(0)
        for offset in range(0, 4 - size, size):
            element = code.select(count, address + code.min((end & -4) + offset, end - size), code.stack(size))
            rest |= code.word(element.load(ir.IntType(dtype.bits))) << 8 * offset
        mask = self.mask(Span(words, end >> 2))
        whole = self._masked_read("load", address.pointer, UINT32, mask)
        patched = self.builder.select(mask, whole, self.spread(rest, words, UINT32))
        return self.builder.bitcast(patched, vectors.vector_type(dtype, width))

    def gather(self, stream: Stream, addresses: Register, span: Span) -> Register:
        raw = self._masked_read("gather", self._pointers(addresses), _stored_type(stream), self.mask(span))
        return self._decoded(raw, stream)

    def fields(self, stream: Stream, address: Word, record: int, span: Span, reach: int) -> list[Register]:
        """The elements at each offset of one record of a stream with gaps. Nothing past the offset `reach` is read."""
        dtype, width, step = _stored_type(stream), span.width, stream.step or 0
        count = (span.length - 1) * step + min(reach - record * step + 1, step)
        first = address + record * step * dtype.itemsize
        pieces = [
            self._run(first + start * dtype.itemsize, dtype, width, self._clamped(count - start, width))
            for start in range(0, step * width, width)
        ]
        return [self._decoded(field, stream) for field in unzipped(self.builder, pieces)]

    def load(self, stream: Stream, address: Word, stride: Word, offset: int, span: Span, reach: int = 0) -> Register:
        """`reach` is the largest offset that is loaded from this stream."""
        dtype, width, step = _stored_type(stream), span.width, stream.step
        if step is not None and step > 1:
            return self.fields(stream, address, offset // step, span, max(reach, offset))[offset % step]
        address = address + offset * dtype.itemsize
        if step is None and span.used is not None:
            return self.gather(stream, self.ramp(address, stride, width), span)
        if step is None:  # as fast as a gather instruction or faster, and there is one for every type
            raw = vectors.poison(vectors.vector_type(dtype, width))
            for lane in range(width):
                raw = self.builder.insert_element(raw, (address + stride * lane).load(raw.type.element), I32(lane))
        elif step == -1 and self._masks_words_only and dtype.itemsize < 4 and isinstance(span.used, Word):
            # No instruction masks such elements, so they are moved to the top lanes by way of the stack.
            spare, run = self.code.stack(2 * width * dtype.itemsize), address - (span.used - 1) * dtype.itemsize
            spare.store(vectors.uniform(1, dtype, width))
            (spare + width * dtype.itemsize - span.used * dtype.itemsize).store(self._run(run, dtype, width, span.used))
            raw = self._reversed(spare.load(vectors.vector_type(dtype, width)))
        elif step == -1:
            lowest = address - (width - 1) * dtype.itemsize
            raw = self._reversed(self._masked_read("load", lowest.pointer, dtype, self._reversed(self.mask(span))))
        else:
            raw = self._run(address, dtype, width, span.length) if step else address.load(vectors.vector_type(dtype, 1))
        return self._decoded(raw, stream)

    def load_one(self, stream: Stream, address: Word, offset: int = 0) -> Register:
        return self.load(stream._replace(step=0), address, self.code.word(0), offset, Span(1))

    def store_packed(self, stream: Stream, address: Word, vector: Register, lanes: int, offset: int = 0) -> None:
        self.store(stream._replace(step=int(lanes > 1)), address, self.code.word(0), {offset: vector}, Span(lanes))

    def _put_first(self, address: Word, raw: Register, count: Number) -> None:
        """Without mask registers a masked store is slow, or for short types missing, so two moves overlap."""
        code, width, size = self.code, raw.type.count, bytes_of(raw.type.element)
        if self._has_mask_registers:
            return self._masked_write("store", address.pointer, raw, self.mask(Span(width, count)))
        if isinstance(count, int):
            piece = 1 << max(count, 1).bit_length() - 1
            for start in sorted({0, count - piece} if count > 0 else ()):
                (address + start * size).store(vectors.part(self.builder, raw, start, piece))
            return
        with code.either(count.eq(width)) as (whole, part):
            with whole:
                address.store(raw)
            with part:
                if self._masks_words_only and size >= 4:
                    self._masked_write("store", address.pointer, raw, self.mask(Span(width, count)))
                else:
                    self._put_ends(address, raw, count * size)

    def _put_ends(self, address: Word, raw: Register, length: Word) -> None:
        code, size = self.code, bytes_of(raw.type.element)
        spilled = code.stack(raw.type.count * size)
        spilled.store(raw)
        for power in range(size.bit_length() - 1, (raw.type.count * size - 1).bit_length()):
            with code.when((length >> power).eq(1)):
                for offset in (code.word(0), length - (1 << power)):
                    (address + offset).store((spilled + offset).load(vectors.vector_type(UINT8, 1 << power)))

    def bypass(self, address: Word, raw: Register) -> None:
        """An aligned store that goes round the cache. LLVM would forget that in splitting it or narrowing its value."""
        size = bytes_of(raw.type.element)
        lanes = min(raw.type.count, self._vector_bytes // size)
        for start in range(0, raw.type.count, lanes):
            piece = opaque(self.builder, vectors.part(self.builder, raw, start, lanes))
            store = self.builder.store(piece, (address + start * size).pointer, align=lanes * size)
            store.set_metadata("nontemporal", self.code.module.add_metadata([I32(1)]))

    def _put_run(self, address: Word, raw: Register, count: Number, misfit: Word | None) -> None:
        width = raw.type.count
        if not isinstance(count, int) or count < width:
            self._put_first(address, raw, self._clamped(count, width))
        elif misfit is None:
            address.store(raw)
        else:
            alignment = min(LINE, width * bytes_of(raw.type.element))
            with self.code.either((address | misfit) & (alignment - 1), likely=True) as (cached, bypassing):
                with cached:
                    address.store(raw)
                with bypassing:
                    self.bypass(address, raw)
                    # LLVM would otherwise merge the two stores.
                    self.builder.asm(ir.FunctionType(VOID, []), "", "~{memory}", [], True)

    def store(
        self,
        stream: Stream,
        address: Word,
        stride: Word,
        columns: Mapping[int, Register],
        span: Span,
        misfit: Word | None = None,
    ) -> None:
        """Store a vector at each offset. Aligned ones bypass the cache if `misfit` is 0 rather than 1."""
        size, width, step = _stored_type(stream).itemsize, span.width if stream.step != 0 else 1, stream.step
        used = 1 if step == 0 else span.length
        raws = {
            at: self._encoded(vectors.spread(self.builder, column, width), stream) for at, column in columns.items()
        }
        if step == 1 and span.used is not None and list(raws) == [0]:  # the count needs no clamping
            return self._put_first(address, raws[0], span.used)
        if step and sorted(raws) == list(range(step)):
            for i, piece in enumerate(zipped(self.builder, [raws[offset] for offset in range(step)])):
                self._put_run(address + i * width * size, piece, used * step - i * width, misfit)
            return
        for offset, raw in raws.items():
            first = address + offset * size
            if step in (0, 1):
                self._put_run(first, raw, used, None)
            elif step == -1:
                lowest = (first - (width - 1) * size).pointer
                self._masked_write("store", lowest, self._reversed(raw), self._reversed(self.mask(span)))
            elif span.used is None:
                for lane in range(width):
                    (first + stride * lane).store(vectors.lane(self.builder, raw, lane))
            else:
                self._masked_write("scatter", self._pointers(self.ramp(first, stride, width)), raw, self.mask(span))
