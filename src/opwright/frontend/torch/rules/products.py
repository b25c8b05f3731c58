"""Rules for products and attention. PyTorch's decompositions would reshape their operands, and so copy some."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from opwright.dtypes import BOOL, DType
from opwright.frontend.torch.rules.random import dropped
from opwright.frontend.torch.rules.reductions import affine, vector_norm
from opwright.frontend.torch.rules.table import Unsupported, aten, rule
from opwright.ir import shapes
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node
from opwright.ops import composites, contraction
from opwright.ops.arithmetic import where

_BY_PRODUCT = 1  # the mode of `cdist` that always asks for a matrix product

rule(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)(lambda dtype, a, b: a @ b)
rule(aten.vdot)(lambda dtype, a, b: OPS["conj"](a) @ b)
rule(aten.inner)(lambda dtype, a, b: composites.tensordot(a, b, [-1], [-1]) if a.ndim and b.ndim else a * b)
rule(aten.linear)(lambda dtype, x, weight, bias: affine(x @ OPS["transpose"](weight), None, bias))
rule(aten.linalg_multi_dot)(lambda dtype, arrays: contraction.multi_dot(arrays))
rule(aten.linalg_cross)(lambda dtype, a, b, dim: composites.cross(a, b, dim))


def _is_no_view(subscripts: str, arrays: Sequence[Any], _: Any) -> bool:
    """`einsum` gives a view of a single operand if it sums over nothing."""
    given, arrow, kept = subscripts.replace(" ", "").replace("...", ".").partition("->")
    return len(arrays) != 1 or not (set(given) <= set(kept) if arrow else len(set(given)) == len(given))


@rule(aten.einsum, when=_is_no_view)
def _einsum(dtype: DType, subscripts: str, arrays: Sequence[Node], path: Sequence[int] | None) -> Node:
    """`torch.einsum` passes the pairs of a path where it has opt_einsum to choose them."""
    pairs = ["einsum_path", *zip(path[::2], path[1::2], strict=True)] if path else False
    return contraction.ordered_einsum(subscripts, arrays, pairs)


@rule(aten.tensordot)
def _tensordot(dtype: DType, a: Node, b: Node, a_axes: Sequence[int], b_axes: Sequence[int]) -> Node:
    """PyTorch broadcasts a summed axis of size 1."""
    a_shape, b_shape = list(a.shape), list(b.shape)
    for i, j in zip(a_axes, b_axes, strict=True):
        if 1 in (a_shape[i], b_shape[j]):
            a_shape[i] = b_shape[j] = a_shape[i] * b_shape[j]
    a, b = shapes.broadcast_to(a, tuple(a_shape)), shapes.broadcast_to(b, tuple(b_shape))
    return composites.tensordot(a, b, a_axes, b_axes)


@rule(aten.bilinear)
def _bilinear(dtype: DType, a: Node, b: Node, weight: Node, bias: Node | None) -> Node:
    return affine(OPS["einsum"]("...i,oij,...j->...o", a, weight, b), None, bias)


@rule(aten.cdist)
def _distances(dtype: DType, a: Node, b: Node, order: float, mode: int | None) -> Any:
    """A product is quicker than the differences, but it cancels for close points. So it has to be asked for."""
    if order == math.inf:  # its gradient at ties is not that of a maximum
        raise Unsupported("with p=inf")
    rows, columns = OPS["expand_dims"](a, -2), OPS["expand_dims"](b, -3)
    if order != 2 or mode != _BY_PRODUCT:
        return vector_norm(dtype, rows - columns, order, -1, False, None)
    squares = OPS["sum"](rows * rows, -1) + OPS["sum"](columns * columns, -1) - 2 * (a @ _transposed(b))
    return where(squares <= 0, 0, OPS["sqrt"](squares))


def _transposed(x: Node) -> Any:
    return OPS["swapaxes"](x, -1, -2)


def _in_groups(x: Node, groups: int) -> Node:
    """With the heads on two axes: the group, and the head within it."""
    if x.ndim < 3:
        return x
    *batch, heads, rows, columns = x.shape
    return shapes.reshape(x, (*batch, *((1, 1) if heads == 1 else (groups, heads // groups)), rows, columns))


def _attention(q: Node, k: Node, v: Node, mask: Node | None, is_causal: bool, scale: float, dropout: float) -> Any:
    scores = q @ _transposed(k) * scale
    if is_causal:
        square = scores.shape[-2:]
        scores = where(shapes.iota(square, 1) <= shapes.iota(square, 0), scores, -math.inf)
    if mask is not None:
        # PyTorch adds a mask of truths too, so a NaN in a key that it rules out still spoils the row.
        added = where(mask, shapes.constant(0, q.dtype), -math.inf) if mask.dtype is BOOL else cast(mask, q.dtype)
        shapes.broadcast_to(added, scores.shape)  # A mask must not enlarge the scores.
        scores = scores + added
    return dropped(OPS["softmax"](scores, -1), dropout) @ v


@rule(aten.scaled_dot_product_attention)
def _scaled_dot_product_attention(
    dtype: DType, q: Node, k: Node, v: Node, mask: Node | None, p: float, is_causal: bool, scale: Any, has_groups: bool
) -> Any:
    """A row that the mask rules out entirely gives zeros, as our softmax does."""
    q, k, v = (cast(x, dtype.working) for x in (q, k, v))
    scale = (q.shape[-1] ** -0.5 if q.shape[-1] else 1.0) if scale is None else scale
    if not has_groups or q.shape[-3] == k.shape[-3] == v.shape[-3]:
        return _attention(q, k, v, mask, is_causal, scale, p)
    heads, groups = q.shape[-3], k.shape[-3]
    if heads % groups or heads % v.shape[-3]:
        raise RuntimeError(f"scaled_dot_product_attention: the heads of key and value must divide the query's {heads}")
    if groups != v.shape[-3]:
        k, v = (composites.repeat(x, heads // x.shape[-3], -3) for x in (k, v))
        return _attention(q, k, v, mask, is_causal, scale, p)
    q, k, v = (_in_groups(x, groups) for x in (q, k, v))
    result = _attention(q, k, v, None if mask is None else _in_groups(mask, groups), is_causal, scale, p)
    return shapes.reshape(result, (*result.shape[:-4], heads, *result.shape[-2:]))
