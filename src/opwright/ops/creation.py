"""Fills, and ops that put arrays side by side."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright import dtypes
from opwright.dispatch.entry import Entry, builtin, entry
from opwright.dtypes import BOOL, FLOAT64, INT64, DType
from opwright.ir import context, shapes, traced
from opwright.ir.context import Check
from opwright.ir.elementwise import RangeError, cast, given, rounded
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Rule
from opwright.ir.node import Node, Pick, Shape, Tangents
from opwright.ir.numbers import may_overflow
from opwright.ir.runs import runs
from opwright.maths.scalar import Value
from opwright.ops.arithmetic import where
from opwright.ops.define import Array, helper
from opwright.ops.logic import equal, isinf

_MOST_CHOSEN = 6  # arrays in a stack; each takes one select for each of them


@functools.cache
def _plainly_held(dtype: DType) -> tuple[tuple[type, ...], float, float]:
    """Which Python numbers need no closer look, as a tiny call has no time for one."""
    if dtype.is_float:
        return (float, int), -min(dtype.largest, INT64.largest), min(dtype.largest, INT64.largest)
    return (bool if dtype is BOOL else int,), dtype.smallest, dtype.largest


def _fill_value(op: str, value: Any, dtype: DType) -> Any:
    """A number as a Python number of the type's own kind, refused if the type cannot hold it."""
    kind, low, high = _plainly_held(dtype)
    if type(value) in kind and low <= value <= high:
        return value
    if isinstance(value, traced.Traced):
        if value.node.number is not None and (dtype.is_float or dtype.is_integer):
            check_at_run_time(op, value.node, dtype)
        return value
    if isinstance(value, np.generic | np.ndarray) and not value.shape:
        value = value.item()
    if not isinstance(value, int | float | complex):
        return value
    if dtype is BOOL:
        return bool(value)
    if dtype.is_complex:
        return complex(_fill_value(op, value.real, dtype.part), _fill_value(op, value.imag, dtype.part))
    if isinstance(value, complex):
        raise TypeError(f"{op}: {dtype} cannot hold the value {value}; choose a complex dtype")
    is_finite = isinstance(value, int) or math.isfinite(value)
    if dtype.is_float:
        overflows = dtype.largest + (1 << (dtype.bias - dtype.fraction_bits - 1))  # the least that rounds to inf
        if not is_finite or -overflows < value < overflows:
            return value if isinstance(value, int) and abs(value) < 1 << 63 else float(value)
    elif is_finite and dtype.smallest <= math.trunc(value) <= dtype.largest:
        return math.trunc(value)
    raise _out_of_range(op, dtype, (), value)


def _out_of_range(op: str, dtype: DType, position: tuple[int, ...], value: float) -> Exception:
    limits = (
        f"{-dtype.largest:.5g} to {dtype.largest:.5g}" if dtype.is_float else f"{dtype.smallest} to {dtype.largest}"
    )
    return RangeError(f"{op}: {dtype} cannot hold the value {value} (valid: {limits}); choose another dtype")


def check_at_run_time(op: str, number: Node, dtype: DType) -> None:
    if number.dtype.is_complex or (dtype.is_integer and not (number.dtype.is_float or may_overflow(number, dtype))):
        return
    value = cast(number, FLOAT64)
    if dtype.is_float:
        bad = isinf(rounded(value, dtype)) & ~isinf(value)
    else:
        bad = ~((value - float(dtype.smallest) > -1) & (value < float(dtype.largest + 1)))
    context.current().checks.append(Check(bad, value, functools.partial(_out_of_range, op, dtype)))


def _converted(value: Node, dtype: DType, op: str) -> Node:
    if value.dtype.is_complex and not (dtype.is_complex or dtype is BOOL):
        raise TypeError(f"{op}: {dtype} cannot hold a value of type {value.dtype}; choose a complex dtype")
    return rounded(value, dtype, op)


