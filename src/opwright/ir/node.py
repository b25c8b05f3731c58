"""What all nodes of the array graph have in common. Their kinds are in `kinds/`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

from opwright.dtypes import DType
from opwright.ir import kinds, sizes

if TYPE_CHECKING:
    from opwright.ir.batching import Batch
    from opwright.ir.cotangents import Cotangent, Totals
    from opwright.ir.subgraph import Subgraph
    from opwright.maths.scalar import Value

Shape: TypeAlias = tuple[int, ...]
Formula: TypeAlias = Callable[[Sequence[Any]], Any]  # gives a Python value from the operands of a call
Tangents: TypeAlias = Sequence["Node | None"]  # None is zero
Point: TypeAlias = tuple[Any, ...]  # an index for each axis, which only an `Evaluator` looks into

# Ops enter themselves here, so that the graph can use them without importing them.
OPS: dict[str, Callable[..., Any]] = {}

_serials = itertools.count()
_serial = operator.attrgetter("serial")


class Allowance:
    """How many more nodes a trace may make; see `limits.py`."""

    __slots__ = ("left", "refuse")

    def __init__(self, left: int, refuse: Callable[[], None]) -> None:
        self.left, self.refuse = left, refuse


allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


class Pick(NamedTuple):
    """Where a view reads along one axis of its source: at `offset + step * position[axis]`."""

    offset: int = 0
    axis: int | None = None
    step: int = 1
    indirect: bool = False  # at the value of the next index array instead, where -1 is nowhere

    def span(self, shape: Shape) -> tuple[int, int]:
        """The least and the greatest position that a view of `shape` reads, if it is direct."""
        last = self.offset + (0 if self.axis is None else self.step * (shape[self.axis] - 1))
        return (self.offset, last) if self.step > 0 else (last, self.offset)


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


class Evaluator(Protocol):
    """What a lowering rule is given. It evaluates nodes at the points of one loop nest."""

    cost: int  # the instructions so far, to which a rule adds its own

    def value(self, node: Node, point: Point) -> Value: ...

    def item(self, node: Node, position: int, point: Point) -> Value:
        """One of the values of a node that has several."""

    def number(self, number: float, dtype: DType) -> Value: ...

    def position(self, point: Point) -> Value:
        """The only index of a point, as a value."""

    def picked(self, picks: Sequence[Pick], point: Point, indirect: Sequence[Any]) -> Point:
        """Where a view reads its source. Each indirect index is a value or a `window`."""

    def window(self, index: Node, extent: int, point: Point) -> Any:
        """An index into an axis of `extent`, as one start and even steps from there. None unless it is affine."""

    def along(self, point: Point, axes: Sequence[int], shape: Shape) -> Iterable[Point]:
        """The points of `shape` that differ from this one only along `axes`, in row-major order."""

    def reshaped(self, node: Node, source: Node, point: Point) -> Value:
        """The element of `source` that has the row-major position of a point of `node`."""


class Node(Operators):
    """An array that has not been computed. A node of a half type holds float32 values.

    A kind of node is a subclass, and the methods below are its rules. Using a rule that it lacks is an error.
    """

    __slots__ = ("args", "dtype", "formula", "ndim", "number", "serial", "shape", "size")

    kind: ClassVar[str]
    is_stored: ClassVar[bool] = False  # whether it is always in memory, and never computed where it is used

    def __init__(self, shape: Shape, dtype: DType, args: tuple[Node, ...] = ()) -> None:
        self.shape, self.dtype, self.args = shape, dtype, args
        self.ndim, self.size = len(shape), math.prod(self.shape)
        self.serial = next(_serials)  # arguments are always older
        # Set if this stands for a Python number, which takes its type from arrays. It is a number of the same
        # kind that fits the same integer types.
        self.number: float | None = None
        self.formula: Formula | None = None  # how Python computes that number, unless it is a constant
        if (allowed := allowance.get()) is not None:
            allowed.left -= 1
            if allowed.left < 0:
                allowed.refuse()

    def __repr__(self) -> str:
        return f"<{self.kind} {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("a graph node has no truth value")

    def _operate(self, name: str, *operands: Any) -> Any:
        return OPS[name](*operands)

    def _lacks(self, rule: str) -> Exception:
        return NotImplementedError(f"a node of the kind {type(self).__name__} has no rule for {rule}")

    # Structure

    @property
    def label(self) -> Hashable:
        """Its fields. Nodes of one kind, shape and type are equal if their labels and their arguments are."""
        return None

    def with_args(self, args: tuple[Node, ...]) -> Node:
        """A new node with the same fields, on arguments of the same shapes and types."""
        raise self._lacks("copying")

    def subgraphs(self) -> Sequence[Subgraph]:
        return ()

    def faults(self) -> Iterator[str]:
        """What the verifier reports: each way in which its fields, shape and type do not suit its arguments."""
        raise self._lacks("verifying")

    def computed_from(self) -> Sequence[Node]:
        """The arguments that its value depends on."""
        return self.args if self.size else ()

    def simplified(self) -> Node:
        """A node with the same bits, given that its arguments are simplified and that it is not empty."""
        return self

    # Transforms

    def differentiable_args(self) -> Sequence[Node]:
        """Those that `tangent` is given a tangent for, and that `transpose` may give a share to."""
        return self.args

    def gradient_sources(self) -> Sequence[Node]:
        """Those among them that a host's autograd should count as used."""
        return self.differentiable_args()

    def tangent(self, tangents: Tangents) -> Node | None:
        """Forward mode also visits nodes whose tangents nothing reads, so without a rule the error has to wait."""
        return kinds.Placeholder(self, str(self._lacks("differentiation")))

    def transpose(self, ct: Cotangent, totals: Totals) -> None:
        """Add each active argument's share of the node's cotangent to `totals`."""
        raise self._lacks("differentiation")

    def batched(self, batch: Batch) -> Node:
        """Its values for all examples, along a new first axis. Some argument differs between the examples."""
        raise self._lacks("batching")

    # Compilation

    def cost(self) -> int:
        """Roughly the instructions for one element, without those of its arguments."""
        return 0

    def spans(self, known: Mapping[Node, Iterable[sizes.Span]]) -> Iterable[sizes.Span]:
        """For each stored array that it is computed from, its own axes along which that is read."""
        if self.is_stored:
            return [sizes.large_axes(self.shape)]
        return [span for arg in self.args for span in known[arg]]

    def best_stored(self) -> Sequence[Node]:
        """If it has a nest of its own, what should be computed before that and not inside it."""
        return ()

    def lowered(self, at: Evaluator, point: Point) -> Sequence[Value]:
        """Its value at a point, or each of its values if it has several."""
        raise self._lacks("lowering")


def next_serial() -> int:
    """Every node that is made from now on has a greater one."""
    return next(_serials)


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
