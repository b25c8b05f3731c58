"""The sum of the products of two arrays, which every matrix product and convolution is."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opwright.dtypes import BOOL, FLOAT32
from opwright.ir import shapes
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Input, Product
from opwright.ir.kinds.product import Sides
from opwright.ir.node import Node, walk
from opwright.ops.reduction import total
from opwright.symbolic.size import maximum

_LONGEST_FUSED_SIDE = 16  # with a side as short as this, a library's product would not repay storing its operands
# A library's product stores its operands and its result. Beyond both limits, they are fused and never stored.
_MOST_STORED = 1 << 22  # elements
_MOST_GROWTH = 8  # times the largest array that they are computed from


def _stays_linear(a: Node, b: Node, result_size: int) -> bool:
    largest = maximum(maximum(a.size, b.size), result_size)
    if largest <= _MOST_STORED:
        return True
    return largest <= _MOST_GROWTH * max([node.size for node in walk([a, b]) if isinstance(node, Input)], default=0)


def _as_product(a: Node, b: Node, summed: Sequence[int]) -> Node | None:
    """The sum of a * b over some axes, which stay, if it is a product of matrices with three long sides."""
    if a.dtype is BOOL:  # a count may be rounded, but never to 0
        counts = _as_product(cast(a, FLOAT32), cast(b, FLOAT32), summed)
        return None if counts is None else cast(counts, BOOL)
    kinds: dict[tuple[bool, bool], list[int]] = {(True, True): [], (True, False): [], (False, True): []}
    for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)):
        if axis in summed and m != n:
            return None
        if axis not in summed:
            kinds[(m != 1, n != 1) if m != n else (True, True)].append(axis)
    _, rows, columns = kinds.values()
    m, k, n = (math.prod(x.shape[i] for i in axes) for x, axes in ((a, rows), (a, summed), (b, columns)))
    shape = shapes.reduced_shape(shapes.broadcast_shapes("matmul", [a.shape, b.shape]), summed)
    if any(side <= _LONGEST_FUSED_SIDE for side in (m, k, n)) or not math.prod(shape) or not a.dtype.is_float:
        return None
    if not _stays_linear(a, b, math.prod(shape)):
        return None
    operands = cast(a, a.dtype.working), cast(b, a.dtype.working)
    return Product(operands, Sides(tuple(rows), tuple(summed), tuple(columns)))


def summed_product(a: Node, b: Node, summed: Sequence[int]) -> Node:
    """The sum of a * b over some axes, which stay. The two have one rank and type, but the sum's may be wider."""
    whole = _as_product(a, b, summed) if summed else a * b
    return total(a * b, tuple(summed)) if whole is None else whole
