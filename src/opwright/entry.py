"""The way into an op. Generated code serves calls like an earlier one; everything else arrives here."""

from __future__ import annotations

import array
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from opwright import hosts, overrides
from opwright.autograd import RecordedPlan
from opwright.choices import Choices
from opwright.dtypes import DType
from opwright.dynamo import make_compilable
from opwright.graph import context, numbers, traced, trees
from opwright.graph.elementwise import as_node, cast
from opwright.graph.node import OPS
from opwright.graph.recording import Apply, Recording
from opwright.graph.refusals import refuse
from opwright.graph.traced import Traced
from opwright.hosts.host import Plan, directly
from opwright.request import NUMBERS, Request, is_bare
from opwright.runtime.native import runtime
from opwright.runtime.plan import CpuPlan
from opwright.runtime.words import KEY_IS_FLAT, State
from opwright.stages import has_stages

_MOST_PLANS = 256  # for each op, and for functions that are traced on every call
_MOST_STATICS = 4096
_FLAT_EXAMPLE = (1 << 24) + 1  # elements: enough to be cut into tiles as any larger array is
_EXACT = frozenset([type(None), bool, int, str])  # equal values of these types behave alike
_NO_PLAN = (b"", b"")

_entries: weakref.WeakSet[Entry] = weakref.WeakSet()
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
    signatures = out is None and not accumulate and hosts.signatures(operands)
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
    _by_fingerprint.clear()
    for entry in list(_entries):
        entry.forget()


