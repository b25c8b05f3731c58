"""Tables and polynomials for the trigonometric functions and their inverses."""

import math

import mpmath as mp

from opwright.dtypes import FLOAT32, FLOAT64
from tools.fit.minimax import by_type, minimax, odd_tail, only, split

_QUARTER = 0.792  # pi/4, and a margin for a quadrant that was found with a rounded 2/pi
_DIGIT_BITS = 24
_LEADING_ZEROS = 3
_GAL_TRIES = 1000


def _cos(dtype):
    """(cos(r) - 1 + z/2) / z**2 in terms of z = r**2."""
    terms = by_type(3, 6)(dtype)
    return minimax(lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2, 0, _QUARTER**2, terms, dtype, lambda z: z * z)


def _tan_bottom(dtype):
    """The denominator of Lambert's continued fraction for tan(r), less 1 - z/2, over z = r**2."""
    exact = (mp.mpf(1) / 2 - mp.mpf(8) / 17, mp.mpf(7) / 255, mp.mpf(-4) / 9945, mp.mpf(1) / 765765)
    return tuple(split(coefficient, dtype, 1)[0] for coefficient in exact)


def _tan_top(dtype):
    def top(r):
        return mp.tan(r) * (1 - r * r / 2 + r * r * mp.polyval(_tan_bottom(dtype)[::-1], r * r))

    return odd_tail(top, lambda _: _QUARTER, lambda _: 4)(dtype)


def _atan_centres(dtype):
    """For each half of an octave from 1/8 up, at the index that its bits give: a number c whose atan is almost
    exactly a number of the type (Gal's method), and that atan. The first is 0, and the last serves from 8 up.
    """
    centres, angles = [0.0] * 16, [0.0] * 16
    edges = [mp.ldexp(1 + (k % 2) / 2, k // 2 - 3) for k in range(1, 13)]
    for k, (low, high) in enumerate(zip(edges, [*edges[1:], mp.inf], strict=True), 1):
        middle = split(mp.tan((mp.atan(low) + mp.atan(high)) / 2), dtype, 1)[0]
        step = math.ldexp(1, math.frexp(middle)[1] - 1 - dtype.fraction_bits)
        best = min((middle + i * step for i in range(_GAL_TRIES)), key=lambda c: abs(split(mp.atan(c), dtype)[1]))
        index = (2 * (dtype.bias - 3) + k) % 16
        centres[index], angles[index] = best, split(mp.atan(best), dtype, 1)[0]
    return tuple(centres), tuple(angles)


def _two_over_pi_digits(dtype):
    count = by_type(16, 64)(dtype) - _LEADING_ZEROS
    with mp.workprec(_DIGIT_BITS * count + 64):
        digits = [int(mp.ldexp(2 / mp.pi, _DIGIT_BITS * k)) % (1 << _DIGIT_BITS) for k in range(1, count + 1)]
    return (*[0] * _LEADING_ZEROS, *digits)


def _atan_bases(dtype):
    """atan of 0, 1/2 and 1; then pi/2 minus each; then pi minus all of those. Rows are padded to four."""
    first = [mp.atan(c) for c in (0, 0.5, 1, 1)]
    half = [*first, *[mp.pi / 2 - angle for angle in first]]
    return tuple(zip(*[split(angle, dtype) for angle in (*half, *[mp.pi - angle for angle in half])], strict=True))


FITS = {
    "HALF_PI": lambda dtype: split(mp.pi / 2, dtype, 3),
    "TWO_OVER_PI_DIGITS": _two_over_pi_digits,
    "SIN": odd_tail(mp.sin, by_type(_QUARTER, _QUARTER), by_type(3, 6)),
    "COS": _cos,
    "TAN": only(FLOAT32, odd_tail(mp.tan, lambda _: _QUARTER, lambda _: 6)),
    "TAN_TOP": only(FLOAT64, _tan_top),
    "TAN_BOTTOM": only(FLOAT64, _tan_bottom),
    "ASIN": odd_tail(mp.asin, by_type(0.5, 0.5), by_type(5, 12)),
    "ATAN": odd_tail(mp.atan, by_type(0.1875, 0.1875), by_type(3, 7)),
    "ATAN_CENTRES": _atan_centres,
    "ATAN2": odd_tail(mp.atan, by_type(0.3126, 0.3126), by_type(4, 9)),
    "ATAN2_BASES": _atan_bases,
}
