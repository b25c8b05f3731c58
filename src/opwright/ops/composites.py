"""Functions that several libraries have and that are no op of ours, from nodes to a node.

Axes may be negative. A library's own rules for types and arguments are for its front end to apply first.
"""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright.dtypes import BOOL
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.elementwise import as_node, cast, rounded
from opwright.ir.node import OPS, Node, Pick
from opwright.ops.arithmetic import floor, on_parts, where
from opwright.ops.contraction import einsum
from opwright.ops.creation import bordered, concatenate, pad, stack
from opwright.ops.logic import equal, isfinite, isinf, isnan, not_equal
from opwright.ops.rearranging import moveaxis, subscript


def as_floating(x: Node) -> Node:
    """x in the type that a function such as exp would give."""
    return cast(x, context.promotion().floating(x.dtype))


def choose(condition: Node, x: Any, y: Any) -> Node:
    """`where`, for nodes."""
    chosen: Node = where(condition, x, y)
    return chosen


# Elementwise functions


def heaviside(x: Node, at_zero: Node) -> Node:
    return choose(equal(x, 0), at_zero, choose(isnan(x), floor(x), cast(x > 0, x.dtype)))


def deg2rad(x: Node) -> Node:
    radians: Node = as_floating(x) * (math.pi / 180)
    return radians


def rad2deg(x: Node) -> Node:
    degrees: Node = as_floating(x) * (180 / math.pi)
    return degrees


