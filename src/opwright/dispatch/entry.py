"""The way into an op. Generated code serves calls like an earlier one; everything else arrives here."""

from __future__ import annotations

import array
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from opwright import interop
from opwright.dispatch import overrides
from opwright.dispatch.cache import Dependencies, PlanCache, remember
from opwright.dispatch.call import NUMBERS, BoundCall, is_bare
from opwright.dispatch.families import Forward
from opwright.dispatch.planner import Keys, Planner, forget_shared_plans
from opwright.dtypes import DType
from opwright.interop.dynamo import make_compilable, outside_graphs
from opwright.ir import context, numbers, traced, trees
from opwright.ir.elementwise import as_node, cast
from opwright.ir.node import OPS, Node
from opwright.ir.refusals import refuse
from opwright.ir.traced import Traced
from opwright.runtime.native import runtime
from opwright.runtime.state import NUMPY_KEYS, Holder, State

_MOST_STATICS = 4096
_EXACT = frozenset([type(None), bool, int, str])  # equal values of these types behave alike
_NO_PLAN = (b"", b"")
_CACHE, _KEPT_ALIVE = int(State.CACHE), int(Holder.KEPT_ALIVE)  # quicker to read

_entries: weakref.WeakSet[Entry] = weakref.WeakSet()
_entries_lock = threading.RLock()  # a set cannot be listed while it grows
_statics: dict[Hashable, Any] = {}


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


def _is_node_or_bare(operand: Any) -> bool:
    return isinstance(operand, Node) or is_bare(operand)


def _copied(static: Any) -> Any:
    return type(static)(map(_copied, static)) if type(static) in (tuple, list) else static


def _same_objects(a: Any, b: Any) -> bool:
    """Whether generated code describes two equal attributes alike."""
    if type(a) in (tuple, list):
        return all(map(_same_objects, a, b))
    return a is b or type(a) in (bool, int, float)


