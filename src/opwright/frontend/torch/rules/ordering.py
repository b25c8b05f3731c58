"""Rules for cumulative operators, sorts, searches and quantiles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opwright.dtypes import INT64, DType
from opwright.frontend.torch.results import SHRINKERS
from opwright.frontend.torch.rules.table import Unsupported, aten, axes_of, overloads, rule, stored
from opwright.ir import shapes
from opwright.ir.differentiate import stop_gradient
from opwright.ir.elementwise import cast
from opwright.ir.kinds.derived import with_tangent
from opwright.ir.node import OPS, Node
from opwright.ir.traced import unboxed
from opwright.ops import composites, cumulative, ordering, quantiles
from opwright.ops.arithmetic import gate, maximum, where
from opwright.ops.logic import equal, isnan
from opwright.ops.reduction import attains

Pair = Sequence[Node]  # It has the values and their indices.


def _along(function: Callable[..., Node | Pair]) -> Callable[..., Node | Pair]:
    """A rule from a function of (x, axis, ...). A tensor of rank 0 counts as a row of one element."""

    def with_an_axis(dtype: DType, x: Node, dim: int, *options: Any) -> Node | Pair:
        if x.dtype.is_complex and function is not _cumsum:
            raise Unsupported("of a complex tensor")
        row = stored(x if x.ndim else composites.flatten(x), dtype)
        found = function(row, shapes.checked_axis("dim", dim, row.ndim), *options)
        if x.ndim:
            return found
        return shapes.reshape(found, ()) if isinstance(found, Node) else [shapes.reshape(part, ()) for part in found]

    return with_an_axis


def _cumsum(x: Node, axis: int, _: Any) -> Any:
    return cumulative.cumsum(x, axis, dtype=x.dtype)


def _extreme_so_far(op: Callable[..., Node], x: Node, axis: int) -> Pair:
    """The last of several ties gives the index, and gets the whole gradient."""
    x = ordering.comparable(op.__name__, x)
    extremes = op(x, axis)
    indices = cumulative.cummax(where(attains(x, extremes), shapes.iota(x.shape, axis), 0), axis)
    return with_tangent(extremes, x, lambda t, _, x, found: shapes.taken_along(t, found, axis), indices), indices


def _sorted(x: Node, axis: int, descending: bool) -> Pair:
    return ordering.sort(x, axis, descending=descending), ordering.argsort(x, axis, descending=descending)


def _at_rank(x: Node, axis: int, rank: Node, keepdim: bool) -> Pair:
    indices = shapes.taken_along(ordering.argsort(x, axis), rank, axis)
    found = shapes.taken_along(x, indices, axis), indices
    return found if keepdim else [shapes.without_axes(part, [axis]) for part in found]


def _kth(x: Node, axis: int, k: int, keepdim: bool) -> Pair:
    if not 1 <= k <= x.shape[axis]:
        raise RuntimeError(f"kthvalue: k is {k}, but dimension {axis} has size {x.shape[axis]}")
    return _at_rank(x, axis, shapes.constant(k - 1, INT64, (1,) * x.ndim), keepdim)


def _middle(skips_nan: bool, x: Node, axis: int) -> Any:
    """The rank of the lower middle element, or of the first NaN."""
    numbers = OPS["sum"](cast(~isnan(x), INT64), axis, keepdims=True)
    middle = maximum(numbers - 1, 0) // 2
    return middle if skips_nan else where(numbers < x.shape[axis], numbers, middle)


def _median_along(skips_nan: bool, x: Node, axis: int, keepdim: bool) -> Pair:
    return _at_rank(x, axis, _middle(skips_nan, x, axis), keepdim)


def _median(skips_nan: bool, dtype: DType, x: Node) -> Node:
    """Ties share the gradient evenly."""

    def tangent(t: Node, median: Node, x: Node) -> Any:
        ties = equal(x, median) | (isnan(x) & isnan(median))
        return OPS["sum"](gate(ties, t)) / OPS["sum"](cast(ties, x.dtype))

    if not x.size:
        raise Unsupported("of an empty tensor")
    row = composites.flatten(ordering.comparable("median", x))
    found = shapes.taken_along(ordering.sort(stop_gradient(row)), _middle(skips_nan, row, 0), 0)
    return with_tangent(shapes.reshape(found, ()), row, tangent)


def _quantile(skips_nan: bool, dtype: DType, x: Node, q: Any, dim: int | None, keepdim: bool, method: str) -> Node:
    if isinstance(q, float) and not 0 <= q <= 1:
        raise RuntimeError(f"quantile: q is {q}, but it must be from 0 to 1")
    return quantiles.quantiles_of(x, stored(q, dtype), axes_of(x, dim), keepdim, method, dtype, skips_nan, True)


@rule(aten.searchsorted)
def _searchsorted(dtype: DType, table: Node, x: Any, _: bool, right: bool, side: str | None, sorter: Any) -> Any:
    return ordering.searchsorted(table, unboxed(x), "right" if right or side == "right" else "left", sorter)


@rule(aten.bucketize)
def _bucketize(dtype: DType, x: Any, boundaries: Node, _: bool, right: bool) -> Node:
    return ordering.searched(boundaries, unboxed(x), right)


def _with_small_k(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {**arguments, "k": 1 if arguments["k"] > 0 else 0}


def _enter() -> None:
    rule(aten.cumsum.default)(_along(_cumsum))
    rule(aten.cumprod.default)(_along(lambda x, axis, _: cumulative.cumprod(x, axis, dtype=x.dtype)))
    rule(aten.logcumsumexp.default)(_along(cumulative.logcumsumexp))
    for op in cumulative.cummax, cumulative.cummin:
        rule(getattr(aten, op.__name__).default)(_along(functools.partial(_extreme_so_far, op)))
    sort, top = _along(_sorted), _along(lambda x, axis, k, largest: ordering.topk(x, k, axis, largest=largest))
    rule(aten.sort.default)(sort)
    rule(aten.sort.stable)(lambda dtype, x, stable, *options: sort(dtype, x, *options))
    rule(aten.topk.default)(lambda dtype, x, k, dim, largest, _: top(dtype, x, dim, k, largest))
    rule(aten.kthvalue.default)(lambda dtype, x, k, dim, keep: _along(_kth)(dtype, x, dim, k, keep))
    for skips_nan, median, quantile in (False, aten.median, aten.quantile), (True, aten.nanmedian, aten.nanquantile):
        rule(median.default)(functools.partial(_median, skips_nan))
        rule(median.dim)(_along(functools.partial(_median_along, skips_nan)))
        rule(quantile)(functools.partial(_quantile, skips_nan))
    SHRINKERS.update(dict.fromkeys([aten.topk.default, aten.kthvalue.default], _with_small_k))
    SHRINKERS.update(dict.fromkeys(overloads(aten.searchsorted), lambda arguments: {**arguments, "sorter": None}))


_enter()
