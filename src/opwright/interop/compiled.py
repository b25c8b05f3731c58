"""Inside torch.compile and torch.export. Tensors have no values there, so each plan becomes one call of an operator."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from opwright import dtypes
from opwright.backends import cache
from opwright.backends.device import Device, Place, result_of, steps_for
from opwright.backends.steps import StepPlan
from opwright.compiler.packing import row_major
from opwright.dtypes import FLOAT64
from opwright.interop import dynamo, torch_operators, torch_sizes, torch_stored
from opwright.interop import torch as eager
from opwright.interop.foreign import ForeignHost
from opwright.interop.host import CompilationUnit, Host, Plan, Planner
from opwright.interop.library import Opening
from opwright.interop.spelling import spelled
from opwright.ir import context, trees
from opwright.ir.external import RegisteredKernel
from opwright.ir.graph import Apply, nodes_of
from opwright.ir.kinds import Compact, Compound, External, Input
from opwright.ir.nest import Buffer
from opwright.ir.node import Node, walk
from opwright.ir.refusals import refuse
from opwright.ir.simplify import fingerprint
from opwright.ir.subgraph import Subgraph
from opwright.symbolic.scope import Scope
from opwright.symbolic.size import active

_FORM_DIGITS = 14  # of a digest, which fit a tensor's size
# Of results, with ... for each tensor. torch.compile would guard the length of a dictionary, which grows.
_forms = types.SimpleNamespace()


def _nodes(unit: CompilationUnit) -> list[Node]:
    return walk(nodes_of(unit.graph.outputs, unit.graph.checks))


def _label(label: Any, is_external: bool = False) -> Any:
    """A subgraph's own text has only its address."""
    if isinstance(label, Subgraph):
        inputs = [Input(x.shape, x.dtype, position) for position, x in enumerate(label.inputs)]
        return _rows([*inputs, *label.applied(inputs)])
    return spelled(label) if is_external else tuple(map(_label, label)) if type(label) is tuple else label


def _rows(roots: Sequence[Node]) -> Any:
    nodes, places = fingerprint(roots)
    return [(*head, _label(label, head[0] == External.kind), args) for (*head, label), *args in nodes], places


def _graph(unit: CompilationUnit) -> str:
    """Users' functions and rules are in a graph as their bodies, and a node's name stands for our own source."""
    checks = unit.graph.checks
    errors = [repr(check.error((0,) * check.bad.ndim, 0)) for check in checks]
    return repr((_rows(nodes_of(unit.graph.outputs, checks)), errors))


class _Operation:
    """What one call of the operator does: a plan with its constants.

    `fixed` holds the numbers and the real tensors among its inputs, by position.
    """

    def __init__(self, source: _Template, fixed: dict[int, Any]) -> None:
        self.unit, self.host, self.results, self.planner = source.whole, source.real, source.results, source.planner
        # The backward pass of a stored graph has that graph's sizes in it, which are then all pinned.
        self._scoped = scope.entered if (scope := active.get()) else contextlib.nullcontext
        with _disable_current_modes():
            self.fixed = {i: self._copy(x, self.unit.inputs[i]) if torch.is_tensor(x) else x for i, x in fixed.items()}
            constants = [(i, torch_stored.contents(x) if torch.is_tensor(x) else x) for i, x in self.fixed.items()]
        layouts = [(buffer.shape, buffer.strides, buffer.dtype) for buffer in (*self.unit.inputs, *self.results)]
        self.digest = cache.digest(repr((self.unit.op, self.host.name, _graph(self.unit), constants, layouts)))

    @functools.cached_property
    def plan(self) -> Plan:
        return self.planner(replace(self.unit, host=self.host))

    def _copy(self, tensor: Any, buffer: Buffer) -> Any:
        copy = eager.empty(buffer, self.host.library.place)
        once = tuple(slice(None if stride else 1) for stride in buffer.strides or ())
        copy[once] = tensor[once].detach()
        return copy

    def _as_planned(self, tensor: Any, buffer: Buffer) -> Any:
        """The compiler may have chosen other strides than it traced with."""
        found = self.host.describe(self.unit.op, tensor)
        if (found.shape, found.dtype) != (buffer.shape, buffer.dtype):
            raise ValueError(
                f"{self.unit.op}: it was compiled for {buffer.dtype}{buffer.shape}, but got {found.dtype}{found.shape}"
            )
        triples = zip(buffer.shape, found.strides or (), buffer.strides or (), strict=True)
        if not buffer.nbytes or all(n == 1 or a == b for n, a, b in triples):
            return tensor
        return self._copy(tensor, buffer)

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        with self._scoped():
            return self._results(tensors)

    def _results(self, tensors: Sequence[Any]) -> list[Any]:
        given = iter(tensors)
        operands = [
            self.fixed[b.position] if b.position in self.fixed else self._as_planned(next(given), b)
            for b in self.unit.inputs
        ]
        return [*map(self._as_planned, self.plan((), None, False, *operands), self.results)]

    def empty_results(self, tensors: Sequence[Any]) -> list[Any]:
        with self._scoped():
            return [eager.empty(buffer, self.host.library.place) for buffer in self.results]


