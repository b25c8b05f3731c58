"""The standard's functions that rearrange arrays or combine a few of our ops.

Where NumPy gives a view of its arrays, so do these. The arrays of other libraries are copied by a kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwright import interop
from opwright.dispatch.entry import Entry
from opwright.dtypes import BOOL
from opwright.frontend.operands import is_array
from opwright.interop.dynamo import make_compilable
from opwright.ir import shapes, traced
from opwright.ir.elementwise import cast, given
from opwright.ir.node import OPS, Node
from opwright.ir.refusals import refuse
from opwright.ops import composites, cumulative, rearranging, sets
from opwright.ops.creation import concatenate
from opwright.ops.define import Array


def _op(name: str, body: Callable[..., Any], arrays: int = 1, view: Any = None) -> Callable[..., Any]:
    """A function of so many arrays and then attributes. `view` serves NumPy's arrays instead, even traced ones."""

    def on_nodes(*arguments: Any) -> Any:
        return body(*[cast(given(name, x), x.dtype) for x in arguments[:arrays]], *arguments[arrays:])

    entry = Entry(name, on_nodes)

    def call(*arguments: Any) -> Any:
        if view and isinstance(arguments[0], np.ndarray):
            return view(*arguments)
        return entry.call(arguments[arrays:], None, False, *arguments[:arrays])

    return call


def _unstacked(x: Node, axis: int) -> tuple[Node, ...]:
    length = x.shape[shapes.checked_axis("unstack", axis, x.ndim)]
    return tuple([composites.along(x, axis, position) for position in range(length)])


def _broadcast(*arrays: Node) -> tuple[Node, ...]:
    shape = shapes.broadcast_shapes("broadcast_arrays", [given("broadcast_arrays", x).shape for x in arrays])
    return tuple([shapes.broadcast_to(cast(x, x.dtype), shape) for x in arrays])


def _rolled(x: Node, shift: Any, axis: Any) -> Node:
    shifts, axes = (
        shapes.integers("roll", "shift", shift),
        None if axis is None else shapes.integers("roll", "axis", axis),
    )
    if axes is not None and len(shifts) not in (1, len(axes)):
        raise ValueError(f"roll: there are {len(shifts)} shifts for {len(axes)} axes; give one, or one for each")
    return +composites.roll(x, shifts * len(axes) if axes is not None and len(shifts) == 1 else shifts, axes)


def _triangle(op: str, x: Node, k: Any) -> Node:
    if x.ndim < 2:
        raise ValueError(f"{op}: x must hold matrices, but its shape is {x.shape}")
    return composites.triangle(x, shapes.integer(op, "k", k), upper=op == "triu")


def _running(op: str, x: Node, axis: Any, dtype: Any, include_initial: bool) -> Any:
    if axis is None and x.ndim > 1:
        raise ValueError(f"cumulative_{op}: x has shape {x.shape}, so an axis must be named")
    result = getattr(cumulative, f"cum{op}")(x, axis, dtype=dtype)
    at = shapes.checked_axis(f"cumulative_{op}", axis or 0, result.ndim)
    return cumulative.with_initial(result, at, int(op == "prod")) if include_initial else result


def _differences(x: Node, prepend: Node | None, append: Node | None, axis: Any, n: Any) -> Node:
    if shapes.integer("diff", "n", n) < 0:
        raise ValueError(f"diff: n is {n}, but it must not be negative")
    return +composites.diff(given("diff", x), n, axis, prepend, append)


_reshape = _op("reshape", rearranging.reshape, view=np.reshape)
_permute_dims = _op("permute_dims", rearranging.transpose, view=np.transpose)
_matrix_transpose = _op("matrix_transpose", lambda x: rearranging.swapaxes(x, -2, -1), view=np.matrix_transpose)
_moveaxis = _op("moveaxis", rearranging.moveaxis, view=np.moveaxis)
_expand_dims = _op("expand_dims", rearranging.expand_dims, view=np.expand_dims)
_squeeze = _op("squeeze", rearranging.squeeze, view=np.squeeze)
_flip = _op("flip", rearranging.flip, view=np.flip)
_broadcast_to = _op("broadcast_to", rearranging.broadcast_to, view=np.broadcast_to)
_unstack = _op("unstack", _unstacked, view=lambda x, axis: tuple(np.moveaxis(x, axis, 0)))
_broadcast_arrays = Entry("broadcast_arrays", _broadcast)
_meshgrid = Entry("meshgrid", lambda *args: tuple(composites.meshgrid(args[:-1], args[-1])))
_roll, _repeat = _op("roll", _rolled), _op("repeat", composites.repeat)
_tile = _op("tile", lambda x, counts: composites.tile(x, shapes.integers("tile", "repetitions", counts)))
_tril, _triu = (_op(name, functools.partial(_triangle, name)) for name in ("tril", "triu"))
_cumulative_sum, _cumulative_prod = (_op(f"cumulative_{op}", functools.partial(_running, op)) for op in ("sum", "prod"))
_diff = Entry("diff", _differences)
_count_nonzero = _op("count_nonzero", lambda x, axis, keeps: OPS["sum"](cast(x, BOOL), axis, keepdims=keeps))
_tensordot, _vecdot = _op("tensordot", composites.tensordot_over, 2), _op("vecdot", composites.vecdot, 2)
_isin = Entry(
    "isin", lambda x, members, inverts: sets.is_among(given("isin", x), given("isin", members)) ^ bool(inverts)
)


