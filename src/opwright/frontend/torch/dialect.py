"""The state of PyTorch code while it is traced: its tensors, their gradient flags, and what it does to real tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import Module
from torch.utils import _python_dispatch as modes

from opwright.dispatch.call import input_buffers
from opwright.dtypes import FLOAT64, INT64
from opwright.frontend import rebinding
from opwright.frontend.dialect import Dialect
from opwright.frontend.numbers import TracedNumber
from opwright.frontend.torch.closures import StandingIn
from opwright.frontend.torch.made import MadeTensors
from opwright.frontend.torch.sizes import from_torch
from opwright.frontend.torch.tensor import TracedTensor, plainly
from opwright.ir import context, differentiate, numbers
from opwright.ir.aliasing import Access
from opwright.ir.differentiate import gradient_sources, original, stop_gradient
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Constant, Input
from opwright.ir.kinds.derived import for_tangents, unrecorded
from opwright.ir.node import Node, walk
from opwright.ir.refusals import refuse
from opwright.ir.traced import Variable

# For a call of one of PyTorch's functions on another library's traced arrays
visiting: ContextVar[TorchDialect | None] = ContextVar("visiting", default=None)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def current() -> TorchDialect:
    dialect: TorchDialect = visiting.get() or context.current().box
    return dialect


def packed_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> list[int]:
    """`order` has the axes from the outermost to the innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * (shape[axis] or 1)
    return strides


