"""ATen's views. PyTorch works out each on a tensor without memory, and the strides that it gives say what is read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opwright.frontend.operands import operand
from opwright.frontend.torch.dialect import TorchDialect, packed_strides
from opwright.frontend.torch.results import on_meta
from opwright.frontend.torch.rules import Unsupported
from opwright.frontend.torch.tensor import TracedTensor, leaves
from opwright.ir import shapes
from opwright.ir.elementwise import from_parts
from opwright.ir.node import OPS, Node, Pick, Shape
from opwright.ir.traced import Variable

aten = torch.ops.aten


def _position(offset: int, shape: Shape) -> list[int]:
    """Of the element at an offset in an array that is packed by rows."""
    return [offset // stride % extent for stride, extent in zip(packed_strides(shape), shape, strict=True)]


def _picked(x: Node, view: Any) -> Node:
    """`view` is of a packed tensor, where a step along one of its axes shows which axes of x it moves along."""
    shape, start = tuple(view.shape), view.storage_offset()
    if not view.numel():
        return shapes.view(x, [Pick()] * x.ndim, shape)
    picks = [Pick(offset) for offset in _position(start, x.shape)]
    for axis, stride in enumerate(view.stride()):
        for moved, place in enumerate(_position(start + stride, x.shape) if shape[axis] > 1 else ()):
            if step := place - picks[moved].offset:
                if picks[moved].axis is not None:
                    raise Unsupported("whose windows slide along an axis")
                picks[moved] = Pick(picks[moved].offset, axis, step)
    return shapes.view(x, picks, shape)


def _reshaped(x: Node, view: Any) -> Node:
    if view.dtype.itemsize != x.dtype.itemsize or str(view.dtype) != f"torch.{x.dtype}":
        raise Unsupported("which reads a tensor's bits as another type")
    return shapes.reshape(x, tuple(view.shape))


def _as_complex(x: Node, view: Any) -> Node:
    return from_parts(*[OPS["subscript"](x, (..., part)) for part in range(2)])


_PICKING = (
    *(aten.t, aten.transpose, aten.permute, aten.expand, aten.select, aten.slice, aten.diagonal, aten.unfold),
    *(aten.squeeze, aten.unsqueeze, aten.split, aten.split_with_sizes, aten.unbind),
    *(aten.unsafe_split, aten.unsafe_split_with_sizes),
)
VIEWS: dict[Any, Callable[[Node, Any], Node]] = {
    **dict.fromkeys(_PICKING, _picked),
    **dict.fromkeys((aten.view, aten._unsafe_view, aten._reshape_alias, aten.alias, aten.detach), _reshaped),
    aten._conj: lambda x, view: OPS["conj"](x),
    aten._neg_view: lambda x, view: -x,
    aten.real: lambda x, view: OPS["real"](x),
    aten.imag: lambda x, view: OPS["imag"](x),
    aten.view_as_real: lambda x, view: OPS["stack"]([OPS["real"](x), OPS["imag"](x)], -1),
    aten.view_as_complex: _as_complex,
}


def view(dialect: TorchDialect, operator: Any, arguments: Mapping[str, Any]) -> Any:
    source, *others = arguments.values()
    x, rule, named = operand(source), VIEWS[operator.overloadpacket], dict(zip([*arguments][1:], others, strict=True))
    made = operator(on_meta(source), **named)
    models: Sequence[Any] = [*leaves([made])]
    if rule is _picked and list(source.stride()) != packed_strides(x.shape):
        models = [*leaves([operator(torch.empty(x.shape, device="meta"), **named)])]
    base = source.variable if isinstance(source, TracedTensor) else Variable(x, None, is_argument=True)
    # A composite operator uses this one on its own temporary, which nothing else sees.
    is_new, is_detached = operator.overloadpacket is aten._unsafe_view, operator.overloadpacket is aten.detach
    tensors = [
        dialect.tensor(Variable(rule(x, model), None if is_new else base), real.stride(), is_detached)
        for real, model in zip(leaves([made]), models, strict=True)
    ]
    return tensors[0] if isinstance(made, torch.Tensor) else tensors
