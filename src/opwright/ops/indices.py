"""Checks index arrays, and turns them into the int64 positions that views and scatters take."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from opwright.dtypes import BOOL, INT64, UINT64, DType
from opwright.ir import context, numbers, shapes
from opwright.ir.affine import Affine, affine
from opwright.ir.context import Check
from opwright.ir.elementwise import TypeRule, cast
from opwright.ir.formulas import Applied, level_of
from opwright.ir.node import OPS, Node
from opwright.ir.traced import Traced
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


def _is_counted(number: Node) -> bool:
    """Whether it is a Python integer that changes between the steps of a loop."""
    return type(number.number) is int and level_of(number.formula) is not None


def _counted_position(index: Node, extent: int, mode: str) -> Node | None:
    """It is checked while tracing, for all the steps at once, and so stays affine. None if it is out of range."""
    low, high = numbers.bounds_of(index)
    lowest = -extent if mode == "raise" else 0
    if low < 0 or high >= extent:
        shift = numbers.decided(lambda n: (extent if n < 0 else 0) if lowest <= n < extent else None, index)
        if shift != 0:
            return None if shift is None else cast(index, INT64) + shift
    return cast(index, INT64)


def _cut(extent: int, step: int, start: int | None, stop: int | None) -> tuple[int, int]:
    """How far a slice begins after its `start`, and its length."""
    picked = range(extent)[start:stop:step]
    return picked.start - (start or 0), len(picked)


def is_moving(item: Any) -> bool:
    """Whether it is a slice with an end that changes between the steps of a loop, or a window."""
    return type(item) is slice and (any(map(_moves, (item.start, item.stop))) or _is_window(item))


def _is_window(part: slice) -> bool:
    """Whether it starts at a run-time integer on which its width does not depend, as `t : t + k` does."""
    ends = [end.node for end in (part.start, part.stop) if isinstance(end, Traced) and not end.is_concrete]
    forms = [*filter(None, [affine(end) for end in ends if end.formula and type(end.number) is int])]
    if len(forms) < 2 or not forms[0].terms:
        return False
    return forms[1].plus(forms[0], -1).terms.keys().isdisjoint(forms[0].terms)


def _moves(end: Any) -> bool:
    return isinstance(end, Traced) and not end.is_concrete and _is_counted(end.node)


def _fits_throughout(start: Node, width: int, extent: int) -> bool:
    low, high = numbers.bounds_of(start)
    return low >= 0 and 0 <= width <= extent - high


def _checked_window(start: Node, width: Affine, step: int, extent: int) -> Node:
    """For a start that only a kernel knows. The length must be known now, so the slice cannot be cut short."""
    if any(term.number is None for term in width.terms):
        numbers.unknown(())
    span = max(width.constant + sum([n * numbers.value_of(term) for term, n in width.terms.items()]), 0)

    def error(position: tuple[int, ...], value: Any) -> Exception:
        return IndexError(
            f"indexing: a slice of {span} starts at {value}, but its axis has size {extent}; "
            "one that moves with a loop must lie inside, counted from the front"
        )

    if span > extent:
        raise error((), "the counter")
    bad = (start < 0) | (start > extent - span)
    context.current().checks.append(Check(bad, start, error))
    shape = (len(range(0, span, step)),)
    return shapes.broadcast_to(Affine(0, {OPS["where"](bad, 0, start): 1}, {-1: step}).node(shape), shape)


def moving_slice(part: slice, extent: int) -> Node:
    """Its positions. A guard keeps its length the same in all the steps, unless that is certain."""
    step, ends = 1 if part.step is None else operator.index(part.step), (part.start, part.stop)
    moves: Callable[[Any], bool] = (lambda end: True) if _is_window(part) else _moves
    start, stop = (affine(end.node) if moves(end) else None for end in ends)
    if start and stop and step > 0 and not numbers.are_known([part.start.node]):
        return _checked_window(cast(part.start.node, INT64), stop.plus(start, -1), step, extent)
    formulas = [end.node.formula if moves(end) else None if end is None else operator.index(end) for end in ends]
    width = stop.plus(start, -1) if start and stop else None
    if width and width.is_constant and step > 0 and _fits_throughout(part.start.node, width.constant, extent):
        shift, length = 0, len(range(0, width.constant, step))
    else:
        cut = Applied(functools.partial(_cut, extent, step), formulas)
        if not (start and stop) and (level := level_of(cut)):
            level.reason = "the length of a slice changes with its counter"
        shift, length = context.current().read(cut)
    first = start or Affine(formulas[0] or 0)
    return shapes.broadcast_to(first.plus(Affine(shift, {}, {-1: step})).node((length,)), (length,))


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
    if _is_counted(index) and (found := _counted_position(index, extent, mode)) is not None:
        return found
    if mode == "raise" and level_of(index.formula):
        raise error((), numbers.value_of(index))
    if mode == "raise":
        context.current().checks.append(Check(_is_bad(index, extent), index, error))
    return _MODES[mode](index, extent)
