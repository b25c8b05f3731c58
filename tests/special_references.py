"""The special functions' bounds and references: SciPy in float64 for the shorter types, and mpmath for float64."""

import mpmath as mp
import numpy as np
from references import Reference, exactly
from scipy import special

from opwright.testing import sample


def _either(function, in_float64):
    """SciPy also decides at zeros, poles, infinities and NaN."""

    def reference(*inputs):
        plain = in_float64(*[x.astype(np.float64) for x in inputs])
        if inputs[0].dtype == np.float64:
            return plain
        found = plain.astype(np.longdouble)
        is_usual = np.isfinite(plain) & np.all([np.isfinite(x) & (x != 0) for x in inputs], 0)
        for i in np.flatnonzero(is_usual):
            found[i] = exactly(function, *[x[i] for x in inputs])
        return found

    return reference


def _is_pole(x):
    return (x <= 0) & (x == np.floor(x))


def _lgamma(x):
    return np.where(np.isinf(x), np.inf, np.where(abs(x) < 1e-300, -np.log(abs(x)), special.gammaln(x)))


def exact_lgamma(x):
    return mp.loggamma(x).real


def _gamma(x):
    """SciPy's underflows early."""
    return np.where(x < -160, special.gammasgn(x) * np.exp(special.gammaln(x)), special.gamma(x))


def exact_polygamma(n, x):
    """mpmath would add a term for each integer from x up to 0."""
    if x > -1:
        return mp.psi(n, x)
    fraction = x - mp.floor(x)
    return (mp.psi(n, fraction) - (-1) ** n * mp.psi(n, 1 - fraction)) + (-1) ** n * mp.psi(n, 1 - x)


def _polygamma(n, x):
    """So would SciPy."""
    far = np.where(x < -1, x, -1.5)
    fraction = far - np.floor(far)
    rest = special.polygamma(n, 1 - far) - special.polygamma(n, 1 - fraction)
    found = np.where(x < -1, special.polygamma(n, fraction) + (-1) ** n * rest, special.polygamma(n, np.maximum(x, -1)))
    return np.where(_is_pole(x), -((-1) ** n) * np.inf, found)


def polygamma(n):
    return _either(lambda x: exact_polygamma(n, x), lambda x: _polygamma(n, x))


def _where_negative(function):
    return lambda x: np.where(x < 0, np.maximum(function(1 - np.minimum(x, 0).astype(np.float64)), 1), 0)


def _gamma_slope(x):
    return np.where(x == 0, -np.inf, _gamma(x) * special.psi(x))


def _exact_betaln(a, b):
    with mp.extraprec(max(0, mp.mag(max(abs(a), abs(b))) - min(0, mp.mag(min(abs(a), abs(b)))))):
        return exact_lgamma(a) + exact_lgamma(b) - exact_lgamma(a + b)


def betaln(a, b):
    """SciPy loses digits where one operand is large, so mpmath serves every type."""
    return np.array([exactly(_exact_betaln, *pair) for pair in zip(a, b, strict=True)])


_digamma = _either(mp.digamma, special.psi)
_digamma_floor = _where_negative(special.psi)


def _gamma_slope_floor(x):
    """The slope is gamma times digamma, and so has no more bits than a subnormal gamma."""
    x, tiny = x.astype(np.float64), np.finfo(np.float32 if x.dtype == np.float64 else np.float64).tiny
    return np.maximum(abs(_gamma(x)) * _digamma_floor(x), tiny * abs(special.psi(x)))


SPECIAL = {
    "lgamma": Reference(
        _either(exact_lgamma, _lgamma), _digamma, 4, 4, 0.51, _where_negative(special.gammaln), _digamma_floor
    ),
    "gamma": Reference(
        _either(mp.gamma, _gamma),
        _either(lambda x: mp.gamma(x) * mp.digamma(x), _gamma_slope),
        4,
        4,
        slope_floor=_gamma_slope_floor,
    ),
    "digamma": Reference(_digamma, polygamma(1), 4, 4, floor=_digamma_floor),
}
_SPANS = {"lgamma": (-20, 20), "gamma": (-185, 172), "digamma": (-20, 20)}


def special_sample(name, dtype, count, seed=0):
    """The usual sample, and as many inputs again from where the function has its pieces and its zeros."""
    if np.dtype(dtype).itemsize == 2:
        return sample(dtype, count)
    random, (low, high) = np.random.default_rng(seed), _SPANS.get(name, (-40, 40))
    own = random.uniform(low, high, count // 2) * random.choice([1, 0.25], count // 2)
    return np.concatenate([sample(dtype, count // 2, seed), own.astype(dtype)])
