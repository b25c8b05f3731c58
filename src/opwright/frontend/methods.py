"""Traced arrays whose operators and methods are bound and typed by their own library, for JAX and Paddle.

A table gives each accepted method as a function of nodes, whose parameters have the library's names. The library's real
method, called on stand-ins for the operands, says what type the result has.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from opwright.dtypes import DType
from opwright.frontend.arrays import OTHER_OPS, TracedArray
from opwright.frontend.numbers import TracedList, TracedNumber, exact_value
from opwright.frontend.operands import is_operand, operand
from opwright.frontend.values import is_written_with_a_dot, op_as_method, operator_at_caller
from opwright.ir import context, numbers
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Constant
from opwright.ir.node import OPS, Node, Shape
from opwright.ir.refusals import refuse
from opwright.ir.traced import Traced, Variable
from opwright.symbolic.size import Size, example

Method = Callable[..., Any]

_SELECTORS = {"index", "indices", "mask", "condition"}  # operands that have no say in the type of the result
_signature = functools.cache(inspect.signature)


class StandIn(NamedTuple):
    """What the type of a result may depend on. It can be hashed, so that the library is asked once."""

    shape: Shape  # an example, if sizes are symbolic; a library that has those is asked only about the rank
    dtype: DType
    is_weak: bool
    number_type: type | None  # if it is a Python number


def stand_in(thing: Any) -> Any:
    if isinstance(thing, Node):
        number_type = None if thing.number is None else type(thing.number)
        return StandIn(tuple(map(example, thing.shape)), thing.dtype, context.promotion().is_weak(thing), number_type)
    return tuple(map(stand_in, thing)) if isinstance(thing, list | tuple) else thing


def _attribute(method: str, name: str, value: Any) -> Any:
    """An argument that is no operand, such as an axis or a shape, as plain Python."""
    if type(value) is TracedNumber:
        return exact_value(value.node)
    if type(value) is TracedList or isinstance(value, list | tuple):
        return tuple([_attribute(method, name, item) for item in value])
    if isinstance(value, Traced):
        refuse(f".{method}() with a traced array as {name}", "pass Python numbers")
    is_array = hasattr(value, "tolist") and not isinstance(value, type)
    return _attribute(method, name, value.tolist()) if is_array else value


def in_type(x: Node, dtype: DType) -> Node:
    """An operand in the floating type of the result, so that it is computed with that precision."""
    is_widened = x.number is None and dtype.is_inexact and dtype.is_complex >= x.dtype.is_complex
    return cast(x, dtype) if is_widened else x


class LibraryArray(TracedArray):
    __slots__ = ()
    _computing: ClassVar[Mapping[str, Method]]  # the methods whose result has a type of the library's choosing
    _views: ClassVar[Mapping[str, Method]]  # those whose result shares the array's memory
    _copies: ClassVar[Mapping[str, Method]]  # those whose result has its own, in a type that the arguments give
    _properties: ClassVar[Mapping[str, Callable[[Any], Any]]]
    _operand_names: ClassVar[frozenset[str]]  # the parameters that take arrays
    _idle_names: ClassVar[frozenset[str]]  # the parameters that do not change the result

    def _typed(self, real: Method, ours: Method, arguments: dict[str, Any]) -> Any:
        """`ours(**arguments)` in the type that `real(**arguments)` has."""
        raise NotImplementedError

    def _spelled(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments as the method's signature has them, if the library takes other spellings too."""
        return args, options

    def _boxed(self, result: Any, is_view: bool = False) -> Any:
        if isinstance(result, list | tuple):
            return type(result)([self._boxed(item, is_view) for item in result])
        return context.current().box(Variable(result, self.variable if is_view else None))

    def _operate(self, name: str, *operands: Any) -> Any:
        if not all(each is not None and (is_operand(each) or type(each) in (tuple, Size)) for each in operands):
            return NotImplemented
        nodes = numbers.settled(list(map(operand, operands)))
        return self._boxed(self._typed(*_operator(name), dict(zip("xy", nodes, strict=False))))

    def __lshift__(self, other: Any) -> NoReturn:
        refuse("A shift of bits", "multiply or floor-divide by a power of 2")

    __rshift__ = __rlshift__ = __rrshift__ = __lshift__

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """With a real array of this library on its right, a NumPy array leaves an operator to that array."""
        if name := operator_at_caller(ufunc, method, options):
            return self._operate(name, *inputs)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def _bound(self, name: str, ours: Method, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        """By the real signature. The array itself is `x`, and a parameter that `ours` lacks must have its default."""
        real, handled = _signature(getattr(self._passes_for, name)), _signature(ours).parameters
        args, options = self._spelled(name, args, options)
        try:
            (_, first), *others = real.bind(self, *args, **options).arguments.items()
        except TypeError as error:
            refuse(f".{name}() with these arguments ({error})", f"pass those of .{name}({', '.join(handled)})")
        arguments = {next(iter(handled)): first.node}
        for parameter, value in others:
            default = real.parameters[parameter].default
            if parameter in self._idle_names or (type(value) is type(default) and value == default):
                continue
            if parameter not in handled:
                refuse(f".{name}() with {parameter}=", f"leave it out, or {OTHER_OPS}")
            is_array = parameter in self._operand_names and value is not None
            arguments[parameter] = operand(value) if is_array else _attribute(name, parameter, value)
        return arguments

    def _call(self, name: str, /, *args: Any, **options: Any) -> Any:
        if name not in self._computing:
            return self._boxed(self._moved(name, args, options), name in self._views)
        ours = self._computing[name]
        return self._boxed(self._typed(_method(name), ours, self._bound(name, ours, args, options)))

    def _moved(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        ours = self._views.get(name) or self._copies[name]
        return ours(**self._bound(name, ours, args, options))

    @classmethod
    def _has_method(cls, name: str) -> bool:
        return name in cls._computing or name in cls._views or name in cls._copies

    def __getattr__(self, name: str) -> Any:
        if name in self._properties:
            return self._properties[name](self)
        if self._has_method(name):
            return functools.partial(self._call, name)
        if not name.startswith("_") and not hasattr(self._passes_for, name) and is_written_with_a_dot():
            return op_as_method(self, name)
        return super().__getattr__(name)


def computed(ours: Method, arguments: dict[str, Any], dtype: DType) -> Node:
    """`ours(**arguments)` as `dtype`."""
    typed = {
        name: in_type(value, dtype) if isinstance(value, Node) and name not in _SELECTORS else value
        for name, value in arguments.items()
    }
    return cast(ours(**typed), dtype)


@functools.cache
def _method(name: str) -> Method:
    def call(**arguments: Any) -> Any:
        return getattr(arguments.pop(next(iter(arguments))), name)(**arguments)

    return call


@functools.cache
def _operator(name: str) -> tuple[Method, Method]:
    """Python's operator and our op, as functions of `x` and `y`."""
    real, ours = numbers.OPERATORS[name], _power if name == "pow" else OPS[name]
    return (lambda **operands: real(*operands.values())), (lambda **operands: ours(*operands.values()))


def _power(x: Node, y: Node) -> Any:
    """`pow` has its quick ways, such as squaring, only for an exponent that it gets as a Python number."""
    return OPS["pow"](x, y.number if isinstance(y, Constant) and type(y.number) in (int, float) else y)


def one_or_several(values: tuple[Any, ...]) -> Any:
    """A shape, or an order of axes, may be one argument or several."""
    return values[0] if len(values) == 1 and np.ndim(values[0]) else values
