"""Calls inside a library's compiler whose graphs are stored as they were traced, and planned when they are run.

Such a graph serves all values of the library's dynamic sizes, and a program that holds it needs nothing else.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opwright.dispatch.call import BoundCall, is_bare
from opwright.dispatch.planner import Planner
from opwright.dispatch.stages import has_stages
from opwright.interop.host import CompilationUnit, Host, Plan
from opwright.interop.library import Opening
from opwright.ir import context, trees
from opwright.ir.elementwise import as_node
from opwright.ir.graph import Graph
from opwright.ir.node import walk
from opwright.ir.refusals import refuse
from opwright.symbolic.open import OpenScope
from opwright.symbolic.size import Size, pinned, simplest, unguarded

if TYPE_CHECKING:
    from opwright.dispatch.entry import Entry


def _leaves(thing: Any) -> list[Any]:
    leaves = trees.flatten(thing)[0]
    return [*leaves, *[end for part in leaves if type(part) is slice for end in (part.start, part.stop, part.step)]]


def _mapped(function: Callable[[Any], Any], thing: Any) -> Any:
    """A size may also be in a slice. A container in which nothing changes stays the same object."""
    leaves, structure = trees.flatten(thing)
    new = [_sliced(function, leaf) if type(leaf) is slice else function(leaf) for leaf in leaves]
    return thing if all(a is b for a, b in zip(leaves, new, strict=True)) else trees.unflatten(structure, new)


def _sliced(function: Callable[[Any], Any], part: slice) -> slice:
    return slice(*map(function, (part.start, part.stop, part.step)))


class _OpenCall(BoundCall):
    """It is traced at once, for the sizes of the active scope. No pass runs on its graph, since passes go by sizes."""

    def __init__(self, entry: Entry, host: Host, static: Any, operands: Sequence[Any], opening: Opening) -> None:
        self._entry, self._opening, self._arguments = entry, opening, (static, operands)
        self._static = _mapped(simplest, static)
        super().__init__(entry.name, host, None, False, [0.0 if type(x) is Size else x for x in operands])
        self.baked |= {position: simplest(x) for position, x in enumerate(operands) if type(x) is Size}
        self._is_stored = True
        self.graph = self.record(self._function)

    def _function(self, *nodes: Any) -> Any:
        context.current().keys = {}
        given = [as_node(self.baked[i]) if i in self.baked else node for i, node in enumerate(nodes)]
        result = self._entry.applied(given, self._static)
        if (
            self._opening.is_saved
            and getattr(context.current().box, "real_writes", False)
            and not self._sees_all_tensors()
        ):
            what = f"In an op that is traced on every call, as {self.op} is, a write to a tensor that is no argument"
            refuse(what, "pass the tensor as an argument, or write to it outside the op")
        return result

    def _sees_all_tensors(self) -> bool:
        """Whether those that the function closes over are operands. A write to any other would not be saved."""
        cache = self._entry.cache()
        is_passed = not (cache.dependencies and cache.dependencies.tensors) or context.current().stand_ins
        return bool(is_passed and self._entry.is_repeatable(cache, self._static))

    def again(self) -> _OpenCall:
        return _OpenCall(self._entry, self.host, *self._arguments, self._opening)

    def specialised(self, graph: Graph) -> Graph:
        return graph

    def _has_form_of(self, other: _OpenCall) -> bool:
        """Whether it writes to the same operands, and returns the same apart from elements."""

        def form(call: _OpenCall) -> Any:
            graph, operands = call.graph, [x if is_bare(x) else id(x) for x in call.operands[: call._given]]
            likes = [(y.node.shape, y.node.dtype, y.into, place) for place, y in enumerate(graph.outputs)]
            return trees.flatten(graph.assembled(graph.form, likes, operands)), likes

        return bool(form(self) == form(other))

    def is_like(self, plain: _OpenCall) -> bool:
        """A size only passes for an int, so the user's code may have treated it in another way."""
        if len(plain.graph.captured) > len(self.graph.captured):  # What it makes from plain sizes is a constant.
            return True
        first, second = (self._opening.spelled(call.unit(call.graph, None, False)) for call in (self, plain))
        captured = map(self._opening.are_equal, self.graph.captured, plain.graph.captured)
        return first == second and all(captured) and self._has_form_of(plain)

    def _as_case_of(self, general: _OpenCall) -> CompilationUnit:
        """It takes the random keys that have been drawn for the general case."""
        captured = list(self.graph.captured)
        for own, drawn in zip(self.graph.keys, general.graph.keys, strict=True):
            captured[own - self._given] = general.operands[drawn]
        outputs = sorted(self.graph.outputs, key=lambda y: y.into is not None)  # as `WritingPlan` does
        return self.unit(replace(self.graph, outputs=outputs, captured=captured), None, True)

    def _small_cases(self) -> Iterator[tuple[OpenScope, CompilationUnit]]:
        """Its graphs for sizes of 0 and 1. Where the function fails or gives other shapes, the program refuses them."""
        for scope in self._opening.scope.with_small_sizes():
            unit = None
            with scope.entered(), contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                if (call := self.again())._has_form_of(self):
                    unit = call._as_case_of(self)
            if unit and unit.graph.is_repeatable:
                yield scope, unit

    def _orders(self, graph: Graph) -> list[tuple[int, ...]]:
        """Of each result's axes in memory, as a call on the present sizes would lay it out."""
        given = [y.order or tuple(range(y.node.ndim)) for y in graph.outputs]
        # The passes cannot tell that two subgraphs with symbolic sizes are equal, which those for loops rely on.
        if all(y.order for y in graph.outputs) or any(node.subgraphs() for node in walk(graph.computed)):
            return given
        with unguarded():
            graph = super().specialised(replace(graph, outputs=list(map(replace, graph.outputs))))
            if has_stages(graph):
                return given
            results = self.unit(graph, None, False).lowered.arrays.values()
            strides = [[-pinned(stride) for stride in result.strides or ()] for result in results]
        return [tuple(sorted(range(len(each)), key=each.__getitem__)) for each in strides]

    def plan(self, graph: Graph, form: Any, keeps_captured: bool, whole: bool = False) -> Plan:
        if not self._is_stored:
            return super().plan(super().specialised(graph), form, keeps_captured, whole)
        for output, order in zip(graph.outputs, self._orders(graph), strict=True):
            output.order = order
        # A derivative is taken of the forward pass's graph, so tracing it again would show nothing new.
        cases = list(self._small_cases()) if self._opening.is_saved and not self._entry.forward else []
        plan: Plan = self._opening.plan(self.unit(graph, form, keeps_captured), cases)
        return plan

    def run(self, is_stored: bool = True) -> Any:
        self._is_stored = is_stored
        planner = Planner(self._entry, self._entry.cache(), self, self._static, self._function)
        return _mapped(pinned, planner.run_once(self.graph))


