"""Rules for gathers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from opwright.dtypes import DType
from opwright.frontend.torch.rules.table import Unsupported, aten, rule
from opwright.frontend.torch.tensor import TracedTensor
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.differentiate import stop_gradient
from opwright.ir.node import OPS, Node, Pick
from opwright.ir.refusals import refuse
from opwright.ops.arithmetic import where
from opwright.ops.indices import element_of, positions
from opwright.ops.logic import equal


def is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def require_fit(x: Any, mask: Any, axis: int) -> None:
    if mask.shape != x.shape[axis : axis + mask.ndim]:
        raise IndexError(f"a mask of shape {[*mask.shape]} does not fit axis {axis} of {[*x.shape]}")


def without_masks(x: Any, indices: Sequence[Any]) -> list[Any]:
    """A concrete mask is the positions at which it holds."""
    if any(is_mask(index) and isinstance(index, TracedTensor) for index in indices):
        refuse("A mask beside other index arrays, or with a value for each element,", "use torch.where")
    found: list[Any] = []
    for index in indices:
        if is_mask(index):
            require_fit(x, index, len(found))
        found += index.nonzero().unbind(1) if is_mask(index) else [index]
    return found


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index_by_arrays(dtype: DType, x: Node, indices: Sequence[Node | None]) -> Any:
    return OPS["subscript"](x, tuple([slice(None) if index is None else index for index in indices]))


def with_an_axis(x: Node) -> Node:
    return x if x.ndim else shapes.reshape(x, (1,))


def from_the_start(op: str, index: Node) -> Node:
    """Most of PyTorch's functions do not count a negative index from the end, as ours do."""

    def error(position: tuple[int, ...], value: int) -> Exception:
        return IndexError(f"{op}: {element_of('index')(position)} is {value}, but it must not be negative")

    if index.size:
        context.current().checks.append(Check(index < 0, index, error))
    return index


@rule(aten.index_select)
def _index_select(dtype: DType, x: Node, dim: int, index: Node) -> Node:
    taken: Node = OPS["take"](with_an_axis(x), with_an_axis(from_the_start("index_select", index)), dim)
    return taken if x.ndim else shapes.reshape(taken, ())


@rule(aten.take)
def _take(dtype: DType, x: Node, index: Node) -> Any:
    return OPS["take"](x, index)


@rule(aten.embedding)
def _embedding(dtype: DType, table: Node, index: Node, padding: int, scales_by_count: bool, is_sparse: bool) -> Any:
    if scales_by_count or is_sparse:
        raise Unsupported("with scale_grad_by_freq or sparse gradients")
    rows = OPS["take"](table, from_the_start("embedding", index), 0)
    is_padding = equal(shapes.reshape(index, (*index.shape, 1)), padding)
    return rows if padding < 0 else where(is_padding, stop_gradient(rows), rows)


@rule(aten.one_hot)
def _one_hot(dtype: DType, index: Node, classes: int) -> Any:
    if classes < 0:
        raise Unsupported("without num_classes")
    found = positions("one_hot", from_the_start("one_hot", index), classes, index.ndim, "raise", element_of("tensor"))
    return equal(shapes.reshape(found, (*index.shape, 1)), shapes.iota((classes,), 0))


def route(op: str, x: Node, dim: int, index: Node) -> tuple[list[Pick], Node]:
    """Where the elements of an index point in x. Along the other axes, the index may be the shorter."""
    at = shapes.checked_axis(op, dim, x.ndim)
    if index.ndim != x.ndim or any(i != at and n > x.shape[i] for i, n in enumerate(index.shape)):
        raise RuntimeError(f"{op}: an index of shape {[*index.shape]} does not fit {[*x.shape]} apart from axis {at}")
    picks = [Pick(indirect=True) if axis == at else Pick(0, axis) for axis in range(x.ndim)]
    return picks, positions(op, from_the_start(op, index), x.shape[at], at, "raise", element_of("index"))


@rule(aten.gather)
def _gather(dtype: DType, x: Node, dim: int, index: Node, is_sparse: bool) -> Node:
    if is_sparse:
        raise Unsupported("with sparse gradients")
    if not index.size:
        return shapes.view(x, [Pick()] * x.ndim, index.shape)
    picks, found = route("gather", with_an_axis(x), dim, with_an_axis(index))
    return shapes.reshape(shapes.view(with_an_axis(x), picks, found.shape, [found]), index.shape)