def order_of(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def as_python_number(scalar: Node) -> Node:
    """PyTorch takes one of NumPy's scalars as it would take a Python number."""

    def formula(operands: Any) -> Any:
        refuse("Using the value of a NumPy scalar", "convert it with float() or int() outside the function")

    is_float = scalar.dtype.is_float
    return numbers.as_number(cast(+scalar, FLOAT64 if is_float else INT64), 0.0 if is_float else 0, formula)


def _lent(node: Node) -> Variable:
    variable = Variable(node, None, is_argument=True)
    variable.is_lent = True
    return variable


class Detached(Access):
    """The step to a detached view. A write through it changes the base's values, but only its own derivative."""

    @staticmethod
    def of(start: Node) -> Detached:
        """`start` has the derivative that the view begins with."""
        history = Variable(start)

        def read(base: Node) -> Node:
            return unrecorded(base, history.latest) if gradient_sources(history.latest) else stop_gradient(base)

        def write(base: Node, new: Node) -> Node:
            if current().records and new.dtype.is_inexact:
                history.replace(new)
            return new

        return Detached(read, write)


def detachments(view: Variable) -> list[Detached]:
    return [step for step in view.steps if type(step) is Detached]


class TorchDialect(Dialect):
    def __init__(self) -> None:
        super().__init__()
        real = [x for x in self.trace.operands if isinstance(x, torch.Tensor)]
        self.device = real[0].device if real else torch.device("cpu")
        self.functorch_level = torch._C._functorch.maybe_current_level()
        self.mode: Any = None  # the dispatch mode, while a user's function runs
        self.calls: list[Any] = []  # PyTorch's functions and operators that are running, outermost first
        self.tensors: list[TracedTensor] = []
        self.real_tensors: list[Any] = []  # those that may turn out to be a Function's inputs or results
        self.unwrapped: Any = None  # a new fill, which PyTorch's binding detaches only to give it autograd's fields
        self.may_record = torch.is_grad_enabled()
        self._had_tangents = torch._C._is_fwd_grad_enabled()
        self.differentiates = False
        self.grad_mode: bool | None = None  # the user's, during a call that runs without autograd
        self.chooses_layout = False  # whether the code has asked for a memory format
        # Whether this is part of a graph from torch.compile. All its tensors are traced, and what we lack is left out.
        self.is_compiled = False
        self.made = MadeTensors(self, self.trace.capture)
        self.real_writes = 0  # how many operators have written to real tensors
        self._guesses_strides = False  # as it must for the results of our own ops
        self._strides: dict[Node, Sequence[int]] = {}
        self._active: dict[Node, bool] = {}
        self._checked = 0  # how many tensors have been looked at for a Function's history
        self._unflagged: dict[Variable, list[int]] = {}  # for each root, its tensors that may yet need a gradient
        self._stand_ins = {key: _lent(node) for key, node in self.trace.stand_ins.items()}
        self._standing_in: dict[int, TracedTensor] = {}

    @property
    def records(self) -> bool:
        """Whether PyTorch would record an op that ran now."""
        return bool(torch.is_grad_enabled() if self.grad_mode is None else self.grad_mode)

    @property
    def _passes_tangents(self) -> bool:
        """Turning gradients off does not stop forward mode, but entering a Function's forward method does."""
        return bool(forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled() >= self._had_tangents)

    @contextlib.contextmanager
    def recording(self, records: bool) -> Iterator[None]:
        outer, self.grad_mode = self.grad_mode, records
        try:
            yield
        finally:
            self.grad_mode = outer

    def is_active(self, node: Node) -> bool:
        """Whether a gradient would pass through it."""
        known, variables = self._active, self.trace.variables
        if not variables and not self.differentiates:
            return False
        for each in walk([node], lambda n: () if n in known else differentiate.gradient_sources(n)):
            if each not in known:
                known[each] = each in variables or any(map(known.get, differentiate.gradient_sources(each)))
                # A derivative rule runs in a later trace than its forward pass, and may be differentiated in turn.
                known[each] |= isinstance(each, Input) and each.dtype.is_inexact and self._is_resumed(each)
        return known[node]

    def _is_resumed(self, node: Input) -> bool:
        position, operands = node.position, self.trace.operands
        return 0 <= position < len(operands) and getattr(operands[position], "requires_grad", False)

    def array(self, variable: Variable, scalar_type: type | None) -> Any:
        node = variable.latest
        if scalar_type and (node.dtype.is_float or node.dtype.is_integer):
            return TracedNumber(Variable(as_python_number(node)))
        if variable.is_argument and self.differentiates and isinstance(node, Constant):
            self._active[node] = node.dtype.is_inexact  # a rule is transposed by differentiating it at zeros
        source = original(node)
        strides: Sequence[int] | None = None
        if isinstance(source, Input) and torch.is_tensor(self.trace.operands[source.position]):
            buffer = input_buffers.get()[source.position]
            if buffer.shape == node.shape:
                strides = [stride // buffer.dtype.itemsize for stride in buffer.strides or ()]
        strides = strides or self._strides.get(source)
        self._guesses_strides |= strides is None and node.ndim > 1
        return self.flagged(self.tensor(variable, strides or packed_strides(node.shape)))

    def stand_in(self, thing: Any) -> Any:
        """The traced tensor for a real one that the op closes over and has as an operand. Anything else is itself."""
        if id(thing) in self._stand_ins and id(thing) not in self._standing_in:
            self._standing_in[id(thing)] = self.array(self._stand_ins[id(thing)], None)
        return self._standing_in.get(id(thing), thing)

    def captured(self, tensor: Any) -> Any:
        """A traced tensor that reads a real one."""
        return self.array(Variable(self.trace.capture(tensor), None, is_argument=True), None)

    @contextlib.contextmanager
    def differentiating_through(self, arrays: Sequence[Any]) -> Iterator[None]:
        tracked = [x for x in arrays if type(x) in (torch.Tensor, torch.nn.Parameter) and x.requires_grad]
        nodes = {id(x): self.made.capture(x) for x in tracked if self.records and id(x) not in self._stand_ins}
        self.trace.stand_ins.update(nodes)
        self._stand_ins.update({key: Variable(node, None, is_argument=True) for key, node in nodes.items()})
        try:
            # Our own code watches their versions.
            with StandingIn(nodes, self.stand_in, torch.Tensor._version.__get__) if nodes else contextlib.nullcontext():
                yield
        finally:
            for key in nodes:
                del self.trace.stand_ins[key], self._stand_ins[key]
                self._standing_in.pop(key, None)

    def traced(self, tensor: Any) -> bool:
        """Turn a real tensor that the code has made into a traced one, if that is possible."""
        return self.made.take_over(tensor)

    def _capture(self, thing: Any) -> Node:
        return self.stand_in(thing).node if id(thing) in self._stand_ins else self.made.capture(thing)

    def memory_order(self, result: Node) -> tuple[int, ...] | None:
        """That of eager mode, on which a later `.view` relies."""
        strides = self._strides.get(original(result))
        if not strides or not all(strides) or (self._guesses_strides and not self.chooses_layout):
            return None
        return tuple(order_of(strides))

    def tensor(self, variable: Variable, strides: Sequence[int], is_detached: bool = False) -> TracedTensor:
        """Unless it is an argument, it is the result of an op that has just run."""
        strides = list(map(from_torch, strides))
        is_unrecorded = is_detached or not (variable.is_argument or self.records)
        if is_unrecorded and variable.latest.dtype.is_inexact:
            is_stopped = is_detached or not self._passes_tangents
            variable.latest = (stop_gradient if is_stopped else for_tangents)(variable.latest)
        tensor = TracedTensor.of(variable, strides, self.device)
        tensor.serial, tensor.is_unrecorded = len(self.tensors), is_unrecorded
        self.tensors.append(tensor)
        if self.may_record and variable.latest.dtype.is_inexact:
            self._unflagged.setdefault(variable.root, []).append(tensor.serial)
        self._strides.setdefault(original(variable.latest), strides)
        return tensor

    def flagged(self, tensor: Any) -> Any:
        """A value on its way to the user's code, with `requires_grad` set if a gradient would pass through it."""
        if type(tensor) is not TracedTensor or not self.is_active(tensor.variable.read()):
            return tensor
        if not self.may_record and self.records and not tensor.variable.is_argument:
            refuse("Turning gradients on inside an op that was called with them off", "turn them on around the call")
        with plainly():
            if not tensor.requires_grad and not tensor.is_inference():
                tensor.requires_grad = True
        return tensor

    def write(self, tensor: TracedTensor, value: Node) -> None:
        """While gradients are off, or through a detached view, it leaves the gradient's path as it was."""
        self.made.take_over(tensor)
        self._adopt_histories()
        variable, root = tensor.variable, tensor.variable.root
        before = root.read()
        variable.assign(+value)  # as a node of its own, it has the memory order of this tensor alone
        is_recorded = self.records and not detachments(variable)
        if not is_recorded and before.dtype.is_inexact and root.latest is not before:
            is_stopped = detachments(variable) or not self._passes_tangents
            root.latest = (unrecorded if is_stopped else for_tangents)(root.latest, before)
        if strides := self._strides.get(original(before)):
            self._strides.setdefault(original(root.latest), strides)
        if self.records and self.is_active(value):  # the other views of this memory may now need a gradient too
            with plainly():
                serials = [n for n in self._unflagged.pop(root, ()) if not self.tensors[n].requires_grad]
                self._unflagged[root] = [n for n in serials if not self.flagged(self.tensors[n]).requires_grad]

    def _adopt_histories(self) -> None:
        """A Function must be tied to the values that it took before they change."""
        if self.may_record and (self.records or torch._C._is_fwd_grad_enabled()):  # both are off in its forward method
            for tensor in self.tensors[self._checked :]:
                if tensor.is_unrecorded:
                    tensor.adopt_history()
            self._checked = len(self.tensors)

    @contextlib.contextmanager
    def running(self, differentiates: bool) -> Iterator[None]:
        from opwright.frontend.torch import dispatch, functions, watcher  # noqa: F401  # it lets PyTorch take sizes

        with contextlib.ExitStack() as stack:
            if self.mode is None:
                if modes._get_current_dispatch_mode() or torch._ops._len_torch_dispatch_stack_pre_dispatch():
                    stack.enter_context(modes._disable_current_modes())  # such as those of torch.compile
                self._set(stack, mode=watcher.Watcher(self))
                stack.enter_context(self.watching())
                stack.callback(setattr, self.trace, "capture", self.trace.capture)
                self.trace.capture = self._capture
                if self._stand_ins:
                    stack.enter_context(StandingIn(self._stand_ins.keys(), self.stand_in))
                if torch._C._is_any_autocast_enabled():
                    self.trace.read(_autocast_types)
                # Autocast would keep its copy of a traced tensor after the tensor has changed or the trace has ended.
                stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
                torch.set_autocast_cache_enabled(False)
            if differentiates:
                if torch.is_inference_mode_enabled():
                    stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
                self._set(stack, may_record=True, differentiates=True)
            with functions.checked(self):
                yield

    def _set(self, stack: contextlib.ExitStack, **values: Any) -> None:
        stack.callback(vars(self).update, {name: getattr(self, name) for name in values})
        vars(self).update(values)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Entering a mode in the public way would also set flags that other threads share."""
        if self.mode is None or modes._get_current_dispatch_mode() is self.mode:
            yield
            return
        modes._push_mode(self.mode)
        try:
            yield
        finally:
            modes._pop_mode()


def _autocast_types(operands: Sequence[Any]) -> tuple[Any, ...]:
    devices = dict.fromkeys([x.device.type for x in operands if isinstance(x, torch.Tensor)])
    return tuple([torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in devices])


def _forward(thing: Any) -> Any:
    """All that calling a module does, unless it has hooks or has been compiled."""
    kind, everywhere = type(thing), vars(torch.nn.modules.module)
    if not issubclass(kind, Module) or (kind.__call__, kind._call_impl) != (Module.__call__, Module._call_impl):
        return None
    has_hooks = any(getattr(thing, name, True) or everywhere[f"_global{name}"] for name in _HOOKS)
    return None if has_hooks or thing._compiled_call_impl else thing.forward


rebinding.CALLEES.append(_forward)
DIALECT = TorchDialect
