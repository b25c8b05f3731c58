"""The reducers behind the reductions."""

from __future__ import annotations

import math
from collections.abc import Callable

from opwright.dtypes import FLOAT32, INT64, DType
from opwright.graph.reducer import Monoid, Reducer, State, monoid
from opwright.maths import combine, exp, scalar
from opwright.maths.exact import two_sum
from opwright.maths.scalar import Value, greater, lesser, select


def _lowest(dtype: DType) -> float:
    return -math.inf if dtype.is_float else dtype.smallest


def _highest(dtype: DType) -> float:
    return math.inf if dtype.is_float else dtype.largest


_SUM = monoid(lambda dtype: 0, combine.add)
_PRODUCT = monoid(lambda dtype: 1, combine.multiply)
# These two may drop a NaN, which makes them one instruction.
_GREATEST = monoid(_lowest, lambda total, term: greater(term, total))
_LEAST = monoid(_highest, lambda total, term: lesser(term, total))
_ANY_NAN = monoid(lambda dtype: 0, lambda total, term: select(term.ne(term), term, total))


def _plain(name: str, kind: Monoid, steps: int) -> Reducer:
    return Reducer(name, kind.fold, kind.combine, steps)


def _compensated(a: State, b: State) -> State:
    """The sum of two (high, low) pairs. `low` is NaN once `high` is not finite."""
    high, error = two_sum(a[0], b[0])
    return high, error + (a[1] + b[1])


def _renormalised(pair: State) -> State:
    """Keeps `low` small over millions of merges, in which its own rounding errors would add up."""
    high = select(abs(pair[0]) < math.inf, pair[0] + pair[1], pair[0])
    return high, pair[1] - (high - pair[0])


def _interleaved(a: State, b: State) -> State:
    return [item for pair in zip(a, b, strict=True) for item in pair]


SUM = _plain("sum", _SUM, 256)  # for integers, and for a few terms
# Runs of 16, as in NumPy's pairwise sum; then pairwise across lanes, and without loss across tiles.
LONG_SUM = Reducer("long_sum", lambda x: (*_SUM.fold(x), x.like(0)), lambda a, b: _renormalised(_compensated(a, b)), 16)
# Two of those in one pass, for the parts of complex numbers. The state has both high parts first.
LONG_SUMS = Reducer(
    "long_sums",
    lambda x, y: _interleaved(LONG_SUM.tile(x), LONG_SUM.tile(y)),
    lambda a, b: _interleaved(LONG_SUM.merge(a[::2], b[::2]), LONG_SUM.merge(a[1::2], b[1::2])),
    LONG_SUM.steps,
    2,
)
PRODUCT = _plain("prod", _PRODUCT, 256)
PEAK = _plain("peak", _GREATEST, 64)


def _extreme(kind: Monoid, x: Value) -> Value:
    (found,) = kind.fold(x)
    if not x.dtype.is_float:
        return found
    (nan,) = _ANY_NAN.fold(x)
    return select(nan.ne(nan), nan, found)


MAX = Reducer("max", lambda x: [_extreme(_GREATEST, x)], lambda a, b: [combine.maximum(a[0], b[0])], 32, 3)
MIN = Reducer("min", lambda x: [_extreme(_LEAST, x)], lambda a, b: [combine.minimum(a[0], b[0])], 32, 3)


def _position_of(name: str, kind: Monoid, beats: Callable[[Value, Value], Value]) -> Reducer:
    """The state is (the extreme, its first position). NaN beats everything."""

    def tile(x: Value, position: Value) -> State:
        found = _extreme(kind, x)
        return found, *_LEAST.fold(select(x.eq(found) | x.ne(x), position, position.dtype.largest))

    def merge(a: State, b: State) -> State:
        def wins(p: State, q: State) -> Value:
            return beats(p[0], q[0]) | (p[0].ne(p[0]) & q[0].eq(q[0]))

        keep = wins(a, b) | (~wins(b, a) & (a[1] < b[1]))
        return select(keep, a[0], b[0]), select(keep, a[1], b[1])

    return Reducer(name, tile, merge, 32, 7)


ARGMAX = _position_of("argmax", _GREATEST, Value.__gt__)
ARGMIN = _position_of("argmin", _LEAST, Value.__lt__)


def _exponentials(x: Value) -> State:
    """(maximum, high, low), where the last two add up to the sum of exp(x - maximum).

    Elements equal to the maximum are counted apart, so that terms far below it are not lost beside their 1.
    """
    (peak,) = _GREATEST.fold(x)
    scale = 2.0 ** (64 if x.dtype is FLOAT32 else 256)
    ties = x.eq(peak)
    (count,) = _SUM.fold(select(ties, 1, x.like(0)))
    (rest,) = _SUM.fold(select(ties, 0, exp.exp_nonpositive(x - peak, scale)))
    return peak, *two_sum(count, rest * (1 / scale))


def _scaled_into(a: State, b: State, factor: Callable[[Value], Value]) -> State:
    """Merge two (level, high, low) states. `factor` scales the sums of the one whose level is lower by a gap."""
    leads = a[0] >= b[0]
    top, other = ([select(leads, p, q) for p, q in zip(*pair, strict=True)] for pair in ((a, b), (b, a)))
    scale = factor(select(a[0].eq(b[0]), 0, other[0] - top[0]))
    return top[0], *_renormalised(_compensated(top[1:], (other[1] * scale, other[2] * scale)))


LOGSUMEXP = Reducer("logsumexp", _exponentials, lambda a, b: _scaled_into(a, b, exp.exp_nonpositive), 32, 18)


def _binade(x: Value) -> Value:
    """The exponent of x, or that of the nearest normal number whose reciprocal is normal too."""
    limit = 2.0 ** (x.dtype.bias - 1)
    return scalar.exponent(lesser(greater(abs(x), 1 / limit), limit))


def _squares(x: Value) -> State:
    """(e, high, low), where the last two add up to the sum of (x / 2**e)**2."""
    binade = _binade(_GREATEST.fold(abs(x))[0])
    scaled = x * scalar.ldexp(x.like(1), -binade)
    return binade, *_SUM.fold(scaled * scaled), x.like(0)


SQUARES = Reducer(
    "squares",
    _squares,
    lambda a, b: _scaled_into(a, b, lambda gap: scalar.ldexp(gap.like(1), greater(2 * gap, 1 - gap.dtype.bias))),
    16,
    5,
)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """(m, e) with x = m * 2**e and 1 <= |m| < 2; a zero, an infinity or NaN stays itself."""
    least = 1 - x.dtype.bias - x.dtype.fraction_bits
    exponent = lesser(greater(scalar.exponent(x), least), x.dtype.bias)
    return scalar.ldexp(x, -exponent), exponent


def _settled(product: State) -> State:
    mantissa, exponent = split_exponent(product[0])
    return mantissa, product[1] + exponent.to(product[1].dtype)


_SCALED_PRODUCT = Monoid(lambda dtype: (1, 0), lambda a, b: (a[0] * b[0], a[1] + b[1]), _settled)


def _factors(x: Value) -> State:
    """(mantissa, exponent), so that no order of the factors overflows or underflows on the way."""
    mantissa, exponent = _settled(_SCALED_PRODUCT.fold(*split_exponent(x)))
    return mantissa, exponent.to(INT64)


# 96 mantissas are below 2**96, which leaves room to combine accumulators that have been settled with one that has not.
SCALED_PRODUCT = Reducer("scaled_prod", _factors, lambda a, b: _settled(_SCALED_PRODUCT.combine(a, b)), 96, 6)
