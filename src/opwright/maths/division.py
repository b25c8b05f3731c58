"""Python's floor division and remainder, and C's. An integer divisor of 0 gives 0, as in NumPy."""

from __future__ import annotations

import math

from opwright.maths import scalar, textbook
from opwright.maths.scalar import Value, copysign, fma, rarely, select


def _integer_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    negates = b.eq(-1) if a.dtype.kind == "signed" else b.ne(b)
    divisor = select(b.eq(0) | negates, 1, b)  # either would trap
    quotient = a / divisor
    rest = a - quotient * divisor
    adjust = rest.ne(0) & ((rest < 0) ^ (b < 0))
    quotient = select(b.eq(0), 0, select(negates, -a, quotient - adjust.to(a.dtype)))
    return quotient, select(adjust, rest + b, rest)


@textbook.form(lambda a, b: copysign(textbook.library("remainder", abs(a), abs(b)), a))
def _float_fmod(a: Value, b: Value) -> Value:
    """The exact remainder with the sign of a. Each step takes off as many bits as a quotient can hold."""
    size, bits = abs(b), a.dtype.fraction_bits - 2

    def step(rest: Value, multiple: Value) -> Value:
        return fma(-scalar.rint(rest / multiple), multiple, rest)

    rest = abs(a)
    for _ in range((2 * a.dtype.bias + a.dtype.fraction_bits) // bits):
        place = scalar.greater(scalar.exponent(scalar.greater(abs(rest), size)) - bits, scalar.exponent(size))
        rest = step(rest, scalar.ldexp(scalar.mantissa(size), place))
    huge_quotient = (abs(a) > size * 2.0**bits) & (size > 0) & (abs(a) < math.inf)
    rest = step(rarely(huge_quotient, rest, abs(a)), size)
    return select(abs(a) < size, a, copysign(select(rest < 0, rest + size, rest), a))


def fmod(a: Value, b: Value) -> Value:
    """The remainder with the sign of a."""
    if a.dtype.is_float:
        return _float_fmod(a, b)
    rest = _integer_divmod(a, b)[1]
    return select(rest.ne(0) & ((a < 0) ^ (b < 0)), rest - b, rest)


def divmod_(a: Value, b: Value) -> tuple[Value, Value]:
    if not a.dtype.is_float:
        return _integer_divmod(a, b)
    rest = _float_fmod(a, b)
    adjust = rest.ne(0) & ((rest < 0) ^ (b < 0))
    quotient = scalar.rint((a - rest) / b) - adjust.to(a.dtype)
    quotient = select(b.eq(0), a / b, select(quotient.eq(0), copysign(0, a / b), quotient))
    return quotient, copysign(select(adjust, rest + b, rest), b)