def reshape(x: Array, /, shape: tuple[int, ...], *, copy: bool | None = None) -> Array:
    """The elements in another shape, in which one extent may be -1. With copy=False, a copy is an error."""
    result = _reshape(x, shape)
    if not isinstance(x, np.ndarray):
        is_view = False
    elif isinstance(x, traced.Traced) and not x.is_concrete:
        is_view = result.variable.root is x.variable.root
    else:
        is_view = copy is None or not x.size or np.may_share_memory(x, result)
    if copy is False and not is_view:
        raise ValueError(f"reshape: there is no view of this array with the shape {shape}, but copy is False")
    return result.copy() if copy and isinstance(x, np.ndarray) else result


def permute_dims(x: Array, /, axes: tuple[int, ...]) -> Array:
    """x with its axes in the given order."""
    return _permute_dims(x, axes)


def matrix_transpose(x: Array, /) -> Array:
    """x with its last two axes swapped."""
    return _matrix_transpose(x)


def moveaxis(x: Array, source: int | tuple[int, ...], destination: int | tuple[int, ...], /) -> Array:
    """x with some axes in new places, and the others in their order."""
    return _moveaxis(x, source, destination)


def expand_dims(x: Array, /, axis: int | tuple[int, ...]) -> Array:
    """x with new axes of extent 1."""
    return _expand_dims(x, axis)


def squeeze(x: Array, /, axis: int | tuple[int, ...]) -> Array:
    """x without some axes of extent 1."""
    return _squeeze(x, axis)


def flip(x: Array, /, *, axis: int | tuple[int, ...] | None = None) -> Array:
    """x backwards along the axes."""
    return _flip(x, axis)


def broadcast_to(x: Array, /, shape: tuple[int, ...]) -> Array:
    """x repeated to fill a shape."""
    return _broadcast_to(x, shape)


def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    """Each array in the shape to which they all broadcast."""
    if all(isinstance(x, np.ndarray) for x in arrays):
        return tuple(np.broadcast_arrays(*arrays))
    return tuple(_broadcast_arrays.call((), None, False, *arrays))


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices of x along an axis."""
    return tuple(_unstack(x, axis))


def meshgrid(*arrays: Array, indexing: str = "xy") -> tuple[Array, ...]:
    """The coordinates of a grid, with an axis for each array. The indexing "xy" swaps the first two, and "ij" none."""
    return tuple(_meshgrid.call((indexing,), None, False, *arrays)) if arrays else ()


def concat(arrays: Sequence[Array], /, *, axis: int | None = 0) -> Array:
    """The same as `concatenate`."""
    return concatenate(arrays, axis)


def roll(x: Array, /, shift: int | tuple[int, ...], *, axis: int | tuple[int, ...] | None = None) -> Array:
    """x shifted cyclically along the axes, or as if it were flat."""
    return _roll(x, shift, axis)


def tile(x: Array, repetitions: tuple[int, ...], /) -> Array:
    """Copies of x side by side, so many along each axis."""
    return _tile(x, repetitions)


def repeat(x: Array, repeats: int | Array, /, *, axis: int | None = None) -> Array:
    """Each element so many times in a row. There may be a count for each, unless those are traced."""
    if not is_array(repeats) and not isinstance(repeats, list | tuple):
        return _repeat(x, shapes.integer("repeat", "repeats", repeats), axis)
    if traced.is_symbolic(repeats) and not isinstance(repeats, list):
        refuse("repeat with traced counts, whose shape depends on the data,", "pass an integer, or use ow.take")
    host, shape = interop.host_of("repeat", [repeats]), x.shape if hasattr(x, "shape") else np.shape(x)
    length = int(np.prod(shape)) if axis is None else shape[shapes.checked_axis("repeat", axis, len(shape))]
    sources = np.repeat(np.arange(length), host.to_numpy(host.adopt("repeat", repeats)))
    is_traced = isinstance(x, traced.Traced)
    return OPS["take"](x, sources if is_traced else interop.host_of("repeat", [x]).adopt("repeat", sources), axis)


def tril(x: Array, /, *, k: int = 0) -> Array:
    """x with zeros above the diagonal that lies k places above the main one of its last two axes."""
    return _tril(x, k)


def triu(x: Array, /, *, k: int = 0) -> Array:
    """x with zeros below that diagonal."""
    return _triu(x, k)


def cumulative_sum(x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
    """`cumsum`, which may begin with the sum of no elements."""
    return _cumulative_sum(x, axis, dtype, include_initial)


def cumulative_prod(x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
    """`cumprod`, which may begin with the product of no elements."""
    return _cumulative_prod(x, axis, dtype, include_initial)


def diff(
    x: Array, /, *, axis: int = -1, n: int = 1, prepend: Array | None = None, append: Array | None = None
) -> Array:
    """The differences of neighbours along an axis, taken n times."""
    return _diff.call((axis, n), None, False, x, prepend, append)


def count_nonzero(x: Array, /, *, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Array:
    """How many elements are not 0."""
    return _count_nonzero(x, axis, keepdims)


def tensordot(x1: Array, x2: Array, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Array:
    """The sum of products over the given axes of each, or over so many last axes of x1 and first ones of x2."""
    return _tensordot(x1, x2, axes)


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The dot products of the vectors along an axis, of which those of x1 are conjugated."""
    return _vecdot(x1, x2, axis)


def isin(x1: Array, x2: Array, /, *, invert: bool = False) -> Array:
    """Whether each element of x1 is among those of x2, or with `invert` is not."""
    return _isin.call((invert,), None, False, x1, x2)


for _name, _function in list(globals().items()):
    if not _name.startswith("_") and getattr(_function, "__module__", None) == __name__:
        make_compilable(_function)
