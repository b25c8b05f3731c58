"""An op that is a method of one of PyTorch's modules, as `forward` is. It has its own traces for each module."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from opwright.dispatch import overrides
from opwright.transforms.function import FunctionEntry, Layout, Transform, unpacked

_LONGEST_LIST = 256


def _bound_weakly(function: Callable[..., Any], module: Any) -> Callable[..., Any]:
    """The module must not be kept alive by its own entry."""
    reference = weakref.ref(module)
    return lambda *args, **attributes: function(reference(), *args, **attributes)


class OpEntry(FunctionEntry):
    """A call with a module first goes to an entry that closes over that module, and so can guard it."""

    def __init__(
        self, name: str, source: Callable[..., Any], transform: Transform, remembers: bool, arrays: int | None
    ) -> None:
        super().__init__(name, source, transform, remembers, arrays)
        self._by_module: dict[int, FunctionEntry] = {}

    def _unpacked(self, arguments: Sequence[Any]) -> tuple[list[Any], Layout | None]:
        """JAX would round a list to 32 bits, so beside its arrays the numbers of a short one are passed one by one."""
        operands, layout = super()._unpacked(arguments)
        jax = layout and layout.kinds and self.arrays is None and sys.modules.get("jax")
        if jax and any(isinstance(operand, jax.Array) for operand in operands):
            apart = unpacked(arguments, None, lists_are_arrays=False)
            return apart if len(apart[0]) <= len(operands) + _LONGEST_LIST else (operands, layout)
        return operands, layout

    def _missed_outlines(self, key: bytes | None, static: Any, out: Any, accumulate: Any, *args: Any) -> Any:
        torch = sys.modules.get("torch")
        is_method = torch and args and static[1] is None and issubclass(type(args[0]), torch.nn.Module)
        if not is_method or self.rules or any(owner is self for owner, *_ in list(overrides.kernels)):
            # A rule or a registered kernel is given every argument.
            return super()._missed_outlines(key, static, out, accumulate, *args)
        if (entry := self._by_module.get(id(args[0]))) is None:
            entry = FunctionEntry(self.name, _bound_weakly(self.source, args[0]), self.transform, True, None)
            self._by_module[id(args[0])] = entry
            weakref.finalize(args[0], self._by_module.pop, id(args[0]), None)
        return entry.call(static, out, accumulate, *args[1:])
