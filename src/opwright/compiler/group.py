"""Groups nests into kernels, whose nests take turns on each tile while it is in cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from opwright.dtypes import BOOL
from opwright.ir.nest import Access, Buffer, Nest
from opwright.ir.sizes import SMALL
from opwright.symbolic.size import maximum, minimum
from opwright.symbolic.tables import table

_MOST_RECOMPUTED_BYTES = 256 << 10  # in a tile of `SMALL` rows, the fewest over which a reduction runs well
_MOST_PRODUCT_BYTES = 8 << 20  # in a tile; the last-level cache is still quicker than multiplying again
_MOST_USES = 256  # multiply-adds for each element, which take five times as long as its way to memory and back
_FAR_LONGER = 32  # times
_LEAST_REDUCED = 256  # elements, to give a few threads partial states that are worth merging


def fewest_rows(shortest_side: int) -> int:
    """In the tile of a product, whose other operand is packed once for each.

    With a short side there is little arithmetic for each element, so staying in cache matters more than packing.
    """
    return minimum(maximum(shortest_side * 3 // 4, 96), 384)


class Run(NamedTuple):
    """Where in a buffer an axis runs."""

    dimension: int
    start: int
    extent: int


# For each of a kernel's shared axes, where it runs in every access to a buffer
Dimensions: TypeAlias = dict[int, Run]


def _runs(access: Access, extents: Sequence[int]) -> dict[int, Run]:
    """By axis. A temporary may be cut into tiles, and so has to be run over whole.

    An axis that moves along two dimensions, as on a diagonal, runs in neither: a tile is cut along only one of them.
    """
    moving = [axis for _, terms in access.indices for axis, _ in terms]
    is_whole = access.buffer is None or access.buffer.role == "temporary"
    return {
        terms[0][0]: Run(dimension, start, extents[terms[0][0]])
        for dimension, (start, terms) in enumerate(access.indices)
        if access.plain_axis(dimension, extents if is_whole else None) is not None and moving.count(terms[0][0]) == 1
    }


@dataclass(eq=False)
class Kernel:
    """Nests with some axes in common, which may be cut into tiles. A tile reads only what it wrote itself."""

    nests: list[Nest]
    shared: dict[int, int]  # the extent of each shared axis, by its number in the first nest to have it
    axes: dict[Nest, dict[int, int]]  # each nest's own number for each shared axis
    parts: list[Kernel] = field(default_factory=list)  # the kernels into which it can be split, each in turn
    dimensions: dict[Buffer, Dimensions] = field(default_factory=dict)
    written: set[Buffer] = field(default_factory=set)

    def note(self, nest: Nest) -> None:
        for access in nest.accesses:
            if access.buffer:
                plain = _runs(access, nest.extents)
                found = {shared: plain[axis] for shared, axis in self.axes[nest].items() if axis in plain}
                self.agree(access.buffer, found)
        self.written.update(nest.written)

    def agree(self, buffer: Buffer, found: Dimensions) -> None:
        known = self.dimensions.setdefault(buffer, found)
        self.dimensions[buffer] = {axis: d for axis, d in known.items() if found.get(axis) == d}


def _smallest_kernel(nest: Nest, producers: dict[Buffer, Nest], position: dict[Nest, int]) -> Kernel:
    """A nest together with those that recompute what it reads."""
    members, pending = {nest}, [nest]
    while pending:
        found = {producers[b] for b in pending.pop().buffers if b.recomputed} - members
        members |= found
        pending += found
    nests = sorted(members, key=position.__getitem__)
    whole = nest.reduced if nest.effect.kind in ("cumulate", "sort") else ()  # no tile can do without the rest of it
    cut = {axis: extent for axis, extent in enumerate(nest.extents) if axis not in whole}
    kernel = Kernel(nests, cut, {nest: {axis: axis for axis in cut}})
    kernel.note(nest)
    for producer in nests[-2::-1]:
        write = producer.writes[0]
        read = [kernel.dimensions[buffer] for buffer in producer.written if buffer in kernel.dimensions]
        axes = {
            shared: write.plain_axis(read[0][shared].dimension, producer.extents)
            for shared in kernel.shared
            if all(shared in found and found[shared] == read[0][shared] for found in read)
        }
        kernel.axes[producer] = {shared: axis for shared, axis in axes.items() if axis is not None}
        kernel.shared = {shared: kernel.shared[shared] for shared in kernel.axes[producer]}
        kernel.note(producer)
    return kernel


def _spans_a_nest(buffer: Buffer, part: Kernel) -> bool:
    """Whether sharing `buffer` saves a pass over as much data as one of the part's nests has."""
    return buffer.recomputed or any(
        access.buffer is buffer and (nest.large_axes <= access.axes or _is_thin_operand(access, nest))
        for nest in part.nests
        for access in nest.accesses
    )


