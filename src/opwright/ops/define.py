"""Makes an elementwise op from its body in the scalar IR."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from opwright.dispatch.entry import Entry, builtin
from opwright.ir.elementwise import Elementwise, Partial, TypeRule, floating, given
from opwright.ir.node import Node
from opwright.maths.scalar import Value

Array: TypeAlias = Any  # of any supported library, or a traced value, a list or a number


class Unary(Protocol):
    def __call__(self, x: Array, *, out: Array | None = None, accumulate: bool = False) -> Array: ...


class Binary(Protocol):
    def __call__(self, x: Array, y: Array, *, out: Array | None = None, accumulate: bool = False) -> Array: ...


class Listing(NamedTuple):
    record: Elementwise
    arity: int
    takes_result: bool  # whether its gradient kernel is given the result instead of the operand


ELEMENTWISE: dict[str, Listing] = {}


def like(function: Callable[..., Any], model: Callable[..., Any]) -> Any:
    """`function` under the name and docstring of `model`, with its own code object, as profilers expect."""
    name = model.__name__
    code = function.__code__.replace(co_name=name, co_qualname=name)
    renamed = types.FunctionType(code, function.__globals__, name, function.__defaults__, function.__closure__)
    renamed.__kwdefaults__, renamed.__annotations__ = function.__kwdefaults__, function.__annotations__
    renamed.__module__, renamed.__qualname__, renamed.__doc__ = model.__module__, name, model.__doc__
    return renamed


def helper(
    body: Callable[..., Any], *partials: Partial | None, cost: int = 1, types: TypeRule = floating
) -> Elementwise:
    """An op for use in bodies and derivatives only."""
    return Elementwise(body.__name__.lstrip("_"), body, types, cost, partials)


def unary(
    types: TypeRule,
    derivative: Partial | None = None,
    *,
    cost: int = 1,
    takes_result: bool = False,
    keeps_zeros: bool = False,
) -> Callable[[Callable[[Value], Value]], Unary]:
    """`derivative(t, result, x)` is t times the slope.

    With `takes_result`, the gradient kernel by name is given the result alone. It passes NaN as x, so x may only refine
    what the result decides. See `Elementwise` for the rest.
    """

    def define(body: Callable[[Value], Value]) -> Unary:
        record = Elementwise(body.__name__, body, types, cost, [derivative], keeps_zeros)
        ELEMENTWISE[record.name] = Listing(record, 1, takes_result)
        entry = Entry(record.name, record, elementwise=True)

        def op(x: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
            call = entry.call
            return call((), out, accumulate, x)

        public: Unary = builtin(1)(like(op, body))
        return public

    return define


def binary(
    types: TypeRule,
    *partials: Partial | None,
    cost: int = 1,
    keeps_zeros: bool = False,
    prepare: Callable[[Node, Node], Sequence[Node]] = lambda x, y: (x, y),
) -> Callable[[Callable[[Value, Value], Value]], Binary]:
    """Each of `partials(t, result, x, y)` is t times the slope in one operand."""

    def define(body: Callable[[Value, Value], Value]) -> Binary:
        record = Elementwise(body.__name__, body, types, cost, partials, keeps_zeros)
        ELEMENTWISE[record.name] = Listing(record, 2, False)
        entry = Entry(
            record.name, lambda x, y: record(*prepare(given(record.name, x), given(record.name, y))), elementwise=True
        )

        def op(x: Array, y: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
            call = entry.call
            return call((), out, accumulate, x, y)

        public: Binary = builtin(2)(like(op, body))
        return public

    return define
