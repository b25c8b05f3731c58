"""The distinct elements of an array, in order. Each NaN counts by itself. Their number cannot be traced."""

from __future__ import annotations

from typing import NamedTuple

from opwright.dispatch.entry import Entry
from opwright.dtypes import BOOL, INT64
from opwright.ir import shapes, traced
from opwright.ir.elementwise import given
from opwright.ir.node import OPS, Node
from opwright.ir.refusals import refuse
from opwright.ops import ordering
from opwright.ops.composites import diff, flatten, resized
from opwright.ops.creation import concatenate
from opwright.ops.cumulative import cumsum
from opwright.ops.define import Array
from opwright.ops.indexing import scatter_reduce, take
from opwright.ops.rearranging import subscript
from opwright.ops.selection import nonzero


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def _runs(x: Node, with_positions: bool) -> tuple[Node, ...]:
    """The sorted elements, and where a new value begins. Then their positions in x, and each element's run."""
    flat = ordering.comparable("unique", flatten(given("unique", x)))
    order = ordering.sorted_positions(flat, 0)
    elements = take(flat, order, mode="skip") if with_positions else ordering.sorted_elements(flat, 0)
    changes = OPS["not_equal"](subscript(elements, slice(1, None)), subscript(elements, slice(-1)))
    begins = resized(concatenate([shapes.constant(True, BOOL, (1,)), changes]), 0, x.size)
    if not with_positions:
        return elements, begins
    inverse = scatter_reduce(shapes.constant(0, INT64, flat.shape), order, cumsum(begins) - 1, mode="skip")
    return elements, begins, order, shapes.reshape(inverse, x.shape)


_sorted_runs = Entry("unique", _runs)
_lengths = Entry("unique", lambda starts, all_: diff(starts, append=shapes.constant(all_.size, INT64)))


def _found(op: str, x: Array, with_positions: bool) -> tuple[Array, ...]:
    """The values, the start of each one's run, and the rest of what `_runs` gives."""
    if traced.is_symbolic(x):
        refuse(f"{op}, whose shape depends on the data,", "call it outside")
    elements, begins, *rest = _sorted_runs.call((with_positions,), None, False, x)
    (starts,) = nonzero(begins)
    return take(elements, starts), starts, begins, *rest


def unique_values(x: Array, /) -> Array:
    """The distinct elements in order, with each NaN by itself. It cannot be traced."""
    return _found("unique_values", x, False)[0]


def unique_counts(x: Array, /) -> UniqueCounts:
    """`unique_values`, and how often each occurs."""
    values, starts, begins = _found("unique_counts", x, False)
    return UniqueCounts(values, _lengths.call((), None, False, starts, begins))


def unique_inverse(x: Array, /) -> UniqueInverse:
    """`unique_values`, and the position among those of each element of x."""
    values, *_, inverse = _found("unique_inverse", x, True)
    return UniqueInverse(values, inverse)


def unique_all(x: Array, /) -> UniqueAll:
    """`unique_values`, where each first occurs in the flattened x, the inverse positions, and the counts."""
    values, starts, begins, order, inverse = _found("unique_all", x, True)
    return UniqueAll(values, take(order, starts), inverse, _lengths.call((), None, False, starts, begins))
