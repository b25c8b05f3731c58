"""NumPy's products of arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from opwright.dtypes import DType
from opwright.frontend.numpy.binding import implements
from opwright.frontend.numpy.operands import Unhandled, converted
from opwright.ir import shapes
from opwright.ir.node import OPS, Node
from opwright.ops import composites, contraction, rearranging


@implements(np.dot, np.ndarray.dot, order="C")
def dot(a: Node, b: Node, /, *, result_type: DType) -> Any:
    return OPS["dot"](converted(a, result_type), converted(b, result_type))


@implements(np.linalg.matmul)
def matmul(a: Node, b: Node, /, *, result_type: DType) -> Any:
    return converted(a, result_type) @ converted(b, result_type)


@implements(np.linalg.multi_dot, order="C")
def multi_dot(arrays: list[Node], /, *, result_type: DType) -> Any:
    if len(arrays) == 2:  # which may have any rank
        return dot(*arrays, result_type=result_type)
    return contraction.multi_dot([converted(x, result_type) for x in arrays])


@implements(np.vdot)
def vdot(a: Node, b: Node, /, *, result_type: DType) -> Any:
    return dot(OPS["conj"](composites.flatten(a)), composites.flatten(b), result_type=result_type)


@implements(np.inner)
def inner(a: Node, b: Node, /) -> Node:
    return composites.tensordot(a, b, [-1], [-1]) if a.ndim and b.ndim else a * b


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Node, b: Node, /, axes: Any = 2) -> Node:
    return composites.tensordot_over(a, b, axes)


@implements(
    np.einsum, like=lambda subscripts, /, *operands, out=None, optimize=False, **options: None, views=True, order="?"
)
def einsum(
    subscripts: str,
    operands: list[Node],
    /,
    optimize: Any = False,
    dtype: DType | None = None,
    order: str = "K",
    casting: str = "safe",
    *,
    result_type: DType,
) -> Any:
    return contraction.ordered_einsum(subscripts, [converted(x, result_type) for x in operands], optimize)


@implements(np.cross, order="?")
def cross(a: Node, b: Node, /, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Node:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    if 2 in (a.shape[axisa], b.shape[axisb]):
        raise Unhandled("of vectors with two components", "write a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]")
    if a.ndim == b.ndim and axisa == axisb == axisc:
        return composites.cross(a, b, axisc)
    product = composites.cross(rearranging.moveaxis(a, axisa, -1), rearranging.moveaxis(b, axisb, -1))
    return rearranging.moveaxis(product, -1, shapes.checked_axis("cross", axisc, product.ndim))


implements(np.linalg.cross)(lambda a, b, /, axis=-1: cross(a, b, axis=axis))
implements(np.outer, np.linalg.outer)(lambda a, b, /: composites.outer(a, b))
implements(np.linalg.vecdot)(lambda a, b, /, axis=-1: composites.vecdot(a, b, axis))
