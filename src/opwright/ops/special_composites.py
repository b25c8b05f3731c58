"""Special functions that are a few ops each, from floating nodes to a node. Their edges are SciPy's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from opwright.dtypes import FLOAT64
from opwright.ir.differentiate import stop_gradient, sum_of
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Rule, with_tangent
from opwright.ir.node import Node, Tangents
from opwright.maths import log as logarithms
from opwright.ops.arithmetic import floor, maximum, minimum, where
from opwright.ops.composites import choose
from opwright.ops.define import helper
from opwright.ops.exponential import exp, expm1, hypot, log, log1p, logaddexp, xlogy
from opwright.ops.gamma import betaln, gamma, lgamma
from opwright.ops.logic import equal, isfinite, isinf, isnan
from opwright.ops.rounding import round
from opwright.ops.trigonometric import sin

_LN2 = math.log(2)
_LARGEST_GAMMA = 171  # an argument at which gamma still fits float64
_MOST_FACTORS = 20  # SciPy multiplies fewer out, and only then has a binomial coefficient of infinity
_NEAR_ZERO = 1 / 16  # A series serves up to here, since the derivative of a quotient would cancel.
_EXPM1_SERIES = [1 / math.factorial(k + 1) for k in range(10)]
_LOG1P_SERIES = [(-1) ** k / (k + 1) for k in range(14)]


def nan_at_infinity(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    """NumPy, SciPy and PyTorch all give that for i0 and i1."""
    return lambda x: choose(isinf(x), math.nan, function(x))


def logaddexp2(x: Node, y: Node) -> Any:
    """The shift keeps the sum of equal powers exact."""
    larger = stop_gradient(maximum(x, y))
    shift = where(isfinite(larger), larger, 0)
    return shift + logaddexp((x - shift) * _LN2, (y - shift) * _LN2) / _LN2


def cosm1(x: Node) -> Any:
    return -2 * sin(x / 2) ** 2


def xlog1py(x: Node, y: Node) -> Node:
    def tangent(result: Derived, tangents: Tangents) -> Node | None:
        x, y = result.operands
        slopes = where(equal(x, 0) & (y <= -1), 0, log1p(y)), x / (1 + y)
        return sum_of([t * slope for t, slope in zip(tangents, slopes, strict=True) if t is not None])

    return Derived(where(equal(x, 0) & ~isnan(y), 0, x * log1p(y)), [x, y], Rule(tangent))


def entr(p: Node) -> Node:
    return with_tangent(where(p < 0, -math.inf, -xlogy(p, p)), p, lambda t, _, p: t * (-1 - log(p)))


_log_ratio = helper(logarithms.log_ratio, lambda t, _, x, y: t / x, lambda t, _, x, y: -t / y, cost=42)


def rel_entr(x: Node, y: Node) -> Node:
    outside = where(isnan(x) | isnan(y), math.nan, math.inf)
    return choose((x > 0) & (y > 0), x * _log_ratio(x, y), where(equal(x, 0) & (y >= 0), 0, cast(outside, x.dtype)))


def kl_div(x: Node, y: Node) -> Any:
    return rel_entr(x, y) + where((x >= 0) & (y > 0), y - x, 0)


def huber(delta: Node, r: Node) -> Node:
    return choose(delta < 0, math.inf, where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta)))


def pseudo_huber(delta: Node, r: Node) -> Node:
    """delta**2 * (sqrt(1 + (r / delta)**2) - 1), in a form that does not cancel."""
    smooth = where(isinf(r), delta * abs(r / delta), r * (r / (1 + hypot(1, r / delta))))
    smooth = where(isinf(delta) | isnan(delta), where(equal(r, 0), 0, math.nan * r), smooth)
    return choose(delta < 0, math.inf, where(equal(delta, 0), 0, smooth))


def _over_rate(function: Callable[[Node], Node], series: Sequence[float], x: Any, rate: Node) -> Node:
    """function(rate * x) / rate, and its limit x where the rate is 0. `series` is that of function(z) / z."""
    z: Any = rate * x
    near: Any = series[-1]
    for coefficient in series[-2::-1]:
        near = near * z + coefficient
    return choose(abs(z) < _NEAR_ZERO, x * near, where(equal(rate, 0), x, function(z) / rate))


def exprel(x: Node) -> Node:
    return choose(equal(x, math.inf), x, _over_rate(expm1, _EXPM1_SERIES, 1, x))


def boxcox(x: Node, power: Node) -> Node:
    return _over_rate(expm1, _EXPM1_SERIES, log(x), power)


def boxcox1p(x: Node, power: Node) -> Node:
    return _over_rate(expm1, _EXPM1_SERIES, log1p(x), power)


def inv_boxcox(y: Node, power: Node) -> Any:
    return exp(_over_rate(log1p, _LOG1P_SERIES, y, power))


def inv_boxcox1p(y: Node, power: Node) -> Any:
    return expm1(_over_rate(log1p, _LOG1P_SERIES, y, power))


def _is_whole(x: Node) -> Any:
    return equal(floor(x), x)


def _is_odd(x: Node) -> Any:
    """Whether floor(x) is."""
    return floor(x) > 2 * floor(x / 2)


def _is_gamma_negative(x: Node) -> Any:
    return (x < 0) & _is_odd(x)


def gammasgn(x: Node) -> Node:
    sign = cast(where(_is_gamma_negative(x) | equal(1 / x, -math.inf), -1, 1), x.dtype)
    return choose(((x < 0) & _is_whole(x)) | isnan(x), math.nan, sign)


def _is_pole(x: Node) -> Any:
    return (x <= 0) & _is_whole(x)


def log_beta(a: Node, b: Node) -> Node:
    """`betaln` with SciPy's edges: a pole outweighs NaN, and two infinities give NaN."""
    result = where(equal(minimum(a, b), math.inf), math.nan, betaln(a, b))
    return choose(isnan(a + b) & (_is_pole(a) | _is_pole(b)), math.inf, result)


