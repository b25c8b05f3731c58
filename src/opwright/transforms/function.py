"""Calls a Python function of traced values as an op."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright.dispatch import overrides
from opwright.dispatch.cache import PlanCache
from opwright.dispatch.call import BoundCall, is_bare
from opwright.dispatch.entry import Entry
from opwright.frontend.calling import call_traced, require_unchanged, searched
from opwright.frontend.escapes import Snapshot, containers_in
from opwright.frontend.operands import Kind, is_operand, kind_of, require_plain
from opwright.frontend.reach import Reach
from opwright.ir import context, trees
from opwright.ir.differentiate import original
from opwright.ir.external import destination
from opwright.ir.node import Node
from opwright.runtime.state import State
from opwright.transforms import closed_over
from opwright.transforms.captures import Captures
from opwright.transforms.record import array_parameters, strongly
from opwright.transforms.reuse import Traces

Attributes = tuple[tuple[str, Any], ...]

PLAIN = ((), None, ())  # what is static in a call with operands alone
_CONTAINERS = (tuple, list, dict, str)
_MOST_LAYOUTS = 64
_MOST_CHANGES = 8  # after so many, each further one is followed by trials, since tracing is quicker than planning
_TRIALS = 3
_REUSES = 64  # calls on an earlier trace with other arrays; by then they have lost what a plan of their own costs


class Layout(NamedTuple):
    """How operands go back into positional arguments. Each item of `fixed` and `kinds` starts with a position."""

    structure: trees.Structure
    fixed: tuple[tuple[int, Any], ...]  # the leaves that are not operands
    kinds: tuple[tuple[int, Kind], ...] = ()  # of the operands that will have become arrays when they are traced
    closed_over: int = 0  # how many operands come last and are no arguments, but tensors that the function closes over


def flat_layout(operands: int) -> Layout:
    return Layout(trees.Branch(tuple, (), (None,) * operands), ())


def _followed_by(layout: Layout | None, operands: int, fixed: Sequence[Any]) -> Layout | None:
    """With further arguments that are no operands."""
    if not fixed:
        return layout
    structure, earlier, kinds, _ = layout or flat_layout(operands)
    assert structure is not None
    structure = structure._replace(children=(*structure.children, *[None] * len(fixed)))
    return Layout(structure, (*earlier, *enumerate(fixed, operands + len(earlier))), kinds)


def unpacked(args: Sequence[Any], arrays: int | None, lists_are_arrays: bool = True) -> tuple[list[Any], Layout | None]:
    """Arguments after the first `arrays`, such as a built-in op's axes, are never operands."""
    arrays = len(args) if arrays is None else arrays
    leaves, structure = trees.flatten(tuple(args[:arrays]), lists_are_arrays)
    assert structure is not None
    fixed = tuple([(i, leaf) for i, leaf in enumerate(leaves) if not is_operand(leaf)])
    operands = list(filter(is_operand, leaves))
    kinds = tuple([(i, kind) for i, operand in enumerate(operands) if (kind := kind_of(operand))])
    layout = Layout(structure, fixed, kinds) if fixed or kinds or any(structure.children) else None
    return operands, _followed_by(layout, len(operands), args[arrays:])


def _outline(items: Iterable[Any], leaves: list[Any]) -> tuple[Any, ...]:
    """All that `unpacked` goes by, found in a fraction of its time if the containers are plain."""
    outline: list[Any] = []
    for item in items:
        outline.append(kind := type(item))
        if kind is dict:
            outline += (tuple(item), tuple(map(type, item)), _outline(item.values(), leaves))
        elif kind is list and trees.is_array(item):
            outline.append((kind_of(item), None))
            leaves.append(item)
        elif kind is tuple or kind is list:
            outline.append(_outline(item, leaves))
        else:
            leaves.append(item)
    return tuple(outline)


