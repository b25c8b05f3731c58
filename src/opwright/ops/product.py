"""The product, and the product of the other elements that is its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opwright.dtypes import INT64, DType
from opwright.ir import shapes
from opwright.ir.differentiate import push_forward
from opwright.ir.elementwise import cast
from opwright.ir.kinds.derived import with_tangent
from opwright.ir.node import OPS, Node, Pick
from opwright.maths import scalar
from opwright.maths.scalar import Value, copysign, select
from opwright.ops import reducers
from opwright.ops.complex import complex_product
from opwright.ops.define import helper
from opwright.ops.logic import equal, isinf, isnan
from opwright.ops.reduction import Axes, count, filled, reduction, total, total_type
from opwright.symbolic.size import assumed

_MOST_PLAIN_FACTORS = 16  # the exponents of so few add up exactly as floats, which leaves room for more lanes


def _scaled(mantissa: Value, exponent: Value) -> Value:
    dtype = mantissa.dtype
    limit = dtype.bias + dtype.fraction_bits + 4  # beyond it the result is 0 or infinite anyway
    return scalar.ldexp(mantissa, scalar.lesser(scalar.greater(exponent, -limit), limit).to(dtype))


def _ordinary(x: Value) -> Value:
    """x, with a zero, an infinity or NaN replaced by 1 of the same sign."""
    return select((abs(x) > 0) & (abs(x) < math.inf), x, copysign(1, x))


def _without(x: Value, mantissa: Value, exponent: Value, zeros: Value, infinities: Value, nans: Value) -> Value:
    """The product of the others, from that of all ordinary elements and the counts of the rest."""
    own_mantissa, own_exponent = reducers.split_exponent(_ordinary(x))
    ordinary = _scaled(mantissa / own_mantissa, exponent - own_exponent.to(INT64))
    has_zero, has_infinity = zeros > x.eq(0).to(x.dtype), infinities > abs(x).eq(math.inf).to(x.dtype)
    special = copysign(select(has_zero, 0, x.like(math.inf)), ordinary)
    undefined = (nans > x.ne(x).to(x.dtype)) | (has_zero & has_infinity)
    return select(undefined, math.nan, select(has_zero | has_infinity, special, ordinary))


def _as_given(op: str, nodes: Sequence[Node]) -> tuple[Sequence[DType], DType]:
    return [node.dtype for node in nodes], nodes[0].dtype


_scale, _ordinary_part = helper(_scaled, cost=4, types=_as_given), helper(_ordinary, cost=4)
_product_without = helper(_without, cost=28, types=_as_given)


def _others_by_tree(row: Node) -> Node:
    """The product of the others along the last axis, from multiplications alone, so every derivative is right."""
    *leading, length = row.shape
    if length == 1:
        return shapes.constant(1, row.dtype, row.shape)
    padded = OPS["pad"](row, [(0, 0)] * len(leading) + [(0, length % 2)], 1) if length % 2 else row
    pairs = shapes.reshape(padded, (*leading, padded.shape[-1] // 2, 2))
    unmoved = [Pick(0, axis) for axis in range(row.ndim)]
    left, right = (shapes.view(pairs, [*unmoved, Pick(side)], pairs.shape[:-1]) for side in range(2))
    partners = shapes.view(pairs, [*unmoved, Pick(1, row.ndim, -1)], pairs.shape)
    others = partners * shapes.reshape(_others_by_tree(left * right), (*left.shape, 1))
    return shapes.view(shapes.reshape(others, padded.shape), unmoved, row.shape)


def _others_along(x: Node, axes: Axes) -> Node:
    order = [*[axis for axis in range(x.ndim) if axis not in axes], *axes]
    moved = shapes.transpose(x, order)
    tree = _others_by_tree(shapes.reshape(moved, (*moved.shape[: x.ndim - len(axes)], count(x, axes))))
    return shapes.transpose(shapes.reshape(tree, moved.shape), [order.index(i) for i in range(x.ndim)])


def _others(x: Node, axes: Axes) -> Node:
    def tangent(t: Node, _: Node, x: Node) -> Node | None:
        return push_forward([x], [t], [_others_along(x, axes)])[0]

    counts = [total(cast(found, x.dtype), axes) for found in (equal(x, 0), isinf(x), isnan(x))]
    others = _product_without(x, *reducers.SCALED_PRODUCT(axes, _ordinary_part(x)), *counts)
    return with_tangent(others, x, tangent)


@reduction(total_type)
def prod(x: Node, axes: Axes) -> Node:
    """The product, which overflows or underflows only if the result does."""
    if not count(x, axes):
        return filled(x, axes, 1)
    if x.dtype.is_complex:
        return with_tangent(complex_product(x, axes), x, lambda t, _, x: total(t * _others_along(x, axes), axes))
    if not x.dtype.is_float:
        return reducers.PRODUCT(axes, x)[0]
    reducer = reducers.SHORT_PRODUCT if assumed(count(x, axes)) <= _MOST_PLAIN_FACTORS else reducers.SCALED_PRODUCT
    result = _scale(*reducer(axes, x))
    return with_tangent(result, x, lambda t, _, x: total(t * _others(x, axes), axes))
