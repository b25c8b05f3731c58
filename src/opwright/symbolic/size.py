"""A number that depends on the sizes of a call's arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

if TYPE_CHECKING:
    from opwright.symbolic.scope import Scope

Number: TypeAlias = "int | float | Size"
Monomial: TypeAlias = tuple[int, ...]  # the serials of its factors, in order; the constant term has none
_Real = TypeVar("_Real", bound=float)
_HIGHEST_POWER = 4  # that stays symbolic; no float can overflow on the way
_LARGE = 1 << 20  # above every threshold for a shortcut

active: ContextVar[Scope | None] = ContextVar("active", default=None)


class UnboundSizeError(Exception):
    """A size was used where no call gives it a value."""


def _is_number(thing: Any) -> bool:
    return type(thing) in (Size, int, float, bool)


def _arithmetic(op: str, on_values: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator's method, and its reflected one."""

    def forward(self: Size, other: Any) -> Any:
        return self.scope.apply(op, self, other) if _is_number(other) else _with_foreign(on_values, self, other)

    def reflected(self: Size, other: Any) -> Any:
        return self.scope.apply(op, other, self) if _is_number(other) else _with_foreign(on_values, other, self)

    return forward, reflected


def _with_foreign(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """A traced value takes a size as it is. Anything else gets its value."""
    if any(getattr(type(each), "takes_sizes", False) for each in (a, b)):
        return NotImplemented
    return function(pinned(a), pinned(b))


def _on_value(function: Any) -> Any:
    return lambda self, *others: function(self.scope.pin(self), *map(pinned, others))


def _reflected_on_value(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: function(other, self.scope.pin(self))


class Size:
    """It passes for an int or a float. Whatever needs its value pins it: the plan then holds for that value alone.

    It is no subclass of int, because C code would then read its value without leaving a guard. An integer is a symbol,
    another op that has no simpler form, or a "sum": a polynomial in those. Equal expressions are one object.
    """

    __slots__ = ("args", "is_float", "op", "serial", "tag")

    def __init__(self, op: str, args: tuple[Any, ...], is_float: bool, serial: int) -> None:
        self.op, self.args, self.is_float, self.serial = op, args, is_float, serial
        self.tag = object()  # stands for it in keys, since hashing it would pin it

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if self.is_float else int

    @property
    def scope(self) -> Scope:
        scope = active.get()
        if scope is None or not scope.has(self):
            raise UnboundSizeError
        return scope

    __add__, __radd__ = _arithmetic("add", operator.add)
    __sub__, __rsub__ = _arithmetic("subtract", operator.sub)
    __mul__, __rmul__ = _arithmetic("multiply", operator.mul)
    __truediv__, __rtruediv__ = _arithmetic("divide", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("floor_divide", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("remainder", operator.mod)
    __lt__, __gt__ = _arithmetic("require_less", operator.lt)
    __le__, __ge__ = _arithmetic("require_at_most", operator.le)

    def __eq__(self, other: object) -> Any:
        scope = active.get()
        if scope is None or not scope.has(self) or (type(other) is Size and not scope.has(other)):
            return self is other  # it is left over in the key of some cache
        if _is_number(other):
            return scope.apply("require_equal", self, other)
        return _with_foreign(operator.eq, self, other) if hasattr(type(other), "__complex__") else NotImplemented

    def __ne__(self, other: object) -> Any:
        if _is_number(other):
            return not self == other
        return _with_foreign(operator.ne, self, other) if hasattr(type(other), "__complex__") else NotImplemented

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self.scope.apply("maximum", self, -self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        if type(other) is int and 1 <= other <= _HIGHEST_POWER and modulus is None and not self.is_float:
            return self if other == 1 else self ** (other - 1) * self
        is_real = type(other) is float or (type(other) is int and other < 0)
        if is_real and abs(other) <= _HIGHEST_POWER and modulus is None and not self.is_float and self > 0:
            return self.scope.apply("power", self, float(other))
        return _with_foreign(lambda a, b: pow(a, b, pinned(modulus)), self, other)

    def __rpow__(self, other: Any) -> Any:
        return _with_foreign(pow, other, self)

    def __floor__(self) -> Any:
        return self.scope.apply("floor", self, 0) if self.is_float else self

    def __ceil__(self) -> Any:
        return -(-self).__floor__()

    __index__, __int__, __float__, __complex__ = map(_on_value, (operator.index, int, float, complex))
    __hash__, __repr__, __format__, __round__ = map(_on_value, (hash, repr, format, round))
    __invert__, __lshift__, __rshift__ = map(_on_value, (operator.invert, operator.lshift, operator.rshift))
    __and__, __or__, __xor__ = map(_on_value, (operator.and_, operator.or_, operator.xor))
    __rand__, __ror__, __rxor__ = map(_reflected_on_value, (operator.and_, operator.or_, operator.xor))
    __rlshift__, __rrshift__ = map(_reflected_on_value, (operator.lshift, operator.rshift))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(name)
        return getattr(self.scope.pin(self), name)

    def __deepcopy__(self, memo: Any = None) -> Size:
        return self

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (self.scope.pin(self),)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(getattr(type(each), "takes_sizes", False) for each in inputs):
            return NotImplemented
        return getattr(ufunc, method)(*map(pinned, inputs), **options)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        import numpy as np

        return np.array(self.scope.pin(self), dtype)


def pinned(thing: Any) -> Any:
    """The value of a size, for which alone the plan then holds. Anything else is itself."""
    return thing.scope.pin(thing) if type(thing) is Size else thing


def unguarded() -> AbstractContextManager[Any]:
    """Inside it, sizes are the numbers of the present call, and leave no guards. No decision may depend on them."""
    scope = active.get()
    return scope.at(scope.symbol_values).entered() if scope else nullcontext()


@contextmanager
def pinning_on_error() -> Iterator[None]:
    """Around code that is given examples. A user's function may catch its error, which other sizes might not cause."""
    try:
        yield
    except Exception:
        if scope := active.get():
            scope.pin_all()
        raise


def without_scope(function: Callable[..., Any], *args: Any) -> Any:
    """Calls what a plan will call later, where using a size is an `UnboundSizeError`."""
    token = active.set(None)
    try:
        return function(*args)
    finally:
        active.reset(token)


def example(thing: Any) -> Any:
    """The value of a size in the present call. It leaves no guard, so no decision may depend on it."""
    return thing.scope.values[thing.serial] if type(thing) is Size else thing


def simplest(thing: Any) -> Any:
    """A size that the guards allow only one value is that number."""
    return thing.scope.simplest(thing) if type(thing) is Size else thing


def identity(thing: Any) -> Any:
    """A key that is equal for sizes that are always equal. It suits a choice that changes no result."""
    return thing.tag if type(thing := simplest(thing)) is Size else thing


def _without_guard(op: str, a: Any, b: Any) -> Any:
    return (a if type(a) is Size else b).scope.apply(op, a, b)


def _either_is_size(a: object, b: object) -> bool:
    return type(a) is Size or type(b) is Size


# Python's own `min`, `max` and `<` would leave a guard, and each side of it would need a plan.
def minimum(a: _Real, b: _Real) -> _Real:
    least: _Real = _without_guard("minimum", a, b) if _either_is_size(a, b) else min(a, b)
    return least


def maximum(a: _Real, b: _Real) -> _Real:
    most: _Real = _without_guard("maximum", a, b) if _either_is_size(a, b) else max(a, b)
    return most


def one_if_less(a: float, b: float) -> int:
    flag: int = _without_guard("is_less", a, b) if _either_is_size(a, b) else int(a < b)
    return flag


def assumed(size: Any) -> int:
    """For the choice between two ways to one result. A graph that has to serve all sizes takes that for large ones."""
    return _LARGE if type(size) is Size and size.scope.is_open and is_symbolic(size) else size


def by_example() -> AbstractContextManager[Any]:
    """Around such a choice. A graph that has to serve all sizes takes the way for those of the present call."""
    scope = active.get()
    return unguarded() if scope and scope.is_open else nullcontext()


def is_symbolic(thing: object) -> bool:
    return type(simplest(thing)) is Size


def is_integer(thing: object) -> bool:
    """Whether it is a plain int, or a size that stands for one."""
    return type(thing) is int or (type(thing) is Size and not thing.is_float)


def resolved(part: slice, extent: int) -> tuple[int, int, int]:
    """The first position, the step and the length of `range(extent)[part]`."""
    if Size not in map(type, (extent, part.start, part.stop)):
        taken = range(extent)[part]
        return taken.start, taken.step, len(taken)
    step = range(1)[:: part.step].step
    least, most = (0, extent) if step > 0 else (-1, extent - 1)

    def bound(given: Any, default: int) -> int:
        if given is None:
            return default
        position: int = given if is_integer(given) else operator.index(given)
        if position < 0:
            return position + extent if position + extent >= least else least
        return position if position <= most else most

    start, stop = bound(part.start, least if step > 0 else most), bound(part.stop, most if step > 0 else least)
    length = -((start - stop) // step)
    return start, step, length if length > 0 else 0
