"""Tables and polynomials for the trigonometric functions and their inverses."""

import mpmath as mp

from tools.fit.minimax import by_type, minimax, odd_tail, split

_QUARTER = 0.792  # pi/4, and a margin for a quadrant that was found with a rounded 2/pi
_DIGIT_BITS = 24
_LEADING_ZEROS = 3


def _cos(dtype):
    """(cos(r) - 1 + z/2) / z**2 in terms of z = r**2."""
    terms = by_type(3, 6)(dtype)
    return minimax(lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2, 0, _QUARTER**2, terms, dtype, lambda z: z * z)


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
    "ASIN": odd_tail(mp.asin, by_type(0.5, 0.5), by_type(5, 12)),
    "ATAN": odd_tail(mp.atan, by_type(0.3126, 0.3126), by_type(4, 10)),
    "ATAN_BASES": _atan_bases,
}
