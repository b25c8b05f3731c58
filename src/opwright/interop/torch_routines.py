"""PyTorch's routines, for `routines.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opwright.interop.numpy_routines import adjugate, fourier_routines


def takes(array: Any) -> bool:
    return isinstance(array, torch.Tensor)


def _tensor(array: Any) -> Any:
    is_plain = array.flags.behaved and array.dtype.isnative and min(array.strides) >= 0
    return torch.from_numpy(array if is_plain else array.astype(array.dtype.newbyteorder("=")))


def on_own(function: Callable[..., Sequence[Any]], tensors: Sequence[Any]) -> Sequence[Any]:
    return [y.resolve_conj().contiguous() for y in function(*tensors)]


def on_numpy(function: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> Sequence[Any]:
    """On the CPU, a plan works on NumPy's views of the tensors."""
    return [y.numpy() for y in on_own(function, list(map(_tensor, arrays)))]


def _inverse_or_nan(a: Any) -> Any:
    inverse, failures = torch.linalg.inv_ex(a)
    return inverse.masked_fill_((failures != 0)[..., None, None], torch.nan)


def _qr(a: Any, mode: str) -> Any:
    found = torch.linalg.qr(a, mode)
    return found.R if mode == "r" else found


_SAME = ("solve", "inv", "det", "slogdet", "cholesky", "eig", "svd", "svdvals")
ROUTINES: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch.linalg, name) for name in _SAME},
    "eigh": lambda a, lower: torch.linalg.eigh(a, "L" if lower else "U"),
    "eigvalsh": lambda a, lower: torch.linalg.eigvalsh(a, "L" if lower else "U"),
    "qr": _qr,
    "lstsq": lambda a, b, rcond: torch.linalg.lstsq(a, b, rcond).solution,
    "solve_triangular": lambda a, b, lower: torch.linalg.solve_triangular(a, b, upper=not lower),
    "expm": lambda a: torch.linalg.matrix_exp(a.contiguous()),
    "inverse_or_nan": _inverse_or_nan,
    "adjugate": lambda a: adjugate(a, torch, _inverse_or_nan),
    **fourier_routines(torch.fft),
}
