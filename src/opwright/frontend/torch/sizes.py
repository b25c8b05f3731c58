"""Symbolic sizes on their way through PyTorch, which computes with them as it does with its own symbolic integers.

A user's code sees our `Size`, which passes for an int. Tensors and ATen's operators have `torch.SymInt`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from opwright.symbolic.size import Size, maximum, minimum, pinned, simplest

_KINDS = {bool: torch.SymBool, int: torch.SymInt, float: torch.SymFloat}
_SYMBOLIC = tuple(_KINDS.values())


def _lifted(function: Any) -> Callable[..., Any]:
    return lambda *nodes: SizeNode(function(*[node.number for node in nodes]))


def _asked(function: Callable[[Any], Any]) -> Callable[..., Any]:
    """PyTorch adds the place in its source that asks."""
    return lambda node, *place: function(node.number)


def _if_known(number: Any) -> Any:
    return None if type(number := simplest(number)) is Size else number


class SizeNode:
    """The interface of PyTorch's `SymNode`. A comparison is decided at once, so a truth is never symbolic."""

    shape_env = constant = None

    def __init__(self, number: Any) -> None:
        self.number = number

    add, sub, mul, neg, pos, abs = map(
        _lifted, (operator.add, operator.sub, operator.mul, operator.neg, operator.pos, operator.abs)
    )
    truediv = float_truediv = int_truediv = _lifted(operator.truediv)
    floordiv = int_floordiv = _lifted(operator.floordiv)
    pow = float_pow = pow_by_natural = _lifted(operator.pow)
    mod, floor, ceil, sym_min, sym_max = map(_lifted, (operator.mod, math.floor, math.ceil, minimum, maximum))
    eq, ne, lt, le, gt, ge = map(
        _lifted, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )
    sym_and = and_ = _lifted(operator.and_)
    sym_or = or_ = _lifted(operator.or_)
    sym_not, sym_float = _lifted(operator.not_), _lifted(lambda number: number * 1.0)
    sym_ite, clone = _lifted(lambda truth, a, b: a if truth else b), _lifted(lambda number: number)

    guard_int = guard_float = int_ = _asked(pinned)
    guard_bool = guard_size_oblivious = guard_or_false = guard_or_true = _asked(bool)
    statically_known_true = expect_true = bool_ = _asked(bool)
    is_int, is_float = _asked(lambda n: n.__class__ is int), _asked(lambda n: n.__class__ is float)
    is_bool, is_nested_int, has_hint = (
        _asked(lambda n: type(n) is bool),
        _asked(lambda n: False),
        _asked(lambda n: True),
    )
    is_constant, is_symbolic = _asked(lambda n: False), _asked(lambda n: True)
    maybe_as_int = constant_int = constant_bool = _asked(_if_known)
    str = _graph_repr = _asked(str)

    def wrap_int(self, number: Any) -> SizeNode:
        return SizeNode(number)

    wrap_float = wrap_bool = wrap_int


def to_torch(thing: Any) -> Any:
    thing = simplest(thing)
    return _KINDS[thing.__class__](SizeNode(thing)) if type(thing) is Size else thing


def is_size(thing: Any) -> bool:
    return type(thing) in _SYMBOLIC and type(thing.node) is SizeNode


def from_torch(thing: Any) -> Any:
    return simplest(thing.node.number) if is_size(thing) else thing


def shape_of(tensor: Any) -> tuple[Any, ...]:
    return tuple(map(from_torch, tensor.shape))


def strides_of(tensor: Any) -> tuple[Any, ...]:
    return tuple(map(from_torch, tensor.stride()))


class _Shape(tuple[Any, ...]):
    """It passes for a `torch.Size`, which would pin the sizes in it."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.Size

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        found = tuple.__getitem__(self, key)
        return _Shape(found) if type(key) is slice else found

    def __add__(self, other: Any) -> Any:
        return _Shape(tuple.__add__(self, other))

    def __radd__(self, other: Any) -> Any:
        return _Shape((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return repr(torch.Size(self))


def for_users(result: Any) -> Any:
    """What one of PyTorch's functions has returned, with our sizes in it."""
    if type(result) in (tuple, torch.Size) and any(map(is_size, result)):
        return (tuple if type(result) is tuple else _Shape)(map(from_torch, result))
    return from_torch(result)


def each_size(function: Callable[[Any], Any], argument: Any) -> Any:
    """Applies a function to whatever in an argument may be a size."""
    if type(argument) in (list, tuple, _Shape):
        return (list if type(argument) is list else tuple)([each_size(function, item) for item in argument])
    if type(argument) is slice:
        return slice(*[each_size(function, part) for part in (argument.start, argument.stop, argument.step)])
    return function(from_torch(argument))


for_pytorch = functools.partial(each_size, to_torch)
