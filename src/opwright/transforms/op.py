"""`@ow.op`: a Python function of arrays as fused kernels."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from opwright.graph import shapes, traced, trees
from opwright.graph.differentiate import Rule, Tangents, derived
from opwright.graph.node import Node
from opwright.ops.define import like
from opwright.transforms.captures import MISSING, contents
from opwright.transforms.function import (
    Attributes,
    FunctionEntry,
    Layout,
    call_on_nodes,
    packed,
)


class Op(Protocol):
    def __call__(self, *args: Any, **attributes: Any) -> Any: ...

    def jvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Differentiate by `rule(primals, tangents, result, **attributes)`, which returns the result's tangent."""

    def vjp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Differentiate by `rule(primals, result, cotangent, **attributes)`, which returns one for each primal."""


def callable_for(entry: FunctionEntry, model: Callable[..., Any], takes_out: bool = True) -> Any:
    """A plain function that calls `entry`, unless something that its traces depend on has changed."""
    unattributed = ((), None)

    def call(*args: Any, **attributes: Any) -> Any:
        captures = entry.captures
        for space, name, value in captures.names:  # `is_unchanged`, without the cost of calling it
            if space.get(name, MISSING) is not value:
                entry.look_again()
                break
        for cell, value in captures.cells:
            if contents(cell) is not value:
                entry.look_again()
                break
        if not attributes:
            return entry.call(unattributed, None, False, *args)
        out, accumulate = (
            (attributes.pop("out", None), attributes.pop("accumulate", False)) if takes_out else (None, False)
        )
        return entry.call((tuple(attributes.items()), None), out, accumulate, *args)

    function: Any = like(call, model) if inspect.isfunction(model) else call
    functools.update_wrapper(function, model, updated=())
    function.opwright_sources, function.derivatives = (entry.source,), {}
    return function


def _nodes_like(op: str, structure: trees.Structure, given: Any, models: Sequence[Any], what: str) -> Tangents:
    """What a user's rule returned, checked against what it is the derivative of."""
    found: list[Node | None] = []
    for leaf, model in zip(trees.leaves_like(structure, given, f"{op}: {what}"), models, strict=True):
        node = None if leaf is None or not isinstance(model, Node) else traced.strong(leaf)
        found.append(None if node is None else shapes.broadcast_to(node, model.shape, f"{op}: {what}"))
    return found


def _with_rules(
    op: str, rules: dict[str, Callable[..., Any]], result: Any, args: tuple[Any, ...], attributes: dict[str, Any]
) -> Any:
    """Each array of the result takes its derivative from the rules, as if the others had no cotangent."""
    primals, arguments = trees.flatten(args)
    operands = [leaf for leaf in primals if isinstance(leaf, Node)]
    outputs, results = trees.flatten(result)

    def boxes(structure: trees.Structure, leaves: Sequence[Any]) -> Any:
        return traced.boxed(trees.unflatten(structure, leaves), is_argument=True)

    def zero(leaf: Any) -> Node | None:
        return shapes.zeros_like(leaf) if isinstance(leaf, Node) and leaf.dtype.is_float else None

    def forward(position: int, _: Node, tangents: Tangents) -> Node | None:
        given = iter(tangents)
        filled = [(t if isinstance(p, Node) and (t := next(given)) is not None else zero(p)) for p in primals]
        found = rules["jvp"](boxes(arguments, primals), boxes(arguments, filled), boxes(results, ruled), **attributes)
        return _nodes_like(op, results, found, outputs, "the result of the jvp rule")[position]

    def backward(position: int, _: Node, cotangent: Node) -> Tangents:
        filled = [cotangent if i == position else zero(leaf) for i, leaf in enumerate(outputs)]
        found = rules["vjp"](boxes(arguments, primals), boxes(results, ruled), boxes(results, filled), **attributes)
        found = (found,) if len(args) == 1 and not isinstance(found, tuple) else found
        shares = _nodes_like(op, arguments, found, primals, "the result of the vjp rule")
        return [share for share, primal in zip(shares, primals, strict=True) if isinstance(primal, Node)]

    def rule(position: int) -> Rule:
        jvp, vjp = functools.partial(forward, position), functools.partial(backward, position)
        return Rule(jvp if "jvp" in rules else None, vjp if "vjp" in rules else None)

    ruled = [derived(leaf, operands, rule(i)) if isinstance(leaf, Node) else leaf for i, leaf in enumerate(outputs)]
    return trees.unflatten(results, ruled)


def op(function: Callable[..., Any]) -> Op:
    """Fuse a function of arrays into kernels. Keyword-only parameters are fixed at compile time."""
    return fused(function, None)


def fused(function: Callable[..., Any], arrays: int | None) -> Op:
    """Positional arguments after the first `arrays` are fixed at compile time too."""
    if not callable(function):
        raise TypeError(f"op: it decorates a function, but got {type(function).__name__}")
    name = getattr(function, "__name__", type(function).__name__)
    rules: dict[str, Callable[..., Any]] = {}
    signature = inspect.signature(function)

    def transform(
        source: Callable[..., Any], nodes: Sequence[Node | None], layout: Layout | None, attributes: Attributes
    ) -> Any:
        result = call_on_nodes(source, nodes, layout, attributes)
        if not rules:
            return result
        bound = signature.bind(*packed(nodes, layout), **dict(attributes))
        bound.apply_defaults()
        return _with_rules(name, rules, result, bound.args, bound.kwargs)

    def setter(direction: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def define(rule: Callable[..., Any]) -> Callable[..., Any]:
            rules[direction] = rule
            public.opwright_sources = (function, *rules.values())  # whatever has traced this op watches it
            return rule

        return define

    entry = FunctionEntry(name, function, transform, remembers=True)
    entry.arrays = arrays
    public = callable_for(entry, function, takes_out="out" not in signature.parameters)
    public.jvp, public.vjp = setter("jvp"), setter("vjp")
    defined: Op = public
    return defined
