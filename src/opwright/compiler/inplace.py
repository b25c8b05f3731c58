"""Does writes in place where the old values are dead.

Lowering gives each version of an array a buffer of its own: a write starts with a copy of the version before it, and a
value for an input ends with a copy into that. This pass lets a version take over the memory of the one before, and
drops the copy, if no nest would then read an element that has been overwritten.
"""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from opwright.compiler.borders import border_nests, leaves_a_border, on_box
from opwright.ir.nest import IN_ORDER, Access, Buffer, Effect, Index, Nest
from opwright.maths.scalar import Value, walk
from opwright.symbolic.size import is_symbolic

_MOST_LATE_READS = 256  # each is compared with each write, so a version that has more is copied
_time = operator.attrgetter("time")


class _Use(NamedTuple):
    """An access, and when it happens."""

    time: int
    nest: Nest  # for what is recomputed, the nest that has the access runs along with the one at that time
    access: Access


@dataclass(eq=False)
class _Memory:
    """The versions that follow each other in one place."""

    home: Buffer  # the input or the result among them, if there is one
    latest: Buffer
    reads: list[_Use] = field(default_factory=list)  # by time; those from before the latest version are dropped
    writes: list[_Use] = field(default_factory=list)


def _are_apart(a: _Use, b: _Use) -> bool:
    """Whether two accesses to one array certainly share no element."""
    unknown = {dimension for use in (a, b) for dimension, _ in use.access.indirect}
    for dimension, (ours, theirs) in enumerate(zip(a.access.indices, b.access.indices, strict=True)):
        if dimension in unknown:
            continue
        (low, high), (least, greatest) = ours.span(a.nest.extents), theirs.span(b.nest.extents)
        if high < least or low > greatest:
            return True
        steps = [step for _, step in (*ours.terms, *theirs.terms)]
        period = 1 if any(map(is_symbolic, steps)) else math.gcd(*steps)
        if period > 1 and (ours.offset - theirs.offset) % period:  # such as the even and the odd elements
            return True
    return False


def _is_clamped(value: Value, index: Value) -> bool:
    """Whether it is where a gather reads: at 0 for a negative index, which a scatter skips."""
    if value.op != "select" or value.args[1] is not index:
        return False
    test, _, zero = value.args
    return zero.op == "constant" and zero.number == 0 and test.op == "lt" and test.args == (zero, index)


def _reads_at_its_indices(nest: Nest, read: Access) -> bool:
    """Whether a scatter has the same indirect indices for a read as for its write."""
    loads = [value for value in walk(nest.values) if value.op == "load" and nest.reads[value.attr] == read]
    pairs = [pair for load in loads for pair in zip(load.args, nest.scatter_indices, strict=True)]
    return all(ours is theirs or _is_clamped(ours, theirs) for ours, theirs in pairs)


def _is_pointwise(nest: Nest, read: Access) -> bool:
    """Whether no point of a nest reads an element that another of its points writes."""
    write = nest.writes[0]
    if nest.effect.kind in (*IN_ORDER, "contract"):
        return False
    is_same = (read.indices, read.indirect) == (write.indices, write.indirect)
    if nest.effect.kind != "scatter":  # a map may compute some points twice, unless it sees that it works in place
        return is_same or not nest.extents
    if read.buffer and read.buffer.dtype.is_complex:  # each part is scattered by a nest of its own
        return False
    unknown = {dimension for access in (read, write) for dimension, _ in access.indirect}
    if is_same and not nest.reduced and _reads_at_its_indices(nest, read):
        return True
    pairs = enumerate(zip(read.indices, write.indices, strict=True))
    followed = {a.terms[0][0] for d, (a, b) in pairs if a == b and len(a.terms) == 1 and d not in unknown}
    return len(followed) == len(nest.extents)


def _clashes(reads: Sequence[_Use], writes: Sequence[_Use]) -> Iterator[tuple[_Use, _Use]]:
    """The reads of old values that would see a write, each with that write."""
    for read in reads:
        for write in writes:
            if write.time > read.time:
                break
            if not (_are_apart(read, write) or (read.nest is write.nest and _is_pointwise(read.nest, read.access))):
                yield read, write


def _through_temporary(nest: Nest, stale: Container[Buffer | None]) -> list[Nest]:
    """Nests that store those of its values that read any of `stale`, and then one that does its writing."""
    nests, reads, values = [], list(nest.reads), list(nest.values)
    for position, value in enumerate(nest.values):
        # Each is stored only along the axes that it changes along, so that an index still finds whole rows.
        store = replace(nest, reduced=frozenset(), effect=Effect("store"), writes=[]).with_values([value])
        if not any(read.buffer in stale or read.buffer.recomputed for read in store.reads if read.buffer):
            continue
        axes = sorted({axis for read in store.reads for axis in read.axes})
        store = on_box(store, [(0, [(n, 1)] if axis in axes else []) for axis, n in enumerate(nest.extents)])
        store.writes = [Access.whole(buffer := Buffer(store.extents, value.dtype))]
        nests.append(store)
        values[position] = Value("load", value.dtype, (), len(reads))
        reads.append(Access(buffer, tuple([Index(0, ((axis, 1),)) for axis in axes])))
    return [*nests, replace(nest, reads=reads, cost=0).with_values(values)]


