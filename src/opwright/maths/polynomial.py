"""Polynomial evaluation."""

from __future__ import annotations

from collections.abc import Sequence

from opwright.maths.scalar import Operand, Value, fma

_LONG = 8  # terms; more are summed as two chains, since one would leave the CPU waiting for it


def horner(x: Value, coefficients: Sequence[Operand]) -> Value:
    """c[0] + c[1] x + c[2] x**2 + ..."""
    if len(coefficients) > _LONG:
        square = x * x
        rest = fma(_chain(square, coefficients[2::2]), x, _chain(square, coefficients[1::2]))
        return fma(rest, x, coefficients[0])
    return _chain(x, coefficients)


def _chain(x: Value, coefficients: Sequence[Operand]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def odd(x: Value, coefficients: Sequence[float]) -> Value:
    """x + c[0] x**3 + c[1] x**5 + ..."""
    square = x * x
    return fma(x * square, horner(square, coefficients), x)
