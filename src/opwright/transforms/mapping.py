"""vmap, and the Jacobian and the Hessian, which map a derivative over a basis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opwright.dispatch.call import NUMBERS
from opwright.frontend.calling import call_traced
from opwright.frontend.reach import Reach
from opwright.interop.dynamo import outside_graphs
from opwright.ir import context, differentiate, shapes, trees
from opwright.ir.batching import Batch
from opwright.ir.elementwise import as_node, cast
from opwright.ir.node import OPS, Node
from opwright.ops.rearranging import moveaxis
from opwright.transforms.function import Attributes, Layout, packed
from opwright.transforms.gradients import checked_argnums, is_floating, transformed, with_variables


def _axis_for_each(name: str, axes: Any, structure: trees.Structure) -> list[int | None]:
    """An axis or None may stand for a whole branch of the tree."""
    if axes is None or type(axes) is int:
        return [axes] * trees.count(structure)
    if structure is None:
        raise TypeError(f"vmap: {name} has {axes!r} for one array; give it an integer or None")
    outer = structure._replace(children=(None,) * len(structure.children))
    pairs = zip(trees.leaves_like(outer, axes, f"vmap: {name}"), structure.children, strict=True)
    return [axis for each, child in pairs for axis in _axis_for_each(name, each, child)]


def _mapped(
    in_axes: Any,
    out_axes: Any,
    function: Callable[..., Any],
    nodes: Sequence[Node | None],
    layout: Layout | None,
    attributes: Attributes,
) -> Any:
    leaves, structure = trees.flatten(packed(nodes, layout))
    batches = {
        position: moveaxis(leaf, shapes.checked_axis("vmap", axis, leaf.ndim), 0)
        for position, (leaf, axis) in enumerate(zip(leaves, _axis_for_each("in_axes", in_axes, structure), strict=True))
        if axis is not None and isinstance(leaf, Node)
    }
    sizes = [node.shape[0] for node in batches.values()]
    if not sizes or any(size != sizes[0] for size in sizes):
        found = f"their sizes are {' and '.join(map(str, dict.fromkeys(sizes)))}" if sizes else "no array is mapped"
        raise ValueError(f"vmap: the mapped axes must have one size, but {found}; see in_axes")
    batch = Batch(sizes[0])
    examples = [batch.example(batches[i]) if i in batches else leaf for i, leaf in enumerate(leaves)]
    draws = context.current().draws
    with batch.checking():
        outputs, results = trees.flatten(call_traced(function, trees.unflatten(structure, examples), dict(attributes)))
    if context.current().draws != draws:  # every example would get the same numbers
        raise Reach(function).refusal("Drawing PyTorch's random numbers under vmap", "draw them outside, and map them")

    def stacked(leaf: Any, axis: int | None) -> Any:
        node = as_node(leaf) if type(leaf) in NUMBERS and axis is not None else leaf
        if not isinstance(node, Node):
            return leaf
        if axis is None and batch.varies(node):
            raise ValueError("vmap: out_axes is None for a result that differs between the examples; give it an axis")
        return node if axis is None else moveaxis(batch.of(node), 0, shapes.checked_axis("vmap", axis, node.ndim + 1))

    return trees.unflatten(results, map(stacked, outputs, _axis_for_each("out_axes", out_axes, results)))


def _checked_axes(name: str, axes: Any) -> Any:
    return trees.mapped(lambda axis: None if axis is None else shapes.integer("vmap", name, axis), axes)


@outside_graphs
def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """The function that applies f to each slice of its arguments along an axis, and stacks the results.

    `in_axes` is one axis for all arguments, or a tuple with an axis or a tree of them for each. None shares an argument
    among the examples. `out_axes` says in the same way where the results get their new axis.
    """
    in_axes, out_axes = _checked_axes("in_axes", in_axes), _checked_axes("out_axes", out_axes)
    key = "vmap", repr((in_axes, out_axes))
    mapped: Callable[..., Any] = transformed("vmap", f, key, functools.partial(_mapped, in_axes, out_axes))
    return mapped


def _basis(x: Node) -> tuple[Batch, Node]:
    """A batch of arrays like x, each with a 1 in another place."""
    square = (x.size, x.size)
    ones = cast(OPS["equal"](shapes.iota(square, 0), shapes.iota(square, 1)), x.dtype)
    batch = Batch(x.size)
    return batch, batch.example(shapes.reshape(ones, (x.size, *x.shape)))


def _by_columns(outputs: Sequence[Node], x: Node) -> list[Node]:
    batch, tangent = _basis(x)
    with batch.checking():
        found = differentiate.push_forward([x], [tangent], outputs)
    columns = [batch.of(shapes.zeros_like(y) if t is None else t) for y, t in zip(outputs, found, strict=True)]
    return [shapes.reshape(moveaxis(column, 0, -1), (*column.shape[1:], *x.shape)) for column in columns]


def _by_rows(y: Node, variables: Sequence[Node]) -> list[Node]:
    batch, cotangent = _basis(y)
    with batch.checking():
        rows = differentiate.pull_back([y], [cotangent], variables)
    return [shapes.reshape(batch.of(row), (*y.shape, *row.shape)) for row in rows]


def _jacobian(
    op: str,
    argnums: int | tuple[int, ...],
    function: Callable[..., Any],
    nodes: Sequence[Node | None],
    layout: Layout | None,
    attributes: Attributes,
) -> Any:
    args, leaves, structure = with_variables(op, argnums, packed(nodes, layout))
    result = call_traced(function, args, dict(attributes), differentiates=True)
    found, results = trees.flatten(trees.mapped(lambda y: as_node(y) if type(y) is float else y, result))
    variables, outputs = list(filter(is_floating, leaves)), list(filter(is_floating, found))
    if not outputs or any(node.dtype.is_complex for node in (*variables, *outputs)):
        raise TypeError(f"{op}: the arguments and a result must be real and floating; use ow.jvp or ow.vjp otherwise")
    # There is a pass for each element of one side, so the smaller side is taken.
    if sum(x.size for x in variables) <= sum(y.size for y in outputs):
        blocks = list(zip(*[_by_columns(outputs, x) for x in variables], strict=True))
    else:
        blocks = [tuple(_by_rows(y, variables)) for y in outputs]

    def by_argument(y: Node) -> Any:
        row = dict(zip(variables, blocks[outputs.index(y)], strict=True))
        return trees.unflatten(structure, [x if x is None else _typed(row[x], x, y) for x in leaves])

    return trees.unflatten(results, [by_argument(y) if is_floating(y) else None for y in found])


def _typed(block: Node, x: Node, y: Node) -> Node:
    """The type does not depend on the direction that was taken. It is the argument's, unless that is a number."""
    return cast(block, x.dtype if x.number is None else y.dtype)


@outside_graphs
def jacobian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The function that gives every first derivative, with the axes of the result and then those of the argument."""
    argnums = checked_argnums("jacobian", argnums)
    transform = functools.partial(_jacobian, "jacobian", argnums)
    derivative: Callable[..., Any] = transformed("jacobian", f, ("jacobian", argnums), transform)
    return derivative


@outside_graphs
def hessian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The function that gives every second derivative: the Jacobian of the Jacobian."""
    return jacobian(jacobian(f, argnums), argnums)
