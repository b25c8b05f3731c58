"""Tables for the gamma function and its kin, and the sine that reflects them."""

import mpmath as mp

from opwright.maths.gamma import GRID, SMALL_PIECES
from tools.fit.minimax import by_type, odd_tail
from tools.fit.pieces import in_pieces


def _table(function, far, terms):
    """The first pieces hold the function of 1 + x, which has no pole at 0."""
    return in_pieces(lambda _: GRID, terms, function, far, [lambda x: function(1 + x)] * SMALL_PIECES)


def _after_stirling(x):
    with mp.extraprec(100):
        return mp.loggamma(x) - (x - 0.5) * (mp.log(x) - 1)


FITS = {
    "SIN_PI": odd_tail(lambda r: mp.sinpi(r) / mp.pi, by_type(0.5, 0.5), by_type(4, 8)),
    "LGAMMA": _table(mp.loggamma, _after_stirling, by_type(7, 14)),
    "GAMMA": _table(mp.gamma, lambda x: mp.exp(_after_stirling(x) + 0.5), by_type(9, 15)),
    "DIGAMMA": _table(mp.digamma, lambda x: mp.digamma(x) - mp.log(x), by_type(7, 15)),
    "TRIGAMMA": _table(lambda x: mp.psi(1, x), lambda x: x * mp.psi(1, x), by_type(7, 14)),
}
