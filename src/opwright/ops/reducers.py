"""The reducers behind the reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import TypeVar

from opwright.dtypes import ALL, FLOAT32, INT64, UINT8, DType
from opwright.ir import shapes
from opwright.ir.elementwise import Elementwise, same
from opwright.ir.kinds import Map
from opwright.ir.node import Node
from opwright.ir.reducer import Monoid, Reducer, State, monoid
from opwright.maths import combine, exp, scalar
from opwright.maths.exact import is_beyond, two_sum
from opwright.maths.scalar import Value, greater, lesser, rarely_each, select

_Item = TypeVar("_Item")

_SUM = monoid(lambda dtype: 0, combine.add)
_PRODUCT = monoid(lambda dtype: 1, combine.multiply)
# These two may drop a NaN, which makes them one instruction.
_GREATEST = monoid(lambda dtype: dtype.ends[0], lambda total, term: greater(term, total))
_LEAST = monoid(lambda dtype: dtype.ends[1], lambda total, term: lesser(term, total))
_ANY_NAN = monoid(lambda dtype: 0, lambda total, term: select(term.ne(term), term, total))


def _compensated(a: State, b: State) -> State:
    """The sum of two (high, low) pairs. `low` is NaN once `high` is not finite."""
    high, error = two_sum(a[0], b[0])
    return high, error + (a[1] + b[1])


def _renormalised(pair: State) -> State:
    """Keeps `low` small over millions of merges, in which its own rounding errors would add up."""
    high = select(abs(pair[0]) < math.inf, pair[0] + pair[1], pair[0])
    return high, pair[1] - (high - pair[0])


def as_given(op: str, nodes: Sequence[Node]) -> tuple[Sequence[DType], DType]:
    """The type rule of a helper on the items of a state. The result has the type of the first."""
    return [node.dtype for node in nodes], nodes[0].dtype


_times = Elementwise("times", combine.multiply, same(ALL))


def multiplied(state: Sequence[Node], times: int) -> Sequence[Node]:
    return [Map(item.shape, item.dtype, (item, shapes.constant(times, item.dtype)), _times) for item in state]


def _unchanged(state: Sequence[Node], times: int) -> Sequence[Node]:
    return state


def _interleaved(a: Sequence[_Item], b: Sequence[_Item]) -> list[_Item]:
    return [item for pair in zip(a, b, strict=True) for item in pair]


def paired(one: Reducer) -> Reducer:
    """Two of a reducer in one pass, as for the parts of complex numbers. Their items take turns in the state."""

    def guess(x: Value, y: Value) -> State:
        assert one.guess is not None
        *state, first_in_doubt, second_in_doubt = _interleaved(one.guess(x), one.guess(y))
        return *state, first_in_doubt | second_in_doubt

    def repeated(state: Sequence[Node], times: int) -> Sequence[Node]:
        assert one.repeated is not None
        return _interleaved(one.repeated(state[::2], times), one.repeated(state[1::2], times))

    return Reducer(
        f"{one}s",
        lambda x, y: _interleaved(one.tile(x), one.tile(y)),
        lambda a, b: _interleaved(one.merge(a[::2], b[::2]), one.merge(a[1::2], b[1::2])),
        one.steps,
        2 * one.cost,
        guess=guess if one.guess else None,
        guesses_when_short=one.guesses_when_short,
        repeated=repeated,
    )


SUM = Reducer("sum", _SUM.fold, _SUM.combine, 256, repeated=multiplied)  # for integers, and for a few terms
# LLVM keeps a long vector of truths one to a register, unless the CPU has mask registers.
ANY = Reducer(
    "any",
    lambda x: [_GREATEST.fold(x.to(UINT8))[0].ne(0)],
    _SUM.combine,
    256,
    is_final=itemgetter(0),
    is_settled=itemgetter(0),
    repeated=_unchanged,
)
# Runs of 16, as in NumPy's pairwise sum; then pairwise across lanes, and without loss across tiles.
LONG_SUM = Reducer(
    "long_sum",
    lambda x: (*_SUM.fold(x), x.like(0)),
    lambda a, b: _renormalised(_compensated(a, b)),
    16,
    repeated=multiplied,
)
LONG_SUMS = paired(LONG_SUM)
# Longer runs down a column, or shorter ones along a row, would lose more to rounding than a BLAS does.
_FUSED_SUM = replace(_SUM, fuses=True)
DOT = Reducer("dot", lambda x, y: _FUSED_SUM.fold(x * y), _SUM.combine, 32, repeated=multiplied)
PRODUCT = Reducer("prod", _PRODUCT.fold, _PRODUCT.combine, 256)
PEAK = Reducer("peak", _GREATEST.fold, _GREATEST.combine, 64, repeated=_unchanged)


def _extreme(kind: Monoid, x: Value) -> Value:
    (found,) = kind.fold(x)
    if not x.dtype.is_float:
        return found
    (nan,) = _ANY_NAN.fold(x)
    return select(nan.ne(nan), nan, found)


MAX = Reducer(
    "max", lambda x: [_extreme(_GREATEST, x)], lambda a, b: [combine.maximum(a[0], b[0])], 32, 3, repeated=_unchanged
)
MIN = Reducer(
    "min", lambda x: [_extreme(_LEAST, x)], lambda a, b: [combine.minimum(a[0], b[0])], 32, 3, repeated=_unchanged
)


def _first_best(kind: Monoid, wins: Callable[[Value, Value], Value], sees_nan: bool) -> Monoid:
    """Of (value, position). If nothing beats the start, the position is 0."""

    def merge(a: State, b: State) -> State:
        keep = wins(a[0], b[0]) | (~wins(b[0], a[0]) & (a[1] < b[1]))
        return select(keep, a[0], b[0]), select(keep, a[1], b[1])

    def extend(a: State, b: State) -> State:
        take = wins(b[0], a[0])
        # Then the next comparison need not wait for this one.
        best = select(take, b[0], a[0]) if sees_nan and b[0].dtype.is_float else kind.combine(a, b)[0]
        return best, select(take, b[1], a[1])

    def at_once(x: Value, position: Value) -> State:
        found = _extreme(kind, x) if sees_nan else kind.fold(x)[0]
        return found, *_LEAST.fold(select(x.eq(found) | x.ne(x), position, position.dtype.largest))

    return Monoid(lambda dtype: (*kind.identity(dtype), 0), merge, extend=extend, at_once=at_once)


def _position_of(name: str, kind: Monoid, beats: Callable[..., Value], holds_against: Callable[..., Value]) -> Reducer:
    """The state is (the extreme, its first position). NaN beats everything."""
    first, of_numbers = (
        _first_best(kind, lambda p, q: ~holds_against(q, p) & q.eq(q), True),
        _first_best(kind, beats, False),
    )

    def guess(x: Value, position: Value) -> State:
        (total,) = _SUM.fold(x)  # the cheapest way to notice a NaN
        return *of_numbers.fold(x, position), total.ne(total)

    def is_settled(state: State) -> Value:
        return beats(state[0], ~state[0])

    return Reducer(name, first.fold, first.combine, 256, 5, is_settled=is_settled, guess=guess)


ARGMAX = _position_of("argmax", _GREATEST, Value.__gt__, Value.__ge__)
ARGMIN = _position_of("argmin", _LEAST, Value.__lt__, Value.__le__)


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


def _merged_exponentials(a: State, b: State) -> State:
    """The sums of the state with the lower maximum are scaled to the other's."""
    leads = a[0] >= b[0]
    top, other = ([select(leads, p, q) for p, q in zip(*pair, strict=True)] for pair in ((a, b), (b, a)))
    scale = exp.exp_nonpositive(select(a[0].eq(b[0]), 0, other[0] - top[0]))
    return top[0], *_renormalised(_compensated(top[1:], (other[1] * scale, other[2] * scale)))


