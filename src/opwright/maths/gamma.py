"""The gamma function, its logarithm and their first derivatives.

Each has three ranges that share one table. Below 1/2 it holds the function of 1 + x, and the pole is added. Up to 5 it
holds the function itself, about its zeros where it has any. From there it holds what Stirling's formula leaves over.
A negative argument is reflected.
"""

from __future__ import annotations

import math

from opwright.maths import exp, half_turns, textbook
from opwright.maths.exact import fast_two_sum, pair_product, quotient, two_product, two_sum
from opwright.maths.log import log1p, log_pair, precise_log
from opwright.maths.pieces import Grid, Piece, piece
from opwright.maths.scalar import Value, copysign, floor, fma, greater, ldexp, lesser, lookup, rarely, select

GRID: Grid = Grid(rate=0.25, start=0.375, joins_x=True)
SMALL_PIECES = 2
_BEYOND_RANGE = {32: 48.0, 64: 192.0}  # by the type's bits; gamma overflows before this, and underflows before minus it
_FACTORIALS = [float(math.factorial(max(n - 1, 0))) for n in range(32)]


def _is_small(size: Value) -> Value:
    return ~GRID.is_from(SMALL_PIECES, size)


def _tabled(name: str, size: Value) -> Piece:
    return piece(f"gamma.{name}", GRID, size, 1 / size)


def _by_range(size: Value, small: Value | float, middle: Value | float, far: Value | float) -> Value:
    return select(GRID.is_far(size), far, select(_is_small(size), size.like(small), middle))


def _is_ordinary(x: Value) -> Value:
    return (x > 0) & (x < math.inf)


def _log_less_one(size: Value) -> Value:
    high, low = log_pair(size)
    return (high - 1) + low


def lgamma(x: Value) -> Value:
    size = abs(x)
    high, low = log_pair(size)
    weight = _by_range(size, -1, 0, size - 0.5)
    factor, rest = select(GRID.is_far(size), high - 1, high), fma(weight, low, _tabled("LGAMMA", size).value)
    result = fma(weight, factor, rest)

    r = abs(half_turns.remainder(x))
    sine, sine_low = log_pair(*half_turns.sine_pair(r))
    of_next, error = two_sum(result, high)
    reflected = -((sine + of_next) + ((fma(weight, factor, -result) + rest) + (error + (low + sine_low))))
    edge = select(r > 0, reflected, select(x.eq(x), math.inf, x))
    return rarely(~_is_ordinary(x), edge, result)


def _stirling(size: Value) -> tuple[Value, Value]:
    """(x - 1/2) log(x) - x in two parts, for x from 5."""
    logarithm, logarithm_low = precise_log(size)
    product, product_low = two_product(size - 0.5, logarithm)
    high, low = fast_two_sum(product, -size)
    return high, low + fma(size - 0.5, logarithm_low, product_low)


def _as_computed(x: Value, result: Value) -> Value:
    return result


@textbook.form(_as_computed)
def _exact_at_integers(x: Value, result: Value) -> Value:
    index = (x + 2.0**x.dtype.fraction_bits).bits
    is_listed = floor(x).eq(x) & (x > 0) & (x < len(_FACTORIALS))
    return rarely(is_listed, lookup(_FACTORIALS, index, x.dtype), result)


def gamma(x: Value) -> Value:
    """A tabled factor times an exponential, whose argument needs more bits than the type has."""
    size = lesser(_BEYOND_RANGE[x.dtype.bits], abs(x))
    is_far, is_small, tabled = GRID.is_far(size), _is_small(size), _tabled("GAMMA", size)
    high, low = (select(is_far, select(x < 0, -part, part), 0) for part in _stirling(size))
    growth = exp.power(high, low)
    result = select(is_small, tabled.value / x, growth.times(tabled.value))

    r = half_turns.remainder(x)
    bottom = pair_product(pair_product(tabled.pair, (select(is_small, 1, size), x.like(0))), half_turns.sine_pair(r))
    ratio, ratio_low = quotient(fast_two_sum(growth.head, growth.head * growth.rest), bottom)
    reflected = half_turns.with_parity(x, ldexp(ratio + ratio_low, growth.n))
    edge = select(size < 2.0**-60, 1 / x, select(r.eq(0), math.nan, reflected))
    return _exact_at_integers(x, rarely(x <= 0, edge, result))


