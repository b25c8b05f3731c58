"""What a traced function calls in place of `np.zeros`, `np.array` and their kin, which no protocol covers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright import dtypes
from opwright.frontend.numbers import TracedList, TracedNumber, is_differentiated
from opwright.frontend.numpy import dispatch, layouts, made
from opwright.frontend.numpy.arrays import SCALAR_TYPES, NumPyDialect, TracedNdarray, boxed
from opwright.frontend.numpy.binding import as_array, rewrites
from opwright.frontend.numpy.made import Call, MadeArray, leaves_of
from opwright.frontend.numpy.memory import SMALL, Formula
from opwright.frontend.numpy.operands import Unhandled, concrete, converted, our_type, read_type, strong
from opwright.frontend.numpy.writes import as_elements, spread
from opwright.ir import context, shapes, traced
from opwright.ir.elementwise import cast
from opwright.ir.external import destination
from opwright.ir.formulas import level_of
from opwright.ir.node import OPS, Node
from opwright.ops.composites import fail_if
from opwright.symbolic.size import is_integer, maximum

_NUMBER_LIKE = (TracedNumber, TracedList)
_SPACES = (np.linspace, np.logspace, np.geomspace)


def _our_type(dtype: Any) -> dtypes.DType | None:
    found = np.dtype(dtype)
    return dtypes.BY_NAME.get(found.name) if found.isnative else None


def _filled(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Node | None:
    extents = shape if type(shape) in (tuple, list) else (shape,)
    if order != "C" or not all(is_integer(n) and n >= 0 for n in extents) or np.ndim(fill_value):
        return None
    element = np.full((), fill_value, dtype)
    return shapes.broadcast_to(strong(element[()]), tuple(extents)) if _our_type(element.dtype) else None


def _uniform(number: int) -> Callable[..., Node | None]:
    return lambda shape, dtype=float, order="C": _filled(shape, number, np.dtype(dtype), order)


def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Node | None:
    start, stop = (0, start) if stop is None else (start, stop)
    chosen = _our_type(np.int64 if dtype is None else dtype)
    if not chosen or not (is_integer(start) and is_integer(stop)) or type(step) is not int or not step:
        return None
    limit = 1 << chosen.fraction_bits if chosen.is_float else chosen.largest if chosen.is_integer else 0
    lowest = -limit if chosen.kind != "unsigned" else 0
    if not (lowest <= start <= min(limit, 1 << 52) and lowest <= stop <= min(limit, 1 << 52)):
        return None
    count = shapes.iota((maximum(-((start - stop) // step), 0),), 0)
    count = count if step == 1 else count * step
    return cast(count if type(start) is int and not start else count + start, chosen)


def _by_diagonal(relation: str, rows: Any, columns: Any, k: Any, dtype: Any) -> Node | None:
    shape, chosen = (rows, rows if columns is None else columns), _our_type(dtype)
    if not chosen or not all(is_integer(n) and n >= 0 for n in shape) or type(k) is not int:
        return None
    return cast(OPS[relation](shapes.iota(shape, 0) + k, shapes.iota(shape, 1)), chosen)


def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Node | None:
    return _by_diagonal("equal", N, M, k, dtype)


def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Node | None:
    return _by_diagonal("greater_equal", N, M, k, dtype)


# Each gives the node for a call whose arguments are all known, or None if the array has to be data.
_FORMULAS: dict[Any, Callable[..., Node | None]] = {
    **dict.fromkeys((np.zeros, np.empty), _uniform(0)),
    np.ndarray: lambda shape, dtype=float: _uniform(0)(shape, dtype),
    np.ones: _uniform(1),
    np.full: _filled,
    np.arange: _arange,
    np.eye: _eye,
    np.tri: _tri,
    np.identity: lambda n, dtype=float: _eye(n, dtype=dtype),
}


def _elements(thing: Any, dtype: dtypes.DType) -> Node:
    """Each item of a list is converted by itself, as it would be if it were assigned."""
    if type(thing) not in (list, tuple) or not thing:
        return as_elements(thing, dtype)
    stacked: Node = OPS["stack"]([_elements(item, dtype) for item in thing])
    return stacked


def _array(object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0) -> Any:
    is_array = isinstance(object, TracedNdarray) and not isinstance(object, np.generic)
    is_converted = not is_array or (dtype is not None and read_type(dtype).numpy != object.dtype)
    has_order = is_converted or order not in ("C", "F") or layouts.is_packed(object.variable, order)
    if copy is False and (is_converted or has_order is False):
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    result: Any
    if not is_array:
        node = strong(object) if dtype is None else _elements(object, read_type(dtype))
        result = boxed(node, (), False, order="F" if order == "F" else "C")
    elif is_converted:
        result = object.astype(dtype, order=order or "K")
    else:
        result = np.copy(object, order=order or "K") if copy or not has_order else object
        if has_order is None and not copy:
            result.variable.pair_with(object.variable)
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None, ndmin: int = 0) -> Any:
    return _array(a, dtype, copy=copy, order=order, ndmin=ndmin)


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    node = strong(fill_value) if dtype is None else as_elements(fill_value, read_type(dtype))
    return boxed(spread(node, shapes.checked_shape("full", concrete(shape))), (), False, order=order)


@rewrites(np.linspace)
def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, retstep: Any = False, dtype: Any = None, axis: Any = 0
) -> Any:
    """By NumPy's own formula."""
    count = shapes.checked_shape("linspace", concrete(num))[0]
    intervals = count - 1 if endpoint else count
    start, stop = (boxed(node, (), False) for node in _as_inexact(start, stop))
    positions = shapes.iota((count, *(1,) * max(start.ndim, stop.ndim)), 0)
    step: Any = (stop - start) / intervals if intervals > 0 else math.nan
    points = (
        boxed(converted(positions, start.node.dtype), (), False) * (step if intervals > 0 else stop - start) + start
    )
    if endpoint and count > 1:
        points = np.where(boxed(positions, (), False) == count - 1, stop, points)
    points = np.moveaxis(points, 0, axis)
    if dtype is not None:
        points = (np.floor(points) if np.issubdtype(dtype, np.integer) else points).astype(dtype)
    return (points, step[()] if intervals > 0 else step) if retstep else points