def _is_thin_operand(access: Access, nest: Nest) -> bool:
    """Whether a contraction does so little with each element of a temporary that fetching it from memory would show."""
    if nest.effect.kind != "contract" or not access.buffer or access.buffer.role != "temporary":
        return False
    ours, *others = [
        math.prod([n for axis, n in enumerate(nest.extents) if axis not in each.axes])
        for each in (access, *nest.reads[:2])
    ]
    return ours <= _MOST_USES and all(ours <= uses for uses in others)


def _matching_axes(kernel: Kernel, part: Kernel) -> dict[int, int]:
    """The part's axis for each axis that would still be shared after joining."""
    common = [buffer for buffer in part.dimensions if buffer in kernel.dimensions]
    matches: dict[int, int] = {}
    for buffer in sorted((b for b in common if _spans_a_nest(b, part)), key=lambda b: b not in kernel.written):
        axes = table()
        axes.update([(run, axis) for axis, run in part.dimensions[buffer].items() if axis in part.shared])
        for axis, run in kernel.dimensions[buffer].items():
            if axis in kernel.shared and run in axes and axes[run] not in matches.values():
                matches.setdefault(axis, axes[run])
    for buffer in common:
        if buffer in kernel.written or buffer in part.written:
            ours, theirs = kernel.dimensions[buffer], part.dimensions[buffer]
            matches = {a: b for a, b in matches.items() if a in ours and ours[a] == theirs.get(b)}
    return matches


def _rows_for(product: Nest) -> int:
    return fewest_rows(math.prod([product.extents[axis] for axis in product.reduced]))


def _outgrows_cache(kernel: Kernel, part: Kernel, matches: dict[int, int]) -> bool:
    """Whether joining would give up an axis along which large recomputed buffers have to be cut."""
    kept = [kernel.shared[axis] for axis in matches]
    for side in kernel, part:
        if math.prod(n for n in side.shared.values() if n > SMALL) > math.prod(kept):
            products = [nest for nest in side.nests if nest.effect.kind == "contract" and nest.written[0].recomputed]
            if any(
                nest.written[0].nbytes * _rows_for(nest) > _MOST_PRODUCT_BYTES * math.prod(kept) for nest in products
            ):
                return True
            recomputed = sum(buffer.nbytes for buffer in side.written if buffer.recomputed)
            if not products and recomputed * SMALL > _MOST_RECOMPUTED_BYTES * math.prod(kept):
                return True
    return False


def _starves(kernel: Kernel, part: Kernel, matches: dict[int, int]) -> bool:
    """Whether threads would be left with only a short axis that the part reduces, where they had more."""
    if not all(any(part.axes[nest][axis] in nest.reduced for nest in part.nests) for axis in matches.values()):
        return False
    kept = math.prod(kernel.shared[axis] for axis in matches)
    return kept < math.prod(part.shared.values()) and kept < _LEAST_REDUCED


