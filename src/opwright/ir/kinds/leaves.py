"""The nodes that have no arguments."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from opwright.dtypes import DType
from opwright.ir.node import Evaluator, Node, Point, Shape
from opwright.ir.sizes import Span, large_axes
from opwright.maths.scalar import Value
from opwright.symbolic.tables import spelled


class Input(Node):
    """The operand at a position of the call."""

    __slots__ = ("position",)
    kind, is_stored = "input", True

    def __init__(self, shape: Shape, dtype: DType, position: int) -> None:
        Node.__init__(self, shape, dtype)
        self.position = position

    @property
    def label(self) -> Hashable:
        return self.position

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Input(self.shape, self.dtype, self.position)

    def faults(self) -> Iterator[str]:
        yield from ()


class Placeholder(Node):
    """An array that has no values, such as a subgraph's input. Another node must take its place before it is computed.

    `refusal` is the text of the error if none does.
    """

    __slots__ = ("refusal",)
    kind, is_stored = "placeholder", True

    def __init__(self, like: Node, refusal: str, shape: Shape | None = None) -> None:
        Node.__init__(self, like.shape if shape is None else shape, like.dtype)
        self.refusal = refusal

    @property
    def label(self) -> Hashable:
        return self.serial  # no two stand for the same array

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Placeholder(self, self.refusal)

    def faults(self) -> Iterator[str]:
        yield from ()


class Constant(Node):
    """One number in every element.

    Zeros are blank if scatters cover them, and are then never written. A gradient's own zeros become so once its pieces
    cover them, which is the only change that any node undergoes.
    """

    __slots__ = ("is_blank", "value")
    kind = "constant"

    def __init__(self, shape: Shape, dtype: DType, value: float, is_blank: bool = False) -> None:
        Node.__init__(self, shape, dtype)
        self.value, self.is_blank = value, is_blank

    @property
    def label(self) -> Hashable:
        return "blank" if self.is_blank else spelled(self.value)

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Constant(self.shape, self.dtype, self.value, self.is_blank)

    def faults(self) -> Iterator[str]:
        if self.is_blank and self.value != 0:
            yield "only zeros can be blank"

    def lowered(self, at: Evaluator, point: Point) -> Sequence[Value]:
        return [at.number(self.value, self.dtype.working)]


class Iota(Node):
    """0, 1, 2 and so on."""

    __slots__ = ()
    kind = "iota"

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Iota(self.shape, self.dtype)

    def faults(self) -> Iterator[str]:
        if self.ndim != 1 or not self.dtype.is_integer:
            yield "it must be one row of integers"

    def spans(self, known: Mapping[Node, Iterable[Span]]) -> Iterable[Span]:
        return [large_axes(self.shape)]

    def lowered(self, at: Evaluator, point: Point) -> Sequence[Value]:
        return [at.position(point).to(self.dtype)]
