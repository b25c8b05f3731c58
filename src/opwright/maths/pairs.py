"""Complex arithmetic on pairs of real values. Special values follow C99 Annex G."""

from __future__ import annotations

import math
from typing import NamedTuple

from opwright.maths import scalar
from opwright.maths.exact import binade_of
from opwright.maths.scalar import Value, copysign, fma, greater, ldexp, rarely_each, select


class Pair(NamedTuple):
    re: Value
    im: Value

    def times(self, factor: Value | float) -> Pair:
        return Pair(self.re * factor, self.im * factor)


def either(condition: Value, a: Pair, b: Pair) -> Pair:
    return Pair(select(condition, a.re, b.re), select(condition, a.im, b.im))


def seldom(condition: Value, rare: Pair, usual: Pair) -> Pair:
    return Pair(*rarely_each(condition, rare, usual))


def conjugate(z: Pair) -> Pair:
    return Pair(z.re, -z.im)


def turned(z: Pair) -> Pair:
    """i z"""
    return Pair(-z.im, z.re)


def turned_back(z: Pair) -> Pair:
    """-i z"""
    return Pair(z.im, -z.re)


def is_nan(z: Pair) -> Value:
    return z.re.ne(z.re) | z.im.ne(z.im)


def is_infinite(z: Pair) -> Value:
    return abs(z.re).eq(math.inf) | abs(z.im).eq(math.inf)


def is_within(z: Pair, limit: float) -> Value:
    """False for NaN."""
    return (abs(z.re) < limit) & (abs(z.im) < limit)


def is_zero(z: Pair) -> Value:
    return z.re.eq(0) & z.im.eq(0)


def larger_part(z: Pair) -> Value:
    return greater(abs(z.re), abs(z.im))


def is_moderate(z: Pair) -> Value:
    """Whether a product of two such numbers, and its rounding error, are far from the ends of the range."""
    limit = 2.0 ** (z.re.dtype.bias // 4)
    return is_within(z, limit) & (larger_part(z) > 1 / limit)


def binade(z: Pair) -> Value:
    return binade_of(larger_part(z))


def power_of_two(n: Value) -> Value:
    return ldexp(n.like(1), n)


def near_one(z: Pair) -> Pair:
    """z / 2**binade(z), whose parts can be squared whatever its size was."""
    return z.times(power_of_two(-binade(z)))


def scaled(z: Pair, n: Value) -> Pair:
    """z * 2**n, for n up to twice the range of exponents."""
    half = scalar.floor(n * 0.5)
    return z.times(power_of_two(half)).times(power_of_two(n - half))


def direction(z: Pair) -> Pair:
    """Of an infinite z: 1 for an infinite part and 0 for any other, with their signs."""
    return Pair(*[copysign(select(abs(part).eq(math.inf), part.like(1), 0), part) for part in z])


def squared_length(z: Pair) -> Value:
    return z.re * z.re + z.im * z.im


def _length(z: Pair) -> Value:
    """For a moderate z."""
    return scalar.sqrt(fma(z.re, z.re, z.im * z.im))


def modulus(z: Pair) -> Value:
    rare = _length(near_one(z)) * power_of_two(binade(z))
    return scalar.rarely(~is_moderate(z), select(is_infinite(z), math.inf, rare), _length(z))


def sign(z: Pair) -> Pair:
    w = either(is_infinite(z) & ~is_nan(z), direction(z), near_one(z))
    size = select(is_zero(z), 1, scalar.sqrt(squared_length(w)))
    return Pair(w.re / size, w.im / size)


def product(a: Pair, b: Pair) -> Pair:
    """Without fused operations, so that it commutes and z times its conjugate is real."""
    return Pair(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def multiply(a: Pair, b: Pair) -> Pair:
    """An infinite factor gives an infinite product, even where the plain formula has NaN in both parts."""

    def definite(z: Pair) -> Pair:
        return either(is_infinite(z), direction(z), Pair(*[select(part.eq(part), part, 0) for part in z]))

    plain = product(a, b)
    recovered = either(is_infinite(a) | is_infinite(b), product(definite(a), definite(b)).times(math.inf), plain)
    return seldom(plain.re.ne(plain.re) & plain.im.ne(plain.im), recovered, plain)


def _ratio(a: Pair, b: Pair) -> Pair:
    top, bottom = product(a, conjugate(b)), squared_length(b)
    return Pair(top.re / bottom, top.im / bottom)


def divide(a: Pair, b: Pair) -> Pair:
    rare = scaled(_ratio(near_one(a), near_one(b)), binade(a) - binade(b))
    infinite = product(direction(a), conjugate(b)).times(math.inf)
    rare = either(is_infinite(a) & is_within(b, math.inf), infinite, rare)
    vanishing = product(a.times(0.25), conjugate(direction(b))).times(0)
    rare = either(is_infinite(b) & is_within(a, math.inf), vanishing, rare)
    rare = either(is_zero(b), a.times(copysign(math.inf, b.re)), rare)
    return seldom(~(is_moderate(b) & (is_moderate(a) | is_zero(a))), rare, _ratio(a, b))


def reciprocal(z: Pair) -> Pair:
    return divide(Pair(z.re.like(1), z.re.like(0)), z)


def sqrt(z: Pair) -> Pair:
    def larger_root(w: Pair) -> Value:
        return scalar.sqrt(0.5 * (abs(w.re) + _length(w)))

    def arranged(root: Value, other: Value) -> Pair:
        return Pair(select(z.re < 0, other, root), copysign(select(z.re < 0, root, other), z.im))

    half = scalar.floor(binade(z) * 0.5)
    root = select(is_infinite(z), math.inf, larger_root(z.times(power_of_two(-2 * half))) * power_of_two(half))
    other = select(abs(z.im).eq(math.inf), math.inf, select(is_zero(z), 0, abs(z.im) / (2 * root)))
    return seldom(~is_moderate(z), arranged(root, other), arranged(larger_root(z), abs(z.im) / (2 * larger_root(z))))
