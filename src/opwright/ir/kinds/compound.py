"""What the kinds with a subgraph and several results have in common."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from opwright.dtypes import BOOL, DType
from opwright.ir.cotangents import Cotangent, Totals
from opwright.ir.differentiate import gradient_sources
from opwright.ir.node import Node, Shape, Tangents

if TYPE_CHECKING:
    from opwright.ir.batching import Batch

Sources = Callable[[Node], Sequence[Node]]


class Compound(Node):
    """It has no value itself, and an `Item` stands for each of its results.

    A rule applies the subgraph to other nodes, and runs the transform on what that gives, for all results at once.
    """

    __slots__ = ("_batched", "_pushed", "_reached")
    is_stored = True
    is_in_kernel = False  # whether it is lowered to a nest; otherwise it is expanded, or is a step of the plan

    def __init__(self, args: tuple[Node, ...]) -> None:
        Node.__init__(self, (), BOOL, args)
        self._reached: dict[Sources, Sequence[int]] = {}
        # Each item asks for its own part, so the latest answers are kept.
        self._pushed: tuple[Tangents, Tangents] | None = None
        self._batched: tuple[Batch, Sequence[Node]] | None = None

    def result_types(self) -> Sequence[tuple[Shape, DType]]:
        raise NotImplementedError

    def items(self) -> list[Node]:
        return [Item(self, position, result) for position, result in enumerate(self.result_types())]

    def reach(self, sources: Sources) -> Sequence[int]:
        """For each result, a bit for each argument that it depends on by way of `sources`."""
        if sources not in self._reached:
            self._reached[sources] = self._reach(sources)
        return self._reached[sources]

    def reached(self, sources: Sources, position: int) -> list[Node]:
        bits = self.reach(sources)[position]
        return [arg for place, arg in enumerate(self.args) if bits >> place & 1]

    def _reach(self, sources: Sources) -> Sequence[int]:
        raise NotImplementedError

    def result_tangents(self, tangents: Tangents) -> Tangents:
        raise self._lacks("differentiation")

    def shares(self, seeds: Mapping[int, Cotangent], wanted: Sequence[int]) -> Sequence[Cotangent | None]:
        """The cotangents of the arguments at the `wanted` positions, given those of some results."""
        raise self._lacks("differentiation")

    def batched_results(self, batch: Batch) -> Sequence[Node]:
        raise self._lacks("batching")

    def batched(self, batch: Batch) -> Node:
        """It has no value to batch. That it varies makes its items do so."""
        return self


class Results(Node):
    """Takes the place of a node with several results, which are its arguments. It is never part of a graph."""

    __slots__ = ()
    kind = "results"

    def __init__(self, results: Sequence[Node]) -> None:
        Node.__init__(self, (), BOOL, tuple(results))


class Item(Node):
    """The result at `position` of a compound node."""

    __slots__ = ("compound", "position")
    kind, is_stored = "item", True

    def __init__(self, compound: Node, position: int, result: tuple[Shape, DType]) -> None:
        assert isinstance(compound, Compound)
        Node.__init__(self, *result, (compound,))
        self.compound, self.position = compound, position

    @property
    def label(self) -> Hashable:
        return self.position

    def with_args(self, args: tuple[Node, ...]) -> Node:
        if type(args[0]) is Results:
            return args[0].args[self.position]
        return Item(args[0], self.position, (self.shape, self.dtype))

    def faults(self) -> Iterator[str]:
        if self.compound.result_types()[self.position] != (self.shape, self.dtype):
            yield "it is not like the result that it stands for"

    def differentiable_args(self) -> Sequence[Node]:
        return self.compound.args

    def gradient_sources(self) -> Sequence[Node]:
        return self.compound.reached(gradient_sources, self.position)

    def tangent(self, tangents: Tangents) -> Node | None:
        compound, known = self.compound, self.compound._pushed
        if known is None or known[0] != list(tangents):
            known = compound._pushed = list(tangents), compound.result_tangents(tangents)
        return known[1][self.position]

    def transpose(self, ct: Cotangent, totals: Totals) -> None:
        """The last item takes the cotangents of the others along, so that the subgraph is differentiated once."""
        compound, seeds = self.compound, {self.position: ct}
        for item in [node for node in totals if isinstance(node, Item) and node.compound is compound]:
            if item.position not in seeds:
                seeds[item.position] = totals.pop(item)
        wanted = [position for position, arg in enumerate(compound.args) if arg in totals.active]
        for position, share in zip(wanted, compound.shares(seeds, wanted), strict=True):
            if share:
                totals.add(compound.args[position], share)

    def batched(self, batch: Batch) -> Node:
        compound, known = self.compound, self.compound._batched
        if known is None or known[0] is not batch:
            known = compound._batched = batch, compound.batched_results(batch)
        return known[1][self.position]


def value_sources(node: Node) -> Sequence[Node]:
    """As `computed_from`, but an item leads straight to those arguments that its own result needs."""
    return node.compound.reached(value_sources, node.position) if type(node) is Item else node.computed_from()
