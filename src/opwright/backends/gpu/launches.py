"""Turns nests into kernel launches, and gives their temporaries places in one arena."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from opwright.backends.gpu import teams
from opwright.backends.gpu.compact import compact
from opwright.backends.gpu.dialect import Dialect
from opwright.backends.gpu.inline import inlined
from opwright.backends.gpu.rows import Rows, Teams, rows_of, teams_for
from opwright.backends.gpu.rowwise import rowwise
from opwright.backends.gpu.scan import scan
from opwright.backends.gpu.scatter import Scatter
from opwright.backends.gpu.sort import sort
from opwright.backends.gpu.source import FULL, GpuKernel
from opwright.backends.gpu.tiled import Tiled
from opwright.backends.gpu.tiling import tiling_of
from opwright.compiler.group import Kernel, group
from opwright.compiler.loops import Loops, merged_loops
from opwright.compiler.partials import merging_loops
from opwright.compiler.passed import number_buffers
from opwright.compiler.space import Space
from opwright.dtypes import INT64
from opwright.ir.nest import Buffer, Nest
from opwright.ir.nest_printer import spell_nest
from opwright.ir.sizes import SMALL

_MOST_BUFFERS = 48  # OpenCL promises only 1,024 bytes of parameters
_MOST_UNSPLIT = 64  # elements of a row for each thread; sharing out so few would not pay for the second launch
_LEAST_THREADS = FULL // 16  # with fewer, splitting the rows gains more than reading them twice loses


class GpuSchedule(NamedTuple):
    kernels: list[GpuKernel]  # in the order of their launches
    arena: Space
    status: Buffer  # a word in the arena, which a failing check sets
    total: Buffer  # another, for the number of points that a compact nest keeps


def _in_step(nests: Sequence[Loops]) -> list[Rows] | None:
    """The rows through which one team can take all the nests, if there are enough of them."""
    meeting = {axis for loops in nests for axis, reduced in zip(loops.shared, loops.reduced, strict=True) if reduced}
    outer = [axis for axis in nests[0].shared if axis is not None and axis not in meeting]
    found = [Rows(loops, [loops.shared.index(axis) for axis in outer]) for loops in nests]
    if any(loops.nest.effect.record for loops in nests):
        return None
    reductions = [rows for rows in found if rows.loops.nest.effect.kind == "reduce"]
    if not all(rows.loops.reduced[axis] for rows in reductions for axis in rows.inner):
        return None
    if not reductions:  # a thread takes a short row, whose reductions are written out, all by itself
        kept = [axis for axis in outer if nests[0].extents[nests[0].shared.index(axis)] > SMALL]
        found = [Rows(loops, [loops.shared.index(axis) for axis in kept]) for loops in nests]
        return found if 1 < max(rows.length for rows in found) <= SMALL else None
    size, longest = teams_for(found).size, max(rows.length for rows in found)
    return found if found[0].count * size >= _LEAST_THREADS or longest <= _MOST_UNSPLIT * size else None


class _Planner:
    def __init__(self, dialect: Dialect, numbers: Container[Buffer | None]) -> None:
        self.dialect, self.numbers, self.status = dialect, numbers, Buffer((), INT64)
        self.total = Buffer((), INT64)
        self._names: dict[Buffer, int] = {}

    def _teams(self, nests: Sequence[Rows], chosen: Teams) -> GpuKernel:
        summary = "\n".join(f"  {spell_nest(rows.loops.nest, self._names)}" for rows in nests)
        return teams.launch(self.dialect, nests, chosen, self.numbers, self.status, summary)

    def kernel(self, kernel: Kernel) -> Iterator[GpuKernel]:
        nests = merged_loops(kernel)
        if len(nests) == 1:
            yield from self._alone(nests[0])
        elif len(kernel.dimensions) <= _MOST_BUFFERS and not any(map(tiling_of, nests)) and (rows := _in_step(nests)):
            yield self._teams(rows, teams_for(rows))
        else:
            for part in kernel.parts:
                yield from self.kernel(part)

    def _alone(self, loops: Loops) -> Iterator[GpuKernel]:
        if loops.nest.effect.kind == "scatter":
            yield from self._scatter(loops)
            return
        if loops.nest.effect.kind == "scan":
            yield scan(self.dialect, loops, self.numbers, spell_nest(loops.nest, self._names))
            return
        if loops.nest.effect.record:
            yield from rowwise(self.dialect, loops, self.numbers, spell_nest(loops.nest, self._names))
            return
        if loops.nest.effect.kind == "compact":
            yield from compact(self.dialect, loops, self.numbers, self.total, spell_nest(loops.nest, self._names))
            return
        if tiling := tiling_of(loops):
            tiled = Tiled(self.dialect, loops, self.numbers, tiling)
            yield tiled.launch(spell_nest(loops.nest, self._names))
            yield from self._alone(tiled.merging) if tiled.merging else ()
            return
        rows, reducer = rows_of(loops), loops.nest.effect.reducer
        states = [write.buffer for write in loops.writes if write.buffer]
        chosen = teams_for([rows])
        if reducer is None or chosen.parts == 1:
            yield self._teams([rows], chosen)
            return
        partials = [Buffer((chosen.parts, state.nbytes // state.dtype.itemsize), state.dtype) for state in states]
        writes = [write._replace(buffer=partial) for write, partial in zip(loops.writes, partials, strict=True)]
        yield self._teams([rows._replace(loops=replace(loops, writes=writes))], chosen)
        yield from self._alone(merging_loops(reducer, partials, states))

    def _scatter(self, loops: Loops) -> Iterator[GpuKernel]:
        scatter = Scatter(self.dialect, loops, self.numbers)
        for launch in self._alone(scatter.listing()):
            yield launch._replace(summary="list the destinations")
        passes, entries = sort(self.dialect, scatter.entries, scatter.item_bits, scatter.entry_bits)
        yield from passes
        yield from scatter.launches(entries, f"runs of sorted destinations\n  {spell_nest(loops.nest, self._names)}")


def launches(dialect: Dialect, nests: Sequence[Nest], number_positions: Container[int]) -> GpuSchedule:
    numbers = number_buffers(nests, number_positions)
    planner, arena = _Planner(dialect, numbers), Space()
    nests = [replace(n, order=tuple(sorted(n.order))) if n.effect.kind == "compact" else n for n in nests]
    nests = [replace(n, effect=n.effect._replace(kind="reduce")) if n.effect.kind == "contract" else n for n in nests]
    kernels = [launch for kernel in group(inlined(nests)) for launch in planner.kernel(kernel)]
    flag = [planner.status] if any(planner.status in kernel.buffers for kernel in kernels) else []
    uses = [flag, *[kernel.buffers for kernel in kernels], flag]
    arena.place(uses, {b: b.nbytes for buffers in uses for b in buffers if b.role == "temporary"})
    return GpuSchedule(kernels, arena, planner.status, planner.total)