def _is_mostly_terms(nest: Nest) -> bool:
    """Whether it is a product with so few results that the threads had best share out its terms."""
    if nest.effect.kind != "contract":
        return False
    free, terms = nest.large_axes - nest.reduced, math.prod([nest.extents[axis] for axis in nest.reduced])
    return len(nest.large_axes) > 2 * len(free) or all(terms > _FAR_LONGER * nest.extents[axis] for axis in free)


def _hampers(kernel: Kernel, part: Kernel, matches: dict[int, int]) -> bool:
    """Whether a far smaller part, which only reads what the kernel reads, would take an axis from it."""
    passed = kernel.written.intersection(part.dimensions)
    if _is_mostly_terms(kernel.nests[-1]) and passed.issubset(kernel.nests[-1].written):
        return True
    if any(nest.effect.kind == "contract" for nest in (*kernel.nests, *part.nests)):
        # Reading an operand or a stored mask is a small part of a product, whose axes a later part may need.
        return all(buffer.dtype is BOOL and not buffer.recomputed for buffer in passed)
    if passed or len(matches) == len(kernel.shared):
        return False
    return max(len(nest.large_axes) for nest in part.nests) < len(kernel.nests[0].large_axes)


def _unwrapped(kernel: Kernel) -> Kernel:
    return kernel.parts[0] if len(kernel.parts) == 1 else kernel


def _join(kernel: Kernel, part: Kernel, matches: dict[int, int]) -> None:
    kernel.shared = {axis: kernel.shared[axis] for axis in matches}
    for nest in part.nests:
        if nest not in kernel.axes:
            kernel.nests.append(nest)
            kernel.axes[nest] = {ours: part.axes[nest][theirs] for ours, theirs in matches.items()}
    for buffer, found in part.dimensions.items():
        kernel.agree(buffer, {ours: found[theirs] for ours, theirs in matches.items() if theirs in found})
    kernel.written |= part.written
    kernel.parts.append(_unwrapped(part))


def _depths(parts: Sequence[Kernel], checks_first: bool) -> dict[Kernel, int]:
    """How many parts must run one after the other up to each."""
    depths: dict[Kernel, int] = {}
    ready: dict[Buffer, int] = {}
    touched: dict[Buffer, int] = {}  # a write must also wait for the readers of the old values
    last_check = 0
    for part in parts:
        waits = [ready.get(buffer, 0) for buffer in part.dimensions]
        waits += [touched.get(buffer, 0) for buffer in part.written if not buffer.recomputed]
        if any(buffer.role == "input" for buffer in part.written):
            waits.append(last_check)  # lowering has put the checks first
        depth = depths[part] = 1 + max(waits, default=0)
        touched.update({buffer: max(depth, touched.get(buffer, 0)) for buffer in part.dimensions})
        ready.update({buffer: depth for buffer in part.written if not buffer.recomputed})
        if part.nests[-1].effect.kind == "require":
            last_check = max(last_check, depth)
    if checks_first:
        for part in parts:
            if any(buffer.role == "out" for buffer in part.dimensions):
                depths[part] += last_check
    return depths


def _joined(kernel: Kernel, part: Kernel) -> bool:
    """Join them if they would still share a long axis."""
    # Threads share a scatter out by destination, and the others take an axis whole. No other nest can follow that.
    if not {"scatter", "scan"}.isdisjoint([part.nests[-1].effect.kind, kernel.nests[-1].effect.kind]):
        return False
    matches = _matching_axes(kernel, part)
    fits = any(kernel.shared[axis] > SMALL for axis in matches)
    fits = fits and not any(harms(kernel, part, matches) for harms in (_starves, _outgrows_cache, _hampers))
    if fits:
        _join(kernel, part, matches)
    return fits


def _holding(part: Kernel) -> Kernel:
    kernel = Kernel([], dict(part.shared), {})
    _join(kernel, part, {axis: axis for axis in part.shared})
    return kernel


def _is_window(kernel: Kernel, axis: int) -> bool:
    """Whether a shared axis is short and reduced, and so is no loss."""
    return kernel.shared[axis] <= SMALL and any(kernel.axes[nest][axis] in nest.reduced for nest in kernel.nests)


