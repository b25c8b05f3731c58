"""What Python computes between two plans: a matrix product, a registered kernel, or an `ow.external` function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from opwright.dtypes import BOOL, DType
from opwright.ir.kinds.leaves import Constant, Placeholder
from opwright.ir.node import Node, Shape

if TYPE_CHECKING:
    from opwright.ir.batching import Batch


class External(Node):
    """`function(*arrays)`, which must return a new array. The passes that know the target make these.

    Nothing is fused across it: each operand is stored, and so rounded if its type is a half type.
    """

    __slots__ = ("function",)
    kind, is_stored = "external", True

    def __init__(self, function: Callable[..., Any], operands: Sequence[Node], shape: Shape, dtype: DType) -> None:
        Node.__init__(self, shape, dtype, tuple(operands))
        self.function = function

    @property
    def label(self) -> Hashable:
        return self.function

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return External(self.function, args, self.shape, self.dtype)

    def faults(self) -> Iterator[str]:
        if not callable(self.function):
            yield "it has no function to call"


class Tick(Constant):
    """A constant that a loop takes for a value of its own step, so that whatever reads it runs on every step."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__((), BOOL, False)

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Tick()


class ExternalCall(External):
    """A call of a user's function that is not traced. It has no value, and an `ExternalResult` stands for each result.

    The function may have effects, so two calls that the user has written never have equal functions. After its
    `operands` may come a `Tick`, which the function ignores.
    """

    __slots__ = ("likes", "operands")

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Node], operands: int, likes: Sequence[tuple[Shape, DType]]
    ) -> None:
        super().__init__(function, args, (), BOOL)
        self.operands, self.likes = operands, likes

    def results(self) -> list[Node]:
        return [ExternalResult(self, position) for position in range(len(self.likes))]

    def with_args(self, args: tuple[Node, ...]) -> ExternalCall:
        return ExternalCall(self.function, args, self.operands, self.likes)

    def simplified(self) -> Node:
        """No loop has taken its tick."""
        is_idle = any(isinstance(tick, Constant) for tick in self.args[self.operands :])
        return self.with_args(self.args[: self.operands]) if is_idle else self

    def batched(self, batch: Batch) -> Node:
        """The function knows nothing of batches, so a loop calls it for each example."""
        from opwright.ir.loops import build_loop  # which needs all the kinds

        examples = {x: Placeholder(x, "an example was used outside its loop") for x in self.args if batch.varies(x)}
        call = self.with_args(tuple([examples.get(x, x) for x in self.args]))
        scanned = [(example, batch.of(x)) for x, example in examples.items()]
        return _Stacks((), BOOL, tuple(build_loop(batch.size, [], scanned, call.results())[1]))


class _Stacks(Node):
    """Its arguments are the batched results of a call. It only passes them on, and is never part of a graph."""

    __slots__ = ()
    kind = "stacks"


class ExternalResult(External):
    """The result at `position` of an `ExternalCall`."""

    __slots__ = ("position",)

    def __init__(self, call: Node, position: int) -> None:
        assert isinstance(call, ExternalCall)
        super().__init__(operator.itemgetter(position), [call], *call.likes[position])
        self.position = position

    @property
    def label(self) -> Hashable:
        return self.position

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return ExternalResult(args[0], self.position)

    def differentiable_args(self) -> Sequence[Node]:
        return ()  # its derivative comes from the `Derived` node round it

    def batched(self, batch: Batch) -> Node:
        return batch.of(self.args[0]).args[self.position]
