"""A tensor that has no memory, and stands for a node.

PyTorch's autograd records none of its ops, since our own differentiation does that work. One that a gradient would pass
through is a leaf with `requires_grad`, which is enough for PyTorch to record a `torch.autograd.Function` on it.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from opwright.dispatch.entry import is_immutable
from opwright.dtypes import WITH_COMPLEX
from opwright.frontend.numbers import TracedNumber
from opwright.frontend.rolling.rows import iterate
from opwright.frontend.torch.sizes import for_pytorch
from opwright.frontend.values import Dispatching, is_written_with_a_dot, op_as_method, operator_at_caller
from opwright.ir import context, numbers
from opwright.ir.differentiate import original
from opwright.ir.graph import written_to
from opwright.ir.kinds import Input
from opwright.ir.node import OPS, Node
from opwright.ir.refusals import is_users, refuse
from opwright.ir.traced import Variable
from opwright.symbolic.size import active

TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in WITH_COMPLEX}

# Inside this, a traced tensor's attributes are read as any tensor's are.
plainly = torch._C.DisableTorchFunctionSubclass
without_autograd = torch._C._AutoDispatchBelowADInplaceOrView


class TracedTensor(Dispatching, torch.Tensor):  # type: ignore[misc]
    serial: int  # its position among the tensors of its trace
    is_unrecorded: bool  # whether it was made while gradients were off, as a Function's results are
    seen_history: Any  # the `grad_fn` that its node has taken into account

    @staticmethod
    def of(variable: Variable, strides: Sequence[int], device: Any) -> TracedTensor:
        node = variable.latest
        shape, strides = for_pytorch((node.shape, strides)) if active.get() else (node.shape, strides)
        tensor: TracedTensor = torch.Tensor._make_wrapper_subclass(
            TracedTensor, shape, strides, dtype=TORCH_TYPES[node.dtype], device=device
        )
        tensor.variable, tensor.seen_history = variable, None
        return tensor

    def with_memory(self, variable: Variable) -> TracedTensor:
        """A tensor with the same strides and other memory. No operator has made it, so the gradient mode is ignored."""
        dialect = _module("dialect").current()
        with plainly(), dialect.recording(True):
            tensor: TracedTensor = dialect.tensor(variable, self.stride())
        dialect.flagged(tensor)
        return tensor

    def traits(self) -> Hashable:
        """Equal for tensors that code cannot tell apart."""
        with plainly():
            return self.shape, self.dtype, self.stride(), self.requires_grad

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d tensor")
        return iterate(self, sys._getframe(1))

    def adopt_history(self) -> None:
        with plainly():
            if self.grad_fn is not self.seen_history:
                _module("functions").adopt_history(self)

    @property
    def node(self) -> Node:
        self.adopt_history()
        return self.variable.read()

    def write(self, op: str, value: Node, accumulate: bool = False) -> None:
        _module("dialect").current().write(self, written_to(op, value, self.node, accumulate))

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        context.current()  # refuses a tensor that has outlived its trace
        return _module("aten").call(operator, args, options or {})

    def __repr__(self) -> str:
        return f"Traced(shape={self.variable.latest.shape}, dtype={self.variable.latest.dtype})"

    def __format__(self, specification: str) -> str:
        """Text without the values will do for a look at a trace, unless a real tensor could have been shown."""
        if specification or (context.is_tracing() and context.current().stand_ins):
            refuse("Formatting a tensor's values", "return the tensor, and format it outside")
        return repr(self)

    def __str__(self) -> str:
        return format(self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """One of NumPy's scalars leaves an operator to a tensor on its right, which takes it as a Python number."""
        name, first = operator_at_caller(ufunc, method, options), inputs[0]
        if name and issubclass(type(first), np.generic | np.ndarray) and not first.ndim:
            return numbers.OPERATORS[name](first.item(), self)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.detach().clone()

    def __getattr__(self, name: str) -> Any:
        is_dotted = is_written_with_a_dot()
        is_asked = name == "_is_param" or (is_users(sys._getframe(1)) and not (is_dotted and name in OPS))
        if is_asked and self.variable.is_argument and isinstance(source := original(self.variable.latest), Input):
            found = context.current().read(functools.partial(_attribute, source.position, name))
            if found is None:
                refuse(f"The attribute {name!r} of a tensor", "pass its value as another argument")
            if found:
                return found[0]
        if name.startswith("_") or not is_dotted:
            raise AttributeError(name)
        return op_as_method(self, name)


def _taking_sizes(name: str) -> Any:
    """PyTorch's parser would pin a symbolic size just to see whether it is an integer, unless it is one of its own."""
    method = getattr(torch.Tensor, name)
    return functools.wraps(method)(lambda self, *args, **options: method(self, *for_pytorch(args), **options))


for _name in [
    "view",
    "reshape",
    "expand",
    "broadcast_to",
    "repeat",
    "tile",
    "unflatten",
    "new_zeros",
    "new_ones",
    "new_full",
]:
    setattr(TracedTensor, _name, _taking_sizes(_name))


def taking_numbers(function: Any) -> Any:
    """PyTorch's parser would also read a run-time integer just to see whether it is one, so this goes round it."""

    def call(*args: Any, **options: Any) -> Any:
        if any(type(each) is TracedNumber for each in (*args, *options.values())):
            first = args[0] if args and isinstance(args[0], TracedTensor) else TracedTensor
            return first.__torch_function__(function, (), args, options)
        return function(*for_pytorch(args), **options)

    return functools.wraps(function)(call)


for _name in ("select", "narrow"):
    setattr(TracedTensor, _name, taking_numbers(getattr(torch.Tensor, _name)))


def _attribute(position: int, name: str, operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """One that an argument has been given, alone in a tuple. It is None if the value could change unnoticed."""
    real = operands[position] if 0 <= position < len(operands) else None
    if name == "_is_param":  # by which `isinstance` knows a parameter of another class
        return (isinstance(real, torch.nn.Parameter),)
    found = [getattr(real, name)] if torch.is_tensor(real) and hasattr(real, name) else []
    return tuple(found) if all(map(is_immutable, found)) else None


def _module(name: str) -> Any:
    """PyTorch's hooks lead from this class to the modules that are built on it."""
    return importlib.import_module(f"opwright.frontend.torch.{name}")


def leaves(things: Iterable[Any]) -> Iterator[Any]:
    """The arguments or the results of an operator, with those that are lists opened."""
    for thing in things:
        if type(thing) in (list, tuple):
            yield from leaves(thing)
        else:
            yield thing
