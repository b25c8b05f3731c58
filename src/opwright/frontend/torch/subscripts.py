"""Indexing by run-time integers. PyTorch would read their values, so the views that they give are taken here."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from opwright.dtypes import BOOL, INT64
from opwright.frontend.torch import views
from opwright.frontend.torch.dialect import TorchDialect
from opwright.frontend.torch.selections import Selection
from opwright.frontend.torch.sizes import strides_of
from opwright.frontend.torch.tensor import TracedTensor, plainly
from opwright.ir import context, numbers, shapes
from opwright.ir.context import Check
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node, Pick
from opwright.ir.traced import Traced, Variable
from opwright.ops.indexing import with_trailing_axes
from opwright.ops.indices import element_of, is_moving, moving_slice, positions


def is_run_time(item: Any) -> bool:
    if not isinstance(item, Traced) or type(item) is Selection:
        return False
    node = item.variable.latest
    return not node.shape and node.dtype.is_integer and getattr(item, "dtype", None) is not torch.uint8


def _axes_taken(item: Any) -> int:
    """By one item of an index, other than an ellipsis."""
    if item is None or isinstance(item, bool):
        return 0
    if isinstance(item, Traced):
        return item.node.ndim if item.node.dtype is BOOL else 1
    array = torch.as_tensor(item) if not isinstance(item, int | slice) else None
    return int(array.ndim) if array is not None and array.dtype in (torch.bool, torch.uint8) else 1


def _view(dialect: TorchDialect, x: Any, dim: int, index: Callable[[int, int], Node], step: int = 1) -> TracedTensor:
    """`index(axis, extent)` gives the positions along the axis, which is dropped if they have rank 0."""
    base = views.base_of(dialect, x)
    node, axis = base.read(), shapes.checked_axis("indexing", dim, base.latest.ndim)
    found = index(axis, node.shape[axis])
    with plainly():
        strides = list(strides_of(x))
    strides[axis : axis + 1] = [strides[axis] * step] * found.ndim
    picks = [Pick(0, i if i < axis else i + found.ndim - 1) for i in range(node.ndim)]
    picks[axis], shape = Pick(indirect=True), (*node.shape[:axis], *found.shape, *node.shape[axis + 1 :])
    found = with_trailing_axes(found, node.ndim - axis - 1) if found.ndim else found
    return dialect.tensor(Variable(shapes.view(node, picks, shape, [found]), base), strides)


def _position(index: Any, axis: int, extent: int) -> Node:
    node = numbers.settled([index.node])[0]
    assert node is not None
    return positions("indexing", node, extent, axis, "raise", element_of("index"))


def select(dialect: TorchDialect, x: Any, dim: int, index: Any) -> TracedTensor:
    return _view(dialect, x, dim, functools.partial(_position, index))


def _window(dialect: TorchDialect, x: Any, dim: int, part: slice) -> TracedTensor:
    if (step := 1 if part.step is None else operator.index(part.step)) <= 0:
        raise ValueError("step must be greater than zero")
    return _view(dialect, x, dim, lambda axis, extent: moving_slice(part, extent), step)


def narrow(dialect: TorchDialect, x: Any, dim: int, start: Any, length: Any) -> TracedTensor:
    """Unlike a slice, it is never cut short."""
    length = shapes.integer("narrow", "length", length)
    if is_moving(slice(start, None)) and length >= 0 and 0 <= start <= x.shape[dim] - length:
        return _window(dialect, x, dim, slice(start, start + length))

    def window(axis: int, extent: int) -> Node:
        if not 0 <= length <= extent:
            raise RuntimeError(f"narrow: the length is {length}, but axis {axis} has size {extent}")
        given = cast(start.node, INT64)
        first = OPS["where"](given < 0, given + extent, given)

        def error(position: tuple[int, ...], value: int) -> Exception:
            return IndexError(f"narrow: {length} elements from {value} do not fit axis {axis} of size {extent}")

        context.current().checks.append(Check((first < 0) | (first > extent - length), given, error))
        found: Node = OPS["clip"](first, 0, extent - length) + shapes.iota((length,), 0)
        return found

    return _view(dialect, x, dim, window)


def without_run_time_items(dialect: TorchDialect, x: Any, key: Any) -> tuple[Any, Any]:
    """A view and a key that pick the same. PyTorch too takes integers and slices before index arrays."""
    items = list(key) if type(key) is tuple else [key]
    for position in reversed([i for i, item in enumerate(items) if is_run_time(item) or is_moving(item)]):
        if any(item is ... for item in items[:position]):
            axis = x.ndim - sum(map(_axes_taken, items[position:]))
        else:
            axis = sum(map(_axes_taken, items[:position]))
        if type(item := items[position]) is slice:
            x, items[position] = _window(dialect, x, axis, item), slice(None)
        else:
            x = select(dialect, x, axis, items.pop(position))
        key = tuple(items)
    return x, key
