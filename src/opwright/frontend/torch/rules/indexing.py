"""Rules for gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from opwright.dtypes import DType
from opwright.frontend.torch.rules.table import REWRITES, Unsupported, aten, rule, typed
from opwright.frontend.torch.tensor import TracedTensor
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.differentiate import stop_gradient
from opwright.ir.node import OPS, Node, Pick
from opwright.ir.refusals import refuse
from opwright.ops.arithmetic import where
from opwright.ops.indices import element_of, positions
from opwright.ops.logic import equal


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(x: Any, indices: Sequence[Any]) -> Any:
    """A concrete mask is the positions at which it holds."""
    if not any(map(_is_mask, indices)):
        return NotImplemented
    if any(_is_mask(index) and isinstance(index, TracedTensor) for index in indices):
        refuse("x[mask], whose shape depends on the data,", "use torch.where(mask, x, 0), or index outside")
    found: list[Any] = []
    for index in indices:
        if _is_mask(index) and index.shape != x.shape[len(found) : len(found) + index.ndim]:
            raise IndexError(f"a mask of shape {[*index.shape]} does not fit axis {len(found)} of {[*x.shape]}")
        found += index.nonzero().unbind(1) if _is_mask(index) else [index]
    return aten.index(x, found)


def _masked_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool) -> Any:
    """One value wherever a mask holds."""
    *before, mask = indices
    if any(index is not None for index in before) or not _is_mask(mask) or values.numel() != 1 or accumulate:
        return NotImplemented
    if mask.shape != x.shape[len(before) : len(before) + mask.ndim]:
        raise IndexError(f"a mask of shape {[*mask.shape]} does not fit axis {len(before)} of {[*x.shape]}")
    spread = mask.bool().reshape([*mask.shape, *[1] * (x.ndim - len(before) - mask.ndim)])
    return aten.masked_fill(x, spread, values.reshape(()))


REWRITES.update({aten.index.Tensor: _without_masks, aten.index_put.default: _masked_put})


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(dtype: DType, x: Node, indices: Sequence[Node | None]) -> Any:
    return OPS["subscript"](x, tuple([slice(None) if index is None else index for index in indices]))


def _with_an_axis(x: Node) -> Node:
    return x if x.ndim else shapes.reshape(x, (1,))


def _from_the_start(op: str, index: Node) -> Node:
    """Most of PyTorch's functions do not count a negative index from the end, as ours do."""

    def error(position: tuple[int, ...], value: int) -> Exception:
        return IndexError(f"{op}: {element_of('index')(position)} is {value}, but it must not be negative")

    if index.size:
        context.current().checks.append(Check(index < 0, index, error))
    return index


@rule(aten.index_select)
def _index_select(dtype: DType, x: Node, dim: int, index: Node) -> Node:
    taken: Node = OPS["take"](_with_an_axis(x), _with_an_axis(_from_the_start("index_select", index)), dim)
    return taken if x.ndim else shapes.reshape(taken, ())


@rule(aten.take)
def _take(dtype: DType, x: Node, index: Node) -> Any:
    return OPS["take"](x, index)


@rule(aten.embedding)
def _embedding(dtype: DType, table: Node, index: Node, padding: int, scales_by_count: bool, is_sparse: bool) -> Any:
    if scales_by_count or is_sparse:
        raise Unsupported("with scale_grad_by_freq or sparse gradients")
    rows = OPS["take"](table, _from_the_start("embedding", index), 0)
    is_padding = equal(shapes.reshape(index, (*index.shape, 1)), padding)
    return rows if padding < 0 else where(is_padding, stop_gradient(rows), rows)


@rule(aten.one_hot)
def _one_hot(dtype: DType, index: Node, classes: int) -> Any:
    if classes < 0:
        raise Unsupported("without num_classes")
    found = positions("one_hot", _from_the_start("one_hot", index), classes, index.ndim, "raise", element_of("tensor"))
    return equal(shapes.reshape(found, (*index.shape, 1)), shapes.iota((classes,), 0))


def _route(op: str, x: Node, dim: int, index: Node) -> tuple[list[Pick], Node]:
    """Where the elements of an index point in x. Along the other axes, the index may be the shorter."""
    at = shapes.checked_axis(op, dim, x.ndim)
    if index.ndim != x.ndim or any(i != at and n > x.shape[i] for i, n in enumerate(index.shape)):
        raise RuntimeError(f"{op}: an index of shape {[*index.shape]} does not fit {[*x.shape]} apart from axis {at}")
    picks = [Pick(indirect=True) if axis == at else Pick(0, axis) for axis in range(x.ndim)]
    return picks, positions(op, _from_the_start(op, index), x.shape[at], at, "raise", element_of("index"))


@rule(aten.gather)
def _gather(dtype: DType, x: Node, dim: int, index: Node, is_sparse: bool) -> Node:
    if is_sparse:
        raise Unsupported("with sparse gradients")
    if not index.size:
        return shapes.view(x, [Pick()] * x.ndim, index.shape)
    picks, found = _route("gather", _with_an_axis(x), dim, _with_an_axis(index))
    return shapes.reshape(shapes.view(_with_an_axis(x), picks, found.shape, [found]), index.shape)


@rule(aten.scatter_add)
def _scatter_add(dtype: DType, x: Node, dim: int, index: Node, source: Node) -> Node:
    if not index.size:
        return +x
    picks, found = _route("scatter_add", _with_an_axis(x), dim, _with_an_axis(index))
    updates = OPS["subscript"](_with_an_axis(source), tuple(map(slice, found.shape)))
    if updates.shape != found.shape:
        raise RuntimeError(f"scatter_add: the index has shape {[*index.shape]}, but the source only {[*source.shape]}")
    return shapes.reshape(shapes.scatter(_with_an_axis(x), updates, picks, "sum", [found]), x.shape)


@rule(aten.index_add)
def _index_add(dtype: DType, x: Node, dim: int, index: Node, source: Node, alpha: Any) -> Node:
    source = source if not isinstance(alpha, Node) and alpha == 1 else source * typed(alpha, dtype)
    index = _from_the_start("index_add", index)
    total = OPS["scatter_reduce"](_with_an_axis(x), _with_an_axis(index), _with_an_axis(source), dim)
    return shapes.reshape(total, x.shape)


@rule(aten.index_put.default)
def _index_put(dtype: DType, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool) -> Any:
    arrays = [index for index in indices if index is not None and index.dtype.kind == "signed"]
    if not accumulate or len(arrays) < len(indices):
        raise Unsupported("unless it adds at integer indices along the first axes, or puts one value under a mask")
    shape = shapes.broadcast_shapes("index_put", [index.shape for index in arrays])
    index = OPS["stack"]([shapes.broadcast_to(each, shape) for each in arrays], -1)
    return OPS["scatter_nd_add"](x, index, shapes.broadcast_to(values, (*shape, *x.shape[len(arrays) :]), "index_put"))
