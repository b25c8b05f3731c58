"""`np.linalg`'s factorisations and solvers. NumPy's own routines compute them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opwright.dtypes import DType
from opwright.frontend.numpy import reductions
from opwright.frontend.numpy.binding import IDENTITY, Weak, implements
from opwright.frontend.numpy.operands import Unhandled
from opwright.ir import context, shapes
from opwright.ir.elementwise import cast
from opwright.ir.kinds.derived import with_tangent
from opwright.ir.node import OPS, Node
from opwright.ops import hosted
from opwright.ops.composites import along, choose, flatten
from opwright.ops.linalg import Linalg, kept, mirrored, usual_tolerance
from opwright.ops.rearranging import expand_dims, squeeze

_NUMPY = Linalg("numpy")


def typed(a: Node, result_type: DType) -> Node:
    """With the precision of the result, which may be real where a is not."""
    return cast(a, result_type.paired if a.dtype.is_complex else result_type)


def _inexact(a: Node) -> Node:
    return cast(a, context.promotion().quotient(a.dtype))


def for_vectors_too(solved: Any, a: Node, b: Node, dtype: DType) -> Node:
    """`solved(a, b)`, where b may be one vector."""
    x = kept(solved(cast(a, dtype), cast(expand_dims(b, -1) if b.ndim == 1 else b, dtype)))
    return squeeze(x, -1) if b.ndim == 1 else x


@implements(np.linalg.solve, fill=IDENTITY)
def solve(a: Node, b: Node, /, *, result_type: DType) -> Node:
    return for_vectors_too(_NUMPY.solve, a, b, result_type)


implements(np.linalg.inv, fill=IDENTITY)(lambda a, /: kept(_NUMPY.inv(_inexact(a))))
implements(np.linalg.det, fill=IDENTITY)(lambda a, /: _NUMPY.det(_inexact(a)))
implements(np.linalg.slogdet, fill=IDENTITY)(lambda a, /: _NUMPY.slogdet(_inexact(a)))
implements(np.linalg.cholesky, fill=IDENTITY)(lambda a, /, upper=False: kept(_NUMPY.cholesky(_inexact(a), not upper)))
implements(np.linalg.eigh)(lambda a, /, UPLO="L": _NUMPY.eigh(_inexact(a), UPLO.upper() == "L"))
implements(np.linalg.eigvalsh)(lambda a, /, UPLO="L": _NUMPY.eigvalsh(_inexact(a), UPLO.upper() == "L"))
implements(np.linalg.svdvals)(lambda a, /: _NUMPY.svdvals(_inexact(a)))


@implements(np.linalg.eig)
def eig(a: Node, /) -> list[Node]:
    if not a.dtype.is_complex:
        raise Unhandled("of a real matrix, whose result's type depends on the data,", "pass a + 0j, or use eigh")
    return _NUMPY.eig(a)


implements(np.linalg.eigvals)(lambda a, /: eig(a)[0])


@implements(np.linalg.matrix_power, fill=IDENTITY, views=True)
def matrix_power(a: Node, /, n: int, *, result_type: DType) -> Node:
    return _NUMPY.matrix_power(cast(a, result_type), int(n))


def _read(a: Node, hermitian: bool) -> Node:
    return mirrored(_inexact(a), True) if hermitian else _inexact(a)


@implements(np.linalg.svd)
def svd(a: Node, /, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    if hermitian and compute_uv:
        raise Unhandled("with hermitian=True", "leave that out, or use eigh")
    return _NUMPY.svd(_inexact(a), bool(full_matrices)) if compute_uv else _NUMPY.svdvals(_read(a, hermitian))


@implements(np.linalg.qr)
def qr(a: Node, /, mode: str = "reduced") -> list[Node]:
    if mode not in ("reduced", "complete", "r"):
        raise Unhandled(f"with mode={mode!r}", "use 'reduced', 'complete' or 'r'")
    return _NUMPY.qr(_inexact(a), mode)


@implements(np.linalg.pinv)
def pinv(a: Node, /, rcond: Weak | None = None, hermitian: bool = False, rtol: Weak | None = 1e-15) -> Node:  # type: ignore[assignment]
    a = _inexact(a)
    return _NUMPY.pinv(a, 0, rcond if rcond is not None else usual_tolerance(a) if rtol is None else rtol, hermitian)


@implements(np.linalg.matrix_rank)
def matrix_rank(a: Node, /, tol: Weak | None = None, hermitian: bool = False, rtol: Weak | None = None) -> Any:
    s = _NUMPY.svdvals(a := _read(a, hermitian))
    tolerances = (tol, 0) if tol is not None else (0, usual_tolerance(a) if rtol is None else rtol)
    return OPS["sum"](_NUMPY.rank(s, *tolerances), -1)


def _if_full_rank(residuals: Node, rank: Node, columns: int) -> Node:
    """Unlike a check, this runs only if the residuals are used."""
    is_full = shapes.broadcast_to(rank >= columns, residuals.shape)
    (value,) = hosted.call("numpy", "residuals", [residuals, is_full], [(residuals.shape, residuals.dtype)])
    return with_tangent(value, residuals, lambda t, *_: t)


@implements(np.linalg.lstsq)
def lstsq(a: Node, b: Node, /, rcond: float | None = None, *, result_type: DType) -> list[Node]:
    a, b = cast(a, result_type), cast(b, result_type)
    if rcond is not None:  # LAPACK has its own for a value out of range.
        rcond = float(rcond) if 0 < rcond < 1 else 2.0**-53
    x, s = for_vectors_too(lambda a, b: _NUMPY.lstsq(a, b, rcond), a, b, result_type), _NUMPY.svdvals(a)
    rank = OPS["sum"](_NUMPY.rank(s, 0, _NUMPY.cutoff(a, rcond)))
    if a.shape[0] <= a.shape[1]:
        return [x, shapes.constant(0, s.dtype, (0,)), rank, s]
    return [x, _if_full_rank(flatten(OPS["sum"](abs(b - a @ x) ** 2, 0)), rank, a.shape[1]), rank, s]


@implements(np.linalg.cond, fill=IDENTITY)
def cond(x: Node, /, p: Any = None, *, result_type: DType) -> Node:
    x = _inexact(x)
    if p is None or p in (2, -2):
        s = _NUMPY.svdvals(x)
        largest, least = along(s, -1, 0), along(s, -1, -1)
        ratio = least / largest if p == -2 else largest / least
    else:
        norms = [reductions.norm(m, p, (-2, -1), result_type=result_type) for m in (x, _NUMPY.inv(x, "inverse_or_nan"))]
        ratio = norms[0] * norms[1]
    return choose(OPS["isnan"](ratio) & ~OPS["any"](OPS["isnan"](x), (-2, -1)), math.inf, ratio)
