"""One of two subgraphs, chosen at run time. The other is not computed."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence

from opwright.dtypes import BOOL, DType
from opwright.ir import shapes
from opwright.ir.batching import Batch
from opwright.ir.cotangents import Cotangent, like, mask_as
from opwright.ir.differentiate import alias, pull, push_forward, stop_gradient
from opwright.ir.kinds import Input, Placeholder
from opwright.ir.kinds.compound import Compound, Sources, value_sources
from opwright.ir.kinds.external import example_by_example, has_effects
from opwright.ir.node import OPS, Node, Shape, Tangents, next_serial, walk
from opwright.ir.subgraph import Subgraph, with_inputs


def either(predicate: Node, if_true: Sequence[Node], if_false: Sequence[Node], since: int) -> list[Node]:
    """The results of one side. Whatever they were computed from since that serial belongs to their side."""
    results = [*if_true, *if_false]
    inside = [node for node in walk(results, since=since) if not isinstance(node, Input | Placeholder)]
    read = dict.fromkeys([*[arg for node in inside for arg in node.args], *results])
    own = set(inside)
    args = [node for node in read if node not in own]
    return Cond((predicate, *args), with_inputs(args, if_true), with_inputs(args, if_false)).items()


class Cond(Compound):
    """The first argument is a truth of rank 0, and both sides take all the others."""

    __slots__ = ("sides",)
    kind = "cond"

    def __init__(self, args: tuple[Node, ...], if_true: Subgraph, if_false: Subgraph) -> None:
        Compound.__init__(self, args)
        self.sides = if_true, if_false

    @property
    def predicate(self) -> Node:
        return self.args[0]

    @property
    def label(self) -> Hashable:
        return self.sides

    def subgraphs(self) -> Sequence[Subgraph]:
        return self.sides

    def result_types(self) -> Sequence[tuple[Shape, DType]]:
        return [(y.shape, y.dtype) for y in self.sides[0].outputs]

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Cond(args, *self.sides)

    def faults(self) -> Iterator[str]:
        if self.predicate.shape or self.predicate.dtype is not BOOL:
            yield "its predicate must be one truth"
        for side in self.sides:
            if [(x.shape, x.dtype) for x in self.args[1:]] != [(x.shape, x.dtype) for x in side.inputs]:
                yield "its arguments are not like a side's inputs"
            if [(y.shape, y.dtype) for y in side.outputs] != self.result_types():
                yield "its sides give unlike results"

    def _reach(self, sources: Sources) -> Sequence[int]:
        pairs = zip(*[side.reach(sources) for side in self.sides], strict=True)
        return [(first | second) << 1 | (sources is value_sources) for first, second in pairs]

    def result_tangents(self, tangents: Tangents) -> Tangents:
        aliases = list(map(alias, self.args))
        given, since = {x: t for x, t in zip(aliases, tangents, strict=True) if t is not None}, next_serial()
        found = [push_forward(list(given), list(given.values()), side.copied(aliases[1:])) for side in self.sides]
        moving = {i: y for i, y in enumerate(self.sides[0].outputs) if any(side[i] is not None for side in found)}
        first, second = (
            [shapes.zeros_like(y) if (t := side[i]) is None else t for i, y in moving.items()] for side in found
        )
        results = dict(zip(moving, either(self.predicate, first, second, since), strict=True))
        return [results.get(position) for position in range(len(found[0]))]

    def shares(self, seeds: Mapping[int, Cotangent], wanted: Sequence[int]) -> Sequence[Cotangent | None]:
        """A share has a mask if either side's has one, or is missing."""
        aliases, since = list(map(alias, self.args)), next_serial()
        operands = [aliases[position] for position in wanted]
        found = []
        for side in self.sides:
            results = side.copied(aliases[1:])
            found.append(pull([(results[position], ct) for position, ct in seeds.items()], operands))
        columns: list[list[Node]] = []
        places: list[tuple[int, bool] | None] = []
        for x, pair in zip(operands, zip(*found, strict=True), strict=True):
            is_masked = any(not ct or ct.mask is not None for ct in pair)
            places.append((len(columns), is_masked) if any(pair) else None)
            if any(pair):
                columns.append([ct.value if ct else shapes.zeros_like(x) for ct in pair])
            if any(pair) and is_masked:
                shape = shapes.broadcast_shapes(
                    "cond", [(), *[ct.mask.shape for ct in pair if ct and ct.mask is not None]]
                )
                columns.append([mask_as(ct, shape) for ct in pair])
        made = either(self.predicate, [pair[0] for pair in columns], [pair[1] for pair in columns], since)
        return [place and Cotangent(made[place[0]], made[place[0] + 1] if place[1] else None) for place in places]

    def batched_results(self, batch: Batch) -> Sequence[Node]:
        predicate, *operands = self.args
        if not batch.varies(predicate):
            for x in operands:
                batch.varies(x)  # their batches are made now, outside both sides
            since = next_serial()
            first, second = ([*map(batch.of, side.copied(operands))] for side in self.sides)
            return either(predicate, first, second, since)
        if has_effects(self):  # an example may run only its own side
            return example_by_example(self, batch)

        def only_if(condition: Node, x: Node) -> Node:
            """Whatever the side's own derivative is, an example that does not take it gets exactly 0."""
            return like(OPS["where"](condition, x, stop_gradient(x)), x) if x.dtype.is_inexact else x

        conditions = predicate, ~predicate
        pairs = zip(self.sides, conditions, strict=True)
        first, second = (side.copied([only_if(condition, x) for x in operands]) for side, condition in pairs)
        return [batch.of(like(OPS["where"](predicate, a, b), a)) for a, b in zip(first, second, strict=True)]
