"""Functions of x >= 0 as sixteen polynomials, of which the bits of a key that grows with x choose one.

The pieces widen in proportion to the key, as suits a function whose singularities lie near 0. The last piece may reach
to infinity; it is then a polynomial in 1 / x. `tools/fit/pieces.py` fits the tables.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from opwright.dtypes import DType
from opwright.maths import textbook
from opwright.maths.exact import exact_fma
from opwright.maths.polynomial import horner
from opwright.maths.scalar import Value, constant_bits, fma, greater, lesser, lookup, select

COUNT = 16  # a column of float32 fills one register of AVX-512, and one of float64 two


def fitted(name: str, dtype: DType) -> Any:
    """An entry of `coefficients`, such as "gamma.LGAMMA". These are large, and are loaded only to compile a kernel."""
    family, _, entry = name.partition(".")
    return getattr(importlib.import_module(f"opwright.maths.coefficients.{family}"), entry)[dtype]


class Grid(NamedTuple):
    """The key is start + rate * x, and each of its octaves has 2**bits pieces."""

    rate: float
    bits: int = 2
    start: float = 1
    joins_x: bool = False  # whether the key is x itself, from where that is larger

    def keys(self) -> list[float]:
        """Where each piece begins, and where the last would end."""
        each = 1 << self.bits
        every = [2.0**octave * (1 + step / each) for octave in range(-4, COUNT) for step in range(each)]
        return [key for key in every if key >= self.start][: COUNT + 1]

    def edges(self) -> list[float]:
        """The same, in terms of x."""
        linear = [(key - self.start) / self.rate for key in self.keys()]
        return list(map(min, linear, self.keys())) if self.joins_x else linear

    def key(self, x: Value) -> Value:
        linear = fma(x, self.rate, self.start)
        return greater(linear, x) if self.joins_x else linear

    def is_from(self, piece: int, x: Value) -> Value:
        """Whether x lies in this piece or a later one. It agrees with the choice of piece however the key rounds."""
        return self.key(x) >= self.keys()[piece]

    def is_far(self, x: Value) -> Value:
        return self.is_from(COUNT - 1, x)


class Piece(NamedTuple):
    """head + offset * slope"""

    head: Value
    offset: Value
    slope: Value

    @property
    def value(self) -> Value:
        return fma(self.offset, self.slope, self.head)

    @property
    def pair(self) -> tuple[Value, Value]:
        """The value and its last rounding error, for a function that has no zero."""
        return exact_fma(self.offset, self.slope, self.head)


def _compared(rows: Sequence[Sequence[float]], grid: Grid, x: Value) -> list[Value]:
    chosen = [x.like(number) for number in rows[0]]
    for piece, row in enumerate(rows[1:], 1):
        chosen = [select(grid.is_from(piece, x), new, old) for new, old in zip(row, chosen, strict=True)]
    return chosen


@textbook.form(_compared)
def _row(rows: Sequence[Sequence[float]], grid: Grid, x: Value) -> list[Value]:
    shift = x.dtype.fraction_bits - grid.bits
    index = lesser(grid.keys()[COUNT - 1], grid.key(x)).unsigned_bits >> shift
    turn = COUNT - (constant_bits(grid.start, x.dtype) >> shift) % COUNT
    return [lookup(column, index, x.dtype) for column in zip(*rows[turn:], *rows[:turn], strict=True)]


def piece(table: str, grid: Grid, x: Value, inverse: Value | None = None) -> Piece:
    """The table's function at x. Without `inverse`, which is 1 / x, a last piece in 1 / x is not evaluated."""
    centre, head, *rest = _row(fitted(table, x.dtype), grid, x)
    offset = x - centre if inverse is None else select(grid.is_far(x), inverse, x - centre)
    return Piece(head, offset, horner(offset, rest))


def far_piece(table: str, inverse: Value) -> Piece:
    """The last piece alone, which needs no look-ups."""
    _, head, *rest = fitted(table, inverse.dtype)[-1]
    return Piece(inverse.like(head), inverse, horner(inverse, rest))
