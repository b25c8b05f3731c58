"""The node for a call of one of an array library's own routines, such as a factorisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from opwright.interop.routines import Like, Routine
from opwright.ir import shapes
from opwright.ir.external import RegisteredKernel
from opwright.ir.kinds.compound import Results
from opwright.ir.kinds.external import ExternalCall
from opwright.ir.node import Node
from opwright.symbolic.size import example

if TYPE_CHECKING:
    from opwright.ir.batching import Batch

# These treat each column of their second operand by itself.
_SOLVERS = ("solve", "solve_triangular", "lstsq")


class HostCall(ExternalCall):
    """It has no effects, so equal calls are merged. Unlike a user's function, its routine takes a whole batch."""

    __slots__ = ("routine",)

    def __init__(self, routine: Routine, operands: Sequence[Node], likes: Sequence[Like]) -> None:
        kernel = RegisteredKernel(f"{routine.library}'s {routine.name}", routine, False)
        super().__init__(kernel, operands, len(operands), likes, has_effects=False)
        self.routine = routine

    @classmethod
    def of(
        cls, library: str, name: str, operands: Sequence[Node], likes: Sequence[Like], options: dict[str, Any]
    ) -> list[Node]:
        examples = tuple([(tuple(map(example, shape)), dtype) for shape, dtype in likes])
        return cls(Routine(library, name, tuple(options.items()), examples), operands, likes).results()

    @property
    def is_checked(self) -> bool:
        return False

    def with_args(self, args: tuple[Node, ...]) -> HostCall:
        return type(self)(self.routine, args, self.likes)

    def batched(self, batch: Batch) -> Node:
        library, name, options = self.routine.library, self.routine.name, dict(self.routine.options)
        if name in _SOLVERS and not batch.varies(a := self.args[0]):

            def solved(b: Node) -> Node:
                like = (*a.shape[:-2], a.shape[-1], b.shape[-1]), b.dtype
                return self.of(library, name, [a, b], [like], options)[0]

            return Results([side_by_side(solved, batch.of(self.args[1]), 1)])
        likes = [((batch.size, *shape), dtype) for shape, dtype in self.likes]
        return Results(self.of(library, name, list(map(batch.of, self.args)), likes, options))


def call(library: str, name: str, operands: Sequence[Node], likes: Sequence[Like], **options: Any) -> list[Node]:
    """The results, which have no derivative yet. Those without elements never reach the routine."""
    return HostCall.of(library, name, operands, likes, options)


def side_by_side(solved: Callable[[Node], Node], b: Node, leading: int) -> Node:
    """Solves for the matrices along the first axes of b as for further columns, so one factorisation serves all."""
    order = [*range(leading, b.ndim - 1), *range(leading), b.ndim - 1]
    moved = shapes.transpose(b, order)
    kept, columns = moved.shape[: b.ndim - 1 - leading], moved.shape[b.ndim - 1 - leading :]
    x = solved(shapes.reshape(moved, (*kept, math.prod(columns))))
    return shapes.transpose(shapes.reshape(x, (*x.shape[:-1], *columns)), [order.index(i) for i in range(b.ndim)])
