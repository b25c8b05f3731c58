"""Traces that outlast a change, if all that has changed is which arrays a function closes over.

A kept plan has the addresses of those arrays in it, so `self.batch = rows` ends it. Its graph still holds, and runs
with the new arrays as further operands until they have stayed long enough for a plan of their own.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opwright.dispatch.cache import remember
from opwright.dispatch.call import BoundCall
from opwright.interop.host import Plan
from opwright.ir.graph import Apply, Graph, Operand


def _with_operands(form: Any, operands: Mapping[int, Operand]) -> Any:
    """The form of a pullback may have the captured arrays themselves in it."""
    if isinstance(form, Apply):
        return Apply(form.function, [_with_operands(item, operands) for item in form.items])
    return operands.get(id(form), form)


class _Kept:
    def __init__(self, graph: Graph, call: BoundCall, arrays: Sequence[Any]) -> None:
        places = {id(array): place for place, array in enumerate(arrays)}
        # A place among the closed-over arrays, or else an array that the function has made
        self._sources = [places.get(id(each), each) for each in graph.captured]
        first = len(call.operands) - len(graph.captured)
        operands = {id(each): Operand(position) for position, each in enumerate(graph.captured, first)}
        self.graph = replace(graph, form=_with_operands(graph.form, operands), captured=[])
        self._plan: Plan | None = None

    def run(self, call: BoundCall, arrays: Sequence[Any]) -> Any:
        graph, operands = self.graph, [*call.operands, *[arrays[x] if type(x) is int else x for x in self._sources]]
        if self._plan is None:
            whole = BoundCall(call.op, call.host, None, False, operands)
            self._plan = whole.plan(graph, Apply(None, graph.outputs), False)
        return graph.assembled(graph.form, self._plan((), None, False, *operands), operands)


class Traces:
    """Those of one function, in each of which traced values stood for all its closed-over arrays."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, _Kept] = {}
        self.are_all_kept = True  # false once the function has made one that cannot be used again

    @staticmethod
    def key(spelling: Hashable, call: BoundCall, arrays: Sequence[Any]) -> Hashable:
        return spelling, *call.description, *[(x.shape, x.strides, x.flags.writeable) for x in arrays]

    def add(self, key: Hashable, call: BoundCall, arrays: Sequence[Any], has_real_arrays: bool) -> None:
        """`call` has been recorded and run. The formula for a number may refer to the arrays themselves."""
        is_number = isinstance(call.result, Apply) and call.result.function is not None
        if call.lasting is None or has_real_arrays or call.out is not None or is_number:
            self.are_all_kept = False
        else:
            remember(self._kept, key, _Kept(call.lasting, call, arrays))

    def find(self, key: Hashable, call: BoundCall) -> _Kept | None:
        kept = self._kept.get(key)
        holds = kept and all(repr(ask(call.operands)) == repr(answer) for ask, answer in kept.graph.readings)
        return kept if holds else None
