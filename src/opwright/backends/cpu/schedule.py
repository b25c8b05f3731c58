"""Maps a nest's axes to lanes, and strips it of sizes so that one compiled function serves them all."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opwright.backends.cpu.target import Target
from opwright.dtypes import DType
from opwright.graph.sizes import SMALL
from opwright.kernels.loops import Loops
from opwright.kernels.nest import Address, Effect
from opwright.kernels.printer import spell_values
from opwright.maths.scalar import Rewriter, Value, walk

_MOST_UNROLLED_COST = 400  # instructions, which compile time limits
_HEAVY = 150  # a body this long has enough independent work without a second vector, and is compiled once
_LIGHT = 6  # a body this short is mostly loop overhead

# What a vector costs, in instructions
_SHUFFLED = 2.5  # an access with a small stride, among others that fill the gaps
_ACROSS_LANES = 12  # combining the lanes of a reduction
_SHORT_ROW = 6  # starting a loop that runs once


class Stream(NamedTuple):
    """Memory that the loops move through; several loads or stores may be at fixed distances from it."""

    dtype: DType | None  # None for a position
    swapped: bool
    step: int | None  # in elements along the vector axis; None unless it is -1, 0 or small
    moves: tuple[bool, ...]  # along each axis
    indirect: int


class Place(NamedTuple):
    stream: int
    offset: int  # in elements


class Copy(NamedTuple):
    """The nest's body at one point of the unrolled axes. A load's attribute is now a `Place`."""

    values: tuple[Value, ...]
    writes: tuple[Place, ...]


@dataclass(frozen=True)
class Program:
    """The loops run outermost first, and the last is on lanes. A reduction's tiles run along its last reduced.

    The arguments are: an extent for each axis; whether the written states hold earlier tiles; the size of
    the written buffer if it may bypass the cache; the first destination and the number of destinations
    that this call owns; the numbers; and for each stream its address, a stride for each axis along which it
    moves, and its indirect strides.
    """

    effect: Effect
    reduced: tuple[bool, ...]
    streams: tuple[Stream, ...]
    copies: tuple[Copy, ...]
    numbers: int
    lanes: int  # in one register
    registers: int  # in each step of the main loop; 0 if the masked loop does everything

    @property
    def text(self) -> str:
        header = (self.effect, self.reduced, self.streams, self.numbers, self.lanes, self.registers)
        body = spell_values([value for copy in self.copies for value in copy.values])
        return f"{header} {[copy.writes for copy in self.copies]}\n{body}"


class Scheduled(NamedTuple):
    program: Program
    loops: Loops  # in the program's order; its reads and then its writes are the program's streams


def dependence(roots: Sequence[Value], moves: Callable[[Value], int]) -> dict[Value, int]:
    """For each value, a bit for each axis along which it changes. `moves` gives them for a read."""
    masks: dict[Value, int] = {}
    for value in walk(roots):
        mask = moves(value) if value.op in ("load", "position") else 0
        for arg in value.args:
            mask |= masks[arg]
        masks[value] = mask
    return masks


def bit_mask(flags: Sequence[int]) -> int:
    return sum([1 << axis for axis, flag in enumerate(flags) if flag])


def _step(address: Address, axis: int) -> int | None:
    if not address.strides[axis]:
        return 0
    if address.buffer is None:
        return None
    step, misfit = divmod(address.strides[axis], address.buffer.dtype.itemsize)
    return step if not misfit and -1 <= step <= SMALL else None


class _Scheduler:
    def __init__(self, loops: Loops, target: Target) -> None:
        self.loops, self.target, self.nest = loops, target, loops.nest
        moving = [bit_mask(read.strides) for read in loops.reads]
        self.masks = dependence(self.nest.values, lambda value: moving[value.attr])
        # The axes along which each access's indirect indices change
        self.jumps = [0] * len(loops.reads)
        for value in self.masks:
            if value.op == "load":
                for index in value.args:
                    self.jumps[value.attr] |= self.masks[index]
        self.scatter_jumps = 0
        for index in self.nest.values[1:] if self.nest.effect.kind == "scatter" else ():
            self.scatter_jumps |= self.masks[index]

    def lanes(self, axis: int) -> int:
        sizes = [value.dtype.itemsize for value, mask in self.masks.items() if mask >> axis & 1]
        written = [write.buffer.dtype.itemsize for write in self.loops.writes if write.buffer]
        return self.target.vector_bytes // max([1, *sizes, *written])

    def unrolled_axes(self, vector: int) -> list[int]:
        """Short axes whose elements lie between those of neighbouring lanes."""
        loops = self.loops
        gapped = [a for a in (*loops.reads, *loops.writes) if (_step(a, vector) or 0) > 1]
        found, cost = [], self.nest.cost + 1
        for axis in reversed(range(len(loops.extents))):
            fills = any(0 < a.strides[axis] < a.strides[vector] for a in gapped)
            free = not loops.reduced[axis] and not self.scatter_jumps >> axis & 1
            if fills and free and loops.extents[axis] <= SMALL and cost * loops.extents[axis] <= _MOST_UNROLLED_COST:
                found.append(axis)
                cost *= loops.extents[axis]
        if self.scatter_jumps >> vector & 1:  # each lane finds its row once
            last = len(loops.extents) - 1
            short = loops.extents[last] <= SMALL and cost * loops.extents[last] <= _MOST_UNROLLED_COST
            if short and last not in found and not loops.reduced[last] and not self.scatter_jumps >> last & 1:
                found.append(last)
        return found

    def is_lane_by_lane(self, axis: int) -> list[bool]:
        """For each read and then each write, whether its lanes have to be moved one at a time."""
        loops = self.loops
        reads = [
            read.buffer is not None and (bool(jumps >> axis & 1) or _step(read, axis) is None)
            for read, jumps in zip(loops.reads, self.jumps, strict=True)
        ]
        if self.nest.effect.kind == "scatter":
            return [*reads, bool(self.scatter_jumps >> axis & 1) or _step(loops.writes[0], axis) != 1]
        return [*reads, *[_step(write, axis) is None for write in loops.writes]]

    def cost(self, axis: int) -> float:
        """Instructions for each point if `axis` is on the lanes."""
        loops, lanes = self.loops, self.lanes(axis)
        extent, copies = loops.extents[axis], math.prod(loops.extents[a] for a in self.unrolled_axes(axis))
        reduces = self.nest.effect.kind == "reduce"
        cost: float = self.nest.cost
        for i, (address, slow) in enumerate(
            zip((*loops.reads, *loops.writes), self.is_lane_by_lane(axis), strict=True)
        ):
            is_write = i >= len(loops.reads)
            step = _step(address, axis) or 0
            together = copies * sum(other.buffer is address.buffer for other in loops.reads) if not is_write else copies
            if slow or (is_write and step > together):
                each = lanes * (2.0 if is_write else 1.0)
            else:
                each = 0.5 if step == 0 else 1 if step <= 1 else max(_SHUFFLED, step / together)
            cost += each / (8 if is_write and reduces else 1)
        along = reduces and loops.reduced[axis]
        if extent > SMALL:
            return (cost + along * _ACROSS_LANES / 8) / lanes
        return (cost * math.ceil(extent / lanes) + _SHORT_ROW + along * _ACROSS_LANES) / extent

    def vector_axis(self) -> int:
        extents = self.loops.extents
        if len(extents) == 1 or max(extents) <= SMALL:
            return len(extents) - 1
        # A scatter's updates stay in order.
        meeting = [axis for axis, meets in enumerate(self.loops.reduced) if meets]
        barred = meeting[:-1] if self.nest.effect.kind == "scatter" else []
        return min([axis for axis in reversed(range(len(extents))) if axis not in barred], key=self.cost)


def _cluster(addresses: Sequence[Address], share_indirect: bool) -> tuple[list[Address], list[Place]]:
    """Addresses that move together and are a few elements apart become one stream."""
    streams: list[Address] = []
    places: dict[Address, Place] = {}
    families: dict[Address, list[Address]] = {}
    for address in addresses:
        families.setdefault(address._replace(offset=0), []).append(address)
    for family in families.values():
        first = len(streams)
        for address in sorted(set(family), key=lambda address: address.offset):
            size = address.buffer.dtype.itemsize if address.buffer else 1
            distance, misfit = divmod(address.offset - streams[-1].offset, size) if streams[first:] else (0, 1)
            if misfit or distance >= SMALL or (address.indirect and not share_indirect):
                streams.append(address)
                distance = 0
            places[address] = Place(len(streams) - 1, distance)
    return streams, [places[address] for address in addresses]


def schedule(loops: Loops, target: Target, vector: int | None = None) -> Scheduled:
    nest, scheduler = loops.nest, _Scheduler(loops, target)
    vector = scheduler.vector_axis() if vector is None else vector
    unrolled = scheduler.unrolled_axes(vector) if max(loops.extents) > SMALL else []
    outer = [axis for axis in range(len(loops.extents)) if axis != vector and axis not in unrolled]
    if nest.effect.kind == "reduce" and not loops.reduced[vector]:
        stepped = [axis for axis in outer if loops.reduced[axis]]
        tiled = max(stepped, key=lambda axis: (loops.extents[axis] > SMALL, axis))
        outer = [*[axis for axis in outer if axis != tiled], tiled]
    order = [*outer, vector]

    def at(address: Address, point: Sequence[int]) -> Address:
        offset = address.offset + sum(i * address.strides[axis] for axis, i in zip(unrolled, point, strict=True))
        return address._replace(offset=offset, strides=tuple([address.strides[axis] for axis in order]))

    points = list(itertools.product(*[range(loops.extents[axis]) for axis in unrolled]))
    reads, read_places = _cluster([at(read, point) for point in points for read in loops.reads], False)
    writes, write_places = _cluster([at(write, point) for point in points for write in loops.writes], True)

    def body(copy: int) -> Copy:
        def placed(value: Value) -> Value | None:
            if value.op not in ("load", "position") or isinstance(value.attr, Place):
                return None
            return Value(value.op, value.dtype, value.args, read_places[copy * len(loops.reads) + value.attr])

        mine = write_places[copy * len(loops.writes) : (copy + 1) * len(loops.writes)]
        places = tuple([Place(len(reads) + stream, offset) for stream, offset in mine])
        return Copy(tuple(map(Rewriter(placed), nest.values)), places)

    streams = [
        Stream(
            address.buffer.dtype if address.buffer else None,
            bool(address.buffer and address.buffer.swapped),
            _step(address, -1),
            tuple([stride != 0 for stride in address.strides]),
            len(address.indirect),
        )
        for address in (*reads, *writes)
    ]
    cost = nest.cost * len(points)
    one_register = any(scheduler.is_lane_by_lane(vector)) or len(reads) + len(writes) > 8
    registers = 0 if cost > _HEAVY else 1 if one_register else 4 if cost <= _LIGHT else 2
    reduced = [loops.reduced[axis] for axis in order]
    copies = tuple(map(body, range(len(points))))
    program = Program(
        nest.effect, tuple(reduced), tuple(streams), copies, len(nest.numbers), scheduler.lanes(vector), registers
    )
    extents, shared = [loops.extents[axis] for axis in order], [loops.shared[axis] for axis in order]
    return Scheduled(
        program, replace(loops, extents=extents, reduced=reduced, shared=shared, reads=reads, writes=writes)
    )
