"""The special functions' bounds and references: SciPy in float64 for the shorter types, and mpmath for float64."""

import functools
import math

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


def _erfcx(x):
    """mpmath's erfc overflows for a huge argument."""
    if abs(x) > 1e6:
        return (1 - 0.5 / x**2 + 0.75 / x**4) / (x * mp.sqrt(mp.pi)) if x > 0 else mp.inf
    with mp.extraprec(60):
        return mp.erfc(x) * mp.exp(x * x)


def _erfcx_slope(x):
    if x > 1e6:
        return (1.5 / x**2 - 1) / (x * x * mp.sqrt(mp.pi))
    return 2 * x * _erfcx(x) - 2 / mp.sqrt(mp.pi)


def _plain_erfcx_slope(x):
    far = (1.5 / x**2 - 3.75 / x**4 - 1) / (x * x * np.sqrt(np.pi))
    return np.where(x > 300, far, 2 * x * special.erfcx(x) - 2 / np.sqrt(np.pi))


def _erfc(x):
    return mp.erfc(max(min(x, 100), -100))


def exact_log_ndtr(x):
    if x > 0:
        return mp.log1p(-_erfc(x / mp.sqrt(2)) / 2)
    return mp.log(_erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2


def exact_erfcinv(y):
    """By Newton's method, since mpmath has only erfinv, which is slow."""
    if y > 1:
        return -exact_erfcinv(2 - y)
    x = -special.ndtri_exp(float(mp.log(y / 2))) / mp.sqrt(2)
    for _ in range(3):
        x += (mp.erfc(x) - y) * mp.exp(x * x) * mp.sqrt(mp.pi) / 2
    return x if y != 1 else mp.mpf(0)


def exact_erfinv(x):
    return mp.erfinv(x) if abs(x) < 1e-6 else exact_erfcinv(1 - x)


def _inverse(function, in_float64, factor, rate):
    """Its slope is factor * exp(rate * y**2) at the result y."""
    slope = _either(
        lambda x: factor(mp) * mp.exp(rate * function(x) ** 2), lambda x: factor(np) * np.exp(rate * in_float64(x) ** 2)
    )
    return Reference(_either(function, in_float64), slope, 4, 4)


def _scaled_bessel(n, x):
    return mp.besseli(n, x) * mp.exp(-abs(x))


def _scaled_bessel_slope(n, x):
    if abs(x) > 1e20:
        return -_scaled_bessel(n, x) / (2 * x)
    with mp.extraprec(80):
        return (_scaled_bessel(abs(n - 1), x) + _scaled_bessel(n + 1, x)) / 2 - mp.sign(x) * _scaled_bessel(n, x)


def _plain_bessel_slope(n, x):
    """Far out the difference cancels, and the first terms of the asymptotic series take over."""
    size = abs(x)
    i0, i1 = special.i0e(size), special.i1e(size)
    near = i0 - i1 - np.where(size < 1e-100, 0.5, i1 / size) if n else i1 - i0
    first, second = (-3 / 8, -15 / 128) if n else (1 / 8, 9 / 128)
    far = -(0.5 + 1.5 * first / size + 2.5 * second / size**2) / np.sqrt(2 * np.pi * size) / size
    return np.where(size > 1e4, far, near) * (1 if n else np.sign(x))


def _grown(scaled):
    """SciPy's overflow early, and are NaN at infinity."""
    return lambda x: scaled(np.clip(x, -1e3, 1e3)) * np.exp(abs(x) / 2) * np.exp(abs(x) / 2)


def _half_turns(x):
    """sin(pi x) and cos(pi x), with an exact reduction, and pi."""
    pi, r, sign = 4 * np.arctan(x.dtype.type(1)), x - np.rint(x), 1 - 2 * (np.rint(x) % 2)
    return sign * np.sin(pi * r), sign * np.cos(pi * r), pi


def _sinc(x):
    sine, _, pi = _half_turns(x)
    return np.where(x == 0, 1, sine / (pi * x))


def _sinc_slope(x):
    _, cosine, pi = _half_turns(x)
    series = sum((-1) ** k * 2 * k * (pi * x) ** (2 * k - 1) / math.factorial(2 * k + 1) for k in range(1, 10))
    return np.where(abs(x) < 0.25, pi * series, (cosine - _sinc(x)) / x)


def _logit(p):
    return np.where(abs(p - 0.5) < 0.25, 2 * np.arctanh(2 * p - 1), np.log(p / (1 - p)))


def _bell(x, rate):
    """The square is split, since its rounding error would be magnified."""
    x = np.clip(x, -100, 100)
    high = x.astype(np.float32).astype(x.dtype)
    return np.exp(-rate * high * high) * np.exp(-rate * (x - high) * (x + high)) / np.sqrt(np.arctan(x.dtype.type(1)))


_i1 = _either(lambda x: mp.besseli(1, x), _grown(special.i1e))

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
    "erfc": Reference(_either(_erfc, special.erfc), lambda x: -_bell(x, 1), 4, 4),
    "erfcx": Reference(_either(_erfcx, special.erfcx), _either(_erfcx_slope, _plain_erfcx_slope), 4, 4),
    "ndtr": Reference(
        _either(lambda x: _erfc(-x / mp.sqrt(2)) / 2, special.ndtr),
        lambda x: _bell(x, 0.5) / np.sqrt(x.dtype.type(8)),
        4,
        4,
    ),
    "log_ndtr": Reference(
        _either(exact_log_ndtr, special.log_ndtr),
        _either(
            lambda x: mp.sqrt(2 / mp.pi) / _erfcx(-x / mp.sqrt(2)),
            lambda x: np.where(x < -1e10, -x, np.sqrt(2 / np.pi) / special.erfcx(-x / np.sqrt(2))),
        ),
        4,
        4,
    ),
    "erfinv": _inverse(exact_erfinv, special.erfinv, lambda m: m.sqrt(m.pi) / 2, 1),
    "erfcinv": _inverse(
        exact_erfcinv, lambda y: special.erfcinv(np.where(y == 5e-324, 1e-323, y)), lambda m: -m.sqrt(m.pi) / 2, 1
    ),
    "ndtri": _inverse(lambda p: -mp.sqrt(2) * exact_erfcinv(2 * p), special.ndtri, lambda m: m.sqrt(2 * m.pi), 0.5),
    "logit": Reference(_logit, lambda p: 1 / (p * (1 - p)), 4, 4),
    "i0": Reference(_either(lambda x: mp.besseli(0, x), _grown(special.i0e)), _i1, 4, 4),
    "i1": Reference(
        _i1,
        _either(
            lambda x: (mp.besseli(0, x) + mp.besseli(2, x)) / 2,
            _grown(lambda x: _plain_bessel_slope(1, x) + special.i1e(abs(x))),
        ),
        4,
        4,
    ),
    **{
        f"i{n}e": Reference(
            _either(functools.partial(_scaled_bessel, n), getattr(special, f"i{n}e")),
            _either(functools.partial(_scaled_bessel_slope, n), functools.partial(_plain_bessel_slope, n)),
            4,
            4,
        )
        for n in (0, 1)
    },
    "sinc": Reference(_sinc, _sinc_slope, 4, 4, slope_floor=lambda x: np.where(abs(x) > 1, 1 / abs(x), 0)),
}
_SPANS = {"lgamma": (-20, 20), "gamma": (-185, 172), "digamma": (-20, 20), "erfinv": (-1, 1), "erfcinv": (0, 2)}
_SPANS |= dict.fromkeys(("ndtri", "logit"), (0, 1))


def special_sample(name, dtype, count, seed=0):
    """The usual sample, and as many inputs again from where the function has its pieces and its zeros."""
    if np.dtype(dtype).itemsize == 2:
        return sample(dtype, count)
    random, (low, high) = np.random.default_rng(seed), _SPANS.get(name, (-40, 40))
    own = random.uniform(low, high, count // 2) * random.choice([1, 0.25], count // 2)
    return np.concatenate([sample(dtype, count // 2, seed), own.astype(dtype)])
