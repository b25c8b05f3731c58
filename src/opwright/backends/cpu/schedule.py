"""Chooses by cost how a nest's axes go onto the lanes, and makes its program."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from itertools import compress

from opwright.backends.cpu import matrices
from opwright.backends.cpu.program import MOST_STAGED, WINDOWS_AT_ONCE, Copy, Place, Program, Scheduled, Stream
from opwright.backends.cpu.target import Target
from opwright.compiler.dependence import bit_mask, dependence
from opwright.compiler.loops import Loops
from opwright.ir.nest import IN_ORDER, Address, renumbered
from opwright.ir.sizes import LONGEST_RUN, SMALL
from opwright.maths.scalar import Value
from opwright.symbolic.tables import table

_MOST_BODIES = 1024  # lowering interns them, so a new shape or a repeated step finds its own here
_MOST_UNROLLED_COST = 400  # instructions, which compile time limits
_HEAVY = 150  # a body this long has enough independent work without a second vector, and is compiled once
_LIGHT = 6  # a body this short is mostly loop overhead
_MOST_MOVED = 8  # vectors loaded and stored for one register of results; more keep the CPU busy by themselves
_LIGHT_FLAT_MAP = 50  # with no short rows and 32 registers, four chains of maths hide more latency than two
_MOST_SHARING = 8  # results, whose totals all stay in registers

# What a vector costs, in instructions
_SHUFFLE = 1.5
_FINDING_A_ROW = 7
_INDEXED = 3.0  # each lane of a gather or a scatter
_STAGED = 6
_ACROSS_LANES = 12  # combining the lanes of a reduction
_FAR_APART = 256  # bytes between lanes, from which each also misses the cache more often
_STARTING_A_ROW = 6  # starting a loop that runs once


def _step(address: Address, axis: int) -> int | None:
    if not address.strides[axis]:
        return 0
    if address.buffer is None:
        return 1 if address.strides[axis] == 1 else None
    step, misfit = divmod(address.strides[axis], address.buffer.dtype.itemsize)
    return step if not misfit and -1 <= step <= SMALL else None


def _crosses(read: Address, vector: int, axis: int) -> bool:
    """A step of 2 is that of the parts of complex numbers. Staging follows no index, even one that never changes."""
    return read.buffer is not None and not read.indirect and _step(read, vector) is None and _step(read, axis) in (1, 2)


def _shuffles(step: int) -> float:
    """The cost of an access with a small stride, among others that fill the gaps."""
    return 1 + _SHUFFLE * math.log2(step)


@functools.lru_cache(maxsize=_MOST_BODIES)
def _masks(values: tuple[Value, ...], moving: tuple[int, ...]) -> dict[Value, int]:
    return dependence(values, lambda value: moving[value.attr])


class _Scheduler:
    def __init__(self, loops: Loops, target: Target) -> None:
        self.loops, self.target, self.nest = loops, target, loops.nest
        self.has_long_axis = any(extent > SMALL for extent in loops.extents)
        moving = [bit_mask(read.strides) for read in loops.reads]
        self.masks = _masks((*self.nest.values, *self.nest.faults), tuple(moving))
        # The axes along which each access's indirect indices change
        self.jumps = [0] * len(loops.reads)
        for value in self.masks:
            if value.op == "load":
                for index in value.args:
                    self.jumps[value.attr] |= self.masks[index]
        self.scatter_jumps = 0
        for index in self.nest.scatter_indices:
            self.scatter_jumps |= self.masks[index]

    def lanes(self, axis: int) -> int:
        if self.nest.effect.kind in ("sort", "select"):  # those of the keys
            return self.target.vector_bytes // max(self.nest.values[0].dtype.itemsize, 4)
        sizes = [
            value.dtype.itemsize for value, mask in self.masks.items() if mask >> axis & 1 and value.op != "position"
        ]
        written = [
            write.buffer.dtype.itemsize for write in self.loops.writes if write.buffer and not self.nest.effect.reducer
        ]
        return self.target.vector_bytes // max([1, *sizes, *written])

    def lanes_of_scan(self, axis: int) -> int:
        """Each step waits for the one before, so a few carries take several registers each to keep the CPU busy."""
        carries, extent = len(self.nest.values) - len(self.nest.writes) - 1, self.loops.extents[axis]
        if extent <= SMALL:
            return min(self.lanes(axis), 1 << (extent - 1).bit_length())
        return self.lanes(axis) * (1 if self.nest.cost > _HEAVY or carries > 4 else 2 if carries > 1 else 4)

    def work(self, axis: int) -> int:
        """The nest's instructions for each step along `axis`. Finding a row is no part of that."""
        found = sum(1 for jumps in (*self.jumps, self.scatter_jumps) if jumps and not jumps >> axis & 1)
        return max(self.nest.cost - _FINDING_A_ROW * found, 0)

    def is_fixed_row(self, axis: int) -> bool:
        """Each of many short rows is moved as one vector of just its length, which needs no loop."""
        loops, kind = self.loops, self.nest.effect.kind
        jumps = [jumps for jumps in (*self.jumps, self.scatter_jumps) if jumps]
        is_row = not any(each >> axis & 1 for each in jumps) and not loops.reduced[axis]
        is_row = is_row and (bool(jumps) or self.has_long_axis)
        if kind == "cumulate":
            return loops.extents[axis] <= min(SMALL, self.lanes(axis))
        return is_row and 1 < loops.extents[axis] <= SMALL and kind in ("store", "scatter")

    def unrolled_axes(self, vector: int) -> list[int]:
        """Short axes whose elements lie between those of neighbouring lanes, or that share a reduction's loads."""
        loops = self.loops
        gapped = [a for a in loops.addresses if (_step(a, vector) or 0) > 1]
        found: list[int] = []
        cost = self.nest.cost + 1
        for axis in reversed(range(len(loops.extents))):
            fills = any(0 < a.strides[axis] < a.strides[vector] for a in gapped)
            is_row = self.scatter_jumps >> vector & 1 and not found  # which each lane then finds once
            free = axis != vector and not loops.reduced[axis] and not self.scatter_jumps >> axis & 1
            short = loops.extents[axis] <= SMALL and cost * loops.extents[axis] <= _MOST_UNROLLED_COST
            if (fills or is_row or (not found and self._shares_rows(axis, vector))) and free and short:
                found.append(axis)
                cost *= loops.extents[axis]
        return found

    def _shares_rows(self, axis: int, vector: int) -> bool:
        """Whether the few results along `axis` all reduce each of many rows, as with a matrix times a few vectors."""
        loops = self.loops
        others = [a for a, extent in enumerate(loops.extents) if extent > SMALL and not loops.reduced[a]]
        rows = [read for read in loops.reads if read.strides[vector] and any(read.strides[a] for a in others)]
        is_along = self.nest.effect.kind == "reduce" and loops.reduced[vector] and loops.extents[vector] > SMALL
        is_light = self.nest.cost <= _LIGHT and loops.extents[axis] <= _MOST_SHARING and not any(self.jumps)
        return is_along and is_light and bool(rows) and not any(read.strides[axis] for read in rows)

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
        for i, (address, slow) in enumerate(zip(loops.addresses, self.is_lane_by_lane(axis), strict=True)):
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
        start = 0 if self.is_fixed_row(axis) else _STARTING_A_ROW / 2 if reduces and not along else _STARTING_A_ROW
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

    def registers(self, order: Sequence[int], streams: Sequence[Stream], copies: int) -> int:
        """How many a step of the main loop takes; see `Program`."""
        nest, cost, has_many = self.nest, self.work(order[-1]) * copies, self.target.name == "avx512"
        if nest.effect.kind == "select":  # a word of marks for each step
            return 0 if cost > _HEAVY else 64 // self.lanes(order[-1]) if cost <= _LIGHT_FLAT_MAP else 1
        if nest.effect.kind == "cumulate":
            most = LONGEST_RUN // self.lanes(order[-1])
            return 0 if cost > _HEAVY else min(4 if cost <= _LIGHT_FLAT_MAP else 2, most)
        is_serial = any(getattr(value.attr, "is_serial", False) for value in self.masks)
        if is_serial and cost <= _MOST_UNROLLED_COST and nest.effect.kind in ("store", "reduce"):
            # Four registers of 32-bit lanes hide its latency, but a reduction needs room for its states too.
            return min(self.target.vector_bytes // self.lanes(order[-1]), 4 if nest.effect.reducer else 8)
        if cost > _HEAVY:
            return 0
        moved = sum([abs(stream.step or 1) for stream in streams if stream.step != 0])
        if any(self.is_lane_by_lane(order[-1])) or moved > _MOST_MOVED:
            return 1
        if nest.effect.reducer and len(nest.values) > 1 and not has_many:  # 16 registers hold no more states
            return 2
        is_flat_map = nest.effect.kind == "store" and len(order) == 1 and len(nest.reads) == 1 and has_many
        return 4 if cost <= (_LIGHT_FLAT_MAP if is_flat_map else _LIGHT) else 2

    def order(self, vector: int | None) -> tuple[list[int], list[int]]:
        """The axes of the loops, with that of the lanes last; and the unrolled axes."""
        loops, kind = self.loops, self.nest.effect.kind
        vector = self.vector_axis() if vector is None else vector
        unrolled = self.unrolled_axes(vector) if self.has_long_axis and kind not in IN_ORDER else []
        outer = [axis for axis in range(len(loops.extents)) if axis != vector and axis not in unrolled]
        if kind in ("reduce", "scan", "cumulate") and (stepped := [axis for axis in outer if loops.reduced[axis]]):
            tiled = max(stepped, key=lambda axis: (loops.extents[axis] > SMALL, axis))
            outer = [*[axis for axis in outer if axis != tiled], tiled]
        if (crossing := self.crossing_axis(vector)) is not None:
            outer = [*[axis for axis in outer if axis != crossing], crossing]
        return [*outer, vector], unrolled

    def sliding(self, order: Sequence[int]) -> tuple[list[int], int] | None:
        """If it reduces windows that overlap, the order of the axes that `Sliding` needs, and the windows' stride."""
        loops, reducer, (*outer, vector) = self.loops, self.nest.effect.reducer, order
        reduced = [axis for axis in outer if loops.reduced[axis]]
        if len(reduced) < 2 or not reducer or reducer.guess or loops.reduced[vector] or any(self.jumps):
            return None
        short = [a for a in reduced if 2 < loops.extents[a] <= SMALL]
        short = [a for a in short if WINDOWS_AT_ONCE * loops.extents[a] * self.nest.cost <= _MOST_UNROLLED_COST]
        for windows, taps, stride in itertools.product([a for a in outer[::-1] if a not in reduced], short, (1, 2)):
            steps = [(read.strides[windows], read.strides[taps]) for read in loops.reads if read.buffer]
            slides = [step == stride * other for step, other in steps if step and other]
            if slides and all(slides) and reducer.takes_one_pass(tuple([value.dtype for value in self.nest.values])):
                last = [windows, [axis for axis in reduced if axis != taps][-1], taps, vector]
                return [*[axis for axis in outer if axis not in last], *last], stride
        return None

    def vector_axis(self) -> int:
        extents = self.loops.extents
        if self.nest.effect.kind in ("sort", "select"):
            return max([axis for axis, is_reduced in enumerate(self.loops.reduced) if is_reduced])
        if self.nest.effect.kind == "cumulate":
            return len(extents) - 1
        if self.nest.effect.kind == "scan":
            lanes = [axis for axis in reversed(range(len(extents))) if not self.loops.reduced[axis]]
            return min(lanes, key=self.cost)
        if len(extents) == 1 or not self.has_long_axis:
            return len(extents) - 1
        # A scatter's updates stay in order.
        meeting = [axis for axis, meets in enumerate(self.loops.reduced) if meets]
        barred = meeting[:-1] if self.nest.effect.kind == "scatter" else []
        return min([axis for axis in reversed(range(len(extents))) if axis not in barred], key=self.cost)


def _cluster(addresses: Sequence[Address], share_indirect: bool) -> tuple[list[Address], list[Place]]:
    """Addresses that move together and are a few elements apart become one stream."""
    streams: list[Address] = []
    places: MutableMapping[Address, Place] = table()
    families: MutableMapping[Address, list[Address]] = table()
    for address in addresses:
        families.setdefault(address._replace(offset=0), []).append(address)
    for family in families.values():
        first = len(streams)
        for address in sorted(family, key=lambda address: address.offset):
            if address in places:
                continue
            size = address.buffer.dtype.itemsize if address.buffer else 1
            distance, misfit = divmod(address.offset - streams[-1].offset, size) if streams[first:] else (0, 1)
            if misfit or distance >= SMALL or (address.indirect and not share_indirect):
                streams.append(address)
                distance = 0
            places[address] = Place(len(streams) - 1, distance)
    return streams, [places[address] for address in addresses]


@functools.lru_cache(maxsize=_MOST_BODIES)
def _placed(values: tuple[Value, ...], faults: tuple[Value, ...], places: tuple[Place, ...]) -> list[tuple[Value, ...]]:
    placed = renumbered(values + faults, places.__getitem__)
    return [placed[: len(values)], placed[len(values) :]]


def _staged(reads: Sequence[Address], places: Sequence[Place]) -> list[int]:
    """The streams that cross the lanes along the last axis but one, and of which every byte is read."""
    crossing = [number for number, read in enumerate(reads) if _crosses(read, -1, -2)]
    offsets = {number: {place.offset for place in places if place.stream == number} for number in crossing}
    return [n for n in crossing if offsets[n] == set(range(_step(reads[n], -2) or 0))][:MOST_STAGED]


def _taken_whole(loops: Loops, spare: int) -> Loops:
    """The reduced axes are never cut into tiles. `spare` axes of one element stand in for any that the nest lacks."""
    shared = [None if is_reduced else axis for axis, is_reduced in zip(loops.shared, loops.reduced, strict=True)]
    reads, writes = (
        [a._replace(strides=a.strides + (0,) * spare) for a in side] for side in (loops.reads, loops.writes)
    )
    return Loops(
        loops.nest, loops.extents + [1] * spare, loops.reduced + [False] * spare, shared + [None] * spare, reads, writes
    )


def schedule(loops: Loops, target: Target, vector: int | None = None) -> Scheduled:
    nest, kind = loops.nest, loops.nest.effect.kind
    if kind == "contract":
        return matrices.schedule(loops, target)
    is_scan = kind == "scan"
    loops = _taken_whole(loops, int(len(loops.extents) == 1)) if is_scan else loops
    scheduler = _Scheduler(loops, target)
    order, unrolled = scheduler.order(vector)
    vector = order[-1]
    crossing = scheduler.crossing_axis(vector)
    order, stride = (not unrolled and scheduler.sliding(order)) or (order, 0)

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
    registers = scheduler.registers(order, streams, len(points))
    reduced = [loops.reduced[axis] for axis in order]
    copies = tuple(map(body, range(len(points))))
    lanes = scheduler.lanes_of_scan(vector) if is_scan else scheduler.lanes(vector)
    row = loops.extents[vector] * scheduler.is_fixed_row(vector)
    program = Program(
        nest.effect, tuple(reduced), tuple(streams), copies, len(nest.numbers), lanes, registers, row, second_axis
    )
    extents, shared = [loops.extents[axis] for axis in order], [loops.shared[axis] for axis in order]
    if stride:
        program, shared[-3:-1] = replace(program, registers=0, window=(extents[-2], stride)), [None, None]
    return Scheduled(
        program, replace(loops, extents=extents, reduced=reduced, shared=shared, reads=reads, writes=writes)
    )
