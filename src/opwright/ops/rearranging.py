"""Views of traced values: reshapes, transposes and NumPy's indexing. Concrete arrays have their own."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwright.dtypes import BOOL
from opwright.ir import context, shapes, traced, trees
from opwright.ir.kinds import Constant
from opwright.ir.node import OPS, Node, Pick, Shape
from opwright.ir.refusals import refuse
from opwright.ir.traced import Traced, Variable
from opwright.ops.indexing import with_trailing_axes
from opwright.ops.indices import element_of, is_moving, moving_slice, positions
from opwright.symbolic.size import is_integer, resolved


def _view_op(body: Callable[..., Node]) -> Callable[..., Node]:
    """Enters `body` as an op whose result shares the memory of its operand, unless it gathers."""

    @functools.wraps(body)
    def op(x: Any, *args: Any, **options: Any) -> Any:
        result = body(traced.strong(x), *args, **options)
        if isinstance(x, Node):
            return result
        is_view = isinstance(x, Traced) and not (body is subscript and gathers(*args, **options))
        return context.current().box(Variable(result, x.variable if is_view else None))

    OPS[body.__name__] = op
    return body


@_view_op
def reshape(x: Node, shape: Any) -> Node:
    wanted = shapes.integers("reshape", "shape", shape)
    known = math.prod(n for n in wanted if n != -1)
    filled = tuple(x.size // known if n == -1 and known else n for n in wanted)
    if wanted.count(-1) > 1 or any(n < 0 for n in filled) or math.prod(filled) != x.size:
        raise ValueError(f"reshape: an array of shape {x.shape} has {x.size} elements, which do not fill {wanted}")
    return shapes.reshape(x, filled)


@_view_op
def transpose(x: Node, axes: Any = None) -> Node:
    order = range(x.ndim)[::-1] if axes is None else shapes.checked_axes("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"transpose: {axes} must name each of the {x.ndim} axes once")
    return shapes.transpose(x, order)


@_view_op
def swapaxes(x: Node, first: Any, second: Any) -> Node:
    a, b = (shapes.checked_axis("swapaxes", axis, x.ndim) for axis in (first, second))
    return shapes.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


@_view_op
def moveaxis(x: Node, source: Any, destination: Any) -> Node:
    sources, targets = (shapes.checked_axes("moveaxis", axes, x.ndim) for axes in (source, destination))
    moved, others = dict(zip(targets, sources, strict=True)), (i for i in range(x.ndim) if i not in sources)
    return shapes.transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


@_view_op
def squeeze(x: Node, axis: Any = None) -> Node:
    axes = [i for i in shapes.checked_axes("squeeze", axis, x.ndim) if axis is not None or x.shape[i] == 1]
    if any(x.shape[i] != 1 for i in axes):
        raise ValueError(f"squeeze: only an axis of size 1 can be dropped, not axis {axis} of the shape {x.shape}")
    return shapes.without_axes(x, axes)


@_view_op
def expand_dims(x: Node, axis: Any) -> Node:
    rank = x.ndim + len(shapes.integers("expand_dims", "axis", axis))
    added, extents = shapes.checked_axes("expand_dims", axis, rank), iter(x.shape)
    return shapes.reshape(x, tuple(1 if i in added else next(extents) for i in range(rank)))


@_view_op
def broadcast_to(x: Node, shape: Any) -> Node:
    return shapes.broadcast_to(x, shapes.checked_shape("broadcast_to", shape))


@_view_op
def flip(x: Node, axis: Any = None) -> Node:
    axes = shapes.checked_axes("flip", axis, x.ndim)
    return subscript(x, tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)))


def _split(x: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    at = shapes.checked_axis("split", axis, x.ndim)
    cuts: Sequence[int] = shapes.integers("split", "indices_or_sections", indices_or_sections)
    if not hasattr(indices_or_sections, "__len__"):
        if cuts[0] < 1 or x.shape[at] % cuts[0]:
            raise ValueError(f"split: an axis of size {x.shape[at]} does not divide into {cuts[0]} equal sections")
        cuts = [x.shape[at] // cuts[0] * section for section in range(1, cuts[0])]
    keys = [(*[slice(None)] * at, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]
    return [OPS["subscript"](x, key) for key in keys]


OPS["split"] = _split


class Counting(tuple[int, ...]):
    """The shape of a concrete index array that counts from 0 along one axis, and so needs no gather."""


def _counts_up(item: Any) -> bool:
    if type(item) is not np.ndarray or item.dtype.kind not in "iu" or not 1 < item.size == max(item.shape):
        return False
    return bool((item.ravel() == np.arange(item.size)).all())


class _Flag(tuple[int, ...]):
    """The shape of True or False as an index, which adds an axis with one element or with none."""


def _is_array(item: Any) -> bool:
    if type(item) is np.ndarray:
        return True
    return isinstance(item, list | tuple | range | bool | np.bool_) or bool(getattr(item, "ndim", 0))


def gathers(key: Any) -> bool:
    """Whether indexing by `key` is certain to copy. An integer gives a view, even if it is a run-time value."""
    return any(map(_is_array, key if isinstance(key, tuple) else (key,)))


def _read(item: Any) -> Any:
    """An item of a key as None, an ellipsis, a slice, an integer, a concrete mask, or a kind of index array."""
    if item is None or item is ... or type(item) is slice or is_integer(item):
        return item
    if isinstance(item, Traced) and item.is_concrete and type(item := item.as_index()) is Counting:
        return item
    if not any(map(traced.is_symbolic, trees.flatten(item)[0])):
        if isinstance(item, bool | np.bool_ | list | tuple | range):
            item = np.asarray(item)
            item = item if item.size else item.astype(np.int64)
        elif not hasattr(item, "shape"):
            if not hasattr(item, "__index__"):
                raise IndexError(f"an index is an integer, a slice, None, ... or an array, not {type(item).__name__}")
            return operator.index(item)
        if type(item) is np.ndarray and item.dtype.kind not in "iu":
            if item.dtype != bool:
                raise IndexError(f"an array of indices must hold integers or bools, but it is {item.dtype}")
            return item if item.ndim else _Flag([int(item)])
        if _counts_up(item):
            return Counting(item.shape)
    index = traced.unboxed(item)
    if index.dtype is BOOL:
        refuse("x[mask], whose shape depends on the data,", "use ow.where(mask, x, 0), or ow.nonzero outside")
    if not index.dtype.is_integer and (index.size or not isinstance(item, list)):
        raise IndexError(f"an array of indices must hold integers or bools, but it is {index.dtype}")
    return int(index.value) if isinstance(index, Constant) and not index.shape else index


def _rank(item: Any) -> int:
    """How many axes of the array an item stands for."""
    return item.ndim if type(item) is np.ndarray else int(not (item is None or item is ... or type(item) is _Flag))


def _items(x: Node, key: Any) -> list[Any]:
    """One item for each axis of x, with None and flags for new axes, and an ellipsis only where it covers nothing."""
    given = [_read(item) for item in (key if isinstance(key, tuple) else (key,))]
    missing, ellipses = x.ndim - sum(map(_rank, given)), sum(item is ... for item in given)
    if missing < 0 or ellipses > 1:
        raise IndexError(f"too many indices for an array of shape {x.shape}")
    items: list[Any] = []
    axis = 0
    for item in given if ellipses else [*given, ...]:
        if type(item) is np.ndarray:  # a mask is the positions at which it holds
            if item.shape != x.shape[axis : axis + item.ndim] and item.size:
                raise IndexError(f"a mask of shape {item.shape} does not fit axis {axis} of the shape {x.shape}")
            items += map(_read, item.nonzero())
        else:
            items += [slice(None)] * missing if item is ... and missing else [item]
        axis += missing if item is ... else _rank(item)
    return items


def _block(items: Sequence[Any]) -> Shape:
    """The shape to which the index arrays broadcast."""
    arrays = [item for item in items if isinstance(item, Node | Counting | _Flag)]
    try:
        return shapes.broadcast_shapes(
            "indexing", [a.shape if isinstance(a, Node) else tuple(a) for a in arrays] or [()]
        )
    except ValueError as error:
        raise IndexError(str(error)) from None


@_view_op
def subscript(x: Node, key: Any) -> Node:
    items = _items(x, key)
    block = _block(items)
    advanced = [position for position, item in enumerate(items) if isinstance(item, Node | Counting | _Flag | int)]
    # As in NumPy, the index arrays' axes stay in place if the arrays are neighbours, and otherwise come first.
    block_at = advanced[0] if advanced and advanced[-1] - advanced[0] < len(advanced) else 0
    shape: list[int] = []
    picks: list[Pick] = []
    found: list[tuple[Node, int | None]] = []  # each index; one for a slice has the number of axes up to its own
    block_end = 0
    for position, item in enumerate(items):
        if position == block_at:
            shape += block
            block_end = len(shape)
        if item is None:
            shape.append(1)
        if not _rank(item):
            continue
        axis, extent = len(picks), x.shape[len(picks)]
        if is_moving(item):
            window = moving_slice(item, extent)
            picks.append(Pick(indirect=True))
            shape.append(window.size)
            found.append((window, len(shape)))
        elif isinstance(item, slice):
            start, step, length = resolved(item, extent)
            picks.append(Pick(start, len(shape), step if length > 1 else 1))
            shape.append(length)
        elif isinstance(item, Node):
            picks.append(Pick(indirect=True))
            mode = "skip" if 0 in block and item.shape else "raise"  # NumPy checks only the positions that it reads
            found.append((positions("indexing", item, extent, axis, mode, element_of("index")), None))
        elif isinstance(item, Counting):
            if max(item) > extent and 0 not in block:
                raise IndexError(f"index {extent} is out of range for axis {axis} of an array of shape {x.shape}")
            picks.append(Pick(0, block_end - len(item) + item.index(max(item))))
        elif -extent <= item < extent:
            picks.append(Pick(item + extent if item < 0 else item))
        else:
            raise IndexError(f"index {item} is out of range for axis {axis} of an array of shape {x.shape}")
    indices = [with_trailing_axes(index, len(shape) - (end or block_end)) for index, end in found]
    return shapes.view(x, picks, tuple(shape), indices)
