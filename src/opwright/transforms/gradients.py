"""grad, value_and_grad and jvp."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from opwright.dispatch.call import NUMBERS
from opwright.dispatch.entry import Entry, builtin
from opwright.frontend.calling import call_traced
from opwright.interop.dynamo import outside_graphs
from opwright.ir import context, differentiate, shapes, trees
from opwright.ir.elementwise import as_node, cast
from opwright.ir.node import Node
from opwright.transforms import recent
from opwright.transforms.function import Attributes, Layout, Transform, packed
from opwright.transforms.objects import ObjectsEntry
from opwright.transforms.op import callable_for
from opwright.transforms.record import array_parameters, holding, name_of, record_of


def transformed(op: str, function: Callable[..., Any], key: Hashable, transform: Transform) -> Any:
    """An op keeps what is derived from it. What is derived from a plain function is found again while it is recent."""
    if not callable(function):
        raise TypeError(f"{op}: the first argument must be a function, but it is {type(function).__name__}")

    def derived(remembers: bool) -> Any:
        source = holding(function) if key == "jvp" else function  # its call has more arguments than the function takes
        entry = ObjectsEntry(f"{op}({name_of(function)})", source, transform, remembers, array_parameters(source))
        entry.is_transform = True
        return callable_for(entry, function)

    if record := record_of(function):
        if key not in record.derivatives:
            record.derivatives[key] = derived(record.remembers)
        return record.derivatives[key]
    if context.is_tracing():
        return derived(False)
    earlier = recent.find(function, key)
    if earlier and earlier.is_of(function):
        return earlier.kept
    derivative, is_same = derived(True), earlier and functools.partial(earlier.is_for_now_of, function)
    if not (is_same and is_same()):
        recent.add(function, key, derivative)
        is_same = None
    derivative.opwright.entry.expect_one_call(earlier and earlier.kept.opwright.entry, is_same)
    return derivative


def is_floating(leaf: Any) -> bool:
    return isinstance(leaf, Node) and leaf.dtype.is_inexact


def gradients_of(outputs: Sequence[Node], cotangents: Sequence[Node], variables: Sequence[Node]) -> list[Node]:
    """Each has the type of its variable, and so is weak if that is."""
    promotion, gradients = context.promotion(), differentiate.pull_back(outputs, cotangents, variables)
    return [promotion.with_weakness(g, promotion.is_weak(x)) for x, g in zip(variables, gradients, strict=True)]


def _variable(op: str, position: int, leaf: Any) -> Node | None:
    if leaf is None:
        return None
    if not is_floating(leaf):
        found = leaf.dtype if isinstance(leaf, Node) else type(leaf).__name__
        advice = "use astype" if isinstance(leaf, Node) else "pass arrays, alone or in tuples, lists or dicts"
        raise TypeError(f"{op}: argument {position} is {found}, but only floating arguments have gradients; {advice}")
    return differentiate.variable(leaf)


def with_variables(
    op: str, argnums: int | tuple[int, ...], given: Sequence[Any]
) -> tuple[list[Any], list[Any], trees.Structure]:
    """The arguments with those of `argnums` as variables, and then the leaves and the structure of their gradient."""
    args, wanted = list(given), argnums if isinstance(argnums, tuple) else (argnums,)
    if not all(-len(args) <= position < len(args) for position in wanted):
        raise TypeError(f"{op}: argnums is {argnums}, but the call has {len(args)} positional arguments")
    for position in {position % len(args) for position in wanted}:
        args[position] = trees.mapped(functools.partial(_variable, op, position), args[position])
    return args, *trees.flatten(tuple(args[i] for i in wanted) if isinstance(argnums, tuple) else args[argnums])


def _scalar(op: str, result: Any, has_aux: bool) -> Node:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"{op}: with has_aux=True the function must return (value, aux)")
    value = result[0] if has_aux else result
    value = as_node(value) if type(value) in NUMBERS else value
    if not is_floating(value) or value.shape or value.dtype.is_complex:
        found = f"{value.dtype} of shape {value.shape}" if isinstance(value, Node) else type(value).__name__
        raise TypeError(
            f"{op}: the function must return a real floating scalar, but it returned {found}; sum it, or use ow.vjp"
        )
    scalar: Node = value
    return scalar


def _with_gradient(
    op: str,
    argnums: int | tuple[int, ...],
    has_aux: bool,
    function: Callable[..., Any],
    nodes: Sequence[Node | None],
    layout: Layout | None,
    attributes: Attributes,
) -> Any:
    args, variables, structure = with_variables(op, argnums, packed(nodes, layout))
    result = call_traced(function, args, dict(attributes), differentiates=True)
    value = _scalar(op, result, has_aux)
    gradients = iter(gradients_of([value], [shapes.constant(1, value.dtype)], list(filter(is_floating, variables))))
    gradient = trees.unflatten(structure, [None if x is None else next(gradients) for x in variables])
    if op == "grad":
        return (gradient, result[1]) if has_aux else gradient
    return ((value, result[1]) if has_aux else value), gradient


def checked_argnums(op: str, argnums: Any) -> int | tuple[int, ...]:
    positions = shapes.integers(op, "argnums", argnums)
    return positions if isinstance(argnums, tuple | list | range) else positions[0]


def _differentiated(op: str, function: Callable[..., Any], argnums: Any, has_aux: bool) -> Callable[..., Any]:
    key = op, argnums if type(argnums) is int else checked_argnums(op, argnums), bool(has_aux)
    derivative: Callable[..., Any] = transformed(op, function, key, functools.partial(_with_gradient, *key))
    return derivative


@outside_graphs
def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the gradient of a scalar function. With `has_aux`, (gradient, aux)."""
    return _differentiated("grad", f, argnums, has_aux)


