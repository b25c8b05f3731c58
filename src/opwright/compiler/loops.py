"""A nest in bytes, with neighbouring axes merged wherever every access allows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from opwright.compiler.group import Kernel
from opwright.ir.nest import Address, Nest


@dataclass
class Loops:
    """The axes are in memory order, outermost first, and there is at least one."""

    nest: Nest
    extents: list[int]
    reduced: list[bool]
    shared: list[int | None]  # the kernel's number for each axis that it may tile
    reads: list[Address]
    writes: list[Address]

    @property
    def addresses(self) -> list[Address]:
        return self.reads + self.writes

    @property
    def meeting(self) -> list[tuple[int | None, int]]:
        """The kernel's number and the extent of each reduced axis."""
        return list(itertools.compress(zip(self.shared, self.extents, strict=True), self.reduced))


def _addresses(nest: Nest) -> list[Address]:
    return [access.address(len(nest.extents)) for access in nest.accesses]


def _order(nest: Nest) -> list[int]:
    """Updates that may meet in one element are taken in input order, whatever their order in memory."""
    meeting = iter(sorted(nest.reduced))
    return [next(meeting) if nest.effect.kind == "scatter" and a in nest.reduced else a for a in nest.order]


def _mergeable(nest: Nest, addresses: Sequence[Address]) -> set[tuple[int, int]]:
    return {
        (outer, inner)
        for outer, inner in itertools.pairwise(_order(nest))
        if (outer in nest.reduced) == (inner in nest.reduced)
        and all(address.strides[outer] == address.strides[inner] * nest.extents[inner] for address in addresses)
    }


def merged_loops(kernel: Kernel) -> list[Loops]:
    """Shared axes are merged in every nest of the kernel or in none. A merged axis is named by its innermost."""
    addresses = {nest: _addresses(nest) for nest in kernel.nests}
    pairs = {nest: _mergeable(nest, addresses[nest]) for nest in kernel.nests}
    names = {nest: {kernel.axes[nest][axis]: axis for axis in kernel.shared} for nest in kernel.nests}
    everywhere = set.intersection(
        *[{(names[nest].get(a), names[nest].get(b)) for a, b in pairs[nest]} for nest in kernel.nests]
    )
    result = []
    for nest in kernel.nests:
        name = names[nest]
        runs: list[list[int]] = []
        for axis in _order(nest):
            named = (name.get(runs[-1][-1]), name.get(axis)) if runs else ()
            allowed = named == (None, None) or (None not in named and named in everywhere)
            if runs and (runs[-1][-1], axis) in pairs[nest] and allowed:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        extents = [math.prod(nest.extents[axis] for axis in run) for run in runs]
        reduced = [run[0] in nest.reduced for run in runs]
        shared = [name.get(run[-1]) for run in runs]
        padding: tuple[int, ...] = ()
        if not runs or (nest.effect.kind == "reduce" and not any(reduced)):
            extents, reduced, shared = [1, *extents], [nest.effect.kind == "reduce", *reduced], [None, *shared]
            padding = (0,)
        moved = [a._replace(strides=(*padding, *[a.strides[run[-1]] for run in runs])) for a in addresses[nest]]
        result.append(Loops(nest, extents, reduced, shared, moved[: len(nest.reads)], moved[len(nest.reads) :]))
    return result
