"""`@ow.op`: a Python function of arrays as fused kernels."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

from opwright.dtypes import FLOAT32
from opwright.frontend.calling import call_traced, require_no_traced
from opwright.interop import dynamo
from opwright.ir import shapes, traced, trees
from opwright.ir.differentiate import alias, differentiable_args
from opwright.ir.kinds import Derived, Input
from opwright.ir.kinds.derived import Closure, Rule
from opwright.ir.node import Node, Tangents, walk
from opwright.ops.define import like
from opwright.transforms.function import Attributes, FunctionEntry, Layout, call_on_nodes, packed
from opwright.transforms.methods import OpEntry
from opwright.transforms.objects import is_module_class
from opwright.transforms.record import ObjectOp, Opaque, OpInfo, array_parameters, name_of, record_of

is_in_rule: ContextVar[bool] = ContextVar("is_in_rule", default=False)  # while a user's derivative rule is traced


class Op(Protocol):
    def __call__(self, *args: Any, **attributes: Any) -> Any: ...

    def jvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Differentiate by `rule(primals, tangents, result, **attributes)`, which returns the result's tangent."""

    def vjp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Differentiate by `rule(primals, result, cotangent, **attributes)`, which returns one for each primal."""


def _parameters(function: Callable[..., Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of a user's function's positional parameters, and of all. It is quicker than `inspect.signature`."""
    while (record := record_of(function)) and record.entry:
        function = record.entry.source
    function = function.body if isinstance(function, Opaque) else function
    if not inspect.isfunction(function) or array_parameters(function) is not None:
        return (), ()
    code = function.__code__
    return code.co_varnames[: code.co_argcount], code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def callable_for(entry: FunctionEntry, model: Callable[..., Any]) -> Any:
    """A plain function that calls `entry`."""
    positional, names = _parameters(entry.source)
    arrays, takes_out = sys.maxsize if entry.arrays is None else entry.arrays, "out" not in names
    takes_all = entry.arrays is None  # quicker to test than a length

    def call(*args: Any, **attributes: Any) -> Any:
        if not attributes and (takes_all or len(args) <= arrays):
            run = entry.call_plainly  # faster than calling it as a method
            return run(*args)
        if not attributes:
            return entry.call(((), None, args[arrays:]), None, False, *args[:arrays])
        while len(args) < len(positional) and positional[len(args)] in attributes:  # a run-time value, even by name
            args = (*args, attributes.pop(positional[len(args)]))
        out, accumulate = (
            (attributes.pop("out", None), attributes.pop("accumulate", False)) if takes_out else (None, False)
        )
        return entry.call((tuple(attributes.items()), None, args[arrays:]), out, accumulate, *args[:arrays])

    function: Any = like(call, model) if inspect.isfunction(model) else call
    functools.update_wrapper(function, model, updated=())
    OpInfo(function, entry).with_source = functools.partial(_with_source, function)
    dynamo.make_compilable(function)
    return function


def _with_source(function: Any, source: Callable[..., Any]) -> Any:
    record, entry = function.opwright, function.opwright.entry
    other = callable_for(FunctionEntry(entry.name, source, entry.transform, False, entry.arrays), function)
    other.opwright.sources = (source, *record.sources[1:])
    return other


def _nodes_like(op: str, structure: trees.Structure, given: Any, models: Sequence[Any], what: str) -> Tangents:
    """What a user's rule returned, checked against what it is the derivative of."""
    found: list[Node | None] = []
    for leaf, model in zip(trees.leaves_like(structure, given, f"{op}: {what}"), models, strict=True):
        node = None if leaf is None or not isinstance(model, Node) else traced.strong(leaf)
        found.append(None if node is None else shapes.broadcast_to(node, model.shape, f"{op}: {what}"))
    return found


def _beyond_rules(op: str, outputs: Sequence[Any], operands: Sequence[Node], since: int) -> Node:
    """A function of the traced values that an op closes over, whose derivative is an error."""

    def refuse(*_: Any) -> NoReturn:
        raise TypeError(
            f"{op}: it has its own derivative rule, which cannot give the derivative with respect to a value "
            "that it closes over; pass that value as an argument, or wrap it in ow.stop_gradient"
        )

    def sources(node: Node) -> Sequence[Node]:
        return () if node in operands else differentiable_args(node)

    inside = walk([leaf for leaf in outputs if isinstance(leaf, Node)], sources, since)
    reached = [*[leaf for leaf in outputs if isinstance(leaf, Node)], *[a for node in inside for a in sources(node)]]
    closed_over = [node for node in dict.fromkeys(reached) if node.serial < since or isinstance(node, Input)]
    return Derived(shapes.constant(0, FLOAT32), closed_over, Rule(refuse, refuse))


def _in_places(leaves: Sequence[Any], tangents: Tangents) -> Tangents:
    """A tangent for each leaf, given one for each node among them. A floating leaf that has none gets zeros."""
    given = iter(tangents)
    pairs = [(leaf, next(given)) if isinstance(leaf, Node) else (None, None) for leaf in leaves]
    return [shapes.zeros_like(x) if t is None and x is not None and x.dtype.is_inexact else t for x, t in pairs]


