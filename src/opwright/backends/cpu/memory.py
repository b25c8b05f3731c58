"""Vector loads and stores for each kind of stride. None of them touches a byte beyond the elements it names,
except the gaps between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llvmlite import ir

from opwright import dtypes
from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Code, Number, Word
from opwright.backends.cpu.schedule import Stream
from opwright.backends.cpu.vectors import I8, I32, POINTER, VOID, Register, call, shuffle, suffix
from opwright.dtypes import BOOL, INT64, UINT8, DType

LINE = 64  # bytes in a cache line


class Span(NamedTuple):
    """The lanes of one step."""

    width: int
    used: Word | None = None  # from 1 to `width`; None is all of them


def _stored_type(stream: Stream) -> DType:
    assert stream.dtype is not None
    return UINT8 if stream.dtype is BOOL else dtypes.unsigned(stream.dtype.bits) if stream.swapped else stream.dtype


def _unzipped(code: Code, pieces: Sequence[Register], residue: int) -> Register:
    """Every len(pieces)-th lane from `residue`. Halving shares its shuffles between residues."""
    builder, width = code.builder, pieces[0].type.count
    while len(pieces) % 2 == 0:
        picks = range(residue % 2, 2 * width, 2)
        pieces = [shuffle(builder, pieces[i], pieces[i + 1], picks) for i in range(0, len(pieces), 2)]
        residue //= 2
    sources = [divmod(lane * len(pieces) + residue, width) for lane in range(width)]
    return _collected(code, pieces, sources)


def _collected(code: Code, pieces: Sequence[Register], sources: Sequence[tuple[int, int]]) -> Register:
    """A vector whose lanes come from (piece, lane) pairs."""
    width = len(sources)
    first, *others = sorted({piece for piece, _ in sources})
    result, picks = pieces[first], [lane if piece == first else -1 for piece, lane in sources]
    for other in others:
        picks = [width + lane if piece == other else pick for pick, (piece, lane) in zip(picks, sources, strict=True)]
        result = shuffle(code.builder, result, pieces[other], picks)
        picks = [lane if pick >= 0 else -1 for lane, pick in enumerate(picks)]
    return result if picks == list(range(width)) else shuffle(code.builder, result, None, picks)


def _zipped(code: Code, columns: Sequence[Register]) -> list[Register]:
    """The pieces from which `_unzipped` would take `columns`."""
    count, width = len(columns), columns[0].type.count
    if count % 2:
        sources = [(element % count, element // count) for element in range(count * width)]
        return [_collected(code, columns, sources[i * width : (i + 1) * width]) for i in range(count)]
    picks = [lane // 2 + width * (lane % 2) for lane in range(2 * width)]
    pairs = zip(_zipped(code, columns[::2]), _zipped(code, columns[1::2]), strict=True)
    return [shuffle(code.builder, a, b, half) for a, b in pairs for half in (picks[:width], picks[width:])]


class Memory:
    def __init__(self, code: Code, lanes: int, vector_bytes: int) -> None:
        self.code, self.builder = code, code.builder
        self._counter = dtypes.signed(min(32, max(8, 8 * vector_bytes // lanes)))  # lanes of it fill one register

    def spread(self, word: Word, width: int) -> Register:
        return vectors.spread(self.builder, vectors.from_scalar(self.builder, word.register), width)

    def first_lanes(self, count: Number, width: int) -> Register:
        """A mask of `count` lanes, which may be negative or more than there are."""
        if isinstance(count, int):
            return vectors.sequence([lane < count for lane in range(width)], BOOL)
        counter = self._counter if width <= self._counter.largest else dtypes.INT16
        clipped = self.code.max(self.code.min(count, width), 0).narrow(ir.IntType(counter.bits))
        limit = vectors.spread(self.builder, vectors.from_scalar(self.builder, clipped), width)
        return self.builder.icmp_signed("<", vectors.sequence(range(width), counter), limit)

    def mask(self, span: Span) -> Register:
        return self.first_lanes(span.width if span.used is None else span.used, span.width)

    def ramp(self, start: Word, stride: Word, width: int) -> Register:
        """start + lane * stride."""
        steps = self.builder.mul(vectors.sequence(range(width), INT64), self.spread(stride, width))
        return self.builder.add(self.spread(start, width), steps)

    def prefetch(self, address: Word) -> None:
        """Any address will do; nothing is read."""
        call(self.builder, "llvm.prefetch.p0", VOID, address.pointer, I32(0), I32(3), I32(1))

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
            return self.builder.zext(vector, kind)
        raw = self.builder.bitcast(vector, kind)
        return call(self.builder, f"llvm.bswap.{suffix(kind)}", kind, raw) if stream.swapped else raw

    def _masked_read(self, name: str, where: Register, dtype: DType, mask: Register) -> Register:
        idle = vectors.uniform(1, dtype, mask.type.count)  # keeps idle lanes off the maths' rare paths
        name = f"llvm.masked.{name}.{suffix(idle.type)}.{suffix(where.type)}"
        return call(self.builder, name, idle.type, where, I32(1), mask, idle)

    def _masked_write(self, name: str, where: Register, raw: Register, mask: Register) -> None:
        call(
            self.builder, f"llvm.masked.{name}.{suffix(raw.type)}.{suffix(where.type)}", VOID, raw, where, I32(1), mask
        )

    def _pointers(self, addresses: Register) -> Register:
        return self.builder.inttoptr(addresses, ir.VectorType(POINTER, addresses.type.count))

    def _run(self, address: Word, dtype: DType, width: int, count: Number) -> Register:
        """The first `count` of `width` neighbouring elements."""
        if isinstance(count, int) and count >= width:
            return address.load(vectors.vector_type(dtype, width))
        return self._masked_read("load", address.pointer, dtype, self.first_lanes(count, width))

    def gather(self, stream: Stream, addresses: Register, span: Span) -> Register:
        raw = self._masked_read("gather", self._pointers(addresses), _stored_type(stream), self.mask(span))
        return self._decoded(raw, stream)

    def load(self, stream: Stream, address: Word, stride: Word, offset: int, span: Span, reach: int = 0) -> Register:
        """`reach` is the largest offset that is loaded from this stream; those with gaps share their loads."""
        dtype, width, step = _stored_type(stream), span.width, stream.step
        used: Number = width if span.used is None else span.used
        if step is not None and step > 1:
            record, residue = divmod(offset, step)
            count = (used - 1) * step + min(max(reach, offset) - record * step + 1, step)
            first = address + record * step * dtype.itemsize
            pieces = [
                self._run(first + i * width * dtype.itemsize, dtype, width, count - i * width) for i in range(step)
            ]
            return self._decoded(_unzipped(self.code, pieces, residue), stream)
        address = address + offset * dtype.itemsize
        if step is None and span.used is not None:
            return self.gather(stream, self.ramp(address, stride, width), span)
        if step is None:  # as fast as a gather instruction or faster, and there is one for every type
            raw = vectors.poison(vectors.vector_type(dtype, width))
            for lane in range(width):
                raw = self.builder.insert_element(raw, (address + stride * lane).load(raw.type.element), I32(lane))
        elif step == -1:
            lowest = address - (width - 1) * dtype.itemsize
            raw = self._reversed(self._masked_read("load", lowest.pointer, dtype, self._reversed(self.mask(span))))
        else:
            raw = self._run(address, dtype, width, used) if step else self._run(address, dtype, 1, 1)
        return self._decoded(raw, stream)

    def _put_run(self, address: Word, raw: Register, count: Number, misfit: Word | None) -> None:
        width = raw.type.count
        if not isinstance(count, int) or count < width:
            self._masked_write("store", address.pointer, raw, self.first_lanes(count, width))
        elif misfit is None:
            address.store(raw)
        else:
            alignment = min(64, width * _bytes_of(raw.type.element))
            with self.code.either((address | misfit) & (alignment - 1), likely=True) as (cached, bypassing):
                with cached:
                    address.store(raw)
                with bypassing:
                    store = self.builder.store(raw, address.pointer, align=alignment)
                    store.set_metadata("nontemporal", self.code.module.add_metadata([I32(1)]))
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
        used: Number = width if span.used is None or step == 0 else span.used
        raws = {
            at: self._encoded(vectors.spread(self.builder, column, width), stream) for at, column in columns.items()
        }
        if step and sorted(raws) == list(range(step)):
            for i, piece in enumerate(_zipped(self.code, [raws[offset] for offset in range(step)])):
                self._put_run(address + i * width * size, piece, used * step - i * width, misfit)
            return
        for offset, raw in raws.items():
            first = address + offset * size
            if step in (0, 1):
                self._put_run(first, raw, used, None)
            elif step == -1:
                lowest = (first - (width - 1) * size).pointer
                self._masked_write("store", lowest, self._reversed(raw), self._reversed(self.mask(span)))
            else:
                self._masked_write("scatter", self._pointers(self.ramp(first, stride, width)), raw, self.mask(span))


def _bytes_of(element: vectors.LLVMType) -> int:
    return {"float": 4, "double": 8}.get(str(element)) or element.width // I8.width
