"""Arithmetic, selection and conversion."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

from opwright import dtypes
from opwright.dispatch.entry import Entry, builtin
from opwright.dtypes import ALL, BOOL, NUMERIC, DType
from opwright.ir import context, shapes
from opwright.ir.differentiate import stop_gradient
from opwright.ir.elementwise import Elementwise, fits, from_parts, given, refuse_complex, rounded, same
from opwright.ir.node import OPS, Node
from opwright.maths import combine, division, scalar
from opwright.maths.scalar import Value, select
from opwright.ops.define import ELEMENTWISE, Array, Listing, binary, unary

Types = tuple[Sequence[DType], DType]


def counting(op: str, nodes: Sequence[Node]) -> Types:
    """As `same`, with bool as the smallest integer type."""
    dtype = context.promotion().common(nodes)
    dtype = context.promotion().counting(dtype)
    return [dtype] * len(nodes), dtype


def _dividing(op: str, nodes: Sequence[Node]) -> Types:
    dtype = context.promotion().quotient(context.promotion().common(nodes))
    return [dtype] * len(nodes), dtype


def _selecting(op: str, nodes: Sequence[Node]) -> Types:
    inputs, dtype = same(ALL)(op, nodes[1:])
    return [BOOL, *inputs], dtype


# Like where(condition, t, 0), except that 0 times an infinite slope further on stays NaN.
gate = Elementwise("gate", lambda condition, t: select(condition, t, 0), _selecting, keeps_zeros=True)
gate.partials = (None, lambda t, result, condition, _: gate(condition, t))


@binary(same(ALL), lambda t, *_: t, lambda t, *_: t, keeps_zeros=True)
def add(x: Value, y: Value) -> Value:
    """x + y."""
    return combine.add(x, y)


@binary(same(NUMERIC), lambda t, *_: t, lambda t, *_: -t, keeps_zeros=True)
def subtract(x: Value, y: Value) -> Value:
    """x - y."""
    return x - y


@binary(same(ALL), lambda t, _, x, y: t * y, lambda t, _, x, y: t * x)
def multiply(x: Value, y: Value) -> Value:
    """x * y."""
    return combine.multiply(x, y)


@binary(_dividing, lambda t, _, x, y: t / y, lambda t, result, x, y: -t * (result / y), cost=6)
def divide(x: Value, y: Value) -> Value:
    """x / y. Integers give a floating result."""
    return x / y


@binary(counting, cost=40)
def floor_divide(x: Value, y: Value) -> Value:
    """x // y, as in Python. An integer divided by 0 gives 0."""
    return division.divmod_(x, y)[0]


