"""ATen's operators that write in place or to `out`. Each is traced as its functional form, followed by a write."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opwright.frontend.torch.dialect import TorchDialect
from opwright.frontend.torch.names import spelling
from opwright.frontend.torch.rules import REWRITES, Unsupported
from opwright.frontend.torch.tensor import TracedTensor, leaves
from opwright.ir.elementwise import cast
from opwright.ir.refusals import refuse

aten = torch.ops.aten

_ACCUMULATE_AS_OUT = (aten.sum, aten.nansum, aten.prod, aten.mean)  # without a `dtype`, they take that of `out`


def is_in_place(function: Any) -> bool:
    """Whether one of PyTorch's functions has a name that says so, as `add_` and `__iadd__` do."""
    return bool(re.fullmatch(r"\w*[^_]_|__setitem__|__i(?!n)\w+__", getattr(function, "__name__", "")))


@functools.cache
def target_names(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]


def targets(operator: Any, arguments: Mapping[str, Any]) -> list[Any]:
    return [tensor for tensor in leaves([arguments[name] for name in target_names(operator)]) if tensor is not None]


@functools.cache
def functional_form(operator: Any) -> Any:
    """The operator that returns what this one writes, if there is one."""
    schema, name = operator._schema, operator.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    wanted = [str(each.type) for each in schema.arguments if not each.is_out]
    name = "normal_functional" if operator is aten.normal_.default else name
    packet = getattr(aten, name, None) if operator.namespace == "aten" else None
    for candidate in [getattr(packet, overload) for overload in packet.overloads()] if packet else ():
        if not candidate._schema.is_mutable and [str(each.type) for each in candidate._schema.arguments] == wanted:
            return None if candidate.is_view or torch.Tag.inplace_view in operator.tags else candidate
    return None


def _require_writable(dialect: TorchDialect, operator: Any, target: Any) -> None:
    if not isinstance(target, TracedTensor):
        if dialect.calls and not is_in_place(dialect.calls[0]) and "out" not in target_names(operator):
            what = f"{spelling(dialect.calls[0])}, which writes to a concrete tensor,"
            refuse(what, "pass that tensor or its module as an argument, or call it outside the op")
        refuse("Writing a traced value into a concrete tensor", "pass it as an argument, or write `a = a + b`")
    is_fill = operator.overloadpacket in (aten.fill_, aten.zero_)
    repeats = any(stride == 0 and n > 1 for stride, n in zip(target.stride(), target.shape, strict=True))
    if (repeats and not is_fill) or target.variable.is_read_only:  # as windows that overlap are
        refuse("Writing to a tensor whose elements share their memory", "write to a .clone() of it")
    target.variable.require_writable()


def write(dialect: TorchDialect, operator: Any, arguments: Mapping[str, Any], call: Callable[..., Any]) -> Any:
    """`call(operator, args, options)` traces any operator."""
    functional, written = functional_form(operator), targets(operator, arguments)
    for target in written:
        _require_writable(dialect, operator, target)
    values = [arguments[each.name] for each in operator._schema.arguments if not each.is_out]
    given = list(zip(functional._schema.arguments, values, strict=True))
    args = [x for each, x in given if not each.kwarg_only]
    options = {each.name: x for each, x in given if each.kwarg_only}
    if operator.overloadpacket in _ACCUMULATE_AS_OUT:
        options["dtype"] = options["dtype"] or written[0].dtype
    results, changes = [*leaves([call(functional, args, options)])], []
    for target, result in zip(written, results, strict=True):
        if result.shape != target.shape and functional._schema.arguments[0].name in target_names(operator):
            raise RuntimeError(f"output with shape {[*target.shape]} doesn't match the result's {[*result.shape]}")
        if result.shape != target.shape:
            raise Unsupported("which would resize out")
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
        if result is not target or "dropout" not in operator.__name__:  # one that is off does not count as a write
            changes.append((target, cast(result.node, target.variable.latest.dtype)))
    for target, value in changes:
        dialect.write(target, value)
    if not operator._schema.returns:
        return None
    return written[0] if len(written) == 1 else tuple(written)


def _fill_diagonal(x: Any, value: Any, wraps: bool) -> Any:
    """PyTorch's own goes by way of `as_strided`. With `wraps`, a tall matrix starts again after each blank row."""
    if x.ndim < 2 or (x.ndim > 2 and any(n != x.shape[0] for n in x.shape)):
        raise RuntimeError(f"fill_diagonal_: it needs a matrix, or equal sizes, but the shape is {[*x.shape]}")
    blocks: Sequence[Any] = x.split(x.shape[1] + 1) if wraps else [x]
    for block in blocks:
        while block.ndim > 1:
            block = block.diagonal()
        block.fill_(value)
    return x


REWRITES[aten.fill_diagonal_.default] = _fill_diagonal