def packed(operands: Sequence[Any], layout: Layout | None) -> tuple[Any, ...]:
    leaves = list(operands)
    if layout:
        context.current().kinds.update({original(leaves[position]): kind for position, kind in layout.kinds})
    for position, leaf in layout.fixed if layout else ():
        leaves.insert(position, leaf)
    return tuple(trees.unflatten(layout.structure, leaves) if layout else leaves)


def call_on_nodes(
    function: Callable[..., Any], nodes: Sequence[Node | None], layout: Layout | None, attributes: Attributes
) -> Any:
    return call_traced(function, packed(nodes, layout), dict(attributes), keeps_numbers=True)


def bound_positionally(
    function: Any, args: Sequence[Any], attributes: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """A positional parameter is a run-time value even if it is passed by name."""
    if attributes and array_parameters(function) is None:
        with contextlib.suppress(TypeError, ValueError):  # the call itself will say what is wrong
            bound = inspect.signature(function).bind(*args, **attributes)
            return bound.args, bound.kwargs
    return args, attributes


# What is done with a function: (the function, operand nodes, their layout, the attributes) -> a tree of nodes
Transform = Callable[[Callable[..., Any], Sequence[Node | None], Layout | None, Attributes], Any]


class FunctionEntry(Entry):
    """`call((attributes, None, further arguments), out, accumulate, *args)` applies a transform to a function.

    With `remembers`, the function is traced once for each kind of arguments, while what it captures allows.
    """

    def __init__(
        self, name: str, source: Callable[..., Any], transform: Transform, remembers: bool, arrays: int | None
    ) -> None:
        def function(*arguments: Any) -> Any:
            *nodes, attributes, layout, fixed = arguments
            if layout and layout.closed_over:
                nodes = self._with_stand_ins(nodes, layout.closed_over)
            with self._noticing_torch():
                layout = _followed_by(layout, len(nodes), fixed)
                return closed_over.traced(self, source, lambda each: transform(each, nodes, layout, attributes))

        super().__init__(name, function)
        self.source, self.transform, self.remembers, self.arrays = source, transform, remembers, arrays
        self.rules: tuple[Callable[..., Any], ...] = ()  # a host's autograd keeps their traces with the plans
        self._layouts: dict[Layout, Layout] = {}
        self._outlines: dict[tuple[Any, ...], tuple[Layout, list[int]]] = {}  # with the operands to convert
        self._changes = 0
        self._twin: tuple[FunctionEntry, Callable[[], bool]] | None = None  # that may serve the first call
        self._inherited: Captures | None = None  # of another closure, whose traces may serve this one
        self._was_rebound = False  # whether the latest change only put other arrays in place of the earlier ones
        self.trials = 0  # how many calls are still to be traced for themselves alone, before a plan is worth keeping
        self.is_transform = False  # as `grad` is, which gives the function a copy of each array to write to
        self._passes_tensors = True  # false once the function has needed the values of one that it closes over
        self._state[State.ON_CHANGE] = self.refresh
        self._dispatch = self.call
        self.finalizer: Any = None  # for an entry that is dropped when some object dies
        if not remembers:
            self.call = lambda *arguments: self.miss(None, *arguments)
        self.call_plainly = functools.partial(self.call, PLAIN, None, False)  # quicker than joining the arguments

    def expect_one_call(self, forerunner: FunctionEntry | None, is_same: Callable[[], bool] | None = None) -> None:
        """As in `ow.grad(f)(x)`. The `forerunner` had the same code. `is_same` says if it closes over the same too."""
        earlier: Captures | None = forerunner._state[State.CACHE].dependencies if forerunner else None
        self.trials, self._inherited = 1, earlier if earlier and earlier.outline else None
        if forerunner and is_same:
            self._twin = forerunner, is_same
        if self._twin or not (earlier and (earlier.arrays or earlier.tensors)):
            self.call = self._first_call
            self.call_plainly = functools.partial(self.call, PLAIN, None, False)

    def _first_call(self, *arguments: Any) -> Any:
        """One call needs no guards, so only a function that closes over arrays is searched for them."""
        twin, self._twin, self.call = self._twin, None, self._dispatch
        self.call_plainly = functools.partial(self.call, PLAIN, None, False)
        if context.is_tracing():
            return self.call(*arguments)
        reach = Reach(strongly(self.source))
        if twin and twin[1]() and not any(usage.stores for usage in reach.functions.values()):
            self.trials = 0
            return twin[0].call(*arguments)
        # An argument that is an object may lead to arrays too.
        if reach.may_have_arrays or not all(type(x) in _CONTAINERS or is_operand(x) for x in arguments[3:]):
            return self.call(*arguments)
        self.trials = 0
        with searched(reach):
            return FunctionEntry(self.name, reach.function, self.transform, False, self.arrays).miss(None, *arguments)

    def bound(self) -> Callable[..., Any]:
        self._dispatch = super().bound()
        self._route(self._state[State.CACHE].dependencies)
        return self.call

    def _route(self, captures: Captures | None) -> None:
        """Calls go straight to generated code, unless something must be looked at that its keys do not cover."""
        has_effects, has_arrays = bool(captures and captures.has_effects), bool(captures and captures.arrays)
        self.call = self._call_with_care if has_effects or has_arrays else self._dispatch
        self.call_plainly = functools.partial(self.call if has_effects else self._dispatch, PLAIN, None, False)

    def _call_with_care(self, static: Any, out: Any, accumulate: Any, *args: Any) -> Any:
        if out is not None and closed_over.may_be_read(out, self.refresh()):
            out[...] = self._dispatch(static, out.copy("K"), accumulate, *args)
            return out
        if context.is_tracing() and not self._has_no_effects():  # a plan would run them while the caller is traced
            return self.miss(None, static, out, accumulate, *args)
        return self._dispatch(static, out, accumulate, *args)

    def _has_no_effects(self) -> bool:
        captures = self.cache().dependencies
        return not (captures and captures.has_effects)

    @property
    def has_kernels(self) -> bool:
        """Whether any have been registered for it."""
        return any(owner is self for owner, *_ in list(overrides.kernels))

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies an op that cannot be imported, but plans belong to their process."""
        arguments = self.name, self.source, self.transform, self.remembers, self.arrays
        return type(self), arguments, {"rules": self.rules}

    @property
    def owner(self) -> Hashable:
        return self  # a user's op may have a built-in op's name

    def _exchange(self, host: Any) -> Any:
        return host.function_exchange or host.exchange

    def _noticing_torch(self) -> contextlib.AbstractContextManager[Any]:
        captures = self._state[State.CACHE].dependencies  # if they have been forgotten, so will this trace be
        if not (captures and captures.is_fixed and captures.uses_torch) or destination.get().library == "torch":
            return contextlib.nullcontext()
        mode: contextlib.AbstractContextManager[Any] = importlib.import_module("opwright.frontend.torch_use").Noticing()
        return mode

    def _with_stand_ins(self, nodes: list[Any], count: int) -> list[Any]:
        """The nodes of the arguments. The others stand in for the tensors that the function closes over."""
        trace = context.current()
        tensors = trace.operands[len(nodes) - count : len(nodes)]
        trace.stand_ins = dict(zip(map(id, tensors), nodes[-count:], strict=True))
        trace.is_repeatable &= list(trace.stand_ins) == list(map(id, self.refresh().tensors))
        return nodes[:-count]

    def _closed_over(self) -> list[Any]:
        """The tensors to pass after the arguments."""
        captures = self.cache().dependencies
        return captures.tensors if captures and captures.is_fixed and self._passes_tensors else []

    def set_rules(self, *rules: Callable[..., Any]) -> None:
        self.rules = rules
        self.forget()

    def forget(self) -> None:
        self._start_afresh(PlanCache())

    def cache(self) -> PlanCache:
        cache = super().cache()
        return cache if cache.dependencies or not self.remembers else self._search()

    def _search(self, earlier: Captures | None = None) -> PlanCache:
        """`earlier` saves the search if only numbers have changed since, as a count of the calls does."""
        rules = self.rules
        self._route(captures := (earlier and earlier.renewed()) or Captures(self.source, *rules))
        self._start_afresh(cache := PlanCache(captures), captures.guards)
        self._outlines, inherited, self._inherited = {}, self._inherited, None
        if inherited:
            self._takes_over(inherited, captures)
        return cache if self.rules is rules else self._search()  # another thread has set a rule meanwhile

    def refresh(self) -> Captures:
        """Forget the traces if something that they depend on has changed."""
        captures: Captures | None = super().cache().dependencies
        if captures is None or not captures.is_unchanged():
            earlier, captures = captures, self._search(captures if self._changes > _MOST_CHANGES else None).dependencies
            if earlier:
                self._note_change(earlier, captures)
        assert captures is not None
        return captures

    def _takes_over(self, earlier: Captures, captures: Captures) -> bool:
        """Whether the earlier traces serve. If they have been found not to, that is remembered too."""
        self._was_rebound = False
        if earlier.outline and captures.outline == earlier.outline:
            captures.traces, self._was_rebound = earlier.traces, earlier.traces.are_all_kept
        self.trials = _REUSES if self._was_rebound else self.trials
        return self._was_rebound

    def _note_change(self, earlier: Captures, captures: Captures) -> None:
        if not self._takes_over(earlier, captures):
            self._changes += 1
            self.trials = _TRIALS if self._changes > _MOST_CHANGES else 0

    def is_repeatable(self, cache: PlanCache, static: Any) -> bool:
        if not self.remembers or not super().is_repeatable(cache, static):
            return False
        # Nothing guards what an attribute refers to.
        return not any(static) or Captures(static, watches_classes=False).is_fixed

    def _is_closed(self, static: Any) -> bool:
        """Whether a call on real arrays may run while another function is traced, and count as a constant there."""
        cache = self.cache()
        return self.is_repeatable(cache, static) and not (cache.dependencies.tensors or cache.dependencies.has_effects)

    def traced(self, static: Any, out: Any, accumulate: bool, operands: Sequence[Any], boxes: bool) -> Any:
        context.current().lent = operands  # so that the function writes to the caller's own values
        return super().traced(static, out, accumulate, operands, boxes)

    def _run(self, cache: PlanCache, key: bytes | None, spelling: Any, static: Any, call: BoundCall) -> Any:
        captures, is_trial = cache.dependencies, bool(spelling) and self.trials > 0
        self.trials -= is_trial
        if captures and closed_over.may_be_read(call.out, captures):
            operands = [call.baked.get(position, operand) for position, operand in enumerate(call.operands)]
            return self._call_with_care(static, call.out, call.accumulate, *operands)
        if not (spelling and captures.arrays):
            return super()._run(cache, key, None if is_trial else spelling, static, call)
        traces, name = captures.traces, Traces.key(spelling, call, captures.arrays)
        if is_trial and not call.baked and (kept := traces.find(name, call)):
            return kept.run(call, captures.arrays)
        is_kept = not is_trial or self._was_rebound  # a trace that lasts will then serve the next arrays too
        run = functools.partial(super()._run, cache, key, spelling if is_kept else None, static)
        closure = closed_over.Closure(self, (self.source, *self.rules), captures, self.is_transform)
        result, recorded = closure.attempted(lambda: (run(copy := call.copy()), copy), call.host, is_kept)
        if is_kept and closure.has_traced:
            traces.add(name, recorded, captures.arrays, closure.has_real_arrays)
        return result

    def _unpacked(self, arguments: Sequence[Any]) -> tuple[list[Any], Layout | None]:
        return unpacked(arguments, None)

    def _known(self, layout: Layout | None) -> Layout | None:
        """The first equal layout, since generated code tells them apart by identity."""
        if layout is None or layout.fixed or not trees.is_plain(layout.structure):
            return None
        if len(self._layouts) >= _MOST_LAYOUTS and layout not in self._layouts:
            self._layouts.clear()
        return self._layouts.setdefault(layout, layout)

    def _remember_outline(self, args: Sequence[Any], operands: Sequence[Any], layout: Layout) -> None:
        leaves: list[Any] = []
        outline = _outline(args, leaves)
        if list(map(id, leaves)) == list(map(id, operands)) and len(self._outlines) < _MOST_LAYOUTS:
            is_numpy = all(type(x) is np.ndarray or is_bare(x) or kind_of(x) for x in operands)
            self._outlines[outline] = layout, [position for position, _ in layout.kinds if is_numpy]

    def _missed(self, key: bytes | None, static: Any, out: Any, accumulate: Any, *args: Any) -> Any:
        leaves: list[Any] = []
        is_outlined = self._outlines and static is PLAIN and not context.is_tracing()
        if is_outlined and (known := self._outlines.get(_outline(args, leaves))):
            layout, converted = known
            if not layout.closed_over:
                for position in converted if out is None else ():
                    leaves[position] = np.asarray(leaves[position])
                return self.call(((), layout, ()), out, accumulate, *leaves)
            if len(tensors := self._closed_over()) == layout.closed_over:
                self._changes = 0  # a trace that is used again was worth keeping, however often a module changes mode
                return self.call(((), layout, ()), out, accumulate, *leaves, *tensors)
        return self._missed_outlines(key, static, out, accumulate, *args)

    _missed_outlines = Entry._missed  # what serves a call whose containers are not known

    def miss(self, key: bytes | None, static: Any, out: Any, accumulate: Any, *args: Any) -> Any:
        attributes, layout, fixed = static
        if layout is not None and layout.closed_over:
            return self._miss_with_tensors(key, static, out, accumulate, args)
        if layout is not None:
            return super().miss(key, static, out, accumulate, *args)
        arguments, named = bound_positionally(self.source, args, dict(attributes))
        operands, layout = self._unpacked(arguments)
        for operand in operands if self.arrays is None else ():
            require_plain(operand)
        # Binding gives equal names as other objects, which generated code would tell apart.
        static = attributes if len(named) == len(attributes) else tuple(named.items()), layout, fixed
        is_for_real_out = issubclass(type(out), np.ndarray) and self._has_no_effects()
        if context.is_tracing() and not is_for_real_out and not self._is_closed(static):
            # The function may close over traced values, so it is part of the trace even if no operand is.
            return self.traced(static, out, bool(accumulate), operands, True)
        given = operands
        if not context.is_tracing() and (tensors := self._closed_over()):
            layout = (layout or flat_layout(len(given)))._replace(closed_over=len(tensors))
            static, operands = (static[0], layout, fixed), [*given, *tensors]
        if layout is None and len(named) == len(attributes):
            return super().miss(key, static, out, accumulate, *operands)
        captures = self.cache().dependencies
        is_fixed = captures and captures.is_fixed
        may_change = not is_fixed or (captures.has_stores and captures.has_containers)
        containers = Snapshot(containers_in(args) if may_change else ())  # the function may know them by other names
        known = self._known(layout) if self.remembers else None
        if known or (self.remembers and layout is None):
            result = self.call((static[0], known, fixed), out, accumulate, *operands)
        else:
            result = (self.miss if layout else super().miss)(None, static, out, accumulate, *operands)
        require_unchanged(self.source, containers)
        if known and is_fixed and not attributes and not fixed:
            self._remember_outline(args, given, known)
        return result

    def _miss_with_tensors(self, key: bytes | None, static: Any, out: Any, accumulate: Any, args: Sequence[Any]) -> Any:
        """If the function cannot do with stand-ins, it gets the real tensors, and is traced on every call."""
        (attributes, layout, fixed), captures = static, self.refresh()
        try:
            return super().miss(key, static, out, accumulate, *args)
        except Exception:
            if not captures.is_unchanged():  # running it again would repeat what it has done
                raise
        static = attributes, layout._replace(closed_over=0), fixed
        result = super().miss(None, static, out, accumulate, *args[: -layout.closed_over])
        self._passes_tensors = False
        return result
