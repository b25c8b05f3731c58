"""Schedules a contract nest: which axes are its rows and columns, what is packed, and how large the blocks are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opwright.backends.cpu.program import Matrices, Multiplying, Packing, Program, Scheduled, Stream
from opwright.backends.cpu.target import LINE, Target
from opwright.compiler.loops import Loops
from opwright.dtypes import DType
from opwright.ir.nest import Address
from opwright.maths.scalar import walk
from opwright.symbolic.size import maximum, minimum, one_if_less

GROUP_ROWS = 48  # a multiple of every block's height and of every vector's lanes
BLOCK_ROWS = 4 * GROUP_ROWS  # that are packed together; memory gives shorter pieces of a transposed matrix slowly
LONGEST_RUN = 256  # terms that are added up by themselves first, which keeps the error of a long sum down
MOST_COLUMNS = 512  # in a packed block
_SHORT_RUN = 32
_FEW_RESULTS = 2048  # for so few, a BLAS adds along the lanes, and only short runs are as accurate as that
_FEW_ROWS = 64  # fewer do not repay packing the right operand
_STREAMED_BYTES = 1 << 19  # a larger operand that is read in place is read a few rows at a time, each from end to end


def panel_vectors(target: Target) -> int:
    """How many vectors wide a panel is. Below AVX-512, x86 has only 16 registers."""
    return 2 if target.is_x86 and target.name != "avx512" else 4


def _step(address: Address, axis: int) -> int | None:
    assert address.buffer is not None
    size = address.buffer.dtype.itemsize
    return next((step for step in (1, 2) if address.strides[axis] == step * size), None)


def _by_stride(axes: Sequence[int], address: Address) -> list[int]:
    return sorted(axes, key=lambda axis: -abs(address.strides[axis]))


def _columns(free: Sequence[int], loops: Loops, left: Address, right: Address) -> list[int]:
    """The innermost axes of the result, as far as they are in one piece there and the left operand lacks them.

    A further axis that neither operand has, as after a broadcast, does better as rows, which share the packed columns.
    """
    result, found = loops.writes[0], list[int]()
    stride = loops.nest.written[0].dtype.itemsize
    for axis in reversed(_by_stride(free, result)):
        if result.strides[axis] != stride or left.strides[axis] or (found and not right.strides[axis]):
            break
        found.insert(0, axis)
        stride *= loops.extents[axis]
    return found


def _packing(address: Address, inner: int, across: int, working: DType) -> Packing:
    assert address.buffer is not None
    transposes = _step(address, across) != 1 and _step(address, inner) == 1
    step = 1 if transposes else _step(address, across)
    return Packing(Stream(address.buffer.dtype, address.buffer.swapped, step, (), 0), working, transposes)


def _is_plain(address: Address, working: DType) -> bool:
    return address.buffer is not None and address.buffer.dtype is working and not address.buffer.swapped


def _arranged(loops: Loops) -> tuple[Loops, tuple[int, int, int]]:
    """With the axes in the order outer, rows, inner, columns, and the reads in the order left, right, mask."""
    reads = [loops.reads[walk([value])[0].attr] for value in loops.nest.values]
    result, axes = loops.writes[0], [axis for axis, extent in enumerate(loops.extents) if extent != 1]
    free = [axis for axis in axes if not loops.reduced[axis]]
    if not _columns(free, loops, *reads[:2]):
        reads[:2] = reads[1::-1]
    left, right, *mask = reads
    columns = _columns(free, loops, left, right)
    rows = _by_stride([axis for axis in free if axis not in columns and not right.strides[axis]], left)
    is_along_columns = columns and _step(right, columns[-1])
    inner = _by_stride([axis for axis in axes if loops.reduced[axis]], left if is_along_columns else right)
    outer = [axis for axis in free if axis not in (*rows, *columns)]
    is_usable = len(columns) == 1 and all(each.strides[columns[0]] == 1 for each in mask)
    spare = len(loops.extents)  # an axis of one element stands in for a side that the nest lacks
    order = [*outer, *(rows or [spare]), *(inner or [spare]), *(columns or [spare])]

    def ordered(items: Sequence[Any], otherwise: Any) -> list[Any]:
        return [otherwise if axis == spare else items[axis] for axis in order]

    # A tile's columns stay in one piece only if it takes all their axes but the first whole.
    shared = [None if axis in columns[1:] else name for axis, name in enumerate(loops.shared)]
    *reads, result = (
        address._replace(strides=tuple(ordered(address.strides, 0)))
        for address in (left, right, *(mask if is_usable else ()), result)
    )
    arranged = Loops(
        loops.nest, ordered(loops.extents, 1), ordered(loops.reduced, False), ordered(shared, None), reads, [result]
    )
    return arranged, (len(rows) or 1, len(inner) or 1, len(columns) or 1)


def side_lengths(extents: Sequence[int], sides: tuple[int, int, int]) -> list[int]:
    """The rows, the inner length and the columns of each matrix product."""
    ends = [len(extents) - sum(sides[i:]) for i in range(4)]
    return [math.prod(extents[ends[i] : ends[i + 1]]) for i in range(3)]


def _rounded_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def _evenly(length: int, most: int, multiple: int) -> int:
    """The size of the fewest pieces of at most `most`, which is a multiple too."""
    return _rounded_up(-(-length // -(-length // most)), multiple)


def schedule(loops: Loops, target: Target) -> Scheduled:
    loops, sides = _arranged(loops)
    nest, (left, right, *_) = loops.nest, loops.reads
    working, last_inner = nest.written[0].dtype, -1 - sides[2]
    last_row, size = last_inner - sides[1], working.itemsize
    lanes = target.vector_bytes // size
    width = lanes * panel_vectors(target)

    is_transposed = _step(left, last_inner) != 1 and _step(left, last_row) == 1
    packs_left = is_transposed or not _is_plain(left, working)
    packings = (
        _packing(left, last_inner, last_row, working) if packs_left else None,
        _packing(right, last_inner, -1, working),
    )
    # Only what this call has computed is likely to have the zeros that a mask leaves.
    has_zeros = working.is_float and left.buffer is not None and left.buffer.role == "temporary"
    skips_zeros = has_zeros and (packs_left or (sides[1] == 1 and _step(left, last_inner) == 1))

    rows, inner, columns = side_lengths(loops.extents, sides)
    may_stay = sides[1:] == (1, 1) and _step(right, -1) == 1 and _is_plain(right, working)
    is_wide = one_if_less(width * size, abs(right.strides[last_inner]))  # if not, it is one panel as it is
    packs_right = one_if_less(_FEW_ROWS, rows) * is_wide if may_stay else 1
    is_streamed = (1 - packs_right) * is_wide * one_if_less(_STREAMED_BYTES, inner * columns * size)
    has_few = one_if_less(rows * columns, _FEW_RESULTS) * one_if_less(inner, _SHORT_RUN * _SHORT_RUN * 2)
    run = _evenly(inner, LONGEST_RUN - maximum(is_streamed, has_few) * (LONGEST_RUN - _SHORT_RUN), 16)
    # The block takes half of the second-level cache, which is smaller on CPUs with shorter vectors.
    block = _evenly(columns, minimum(MOST_COLUMNS, 8 * width), width)
    left_bytes = packs_left * (run * minimum(_rounded_up(rows, GROUP_ROWS), BLOCK_ROWS) + lanes * GROUP_ROWS) * size
    stage_bytes = _rounded_up(left_bytes + (run * block + lanes * width) * size, LINE)

    streams = [
        Stream(a.buffer.dtype if a.buffer else None, False, None, tuple([stride != 0 for stride in a.strides]), 0)
        for a in loops.addresses
    ]
    matrices = Matrices(sides, packings, Multiplying(working), skips_zeros)
    program = Program(
        nest.effect, tuple(loops.reduced), tuple(streams), (), 5, lanes, panel_vectors(target), matrices=matrices
    )
    loops.nest = replace(nest, numbers=[run, block, packs_right, left_bytes, stage_bytes])
    return Scheduled(program, loops)