LOGSUMEXP = Reducer("logsumexp", _exponentials, _merged_exponentials, 32, 18)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """(m, e) with x = m * 2**e and 1 <= |m| < 2; a zero, an infinity or NaN stays itself."""
    least = 1 - x.dtype.bias - x.dtype.fraction_bits
    exponent = lesser(greater(scalar.exponent(x), least), x.dtype.bias)
    return scalar.ldexp(x, -exponent), exponent


def scaled_product(
    name: str,
    multiply: Callable[[State, State], State],
    split: Callable[..., State],
    is_unsafe: Callable[..., Value],
    cost: int,
    guess: Callable[..., State] | None = None,
    is_short: bool = False,
) -> Reducer:
    """The state is a number's parts and an exponent, so that no order of the factors overflows or underflows.

    `split` takes an exponent out of the parts. That is done only where a plain product `is_unsafe`, and after a tile.
    If it `is_short`, the exponent stays floating, which leaves room for more lanes.
    """

    def settled(state: State) -> State:
        *parts, exponent = split(*state[:-1])
        return *parts, state[-1] + exponent.to(state[-1].dtype)

    def plain(a: State, b: State) -> State:
        return *multiply(a[:-1], b[:-1]), a[-1] + b[-1]

    def combine(a: State, b: State) -> State:
        return rarely_each(is_unsafe(*plain(a, b)[:-1]), plain(settled(a), settled(b)), plain(a, b))

    def tile(*parts: Value) -> State:
        factors = Monoid(lambda dtype: (1, *[0] * len(parts)), combine)
        *product, exponent = settled(factors.fold(*parts, parts[0].like(-0.0)))  # adding this costs nothing
        return *product, exponent if is_short else exponent.to(INT64)

    return Reducer(name, tile, lambda a, b: settled(plain(a, b)), 256, cost, guess=guess)


def _watched_step(a: State, b: State) -> State:
    product = a[0] * b[0]
    return product, lesser(abs(product), a[1])


# The second item is the least size of any product on the way.
_WATCHED_PRODUCT = Monoid(
    lambda dtype: (1, 1), lambda a, b: _watched_step((a[0], lesser(a[1], b[1])), b), _watched_step
)


def _plain_product(x: Value) -> State:
    """An overflow shows at the end, but an underflow need not."""
    product, least = _WATCHED_PRODUCT.fold(x, x.like(math.inf))
    mantissa, exponent = split_exponent(product)
    return mantissa, exponent.to(INT64), ~((least >= 2.0 ** (1 - x.dtype.bias)) & (abs(product) < math.inf))


_real_product = functools.partial(
    scaled_product,
    multiply=lambda a, b: [a[0] * b[0]],
    split=split_exponent,
    is_unsafe=lambda x: is_beyond(x, x.dtype.bias - 1),
    cost=5,
)
SCALED_PRODUCT = _real_product("scaled_prod", guess=_plain_product)
SHORT_PRODUCT = _real_product("short_prod", is_short=True)
