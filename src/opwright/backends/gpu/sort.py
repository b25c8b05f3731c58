"""A stable radix sort of 64-bit entries by some of their bits, without atomics.

Each group owns a range of entries. A pass counts the digits in each range, and then moves every entry behind those
with a smaller digit, and behind those with the same digit in earlier ranges, tiles and threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from opwright.backends.gpu.dialect import Dialect
from opwright.backends.gpu.source import GpuKernel, Source, ceiling
from opwright.dtypes import INT64, UINT64
from opwright.ir.nest import Buffer

_DIGIT_BITS = 6
_DIGITS = 1 << _DIGIT_BITS  # also the threads in a group, so that each can add up one digit
_RUN = 15  # a thread's share of a tile; odd, so that the threads' runs start in different banks
_TILE = _DIGITS * _RUN
_MOST_GROUPS = 768  # every group adds up the counts of all


class _Pass:
    def __init__(self, dialect: Dialect, entries: Buffer, counts: Buffer, shift: int) -> None:
        self._source = source = Source(dialect, _DIGITS)
        self._entries, self._counts = source.pointer(entries, "u64"), source.pointer(counts, "i64")
        self._shift, self._groups = source.word(shift), counts.shape[0]
        length = source.word(ceiling(entries.shape[0], self._groups * _TILE) * _TILE)
        self._first = source.let("i64", f"GROUP * {length}", "first")
        self._end = source.let("i64", f"min({self._first} + {length}, {source.word(entries.shape[0])})", "end")

    def _digit(self, entry: str) -> str:
        return self._source.let("i32", f"{entry} >> {self._shift} & {_DIGITS - 1}", "digit")

    @contextmanager
    def _tallying(self, kind: str) -> Iterator[str]:
        """The block counts in tally[digit][THREAD]. That then holds the count of the earlier threads, and the
        variable that was given holds the group's count of the digit THREAD.
        """
        source = self._source
        source.shared(f"{kind} tally[{_DIGITS}][{_DIGITS + 1}]")  # the spare column spreads the rows over the banks
        total = source.let(kind, "0", "total")
        with source.unrolled(_DIGITS) as digit:
            source.do(f"tally[{digit}][THREAD] = 0")
        yield total
        source.do("BARRIER")
        with source.unrolled(_DIGITS) as thread:
            count = source.let(kind, f"tally[THREAD][{thread}]")
            source.do(f"tally[THREAD][{thread}] = {total}", f"{total} += {count}")

    def _before(self, own: str) -> str:
        """The sum over the earlier threads."""
        source = self._source
        source.shared(f"i64 totals[{_DIGITS}]")
        source.do(f"totals[THREAD] = {own}", "BARRIER")
        total = source.let("i64", "0", "before")
        with source.unrolled(_DIGITS) as digit:
            source.do(f"{total} += {digit} < THREAD ? totals[{digit}] : 0")
        source.do("BARRIER")
        return total

    @contextmanager
    def _each(self, position: str, count: str) -> Iterator[tuple[str, str]]:
        """A thread's positions in a tile, given as an expression of {k}."""
        with self._source.unrolled(_RUN) as k, self._source.block(f"if ({position.format(k=k)} < {count})"):
            yield k, position.format(k=k)

    def count(self) -> GpuKernel:
        source = self._source
        with self._tallying("u32") as total, source.loop(self._first, self._end, _TILE) as start:
            own = self._loaded(start, f"{self._end} - {start}")
            with self._each(f"{{k}} * {_DIGITS} + THREAD", f"{self._end} - {start}") as (k, _):
                source.do(f"tally[{self._digit(f'{own}[{k}]')}][THREAD]++")
        source.do(f"{self._counts}[GROUP * {_DIGITS} + THREAD] = {total}")
        return source.launch(self._groups, "count digits")

    def _loaded(self, start: str, count: str) -> str:
        own = self._source.array("u64", _RUN, "own")
        with self._each(f"{{k}} * {_DIGITS} + THREAD", count) as (k, position):
            self._source.do(f"{own}[{k}] = {self._entries}[{start} + {position}]")
        return own

    def move(self, target: Buffer) -> GpuKernel:
        """A tile is put in order in the group's memory, so that entries with one digit are written together."""
        source, moved = self._source, self._source.pointer(target, "u64")
        everywhere, following = source.let("i64", "0", "everywhere"), source.let("i64", "0", "following")
        source.line("#pragma unroll 16")
        with source.loop(0, source.word(self._groups)) as group:
            count = source.let("i64", f"{self._counts}[{group} * {_DIGITS} + THREAD]")
            source.do(f"{everywhere} += {count}", f"{following} += {group} < GROUP ? {count} : 0")
        source.do(f"{following} += {self._before(everywhere)}")
        for declaration in (f"u64 tile[{_TILE}]", f"i64 distances[{_DIGITS}]", f"u16 starts[{_DIGITS}]"):
            source.shared(declaration)
        across, along = f"{{k}} * {_DIGITS} + THREAD", f"THREAD * {_RUN} + {{k}}"
        with source.loop(self._first, self._end, _TILE) as start:
            count = source.let("i32", f"min({self._end} - {start}, (i64){_TILE})", "count")
            own = self._loaded(start, count)
            with self._each(across, count) as (k, position):
                source.do(f"tile[{position}] = {own}[{k}]")
            source.do("BARRIER")
            with self._tallying("u16") as total, self._each(along, count) as (k, position):
                source.do(f"{own}[{k}] = tile[{position}]")
                source.do(f"tally[{self._digit(f'{own}[{k}]')}][THREAD]++")
            here = self._before(total)
            source.do(f"starts[THREAD] = {here}", f"distances[THREAD] = {following} - {here}", "BARRIER")
            with self._each(along, count) as (k, _):
                digit = self._digit(f"{own}[{k}]")
                source.do(f"tile[starts[{digit}] + tally[{digit}][THREAD]++] = {own}[{k}]")
            source.do(f"{following} += {total}", "BARRIER")
            with self._each(across, count) as (_, position):
                entry = source.let("u64", f"tile[{position}]", "entry")
                source.do(f"{moved}[distances[{self._digit(entry)}] + {position}] = {entry}")
            source.do("BARRIER")
        return source.launch(self._groups, "move entries by digit")


def sort(dialect: Dialect, entries: Buffer, low: int, high: int) -> tuple[list[GpuKernel], Buffer]:
    """By the bits from `low` up to `high`. Gives the launches, and the buffer that the entries end up in."""
    groups = ceiling(entries.shape[0], _TILE * ceiling(entries.shape[0], _TILE * _MOST_GROUPS))
    counts, spare = Buffer((groups, _DIGITS), INT64), Buffer(entries.shape, UINT64)
    launches: list[GpuKernel] = []
    for shift in range(low, high, _DIGIT_BITS):
        launches += _Pass(dialect, entries, counts, shift).count(), _Pass(dialect, entries, counts, shift).move(spare)
        entries, spare = spare, entries
    return launches, entries
