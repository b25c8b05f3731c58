"""Forward and reverse differentiation. Each rule is written for one direction and transposed for the other."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from opwright.ir import context, shapes
from opwright.ir.cotangents import Cotangent, Totals, moved, unbroadcast
from opwright.ir.elementwise import Elementwise, cast
from opwright.ir.node import OPS, Node, walk
from opwright.ir.view_gradients import through_view

Tangents: TypeAlias = Sequence["Node | None"]  # None is zero


@dataclass(frozen=True)
class Rule:
    """The derivative of a composite op, used in place of the derivative of its body."""

    jvp: Callable[[Node, Tangents], Node | None] | None = None  # (result, the operands' tangents)
    vjp: Callable[[Node, Node], Tangents] | None = None  # (result, its cotangent)
    only_moves: bool = False  # whether `vjp` only copies elements, and so can carry a mask too
    masked_vjp: Callable[[Cotangent], Sequence[Cotangent]] | None = None  # for a cotangent that has a mask
    # For an op with several results, made one after the other: all of them, and `vjp` for all their cotangents at once
    together: tuple[Sequence[Node], Callable[[Tangents], Tangents]] | None = None


def derived(result: Node, operands: Sequence[Node], rule: Rule) -> Node:
    return Node("derived", result.shape, result.dtype, (result, *operands), rule)


def with_tangent(result: Node, x: Node, tangent: Callable[[Node, Node], Node]) -> Node:
    """`result` as a function of x alone, with the derivative `tangent(t, result)`."""
    return derived(result, [x], Rule(lambda node, ts: None if ts[0] is None else tangent(ts[0], node)))


def stop_gradient(x: Node) -> Node:
    node = derived(x, (), Rule())
    node.number, node.formula = x.number, x.formula
    return node


def alias(x: Node) -> Node:
    """The same values as a node of their own, so that a derivative can be taken with respect to it alone."""
    node = Node("reshape", x.shape, x.dtype, (x,))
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
    while x.op in ("reshape", "derived") and x.args[0].shape == x.shape:
        x = x.args[0]
    return x


def differentiable_args(node: Node) -> Sequence[Node]:
    if not node.dtype.is_inexact:
        return ()
    return node.args[1:] if node.op == "derived" else node.args


def gradient_sources(node: Node) -> Sequence[Node]:
    """An operand without a partial only lends its shape, unless the op is a step function, whose gradient is 0."""
    args = differentiable_args(node)
    if node.op == "map" and any(node.attr.partials):
        return [arg for arg, partial in zip(args, node.attr.partials, strict=False) if partial]
    return args


def _between(inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[list[Node], set[Node]]:
    """The nodes by which `outputs` depend on `inputs`, in order; and as a set, together with `inputs`."""
    active, order = set(inputs), []
    for node in walk(outputs, differentiable_args, min((x.serial for x in inputs), default=0)):
        if node not in active and not active.isdisjoint(differentiable_args(node)):
            active.add(node)
            order.append(node)
    return order, active


def sum_of(tangents: Tangents) -> Node | None:
    present = [t for t in tangents if t is not None]
    return functools.reduce(operator.add, present) if present else None


def _like(tangent: Node, node: Node) -> Node:
    return shapes.broadcast_to(cast(tangent, node.dtype), node.shape)


def _or_zeros(tangent: Node | None, node: Node) -> Node:
    return shapes.zeros_like(node) if tangent is None else tangent


def push_forward(inputs: Sequence[Node], tangents: Sequence[Node], outputs: Sequence[Node]) -> Tangents:
    known = dict(zip(inputs, tangents, strict=True))
    for node in _between(inputs, outputs)[0]:
        given = [known.get(operand) for operand in differentiable_args(node)]
        tangent = tangent_of(node, given) if any(t is not None for t in given) else None
        if tangent is not None:
            known[node] = _like(tangent, node)
    return [known.get(output) for output in outputs]


def tangent_of(node: Node, tangents: Tangents) -> Node | None:
    if node.op == "map":
        pairs = zip(node.attr.partials, tangents, strict=False)
        return sum_of([partial(t, node, *node.args) for partial, t in pairs if partial and t is not None])
    if node.op == "derived":
        return node.attr.jvp(node, tangents) if node.attr.jvp else _transposed_vjp(node, tangents)
    linear = 2 if node.op == "scatter" else 1
    given = map(_or_zeros, tangents[:linear], node.args)
    return node.with_args((*given, *node.args[linear:]))


def _transposed_vjp(node: Node, tangents: Tangents) -> Node | None:
    probe = shapes.zeros_like(node)  # the rule is linear in it, so its value never matters
    pairs = zip(node.attr.vjp(node, probe), tangents, strict=True)
    seeds = [(share, Cotangent(t)) for share, t in pairs if share is not None and t is not None]
    found = _pull(seeds, [probe])[0]
    return found.value if found else None


def pull_back(outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    seeds = [(y, Cotangent(_like(t, y))) for y, t in zip(outputs, cotangents, strict=True) if y.dtype.is_inexact]
    found = _pull(seeds, inputs)
    return [ct.value if ct else shapes.zeros_like(x) for x, ct in zip(inputs, found, strict=True)]


def _pull(seeds: Sequence[tuple[Node, Cotangent]], inputs: Sequence[Node]) -> list[Cotangent | None]:
    order, active = _between(inputs, [node for node, _ in seeds])
    totals = Totals()
    for node, seed in seeds:
        totals.add(node, seed)
    for node in reversed(order):
        if ct := totals.pop(node, None):
            _TRANSPOSES[node.op](node, ct, active, totals)
    return [totals.get(x) for x in inputs]


def _through_map(node: Node, ct: Cotangent, active: set[Node], totals: Totals) -> None:
    record: Elementwise = node.attr
    for position, (partial, arg) in enumerate(zip(record.partials, node.args, strict=False)):
        if partial is None or arg not in active:
            continue
        value, mask = record.pulled_back(position, ct.value, node, *node.args), ct.mask
        if mask is not None and not record.keeps_zeros:
            value = OPS["where"](mask, value, 0)
        if record.selects:
            chosen = node.args[0] if position == 1 else ~node.args[0]
            mask = chosen if mask is None else mask & chosen
        share = Cotangent(shapes.broadcast_to(cast(value, arg.dtype), node.shape), mask)
        if arg.shape != node.shape:
            share = moved(share, lambda x: unbroadcast(x, arg.shape))  # noqa: B023  # called at once
        totals.add(arg, share)


def _through_reshape(node: Node, ct: Cotangent, active: set[Node], totals: Totals) -> None:
    totals.add(node.args[0], moved(ct, lambda x: shapes.reshape(x, node.args[0].shape)))


def _through_scatter(node: Node, ct: Cotangent, active: set[Node], totals: Totals) -> None:
    base, updates, *indices = node.args
    if base in active:
        totals.add(base, ct)
    if updates in active:
        totals.add(updates, moved(ct, lambda x: shapes.view(x, node.attr[0], updates.shape, indices)))


def _is_elementwise(y: Node, x: Node) -> bool:
    """Whether each element of y depends on that element of x and on no other."""
    order, active = _between([x], [y])
    return y in active and all(node.op == "map" for node in order) and y.shape == x.shape


def _through_all_results(node: Node, ct: Cotangent, active: set[Node], totals: Totals) -> None:
    """The last of an op's results takes the cotangents of the others along, so that its rule runs once."""
    results, vjp = node.attr.together
    given = [ct if result is node else totals.pop(result, None) for result in results]
    seed = alias(ct.value)
    joints = vjp([seed if each is ct else each.value if each else None for each in given])
    has_one_mask = ct.mask is not None and sum(each is not None for each in given) == 1
    for operand, joint in zip(node.args[1:], joints, strict=True):
        if joint is not None and operand in active:
            if has_one_mask and _is_elementwise(joint, seed):
                totals.add(operand, Cotangent(OPS["where"](ct.mask, _like(joint, operand), 0), ct.mask))
            else:
                totals.add(operand, Cotangent(_like(joint, operand)))


