"""Sums, products and roots together with their rounding errors, mostly as a pair (high, low)."""

from __future__ import annotations

from opwright.dtypes import FLOAT64, DType
from opwright.maths import textbook
from opwright.maths.scalar import Operand, Value, exponent, fma, greater, ldexp, lesser


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """Knuth's sum, for any finite a and b."""
    high = a + b
    from_b = high - a
    return high, (a - (high - from_b)) + (b - from_b)


def fast_two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """Dekker's sum, which needs |a| >= |b| or a == 0."""
    high = a + b
    return high, b - (high - a)


def two_product(a: Value, b: Operand) -> tuple[Value, Value]:
    """Exact unless the low part underflows."""
    high = a * b
    return high, fma(a, b, -high)


def pair_product(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
    """The product of two pairs whose low parts are small."""
    high, low = two_product(a[0], b[0])
    return high, fma(a[0], b[1], fma(a[1], b[0], low))


def exact_fma(a: Value, b: Operand, c: Value) -> tuple[Value, Value]:
    """a * b + c and nearly all of its rounding error, if the result is within a factor 2 of c, or c is 0."""
    high = fma(a, b, c)
    return high, fma(a, b, c - high)


def _factored(x: Value) -> Value:
    return (1 - x) * (1 + x)


@textbook.form(_factored)
def one_minus_square(x: Value) -> Value:
    """Rounded once, so nothing cancels near 1."""
    return fma(-x, x, 1)


def nearest_product(a: Value, b: float) -> tuple[Value, Value]:
    """The integer nearest to a * b: in the lowest bits of an integer, and as a float."""
    rounder = 1.5 * 2.0**a.dtype.fraction_bits
    shifted = fma(a, b, rounder)
    return shifted.bits, shifted - rounder


def as_pair(count: Value, dtype: DType) -> tuple[Value, Value]:
    """An integer, which `dtype` alone may not hold."""
    high = count.to(dtype)
    return high, (count - high.to(count.dtype)).to(dtype)


def _within_normals(size: Value) -> Value:
    limit = 2.0 ** (size.dtype.bias - 1)
    return lesser(greater(size, 1 / limit), limit)


def binade_of(size: Value) -> Value:
    """The exponent e of a number from 0 up, within the range in which 2**e and 2**-e are normal."""
    return exponent(_within_normals(size))


@textbook.form(lambda size: ldexp(size.like(1), binade_of(size)))
def power_below(size: Value) -> Value:
    """2**binade_of(size)."""
    return (_within_normals(size).bits & -(1 << size.dtype.fraction_bits)).view(size.dtype)


@textbook.form(lambda power: 1 / power)
def power_reciprocal(power: Value) -> Value:
    """1 / power, for a power of two in the range of `power_below`."""
    return rough_reciprocal(power)


def _compared_twice(x: Value, reach: int) -> Value:
    return ~((abs(x) >= 2.0**-reach) & (abs(x) < 2.0**reach))


@textbook.form(_compared_twice)
def is_beyond(x: Value, reach: int) -> Value:
    """Whether |x| is NaN or outside [2**-reach, 2**reach), in one comparison."""
    place = x.dtype.fraction_bits + 1
    return (x.unsigned_bits << 1) - (x.dtype.bias - reach << place) >= 2 * reach << place


def needs_low_parts(x: Value) -> bool:
    """Whether a function must carry rounding errors along to stay within its bound: float64's is the tighter."""
    return x.dtype is FLOAT64


def rough_reciprocal(x: Value, halvings: int = 0) -> Value:
    """2**-halvings / x within 13% for a positive normal x, and exactly at powers of two: enough to scale an error."""
    return ((2 * x.dtype.bias - halvings << x.dtype.fraction_bits) - x.unsigned_bits).view(x.dtype)


def sqrt_error(root: Value, residual: Value, plus: Value | None = None) -> Value:
    """What `root` lacks of the root of root**2 + residual, added to `plus`."""
    slope = rough_reciprocal(root, 1)
    return residual * slope if plus is None else fma(residual, slope, plus)


def quotient(top: tuple[Value, Value], bottom: tuple[Value, Value]) -> tuple[Value, Value]:
    """The ratio of two pairs whose low parts are small, with one division."""
    inverse = 1 / bottom[0]
    high = top[0] * inverse
    return high, fma(-high, bottom[1], fma(-high, bottom[0], top[0]) + top[1]) * inverse
