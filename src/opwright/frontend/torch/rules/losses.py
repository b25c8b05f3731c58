"""Rules for losses."""

from __future__ import annotations

from typing import Any

from opwright.dtypes import INT64, DType
from opwright.frontend.torch.rules.indexing import from_the_start
from opwright.frontend.torch.rules.reductions import affine
from opwright.frontend.torch.rules.table import aten, rule
from opwright.ir import shapes
from opwright.ir.differentiate import sum_of
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Rule
from opwright.ir.node import OPS, Node, Tangents
from opwright.ops.arithmetic import where
from opwright.ops.indices import element_of, positions
from opwright.ops.logic import not_equal
from opwright.ops.softmax import cross_entropy

_NONE, _MEAN = 0, 1  # PyTorch's codes for a loss's reduction. The third is the sum.


@rule(aten.binary_cross_entropy)
def _binary_cross_entropy(dtype: DType, p: Node, target: Node, weight: Node | None, reduction: int) -> Any:
    """PyTorch keeps the logarithms above -100, and the divisor of the slope above 1e-12."""
    of_p, of_rest = (OPS["clip"](logarithm, -100) for logarithm in (OPS["log"](p), OPS["log1p"](-p)))

    def tangent(result: Derived, tangents: Tangents) -> Node | None:
        p, target = result.operands
        slopes = (p - target) / OPS["clip"](p * (1 - p), 1e-12), OPS["log"]((1 - p) / p)
        return sum_of([t * slope for t, slope in zip(tangents, slopes, strict=True) if t is not None])

    losses = affine(Derived((target - 1) * of_rest - target * of_p, [p, target], Rule(tangent)), weight)
    return losses if reduction == _NONE else OPS["mean" if reduction == _MEAN else "sum"](losses)


def _has_class_indices(x: Any, target: Any, weight: Any, reduction: int, ignored: int, smoothing: float) -> bool:
    """Other calls are left to the decomposition, which also has the errors."""
    if not x.ndim or not x.numel() or target.is_floating_point() or not 0 <= smoothing <= 1:
        return False
    shape = list(x.shape)
    classes = shape.pop(min(x.ndim - 1, 1))
    return list(target.shape) == shape and (weight is None or list(weight.shape) == [classes])


@rule(aten.cross_entropy_loss, when=_has_class_indices)
def _cross_entropy(
    dtype: DType, x: Node, target: Node, weight: Node | None, reduction: int, ignored: int, smoothing: float
) -> Any:
    """The decomposition's gradient would scatter into an array as large as the logits."""
    x, axis = cast(x, dtype.working), min(x.ndim - 1, 1)
    is_counted, classes = not_equal(cast(target, INT64), ignored), x.shape[axis]
    labels = from_the_start("cross_entropy", where(is_counted, cast(target, INT64), 0))
    labels = positions("cross_entropy", labels, classes, axis, "raise", element_of("target"))
    weights = None if weight is None else OPS["take"](weight, labels, mode="skip")
    losses = affine(cross_entropy(x, labels, axis), weights)
    if smoothing:
        by_class = None if weight is None else shapes.reshape(weight, (classes, *[1] * (x.ndim - axis - 1)))
        of_all = OPS["sum"](affine(OPS["log_softmax"](x, axis), by_class), axis)
        losses = losses * (1 - smoothing) - of_all * (smoothing / classes)
    losses = where(is_counted, losses, 0)
    if reduction != _MEAN:
        return losses if reduction == _NONE else OPS["sum"](losses)
    count = OPS["sum"](is_counted if weights is None else where(is_counted, cast(weights, x.dtype), 0))
    return OPS["sum"](losses) / cast(count, x.dtype)
