"""Turns nests into launches: compiled functions, and their arguments as sums that the executor evaluates."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from opwright.backends.cpu import counting, jit, tiling
from opwright.backends.cpu.repack import repacked
from opwright.backends.cpu.schedule import STAGE_BYTES, Program, Scheduled, schedule
from opwright.backends.cpu.target import host_target
from opwright.backends.cpu.tiling import Cut, Tiling
from opwright.dtypes import DType
from opwright.graph.reducer import Reducer
from opwright.graph.sizes import SMALL
from opwright.kernels.checks import with_checks_inside
from opwright.kernels.group import Kernel, divided, group
from opwright.kernels.loops import Loops, merged_loops
from opwright.kernels.nest import Address, Buffer, Nest
from opwright.kernels.partials import merging_loops
from opwright.kernels.space import Space

ENTRY = "nest"
_OWNERS = -1  # the axis of a scatter's destinations
_LOADED_NESTS = 4096  # beyond these, code stays loaded only while a plan uses it
_FAR_BYTES = 1 << 20  # about what the second-level cache holds
_FAR_ROWS_BYTES = 6 << 20  # long rows come from the last-level cache fast enough
_LONGER_TILES = 8  # times; still short enough for Ctrl-C
_COSTLY_UPDATE = 40  # instructions


class TileVariable(NamedTuple):
    """Something about the current tile along one cut: its "start", "size", "chunk", or "step" within the chunk."""

    cut: int
    name: str


# A buffer's address, a `TileVariable`, "arena" or "scratch" (the thread's own), or "length": of a flat plan or a count
Variable: TypeAlias = Hashable


class Sum(NamedTuple):
    constant: int
    terms: Sequence[tuple[Variable, int]] = ()


class Call(NamedTuple):
    scheduled: Scheduled
    library: Any  # keeps the code loaded
    arguments: list[Sum]


class Launch(NamedTuple):
    tiling: Tiling
    calls: list[Call]


@dataclass
class Launches:
    steps: list[Launch] = field(default_factory=list)
    arena_bytes: int = 0
    scratch_bytes: int = 0  # for each thread
    counts: tuple[int, int] = (0, 0)  # where the arena has counts that decide the results' length, and how many

    def add(self, launch: Launch, apart: bool) -> None:
        """Kernels of one tile follow each other in one launch, which saves a tiny call a third of its time."""
        if self.steps and not (apart or launch.tiling.cuts or self.steps[-1].tiling.cuts):
            tiles, calls = self.steps.pop()
            time = tiles.nanoseconds + launch.tiling.nanoseconds
            launch = Launch(tiles._replace(nanoseconds=time), calls + launch.calls)
        self.steps.append(launch)


class _Keyed(str):
    """A program's text, which is what identifies it, carrying the program along."""

    program: Program


@functools.lru_cache(maxsize=_LOADED_NESTS)
def _load(key: _Keyed) -> Any:
    def build() -> Any:
        from opwright.backends.cpu import emit  # not needed while the cache on disk is warm

        return emit.module_for(key.program, host_target(), ENTRY)

    return jit.load(key, build, [ENTRY])


@functools.lru_cache(maxsize=_LOADED_NESTS)
def _keyed(program: Program) -> _Keyed:
    key = _Keyed(program.text)
    key.program = program
    return key


def compiled(program: Program) -> Any:
    return _load(_keyed(program))


@dataclass(eq=False)
class _Stage:
    """A kernel with its schedules and tiles chosen."""

    nests: list[Scheduled]
    tiling: Tiling
    partials: dict[Buffer, Buffer] = field(default_factory=dict)  # where each chunk keeps its copy of a state
    per_tile: dict[Buffer | None, int] = field(default_factory=dict)  # see `counting.Pass`

    @property
    def buffers(self) -> list[Buffer]:
        addresses = [address for _, loops in self.nests for address in (*loops.reads, *loops.writes)]
        return [self.partials.get(address.buffer, address.buffer) for address in addresses if address.buffer]