@rewrites(np.logspace)
def _logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0, dtype: Any = None, axis: Any = 0
) -> Any:
    if np.ndim(base) or isinstance(base, np.ndarray):
        raise Unhandled("with an array as the base", "raise it to the powers that np.linspace gives")
    points = np.power(base, _linspace(start, stop, num, endpoint, axis=axis))
    return points if dtype is None else points.astype(dtype)


@rewrites(np.geomspace)
def _geomspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, dtype: Any = None, axis: Any = 0) -> Any:
    start, stop = (as_array(node) for node in _as_inexact(as_array(start), as_array(stop)))
    if start.dtype.kind == "c" or (dtype is not None and np.dtype(dtype) != start.dtype):
        raise Unhandled("of complex numbers, or with another dtype,", "use np.logspace")
    fail_if(((start == 0) | (stop == 0)).node, ValueError, "geomspace: neither end may be 0")
    sign = np.sign(start)
    points = sign * _logspace(np.log10(start / sign), np.log10(stop / sign), num, endpoint)
    if len(points):  # The ends are exact.
        points[-1] = stop if endpoint else points[-1]
        points[0] = start
    return np.moveaxis(points, 0, axis)


def _joined(real: Any, key: Any) -> Any:
    """For `np.r_` and `np.c_`."""
    items = [
        np.r_[slice(*concrete((x.start, x.stop, x.step)))] if type(x) is slice else x
        for x in (key if type(key) is tuple else (key,))
    ]
    if any(isinstance(item, str) for item in items):
        raise Unhandled("with a string", "use np.concatenate")
    items = [item if isinstance(item, int | float | complex | np.generic) else as_array(item) for item in items]
    dtype = np.result_type(*items)
    arrays = [as_array(as_elements(item, our_type(dtype))) for item in items]
    return (
        np.concatenate(list(map(np.atleast_1d, arrays)))
        if real is np.r_
        else np.concatenate(list(map(_as_columns, arrays)), -1)
    )


def _as_columns(x: Any) -> Any:
    return x if x.ndim > 1 else x.reshape(x.size, 1)


def joined(real: Any, key: Any) -> Any:
    dialect = context.current().box
    if isinstance(dialect, NumPyDialect) and _are_traced(key, dialect):
        return dispatch.by_numpys_rules("np.r_" if real is np.r_ else "np.c_", _joined, real, key)
    return create(real.__getitem__, key)


def _as_inexact(*ends: Any) -> list[Node]:
    arrays = [
        strong(end).dtype.numpy
        for end in ends
        if not isinstance(end, int | float | complex) or isinstance(end, np.generic)
    ]
    weakest = 1j if any(strong(end).dtype.is_complex for end in ends) else 1.0
    dtype = our_type(np.result_type(*arrays, weakest))
    return [converted(strong(end), dtype) for end in ends]


