"""Sine, cosine and tangent. float64 carries the rounding errors along; float32 can afford a few."""

from __future__ import annotations

from opwright.maths.angles import Angle, reduced
from opwright.maths.coefficients.trigonometric import COS, SIN, TAN, TAN_BOTTOM, TAN_TOP
from opwright.maths.exact import exact_fma, fast_two_sum, needs_low_parts, quotient
from opwright.maths.polynomial import horner, odd
from opwright.maths.scalar import Value, fma, select


def _negated_by(x: Value, sign: Value) -> Value:
    """-x where the integer `sign` is negative."""
    return (x.bits ^ (sign & sign.dtype.smallest)).view(x.dtype)


def _is_odd(quarters: Value) -> Value:
    return (quarters & 1).ne(0)


def _sine_after(angle: Angle, quarters: Value) -> Value:
    """But for its sign, from both polynomials on an eighth of a turn."""
    _, r, low = angle
    square = r * r
    if not needs_low_parts(r):
        return select(_is_odd(quarters), horner(square, (1, -0.5, *COS[r.dtype])), odd(r, SIN[r.dtype]))
    head, error = exact_fma(square, -0.5, r.like(1))
    sine = r + fma(r * square, horner(square, SIN[r.dtype]), low * head)
    cosine = head + fma(square * square, horner(square, COS[r.dtype]), fma(-r, low, error))
    return select(_is_odd(quarters), cosine, sine)


def sin(x: Value) -> Value:
    angle = reduced(abs(x), needs_low_parts(x))
    return _negated_by(_sine_after(angle, angle.quarters), (angle.quarters << (x.dtype.bits - 2)) ^ x.bits)


def cos(x: Value) -> Value:
    angle = reduced(abs(x), needs_low_parts(x))
    quarters = angle.quarters + 1
    return _negated_by(_sine_after(angle, quarters), quarters << (x.dtype.bits - 2))


def _ratio(r: Value, low: Value, is_inverted: Value) -> Value:
    """tan(r + low) or its inverse, as a rational function with one division."""
    square = r * r
    head, error = exact_fma(-0.5 * r, r, r.like(1))
    # The two parts are the sine and the cosine times one factor near 1, so `low` moves them as it would those.
    top = fast_two_sum(r, fma(r * square, horner(square, TAN_TOP[r.dtype]), low * head))
    bottom = fast_two_sum(head, fma(square, horner(square, TAN_BOTTOM[r.dtype]), fma(-r, low, error)))

    def either(first: tuple[Value, Value], second: tuple[Value, Value]) -> tuple[Value, Value]:
        return select(is_inverted, first[0], second[0]), select(is_inverted, first[1], second[1])

    high, rest = quotient(either(bottom, top), either(top, bottom))
    return high + rest


def tan(x: Value) -> Value:
    quarters, r, low = reduced(abs(x))
    if needs_low_parts(x):
        result = _ratio(r, low, _is_odd(quarters))
    else:
        square = r * r
        result = r + fma(r * square, horner(square, TAN[x.dtype]), fma(low, square, low))
        result = select(_is_odd(quarters), 1 / result, result)
    return _negated_by(result, (quarters << (x.dtype.bits - 1)) ^ x.bits)
