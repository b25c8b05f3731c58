"""Sees each ATen operator that runs during a trace, including those on real tensors alone, which run at once."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opwright.frontend.torch import aten
from opwright.frontend.torch.dialect import TorchDialect
from opwright.frontend.torch.rules import FACTORIES
from opwright.frontend.torch.scalars import SYMBOLIC
from opwright.frontend.torch.tensor import TracedTensor, leaves
from opwright.ir.refusals import refuse

_LIFT = torch.ops.aten.lift_fresh.default  # torch.tensor passes its new result through this


def _memory(tensor: Any) -> Any:
    return torch._C._has_storage(tensor) and tensor.untyped_storage()._cdata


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
            return aten.call(operator, args, options)
        tracked = [thing for thing in given if isinstance(thing, torch.Tensor) and thing.requires_grad]
        # Within a function of traced tensors, autograd is off, and a new tensor may be about to be written.
        is_factory = operator.overloadpacket in FACTORIES and aten.is_on_device(options)
        if (tracked and dialect.grad_mode is not None) or (is_factory and dialect.calls):
            return aten.call(operator, args, options)
        if torch.Tag.nondeterministic_seeded in operator.tags or any(id(x) in dialect.trace.stand_ins for x in given):
            dialect.trace.is_repeatable = False
        if operator._schema.is_mutable:
            used = {_memory(tensor) for tensor in dialect.trace.captured if torch.is_tensor(tensor)} - {False}
            if any(_memory(tensor) in used for tensor in aten.written(operator, args, options)):
                refuse("Changing a tensor in place after it has been used", "change a copy, made with .clone()")
        result = operator(*args, **options)
        if type(result) is torch.Tensor and (operator is _LIFT or not operator._schema.returns[0].alias_info):
            dialect.new_memory.add(_memory(result))
        if dialect.may_record and not dialect.records:
            dialect.real_tensors += [*tracked, *filter(torch.is_tensor, leaves([result]))]
        return result
