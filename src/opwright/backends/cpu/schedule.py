"""Maps a nest's axes to lanes, and strips it of sizes so that one compiled function serves them all."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

from opwright.backends.cpu.target import Target
from opwright.dtypes import DType
from opwright.graph.sizes import SMALL
from opwright.kernels.dependence import bit_mask, dependence
from opwright.kernels.loops import Loops
from opwright.kernels.nest import Address, Effect
from opwright.kernels.printer import spell_values
from opwright.maths.scalar import Rewriter, Value

_MOST_BODIES = 1024  # lowering interns them, so a new shape or a repeated step finds its own here
_MOST_UNROLLED_COST = 400  # instructions, which compile time limits
_HEAVY = 150  # a body this long has enough independent work without a second vector, and is compiled once
_LIGHT = 6  # a body this short is mostly loop overhead
_LIGHT_FLAT_MAP = 50  # with no short rows and 32 registers, four chains of maths hide more latency than two
_MOST_STAGED = 4  # streams
STAGED_ROWS = 128  # in a block; shorter runs would leave memory waiting
STAGED_ROW_BYTES = 1024  # of all streams together
STAGE_BYTES = STAGED_ROWS * (STAGED_ROW_BYTES + 64 * _MOST_STAGED)  # with a line of padding for each

# What a vector costs, in instructions
_SHUFFLE = 1.5
_FINDING_A_ROW = 7
_INDEXED = 3.0  # each lane of a gather or a scatter
_STAGED = 6
_ACROSS_LANES = 12  # combining the lanes of a reduction
_FAR_APART = 256  # bytes between lanes, from which each also misses the cache more often
_SHORT_ROW = 6  # starting a loop that runs once


class Stream(NamedTuple):
    """Memory that the loops move through; several loads or stores may be at fixed distances from it."""

    dtype: DType | None  # None for a position
    swapped: bool
    step: int | None  # in elements along the vector axis; None unless it is -1, 0 or small
    moves: tuple[bool, ...]  # along each axis
    indirect: int
    second_step: int | None = None  # as `step`, along the program's second axis
    indexes_elements: bool = False  # whether its last indirect stride is one element
    is_staged: bool = False  # whether blocks of it are transposed into the thread's scratch, where it has `step`


def plain_stream(dtype: DType, step: int | None) -> Stream:
    """For memory that a schedule keeps for itself."""
    return Stream(dtype, False, step, (), 0)


class Place(NamedTuple):
    stream: int
    offset: int  # in elements


class Copy(NamedTuple):
    """The nest's body at one point of the unrolled axes. A load's attribute is now a `Place`."""

    values: tuple[Value, ...]
    writes: tuple[Place, ...]
    faults: tuple[Value, ...]  # the call fails if one is true


@dataclass(frozen=True)
class Program:
    """The loops run outermost first, and the last is on lanes. A reduction's tiles take its last two, if reduced.

    The arguments are: an extent for each axis; whether the written states hold earlier tiles; the size of the written
    buffer if it may bypass the cache; that of the buffers that it reads through; whether indexed rows are worth
    prefetching; the first destination and the number of destinations that this call owns; where its stages are; the
    numbers; and for each stream its address, a stride for each axis along which it moves, and its indirect strides.
    """

    effect: Effect
    reduced: tuple[bool, ...]
    streams: tuple[Stream, ...]
    copies: tuple[Copy, ...]
    numbers: int
    lanes: int  # in one register
    registers: int  # in each step of the main loop; 0 if the masked loop does everything
    row: int = 0  # the extent of the last axis, if it is compiled in
    # On the lanes for a while: the last along which a scatter cannot update whole vectors; or that of the rows of a
    # reduction or a gather
    second_axis: int = -1
    ends_early: bool = False  # whether its launch has nothing more to do once the one state is final

    @property
    def is_staged(self) -> bool:
        return any(stream.is_staged for stream in self.streams)

    @property
    def text(self) -> str:
        header = (self.effect, self.reduced, self.streams, self.numbers, self.lanes, self.registers)
        body = spell_values([value for copy in self.copies for value in (*copy.values, *copy.faults)])
        writes = [(copy.writes, len(copy.faults)) for copy in self.copies]
        return f"{header} {self.row} {self.second_axis} {self.ends_early} {writes}\n{body}"


class Scheduled(NamedTuple):
    program: Program
    loops: Loops  # in the program's order; its reads and then its writes are the program's streams


def _step(address: Address, axis: int) -> int | None:
    if not address.strides[axis]:
        return 0
    if address.buffer is None:
        return 1 if address.strides[axis] == 1 else None
    step, misfit = divmod(address.strides[axis], address.buffer.dtype.itemsize)
    return step if not misfit and -1 <= step <= SMALL else None


def _crosses(read: Address, vector: int, axis: int) -> bool:
    """A step of 2 is that of the parts of complex numbers."""
    return read.buffer is not None and _step(read, vector) is None and _step(read, axis) in (1, 2)


def _shuffles(step: int) -> float:
    """The cost of an access with a small stride, among others that fill the gaps."""
    return 1 + _SHUFFLE * math.log2(step)


@functools.lru_cache(maxsize=_MOST_BODIES)
def _masks(values: tuple[Value, ...], moving: tuple[int, ...]) -> dict[Value, int]:
    return dependence(values, lambda value: moving[value.attr])


class _Scheduler:
    def __init__(self, loops: Loops, target: Target) -> None:
        self.loops, self.target, self.nest = loops, target, loops.nest
        moving = [bit_mask(read.strides) for read in loops.reads]
        self.masks = _masks((*self.nest.values, *self.nest.faults), tuple(moving))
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
        sizes = [
            value.dtype.itemsize for value, mask in self.masks.items() if mask >> axis & 1 and value.op != "position"
        ]
        written = [
            write.buffer.dtype.itemsize for write in self.loops.writes if write.buffer and not self.nest.effect.reducer
        ]
        return self.target.vector_bytes // max([1, *sizes, *written])

    def work(self, axis: int) -> int:
        """The nest's instructions for each step along `axis`. Finding a row is no part of that."""
        found = sum(1 for jumps in (*self.jumps, self.scatter_jumps) if jumps and not jumps >> axis & 1)
        return max(self.nest.cost - _FINDING_A_ROW * found, 0)

    def is_fixed_row(self, axis: int) -> bool:
        """Each of many short rows is moved as one vector of just its length, which needs no loop."""
        loops, kind = self.loops, self.nest.effect.kind
        jumps = [jumps for jumps in (*self.jumps, self.scatter_jumps) if jumps]
        is_row = not any(each >> axis & 1 for each in jumps) and not loops.reduced[axis]
        is_row = is_row and (bool(jumps) or max(loops.extents) > SMALL)
        return is_row and 1 < loops.extents[axis] <= SMALL and kind in ("store", "scatter")

    def unrolled_axes(self, vector: int) -> list[int]:
        """Short axes whose elements lie between those of neighbouring lanes."""
        loops = self.loops
        gapped = [a for a in (*loops.reads, *loops.writes) if (_step(a, vector) or 0) > 1]
        found: list[int] = []
        cost = self.nest.cost + 1
        for axis in reversed(range(len(loops.extents))):
            fills = any(0 < a.strides[axis] < a.strides[vector] for a in gapped)
            is_row = self.scatter_jumps >> vector & 1 and not found  # which each lane then finds once
            free = axis != vector and not loops.reduced[axis] and not self.scatter_jumps >> axis & 1
            short = loops.extents[axis] <= SMALL and cost * loops.extents[axis] <= _MOST_UNROLLED_COST
            if (fills or is_row) and free and short:
                found.append(axis)
                cost *= loops.extents[axis]
        return found

    def crossing_axis(self, vector: int) -> int | None:
        """A long axis along which a map has packed reads whose lanes lie far apart."""
        loops = self.loops
        if self.nest.effect.kind != "store" or any(self.jumps) or loops.extents[vector] <= SMALL:
            return None
        long = [axis for axis, extent in enumerate(loops.extents) if extent > SMALL]
        return next((axis for read in loops.reads for axis in long if _crosses(read, vector, axis)), None)

    def is_lane_by_lane(self, axis: int) -> list[bool]:
        """For each read and then each write, whether its lanes have to be moved one at a time."""
        loops, crossing = self.loops, self.crossing_axis(axis)
        reads = [
            read.buffer is not None
            and (bool(jumps >> axis & 1) or _step(read, axis) is None)
            and not (crossing is not None and _crosses(read, axis, crossing))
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
                each = lanes * (_INDEXED if address.indirect else 2.0 if is_write else 1.0)
                each += lanes * (abs(address.strides[axis]) >= _FAR_APART)
            elif address.buffer and _step(address, axis) is None:
                each = _STAGED
            else:
                each = 0.5 if step == 0 else 1 if step <= 1 else max(_shuffles(step), step / together)
            is_hoisted = reduces and not loops.reduced[axis] and not any(compress(address.strides, loops.reduced))
            cost += each / (8 if is_hoisted or (is_write and reduces) else 1)
        along = reduces and loops.reduced[axis]
        if extent > SMALL:
            return (cost + along * _ACROSS_LANES / 8) / lanes
        # A reduction across the lanes has its own loop inside this one.
        start = 0 if self.is_fixed_row(axis) else _SHORT_ROW / 2 if reduces and not along else _SHORT_ROW
        return (cost * math.ceil(extent / lanes) + start + along * _ACROSS_LANES) / extent

    def second_axis(self, order: Sequence[int]) -> int:
        """The place in `order` of the axis that is on the lanes for a while, or -1."""
        loops, kind, vector = self.loops, self.nest.effect.kind, order[-1]
        if kind == "scatter":
            jumping = [place for place, axis in enumerate(order) if self.scatter_jumps >> axis & 1]
            return len(order) - 1 if loops.reduced[vector] else max(jumping, default=-1)
        if len(order) < 2 or loops.extents[rows := order[-2]] <= SMALL:
            return -1
        # Rows are found and checked before the loop along them is open.
        jumps = functools.reduce(operator.or_, self.jumps, 0)
        changes = functools.reduce(operator.or_, [self.masks[fault] for fault in self.nest.faults], jumps)
        gathers_rows = kind == "store" and jumps >> rows & 1 and not changes >> vector & 1
        return (
            len(order) - 2
            if gathers_rows or (kind == "reduce" and loops.reduced[vector] and not loops.reduced[rows])
            else -1
        )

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


@functools.lru_cache(maxsize=_MOST_BODIES)
def _placed(values: tuple[Value, ...], faults: tuple[Value, ...], places: tuple[Place, ...]) -> list[tuple[Value, ...]]:
    def placed(value: Value) -> Value | None:
        if value.op not in ("load", "position") or isinstance(value.attr, Place):
            return None
        return Value(value.op, value.dtype, value.args, places[value.attr])

    rewrite = Rewriter(placed)
    return [tuple(map(rewrite, values)), tuple(map(rewrite, faults))]


def _staged(reads: Sequence[Address], places: Sequence[Place]) -> list[int]:
    """The streams that cross the lanes along the last axis but one, and of which every byte is read."""
    crossing = [number for number, read in enumerate(reads) if _crosses(read, -1, -2)]
    offsets = {number: {place.offset for place in places if place.stream == number} for number in crossing}
    return [n for n in crossing if offsets[n] == set(range(_step(reads[n], -2) or 0))][:_MOST_STAGED]


def schedule(loops: Loops, target: Target, vector: int | None = None) -> Scheduled:
    nest, scheduler = loops.nest, _Scheduler(loops, target)
    vector = scheduler.vector_axis() if vector is None else vector
    unrolled = scheduler.unrolled_axes(vector) if max(loops.extents) > SMALL else []
    outer = [axis for axis in range(len(loops.extents)) if axis != vector and axis not in unrolled]
    if nest.effect.kind == "reduce" and (stepped := [axis for axis in outer if loops.reduced[axis]]):
        tiled = max(stepped, key=lambda axis: (loops.extents[axis] > SMALL, axis))
        outer = [*[axis for axis in outer if axis != tiled], tiled]
    if (crossing := scheduler.crossing_axis(vector)) is not None:
        outer = [*[axis for axis in outer if axis != crossing], crossing]
    order = [*outer, vector]

    def at(address: Address, point: Sequence[int]) -> Address:
        offset = address.offset + sum(i * address.strides[axis] for axis, i in zip(unrolled, point, strict=True))
        return address._replace(offset=offset, strides=tuple([address.strides[axis] for axis in order]))

    points = list(itertools.product(*[range(loops.extents[axis]) for axis in unrolled]))
    reads, read_places = _cluster([at(read, point) for point in points for read in loops.reads], False)
    writes, write_places = _cluster([at(write, point) for point in points for write in loops.writes], True)

    def body(copy: int) -> Copy:
        mine = write_places[copy * len(loops.writes) : (copy + 1) * len(loops.writes)]
        places = tuple([Place(len(reads) + stream, offset) for stream, offset in mine])
        read = tuple(read_places[copy * len(loops.reads) : (copy + 1) * len(loops.reads)])
        values, faults = _placed(nest.values, nest.faults, read)
        return Copy((), (), values + faults) if nest.effect.kind == "require" else Copy(values, places, faults)

    second_axis = scheduler.second_axis(order)
    streams = [
        Stream(
            address.buffer.dtype if address.buffer else None,
            bool(address.buffer and address.buffer.swapped),
            _step(address, -1),
            tuple([stride != 0 for stride in address.strides]),
            len(address.indirect),
            _step(address, second_axis)
            if second_axis >= 0 and (second_axis == len(order) - 1 or not address.strides[-1])
            else None,
            bool(address.buffer and address.indirect[-1:] == (address.buffer.dtype.itemsize,)),
        )
        for address in (*reads, *writes)
    ]
    for number in _staged(reads, read_places) if crossing is not None else ():
        streams[number] = streams[number]._replace(step=_step(reads[number], -2), is_staged=True)
    cost = scheduler.work(vector) * len(points)
    vectors = sum([abs(stream.step or 1) for stream in streams if stream.step != 0])  # moved in a step of one register
    one_register = any(scheduler.is_lane_by_lane(vector)) or vectors > 8
    is_flat_map = nest.effect.kind == "store" and len(order) == 1 and len(nest.reads) == 1 and target.name == "avx512"
    light = _LIGHT_FLAT_MAP if is_flat_map else _LIGHT
    if nest.effect.reducer and len(nest.values) > 1 and target.name != "avx512":  # 16 registers hold no more states
        light = 0
    registers = 0 if cost > _HEAVY else 1 if one_register else 4 if cost <= light else 2
    reduced = [loops.reduced[axis] for axis in order]
    copies = tuple(map(body, range(len(points))))
    lanes, row = scheduler.lanes(vector), loops.extents[vector] * scheduler.is_fixed_row(vector)
    program = Program(
        nest.effect, tuple(reduced), tuple(streams), copies, len(nest.numbers), lanes, registers, row, second_axis
    )
    extents, shared = [loops.extents[axis] for axis in order], [loops.shared[axis] for axis in order]
    return Scheduled(
        program, replace(loops, extents=extents, reduced=reduced, shared=shared, reads=reads, writes=writes)
    )
