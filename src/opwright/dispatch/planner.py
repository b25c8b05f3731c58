"""Makes the plan for a call that has none, and decides which later calls it will serve."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opwright.dispatch.cache import PlanCache, plan_in, remember
from opwright.dispatch.call import NUMBERS, BoundCall
from opwright.dispatch.choices import Choices, IfAnswered
from opwright.dispatch.families import History, SizedKey
from opwright.dispatch.stages import has_stages
from opwright.dtypes import INT32
from opwright.interop.host import Plan, directly
from opwright.ir import context
from opwright.ir.graph import Apply, Graph
from opwright.runtime.native import runtime
from opwright.runtime.state import NUMPY_KEYS, KeyFormat
from opwright.runtime.words import KEY_IS_FLAT
from opwright.symbolic.size import active

if TYPE_CHECKING:
    from opwright.dispatch.entry import Entry

_FLAT_EXAMPLE = (1 << 24) + 1  # elements: enough to be cut into tiles as any larger array is

_shared = [PlanCache()]  # by graph, for the functions that are traced on every call


def forget_shared_plans() -> None:
    _shared[0] = PlanCache()


class Keys:
    """The names of a call in a `PlanCache`."""

    def __init__(self, words: bytes | None, key_format: KeyFormat, description: Hashable, quick: Hashable) -> None:
        self.words, self.format = words, key_format  # from generated code, if it can describe the call
        self.description = description  # equal for all calls whose traces would see the same
        self.quick = quick  # from Python, in place of the words


class _InScope:
    """A plan whose graph has a forward pass's sizes in it, and so needs their values whenever it looks at the graph."""

    def __init__(self, plan: Plan, scope: Any) -> None:
        self._plan, self._scope, self.explain = plan, scope, plan.explain

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        with self._scope.entered():
            return self._plan(static, out, accumulate, *operands)


def _with_new_keys(graph: Graph, given: int) -> list[Any]:
    """The graph's captured arrays for one call, which come after so many operands."""
    captured = list(graph.captured)
    for position, draw in graph.keys.items():
        captured[position - given] = draw()
    return captured


class _Drawing:
    """A plan that takes the captured arrays as operands, since each call needs new random keys among them."""

    def __init__(self, plan: Plan, graph: Graph) -> None:
        self._run, self.explain = directly(plan), plan.explain
        self._graph = Graph(None, [], captured=graph.captured, keys=graph.keys)

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        return self._run(static, out, accumulate, *operands, *_with_new_keys(self._graph, len(operands)))


