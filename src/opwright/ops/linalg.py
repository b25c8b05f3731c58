"""Linear algebra by an array library's own routines, with our derivative rules.

Operands are stacks of matrices of one floating or complex type. A rule that needs a factorisation asks for it again,
which costs nothing, since equal calls are merged. So the rules hold to any order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright.dtypes import FLOAT64, DType
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.elementwise import as_node, cast, times_i
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Rule, with_tangent
from opwright.ir.node import OPS, Node, Shape, Tangents
from opwright.ops import hosted
from opwright.ops.arithmetic import conj, imag, real
from opwright.ops.composites import above_diagonal, along, choose, diagonal, resized, triangle
from opwright.ops.creation import concatenate
from opwright.ops.logic import equal, isnan
from opwright.ops.rearranging import expand_dims, subscript, swapaxes
from opwright.symbolic.size import maximum


def adjoint(a: Node) -> Node:
    flipped = swapaxes(a, -1, -2)
    return conj(flipped) if a.dtype.is_complex else flipped


def on_diagonal(a: Node) -> Node:
    is_on: Node = equal(above_diagonal(a.shape[-2:]), 0)
    return is_on


def mirrored(a: Node, lower: bool) -> Node:
    """The Hermitian matrix that one triangle of a stands for."""
    above = above_diagonal(a.shape[-2:])
    return choose(above < 0 if lower else above > 0, a, choose(on_diagonal(a), real(a), adjoint(a)))


def _diagonal(a: Node) -> Node:
    return diagonal(a, 0, -2, -1)


def _rows(v: Node) -> Node:
    """A vector that scales the columns of a matrix."""
    return expand_dims(v, -2)


def _columns(v: Node) -> Node:
    return expand_dims(v, -1)


def _first(a: Node, axis: int, count: int) -> Node:
    return along(a, axis, slice(count))


def _trace_of_product(a: Node, b: Node) -> Node:
    trace: Node = OPS["sum"](swapaxes(a, -1, -2) * b, (-2, -1))
    return trace


def _over_gaps(m: Node, gaps: Node) -> Node:
    """m / gaps, with 0 on the diagonal. Equal values elsewhere leave their vectors without a derivative."""
    is_own = on_diagonal(m)
    return choose(is_own, 0, m / choose(is_own, 1, gaps))


def _with_complement(q: Node, dq: Node, whole: Node) -> Node:
    """The tangent of `whole`, whose first columns are q. The others turn no more than they must to stay orthogonal."""
    others = along(whole, -1, slice(q.shape[-1], None))
    return concatenate([dq, -(q @ (adjoint(dq) @ others))], -1) if others.size else dq


def require_matrices(op: str, a: Node, is_square: bool = True) -> None:
    if a.ndim < 2 or (is_square and a.shape[-1] != a.shape[-2]):
        raise ValueError(
            f"{op}: the last two axes must hold {'square ' * is_square}matrices, but the shape is {a.shape}"
        )


def usual_tolerance(a: Node, precision: DType | None = None) -> Any:
    """Relative to the largest singular value, the others below this are taken for rounding errors."""
    return as_node(maximum(*a.shape[-2:])) * 2.0 ** -(precision or a.dtype).part.fraction_bits


def kept(result: Node) -> Node:
    """Makes its routine run even if nothing reads the result, since its error may be what the caller wants."""
    if result.size:
        first = subscript(result, (0,) * result.ndim)
        context.current().checks.append(Check(isnan(first) & False, real(first), lambda *_: np.linalg.LinAlgError()))
    return result


@dataclass(frozen=True)
class Linalg:
    library: str
    fills_triangles: bool = False  # whether a triangular matrix has a gradient where it holds zeros

    def _call(self, name: str, a: Node, likes: Sequence[tuple[Shape, DType]], **options: Any) -> list[Node]:
        """`likes` leave out the axes of the stack."""
        return hosted.call(self.library, name, [a], [((*a.shape[:-2], *s), dtype) for s, dtype in likes], **options)

    def _like(self, name: str, a: Node, **options: Any) -> Node:
        require_matrices(name, a)
        return self._call(name, a, [(a.shape[-2:], a.dtype)], **options)[0]

    def _hermitian(self, t: Node, lower: bool) -> Node:
        """A routine reads one triangle. PyTorch takes the matrix to stay Hermitian, and shares the gradient out."""
        return (t + adjoint(t)) / 2 if self.library == "torch" else mirrored(t, lower)

    def _completed(self, q: Node, dq: Node, whole: Node) -> Node:
        """PyTorch passes no gradient through the further columns of a complete basis."""
        return resized(dq, -1, whole.shape[-1]) if self.library == "torch" else _with_complement(q, dq, whole)

    # Systems of equations

    def _by_stacks(self, op: str, solved: Callable[[Node, Node], Node], a: Node, b: Node) -> Node:
        """`solved` gets operands with one stack."""
        if a.ndim < 2 or b.ndim < 2 or a.shape[-2] != b.shape[-2]:
            raise ValueError(f"{op}: the shapes {a.shape} and {b.shape} must have the same number of rows")
        if a.ndim == 2 < b.ndim:
            return hosted.side_by_side(functools.partial(solved, a), b, b.ndim - 2)
        stack = shapes.broadcast_shapes(op, [a.shape[:-2], b.shape[:-2]])
        return solved(*[shapes.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b)])

    def solve(self, a: Node, b: Node, lower: bool | None = None) -> Node:
        """With `lower`, only that triangle of a is read."""
        require_matrices("solve", a)
        return self._by_stacks("solve", functools.partial(self._solved, lower=lower), a, b)

    def _solved(self, a: Node, b: Node, lower: bool | None) -> Node:
        def read(m: Node) -> Node:
            return m if lower is None or self.fills_triangles else triangle(m, upper=not lower)

        def jvp(x: Derived, tangents: Tangents) -> Node:
            da, db = tangents
            db = shapes.zeros_like(x) if db is None else db
            return self._solved(x.operands[0], db if da is None else db - read(da) @ x, lower)

        def vjp(x: Derived, cotangent: Node) -> Tangents:
            share = self._solved(adjoint(x.operands[0]), cotangent, None if lower is None else not lower)
            return [read(-(share @ adjoint(x))), share]

        name, options = ("solve", {}) if lower is None else ("solve_triangular", {"lower": lower})
        (x,) = hosted.call(self.library, name, [a, b], [(b.shape, b.dtype)], **options)
        return Derived(x, [a, b], Rule(jvp, vjp))

    def cholesky_solve(self, factor: Node, b: Node, lower: bool) -> Node:
        first, second = (factor, adjoint(factor)) if lower else (adjoint(factor), factor)
        return self.solve(second, self.solve(first, b, True), False)

    def inv(self, a: Node, routine: str = "inv") -> Node:
        return with_tangent(self._like(routine, a), a, lambda t, y, _: -(y @ t @ y))

    def matrix_power(self, a: Node, n: int) -> Node:
        require_matrices("matrix_power", a)
        square, result = kept(self.inv(a)) if n < 0 else a, None
        for position, digit in enumerate(reversed(f"{abs(n):b}")):
            square = square @ square if position else square
            result = result if digit == "0" else square if result is None else result @ square
        return shapes.broadcast_to(cast(on_diagonal(a), a.dtype), a.shape) if result is None else result

    # Determinants

    def det(self, a: Node) -> Node:
        """Its first derivative is right at a singular matrix too."""
        require_matrices("det", a)
        (value,) = self._call("det", a, [((), a.dtype)])
        return with_tangent(value, a, lambda t, _, a: _trace_of_product(self._adjugate(a), t))

    def _adjugate(self, a: Node) -> Node:
        def tangent(t: Node, y: Node, a: Node) -> Any:
            inverse = self.inv(a, "inverse_or_nan")
            return expand_dims(_trace_of_product(y, t), (-2, -1)) * inverse - y @ t @ inverse

        return with_tangent(self._like("adjugate", a), a, tangent)

    def slogdet(self, a: Node) -> list[Node]:
        def of_logarithm(t: Node, a: Node) -> Node:
            return _trace_of_product(self.inv(a, "inverse_or_nan"), t)

        def turned(t: Node, sign: Node, a: Node) -> Node | None:
            return times_i(sign * imag(of_logarithm(t, a))) if a.dtype.is_complex else None

        require_matrices("slogdet", a)
        sign, size = self._call("slogdet", a, [((), a.dtype), ((), a.dtype.part)])
        return [with_tangent(sign, a, turned), with_tangent(size, a, lambda t, _, a: real(of_logarithm(t, a)))]

    # Factorisations

    def cholesky(self, a: Node, lower: bool = True) -> Node:
        def tangent(t: Node, y: Node, _: Node) -> Node:
            factor = y if lower else adjoint(y)
            inner = self.solve(factor, adjoint(self.solve(factor, self._hermitian(t, lower), True)), True)
            moved = factor @ choose(on_diagonal(inner), inner / 2, triangle(inner, upper=False))
            return moved if lower else adjoint(moved)

        return with_tangent(self._like("cholesky", a, upper=not lower), a, tangent)

    def eigh(self, a: Node, lower: bool = True) -> list[Node]:
        def of_vectors(t: Node, v: Node, a: Node) -> Any:
            w = self.eigh(a, lower)[0]
            return v @ _over_gaps(adjoint(v) @ self._hermitian(t, lower) @ v, _rows(w) - _columns(w))

        require_matrices("eigh", a)
        w, v = self._call("eigh", a, [(a.shape[-1:], a.dtype.part), (a.shape[-2:], a.dtype)], lower=lower)
        return [self._as_eigenvalues(w, a, lower), with_tangent(v, a, of_vectors)]

    def eigvalsh(self, a: Node, lower: bool = True) -> Node:
        require_matrices("eigvalsh", a)
        return self._as_eigenvalues(self._call("eigvalsh", a, [(a.shape[-1:], a.dtype.part)], lower=lower)[0], a, lower)

    def _as_eigenvalues(self, w: Node, a: Node, lower: bool) -> Node:
        def tangent(t: Node, _: Node, a: Node) -> Any:
            v = self.eigh(a, lower)[1]
            return real(OPS["sum"](conj(v) * (self._hermitian(t, lower) @ v), -2))

        return with_tangent(w, a, tangent)

    def eig(self, a: Node) -> list[Node]:
        """Its results are complex. It also serves for the values alone, whose order the derivative must know."""

        def in_basis(t: Node, a: Node) -> Node:
            v = self.eig(a)[1]
            return self.solve(v, t @ v)

        def of_vectors(t: Node, v: Node, a: Node) -> Any:
            w = self.eig(a)[0]
            moved = v @ _over_gaps(in_basis(t, a), _rows(w) - _columns(w))
            return moved - v * real(OPS["sum"](conj(v) * moved, -2, keepdims=True))

        require_matrices("eig", a)
        w, v = self._call("eig", a, [(a.shape[-1:], a.dtype.paired), (a.shape[-2:], a.dtype.paired)])
        return [with_tangent(w, a, lambda t, _, a: _diagonal(in_basis(t, a))), with_tangent(v, a, of_vectors)]

    def svd(self, a: Node, is_full: bool = False) -> list[Node]:
        require_matrices("svd", a, is_square=False)
        (m, n), k = a.shape[-2:], min(a.shape[-2:])

        def of_side(is_left: bool, t: Node, _: Node, a: Node) -> Node:
            u, s, vh = self.svd(a, is_full)
            whole, other, t = (u, adjoint(vh), t) if is_left else (adjoint(vh), u, adjoint(t))
            own, moved = _first(whole, -1, k), t @ _first(other, -1, k)
            inner = adjoint(own) @ moved
            gaps = (_rows(s) - _columns(s)) * (_rows(s) + _columns(s))
            turn = _over_gaps(inner * _rows(s) + adjoint(inner * _rows(s)), gaps)
            if a.dtype.is_complex:  # The two sides share the change of phase.
                turn = choose(on_diagonal(turn), (inner - adjoint(inner)) / (4 * _rows(s)), turn)
            found = own @ turn if own.shape[-2] == k else own @ turn + (moved - own @ inner) / _rows(s)
            found = self._completed(own, found, whole)
            return found if is_left else adjoint(found)

        likes = [((m, m if is_full else k), a.dtype), ((k,), a.dtype.part), ((n if is_full else k, n), a.dtype)]
        u, s, vh = self._call("svd", a, likes, full_matrices=is_full)
        u, vh = (with_tangent(y, a, functools.partial(of_side, y is u)) for y in (u, vh))
        return [u, self._as_singular_values(s, a, is_full), vh]

    def svdvals(self, a: Node) -> Node:
        require_matrices("svdvals", a, is_square=False)
        return self._as_singular_values(self._call("svdvals", a, [((min(a.shape[-2:]),), a.dtype.part)])[0], a, False)

    def _as_singular_values(self, s: Node, a: Node, is_full: bool) -> Node:
        def tangent(t: Node, s: Node, a: Node) -> Any:
            (u, _, vh), k = self.svd(a, is_full), s.shape[-1]
            return real(OPS["sum"](conj(_first(u, -1, k)) * (t @ adjoint(_first(vh, -2, k))), -2))

        return with_tangent(s, a, tangent)

    def qr(self, a: Node, mode: str = "reduced") -> list[Node]:
        """The mode "complete" gives a square Q, and "r" gives R alone. The derivative needs independent columns."""
        require_matrices("qr", a, is_square=False)
        (m, n), k = a.shape[-2:], min(a.shape[-2:])

        def tangent(is_q: bool, t: Node, y: Node, a: Node) -> Any:
            whole, r = self.qr(a, "reduced" if mode == "r" else mode)
            q, r = _first(whole, -1, k), _first(r, -2, k)
            moved = adjoint(self.solve(adjoint(_first(r, -1, k)), adjoint(_first(t, -1, k)), True))
            inner = adjoint(q) @ moved
            below = triangle(inner, -1, upper=False)
            turn = choose(on_diagonal(inner), inner - real(inner), below - adjoint(below))
            if is_q:
                return self._completed(q, q @ (turn - inner) + moved, whole)
            found = triangle(adjoint(q) @ t - turn @ r, upper=True)
            return resized(found, -2, y.shape[-2])

        inner = m if mode == "complete" else k
        found = self._call("qr", a, [((m, inner), a.dtype), ((inner, n), a.dtype)][mode == "r" :], mode=mode)
        return [with_tangent(y, a, functools.partial(tangent, y is not found[-1])) for y in found]

    # What follows from those

    def rank(self, s: Node, atol: Any, rtol: Any) -> Node:
        """Which singular values count. Each tolerance is a number, or has one for each matrix."""
        least = (
            OPS["maximum"](OPS["max"](s, -1) * cast(as_node(rtol), s.dtype), atol)
            if s.size
            else shapes.constant(0, s.dtype)
        )
        counts: Node = s > _columns(least)
        return counts

    def pinv(self, a: Node, atol: Any, rtol: Any, hermitian: bool = False) -> Node:
        """Its derivative takes the rank to stay as it is. PyTorch's also takes no notice of `hermitian`."""
        read = mirrored(a, True) if hermitian else a
        (u, s, vh), a = self.svd(read), a if self.library == "torch" else read
        scales = choose(self.rank(s, atol, rtol), 1 / s, 0)
        return with_tangent(adjoint(vh) @ (_columns(scales) * adjoint(u)), a, _of_pseudoinverse)

    def cutoff(self, a: Node, rcond: float | None) -> Any:
        """The relative tolerance of `lstsq`. NumPy computes in float64, whose precision sets its default."""
        return usual_tolerance(a, a.dtype if self.library == "torch" else FLOAT64) if rcond is None else rcond

    def lstsq(self, a: Node, b: Node, rcond: float | None) -> Node:
        def jvp(x: Derived, tangents: Tangents) -> Any:
            (a, b), (da, db) = x.operands, tangents
            inverse = self.pinv(a, 0, self.cutoff(a, rcond))
            moved = shapes.zeros_like(x) if db is None else inverse @ db
            return moved if da is None else moved + _of_pseudoinverse(da, inverse, a) @ b

        def solved(a: Node, b: Node) -> Node:
            like = (*a.shape[:-2], a.shape[-1], b.shape[-1]), a.dtype
            return Derived(hosted.call(self.library, "lstsq", [a, b], [like], rcond=rcond)[0], [a, b], Rule(jvp))

        return self._by_stacks("lstsq", solved, a, b)

    def expm(self, a: Node) -> Node:
        """The derivative in the direction t is a corner of the exponential of [[a, t], [0, a]]."""

        def derivative(a: Node, t: Node) -> Node:
            top, bottom = concatenate([a, t], -1), concatenate([shapes.zeros_like(a), a], -1)
            return subscript(
                self.expm(concatenate([top, bottom], -2)), (..., slice(a.shape[-1]), slice(a.shape[-1], None))
            )

        rule = Rule(
            lambda y, tangents: None if tangents[0] is None else derivative(y.operands[0], tangents[0]),
            lambda y, cotangent: [derivative(adjoint(y.operands[0]), cotangent)],
        )
        return Derived(self._like("expm", a), [a], rule)


def _of_pseudoinverse(t: Node, p: Node, a: Node) -> Any:
    """Golub and Pereyra's formula, in an order that makes no square matrix of the longer side."""
    if a.shape[-2] < a.shape[-1]:
        return adjoint(_of_pseudoinverse(adjoint(t), adjoint(p), adjoint(a)))
    inner, outside = p @ t, adjoint(t) - adjoint(t) @ a @ p
    return (adjoint(inner) - p @ a @ adjoint(inner) - inner) @ p + p @ adjoint(p) @ outside