def divided(kernel: Kernel) -> list[Kernel]:
    """Its parts, of which neighbours stay together only where that costs neither an axis."""
    found = [_holding(kernel.parts[0])]
    for part in kernel.parts[1:]:
        matches = _matching_axes(found[-1], part)
        keeps_all = len(matches) == len(part.shared) and all(
            _is_window(found[-1], a) for a in found[-1].shared.keys() - matches
        )
        if not (keeps_all and _joined(found[-1], part)):
            found.append(_holding(part))
    return [*map(_unwrapped, found)] if len(found) > 1 else kernel.parts


def _siblings(parts: Sequence[Kernel], depths: dict[Kernel, int]) -> list[Kernel]:
    """Shallow parts first. Those of one depth that recompute the same buffer go together, and are placed as one."""
    bundles: list[Kernel] = []
    recomputing: dict[tuple[int, Buffer], Kernel] = {}
    for part in sorted(parts, key=depths.__getitem__):
        keys = [(depths[part], buffer) for buffer in part.dimensions if buffer.recomputed]
        others = dict.fromkeys(recomputing[key] for key in keys if key in recomputing)
        bundle = next((other for other in others if _joined(other, part)), None)
        if bundle is None:
            bundle = _holding(part) if keys else part
            bundles.append(bundle)
        recomputing.update(dict.fromkeys(keys, bundle))
    return bundles


def group(nests: Sequence[Nest]) -> list[Kernel]:
    """Kernels in an order in which they can run. The caller's arrays are written only after every check has passed."""
    producers = {buffer: nest for nest in nests for buffer in nest.written if buffer.recomputed}
    position = {nest: i for i, nest in enumerate(nests)}
    stored = [nest for nest in nests if not any(buffer.recomputed for buffer in nest.written)]
    parts = [_smallest_kernel(nest, producers, position) for nest in stored]
    turns: dict[Kernel, int] = {}
    clock = itertools.count()
    written_by: dict[Buffer, Kernel] = {}
    touched_by: dict[Buffer, Kernel] = {}
    readers: dict[Buffer, set[Kernel]] = {}  # since the last write
    awaited: set[Kernel] = set()  # any other kernel can be put off until a part that wants to join it is ready
    checks: set[Kernel] = set()
    unpassed: list[Kernel] = []
    for part in _siblings(parts, _depths(parts, any(nest.effect.kind == "require" for nest in nests))):
        needed = {written_by[buffer] for buffer in part.dimensions if buffer in written_by}
        candidates = {touched_by[buffer] for buffer in part.dimensions if buffer in touched_by}
        for buffer in part.written:
            needed |= set() if buffer.recomputed else readers.pop(buffer, set())
        if any(nest.overwrites_given for nest in part.nests):
            # Once they are awaited they keep their turns, so the last of them stands for all.
            needed.update(unpassed)
            unpassed = sorted(unpassed, key=turns.__getitem__)[-1:]
            candidates -= candidates & checks
        earliest = max([turns[kernel] for kernel in needed], default=0)
        for kernel in sorted(candidates, key=turns.__getitem__):
            if (turns[kernel] >= earliest or kernel not in awaited) and _joined(kernel, part):
                break
        else:
            kernel = _holding(part)
        if turns.get(kernel, -1) < earliest:
            turns[kernel] = next(clock)
        awaited |= needed - {kernel}
        written_by.update({buffer: kernel for buffer in part.written if not buffer.recomputed})
        for buffer in part.dimensions.keys() - part.written:
            readers.setdefault(buffer, set()).add(kernel)
        touched_by.update(dict.fromkeys(part.dimensions, kernel))
        if any(nest.effect.kind == "require" for nest in part.nests):
            checks.add(kernel)
            unpassed.append(kernel)
    return [_unwrapped(kernel) for kernel in sorted(turns, key=turns.__getitem__)]
