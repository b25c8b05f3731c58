"""Turns the graph of one example into the graph of a batch, whose examples lie along a new first axis."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opwright.ir import context, differentiate, shapes
from opwright.ir.context import Check
from opwright.ir.cotangents import Cotangent, gathered
from opwright.ir.differentiate import Rule, Tangents, derived
from opwright.ir.external import external
from opwright.ir.node import EXAMPLE, Node, Pick, refuse_example, walk


def _is_registered(node: Node) -> bool:
    """Whether a registered kernel gives its value. Its operand is then the same value by the op's own definition."""
    return node.op == "derived" and node.args[0].op == "external" and node.args[0].attr is not operator.matmul


def _sources(node: Node) -> Sequence[Node]:
    return node.args[1:] if _is_registered(node) else node.args


def _shifted(picks: Sequence[Pick]) -> list[Pick]:
    return [pick if pick.axis is None else pick._replace(axis=pick.axis + 1) for pick in picks]


class Batch:
    def __init__(self, size: int) -> None:
        self.size = size
        self._batched: dict[Node, Node] = {}  # for each node that differs between examples
        self._shared: set[Node] = set()  # the others, as far as they have been looked at

    def example(self, batched: Node) -> Node:
        """A node that stands for each of the examples along the first axis."""
        values = Node("input", batched.shape[1:], batched.dtype, (), EXAMPLE)
        node = derived(values, [batched], Rule(refuse_example, refuse_example))  # so that it is seen to have a gradient
        self._batched[node] = batched
        return node

    def varies(self, node: Node) -> bool:
        """Whether it differs between examples. Its node for the batch is made along the way."""
        for each in walk([node], lambda n: () if n in self._batched or n in self._shared else _sources(n)):
            if each in self._batched or each in self._shared:
                continue
            if any(arg in self._batched for arg in _sources(each)):
                self._batched[each] = _RULES[each.op](self, each)
            else:
                self._shared.add(each)
        return node in self._batched

    def of(self, node: Node) -> Node:
        """Its values for every example."""
        if self.varies(node):
            return self._batched[node]
        if node.op == "blank":
            return Node("blank", (self.size, *node.shape), node.dtype)
        return shapes.broadcast_to(node, (self.size, *node.shape))

    def aligned(self, node: Node, rank: int) -> Node:
        """A node that broadcasts against a batch of examples of this rank."""
        if not self.varies(node):
            return node
        return shapes.reshape(self._batched[node], (self.size, *[1] * (rank - node.ndim), *node.shape))

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Around the tracing of one example, whose checks then apply to all."""
        checks = context.current().checks
        first = len(checks)
        yield
        for position, (bad, values, error) in enumerate(checks[first:], first):
            if self.varies(bad):
                checks[position] = Check(self.of(bad), self.aligned(values, bad.ndim), functools.partial(_at, error))

    def _map(self, node: Node) -> Node:
        return self._like(node, [self.aligned(arg, node.ndim) for arg in node.args], node.attr)

    def _view(self, node: Node) -> Node:
        source, *indices = node.args
        picks = [Pick(0, 0), *_shifted(node.attr)] if self.varies(source) else _shifted(node.attr)
        args = [self.aligned(source, source.ndim), *[self.aligned(index, node.ndim) for index in indices]]
        return self._like(node, args, tuple(picks))

    def _reshape(self, node: Node) -> Node:
        return shapes.reshape(self.of(node.args[0]), (self.size, *node.shape))

    def _reduce(self, node: Node) -> Node:
        reducer, axes = node.attr
        return self._like(node, list(map(self.of, node.args)), (reducer, tuple([axis + 1 for axis in axes])))

    def _state(self, node: Node) -> Node:
        return self._like(node, [self.of(node.args[0])], node.attr)

    def _scatter(self, node: Node) -> Node:
        (base, updates, *indices), (picks, combine) = node.args, node.attr
        args = [self.of(base), self.of(updates), *[self.aligned(index, updates.ndim) for index in indices]]
        return self._like(node, args, ((Pick(0, 0), *_shifted(picks)), combine))

    def _product(self, node: Node) -> Node:
        """With one matrix for all examples, the batch is only more rows."""
        (a, b), shape = node.args, (self.size, *node.shape)
        if b.ndim == 2 and not self.varies(b):
            rows = shapes.reshape(self.of(a), (self.size * a.shape[0], a.shape[1]))
            return shapes.reshape(external(node.attr, [rows, b], (rows.shape[0], b.shape[1]), node.dtype), shape)
        operands = [self.of(x) if self.varies(x) else shapes.reshape(x, (1, *x.shape)) for x in node.args]
        return external(node.attr, operands, shape, node.dtype)

    def _like(self, node: Node, args: Sequence[Node], attr: Any) -> Node:
        return Node(node.op, (self.size, *node.shape), node.dtype, tuple(args), attr)

    def _derived(self, node: Node) -> Node:
        if _is_registered(node):  # the kernel knows nothing of batches
            return self.of(node.args[1])
        # An op's results take their cotangents together, so they must be made one after the other here too.
        results = node.attr.together[0] if node.attr.together else [node]
        args = [(self.of(y.args[0]), [self.aligned(x, x.ndim) for x in y.args[1:]]) for y in results]
        made: list[Node] = []
        for result, (value, operands) in zip(results, args, strict=True):
            made.append(self._batched.setdefault(result, derived(value, operands, self._rule(result, made))))
        return self._batched[node]

    def _rule(self, node: Node, results: Sequence[Node]) -> Rule:
        """The node's rule is applied to the tangents of one example, and what it gives is batched in turn."""
        rule, operands = node.attr, node.args[1:]

        def jvp(_: Node, tangents: Tangents) -> Node | None:
            pairs = zip(tangents, operands, strict=True)
            with self.checking():
                given = [self.example(t) if t is not None and self.varies(x) else t for t, x in pairs]
                tangent = differentiate.tangent_of(node, given)
            return None if tangent is None else self.of(shapes.broadcast_to(tangent, node.shape))

        def shares(vjp: Callable[[Tangents], Tangents], cotangents: Tangents) -> Tangents:
            with self.checking():
                found = vjp([None if ct is None else self.example(ct) for ct in cotangents])
            return [None if s is None else self._share(s, x) for s, x in zip(found, operands, strict=True)]

        def vjp(_: Node, cotangent: Node) -> Tangents:
            return shares(lambda given: rule.vjp(node, given[0]), [cotangent])

        def masked_vjp(ct: Cotangent) -> list[Cotangent]:
            assert ct.mask is not None
            given = Cotangent(self.example(ct.value), self.example(shapes.broadcast_to(ct.mask, ct.value.shape)))
            pairs = zip(rule.masked_vjp(given), operands, strict=True)
            return [Cotangent(self._share(value, x), self._share(mask, x)) for (value, mask), x in pairs]

        together = (results, functools.partial(shares, rule.together[1])) if rule.together else None
        return Rule(rule.jvp and jvp, rule.vjp and vjp, rule.only_moves, rule.masked_vjp and masked_vjp, together)

    def _share(self, share: Node, operand: Node) -> Node:
        """An operand that all examples have in common gets the total of their shares."""
        each = self.of(shapes.broadcast_to(share, operand.shape))
        return each if self.varies(operand) else shapes.reshape(gathered(each, [0]), operand.shape)


def _at(error: Callable[[tuple[int, ...], Any], Exception], position: tuple[int, ...], value: Any) -> Exception:
    found = error(position[1:], value)
    return type(found)(f"{found}, in example {position[0]}")


_RULES: dict[str, Callable[[Batch, Node], Node]] = {
    "map": Batch._map,
    "view": Batch._view,
    "reshape": Batch._reshape,
    "reduce": Batch._reduce,
    "state": Batch._state,
    "scatter": Batch._scatter,
    "external": Batch._product,
    "derived": Batch._derived,
}
