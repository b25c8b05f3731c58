"""Tables and polynomials for exponentials, logarithms, hyperbolic functions and erf."""

import mpmath as mp

from opwright.dtypes import FLOAT32
from opwright.maths.activation import ERF_STEP
from tools.fit.minimax import by_type, minimax, odd_tail, only, split

_EXP_TABLE = by_type(8, 16)  # one register of AVX2 for float32, two of AVX-512 for float64
_LOG_TABLE = 16
_LOG_GRID = by_type(2**16, 2**42)  # leaves room for any exponent times log(2) to be exact
_LOG_RANGE = (-0.052, 0.0625)
_PIECES = 16


def _powers(dtype):
    count = _EXP_TABLE(dtype)
    exact = [mp.mpf(2) ** (mp.mpf(j) / count) for j in range(count)]
    heads = [split(power, dtype, 1)[0] for power in exact]
    return tuple(heads), tuple(split(p / head - 1, dtype, 1)[0] for p, head in zip(exact, heads, strict=True))


def _growth(dtype, rate):
    """(e**(rate r) - 1) / r, for the error in e**(rate r)."""
    reach = 1.001 * mp.log(2) / (2 * _EXP_TABLE(dtype) * rate)
    return minimax(lambda r: mp.expm1(rate * r) / r, -reach, reach, by_type(4, 6)(dtype), dtype, abs)


def _expm1(dtype):
    """(e**r - 1 - r) / r**2, for the relative error in e**r - 1."""
    reach = 1.001 * mp.log(2) / (2 * _EXP_TABLE(dtype))
    return minimax(lambda r: (mp.expm1(r) - r) / r**2, -reach, reach, by_type(3, 6)(dtype), dtype, abs)


def _on_grid(number, dtype):
    head = mp.nint(number * _LOG_GRID(dtype)) / _LOG_GRID(dtype)
    return float(head), split(number - head, dtype, 1)[0]


def _log_table(dtype):
    """For each sixteenth of [1, 2): a reciprocal of five bits, and minus its logarithm in two parts."""
    centres = [1 + (j + 0.5) / _LOG_TABLE for j in range(_LOG_TABLE)]
    reciprocals = [1.0, *[round(32 / centre) / 32 for centre in centres[1:-1]], 0.5]
    for j, reciprocal in enumerate(reciprocals):
        low, high = ((1 + edge / _LOG_TABLE) * reciprocal - 1 for edge in (j, j + 1))
        assert _LOG_RANGE[0] <= low and high <= _LOG_RANGE[1], (j, low, high)
    return tuple(reciprocals), *zip(*[_on_grid(-mp.log(r), dtype) for r in reciprocals], strict=True)


def _rounded_logs(dtype):
    return tuple(split(-mp.log(reciprocal), dtype, 1)[0] for reciprocal in _log_table(dtype)[0])


def _log_tail(known, terms):
    """What is left of log(1 + r) after `known` terms of its series, over the next power of r."""

    def tail(r):
        return (mp.log1p(r) + sum((-r) ** k / k for k in range(1, known + 1))) / r ** (known + 1)

    return lambda dtype: minimax(tail, *_LOG_RANGE, terms(dtype), dtype, lambda r: abs(r) ** known)


def _erf_pieces(dtype):
    """A polynomial about each multiple of the step, listed by power. The first has no constant term."""
    step, terms = ERF_STEP[dtype], by_type(6, 14)(dtype)
    pieces = [(0.0, *minimax(lambda d: mp.erf(d) / d, 0, step / 2, terms - 1, dtype))]
    for k in range(1, _PIECES):
        pieces.append(minimax(lambda d, k=k: mp.erf(k * step + d), -step / 2, step / 2, terms, dtype))
    return tuple(zip(*pieces, strict=True))


FITS = {
    "LN2": lambda dtype: split(mp.log(2), dtype),
    "LOG2_E": lambda dtype: split(1 / mp.log(2), dtype),
    "LOG10_E": lambda dtype: split(1 / mp.log(10), dtype),
    "CBRT": lambda dtype: minimax(mp.cbrt, 1, 2, by_type(3, 7)(dtype), dtype),
    "THIRD": lambda dtype: split(mp.mpf(1) / 3, dtype),
    "POWERS_OF_TWO": _powers,
    "EXP": lambda dtype: _growth(dtype, 1),
    "EXP2": lambda dtype: _growth(dtype, mp.log(2)),
    "EXPM1": _expm1,
    "LN2_ON_GRID": lambda dtype: _on_grid(mp.log(2), dtype),
    "LOG_TABLE": _log_table,
    "ROUNDED_LOGS": only(FLOAT32, _rounded_logs),
    "LOG": _log_tail(1, by_type(4, 10)),
    "LOG_AFTER_CUBE": _log_tail(3, by_type(4, 10)),
    "SINH": odd_tail(mp.sinh, by_type(1, 0.75), by_type(3, 6)),
    "ATANH": odd_tail(mp.atanh, by_type(0.274, 0.274), by_type(4, 9)),
    "TANH": odd_tail(mp.tanh, by_type(0.625, 0.25), by_type(5, 7)),
    "ERF_PIECES": _erf_pieces,
}
