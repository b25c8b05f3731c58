"""Chooses how each product of matrices is computed: by a contract nest, by the host's function or by a fused sum."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from opwright.compiler.target import Target
from opwright.ir import affine, context, shapes
from opwright.ir.elementwise import cast
from opwright.ir.kinds import External, Input, Map, Product, Reshape, View
from opwright.ir.kinds.product import source_of
from opwright.ir.nest import Buffer
from opwright.ir.node import OPS, Node, Pick, walk
from opwright.ir.orders import lies_inside
from opwright.ir.simplify import expanded
from opwright.ir.sizes import SMALL
from opwright.symbolic.size import maximum

# The host's product stores its operands and its result. Beyond both of these limits, it is not used.
_MOST_STORED = 1 << 22  # elements
_MOST_GROWTH = 8  # times the largest input
_MOST_FUSED = 4  # elements of a side
_MOST_DOT_BYTES = 24  # of the results for each row of a matrix; more fill the lanes of a contraction well enough
_LEAST_DOT = 128  # terms, from which adding up the lanes of each result costs little
_LEAST_FILTERS = 8  # fewer leave so many lanes idle that packing the windows is quicker
_WITH_CONTRACTIONS = ("cpu", "cuda", "opencl")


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
    rows, inner, columns, flips, _ = node.sides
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
        factors = [x if node.mask is None else OPS["where"](node.mask, x, 0) for x in node.args[:2]]
        total: Node = cast(OPS["dot_total"](*factors, node.sides.inner), node.dtype)
    return total


def _suits_host(node: Product, is_result: bool) -> bool:
    """Whether storing its operands and its result keeps memory linear. A result of the call is stored anyway."""
    # The host could read overlapping windows only from a larger copy.
    if not node.dtype.is_float or any(source_of(x).size < x.size for x in node.args[:2]):
        return False
    largest = maximum(maximum(node.left.size, node.right.size), 0 if is_result else node.size)
    inputs = (x.size for x in walk(node.args[:2]) if type(x) is Input)
    return largest <= _MOST_STORED or any(largest <= _MOST_GROWTH * size for size in inputs)


def _is_thin(node: Product) -> bool:
    return any(
        math.prod([maximum(node.left.shape[a], node.right.shape[a]) for a in side]) <= SMALL for side in node.sides[:3]
    )


def _wastes_blocks(node: Product) -> bool:
    """Whether it has too few terms, or too few elements along its innermost side, which goes on the lanes."""
    last = max([*node.sides.rows, *node.sides.columns])
    side = node.sides.rows if last in node.sides.rows else node.sides.columns
    return node.inner_length <= _MOST_FUSED or math.prod([node.shape[axis] for axis in side]) <= _MOST_FUSED


def _is_few_dots(node: Product, target: Target) -> bool:
    """Whether a few rows meet a matrix that lies along the inner axis, which packing would have to transpose."""
    rows, inner, columns = node.sides[:3]
    if len(inner) > 1 or node.inner_length < _LEAST_DOT:
        return False
    for few, many, matrix in (rows, columns, node.right), (columns, rows, node.left):
        if math.prod([node.shape[axis] for axis in few]) <= max(_MOST_FUSED, _MOST_DOT_BYTES // node.dtype.itemsize):
            return lies_inside(matrix, inner[0], many[-1], target.inputs)
    return False


def _slides_along(x: Node, axis: int) -> bool:
    while type(x) is Map and source_of(x) is not x:
        x = x.args[0]
    places = affine.known_places(x, is_final=True) if type(x) is View and x.indices else None
    return any(len(place.axes) > 1 and axis - x.ndim in place.axes for place in places or ())


def better_innermost(node: Product, inputs: Sequence[Buffer]) -> tuple[int, ...]:
    """The side that lacks the result's last axis, if a contraction does better with that on its lanes."""
    rows, inner, columns = node.sides[:3]
    last = max([axis for axis, n in enumerate(node.shape) if n != 1], default=0)
    own, other = (rows, columns) if last in rows else (columns, rows)
    packed, broadcast = (node.left, node.right) if last in rows else (node.right, node.left)
    if _slides_along(packed, last):  # Windows would have to be packed in short runs.
        return other if any(node.shape[axis] >= _LEAST_FILTERS for axis in other) else ()
    if all(node.shape[axis] <= SMALL for axis in other):
        return ()
    # A transposed matrix would have to be packed for the sake of a few columns.
    is_narrow = math.prod([node.shape[axis] for axis in own]) <= SMALL and node.inner_length > SMALL
    return other if is_narrow and lies_inside(broadcast, other[-1], inner[-1], inputs) else ()


def choose_products(roots: list[Node], target: Target) -> list[Node]:
    """The CPU's own contraction is as fast as a BLAS, so it never asks the host."""
    backend = target.destination.backend
    has_host = target.destination.has_matmul and backend != "cpu"
    is_plain = has_host and all(type(node) in (Input, View, Reshape, Product) for node in walk(roots))

    def chosen(node: Node) -> Node | None:
        if type(node) is not Product:
            return None
        if node.mask is not None and _is_thin(node):  # here it costs little to leave out every masked term
            return _fused(node)
        if has_host and _suits_host(node, is_plain and any(node.size == root.size for root in roots)):
            return _by_host(node)
        if backend not in _WITH_CONTRACTIONS or target.destination.is_lazy:
            return _fused(node)
        if _wastes_blocks(node) or (backend == "cpu" and _is_few_dots(node, target)):
            return _fused(node)
        if node.mask is None:
            return None
        return Product(node.args[:2], node.sides) if backend == "cpu" else _fused(node)

    return expanded(roots, chosen)
