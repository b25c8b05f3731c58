"""Traced values that pass for NumPy's arrays and scalars, or for the arrays of a library that follows NumPy."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from opwright.dispatch.call import is_bare
from opwright.dtypes import BOOL, WITH_COMPLEX
from opwright.frontend.arrays import OUTSIDE, TracedArray, in_place, refuse_branch, refuse_number
from opwright.frontend.dialect import Dialect
from opwright.frontend.numpy import layouts
from opwright.frontend.rebinding import current_reach, rebound, replace
from opwright.frontend.values import is_written_with_a_dot, op_as_method
from opwright.ir import context, shapes
from opwright.ir.aliasing import Access
from opwright.ir.differentiate import original
from opwright.ir.external import destination
from opwright.ir.handlers import codes_in
from opwright.ir.kinds import Input
from opwright.ir.node import Node
from opwright.ir.refusals import TraceError, refuse
from opwright.ir.traced import Variable
from opwright.ops import rearranging
from opwright.ops.indices import is_moving

_SYMBOLS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "//", "remainder": "%", "pow": "**",
    "matmul": "@", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "left_shift": "<<", "right_shift": ">>",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!=",
    "negative": "-", "positive": "+", "bitwise_invert": "~",
}  # fmt: skip
# Each of Python's operators is NumPy's ufunc of the same name as our op.
_OPERATORS = {name: (getattr(np, name), f"The operator {symbol}") for name, symbol in _SYMBOLS.items()}
# Asking for bfloat16's would import ml_dtypes, which is slow.
SCALAR_TYPES = {getattr(np, dtype.name): dtype for dtype in WITH_COMPLEX if hasattr(np, dtype.name)}
_ASSIGNABLE = frozenset(["real", "imag", "flat", "shape", "dtype", "strides", "data"])
_OPERATORS.update(abs=(np.abs, "abs"), divmod=(np.divmod, "divmod"))


@functools.cache
def _module(name: str) -> Any:
    """Those modules make instances of the class below, so they cannot be imported before this one."""
    return importlib.import_module(f"opwright.frontend.numpy.{name}")


_dispatch = functools.partial(_module, "dispatch")


def _has_priority(other: Any) -> bool:
    """Whether an ndarray would leave the operator to the other operand."""
    kind = type(other)
    if issubclass(kind, TracedArray):
        return not issubclass(kind, TracedNdarray)
    is_tensor = hasattr(kind, "__torch_function__") and not hasattr(kind, "__array_ufunc__")
    return is_tensor or getattr(kind, "__array_ufunc__", True) is None


def _binary(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """An operator's method, and its reflected one."""
    return lambda self, other: self._operate(name, self, other), lambda self, other: self._operate(name, other, self)


def _is_traced_mask(item: Any) -> bool:
    return isinstance(item, TracedNdarray) and not item.is_concrete and item.dtype == bool


def _is_selection(item: Any) -> bool:
    return getattr(type(item), "is_selection", False)