def _merge(reducer: Reducer, states: Sequence[Buffer], copies: int) -> tuple[list[Buffer], Scheduled]:
    partials = [Buffer((copies, state.nbytes // state.dtype.itemsize), state.dtype) for state in states]
    return partials, schedule(merging_loops(reducer, partials, states), host_target(), vector=1)


@functools.cache
def _compile_merge(reducer: Reducer, types: tuple[DType, ...]) -> Any:
    """Even if this size does not need it, so that no other size compiles."""
    return compiled(_merge(reducer, [Buffer((1,), dtype) for dtype in types], 2)[1].program)


def _in_input_order(loops: Loops, tiles: Tiling) -> Tiling:
    """Where updates meet, an axis is cut only if those before it go one step at a time."""
    meeting = [(a, n) for a, n, meets in zip(loops.shared, loops.extents, loops.reduced, strict=True) if meets]
    cuts = {cut.axis: cut for cut in tiles.cuts}
    while meeting and meeting.pop()[0] not in cuts:
        pass
    cuts |= {axis: Cut(axis, extent, 1, extent) for axis, extent in meeting if axis is not None}
    return tiles._replace(cuts=[cuts[axis] for axis in loops.shared if axis in cuts])


def _with_owners(scheduled: Scheduled, tiles: Tiling, threads: int) -> Tiling:
    """Share out a scatter's destinations. Each still gets its updates in order, so no bit depends on this."""
    loops = scheduled.loops
    write, buffer = loops.nest.writes[0], loops.nest.written[0]
    extent = buffer.shape[write.indirect[0][0]]
    # Single elements of a small buffer are updated nearly as fast as they are skipped.
    worthwhile = not loops.reduced[-1] or buffer.nbytes > _FAR_BYTES // 8 or loops.nest.cost > _COSTLY_UPDATE
    owners = -(-threads // tiles.blocks) if worthwhile and tiles.nanoseconds > 4 * tiling.PARALLEL_NS else 1
    return tiles._replace(cuts=[Cut(_OWNERS, extent, -(-extent // owners)), *tiles.cuts])


def _lengthened(cut: Cut) -> Cut:
    return cut._replace(tile=min(cut.tile * _LONGER_TILES, cut.extent)) if cut.chunks == 1 else cut


def _ending_early(scheduled: Scheduled) -> Scheduled:
    program, reducer = scheduled.program, scheduled.program.effect.reducer
    is_possible = reducer and reducer.is_final and all(program.reduced) and len(program.copies) == 1
    return scheduled._replace(program=replace(program, ends_early=True)) if is_possible else scheduled


def _stages(kernel: Kernel, threads: int) -> list[_Stage]:
    nests = [schedule(loops, host_target()) for loops in merged_loops(kernel)]
    nests = [_ending_early(nests[0])] if len(nests) == 1 else nests
    tiles = tiling.tile(nests)
    if tiles.is_poor and len(kernel.parts) > 1:
        return [stage for part in divided(kernel) for stage in _stages(part, threads)]
    if nests[-1].program.effect.kind == "scatter":
        tiles = _with_owners(nests[-1], _in_input_order(nests[-1].loops, tiles), threads)
        if len(nests) == 1:  # nothing has to stay in cache, and each tile starts its prefetching cold
            tiles = tiles._replace(cuts=[*tiles.cuts[:-1], _lengthened(tiles.cuts[-1])])
    stages = [_Stage(nests, tiles)]
    for program, loops in nests:
        reducer, states = program.effect.reducer, loops.nest.written
        reduced = [
            (axis, n) for axis, n, meets in zip(loops.shared, loops.extents, loops.reduced, strict=True) if meets
        ]
        if reducer is None or (states[0].recomputed and not any(a is not None for a, _ in reduced)):
            continue
        copies = math.prod(cut.chunks for cut in tiles.cuts if cut.axis in dict(reduced))
        if copies == 1 and max(extent for _, extent in reduced) <= SMALL:
            continue
        _compile_merge(reducer, tuple([state.dtype for state in states]))
        if copies > 1:
            partials, merge = _merge(reducer, states, copies)
            stages[0].partials.update(zip(states, partials, strict=True))
            stages.append(_Stage([merge], tiling.tile([merge])))
    return stages


def _is_far(loops: Loops) -> bool:
    """Whether some rows are likely to be missing from the cache when they are needed."""
    is_scatter, accesses = loops.nest.effect.kind == "scatter", (*loops.reads, *loops.writes)
    long_rows = loops.extents[-1] > SMALL and not (is_scatter and loops.reduced[-1])
    sizes = [a.buffer.nbytes for a in accesses if a.buffer and (a.indirect or (is_scatter and long_rows))]
    return max(sizes, default=0) > (_FAR_ROWS_BYTES if long_rows else _FAR_BYTES)


class _Binder:
    """Makes the arguments of one stage's nests."""

    def __init__(self, stage: _Stage, local: set[Buffer], arena: Space, flat_length: int | None) -> None:
        self.stage, self.arena, self.flat_length = stage, arena, flat_length
        self.cuts = stage.tiling.cuts
        # A local buffer holds one tile: (the bytes in the whole of a cut dimension, the bytes in a tile of it)
        self.folds: dict[Buffer, list[tuple[int, int]]] = {}
        for _, loops in stage.nests:
            for write in loops.writes:
                if write.buffer and write.buffer in local:
                    cuts = [(write.strides[loops.shared.index(cut.axis)], cut) for cut in self.cuts if self._folds(cut)]
                    folds = [(stride * cut.extent, stride * cut.tile) for stride, cut in cuts]
                    self.folds[write.buffer] = sorted(folds, reverse=True)
        self.scratch = Space()
        sizes = {buffer: self._folded(buffer, buffer.nbytes) for buffer in self.folds}
        self.scratch.place([loops.nest.buffers for _, loops in stage.nests], sizes)

    @staticmethod
    def _folds(cut: Cut) -> bool:
        """A short dimension is kept whole, since its extent may be compiled into a stride."""
        return cut.extent > SMALL and cut.axis != _OWNERS

    def _folded(self, buffer: Buffer | None, distance: int) -> int:
        for whole, tile in self.folds.get(buffer, ()) if buffer else ():
            distance -= (distance + whole // 2) // whole * (whole - tile)
        return distance

    def _pointer(self, address: Address, loops: Loops, is_write: bool) -> Sum:
        buffer = address.buffer
        offset = self._folded(buffer, address.offset)
        terms: list[tuple[Variable, int]] = []
        partial = self.stage.partials.get(buffer) if buffer and is_write else None
        distance = buffer.nbytes if buffer else 0
        for position, cut in enumerate(self.cuts):
            if cut.axis == _OWNERS or (buffer in self.folds and self._folds(cut)):
                continue
            if buffer in self.stage.per_tile:
                terms.append((TileVariable(position, "chunk"), self.stage.per_tile[buffer]))
                continue
            axis = loops.shared.index(cut.axis)
            terms.append((TileVariable(position, "start"), self._folded(buffer, address.strides[axis])))
            if partial and loops.reduced[axis]:
                terms.append((TileVariable(position, "chunk"), distance))
                distance *= cut.chunks
        if buffer in self.folds:
            return Sum(offset + self.scratch.offsets[buffer], [*terms, ("scratch", 1)])
        if buffer and (partial or buffer.role == "temporary"):
            return Sum(offset + self.arena.offsets[partial or buffer], [*terms, ("arena", 1)])
        return Sum(offset, [*terms, (buffer, 1)] if buffer else terms)

    def _streamed_bytes(self, loops: Loops) -> Sum:
        """A result that the nest does not also read may bypass the cache."""
        written = loops.nest.written
        if written and written[0].counted:
            return Sum(0, [("length", sum(buffer.dtype.itemsize for buffer in written))])
        if len(written) != 1 or written[0].role == "temporary" or any(r.buffer is written[0] for r in loops.reads):
            return Sum(0)
        return self._bytes(written[0].nbytes)

    def _read_bytes(self, loops: Loops) -> Sum:
        buffers = {read.buffer for read in loops.reads if read.buffer and not read.indirect} - self.folds.keys()
        return self._bytes(min(sum(buffer.nbytes for buffer in buffers), 1 << 62))  # a broadcast has any size

    def _bytes(self, size: int) -> Sum:
        return Sum(0, [("length", size // self.flat_length)]) if self.flat_length else Sum(size)

    def arguments(self, program: Program, loops: Loops) -> list[Sum]:
        """In the order that `Program` describes."""
        cut_at = {cut.axis: position for position, cut in enumerate(self.cuts)}

        def of_tile(axis: int | None, name: str, otherwise: int) -> Sum:
            return Sum(0, [(TileVariable(cut_at[axis], name), 1)]) if axis in cut_at else Sum(otherwise)

        sums = [of_tile(axis, "size", extent) for axis, extent in zip(loops.shared, loops.extents, strict=True)]
        steps = [of_tile(axis, "step", 0).terms for axis in itertools.compress(loops.shared, loops.reduced)]
        sums += [
            Sum(0, [*itertools.chain(*steps)]),
            self._streamed_bytes(loops),
            self._read_bytes(loops),
            Sum(_is_far(loops)),
        ]
        sums += [of_tile(_OWNERS, "start", 0), of_tile(_OWNERS, "size", 0)]
        sums += [Sum(self.scratch.size, [("scratch", 1)] * program.is_staged), *map(Sum, loops.nest.numbers)]
        for position, address in enumerate((*loops.reads, *loops.writes)):
            sums.append(self._pointer(address, loops, position >= len(loops.reads)))
            strides = (*filter(None, address.strides), *address.indirect)
            sums += [Sum(self._folded(address.buffer, stride)) for stride in strides]
        return sums


def _local_buffers(stage: _Stage, stages_using: Counter[Buffer]) -> set[Buffer]:
    """The temporaries that no other stage needs, and of which a tile reads only its own part."""
    read = {address.buffer for _, loops in stage.nests for address in loops.reads}
    written = [b for program, loops in stage.nests if program.effect.kind != "scatter" for b in loops.nest.written]
    return {b for b in written if b.recomputed or (b.role == "temporary" and stages_using[b] == 1 and b in read)}


def launches(nests: Sequence[Nest], threads: int, flat_length: int | None = None) -> Launches:
    """With `flat_length`, the one axis has that extent only as an example, and takes another from each call."""
    ending: list[_Stage] = []
    if nests and nests[-1].effect.kind == "compact":
        *nests, compact = counting.with_packed_mask(nests)
        *passes, counts = counting.passes(compact)
        ending = [_Stage([scheduled], tiles, {}, per_tile) for scheduled, tiles, per_tile in passes]
    stages, *others = (
        [s for kernel in group(way) for s in _stages(kernel, threads)] for way in repacked(with_checks_inside(nests))
    )
    for unused in itertools.chain(*others):  # so that no other size compiles
        for nest in unused.nests:
            compiled(nest.program)
    stages += ending
    stages_using = Counter(buffer for stage in stages for buffer in set(stage.buffers))
    local = [_local_buffers(stage, stages_using) for stage in stages]
    uses = [[b for b in stage.buffers if b not in mine] for stage, mine in zip(stages, local, strict=True)]
    arena = Space()
    arena.place(uses, {b: b.nbytes for buffers in uses for b in buffers if b.role == "temporary"})
    result = Launches(arena_bytes=arena.size, counts=(arena.offsets[counts], counts.shape[0]) if ending else (0, 0))
    for stage, mine in zip(stages, local, strict=True):
        binder = _Binder(stage, mine, arena, flat_length)
        calls = [Call(nest, compiled(nest.program), binder.arguments(*nest)) for nest in stage.nests]
        result.add(Launch(stage.tiling, calls), apart=stage in ending[-1:])
        stage_bytes = STAGE_BYTES * any(nest.program.is_staged for nest in stage.nests)
        result.scratch_bytes = max(result.scratch_bytes, binder.scratch.size + stage_bytes)
    return result
