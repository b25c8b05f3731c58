"""The elementary functions of a complex argument, from the real ones.

Branch cuts, signed zeros and special values follow C99 Annex G. The inverse functions use the formulas of
Kahan's "Branch cuts for complex elementary functions".
"""

from __future__ import annotations

import math

from opwright.maths import exp as real_exp
from opwright.maths import hyperbolic, pairs, scalar, trig
from opwright.maths import log as real_log
from opwright.maths.coefficients.exponential import LN2
from opwright.maths.exact import two_product, two_sum
from opwright.maths.inverse_trig import atan2
from opwright.maths.pairs import Pair, either, is_infinite, is_within, is_zero, seldom, turned, turned_back
from opwright.maths.scalar import Value, copysign, fma, rarely_each, select

_WHOLE_POWER_BITS = 6


def _unit(angle: Value) -> Pair:
    return Pair(trig.cos(angle), trig.sin(angle))


def _is_ordinary(z: Pair) -> Value:
    """Whether e**z can neither overflow nor be undefined."""
    return (abs(z.re) < 0.6 * z.re.dtype.bias) & (abs(z.im) < math.inf)


def _grown(z: Pair, unit: Pair, size: Value, root: Value) -> Pair:
    """size * unit. `root` squared is `size`; a part of the product may be finite when `size` is not."""
    re, im = unit.times(root).times(root)
    is_limit = abs(z.re).eq(math.inf) & ~(abs(z.im) < math.inf)
    rare = Pair(select(is_limit, root, re), select(z.im.eq(0), z.im, select(is_limit & (z.re < 0), 0, im)))
    return seldom(~_is_ordinary(z), rare, unit.times(size))


def exp(z: Pair) -> Pair:
    return _grown(z, _unit(z.im), real_exp.exp(z.re), real_exp.exp(0.5 * z.re))


