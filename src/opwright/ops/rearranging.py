"""Views of traced values: reshapes, transposes and NumPy's indexing. Concrete arrays have their own."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwright.dtypes import BOOL
from opwright.graph import context, shapes, traced, trees
from opwright.graph.node import OPS, Node, Pick
from opwright.graph.refusals import refuse
from opwright.graph.traced import Traced, Variable
from opwright.ops.indexing import with_trailing_axes
from opwright.ops.indices import element_of, positions


def _view_op(body: Callable[..., Node]) -> Callable[..., Node]:
    """Enters `body` as an op whose result shares the memory of its operand, unless it gathers."""

    @functools.wraps(body)
    def op(x: Any, *args: Any, **options: Any) -> Any:
        result = body(traced.strong(x), *args, **options)
        if isinstance(x, Node):
            return result
        gathers = body is subscript and (len(result.args) > 1 or np.ndarray in map(type, trees.flatten(args)[0]))
        return context.current().box(Variable(result, x.variable if isinstance(x, Traced) and not gathers else None))

    OPS[body.__name__] = op
    return body


@_view_op
def reshape(x: Node, shape: Any) -> Node:
    wanted = shapes.integers("reshape", "shape", shape)
    known = math.prod(n for n in wanted if n != -1)
    filled = tuple(x.size // known if n == -1 and known else n for n in wanted)
    if wanted.count(-1) > 1 or min(filled, default=0) < 0 or math.prod(filled) != x.size:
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


class _Counting(tuple[int, ...]):
    """The shape of a concrete index array that counts from 0 along one axis, and so needs no gather."""


def _counts_up(item: Any) -> bool:
    if type(item) is not np.ndarray or item.dtype.kind not in "iu" or not 1 < item.size == max(item.shape):
        return False
    return bool((item.ravel() == np.arange(item.size)).all())


def _without_masks(x: Node, key: tuple[Any, ...]) -> tuple[Any, ...]:
    """A concrete mask is the positions at which it holds."""
    given = [np.array(item) if type(item) is list and set(map(type, item)) == {bool} else item for item in key]
    is_mask = [type(item) is np.ndarray and item.dtype == bool and item.ndim > 0 for item in given]
    ranks = [
        item.ndim if mask else item is not None and item is not ... for item, mask in zip(given, is_mask, strict=True)
    ]
    items: list[Any] = []
    axis = 0
    for item, mask, rank in zip(given, is_mask, ranks, strict=True):
        if mask and item.shape != x.shape[axis : axis + rank]:
            raise IndexError(f"a mask of shape {item.shape} does not fit axis {axis} of an array of shape {x.shape}")
        items += item.nonzero() if mask else [item]
        axis += x.ndim - sum(ranks) if item is ... else rank
    return tuple(items)


def _items(x: Node, key: Any) -> list[Any]:
    """One item for each axis of x, with None for new axes, and an ellipsis left only where it covers nothing."""
    items: list[Any] = []
    for item in _without_masks(x, key if isinstance(key, tuple) else (key,)):
        if item is None or item is ... or isinstance(item, slice):
            items.append(item)
            continue
        if _counts_up(item):
            items.append(_Counting(item.shape))
            continue
        index = traced.unboxed(item)
        if index.dtype is BOOL:
            refuse("x[mask], whose shape depends on the data,", "use ow.where(mask, x, 0), or ow.nonzero outside")
        items.append(
            int(index.attr) if index.op == "constant" and not index.shape and index.dtype.is_integer else index
        )
    missing = x.ndim - sum(item is not None and item is not ... for item in items)
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array of shape {x.shape}")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at + bool(missing) :]]


@_view_op
def subscript(x: Node, key: Any) -> Node:
    items = _items(x, key)
    arrays = [item.shape if isinstance(item, Node) else item for item in items if isinstance(item, Node | _Counting)]
    block = shapes.broadcast_shapes("indexing", list(map(tuple, arrays))) if arrays else ()
    advanced = [position for position, item in enumerate(items) if isinstance(item, Node | _Counting | int)]
    # As in NumPy, the index arrays' axes stay in place if the arrays are neighbours, and otherwise come first.
    block_at = advanced[0] if advanced and advanced[-1] - advanced[0] < len(advanced) else 0
    shape: list[int] = []
    picks: list[Pick] = []
    found, block_end = [], 0
    for position, item in enumerate(items):
        if position == block_at:
            shape += block
            block_end = len(shape)
        if item is None:
            shape.append(1)
        if item is None or item is ...:
            continue
        axis, extent = len(picks), x.shape[len(picks)]
        if isinstance(item, slice):
            chosen = range(extent)[item]
            picks.append(Pick.of_range(chosen, len(shape)))
            shape.append(len(chosen))
        elif isinstance(item, Node):
            picks.append(Pick(indirect=True))
            found.append(positions("indexing", item, extent, axis, "raise", element_of("index")))
        elif isinstance(item, _Counting):
            if max(item) > extent:
                raise IndexError(f"index {extent} is out of range for axis {axis} of an array of shape {x.shape}")
            picks.append(Pick(0, block_end - len(item) + item.index(max(item))))
        elif -extent <= item < extent:
            picks.append(Pick(item % extent))
        else:
            raise IndexError(f"index {item} is out of range for axis {axis} of an array of shape {x.shape}")
    return shapes.view(x, picks, tuple(shape), [with_trailing_axes(index, len(shape) - block_end) for index in found])
