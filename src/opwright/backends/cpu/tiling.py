"""Cuts a kernel into tiles that fit the cache, and into blocks for the threads.

Neither depends on the number of threads or on an address, so the bits of a reduction do not either.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opwright.backends.cpu import product_tiles
from opwright.backends.cpu.matrices import side_lengths
from opwright.backends.cpu.program import LEAST_BATCH, LONG_ROW, STAGED_ROWS, WINDOWS_AT_ONCE, Scheduled
from opwright.backends.cpu.target import LINE
from opwright.compiler.loops import Loops
from opwright.ir.kinds.rowwise import Order
from opwright.ir.nest import Address
from opwright.ir.sizes import SMALL
from opwright.symbolic.size import is_symbolic, maximum, minimum, one_if_less

_NS_PER_INSTRUCTION = 0.25  # of a vector instruction
_NS_PER_FMA, _NS_PER_PRODUCT = 0.14, 50  # of a contraction's vector, and of starting it
_PACKING_ROWS = 8  # multiplying so many takes as long as fetching the right operand
_NS_PER_BYTE = 0.012  # through the second-level cache
_NS_PER_LANE = 0.4  # of an access whose lanes are moved one at a time
_TILE_NS = 3000  # a nest's share of a tile; starting it takes about 20 ns
_TILE_BYTES = 128 << 10  # leaves room in the second-level cache
_MOST_TILE_BYTES = 4 << 20  # beyond this nothing is still in cache for the next nest
_NEIGHBOURS = 16  # in a long chain of nests, a buffer is mostly read within this many
_LEAST_ALONG_LANES = 256  # elements; a multiple of every vector width
_FEW_ALONG_LANES = 64  # enough where each element takes long, which leaves the threads more blocks
_STREAMED_ALONG_LANES, _STREAMED_BYTES = 1024, 2 << 20  # memory gives shorter runs at half its speed
_LEAST_ALONG_LINE = 16  # elements of an axis along which some access runs through a cache line
_BLOCKS = 64  # enough to balance the threads of a large machine
_FEW_BLOCKS = 8
_LEAST_SHRINK = 1.5  # times; a tile that is too large by less than this is left whole
_LEAST_PER_PARTIAL_STATE = 256  # elements, so that merging the states costs little
_NS_PER_PARTIAL_BYTE = 2  # or of work, of which storing and merging a state's byte is then a fiftieth
_MOST_PARTIAL_BYTES = 16 << 20
PARALLEL_NS = 4000  # handing work to a waiting thread takes about a tenth of this
OWNERS = -1  # the axis of a scatter's destinations, or of the ranges of keys that a sort is shared out by
BLOCKS = -2  # the ordered axis of a cumulate nest, where that is cut
_NS_PER_SORTED_BYTE, _NS_PER_ORDERED_ROW = 0.3, 40
_WORTH_STARTING = 16  # times as long as starting it, which a row of a selection's tile should take
_ROWS_TOGETHER = 32
_NEAREST_CACHE_BYTES = 32 << 10


class Cut(NamedTuple):
    """A shared axis as chunks of tiles. A block is one chunk of each axis, and runs its tiles in order."""

    axis: int
    extent: int
    tile: int
    tiles_per_chunk: int = 1

    @property
    def chunks(self) -> int:
        return -(-self.extent // (self.tile * self.tiles_per_chunk))


class Tiling(NamedTuple):
    cuts: list[Cut]  # outermost first
    nanoseconds: float
    cached_bytes: int = 0  # what a tile would keep in cache for its later nests

    @property
    def tiles(self) -> int:
        return math.prod(-(-cut.extent // cut.tile) for cut in self.cuts)

    @property
    def blocks(self) -> int:
        return math.prod(cut.chunks for cut in self.cuts)


def nanoseconds(scheduled: Scheduled) -> float:
    """A rough time for the whole nest on one thread."""
    program, loops = scheduled
    if program.matrices:
        rows, inner, columns = side_lengths(loops.extents, program.matrices.sides)
        stack, vectors = loops.extents[: -sum(program.matrices.sides)], -(-columns // program.lanes)
        return math.prod(stack) * (_NS_PER_PRODUCT + (rows + _PACKING_ROWS) * inner * vectors * _NS_PER_FMA)
    if program.window:
        return math.prod(loops.extents[:-1]) * -(-loops.extents[-1] // program.lanes) * loops.nest.cost * _NS_PER_FMA
    if isinstance(order := program.effect.record, Order) and program.effect.kind == "sort":
        size = 8 if order.gives_positions else max(loops.nest.values[0].dtype.itemsize, 4)
        return math.prod(loops.extents[:-1]) * (_NS_PER_ORDERED_ROW + loops.extents[-1] * size * _NS_PER_SORTED_BYTE)
    each = (loops.nest.cost + 1) * len(program.copies) * _NS_PER_INSTRUCTION / program.lanes
    is_selection = program.effect.kind == "select"
    for stream in program.streams[: len(loops.reads) if is_selection else None]:
        if stream.dtype and (stream.step is None or stream.indirect):
            each += _NS_PER_LANE if stream.step != 1 else 4 * _NS_PER_BYTE * stream.dtype.itemsize
        elif stream.dtype and stream.step:
            each += _NS_PER_BYTE * stream.dtype.itemsize * abs(stream.step)
    if program.effect.kind == "cumulate" and loops.reduced[-1] and not program.row:  # A row ends in a part of a run.
        return each * math.prod(loops.extents[:-1]) * (loops.extents[-1] + program.lanes)
    if is_selection:
        row = each * loops.extents[-1]
        return math.prod(loops.extents[:-1]) * (row + _starting_ns(loops))
    return each * math.prod(loops.extents[:-1]) * maximum(loops.extents[-1], program.lanes)


def _total(times: Iterable[float]) -> float:
    """From Python 3.12 on, `sum` would round plain floats otherwise than symbolic ones."""
    return functools.reduce(operator.add, times, 0.0)


def _stays_in_line(address: Address, axis: int) -> bool:
    """Whether steps along an axis, or the indices that it may bring, move less far than the lanes do."""
    step = address.strides[axis] or min(map(abs, address.indirect), default=0)
    return 0 < abs(step) < min(abs(address.strides[-1]), LINE // 2)


def _streams_down_columns(nests: Sequence[Scheduled]) -> bool:
    """Whether one reduction reads a large array for the others, so that narrow tiles would keep nothing in cache."""
    large = [
        loops for _, loops in nests if any(b.nbytes > _STREAMED_BYTES for b in loops.nest.buffers if not b.recomputed)
    ]
    return len(large) == 1 < len(nests) and large[0].nest.effect.kind == "reduce" and not large[0].reduced[-1]


def _starting_ns(selection: Loops) -> float:
    """What each row of a tile takes, apart from looking at its elements."""
    return _NS_PER_ORDERED_ROW * (2 + selection.nest.numbers[-3] / 4)


def _common_bytes(selection: Loops, nests: Sequence[Scheduled]) -> int:
    """For each element of a selection's row, what all its rows read alike, as queries do the points to search."""
    total, (*rows, along) = 0, selection.shared
    for _, loops in nests if along is not None else ():
        for read in loops.reads:
            moving = {axis for axis, stride in zip(loops.shared, read.strides, strict=True) if stride}
            if read.buffer and along in moving and not moving.issuperset(rows):
                axes = zip(loops.shared, loops.extents, read.strides, strict=True)
                total += (
                    math.prod([n for axis, n, stride in axes if stride and axis is None]) * read.buffer.dtype.itemsize
                )
    return total


