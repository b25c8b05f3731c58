"""The record of a cumulative op: how the elements of a short run combine, and what is carried from run to run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opwright.dtypes import DType
from opwright.ir import kinds, shapes
from opwright.ir.node import Node
from opwright.ir.reducer import Monoid, State
from opwright.maths.scalar import Value


def _as_given(*values: Value) -> State:
    return values


class Carrying(NamedTuple):
    """How the runs so far are held. A carry may be more exact than a state, or have a wider range."""

    start: Callable[[State], State]  # It is given the monoid's identity.
    advanced: Callable[[State, State], State]  # It is given a carry and the state of the whole next run.
    applied: Callable[[State, State], State]  # It gives the state of a carry's elements and then those of a state.
    entered: Callable[[State, State], State] | None = None  # This takes the place of `advanced` for a whole block.


class Guess(NamedTuple):
    """A quicker monoid for short rows, from the operand to the result. Unless it is in doubt, the bits are the same."""

    monoid: Monoid
    is_in_doubt: Callable[[Value, Value, int], Value]  # It is given an element, its result, and the lanes.


@dataclass(frozen=True, eq=False, repr=False)
class Accumulator:
    """A row is cut into blocks, and those into runs, at places that depend on its length alone.

    Within a run, the state of a prefix is always that of a shorter prefix combined with that of the rest. So if
    combining never lowers a state, no result is below the one before it, even after rounding.
    """

    name: str
    monoid: Monoid
    cost: int = 1  # This is roughly the instructions of one combination.
    term: Callable[..., State] = _as_given  # It makes the state of one element from the operands.
    results: Callable[..., State] = _as_given  # It makes what is written from the items of a state.
    own_carrying: Carrying | None = None
    guess: Guess | None = None

    def __repr__(self) -> str:
        return self.name

    def __call__(self, axis: int, reverse: bool, *operands: Node) -> list[Node]:
        """The results for each prefix along an axis, or with `reverse` for each suffix. No operand is empty."""
        shape = shapes.broadcast_shapes(self.name, [operand.shape for operand in operands])
        return kinds.Cumulate(tuple([shapes.broadcast_to(x, shape) for x in operands]), axis, self, reverse).state()

    @property
    def carrying(self) -> Carrying:
        return self.own_carrying or Carrying(lambda identity: identity, self.monoid.combine, self.monoid.combine)

    def start(self, state: State) -> State:
        """The carry before the first element, for states like this one."""
        return self.carrying.start(self.monoid.start(state))

    def entered(self, carry: State, total: State) -> State:
        """The carry with which the next block begins."""
        return (self.carrying.entered or self.carrying.advanced)(carry, total)

    def total(self, carry: State, like: State) -> State:
        """A carry as a state."""
        return self.carrying.applied(carry, self.monoid.start(like))

    def joined(self, first: State, second: State) -> State:
        """As the monoid's `combine`, but for states of any number of elements."""
        return self.carrying.applied(self.entered(self.start(first), first), second)

    @functools.cache  # noqa: B019  # Accumulators live as long as the program.
    def state_types(self, operands: tuple[DType, ...]) -> list[DType]:
        return [item.dtype for item in self.term(*[Value("operand", dtype) for dtype in operands])]

    def result_types(self, operands: Sequence[DType]) -> list[DType]:
        state = [Value("operand", dtype) for dtype in self.state_types(tuple(operands))]
        return [result.dtype for result in self.results(*state)]
