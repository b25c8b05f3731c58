"""Tables for the scaled modified Bessel functions and their slopes."""

import mpmath as mp

from opwright.maths.bessel import GRID
from tools.fit.minimax import by_type
from tools.fit.pieces import in_pieces


def _scaled(n, x):
    return mp.besseli(n, x) * mp.exp(-x)


def _slope(n, x):
    return (_scaled(abs(n - 1), x) + _scaled(n + 1, x)) / 2 - _scaled(n, x)


def _table(function, n, decay, terms):
    return in_pieces(GRID.get, terms, lambda x: function(n, x), lambda x: function(n, x) * x**decay)


FITS = {
    "I0E": _table(_scaled, 0, 0.5, by_type(7, 14)),
    "I1E": _table(_scaled, 1, 0.5, by_type(7, 14)),
    "I0E_SLOPE": _table(_slope, 0, 1.5, by_type(7, 14)),
    "I1E_SLOPE": _table(_slope, 1, 1.5, by_type(7, 14)),
}
