"""New arrays. Outside an op they are NumPy's, unless a device is named. Inside, they are those of the call."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright import dtypes, interop
from opwright.interop.places import placed
from opwright.ir import context, traced, trees
from opwright.ir.elementwise import cast
from opwright.ir.external import destination
from opwright.ops.arithmetic import astype
from opwright.ops.creation import full, zeros_like
from opwright.ops.define import Array

Shape = int | tuple[int, ...]


def _is_in_op() -> bool:
    return context.is_tracing() and context.current().box is not None


def _follows_numpy() -> bool:
    return not _is_in_op() or destination.get().library == "numpy"


def _made(function: Callable[..., Any], dtype: Any, device: Any, *args: Any, **options: Any) -> Array:
    """What one of NumPy's functions gives."""
    op = function.__name__
    options |= {} if dtype is None else {"dtype": dtypes.parse(op, dtype).numpy}
    if not _is_in_op():
        return placed(op, function(*args, **options), device)
    made = importlib.import_module("opwright.frontend.numpy.creation").create(function, *args, **options)
    if not _follows_numpy():
        node = traced.strong(made)
        made = traced.boxed(cast(node, context.promotion().stored(node.dtype)))
    return placed(op, made, device) if isinstance(made, traced.Traced) else made


def _filled(function: Callable[..., Any], value: int, shape: Shape, dtype: Any, device: Any) -> Array:
    if _follows_numpy():
        return _made(function, dtype, device, shape)
    return full(shape, value, context.promotion().stored(dtypes.FLOAT64) if dtype is None else dtype, device=device)


def zeros(shape: Shape, *, dtype: Any = None, device: Any = None) -> Array:
    """An array of zeros, by default of float64."""
    return _filled(np.zeros, 0, shape, dtype, device)


def ones(shape: Shape, *, dtype: Any = None, device: Any = None) -> Array:
    """An array of ones, by default of float64."""
    return _filled(np.ones, 1, shape, dtype, device)


def empty(shape: Shape, *, dtype: Any = None, device: Any = None) -> Array:
    """The same as `zeros`."""
    return zeros(shape, dtype=dtype, device=device)


def empty_like(x: Array, /, *, dtype: Any = None, device: Any = None) -> Array:
    """The same as `zeros_like`."""
    return zeros_like(x, dtype, device=device)


def arange(
    start: float, /, stop: float | None = None, step: float = 1, *, dtype: Any = None, device: Any = None
) -> Array:
    """Evenly spaced numbers from start up to stop, or from 0 up to start."""
    return _made(np.arange, dtype, device, *((0, start) if stop is None else (start, stop)), step)


def linspace(
    start: Array, stop: Array, /, num: int, *, dtype: Any = None, device: Any = None, endpoint: bool = True
) -> Array:
    """So many evenly spaced numbers from start to stop."""
    return _made(np.linspace, dtype, device, start, stop, num, endpoint)


def eye(n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None) -> Array:
    """A matrix of zeros with ones on the diagonal that lies k places above the main one."""
    return _made(np.eye, dtype, device, n_rows, n_cols, k)


def asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Array:
    """An array of any library as it is, or nested sequences as an array. With copy=False, a copy is an error."""
    is_foreign = not isinstance(obj, np.ndarray | np.generic) and interop.module_of(obj.__class__) is not None
    if not is_foreign and not _follows_numpy() and any(map(traced.is_symbolic, trees.flatten(obj)[0])):
        obj, is_foreign = traced.boxed(traced.strong(obj)), True
    if is_foreign:
        result = placed("asarray", astype(obj, obj.dtype if dtype is None else dtype, copy=bool(copy)), device)
    else:
        result = _made(np.asarray, dtype, device, obj, copy=copy)
    if copy is False and result is not obj and (is_foreign or device is not None):
        raise ValueError("asarray: another type or device needs a copy, but copy is False")
    return result


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """An array of a library that we know as it is, and any other object that has `__dlpack__` as NumPy's."""
    is_known = isinstance(x, traced.Traced) or interop.module_of(type(x))
    return asarray(x if is_known else np.from_dlpack(x), device=device, copy=copy)
