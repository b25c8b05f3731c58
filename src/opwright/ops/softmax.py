"""logsumexp, softmax, log_softmax and the cross-entropy of class labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from opwright.dispatch.entry import Entry, builtin
from opwright.dtypes import INT32, INT64, DType
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.elementwise import cast, given, refuse_complex
from opwright.ir.kinds import Derived, Product
from opwright.ir.kinds.derived import Rule, with_tangent
from opwright.ir.node import OPS, Node, Tangents, walk
from opwright.maths import exp, log
from opwright.maths.scalar import Value, greater, select
from opwright.ops import reducers
from opwright.ops.arithmetic import gate, where
from opwright.ops.define import Array, helper
from opwright.ops.exponential import exp as exponential
from opwright.ops.exponential import expm1, log1p
from opwright.ops.exponential import log as logarithm
from opwright.ops.logic import equal
from opwright.ops.reduction import (
    REDUCTIONS,
    Axes,
    AxisArgument,
    Body,
    count,
    filled,
    quotient_type,
    reduce,
    rule_by_rows,
    total,
    two_totals,
    with_hessian,
)
from opwright.ops.wide_integers import less_greatest

_DOMINANT = 0.75  # a share of the softmax that only one element can exceed, even after rounding


def _below_peak(x: Value, peak: Value) -> Value:
    """x - peak, which is 0 for each +inf that shares the peak, and -inf throughout a row of -inf."""
    peak = greater(float(-x.dtype.largest), peak)
    return select(x.eq(peak), 0, x - peak)


def _exp_below_peak(x: Value, peak: Value) -> Value:
    return exp.exp_nonpositive(_below_peak(x, peak))


def _log_of_sum(high: Value, low: Value) -> Value:
    """The sum is at least 1, or NaN."""
    head, tail = log.log_pair(high, low)
    logarithm_of_sum: Value = head + tail
    return logarithm_of_sum


_shifted, weight_below = helper(_below_peak, cost=3), helper(_exp_below_peak, cost=15)
_log_total = helper(_log_of_sum, cost=26)


def _less_mean(t: Node, shares: Node, is_dominant: Node, axes: Axes) -> Node:
    """t - sum(shares * t). No shift of t changes that, and once t is 0 at a dominant share, nothing cancels there."""
    shifted = t - total(gate(is_dominant, t), axes)
    difference: Node = shifted - total(shares * shifted, axes)
    return difference


def _normalised(weights: Node, sums: Node, x: Node, axes: Axes) -> Node:
    """The softmax of x, which is the gradient of logsumexp."""

    def hessian(gradients: Sequence[Node], _: Sequence[Node], tangents: Sequence[Node]) -> Sequence[Node]:
        (shares,) = gradients
        return [shares * _less_mean(tangents[0], shares, shares > _DOMINANT, axes)]

    return with_hessian([weights * where(equal(sums, 0), 0, 1 / sums)], [x], axes, hessian)[0]


def _softmax_of_state(x: Node, axes: Axes, state: Sequence[Node]) -> Node:
    return _normalised(weight_below(x, state[0]), state[1], x, axes)


def _logsumexp(x: Node, axes: Axes) -> Node:
    def tangent(t: Node, _: Node, x: Node, *state: Node) -> Node:
        return total(_softmax_of_state(x, axes, state) * t, axes)

    if not count(x, axes):
        return filled(x, axes, -math.inf)
    peak, high, low = reducers.LOGSUMEXP(axes, x)
    return with_tangent(peak + _log_total(high, low), x, tangent, peak, high)


def _negative_weight(position: tuple[int, ...], value: float) -> Exception:
    return ValueError(f"logsumexp: b{list(position)} is {value}, but weights must not be negative")


def weighted_logsumexp(x: Node, b: Node, axes: Axes) -> Node:
    """An element of weight 0 is left out, even if it is infinite or NaN. The weighted sum must not be negative."""
    if not count(x, axes):
        return filled(x, axes, -math.inf)
    counted = where(equal(b, 0), -math.inf, x)
    peak = reducers.PEAK(axes, counted)[0]
    terms, ties = b * weight_below(counted, peak), equal(counted, peak)
    head, rest = total(gate(ties, terms), axes), total(gate(~ties, terms), axes)
    # The larger sum goes under the logarithm, so that the ratio cannot overflow.
    larger, smaller = where(head < rest, rest, head), where(head < rest, head, rest)
    result = peak + (logarithm(larger) + log1p(smaller / where(equal(larger, 0), 1, larger)))

    def tangent(result: Derived, tangents: Tangents) -> Node | None:
        (x, b), (counted, peak, head, rest, larger) = result.operands, result.saved

        def by_weight(value: Node) -> Node:
            """exp(x - result), and its own derivative."""
            return Derived(value, [x, result], Rule(lambda y, ts: y * (_or_zero(ts[0]) - _or_zero(ts[1]))))

        scale = where(equal(larger, 0), 0, 1 / (head + rest))
        shares = None
        if tangents[0] is not None:
            shares = tangents[0] * (b * by_weight(weight_below(counted, peak) * scale))
        if tangents[1] is not None:
            slope = by_weight(where(equal(b, 0), exponential(x - result), weight_below(counted, peak) * scale))
            shares = tangents[1] * slope if shares is None else shares + tangents[1] * slope
        return None if shares is None else total(shares, axes)

    return Derived(result, [x, b], Rule(tangent), [counted, peak, head, rest, larger])


def _or_zero(tangent: Node | None) -> Any:
    return 0 if tangent is None else tangent


def _of_reals(op: str, body: Body, x: Node, *options: Any) -> Node:
    if given(op, x).dtype.is_complex:
        refuse_complex(op, x.dtype)
    return reduce(op, body, x, *options)


def _any_logsumexp(x: Node, b: Node | None, axis: Any, keepdims: Any, dtype: Any) -> Node:
    if b is None:
        return _of_reals("logsumexp", _logsumexp, x, axis, keepdims, dtype)
    context.current().checks.append(Check(b < 0, b, _negative_weight))
    shape = shapes.broadcast_shapes("logsumexp", [given("logsumexp", x).shape, b.shape])

    def body(x: Node, axes: Axes) -> Node:
        return weighted_logsumexp(x, shapes.broadcast_to(cast(b, x.dtype), shape), axes)

    both = shapes.broadcast_to(cast(x, context.promotion().common([x, b])), shape)
    return _of_reals("logsumexp", body, both, axis, keepdims, dtype)


def _softmax(x: Node, axes: Axes) -> Node:
    if not x.size:
        return x
    weights = weight_below(x, reducers.PEAK(axes, x)[0])
    return _normalised(weights, total(weights, axes), x, axes)


def _log_softmax(x: Node, axes: Axes) -> Node:
    if not x.size:
        return x
    state = peak, high, low = reducers.LOGSUMEXP(axes, x)

    def shares_and_dominance(y: Derived) -> tuple[Node, Node]:
        (x,), (peak, high, _) = y.operands, y.saved
        has_dominant = (high < 1 / _DOMINANT) & (peak > -math.inf)
        return _softmax_of_state(x, axes, y.saved), equal(x, where(has_dominant, peak, math.nan))

    def jvp(y: Derived, tangents: Tangents) -> Node | None:
        return None if tangents[0] is None else _less_mean(tangents[0], *shares_and_dominance(y), axes)

    def complement_tangent(t: Node, _: Node, shares: Node, is_dominant: Node) -> Node:
        return total(where(is_dominant, 0, t), axes)

    def vjp(y: Derived, ct: Node) -> Sequence[Node]:
        """ct - shares * sum(ct). At a dominant share that would cancel, so there its own term leaves the sum."""
        (shares, is_dominant), (_, high, low) = shares_and_dominance(y), y.saved
        complement = with_tangent((high - 1 + low) / high, shares, complement_tangent, is_dominant)
        of_all, of_others = two_totals(ct, where(is_dominant, 0, ct), axes)
        return [where(is_dominant, ct * complement, ct) - shares * where(is_dominant, of_others, of_all)]

    return Derived(_shifted(x, peak) - _log_total(high, low), [x], rule_by_rows(axes, jvp, vjp), state)


def cross_entropy(x: Node, labels: Node, axis: int) -> Node:
    """-log_softmax(x) at one position along the axis, which the labels lack. They are in range, and x is not empty.

    Its gradient needs no scatter and no sum, so each of its elements can be computed where it is used.
    """
    axes, rows = (axis,), shapes.reduced_shape(x.shape, (axis,))
    narrow = INT32 if x.shape[axis] <= INT32.largest else INT64  # which takes no more lanes than x does
    labels = shapes.reshape(labels, rows)
    places = shapes.iota(tuple([n if i == axis else 1 for i, n in enumerate(x.shape)]), axis)
    is_label = equal(cast(places, narrow), cast(labels, narrow))
    peak, high, low = reducers.LOGSUMEXP(axes, x)
    if any(isinstance(node, Product) for node in walk([x])):  # A gather would need the product to be stored.
        picked = total(gate(is_label, x), axes)
    else:
        picked = OPS["take_along_axis"](x, labels, axis, mode="skip")

    def tangent(t: Node, loss: Node, x: Node, is_label: Node, *state: Node) -> Node:
        """The label's share less 1 would cancel if that share is dominant, but the loss determines it."""
        return total(where(is_label, expm1(-loss), _softmax_of_state(x, axes, state)) * t, axes)

    losses = with_tangent(_log_total(high, low) - _shifted(picked, peak), x, tangent, is_label, peak, high)
    return shapes.without_axes(losses, axes)


