"""NumPy's functions that reshape, join, repeat and pick elements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwright.dtypes import BOOL, INT64, DType
from opwright.frontend.numpy.binding import Weak, implements
from opwright.frontend.numpy.operands import Unhandled, converted, strong
from opwright.ir import shapes
from opwright.ir.node import OPS, Node
from opwright.ops import borders, composites
from opwright.ops import rearranging as views
from opwright.ops.creation import pad_widths
from opwright.ops.windows import window_view


def _alone(x: Node, /) -> None:
    """The signature of a property."""


@implements(np.reshape, views=True, exact=True, order="C")
def reshape(a: Node, shape: Any, /, order: str | None = "C") -> Node:
    if order in ("F", "f"):
        return views.transpose(views.reshape(views.transpose(a), shapes.integers("reshape", "shape", shape)[::-1]))
    if (
        order not in ("C", "c", None)
        and sum(n > 1 for n in a.shape) + len(shapes.integers("reshape", "shape", shape)) > 2
    ):
        raise Unhandled(f"with order={order!r}, which depends on the memory layout,", "use 'C' or 'F'")
    return views.reshape(a, shape)


@implements(np.ndarray.reshape, like=lambda a, /, *shape, order="C", copy=None: None, views=True, exact=True, order="C")
def reshape_method(a: Node, shape: Any, /, order: str = "C") -> Node:
    return reshape(a, shape[0] if len(shape) == 1 else shape, order)


@implements(np.ndarray.flatten, like=np.ravel)
@implements(np.ravel, np.ndarray.ravel, views=True)
def ravel(a: Node, /, order: str = "C") -> Node:
    return reshape(a, a.size, order)


@implements(np.ndarray.transpose, like=lambda a, /, *axes: None, views=True)
def transpose_method(a: Node, axes: Any, /) -> Node:
    return views.transpose(a, axes[0] if len(axes) == 1 else axes or None)


@implements(np.swapaxes, np.ndarray.swapaxes, views=True)
def swapaxes(a: Node, first: int, second: int, /) -> Node:
    return views.swapaxes(a, first, second)


@implements(np.broadcast_to, views=True, exact=True)
def broadcast_to(x: Node, /, shape: Any, subok: bool = False) -> Node:
    return views.broadcast_to(x, shape)


@implements(np.broadcast_arrays, views=True, exact=True)
def broadcast_arrays(arrays: list[Node], /, subok: bool = False) -> list[Node]:
    shape = shapes.broadcast_shapes("broadcast_arrays", [x.shape for x in arrays])
    return [shapes.broadcast_to(x, shape) for x in arrays]


@implements(np.diagonal, np.ndarray.diagonal, views=True)
def diagonal(a: Node, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    return composites.diagonal(a, int(offset), axis1, axis2)


@implements(np.diag, views=True)
def diag(v: Node, /, k: int = 0) -> Node:
    return composites.diagonal_matrix(v, int(k)) if v.ndim == 1 else diagonal(v, k)


_VIEWS: dict[tuple[Any, ...], Callable[..., Node]] = {
    (np.transpose,): lambda a, /, axes=None: views.transpose(a, axes),
    (np.moveaxis,): lambda a, /, source, destination: views.moveaxis(a, source, destination),
    (np.squeeze, np.ndarray.squeeze): lambda a, /, axis=None: views.squeeze(a, axis) if a.ndim else a,
    (np.expand_dims,): lambda a, /, axis: views.expand_dims(a, axis),
    (np.flip,): lambda m, /, axis=None: views.flip(m, axis),
    (np.flipud,): lambda m, /: views.flip(m, 0),
    (np.fliplr,): lambda m, /: views.flip(m, 1),
    (np.matrix_transpose, np.linalg.matrix_transpose, np.ndarray.mT): lambda x, /: views.swapaxes(x, -2, -1),
    (np.linalg.diagonal,): lambda x, /, offset=0: diagonal(x, offset, -2, -1),
}
for _functions, _implementation in _VIEWS.items():
    implements(*_functions, views=True)(_implementation)
implements(np.ndarray.T, like=_alone, views=True)(lambda a, /: views.transpose(a))


def with_rank(x: Node, rank: int) -> Node:
    """With axes of extent 1 added where NumPy's atleast_1d, atleast_2d and atleast_3d put them."""
    shape = (1,) * (min(rank, 2) - x.ndim) + x.shape
    return shapes.reshape(x, shape + (1,) * (rank - len(shape)))


def _at_least(rank: int) -> Callable[..., list[Node]]:
    def at_least(arrays: list[Node], /) -> list[Node]:
        return [with_rank(x, rank) for x in arrays]

    return at_least


for _rank, _function in enumerate((np.atleast_1d, np.atleast_2d, np.atleast_3d), 1):
    implements(_function, views=True)(_at_least(_rank))