def _least_for_selection(axis: int, selection: Loops, nests: Sequence[Scheduled], total: float) -> int:
    """A row is long enough to be worth starting, unless what several have in common then leaves the nearest cache."""
    common = _common_bytes(selection, nests)
    if selection.shared[-1] != axis:
        is_narrow = len(nests) > 1 and selection.extents[selection.shared.index(axis)] <= _LEAST_ALONG_LANES
        return _ROWS_TOGETHER if common else _LEAST_ALONG_LINE if is_narrow else 0  # Few rows still feed the threads.
    length = math.ceil(_WORTH_STARTING * _starting_ns(selection) * math.prod(selection.extents) / total)
    if common:
        fitting = _NEAREST_CACHE_BYTES // common
        length += one_if_less(_FEW_ALONG_LANES // 2, fitting) * (minimum(fitting, length) - length)
    return maximum(length // _FEW_ALONG_LANES, 1) * _FEW_ALONG_LANES


def _least_tile(axis: int, nests: Sequence[Scheduled], times: Sequence[float]) -> int:
    if any(program.row and loops.shared[-1] == axis for program, loops in nests):
        return SMALL  # its extent is compiled in
    selection = next((loops for program, loops in nests if program.effect.kind == "select"), None)
    if selection and (least := _least_for_selection(axis, selection, nests, _total(times))):
        return least
    on_lanes = _total([time for (_, loops), time in zip(nests, times, strict=True) if loops.shared[-1] == axis])
    if on_lanes * _LEAST_ALONG_LINE > _total(times):
        if _streams_down_columns(nests):
            return _STREAMED_ALONG_LANES
        extent = next(loops.extents[-1] for _, loops in nests if loops.shared[-1] == axis)
        is_heavy = one_if_less(_TILE_NS / 8, on_lanes / len(nests) * _FEW_ALONG_LANES / extent)
        return _LEAST_ALONG_LANES - is_heavy * (_LEAST_ALONG_LANES - _FEW_ALONG_LANES)
    # Light nests may leave lanes idle, so that the heavy ones stay in cache.
    least = _LEAST_ALONG_LINE if on_lanes * _LEAST_ALONG_LANES > _total(times) else 1
    for program, loops in nests:
        own, reducer = loops.shared.index(axis), program.effect.reducer
        if own == len(loops.extents) - 1:
            continue
        if own == len(loops.extents) - 4 and program.window:
            least = max(least, WINDOWS_AT_ONCE)
        if own == len(loops.extents) - 2 and program.is_staged:
            least = max(least, STAGED_ROWS)
        if own == len(loops.extents) - 2 > 0 and program.effect.kind == "store" and loops.extents[-1] < LONG_ROW:
            least = max(least, LEAST_BATCH)
        if any(_stays_in_line(address, own) for address in loops.addresses if address.buffer):
            least = max(least, _LEAST_ALONG_LINE)
        if reducer and loops.reduced[own] and own == len(loops.extents) - 2:
            least = max(least, min(reducer.steps, 16))
    return least


def _chunked(
    cuts: list[Cut],
    nests: Sequence[Scheduled],
    total: float,
    most_blocks: int = _BLOCKS,
    most_bytes: int = _MOST_PARTIAL_BYTES,
    copies_in_any_case: int = 1,
) -> list[Cut]:
    """Each chunk of a reduced axis has its own partial states, so there are only as many as the threads need."""
    states: dict[int, int] = {}
    serial = set()
    for program, loops in nests:
        for axis, reduced in zip(loops.shared, loops.reduced, strict=True):
            if axis is not None and reduced:
                states[axis] = states.get(axis, 0) + sum(buffer.nbytes for buffer in loops.nest.written)
                if program.effect.kind == "scatter":
                    serial.add(axis)
    blocks = math.prod(cut.chunks for cut in cuts if cut.axis not in states)
    partials = 1
    result = []
    for cut in cuts:
        if cut.axis in states:
            room = maximum(most_bytes // states[cut.axis], copies_in_any_case) // partials
            few = minimum(_FEW_BLOCKS // blocks, cut.extent * _FEW_BLOCKS // _LEAST_PER_PARTIAL_STATE)
            affordable = math.floor(total / (partials * (states[cut.axis] * _NS_PER_PARTIAL_BYTE + _TILE_NS)))
            worthwhile = maximum(cut.extent // _LEAST_PER_PARTIAL_STATE, maximum(few, affordable))
            wanted = minimum(-(-most_blocks // blocks), minimum(worthwhile, room))
            if most_blocks < _BLOCKS:  # so few must be even to keep two threads busy
                wanted += wanted * blocks % 2 * one_if_less(1, wanted)
            chunks = 1 if cut.axis in serial else maximum(wanted, 1)
            cut = cut._replace(tiles_per_chunk=-(-cut.chunks // chunks))
            blocks, partials = blocks * cut.chunks, partials * cut.chunks
        result.append(cut)
    return result


def _lie_apart(nests: Sequence[Scheduled]) -> bool:
    """Whether they only write arrays one after another, so that tiles would cut their rows for nothing."""
    reads = [buffer for _, loops in nests for buffer in {read.buffer for read in loops.reads}]
    written = {buffer for _, loops in nests for buffer in loops.nest.written}
    only_join = len(written) == 1 and len(set(reads) - written) == len(reads)
    return only_join and all(len(loops.extents) > 1 and loops.shared[0] is None for _, loops in nests)


def _starts(scheduled: Scheduled) -> int:
    """What starting it costs, as so many nests. One that updates several arrays starts a run through each."""
    program, loops = scheduled
    return len(program.streams) if program.effect.kind == "store" and len(set(loops.nest.written)) > 2 else 1


def _for_products(
    nests: Sequence[Scheduled], products: Sequence[Scheduled], extents: dict[int, int], total: float
) -> Tiling:
    written = {buffer for _, loops in nests for buffer in loops.nest.written}
    shared = written & {b for _, loops in nests for b in loops.nest.buffers if b not in loops.nest.written}
    passed = [sum([b.nbytes for b in dict.fromkeys(loops.nest.buffers) if b in shared]) for _, loops in nests]
    sizes = product_tiles.tile_sizes(products, products[0], extents, total, functools.reduce(maximum, passed, 0))
    cuts = [
        Cut(axis, extents[axis], size)
        for axis, size in sizes.items()
        if (is_symbolic(extents[axis]) and extents[axis] > SMALL) or size < extents[axis]
    ]
    # Partial results may take as much memory as an operand does. A chain that would be recomputed must stay together.
    stored = [b.nbytes for _, loops in products for b in loops.nest.buffers if not b.recomputed]
    room = functools.reduce(maximum, stored, 2 * _MOST_PARTIAL_BYTES)
    copies = _FEW_BLOCKS // 2 if any(buffer.recomputed for buffer in written) else 1
    return Tiling(_chunked(cuts, nests, total, _FEW_BLOCKS, room, copies), total)


def tile(nests: Sequence[Scheduled]) -> Tiling:
    times = list(map(nanoseconds, nests))
    total, slowest = _total(times), nests[times.index(max(times))].loops
    extents = {
        axis: extent
        for axis, extent in zip(slowest.shared, slowest.extents, strict=True)
        if axis is not None and all(axis in loops.shared for _, loops in nests)
    }
    if products := [nest for nest in nests if nest.program.matrices]:
        return _for_products(nests, products, extents, total)
    # Only buffers that are touched twice have to stay in cache.
    touched = [buffer for _, loops in nests for buffer in set(loops.nest.buffers)]
    seen = set(touched)
    reused_bytes = sum(buffer.nbytes for buffer in seen) if len(seen) < len(touched) else 0
    reused_bytes = reused_bytes * min(len(nests), _NEIGHBOURS) // len(nests)
    shrink = maximum(total / (_TILE_NS * sum(map(_starts, nests))), reused_bytes / _TILE_BYTES)
    cuts, scatters = [], nests[-1].program.effect.kind == "scatter"
    # An axis that is neither reduced nor on the lanes is the cheapest to cut.
    costly = {
        axis for _, loops in nests for axis in (loops.shared[-1], *itertools.compress(loops.shared, loops.reduced))
    }
    for axis, extent in sorted(extents.items(), key=lambda item: len(nests) > 1 and item[0] in costly):
        least = _least_tile(axis, nests, times)
        tiles = maximum(1, math.ceil(shrink) - one_if_less(shrink, _LEAST_SHRINK))
        size = minimum(extent, least * maximum(1, -(-extent // (tiles * least))))
        # A cut into one tile makes the same calls as no cut, so a symbolic extent needs no second plan for that.
        if (is_symbolic(extent) and extent > SMALL and not scatters) or size < extent:
            cuts.append(Cut(axis, extent, size))
            shrink *= size / extent
            reused_bytes = reused_bytes * size // extent if extent > SMALL else reused_bytes
    return Tiling(_chunked(cuts, nests, total), total, reused_bytes)


def is_poor(tiles: Tiling, nests: Sequence[Scheduled]) -> bool:
    """Whether the kernel's parts would do better apart."""
    recomputes = any(buffer.recomputed for _, loops in nests for buffer in loops.nest.buffers)
    if products := [nest for nest in nests if nest.program.matrices]:
        if not recomputes and product_tiles.is_too_thin(products[0], {cut.axis: cut.tile for cut in tiles.cuts}):
            return True
        return 2 * tiles.blocks < minimum(_FEW_BLOCKS, product_tiles.wanted_blocks(tiles.nanoseconds))
    if _lie_apart(nests) or tiles.blocks < minimum(_FEW_BLOCKS, tiles.nanoseconds / (4 * _TILE_NS * len(nests))):
        return True
    return not recomputes and tiles.cached_bytes > _MOST_TILE_BYTES
