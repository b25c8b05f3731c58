"""What each node of Dynamo's graph is to us. The fake value that Dynamo has left on it tells most of that."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from opwright.frontend.purity import is_pure, is_pure_attribute
from opwright.frontend.torch.tensor import TORCH_TYPES, leaves

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBERS = (bool, int, float, *_SYMBOLIC)
_OF_SIZES = (torch.sym_int, torch.sym_float, torch.sym_not, torch.sym_ite, torch.sym_sum)
_DRAWING = (torch.rand, torch.randn, torch.randint, torch.randperm)
# These change a tensor's place in autograd, which no result of a piece could show.
_OF_AUTOGRAD = {"requires_grad_", "detach_", "register_hook", "retain_grad", "backward"}


class Role(enum.Enum):
    WORK = enum.auto()  # a piece traces it
    SCALAR = enum.auto()  # arithmetic on sizes and numbers, which is repeated wherever it is needed
    VIEW = enum.auto()  # repeated too, so that a view which leaves a piece shares the memory of its base
    EARLY = enum.auto()  # PyTorch runs it, before the present piece, on which it cannot depend
    EAGER = enum.auto()  # PyTorch runs it, between two pieces


def value_of(node: Node) -> Any:
    return node.meta.get("example_value")


def _parts(nodes: Iterable[Node]) -> list[Any]:
    values = [tuple(x) if isinstance(x, tuple) else x for x in map(value_of, nodes)]
    return [part for part in leaves(values) if part is not None]


def tensors_of(*nodes: Node) -> list[Any]:
    return list(filter(torch.is_tensor, _parts(nodes)))


def _is_ordinary(part: Any) -> bool:
    """Whether it can be an operand or a result of an op."""
    if not torch.is_tensor(part):
        return isinstance(part, _NUMBERS) and not _depends_on_data(part)
    is_dense = type(part) is torch._subclasses.FakeTensor and part.layout is torch.strided and not part.is_nested
    if not is_dense or part.dtype not in TORCH_TYPES.values() or part.device.type == "meta":
        return False
    return not torch._C._functorch.is_functorch_wrapped_tensor(part)


def _depends_on_data(number: Any) -> bool:
    return isinstance(number, torch.SymInt | torch.SymBool) and not number.node.has_hint()


def _is_known(node: Node) -> bool:
    """Whether all that it does is seen by a trace. Switching a mode is not, nor is an operator from elsewhere."""
    target = node.target
    if node.kwargs.get("requires_grad") or node.op not in ("call_function", "call_method"):
        return False
    if node.op == "call_method":
        return is_pure_attribute(target) and target not in _OF_AUTOGRAD
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).startswith("aten.") and bool(tensors_of(node))
    return target is getattr or target in _OF_SIZES or (is_pure(target) and not isinstance(target, type))


def _is_wrapped_number(node: Node) -> bool:
    """Dynamo passes a float that may change as a tensor, from which the graph takes it out again."""
    if (node.op, node.target) != ("call_method", "item") or node.args[0].op != "placeholder":
        return False
    return all((user.op, user.target) == ("call_method", "item") for user in node.args[0].users)


def _storage(tensor: Any) -> Any:
    return tensor.untyped_storage()._cdata


def is_item(node: Node) -> bool:
    """Whether it picks one of another node's several results."""
    return node.target is operator.getitem and isinstance(node.args[0], Node) and has_items(node.args[0])


def has_items(node: Node) -> bool:
    return isinstance(value_of(node), tuple | list)


def _is_view(node: Node) -> bool:
    """An operator that works in place gives the very tensor that it was given."""
    results, given = tensors_of(node), tensors_of(*node.all_input_nodes)
    if is_item(node):
        return True
    if not results or any(y is x for y in results for x in given):
        return False
    return {*map(_storage, results)} <= {*map(_storage, given)}


def changes_layout(node: Node) -> bool:
    """As `x.t_()` does. All the nodes that give x then have its final shape as their fake value."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "").partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.startswith("__") else None
    return any(torch.Tag.inplace_view in getattr(packet, each).tags for each in packet.overloads()) if packet else False


def role_of(node: Node) -> Role:
    inputs = node.all_input_nodes
    if node.op == "get_attr" or _is_wrapped_number(node):
        return Role.EARLY
    if node.target in _DRAWING and not tensors_of(*inputs):  # so these give eager mode's very numbers
        return Role.EARLY
    if not _is_known(node) or not all(map(_is_ordinary, _parts([node, *inputs]))):
        return Role.EAGER
    if any(value_of(each) is None for each in inputs) or len({x.device for x in tensors_of(node, *inputs)}) > 1:
        return Role.EAGER
    if not tensors_of(node, *inputs):
        return Role.EAGER if value_of(node) is None else Role.SCALAR
    return Role.VIEW if _is_view(node) else Role.WORK
