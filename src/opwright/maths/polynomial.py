"""Polynomial evaluation."""

from __future__ import annotations

from collections.abc import Sequence

from opwright.maths.scalar import Value, fma


def horner(x: Value, coefficients: Sequence[float]) -> Value:
    """c[0] + c[1] x + c[2] x**2 + ..."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def odd(x: Value, coefficients: Sequence[float]) -> Value:
    """x + c[0] x**3 + c[1] x**5 + ..."""
    square = x * x
    return fma(x * square, horner(square, coefficients), x)
