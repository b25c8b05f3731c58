"""The mean, the variance, the standard deviation and the Euclidean norm.

Each is computed in a unit that its reducer chooses, so that nothing overflows or underflows on the way. A derivative
takes that unit for a constant.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsFloat

from opwright.dispatch.entry import Entry, builtin
from opwright.dtypes import BOOL, INT64, DType
from opwright.ir import shapes
from opwright.ir.differentiate import sum_of
from opwright.ir.elementwise import cast, from_parts
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Rule
from opwright.ir.node import OPS, Node, Tangents
from opwright.maths import exact, moments
from opwright.ops import scaled_sums, wide_integers
from opwright.ops.arithmetic import as_divisor, gate, imag, maximum, real, where
from opwright.ops.define import Array, helper
from opwright.ops.logic import equal
from opwright.ops.reducers import as_given
from opwright.ops.reduction import (
    REDUCTIONS,
    Axes,
    AxisArgument,
    count,
    filled,
    quotient_type,
    real_quotient_type,
    reduce,
    reduction,
    total,
    with_hessian,
)
from opwright.symbolic.size import assumed

_MOST_UNCLAMPED_TERMS = 16  # the sum of so few of the largest numbers is never rounded up, so their mean stays finite

_reciprocal = helper(exact.power_reciprocal)
_unscaled = helper(moments.unscaled_within_range, cost=5)
_central_squares = helper(moments.central_squares, cost=10, types=as_given)
_centre_high = helper(moments.centre_high, cost=2, types=as_given)
_centre_low = helper(moments.centre_low, cost=12, types=as_given)
_scaled_deviation = helper(moments.scaled_deviation, cost=2)
# The weights add up to 0, so the mean changes nothing but the rounding errors, and needs no derivative.
_weighted_gap = helper(
    moments.weighted_gap,
    lambda t, _, x, mean, weight: t * weight,
    None,
    lambda t, _, x, mean, __: t * (x - mean),
    cost=8,
)


def _parts(x: Node) -> list[Node]:
    return [real(x), imag(x)] if x.dtype.is_complex else [x]


def _added(terms: Tangents) -> Node:
    result = sum_of(terms)
    assert result is not None
    return result


def _mean_of_state(x: Node, axes: Axes, state: Sequence[Node]) -> Node:
    def spread(y: Derived, cotangent: Node) -> list[Node]:
        (x,) = y.operands
        return [shapes.broadcast_to(cotangent if cotangent.dtype is BOOL else cotangent / count(x, axes), x.shape)]

    rule = Rule(lambda _, ts: None if ts[0] is None else _mean(ts[0], axes), spread, only_moves=True)
    unit, scaled = state[0], state[1] / count(x, axes)
    is_short = assumed(count(x, axes)) <= _MOST_UNCLAMPED_TERMS
    return Derived(scaled * unit if is_short else _unscaled(scaled, unit), [x], rule)


def _mean(x: Node, axes: Axes) -> Node:
    if not count(x, axes):
        nothing = [filled(part, axes, math.nan) for part in _parts(x)]
        return from_parts(*nothing) if x.dtype.is_complex else nothing[0]
    if not x.dtype.is_complex:
        return _mean_of_state(x, axes, scaled_sums.ELEMENTS(axes, x))
    parts = _parts(x)
    both = scaled_sums.COMPLEX_ELEMENTS(axes, *parts)
    return from_parts(*[_mean_of_state(part, axes, both[i::2]) for i, part in enumerate(parts)])


def _mean_of_integers(x: Node, axes: Axes, dtype: DType) -> Node:
    if count(x, axes) > wide_integers.MOST_TERMS:
        return _mean(cast(x, dtype), axes)
    average: Node = wide_integers.exact_sum(x, axes, dtype) / count(x, axes)
    return average


@reduction(quotient_type, _mean_of_integers)
def mean(x: Node, axes: Axes) -> Node:
    """The arithmetic mean, even if the sum overflows."""
    return _mean(x, axes)


class _Deviations(NamedTuple):
    """Those of a real array from its mean, in a unit."""

    x: Node
    mean: Node
    terms: Node  # how many there are in each row
    unit: Node
    sum_high: Node
    sum_low: Node
    squares: Node  # the sum of their squares

    @classmethod
    def of(cls, x: Node, axes: Axes) -> _Deviations:
        mean, terms = _mean(x, axes), shapes.constant(count(x, axes), INT64)
        unit, squares, squares_low, high, low = scaled_sums.DEVIATIONS(axes, x, mean)
        return cls(x, mean, terms, unit, high, low, _central_squares(squares, squares_low, high, low, terms))

    def times(self, factor: Node) -> Node:
        """They are taken from the true mean, as a pair, and so are right even where they are below its last place."""
        scale = _reciprocal(self.unit)
        centre = self.mean * scale, self.sum_high, self.sum_low, self.terms
        low = gate(~equal(self.squares, 0), _centre_low(*centre))
        product: Node = _scaled_deviation(self.x, scale, _centre_high(*centre), low) * factor
        return product

    def unscaled_times(self, factor: float, axes: Axes) -> Node:
        """(x - mean) * factor. It is linear, and the gradient of a multiple of the variance."""

        def hessian(gradients: Sequence[Node], parts: Sequence[Node], tangents: Sequence[Node]) -> Sequence[Node]:
            return [_Deviations.of(tangents[0], axes).unscaled_times(factor, axes)]

        return with_hessian([self.times(self.unit * factor)], [self.x], axes, hessian)[0]


def _inner(tangents: Tangents, slopes: Sequence[Node], axes: Axes, is_central: bool) -> Node:
    """The tangent of a function with these slopes. If it `is_central`, an offset of the tangents cancels exactly."""
    pairs = [(t, slope) for t, slope in zip(tangents, slopes, strict=True) if t is not None]
    return total(_added([_weighted_gap(t, _mean(t, axes), g) if is_central else t * g for t, g in pairs]), axes)


def _root_of_squares(
    result: Node,
    parts: Sequence[Node],
    axes: Axes,
    saved: Sequence[Node],
    slopes_of: Callable[..., Sequence[Node]],
    divisor: float | None = None,
) -> Node:
    """Gives its derivatives to a norm, or with a `divisor` to a standard deviation.

    `saved` begins with a root and a unit, whose product is the result. `slopes_of(parts, *saved)` has its gradient in
    each part. All derivatives are 0 where the result is.
    """
    is_central = divisor is not None

    def root_tangent(root: Derived, tangents: Tangents) -> Node:
        scale, *slopes = root.saved
        tangent: Node = _inner(tangents, slopes, axes, is_central) * scale
        return tangent

    def hessian(
        slopes: Sequence[Node], parts: Sequence[Node], ts: Sequence[Node], root: Node, scale: Node
    ) -> list[Node]:
        size = Derived(root, parts, Rule(root_tangent), [scale, *slopes])
        if divisor is not None:
            ts = [_Deviations.of(t, axes).unscaled_times(_inverse(divisor), axes) for t in ts]
        along = _inner(ts, slopes, axes, False) * (1 if divisor is None else divisor)
        return [(t - slope * along) / as_divisor(size) * scale for t, slope in zip(ts, slopes, strict=True)]

    def tangent(y: Derived, tangents: Tangents) -> Node:
        root, unit, *others = y.saved
        scale, values = _reciprocal(unit), slopes_of(y.operands, as_divisor(root), unit, *others)
        return _inner(tangents, with_hessian(values, y.operands, axes, hessian, root, scale), axes, is_central)

    return Derived(result, parts, Rule(tangent), saved)


def _norm_slopes(parts: Sequence[Node], size: Node, unit: Node) -> list[Node]:
    return [part * _reciprocal(unit) / size for part in parts]


@reduction(real_quotient_type)
def norm(x: Node, axes: Axes) -> Node:
    """The Euclidean norm, with no overflow or underflow on the way. Its gradient at 0 is 0."""
    parts = _parts(x)
    if not count(x, axes):
        return filled(parts[0], axes, 0)
    unit, squares, _ = scaled_sums.SQUARES(axes, *parts)
    root = OPS["sqrt"](squares)
    return _root_of_squares(root * unit, parts, axes, [root, unit], _norm_slopes)


def _inverse(divisor: float) -> float:
    return 1 / divisor if divisor else math.inf


def _variance(x: Node, axes: Axes, divisor: float) -> Node:
    def tangent(y: Derived, tangents: Tangents) -> Node:
        return _inner(tangents, [_Deviations(*y.saved).unscaled_times(2 * _inverse(divisor), axes)], axes, True)

    def of_part(part: Node) -> Node:
        spread = _Deviations.of(part, axes)
        return Derived(spread.squares / divisor * spread.unit * spread.unit, [part], Rule(tangent), spread)

    return _added([of_part(part) for part in _parts(x)])


def _in_one_unit(spreads: Sequence[_Deviations]) -> tuple[Node, list[Any]]:
    """That of the parts of complex numbers, and the ratio of each part's own to it. A constant part has no say."""
    if len(spreads) == 1:
        return spreads[0].unit, [1]
    least = 2.0 ** (1 - spreads[0].unit.dtype.bias)
    units = [where(equal(spread.squares, 0), least, spread.unit) for spread in spreads]
    unit = maximum(*units)
    return unit, [own * _reciprocal(unit) for own in units]


