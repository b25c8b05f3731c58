"""Sums, extremes, moments and norms."""

from __future__ import annotations

import builtins
import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from opwright import dtypes
from opwright.dispatch.entry import Entry, builtin
from opwright.dtypes import BOOL, INT32, INT64, DType
from opwright.ir import context, shapes
from opwright.ir.cotangents import Cotangent, gathered
from opwright.ir.elementwise import cast, from_parts, given, rounded
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Rule, with_tangent
from opwright.ir.node import Node, Tangents
from opwright.ir.reducer import Reducer
from opwright.ops import reducers
from opwright.ops.arithmetic import gate, imag, real, where
from opwright.ops.define import Array, like
from opwright.ops.logic import equal, isnan
from opwright.symbolic.size import assumed

Axes: TypeAlias = tuple[int, ...]
AxisArgument: TypeAlias = int | Sequence[int] | None
Body: TypeAlias = Callable[..., Node]  # (x, axes) -> the result, with the reduced axes kept
OfIntegers: TypeAlias = Callable[[Node, Axes, DType], Node]  # the same, computed in a floating type

# (the gradients, the parts of the operand, their tangents, *what was saved) -> the tangents of the gradients
Hessian: TypeAlias = Callable[..., Sequence[Node]]

_MOST_PLAIN_TERMS = 16  # so few lose too little to rounding to need a compensated sum

REDUCTIONS: dict[str, Callable[[DType], DType]] = {}  # the result's type for each
NAN_REDUCTIONS: dict[str, Callable[[DType], DType]] = {}  # the same, once `nans.py` has been imported
RESULT_TYPES = ChainMap(REDUCTIONS, NAN_REDUCTIONS)


class Reduction(Protocol):
    def __call__(
        self,
        x: Array,
        axis: AxisArgument = None,
        *,
        keepdims: bool = False,
        dtype: Any = None,
        out: Array | None = None,
        accumulate: bool = False,
    ) -> Array: ...


