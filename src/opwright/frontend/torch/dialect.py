"""The state of PyTorch code while it is traced: its tensors, their gradient flags, and what it does to real tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils import _python_dispatch as modes

from opwright.dispatch.call import input_buffers
from opwright.dtypes import FLOAT64, INT64
from opwright.frontend.dialect import Dialect
from opwright.frontend.numbers import TracedNumber
from opwright.frontend.torch.closures import StandingIn
from opwright.frontend.torch.sizes import from_torch, strides_of
from opwright.frontend.torch.tensor import TracedTensor, plainly
from opwright.ir import context, differentiate, numbers
from opwright.ir.differentiate import original, stop_gradient
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Constant, Derived, Input
from opwright.ir.kinds.derived import Rule
from opwright.ir.node import Node, walk
from opwright.ir.refusals import refuse
from opwright.ir.traced import Variable

# For a call of one of PyTorch's functions on another library's traced arrays
visiting: ContextVar[TorchDialect | None] = ContextVar("visiting", default=None)

_UNCHANGED = Rule(lambda node, tangents: tangents[0], lambda node, cotangent: [cotangent], only_moves=True)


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
        self.differentiates = False
        self.grad_mode: bool | None = None  # the user's, during a call that runs without autograd
        self.chooses_layout = False  # whether the code has asked for a memory format
        self.new_memory: set[int] = set()  # the storages of the real tensors that the code has made
        self._guesses_strides = False  # as it must for the results of our own ops
        self._strides: dict[Node, Sequence[int]] = {}
        self._active: dict[Node, bool] = {}
        self._checked = 0  # how many tensors have been looked at for a Function's history

    @property
    def records(self) -> bool:
        """Whether PyTorch would record an op that ran now."""
        return bool(torch.is_grad_enabled() if self.grad_mode is None else self.grad_mode)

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
            variable.latest = stop_gradient(variable.latest)
        tensor = TracedTensor.of(variable, strides, self.device)
        tensor.serial, tensor.is_unrecorded = len(self.tensors), is_unrecorded
        self.tensors.append(tensor)
        self._strides.setdefault(original(variable.latest), strides)
        return tensor

    def flagged(self, tensor: Any) -> Any:
        """A value on its way to the user's code, with `requires_grad` set if a gradient would pass through it."""
        if not isinstance(tensor, TracedTensor) or not self.is_active(tensor.variable.latest):
            return tensor
        if not (self.may_record or tensor.variable.is_argument):
            refuse("Turning gradients on inside an op that was called with them off", "turn them on around the call")
        with plainly():
            if not tensor.requires_grad and not tensor.is_inference():
                tensor.requires_grad = True
        return tensor

    @contextlib.contextmanager
    def writing(self, tensor: TracedTensor) -> Iterator[None]:
        """Around a write. While gradients are off, it changes the value and leaves the gradient's path as it was."""
        if self.records:  # a Function that took the tensor must be tied to the value that it had then
            for later in self.tensors[self._checked :]:
                if later.is_unrecorded and later.variable.is_current:
                    later.node  # noqa: B018
            self._checked = len(self.tensors)
        before = tensor.node
        yield
        if not self.records and before.dtype.is_inexact:
            tensor.variable.latest = Derived(tensor.variable.latest, [before], _UNCHANGED)
        with plainly():
            self._strides.setdefault(original(tensor.variable.latest), strides_of(tensor))
        self.flagged(tensor)

    @contextlib.contextmanager
    def running(self, differentiates: bool) -> Iterator[None]:
        from opwright.frontend.torch import dispatch, functions, watcher  # noqa: F401  # it lets PyTorch take sizes

        with contextlib.ExitStack() as stack:
            if self.mode is None:
                if modes._get_current_dispatch_mode() or torch._ops._len_torch_dispatch_stack_pre_dispatch():
                    stack.enter_context(modes._disable_current_modes())  # such as those of torch.compile
                self._set(stack, mode=watcher.Watcher(self))
                stack.enter_context(self.watching())
                if self.trace.stand_ins:
                    stack.enter_context(StandingIn(self.trace.stand_ins))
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


DIALECT = TorchDialect
