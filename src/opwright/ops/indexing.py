"""Gathers, scatters and slices."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from opwright import dtypes, interop
from opwright.dispatch import overrides
from opwright.dispatch.entry import Entry, builtin, entry
from opwright.ir import aliasing, shapes
from opwright.ir.elementwise import cast, given, refuse_complex
from opwright.ir.graph import OUT, require_kind
from opwright.ir.kinds import Constant, Derived, Input, View
from opwright.ir.kinds.derived import Rule
from opwright.ir.node import OPS, Node, Pick, Shape, Tangents
from opwright.ir.traced import Traced
from opwright.ops import indices as index_arrays
from opwright.ops.arithmetic import gate
from opwright.ops.define import Array
from opwright.ops.indices import element_of, positions
from opwright.ops.reduction import attains, total
from opwright.symbolic.size import resolved

Mode: TypeAlias = Literal["raise", "skip"]
Route: TypeAlias = tuple[list[Pick], Shape, list[Node]]  # a view's picks, shape and indices

_WHOLE = builtins.slice(None)
_INDIRECT = Pick(indirect=True)


def with_trailing_axes(index: Node, count: int) -> Node:
    return shapes.reshape(index, (*index.shape, *(1,) * count))


def _route_nd(op: str, shape: Shape, index: Node, mode: Any) -> Route:
    if not given(op, index).shape or index.shape[-1] > len(shape):
        raise ValueError(
            f"{op}: the last axis of index says how many axes of x it picks from, at most {len(shape)}, "
            f"but index has shape {index.shape}"
        )
    index_arrays.require_integers(op, index)
    *leading, depth = index.shape
    rows = [Pick(0, axis) for axis in range(len(leading))]
    columns = [shapes.view(index, [*rows, Pick(k)], tuple(leading)) for k in range(depth)]
    found = [positions(op, column, shape[k], k, mode, element_of("index", k)) for k, column in enumerate(columns)]
    rest = len(shape) - depth
    picks = [*[_INDIRECT] * depth, *[Pick(0, len(leading) + axis) for axis in range(rest)]]
    return picks, shapes.checked_shape(op, (*leading, *shape[depth:])), [with_trailing_axes(p, rest) for p in found]


def _route_along(op: str, shape: Shape, index: Node, axis: Any, mode: Any) -> Route:
    """The index's axes take the place of one axis of x."""
    at = shapes.checked_axis(op, axis, len(shape))
    if isinstance(index, Constant) and index.dtype.is_integer and mode == "raise":  # it needs no check at run time
        if index.size and not -shape[at] <= index.value < shape[at]:
            raise IndexError(f"{op}: the index is {index.value}, but axis {at} of x has size {shape[at]}")
        index, mode = shapes.constant(index.value % max(shape[at], 1), dtypes.INT64, index.shape), "skip"
    found = positions(op, index, shape[at], at, mode, element_of("indices"))
    picks = [_INDIRECT if i == at else Pick(0, i if i < at else i + index.ndim - 1) for i in range(len(shape))]
    result = shapes.checked_shape(op, (*shape[:at], *index.shape, *shape[at + 1 :]))
    return picks, result, [with_trailing_axes(found, len(shape) - at - 1)]


def scattered(op: str, x: Node, updates: Node, route: Route, combine: str) -> Node:
    picks, shape, found = route
    if given(op, updates).shape != shape and updates.shape:
        raise ValueError(f"{op}: for this x and index, updates must have shape {shape}, but it has {updates.shape}")
    if x.dtype.is_complex and combine != "sum":
        refuse_complex(f"{op} with {combine}", x.dtype)
    if updates.size:
        require_kind(op, "updates", updates, "x", x)
    x, updates = cast(x, x.dtype), shapes.broadcast_to(cast(updates, x.dtype, op), shape)
    if not x.size:
        return x
    if not found:  # every update lands on the whole of x
        leading = tuple(range(updates.ndim - x.ndim))
        whole: Node = x + shapes.without_axes(total(updates, leading), leading)
        return whole if updates.size else x
    result = shapes.scatter(x, updates, picks, combine, found)
    if combine == "sum":
        return result

    def tangent(extreme: Derived, tangents: Tangents) -> Node:
        """Ties share the gradient evenly."""
        (x, updates), found = extreme.operands, extreme.saved
        wins = attains(x, extreme), attains(updates, shapes.view(extreme, picks, shape, found))
        shares = [
            shapes.zeros_like(p) if t is None else gate(w, t)
            for w, t, p in zip(wins, tangents, (x, updates), strict=True)
        ]
        ties = shapes.scatter(cast(wins[0], x.dtype), cast(wins[1], x.dtype), picks, "sum", found)
        mean: Node = shapes.scatter(shares[0], shares[1], picks, "sum", found) / ties
        return mean

    return Derived(result, [x, updates], Rule(tangent), found)