def _require_repeatable(op: str, is_repeatable: bool) -> None:
    if not is_repeatable:
        refuse(f"Drawing random numbers in {op} inside torch.compile", "draw them outside and pass them as arguments")


class _FakeTensors(eager.TorchTensors):
    has_values = keeps_residuals = False
    exchange = function_exchange = None  # a plan for these must never be found for a call outside the compiler

    def owns(self, thing: Any) -> bool:
        return isinstance(thing, torch.Tensor) and thing.device == self.place

    def adopt(self, op: str, thing: Any) -> Any:
        """A real tensor, such as one that the op's function has made, becomes a constant."""
        _require_repeatable(op, not context.is_tracing() or context.current().is_repeatable)
        if not self.owns(thing) or is_fake(thing):
            return super().adopt(op, thing)
        if thing.requires_grad:
            refuse(f"A parameter that {op} closes over inside torch.compile", "pass it as an argument")
        with _disable_current_modes():
            return super().adopt(op, thing)

    def adopt_out(self, op: str, out: Any) -> Any:
        raise TypeError(f"{op}: out= is not supported inside torch.compile; use out.copy_(result), which it fuses")

    def describe(self, op: str, array: Any) -> Buffer:
        scope = active.get()
        if not isinstance(scope, torch_sizes.TorchScope):
            return super().describe(op, array)
        (shape, strides), dtype = scope.layout(array), dtypes.parse(op, array.dtype)
        return Buffer(shape, dtype, tuple([stride * dtype.itemsize for stride in strides]), "input")

    def opening(self, leaves: Sequence[Any], forward: Scope | None) -> Opening | None:
        numbers = [*leaves, *[n for x in leaves if torch.is_tensor(x) for n in (*x.shape, *x.stride())]]
        is_saved = torch.compiler.is_exporting()
        if not (forward or is_saved or any(map(torch_sizes.is_dynamic, numbers))):
            return None
        scope = forward if isinstance(forward, torch_sizes.TorchScope) else torch_sizes.TorchScope()
        plan = functools.partial(_stored_plan, scope, is_saved)
        return Opening(scope, is_saved, plan, functools.partial(torch_stored.spelled, is_saved), torch_stored.are_equal)

    def address(self, array: Any) -> Place:
        return array.untyped_storage()._cdata, int(array.storage_offset()) * array.element_size()

    def from_numpy(self, array: Any) -> Any:
        with _disable_current_modes():
            return super().from_numpy(array)


def _recording(unit: CompilationUnit, record: Callable[..., Any]) -> Plan:
    """`record` takes the inputs, adds a call to PyTorch's graph, and gives its results."""
    steps = steps_for(unit)
    steps.call(record, *steps.inputs)
    result = result_of(unit, steps, steps.unpack(len(unit.graph.outputs)))
    return StepPlan(steps, result, ["backend: one library op in torch.compile's graph"])


def _stored_plan(scope: torch_sizes.TorchScope, is_saved: bool, unit: CompilationUnit, cases: Sequence[Any]) -> Plan:
    _require_repeatable(unit.op, unit.graph.is_repeatable)
    return _recording(unit, functools.partial(torch_stored.record, scope, unit, cases, is_saved))


def _needs_values(node: Node) -> bool:
    if isinstance(node, External):
        return isinstance(node.function, RegisteredKernel)
    return isinstance(node, Compound) and not node.is_in_kernel


class _Compiler(Device[CompilationUnit]):
    """A call adds to PyTorch's graph. The host `real` runs the plan when the compiled function is called."""

    def __init__(self, real: Host) -> None:
        self._real, self.backend = real, real.device.backend

    @property
    def has_recurrences(self) -> bool:
        return self._real.device.has_recurrences

    def plan(self, unit: CompilationUnit) -> Plan:
        _require_repeatable(unit.op, unit.graph.is_repeatable)
        return _Template(unit, self._real, self._real.plan).plan()

    def plan_stages(self, unit: CompilationUnit, planner: Planner) -> Plan:
        """Matrix products become the compiler's own. Registered kernels and loops need values, and stay inside."""
        _require_repeatable(unit.op, unit.graph.is_repeatable)
        if any(map(_needs_values, _nodes(unit))):
            planner = functools.partial(self._real.device.plan_stages, planner=planner)
            return _Template(unit, self._real, planner, has_stages=True).plan()
        steps, outputs = steps_for(unit), unit.graph.outputs
        staged = planner(replace(unit, form=Apply(None, outputs), captured=()))
        result = result_of(unit, steps, steps.run_plan(staged, steps.inputs, len(outputs)))
        # Ops take the types that they are given, in their matrix products too.
        return StepPlan(steps, result, context=torch._C._DisableAutocast)


