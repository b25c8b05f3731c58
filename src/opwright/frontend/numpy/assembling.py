"""NumPy's functions that build an array from others: grids, blocks, insertions and choices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright.dtypes import INT64, DType
from opwright.frontend.numpy.binding import Weak, as_array, implements, rewrites
from opwright.frontend.numpy.operands import Unhandled, converted, strong
from opwright.frontend.numpy.rearranging import split
from opwright.frontend.rebinding import rebound
from opwright.ir import shapes, trees
from opwright.ir.elementwise import as_node, cast
from opwright.ir.node import OPS, Node
from opwright.ops import composites, rearranging, sets
from opwright.ops.composites import along, choose, fail_if, flatten
from opwright.ops.creation import concatenate


@implements(np.meshgrid, views=True, order="?")
def meshgrid(arrays: list[Node], /, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> list[Node]:
    return composites.meshgrid(arrays, indexing, sparse)


@implements(np.kron, order="?")
def kron(a: Node, b: Node, /) -> Node:
    rank = max(a.ndim, b.ndim)
    first, second = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    a, b = shapes.reshape(a, sum([(n, 1) for n in first], ())), shapes.reshape(b, sum([(1, n) for n in second], ()))
    return shapes.reshape(a * b, tuple([m * n for m, n in zip(first, second, strict=True)]))


@rewrites(np.block)
def block(arrays: Any) -> Any:
    def depth(item: Any) -> int:
        return 1 + depth(item[0]) if isinstance(item, list) else 0

    def mapped(function: Any, item: Any) -> Any:
        return [mapped(function, each) for each in item] if isinstance(item, list) else function(item)

    def joined(item: Any) -> Any:
        if isinstance(item, list):
            return np.concatenate(list(map(joined, item)), -depth(item))
        return item[(None,) * (rank - item.ndim) + (...,)]

    # NumPy says whether the lists are nested as they must be.
    np.block(mapped(lambda x: x if type(x) is tuple else np.empty((0,) * 32), arrays))
    arrays = mapped(as_array, arrays)
    rank = max(depth(arrays), *[x.ndim for x in trees.flatten(arrays)[0]])
    return joined(arrays) if depth(arrays) else arrays.copy()


def _split_along(axis: int) -> Any:
    return lambda x, /, indices_or_sections: split(x, indices_or_sections, min(axis, x.ndim - 1))


for _axis, _function in enumerate((np.vsplit, np.hsplit, np.dsplit)):
    implements(_function, views=True, exact=True)(_split_along(_axis))


@implements(np.rot90, views=True)
def rot90(m: Node, /, k: int = 1, axes: Any = (0, 1)) -> Node:
    first, second = axes
    flipped = rearranging.flip(m, [(), second, (first, second), first][k % 4])
    return rearranging.swapaxes(flipped, first, second) if k % 2 else flipped


@implements(np.rollaxis, views=True)
def rollaxis(a: Node, /, axis: int, start: int = 0) -> Node:
    axis, start = shapes.checked_axis("rollaxis", axis, a.ndim), start + a.ndim if start < 0 else start
    return rearranging.moveaxis(a, axis, start - (axis < start))


@implements(np.resize, order="C")
def resize(a: Node, /, new_shape: Any) -> Node:
    shape = shapes.checked_shape("resize", new_shape)
    repeated = composites.tile(flatten(a), [-(-math.prod(shape) // max(a.size, 1))])
    return shapes.reshape(composites.resized(repeated, 0, math.prod(shape)), shape)


implements(np.diagflat)(lambda v, /, k=0: composites.diagonal_matrix(flatten(v), int(k)))


def _flat_if_none(op: str, x: Node, axis: int | None) -> tuple[Node, int]:
    return (flatten(x), 0) if axis is None else (x, shapes.checked_axis(op, axis, x.ndim))


def _position(op: str, obj: Any, extent: int, last: int) -> int:
    if not -extent <= obj <= last:
        raise IndexError(f"{op}: the index {obj} is out of range for an axis of size {extent}")
    position: int = obj + extent if obj < 0 else obj
    return position


@implements(np.delete, order="?")
def delete(arr: Node, /, obj: Any, axis: int | None = None) -> Any:
    arr, axis = _flat_if_none("delete", arr, axis)
    if type(obj) is int:
        at = _position("delete", obj, arr.shape[axis], arr.shape[axis] - 1)
        return concatenate([along(arr, axis, slice(at)), along(arr, axis, slice(at + 1, None))], axis)
    return OPS["take"](arr, strong(np.delete(np.arange(arr.shape[axis]), obj)), axis, mode="skip")


@implements(np.insert, order="?")
def insert(arr: Node, obj: Any, values: Weak, /, axis: int | None = None) -> Any:
    arr, axis = _flat_if_none("insert", arr, axis)
    extent, places = arr.shape[axis], np.arange(*obj.indices(arr.shape[axis])) if type(obj) is slice else np.array(obj)
    if places.dtype.kind not in "iu" or (values.dtype.is_complex and not arr.dtype.is_complex):
        raise Unhandled("with these places or values", "pass integers, and values that the array can hold")
    values = shapes.reshape(converted(values, arr.dtype), (1,) * (arr.ndim - values.ndim) + values.shape)
    values = rearranging.moveaxis(values, 0, axis) if not places.ndim else values
    count = values.shape[axis] if places.size == 1 else places.size
    values = shapes.broadcast_to(values, (*arr.shape[:axis], count, *arr.shape[axis + 1 :]))
    if places.size == 1:
        at = _position("insert", places.item(), extent, extent)
        return concatenate([along(arr, axis, slice(at)), values, along(arr, axis, slice(at, None))], axis)
    sources = np.insert(np.arange(extent), places, np.arange(extent, extent + count))
    return OPS["take"](concatenate([arr, values], axis), strong(sources), axis, mode="skip")


def _first_that_holds(conditions: Sequence[Node], choices: Sequence[Node], otherwise: Node, dtype: DType) -> Node:
    """A Python integer wraps round, if the type cannot hold it."""
    result, *choices = [converted(cast(x, x.dtype), dtype) for x in (otherwise, *choices)]
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        result = choose(condition, choice, result)
    return result


@implements(np.select, order="C")
def select(conditions: list[Node], choices: list[Weak], /, default: Weak | None = None, *, result_type: DType) -> Node:
    return _first_that_holds(conditions, choices, as_node(0) if default is None else default, result_type)


@implements(np.choose, order="C")
def choose_by_index(a: Node, choices: list[Weak], /, mode: str = "raise", *, result_type: DType) -> Node:
    shape, count = shapes.broadcast_shapes("choose", [x.shape for x in (a, *choices)]), len(choices)
    a = cast(a if math.prod(shape) else shapes.broadcast_to(a, shape), INT64)
    if mode == "raise":
        fail_if((a < 0) | (a >= count), ValueError, f"choose: an index is not between 0 and {count - 1}")
    elif mode not in ("wrap", "clip"):
        raise Unhandled(f"with mode={mode!r}", "use 'raise', 'wrap' or 'clip'")
    a = a % count if mode == "wrap" else a
    return _first_that_holds([a <= i for i in range(count)], choices, choices[-1], result_type)


@rewrites(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    x = as_array(x)
    conditions = [
        as_array(each).astype(bool) for each in (condlist if isinstance(condlist, list | tuple) else [condlist])
    ]
    is_listed = isinstance(condlist, list | tuple) or (x.ndim == 1 and x.size)
    if not x.ndim or not is_listed or any(condition.shape != x.shape for condition in conditions):
        raise Unhandled("without a list of conditions in the shape of an array x", "use np.select")
    if len(funclist) == len(conditions) + 1:
        conditions.append(~np.any(np.stack(conditions), 0))
    if len(funclist) != len(conditions):
        raise ValueError(f"piecewise: {len(conditions)} conditions need as many functions, or one more")
    y = np.zeros_like(x)
    for condition, function in zip(conditions, funclist, strict=True):
        y[condition] = rebound(function)(x[condition], *args, **kw) if callable(function) else function
    return y


@implements(np.ix_, views=True)
def ix_(rows: list[Node], /) -> list[Node]:
    if any(not row.dtype.is_integer for row in rows):
        raise Unhandled("of anything but integers", "index with one mask at a time")
    return composites.meshgrid(rows, "ij", is_sparse=True)


@implements(np.isin, order="C")
def isin(element: Node, test_elements: Node, /, assume_unique: bool = False, invert: bool = False) -> Any:
    found = sets.is_among(element, test_elements)
    return ~found if invert else found


def _steps(shape: Sequence[int], order: str) -> list[int]:
    if order not in ("C", "F"):
        raise ValueError(f"the order must be 'C' or 'F', but it is {order!r}")
    return [math.prod(shape[i + 1 :] if order == "C" else shape[:i]) for i in range(len(shape))]


@implements(np.unravel_index, like=lambda indices, shape, order="C": None, order="?")
def unravel_index(indices: Node, /, shape: Any, order: str = "C") -> list[Node]:
    indices, shape = cast(indices, INT64), shapes.checked_shape("unravel_index", shape)
    fail_if((indices < 0) | (indices >= math.prod(shape)), ValueError, f"unravel_index: an index is outside {shape}")
    return [indices // step % n for step, n in zip(_steps(shape, order), shape, strict=True)]


@implements(np.ravel_multi_index, like=lambda multi_index, dims, mode="raise", order="C": None, order="?")
def ravel_multi_index(indices: list[Node], /, dims: Any, mode: Any = "raise", order: str = "C") -> Node:
    shape, total = shapes.checked_shape("ravel_multi_index", dims), shapes.constant(0, INT64)
    for index, step, n in zip([cast(i, INT64) for i in indices], _steps(shape, order), shape, strict=True):
        if mode == "raise":
            fail_if((index < 0) | (index >= n), ValueError, f"ravel_multi_index: an index is outside {shape}")
        elif mode not in ("wrap", "clip"):
            raise Unhandled(f"with mode={mode!r}", "use 'raise', 'wrap' or 'clip'")
        total = total + step * (index % n if mode == "wrap" else OPS["clip"](index, 0, n - 1))
    return total