@implements(np.split, np.array_split, views=True, exact=True)
def split(x: Node, /, indices_or_sections: Any, axis: int = 0) -> list[Node]:
    cuts = indices_or_sections
    if not isinstance(cuts, list | tuple) and not np.ndim(cuts):
        size, longer = divmod(x.shape[axis], int(cuts))
        cuts = [section * size + min(section, longer) for section in range(1, int(cuts))]
    return [composites.along(x, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


if hasattr(np, "unstack"):  # from NumPy 2.1
    implements(np.unstack, views=True, exact=True)(
        lambda x, /, axis=0: [composites.along(x, axis, position) for position in range(x.shape[axis])]
    )


@implements(np.concatenate)
def concatenate(
    arrays: list[Node], /, axis: int | None = 0, dtype: DType | None = None, casting: str = "", *, result_type: DType
) -> Any:
    return OPS["concatenate"]([converted(x, result_type) for x in arrays], axis)


@implements(np.stack)
def stack(
    arrays: list[Node], /, axis: int = 0, dtype: DType | None = None, casting: str = "", *, result_type: DType
) -> Any:
    return OPS["stack"]([converted(x, result_type) for x in arrays], axis)


@implements(np.hstack)
def hstack(arrays: list[Node], /, dtype: DType | None = None, casting: str = "", *, result_type: DType) -> Any:
    return concatenate([with_rank(x, 1) for x in arrays], int(arrays[0].ndim > 1), result_type=result_type)


@implements(np.vstack)
def vstack(arrays: list[Node], /, dtype: DType | None = None, casting: str = "", *, result_type: DType) -> Any:
    return concatenate([with_rank(x, 2) for x in arrays], result_type=result_type)


@implements(np.dstack)
def dstack(arrays: list[Node], /, *, result_type: DType) -> Any:
    return concatenate([with_rank(x, 3) for x in arrays], 2, result_type=result_type)


@implements(np.column_stack)
def column_stack(arrays: list[Node], /, *, result_type: DType) -> Any:
    columns = [shapes.reshape(x, (x.size, 1)) if x.ndim < 2 else x for x in arrays]
    return concatenate(columns, 1, result_type=result_type)


@implements(np.append)
def append(x: Node, values: Node, /, axis: int | None = None, *, result_type: DType) -> Any:
    return concatenate([x, values], axis, result_type=result_type)


_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean"}


def _between_borders(x: Node, axis: int, widths: Sequence[int], values: Sequence[Node]) -> Any:
    borders = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in widths]
    before, after = map(shapes.broadcast_to, values, borders)
    return OPS["concatenate"]([before, x, after], axis)


def _padded_with_statistic(x: Node, widths: Sequence[Sequence[int]], reduction: str) -> Node:
    """The statistics along a later axis take in the borders of the earlier ones, which have the array's type."""
    if reduction == "mean" and not x.dtype.is_inexact:
        raise Unhandled("with mode='mean', which rounds to integers,", "convert the array to a floating type")
    for axis, ends in enumerate(widths):
        if any(ends):
            x = _between_borders(x, axis, ends, [OPS[reduction](x, axis, keepdims=True)] * 2)
    return x


@implements(np.lib.stride_tricks.sliding_window_view, views=True, exact=True)
def sliding_window_view(x: Node, /, window_shape: Any, axis: Any = None, subok: bool = False) -> Node:
    return window_view(x, window_shape, axis)


@implements(np.pad)
def pad(x: Node, /, pad_width: Any, mode: Any = "constant", constant_values: Weak | None = None) -> Any:
    if mode in borders.MODES:
        return OPS["pad"](x, pad_width, mode=mode)
    if mode in _STATISTICS:
        return _padded_with_statistic(x, pad_widths(x, pad_width), _STATISTICS[mode])
    if mode not in ("constant", "empty"):
        raise Unhandled(f"with mode={mode!r}", "join slices with np.concatenate")
    if constant_values is not None and constant_values.shape:
        values = shapes.broadcast_to(converted(constant_values, x.dtype), (x.ndim, 2))
        for axis, widths in enumerate(pad_widths(x, pad_width)):
            x = _between_borders(x, axis, widths, [views.subscript(values, (axis, end)) for end in (0, 1)])
        return x
    return OPS["pad"](x, pad_width, 0 if constant_values is None else constant_values)


@implements(np.roll)
def roll(a: Node, /, shift: Any, axis: Any = None) -> Node:
    pairs = [(int(by), int(at)) for by, at in np.broadcast(shift, 0 if axis is None else axis)]
    return composites.roll(a, [by for by, _ in pairs], None if axis is None else [at for _, at in pairs])


@implements(np.repeat, np.ndarray.repeat)
def repeat(a: Node, /, repeats: Any, axis: int | None = None) -> Any:
    a, counts = with_rank(a, 1), np.asarray(repeats, np.int64)
    if counts.size == 1:
        return composites.repeat(a, counts.item(), axis)
    sources = np.repeat(np.arange(a.size if axis is None else a.shape[axis]), counts)
    return OPS["take"](a, strong(sources.tolist()), axis)


implements(np.tile)(lambda a, /, reps: composites.tile(a, shapes.integers("tile", "reps", reps)))


@implements(np.diff)
def diff(a: Node, /, n: int = 1, axis: int = -1, prepend: Node | None = None, append: Node | None = None) -> Node:
    return composites.diff(a, n, axis, prepend, append)


def _square(m: Node) -> Node:
    return shapes.broadcast_to(m, m.shape * 2) if m.ndim == 1 else m


implements(np.tril)(lambda m, /, k=0: composites.triangle(_square(m), k, upper=False))
implements(np.triu)(lambda m, /, k=0: composites.triangle(_square(m), k, upper=True))


@implements(np.take, np.ndarray.take, order="C")
def take(a: Node, indices: Node, /, axis: int | None = None, mode: str = "raise") -> Any:
    a = with_rank(a, 1)
    extent = a.size if axis is None else a.shape[axis]
    if mode != "raise" or indices.dtype is BOOL:
        indices = converted(indices, INT64)
    if mode == "raise":
        return OPS["take"](a, indices, axis)
    if mode not in ("wrap", "clip"):
        raise Unhandled(f"with mode={mode!r}", "use 'raise', 'wrap' or 'clip'")
    indices = indices % (extent or 1) if mode == "wrap" else OPS["clip"](indices, 0, extent - 1)
    return OPS["take"](a, indices, axis, mode="skip")  # they are all in range, so they need no check


implements(np.take_along_axis)(lambda x, indices, /, axis=-1: OPS["take_along_axis"](x, indices, axis))
