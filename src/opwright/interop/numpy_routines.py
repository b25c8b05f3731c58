"""NumPy's routines, for `routines.py`. NumPy passes CuPy's arrays on to CuPy's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwright.interop.routines import matrix_by_matrix

_MOST_UNSPLIT = 48  # rows of a triangle that is solved as any other matrix is


def takes(array: Any) -> bool:
    return hasattr(array, "__cuda_array_interface__") and hasattr(array, "__array_function__")


def on_own(function: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> Sequence[Any]:
    return [y.astype(y.dtype, "C", copy=False) for y in function(*arrays)]


def on_numpy(function: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> Sequence[Any]:
    return function(*arrays)


def _solve_triangular(a: Any, b: Any, lower: bool) -> Any:
    """NumPy has no such routine. Its solver never pivots an upper triangle, and products do most of the work."""
    half = a.shape[-1] // 2
    if a.shape[-1] <= _MOST_UNSPLIT:
        order = slice(None, None, -1 if lower else 1)
        return np.linalg.solve(np.triu(a[..., order, order]), b[..., order, :])[..., order, :]
    first, second = (slice(half), slice(half, None))[:: 1 if lower else -1]
    x = np.empty_like(b, order="C")
    x[..., first, :] = _solve_triangular(a[..., first, first], b[..., first, :], lower)
    rest = b[..., second, :] - a[..., second, first] @ x[..., first, :]
    x[..., second, :] = _solve_triangular(a[..., second, second], rest, lower)
    return x


def _inverse_or_nan(a: Any) -> Any:
    try:
        return np.linalg.inv(a)
    except np.linalg.LinAlgError:
        is_singular = (np.linalg.slogdet(a)[0] == 0)[..., None, None]
        return np.where(is_singular, np.nan, np.linalg.inv(np.where(is_singular, np.eye(a.shape[-1]), a)))


def adjugate(a: Any, xp: Any = np, inverse: Callable[[Any], Any] = _inverse_or_nan) -> Any:
    """The determinant times the inverse. A singular matrix has one too, which its singular values give."""
    determinant = xp.linalg.det(a)
    result, is_singular = determinant[..., None, None] * inverse(a), determinant == 0
    if is_singular.any():
        u, s, vh = xp.linalg.svd(a[is_singular])
        is_own = xp.diag(xp.ones_like(s[0])) == 1
        others = xp.where(is_own, 1, s[..., None, :]).prod(-1) * xp.linalg.det(u @ vh)[..., None]
        result[is_singular] = (vh.conj().mT * others[..., None, :]) @ u.conj().mT
    return result


def _residuals(sums: Any, has_full_rank: Any) -> Any:
    if not has_full_rank.all():
        raise TypeError(
            "np.linalg.lstsq: the columns are not independent, so the residuals would be empty, but an op's shapes "
            "cannot depend on the data; compute them from the solution"
        )
    return sums.copy()


def _quietly(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what only a derivative calls. Like our kernels, it gives no warning of an overflow or a NaN."""
    return np.errstate(all="ignore")(function)


def fourier_routines(fft: Any) -> dict[str, Callable[..., Any]]:
    """From a module such as `np.fft`. A result is divided by its number of points to the given `power`."""

    def norm(power: float, is_inverse: bool) -> str:
        return "ortho" if power == 0.5 else "backward" if bool(power) == is_inverse else "forward"

    def transform(name: str) -> Callable[..., Any]:
        def routine(x: Any, axes: tuple[int, ...], power: float, is_odd: bool = False) -> Any:
            last = 2 * (x.shape[axes[-1]] - 1) + is_odd if name == "irfft" else None
            if len(axes) == 1:
                return getattr(fft, name)(x, last, axes[0], norm(power, name[0] == "i"))
            sizes = None if last is None else [*[x.shape[axis] for axis in axes[:-1]], last]
            return getattr(fft, f"{name}n")(x, sizes, axes, norm(power, name[0] == "i"))

        return routine

    return {name: transform(name) for name in ("fft", "ifft", "rfft", "irfft")}


ROUTINES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np.linalg, name) for name in ("solve", "inv", "det", "slogdet", "cholesky", "eig", "svd", "qr")},
    "eigh": lambda a, lower: np.linalg.eigh(a, "L" if lower else "U"),
    "eigvalsh": lambda a, lower: np.linalg.eigvalsh(a, "L" if lower else "U"),
    "svdvals": lambda a: np.linalg.svd(a, compute_uv=False),
    "lstsq": matrix_by_matrix(lambda a, b, rcond: np.linalg.lstsq(a, b, rcond)[0]),
    "residuals": _residuals,
    "solve_triangular": _quietly(_solve_triangular),
    "inverse_or_nan": _quietly(_inverse_or_nan),
    "adjugate": _quietly(adjugate),
    **fourier_routines(np.fft),
}
