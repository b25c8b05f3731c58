"""Sees each ATen operator that runs during a trace, including those on real tensors alone, which run at once."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opwright.frontend.torch import aten, positions
from opwright.frontend.torch.dialect import TorchDialect
from opwright.frontend.torch.made import storage_of
from opwright.frontend.torch.rules import FACTORIES, FILLS
from opwright.frontend.torch.scalars import SYMBOLIC
from opwright.frontend.torch.tensor import TORCH_TYPES, TracedTensor, leaves
from opwright.frontend.torch.views import VIEWS
from opwright.ir.refusals import refuse

_LIFT = torch.ops.aten.lift_fresh.default  # torch.tensor passes its new result through this
_REGULAR = {*FILLS, torch.ops.aten.arange}
_LAZY = (torch.ops.aten._conj, torch.ops.aten._neg_view)


def _is_known_view(packet: Any, args: Any) -> bool:
    """Whether it shares the memory of its operand, in a way that a traced tensor can."""
    if packet is torch.ops.aten.unfold:
        return bool(args[2] <= args[3])  # the windows do not overlap
    return packet in VIEWS and packet not in (*_LAZY, torch.ops.aten._unsafe_view)


class Watcher(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, dialect: TorchDialect) -> None:
        super().__init__()
        self._dialect = dialect

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes a second

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        dialect, options = self._dialect, options or {}
        given = list(leaves((*args, *options.values())))
        if any(isinstance(thing, (TracedTensor, *SYMBOLIC)) for thing in given):
            if dialect.has_deferred:
                positions.require_exact(operator, given)
            return aten.call(operator, args, options)
        if aten.is_on_device(options) and positions.is_deferred(operator, args, dialect):
            return aten.call(operator, args, options)
        tracked = [thing for thing in given if isinstance(thing, torch.Tensor) and thing.requires_grad]
        # Within a function of traced tensors, autograd is off, and a new tensor may be about to be written.
        is_factory = operator.overloadpacket in FACTORIES and aten.is_on_device(options)
        if (tracked and dialect.grad_mode is not None) or (is_factory and dialect.calls):
            return aten.call(operator, args, options)
        if dialect.is_compiled and operator.overloadpacket in _REGULAR and aten.is_on_device(options):
            return aten.call(operator, args, options)
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        dialect.trace.draws += is_random
        if is_random or any(id(x) in dialect.trace.stand_ins for x in given):
            dialect.trace.is_repeatable = False
        result = (self._write if operator._schema.is_mutable else self._run)(operator, args, options)
        if dialect.may_record and not dialect.records:
            dialect.real_tensors += [*tracked, *filter(torch.is_tensor, leaves([result]))]
        return result

    def _run(self, operator: Any, args: Any, options: Any) -> Any:
        made, packet, result = self._dialect.made, operator.overloadpacket, operator(*args, **options)
        if _is_known_view(packet, args):
            made.add_views(operator, args, options, result)
        elif operator is _LIFT or not any(each.alias_info for each in operator._schema.returns):
            if packet in _REGULAR and "empty" in operator.__name__ and result.dtype in TORCH_TYPES.values():
                result.zero_()  # as a traced one holds, so that equal calls give equal graphs
            for tensor in leaves([result]):
                made.add(tensor, packet in _REGULAR)
        return result

    def _write(self, operator: Any, args: Any, options: Any) -> Any:
        dialect, targets = self._dialect, aten.written(operator, args, options)
        dialect.real_writes += 1
        with dialect.made.changing(targets):
            used = {storage_of(tensor) for tensor in dialect.trace.captured if torch.is_tensor(tensor)} - {False}
            if any(storage_of(tensor) in used for tensor in targets):
                refuse("Changing a tensor in place after it has been used", "change a copy, made with .clone()")
            return operator(*args, **options)
