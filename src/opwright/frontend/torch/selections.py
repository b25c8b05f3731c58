"""`x[mask]` for a traced mask. Its length is not known, so it stands for all of x together with the mask."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.nn import functional

from opwright.frontend.operands import operand
from opwright.frontend.torch import writes
from opwright.frontend.torch.dialect import current, packed_strides
from opwright.frontend.torch.rules import REWRITES
from opwright.frontend.torch.rules.indexing import is_mask, require_fit, without_masks
from opwright.frontend.torch.rules.table import axes_of, stored
from opwright.frontend.torch.scalars import known
from opwright.frontend.torch.tensor import TracedTensor, leaves, plainly
from opwright.ir import context, shapes
from opwright.ir.elementwise import cast
from opwright.ir.node import Node
from opwright.ir.refusals import refusal, refuse
from opwright.ir.traced import Variable
from opwright.ops import masked

aten = torch.ops.aten


def _packets(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


_ADVICE = "assign it back or reduce it, or use torch.where(mask, x, 0), or index outside"
# PyTorch has no tag for these.
_ELEMENTWISE = _packets("""
    to _to_copy type_as contiguous detach alias copy fill zero zeros_like ones_like full_like empty_like real imag
    isfinite isclose log_sigmoid hardswish __and__ __or__ __xor__ floor_divide where rsub
