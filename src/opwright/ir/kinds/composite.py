"""A whole op as one node that holds its definition, so that a pass can put a registered kernel in its place."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from opwright.dtypes import DType
from opwright.ir.cotangents import Cotangent
from opwright.ir.differentiate import alias, gradient_sources, pull, push_forward
from opwright.ir.kinds.compound import Compound, Sources
from opwright.ir.node import Node, Shape, Tangents

if TYPE_CHECKING:
    from opwright.ir.batching import Batch
    from opwright.ir.external import RegisteredKernel
    from opwright.ir.subgraph import Subgraph


class Offer(NamedTuple):
    """The registered kernels of an op, each of which takes the first `operands` arguments of its node."""

    kernels: tuple[tuple[str, RegisteredKernel], ...]  # with the backend of each, the preferred ones first
    operands: int


class Composite(Compound):
    """`body`, applied to the arguments."""

    __slots__ = ("body", "offer")
    kind = "composite"

    def __init__(self, args: tuple[Node, ...], body: Subgraph, offer: Offer) -> None:
        Compound.__init__(self, args)
        self.body, self.offer = body, offer

    @property
    def label(self) -> Hashable:
        return self.body, self.offer

    def subgraphs(self) -> Sequence[Subgraph]:
        return [self.body]

    def result_types(self) -> Sequence[tuple[Shape, DType]]:
        return [(y.shape, y.dtype) for y in self.body.outputs]

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Composite(args, self.body, self.offer)

    def faults(self) -> Iterator[str]:
        if [(x.shape, x.dtype) for x in self.args] != [(x.shape, x.dtype) for x in self.body.inputs]:
            yield "its arguments are not like its body's inputs"

    def _reach(self, sources: Sources) -> Sequence[int]:
        """A registered kernel may read any operand."""
        everything = [(1 << len(self.args)) - 1] * len(self.body.outputs)
        return self.body.reach(sources) if sources is gradient_sources else everything

    def _opened(self) -> tuple[list[Node], list[Node]]:
        """An alias of each argument, which keeps their derivatives apart, and the results as functions of those."""
        aliases = list(map(alias, self.args))
        return aliases, self.body.applied(aliases)

    def result_tangents(self, tangents: Tangents) -> Tangents:
        aliases, results = self._opened()
        given = {x: t for x, t in zip(aliases, tangents, strict=True) if t is not None}
        return push_forward(list(given), list(given.values()), results)

    def shares(self, seeds: Mapping[int, Cotangent], wanted: Sequence[int]) -> Sequence[Cotangent | None]:
        aliases, results = self._opened()
        return pull([(results[position], ct) for position, ct in seeds.items()], [aliases[i] for i in wanted])

    def batched_results(self, batch: Batch) -> Sequence[Node]:
        """A registered kernel knows nothing of batches, so the body takes its place."""
        return list(map(batch.of, self.body.applied(self.args)))