def beta(a: Node, b: Node) -> Node:
    """In float64, as SciPy's is. The exponential magnifies the error of betaln, so gammas serve where they fit."""
    a, b = cast(a, FLOAT64), cast(b, FLOAT64)
    low, high = minimum(a, b), maximum(a, b)
    is_limit = _is_whole(a) & _is_whole(b) & (a + b <= 0) & isfinite(low)
    of_gammas = _is_gamma_negative(a) ^ _is_gamma_negative(b) ^ _is_gamma_negative(a + b)
    is_negative = where(_is_pole(a) | _is_pole(b), is_limit & _is_odd(where(_is_pole(a), b, a)), of_gammas)
    size, fits = exp(log_beta(a, b)), (low > 1 / _LARGEST_GAMMA) & (a + b < _LARGEST_GAMMA)
    return choose(fits, gamma(high) / gamma(a + b) * gamma(low), where(is_negative, -size, size))


def binom(n: Node, k: Node) -> Node:
    """At whole numbers the nearest whole number is the better value, and keeps the smooth function's derivative."""
    n, k = cast(n, FLOAT64), cast(k, FLOAT64)
    fewer = where(_is_whole(n) & (k > n / 2), n - k, k)  # so that only the larger argument of beta is rounded
    smooth = 1 / ((n + 1) * beta(n - fewer + 1, fewer + 1))
    correction = where(_is_whole(n) & _is_whole(k) & isfinite(smooth), round(smooth) - smooth, 0)
    is_product = equal(n, math.inf) & _is_whole(k) & (k >= 0) & (k < _MOST_FACTORS)
    result = where(is_product, where(k > 0, n, 1), smooth + stop_gradient(correction))
    return choose(((n < 0) & _is_whole(n)) | equal(k, math.inf), math.nan, result)


def multigammaln(a: Node, dimensions: int) -> Any:
    return sum([lgamma(a - j / 2) for j in range(dimensions)], dimensions * (dimensions - 1) / 4 * math.log(math.pi))