class _Template:
    """An operation without its constants.

    `planner` plans the work on real tensors. With `has_stages`, its results are packed by rows.
    """

    def __init__(self, unit: CompilationUnit, real: Host, planner: Planner, has_stages: bool = False) -> None:
        self._unit, self.real, self.planner = unit, real, planner
        # What the graph does not read is left out, or torch.compile would save it for the backward pass.
        self._unread = set(range(len(unit.inputs))) - {
            node.position for node in _nodes(unit) if isinstance(node, Input)
        }
        inputs = [Buffer((), FLOAT64, (), "input", i) if i in self._unread else b for i, b in enumerate(unit.inputs)]
        outputs, numbers = unit.graph.outputs, unit.numbers | self._unread
        self.whole = replace(unit, form=Apply(None, outputs), inputs=inputs, numbers=numbers, captured=())
        if any(isinstance(output.node, Compact) for output in outputs):
            raise TypeError(f"{unit.op}: the result's shape depends on the data; call it outside torch.compile")
        packed = (row_major(Buffer(output.node.shape, output.node.dtype)) for output in outputs)
        self.results = list(packed if has_stages else self.whole.lowered.arrays.values())

    def _record(self, *inputs: Any) -> Any:
        given = [None if i in self._unread else x for i, x in enumerate(inputs)]
        operation = _Operation(self, {i: x for i, x in enumerate(given) if not is_fake(x)})
        torch_operators.steps.setdefault(operation.digest, operation)
        return torch_operators.step([*filter(is_fake, given)], self._unit.op, operation.digest)

    def plan(self) -> Plan:
        return _recording(self._unit, self._record)


@functools.cache
def host_at(place: torch.device) -> ForeignHost:
    return ForeignHost(_FakeTensors(place), _Compiler(eager.host_at(place)))


def _with_sizes(function: Callable[..., Any], arguments: tuple[Sequence[Any], dict[str, Any]]) -> Any:
    """Dynamic sizes stay so, unless the function turns out to need real integers."""
    sizes = [leaf for leaf in trees.flatten(arguments)[0] if type(leaf) is torch.SymInt]
    if sizes:
        args, attributes = trees.mapped(lambda x: x if type(x) is torch.SymInt else torch_sizes.concrete(x), arguments)
        with contextlib.suppress(Exception):
            return function(*args, **attributes)
    args, attributes = trees.mapped(torch_sizes.concrete, arguments)
    return function(*args, **attributes)


def _carried(result: Any) -> Any:
    """A graph carries only tensors and sequences of them. The length of an empty one says which form they take."""
    leaves, structure = trees.flatten(result)
    if structure is None and isinstance(result, torch.Tensor):
        return result
    others = [... if torch.is_tensor(leaf) else leaf for leaf in leaves]
    digest = int(cache.digest(spelled((structure, others)))[:_FORM_DIGITS], 16)
    vars(_forms).setdefault(f"at_{digest}", (structure, others))
    return torch.empty(digest, 0), *filter(torch.is_tensor, leaves)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _skip_frames() -> None:
    """After a break, Dynamo would otherwise compile each function that is called, and those that it calls."""
    skip = eval_frame._FrameAction.SKIP
    for code in dynamo.uncompiled:
        eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))


def is_module(thing: Any) -> bool:
    return isinstance(thing, torch.nn.Module)


def break_graph() -> None:
    _skip_frames()
    torch._dynamo.graph_break(msg="make ops and their derivatives outside the compiled function, and call them inside")


def call(key: str, *args: Any, **attributes: Any) -> Any:
    carried = _call(key, *args, **attributes)
    if isinstance(carried, torch.Tensor):
        return carried
    (structure, leaves), tensors = getattr(_forms, f"at_{len(carried[0])}"), iter(carried[1:])
    return trees.unflatten(structure, [next(tensors) if leaf is ... else leaf for leaf in leaves])


def _guard(name: str, is_unchanged: Callable[[], bool]) -> None:
    """Make Dynamo compile the caller again once something that the op reads has changed."""

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: is_unchanged(), [f"{name} reads the same values"], None)

    install_guard(GlobalStateSource().make_guard(add))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(key: str, *args: Any, **attributes: Any) -> Any:
    """torch.compile runs this while it traces, and sees nothing of what the op reads besides its arguments."""
    function = dynamo.functions[key]
    entry: Any = getattr(getattr(function, "opwright", None), "entry", None)
    captures = entry.refresh() if entry and TracingContext.try_get() else None
    is_watched = captures and captures.watch_contents(captures.arrays)
    result = _with_sizes(function, (args, attributes))
    if captures:
        if captures.tensors or not (captures.is_fixed and is_watched and captures.is_unchanged()):
            raise TypeError(
                f"{function.__name__}: torch.compile cannot follow the mutable objects, random numbers or other state "
                "that it uses; pass those values as arguments"
            )
        rules = entry.rules
        _guard(function.__name__, lambda: entry.rules is rules and captures.is_unchanged())
    return _carried(result)
