"""Chooses how each large product of matrices is computed: by the host's function, by a nest or by a fused sum."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from opwright.compiler.target import Target
from opwright.ir import context, shapes
from opwright.ir.affine import Affine, coordinates
from opwright.ir.kinds import External, Input, Product, Reshape, View
from opwright.ir.node import OPS, Node, Pick, walk
from opwright.ir.simplify import expanded
from opwright.symbolic.size import maximum

# The host's product stores its operands and its result. On a GPU, it is not used beyond both of these limits.
_MOST_STORED = 1 << 22  # elements
_MOST_GROWTH = 8  # times the largest input
_MOST_RIGHT_BYTES = 1 << 20  # a right operand of this size stays in cache without being packed into panels


def suits_registers(node: Product) -> bool:
    """Whether our own kernel takes it. A loop with no library call in its step never goes back to Python."""
    inner, columns = (math.prod([node.right.shape[axis] for axis in side]) for side in node.sides[1:3])
    return inner * columns * node.dtype.itemsize <= _MOST_RIGHT_BYTES


def _matrices(x: Node, stack: Sequence[int], rows: Sequence[int], columns: Sequence[int], flips: bool) -> Node:
    """x as a stack of matrices. With `flips`, as a transposed view of one, which the host reads without a copy."""
    if len(rows) == len(columns) == 1:  # nothing merges, so one view does it all
        order = [*stack, *rows, *columns]
        picks = [Pick(0, order.index(axis) if axis in order else None) for axis in range(x.ndim)]
        return shapes.view(x, picks, tuple([x.shape[axis] for axis in order]))
    if flips:
        flipped = _matrices(x, stack, columns, rows, False)
        return shapes.transpose(flipped, [*range(len(stack)), len(stack) + 1, len(stack)])
    order = [*stack, *rows, *columns]
    sides = [math.prod(x.shape[axis] for axis in side) for side in (rows, columns)]
    moved = shapes.transpose(x, [*order, *[axis for axis in range(x.ndim) if axis not in order]])
    return shapes.reshape(moved, (*[x.shape[axis] for axis in stack], *sides))


def _by_host(node: Product) -> Node:
    rows, inner, columns, flips = node.sides
    stack = [axis for axis in node.stack if node.shape[axis] != 1]
    left = _matrices(node.left, stack, rows, inner, flips[0])
    right = _matrices(node.right, stack, inner, columns, flips[1])
    shape = (*[node.shape[axis] for axis in stack], left.shape[-2], right.shape[-1])
    product = External(operator.matmul, [left, right], shape, node.dtype)
    if len(rows) == len(columns) == 1:
        return shapes.view(product, [Pick(0, axis) for axis in (*stack, *rows, *columns)], node.shape)
    order = [*node.stack, *rows, *columns, *inner]
    unmerged = shapes.reshape(product, tuple([node.shape[axis] for axis in order]))
    return shapes.transpose(unmerged, [order.index(axis) for axis in range(node.ndim)])


def _fused(node: Product) -> Node:
    with context.building():
        terms = node.left * node.right
        terms = terms if node.mask is None else OPS["where"](node.mask, terms, 0)
        total: Node = OPS["sum"](terms, node.sides.inner, keepdims=True)
    return total


def _is_window(node: Node) -> bool:
    """Whether it is a view with several axes in one index, which the host could read only from a larger copy."""
    places = coordinates(node, is_final=True) if type(node) is View else ()
    return any(isinstance(place, Affine) and len(place.axes) > 1 for place in places)


def _suits_host(node: Product, is_result: bool) -> bool:
    """Whether storing its operands and its result keeps memory linear. A result of the call is stored anyway."""
    if any(map(_is_window, shapes.computed_under(node.args[:2]))):
        return False
    largest = maximum(maximum(node.left.size, node.right.size), 0 if is_result else node.size)
    inputs = (x.size for x in walk(node.args[:2]) if type(x) is Input)
    return largest <= _MOST_STORED or any(largest <= _MOST_GROWTH * size for size in inputs)


def _for_gpu(roots: list[Node], has_matmul: bool) -> list[Node]:
    """What the host does not take is computed in tiles: as a contract nest, or as a fused sum if it has a mask."""
    is_plain = all(type(node) in (Input, View, Reshape, Product) for node in walk(roots))

    def chosen(node: Node) -> Node | None:
        if type(node) is not Product:
            return None
        if has_matmul and _suits_host(node, is_plain and any(node.size == root.size for root in roots)):
            return _by_host(node)
        return None if node.mask is None else _fused(node)

    return expanded(roots, chosen)


def choose_products(roots: list[Node], target: Target) -> list[Node]:
    if target.destination.backend in ("cuda", "opencl"):
        return _for_gpu(roots, target.destination.has_matmul)
    compute = _by_host if target.destination.has_matmul else _fused
    is_near_loop = target.is_body or any(node.kind == "loop" for node in walk(roots))

    def chosen(node: Node) -> Node | None:
        if type(node) is not Product:
            return None
        if is_near_loop and target.destination.backend == "cpu" and suits_registers(node):
            return None if node.mask is None else Product(node.args[:2], node.sides)
        return compute(node)

    return expanded(roots, chosen)
