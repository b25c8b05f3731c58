"""What Python computes between two plans: a matrix product, a registered kernel, or an `ow.external` function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from opwright.dtypes import BOOL, DType
from opwright.ir.kinds.compound import Compound, Results
from opwright.ir.kinds.leaves import Constant, Placeholder
from opwright.ir.node import Node, Shape, walk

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

    @property
    def is_checked(self) -> bool:
        """Whether its function is a user's, so that each call must check what that returns."""
        return self.function is not operator.matmul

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

    Two calls that the user has written never have equal functions. One that `has_effects` must run exactly as often as
    the program says. After its `operands` may come a `Tick`, which the function ignores.
    """

    __slots__ = ("has_effects", "likes", "operands")

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Node],
        operands: int,
        likes: Sequence[tuple[Shape, DType]],
        has_effects: bool,
    ) -> None:
        super().__init__(function, args, (), BOOL)
        self.operands, self.likes, self.has_effects = operands, likes, has_effects

    def results(self) -> list[Node]:
        return [ExternalResult(self, position) for position in range(len(self.likes))]

    def with_args(self, args: tuple[Node, ...]) -> ExternalCall:
        return ExternalCall(self.function, args, self.operands, self.likes, self.has_effects)

    def simplified(self) -> Node:
        """No loop has taken its tick."""
        is_idle = any(isinstance(tick, Constant) for tick in self.args[self.operands :])
        return self.with_args(self.args[: self.operands]) if is_idle else self

    def batched(self, batch: Batch) -> Node:
        """The function knows nothing of batches, so a loop calls it for each example."""
        return Results(example_by_example(self, batch))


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

    @property
    def is_checked(self) -> bool:
        return cast(External, self.args[0]).is_checked

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return args[0].args[self.position] if type(args[0]) is Results else ExternalResult(args[0], self.position)

    def differentiable_args(self) -> Sequence[Node]:
        return ()  # its derivative comes from the `Derived` node round it

    def batched(self, batch: Batch) -> Node:
        return self.with_args((batch.of(self.args[0]),))


def example_by_example(node: ExternalCall | Compound, batch: Batch) -> list[Node]:
    """Its batched results, from a loop over the examples."""
    from opwright.ir.kinds.loop import Course, Step  # which needs all the kinds

    examples = {x: Placeholder(x, "an example was used outside its loop") for x in node.args if batch.varies(x)}
    one = node.with_args(tuple([examples.get(x, x) for x in node.args]))
    results = one.results() if isinstance(one, ExternalCall) else cast(Compound, one).items()
    return Course(batch.size).run(Step([], [(example, batch.of(x)) for x, example in examples.items()], results))


def calls_in(nodes: Iterable[Node]) -> Iterator[ExternalCall]:
    """Among these nodes, and inside their loops and branches."""
    for node in nodes:
        if isinstance(node, ExternalCall):
            yield node
        elif isinstance(node, Compound):
            for body in node.subgraphs():
                yield from calls_in(walk(body.outputs))


def has_effects(*nodes: Node) -> bool:
    return any(call.has_effects for call in calls_in(nodes))
