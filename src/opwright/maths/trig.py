"""Sine, cosine and tangent, from both polynomials on an eighth of a turn."""

from __future__ import annotations

from opwright.maths.angles import Angle, reduced
from opwright.maths.coefficients.trigonometric import COS, SIN
from opwright.maths.exact import exact_fma, fast_two_sum, needs_low_parts, quotient
from opwright.maths.polynomial import horner, odd
from opwright.maths.scalar import Value, fma, select


def _sine_and_cosine(r: Value, low: Value) -> tuple[tuple[Value, Value], tuple[Value, Value]]:
    """Each as a head and a tail."""
    square = r * r
    head, error = exact_fma(-0.5 * r, r, r.like(1))
    sine_tail = fma(r * square, horner(square, SIN[r.dtype]), low * head)
    cosine_tail = fma(square * square, horner(square, COS[r.dtype]), fma(-r, low, error))
    return (r, sine_tail), (head, cosine_tail)


def _negated_by(x: Value, sign: Value) -> Value:
    """-x where the integer `sign` is negative."""
    return (x.bits ^ (sign & sign.dtype.smallest)).view(x.dtype)


def _is_odd(quarters: Value) -> Value:
    return (quarters & 1).ne(0)


def _sine_after(angle: Angle, quarters: Value) -> Value:
    r = angle.high
    if angle.low is None:
        return select(_is_odd(quarters), horner(r * r, (1, -0.5, *COS[r.dtype])), odd(r, SIN[r.dtype]))
    sine, cosine = _sine_and_cosine(r, angle.low)
    return select(_is_odd(quarters), cosine[0] + cosine[1], sine[0] + sine[1])


def sin(x: Value) -> Value:
    angle = reduced(abs(x), needs_low_parts(x))
    return _negated_by(_sine_after(angle, angle.quarters), (angle.quarters << (x.dtype.bits - 2)) ^ x.bits)


def cos(x: Value) -> Value:
    angle = reduced(abs(x), needs_low_parts(x))
    quarters = angle.quarters + 1
    return _negated_by(_sine_after(angle, quarters), quarters << (x.dtype.bits - 2))


def tan(x: Value) -> Value:
    quarters, r, low = reduced(abs(x), with_low=True)
    assert low is not None
    sine, cosine = (fast_two_sum(*pair) for pair in _sine_and_cosine(r, low))

    def either(first: tuple[Value, Value], second: tuple[Value, Value]) -> tuple[Value, Value]:
        return select(_is_odd(quarters), first[0], second[0]), select(_is_odd(quarters), first[1], second[1])

    high, error = quotient(either(cosine, sine), either(sine, cosine))
    return _negated_by(high + error, (quarters << (x.dtype.bits - 1)) ^ x.bits)
