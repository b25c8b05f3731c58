"""Integer sizes in a normal form, in which most questions about shapes and strides need no guard."""

from __future__ import annotations

from collections import Counter
from typing import TypeAlias

from opwright.symbolic.size import Monomial

Polynomial: TypeAlias = dict[Monomial, int]  # the coefficient of each monomial, none of them 0


def added(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """a + factor * b."""
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiplied(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for monomial, coefficient in a.items():
        total = added(total, {tuple(sorted(monomial + other)): c for other, c in b.items()}, coefficient)
    return total


def divided(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """A quotient q and a rest r for which a = q * b + r. Only a divisor of one term takes anything out."""
    if len(b) != 1:
        return ({(): 1}, {}) if a == b else ({}, a)
    ((factors, scale),) = b.items()
    quotient, rest = {}, {}
    for monomial, coefficient in a.items():
        left = Counter(monomial)
        left.subtract(factors)
        if coefficient % scale or min(left.values(), default=0) < 0:
            rest[monomial] = coefficient
        else:
            quotient[tuple(sorted(left.elements()))] = coefficient // scale
    return quotient, rest
