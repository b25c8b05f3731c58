"""ATen's views. PyTorch works out each on a tensor without memory, and the strides that it gives say what is read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opwright.frontend.operands import operand
from opwright.frontend.torch.dialect import Detached, TorchDialect, packed_strides
from opwright.frontend.torch.results import on_meta
from opwright.frontend.torch.rules import Unsupported
from opwright.frontend.torch.sizes import each_size, is_size, shape_of, strides_of
from opwright.frontend.torch.tensor import TracedTensor, leaves
from opwright.ir import shapes
from opwright.ir.affine import known_places
from opwright.ir.aliasing import Access
from opwright.ir.differentiate import stop_gradient
from opwright.ir.elementwise import from_parts
from opwright.ir.kinds import View
from opwright.ir.node import OPS, Node, Pick, Shape
from opwright.ir.traced import Variable
from opwright.ops import rearranging
from opwright.ops.windows import sliding
from opwright.symbolic.size import Size, example, is_symbolic, pinned, pinning_on_error, simplest

aten = torch.ops.aten


def _position(offset: int, shape: Shape) -> list[int]:
    """Of the element at an offset in an array that is packed by rows."""
    return [offset // stride % extent for stride, extent in zip(packed_strides(shape), shape, strict=True)]


def _picked(x: Node, view: Any) -> Node:
    """`view` is of a packed tensor, where a step along one of its axes shows which axes of x it moves along."""
    shape, start, whole = list(view.shape), view.storage_offset(), tuple(map(example, x.shape))
    if not view.numel():
        each_size(pinned, x.shape)
        return shapes.view(x, [Pick()] * x.ndim, tuple(shape))
    picks = [Pick(offset) for offset in _position(start, whole)]
    for axis, stride in enumerate(view.stride()):
        for moved, place in enumerate(_position(start + stride, whole) if shape[axis] > 1 else ()):
            if step := place - picks[moved].offset:
                picks[moved] = Pick(picks[moved].offset, axis, step)
    for pick, extent in zip(picks, x.shape, strict=True):
        if is_symbolic(extent) and pick.axis is not None:  # the operator does not cut this axis
            shape[pick.axis] = extent
    return shapes.view(x, picks, tuple(shape))


def _reshaped(x: Node, view: Any) -> Node:
    if view.dtype.itemsize != x.dtype.itemsize or str(view.dtype) != f"torch.{x.dtype}":
        raise Unsupported("which reads a tensor's bits as another type")
    return shapes.reshape(x, x.shape if view.shape == tuple(map(example, x.shape)) else tuple(view.shape))


def _as_complex(x: Node) -> Node:
    return from_parts(*[OPS["subscript"](x, (..., part)) for part in range(2)])


def _as_real(x: Node) -> Any:
    return OPS["stack"]([OPS["real"](x), OPS["imag"](x)], -1)


_OF_COMPLEX = {
    aten._conj: Access(OPS["conj"], lambda x, new: OPS["conj"](new)),
    aten._neg_view: Access(lambda x: -x, lambda x, new: -new),
    aten.real: Access(OPS["real"], lambda x, new: from_parts(new, OPS["imag"](x)) if x.dtype.is_complex else new),
    aten.imag: Access(OPS["imag"], lambda x, new: from_parts(OPS["real"](x), new)),
    aten.view_as_real: Access(_as_real, lambda x, new: _as_complex(new)),
    aten.view_as_complex: Access(_as_complex, lambda x, new: _as_real(new)),
}
_PICKING = (
    *(aten.t, aten.transpose, aten.permute, aten.expand, aten.select, aten.slice, aten.diagonal, aten.unfold),
    *(aten.squeeze, aten.unsqueeze, aten.split, aten.split_with_sizes, aten.unbind),
    *(aten.unsafe_split, aten.unsafe_split_with_sizes),
)
VIEWS: dict[Any, Callable[[Node, Any], Node]] = {
    **dict.fromkeys(_PICKING, _picked),
    **dict.fromkeys((aten.view, aten._unsafe_view, aten._reshape_alias, aten.alias, aten.detach), _reshaped),
    **{packet: lambda x, view, read=access.read: read(x) for packet, access in _OF_COMPLEX.items()},
}


def _expanded(x: Node, size: Sequence[int], implicit: bool) -> Node:
    own = [*[-1] * (len(size) - x.ndim), *x.shape]
    return shapes.broadcast_to(
        x, shapes.checked_shape("expand", [b if a == -1 else a for a, b in zip(size, own, strict=True)])
    )


def _along(x: Node, dim: int, key: Any) -> Node:
    return rearranging.subscript(x, (*[slice(None)] * (dim % x.ndim), key))


def _unfolded(x: Node, dim: int, size: int, step: int) -> Node:
    return sliding(x, [dim % x.ndim], [size], step) if x.ndim else shapes.broadcast_to(shapes.reshape(x, (1,)), (size,))


# The views whose results depend on how long an axis is. Any other view has to know the length of an axis that it cuts.
_OF_ANY_SIZE: dict[Any, Callable[..., Node]] = {
    aten.slice.Tensor: lambda x, dim, start, end, step: _along(x, dim, slice(start, end, step)),
    aten.select.int: _along,
    aten.expand.default: _expanded,
    aten.unfold.default: _unfolded,
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), rearranging.reshape),
    aten._reshape_alias.default: lambda x, size, stride: rearranging.reshape(x, size),
}
_KEEP_AXES_WHOLE = (aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze)


def _pin_what_is_cut(x: Node, operator: Any, named: Mapping[str, Any]) -> None:
    each_size(pinned, list(named.values()))
    cuts = VIEWS[operator.overloadpacket] is _picked and operator.overloadpacket not in _KEEP_AXES_WHOLE
    axes = [axis % x.ndim for name, axis in named.items() if name.startswith("dim") and cuts and x.ndim]
    for axis, extent in enumerate(x.shape):
        if axis in axes or extent <= 1:
            pinned(extent)


def _sized_strides(view: Node, examples: Sequence[int], x: Node, strides: Sequence[int]) -> list[int]:
    """The expressions for the strides that PyTorch has given a view of x in the present call."""
    known: dict[int, int] = {0: 0, 1: 1}

    def offer(*sizes: int) -> None:
        for size in sizes:
            known.setdefault(example(size), size) == size  # noqa: B015  # if two agree by chance, that is guarded

    for stride, extent in zip(strides, x.shape, strict=True):
        offer(stride, stride * extent)
    if isinstance(view, View) and view.source is x:
        for pick, stride in zip(view.picks, strides, strict=True):
            offer(pick.step * stride)
        for place, stride in zip(known_places(view) or (), strides, strict=False) if view.indices else ():
            offer(*[step * stride for step in place.axes.values()])
    found = list(examples)
    for axis in sorted(range(view.ndim), key=lambda axis: (examples[axis], -axis)):
        if examples[axis] not in known:
            each_size(pinned, [*strides, *x.shape])
        found[axis] = known.get(examples[axis], examples[axis])
        offer(found[axis] * view.shape[axis])
    return found


def base_of(dialect: TorchDialect, source: Any) -> Variable:
    """The memory that a view of a tensor shares. It cannot be written if it is a real tensor from outside."""
    source = dialect.made.viewed(source)
    node = operand(source)
    return source.variable if isinstance(source, TracedTensor) else Variable(node, None, is_argument=True)


def _variable(packet: Any, node: Node, base: Variable) -> Variable:
    if packet is aten._unsafe_view:  # a composite operator uses this one on its own temporary, which nothing else sees
        return Variable(node)
    if packet is aten.detach:
        return Variable(node, base, access=Detached.of(stop_gradient(node)))
    return Variable(node, base, access=_OF_COMPLEX.get(packet))


def view(dialect: TorchDialect, operator: Any, arguments: Mapping[str, Any]) -> Any:
    source, *others = arguments.values()
    base = base_of(dialect, source)
    x, rule, named = base.read(), VIEWS[operator.overloadpacket], dict(zip([*arguments][1:], others, strict=True))
    strides, examples = strides_of(source), {name: each_size(example, value) for name, value in named.items()}
    is_sized = Size in map(type, (*shape_of(source), *strides)) or any(map(is_size, leaves(others)))
    with pinning_on_error():
        made = operator(on_meta(source), **examples)
    results = [*leaves([made])]
    if operator is aten.unfold.default or (is_sized and operator in _OF_ANY_SIZE):
        nodes = [_OF_ANY_SIZE[operator](x, *each_size(simplest, others))]
    else:
        if is_sized:
            _pin_what_is_cut(x, operator, named)
        models: Sequence[Any] = results
        if rule is _picked and [*each_size(example, strides)] != packed_strides(shape := each_size(example, x.shape)):
            models = [*leaves([operator(torch.empty(shape, device="meta"), **examples)])]
        nodes = [rule(x, model) for model in models]
    tensors = [
        dialect.tensor(
            _variable(operator.overloadpacket, node, base),
            _sized_strides(node, real.stride(), x, strides) if is_sized else real.stride(),
            operator.overloadpacket is aten.detach,
        )
        for node, real in zip(nodes, results, strict=True)
    ]
    if (
        operator is aten.unfold.default
        and named["step"] < named["size"]
        and x.ndim
        and nodes[0].shape[named["dimension"] % x.ndim] > 1
    ):
        tensors[0].variable.is_read_only = True  # PyTorch does not say what a write to windows that overlap gives
    return tensors[0] if isinstance(made, torch.Tensor) else tensors
