"""A tensor that has no memory, and stands for a node.

PyTorch's autograd records none of its ops, since our own differentiation does that work. One that a gradient would pass
through is a leaf with `requires_grad`, which is enough for PyTorch to record a `torch.autograd.Function` on it.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from opwright.dtypes import WITH_COMPLEX
from opwright.frontend.values import Dispatching, is_written_with_a_dot, op_as_method
from opwright.graph import context
from opwright.graph.node import Node
from opwright.graph.traced import Variable

TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in WITH_COMPLEX}

# Inside this, a traced tensor's attributes are read as any tensor's are.
plainly = torch._C.DisableTorchFunctionSubclass


class TracedTensor(Dispatching, torch.Tensor):  # type: ignore[misc]
    serial: int  # its position among the tensors of its trace
    is_unrecorded: bool  # whether it was made while gradients were off, as a Function's results are
    seen_history: Any  # the `grad_fn` that its node has taken into account

    @staticmethod
    def of(variable: Variable, strides: Sequence[int], device: Any) -> TracedTensor:
        node = variable.latest
        tensor: TracedTensor = torch.Tensor._make_wrapper_subclass(
            TracedTensor, node.shape, strides, dtype=TORCH_TYPES[node.dtype], device=device
        )
        tensor.variable, tensor.seen_history = variable, None
        return tensor

    @property
    def node(self) -> Node:
        with plainly():
            if self.grad_fn is not self.seen_history:
                _module("functions").adopt_history(self)
        return self.variable.read()

    def write(self, op: str, value: Node, accumulate: bool = False) -> None:
        with _module("dialect").current().writing(self):
            self.variable.write(op, value, accumulate)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        context.current()  # refuses a tensor that has outlived its trace
        return _module("aten").call(operator, args, options or {})

    def __repr__(self) -> str:
        return f"Traced(shape={self.variable.latest.shape}, dtype={self.variable.latest.dtype})"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.detach().clone()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not is_written_with_a_dot():
            raise AttributeError(name)
        return op_as_method(self, name)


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
