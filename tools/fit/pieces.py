"""Tables for `opwright.maths.pieces`: for each piece a row of its centre and then its coefficients."""

import itertools
import math

import mpmath as mp

from opwright.maths.pieces import COUNT
from tools.fit.minimax import minimax, split

_GAL_TRIES = 40
_STEEP = 1.3  # the ratio of a piece's ends beyond which a sum that starts from its middle cancels too much
_NEARLY_ZERO = mp.mpf(2) ** -70  # stands for 0 in a function that has only a limit there


def _value(function, x):
    return mp.chop(function(mp.mpf(x) or _NEARLY_ZERO), 2**-60)


def _nearly_exact(function, x, dtype):
    """A neighbour of x at which the function is almost exactly a number of the type (Gal's method)."""
    start, step = split(x, dtype, 1)[0], math.ldexp(1, math.frexp(x)[1] - 20)
    neighbours = [split(start + i * step, dtype, 1)[0] for i in range(_GAL_TRIES)]
    return min(neighbours, key=lambda c: abs(split(function(mp.mpf(c)), dtype)[1]))


def _centre(function, low, high, dtype):
    """And whether the polynomial must have the function's own value there, as it must at 0 and at a zero."""
    first, last = _value(function, low), _value(function, high)
    if first * last < 0:
        return split(mp.findroot(function, (low, high), solver="anderson"), dtype, 1)[0], True
    if not low or not first or not last:
        return float(high if not last else low), True
    smaller = low if abs(first) < abs(last) else high
    is_steep = max(first / last, last / first) > _STEEP
    return _nearly_exact(function, smaller if is_steep else (low + high) / 2, dtype), False


def _row(function, low, high, terms, dtype):
    centre, is_pinned = _centre(function, low, high, dtype)
    span = mp.mpf(low) - centre, mp.mpf(high) - centre
    if not is_pinned:
        return centre, *minimax(lambda d: function(centre + d), *span, terms, dtype)
    head = _value(function, centre)
    slope = minimax(
        lambda d: (function(centre + d) - head) / d, *span, terms - 1, dtype, lambda d: abs(d / function(centre + d))
    )
    return centre, split(head, dtype, 1)[0], *slope


def in_pieces(grid, terms, function, far=None, first=()):
    """`far` is the function of x for a last piece in 1 / x, and `first` has others for the first pieces."""

    def fit(dtype):
        spans = list(itertools.pairwise(grid(dtype).edges()))
        functions = [*first, *[function] * (COUNT - len(first))]
        if far:
            spans[-1], functions[-1] = (0, 1 / spans[-1][0]), lambda u: far(1 / u)
        return tuple(_row(f, *span, terms(dtype), dtype) for f, span in zip(functions, spans, strict=True))

    return fit
