"""What `ow.op` makes of one of PyTorch's modules: another name for that module, whose calls are fused."""

from __future__ import annotations

import functools
from typing import Any

import torch


class ModuleOp:
    """It shares the module's attributes and has a subclass of its class, so it can take its place in a model."""

    __slots__ = ()
    fused_op: Any  # an `ObjectOp`. It is in a slot, which the module does not share.

    def __call__(self, /, *args: Any, **attributes: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not self.fused_op.rules:
            return super().__call__(*args, **attributes)  # type: ignore[misc]  # Dynamo's backend fuses it
        return self.fused_op(*args, **attributes)

    def jvp(self, rule: Any) -> Any:
        return self.fused_op.jvp(rule)

    def vjp(self, rule: Any) -> Any:
        return self.fused_op.vjp(rule)

    def __reduce__(self) -> Any:
        return self.fused_op.__reduce__()


@functools.lru_cache(256)
def _fused_class(kind: type) -> Any:
    members = {"__slots__": ("fused_op",), "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (kind,) if issubclass(kind, ModuleOp) else (ModuleOp, kind), members)


def as_module(op: Any, module: Any) -> Any:
    kind: type = type(module)
    twin = object.__new__(_fused_class(kind))
    object.__setattr__(twin, "__dict__", vars(module))
    object.__setattr__(twin, "fused_op", op)
    return twin