class Entry:
    """`call(static, out, accumulate, *operands)` runs `function(*nodes, *static)` on the operands.

    An elementwise function is compiled whole, may work in place, and has one plan for all packed shapes.
    An op whose tiny calls count first reads `call` into a variable, or CPython would look for a method in vain.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], elementwise: bool = False, shares_plans: bool = False
    ) -> None:
        self.name, self.function, self.is_elementwise = name, function, elementwise
        self._defers_plan = shares_plans  # such an entry is often used once, so its own plan is not yet worthwhile
        self.call: Callable[..., Any] = self._bind_and_call
        self.is_unchanged: Callable[[], bool] = lambda: True  # of what the function reads besides its arguments
        self._state: list[Any] = [{}, self._missed, _NO_PLAN, elementwise, None, None, b""]
        self._by_quick_key: dict[Hashable, Plan] = {}  # for the calls that generated code cannot describe
        self._by_description: dict[Hashable, Plan] = {}  # their plans again, for calls that only Python finds alike
        self._libraries: set[int] = set()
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

    def forget(self) -> None:
        self._state[State.PLANS].clear()
        self._state[State.LATEST] = _NO_PLAN
        self._by_quick_key.clear()
        self._by_description.clear()

    def is_repeatable(self, static: Any) -> bool:
        """Whether tracing again would give the same graph."""
        return self.is_unchanged()

    def _missed(self, key: bytes | None, static: Any, out: Any, accumulate: Any, *operands: Any) -> Any:
        plans = self._by_quick_key
        if plans and not key and (plan := plans.get(_quick(static, out, accumulate, operands))):
            return plan(static, out, accumulate, *operands)
        return self.miss(key, static, out, accumulate, *operands)

    def miss(self, key: bytes | None, static: Any, out: Any, accumulate: Any, *operands: Any) -> Any:
        if accumulate and out is None:
            raise ValueError(f"{self.name}: accumulate=True adds to out; pass out as well")
        if context.is_tracing() or isinstance(out, Traced) or any(isinstance(o, Traced) for o in operands):
            leaves = trees.flatten((static, out, operands))[0]
            if any(map(traced.is_symbolic, leaves)):
                boxes = any(isinstance(leaf, Traced) for leaf in leaves)
                return self.traced(static, out, bool(accumulate), operands, boxes)
        host = hosts.host_of(self.name, (out, *operands))
        plain_out = None if out is None else host.adopt_out(self.name, out)
        plain = [o if is_bare(o) else host.adopt(self.name, o) for o in operands]
        spelling = _spelling(static) if self.is_repeatable(static) else None
        known = spelling and (_statics.get(spelling) or _remember(_statics, spelling, _copied(static), _MOST_STATICS))
        # Generated code tells attributes apart by identity, so call again with the ones that it has seen.
        changed = plain_out is not out or any(a is not b for a, b in zip(plain, operands, strict=True))
        changed = changed or type(accumulate) is not bool or bool(key and spelling and not _same_objects(static, known))
        if changed and spelling:
            result = self.call(known, plain_out, bool(accumulate), *plain)
        else:
            result = self._run(key, spelling, static, Request(self.name, host, plain_out, bool(accumulate), plain))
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

    def _run(self, key: bytes | None, spelling: Any, static: Any, request: Request) -> Any:
        out, baked = request.out, request.baked
        operands = [baked.get(position, operand) for position, operand in enumerate(request.operands)]
        if overwritten := request.overwritten(self.is_elementwise):
            for position in overwritten:
                operands[position] = copy(operands[position])
            return self.call(static, out, request.accumulate, *operands)
        description = spelling and not baked and (spelling, *request.description)
        is_flat = key and key[0] == KEY_IS_FLAT
        plan = self._by_description.get(description)
        key = None if plan and is_flat else key  # that plan is for one shape, and a flat key for all
        choices = plan if isinstance(plan, Choices) else None
        if plan is None or (choices and not choices.find(operands)):
            if is_flat and description:
                request.flatten(_FLAT_EXAMPLE)
            kept = _copied(static) if spelling else static  # a rule may look at a list long after this call
            recording = request.record(
                lambda *nodes: self._applied(
                    [as_node(baked[i]) if i in baked else n for i, n in enumerate(nodes)], kept
                )
            )
            if request.flat_length and has_stages(recording):  # an external function must see the real shape
                return self._run(
                    None, spelling, static, Request(self.name, request.host, out, request.accumulate, operands)
                )
            defers_plan, self._defers_plan = self._defers_plan, False
            if not description or not recording.is_repeatable or defers_plan:
                return self._run_once(request, recording)
            if request.needs_gradient:
                plan = RecordedPlan(request, recording, self._shared_plan(request, recording), self._backward)
            else:
                plan = request.plan(recording, recording.form, True, self.is_elementwise)
            if recording.readings:
                choices = choices or Choices(functools.partial(self.miss, None))
                choices.add(recording.readings, plan)
                self._keep(choices, key, request.host, static, out, request.accumulate, *operands)
                _remember(self._by_description, description, choices)
                return plan(static, out, request.accumulate, *operands)
            if not key:
                _remember(self._by_description, description, plan)
        self._keep(plan, key, request.host, static, out, request.accumulate, *operands)
        return plan(static, out, request.accumulate, *operands)

    def _exchange(self, host: Any) -> Any:
        return getattr(host, "exchange", None)

    def _keep(
        self, plan: Plan, key: bytes | None, host: Any, static: Any, out: Any, accumulate: bool, *operands: Any
    ) -> None:
        """Under NumPy's key, or that of another library's tensors, or else one that Python can make quickly."""
        if not key and (exchange := self._exchange(host)) and (key := exchange.key(static, out, accumulate, *operands)):
            self._libraries.add(exchange.address)
            self._state[State.LIBRARIES] = array.array("Q", self._libraries).tobytes()
        if key:
            holder = plan.holder(key) if isinstance(plan, CpuPlan) else (directly(plan), key)
            # The key holds the addresses of the attributes, so they must live as long as it does.
            _remember(self._state[State.PLANS], key, (*holder, _copied(static)))
        elif quick := _quick(static, out, accumulate, operands):
            _remember(self._by_quick_key, quick, plan)

    def _run_once(self, request: Request, recording: Recording) -> Any:
        """The function was traced for this call alone, but an equal graph may have been planned before."""
        if request.overwritten(self.is_elementwise):  # by now the captured arrays are known too
            operands = [copy(o) if i in request.overwritten(False) else o for i, o in enumerate(request.operands)]
            request = Request(self.name, request.host, request.out, request.accumulate, operands)
        plan = self._shared_plan(request, recording)
        if request.needs_gradient:
            operands = request.operands[: len(request.operands) - len(recording.captured)]
            return RecordedPlan(request, recording, plan, self._backward)((), None, False, *operands)
        arrays = plan((), request.out, request.accumulate, *request.operands)
        return recording.assembled(recording.form, arrays, request.operands)

    def _shared_plan(self, request: Request, recording: Recording) -> Plan:
        """It takes the captured arrays as operands, and gives a tuple."""
        numbers = [type(operand) in NUMBERS for operand in request.operands]
        key = recording.fingerprint, request.signature, self.is_elementwise, *numbers
        plan = _by_fingerprint.get(key)
        if plan is None:
            plan = request.plan(recording, Apply(None, recording.outputs), False, self.is_elementwise)
            _remember(_by_fingerprint, key, plan)
        return plan

    def _backward(self, name: str, function: Callable[..., Any]) -> Entry:
        """Rules are traced later, and their plan is kept only if they then read what they would have read now."""
        backward = Entry(name, function, shares_plans=True)
        backward.is_unchanged = self.is_unchanged
        return backward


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