def _standard_deviation(x: Node, axes: Axes, divisor: float) -> Node:
    parts = _parts(x)
    spreads = [_Deviations.of(part, axes) for part in parts]
    unit, ratios = _in_one_unit(spreads)
    pairs = list(zip(spreads, ratios, strict=True))
    root = OPS["sqrt"](_added([spread.squares * ratio * ratio for spread, ratio in pairs]) / divisor)
    is_bounded = len(parts) == 1 and divisor >= count(x, axes)

    def slopes_of(parts: Sequence[Node], size: Node, unit: Node, *saved: Node) -> Sequence[Node]:
        each = len(_Deviations._fields)
        spreads = [_Deviations(*saved[start : start + each]) for start in range(0, len(saved), each)]
        pairs = zip(spreads, _in_one_unit(spreads)[1], strict=True)
        return [spread.times(ratio / (size * divisor)) for spread, ratio in pairs]

    result = _unscaled(root, unit) if is_bounded else root * unit
    saved = [root, unit, *[node for spread in spreads for node in spread]]
    return _root_of_squares(result, parts, axes, saved, slopes_of, divisor)


def _spread(op: str, of_elements: Callable[[Node, Axes, float], Node]) -> Entry:
    def function(x: Node, axis: Any, keepdims: Any, ddof: Any, dtype: Any) -> Node:
        def body(x: Node, axes: Axes) -> Node:
            divisor = max(count(x, axes) - float(ddof), 0)
            if not count(x, axes):
                return filled(_parts(x)[0], axes, 0 if divisor else math.nan)
            return of_elements(x, axes, divisor)

        def of_integers(x: Node, axes: Axes, dtype: DType) -> Node:
            return body(wide_integers.less_first(x, axes, dtype), axes)

        if not isinstance(ddof, SupportsFloat):
            raise TypeError(f"{op}: ddof must be a real number, but it is {ddof!r}")
        return reduce(op, body, x, axis, keepdims, dtype, of_integers)

    return Entry(op, function)


REDUCTIONS.update(var=real_quotient_type, std=real_quotient_type)
_var, _std = _spread("var", _variance), _spread("std", _standard_deviation)


def _corrected(op: str, ddof: Any, correction: Any) -> Any:
    if ddof:
        raise ValueError(f"{op}: ddof and correction are the same parameter; pass one of them")
    return correction


@builtin(1)
def var(
    x: Array,
    axis: AxisArgument = None,
    *,
    keepdims: bool = False,
    ddof: float = 0,
    dtype: Any = None,
    correction: float | None = None,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The sum of squared deviations from the mean, over the count less `ddof`, also called `correction`."""
    call = _var.call
    return call(
        (axis, keepdims, ddof if correction is None else _corrected("var", ddof, correction), dtype), out, accumulate, x
    )


@builtin(1)
def std(
    x: Array,
    axis: AxisArgument = None,
    *,
    keepdims: bool = False,
    ddof: float = 0,
    dtype: Any = None,
    correction: float | None = None,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The square root of `var`, even if that overflows or underflows. Its gradient on constant data is 0."""
    call = _std.call
    return call(
        (axis, keepdims, ddof if correction is None else _corrected("std", ddof, correction), dtype), out, accumulate, x
    )