@entry
def _full(value: Node, shape: Any, dtype: DType) -> Node:
    return shapes.broadcast_to(
        rounded(given("full", value), dtype, "full"), shapes.checked_shape("full", shape), "full"
    )


def _dtype_of(op: str, thing: Any, dtype: Any) -> DType:
    if dtype is None:
        if type(thing) is float:
            return FLOAT64
        if isinstance(thing, traced.Traced):
            return thing.node.dtype
        dtype = thing.dtype if hasattr(thing, "dtype") else np.asarray(thing).dtype
    return dtypes.parse(op, dtype)


def _one_value(op: str, value: Any, fill_value: Any) -> Any:
    """The Array API standard has another name for it."""
    if value is not None and fill_value is not None:
        raise TypeError(f"{op}: value and fill_value are the same parameter; pass one of them")
    return given(op, fill_value if value is None else value)


def _placed(op: str, x: Array, device: Any) -> Array:
    from opwright.interop.places import placed  # a program without devices starts sooner without it

    return placed(op, x, device)


@builtin(0)
def full(
    shape: int | Sequence[int],
    value: Array = None,
    dtype: Any = None,
    *,
    fill_value: Any = None,
    device: Any = None,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """An array with one value, also called `fill_value`, everywhere. One that the type cannot hold is an error."""
    if value is None or fill_value is not None or device is not None:
        made = full(shape, _one_value("full", value, fill_value), dtype, out=out, accumulate=accumulate)
        return _placed("full", made, device)
    chosen = _dtype_of("full", value, dtype)
    value = _fill_value("full", value, chosen)
    if context.is_tracing() and context.current().box and out is None:  # so that no array is made
        return traced.boxed(_full.function(traced.unboxed(value), shape, chosen))
    call = _full.call
    return call((shape, chosen), out, accumulate, value)


def _second(model: Value, value: Value) -> Value:
    return value


# The model is an operand, though it is never read, so that the result takes its memory order.
_shaped_like = helper(
    _second, None, lambda t, *_: t, cost=0, types=lambda op, n: ([n[0].dtype, n[1].dtype], n[1].dtype)
)
_shaped_like.for_complex(_second, 0, is_symmetric=True)


def _fill_like(x: Node, value: Node, dtype: DType) -> Node:
    x, value = given("full_like", x), given("full_like", value)
    return _shaped_like(x, shapes.broadcast_to(_converted(value, dtype, "full_like"), x.shape, "full_like"))


_full_like = Entry("full_like", _fill_like)


@builtin(1)
def full_like(
    x: Array,
    value: Array = None,
    dtype: Any = None,
    *,
    fill_value: Any = None,
    device: Any = None,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """`full` with the shape and by default the device and the type of x."""
    if value is None or fill_value is not None or device is not None:
        made = full_like(x, _one_value("full_like", value, fill_value), dtype, out=out, accumulate=accumulate)
        return _placed("full_like", made, device)
    chosen = _dtype_of("full_like", x, dtype)
    call = _full_like.call
    return call((chosen,), out, accumulate, x, _fill_value("full_like", value, chosen))


_filled_like = Entry(
    "full_like", lambda x, n, dtype: _fill_like(x, traced.unboxed(n), _dtype_of("full_like", x, dtype)), True
)


@builtin(1)
def zeros_like(
    x: Array, dtype: Any = None, *, device: Any = None, out: Array | None = None, accumulate: bool = False
) -> Array:
    """`full_like` with 0."""
    call = _filled_like.call
    made = call((0, dtype), out, accumulate, x)
    return made if device is None else _placed("zeros_like", made, device)


@builtin(1)
def ones_like(
    x: Array, dtype: Any = None, *, device: Any = None, out: Array | None = None, accumulate: bool = False
) -> Array:
    """`full_like` with 1."""
    call = _filled_like.call
    made = call((1, dtype), out, accumulate, x)
    return made if device is None else _placed("ones_like", made, device)


def _tiled(shape: Shape, dtype: DType, pieces: Sequence[tuple[Sequence[int], Node]]) -> Node:
    """An array that the pieces cover exactly, each from its own corner."""
    result = shapes.blank(shape, dtype)
    for corner, piece in pieces:
        result = shapes.scatter(result, piece, [Pick(start, axis) for axis, start in enumerate(corner)], "place")
    return result


def _merged(x: Node, axis: int) -> Node:
    """With an axis and the next as one."""
    return shapes.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _joined(op: str, pieces: Sequence[Node], axis: Any) -> Node:
    if axis is None:
        pieces, axis = [shapes.reshape(piece, (piece.size,)) for piece in pieces], 0
    at, dtype = shapes.checked_axis(op, axis, pieces[0].ndim), context.promotion().common(pieces)
    if blocks := runs(originals := pieces):
        order = [*range(1, at + 1), 0, *range(at + 1, blocks[0].ndim)]
        pieces = [_merged(shapes.transpose(block, order), at) for block in blocks]
    placed, start, others = [], 0, shapes.reduced_shape(pieces[0].shape, [at])
    for position, piece in enumerate(pieces):
        if shapes.reduced_shape(piece.shape, [at]) != others or piece.ndim != len(others):
            raise ValueError(
                f"{op}: array {position} has shape {piece.shape} and array 0 has {pieces[0].shape}, "
                f"but they may differ only along axis {at}"
            )
        placed.append(([start if i == at else 0 for i in range(piece.ndim)], cast(piece, dtype, op)))
        start += piece.shape[at]
    shape = shapes.checked_shape(op, (*others[:at], start, *others[at + 1 :]))
    return context.promotion().promoted(_tiled(shape, dtype, placed), originals)


def _listed(op: str, arrays: Any) -> Any:
    try:
        return iter(arrays)
    except TypeError:
        raise TypeError(f"{op}: it takes a sequence of arrays, but got {arrays!r}") from None


def _arrays(op: str, arguments: Sequence[Any]) -> list[Node]:
    if len(arguments) < 2 or any(argument is None for argument in arguments[:-1]):
        raise ValueError(f"{op}: it needs one array or more, and nothing else")
    return list(arguments[:-1])


@entry
def _concatenate(*arguments: Any) -> Node:
    return _joined("concatenate", _arrays("concatenate", arguments), arguments[-1])


@builtin(1)
def concatenate(
    arrays: Sequence[Array], axis: int | None = 0, *, out: Array | None = None, accumulate: bool = False
) -> Array:
    """The arrays end to end along an axis."""
    call = _concatenate.call
    return call((axis,), out, accumulate, *(arrays if type(arrays) is list else _listed("concatenate", arrays)))


def _interleaved(pieces: Sequence[Node]) -> Node:
    """A stack along the last axis. Placing one array at a time would store its elements one by one."""
    dtype, shape, position = context.promotion().common(pieces), pieces[0].shape, shapes.iota((len(pieces),), 0)
    result, *others = (shapes.reshape(cast(piece, dtype, "stack"), (*shape, 1)) for piece in pieces)
    for number, piece in enumerate(others, 1):
        result = where(equal(position, number), piece, result)

    def tangent(y: Derived, tangents: Tangents) -> Node:
        pairs = zip(y.operands, tangents, strict=True)
        return _interleaved([shapes.zeros_like(x) if t is None else t for x, t in pairs])

    def shares(y: Derived, cotangent: Node) -> Tangents:
        unmoved = [Pick(0, axis) for axis in range(len(shape))]
        return [shapes.view(cotangent, [*unmoved, Pick(number)], shape) for number in range(len(y.operands))]

    return Derived(result, pieces, Rule(tangent, shares, only_moves=True))


@entry
def _stack(*arguments: Any) -> Node:
    pieces = _arrays("stack", arguments)
    shape, at = pieces[0].shape, shapes.checked_axis("stack", arguments[-1], pieces[0].ndim + 1)
    if different := [piece.shape for piece in pieces if piece.shape != shape]:
        raise ValueError(f"stack: the arrays must have one shape, but there are {shape} and {different[0]}")
    if 0 < at == len(shape) and 1 < len(pieces) <= _MOST_CHOSEN:
        return context.promotion().promoted(_interleaved(pieces), pieces)
    if blocks := runs(pieces):
        order = [*range(1, at + 1), 0, *range(at + 1, len(shape) + 1)]
        blocks = [shapes.transpose(block, order) for block in blocks]
        return context.promotion().promoted(blocks[0], pieces) if len(blocks) == 1 else _joined("stack", blocks, at)
    return _joined("stack", [shapes.reshape(piece, (*shape[:at], 1, *shape[at:])) for piece in pieces], at)


@builtin(1)
def stack(arrays: Sequence[Array], axis: int = 0, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """The arrays side by side along a new axis."""
    call = _stack.call
    return call((axis,), out, accumulate, *(arrays if type(arrays) is list else _listed("stack", arrays)))


def bordered(x: Node, widths: Sequence[Sequence[int]], fill: Node) -> Node:
    """With (before, after) elements of one value along each axis."""
    shape = shapes.checked_shape(
        "pad", [before + n + after for n, (before, after) in zip(x.shape, widths, strict=True)]
    )
    corner, pieces = [before for before, _ in widths], []
    for axis, (before, after) in enumerate(widths):
        for start, extent in ((0, before), (before + x.shape[axis], after)):
            border = shapes.broadcast_to(fill, (*x.shape[:axis], extent, *shape[axis + 1 :]))
            pieces.append(([*corner[:axis], start, *[0] * (x.ndim - axis - 1)], border))
    return _tiled(shape, x.dtype, [*pieces, (corner, cast(x, x.dtype, "pad"))])  # next to the borders of its rows


def pad_widths(x: Node, pad_width: Any) -> list[list[int]]:
    """(before, after) for each axis."""
    try:
        asked = np.asarray(pad_width)
    except ValueError:
        raise ValueError(f"pad: pad_width is {pad_width!r}; give each axis as many widths as the others") from None
    if asked.size and asked.dtype.kind not in "iu":
        raise TypeError(f"pad: pad_width must hold integers, but it is {pad_width!r}")
    if (
        asked.shape not in [(), (1,), (2,), (1, 1), (1, 2), (x.ndim, 1), (x.ndim, 2), (0,) * (not x.ndim)]
        or (asked < 0).any()
    ):
        raise ValueError(
            f"pad: pad_width is {pad_width!r}; give a (before, after) pair, or one for each of {x.ndim} axes, from 0 up"
        )
    return np.broadcast_to(asked, (x.ndim, 2)).tolist() if x.ndim else []


@entry
def _pad(x: Node, value: Node, pad_width: Any, mode: Any = "constant") -> Node:
    x, value, widths = given("pad", x), given("pad", value), pad_widths(given("pad", x), pad_width)
    if mode != "constant":
        from opwright.ops.borders import continued  # a program without these modes starts sooner without it

        return continued(cast(x, x.dtype, "pad"), widths, mode)
    if value.shape:
        raise ValueError(f"pad: value must be one number, but it has shape {value.shape}")
    return bordered(x, widths, _converted(value, x.dtype, "pad"))


@builtin(1)
def pad(
    x: Array,
    pad_width: Any,
    value: Array = 0,
    *,
    mode: str = "constant",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """x with a border of one value, or as in NumPy's modes "edge", "reflect", "symmetric" and "wrap".

    `pad_width` is (before, after) for each axis, or for all.
    """
    if type(value) is not int or value:
        if isinstance(value, str) and mode == "constant":  # NumPy has the mode in this place
            return pad(x, pad_width, mode=value, out=out, accumulate=accumulate)
        if mode != "constant":
            raise ValueError(f"pad: a value goes only with mode='constant', not {mode!r}; leave it out")
        value = _fill_value("pad", value, _dtype_of("pad", x, None))
    call = _pad.call
    return call((pad_width,) if mode == "constant" else (pad_width, mode), out, accumulate, x, value)
