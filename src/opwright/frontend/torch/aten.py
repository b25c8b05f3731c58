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
from opwright.frontend.torch import fallback, selections, views, writes
from opwright.frontend.torch.dialect import TorchDialect, current, order_of, packed_strides
from opwright.frontend.torch.names import spelling
from opwright.frontend.torch.results import results_of
from opwright.frontend.torch.rules import CONDITIONS, FILLS, REWRITES, RULES, Unsupported
from opwright.frontend.torch.rules import linalg as linalg  # which enters its rules
from opwright.frontend.torch.scalars import SYMBOLIC, known
from opwright.frontend.torch.sizes import strides_of
from opwright.frontend.torch.tensor import TORCH_TYPES, TracedTensor, leaves, plainly
from opwright.ir import shapes
from opwright.ir.elementwise import cast
from opwright.ir.node import Node
from opwright.ir.refusals import TraceError, refuse
from opwright.ir.traced import Variable

aten = torch.ops.aten

_Key = torch._C.DispatchKey
# These decompositions take quadratic time, or differ from their operators in rounding to integers, at ties, corners,
# infinities or NaN.
_UNTRUSTED = {
    *(aten.cumsum, aten.cumprod, aten.native_group_norm),
    *(aten.multi_margin_loss, aten.multilabel_margin_loss_forward, aten.upsample_linear1d, aten.upsample_bilinear2d),
    *(aten.upsample_trilinear3d, aten.grid_sampler_2d, aten.linspace, aten.logspace, aten.polar),
}
# Their further results are statistics for their own backward pass, through which PyTorch passes no gradient.
_WITH_STATISTICS = re.compile(r"(batch|layer|rms)_norm|attention|log_sigmoid_forward|nll_loss|weight_norm")
_ADVICE = {
    torch.Tag.nondeterministic_seeded: "draw the numbers with torch.rand_like, or outside the function",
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


def written(operator: Any, args: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    return writes.targets(operator, _bound(operator, args, options))


def call(operator: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    dialect = current()
    if not is_on_device(options):
        _refuse(dialect, operator, "which moves a tensor to another device or layout")
    if operator is aten.detach.default and args[0] is dialect.unwrapped:
        return dialect.tensor(args[0].variable, args[0].stride())
    with plainly():
        arguments = _bound(operator, args, options)
        if any(type(thing) is selections.Selection for thing in leaves(arguments.values())):
            return selections.call(operator, arguments, call)
        trace = dialect.trace
        refusal, checks = trace.refusal, len(trace.checks)
        try:
            return _by_our_ops(dialect, operator, arguments, args, options)
        except TraceError:
            result = fallback.call(dialect, operator, {name: _with_values(x) for name, x in arguments.items()})
            if result is None:
                raise
        trace.refusal = refusal
        del trace.checks[checks:]
        return result


def _by_our_ops(
    dialect: TorchDialect, operator: Any, arguments: Mapping[str, Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    try:
        if operator.overloadpacket in views.VIEWS:
            return views.view(dialect, operator, arguments)
        if operator.__name__.startswith("_foreach_"):
            return _for_each(dialect, operator, args, options)
        if writes.target_names(operator) and writes.functional_form(operator):
            return writes.write(dialect, operator, arguments, call)
        if (rewrite := REWRITES.get(operator)) and (result := rewrite(*arguments.values())) is not NotImplemented:
            return result
        condition = CONDITIONS.get(operator)
        if (rule := RULES.get(operator)) and (condition is None or condition(*arguments.values())):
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


def _for_each(dialect: TorchDialect, operator: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """PyTorch's plain kernel calls an operator for each tensor of the lists, and passes run-time numbers on."""
    if operator._overloadname == "Tensor" and len(args) == 2:  # that kernel would read the value of this one
        operator, args = operator.overloadpacket.List, (args[0], [args[1]] * len(args[0]))
    with dialect.watching():
        return operator._op_dk(_Key.CompositeExplicitAutograd, *args, **options)


def _is_composite(operator: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _Key.CompositeImplicitAutograd))


def _in_new_memory(dialect: TorchDialect, thing: Any) -> Any:
    """A decomposition may give its operand, or a view, where the operator itself gives a new tensor."""
    if isinstance(thing, list | tuple):  # which may have names for its items
        return (list if type(thing) is list else tuple)([_in_new_memory(dialect, item) for item in thing])
    if not isinstance(thing, TracedTensor):
        return thing
    return dialect.tensor(Variable(thing.node), packed_strides(thing.node.shape, order_of(strides_of(thing))))


def _decomposition(operator: Any) -> Any:
    if _is_composite(operator):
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
    if "batch_norm" in operator.__name__:  # its kernel updates these out of autograd's sight
        pairs = zip(args, _parameters(operator), strict=False)
        args = [x.detach() if type(x) is TracedTensor and name.startswith("running_") else x for x, (name, *_) in pairs]
    dialect.calls.append(operator)
    try:
        with dialect.watching():
            result = decomposition(*map(_with_values, args), **{k: _with_values(v) for k, v in options.items()})
    finally:
        dialect.calls.pop()
    if result is NotImplemented:
        _refuse(dialect, operator)
    if isinstance(result, tuple) and _WITH_STATISTICS.search(operator.__name__) and "backward" not in operator.__name__:
        result = result[0], *[aten.detach(each) if isinstance(each, TracedTensor) else each for each in result[1:]]
    may_alias = _is_composite(operator) or any(each.alias_info for each in operator._schema.returns)
    return result if may_alias else _in_new_memory(dialect, result)