def forget_plans() -> None:
    forget_shared_plans()
    with _entries_lock:
        entries = list(_entries)
    for entry in entries:
        entry.forget()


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
        forward: Forward | None = None,
    ) -> None:
        self.forward = forward  # for the backward pass of a plan for many sizes
        self.name, self.function, self.is_elementwise = name, function, elementwise
        self._defers_plan = shares_plans  # such an entry is often used once, so its own plan is not yet worthwhile
        self.call: Callable[..., Any] = self._bind_and_call
        self._state: list[Any] = [None, self._missed, None, elementwise, None, None, b"", None, None, None]
        self._libraries: set[int] = set()
        self._start_afresh(PlanCache(dependencies))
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

    def _start_afresh(self, cache: PlanCache, guards: Any = None) -> None:
        state = self._state.copy()
        state[State.CACHE], state[State.PLANS] = cache, cache.plans
        state[State.VARIANTS], state[State.INSTANCES] = cache.variants, cache.instances
        state[State.LATEST], state[State.GUARDS] = _NO_PLAN, guards
        self._state[:] = state  # in one step, so that no thread finds these plans with other guards

    def forget(self) -> None:
        self._start_afresh(PlanCache(self._state[State.CACHE].dependencies))

    def cache(self) -> PlanCache:
        cache: PlanCache = self._state[State.CACHE]
        return cache

    def is_repeatable(self, cache: PlanCache, static: Any) -> bool:
        """Whether tracing again would give the same graph."""
        return not cache.dependencies or bool(cache.dependencies.is_fixed and cache.dependencies.is_unchanged())

    @outside_graphs  # a pullback leads here even from compiled code
    def _missed(self, key: bytes | None, static: Any, out: Any, accumulate: Any, *operands: Any) -> Any:
        plans = self._state[_CACHE].plans
        if plans and not key and (holder := plans.get(_quick(static, out, accumulate, operands))):
            return holder[_KEPT_ALIVE][0](static, out, accumulate, *operands)
        return self.miss(key, static, out, accumulate, *operands)

    def miss(self, key: bytes | None, static: Any, out: Any, accumulate: Any, *operands: Any) -> Any:
        if accumulate and out is None:
            raise ValueError(f"{self.name}: accumulate=True adds to out; pass out as well")
        if context.is_tracing() or isinstance(out, Traced) or any(isinstance(o, Traced) for o in operands):
            if operands and isinstance(operands[0], Node) and out is None and all(map(_is_node_or_bare, operands)):
                return self.traced(static, out, False, operands, False)  # one op within another, which is common
            if context.is_tracing() and context.current().stand_ins and (dialect := context.current().box):
                out, *given = map(dialect.stand_in, (out, *operands))
                operands = tuple(given)
            leaves = trees.flatten((static, out, operands))[0]
            if any(map(traced.is_symbolic, leaves)):
                boxes = any(isinstance(leaf, Traced) for leaf in leaves)
                return self.traced(static, out, bool(accumulate), operands, boxes)
        host = interop.host_of(self.name, (out, *operands))
        if not host.library.has_values and out is None:
            from opwright.dispatch import open_calls  # only a library's compiler needs it

            if (result := open_calls.attempted(self, host, static, operands)) is not NotImplemented:
                return result
        plain_out = None if out is None else host.adopt_out(self.name, out)
        plain = [o if is_bare(o) else host.adopt(self.name, o) for o in operands]
        cache = self.cache()
        spelling = _spelling(static)
        spelling = spelling if spelling and self.is_repeatable(cache, static) else None
        known = spelling and (_statics.get(spelling) or remember(_statics, spelling, _copied(static), _MOST_STATICS))
        # Generated code tells attributes apart by identity, so call again with the ones that it has seen.
        changed = plain_out is not out or any(a is not b for a, b in zip(plain, operands, strict=True))
        changed = changed or type(accumulate) is not bool or bool(key and spelling and not _same_objects(static, known))
        if changed and spelling:
            result = self.call(known, plain_out, bool(accumulate), *plain)
        else:
            result = self._run(
                cache, key, spelling, static, BoundCall(self.name, host, plain_out, bool(accumulate), plain)
            )
        return result if out is None else out

    def applied(self, nodes: Sequence[Any], static: Any) -> Any:
        result = self.function(*nodes, *static)
        return overrides.overridden(self.owner, nodes, static, result) if overrides.kernels else result

    def traced(self, static: Any, out: Any, accumulate: bool, operands: Sequence[Any], boxes: bool) -> Any:
        nodes = [None if o is None else traced.unboxed(o) for o in operands]
        result = self.applied(numbers.settled(nodes) if boxes and self.is_elementwise else nodes, static)
        if isinstance(out, Traced):
            out.write(self.name, result, accumulate)
            return out
        if out is not None:
            refuse("Writing a traced result into a concrete array", "return the result instead")
        return traced.boxed(result) if boxes else result

    def _run(self, cache: PlanCache, key: bytes | None, spelling: Any, static: Any, call: BoundCall) -> Any:
        """Plans a call that generated code has no plan for, and runs it. Without a `spelling`, nothing is kept."""
        out, baked = call.out, call.baked
        operands = [baked.get(position, operand) for position, operand in enumerate(call.operands)]
        if overwritten := call.overwritten(self.is_elementwise):
            for position in overwritten:
                operands[position] = copy(operands[position])
            return self.call(static, out, call.accumulate, *operands)
        fixed = _copied(static) if spelling else static  # a rule may look at a list long after this call

        def function(*nodes: Any) -> Any:
            return self.applied([as_node(baked[i]) if i in baked else node for i, node in enumerate(nodes)], fixed)

        planner = Planner(self, cache, call, fixed, function)
        with planner.scoped():
            if not spelling or baked:
                return planner.run_once(call.record(function))
            exchange = None if key else self._exchange(call.host)
            if exchange and (key := exchange.key(static, out, call.accumulate, *operands)):
                self._libraries.add(exchange.address)
                self._state[State.LIBRARIES] = array.array("Q", self._libraries).tobytes()
            quick = None if key else _quick(static, out, call.accumulate, operands)
            keys = Keys(key, exchange.key_format if exchange else NUMPY_KEYS, (spelling, *call.description), quick)
            # A recorded call shares its plan anyway, and each one that waited would hold up the derivatives under it.
            defers_plan, self._defers_plan = self._defers_plan and not call.needs_gradient, False
            run = planner.prepare(keys, self.miss, defers_plan)
            self._state[State.LATEST] = _NO_PLAN  # which may be a plan that has just turned this call away
        return run(static, out, call.accumulate, *operands)

    @staticmethod
    def backward(cache: PlanCache, name: str, function: Callable[..., Any], forward: Forward | None = None) -> Entry:
        """The entry for the backward pass of a plan in the cache."""
        return Entry(name, function, shares_plans=True, dependencies=cache.dependencies, forward=forward)

    @staticmethod
    def copy(operand: Any) -> Any:
        return copy(operand)

    def _exchange(self, host: Any) -> Any:
        return host.exchange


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
