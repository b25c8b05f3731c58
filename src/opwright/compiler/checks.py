"""Moves each check into a nest that reads the same elements anyway, which saves a pass over them."""

from __future__ import annotations

import functools
from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from opwright.ir.nest import Access, Index, Nest, renumbered
from opwright.maths.scalar import Value, walk
from opwright.symbolic.size import identity
from opwright.symbolic.tables import table

_MOST_FAULTS = 256  # the same objects let later caches recognise a nest


def _same_elements(wanted: Access, check: Nest, read: Access, nest: Nest) -> bool:
    """Whether the nest's points reach, by `read`, all that the check's do by `wanted`."""
    if read.buffer is not wanted.buffer or read.indirect or len(read.axes) != len(check.extents):
        return False
    terms = [(ours.terms, theirs.terms) for ours, theirs in zip(wanted.indices, read.indices, strict=True)]
    axes = {a[0]: b[0] for ours, theirs in terms for a, b in zip(ours, theirs, strict=False)}
    renamed = [
        Index(i.offset, tuple([(axes.get(axis, -1), factor) for axis, factor in i.terms])) for i in wanted.indices
    ]
    extents = [nest.extents[axes[axis]] if axis in axes else 0 for axis in range(len(check.extents))]
    return tuple(renamed) == read.indices and tuple(extents) == check.extents


def _visits_everywhere(nest: Nest, position: int) -> bool:
    """A scatter looks only at the indices of an update that it skips."""
    values = nest.scatter_indices or nest.values
    return any(value.op == "load" and value.attr == position for value in walk(values))


@functools.lru_cache(maxsize=_MOST_FAULTS)
def _renumbered(fault: Value, read: int, numbers: tuple[tuple[int, int], ...]) -> Value:
    return renumbered([fault], lambda _: read, dict(numbers).__getitem__)[0]


def _with_check(nest: Nest, check: Nest, read: int) -> Nest:
    """Equal numbers are shared, so that the fault shares its work with the index that it is about."""
    numbers, places = list(nest.numbers), {}
    known = {(v.dtype, identity(nest.numbers[v.attr])): v.attr for v in walk(nest.values) if v.op == "number"}
    for value in walk(check.values):
        if value.op == "number":
            places[value.attr] = known.get((value.dtype, identity(check.numbers[value.attr])), len(numbers))
            if places[value.attr] == len(numbers):
                numbers.append(check.numbers[value.attr])
    fault = _renumbered(check.values[0], read, tuple(places.items()))
    return replace(nest, numbers=numbers, faults=(*nest.faults, fault))


def _start(read: Access) -> tuple[Any, ...]:
    return read.buffer, *[index.offset for index in read.indices]


def with_checks_inside(nests: Sequence[Nest]) -> list[Nest]:
    """A call that writes to the caller's arrays keeps its checks apart, since they must all pass first."""
    result = list(nests)
    if any(nest.overwrites_given for nest in nests):
        return result
    checks = [nest for nest in nests if nest.effect.kind == "require" and len(nest.reads) == 1]
    readers: MutableMapping[tuple[Any, ...], list[tuple[int, int]]] = table()  # by where they start to read
    for place, nest in enumerate(nests if checks else ()):
        if nest.effect.kind in ("store", "scatter") and not any(buffer.recomputed for buffer in nest.written):
            for position, read in enumerate(nest.reads):
                readers.setdefault(_start(read), []).append((place, position))
    moved = set()
    for check in checks:
        wanted = check.reads[0]
        hosts = (
            (place, position)
            for place, position in readers.get(_start(wanted), ())
            if _same_elements(wanted, check, nests[place].reads[position], nests[place])
            and _visits_everywhere(nests[place], position)
        )
        if wanted.buffer and wanted.buffer.role == "input" and not wanted.indirect and (host := next(hosts, None)):
            result[host[0]] = _with_check(result[host[0]], check, host[1])
            moved.add(check)
    return [nest for nest in result if nest not in moved]
