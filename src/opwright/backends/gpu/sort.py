"""A stable radix sort of 64-bit entries by some of their bits, without atomics.

Each thread owns a run of entries. A pass counts the digits in each group, and then moves every entry behind those
with a smaller digit, and behind those with the same digit in earlier groups and threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from opwright.backends.gpu.dialect import Dialect
from opwright.backends.gpu.source import Launch, Source, ceiling
from opwright.dtypes import INT64, UINT64
from opwright.kernels.nest import Buffer

_DIGIT_BITS = 6
_DIGITS = 1 << _DIGIT_BITS  # also the threads in a group, so that each can add up one digit
_LEAST_RUN = 16  # a cache line of entries
_MOST_GROUPS = 1024  # every group adds up the counts of all


def pointer(source: Source, buffer: Buffer, kind: str) -> str:
    return source.let(f"GLOBAL {kind}*", f"(GLOBAL {kind}*){source.buffer(buffer)}", "p")


class _Counted:
    """Leaves in before[digit][thread] how many entries with that digit the group's earlier threads have."""

    def __init__(self, dialect: Dialect, entries: Buffer, run: int, shift: int) -> None:
        self.source = source = Source(dialect, _DIGITS)
        self._entries, self._shift = pointer(source, entries, "u64"), source.word(shift)
        length = source.word(run)
        self._first = source.let("i64", f"((i64)GROUP * {_DIGITS} + THREAD) * {length}", "first")
        self._end = source.let("i64", f"min({self._first} + {length}, {source.word(entries.shape[0])})", "end")
        source.shared(f"u32 before[{_DIGITS}][{_DIGITS + 1}]")  # the spare column spreads the rows over the banks
        with source.unrolled(_DIGITS) as digit:
            source.do(f"before[{digit}][THREAD] = 0")
        with self.each() as (_, digit):
            source.do(f"before[{digit}][THREAD]++")
        source.do("BARRIER")
        self.total = source.let("u32", "0", "total")
        with source.unrolled(_DIGITS) as thread:
            count = source.let("u32", f"before[THREAD][{thread}]")
            source.do(f"before[THREAD][{thread}] = {self.total}", f"{self.total} += {count}")

    @contextmanager
    def each(self) -> Iterator[tuple[str, str]]:
        self.source.line("#pragma unroll 8")
        with self.source.loop(self._first, self._end) as position:
            entry = self.source.let("u64", f"{self._entries}[{position}]", "entry")
            yield entry, self.source.let("i32", f"{entry} >> {self._shift} & {_DIGITS - 1}", "digit")


def _count(counted: _Counted, counts: Buffer, groups: int) -> Launch:
    source = counted.source
    source.do(f"{pointer(source, counts, 'i64')}[GROUP * {_DIGITS} + THREAD] = {counted.total}")
    return source.launch(groups, "count digits")


def _move(counted: _Counted, counts: Buffer, groups: int, target: Buffer) -> Launch:
    source = counted.source
    source.shared(f"i64 totals[{_DIGITS}], starts[{_DIGITS}]")
    table, total, start = pointer(source, counts, "i64"), source.let("i64", "0"), source.let("i64", "0")
    source.line("#pragma unroll 16")
    with source.loop(0, source.word(groups)) as group:
        count = source.let("i64", f"{table}[{group} * {_DIGITS} + THREAD]")
        source.do(f"{total} += {count}", f"{start} += {group} < GROUP ? {count} : 0")
    source.do(f"totals[THREAD] = {total}", "BARRIER")
    with source.loop(0, "THREAD") as digit:
        source.do(f"{start} += totals[{digit}]")
    source.do(f"starts[THREAD] = {start}", "BARRIER")
    moved = pointer(source, target, "u64")
    with counted.each() as (entry, digit):
        source.do(f"{moved}[starts[{digit}] + before[{digit}][THREAD]++] = {entry}")
    return source.launch(groups, "move entries by digit")


def sort(dialect: Dialect, entries: Buffer, low: int, high: int) -> tuple[list[Launch], Buffer]:
    """By the bits from `low` up to `high`. Gives the launches, and the buffer that the entries end up in."""
    run = max(_LEAST_RUN, ceiling(entries.shape[0], _DIGITS * _MOST_GROUPS))
    groups = ceiling(entries.shape[0], _DIGITS * run)
    counts, spare, launches = Buffer((groups, _DIGITS), INT64), Buffer(entries.shape, UINT64), []
    for shift in range(low, high, _DIGIT_BITS):
        launches.append(_count(_Counted(dialect, entries, run, shift), counts, groups))
        launches.append(_move(_Counted(dialect, entries, run, shift), counts, groups, spare))
        entries, spare = spare, entries
    return launches, entries