def combined(part: Node, updates: Node, combine: str) -> Node:
    """The array of which `part` is a view, with the updates set there, or combined by "sum", "max" or "min"."""
    assert isinstance(part, View)
    x, combine = part.source, "max" if combine == "sum" and part.dtype is dtypes.BOOL else combine
    if combine != "set" and part.indices:
        return scattered("at", x, updates, (list(part.picks), part.shape, list(part.indices)), combine)
    if combine != "set":  # no index repeats
        updates = OPS[{"sum": "add", "max": "maximum", "min": "minimum"}[combine]](part, updates)
    return aliasing.written([part], x, updates)


def _in_place(scatter: Entry) -> Entry:
    """For `out=x`, which then costs only as much as the updates. The shape and type of x are the last attributes."""

    def body(*arguments: Any) -> Any:
        *others, shape, dtype = arguments
        return scatter.function(Input(shape, dtypes.parse(scatter.name, dtype), OUT), *others)

    return Entry(scatter.name, body)


def _can_update(op: str, x: Array, out: Array | None, accumulate: bool) -> bool:
    """Autograd and registered kernels have to see x as an operand."""
    is_plain = out is x and type(x) is np.ndarray and not accumulate
    return is_plain and not any(key.owner == op and key.backend == "cpu" for key in overrides.kernels)


@entry
def _gather_nd(x: Node, index: Node, mode: Any) -> Node:
    return shapes.view(x, *_route_nd("gather_nd", given("gather_nd", x).shape, index, mode))


@builtin(2)
def gather_nd(
    x: Array, index: Array, *, mode: Mode = "raise", out: Array | None = None, accumulate: bool = False
) -> Array:
    """x[index[..., 0], index[..., 1], ...]. With mode="skip", an index outside [0, n) reads 0."""
    call = _gather_nd.call
    return call((mode,), out, accumulate, x, index)


@entry
def _scatter_nd_add(x: Node, index: Node, updates: Node, mode: Any) -> Node:
    op = "scatter_nd_add"
    return scattered(op, x, updates, _route_nd(op, given(op, x).shape, index, mode), "sum")


_scatter_nd_add_in_place = _in_place(_scatter_nd_add)


@builtin(3)
def scatter_nd_add(
    x: Array, index: Array, updates: Array, *, mode: Mode = "raise", out: Array | None = None, accumulate: bool = False
) -> Array:
    """A copy of x with the updates added where `gather_nd` would read them. Duplicates add up."""
    if out is not None and _can_update("scatter_nd_add", x, out, accumulate):
        return _scatter_nd_add_in_place.call((mode, x.shape, x.dtype), x, False, index, updates)
    call = _scatter_nd_add.call
    return call((mode,), out, accumulate, x, index, updates)


@entry
def _scatter_nd(index: Node, updates: Node, shape: Any, mode: Any) -> Node:
    zeros = shapes.constant(0, given("scatter_nd", updates).dtype, shapes.checked_shape("scatter_nd", shape))
    return scattered("scatter_nd", zeros, updates, _route_nd("scatter_nd", zeros.shape, index, mode), "sum")