@outside_graphs
def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives (value, gradient) in one go. With `has_aux`, ((value, aux), gradient)."""
    return _differentiated("value_and_grad", f, argnums, has_aux)


def matching(op: str, what: str, given: Node | None, model: Node) -> Node:
    """A tangent or a cotangent in the shape and type of its array. None is zero, and a number is spread."""
    if given is None:
        return shapes.zeros_like(model)
    if given.shape != model.shape and given.number is None:
        raise ValueError(f"{op}: the {what} has shape {given.shape}, but it must have its array's shape {model.shape}")
    if given.dtype.is_complex and not model.dtype.is_complex:
        raise TypeError(f"{op}: the {what} is {given.dtype}, but its array is {model.dtype}; take its real part")
    return shapes.broadcast_to(cast(given, model.dtype, op), model.shape)


def _pushed(source: Any, nodes: Sequence[Node | None], layout: Layout | None, attributes: Attributes) -> Any:
    function, both = source.args[0], packed(nodes, layout)
    leaves, structure = trees.flatten(both[: len(both) // 2])
    tangents = both[len(both) // 2 :]
    inputs, given = [], []
    for position, tangent in enumerate(trees.leaves_like(structure, tangents, "jvp: tangents")):
        if is_floating(leaves[position]) and tangent is not None:
            leaves[position] = differentiate.variable(leaves[position])
            inputs.append(leaves[position])
            given.append(matching("jvp", "tangent", tangent, inputs[-1]))
    result = call_traced(function, trees.unflatten(structure, leaves), dict(attributes), differentiates=True)
    outputs, results = trees.flatten(result)
    floating = list(filter(is_floating, outputs))
    found = dict(zip(floating, differentiate.push_forward(inputs, given, floating), strict=True))
    slopes = [matching("jvp", "tangent", found[y], y) if is_floating(y) else None for y in outputs]
    return result, trees.unflatten(results, slopes)


@outside_graphs
def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], **attributes: Any) -> tuple[Any, Any]:
    """f(*primals), and its derivative in the direction of the tangents. A tangent of None is zero."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list) or len(primals) != len(tangents):
        raise TypeError("jvp: primals and tangents must be tuples of one length, as in ow.jvp(f, (x,), (dx,))")
    arrays = array_parameters(f)
    if arrays is not None and arrays < len(primals):  # a built-in op's further arguments are attributes
        return jvp(lambda *args: f(*args, *primals[arrays:], **attributes), primals[:arrays], tangents[:arrays])
    result: tuple[Any, Any] = transformed("jvp", f, "jvp", _pushed)(*primals, *tangents, **attributes)
    return result


_stop_gradient = Entry("stop_gradient", differentiate.stop_gradient, elementwise=True)


@builtin(1)
def stop_gradient(x: Any) -> Any:
    """x as a constant: no gradient passes through it."""
    leaves, structure = trees.flatten(x, lists_are_arrays=True)
    stopped = [leaf if isinstance(leaf, str | None) else _stop_gradient.call((), None, False, leaf) for leaf in leaves]
    return trees.unflatten(structure, stopped)
