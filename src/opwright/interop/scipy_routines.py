"""SciPy's routines, for `routines.py`. NumPy's serve where the two call the same one of LAPACK's."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from opwright.interop import numpy_routines
from opwright.interop.routines import matrix_by_matrix

on_numpy = numpy_routines.on_numpy


def takes(array: Any) -> bool:
    return False


class _Later:
    """A part of SciPy, which is imported only if a program uses it."""

    def __init__(self, part: str) -> None:
        self._part = part

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(f"scipy.{self._part}"), name)


def _unchecked(name: str) -> Callable[..., Any]:
    """Our kernels check that the operands are finite, where the caller has asked for that."""
    return matrix_by_matrix(lambda *arrays, **options: getattr(_linalg, name)(*arrays, check_finite=False, **options))


def _qr(a: Any, mode: str) -> Any:
    q, r = _unchecked("qr")(a, mode="full" if mode == "complete" else "economic")
    return r if mode == "r" else (q, r)


_linalg = _Later("linalg")
ROUTINES: dict[str, Callable[..., Any]] = {
    **numpy_routines.ROUTINES,
    **{name: _unchecked(name) for name in ("solve_triangular", "eigh", "eigvalsh", "svd", "svdvals")},
    "cholesky": lambda a, upper: _unchecked("cholesky")(a, lower=not upper),
    "qr": _qr,
    "expm": lambda a: _linalg.expm(a),
    **numpy_routines.fourier_routines(_Later("fft")),
}