class _Planner:
    def __init__(self, nests: Sequence[Nest], finals: Sequence[Nest], given: Container[Buffer]) -> None:
        self._given = given
        self.nests, self._writable = nests, {final.written[0] for final in finals}
        self.replaced: dict[Nest, list[Nest]] = {}
        self.doubled: list[Nest] = []  # the writes of nearly a whole array that go through a temporary
        self._last_check = max([time for time, nest in enumerate(nests) if nest.effect.kind == "require"], default=-1)
        self._memories: dict[Buffer, _Memory] = {}
        self._merged: dict[_Memory, _Memory] = {}
        recomputed: dict[Buffer | None, dict[Nest, None]] = {}  # the nests that run whenever a buffer is read
        for time, nest in enumerate(nests):
            running = {other: None for read in nest.reads for other in recomputed.get(read.buffer, ())} | {nest: None}
            if any(buffer.recomputed for buffer in nest.written):
                recomputed.update(dict.fromkeys(nest.written, running))
                continue
            for other in running:
                for read in other.reads:
                    if read.buffer:
                        self.memory(read.buffer).reads.append(_Use(time, other, read))
            for write, buffer in zip(nest.writes, nest.written, strict=True):
                self.memory(buffer).writes.append(_Use(time, nest, write))
        for final in finals:
            self.memory(final.buffers[0]).reads.append(_Use(len(nests), final, final.reads[0]))

    def memory(self, buffer: Buffer) -> _Memory:
        if buffer not in self._memories:
            self._memories[buffer] = _Memory(buffer, buffer)
        memory = self._memories[buffer]
        while memory in self._merged:
            memory = self._merged[memory]
        return memory

    def _is_private(self, memory: _Memory) -> bool:
        return memory.home.role == "temporary" and memory.home not in self._given

    def _late_reads(self, old: _Memory, writes: Sequence[_Use]) -> list[_Use] | None:
        """The reads of `old` from the first of the writes on, or None if those cannot go into that memory at all."""
        start = writes[0].time if writes else len(self.nests)
        if not self._is_private(old) and (old.home not in self._writable or start < self._last_check):
            return None
        first = bisect.bisect_left(old.reads, start, key=_time)
        is_possible = len(old.reads) - first <= _MOST_LATE_READS and not (old.writes and old.writes[-1].time >= start)
        return old.reads[first:] if is_possible else None

    def _merge(self, old: _Memory, new: _Memory, late: Sequence[_Use]) -> None:
        self._merged[new] = old
        old.home = old.home if self._is_private(new) else new.home
        old.latest, old.reads = new.latest, sorted([*late, *new.reads], key=_time)
        old.writes += new.writes

    def _take_over(self, copy: Nest, source: Buffer, destination: Buffer | None) -> bool:
        """For the copy that starts a write. `destination` is the input into which the new version will be copied."""
        old, new = self.memory(source), self.memory(copy.written[0])
        writes = new.writes[1:]
        late = self._late_reads(old, writes) if writes and old.latest is source else None
        if late is None or source.dtype is not new.home.dtype or new.home.role == "out":
            return False
        if not self._is_private(old) and (not self._is_private(new) or destination not in (None, old.home)):
            return False
        own: dict[Nest, None] = {}  # the writes that read what they overwrite
        for read, write in _clashes(late, writes):
            if read.time > write.time:
                return False
            own[write.nest] = None
        # To write nearly all of the array twice is worse than to copy the rest, unless it has to go back anyway.
        large = list(filter(leaves_a_border, own))
        if large and destination is not old.home:
            return False
        self.doubled += large
        self.replaced |= {nest: _through_temporary(nest, {read.access.buffer for read in late}) for nest in own}
        new.writes = writes
        self._merge(old, new, late)
        return True

    def start(self, fill: Nest, source: Buffer | None, destination: Buffer | None) -> None:
        """`fill` gives a version the values of its base, which `source` has if it is stored."""
        if source and self._take_over(fill, source, destination):
            self.replaced[fill] = []
            return
        new = self.memory(fill.written[0])
        first_read = new.reads[0].time if new.reads else len(self.nests)
        covering = (use.nest for use in new.writes[1:] if use.time < first_read and leaves_a_border(use.nest))
        if cover := next(covering, None):
            self.replaced[fill] = border_nests(fill, cover)

    def finish(self, final: Buffer, destination: Buffer) -> bool:
        """Whether an input's final value can be made in that input's memory, as it then is."""
        old, new = self.memory(destination), self.memory(final)
        if old is not new:
            late = self._late_reads(old, new.writes) if self._is_private(new) else None
            if late is None or any(_clashes(late, new.writes)):
                return False
            self._merge(old, new, late)
        return True

    def result(self, copies: Sequence[Nest]) -> list[Nest]:
        homes = {buffer: home for buffer in self._memories if (home := self.memory(buffer).home) is not buffer}

        def moved(accesses: Sequence[Access]) -> list[Access]:
            return [
                access._replace(buffer=homes[access.buffer]) if access.buffer in homes else access
                for access in accesses
            ]

        nests = [part for nest in (*self.nests, *copies) for part in self.replaced.get(nest, [nest])]
        return [replace(nest, reads=moved(nest.reads), writes=moved(nest.writes)) for nest in nests]


def in_place(
    nests: Sequence[Nest], fills: Mapping[Nest, Buffer | None], finals: Sequence[Nest], given: Container[Buffer]
) -> tuple[list[Nest], set[Buffer]]:
    """The nests to run, and the inputs whose new values are, all or nearly all, first written somewhere else.

    `fills` has the nests that start a write, each with the buffer that it copies, if it only does that.
    `finals` run after `nests`. Each copies a buffer into an input, which is the only way in which one is written.
    `given` has the buffers of the inputs and the results.
    """
    destinations = {final.buffers[0]: final.written[0] for final in finals}
    planner = _Planner(nests, finals, given)
    for fill, source in fills.items():
        planner.start(fill, source, destinations.get(fill.written[0]))
    copies = [final for final in finals if not planner.finish(*final.buffers)]
    copied = {copy.written[0] for copy in copies}
    copied.update([planner.memory(nest.written[0]).home for nest in planner.doubled])
    return planner.result(copies), copied