""")
_REDUCTIONS = {getattr(aten, name): name for name in masked.REDUCTIONS} | {aten.amax: "max", aten.amin: "min"}
# For these, an element that is left out is as good as one with this value.
_NEUTRAL = {aten.logsumexp: -math.inf, aten.linalg_vector_norm: 0, aten.count_nonzero: 0, aten.nansum: 0}
_ALONG_AXES = {*_REDUCTIONS, *_NEUTRAL, *_packets("argmax argmin softmax log_softmax select slice unsqueeze")}
_Tensor = torch.Tensor
# What gives no tensor, and yet does not depend on the length
_KNOWN = {
    *[getattr(_Tensor, name).__get__ for name in ("dtype", "device", "ndim", "layout", "requires_grad")],
    *(_Tensor.dim, _Tensor.is_floating_point, _Tensor.is_complex, _Tensor.__hash__, _Tensor.__setitem__),
}
_CLASSIFICATIONS = (functional.cross_entropy, functional.nll_loss)
_LOSSES = {
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits, *_CLASSIFICATIONS),
}


class Selection(TracedTensor):
    whole: TracedTensor  # along `axis`, it has an element for each one of the mask
    axis: int
    mask: Node
    error: Exception  # it points at the line that made the selection, since a misuse may show only later
    is_selection = True

    @staticmethod
    def made(whole: TracedTensor, axis: int, mask: Node, error: Exception) -> Selection:
        with plainly():
            made: Selection = _Tensor._make_wrapper_subclass(
                Selection, whole.shape, whole.stride(), dtype=whole.dtype, device=whole.device
            )
        made.whole, made.axis, made.mask, made.error = whole, axis, mask, error
        return made

    def holding(self, whole: TracedTensor, axis: int) -> Selection:
        return self if whole is self.whole else Selection.made(whole, axis, self.mask, self.error)

    def refuse(self) -> NoReturn:
        context.current().refusal = self.error
        raise self.error

    @property
    def variable(self) -> NoReturn:  # type: ignore[override]
        self.refuse()

    @property
    def node(self) -> NoReturn:
        self.refuse()

    @property
    def trailing(self) -> int:
        """How many axes follow the selected one."""
        return self.whole.node.ndim - self.axis - 1

    @property
    def spread_mask(self) -> Node:
        return shapes.reshape(self.mask, (self.mask.size, *[1] * self.trailing))

    def filled(self, value: Any) -> Any:
        """The whole, with a value in place of the elements that are left out."""
        return torch.masked_fill(self.whole, _tensor(~self.spread_mask), value)

    def __repr__(self) -> str:
        return f"Traced(shape=unknown, dtype={self.whole.node.dtype})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        first = next(x for x in leaves((*args, *options.values())) if type(x) is Selection)
        if function in _LOSSES:
            return _loss(first, function, inspect.signature(function).bind(*args, **options))
        if function == _Tensor.requires_grad.__get__:
            return current().is_active(first.whole.node)
        result = super().__torch_function__(function, types, args, options)
        if function not in _KNOWN and not any(map(torch.is_tensor, _parts(result))):
            first.refuse()
        return result


def _parts(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


def _tensor(node: Node) -> TracedTensor:
    return current().tensor(Variable(node), packed_strides(node.shape))


def _require_alike(first: Selection, other: Selection) -> None:
    if not masked.are_same_mask(first.mask, other.mask):
        refuse("Combining selections by different masks", "use one mask for both, or torch.where")


def _only_mask(indices: Sequence[Any]) -> tuple[Any, int] | None:
    """The traced mask that is the only index array, and its first axis."""
    given = [(index, axis) for axis, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and type(given[0][0]) is TracedTensor and is_mask(given[0][0]) else None


def _select(x: Any, indices: Sequence[Any]) -> Any:
    if not (found := _only_mask(indices)):
        return aten.index(x, without_masks(x, indices)) if any(map(is_mask, indices)) else NotImplemented
    mask, axis = found
    require_fit(x, mask, axis)
    node = operand(x)
    whole = shapes.reshape(+node, (*node.shape[:axis], mask.node.size, *node.shape[axis + mask.ndim :]))
    error = refusal("x[mask], whose shape depends on the data,", _ADVICE)
    return Selection.made(_tensor(whole), axis, mask.bool().node, error)


def _select_elements(x: Any, mask: Any) -> Any:
    x, mask = aten.broadcast_tensors([torch.atleast_1d(x), mask])
    return aten.index(x, [mask])


REWRITES.update({aten.index.Tensor: _select, aten.masked_select.default: _select_elements})


def _put(x: Any, indices: Sequence[Any], values: Selection, accumulate: bool) -> Any:
    if type(x) is Selection or type(values) is not Selection or not (found := _only_mask(indices)):
        next(each for each in (x, values, *indices) if type(each) is Selection).refuse()
    mask, axis = found
    require_fit(x, mask, axis)
    leading, trailing = x.shape[:axis], x.shape[axis + mask.ndim :]
    if values.trailing != len(trailing) or not masked.are_same_mask(values.mask, mask.bool().node):
        refuse("Assigning a selection by another mask", "use one mask for both, or torch.where")
    if values.dtype is not x.dtype:
        raise RuntimeError(f"index_put: the tensor is {x.dtype}, but the values are {values.dtype}")
    new = values.whole.expand(*leading, mask.numel(), *trailing).reshape(x.shape)
    return torch.where(mask.bool().reshape([*mask.shape, *[1] * len(trailing)]), x + new if accumulate else new, x)


def _elementwise(first: Selection, operator: Any, arguments: Mapping[str, Any], run: Callable[[], Any]) -> Any:
    at = -first.trailing - 1
    for x in filter(torch.is_tensor, leaves(arguments.values())):
        if type(x) is Selection:
            _require_alike(first, x)
        if x.trailing != first.trailing if type(x) is Selection else x.ndim >= -at and x.shape[at] != 1:
            refuse("Combining x[mask] with a tensor that has an element for each selected one", "use torch.where")
    written = writes.targets(operator, arguments)
    if any(type(x) is not Selection for x in written):
        first.refuse()
    with masked.checking_only(first.spread_mask):
        result = run()
    if not written and not (type(result) is TracedTensor and result.shape[at:][:1] == (first.whole.shape[at],)):
        first.refuse()  # as when the selection gives only a type
    return written[0] if written else first.holding(result, result.ndim + at)


def _along_axes(x: Selection, operator: Any, arguments: Mapping[str, Any], run: Callable[..., Any]) -> Any:
    packet, node, keeps = operator.overloadpacket, x.whole.node, arguments.get("keepdim", False)
    if packet is aten.unsqueeze:
        return x.holding(run(), x.axis + (arguments["dim"] % (node.ndim + 1) <= x.axis))
    axes = axes_of(node, arguments.get("dim"))
    if x.axis not in axes:
        result = run()
        drops = _parts(result)[0].ndim < node.ndim
        axis = x.axis - drops * sum(axis < x.axis for axis in axes)
        return tuple([x.holding(y, axis) for y in result]) if isinstance(result, tuple) else x.holding(result, axis)
    if packet in _NEUTRAL and known(arguments.get("ord", 1)) >= 0:
        return run(x.filled(_NEUTRAL[packet]))
    if packet is aten.slice and not arguments["start"] and arguments["step"] == 1 and run().shape == x.whole.shape:
        return x
    if packet not in _REDUCTIONS or type(model := run()) is not TracedTensor or arguments.get("dim") == []:
        x.refuse()
    name, dtype = _REDUCTIONS[packet], model.node.dtype
    correction = known(arguments.get("correction", arguments.get("unbiased")))
    values = stored(node, dtype) if name in ("sum", "prod", "mean") else node
    ddof = 1 if correction is None else correction + 0
    return _tensor(cast(masked.reduced(name, values, x.spread_mask, axes, keeps, None, ddof), dtype))


def call(operator: Any, arguments: Mapping[str, Any], trace: Callable[..., Any]) -> Any:
    """An operator with a selection among its arguments. `trace(operator, args, options)` traces it on other tensors."""
    selections = [x for x in leaves(arguments.values()) if type(x) is Selection]
    first, packet = selections[0], operator.overloadpacket
    if packet in (aten.index_put, aten.index_put_, aten._index_put_impl_):
        x, *others = [*arguments.values()][:4]
        return _put(x, *others) if packet is aten.index_put else x.copy_(_put(x, *others))

    def run(whole: Any = first.whole) -> Any:
        wholes = {
            name: whole if x is first else x.whole if type(x) is Selection else x for name, x in arguments.items()
        }
        named = {each.name for each in operator._schema.arguments if each.kwarg_only}
        options = {name: x for name, x in wholes.items() if name in named}
        return trace(operator, [x for name, x in wholes.items() if name not in named], options)

    pure = writes.functional_form(operator) if writes.target_names(operator) else operator
    if pure and (torch.Tag.pointwise in pure.tags or pure.overloadpacket in _ELEMENTWISE):
        return _elementwise(first, operator, arguments, run)
    if packet in _ALONG_AXES and pure is operator and "other" not in arguments:
        return _along_axes(first, operator, arguments, run)
    first.refuse()


def _loss(first: Selection, function: Any, bound: inspect.BoundArguments) -> Any:
    """PyTorch's own function would look at the sizes."""
    bound.apply_defaults()
    given, is_classification = bound.arguments, function in _CLASSIFICATIONS
    x, target, reduction = given["input"], given["target"], given["reduction"]
    weights = [given.get("pos_weight"), None if is_classification else given.get("weight")]
    has_others = any(each is not None for each in (*weights, given.get("size_average"), given.get("reduce")))
    if has_others or type(x) is not Selection or type(target) is not Selection or x.axis or target.axis:
        first.refuse()
    _require_alike(x, target)
    if is_classification and (x.trailing == 0 or target.is_floating_point()):
        first.refuse()
    if is_classification:
        labels = target.whole.long() if target.dtype is torch.uint8 else target.whole
        labels = target.holding(labels, 0).filled(given["ignore_index"])
        losses = function(**given | {"input": x.filled(0), "target": labels})
        return x.holding(losses, 0) if reduction == "none" else losses
    if x.trailing != target.trailing or reduction not in ("none", "mean", "sum"):
        first.refuse()
    losses = x.holding(function(**given | {"input": x.filled(0), "target": target.filled(0), "reduction": "none"}), 0)
    return losses if reduction == "none" else getattr(losses, reduction)()
