"""Minimax polynomials whose coefficients are numbers of a floating type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import mpmath
import numpy as np
from scipy.optimize import linprog

from opwright.dtypes import FLOAT32, DType
from opwright.maths.scalar import rounded

mpmath.mp.prec = 200

Real: TypeAlias = Any  # an mpmath number, or anything that converts to one
Function: TypeAlias = Callable[[Real], Real]

_NODES_PER_TERM = 24  # even, so that no node is the centre, where quotients such as sin(x) / x are 0 / 0
_REFINEMENTS = 3  # each gains about 7 digits


def split(number: Real, dtype: DType, parts: int = 2) -> tuple[float, ...]:
    """Numbers of the type, largest first, whose sum is nearest to `number`."""
    rest, pieces = mpmath.mpf(number), []
    for _ in range(parts):
        pieces.append(rounded(float(rest), dtype))
        rest -= pieces[-1]
    return tuple(pieces)


def _best_step(basis: Any, residual: Any) -> Any:
    """The multiples of the columns of `basis` that leave the smallest largest residual."""
    scale = float(max(abs(residual))) or 1.0
    target = residual.astype(float) / scale
    orthonormal, triangle = np.linalg.qr(basis.astype(float))
    bound = -np.ones((len(target), 1))
    solution = linprog(
        [0] * basis.shape[1] + [1],
        A_ub=np.block([[orthonormal, bound], [-orthonormal, bound]]),
        b_ub=np.concatenate([target, -target]),
        bounds=(None, None),
    )
    return np.linalg.solve(triangle, solution.x[:-1]) * scale


def minimax(
    function: Function, low: Real, high: Real, terms: int, dtype: DType, weight: Function | None = None
) -> tuple[float, ...]:
    """c[0] ... c[terms - 1] that minimise max |weight(x) (function(x) - sum c[k] x**k)| on (low, high).

    The default weight gives relative error. Coefficients are rounded from c[0] up, and the later ones are
    fitted again each time to make up for it. Prints the error reached, in units of the type's epsilon / 2.
    """
    count = _NODES_PER_TERM * terms
    centre, radius = (mpmath.mpf(high) + low) / 2, (mpmath.mpf(high) - low) / 2
    nodes = [centre - radius * mpmath.cospi((k + mpmath.mpf(0.5)) / count) for k in range(count)]
    values = np.array([function(x) for x in nodes])
    weights = np.array([weight(x) for x in nodes]) if weight else 1 / values
    basis = np.array([[w * x**k for k in range(terms)] for x, w in zip(nodes, weights, strict=True)])
    coefficients = np.array([mpmath.mpf(0)] * terms)
    residual = weights * values
    for first in range(terms):
        for _ in range(1 if first else _REFINEMENTS):
            step = _best_step(basis[:, first:], residual)
            coefficients[first:] += step
            residual = residual - basis[:, first:] @ step
        nearest = rounded(float(coefficients[first]), dtype)
        residual = residual + basis[:, first] * (coefficients[first] - nearest)
        coefficients[first] = nearest
    error = float(max(abs(residual))) * 2.0 ** (dtype.fraction_bits + 1)
    print(f"  {dtype}, {terms} terms on ({float(low):.4g}, {float(high):.4g}): error {error:.3g}")
    return tuple(map(float, coefficients))


def by_type(single: Any, double: Any) -> Callable[[DType], Any]:
    return lambda dtype: single if dtype is FLOAT32 else double


def only(wanted: DType, fit: Callable[[DType], tuple[float, ...]]) -> Callable[[DType], tuple[float, ...]]:
    return lambda dtype: fit(dtype) if dtype is wanted else ()


def odd_tail(
    function: Function, reach: Callable[[DType], Real], terms: Callable[[DType], int]
) -> Callable[[DType], tuple[float, ...]]:
    """The fit of (function(x) - x) / x**3 in terms of x**2, for the relative error in the function."""

    def tail(z: Real) -> Real:
        return (function(mpmath.sqrt(z)) / mpmath.sqrt(z) - 1) / z

    def weight(z: Real) -> Real:
        return z * mpmath.sqrt(z) / function(mpmath.sqrt(z))

    return lambda dtype: minimax(tail, 0, reach(dtype) ** 2, terms(dtype), dtype, weight)