def exp2(z: Pair) -> Pair:
    """The angle is carried in two parts, which is enough until neighbouring imaginary parts are whole units apart."""
    dtype = z.re.dtype
    angle, low = two_product(z.im, LN2[dtype][0])
    low = fma(z.im, LN2[dtype][1], low)
    nudge = seldom(abs(low) > 2.0 ** -(dtype.fraction_bits // 2 + 2), _unit(low), Pair(low.like(1), low))
    unit = pairs.product(_unit(angle), nudge)
    return _grown(z, Pair(unit.re, select(z.im.eq(0), z.im, unit.im)), real_exp.exp2(z.re), real_exp.exp2(0.5 * z.re))


def expm1(z: Pair) -> Pair:
    whole, half_sine = exp(z), trig.sin(0.5 * z.im)
    near = fma(real_exp.expm1(z.re), trig.cos(z.im), -2 * half_sine * half_sine)
    return Pair(select(abs(z.re) < 1, near, whole.re - 1), whole.im)


def _log_modulus(z: Pair, re_low: Value | None = None) -> Value:
    """The squares are added exactly, as they may be close to 1."""
    zero, is_extreme = z.re.like(0), ~pairs.is_moderate(z)
    rare = (*pairs.near_one(z), pairs.binade(z))
    re, im, doublings = rarely_each(is_extreme, rare, (*z, zero))
    (first, first_low), (second, second_low) = two_product(re, re), two_product(im, im)
    total, error = two_sum(first, second)
    error = error + (first_low + second_low)
    if re_low is not None:
        error = fma(2 * re, select(is_extreme, 0, re_low), error)
    high, low = real_log.log_pair(total, error)
    result = fma(doublings, math.log(2), 0.5 * (high + low))
    edge = select(is_infinite(z), math.inf, select(pairs.is_nan(z), math.nan, select(is_zero(z), -math.inf, result)))
    return scalar.rarely(is_extreme, edge, result)


def log(z: Pair) -> Pair:
    return Pair(_log_modulus(z), atan2(z.im, z.re))


def log2(z: Pair) -> Pair:
    return log(z).times(1 / math.log(2))


def log1p(z: Pair) -> Pair:
    re, re_low = two_sum(z.re, z.re.like(1))
    is_tiny = is_within(z, 2.0 ** -(z.re.dtype.fraction_bits + 1))
    return Pair(select(is_tiny, z.re, _log_modulus(Pair(re, z.im), re_low)), atan2(z.im, re))


def power(z: Pair, w: Pair) -> Pair:
    """By squaring for a small whole exponent. Otherwise the error grows with w log(z)."""
    one = whole = Pair(z.re.like(1), z.re.like(0))
    rest, square = abs(w.re), z
    for _ in range(_WHOLE_POWER_BITS):
        half = scalar.floor(rest * 0.5)
        whole = either((2 * half).eq(rest), whole, pairs.product(whole, square))
        rest, square = half, pairs.product(square, square)
    is_whole = w.im.eq(0) & scalar.floor(w.re).eq(w.re) & rest.eq(0) & (pairs.is_moderate(whole) | w.re.eq(0))
    general = either(is_zero(z) & (w.re > 0), one.times(0), exp(pairs.multiply(w, log(z))))
    return either(is_whole, either(w.re < 0, pairs.reciprocal(whole), whole), general)


def _hyperbolic(z: Pair, is_sine: bool) -> Pair:
    """The part with sinh(x) is the odd one, and that with cosh(x) the even one."""
    x, y = z
    cosine, sine = _unit(y)
    odd_factor, even_factor = (cosine, sine) if is_sine else (sine, cosine)
    usual = Pair(hyperbolic.sinh(x) * odd_factor, hyperbolic.cosh(x) * even_factor)
    root = real_exp.exp(0.5 * abs(x))
    large = Pair(copysign(0.5, x) * root * odd_factor * root, 0.5 * root * even_factor * root)
    odd, even = either(abs(x) > 0.5 * x.dtype.bias, large, usual)
    is_limit = abs(x).eq(math.inf) & ~(abs(y) < math.inf)
    if is_sine:
        return seldom(~_is_ordinary(z), Pair(select(is_limit | x.eq(0), x, odd), select(y.eq(0), y, even)), usual)
    im = select(y.eq(0), copysign(1, x) * y, select(x.eq(0), 0, odd))
    return seldom(~_is_ordinary(z), Pair(select(is_limit, math.inf, even), im), Pair(usual.im, usual.re))


def sinh(z: Pair) -> Pair:
    return _hyperbolic(z, True)


def cosh(z: Pair) -> Pair:
    return _hyperbolic(z, False)


def tanh(z: Pair) -> Pair:
    """(sinh(x) cosh(x) + i sin(y) cos(y)) / (sinh(x)**2 + cos(y)**2), in which nothing cancels."""
    x, y = z
    (cosine, sine), growth = _unit(y), hyperbolic.sinh(x)
    bottom = fma(growth, growth, cosine * cosine)
    usual = Pair(growth * hyperbolic.cosh(x) / bottom, sine * cosine / bottom)
    far = Pair(copysign(1, x), 4 * (sine * cosine) * real_exp.exp_nonpositive(-2 * abs(x)))
    limit = either(abs(x).eq(math.inf), Pair(far.re, copysign(0, y)), Pair(x.like(math.nan), x.like(math.nan)))
    re, im = either(abs(y) < math.inf, either(x.eq(x), far, usual), limit)
    is_usual = (abs(x) < x.dtype.fraction_bits) & (abs(y) < math.inf)
    return seldom(~is_usual, Pair(re, select(y.eq(0), y, im)), usual)


def sin(z: Pair) -> Pair:
    return turned_back(sinh(turned(z)))


def cos(z: Pair) -> Pair:
    return cosh(turned(z))


def tan(z: Pair) -> Pair:
    return turned_back(tanh(turned(z)))


def roots_beside(z: Pair) -> tuple[Pair, Pair]:
    """sqrt(1 - z) and sqrt(1 + z), each on the side of its cut that the sign of a zero says."""
    return pairs.sqrt(Pair(1 - z.re, -z.im)), pairs.sqrt(Pair(1 + z.re, z.im))


def _arc(z: Pair) -> tuple[Value, Pair, Pair, Value]:
    """The real part of z, the roots beside z, and the imaginary part of asin(z).

    Far out only the direction of z matters to the angle, so a number that would overflow is brought closer.
    """
    dtype = z.re.dtype
    limit, steps = 2.0 ** (dtype.bias - 8), 16
    unending = Pair(
        *[select(part.eq(part), sign * limit, part) for part, sign in zip(z, pairs.direction(z), strict=True)]
    )
    closer = either(is_infinite(z), unending, z.times(2.0**-steps))
    rare = (*closer, select(is_infinite(z), math.inf, z.re.like(steps * math.log(2))))
    re, im, excess = rarely_each(~is_within(z, limit), rare, (*z, z.re.like(0)))
    below, above = roots_beside(Pair(re, im))
    height = hyperbolic.asinh(fma(below.re, above.im, -below.im * above.re))
    return re, below, above, copysign(select(excess < math.inf, abs(height) + excess, excess), z.im)


def asin(z: Pair) -> Pair:
    re, below, above, height = _arc(z)
    return Pair(select(z.re.eq(0), z.re, atan2(re, fma(below.re, above.re, -below.im * above.im))), height)


def acos(z: Pair) -> Pair:
    _, below, above, height = _arc(z)
    return Pair(select(z.re.eq(0), math.pi / 2, 2 * atan2(below.re, above.re)), -height)


def asinh(z: Pair) -> Pair:
    return turned_back(asin(turned(z)))


def acosh(z: Pair) -> Pair:
    angle, height = acos(z)
    return Pair(abs(height), select(z.im.eq(z.im), copysign(angle, z.im), z.im))


def atanh(z: Pair) -> Pair:
    x, y = abs(z.re), z.im
    edge, gap = 2.0 ** (x.dtype.fraction_bits + 4), 1 - x
    usual = Pair(0.25 * real_log.log1p(4 * x / fma(gap, gap, y * y)), 0.5 * atan2(2 * y, fma(-y, y, gap * (1 + x))))
    at_pole = x.eq(1) & (abs(y) < 1 / edge)  # where y**2 may underflow
    pole = Pair(0.5 * (math.log(2) - real_log.log(abs(y))), usual.im)
    far_re = select(is_infinite(z) | x.eq(0), 0, pairs.reciprocal(Pair(x, y)).re)
    far = Pair(far_re, select(y.eq(y) & (x.eq(x) | is_infinite(z)), copysign(math.pi / 2, y), math.nan))
    re, im = seldom(at_pole | ~is_within(z, edge), either(at_pole, pole, far), usual)
    return Pair(copysign(re, z.re), im)


def atan(z: Pair) -> Pair:
    return turned_back(atanh(turned(z)))
