"""The positions of the elements that are not 0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opwright.dispatch.entry import Entry, builtin
from opwright.dtypes import BOOL, INT64
from opwright.ir import shapes
from opwright.ir.elementwise import cast, given
from opwright.ir.kinds import Compact
from opwright.ir.node import Node
from opwright.ir.refusals import refuse
from opwright.ops.define import Array


class _Untraceable(Entry):
    def traced(self, static: Any, out: Any, accumulate: bool, operands: Sequence[Any], boxes: bool) -> Any:
        refuse(f"{self.name}, whose shape depends on the data,", "use ow.where(x != 0, ...), or call it outside")


def _coordinates(x: Node, axis: int | None) -> Node:
    if not x.size:
        return shapes.constant(0, INT64, (0, x.ndim) if axis is None else (0,))
    return Compact(cast(x, BOOL), axis)


def _each_axis(x: Node) -> tuple[Node, ...]:
    if not given("nonzero", x).ndim:
        raise ValueError("nonzero: x has no axes; use argwhere, or give x an axis with x[None]")
    return tuple([_coordinates(x, axis) for axis in range(x.ndim)])


_nonzero, _argwhere = (
    _Untraceable("nonzero", _each_axis),
    _Untraceable("argwhere", lambda x: _coordinates(given("argwhere", x), None)),
)


@builtin(1)
def nonzero(x: Array) -> tuple[Array, ...]:
    """For each axis, the int64 positions of the elements that are not 0, in row-major order. NaN counts."""
    call = _nonzero.call
    return call((), None, False, x)  # type: ignore[no-any-return]


@builtin(1)
def argwhere(x: Array) -> Array:
    """A row of int64 positions for each element that is not 0, in row-major order. NaN counts."""
    call = _argwhere.call
    return call((), None, False, x)
