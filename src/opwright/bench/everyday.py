"""NumPy's everyday functions, each alone in an op, beside NumPy and JAX on small and large arrays of float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opwright.bench.case import Case, Function, Random, Spellings, about, new_seed
from opwright.bench.interfaces import OURS

_OWN, _HOSTED = "everyday functions", "the library's own routines"


class _Draw:
    """Arrays of about `size` elements."""

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.side, self.random = size, math.isqrt(size), np.random.default_rng(seed)

    def row(self, length: int | None = None) -> Any:
        return self.random.standard_normal(length or self.size)

    def matrix(self) -> Any:
        return self.random.standard_normal((self.side, self.side))

    def gappy(self) -> Any:
        return np.where(self.matrix() > 1.3, np.nan, self.matrix())

    def integers(self, length: int | None = None) -> Any:
        return self.random.integers(0, 1000, length or self.size)

    def definite(self) -> Any:
        factor = self.matrix()[: self.side // 3]
        return factor @ factor.T

    def points(self, count: int) -> list[Any]:
        return [np.sort(self.row(count)), self.row(count)]


# For each, a function of a namespace and the arrays, and what makes those
_Work = tuple[Any, Callable[[_Draw], list[Any]]]
_WORKS: dict[str, dict[str, _Work]] = {
    _OWN: {
        "nanmean": (lambda xp, x: xp.nanmean(x), lambda d: [d.gappy()]),
        "nanstd of columns": (lambda xp, x: xp.nanstd(x, axis=0), lambda d: [d.gappy()]),
        "nanmax of rows": (lambda xp, x: xp.nanmax(x, axis=1), lambda d: [d.gappy()]),
        "bincount": (lambda xp, i, w: xp.bincount(i, w, minlength=1000), lambda d: [d.integers(), d.row()]),
        "histogram": (lambda xp, x: xp.histogram(x, 50)[0], lambda d: [d.row()]),
        "histogram by edges": (lambda xp, x, at: xp.histogram(x, at)[0], lambda d: [d.row(), np.linspace(-3, 3, 40)]),
        "interp": (lambda xp, *arrays: xp.interp(*arrays), lambda d: [d.row(), *d.points(200)]),
        "interp in order": (lambda xp, *arrays: xp.interp(*arrays), lambda d: [np.sort(d.row()), *d.points(d.side)]),
        "isin": (lambda xp, i, members: xp.isin(i, members), lambda d: [d.integers(), d.integers(200)]),
        "gradient": (lambda xp, x: xp.gradient(x, axis=1), lambda d: [d.matrix()]),
        "trapezoid": (lambda xp, y, x: xp.trapezoid(y, x), lambda d: [d.row(), np.sort(d.row())]),
        "cov": (lambda xp, x: xp.cov(x, rowvar=False), lambda d: [d.row(d.size // 10 * 10).reshape(-1, 10)]),
        "corrcoef": (lambda xp, x, y: xp.corrcoef(x, y), lambda d: [d.row(), d.row()]),
        "convolve": (lambda xp, x, v: xp.convolve(x, v, "same"), lambda d: [d.row(), d.row(31)]),
        "correlate": (lambda xp, x: xp.correlate(x, x, "full"), lambda d: [d.row(5 * d.side)]),
        "kron": (lambda xp, a, b: xp.kron(a, b), lambda d: [d.matrix()[::5, ::5].copy(), d.row(25).reshape(5, 5)]),
        "polyval": (lambda xp, p, x: xp.polyval(p, x), lambda d: [d.row(6), d.row()]),
        "select": (lambda xp, x: xp.select([x < 0, x < 1], [x * x, x], 2.0), lambda d: [d.row()]),
        "unwrap": (lambda xp, x: xp.unwrap(x), lambda d: [3 * d.row()]),
        "delete": (lambda xp, x: xp.delete(x, 3, 1), lambda d: [d.matrix()]),
    },
    _HOSTED: {
        "rfft": (lambda xp, x: xp.fft.rfft(x), lambda d: [d.matrix()]),
        "solve": (lambda xp, a: xp.linalg.solve(a, a[0] + 1), lambda d: [d.definite()]),
        "cholesky": (lambda xp, a: xp.linalg.cholesky(a), lambda d: [d.definite()]),
        "eigvalsh": (lambda xp, a: xp.linalg.eigvalsh(a), lambda d: [d.definite()]),
    },
}


def _spellings(function: Function) -> Spellings:
    return {
        OURS: lambda ow: ow.op(lambda *arrays: function(np, *arrays)),
        "numpy": lambda numpy: functools.partial(function, numpy),
        "jax": lambda jax: functools.partial(function, jax.numpy),
    }


def _arguments(make: Callable[[_Draw], list[Any]], size: int, seed: int) -> list[Any]:
    return make(_Draw(size, seed))


def cases(random: Random) -> Iterator[Case]:
    for group, works in _WORKS.items():
        for name, (function, make) in works.items():
            for size in (about(random, 200), about(random, 1_000_000)):
                arguments = functools.partial(_arguments, make, size, new_seed(random))
                yield Case(group, f"{name} of {size:,}", arguments, _spellings(function))
