"""Sorting, the best few elements, and searching sorted arrays.

Equal elements keep their order in both directions. NaN of either sign is the largest, and -0.0 equals 0.0.
"""

from __future__ import annotations

from typing import Any, Literal

from opwright.dispatch.entry import builtin, entry
from opwright.dtypes import INT32, INT64
from opwright.ir import context, recomputing, shapes
from opwright.ir.differentiate import original
from opwright.ir.elementwise import cast, given, refuse_complex, rounded
from opwright.ir.kinds import Derived, Search, Select, Sort
from opwright.ir.kinds.derived import Rule, with_tangent
from opwright.ir.kinds.rowwise import Order
from opwright.ir.node import OPS, Node, Pick, Tangents, walk
from opwright.ir.sizes import rank
from opwright.ops.arithmetic import gate
from opwright.ops.define import Array
from opwright.ops.logic import equal
from opwright.ops.reduction import total


def comparable(op: str, x: Node) -> Node:
    """A computed half type holds more bits than it will keep, and those must not decide between equal elements."""
    if given(op, x).dtype.is_complex:
        refuse_complex(op, x.dtype)
    return rounded(x, x.dtype) if x.dtype.is_half and shapes.computed_under([original(x)]) else cast(x, x.dtype)


def _rows(op: str, x: Node, axis: Any) -> tuple[Node, int]:
    x = comparable(op, x)
    return (shapes.reshape(x, (x.size,)), 0) if axis is None else (x, shapes.checked_axis(op, axis, x.ndim))


def sorted_positions(x: Node, axis: int, descending: bool = False) -> Node:
    if not x.size:
        return shapes.constant(0, INT64, x.shape)
    if x.shape[axis] > INT32.largest:  # A position has to share 64 bits with a key.
        raise ValueError(f"argsort: a row has {x.shape[axis]} elements, but the limit is {INT32.largest}")
    return Sort(x, axis, Order(descending, True)).state()[0]


def sorted_elements(x: Node, axis: int, descending: bool = False) -> Node:
    if not x.size:
        return x
    (values,) = Sort(x, axis, Order(descending)).state()
    return with_tangent(
        cast(values, x.dtype), x, lambda t, _, x: shapes.taken_along(t, sorted_positions(x, axis, descending), axis)
    )


@entry
def _sort(x: Node, axis: Any, descending: Any) -> Node:
    return sorted_elements(*_rows("sort", x, axis), bool(descending))


@entry
def _argsort(x: Node, axis: Any, descending: Any) -> Node:
    return sorted_positions(*_rows("argsort", x, axis), bool(descending))


@builtin(1)
def sort(
    x: Array,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The elements in order along an axis. It is always stable, and NaN is the largest."""
    call = _sort.call
    return call((axis, descending), out, accumulate, x)


@builtin(1)
def argsort(
    x: Array,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The int64 position of each element of `sort(x)`."""
    call = _argsort.call
    return call((axis, descending), out, accumulate, x)


def _selection_rule(x: Node, axis: int) -> Rule:
    """A gather. If x is too large to store, so is a scatter into it, and each element looks for its cotangent."""

    def jvp(y: Derived, tangents: Tangents) -> Node | None:
        return None if tangents[0] is None else shapes.taken_along(tangents[0], y.saved[0], axis)

    def vjp(y: Derived, cotangent: Node) -> list[Node]:
        whole = y.operands[0].shape
        picks = [Pick(0, y.ndim if i == axis else i) for i in range(y.ndim)]
        shape = (*shapes.reduced_shape(whole, [axis]), y.shape[axis])
        found, shares = (shapes.view(each, picks, shape) for each in (y.saved[0], cotangent))
        narrow = INT32 if whole[axis] <= INT32.largest else INT64  # That takes no more lanes than the elements do.
        is_own = equal(shapes.iota((*whole, 1), axis, narrow), cast(found, narrow))
        return [shapes.reshape(total(gate(is_own, shares), (y.ndim,)), whole)]

    is_enlarged = x.dtype.is_float and rank(x) > 1 and x in recomputing.choose(walk([x]), ()).enlarged
    return Rule(jvp, vjp if is_enlarged else None, only_moves=True)


@entry
def _topk(x: Node, k: Any, axis: Any, largest: Any) -> tuple[Node, Node]:
    x, at = _rows("topk", x, axis)
    count = shapes.integer("topk", "k", k)
    if not 0 <= count <= x.shape[at]:
        raise ValueError(f"topk: k is {count}, but axis {at} of x has size {x.shape[at]} (valid: 0 to {x.shape[at]})")
    shape = (*x.shape[:at], count, *x.shape[at + 1 :])
    if 0 in shape:
        positions = shapes.constant(0, INT64, shape)
        return shapes.taken_along(x, positions, at), positions
    places = shapes.broadcast_to(shapes.iota(x.shape, at), x.shape)
    values, positions = Select((x, places), at, Order(bool(largest)), count).state()
    return Derived(cast(values, x.dtype), [x], _selection_rule(x, at), [positions]), positions


@builtin(1)
def topk(x: Array, k: int, axis: int | None = -1, *, largest: bool = True) -> tuple[Array, Array]:
    """The k largest or smallest elements along an axis and their int64 positions, best first. Earlier ones win ties."""
    call = _topk.call
    return call((k, axis, largest), None, False, x)  # type: ignore[no-any-return]


def searched(table: Node, values: Node, is_right: bool) -> Node:
    """The rows are along the table's last axis. Its other axes, if it has any, are the first ones of the values."""
    common = context.promotion().common([table, values])
    table, values = (comparable("searchsorted", cast(x, common, "searchsorted")) for x in (table, values))
    if not table.size or not values.size:
        return shapes.constant(0, INT64, values.shape)
    *leading, length = table.shape
    return Search(shapes.reshape(table, (*leading, *[1] * (values.ndim - len(leading)), length)), values, is_right)


@entry
def _searchsorted(table: Node, values: Node, sorter: Node | None, side: Any) -> Node:
    op = "searchsorted"
    if not isinstance(side, str) or side not in ("left", "right"):
        raise ValueError(f"{op}: side is {side!r}; it must be 'left' or 'right'")
    leading = given(op, table).shape[:-1]
    if not table.ndim or (leading and not shapes.are_equal(given(op, values).shape[:-1], leading)):
        raise ValueError(
            f"{op}: the sorted array has shape {table.shape} and the values {given(op, values).shape}; "
            "it needs one axis, or the same axes as the values apart from the last"
        )
    if sorter is not None:
        if not shapes.are_equal(sorter.shape, table.shape):
            raise ValueError(f"{op}: sorter has shape {sorter.shape}, but the array has shape {table.shape}")
        table = OPS["take_along_axis"](table, sorter, -1)
    return searched(table, given(op, values), side == "right")


@builtin(2)
def searchsorted(
    x: Array,
    values: Array,
    side: Literal["left", "right"] = "left",
    sorter: Array | None = None,
    *,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """For each value, how many elements of the sorted x are smaller, or with side="right" not larger."""
    call = _searchsorted.call
    return call((side,), out, accumulate, x, values, sorter)
