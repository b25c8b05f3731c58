"""Compact: count the kept points of each group's range, add the counts up, and write in row-major order."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from contextlib import contextmanager

from opwright.backends.gpu.body import Body
from opwright.backends.gpu.dialect import Dialect
from opwright.backends.gpu.source import THREADS, GpuKernel, Source, ceiling
from opwright.compiler.loops import Loops
from opwright.dtypes import INT64
from opwright.ir.nest import Buffer

_RUN = 16  # neighbouring points that one thread takes at a time
_MOST_GROUPS = 8 * THREADS  # one group adds up the counts of all


def _running_sum(source: Source, own: str) -> tuple[str, str]:
    """The sum over the group's earlier threads, and over all of them."""
    source.shared(f"i64 sums[{THREADS}]")
    source.do("BARRIER", f"sums[THREAD] = {own}", "BARRIER")
    with source.unrolled(THREADS.bit_length() - 1) as k:
        earlier = source.let("i64", f"THREAD >> {k} ? sums[THREAD - (1 << {k})] : 0")
        source.do("BARRIER", f"sums[THREAD] += {earlier}", "BARRIER")
    return source.let("i64", f"sums[THREAD] - {own}"), source.let("i64", f"sums[{THREADS - 1}]")


class _Compaction:
    """`loops` has its axes in row-major order."""

    def __init__(self, dialect: Dialect, loops: Loops, numbers: Container[Buffer | None], total: Buffer) -> None:
        self._dialect, self._loops, self._numbers, self._total = dialect, loops, numbers, total
        self._points = math.prod(loops.extents)
        self._range = ceiling(self._points, THREADS * _RUN * _MOST_GROUPS) * THREADS * _RUN
        self._groups = ceiling(self._points, self._range)
        self._counts = Buffer((self._groups,), INT64)

    @contextmanager
    def _runs(self, body: Body) -> Iterator[tuple[str, str]]:
        """Gives each of a thread's runs as its start, and a bit for each kept point."""
        source, points = body.source, body.source.word(self._points)
        first = source.let("i64", f"GROUP * {(length := source.word(self._range))}", "first")
        with source.loop(first, f"min({first} + {length}, {points})", THREADS * _RUN) as tile, body.print.scope():
            start, kept = source.let("i64", f"{tile} + THREAD * {_RUN}", "start"), source.let("u32", "0", "kept")
            with source.unrolled(_RUN) as k, body.print.when(f"{start} + {k} < {points}"):
                body.move(range(len(self._loops.extents)), f"({start} + {k})")
                source.do(f"{kept} |= (u32){body.print(body.values[0])} << {k}")
            yield start, kept

    def count(self) -> GpuKernel:
        source = Source(self._dialect)
        count = source.let("i64", "0", "count")
        with self._runs(Body(source, self._loops, self._numbers)) as (_, kept):
            source.do(f"{count} += popcount({kept})")
        total = _running_sum(source, count)[1]
        source.do(f"if (THREAD == 0) {source.pointer(self._counts, 'i64')}[GROUP] = {total}")
        return source.launch(self._groups, "count the kept points")

    def add_up(self) -> GpuKernel:
        source = Source(self._dialect)
        counts, total, groups = source.pointer(self._counts, "i64"), source.let("i64", "0"), source.word(self._groups)
        with source.loop(0, groups, THREADS) as start:
            is_inside = f"{start} + THREAD < {groups}"
            earlier, whole = _running_sum(source, source.let("i64", f"{is_inside} ? {counts}[{start} + THREAD] : 0"))
            source.do(f"if ({is_inside}) {counts}[{start} + THREAD] = {total} + {earlier}", f"{total} += {whole}")
        source.do(f"if (THREAD == 0) *{source.pointer(self._total, 'i64')} = {total}")
        return source.launch(1, "add the counts up")

    def write(self, summary: str) -> GpuKernel:
        """Another queue may change the input after it was counted, so the total is checked again."""
        source = Source(self._dialect)
        body, total = Body(source, self._loops, self._numbers), source.pointer(self._total, "i64")
        row = source.let("i64", f"{source.pointer(self._counts, 'i64')}[GROUP]", "row")
        with self._runs(body) as (start, kept):
            earlier, whole = _running_sum(source, source.let("i64", f"popcount({kept})"))
            mine = source.let("i64", f"{row} + {earlier}", "row")
            with source.loop(0, _RUN) as k, body.print.when(f"{kept} >> {k} & 1 && {mine} < *{total}"):
                body.move(range(len(self._loops.extents)), f"({start} + {k})")
                for write, value in zip(self._loops.writes, body.values[1:], strict=True):
                    source.do(f"{body.element(write, [body.print.given(mine, INT64)])} = {body.print(value)}")
                source.do(f"{mine}++")
            source.do(f"{row} += {whole}")
        return source.launch(self._groups, summary)


def compact(
    dialect: Dialect, loops: Loops, numbers: Container[Buffer | None], total: Buffer, summary: str
) -> list[GpuKernel]:
    """The results can be allocated once `total` has been written, before the last launch."""
    compaction = _Compaction(dialect, loops, numbers, total)
    return [compaction.count(), compaction.add_up(), compaction.write(summary)]
