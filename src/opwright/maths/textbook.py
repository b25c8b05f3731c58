"""For a device that has only its vendor's functions, and none of the bit operations that ours are built on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from opwright.maths.scalar import Value, floor, select

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_is_preferred = ContextVar("textbook", default=False)


def library(name: str, *args: Value) -> Value:
    """A call of the vendor's function."""
    return Value("library", args[0].dtype, args, name)


@contextlib.contextmanager
def preferred() -> Iterator[None]:
    token = _is_preferred.set(True)
    try:
        yield
    finally:
        _is_preferred.reset(token)


def form(plain: Callable[..., _Result]) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Decorates a function that others are built on, with what it computes in terms of `library`."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def either(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
            return plain(*args, **options) if _is_preferred.get() else function(*args, **options)

        return either

    return decorate


def exp2(x: Value) -> Value:
    return library("pow", x.like(2), x)


def _exponent(x: Value) -> Value:
    near = floor(library("log2", abs(x)))
    return select(exp2(near) > abs(x), near - 1, near)  # the logarithm may have been rounded up


def _ldexp(x: Value, n: Value) -> Value:
    half = floor(n * 0.5)
    return x * exp2(half) * exp2(floor(n) - half)


# The primitives that libraries lack
EXPANSIONS: dict[str, Callable[..., Value]] = {
    "fma": lambda a, b, c: a * b + c,
    "exponent": _exponent,
    "ldexp": _ldexp,
    "mantissa": lambda x: _ldexp(abs(x), -_exponent(x)),
}