def nan_to_num(x: Node, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Node:
    """The replacements are numbers or nodes. A half value counts as infinite if it would be so in its own type."""
    if not x.dtype.is_inexact:
        return +x
    largest = float(x.dtype.part.largest)
    above, below = largest if posinf is None else posinf, -largest if neginf is None else neginf

    def replaced(part: Node) -> Node:
        result = choose(isinf(part), choose(part > 0, above, choose(part < 0, below, part)), part)
        return cast(choose(isnan(part), nan, result), part.dtype)

    return on_parts(replaced, x)


def isclose(a: Node, b: Node, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Node:
    """|a - b| <= atol + rtol |b|. An infinity is close only to itself."""
    b = b if b.dtype.is_inexact else rounded(b, context.promotion().quotient(b.dtype))
    close: Node = equal(a, b) | (isfinite(b) & (abs(a - b) <= atol + rtol * abs(b)))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def fail_if(bad: Node, kind: type[Exception], message: str) -> None:
    """The call raises this error if `bad` holds anywhere."""
    if bad.size:
        context.current().checks.append(Check(bad, bad, lambda *_: kind(message)))


# Rearranging


def flatten(x: Node) -> Node:
    return shapes.reshape(x, (x.size,))


def along(x: Node, axis: int, key: Any) -> Node:
    """x indexed by a slice or an integer along one axis."""
    return subscript(x, (*[slice(None)] * shapes.checked_axis("slice", axis, x.ndim), key))


def resized(x: Node, axis: int, length: int) -> Node:
    """x cut short along an axis, or followed by zeros."""
    at = shapes.checked_axis("resize", axis, x.ndim)
    if length <= x.shape[at]:
        return x if length == x.shape[at] else along(x, at, slice(length))
    widths = [(0, length - n if i == at else 0) for i, n in enumerate(x.shape)]
    return bordered(x, widths, cast(as_node(False), x.dtype))


def diff(x: Node, n: int = 1, axis: int = -1, prepend: Node | None = None, append: Node | None = None) -> Node:
    if n and (prepend is not None or append is not None):
        edge = shapes.reduced_shape(x.shape, [shapes.checked_axis("diff", axis, x.ndim)])
        x = concatenate(
            [y if y.ndim else shapes.broadcast_to(y, edge) for y in (prepend, x, append) if y is not None], axis
        )
    for _ in range(n):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(None, -1))
        x = not_equal(later, earlier) if x.dtype is BOOL else later - earlier
    return x


def roll(x: Node, shifts: Sequence[int], axes: Sequence[int] | None = None) -> Node:
    """There is a shift for each axis. Without axes, x is rolled as if it were flat."""
    if axes is None:
        return shapes.reshape(roll(flatten(x), [sum(shifts)], [0]), x.shape)
    for axis, shift in zip(axes, shifts, strict=True):
        cut = -shift % max(x.shape[shapes.checked_axis("roll", axis, x.ndim)], 1)
        x = concatenate([along(x, axis, slice(cut, None)), along(x, axis, slice(None, cut))], axis)
    return x


def tile(x: Node, counts: Sequence[int]) -> Node:
    sides = list(itertools.zip_longest(shapes.checked_shape("tile", counts)[::-1], x.shape[::-1], fillvalue=1))[::-1]
    spread = shapes.reshape(x, tuple([n for _, extent in sides for n in (1, extent)]))
    spread = shapes.broadcast_to(spread, tuple([n for side in sides for n in side]))
    return shapes.reshape(spread, tuple([count * extent for count, extent in sides]))


def repeat(x: Node, count: int, axis: int | None = None) -> Node:
    """Each element `count` times in a row. Without an axis, the result is flat."""
    x, at = (flatten(x), 0) if axis is None else (x, shapes.checked_axis("repeat", axis, x.ndim))
    before, after = x.shape[:at], x.shape[at + 1 :]
    spread = shapes.reshape(x, (*before, x.shape[at], 1, *after))
    spread = shapes.broadcast_to(spread, shapes.checked_shape("repeat", (*before, x.shape[at], count, *after)))
    return shapes.reshape(spread, (*before, x.shape[at] * count, *after))


def meshgrid(arrays: Sequence[Node], indexing: str, is_sparse: bool = False) -> list[Node]:
    """Each array along an axis of its own. The indexing "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing is {indexing!r}; it must be 'xy' or 'ij'")
    axes = [1, 0, *range(2, len(arrays))] if indexing == "xy" and len(arrays) > 1 else list(range(len(arrays)))
    shape = tuple([arrays[axis].size for axis in axes])
    rows = [
        shapes.reshape(x, tuple([n if i == axis else 1 for i, n in enumerate(shape)]))
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return rows if is_sparse else [shapes.broadcast_to(row, shape) for row in rows]


def diagonal(x: Node, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    """The two axes are dropped, and the diagonal becomes the last axis."""
    rows, columns = shapes.checked_axes("diagonal", (axis1, axis2), x.ndim)
    starts = {rows: max(-offset, 0), columns: max(offset, 0)}
    length = max(min(x.shape[axis] - start for axis, start in starts.items()), 0)
    others = [axis for axis in range(x.ndim) if axis not in starts]
    picks = [Pick(starts[i], len(others)) if i in starts else Pick(0, others.index(i)) for i in range(x.ndim)]
    return shapes.view(x, picks, (*[x.shape[axis] for axis in others], length))


def above_diagonal(shape: tuple[int, ...]) -> Node:
    """How many places each element of the last two axes lies above the main diagonal."""
    places: Node = shapes.iota(shape, len(shape) - 1) - shapes.iota(shape, len(shape) - 2)
    return places


def triangle(x: Node, offset: int = 0, *, upper: bool) -> Node:
    """x with zeros on the other side of a diagonal of its last two axes."""
    above = above_diagonal(x.shape)
    return choose(above >= offset if upper else above <= offset, x, shapes.constant(0, x.dtype))


def diagonal_matrix(x: Node, offset: int = 0) -> Node:
    """Matrices of zeros with the last axis of x on a diagonal."""
    if offset:
        x = pad(x, [*[(0, 0)] * (x.ndim - 1), (max(offset, 0), max(-offset, 0))])
    rows = shapes.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))
    return choose(equal(above_diagonal((x.shape[-1],) * 2), offset), rows, shapes.constant(0, x.dtype))


# Products


def outer(a: Node, b: Node) -> Node:
    product: Node = shapes.reshape(a, (a.size, 1)) * shapes.reshape(b, (1, b.size))
    return product


def tensordot_over(a: Node, b: Node, axes: Any) -> Node:
    """`axes` has those of each array, or is the number of a's last and b's first ones."""
    return tensordot(a, b, *(axes if np.iterable(axes) else (range(-axes, 0), range(axes))))


def tensordot(a: Node, b: Node, a_axes: Sequence[int], b_axes: Sequence[int]) -> Node:
    mine, theirs = shapes.checked_axes("tensordot", a_axes, a.ndim), shapes.checked_axes("tensordot", b_axes, b.ndim)
    if [a.shape[i] for i in mine] != [b.shape[j] for j in theirs]:
        raise ValueError(f"tensordot: the shapes {a.shape} and {b.shape} do not match along {mine} and {theirs}")
    left, right = string.ascii_lowercase[: a.ndim], list(string.ascii_uppercase[: b.ndim])
    for i, j in zip(mine, theirs, strict=True):
        right[j] = left[i]
    kept = [label for label in (*left, *right) if (label in left) != (label in right)]
    product: Node = einsum(f"{left},{''.join(right)}->{''.join(kept)}", a, b)
    return product


def vecdot(a: Node, b: Node, axis: int = -1) -> Node:
    a, b = (moveaxis(x, axis, -1) for x in (a, b))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: the vectors have {a.shape[-1]} and {b.shape[-1]} elements")
    product = (OPS["conj"](a) if a.dtype.is_complex else a) * b
    return cast(OPS["sum"](product, -1), product.dtype)


def cross(a: Node, b: Node, axis: int = -1) -> Node:
    """Of vectors with three components along `axis`."""
    if any(v.shape[shapes.checked_axis("cross", axis, v.ndim)] != 3 for v in (a, b)):
        raise ValueError(f"cross: axis {axis} must have size 3, but the shapes are {a.shape} and {b.shape}")
    (ax, ay, az), (bx, by, bz) = ([subscript(moveaxis(v, axis, 0), i) for i in range(3)] for v in (a, b))
    product: Node = stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], axis)
    return product