def digamma(x: Value) -> Value:
    size, r = abs(x), half_turns.remainder(x)
    high, low = log_pair(size)
    tabled = _tabled("DIGAMMA", size).value
    result = _by_range(size, tabled - 1 / size, tabled, high + (low + tabled))

    of_next = select(GRID.is_far(size), high, tabled), _by_range(size, 0, 1 / size, low + (tabled + 1 / size))
    cotangent, cotangent_low = half_turns.cotangent(r)
    reflected = select(r.eq(0), math.nan, (of_next[0] - cotangent) + (of_next[1] - cotangent_low))
    edge = select(x < 0, reflected, select(x.eq(0), -1 / x, x))
    return rarely(~_is_ordinary(x), edge, result)


def trigamma(x: Value) -> Value:
    size = abs(x)
    inverse, tabled = 1 / size, _tabled("TRIGAMMA", size).value
    result = _by_range(size, fma(inverse, inverse, tabled), tabled, inverse * tabled)
    of_next = select(_is_small(size), tabled, fma(-inverse, inverse, result))
    cosecant = 1 / half_turns.sine(half_turns.remainder(x))
    return rarely(x < 0, select(x.eq(-math.inf), math.inf, fma(cosecant, cosecant, -of_next)), result)


def _are_far(x: Value, y: Value) -> Value:
    """Whether both are positive and in the range of Stirling's formula."""
    return GRID.is_far(x) & GRID.is_far(y)


def _without_poles(low: Value, high: Value) -> Value:
    """At integers of either sign whose sum is not positive, the poles of the beta function cancel, and it is
    ±beta(1 - low - high, high).
    """
    cancels = half_turns.remainder(low).eq(0) & floor(high).eq(high) & (high > 0) & (low + high <= 0)
    return select(cancels, 1 - low - high, low)


def betaln(a: Value, b: Value) -> Value:
    """Where Stirling's formula holds, the terms that would cancel are left out of the three logarithms."""
    first, second = _without_poles(lesser(a, b), greater(b, a)), greater(b, a)
    p, q = lesser(first, second), greater(second, first)
    total = p + q
    plain = lgamma(p) + (lgamma(q) - lgamma(total))

    growth = log1p(p / q)
    left_over = _tabled("LGAMMA", abs(q)).value - _tabled("LGAMMA", abs(total)).value
    common = fma(0.5 - q, growth, fma(-p, growth, left_over))
    one_far = fma(-p, _log_less_one(abs(q)), lgamma(p)) + common
    (p_high, p_low), (q_high, q_low) = log_pair(abs(p)), log_pair(abs(q))
    of_p = fma(-0.5, _log_less_one(abs(p)), _tabled("LGAMMA", abs(p)).value)
    both_far = fma(p, (p_high - q_high) + (p_low - q_low), of_p + common)

    result = select(_are_far(q, total), select(GRID.is_far(p), both_far, one_far), plain)
    is_pole = (floor(p).eq(p) & (p <= 0)) | (floor(q).eq(q) & (q <= 0))
    edge = select(is_pole, math.inf, select(q.eq(math.inf), copysign(math.inf, -p), result))
    return rarely(~((p > 0) & (q < math.inf)) | a.ne(a) | b.ne(b), select(a.eq(a) & b.eq(b), edge, math.nan), result)


def betaln_slope(a: Value, b: Value) -> Value:
    """digamma(a) - digamma(a + b), without the logarithms that cancel for a large a."""
    total = a + b
    left_over = _tabled("DIGAMMA", abs(a)).value - _tabled("DIGAMMA", abs(total)).value
    return select(_are_far(a, total), left_over - log1p(b / a), digamma(a) - digamma(total))
