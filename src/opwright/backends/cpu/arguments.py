"""The arguments of a compiled nest, as sums that the executor evaluates for each tile."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from opwright.backends.cpu.program import Program
from opwright.backends.cpu.tiled import FAR_BYTES, TiledKernel
from opwright.backends.cpu.tiling import BLOCKS, OWNERS, Cut
from opwright.compiler.loops import Loops
from opwright.compiler.packing import extremes
from opwright.compiler.space import Space
from opwright.ir.nest import Address, Buffer
from opwright.ir.sizes import SMALL
from opwright.symbolic.size import maximum, minimum, one_if_less

_FAR_ROWS_BYTES = 6 << 20  # long rows come from the last-level cache fast enough


class TileVariable(NamedTuple):
    """Something about the current tile along one cut: its "start", "size", "chunk", or "step" within the chunk."""

    cut: int
    name: str


# A buffer's address, a `TileVariable`, "arena" or "scratch" (the thread's own), or "length": of a flat plan or a count
Variable: TypeAlias = Hashable


class Sum(NamedTuple):
    constant: int
    terms: Sequence[tuple[Variable, int]] = ()


def _is_far(loops: Loops) -> int:
    """1 if some rows are likely to be missing from the cache when they are needed."""
    is_scatter, accesses = loops.nest.effect.kind == "scatter", loops.addresses
    long_rows = loops.extents[-1] > SMALL and not (is_scatter and loops.reduced[-1])
    sizes = [a.buffer.nbytes for a in accesses if a.buffer and (a.indirect or (is_scatter and long_rows))]
    return one_if_less(_FAR_ROWS_BYTES if long_rows else FAR_BYTES, functools.reduce(maximum, sizes, 0))


def _cached_bytes(buffer: Buffer) -> int:
    """Roughly, since some of the gaps between its elements come along with them."""
    low, high = extremes(buffer, 0) if buffer.strides else (0, buffer.nbytes)
    return minimum(high - low, 2 * buffer.nbytes)


def _outside_lanes(kernel: TiledKernel, local: set[Buffer]) -> set[int]:
    """The cut axes of a kernel of products that lie beyond the lanes' axis in all its local buffers."""
    if not any(program.matrices for program, _ in kernel.nests):
        return set()
    used = [(a.strides, loops.shared) for _, loops in kernel.nests for a in loops.addresses if a.buffer in local]
    axes = [cut.axis for cut in kernel.tiling.cuts if cut.axis != OWNERS]
    return {axis for axis in axes if all(abs(steps[names.index(axis)]) > abs(steps[-1]) for steps, names in used)}


class Binder:
    """Makes the arguments of one kernel's nests."""

    def __init__(self, kernel: TiledKernel, local: set[Buffer], arena: Space, flat_length: int | None) -> None:
        self.kernel, self.arena, self.flat_length = kernel, arena, flat_length
        self.cuts = kernel.tiling.cuts
        self._outside_lanes = _outside_lanes(kernel, local)
        # A local buffer holds one tile: (the bytes in the whole of a cut dimension, the bytes in a tile of it)
        self.folds: dict[Buffer, list[tuple[int, int]]] = {}
        for _, loops in kernel.nests:
            for write in loops.writes:
                if write.buffer and write.buffer in local:
                    cuts = [(write.strides[loops.shared.index(cut.axis)], cut) for cut in self.cuts if self._folds(cut)]
                    folds = [(stride * cut.extent, stride * cut.tile) for stride, cut in cuts]
                    self.folds[write.buffer] = sorted(folds, reverse=True)
        self.scratch = Space()
        sizes = {buffer: self._folded(buffer, buffer.nbytes) for buffer in self.folds}
        self.scratch.place([loops.nest.buffers for _, loops in kernel.nests], sizes)

    def _folds(self, cut: Cut) -> bool:
        """A short dimension is kept whole where its extent may be compiled into a stride."""
        return cut.axis != OWNERS and (cut.extent > SMALL or cut.axis in self._outside_lanes)

    def _folded(self, buffer: Buffer | None, distance: int) -> int:
        for whole, tile in self.folds.get(buffer, ()) if buffer else ():
            distance -= (distance + whole // 2) // whole * (whole - tile)
        return distance

    def _pointer(self, address: Address, loops: Loops, is_write: bool) -> Sum:
        buffer = address.buffer
        offset = self._folded(buffer, address.offset)
        terms: list[tuple[Variable, int]] = []
        partial = self.kernel.partials.get(buffer) if buffer and is_write else None
        distance = buffer.nbytes if buffer else 0
        for position, cut in enumerate(self.cuts):
            if cut.axis == OWNERS or (buffer in self.folds and self._folds(cut)):
                continue
            if buffer in self.kernel.per_tile:
                terms.append((TileVariable(position, "chunk"), self.kernel.per_tile[buffer]))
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
        if len(set(written)) != 1 or written[0].role == "temporary" or any(r.buffer is written[0] for r in loops.reads):
            return Sum(0)
        if written[0].role == "input":  # a write may change a small part of it, which is then soon read
            return self._bytes(math.prod(loops.nest.extents) * written[0].dtype.itemsize)
        return self._bytes(written[0].nbytes)

    def _read_bytes(self, loops: Loops) -> Sum:
        buffers = {read.buffer for read in loops.reads if read.buffer and not read.indirect} - self.folds.keys()
        if len(buffers.intersection(loops.nest.written)) > 1:
            return Sum(0)  # with several arrays updated in place, the hardware's own prefetching does better
        return self._bytes(minimum(sum(map(_cached_bytes, buffers)), 1 << 62))  # a recomputed buffer has any size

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
        sums += [of_tile(BLOCKS, "chunk", 0) if BLOCKS in cut_at else of_tile(OWNERS, "start", 0)]
        sums += [of_tile(OWNERS, "size", 0)]
        sums += [
            Sum(self.scratch.size, [("scratch", 1)] * bool(program.is_staged or program.routines)),
            *map(Sum, loops.nest.numbers),
        ]
        for position, address in enumerate(loops.addresses):
            sums.append(self._pointer(address, loops, position >= len(loops.reads)))
            strides = (*filter(None, address.strides), *address.indirect)
            sums += [Sum(self._folded(address.buffer, stride)) for stride in strides]
        return sums