def count(x: Node, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def filled(x: Node, axes: Axes, number: float) -> Node:
    """The result of a reduction over nothing. It depends on x, or an empty batch would break a host's autograd."""
    result = shapes.constant(number, x.dtype, shapes.reduced_shape(x.shape, axes))
    return Derived(result, [x], Rule(lambda *_: None, lambda y, _: [shapes.zeros_like(y.operands[0])]))


def reduce(
    op: str, body: Body, x: Node, axis: Any, keepdims: Any, dtype: Any, of_integers: OfIntegers | None = None
) -> Node:
    """Check the arguments, and run `body` in the more precise of the input's and the result's type.

    `of_integers` runs instead if that type is floating, and would round the integers of the input.
    """
    axes = shapes.checked_axes(op, axis, given(op, x).ndim)
    natural = RESULT_TYPES[op](x.dtype)
    wanted = natural if dtype is None else dtypes.parse(op, dtype)
    if natural is BOOL and wanted is not BOOL:
        return rounded(reduce(op, body, x, axis, keepdims, None), wanted)
    if wanted is not natural and not wanted.is_inexact and RESULT_TYPES[op](INT64) is not INT64:
        raise TypeError(f"{op}: dtype is {wanted}, but the result is floating; use a floating type")
    inside = wanted
    if wanted.is_float and x.dtype.is_float:
        inside = builtins.max(wanted.working, x.dtype.working, key=lambda each: each.itemsize)
    if x.dtype.is_complex and wanted is not BOOL:
        if not (wanted.is_complex or (wanted.is_float and natural.is_float)):
            raise TypeError(f"{op}: dtype is {wanted}, but x is {x.dtype}; take its real, imag or abs first")
        inside = builtins.max(wanted.paired, x.dtype, key=lambda each: each.itemsize)
    floating = inside.working.part
    if of_integers and x.dtype.is_integer and x.number is None and x.size and x.dtype.bits > floating.fraction_bits:
        result = of_integers(x, axes, floating)
    else:
        result = body(cast(x, inside.working, op), axes)
    result = cast(result, wanted) if dtype is None else rounded(result, wanted)
    return result if keepdims else shapes.without_axes(result, axes)


def reduction(
    result_type: Callable[[DType], DType], of_integers: OfIntegers | None = None
) -> Callable[[Body], Reduction]:
    def define(body: Body) -> Reduction:
        name = body.__name__
        (NAN_REDUCTIONS if name.startswith("nan") else REDUCTIONS)[name] = result_type
        entry = Entry(name, lambda x, axis, keepdims, dtype: reduce(name, body, x, axis, keepdims, dtype, of_integers))

        def op(
            x: Array,
            axis: AxisArgument = None,
            *,
            keepdims: bool = False,
            dtype: Any = None,
            out: Array | None = None,
            accumulate: bool = False,
        ) -> Array:
            call = entry.call
            return call((axis, keepdims, dtype), out, accumulate, x)

        public: Reduction = builtin(1)(like(op, body))
        return public

    return define


def total_type(dtype: DType) -> DType:
    return context.promotion().total(dtype)


def quotient_type(dtype: DType) -> DType:
    return context.promotion().quotient(dtype)


def real_quotient_type(dtype: DType) -> DType:
    return quotient_type(dtype).part


def total(x: Node, axes: Axes) -> Node:
    """The sum, with the axes kept."""
    if not count(x, axes):
        return filled(x, axes, 0)
    if x.dtype.is_complex:
        return from_parts(*two_totals(real(x), imag(x), axes))
    is_long = x.dtype.is_float and assumed(count(x, axes)) > _MOST_PLAIN_TERMS
    reducer = reducers.LONG_SUM if is_long else reducers.SUM
    return _as_sum((reducers.ANY if x.dtype is BOOL else reducer)(axes, x)[0], x, axes)


def two_totals(x: Node, y: Node, axes: Axes) -> list[Node]:
    """Those of two floating arrays of one shape, in one pass."""
    sums = reducers.LONG_SUMS(axes, x, y)
    return [_as_sum(sums[0], x, axes), _as_sum(sums[1], y, axes)]


def _as_sum(result: Node, x: Node, axes: Axes) -> Node:
    rule = Rule(
        lambda _, tangents: None if tangents[0] is None else total(tangents[0], axes),
        lambda y, cotangent: [shapes.broadcast_to(cotangent, y.operands[0].shape)],
        only_moves=True,
    )
    return Derived(result, [x], rule)


def rule_by_rows(
    axes: Axes, jvp: Callable[[Derived, Tangents], Node | None], vjp: Callable[[Derived, Node], Sequence[Node]]
) -> Rule:
    """For a function that mixes the elements along `axes`. A row of which nothing is selected gets exactly 0."""

    def masked_vjp(y: Derived, ct: Cotangent) -> Sequence[Cotangent]:
        assert ct.mask is not None
        mask = gathered(shapes.broadcast_to(ct.mask, ct.value.shape), axes)
        return [Cotangent(where(mask, share, 0), mask) for share in vjp(y, ct.value)]

    return Rule(jvp, vjp, masked_vjp=masked_vjp)


def with_hessian(
    gradients: Sequence[Node], parts: Sequence[Node], axes: Axes, hessian: Hessian, *saved: Node
) -> list[Node]:
    """Gives a derivative to the gradients of a reduction in each part of its operand.

    A Hessian is its own transpose, so both directions take the same steps, and have the same accuracy.
    """
    count = len(parts)

    def rule(position: int) -> Rule:
        def times(y: Derived, tangents: Tangents) -> Sequence[Node]:
            values, others = y.saved[:count], y.saved[count:]
            ruled = with_hessian(values, y.operands, axes, hessian, *others)
            ruled[position] = y
            filled = [shapes.zeros_like(x) if t is None else t for t, x in zip(tangents, y.operands, strict=True)]
            return hessian(ruled, y.operands, filled, *others)

        return rule_by_rows(
            axes,
            lambda y, tangents: times(y, tangents)[position],
            lambda y, ct: times(y, [ct if i == position else None for i in range(count)]),
        )

    return [Derived(value, parts, rule(position), (*gradients, *saved)) for position, value in enumerate(gradients)]


@reduction(total_type)
def sum(x: Node, axes: Axes) -> Node:
    """The sum, at least as accurate as pairwise summation along every axis."""
    return total(x, axes)


def _require_elements(op: str, x: Node, axes: Axes) -> None:
    if not count(x, axes):
        raise ValueError(f"{op}: there are no elements along the axes {axes} of the shape {x.shape}")


def attains(x: Node, extreme: Node) -> Node:
    """Where x has the value that a maximum or a minimum took."""
    found: Node = equal(x, extreme) | isnan(x)
    return found


def _extreme(reducer: Reducer, x: Node, axes: Axes) -> Node:
    def tangent(t: Node, result: Node, x: Node) -> Node:
        ties = attains(x, result)
        mean: Node = total(gate(ties, t), axes) / total(cast(ties, x.dtype), axes)
        return mean

    _require_elements(reducer.name, x, axes)
    if x.dtype is BOOL:  # which may end early
        return total(x, axes) if reducer is reducers.MAX else ~total(~x, axes)
    return with_tangent(reducer(axes, x)[0], x, tangent)


@reduction(lambda dtype: dtype)
def max(x: Node, axes: Axes) -> Node:
    """The greatest element, or NaN if there is one. Ties share the gradient evenly."""
    return _extreme(reducers.MAX, x, axes)


@reduction(lambda dtype: dtype)
def min(x: Node, axes: Axes) -> Node:
    """The least element, or NaN if there is one. Ties share the gradient evenly."""
    return _extreme(reducers.MIN, x, axes)


@reduction(lambda dtype: BOOL)
def any(x: Node, axes: Axes) -> Node:
    """Whether any element is not 0."""
    return total(x, axes)


@reduction(lambda dtype: BOOL)
def all(x: Node, axes: Axes) -> Node:
    """Whether no element is 0."""
    return ~total(~x, axes)


def _position(reducer: Reducer, x: Node, axis: Any, keepdims: Any) -> Node:
    axes = tuple(sorted(shapes.checked_axes(reducer.name, axis, given(reducer.name, x).ndim)))
    _require_elements(reducer.name, x, axes)
    shape = tuple(n if i in axes else 1 for i, n in enumerate(x.shape))
    narrow = INT32 if count(x, axes) <= INT32.largest and x.dtype.itemsize < 8 else INT64  # which fills more lanes
    position = cast(reducer(axes, x, cast(shapes.reshape(shapes.iota((count(x, axes),), 0), shape), narrow))[1], INT64)
    return position if keepdims else shapes.without_axes(position, axes)


_argmax = Entry("argmax", lambda *arguments: _position(reducers.ARGMAX, *arguments))
_argmin = Entry("argmin", lambda *arguments: _position(reducers.ARGMIN, *arguments))


@builtin(1)
def argmax(
    x: Array, axis: AxisArgument = None, *, keepdims: bool = False, out: Array | None = None, accumulate: bool = False
) -> Array:
    """The position of the first NaN or else of the first greatest element, counted by rows over the axes."""
    call = _argmax.call
    return call((axis, keepdims), out, accumulate, x)


@builtin(1)
def argmin(
    x: Array, axis: AxisArgument = None, *, keepdims: bool = False, out: Array | None = None, accumulate: bool = False
) -> Array:
    """The position of the first NaN or else of the first least element, counted by rows over the axes."""
    call = _argmin.call
    return call((axis, keepdims), out, accumulate, x)
