"""Running sums, products, extremes and logsumexp."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opwright import dtypes
from opwright.dispatch.entry import Entry, builtin
from opwright.dtypes import BOOL, DType
from opwright.ir import context, shapes
from opwright.ir.accumulator import Accumulator
from opwright.ir.cotangents import Cotangent
from opwright.ir.differentiate import sum_of
from opwright.ir.elementwise import cast, from_parts, given, refuse_complex, rounded
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Rule, with_tangent
from opwright.ir.node import Node, Pick, Tangents
from opwright.maths.scalar import Value, select
from opwright.ops import accumulators
from opwright.ops.arithmetic import gate, imag, real, where
from opwright.ops.creation import bordered
from opwright.ops.define import Array, helper
from opwright.ops.logic import equal, isnan
from opwright.ops.reduction import attains, quotient_type
from opwright.ops.softmax import weight_below


def with_initial(x: Node, axis: int, first: float, reverse: bool = False) -> Node:
    """With one more element at the start of each row, or with `reverse` at its end."""
    widths = [((0, 1) if reverse else (1, 0)) if i == axis % x.ndim else (0, 0) for i in range(x.ndim)]
    return bordered(x, widths, cast(shapes.constant(first, x.dtype.part), x.dtype))


class Along(NamedTuple):
    """The way in which a cumulative op goes through an array."""

    axis: int
    reverse: bool = False

    @property
    def back(self) -> Along:
        return Along(self.axis, not self.reverse)

    def __call__(self, accumulator: Accumulator, *operands: Node) -> list[Node]:
        return accumulator(self.axis, self.reverse, *operands)

    def previous(self, x: Node, first: float) -> Node:
        """For each element, the one before it."""
        shape = tuple([n - (axis == self.axis) for axis, n in enumerate(x.shape)])
        rest = shapes.view(x, [Pick(int(self.reverse and axis == self.axis), axis) for axis in range(x.ndim)], shape)
        return with_initial(rest, self.axis, first, self.reverse)

    def rule(self, jvp: Callable[[Derived, Tangents], Node | None], vjp: Callable[[Derived, Node], Any]) -> Rule:
        """An element after which nothing is selected gets exactly 0."""

        def masked_vjp(y: Derived, ct: Cotangent) -> Sequence[Cotangent]:
            assert ct.mask is not None
            mask = running_sum(shapes.broadcast_to(ct.mask, y.shape), self.back) if ct.mask.shape else ct.mask
            return [Cotangent(where(mask, share, 0), mask) for share in vjp(y, ct.value)]

        return Rule(jvp, vjp, masked_vjp=masked_vjp)


def _computed_as(value: Node, plain: Node) -> Node:
    """`value`, with the derivatives of a plainer formula for it."""
    return with_tangent(value, plain, lambda t, *_: t)


def running_sum(x: Node, along: Along) -> Node:
    if x.dtype.is_complex:
        return from_parts(running_sum(real(x), along), running_sum(imag(x), along))
    (result,) = along(accumulators.SUM if x.dtype.is_float else accumulators.EXACT_SUM, x)
    rule = Rule(
        lambda _, tangents: None if tangents[0] is None else running_sum(tangents[0], along),
        lambda _, cotangent: [running_sum(cotangent, along.back)],
        only_moves=True,
    )
    return Derived(result, [x], rule)


def _recurrence(a: Node, b: Node, along: Along) -> Node:
    """y[i] = a[i] * y[i - 1] + b[i]. Its derivatives are recurrences of the same kind."""

    def jvp(y: Derived, tangents: Tangents) -> Node | None:
        steps = sum_of([None if tangents[0] is None else tangents[0] * along.previous(y, 0), tangents[1]])
        return None if steps is None else _recurrence(y.operands[0], steps, along)

    def vjp(y: Derived, cotangent: Node) -> Sequence[Node]:
        later = _recurrence(along.back.previous(y.operands[0], 0), cotangent, along.back)
        return [later * along.previous(y, 0), later]

    return Derived(along(accumulators.LINEAR, a, b)[0], [a, b], along.rule(jvp, vjp))


def _split_times(mantissa: Value, exponent: Value, other: Value, other_exponent: Value) -> Value:
    return select(exponent > -math.inf, accumulators.scaled(mantissa * other, exponent + other_exponent), 0)


_product_of_splits = helper(_split_times, cost=7)


def running_product(x: Node, along: Along) -> Node:
    """Its first derivatives multiply the other elements, with the exponents kept apart, and so never divide."""
    if not x.dtype.is_float:
        return along(accumulators.EXACT_PRODUCT, x)[0]

    def earlier(x: Node) -> list[Node]:
        return along(accumulators.SPLIT_PRODUCT, along.previous(x, 1))

    def jvp(y: Derived, tangents: Tangents) -> Node | None:
        if (t := tangents[0]) is None:
            return None
        (x,), (mantissa, exponent) = y.operands, earlier(y.operands[0])
        steps = gate(~equal(t, 0), mantissa * t), where(equal(t, 0), -math.inf, exponent)
        value = _product_of_splits(*along(accumulators.SPLIT_LINEAR, x, *steps), 1, 0)
        return _computed_as(value, _recurrence(x, along.previous(y, 1) * t, along))

    def vjp(y: Derived, cotangent: Node) -> Sequence[Node]:
        (x,), following = y.operands, along.back.previous(y.operands[0], 1)
        absent = where(equal(cotangent, 0), -math.inf, shapes.constant(0, x.dtype))
        value = _product_of_splits(*along.back(accumulators.SPLIT_LINEAR, following, cotangent, absent), *earlier(x))
        return [_computed_as(value, along.previous(y, 1) * _recurrence(following, cotangent, along.back))]

    return Derived(along(accumulators.PRODUCT, x)[0], [x], along.rule(jvp, vjp))


def running_logsumexp(x: Node, along: Along) -> Node:
    def tangent(t: Node, _: Node, x: Node) -> Node:
        """The mean of t, with the weights of each prefix's softmax. No shift changes those, so peaks are constants."""
        peak, rest = along(accumulators.EXPONENTIALS, x)
        kept = weight_below(along.previous(peak, -math.inf), peak)
        kept = where(isnan(kept), 0, kept)  # The sums have the NaN, and so pass it only to the results that it is in.
        weights = with_tangent(weight_below(x, peak), x, lambda t, weights, _: t * weights)
        sums = _computed_as(1 + rest, _recurrence(kept, weights, along))
        mean: Node = _recurrence(kept, weights * t, along) / sums
        return mean

    return with_tangent(along(accumulators.LOGSUMEXP, x)[0], x, tangent)


