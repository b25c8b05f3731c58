"""Checks index arrays, and turns them into the int64 positions that views and scatters take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opwright.dtypes import BOOL, INT64, UINT64, DType
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.elementwise import TypeRule
from opwright.ir.node import Node
from opwright.maths.scalar import Value, select
from opwright.ops.define import helper

Place = Callable[[tuple[int, ...]], str]  # how to name an element of an index array in an error


def _inside(position: Value, extent: Value) -> Value:
    return position.to(UINT64) < extent.to(UINT64)


def _from_either_end(index: Value, extent: Value) -> Value:
    position = index.to(INT64)
    return select(position < 0, position + extent, position) if index.dtype.kind == "signed" else position


def _position_or_skip(index: Value, extent: Value) -> Value:
    """The CPU's schedules know this form, and drop its guard once the check has passed."""
    return select(_inside(index.to(INT64), extent), index.to(INT64), -1)


def _position(index: Value, extent: Value) -> Value:
    """A bad index fails its check; it also becomes -1, so that nothing outside an array is ever touched."""
    return _position_or_skip(_from_either_end(index, extent), extent)


def _is_bad_index(index: Value, extent: Value) -> Value:
    return ~_inside(_from_either_end(index, extent), extent)


def _giving(result: DType) -> TypeRule:
    return lambda op, nodes: ([nodes[0].dtype, INT64], result)


_MODES = {
    "raise": helper(_position, cost=3, types=_giving(INT64)),
    "skip": helper(_position_or_skip, cost=2, types=_giving(INT64)),
}
_is_bad = helper(_is_bad_index, cost=3, types=_giving(BOOL))


def element_of(name: str, *trailing: int) -> Place:
    return lambda position: f"{name}{[*position, *trailing]}" if position or trailing else name


def require_integers(op: str, index: Node) -> None:
    if not index.dtype.is_integer and (index.size or index.dtype is BOOL):  # NumPy reads [] as floating
        raise TypeError(f"{op}: indices must be integers, but they are {index.dtype}; convert them with astype")


def positions(op: str, index: Node, extent: int, axis: int, mode: Any, place: Place) -> Node:
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"{op}: mode is {mode!r}; it must be 'raise' or 'skip'")
    require_integers(op, index)
    if not index.size:
        return shapes.constant(0, INT64, index.shape)

    def error(position: tuple[int, ...], value: int) -> Exception:
        valid = f"valid: {-extent} to {extent - 1}" if extent else "no index is valid"
        return IndexError(f"{op}: {place(position)} is {value}, but axis {axis} of x has size {extent} ({valid})")

    if type(index.number) is int and not INT64.smallest <= index.number <= INT64.largest:
        if mode == "raise":
            raise error((), index.number)
        return shapes.constant(-1, INT64)
    if mode == "raise":
        context.current().checks.append(Check(_is_bad(index, extent), index, error))
    return _MODES[mode](index, extent)