class TracedNdarray(TracedArray):
    __slots__ = ("_taken",)  # of a view, the array and the key that gave it
    is_selection = is_ragged = False

    @property
    def _is_scalar(self) -> bool:
        return issubclass(self._passes_for, np.generic)

    def _operate(self, name: str, *operands: Any) -> Any:
        other = operands[operands[0] is self and len(operands) > 1]
        if _has_priority(other):
            return NotImplemented
        if name == "multiply" and isinstance(other, list | tuple | str) and issubclass(self._passes_for, np.integer):
            refuse("Repeating a sequence a traced number of times", "pass a Python integer, or an array to multiply")
        if name == "pow" and self.dtype == bool and isinstance(other, int) and other is operands[1]:
            # Unlike np.power, the operator squares in the smallest integer type.
            exponent = other if type(other) is bool else operator.index(other)
            operands = (self.astype((self._stand_in() ** exponent).dtype), other)
        ufunc, label = _OPERATORS[name]
        return _dispatch().apply_ufunc(ufunc, label, operands, {})

    def with_memory(self, variable: Variable) -> TracedNdarray:
        """The same kind of value, with other memory."""
        if self._is_scalar:
            return TracedScalar(variable, self._passes_for)
        if variable.root is variable and (self.variable.strides is not None or self.variable.root is not self.variable):
            layouts.set_strides(variable, layouts.strides_of(self.variable))
        return TracedNdarray(variable, self._passes_for)

    def traits(self) -> Hashable:
        """Equal for values that code cannot tell apart."""
        order = layouts.strides_of(self.variable) if self.ndim > 1 else None  # it decides whether a reshape is a view
        return self._passes_for, self.shape, self.dtype, order

    def _stand_in(self) -> Any:
        return self.dtype.type(0) if self._is_scalar else np.zeros((), self.dtype)

    def _compare(self, name: str, other: Any) -> Any:
        if other is not None and not isinstance(other, str | bytes):
            return self._operate(name, self, other)
        answer = (operator.eq if name == "equal" else operator.ne)(self._stand_in(), other)
        return boxed(shapes.constant(bool(answer), BOOL, self.shape), [self], False) if self.shape else answer

    def __eq__(self, other: object) -> Any:
        return self._compare("equal", other)

    def __ne__(self, other: object) -> Any:
        return self._compare("not_equal", other)

    __hash__ = None
    __lshift__, __rlshift__ = _binary("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift")
    __divmod__, __rdivmod__ = _binary("divmod")
    __ilshift__, __irshift__ = in_place("left_shift", "__ilshift__"), in_place("right_shift", "__irshift__")

    def _update(self, name: str, other: Any) -> None:
        ufunc, label = _OPERATORS[name]
        _dispatch().apply_ufunc(ufunc, f"{label}=", (self, other), {"out": (self,)})

    def __contains__(self, item: Any) -> NoReturn:
        refuse_branch()

    def __round__(self, ndigits: Any = None) -> Any:
        if not hasattr(self._passes_for, "__round__"):
            raise TypeError(f"type {self._passes_for.__name__} doesn't define __round__ method")
        if ndigits is None:
            refuse("round(x), which gives a Python integer,", "use np.round(x)")
        return self.round(ndigits)

    def __format__(self, specification: str) -> str:
        return refuse("Formatting a traced number", OUTSIDE) if specification else repr(self)

    def __delitem__(self, key: Any) -> NoReturn:
        raise ValueError("cannot delete array elements")

    def __trunc__(self) -> NoReturn:
        refuse_number()

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if any(map(_is_selection, items)):
            key = items = _module("selections").with_masks(self.node, items)
        if any(map(_is_traced_mask, items)):
            return _module("selections").select(self.node, key)
        if any(map(is_moving, items)) and (part := _module("ragged").sliced(self, items)) is not None:
            part._taken = self, key
            return part
        node = rearranging.subscript(self.node, key)
        is_scalar = not node.shape and not any(item is ... for item in items)
        if (is_scalar and self._passes_for is np.ndarray) or self._is_scalar or rearranging.gathers(key):
            # NumPy puts the axes of index arrays outermost in memory, wherever they stand in the result.
            is_leading = rearranging.gathers(items[:1]) and not rearranging.gathers(items[1:])
            return boxed(node, [self, *items], is_scalar, order=None if is_leading else "?")
        view = boxed(node, [self], is_scalar, self.variable)
        view._taken = self, key
        return view

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._is_scalar:
            raise TypeError(f"'numpy.{self._passes_for.__name__}' object does not support item assignment")
        taken = getattr(value, "_taken", None) if isinstance(value, TracedNdarray) else None
        # `x[key] += y` has already written through the view that it now assigns.
        if taken and taken[0] is self and taken[1] is key and self.variable.is_writable:
            return
        items = key if isinstance(key, tuple) else (key,)
        if any(map(_is_selection, items)):
            key = items = _module("selections").with_masks(self.node, items)
        part = _module("ragged").sliced(self, items) if any(map(is_moving, items)) else None
        if part is None or not _module("ragged").assigned(part, value):
            self._call(operator.setitem, key, value)

    def _call(self, function: Any, /, *args: Any, **options: Any) -> Any:
        """`function(self, ...)`, for one of NumPy's methods or functions."""
        return _dispatch().call_function(function, (self, *args), options)

    @property
    def flat(self) -> Any:
        return _module("writes").Flat(self)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        self._stand_in().__array_namespace__(api_version=api_version)  # which checks the version
        return importlib.import_module("opwright.frontend.namespaces").of(self._passes_for)

    @property
    def itemsize(self) -> int:
        return int(self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        backend = destination.get().backend
        return str(self._stand_in().device) if self._is_scalar and backend == "cpu" else backend

    def __getattr__(self, name: str) -> Any:
        member = None if name.startswith("_") else getattr(np.ndarray, name, None)
        if member is None or (self._is_scalar and not hasattr(self._passes_for, name)):
            is_free = member is None and not name.startswith("_") and not hasattr(self._passes_for, name)
            return op_as_method(self, name) if is_free and is_written_with_a_dot() else super().__getattr__(name)
        if member not in _dispatch().WRITERS and not _dispatch().rule_for(member):
            return self._refused(name, callable(member))
        return functools.partial(self._call, member) if callable(member) else self._call(member)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _ASSIGNABLE:
            object.__setattr__(self, name, value)
        elif self._is_scalar:
            raise AttributeError(f"attribute {name!r} of 'numpy.generic' objects is not writable")
        elif name == "imag" and self.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        elif name in ("real", "imag", "flat"):
            getattr(self, name)[slice(None) if name == "flat" else ...] = value
        elif name == "shape":
            self._take_shape(value)
            context.current().box.real_writes += 1  # no log has it, so a loop that does this must not be rolled
        else:
            refuse(f"Assigning to .{name}", "make a new array, as astype does")

    def _take_shape(self, shape: Any) -> None:
        variable = self.reshape(shape).variable
        if self.variable.is_argument or variable.root is not self.variable.root:
            refuse("Assigning to .shape", "make a new array, as reshape does")
        self.variable, self._taken = variable, None


class TracedScalar(TracedNdarray):
    """One of NumPy's scalars, which code tells from a sequence by what it lacks."""

    __slots__ = ()
    __len__ = __iter__ = __contains__ = None  # type: ignore[assignment]

    def __getattribute__(self, name: str) -> Any:
        if name in ("__len__", "__iter__", "__contains__"):
            raise AttributeError(name)
        return object.__getattribute__(self, name)


def boxed(
    node: Node,
    operands: Sequence[Any],
    is_scalar: bool,
    base: Variable | None = None,
    access: Access | None = None,
    order: str | None = None,
) -> Any:
    """The result of one of NumPy's functions, as an array of the same library as its traced operands.

    It is a view of `base`, or else has the `order` that `layouts.note_result` takes.
    """
    kind: type = np.ndarray
    for each in operands:
        if issubclass(type(each), TracedNdarray):
            kind = kind if each._passes_for is np.ndarray or each._is_scalar else each._passes_for
        elif issubclass(type(each), TracedArray):
            return context.current().box(Variable(node, base, access=access))
        elif type(each) is np.ndarray and not layouts.is_by_rows(each):
            context.current().box.has_other_orders = True
    if is_scalar and kind is np.ndarray:
        return TracedScalar(Variable(node), node.dtype.numpy.type)
    variable = Variable(node, base, access=access)
    if node.ndim > 1 and base:
        layouts.note_view(variable)
    elif node.ndim > 1:
        layouts.note_result(variable, operands, order)
    return TracedNdarray(variable, kind)


class NumPyDialect(Dialect):
    def __init__(self) -> None:
        super().__init__()
        kinds = (type(x) for x in self.trace.operands if not is_bare(x))
        self._array_type = next((kind for kind in kinds if not issubclass(kind, np.ndarray | np.generic)), np.ndarray)
        self.has_made_arrays = False
        self.real_writes = 0  # how many calls may have written to a made array without being traced
        self._depth = 0

    @property
    def may_write(self) -> bool:
        """Whether the user's code has anything that looks like a write to an array."""
        reach = current_reach()
        return any(usage.writes for usage in reach.functions.values()) or bool(reach.writes and self.can_retry())

    @property
    def makes_arrays(self) -> bool:
        """Whether `np.zeros` and its kin may give a `MadeArray`, which some C code does not take for an array."""
        reach = current_reach()
        codes = (code for function in reach.functions for code in codes_in(function.__code__))
        # NumPy would shuffle anything but a real array by swapping views of its rows, and so lose some.
        if (
            self.wants_real_arrays
            or self._array_type is not np.ndarray
            or any("shuffle" in code.co_names for code in codes)
        ):
            return False
        return self.may_write or (not reach.stores and self.can_retry())

    def traced(self, array: Any) -> bool:
        """Makes every later write to an array a traced one, if that can be done."""
        return isinstance(array, TracedNdarray) and not array.is_selection and array.variable is not None

    def may_need_real_arrays(self, error: Exception) -> bool:
        return self.has_made_arrays and (not isinstance(error, TraceError) or str(error).startswith("type()"))

    @contextlib.contextmanager
    def running(self, differentiates: bool) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if self.has_made_arrays and not self._depth:
                _module("made").release(current_reach())

    def array(self, variable: Variable, scalar_type: type | None) -> Any:
        node = variable.latest
        source = original(node)
        was_array = variable.is_argument and isinstance(source, Input)
        if scalar_type or (self._array_type is np.ndarray and not node.shape and not was_array):
            return TracedScalar(variable, scalar_type or node.dtype.numpy.type)
        layouts.note_given(variable)
        return TracedNdarray(variable, self._array_type)


def _creating(function: Any) -> Callable[..., Any]:
    return lambda *args, **options: _module("creation").create(function, *args, **options)


def _scalar(kind: type, /, *args: Any) -> Any:
    return kind(*args) if all(map(is_bare, args)) else _creating(kind)(*args)


def _from_function(function: Any, shape: Any, *, dtype: Any = float, **options: Any) -> Any:
    return rebound(function)(*_creating(np.indices)(shape, dtype), **options)


class _Grid:
    def __init__(self, create: Callable[[Any], Any]) -> None:
        self._create = create

    def __getitem__(self, key: Any) -> Any:
        return self._create(key)


_CREATORS = """
array asarray asanyarray ascontiguousarray asfortranarray zeros ones empty full ndarray eye identity arange linspace
logspace geomspace tri indices fromiter copy zeros_like ones_like empty_like full_like diag tile meshgrid
"""
for _name in _CREATORS.split():
    replace(getattr(np, _name), _creating(getattr(np, _name)))
for _kind in SCALAR_TYPES:
    replace(_kind, functools.partial(_scalar, _kind))
replace(np.fromfunction, _from_function)
for _grid in (np.mgrid, np.ogrid):
    replace(_grid, _Grid(_creating(_grid.__getitem__)))
for _joiner in (np.r_, np.c_):
    replace(_joiner, _Grid(functools.partial(lambda real, key: _module("creation").joined(real, key), _joiner)))

DIALECT = NumPyDialect
