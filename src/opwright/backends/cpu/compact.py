"""The two passes of the compact schedule. `counting` says which streams each has."""

from __future__ import annotations

from collections.abc import Callable

from opwright.backends.cpu import bits
from opwright.backends.cpu.code import Cell, Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.maps import Map

_BATCH = 2048  # its list of positions stays in the first-level cache
_LINE_OF_RESULTS = 8  # of int64; only from a multiple of it can stores bypass the cache


def _mark(frame: Frame) -> None:
    """Keep a bit for each point, so that the second pass neither reads nor computes anything again."""
    code, total, (marks, counts) = frame.code, Cell(frame.code, 0), frame.addresses[-2:]

    def body(position: Word) -> None:
        kept = frame.builder.and_(frame.emit(frame.values[0][0], bits.WORD), frame.memory.mask(frame.span))
        word = marks[position >> 6] = bits.packed(code, kept)
        total.value += bits.count(word)

    frame.steps(frame.extents[0], body, bits.WORD, bits.WORD)
    counts[0] = total.value


def _write(frame: Frame, store: Callable[[Word], None]) -> None:
    code, extent, (_, _, marks, counts, *results) = frame.code, frame.extents[0], frame.addresses
    listed, rank, first = code.stack(_BATCH * 2 + bits.SPARE_BYTES), Cell(code, counts[0]), frame.addresses[1]
    strides = [strides[0] for strides in frame.strides[4:]]
    with code.filled_range(0, extent, _BATCH) as start:
        count = bits.list_set(code, frame.target, marks + (start >> 3), code.min(extent - start, _BATCH), listed)
        moved = [address + rank.value * stride for address, stride in zip(results, strides, strict=True)]
        with frame.emit.scope():
            frame.restart([listed, first + start, marks, counts, *moved])
            head = code.min(count, (code.word(0) - rank.value) & (_LINE_OF_RESULTS - 1))
            frame.steps(head, store, frame.program.lanes, 0)
            with frame.moved(0, head, binds=False):
                frame.vector_loop(count - head, store)
        rank.value += count


def run(frame: Frame) -> None:
    if frame.program.effect.phase == "mark":
        _mark(frame)
    else:
        _write(frame, (stores := Map(frame)).step)
        stores.finish()