class Planner:
    """For one call. `function` takes the operands' nodes, and nothing else may change the attributes in `static`."""

    def __init__(
        self, entry: Entry, cache: PlanCache, call: BoundCall, static: Any, function: Callable[..., Any]
    ) -> None:
        self.cache, self.call, self.static, self.function = cache, call, static, function
        self._entry, self.is_elementwise, self.forward = entry, entry.is_elementwise, entry.forward
        self._is_stale = False  # whether something that a trace read has changed meanwhile

    @contextlib.contextmanager
    def scoped(self) -> Iterator[None]:
        """Sizes are plain numbers here, even if a function that is being traced for many sizes has made this call."""
        token = active.set(self.forward and self.forward.scope.at(self.static[-1]))
        try:
            yield
        finally:
            active.reset(token)

    def record(self, call: BoundCall) -> Graph:
        """Traces the function, and notes whether it read the values that the guards expect.

        A change during the trace may be undone later, or have been undone already, and the guards would then hold.
        """
        dependencies = self.cache.dependencies

        def function(*nodes: Any) -> Any:
            context.current().keys = {}
            return self.function(*nodes)

        if not dependencies:
            return call.record(function)
        is_in_doubt = dependencies.witness()
        was_unchanged = dependencies.is_unchanged()

        def watched(*nodes: Any) -> Any:
            with dependencies.noticing():
                result, trace = function(*nodes), context.current()
            # The user's code has run, and may have read tensors that are not operands here, as in a backward pass.
            trace.is_repeatable &= not (dependencies.tensors and trace.box and not trace.stand_ins)
            return result

        graph = call.record(watched)
        is_current = was_unchanged and dependencies.is_unchanged()
        if is_current and graph.is_repeatable and is_in_doubt():
            is_current = call.are_alike(graph, call.copy().record(function)) and dependencies.is_unchanged()
        self._is_stale |= not is_current
        call.lasting = graph if self.is_lasting(graph) else None
        return graph

    def is_lasting(self, graph: Graph) -> bool:
        """Whether its plan may be kept."""
        return graph.is_repeatable and not self._is_stale

    def prepare(self, keys: Keys, on_miss: Callable[..., Any], defers_plan: bool) -> Callable[..., Any]:
        """A function that runs the call. If possible, it is a plan that is now in the cache.

        `on_miss` takes NumPy's key or None, and then the arguments of a call that a plan has turned away.
        """
        cache, call, key = self.cache, self.call, keys.words
        holder = runtime().first_serving(cache.variants, key) if key and cache.variants else None
        if key and holder and type(plan_in(holder)) is not IfAnswered:
            return functools.partial(_with_key, plan_in(holder), key)
        is_flat, known = bool(key and key[0] == KEY_IS_FLAT), cache.find(keys.description)
        if known and is_flat:  # that plan is for one shape, and a flat key for all
            keys.words, is_flat = None, False
        # A user's counter, such as an optimiser's step, would otherwise be traced again at each power of two.
        general = _for_any_count(keys.description, call.operands) if cache.dependencies else None
        for plan in (known, general and cache.find(general)):
            if plan and (not isinstance(plan, Choices) or plan.find(call.operands)):
                return self._kept(plan, keys)
        if is_flat:
            call.flatten(_FLAT_EXAMPLE)
        symbols = None if is_flat else self._symbols(keys)
        # A user's function first runs as it always does, which shows whether it can be run again unnoticed.
        graph = self.record(call) if cache.dependencies or not symbols else None
        if symbols and (graph is None or self.is_lasting(graph)):
            missed = functools.partial(_missed, on_miss, keys.format, self.static)
            if key and (plan := _variants().add_variant(self, symbols, graph, missed)):
                return functools.partial(_with_key, plan, key)
        graph = graph or self.record(call)
        if is_flat and has_stages(graph):  # an external function must see the real shape
            self.call, keys.words = BoundCall(call.op, call.host, call.out, call.accumulate, call.copy().operands), None
            return self.prepare(keys, on_miss, defers_plan)
        if not self.is_lasting(graph) or (defers_plan and not self.forward):
            result = self.run_once(graph)
            return lambda *_: result
        plan = self.plan(call, graph)
        is_general = general and not call.uses_magnitudes and not _is_recorded(call, graph)  # rules are traced later
        description = general if is_general else keys.description
        if graph.readings:
            known = cache.find(description)
            choices = known if isinstance(known, Choices) else Choices(functools.partial(on_miss, None))
            choices.add(graph.readings, plan)
            plan = choices
        if graph.readings or is_general or not (keys.words or keys.quick):
            cache.add(description, plan)
        return self._kept(plan, keys)

    def _kept(self, plan: Plan, keys: Keys) -> Plan:
        if key := keys.words or keys.quick:
            self.cache.add(key, plan, self.static)
        return plan

    def _symbols(self, keys: Keys) -> Any:
        """The `Symbols` to plan for, if any size has varied."""
        if not keys.words or not self.call.host.device.takes_symbolic_sizes:
            return None
        key = SizedKey(keys.words, keys.format, self.call, len(self.static[-1]) if self.forward else 0)
        histories, family = self.cache.histories, key.family
        history = histories.get(family) or remember(histories, family, History(key.words))
        history.note(key.words)
        symbols = _variants().Symbols(key, history, self.forward) if history.has_varying or self.forward else None
        return symbols if symbols and not symbols.scope.is_pinned else None

    def plan(self, call: BoundCall, graph: Graph) -> Plan:
        plan: Plan
        if graph.keys:
            return _Drawing(self.plan(call, replace(graph, captured=[], keys={})), graph)
        if _is_recorded(call, graph):
            plan = self._recorded(call, graph)
        else:
            plan = call.plan(graph, graph.form, True, self.is_elementwise)
        scope = active.get()
        return _InScope(plan, scope) if scope and not scope.positions else plan

    def _recorded(self, call: BoundCall, graph: Graph) -> Plan:
        """Rules are traced later, and their plan is kept only if they then read what they would have read now."""
        from opwright.dispatch import autograd  # only a library with autograd needs it

        entry_for = functools.partial(self._entry.backward, self.cache)
        if recorder := call.host.library.recorder:
            return recorder(call, graph, entry_for)
        if autograd.needs_split(call):
            return autograd.SplitPlan(call, graph, entry_for)
        kind = autograd.WritingPlan if graph.written else autograd.RecordedPlan
        return kind(call, graph, functools.partial(self._shared_plan, call), entry_for)

    def run_once(self, graph: Graph) -> Any:
        """The function was traced for this call alone, but an equal graph may have been planned before."""
        call = self.call
        if graph.keys:
            given = len(call.operands) - len(graph.captured)
            call.operands[given:] = graph.captured = _with_new_keys(graph, given)
        if call.overwritten(self.is_elementwise):  # by now the captured arrays are known too
            operands = [self._entry.copy(o) if i in call.overwritten(False) else o for i, o in enumerate(call.operands)]
            call = BoundCall(call.op, call.host, call.out, call.accumulate, operands)
        if _is_recorded(call, graph):
            operands = call.operands[: len(call.operands) - len(graph.captured)]
            return self._recorded(call, graph)((), None, False, *operands)
        arrays = self._shared_plan(call, graph)((), call.out, call.accumulate, *call.operands)
        return graph.assembled(graph.form, arrays, call.operands)

    def _shared_plan(self, call: BoundCall, graph: Graph) -> Plan:
        """It takes the captured arrays as operands, and gives a tuple."""
        make = functools.partial(call.plan, graph, Apply(None, graph.outputs), False, self.is_elementwise)
        if active.get():  # sizes mean something only to their own function
            return make()
        numbers = [type(operand) in NUMBERS for operand in call.operands]
        key = graph.fingerprint, call.signature, self.is_elementwise, *numbers
        cache = _shared[0]  # which `forget_shared_plans` may replace meanwhile
        plan = cache.find(key)
        if plan is None:
            cache.add(key, plan := make())
        return plan


