"""Index arithmetic during lowering, where a term may be of an axis or of a value known only at run time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from opwright.maths.scalar import Value

Atom: TypeAlias = int | Value


class Linear(NamedTuple):
    offset: int = 0
    terms: tuple[tuple[Atom, int], ...] = ()


Point: TypeAlias = tuple[Linear, ...]


def along(atom: Atom) -> Linear:
    return Linear(0, ((atom, 1),))


def combined(parts: Iterable[tuple[Linear, int]], offset: int = 0) -> Linear:
    """offset + the sum of part * factor."""
    terms: dict[Atom, int] = {}
    for part, factor in parts:
        offset += part.offset * factor
        for atom, coefficient in part.terms:
            terms[atom] = terms.get(atom, 0) + coefficient * factor
    return Linear(offset, tuple([term for term in terms.items() if term[1]]))


def flattened(point: Sequence[Linear], extents: Sequence[int]) -> Linear:
    """The row-major position of a point."""
    parts, stride = [], 1
    for index, extent in zip(reversed(point), reversed(extents), strict=True):
        parts.append((index, stride))
        stride *= extent
    return combined(reversed(parts))


class SplitAxis(Exception):
    """Lowering should start again with `axis` as two, of which the inner has the extent `inner`."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


def divided(index: Linear, divisor: int, extents: Sequence[int], at_run_time: Callable[[Linear, int], Point]) -> Point:
    """The quotient and the remainder of an index, kept linear wherever splitting an axis allows."""
    whole = tuple([(atom, factor // divisor) for atom, factor in index.terms if factor % divisor == 0])
    rest = tuple([(atom, factor) for atom, factor in index.terms if factor % divisor])
    axes = [(atom, factor) for atom, factor in rest if isinstance(atom, int)]
    if len(axes) == len(rest):
        quotient, offset = divmod(index.offset, divisor)
        reaches = [factor * (extents[axis] - 1) for axis, factor in axes]
        if offset + sum(min(r, 0) for r in reaches) >= 0 and offset + sum(max(r, 0) for r in reaches) < divisor:
            return Linear(quotient, whole), Linear(offset, rest)
        for axis, factor in axes:
            inner, left = divmod(divisor, abs(factor))
            if not left and inner < extents[axis] and extents[axis] % inner == 0:
                raise SplitAxis(axis, inner)
    return at_run_time(index, divisor)