def _with_rules(
    op: str,
    rules: dict[str, Callable[..., Any]],
    result: Any,
    args: tuple[Any, ...],
    attributes: dict[str, Any],
    since: int,
) -> Any:
    """The result, with each array taking its derivative from the rules."""
    primals, arguments = trees.flatten(args)
    operands = [leaf for leaf in primals if isinstance(leaf, Node)]
    outputs, results = trees.flatten(result)
    beyond = _beyond_rules(op, outputs, operands, since)

    def apply(direction: str, *parts: tuple[trees.Structure, Sequence[Any]]) -> Any:
        given = [trees.unflatten(structure, leaves) for structure, leaves in parts]
        token = is_in_rule.set(True)
        try:
            return call_traced(rules[direction], given, attributes, differentiates=True)
        finally:
            is_in_rule.reset(token)

    def forward(position: int, _: Node, tangents: Tangents) -> Node | None:
        if tangents[-1] is not None:
            beyond.tangent(tangents)  # which refuses
        filled = _in_places(primals, tangents)
        found = apply("jvp", (arguments, primals), (arguments, filled), (results, ruled))
        return _nodes_like(op, results, found, outputs, "the result of the jvp rule")[position]

    def backward(cotangents: Tangents) -> Tangents:
        filled = _in_places(outputs, cotangents)
        found = apply("vjp", (arguments, primals), (results, ruled), (results, filled))
        found = (found,) if len(args) == 1 and not isinstance(found, tuple) else found
        shares = _nodes_like(op, arguments, found, primals, "the result of the vjp rule")
        pairs = zip(shares, primals, strict=True)
        return [*[share for share, primal in pairs if isinstance(primal, Node)], shapes.zeros_like(beyond)]

    def backward_alone(node: Node, cotangent: Node) -> Tangents:
        return backward([cotangent if y is node else None for y in arrays])

    arrays: list[Derived] = []
    ruled = list(outputs)
    for position, y in enumerate(outputs):
        if isinstance(y, Node):
            jvp = functools.partial(forward, position) if "jvp" in rules else None
            rule = Closure(jvp, backward_alone, together=(arrays, backward)) if "vjp" in rules else Closure(jvp)
            ruled[position] = Derived(y, [*operands, beyond], rule)
            arrays.append(ruled[position])
    return trees.unflatten(results, ruled)


@dynamo.outside_graphs
def op(function: Callable[..., Any]) -> Op:
    """Fuse a function of arrays into kernels. Keyword-only parameters are fixed at compile time."""
    has_object = inspect.ismethod(function) or inspect.isfunction(type(function).__call__)
    return _object_op(function, {}) if has_object else fused(function, None)


def _object_op(function: Callable[..., Any], earlier_rules: dict[str, Callable[..., Any]]) -> Op:
    rules: dict[str, Callable[..., Any]] = {}
    made: Op = ObjectOp(fused(function, None, rules), rules, (_object_op, (function, rules)))
    for direction, rule in earlier_rules.items():
        getattr(made, direction)(rule)
    if is_module_class(type(function)):
        made = importlib.import_module("opwright.frontend.torch.modules").as_module(made, function)
    return made


def fused(function: Callable[..., Any], arrays: int | None, rules: dict[str, Any] | None = None) -> Op:
    """Positional arguments after the first `arrays` are fixed at compile time too."""
    if not callable(function):
        raise TypeError(f"op: it decorates a function, but got {type(function).__name__}")
    name = name_of(function)
    rules = {} if rules is None else rules

    def transform(
        source: Callable[..., Any], nodes: Sequence[Node | None], layout: Layout | None, attributes: Attributes
    ) -> Any:
        if not rules:
            return call_on_nodes(source, nodes, layout, attributes)
        since = shapes.constant(0, FLOAT32).serial
        nodes = [None if node is None else alias(node) for node in nodes]  # apart from the same values in a closure
        result = call_on_nodes(source, nodes, layout, attributes)
        require_no_traced(source, result)  # they would get round the rules
        bound = inspect.signature(source).bind(*packed(nodes, layout), **dict(attributes))
        bound.apply_defaults()
        return _with_rules(name, rules, result, bound.args, bound.kwargs, since)

    def setter(direction: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def define(rule: Callable[..., Any]) -> Callable[..., Any]:
            if not callable(rule):
                raise TypeError(f"{name}.{direction}: it decorates a function, but got {type(rule).__name__}")
            rules[direction] = rule
            dynamo.offer_source(public, None)
            public.opwright.sources = (function, *rules.values())  # whatever has traced this op watches it
            public.opwright.entry.set_rules(*rules.values())
            return rule

        return define

    arrays = array_parameters(function) if arrays is None else arrays
    public = callable_for(OpEntry(name, function, transform, True, arrays), function)
    dynamo.offer_source(public, function)
    public.jvp, public.vjp = setter("jvp"), setter("vjp")
    defined: Op = public
    return defined
