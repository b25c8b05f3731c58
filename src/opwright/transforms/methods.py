"""An op that is a method of a plain object or of one of PyTorch's modules. It has its own traces for each of them."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from opwright.dispatch import overrides
from opwright.dispatch.cache import remember
from opwright.frontend.operands import is_operand
from opwright.ir import context
from opwright.transforms.function import PLAIN, FunctionEntry, Layout, Transform, unpacked
from opwright.transforms.objects import MOST_OBJECTS, ObjectsEntry, can_hold_weakly, forget, is_module_class
from opwright.transforms.record import WeaklyBound

_LONGEST_LIST = 256


class OpEntry(ObjectsEntry):
    """A call on an object first goes to an entry that closes over that object, and so can guard it."""

    def __init__(
        self, name: str, source: Callable[..., Any], transform: Transform, remembers: bool, arrays: int | None
    ) -> None:
        super().__init__(name, source, transform, remembers, arrays)
        self._by_module: dict[int, FunctionEntry] = {}
        self._by_object: dict[int, FunctionEntry] = {}

    def _unpacked(self, arguments: Sequence[Any]) -> tuple[list[Any], Layout | None]:
        """JAX would round a list to 32 bits, so beside its arrays the numbers of a short one are passed one by one."""
        operands, layout = super()._unpacked(arguments)
        jax = layout and layout.kinds and self.arrays is None and sys.modules.get("jax")
        if jax and any(isinstance(operand, jax.Array) for operand in operands):
            apart = unpacked(arguments, None, lists_are_arrays=False)
            return apart if len(apart[0]) <= len(operands) + _LONGEST_LIST else (operands, layout)
        return operands, layout

    def _missed_outlines(self, key: bytes | None, static: Any, out: Any, accumulate: Any, *args: Any) -> Any:
        # A rule or a registered kernel is given every argument.
        may_be_method = not key and args and static[1] is None and not self.rules
        entry = self._entry_for(args[0]) if may_be_method and not (overrides.kernels and self.has_kernels) else None
        if entry is None:
            return super()._missed_outlines(key, static, out, accumulate, *args)
        return entry.call_plainly(*args[1:]) if static is PLAIN else entry.call(static, out, accumulate, *args[1:])

    def _entry_for(self, owner: Any) -> FunctionEntry | None:
        """Within a trace, a plain object may be a copy that holds traced values, so it is passed like any argument."""
        if entry := self._by_module.get(id(owner)):
            return entry
        if (entry := self._by_object.get(id(owner))) and not context.is_tracing():
            return entry
        is_module = is_module_class(kind := type(owner))
        if not is_module and (context.is_tracing() or not can_hold_weakly(kind) or is_operand(owner)):
            return None
        entry = ObjectsEntry(self.name, WeaklyBound(self.source, owner), self.transform, True, None)
        entries = self._by_module if is_module else self._by_object
        if not is_module:  # an object may have been made for one call
            entry.expect_one_call(None)
        entry.finalizer = weakref.ref(owner, functools.partial(forget, entries, id(owner)))
        return remember(entries, id(owner), entry, sys.maxsize if is_module else MOST_OBJECTS)
