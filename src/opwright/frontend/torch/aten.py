"""From a call of an ATen operator to nodes: by our own rule if it has one, and otherwise by PyTorch's decomposition."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._decomp import decomposition_table

from opwright import dtypes
from opwright.frontend.arrays import OTHER_OPS, OUTSIDE, refuse_branch
from opwright.frontend.operands import operand
from opwright.frontend.torch import views
from opwright.frontend.torch.dialect import TorchDialect, current, packed_strides
from opwright.frontend.torch.names import spelling
from opwright.frontend.torch.results import results_of
from opwright.frontend.torch.rules import FILLS, REWRITES, RULES, Unsupported
from opwright.frontend.torch.scalars import SYMBOLIC, known
from opwright.frontend.torch.tensor import TORCH_TYPES, TracedTensor, leaves, plainly
from opwright.ir import shapes
from opwright.ir.elementwise import cast
from opwright.ir.node import Node
from opwright.ir.refusals import refuse
from opwright.ir.traced import Variable

aten = torch.ops.aten
without_autograd = torch._C._AutoDispatchBelowADInplaceOrView

_Key = torch._C.DispatchKey
# These decompositions take quadratic time, or differ from their operators in rounding to integers, at ties, corners,
# infinities or NaN.
_UNTRUSTED = {
    *(aten.cumsum, aten.cumprod, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d, aten.native_group_norm),
    *(aten.multi_margin_loss, aten.multilabel_margin_loss_forward, aten.upsample_linear1d, aten.upsample_bilinear2d),
    *(aten.upsample_trilinear3d, aten.max_pool2d_with_indices, aten.max_pool3d_with_indices),
    *(aten.grid_sampler_2d, aten.linspace, aten.logspace),
}
# Their further results are statistics for their own backward pass, through which PyTorch passes no gradient.
_WITH_STATISTICS = re.compile(r"(batch|layer|rms)_norm|attention|log_sigmoid_forward|nll_loss|weight_norm")
_ADVICE = {
    torch.Tag.nondeterministic_seeded: "draw the numbers with torch.rand(x.shape), or outside the function",
    torch.Tag.dynamic_output_shape: "use torch.where, or call it outside, since its shape depends on the data",
    torch.Tag.data_dependent_output: OUTSIDE,
    torch.Tag.inplace_view: "use the form without the underscore, and bind the name to its result",
}


def _refuse(dialect: TorchDialect, operator: Any, detail: str = "") -> NoReturn:
    if operator is aten.is_nonzero.default:
        refuse_branch()
    advice = next((advice for tag, advice in _ADVICE.items() if tag in operator.tags), OTHER_OPS)
    name = spelling(dialect.calls[0] if dialect.calls else operator)
    refuse(f"{name}, {detail or f'which needs {operator.overloadpacket}'},", advice)


def is_on_device(options: Mapping[str, Any]) -> bool:
    """Whether an operator's keywords ask for an ordinary tensor on the device of the call."""
    ours, asked = current().device, options.get("device")
    is_same = asked is None or (asked.type == ours.type and asked.index in (None, ours.index or 0))
    return is_same and options.get("layout") in (None, torch.strided)


@functools.cache
def _parameters(operator: Any) -> list[tuple[str, Any, bool]]:
    """For each, its name, its default, and whether a run-time number may stand for it."""
    return [
        (each.name, each.default_value, any(kind in str(each.type) for kind in ("Tensor", "number")))
        for each in operator._schema.arguments
    ]


