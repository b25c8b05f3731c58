"""PyTorch's dynamic sizes as our symbols, and our guards as its own."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opwright.symbolic import expressions
from opwright.symbolic.open import LEAST, OpenScope
from opwright.symbolic.size import Size, simplest

SIZE_OPS = {**expressions.OPS, "minimum": torch.sym_min, "maximum": torch.sym_max}
_LIMIT = 1 << 24  # A bound from here on is there for the range of a type.
_CONCRETE = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def concrete(thing: Any) -> Any:
    """Asking for the value of one of its symbols makes PyTorch guard it."""
    kind = _CONCRETE.get(type(thing))
    if kind and torch.compiler.is_exporting():  # An exported program drops some guards, such as those on floats.
        for symbol in thing.node.expr.free_symbols:
            thing.node.shape_env.evaluate_expr(symbol)
    return kind(thing) if kind else thing


def _concerns_export(condition: Any) -> bool:
    """Whether it is a bound that the user should declare, or says that two sizes are equal.

    PyTorch would hold any other against a declared dimension unless it could prove it. The stored graph tests them all.
    """
    op, a, b = condition
    if op == "less_equal":
        return bool(LEAST < (a if type(a) is int else b) < _LIMIT)
    return bool(type(a) is list and a[0] == "equal" and b)


class TorchScope(OpenScope):
    """Of one call and its derivatives.

    Each distinct expression of PyTorch's is a symbol here. How they are related becomes a guard, which it can prove.
    """

    def __init__(self) -> None:
        super().__init__()
        self._symbols: dict[Any, Size] = {}  # by PyTorch's expression
        self.given: dict[int, Any] = {}  # PyTorch's own object for each symbol, by its serial

    def size(self, thing: Any, is_stride: bool = False) -> Any:
        if type(thing) is not torch.SymInt:
            return concrete(thing)
        expression, value = thing.node.expr, thing.node.hint
        if expression.is_number or value is None or value < LEAST:
            return concrete(thing)
        if expression not in self._symbols:
            if self.is_derived:  # as for a tensor that the function closes over
                return concrete(thing)
            self._symbols[expression] = self.new_symbol(int(value))
        symbol = self._symbols[expression]
        self.given[symbol.serial] = thing
        if not is_stride:
            self.extents.add(symbol.serial)
        return simplest(symbol)

    def layout(self, tensor: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Its shape and its strides. A stride that follows from an inner axis is a product, and no new symbol."""
        shape, given = tuple(map(self.size, tensor.shape)), tensor.stride()
        strides: dict[int, Any] = {}

        def following() -> Iterator[tuple[Any, Any]]:
            for axis, stride in strides.items():
                yield from ((given[axis], stride), (given[axis] * tensor.shape[axis], stride * shape[axis]))

        for axis in sorted(range(len(shape)), key=lambda axis: (_example(given[axis]), -axis)):
            known = (ours for theirs, ours in following() if statically_known_true(theirs == given[axis]))
            found = next(known, None) if type(given[axis]) is torch.SymInt else None
            strides[axis] = self.size(given[axis], True) if found is None else found
        return shape, tuple([strides[axis] for axis in range(len(shape))])

    def hand_over_guards(self) -> None:
        """Evaluating a condition on PyTorch's own symbols leaves its guard there."""
        for serial, (low, high) in self.ranges.items():
            if low == high:
                concrete(self.given[serial])
        for data in self.conditions(lambda symbol: ["symbol", symbol.serial], lambda serial: True):
            if not torch.compiler.is_exporting() or _concerns_export(data):
                expressions.evaluated(data, lambda _, serial: self.given[serial], SIZE_OPS)


def _example(number: Any) -> int:
    return operator.index(number if type(number) is int else number.node.hint or 0)


def is_dynamic(number: Any) -> bool:
    return type(number) is torch.SymInt and not number.node.expr.is_number