def running_extreme(accumulator: Accumulator, x: Node, along: Along) -> Node:
    def tangent(t: Node, result: Node, x: Node) -> Node:
        ties, before = attains(x, result), along.previous(result, 0)
        kept = cast(attains(before, result), x.dtype)
        mean: Node = _recurrence(kept, gate(ties, t), along) / _recurrence(kept, cast(ties, x.dtype), along)
        return mean

    return with_tangent(along(accumulator, x)[0], x, tangent)


def _total_type(dtype: DType) -> DType:
    return context.promotion().running_total(dtype)


def _entry(op: str, body: Callable[[Node, Along], Node], result_type: Callable[[DType], DType]) -> Entry:
    def cumulated(x: Node, axis: Any, reverse: Any, dtype: Any = None) -> Node:
        x = shapes.reshape(x, (given(op, x).size,)) if axis is None else given(op, x)
        along = Along(shapes.checked_axis(op, 0 if axis is None else axis, x.ndim), bool(reverse))
        wanted = result_type(x.dtype) if dtype is None else dtypes.parse(op, dtype)
        if (x.dtype.is_complex or wanted.is_complex) and body is not running_sum:
            refuse_complex(op, wanted.paired if wanted.is_complex else x.dtype)
        if x.dtype.is_complex and not wanted.is_complex and wanted is not BOOL:
            raise TypeError(f"{op}: dtype is {wanted}, but x is {x.dtype}; take its real, imag or abs first")
        inside = wanted.working
        if wanted.is_float and x.dtype.is_float:
            inside = max(inside, x.dtype.working, key=lambda each: each.itemsize)
        result = body(cast(x, inside, op), along) if x.size else x
        return cast(result, wanted) if dtype is None else rounded(result, wanted)

    return Entry(op, cumulated)


_cumsum, _cumprod = _entry("cumsum", running_sum, _total_type), _entry("cumprod", running_product, _total_type)
_logcumsumexp = _entry("logcumsumexp", running_logsumexp, quotient_type)
_cummax = _entry("cummax", functools.partial(running_extreme, accumulators.MAX), lambda dtype: dtype)
_cummin = _entry("cummin", functools.partial(running_extreme, accumulators.MIN), lambda dtype: dtype)


@builtin(1)
def cumsum(
    x: Array,
    axis: int | None = None,
    *,
    reverse: bool = False,
    dtype: Any = None,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The sum of each prefix, as accurate as `sum`. It never decreases where x is not negative."""
    call = _cumsum.call
    return call((axis, reverse, dtype), out, accumulate, x)


@builtin(1)
def cumprod(
    x: Array,
    axis: int | None = None,
    *,
    reverse: bool = False,
    dtype: Any = None,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The product of each prefix, which overflows or underflows only where that result does."""
    call = _cumprod.call
    return call((axis, reverse, dtype), out, accumulate, x)


@builtin(1)
def logcumsumexp(
    x: Array, axis: int | None = -1, *, reverse: bool = False, out: Array | None = None, accumulate: bool = False
) -> Array:
    """The `logsumexp` of each prefix."""
    call = _logcumsumexp.call
    return call((axis, reverse), out, accumulate, x)


@builtin(1)
def cummax(
    x: Array, axis: int | None = -1, *, reverse: bool = False, out: Array | None = None, accumulate: bool = False
) -> Array:
    """The greatest element of each prefix, or NaN if it has one. Ties share the gradient evenly."""
    call = _cummax.call
    return call((axis, reverse), out, accumulate, x)


@builtin(1)
def cummin(
    x: Array, axis: int | None = -1, *, reverse: bool = False, out: Array | None = None, accumulate: bool = False
) -> Array:
    """The least element of each prefix, or NaN if it has one. Ties share the gradient evenly."""
    call = _cummin.call
    return call((axis, reverse), out, accumulate, x)
