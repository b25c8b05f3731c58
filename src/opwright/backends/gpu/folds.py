"""Reductions that take their terms one at a time, so that a thread can keep many of them going in registers."""

from __future__ import annotations

from opwright.ir.reducer import Reducer, monoid
from opwright.maths import combine
from opwright.maths.scalar import Value, fma


def _add_product(total: Value, term: Value) -> Value:
    return fma(*term.args, total) if term.op == "mul" and term.dtype.is_float else combine.add(total, term)


_PRODUCTS = monoid(lambda dtype: 0, _add_product)
# What a contract nest computes. Runs of 256 terms, as in a BLAS, keep the rounding error small.
DOT = Reducer("dot", lambda a, b: _PRODUCTS.fold(combine.multiply(a, b)), _PRODUCTS.combine, 256)
