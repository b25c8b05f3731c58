"""Shape rules, and the nodes that only rearrange elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from opwright.dtypes import INT64, DType
from opwright.ir import kinds
from opwright.ir.node import Node, Pick, Shape
from opwright.symbolic.size import is_integer

MAX_RANK = 64  # NumPy's limit
_SEQUENCES = (tuple, list, range)


class AxisError(ValueError, IndexError):
    """Like NumPy's, it is both."""


def integer(op: str, name: str, value: Any) -> int:
    if is_integer(value):
        return value  # type: ignore[no-any-return]
    is_array = hasattr(value, "dtype") and (len(getattr(value, "shape", ())) > 0 or "int" not in str(value.dtype))
    if isinstance(value, bool) or is_array or not hasattr(value, "__index__"):
        raise TypeError(f"{op}: {name} must be an integer, but it is {value!r}")
    return operator.index(value)


def integers(op: str, name: str, values: Any) -> tuple[int, ...]:
    """One integer or a sequence of them."""
    many = isinstance(values, _SEQUENCES) or getattr(values, "ndim", 0) == 1
    return tuple([integer(op, name, value) for value in (values if many else (values,))])


def checked_shape(op: str, shape: Any) -> Shape:
    extents = integers(op, "shape", shape)
    if any(n < 0 for n in extents) or len(extents) > MAX_RANK or math.prod(filter(None, extents)) >= 1 << 60:
        raise ValueError(f"{op}: no array can have the shape {extents}")
    return extents


def checked_axis(op: str, axis: Any, ndim: int) -> int:
    position = operator.index(integer(op, "axis", axis))
    if not -ndim <= position < ndim:
        valid = f"valid: {-ndim} to {ndim - 1}" if ndim else "it has no axes"
        raise AxisError(f"{op}: axis {position} is out of range for an array of rank {ndim} ({valid})")
    return position % ndim


def checked_axes(op: str, axes: Any, ndim: int) -> tuple[int, ...]:
    """None is all of them."""
    if axes is None:
        return tuple(range(ndim))
    found = tuple([checked_axis(op, axis, ndim) for axis in integers(op, "axis", axes)])
    if len(set(found)) < len(found):
        raise ValueError(f"{op}: the axes {axes} name an axis twice; give each once")
    return found


def are_equal(a: Shape, b: Shape) -> bool:
    """Python would compare the extents first, and leave guards on symbolic ones even where the ranks differ."""
    return len(a) == len(b) and a == b


def broadcast_shapes(op: str, shapes: Sequence[Shape]) -> Shape:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape and not are_equal(shape, result):
            pairs = list(zip(result, (1,) * (len(result) - len(shape)) + shape, strict=True))
            if any(a != b and 1 not in (a, b) for a, b in pairs):
                listed = " and ".join(map(str, shapes))
                raise ValueError(
                    f"{op}: the shapes {listed} do not broadcast; from the right, sizes must be equal or 1"
                )
            result = checked_shape(op, [b if a == 1 else a for a, b in pairs])
    return result


def broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(n in (1, extent) for n, extent in zip(shape[::-1], to[::-1], strict=False))


def require_unchanged(op: str, now: Node, then: Node) -> None:
    if (now.shape, now.dtype) != (then.shape, then.dtype):
        raise ValueError(
            f"{op}: an array was {then.dtype} of shape {then.shape} in the forward pass, but has since been changed "
            f"in place to {now.dtype} of shape {now.shape}; change a copy or a view instead"
        )


def constant(number: float, dtype: DType, shape: Shape = ()) -> Node:
    return kinds.Constant(shape, dtype, number)


def blank(shape: Shape, dtype: DType) -> Node:
    """Zeros that are never written, since scatters will cover them."""
    return kinds.Constant(shape, dtype, 0, is_blank=True)


def zeros_like(x: Node) -> Node:
    return constant(0, x.dtype, x.shape)


def iota(shape: Shape, axis: int, dtype: DType = INT64) -> Node:
    """Each element's position along `axis`, in a shape that broadcasts to `shape`."""
    count = kinds.Iota((shape[axis],), dtype)
    return view(count, [Pick(0, axis)], tuple(n if i == axis else 1 for i, n in enumerate(shape)))


def view(x: Node, picks: Iterable[Pick], shape: Shape, indices: Sequence[Node] = ()) -> Node:
    return kinds.View(shape, (x, *indices), tuple(picks))


def taken_along(x: Node, positions: Node, axis: int) -> Node:
    """An element of each row for each of `positions`, which are in range and have the rank of x."""
    shape = (*x.shape[:axis], positions.shape[axis], *x.shape[axis + 1 :])
    return view(x, [Pick(indirect=True) if i == axis else Pick(0, i) for i in range(x.ndim)], shape, [positions])


def scatter(base: Node, updates: Node, picks: Iterable[Pick], combine: str, indices: Sequence[Node] = ()) -> Node:
    return kinds.Scatter((base, updates, *indices), tuple(picks), combine)


def broadcast_to(x: Node, shape: Shape, op: str = "broadcast_to") -> Node:
    if are_equal(x.shape, shape):
        return x
    if broadcast_shapes(op, [x.shape, shape]) != shape:
        raise ValueError(f"{op}: an array of shape {x.shape} does not broadcast to {shape}")
    added = len(shape) - x.ndim
    return view(x, [Pick(0, None if n == 1 else added + i) for i, n in enumerate(x.shape)], shape)


def row(x: Node, position: int) -> Node:
    return view(x, [Pick(position), *[Pick(0, axis) for axis in range(x.ndim - 1)]], x.shape[1:])


def rows(x: Node, start: int, count: int) -> Node:
    return view(x, [Pick(start, 0), *[Pick(0, axis) for axis in range(1, x.ndim)]], (count, *x.shape[1:]))


def computed_under(views: Iterable[Node]) -> list[Node]:
    """The elementwise results and the gathers that these nodes only rearrange, or are."""
    found = []
    for node in views:
        while type(node) is kinds.Reshape or (type(node) is kinds.View and not node.is_gather):
            node = node.args[0]
        found += [node] if type(node) in (kinds.Map, kinds.View) else []
    return found


def transpose(x: Node, order: Sequence[int]) -> Node:
    return view(x, [Pick(0, order.index(i)) for i in range(x.ndim)], tuple(x.shape[i] for i in order))


def reshape(x: Node, shape: Shape) -> Node:
    """`shape` has as many elements as x."""
    if are_equal(shape, x.shape):
        return x
    if [n for n in shape if n != 1] != [n for n in x.shape if n != 1]:
        return kinds.Reshape(x, shape)
    targets = (i for i, n in enumerate(shape) if n != 1)
    return view(x, [Pick(0, None if n == 1 else next(targets)) for n in x.shape], shape)


def without_axes(x: Node, axes: Sequence[int]) -> Node:
    """Drop axes of extent 1."""
    return reshape(x, tuple(n for i, n in enumerate(x.shape) if i not in axes))


def reduced_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if i in axes else n for i, n in enumerate(shape))


def reshape_groups(source: Shape, target: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in two non-empty shapes, extents of 1 aside."""
    pending = [[i for i, n in enumerate(shape) if n != 1][::-1] for shape in (source, target)]
    groups = []
    while pending[0]:
        left, right = [pending[0].pop()], [pending[1].pop()]
        while gap := math.prod(source[i] for i in left) - math.prod(target[i] for i in right):
            (right if gap > 0 else left).append(pending[gap > 0].pop())
        groups.append((left, right))
    return groups
