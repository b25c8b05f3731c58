"""The nodes of the array graph.

| op       | args                    | attr                                                          |
|----------|-------------------------|---------------------------------------------------------------|
| input    |                         | its position among the arguments, or another label            |
| constant |                         | the number in every element                                   |
| blank    |                         | (zeros that are never written, since a scatter covers them)   |
| iota     |                         |                                                               |
| map      | operands, broadcast     | an `Elementwise` record                                       |
| view     | source, indices         | a `Pick` for each axis of the source                          |
| reshape  | source                  |                                                               |
| reduce   | operands, of one shape  | (`Reducer`, axes); the reduced axes stay, with extent 1       |
| state    | a reduce                | which item of the reducer's state                             |
| scatter  | base, updates, indices  | (a `Pick` for each axis of the base, how to combine)          |
| compact  | mask                    | which axis's coordinates of its true elements; None for all   |
| external | operands                | the Python function that computes it from stored arrays       |
| derived  | result, operands        | the `Rule` that differentiates the result                     |

A node does not change, except that a gradient's own zeros become blank once its pieces cover them.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

from opwright.dtypes import DType

Shape: TypeAlias = tuple[int, ...]
Formula: TypeAlias = Callable[[Sequence[Any]], Any]  # gives a Python value from the operands of a call

# Ops enter themselves here, so that the graph can use them without importing them.
OPS: dict[str, Callable[..., Any]] = {}

EXAMPLE = "example"  # the label of an input that stands for any one example of a batch, and so has no values

_serials = itertools.count()
_serial = operator.attrgetter("serial")


class Pick(NamedTuple):
    """Where a view reads along one axis of its source: at `offset + step * position[axis]`."""

    offset: int = 0
    axis: int | None = None
    step: int = 1
    indirect: bool = False  # at the value of the next index array instead, where -1 is nowhere

    @classmethod
    def of_range(cls, taken: range, axis: int) -> Pick:
        return cls(taken.start, axis, taken.step if len(taken) > 1 else 1)

    def span(self, shape: Shape) -> tuple[int, int]:
        """The least and the greatest position that a view of `shape` reads, if it is direct."""
        last = self.offset + (0 if self.axis is None else self.step * (shape[self.axis] - 1))
        return min(self.offset, last), max(self.offset, last)


def _forward(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._operate(name, self, other)


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._operate(name, other, self)


class Operators:
    """Python's operators as ops. `==` is left alone, so that nodes can be dictionary keys."""

    __slots__ = ()

    def _operate(self, name: str, *operands: Any) -> Self:
        raise NotImplementedError

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _forward("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _forward("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _forward("matmul"), _reflected("matmul")
    __and__, __rand__ = _forward("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _forward("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _forward("bitwise_xor"), _reflected("bitwise_xor")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")

    def __neg__(self) -> Self:
        return self._operate("negative", self)

    def __pos__(self) -> Self:
        return self._operate("positive", self)

    def __abs__(self) -> Self:
        return self._operate("abs", self)

    def __invert__(self) -> Self:
        return self._operate("bitwise_invert", self)


class Node(Operators):
    """An array that has not been computed. A node of a half type holds float32 values."""

    __slots__ = ("args", "attr", "dtype", "formula", "ndim", "number", "op", "serial", "shape", "size")

    def __init__(self, op: str, shape: Shape, dtype: DType, args: tuple[Node, ...] = (), attr: Any = None) -> None:
        self.op = op
        self.shape, self.ndim, self.size = shape, len(shape), math.prod(shape)
        self.dtype = dtype
        self.args = args
        self.attr = attr
        self.serial = next(_serials)  # arguments are always older
        # Set if this stands for a Python number, which takes its type from arrays. It is a number of the same
        # kind that fits the same integer types.
        self.number: float | None = None
        self.formula: Formula | None = None  # how Python computes that number, unless it is a constant

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("a graph node has no truth value")

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Node(self.op, self.shape, self.dtype, args, self.attr)

    def _operate(self, name: str, *operands: Any) -> Any:
        return OPS[name](*operands)


def refuse_example(*_: Any) -> NoReturn:
    raise TypeError("vmap: a value of one example was used outside the mapped function; return it from there instead")


def walk(roots: Iterable[Node], args_of: Callable[[Node], Sequence[Node]] | None = None, since: int = 0) -> list[Node]:
    """The nodes under `roots` whose serial is at least `since`, in the order in which they were made."""
    seen = {root for root in roots if root.serial >= since}
    stack = list(seen)
    while stack:
        node = stack.pop()
        for arg in args_of(node) if args_of else node.args:
            if arg not in seen and arg.serial >= since:
                seen.add(arg)
                stack.append(arg)
    return sorted(seen, key=_serial)