def _traced(entry: Entry, host: Host, static: Any, operands: Sequence[Any], opening: Opening) -> _OpenCall:
    """If the function does not work with symbols as it does with numbers, they are all pinned."""
    with unguarded():
        plain = _OpenCall(entry, host, static, operands, opening)
    if opening.scope.is_pinned:
        return plain
    with contextlib.suppress(Exception):
        with opening.scope.with_shortcuts().entered():
            is_alike = plain.again().is_like(plain)
        if is_alike:
            return plain.again()
    opening.scope.pin_all()
    return plain


def attempted(entry: Entry, host: Host, static: Any, operands: Sequence[Any]) -> Any:
    """NotImplemented if the call has to be planned as any other is, which makes the library fix its sizes."""
    opening = host.library.opening(_leaves((static, operands)), entry.forward and entry.forward.scope)
    if opening is None:
        return NotImplemented
    scope = opening.scope
    with scope.entered():
        static, *operands = (_mapped(scope.size, thing) for thing in (static, *operands))
        operands = [x if is_bare(x) or type(x) is Size else host.adopt(entry.name, x) for x in operands]
        for x in operands:  # All symbols must exist before any other scope is made from this one.
            if not is_bare(x) and type(x) is not Size:
                host.describe(entry.name, x)
        call = _traced(entry, host, static, operands, opening)
        try:
            return call.run()
        except Exception:
            if opening.is_saved:
                raise
            if not entry.forward:
                return NotImplemented
            scope.pin_all()
            return call.again().run(is_stored=False)
        finally:
            scope.hand_over_guards()