def _bound(operator: Any, args: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by name, in their order, with the defaults."""
    arguments = {}
    for position, (name, default, takes_number) in enumerate(_parameters(operator)):
        value = args[position] if position < len(args) else options.get(name, default)
        arguments[name] = value if takes_number else _with_values(value)
    return arguments


def _with_values(thing: Any) -> Any:
    return [*map(_with_values, thing)] if type(thing) in (list, tuple) else known(thing)


@functools.cache
def _targets(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]


def is_in_place(function: Any) -> bool:
    """Whether one of PyTorch's functions has a name that says so, as `add_` and `__iadd__` do."""
    return bool(re.fullmatch(r"\w*[^_]_|__setitem__|__i(?!n)\w+__", getattr(function, "__name__", "")))


def written(operator: Any, args: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    arguments = _bound(operator, args, options)
    return [tensor for tensor in leaves([arguments[name] for name in _targets(operator)]) if tensor is not None]


def call(operator: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    dialect = current()
    if not is_on_device(options):
        _refuse(dialect, operator, "which moves a tensor to another device or layout")
    if operator is aten.detach.default and args[0] is dialect.unwrapped:
        return dialect.tensor(args[0].variable, args[0].stride())
    with plainly():
        arguments = _bound(operator, args, options)
        try:
            if operator.overloadpacket in views.VIEWS:
                return views.view(dialect, operator, arguments)
            if _targets(operator) and (functional := _functional(operator)):
                return _write(dialect, operator, functional, arguments)
            if (rewrite := REWRITES.get(operator)) and (result := rewrite(*arguments.values())) is not NotImplemented:
                return result
            if rule := RULES.get(operator):
                return _by_rule(dialect, operator, rule, arguments)
        except Unsupported as error:
            _refuse(dialect, operator, str(error))
        return _decomposed(dialect, operator, args, options)


def _as_nodes(dialect: TorchDialect, thing: Any) -> Any:
    if isinstance(thing, torch.Tensor):
        if not isinstance(thing, TracedTensor) and thing.device != dialect.device and not thing.ndim:
            return shapes.constant(
                thing.item(), dtypes.parse("op", thing.dtype)
            )  # the CPU's scalars go with any device
        return operand(thing)
    if type(thing) in (list, tuple):
        return [_as_nodes(dialect, item) for item in thing]
    return thing.node.number if isinstance(thing, SYMBOLIC) else thing


def _by_rule(dialect: TorchDialect, operator: Any, rule: Any, arguments: Mapping[str, Any]) -> Any:
    for thing in leaves(arguments.values()):
        kind = getattr(thing, "dtype", thing)
        if isinstance(kind, torch.dtype) and kind not in TORCH_TYPES.values():
            raise Unsupported(f"with the type {kind}")
    results = results_of(operator, arguments)
    made = rule(results[0].dtype, *[_as_nodes(dialect, value) for value in arguments.values()])
    nodes = [made] if isinstance(made, Node) else made
    tensors = [
        dialect.tensor(Variable(cast(node, result.dtype)), packed_strides(node.shape, result.order))
        for node, result in zip(nodes, results, strict=True)
    ]
    dialect.unwrapped = tensors[0] if operator.overloadpacket in FILLS else None
    return tensors[0] if isinstance(made, Node) else tuple(tensors)


@functools.cache
def _functional(operator: Any) -> Any:
    """The operator that returns what this one writes in place or to `out`, if there is one."""
    schema, name = operator._schema, operator.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    wanted = [str(each.type) for each in schema.arguments if not each.is_out]
    packet = getattr(aten, name, None) if operator.namespace == "aten" else None
    for candidate in [getattr(packet, overload) for overload in packet.overloads()] if packet else ():
        if not candidate._schema.is_mutable and [str(each.type) for each in candidate._schema.arguments] == wanted:
            return None if candidate.is_view or torch.Tag.inplace_view in operator.tags else candidate
    return None


def _write(dialect: TorchDialect, operator: Any, functional: Any, arguments: dict[str, Any]) -> Any:
    targets = [arguments[name] for name in _targets(operator)]
    if torch.Tag.nondeterministic_seeded in operator.tags:
        _refuse(dialect, operator)
    for target in targets:
        is_own_write = (
            not dialect.calls or is_in_place(dialect.calls[0]) or any(x.is_out for x in operator._schema.arguments)
        )
        if not is_own_write and not (isinstance(target, TracedTensor) and target.variable.is_writable):
            what = f"{spelling(dialect.calls[0])}, which writes to a tensor in place,"
            refuse(what, "use a form that only returns its result, or call it outside the op")
        if not isinstance(target, TracedTensor):
            refuse("Writing a traced value into a concrete tensor", "write `a = a + b` instead of `a += b`")
        if dialect.calls[:1] == [torch.Tensor.__setitem__] and not target.variable.is_writable:
            refuse("Assigning to elements", "use torch.where, torch.cat or torch.index_add")
        target.variable.require_writable()
    values = [arguments[each.name] for each in operator._schema.arguments if not each.is_out]
    given = list(zip(functional._schema.arguments, values, strict=True))
    args, options = (
        [x for each, x in given if not each.kwarg_only],
        {each.name: x for each, x in given if each.kwarg_only},
    )
    for target, result in zip(targets, leaves([call(functional, args, options)]), strict=True):
        if result.shape != target.shape and functional._schema.arguments[0].name in _targets(operator):
            raise RuntimeError(f"output with shape {[*target.shape]} doesn't match the result's {[*result.shape]}")
        if result.shape != target.shape:
            raise Unsupported("which would resize out")
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
        target.write(operator.__name__, cast(result.node, target.node.dtype))
    return targets[0] if len(targets) == 1 else tuple(targets)


def _decomposition(operator: Any) -> Any:
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _Key.CompositeImplicitAutograd):
        return functools.partial(operator._op_dk, _Key.CompositeImplicitAutograd)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in operator.__name__
    if is_random or operator.overloadpacket in _UNTRUSTED:
        return None
    # The Python decompositions end in primitives, each of which is written with ATen's operators.
    return getattr(operator, "impl_aten", None) or decomposition_table.get(operator)


def _decomposed(dialect: TorchDialect, operator: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    decomposition = _decomposition(operator)
    if decomposition is None or operator in dialect.calls[1:] or operator is aten.is_nonzero.default:
        _refuse(dialect, operator)
    dialect.calls.append(operator)
    try:
        with dialect.watching():
            result = decomposition(*map(_with_values, args), **{k: _with_values(v) for k, v in options.items()})
    finally:
        dialect.calls.pop()
    if result is NotImplemented:
        _refuse(dialect, operator)
    if isinstance(result, tuple) and _WITH_STATISTICS.search(operator.__name__) and "backward" not in operator.__name__:
        return result[0], *[aten.detach(each) if isinstance(each, TracedTensor) else each for each in result[1:]]
    return result
