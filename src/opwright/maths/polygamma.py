"""Derivatives of digamma of any order n: ±n! times the sum of (x + k)**-(n + 1) over k from 0.

The first terms are added, and the rest come from the formula of Euler and Maclaurin. Every power is taken of
c / (x + k), where c**(n + 1) is about n!, so that nothing overflows or underflows before the result does.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction

from opwright.dtypes import FLOAT32, FLOAT64
from opwright.maths import half_turns, scalar
from opwright.maths.coefficients.trigonometric import HALF_PI
from opwright.maths.exact import pair_product, two_sum
from opwright.maths.polynomial import horner
from opwright.maths.scalar import Value, fma, lesser, rarely, select

# With N added terms and m = 2 * corrections + 1, less than (m / (2 pi e N))**m of the sum is left out, for any n and x.
_ADDED, _CORRECTIONS = {FLOAT32: 4, FLOAT64: 8}, {FLOAT32: 4, FLOAT64: 10}


@functools.cache
def _bernoulli(n: int) -> Fraction:
    return -sum([math.comb(n + 1, k) * _bernoulli(k) for k in range(n)], Fraction(0)) / (n + 1) if n else Fraction(1)


def _power(base: tuple[Value, Value], n: int) -> Value:
    """By squaring. The rounding errors are carried along, since each would be multiplied by up to n."""
    high, low = base
    for bit in f"{n:b}"[1:]:
        high, low = pair_product((high, low), (high, low))
        if bit == "1":
            high, low = pair_product((high, low), base)
    return select(abs(low) < math.inf, high + low, high)


def _sum(n: int, x: Value) -> Value:
    """For x >= 0."""
    dtype = x.dtype
    scale = scalar.rounded(math.exp(math.lgamma(n + 1) / (n + 1)), dtype)

    def base(k: int) -> tuple[Value, Value]:
        shifted, shifted_low = two_sum(x, x.like(k)) if k else (x, x.like(0))
        inverse = 1 / shifted
        high = scale * inverse
        return high, fma(-high, shifted_low, fma(-high, shifted, scale)) * inverse

    c, last = Fraction(scale), base(_ADDED[dtype])
    corrections = [
        _bernoulli(2 * k) * math.perm(n + 2 * k - 1, 2 * k - 1) / math.factorial(2 * k) / c ** (2 * k - 1)
        for k in range(1, _CORRECTIONS[dtype] + 1)
    ]
    series = fma(last[0], horner(last[0] * last[0], [float(each) for each in corrections]), 0.5)
    rest = _power(last, n) * abs(fma(last[0], series, float(c / n)))  # the factor is negative only where it is lost
    total = rest + functools.reduce(Value.__add__, [_power(base(k), n + 1) for k in reversed(range(_ADDED[dtype]))])
    excess = float(math.factorial(n) / c ** (n + 1) - 1)
    return fma(lesser(total, dtype.largest), excess, total)


def _cotangent_derivative(n: int, cotangent: Value) -> Value:
    """(-1)**n times the nth derivative of C = pi cot(pi x). It is a polynomial in C, since C' = -(pi**2 + C**2)."""
    pi_squared = (2 * sum(map(Fraction, HALF_PI[FLOAT64][:2]))) ** 2
    whole = [0, 1]  # the coefficients, without their powers of pi
    for _ in range(n):
        slopes = [power * coefficient for power, coefficient in enumerate(whole)][1:]
        whole = [a + b for a, b in zip([*slopes, 0, 0], [0, 0, *slopes], strict=True)]
    terms = [whole[power] * pi_squared ** ((n + 1 - power) // 2) for power in range((n + 1) % 2, n + 2, 2)]
    limit, unit = cotangent.dtype.largest, 2 ** min(math.factorial(n).bit_length() - 1, cotangent.dtype.bias)
    even = horner(cotangent * cotangent, [float(min(term / unit, limit)) for term in terms])
    return (even if n % 2 else even * cotangent) * float(unit)


def polygamma(n: int, x: Value) -> Value:
    """For n >= 2. As in SciPy, a pole has the sign of its right side."""
    total, r = _sum(n, select(x < 0, 1 - x, abs(x))), half_turns.remainder(x)
    cotangent, cotangent_low = half_turns.cotangent(r)
    both_ways = _cotangent_derivative(n, cotangent + cotangent_low)
    other_way = select(abs(both_ways) < math.inf, total, 0)
    reflected = select(abs(r) > 0, both_ways - other_way if n % 2 else both_ways + other_way, math.inf)
    total = rarely(x < 0, reflected, total)
    return total if n % 2 else -total