def _through_rule(node: Node, ct: Cotangent, active: set[Node], totals: Totals) -> None:
    rule: Rule = node.attr
    operands = node.args[1:]
    if rule.masked_vjp and ct.mask is not None:
        for operand, masked in zip(operands, rule.masked_vjp(ct), strict=True):
            if operand in active:
                totals.add(operand, masked)
        return
    if rule.together:
        _through_all_results(node, ct, active, totals)
        return
    if rule.vjp:
        masks: Tangents = [None] * len(operands)
        if ct.mask is not None and rule.only_moves:
            masks = rule.vjp(node, shapes.broadcast_to(ct.mask, node.shape))
        for operand, share, mask in zip(operands, rule.vjp(node, ct.value), masks, strict=True):
            if share is not None and operand in active:
                totals.add(operand, Cotangent(_like(share, operand), mask))
        return
    assert rule.jvp is not None
    probes = [shapes.zeros_like(operand) if operand in active else None for operand in operands]
    tangent = rule.jvp(node, probes)
    if tangent is not None:
        wanted = [(operand, probe) for operand, probe in zip(operands, probes, strict=True) if probe is not None]
        shares = _pull([(_like(tangent, node), ct)], [probe for _, probe in wanted])
        for (operand, _), found in zip(wanted, shares, strict=True):
            if found:
                totals.add(operand, found)


_TRANSPOSES = {
    "map": _through_map,
    "reshape": _through_reshape,
    "view": through_view,
    "scatter": _through_scatter,
    "derived": _through_rule,
}
