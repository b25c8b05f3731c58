"""Reducers for sums that neither overflow nor underflow: of elements, of squares, and of deviations from a mean.

A state is a unit, which is a power of two, and then each sum as a (high, low) pair. The elements are divided by the
unit before they are squared or added. Each reducer first guesses that a unit of 1 will do, as it nearly always does.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from opwright.dtypes import INT64
from opwright.ir import shapes
from opwright.ir.node import Node
from opwright.ir.reducer import Monoid, Reducer, State
from opwright.maths import textbook
from opwright.maths.exact import as_pair, is_beyond, power_below, power_reciprocal
from opwright.maths.scalar import Value, fma, greater, rarely_each, select
from opwright.ops.define import helper
from opwright.ops.reducers import LONG_SUM, PEAK, SUM, as_given, multiplied, paired

_HEADROOM = 2.0**64  # more than any array has elements


def _sum(x: Value) -> Value:
    return SUM.tile(x)[0]


def _peak(*parts: Value) -> Value:
    return PEAK.tile(functools.reduce(greater, map(abs, parts)))[0]


def _state(unit: Value, *sums: Value) -> State:
    return unit, *[item for total in sums for item in (total, total.like(0))]


def _rescaled(state: State, unit: Value, powers: Sequence[int]) -> State:
    """The sums in a unit that is at least as large as their own."""
    ratio = state[0] * power_reciprocal(unit)
    return [functools.reduce(operator.mul, [ratio] * powers[i // 2], item) for i, item in enumerate(state[1:])]


def _repeated_low(high: Value, low: Value, times: Value) -> Value:
    head, tail = as_pair(times, high.dtype)
    return fma(high, head, -(high * head)) + fma(high, tail, low * head)


_low_of_repeats = helper(_repeated_low, cost=5, types=as_given)


def _repeated(state: Sequence[Node], times: int) -> Sequence[Node]:
    """The products keep their rounding errors, since a variance is a difference of two of them."""
    repeated = [state[0]]
    for high, low in zip(state[1::2], state[2::2], strict=True):
        repeated += [*multiplied([high], times), _low_of_repeats(high, low, shapes.constant(times, INT64))]
    return repeated


def _scaled_sums(
    name: str, tile: Callable[..., State], guess: Callable[..., State], powers: Sequence[int], cost: int
) -> Reducer:
    """Each sum is of one of the `powers` of the elements."""

    def merge(a: State, b: State) -> State:
        unit = greater(a[0], b[0])
        rescaled = [*_rescaled(a, unit, powers), *_rescaled(b, unit, powers)]
        items, half = rarely_each(a[0].ne(b[0]), rescaled, [*a[1:], *b[1:]]), len(a) - 1
        sums = [LONG_SUM.merge(items[i : i + 2], items[half + i : half + i + 2]) for i in range(0, half, 2)]
        return unit, *[item for pair in sums for item in pair]

    return Reducer(name, tile, merge, LONG_SUM.steps, cost, guess=guess, guesses_when_short=True, repeated=_repeated)


def _plain_elements(x: Value) -> State:
    total = _sum(x)
    return *_state(x.like(1), total), ~(abs(total) < 2.0**x.dtype.bias / _HEADROOM)


def _elements(x: Value) -> State:
    """Scaling would round the tiniest elements, so it serves only where the plain sum has grown too large."""
    _, plain, _, is_large = _plain_elements(x)
    return _state(select(is_large, _HEADROOM, x.like(1)), select(is_large, _sum(x * (1 / _HEADROOM)), plain))


def _sum_of_squares(*parts: Value) -> Value:
    return _sum(functools.reduce(operator.add, [part * part for part in parts]))


def _unless_negligible(x: Value, unit: Value) -> Value:
    """A square that is subnormal adds nothing, and takes many times as long."""
    return select(abs(x) < unit * 2.0 ** (1 - x.dtype.bias // 2), 0, x)


def _is_unsafe(squares: Value) -> Value:
    """Within this range no square has overflowed, none that has underflowed matters, and states merge safely."""
    return is_beyond(squares, squares.dtype.bias // 2)


def _plain_squares(*parts: Value) -> State:
    total = _sum_of_squares(*parts)
    return *_state(total.like(1), total), _is_unsafe(total)


def _squares(*parts: Value) -> State:
    unit = power_below(_peak(*parts))
    return _state(unit, _sum_of_squares(*[_unless_negligible(part, unit) * power_reciprocal(unit) for part in parts]))


# Of (x * x, x). With `fma` both sums take as few instructions as the squares alone would.
_MOMENTS = Monoid(
    lambda dtype: (0, 0), lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda a, b: (fma(b[1], b[1], a[0]), a[1] + b[1])
)


@textbook.form(lambda x: (_sum_of_squares(x), _sum(x)))
def _moments(x: Value) -> tuple[Value, Value]:
    squares, total = _MOMENTS.fold(x * x, x)
    return squares, total


def _plain_deviations(x: Value, mean: Value) -> State:
    squares, total = _moments(x - mean)
    return *_state(x.like(1), squares, total), _is_unsafe(squares)


def _deviations(x: Value, mean: Value) -> State:
    """x - mean may overflow, so both are scaled first. The unit is never so far below the mean that this overflows."""
    unit = power_below(_peak(x - mean, mean * 2.0 ** -(x.dtype.fraction_bits + 2)))
    scale = power_reciprocal(unit)
    return _state(unit, *_moments(fma(x, scale, -(mean * scale))))


ELEMENTS = _scaled_sums("scaled_sum", _elements, _plain_elements, [1], 1)
COMPLEX_ELEMENTS = paired(ELEMENTS)
SQUARES = _scaled_sums("squares", _squares, _plain_squares, [2], 3)  # of one operand, or of two parts together
DEVIATIONS = _scaled_sums("deviations", _deviations, _plain_deviations, [2, 1], 4)  # their squares, and themselves
