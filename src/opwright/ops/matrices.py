"""The sum of the products of two arrays, which every matrix product and convolution is."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opwright.dtypes import BOOL, FLOAT32, INT32
from opwright.ir.elementwise import cast, from_parts
from opwright.ir.kinds import Product
from opwright.ir.kinds.product import Sides
from opwright.ir.node import OPS, Node
from opwright.ir.sizes import SMALL
from opwright.ops.dots import dot_total
from opwright.symbolic.size import assumed

_LEAST_SIDE = 8  # of a result that has no long one
_LEAST_INNER = 5  # terms; fewer are best written out where they are used


def _sides(a: Node, b: Node, summed: Sequence[int]) -> Sides | None:
    """Unless the product is too thin to gain from blocks in registers."""
    if any(a.shape[axis] != b.shape[axis] for axis in summed) or not (a.size and b.size):
        return None
    kept = [axis for axis in range(a.ndim) if axis not in summed]
    rows, columns = (tuple([i for i in kept if y.shape[i] == 1 != x.shape[i]]) for x, y in ((a, b), (b, a)))
    m, k, n = (assumed(math.prod([x.shape[i] for i in axes])) for x, axes in ((a, rows), (a, summed), (b, columns)))
    is_wide = (
        (m > SMALL or n > SMALL or min(m, n) >= _LEAST_SIDE)
        if k > SMALL
        else k >= _LEAST_INNER and m > SMALL and n > SMALL
    )
    return Sides(rows, tuple(summed), columns) if rows and columns and is_wide else None


def _product(a: Node, b: Node, sides: Sides) -> Node:
    dtype = a.dtype
    if dtype.is_complex:
        (p, q), (r, s) = [[OPS[part](x) for part in ("real", "imag")] for x in (a, b)]
        return from_parts(_product(p, r, sides) - _product(q, s, sides), _product(p, s, sides) + _product(q, r, sides))
    if dtype is BOOL:  # a count may be rounded, but never to 0
        return cast(_product(cast(a, FLOAT32), cast(b, FLOAT32), sides), BOOL)
    # Integers wrap, so the low bits of a wider product are right.
    working = INT32 if dtype.is_integer and dtype.bits < 32 else dtype.working
    return Product((cast(a, working), cast(b, working)), sides)


def summed_product(a: Node, b: Node, summed: Sequence[int]) -> Node:
    """The sum of a * b over some axes, which stay. The two have one rank and type, but the sum's may be wider."""
    sides = _sides(a, b, summed)
    return dot_total(a, b, tuple(summed)) if sides is None else _product(a, b, sides)


OPS["dot_total"] = dot_total
