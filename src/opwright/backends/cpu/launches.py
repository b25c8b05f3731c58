"""Turns nests into launches: compiled functions with their tiles and arguments, and room for their temporaries."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opwright.backends.cpu import counting
from opwright.backends.cpu.arguments import Binder, Sum
from opwright.backends.cpu.loading import compiled
from opwright.backends.cpu.program import Scheduled
from opwright.backends.cpu.repack import repacked
from opwright.backends.cpu.tiled import TiledKernel, tiled
from opwright.backends.cpu.tiling import Tiling
from opwright.compiler.checks import with_checks_inside
from opwright.compiler.group import group
from opwright.compiler.space import Space
from opwright.ir import limits
from opwright.ir.nest import Buffer, Nest
from opwright.symbolic.size import maximum


class NestRun(NamedTuple):
    scheduled: Scheduled
    library: Any  # keeps the code loaded
    arguments: list[Sum]


class Launch(NamedTuple):
    tiling: Tiling
    calls: list[NestRun]


@dataclass
class CpuSchedule:
    steps: list[Launch] = field(default_factory=list)
    arena_bytes: int = 0
    scratch_bytes: int = 0  # for each thread
    counts: tuple[int, int] = (0, 0)  # where the arena has counts that decide the results' length, and how many
    spares: list[Any] = field(default_factory=list)  # code that other sizes need, kept loaded so that none compiles

    def add(self, launch: Launch, apart: bool) -> None:
        """Kernels of one tile follow each other in one launch, which saves a tiny call a third of its time."""
        if self.steps and not (apart or launch.tiling.cuts or self.steps[-1].tiling.cuts):
            tiles, calls = self.steps.pop()
            time = tiles.nanoseconds + launch.tiling.nanoseconds
            launch = Launch(tiles._replace(nanoseconds=time), calls + launch.calls)
        self.steps.append(launch)


def _local_buffers(kernel: TiledKernel, kernels_using: Counter[Buffer]) -> set[Buffer]:
    """The temporaries that no other kernel needs, and of which a tile reads only its own part."""
    read = {address.buffer for _, loops in kernel.nests for address in loops.reads}
    written = [b for program, loops in kernel.nests if program.effect.kind != "scatter" for b in loops.nest.written]
    return {b for b in written if b.recomputed or (b.role == "temporary" and kernels_using[b] == 1 and b in read)}


def launches(nests: Sequence[Nest], threads: int, flat_length: int | None = None) -> CpuSchedule:
    """With `flat_length`, the one axis has that extent only as an example, and takes another from each call."""
    ending: list[TiledKernel] = []
    if sum(buffer.role == "input" for nest in nests for buffer in nest.written) > 1:
        from opwright.backends.cpu.updates import with_merged_updates  # other programs start sooner without it

        nests = with_merged_updates(nests)
    if nests and nests[-1].effect.kind == "compact":
        *nests, compact = counting.with_packed_mask(nests)
        *phases, counts = counting.phases(compact)
        ending = [TiledKernel([scheduled], tiles, {}, per_tile) for scheduled, tiles, per_tile in phases]
    kernels, *others = (
        [part for each in group(way) for part in tiled(each, threads)] for way in repacked(with_checks_inside(nests))
    )
    spares = [nest.program for kernel in itertools.chain(*others) for nest in kernel.nests]
    spares += [merge for kernel in itertools.chain(kernels, *others) for merge in kernel.merges]
    kernels += ending
    nest_runs = [nest for kernel in kernels for nest in kernel.nests]
    limits.admit_code({program: loops.nest.cost * len(program.copies) for program, loops in nest_runs})
    kernels_using = Counter(buffer for kernel in kernels for buffer in set(kernel.buffers))
    local = [_local_buffers(kernel, kernels_using) for kernel in kernels]
    uses = [[b for b in kernel.buffers if b not in mine] for kernel, mine in zip(kernels, local, strict=True)]
    arena = Space()
    arena.place(uses, {b: b.nbytes for buffers in uses for b in buffers if b.role == "temporary"})
    result = CpuSchedule(arena_bytes=arena.size, counts=(arena.offsets[counts], counts.shape[0]) if ending else (0, 0))
    result.spares = list(map(compiled, spares))
    for kernel, mine in zip(kernels, local, strict=True):
        binder = Binder(kernel, mine, arena, flat_length)
        calls = [NestRun(nest, compiled(nest.program), binder.arguments(*nest)) for nest in kernel.nests]
        result.add(Launch(kernel.tiling, calls), apart=kernel in ending[-1:])
        stage_bytes = functools.reduce(maximum, [nest.stage_bytes for nest in kernel.nests])
        result.scratch_bytes = maximum(result.scratch_bytes, binder.scratch.size + stage_bytes)
    return result
