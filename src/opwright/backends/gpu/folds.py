"""Reductions that take their terms one at a time, so that a thread can keep many of them going in registers.

A recomputed reduction must have the same bits in every kernel, or `x == max` would find no match. So one thread's loop
and a group's tile both go through `Folds`, in order, and end a run after each `reducer.steps` terms.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opwright.backends.gpu.dialect import type_name
from opwright.dtypes import DType
from opwright.ir.reducer import Reducer
from opwright.maths.scalar import walk

if TYPE_CHECKING:
    from opwright.backends.gpu.printer import Printer


class Folds:
    """`count` reductions of one thread. Each has the totals of its present run, and the state of its earlier runs."""

    def __init__(self, printer: Printer, reducer: Reducer, types: Sequence[DType], count: int = 1) -> None:
        self._print, self._reducer, self._count, source = printer, reducer, count, printer.source
        self._operands = [printer.given("", dtype) for dtype in types]
        self._fresh = [printer.expand(item) for item in reducer.tile(*self._operands)]
        self._totals = {
            fold: [source.array(type_name(term.dtype), count, "total") for term in fold.args]
            for fold in walk(self._fresh)
            if fold.op == "fold"
        }
        self._states = [source.array(type_name(item.dtype), count, "state") for item in self._fresh]
        with source.unrolled(count) as at:
            printer.assign(self.state(at), ["0"] * len(self._states))
            self._restart(at)

    def state(self, at: str) -> list[str]:
        return _elements(self._states, at)

    def _restart(self, at: str) -> None:
        with self._print.scope():
            for fold, totals in self._totals.items():
                self._print.assign(_elements(totals, at), [*map(self._print, fold.attr.start(fold.args))])

    def add(self, at: str, operands: Sequence[str]) -> None:
        printer = self._print
        with printer.scope():
            printer.known.update(zip(self._operands, operands, strict=True))
            for fold, arrays in self._totals.items():
                totals = _elements(arrays, at)
                given = [
                    printer.given(printer.source.let(type_name(term.dtype), total), term.dtype)
                    for total, term in zip(totals, fold.args, strict=True)
                ]
                printer.assign(totals, [printer(printer.expand(new)) for new in fold.attr.with_next(given, fold.args)])

    def end_runs(self, is_first: str) -> None:
        printer, types = self._print, [item.dtype for item in self._fresh]
        with printer.source.unrolled(self._count) as at, printer.scope():
            printer.known.update({fold: " ".join(_elements(totals, at)) for fold, totals in self._totals.items()})
            fresh = [*map(printer, self._fresh)]
            merged = printer.apply(self._reducer.merge, types, self.state(at), fresh)
            printer.assign(self.state(at), [f"{is_first} ? {a} : {b}" for a, b in zip(fresh, merged, strict=True)])
            self._restart(at)


def _elements(arrays: Sequence[str], at: str) -> list[str]:
    return [f"{array}[{at}]" for array in arrays]
