"""vjp: one plan for the result and what must be saved, and one for the gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opwright.dispatch import concrete
from opwright.dispatch.entry import Entry
from opwright.frontend.calling import call_traced
from opwright.interop.dynamo import outside_graphs
from opwright.ir import context, differentiate, recomputing, shapes, traced, trees
from opwright.ir.graph import Apply, Operand, Output, form_of
from opwright.ir.kinds import Input, Item, Placeholder
from opwright.ir.kinds.external import ExternalResult, calls_in, has_effects
from opwright.ir.node import Node, walk
from opwright.ir.rewrite import substitute
from opwright.ir.simplify import simplest_forms
from opwright.symbolic.size import UnboundSizeError, active
from opwright.transforms.function import Attributes, Layout, packed, unpacked
from opwright.transforms.gradients import gradients_of, is_floating, matching, transformed
from opwright.transforms.record import array_parameters

_NOT_SAVED = "pullback: this one cannot be differentiated; call ow.vjp inside the function that is"


def _variables(args: Sequence[Any]) -> tuple[list[Any], trees.Structure]:
    leaves, structure = trees.flatten(tuple(args))
    return [differentiate.variable(leaf) if is_floating(leaf) else leaf for leaf in leaves], structure


def _gradients(leaves: Sequence[Any], structure: trees.Structure, gradients: Sequence[Node]) -> Any:
    """None stands for each argument that holds nothing floating."""
    found = iter(gradients)
    per_argument = trees.unflatten(structure, [next(found) if is_floating(leaf) else None for leaf in leaves])
    return tuple(tree if any(leaf is not None for leaf in trees.flatten(tree)[0]) else None for tree in per_argument)


def _cotangent_leaves(results: trees.Structure, floating: Sequence[bool], cotangent: Any) -> list[Any]:
    leaves = trees.leaves_like(results, cotangent, "pullback: the cotangent")
    return [leaf for leaf, wanted in zip(leaves, floating, strict=True) if wanted]


def _saved(outputs: Sequence[Node], gradients: Sequence[Node]) -> list[Node]:
    """What the backward pass reads: inputs, results, and what is costly and small. It recomputes the rest."""
    order = walk(outputs)
    kept = {node for node in outputs if node.args and not node.dtype.is_half}  # a half result has been rounded
    kept |= {node for node in order if isinstance(node, ExternalResult)}
    # An op with a registered kernel may yet be inlined, so its result is saved only if that is exact and cheap.
    affordable = max([node.size for node in order if isinstance(node, Input)], default=0)
    kept |= {y for y in order if isinstance(y, Item) and y.size <= affordable and not y.dtype.is_half}
    kept |= recomputing.worth_keeping(order, outputs)
    kept = {node for node in kept if context.promotion().stored(node.dtype) is node.dtype}
    has_run = functools.cache(has_effects)  # what a call of `ow.external` has returned can never be recomputed

    def sources(node: Node) -> Sequence[Node]:
        if isinstance(node, Item | ExternalResult) and has_run(node.args[0]):
            kept.add(node)
        return () if node in kept else node.args

    reached = walk(gradients, sources)
    return [node for node in reached if node in kept or isinstance(node, Input)]


def _with_logs(pullback: Apply, saved: Sequence[Node]) -> Apply:
    """If it has saved the numbers of logs, the pullback must keep those alive."""
    if not (calls := list(calls_in({node.compound for node in saved if isinstance(node, Item)}))):
        return pullback
    from opwright.ir import logs  # a program without external functions starts sooner without it

    def holding(made: Any, receipt: Any) -> Any:
        made.logs = logs.collected(receipt)
        return made

    return Apply(holding, [pullback, Output(logs.receipt())]) if any(map(logs.is_begun_by, calls)) else pullback


def _pullback(backward: Entry, results: trees.Structure, floating: Sequence[bool], *saved: Any) -> Callable[..., Any]:
    def pullback(cotangent: Any) -> Any:
        return backward.call((), None, False, *saved, *_cotangent_leaves(results, floating, cotangent))

    return pullback


def _split(
    function: Callable[..., Any], nodes: Sequence[Node | None], layout: Layout | None, attributes: Attributes
) -> Any:
    if active.get():  # the pullback keeps this graph, and may bring it into any later trace
        raise UnboundSizeError
    leaves, structure = _variables(packed(nodes, layout))
    given = call_traced(function, trees.unflatten(structure, leaves), dict(attributes), differentiates=True)
    outputs, results = trees.flatten(given)
    floating = list(filter(is_floating, outputs))
    probes = [Placeholder(y, "vjp: a cotangent was used before the pullback was called") for y in floating]
    gradients = gradients_of(floating, probes, list(filter(is_floating, leaves)))
    arrays = [leaf for leaf in outputs if isinstance(leaf, Node)]
    # What is saved is chosen among the simplified nodes, but the backward pass keeps its derivative rules.
    simple = simplest_forms([*arrays, *gradients])
    saved = _saved([simple[y] for y in arrays], [simple[gradient] for gradient in gradients])
    unsaved: dict[Node, Node] = {
        x: Placeholder(x, _NOT_SAVED) for x in walk([*arrays, *gradients]) if isinstance(x, Input)
    }

    def pulled(*given: Node) -> Any:
        if len(given) != len(saved) + len(probes):
            raise TypeError("pullback: it takes one argument, the cotangent, in the structure of the result")
        for now, then in zip(given, saved, strict=False):
            shapes.require_unchanged("pullback", now, then)
        cotangents = [
            matching("pullback", "cotangent", *pair) for pair in zip(given[len(saved) :], probes, strict=True)
        ]
        values = dict(zip([*saved, *probes], [*given[: len(saved)], *cotangents], strict=True))
        replaced = {**unsaved, **{node: values[same] for node, same in simple.items() if same in values}}
        return _gradients(leaves, structure, substitute(gradients, replaced))

    trace = context.current()
    returned = [
        Output(node, read_only=node in saved and not isinstance(node, Input))
        for node in map(simple.__getitem__, arrays)
    ]
    shared = {output.node: output for output in returned if output.read_only}

    def keep(node: Node) -> Any:
        # A small array that the function closes over counts as it is now, since copying it costs next to nothing.
        is_copied = node in concrete.current.get().held and node.size * node.dtype.itemsize <= concrete.SMALL_BYTES
        if is_copied or not isinstance(node, Input) or node.position in (trace.keys or ()):
            return shared.get(node) or Output(node)
        given = len(trace.operands) - len(trace.captured)
        return Operand(node.position) if node.position < given else trace.captured[node.position - given]

    remaining = iter(returned)
    result = form_of(trees.unflatten(results, [next(remaining) if isinstance(y, Node) else y for y in outputs]))
    # A backward pass that is traced anew with each call finds its plan by its graph.
    backward = Entry("pullback", pulled, shares_plans=True)
    if results is None and floating:  # the usual case needs no Python between the pullback and generated code
        pullback = Apply(functools.partial, [backward.bound(), (), None, False, *map(keep, saved)])
    else:
        make = functools.partial(_pullback, backward, results, [is_floating(y) for y in outputs])
        pullback = Apply(make, list(map(keep, saved)))
    return Apply(None, [result, _with_logs(pullback, saved)])


def _within_trace(f: Callable[..., Any], args: Sequence[Any], attributes: Attributes) -> tuple[Any, Callable[..., Any]]:
    operands, layout = unpacked(args, array_parameters(f))
    leaves, structure = _variables(packed([None if o is None else traced.unboxed(o) for o in operands], layout))
    result = call_traced(f, trees.unflatten(structure, leaves), dict(attributes), differentiates=True)
    outputs, results = trees.flatten(result)
    floating = list(filter(is_floating, outputs))

    def pullback(cotangent: Any) -> Any:
        given = _cotangent_leaves(results, [is_floating(y) for y in outputs], cotangent)
        nodes = [None if leaf is None else traced.unboxed(leaf) for leaf in given]
        cotangents = [matching("pullback", "cotangent", *pair) for pair in zip(nodes, floating, strict=True)]
        gradients = gradients_of(floating, cotangents, list(filter(is_floating, leaves)))
        return traced.boxed(_gradients(leaves, structure, gradients))

    return traced.boxed(result), pullback


@outside_graphs
def vjp(f: Callable[..., Any], *args: Any, **attributes: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """f(*args), and a pullback from its cotangent to the arguments' gradients, None for those not floating.

    The pullback refers to the arguments as a view does. A result that it needs is read-only.
    """
    if context.is_tracing():
        return _within_trace(f, args, tuple(attributes.items()))
    try:  # `transformed`, without the cost of calling it
        record = f.opwright  # type: ignore[attr-defined]
        forward = record.derivatives["vjp" if record.function is f else None]
    except (AttributeError, KeyError):
        forward = transformed("vjp", f, "vjp", _split)
    return forward(*args, **attributes)  # type: ignore[no-any-return]
