"""The way into an op. Generated code serves calls like an earlier one; everything else arrives here."""

from __future__ import annotations

import array
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import numpy as np

from opwright import interop
from opwright.dispatch import overrides
from opwright.dispatch.autograd import RecordedPlan
from opwright.dispatch.call import NUMBERS, BoundCall, is_bare
from opwright.dispatch.choices import Choices
from opwright.dispatch.stages import has_stages
from opwright.dtypes import DType
from opwright.interop.dynamo import make_compilable, outside_graphs
from opwright.interop.host import Plan, directly
from opwright.ir import context, numbers, traced, trees
from opwright.ir.elementwise import as_node, cast
from opwright.ir.graph import Apply, Graph
from opwright.ir.node import OPS, Node
from opwright.ir.refusals import refuse
from opwright.ir.traced import Traced
from opwright.runtime.native import runtime
from opwright.runtime.plan import CpuPlan
from opwright.runtime.state import State
from opwright.runtime.words import KEY_IS_FLAT

_MOST_PLANS = 256  # for each op, and for functions that are traced on every call
_MOST_STATICS = 4096
_FLAT_EXAMPLE = (1 << 24) + 1  # elements: enough to be cut into tiles as any larger array is
_EXACT = frozenset([type(None), bool, int, str])  # equal values of these types behave alike
_WITH_NODES = {Node, type(None), *NUMBERS}
_NO_PLAN = (b"", b"")
_KEPT = int(State.KEPT)  # quicker to read

_entries: weakref.WeakSet[Entry] = weakref.WeakSet()
_entries_lock = threading.RLock()  # a set cannot be listed while it grows
_by_fingerprint: dict[Hashable, Plan] = {}
_statics: dict[Hashable, Any] = {}

_Key = TypeVar("_Key")
_Kept = TypeVar("_Kept")


def _remember(cache: dict[_Key, _Kept], key: _Key, value: _Kept, most: int = _MOST_PLANS) -> _Kept:
    cache[key] = value
    for oldest in list(cache)[:-most] if len(cache) > most else ():
        cache.pop(oldest, None)
    return value


def is_immutable(thing: Any) -> bool:
    if isinstance(thing, tuple | frozenset):
        return all(map(is_immutable, thing))
    simple = (*NUMBERS, str, bytes, range, type, DType, np.dtype, np.number, np.bool_)
    return thing is None or thing is ... or issubclass(type(thing), simple) or type(thing).__name__ == "dtype"


def _spelling(static: Any) -> Any:
    """Equal only for attributes that behave alike, which 1, 1.0 and True do not. None if one is mutable."""
    if type(static) in _EXACT:
        return type(static), static
    if issubclass(type(static), tuple | list):
        items = tuple(map(_spelling, static))
        return None if None in items else (type(static), items)
    return (type(static), static, repr(static)) if is_immutable(static) else None


def _quick(static: Any, out: Any, accumulate: Any, operands: Sequence[Any]) -> Hashable:
    """A key for a call that generated code cannot describe, or None."""
    signatures = out is None and not accumulate and interop.signatures(operands)
    if not signatures or static == ():
        return signatures or None
    return (spelling, signatures) if (spelling := _spelling(static)) else None


def _copied(static: Any) -> Any:
    return type(static)(map(_copied, static)) if type(static) in (tuple, list) else static


def _same_objects(a: Any, b: Any) -> bool:
    """Whether generated code describes two equal attributes alike."""
    if type(a) in (tuple, list):
        return all(map(_same_objects, a, b))
    return a is b or type(a) in (bool, int, float)


def forget_plans() -> None:
    global _by_fingerprint
    _by_fingerprint = {}
    with _entries_lock:
        entries = list(_entries)
    for entry in entries:
        entry.forget()


class Dependencies(Protocol):
    """What a function reads besides its arguments; see `Captures`."""

    is_fixed: bool
    tensors: list[Any]
    is_unchanged: Callable[[], bool]

    def witness(self) -> Callable[[], bool]: ...

    def noticing(self) -> AbstractContextManager[Any]: ...


