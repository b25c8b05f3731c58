"""Tables for the tails of the normal distribution and of erf, for their inverses, and for gelu."""

import mpmath as mp
from scipy import special

from opwright.maths.activation import GELU_GRID, NEAR_PIECES
from opwright.maths.normal import INVERSE_GRID, TAIL_GRID
from tools.fit.minimax import by_type
from tools.fit.pieces import in_pieces

_NEWTON_STEPS = 2  # from SciPy's 50 bits


def _erfcx(x):
    with mp.extraprec(200):
        return mp.erfc(x) * mp.exp(x * x)


def _mills(x):
    return _erfcx(x / mp.sqrt(2)) / 2


def _hazard_excess(x):
    with mp.extraprec(200):
        return 1 / (mp.sqrt(2 * mp.pi) * _mills(x)) - x


def _decaying(function, terms):
    return in_pieces(lambda _: TAIL_GRID, terms, function, lambda x: x * function(x))


def _erfinv_ratio(w):
    """erfinv(x) / x, where 1 - x**2 is exp(-w)."""
    x = mp.sqrt(-mp.expm1(-w))
    tail = mp.exp(-w) / (1 + x)
    y = -special.ndtri_exp(float(mp.log(tail / 2))) / mp.sqrt(2)
    for _ in range(_NEWTON_STEPS):
        y += (mp.erfc(y) - tail) * mp.exp(y * y) * mp.sqrt(mp.pi) / 2
    return y / x


def _for_gelu(function, terms):
    """The far pieces leave out its factor exp(-x**2 / 2)."""

    def fit(dtype):
        near = [function] * NEAR_PIECES[dtype]
        return in_pieces(GELU_GRID.get, terms, lambda x: function(x) * mp.exp(x * x / 2), first=near)(dtype)

    return fit


FITS = {
    "GELU": _for_gelu(lambda x: mp.ncdf(-x), by_type(6, 14)),
    "GELU_SLOPE": _for_gelu(lambda x: mp.ncdf(-x) - x * mp.npdf(x), by_type(7, 15)),
    "ERFCX": _decaying(_erfcx, by_type(7, 14)),
    "MILLS": _decaying(_mills, by_type(7, 14)),
    "HAZARD_EXCESS": _decaying(_hazard_excess, by_type(6, 13)),
    "ERFINV": in_pieces(INVERSE_GRID.get, by_type(7, 16), _erfinv_ratio),
    "NDTRI": in_pieces(INVERSE_GRID.get, by_type(7, 16), lambda w: mp.sqrt(2) * _erfinv_ratio(w)),
}