def _scalar(dtype: dtypes.DType, value: Any) -> Any:
    node = as_elements(value, dtype)
    return boxed(node, (), not node.shape)


# Each serves a call that has a traced value among its arguments.
_TRACED: dict[Any, Callable[..., Any]] = {
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asarray,
    np.ascontiguousarray: lambda a, dtype=None: _asarray(a, dtype, "C", ndmin=1),
    np.asfortranarray: lambda a, dtype=None: _asarray(a, dtype, "F", ndmin=1),
    np.full: _full,
    np.linspace: _linspace,
    np.logspace: _logspace,
    np.geomspace: _geomspace,
    **{kind: functools.partial(_scalar, dtype) for kind, dtype in SCALAR_TYPES.items()},
}


def _takes(function: Callable[..., Any], call: Call) -> bool:
    code = getattr(function, "func", function).__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return len(call.args) <= code.co_argcount and call.options.keys() <= set(names)


def _is_traced(call: Call, dialect: NumPyDialect) -> bool:
    given = call.args[1:2] if call.function is np.full else call.args[: 2 if call.function in _SPACES else 1]
    named = [call.options.get(name) for name in ("a", "object", "fill_value", "start", "stop")]
    return _are_traced([*given, *named], dialect, not isinstance(call.function, type))


def _are_traced(elements: Any, dialect: NumPyDialect, may_be_numbers: bool = True) -> bool:
    """An array of a function's numbers may be needed as a real one, so it is traced only if that can be taken back."""
    found = [x for x in leaves_of(elements) if traced.is_symbolic(x)]
    if not all(isinstance(x, TracedNdarray) or type(x) in _NUMBER_LIKE for x in found):
        return False
    if any(type(x) not in _NUMBER_LIKE or is_differentiated(x.node) or level_of(x.node.formula) for x in found):
        return True
    return bool(found) and may_be_numbers and dialect.may_write and dialect.can_retry()


def _formula(call: Call, dialect: NumPyDialect) -> MadeArray | None:
    rule = _FORMULAS.get(call.function)
    if not rule or not _takes(rule, call):
        return None
    if any(isinstance(x, traced.Traced) and type(x) not in _NUMBER_LIKE for x in leaves_of(call[1:])):
        return None
    call = Call(call.function, concrete(call.args), {name: concrete(x) for name, x in call.options.items()})
    try:
        node = rule(*call.args, **call.options)
    except (TypeError, ValueError, OverflowError):  # NumPy says what is wrong
        return None
    if node is None or not node.size > SMALL or not dialect.makes_arrays:
        return None
    function = np.zeros if call.function in (np.empty, np.ndarray) else call.function
    return made.from_formula(node, Formula(functools.partial(function, *call.args, **call.options)))


def create(function: Any, /, *args: Any, **options: Any) -> Any:
    dialect = context.current().box
    if not isinstance(dialect, NumPyDialect):
        return function(*args, **options)
    if function in (*_FORMULAS, *_TRACED) and options.get("device", "") in (None, destination.get().backend):
        del options["device"]  # Code for the Array API standard passes that of its arguments.
    call = Call(function, args, options)
    if function in _TRACED and _takes(_TRACED[function], call) and _is_traced(call, dialect):
        return dispatch.by_numpys_rules(
            f"np.{function.__name__}", functools.partial(_TRACED[function], *args, **options)
        )
    if function in _SPACES and all(type(x) in _NUMBER_LIKE for x in leaves_of(call[1:]) if traced.is_symbolic(x)):
        call = Call(function, *made.mapped(lambda x: concrete(x) if type(x) in _NUMBER_LIKE else x, call[1:]))
    if (array := _formula(call, dialect)) is not None:
        return array
    leaves = leaves_of(call[1:])
    if MadeArray in map(type, leaves) and (result := made.attempted(call)) is not NotImplemented:
        return result
    result = function(*call.args, **call.options)
    is_wanted = dialect.may_write and dialect.makes_arrays
    is_own = function is not np.ndarray or (len(args) < 3 and "buffer" not in options)
    if not is_wanted or not is_own:
        return result
    if (
        function in (np.empty, np.ndarray, np.empty_like)
        and type(result) is np.ndarray
        and result.dtype.kind in "biufc"
    ):
        result.fill(0)  # so that two traces agree
    return made.wrapped(result, call, leaves)
