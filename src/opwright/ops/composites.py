"""Functions that several libraries have and that are no op of ours, from nodes to a node.

Axes may be negative. A library's own rules for types and arguments are for its front end to apply first.
"""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

from opwright.dtypes import ALL, BOOL, FLOAT64, INTEGERS
from opwright.ir import context, shapes
from opwright.ir.elementwise import as_node, cast, from_parts, rounded, same
from opwright.ir.node import Node, Pick
from opwright.maths import division, pairs, scalar
from opwright.maths import log as logarithms
from opwright.maths.scalar import Value, select
from opwright.ops.activation import softplus
from opwright.ops.arithmetic import as_divisor, counting, floor, imag, real, sign, where
from opwright.ops.contraction import einsum
from opwright.ops.creation import bordered, concatenate, pad, stack
from opwright.ops.define import helper
from opwright.ops.exponential import log
from opwright.ops.logic import equal, isfinite, isinf, isnan, not_equal
from opwright.ops.rearranging import moveaxis, subscript

_LOG10_E, _LOG10_E_LOW = 0.4342944819032518, 1.098319650216765e-17  # the constant is their sum


def as_floating(x: Node) -> Node:
    """x in the type that a function such as exp would give."""
    return cast(x, context.promotion().floating(x.dtype))


def on_parts(function: Callable[[Node], Node], x: Node) -> Node:
    """A real function of x, or of each part of a complex x."""
    return from_parts(function(real(x)), function(imag(x))) if x.dtype.is_complex else function(x)


def choose(condition: Node, x: Any, y: Any) -> Node:
    """`where`, for nodes."""
    chosen: Node = where(condition, x, y)
    return chosen


# Rounding. Each keeps the type of x, and has the gradient 0.


def _rint(x: Value) -> Value:
    return scalar.rint(x) if x.dtype.is_float else x


def _ceil(x: Value) -> Value:
    return -scalar.floor(-x) if x.dtype.is_float else x


def _trunc(x: Value) -> Value:
    return scalar.copysign(scalar.floor(abs(x)), x) if x.dtype.is_float else x


_nearest, ceil, trunc = (helper(body, types=same(ALL)) for body in (_rint, _ceil, _trunc))


def rint(x: Node) -> Node:
    """The nearest integer, with ties to the even one."""
    return on_parts(_nearest, x)


def round_to(x: Node, decimals: int = 0) -> Node:
    """As NumPy and PyTorch do it: scale by a power of ten, round, and scale back."""
    if not x.dtype.is_inexact:
        return +x if decimals >= 0 else cast(round_to(cast(x, FLOAT64), decimals), x.dtype)
    if not decimals:
        return rint(x)
    scale = 10.0 ** abs(decimals) if abs(decimals) <= 308 else math.inf
    return on_parts(lambda part: rint(part * scale) / scale if decimals > 0 else rint(part / scale) * scale, x)


# Other elementwise functions


def _log10(x: Value) -> Value:
    """The logarithm and the factor each have two parts, so that the product is rounded once."""
    (high, low), head = logarithms.log_pair(x), scalar.rounded(_LOG10_E, x.dtype)
    rest = scalar.fma(low, head, high * (_LOG10_E - head + _LOG10_E_LOW))
    return scalar.rarely(~((x > 0) & (x < math.inf)), logarithms.log(x), scalar.fma(high, head, rest))


_real_log10 = helper(_log10, lambda t, _, x: t / x * _LOG10_E, cost=24)


def log10(x: Node) -> Node:
    """Exact at powers of ten."""
    return on_parts(lambda part: part * _LOG10_E, log(x)) if x.dtype.is_complex else _real_log10(x)


def log_sigmoid(x: Node) -> Node:
    result: Node = -softplus(-as_floating(x))
    return result


def _hypot(x: Value, y: Value) -> Value:
    return pairs.modulus(pairs.Pair(x, y))


def _copysign(x: Value, y: Value) -> Value:
    return scalar.copysign(x, y)


def _signbit(x: Value) -> Value:
    return scalar.copysign(1, x) < 0 if x.dtype.is_float else x < 0


def _fmod(x: Value, y: Value) -> Value:
    """The remainder with the sign of x. An integer divided by 0 leaves 0."""
    if x.dtype.is_float:
        return scalar.copysign(division.divmod_(abs(x), abs(y))[1], x)
    rest = division.divmod_(x, y)[1]
    return select(rest.ne(0) & ((x < 0) ^ (y < 0)), rest - y, rest)


def _is_within_width(count: Value) -> Value:
    return (count >= 0) & (count < count.dtype.bits)


def _left_shift(x: Value, count: Value) -> Value:
    """A count that is negative or too large shifts every bit out."""
    return select(_is_within_width(count), x << (count & (x.dtype.bits - 1)), 0)


def _right_shift(x: Value, count: Value) -> Value:
    return select(_is_within_width(count), x >> (count & (x.dtype.bits - 1)), select(x < 0, x.like(-1), 0))


hypot = helper(
    _hypot,
    lambda t, size, x, y: t * (x / as_divisor(size)),
    lambda t, size, x, y: t * (y / as_divisor(size)),
    cost=16,
)
copysign = helper(_copysign, lambda t, result, x, y: t * (sign(x) * sign(result)), None)
signbit = helper(_signbit, types=same(ALL, BOOL))
fmod = helper(
    _fmod,
    lambda t, *_: t,
    lambda t, rest, x, y: -t * rint(choose(equal(y, 0), x, x - rest) / y),
    cost=30,
    types=counting,
)
left_shift, right_shift = (helper(body, cost=3, types=same(INTEGERS)) for body in (_left_shift, _right_shift))


def fmax(x: Node, y: Node) -> Node:
    """The larger, ignoring NaN. In a tie x gets the gradient."""
    return choose((x >= y) | isnan(y), x, y)


def fmin(x: Node, y: Node) -> Node:
    """The smaller, ignoring NaN. In a tie x gets the gradient."""
    return choose((x <= y) | isnan(y), x, y)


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


def diff(x: Node, n: int = 1, axis: int = -1) -> Node:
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


def cross(a: Node, b: Node, axis: int = -1) -> Node:
    """Of vectors with three components along `axis`."""
    if any(v.shape[shapes.checked_axis("cross", axis, v.ndim)] != 3 for v in (a, b)):
        raise ValueError(f"cross: axis {axis} must have size 3, but the shapes are {a.shape} and {b.shape}")
    (ax, ay, az), (bx, by, bz) = ([subscript(moveaxis(v, axis, 0), i) for i in range(3)] for v in (a, b))
    product: Node = stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], axis)
    return product
