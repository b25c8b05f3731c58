"""Rules for scatters. Each puts its updates where a gather with the same index would read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from opwright.dtypes import BOOL, INT64, DType
from opwright.frontend.torch.rules.indexing import (
    from_the_start,
    index_by_arrays,
    is_mask,
    require_fit,
    route,
    with_an_axis,
    without_masks,
)
from opwright.frontend.torch.rules.table import REWRITES, Unsupported, aten, rule, stored, typed
from opwright.ir import shapes
from opwright.ir.differentiate import stop_gradient
from opwright.ir.kinds import View
from opwright.ir.kinds.derived import unrecorded
from opwright.ir.node import OPS, Node
from opwright.ops.arithmetic import where
from opwright.ops.indexing import scattered
from opwright.ops.logic import equal

_COMBINES = {"add": "sum", "sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}


def _put(op: str, places: Node, updates: Node, combine: str) -> Node:
    """The array that `places` is a view of, with the updates combined into those elements."""
    assert isinstance(places, View)
    x, updates = places.source, shapes.broadcast_to(stored(updates, places.dtype), places.shape, op)
    if not places.size:
        return +x
    if combine in ("set", "sum"):
        return shapes.scatter(x, updates, places.picks, combine, places.indices)
    return scattered(op, x, updates, (list(places.picks), places.shape, list(places.indices)), combine)


def _again(places: Node, x: Node) -> Node:
    """The same elements of another array."""
    return places.with_args((x, *places.args[1:]))


def _set(op: str, places: Node, updates: Node) -> Node:
    """Where an index repeats, PyTorch gives each of its updates the gradient, although only the last one stays."""
    result = _put(op, places, updates, "set")
    if not result.dtype.is_inexact:
        return result
    cleared = _put(op, places, shapes.constant(0, result.dtype), "set")
    return unrecorded(result, _put(op, _again(places, cleared), updates, "sum"))


def _identity(combine: str, dtype: DType) -> Any:
    if combine == "sum" or dtype is BOOL:
        return combine == "min"
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else (dtype.smallest, dtype.largest)
    return lowest if combine == "max" else highest


def _reduced_into(op: str, places: Node, updates: Node, reduce: str | None, includes_self: bool = True) -> Node:
    if reduce is None:
        return _set(op, places, updates)
    if reduce not in _COMBINES:
        raise Unsupported(f"with reduce={reduce!r}")
    combine, dtype, shape = _COMBINES[reduce], places.dtype, places.args[0].shape
    start = places
    if not includes_self:
        start = _again(places, _put(op, places, shapes.constant(_identity(combine, dtype), dtype), "set"))
    total = _put(op, start, updates, combine)
    if not includes_self and combine != "sum" and dtype.is_float:
        # An old element that equals the result counts as a tie in PyTorch's gradient, although it gets no share.
        old = where(equal(places, _again(places, total)), stop_gradient(places), start)
        return unrecorded(total, _put(op, _again(places, _put(op, places, old, "set")), updates, combine))
    if reduce != "mean":
        return total
    counts = _put(op, _again(places, shapes.constant(includes_self, INT64, shape)), shapes.constant(1, INT64), "sum")
    divisor = typed(OPS["maximum"](counts, 1), dtype)
    mean: Node = total / divisor if dtype.is_inexact else total // divisor
    return mean


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce)
def _scatter(
    dtype: DType, x: Node, dim: int, index: Node, source: Any, reduce: str | None = None, includes_self: bool = True
) -> Node:
    if not index.size:
        return +x
    picks, found = route("scatter", with_an_axis(x), dim, with_an_axis(index))
    updates = stored(source, dtype)
    if isinstance(source, Node) and source.number is None:
        updates = OPS["subscript"](with_an_axis(source), tuple(map(slice, found.shape)))
        if updates.shape != found.shape:
            raise RuntimeError(f"scatter: the index has shape {[*index.shape]}, but the source only {[*source.shape]}")
    places = shapes.view(with_an_axis(x), picks, found.shape, [found])
    return shapes.reshape(_reduced_into("scatter", places, updates, reduce, includes_self), x.shape)


rule(aten.scatter_add)(lambda dtype, x, dim, index, source: _scatter(dtype, x, dim, index, source, "sum"))


def _slices(x: Node, dim: int, index: Node) -> Node:
    """Those at an index along one axis."""
    whole = [slice(None)] * shapes.checked_axis("dim", dim, max(x.ndim, 1))
    places: Node = OPS["subscript"](with_an_axis(x), (*whole, with_an_axis(index)))
    return places


def _into_slices(op: str, x: Node, dim: int, index: Node, source: Node, *reduction: Any) -> Node:
    places = _slices(x, dim, from_the_start(op, index))
    if places.shape != with_an_axis(source).shape:
        raise RuntimeError(f"{op}: the source must have shape {[*places.shape]}, but it has {[*source.shape]}")
    return shapes.reshape(_reduced_into(op, places, source, *reduction), x.shape)


@rule(aten.index_add)
def _index_add(dtype: DType, x: Node, dim: int, index: Node, source: Node, alpha: Any) -> Node:
    source = source if not isinstance(alpha, Node) and alpha == 1 else source * typed(alpha, dtype)
    return _into_slices("index_add", x, dim, index, source, "sum")


rule(aten.index_copy)(lambda dtype, x, dim, index, source: _into_slices("index_copy", x, dim, index, source, None))
rule(aten.index_reduce)(lambda dtype, *arguments: _into_slices("index_reduce", *arguments))


@rule(aten.index_fill)
def _index_fill(dtype: DType, x: Node, dim: int, index: Node, value: Any) -> Node:
    return shapes.reshape(_put("index_fill", _slices(x, dim, index), stored(value, dtype), "set"), x.shape)


@rule(aten.put)
def _put_flat(dtype: DType, x: Node, index: Node, source: Node, accumulate: bool) -> Node:
    if source.size != index.size:
        raise IndexError(f"put: the index has {index.size} elements, but the source has {source.size}")
    flat, index, source = (shapes.reshape(each, (each.size,)) for each in (x, index, source))
    return shapes.reshape(_reduced_into("put", _slices(flat, 0, index), source, "sum" if accumulate else None), x.shape)


@rule(aten.index_put.default)
def _index_put(dtype: DType, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool) -> Node:
    return _reduced_into("index_put", index_by_arrays(dtype, x, indices), values, "sum" if accumulate else None)


def _put_by_masks(x: Any, indices: Sequence[Any], values: Any, accumulate: bool) -> Any:
    """Values that do not vary along one mask need no count of it."""
    if not any(map(is_mask, indices)):
        return NotImplemented
    *before, mask = indices
    after = x.ndim - len(before) - mask.ndim
    if any(index is not None for index in before) or (values.ndim > after and values.shape[-after - 1] != 1):
        return aten.index_put(x, without_masks(x, indices), values, accumulate)
    require_fit(x, mask, len(before))
    spread = mask.bool().reshape([*mask.shape, *[1] * after])
    if values.numel() == 1 and not accumulate:
        return aten.masked_fill(x, spread, values.reshape(()))
    leading, trailing = x.shape[: len(before)], x.shape[x.ndim - after :]
    values = values.expand(*leading, 1, *trailing).reshape(*leading, *[1] * mask.ndim, *trailing)
    return aten.where(spread, x + values if accumulate else values, x)


def _into_diagonal(x: Any, source: Any, *diagonal: int) -> Any:
    copy = x.clone()
    if (view := copy.diagonal(*diagonal)).shape != source.shape:
        raise RuntimeError(f"diagonal_scatter: the diagonal has shape {[*view.shape]}, but src has {[*source.shape]}")
    view.copy_(source)
    return copy


REWRITES[aten.diagonal_scatter.default] = _into_diagonal
REWRITES[aten.index_put.default] = _put_by_masks
REWRITES[aten._index_put_impl.default] = lambda *arguments: aten.index_put(*arguments[:-1])
