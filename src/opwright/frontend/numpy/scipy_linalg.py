"""`scipy.linalg`'s factorisations and solvers. Permission to overwrite an operand is never used."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from opwright.dtypes import DType
from opwright.frontend.numpy import dispatch
from opwright.frontend.numpy.binding import IDENTITY, Weak, implements
from opwright.frontend.numpy.linalg import for_vectors_too, typed
from opwright.frontend.numpy.operands import Unhandled, concrete
from opwright.frontend.rebinding import replace
from opwright.ir import traced
from opwright.ir.node import OPS, Node
from opwright.ops.composites import choose, fail_if
from opwright.ops.linalg import Linalg, adjoint, kept, mirrored, on_diagonal, usual_tolerance
from opwright.ops.rearranging import swapaxes

_SCIPY, _real = Linalg("scipy"), importlib.import_module("scipy.linalg")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _traces(function: Any) -> Callable[[_Function], _Function]:
    dispatch.intercept(function)
    return implements(function, fill=IDENTITY, order="?")


def _checked(a: Node, check_finite: bool) -> Node:
    if check_finite and a.dtype.is_inexact:
        fail_if(~OPS["isfinite"](a), ValueError, "array must not contain infs or NaNs")
    return a


@_traces(_real.solve)
def solve(
    a: Node,
    b: Node,
    /,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    *,
    result_type: DType,
) -> Node:
    def solved(a: Node, b: Node) -> Node:
        if assume_a in ("pos", "positive definite"):
            return _SCIPY.cholesky_solve(_SCIPY.cholesky(a, bool(lower)), b, bool(lower))
        if assume_a in ("her", "hermitian") or (assume_a in ("sym", "symmetric") and not a.dtype.is_complex):
            return _SCIPY.solve(mirrored(a, lower), b)
        if assume_a not in (None, "gen", "general"):
            raise Unhandled(f"with assume_a={assume_a!r}", "leave it out, or use solve_triangular")
        return _SCIPY.solve(a, b)

    return for_vectors_too(solved, _checked(a, check_finite), _checked(b, check_finite), result_type)


@_traces(_real.solve_triangular)
def solve_triangular(
    a: Node,
    b: Node,
    /,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    result_type: DType,
) -> Node:
    def solved(a: Node, b: Node) -> Node:
        a = choose(on_diagonal(a), 1, a) if unit_diagonal else a
        if trans in (0, "N"):
            return _SCIPY.solve(a, b, bool(lower))
        return _SCIPY.solve(swapaxes(a, -1, -2) if trans in (1, "T") else adjoint(a), b, not lower)

    return for_vectors_too(solved, _checked(a, check_finite), _checked(b, check_finite), result_type)


@_traces(_real.cholesky)
def cholesky(
    a: Node, /, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True, *, result_type: DType
) -> Node:
    return kept(_SCIPY.cholesky(typed(_checked(a, check_finite), result_type), bool(lower)))


def _cho_factor(a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True) -> Any:
    """SciPy leaves the other triangle undefined. Here it holds zeros."""
    if not traced.is_symbolic(a):
        return _real.cho_factor(a, lower, overwrite_a, check_finite)
    return dispatch.call_function(_real.cholesky, (a, lower, False, check_finite), {}), lower


def _cho_solve(c_and_lower: Any, b: Any, overwrite_b: Any = False, check_finite: Any = True) -> Any:
    factor, lower = c_and_lower
    if not traced.is_symbolic(factor) and not traced.is_symbolic(b):
        return _real.cho_solve(c_and_lower, b, overwrite_b, check_finite)
    for trans in ("N", "C") if concrete(lower) else ("C", "N"):
        b = dispatch.call_function(_real.solve_triangular, (factor, b, trans, lower, False, False, check_finite), {})
        check_finite = False
    return b


replace(_real.cho_factor, _cho_factor)
replace(_real.cho_solve, _cho_solve)


@_traces(_real.inv)
def inv(a: Node, /, overwrite_a: bool = False, check_finite: bool = True, *, result_type: DType) -> Node:
    return kept(_SCIPY.inv(typed(_checked(a, check_finite), result_type)))


@_traces(_real.det)
def det(a: Node, /, overwrite_a: bool = False, check_finite: bool = True, *, result_type: DType) -> Node:
    return _SCIPY.det(typed(_checked(a, check_finite), result_type))


@_traces(_real.eigh)
def eigh(
    a: Node,
    /,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    result_type: DType,
) -> Any:
    a = typed(_checked(a, check_finite), result_type)
    return _SCIPY.eigvalsh(a, bool(lower)) if eigvals_only else _SCIPY.eigh(a, bool(lower))


@_traces(_real.eigvalsh)
def eigvalsh(
    a: Node, /, lower: bool = True, overwrite_a: bool = False, check_finite: bool = True, *, result_type: DType
) -> Any:
    return eigh(a, lower, True, check_finite=check_finite, result_type=result_type)


@_traces(_real.svd)
def svd(
    a: Node,
    /,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    result_type: DType,
) -> Any:
    a = typed(_checked(a, check_finite), result_type)
    return _SCIPY.svd(a, bool(full_matrices)) if compute_uv else _SCIPY.svdvals(a)


@_traces(_real.svdvals)
def svdvals(a: Node, /, overwrite_a: bool = False, check_finite: bool = True, *, result_type: DType) -> Any:
    return svd(a, compute_uv=False, check_finite=check_finite, result_type=result_type)


@_traces(_real.qr)
def qr(
    a: Node, /, overwrite_a: bool = False, mode: str = "full", check_finite: bool = True, *, result_type: DType
) -> list[Node]:
    if mode not in ("full", "economic", "r"):
        raise Unhandled(f"with mode={mode!r}", "use 'full', 'economic' or 'r'")
    found = _SCIPY.qr(typed(_checked(a, check_finite), result_type), "reduced" if mode == "economic" else "complete")
    return found[1:] if mode == "r" else found


@_traces(_real.pinv)
def pinv(
    a: Node, /, atol: Weak | None = None, rtol: Weak | None = None, check_finite: bool = True, *, result_type: DType
) -> Node:
    a = typed(_checked(a, check_finite), result_type)
    relative = usual_tolerance(a) if rtol is None else rtol
    if atol is not None:  # SciPy adds the two.
        return _SCIPY.pinv(a, atol + relative * OPS["max"](_SCIPY.svd(a)[1], -1), 0)
    return _SCIPY.pinv(a, 0, relative)


@_traces(_real.expm)
def expm(a: Node, /, *, result_type: DType) -> Node:
    return _SCIPY.expm(typed(a, result_type))
