"""An angle as a number of quarter turns and a remainder in about [-pi/4, pi/4]."""

from __future__ import annotations

import math
from typing import NamedTuple

from opwright.dtypes import FLOAT32, FLOAT64, INT32, UINT64
from opwright.maths.coefficients.trigonometric import HALF_PI, TWO_OVER_PI_DIGITS
from opwright.maths.exact import fast_two_sum, nearest_product, two_product
from opwright.maths.scalar import Value, fma, lesser, lookup, rarely_each, select

# Up to here three parts of pi/2 are enough, even for the angles closest to its multiples.
_LARGE = {FLOAT32: 2.0**17, FLOAT64: 2.0**40}
_DIGIT_BITS = 24  # exact in either type, and sums of products fit 64 bits
_DIGIT = (1 << _DIGIT_BITS) - 1
_COLUMNS = {FLOAT32: 4, FLOAT64: 7}  # digits after the point; up to 30 and 62 leading bits may be zeros


class Angle(NamedTuple):
    quarters: Value  # an integer, of which the two lowest bits count
    high: Value
    low: Value


def _large(size: Value) -> Angle:
    """Payne and Hanek: multiply by just those digits of 2/pi that reach below 4."""
    dtype, bits = size.dtype, size.unsigned_bits.to(UINT64)
    whole = (bits & ((1 << dtype.fraction_bits) - 1)) | (1 << dtype.fraction_bits)
    place = (bits >> dtype.fraction_bits) + (2 * _DIGIT_BITS - dtype.bias - dtype.fraction_bits)
    first = (place * 2731) >> 16  # place // 24
    shift = (place - first * _DIGIT_BITS) & 31  # the mask is for lanes that are not large
    count = (dtype.fraction_bits + 2 * _DIGIT_BITS - 1) // _DIGIT_BITS
    digits = [(whole << shift) & _DIGIT]
    digits += [(whole >> lesser(63, (i * _DIGIT_BITS - shift) & 127)) & _DIGIT for i in range(1, count)]
    columns, known = _COLUMNS[dtype], TWO_OVER_PI_DIGITS[dtype]
    # Tables that share an index can be loaded together.
    table = [lookup([*known[k:], *known[:k]], first.to(INT32), INT32) for k in range(count + columns)]

    carry = bits.like(0)
    fraction: list[Value] = []
    for column in range(columns, -1, -1):
        total = carry + (1 << (_DIGIT_BITS - 1)) if column == 1 else carry  # rounds to the nearest quarter
        for i, digit in enumerate(digits):
            total = total + digit * (table[column + i].to(UINT64) & _DIGIT)
        fraction.insert(0, (total & _DIGIT).to(INT32))
        carry = total >> _DIGIT_BITS
    high, low = (fraction[1] - (1 << (_DIGIT_BITS - 1))).to(dtype) * 2.0**-_DIGIT_BITS, size.like(0)
    for column in range(2, columns + 1):
        high, error = fast_two_sum(high, fraction[column].to(dtype) * 2.0 ** (-_DIGIT_BITS * column))
        low = low + error
    product, error = two_product(high, HALF_PI[dtype][0])
    high, low = fast_two_sum(product, fma(high, HALF_PI[dtype][1], fma(low, HALF_PI[dtype][0], error)))
    return Angle(fraction[0].to(size.bits.dtype), select(size < math.inf, high, math.nan), low)


def reduced(size: Value, with_low: bool = True) -> Angle:
    """Cody and Waite's subtraction, for size >= 0 or NaN. Without `with_low`, the low part is left at 0."""
    first, second, third = HALF_PI[size.dtype]
    quarters, n = nearest_product(size, 2 / math.pi)
    rest = fma(n, -first, size)  # exact
    is_large, large = size > _LARGE[size.dtype], _large(size)
    if not with_low:
        quarters, high = rarely_each(is_large, large[:2], (quarters, fma(n, -third, fma(n, -second, rest))))
        return Angle(quarters, high, size.like(0))
    high = rest + n * -second
    low = fma(n, -third, fma(n, -second, rest - high))  # exact whichever is larger, as `rest` has no low bits
    return Angle(*rarely_each(is_large, large, (quarters, high, low)))
