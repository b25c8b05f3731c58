"""Chooses a kernel's schedules and tiles, and adds the merges of its partial states."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from opwright.backends.cpu import rowwise, tiling
from opwright.backends.cpu.program import Program, Scheduled
from opwright.backends.cpu.schedule import schedule
from opwright.backends.cpu.target import host_target
from opwright.backends.cpu.tiling import OWNERS, Cut, Tiling
from opwright.compiler.group import Kernel, divided
from opwright.compiler.loops import Loops, merged_loops
from opwright.compiler.partials import merging_loops
from opwright.dtypes import DType
from opwright.ir.nest import Buffer
from opwright.ir.reducer import Reducer
from opwright.ir.sizes import SMALL
from opwright.symbolic.size import minimum

FAR_BYTES = 1 << 20  # about what the second-level cache holds
_LONGER_TILES = 8  # times; still short enough for Ctrl-C
_COSTLY_UPDATE = 40  # instructions


@dataclass(eq=False)
class TiledKernel:
    nests: list[Scheduled]
    tiling: Tiling
    partials: dict[Buffer, Buffer] = field(default_factory=dict)  # where each chunk keeps its copy of a state
    per_tile: dict[Buffer | None, int] = field(default_factory=dict)  # see `counting.Phase`
    merges: list[Program] = field(default_factory=list)  # of its partial states, even if this size has none

    @property
    def buffers(self) -> list[Buffer]:
        addresses = [address for _, loops in self.nests for address in loops.addresses]
        return [self.partials.get(address.buffer, address.buffer) for address in addresses if address.buffer]


def _partials(states: Sequence[Buffer], copies: int) -> list[Buffer]:
    return [Buffer((copies, state.nbytes // state.dtype.itemsize), state.dtype) for state in states]


def _merge(reducer: Reducer, states: Sequence[Buffer], copies: int) -> tuple[list[Buffer], Scheduled]:
    partials = _partials(states, copies)
    return partials, schedule(merging_loops(reducer, partials, states), host_target(), vector=1)


@functools.cache
def _merge_program(reducer: Reducer, types: tuple[DType, ...]) -> Program:
    return _merge(reducer, [Buffer((1,), dtype) for dtype in types], 2)[1].program


def _in_input_order(loops: Loops, tiles: Tiling) -> Tiling:
    """Where updates meet, an axis is cut only if those before it go one step at a time."""
    meeting = loops.meeting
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
    worthwhile = not loops.reduced[-1] or buffer.nbytes > FAR_BYTES // 8 or loops.nest.cost > _COSTLY_UPDATE
    owners = -(-threads // tiles.blocks) if worthwhile and tiles.nanoseconds > 4 * tiling.PARALLEL_NS else 1
    return tiles._replace(cuts=[Cut(OWNERS, extent, -(-extent // owners)), *tiles.cuts])


def _lengthened(cut: Cut) -> Cut:
    return cut._replace(tile=minimum(cut.tile * _LONGER_TILES, cut.extent)) if cut.chunks == 1 else cut


def _ending_early(scheduled: Scheduled) -> Scheduled:
    program, reducer = scheduled.program, scheduled.program.effect.reducer
    is_possible = reducer and reducer.is_final and all(program.reduced) and len(program.copies) == 1
    return scheduled._replace(program=replace(program, ends_early=True)) if is_possible else scheduled


def _merged_selections(kernel: TiledKernel, loops: Loops) -> list[TiledKernel]:
    copies = math.prod([cut.chunks for cut in kernel.tiling.cuts if cut.axis == loops.shared[-1]])
    if copies == 1:
        return []
    partials = _partials(loops.nest.written, copies)
    kernel.partials.update(zip(loops.nest.written, partials, strict=True))
    merge = schedule(rowwise.merging_selection(loops, partials), host_target())
    return [TiledKernel([merge], tiling.tile([merge]))]


def tiled(whole: Kernel, threads: int) -> list[TiledKernel]:
    nests = [schedule(rowwise.prepared(loops, len(whole.nests) == 1), host_target()) for loops in merged_loops(whole)]
    nests = [_ending_early(nests[0])] if len(nests) == 1 else nests
    tiles = tiling.tile(nests)
    if len(whole.parts) > 1 and tiling.is_poor(tiles, nests):
        return [kernel for part in divided(whole) for kernel in tiled(part, threads)]
    if nests[-1].program.effect.kind == "scatter":
        tiles = _with_owners(nests[-1], _in_input_order(nests[-1].loops, tiles), threads)
        if len(nests) == 1:  # nothing has to stay in cache, and each tile starts its prefetching cold
            tiles = tiles._replace(cuts=[*tiles.cuts[:-1], _lengthened(tiles.cuts[-1])])
    if len(nests) == 1 and nests[0].program.effect.kind in ("cumulate", "sort"):
        return [TiledKernel([nest], cuts) for nest, cuts in rowwise.shared_out(nests[0], tiles, threads)]
    kernels = [TiledKernel(nests, tiles)]
    for program, loops in nests:
        if program.effect.kind == "select":
            kernels += _merged_selections(kernels[0], loops)
        reducer, states, reduced = program.effect.reducer, loops.nest.written, loops.meeting
        if reducer is None or (states[0].recomputed and not any(a is not None for a, _ in reduced)):
            continue
        copies = math.prod(cut.chunks for cut in tiles.cuts if cut.axis in dict(reduced))
        if copies == 1 and (program.matrices or all(extent <= SMALL for _, extent in reduced)):
            continue
        kernels[0].merges.append(_merge_program(reducer, tuple([state.dtype for state in states])))
        if copies > 1:
            partials, merge = _merge(reducer, states, copies)
            kernels[0].partials.update(zip(states, partials, strict=True))
            kernels.append(TiledKernel([merge], tiling.tile([merge])))
    return kernels