def _for_any_count(description: Any, operands: Sequence[Any]) -> Hashable:
    """A call's description, without the lengths of the integers from 0 up that 32 bits hold. None if it has none."""
    counts = {i - len(operands) for i, x in enumerate(operands) if type(x) is int and 0 <= x <= INT32.largest}
    items = enumerate(description, -len(description))  # it ends with an item for each operand
    return tuple([int if i in counts else item for i, item in items]) if counts else None


def _is_recorded(call: BoundCall, graph: Graph) -> bool:
    """Whether the library must see what the call does, for its autograd, or to compile a write."""
    if not graph.written:
        return call.needs_gradient
    if call.needs_gradient and call.host.library.has_values:
        from opwright.dispatch.autograd import can_write_unseen

        return not can_write_unseen(call)
    return not call.host.library.has_values


def _missed(on_miss: Callable[..., Any], form: KeyFormat, static: Any, key: bytes, *arguments: Any) -> Any:
    return on_miss(key if form is NUMPY_KEYS else None, static, *arguments)


def _with_key(plan: Plan, key: bytes, static: Any, *arguments: Any) -> Any:
    return plan(key, *arguments)


def _variants() -> Any:
    """It is imported when a size first varies, to keep start-up short."""
    return importlib.import_module("opwright.dispatch.variants")
