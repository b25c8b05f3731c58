"""Assignments to the elements of traced arrays, and NumPy's functions that write to an array."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opwright.dtypes import BOOL, INT64, DType
from opwright.frontend.numbers import TracedNumber
from opwright.frontend.numpy import selections
from opwright.frontend.numpy.arrays import TracedNdarray
from opwright.frontend.numpy.operands import Unhandled, concrete, converted, require_traced_target, strong, weak
from opwright.ir import shapes, traced, trees
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node, Pick, Shape
from opwright.ir.traced import Variable
from opwright.ops import composites, creation, indexing, rearranging
from opwright.symbolic.size import Size, example

COMBINES = {
    np.add: "sum",
    np.subtract: "sum",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_or: "max",
    np.logical_and: "min",
}


def as_elements(value: Any, dtype: DType) -> Node:
    """What an array of this type stores when `value` is assigned to it."""
    is_known = not any(isinstance(leaf, traced.Traced | Size) for leaf in trees.flatten(value)[0])
    if is_known and type(value) is not np.ndarray and (isinstance(value, list | tuple | range) or not np.ndim(value)):
        holder = np.empty(np.shape(value), dtype.numpy)
        holder[... if holder.ndim else ()] = value  # which has NumPy's own errors for numbers that do not fit
        return strong(holder[()])
    node = weak(value)
    if node.dtype.is_complex and not dtype.is_complex and dtype is not BOOL:
        if node.number is not None:
            raise TypeError(f"an array of {dtype} cannot hold a complex number")
        warnings.warn("Casting complex values to real discards the imaginary part", np.exceptions.ComplexWarning, 2)
        node = OPS["real"](node)
    if type(value) is TracedNumber and dtype.is_integer:
        creation.check_at_run_time("assignment", node, dtype)
    return converted(node, dtype)


def spread(node: Node, shape: Shape) -> Node:
    """As broadcasting, except that an assigned value may have further leading axes of extent 1."""
    extra = max(node.ndim - len(shape), 0)
    if any(n != 1 for n in node.shape[:extra]) or not shapes.broadcasts(node.shape[extra:], shape):
        raise ValueError(f"could not broadcast input array from shape {node.shape} into shape {shape}")
    return shapes.broadcast_to(shapes.reshape(node, node.shape[extra:]), shape)


class FlatKey(NamedTuple):
    """A key that counts the elements in row-major order, as one for `array.flat` does."""

    key: Any


def assign(target: TracedNdarray, key: Any, value: Any) -> None:
    """`target[key] = value`."""
    variable = target.variable
    variable.require_writable()
    if type(key) is FlatKey:
        _assign_flat(target, key.key, value)
        return
    if selections.assigned(target, key, value, as_elements):
        return
    part = rearranging.subscript(variable.read(), key)
    new = as_elements(value, part.dtype)
    if new.ndim and not part.ndim:  # whether one element may be given as an array depends on NumPy's version
        items = key if isinstance(key, tuple) else (key,)
        np.empty((), part.dtype.numpy)[... if any(item is ... for item in items) else ()] = _unread(new)
    Variable(part, variable).assign(spread(new, part.shape))


def _unread(node: Node) -> Any:
    return np.broadcast_to(np.zeros((), node.dtype.numpy), tuple(map(example, node.shape)))


def _model(node: Node) -> Any:
    """A zero that NumPy's rules for types treat as they would the node."""
    return np.zeros((), node.dtype.numpy) if node.number is None else node.number.__class__(0)


def _target(thing: Any) -> TracedNdarray:
    require_traced_target(thing)
    target: TracedNdarray = thing
    return target


def at(ufunc: np.ufunc, a: Any, key: Any, values: Any = None) -> None:
    """Unlike `a[key] += values`, it counts each repetition of an index."""
    variable = _target(a).variable
    if ufunc not in COMBINES or values is None:
        raise Unhandled("of this ufunc", "use that of add, subtract, maximum, minimum, logical_or or logical_and")
    x, updates = variable.read(), weak(values)
    if selections.traced_mask(key):  # which repeats no index
        a[key] = ufunc(a[key], values)
        return
    is_logical = ufunc in (np.logical_or, np.logical_and)
    dtype = ufunc(_model(x), _model(updates)).dtype
    if (is_logical and x.dtype is not BOOL) or not np.can_cast(dtype, x.dtype.numpy, "same_kind"):
        raise Unhandled(f"with results of {dtype} for an array of {x.dtype}", "convert one of them with astype")
    part = rearranging.subscript(x, key)
    updates = shapes.broadcast_to(converted(updates, x.dtype), part.shape, f"{ufunc.__name__}.at")
    variable.assign(indexing.combined(part, -updates if ufunc is np.subtract else updates, COMBINES[ufunc]))


