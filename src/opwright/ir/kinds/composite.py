"""A whole op as one node that holds its definition, so that a pass can put a registered kernel in its place.

It is the pattern for any kind with a subgraph and several results. The node itself has no value, and an `Item` stands
for each result. A rule applies the subgraph to other nodes, and runs the transform on what that gives.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from opwright.dtypes import BOOL
from opwright.ir.cotangents import Cotangent, Totals
from opwright.ir.differentiate import alias, gradient_sources, pull, push_forward
from opwright.ir.node import Node, Tangents, walk

if TYPE_CHECKING:
    from opwright.ir.batching import Batch
    from opwright.ir.external import RegisteredKernel
    from opwright.ir.subgraph import Subgraph


class Offer(NamedTuple):
    """The registered kernels of an op, each of which takes the first `operands` arguments of its node."""

    kernels: tuple[tuple[str, RegisteredKernel], ...]  # with the backend of each, the preferred ones first
    operands: int


class Composite(Node):
    """`body`, applied to the arguments."""

    __slots__ = ("body", "offer")
    kind, is_stored = "composite", True

    def __init__(self, args: tuple[Node, ...], body: Subgraph, offer: Offer) -> None:
        Node.__init__(self, (), BOOL, args)
        self.body, self.offer = body, offer

    @property
    def label(self) -> Hashable:
        return self.body, self.offer

    def subgraphs(self) -> Sequence[Subgraph]:
        return [self.body]

    def items(self) -> list[Node]:
        return [Item(self, position) for position in range(len(self.body.outputs))]

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Composite(args, self.body, self.offer)

    def faults(self) -> Iterator[str]:
        if [(x.shape, x.dtype) for x in self.args] != [(x.shape, x.dtype) for x in self.body.inputs]:
            yield "its arguments are not like its body's inputs"

    def opened(self) -> tuple[list[Node], list[Node]]:
        """An alias of each argument, which keeps their derivatives apart, and the results as functions of those."""
        aliases = list(map(alias, self.args))
        return aliases, self.body.applied(aliases)

    def batched(self, batch: Batch) -> Node:
        """It has no value to batch. That it varies makes its items do so."""
        return self


class Item(Node):
    """The result at `position` of a composite."""

    __slots__ = ("composite", "position")
    kind, is_stored = "item", True

    def __init__(self, composite: Node, position: int) -> None:
        assert isinstance(composite, Composite)
        like = composite.body.outputs[position]
        Node.__init__(self, like.shape, like.dtype, (composite,))
        self.composite, self.position = composite, position

    @property
    def definition(self) -> Node:
        """The node of the body that it stands for."""
        return self.composite.body.outputs[self.position]

    @property
    def label(self) -> Hashable:
        return self.position

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Item(args[0], self.position)

    def faults(self) -> Iterator[str]:
        yield from ()

    def differentiable_args(self) -> Sequence[Node]:
        return self.composite.args

    def gradient_sources(self) -> Sequence[Node]:
        reached = set(walk([self.definition], gradient_sources))
        return [arg for arg, x in zip(self.composite.args, self.composite.body.inputs, strict=True) if x in reached]

    def tangent(self, tangents: Tangents) -> Node | None:
        aliases, results = self.composite.opened()
        given = {x: t for x, t in zip(aliases, tangents, strict=True) if t is not None}
        return push_forward(list(given), list(given.values()), [results[self.position]])[0]

    def transpose(self, ct: Cotangent, totals: Totals) -> None:
        """The last item takes the cotangents of the others along, so that the body is differentiated once."""
        others = [node for node in totals if isinstance(node, Item) and node.composite is self.composite]
        aliases, results = self.composite.opened()
        seeds = [(results[self.position], ct), *[(results[item.position], totals.pop(item)) for item in others]]
        wanted = {x: arg for x, arg in zip(aliases, self.composite.args, strict=True) if arg in totals.active}
        for arg, share in zip(wanted.values(), pull(seeds, list(wanted)), strict=True):
            if share:
                totals.add(arg, share)

    def batched(self, batch: Batch) -> Node:
        """A registered kernel knows nothing of batches, so the body takes its place."""
        return batch.of(self.composite.body.applied(self.composite.args)[self.position])
