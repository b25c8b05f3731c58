"""Between vectors of short records, as memory has them, and a vector for each of the records' fields."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opwright.backends.cpu.vectors import Builder, Register, opaque, shuffle

_LEAST_ROTATED = 5  # fields; fewer take no more shuffles when they are collected piece by piece


def _shared(builder: Builder, first: Register, second: Register | None, picks: Sequence[int]) -> Register:
    """A shuffle that LLVM may not fold into each of its users, which would triple their number."""
    return opaque(builder, shuffle(builder, first, second, picks))


def _collected(builder: Builder, pieces: Sequence[Register], sources: Sequence[tuple[int, int]]) -> Register:
    """A vector whose lanes come from (piece, lane) pairs."""
    width = len(sources)
    first, *others = sorted({piece for piece, _ in sources})
    result, picks = pieces[first], [lane if piece == first else -1 for piece, lane in sources]
    for other in others:
        picks = [width + lane if piece == other else pick for pick, (piece, lane) in zip(picks, sources, strict=True)]
        result = shuffle(builder, result, pieces[other], picks)
        picks = [lane if pick >= 0 else -1 for lane, pick in enumerate(picks)]
    return result if picks == list(range(width)) else shuffle(builder, result, None, picks)


def crossed(builder: Builder, first: Register, second: Register, size: int) -> tuple[Register, Register]:
    """One step of a transposition: the even blocks of `size` lanes from both in turn, and then the odd ones."""
    width = first.type.count
    even = [lane + (width - size if lane & size else 0) for lane in range(width)]
    return shuffle(builder, first, second, even), shuffle(builder, first, second, [pick + size for pick in even])


def transposed(builder: Builder, rows: Sequence[Register], record: int) -> Sequence[Register]:
    """Each square of as many records as there are rows, by itself. A record has `record` lanes."""
    count, width = len(rows), rows[0].type.count
    side = count * record
    low = [
        start + source + lane
        for square in range(0, width, side)
        for start in range(square, square + side // 2, record)
        for source in (0, width)
        for lane in range(record)
    ]
    for _ in range(count.bit_length() - 1):
        pairs = zip(rows[: count // 2], rows[count // 2 :], strict=True)
        rows = [shuffle(builder, a, b, [pick + half for pick in low]) for a, b in pairs for half in (0, side // 2)]
    return rows


def _can_rotate(count: int, width: int) -> bool:
    """If so, no two elements of a field are in the same lane: they can be blended together, and then put in order."""
    return count >= _LEAST_ROTATED and math.gcd(count, width) == 1


def _rotated(builder: Builder, pieces: Sequence[Register], sign: int) -> Sequence[Register]:
    """Lane i of the j-th result is from the piece j + sign * i, cyclically: a barrel shifter made of blends."""
    count, width = len(pieces), pieces[0].type.count
    for bit in (1 << power for power in range(count.bit_length())):
        picks = [lane + width * bool(lane % count & bit) for lane in range(width)]
        pieces = [_shared(builder, pieces[j], pieces[(j + sign * bit) % count], picks) for j in range(count)]
    return pieces


def unzipped(builder: Builder, pieces: Sequence[Register]) -> Sequence[Register]:
    """The fields of records that have as many fields as there are pieces."""
    count, width = len(pieces), pieces[0].type.count
    if count % 2 == 0:
        pairs = list(zip(pieces[::2], pieces[1::2], strict=True))
        halves = [[_shared(builder, *pair, range(first, 2 * width, 2)) for pair in pairs] for first in (0, 1)]
        return [field for two in zip(*[unzipped(builder, half) for half in halves], strict=True) for field in two]
    sources = [[divmod(lane * count + field, width) for lane in range(width)] for field in range(count)]
    if not _can_rotate(count, width):
        return [_collected(builder, pieces, places) for places in sources]
    by_first_field = [pieces[piece] for piece in sorted(range(count), key=lambda piece: piece * width % count)]
    blended = zip(_rotated(builder, by_first_field, -1), sources, strict=True)
    return [_shared(builder, vector, None, [lane for _, lane in places]) for vector, places in blended]


def zipped(builder: Builder, fields: Sequence[Register]) -> Sequence[Register]:
    """The pieces from which `unzipped` would take `fields`."""
    count, width = len(fields), fields[0].type.count
    if count % 2 == 0:
        picks = [lane // 2 + width * (lane % 2) for lane in range(2 * width)]
        pairs = zip(zipped(builder, fields[::2]), zipped(builder, fields[1::2]), strict=True)
        return [_shared(builder, a, b, half) for a, b in pairs for half in (picks[:width], picks[width:])]
    if not _can_rotate(count, width):
        sources = [(element % count, element // count) for element in range(count * width)]
        return [_collected(builder, fields, sources[i * width : (i + 1) * width]) for i in range(count)]
    inverse = pow(count, -1, width)
    placed = [
        _shared(builder, field, None, [(lane - j) * inverse % width for lane in range(width)])
        for j, field in enumerate(fields)
    ]
    blended = _rotated(builder, placed, 1)
    return [blended[piece * width % count] for piece in range(count)]