def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    variable, given = _target(dst).variable, weak(src)
    old = variable.read()
    np.copyto(_model(old), _model(given), concrete(casting))
    new = spread(as_elements(src, old.dtype), old.shape)
    if where is not True:
        if (mask := strong(where)).dtype is not BOOL:
            raise TypeError(f"copyto: where must hold bools, but it is {mask.dtype}")
        new = OPS["where"](shapes.broadcast_to(mask, old.shape, "copyto"), new, old)
    variable.assign(new)


def _fill(a: Any, value: Any) -> None:
    if np.ndim(value):
        raise ValueError("setting an array element with a sequence.")
    _target(a)[...] = value


def _sort(a: Any, axis: Any = -1, *args: Any, **options: Any) -> None:
    _target(a)[...] = np.sort(a, operator.index(axis), *args, **options)


def _cycled(values: Node, count: int) -> Node:
    """The first `count` elements of the values, repeated as often as it takes."""
    values = composites.flatten(values)
    if values.size == 1:
        return shapes.broadcast_to(values, (count,))
    repeated = values if values.size >= count else composites.tile(values, [-(-count // values.size)])
    return rearranging.subscript(repeated, slice(count))


def _assign_flat(a: Any, key: Any, value: Any) -> None:
    variable = _target(a).variable
    flat = Variable(composites.flatten(variable.read()), variable)
    part = rearranging.subscript(flat.latest, key)
    if (new := as_elements(value, part.dtype)).size:
        Variable(part, flat).assign(shapes.reshape(_cycled(new, part.size), part.shape))


def _put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    index, size = composites.flatten(strong(ind)), _target(a).size
    if concrete(mode) not in ("raise", "wrap", "clip"):
        raise ValueError(f"put: mode is {mode!r}; it must be 'raise', 'wrap' or 'clip'")
    if index.dtype is BOOL or (mode != "raise" and index.dtype.is_integer):
        index = cast(index, INT64)
    if mode != "raise" and size:
        index = index % size if mode == "wrap" else OPS["clip"](index, 0, size - 1)
    if index.size:
        _assign_flat(a, index, v)


def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    variable, chosen = _target(a).variable, cast(strong(mask), BOOL)
    old = variable.read()
    if chosen.size != old.size:
        raise ValueError("putmask: mask and data must be the same size")
    if isinstance(values, np.ndarray):  # unlike a number or a list, it has to be converted safely
        np.putmask(np.zeros(1, old.dtype.numpy), [True], np.zeros(1, values.dtype))
    if (new := as_elements(values, old.dtype)).size:
        new = shapes.reshape(new, () if new.size == 1 else new.shape)
        new = new if not new.ndim else shapes.reshape(_cycled(new, old.size), old.shape)
        variable.assign(OPS["where"](shapes.reshape(chosen, old.shape), new, old))


def _fill_diagonal(a: Any, val: Any, wrap: Any = False) -> None:
    variable = _target(a).variable
    x = variable.read()
    if x.ndim < 2 or (x.ndim > 2 and any(n != x.shape[0] for n in x.shape)):
        np.fill_diagonal(_unread(x), 0)  # which raises
    if concrete(wrap) and x.ndim == 2:
        _assign_flat(a, slice(None, None, x.shape[1] + 1), val)
    elif (new := as_elements(val, x.dtype)).size:
        part = shapes.view(x, [Pick(0, 0)] * x.ndim, (min(x.shape),))
        Variable(part, variable).assign(_cycled(new, part.size))


def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is None:
        _assign_flat(arr, strong(indices), values)
        return
    variable = _target(arr).variable
    part = OPS["take_along_axis"](variable.read(), strong(indices), concrete(axis))
    Variable(part, variable).assign(spread(as_elements(values, part.dtype), part.shape))


WRITERS: dict[Any, Callable[..., None]] = {
    operator.setitem: assign,
    np.copyto: _copyto,
    np.fill_diagonal: _fill_diagonal,
    np.ndarray.fill: _fill,
    np.ndarray.put: lambda a, indices, values, mode="raise": _put(a, indices, values, mode),
    np.ndarray.sort: _sort,
    np.put: _put,
    np.put_along_axis: _put_along_axis,
    np.putmask: _putmask,
}


class Flat:
    """Stands for `array.flat`."""

    def __init__(self, array: TracedNdarray) -> None:
        self.base = array

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self.base.flatten()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.base[FlatKey(key)] = value

    def copy(self) -> Any:
        return self.base.flatten()
