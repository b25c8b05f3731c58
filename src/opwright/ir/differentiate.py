"""Forward and reverse differentiation, which apply each node's own rule in turn."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from opwright.ir import context, kinds, shapes
from opwright.ir.cotangents import Cotangent, Totals, like
from opwright.ir.node import Node, Tangents, walk


def stop_gradient(x: Node) -> Node:
    node = kinds.Derived(x, (), kinds.derived.Rule())
    node.number, node.formula = x.number, x.formula
    return node


def alias(x: Node) -> Node:
    """The same values as a node of their own, so that a derivative can be taken with respect to it alone."""
    node = kinds.Reshape(x, x.shape)
    node.number, node.formula = x.number, x.formula
    return node


def variable(x: Node) -> Node:
    """An alias that the trace knows to be differentiated, as a library's `requires_grad` would say."""
    node = alias(x)
    if x.number is not None and not x.formula:  # arithmetic on a constant would be left to Python
        node.formula = lambda operands: x.number
    context.current().variables.add(node)
    return node


def original(x: Node) -> Node:
    """The node that x is an alias of."""
    while type(x) in (kinds.Reshape, kinds.Derived) and shapes.are_equal(x.args[0].shape, x.shape):
        x = x.args[0]
    return x


def differentiable_args(node: Node) -> Sequence[Node]:
    return node.differentiable_args() if node.dtype.is_inexact else ()


def gradient_sources(node: Node) -> Sequence[Node]:
    return node.gradient_sources() if node.dtype.is_inexact else ()


def _between(inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[list[Node], set[Node]]:
    """The nodes by which `outputs` depend on `inputs`, in order; and as a set, together with `inputs`."""
    active, order = set(inputs), []
    for node in walk(outputs, differentiable_args, min((x.serial for x in inputs), default=0)):
        if node not in active and not active.isdisjoint(differentiable_args(node)):
            active.add(node)
            order.append(node)
    return order, active


def is_elementwise(y: Node, x: Node) -> bool:
    """Whether each element of y depends on that element of x and on no other."""
    order, active = _between([x], [y])
    return y in active and all(isinstance(node, kinds.Map) for node in order) and y.shape == x.shape


def sum_of(tangents: Tangents) -> Node | None:
    present = [t for t in tangents if t is not None]
    return functools.reduce(operator.add, present) if present else None


def push_forward(inputs: Sequence[Node], tangents: Sequence[Node], outputs: Sequence[Node]) -> Tangents:
    known = dict(zip(inputs, tangents, strict=True))
    for node in _between(inputs, outputs)[0]:
        given = [known.get(operand) for operand in node.differentiable_args()]
        tangent = node.tangent(given) if any(t is not None for t in given) else None
        if tangent is not None:
            known[node] = like(tangent, node)
    return [known.get(output) for output in outputs]


def pull(seeds: Sequence[tuple[Node, Cotangent]], inputs: Sequence[Node]) -> list[Cotangent | None]:
    """The cotangents of `inputs`, given those of some outputs."""
    order, active = _between(inputs, [node for node, _ in seeds])
    totals = Totals(active)
    for node, seed in seeds:
        totals.add(node, seed)
    for node in reversed(order):
        if ct := totals.pop(node, None):
            node.transpose(ct, totals)
    return [totals.get(x) for x in inputs]


def pull_back(outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """As `pull`, without masks, and with zeros for an input that no output depends on."""
    seeds = [(y, Cotangent(like(t, y))) for y, t in zip(outputs, cotangents, strict=True) if y.dtype.is_inexact]
    return [ct.value if ct else shapes.zeros_like(x) for x, ct in zip(inputs, pull(seeds, inputs), strict=True)]