@builtin(2)
def scatter_nd(
    index: Array,
    updates: Array,
    shape: Sequence[int],
    *,
    mode: Mode = "raise",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """`scatter_nd_add` into zeros."""
    call = _scatter_nd.call
    return call((shape, mode), out, accumulate, index, updates)


@entry
def _scatter_reduce(x: Node, indices: Node, updates: Node, axis: Any, reduce: Any, mode: Any) -> Node:
    if not isinstance(reduce, str) or reduce not in ("sum", "max", "min"):
        raise ValueError(f"scatter_reduce: reduce is {reduce!r}; it must be 'sum', 'max' or 'min'")
    if given("scatter_reduce", indices).ndim != 1:
        raise ValueError(f"scatter_reduce: indices must have one axis, but they have shape {indices.shape}")
    return scattered(
        "scatter_reduce",
        x,
        updates,
        _route_along("scatter_reduce", given("scatter_reduce", x).shape, indices, axis, mode),
        reduce,
    )


_scatter_reduce_in_place = _in_place(_scatter_reduce)


@builtin(3)
def scatter_reduce(
    x: Array,
    indices: Array,
    updates: Array,
    axis: int = 0,
    *,
    reduce: Literal["sum", "max", "min"] = "sum",
    mode: Mode = "raise",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """A copy of x in which each slice of the updates along `axis` is combined with the slice that it indexes."""
    if out is not None and _can_update("scatter_reduce", x, out, accumulate):
        return _scatter_reduce_in_place.call((axis, reduce, mode, x.shape, x.dtype), x, False, indices, updates)
    call = _scatter_reduce.call
    return call((axis, reduce, mode), out, accumulate, x, indices, updates)


def _flat_if_none(x: Node, axis: Any) -> tuple[Node, Any]:
    return (shapes.reshape(x, (x.size,)), 0) if axis is None else (x, axis)


@entry
def _take(x: Node, indices: Node, axis: Any, mode: Any) -> Node:
    x, axis = _flat_if_none(given("take", x), axis)
    return shapes.view(x, *_route_along("take", x.shape, given("take", indices), axis, mode))


@builtin(2)
def take(
    x: Array,
    indices: Array,
    axis: int | None = None,
    out: Array | None = None,  # in NumPy's order; keyword-only defaults would add a quarter to a tiny call
    mode: Mode = "raise",
    accumulate: bool = False,
) -> Array:
    """The slices of x at the indices along one axis, or the elements of x in row-major order."""
    call = _take.call
    return call((axis, mode), out, accumulate, x, indices)


@entry
def _take_along_axis(x: Node, indices: Node, axis: Any, mode: Any) -> Node:
    op = "take_along_axis"
    x, axis = _flat_if_none(given(op, x), axis)
    at = shapes.checked_axis(op, axis, x.ndim)
    if given(op, indices).ndim != x.ndim:
        raise ValueError(
            f"{op}: x has shape {x.shape}, so indices need {x.ndim} axes, but they have shape {indices.shape}"
        )
    shape = shapes.broadcast_shapes(op, [shapes.reduced_shape(x.shape, [at]), indices.shape])
    picks = [_INDIRECT if i == at else Pick(0, None if n == 1 else i) for i, n in enumerate(x.shape)]
    return shapes.view(x, picks, shape, [positions(op, indices, x.shape[at], at, mode, element_of("indices"))])


@builtin(2)
def take_along_axis(
    x: Array,
    indices: Array,
    axis: int | None = -1,
    *,
    mode: Mode = "raise",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """An element of x for each index along one axis; the other axes broadcast."""
    call = _take_along_axis.call
    return call((axis, mode), out, accumulate, x, indices)


def _slices(op: str, ndim: int, axes: Any, starts: Any, ends: Any, strides: Any) -> list[builtins.slice]:
    axes, key = shapes.checked_axes(op, shapes.integers(op, "axes", axes), ndim), [_WHOLE] * ndim
    starts, ends = shapes.integers(op, "starts", starts), shapes.integers(op, "ends", ends)
    strides = (1,) * len(axes) if op == "slice" else shapes.integers(op, "strides", strides)
    if not len(axes) == len(starts) == len(ends) == len(strides):
        lengths = ", ".join(str(len(items)) for items in (axes, starts, ends, strides)[: 3 if op == "slice" else 4])
        raise ValueError(f"{op}: the lists must be equally long, but their lengths are {lengths}")
    if 0 in strides:
        raise ValueError(f"{op}: a stride cannot be 0, but the strides are {list(strides)}")
    for position, axis in enumerate(axes):
        key[axis] = builtins.slice(starts[position], ends[position], strides[position])
    return key


def _sliced(x: Node, op: str, *lists: Any) -> Node:
    ranges = [resolved(part, n) for n, part in zip(given(op, x).shape, _slices(op, x.ndim, *lists), strict=True)]
    picks = [Pick(start, axis, step if length > 1 else 1) for axis, (start, step, length) in enumerate(ranges)]
    return shapes.view(x, picks, tuple([length for _, _, length in ranges]))


_copied_slice = Entry("slice", _sliced)


def _slice(op: str, x: Array, out: Array | None, accumulate: bool, *lists: Any) -> Array:
    if out is None and not accumulate and isinstance(x, Traced):
        return OPS["subscript"](x, (*_slices(op, x.node.ndim, *lists), ...))
    if out is None and not accumulate and isinstance(x, np.ndarray):
        key: Any = (*_slices(op, x.ndim, *lists), ...)
        return x[key]
    if out is None and not accumulate and hasattr(x, "ndim"):  # noqa: SIM102
        if (view := interop.sliced(x, _slices(op, x.ndim, *lists))) is not None:
            return view
    call = _copied_slice.call
    return call((op, *lists), out, accumulate, x)


@builtin(1)
def slice(
    x: Array,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    *,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """A view of x from each start up to each end along the axes, clamped as Python's slices are."""
    return _slice("slice", x, out, accumulate, axes, starts, ends, None)


@builtin(1)
def strided_slice(
    x: Array,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    strides: Sequence[int],
    *,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """As `slice`, with a step for each axis, which may be negative."""
    return _slice("strided_slice", x, out, accumulate, axes, starts, ends, strides)