@binary(counting, lambda t, *_: t, lambda t, _, x, y: -t * (x // y), cost=30)
def remainder(x: Value, y: Value) -> Value:
    """x % y, with the sign of y. An integer divided by 0 leaves 0."""
    return division.divmod_(x, y)[1]


@binary(
    counting,
    lambda t, *_: t,
    lambda t, rest, x, y: -t * OPS["round"](OPS["where"](OPS["equal"](y, 0), x, x - rest) / y),
    cost=30,
)
def fmod(x: Value, y: Value) -> Value:
    """The remainder of x / y with the sign of x. An integer divided by 0 leaves 0."""
    return division.fmod(x, y)


@unary(same(NUMERIC), lambda t, *_: -t, keeps_zeros=True)
def negative(x: Value) -> Value:
    """-x."""
    return -x


@unary(same(ALL), lambda t, *_: t, keeps_zeros=True)
def positive(x: Value) -> Value:
    """A copy of x."""
    return x


@unary(same(ALL), lambda t, _, x: t * OPS["sign"](x))
def abs(x: Value) -> Value:
    """|x|. Its gradient at 0 is 0."""
    return x if x.dtype.kind in ("bool", "unsigned") else builtins.abs(x)


@unary(same(NUMERIC), cost=3)
def sign(x: Value) -> Value:
    """-1, 0 or 1, and NaN for NaN."""
    return select(x > 0, 1, select(x < 0, -1, select(x.eq(0), 0, x)))


@unary(counting, lambda t, _, x: t * (2 * x))
def square(x: Value) -> Value:
    """x * x."""
    return x * x


@unary(same(ALL))
def floor(x: Value) -> Value:
    """The greatest integer that is not above x, in the type of x."""
    return scalar.floor(x) if x.dtype.is_float else x


@unary(_dividing, lambda t, result, x: -t * (result * result), cost=6)
def reciprocal(x: Value) -> Value:
    """1 / x. Integers give a floating result."""
    return 1 / x


@unary(same(ALL), lambda t, *_: t, keeps_zeros=True)
def real(x: Value) -> Value:
    """The real part."""
    return x


@unary(same(ALL))
def imag(x: Value) -> Value:
    """The imaginary part."""
    return x.like(0)


@unary(same(ALL), lambda t, *_: t, keeps_zeros=True)
def conj(x: Value) -> Value:
    """The complex conjugate."""
    return x


def _share(t: Node, mine: Node, other: Node) -> Node:
    """t where `mine` is the larger or either is NaN, and half of it in a tie."""
    return gate(~(mine < other), t * where(mine <= other, shapes.constant(0.5, t.dtype), 1))


@binary(same(ALL), lambda t, _, x, y: _share(t, x, y), lambda t, _, x, y: _share(t, y, x), cost=3, keeps_zeros=True)
def maximum(x: Value, y: Value) -> Value:
    """The larger, or NaN if either is. In a tie each gets half of the gradient."""
    return combine.maximum(x, y)


@binary(same(ALL), lambda t, _, x, y: _share(t, y, x), lambda t, _, x, y: _share(t, x, y), cost=3, keeps_zeros=True)
def minimum(x: Value, y: Value) -> Value:
    """The smaller, or NaN if either is. In a tie each gets half of the gradient."""
    return combine.minimum(x, y)


def _apart_from_nan(*operands: Node) -> list[Node]:
    """The same values. Whatever made a NaN among them adds exactly 0 to a gradient."""
    return [
        where(OPS["isnan"](x), stop_gradient(x), x) if x.dtype.is_float and x.number is None else x for x in operands
    ]


_ignoring_nan = binary(
    same(ALL),
    lambda t, result, x, y: gate(OPS["equal"](x, result), t),
    lambda t, result, x, y: gate(~OPS["equal"](x, result), t),
    cost=4,
    keeps_zeros=True,
    prepare=_apart_from_nan,
)


@_ignoring_nan
def fmax(x: Value, y: Value) -> Value:
    """The larger, ignoring NaN. In a tie x gets the gradient."""
    return select((x >= y) | y.ne(y), x, y)


@_ignoring_nan
def fmin(x: Value, y: Value) -> Value:
    """The smaller, ignoring NaN. In a tie x gets the gradient."""
    return select((x <= y) | y.ne(y), x, y)


_clipped = Elementwise(
    "clip",
    lambda x, low, high: combine.minimum(high, combine.maximum(low, x)),
    same(ALL),
    cost=4,
    partials=(
        lambda t, _, x, low, high: gate((x >= low) & (x <= high), t),
        lambda t, _, x, low, high: gate((x < low) & (low < high), t),
        lambda t, _, x, low, high: gate((x > high) | (high < low), t),
    ),
    keeps_zeros=True,
)


def _clip(x: Node, low: Node | None, high: Node | None) -> Node:
    dtype = context.promotion().common([node for node in (given("clip", x), low, high) if node is not None])
    if dtype.is_complex:
        refuse_complex("clip", dtype)
    least, most = dtype.ends

    def bound(node: Node | None, limit: float) -> Node:
        """As in NumPy, an integer beyond the type's range on the harmless side is no bound."""
        if node is None or (not fits(node, dtype) and ((node.number or 0) > 0) == (limit > 0)):
            return shapes.constant(limit, dtype)
        return node

    return _clipped(x, bound(low, least), bound(high, most))


_selected: Elementwise = Elementwise(
    "where",
    select,
    _selecting,
    partials=(None, lambda t, _, c, x, y: _selected(c, t, 0), lambda t, _, c, x, y: _selected(c, 0, t)),
    keeps_zeros=True,
    selects=True,
)
ELEMENTWISE.update(clip=Listing(_clipped, 3, False), where=Listing(_selected, 3, False))
_clip_entry = Entry("clip", _clip, elementwise=True)
_where = Entry("where", _selected, elementwise=True)
_astype = Entry("astype", lambda x, dtype: rounded(given("astype", x), dtypes.parse("astype", dtype)), elementwise=True)


@builtin(3)
def clip(
    x: Array, min: Array | None = None, max: Array | None = None, *, out: Array | None = None, accumulate: bool = False
) -> Array:
    """x limited to [min, max]. The gradient goes to x at the limits too."""
    return _clip_entry.call((), out, accumulate, x, min, max)


@builtin(3)
def where(condition: Array, x: Array, y: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """x where the condition holds, otherwise y. The other side adds exactly 0 to any gradient."""
    return _where.call((), out, accumulate, condition, x, y)


@builtin(1)
def astype(
    x: Array, dtype: Any, *, copy: bool = True, device: Any = None, out: Array | None = None, accumulate: bool = False
) -> Array:
    """x converted, with one rounding. Floats become integers towards zero, and NaN becomes 0.

    With copy=False, an array that has the type already is returned itself. The device can only be that of x.
    """
    if device is not None and str(device) != str(getattr(x, "device", None)):
        raise ValueError(f"astype: x is not on the device {device!r}; move it with ow.to_device")
    may_stay = not copy and out is None and not accumulate and hasattr(x, "dtype")
    if may_stay and dtypes.parse("astype", x.dtype) is dtypes.parse("astype", dtype):
        return x
    return _astype.call((dtype,), out, accumulate, x)


def on_parts(function: Callable[[Node], Node], x: Node) -> Node:
    """A real function of x, or of each part of a complex x."""
    return from_parts(function(real(x)), function(imag(x))) if x.dtype.is_complex else function(x)


def as_divisor(size: Node) -> Node:
    """A modulus or a norm, such that a gradient that is divided by it is 0 at 0."""
    divisor: Node = where(OPS["equal"](size, 0), math.inf, size)
    return divisor