def _keeping_shape(op: str, body: Body) -> Entry:
    def of_integers(x: Node, axes: Axes, dtype: DType) -> Node:
        return body(less_greatest(x, axes, dtype), axes)

    return Entry(op, lambda x, axis, dtype: _of_reals(op, body, x, axis, True, dtype, of_integers))


REDUCTIONS.update(logsumexp=quotient_type, softmax=quotient_type, log_softmax=quotient_type)
_logsumexp_entry = Entry("logsumexp", _any_logsumexp)
_softmax_entry, _log_entry = _keeping_shape("softmax", _softmax), _keeping_shape("log_softmax", _log_softmax)


@builtin(1)
def logsumexp(
    x: Array,
    axis: AxisArgument = None,
    *,
    keepdims: bool = False,
    b: Array | None = None,
    dtype: Any = None,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """log(sum(b * exp(x))), without overflow and without losing small terms. Weights must not be negative."""
    call = _logsumexp_entry.call
    return call((axis, keepdims, dtype), out, accumulate, x, b)


@builtin(1)
def softmax(
    x: Array, axis: AxisArgument = -1, *, dtype: Any = None, out: Array | None = None, accumulate: bool = False
) -> Array:
    """exp(x) over its sum. A row of -inf gives zeros, and entries of +inf share the weight."""
    call = _softmax_entry.call
    return call((axis, dtype), out, accumulate, x)


@builtin(1)
def log_softmax(
    x: Array, axis: AxisArgument = -1, *, dtype: Any = None, out: Array | None = None, accumulate: bool = False
) -> Array:
    """x - logsumexp(x), without cancellation."""
    call = _log_entry.call
    return call((axis, dtype), out, accumulate, x)
