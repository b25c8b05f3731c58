"""Rules for `torch.linalg` and `torch.fft`. PyTorch's own routines compute the factorisations and the transforms."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from opwright.dtypes import DType
from opwright.frontend.torch.results import IDENTITY, SHRINKERS, miniature
from opwright.frontend.torch.rules.table import Unsupported, aten, overloads, rule
from opwright.frontend.torch.sizes import shape_of
from opwright.ir import shapes
from opwright.ir.elementwise import as_node, cast
from opwright.ir.external import destination
from opwright.ir.node import OPS, Node
from opwright.ops.composites import choose, resized
from opwright.ops.fourier import Fourier
from opwright.ops.linalg import Linalg, adjoint, kept, on_diagonal, usual_tolerance
from opwright.ops.rearranging import expand_dims, squeeze

_TORCH = Linalg("torch")
_FROM_CHOLESKY = Linalg("torch", fills_triangles=True)  # as PyTorch's own gradient does
_LONGEST = 3  # rows or columns of a miniature
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def _small_identities(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Each stack keeps one matrix, and a tolerance one element."""

    def small(name: str, x: Any) -> Any:
        shape = shape_of(x)
        if len(shape) < 2 or name.endswith("tol"):
            return miniature(x, [min(n, 1 if name.endswith("tol") else _LONGEST) for n in shape])
        return miniature(x, [*[min(n, 1) for n in shape[:-2]], *[min(n, _LONGEST) for n in shape[-2:]]], IDENTITY)

    return {name: small(name, x) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


def _on_matrices(*operators: Any, shrinker: Any = _small_identities) -> Callable[[_Rule], _Rule]:
    SHRINKERS.update({overload: shrinker for operator in operators for overload in overloads(operator)})
    return rule(*operators)


_on_matrices(aten.linalg_inv)(lambda _, a: kept(_TORCH.inv(a)))
_on_matrices(aten.linalg_det)(lambda _, a: _TORCH.det(a))
_on_matrices(aten.linalg_slogdet)(lambda _, a: _TORCH.slogdet(a))
_on_matrices(aten.linalg_cholesky, aten.cholesky)(lambda _, a, upper: kept(_TORCH.cholesky(a, not upper)))
_on_matrices(aten.linalg_eigh)(lambda _, a, triangle: _TORCH.eigh(a, triangle.upper() == "L"))
_on_matrices(aten.linalg_eigvalsh)(lambda _, a, triangle: _TORCH.eigvalsh(a, triangle.upper() == "L"))
_on_matrices(aten.linalg_eig)(lambda _, a: _TORCH.eig(a))
_on_matrices(aten.linalg_eigvals)(lambda _, a: _TORCH.eig(a)[0])
_on_matrices(aten.linalg_svd)(lambda _, a, is_full, driver: _TORCH.svd(a, is_full))
_on_matrices(aten.linalg_svdvals)(lambda _, a, driver: _TORCH.svdvals(a))
_on_matrices(aten.linalg_matrix_power)(lambda _, a, n: +_TORCH.matrix_power(a, n))
_on_matrices(aten.linalg_matrix_exp)(lambda dtype, a: _TORCH.expm(cast(a, dtype.working)))
_on_matrices(aten.cholesky_solve)(lambda _, b, factor, upper: _FROM_CHOLESKY.cholesky_solve(factor, b, not upper))


@_on_matrices(aten.cholesky_inverse)
def _cholesky_inverse(dtype: DType, factor: Node, upper: bool) -> Node:
    return _FROM_CHOLESKY.cholesky_solve(factor, cast(on_diagonal(factor), dtype), not upper)


@_on_matrices(aten.linalg_qr)
def _qr(dtype: DType, a: Node, mode: str) -> list[Node]:
    return [shapes.constant(0, dtype, (0,)), *_TORCH.qr(a, mode)] if mode == "r" else _TORCH.qr(a, mode)


def _is_vector(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether PyTorch takes the right-hand side for vectors."""
    return len(b) == 1 or shapes.are_equal(tuple(a[:-1]), tuple(b))


def _small_system(arguments: Mapping[str, Any]) -> dict[str, Any]:
    (first, a), (second, b), *_ = arguments.items()
    small = _small_identities(arguments)
    if b.ndim > 1 and _is_vector(shape_of(a), shape_of(b)):
        small[second] = miniature(b, small[first].shape[:-1])
    return small


def _from_either_side(a: Node, b: Node, left: bool, lower: bool | None = None) -> Node:
    if left:
        return _TORCH.solve(a, b, lower)
    return adjoint(_TORCH.solve(adjoint(a), adjoint(b), None if lower is None else not lower))


@_on_matrices(aten.linalg_solve, shrinker=_small_system)
def _solve(dtype: DType, a: Node, b: Node, left: bool) -> Node:
    if _is_vector(a.shape, b.shape):
        return squeeze(kept(_TORCH.solve(a, expand_dims(b, -1))), -1)
    return kept(_from_either_side(a, b, left))


@_on_matrices(aten.linalg_solve_triangular)
def _solve_triangular(dtype: DType, a: Node, b: Node, upper: bool, left: bool, has_unit_diagonal: bool) -> Node:
    a = choose(on_diagonal(a), 1, a) if has_unit_diagonal else a
    return _from_either_side(cast(a, dtype), cast(b, dtype), left, not upper)


def _tolerances(a: Node, atol: Any, rtol: Any) -> tuple[Any, Any]:
    """Without a positive absolute tolerance, the relative one has a default."""
    atol = 0.0 if atol is None else atol
    return atol, choose(as_node(atol) > 0, 0, usual_tolerance(a)) if rtol is None else rtol


@_on_matrices(aten.linalg_pinv.atol_rtol_tensor, aten.linalg_pinv.atol_rtol_float)
def _pinv(dtype: DType, a: Node, atol: Any, rtol: Any, hermitian: bool) -> Node:
    return _TORCH.pinv(a, *_tolerances(a, atol, rtol), hermitian)


@_on_matrices(aten.linalg_matrix_rank.atol_rtol_tensor, aten.linalg_matrix_rank.atol_rtol_float)
def _matrix_rank(dtype: DType, a: Node, atol: Any, rtol: Any, hermitian: bool) -> Any:
    return OPS["sum"](
        _TORCH.rank(abs(_TORCH.eigvalsh(a)) if hermitian else _TORCH.svdvals(a), *_tolerances(a, atol, rtol)), -1
    )


@_on_matrices(aten.linalg_lstsq, shrinker=_small_system)
def _lstsq(dtype: DType, a: Node, b: Node, rcond: float | None, driver: str | None) -> list[Node]:
    if driver not in (None, "gelsy") or destination.get().backend != "cpu":
        raise Unsupported("with a driver other than the CPU's default")
    is_vector = _is_vector(a.shape, b.shape)
    x = _TORCH.lstsq(a, expand_dims(b, -1) if is_vector else b, rcond)
    rank, nothing = (
        OPS["sum"](_TORCH.rank(_TORCH.svdvals(a), 0, _TORCH.cutoff(a, rcond)), -1),
        shapes.constant(0, dtype.part, (0,)),
    )
    return [squeeze(x, -1) if is_vector else x, nothing, rank, nothing]


def _fourier(x: Node, dims: Sequence[int], normalization: int) -> Fourier:
    return Fourier.along("torch", x, dims, (0, 0.5, 1)[normalization])


def _small_spectrum(arguments: Mapping[str, Any]) -> dict[str, Any]:
    terms = min(shape_of(arguments["self"])[arguments["dim"][-1]], _LONGEST)
    return {**arguments, "last_dim_size": 2 * terms - 1}


SHRINKERS[aten._fft_c2r.default] = _small_spectrum


@rule(aten._fft_c2c)
def _complex_transform(dtype: DType, x: Node, dims: Sequence[int], normalization: int, is_forward: bool) -> Node:
    return _fourier(x, dims, normalization).complex(x, not is_forward) if dims else +x


@rule(aten._fft_r2c)
def _transform_of_real(dtype: DType, x: Node, dims: Sequence[int], normalization: int, is_half: bool) -> Node:
    fourier = _fourier(x, dims, normalization)
    return fourier.of_real(x) if is_half else fourier.complex(x, False)


@rule(aten._fft_c2r)
def _transform_to_real(dtype: DType, x: Node, dims: Sequence[int], normalization: int, points: int) -> Node:
    return _fourier(x, dims, normalization).to_real(resized(x, dims[-1], points // 2 + 1), points)