class Kept:
    """An entry's plans, and what they depend on.

    Forgetting replaces it whole. A plan goes into the one that its call began with, so one that was being made during a
    change is dropped with the rest.
    """

    def __init__(self, dependencies: Dependencies | None = None) -> None:
        self.dependencies: Any = dependencies  # a user's op has `Captures` here
        self.by_key: dict[bytes, Any] = {}
        self.by_quick_key: dict[Hashable, Plan] = {}  # for the calls that generated code cannot describe
        self.by_description: dict[Hashable, Plan] = {}  # their plans again, for calls that only Python finds alike


class Entry:
    """`call(static, out, accumulate, *operands)` runs `function(*nodes, *static)` on the operands.

    An elementwise function is compiled whole, may work in place, and has one plan for all packed shapes.
    An op whose tiny calls count first reads `call` into a variable, or CPython would look for a method in vain.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        elementwise: bool = False,
        shares_plans: bool = False,
        dependencies: Dependencies | None = None,
    ) -> None:
        self.name, self.function, self.is_elementwise = name, function, elementwise
        self._defers_plan = shares_plans  # such an entry is often used once, so its own plan is not yet worthwhile
        self.call: Callable[..., Any] = self._bind_and_call
        self._state: list[Any] = [None, self._missed, None, elementwise, None, None, b"", None]
        self._libraries: set[int] = set()
        self._start_afresh(Kept(dependencies))
        with _entries_lock:
            _entries.add(self)

    @property
    def owner(self) -> Hashable:
        """What a kernel is registered for."""
        return self.name

    def bound(self) -> Callable[..., Any]:
        self.call = runtime().bind("dispatch", self._state)
        return self.call

    def _bind_and_call(self, *arguments: Any) -> Any:
        return self.bound()(*arguments)

    def _start_afresh(self, kept: Kept, guards: Any = None) -> None:
        state = self._state.copy()
        state[State.KEPT], state[State.PLANS] = kept, kept.by_key
        state[State.LATEST], state[State.GUARDS] = _NO_PLAN, guards
        self._state[:] = state  # in one step, so that no thread finds these plans with other guards

    def forget(self) -> None:
        self._start_afresh(Kept(self._state[State.KEPT].dependencies))

    def kept(self) -> Kept:
        kept: Kept = self._state[State.KEPT]
        return kept

    def is_repeatable(self, kept: Kept, static: Any) -> bool:
        """Whether tracing again would give the same graph."""
        return not kept.dependencies or bool(kept.dependencies.is_fixed and kept.dependencies.is_unchanged())

    @outside_graphs  # a pullback leads here even from compiled code
    def _missed(self, key: bytes | None, static: Any, out: Any, accumulate: Any, *operands: Any) -> Any:
        plans = self._state[_KEPT].by_quick_key
        if plans and not key and (plan := plans.get(_quick(static, out, accumulate, operands))):
            return plan(static, out, accumulate, *operands)
        return self.miss(key, static, out, accumulate, *operands)

    def miss(self, key: bytes | None, static: Any, out: Any, accumulate: Any, *operands: Any) -> Any:
        if accumulate and out is None:
            raise ValueError(f"{self.name}: accumulate=True adds to out; pass out as well")
        if context.is_tracing() or isinstance(out, Traced) or any(isinstance(o, Traced) for o in operands):
            if operands and type(operands[0]) is Node and out is None and set(map(type, operands)) <= _WITH_NODES:
                return self.traced(static, out, False, operands, False)  # one op within another, which is common
            if context.is_tracing() and (stand_ins := context.current().stand_ins):
                out, *given = [
                    traced.boxed(stand_ins[id(x)], True) if id(x) in stand_ins else x for x in (out, *operands)
                ]
                operands = tuple(given)
            leaves = trees.flatten((static, out, operands))[0]
            if any(map(traced.is_symbolic, leaves)):
                boxes = any(isinstance(leaf, Traced) for leaf in leaves)
                return self.traced(static, out, bool(accumulate), operands, boxes)
        host = interop.host_of(self.name, (out, *operands))
        plain_out = None if out is None else host.adopt_out(self.name, out)
        plain = [o if is_bare(o) else host.adopt(self.name, o) for o in operands]
        kept = self.kept()
        spelling = _spelling(static) if self.is_repeatable(kept, static) else None
        known = spelling and (_statics.get(spelling) or _remember(_statics, spelling, _copied(static), _MOST_STATICS))
        # Generated code tells attributes apart by identity, so call again with the ones that it has seen.
        changed = plain_out is not out or any(a is not b for a, b in zip(plain, operands, strict=True))
        changed = changed or type(accumulate) is not bool or bool(key and spelling and not _same_objects(static, known))
        if changed and spelling:
            result = self.call(known, plain_out, bool(accumulate), *plain)
        else:
            result = self._run(
                kept, key, spelling, static, BoundCall(self.name, host, plain_out, bool(accumulate), plain)
            )
        return result if out is None else out

    def _applied(self, nodes: Sequence[Any], static: Any) -> Any:
        result = self.function(*nodes, *static)
        return overrides.overridden(self.owner, nodes, static, result) if overrides.kernels else result

    def traced(self, static: Any, out: Any, accumulate: bool, operands: Sequence[Any], boxes: bool) -> Any:
        nodes = [None if o is None else traced.unboxed(o) for o in operands]
        result = self._applied(numbers.settled(nodes) if boxes and self.is_elementwise else nodes, static)
        if isinstance(out, Traced):
            out.write(self.name, result, accumulate)
            return out
        if out is not None:
            refuse("Writing a traced result into a concrete array", "return the result instead")
        return traced.boxed(result) if boxes else result

    def _run(self, kept: Kept, key: bytes | None, spelling: Any, static: Any, call: BoundCall) -> Any:
        out, baked = call.out, call.baked
        operands = [baked.get(position, operand) for position, operand in enumerate(call.operands)]
        if overwritten := call.overwritten(self.is_elementwise):
            for position in overwritten:
                operands[position] = copy(operands[position])
            return self.call(static, out, call.accumulate, *operands)
        description = spelling and not baked and (spelling, *call.description)
        is_flat = key and key[0] == KEY_IS_FLAT
        plan = kept.by_description.get(description)
        key = None if plan and is_flat else key  # that plan is for one shape, and a flat key for all
        choices = plan if isinstance(plan, Choices) else None
        if plan is None or (choices and not choices.find(operands)):
            if is_flat and description:
                call.flatten(_FLAT_EXAMPLE)
            fixed = _copied(static) if spelling else static  # a rule may look at a list long after this call
            graph, is_current = self._record(
                call,
                lambda *nodes: self._applied(
                    [as_node(baked[i]) if i in baked else n for i, n in enumerate(nodes)], fixed
                ),
                kept.dependencies if description else None,
            )
            if call.flat_length and has_stages(graph):  # an external function must see the real shape
                return self._run(
                    kept, None, spelling, static, BoundCall(self.name, call.host, out, call.accumulate, operands)
                )
            defers_plan, self._defers_plan = self._defers_plan, False
            if not description or not (graph.is_repeatable and is_current) or defers_plan:
                return self._run_once(kept, call, graph)
            if call.needs_gradient:
                plan = _recorded(kept, call, graph, self._shared_plan(call, graph))
            else:
                plan = call.plan(graph, graph.form, True, self.is_elementwise)
            if graph.readings:
                choices = choices or Choices(functools.partial(self.miss, None))
                choices.add(graph.readings, plan)
                self._keep(kept, choices, key, call.host, static, out, call.accumulate, *operands)
                _remember(kept.by_description, description, choices)
                return plan(static, out, call.accumulate, *operands)
            if not key:
                _remember(kept.by_description, description, plan)
        self._keep(kept, plan, key, call.host, static, out, call.accumulate, *operands)
        return plan(static, out, call.accumulate, *operands)

    @staticmethod
    def _record(call: BoundCall, function: Callable[..., Any], dependencies: Dependencies | None) -> tuple[Graph, bool]:
        """The trace, and whether it read the values that the guards expect.

        A change during the trace may be undone later, or have been undone already, and the guards would then hold.
        """
        if not dependencies:
            return call.record(function), True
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
            is_current = call.is_repeated(function, graph) and dependencies.is_unchanged()
        return graph, is_current

    def _exchange(self, host: Any) -> Any:
        return getattr(host, "exchange", None)

    def _keep(
        self,
        kept: Kept,
        plan: Plan,
        key: bytes | None,
        host: Any,
        static: Any,
        out: Any,
        accumulate: bool,
        *operands: Any,
    ) -> None:
        """Under NumPy's key, or that of another library's tensors, or else one that Python can make quickly."""
        if not key and (exchange := self._exchange(host)) and (key := exchange.key(static, out, accumulate, *operands)):
            self._libraries.add(exchange.address)
            self._state[State.LIBRARIES] = array.array("Q", self._libraries).tobytes()
        if key:
            holder = plan.holder(key) if isinstance(plan, CpuPlan) else (directly(plan), key)
            # The key holds the addresses of the attributes, so they must live as long as it does.
            _remember(kept.by_key, key, (*holder, _copied(static)))
        elif quick := _quick(static, out, accumulate, operands):
            _remember(kept.by_quick_key, quick, plan)

    def _run_once(self, kept: Kept, call: BoundCall, graph: Graph) -> Any:
        """The function was traced for this call alone, but an equal graph may have been planned before."""
        if call.overwritten(self.is_elementwise):  # by now the captured arrays are known too
            operands = [copy(o) if i in call.overwritten(False) else o for i, o in enumerate(call.operands)]
            call = BoundCall(self.name, call.host, call.out, call.accumulate, operands)
        plan = self._shared_plan(call, graph)
        if call.needs_gradient:
            operands = call.operands[: len(call.operands) - len(graph.captured)]
            return _recorded(kept, call, graph, plan)((), None, False, *operands)
        arrays = plan((), call.out, call.accumulate, *call.operands)
        return graph.assembled(graph.form, arrays, call.operands)

    def _shared_plan(self, call: BoundCall, graph: Graph) -> Plan:
        """It takes the captured arrays as operands, and gives a tuple."""
        numbers = [type(operand) in NUMBERS for operand in call.operands]
        key = graph.fingerprint, call.signature, self.is_elementwise, *numbers
        plans = _by_fingerprint  # which `forget_plans` may replace meanwhile
        plan = plans.get(key)
        if plan is None:
            plan = call.plan(graph, Apply(None, graph.outputs), False, self.is_elementwise)
            _remember(plans, key, plan)
        return plan


def _recorded(kept: Kept, call: BoundCall, graph: Graph, plan: Plan) -> RecordedPlan:
    """Rules are traced later, and their plan is kept only if they then read what they would have read now."""
    backward = functools.partial(Entry, shares_plans=True, dependencies=kept.dependencies)
    return RecordedPlan(call, graph, plan, backward)


def entry(function: Callable[..., Any]) -> Entry:
    """Decorates the body of a built-in op, which takes the operands as nodes and then the attributes."""
    return Entry(function.__name__.lstrip("_"), function)


_copy = Entry("copy", lambda x: cast(x, x.dtype), elementwise=True)


def copy(source: Any) -> Any:
    return _copy.call((), None, False, source)


_Function = TypeVar("_Function", bound=Callable[..., Any])


def builtin(arrays: int = 1) -> Callable[[_Function], _Function]:
    """Decorates a public op whose first `arrays` parameters are operands."""

    def register(function: _Function) -> _Function:
        OPS[function.__name__] = function
        make_compilable(function)
        function.array_parameters = arrays  # type: ignore[attr-defined]
        return function

    return register
