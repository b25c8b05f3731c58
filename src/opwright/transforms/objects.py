"""Arguments that are plain objects, such as a configuration.

A call's key says nothing of them. So the call goes to an entry that closes over those objects, and so can guard them.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

from opwright.dispatch import overrides
from opwright.dispatch.cache import remember
from opwright.frontend.classes import is_plain_class, is_slotted_class
from opwright.frontend.operands import is_operand
from opwright.ir import context, trees
from opwright.ir.node import Node
from opwright.transforms import recent
from opwright.transforms.function import PLAIN, Attributes, FunctionEntry, Layout, Transform, flat_layout
from opwright.transforms.record import WeaklyBound, WeaklyGiven, holding

MOST_OBJECTS = 64  # an entry keeps its object alive if that is part of a cycle, so their number must be bounded


def is_module_class(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.nn.Module)


def can_hold_weakly(kind: type) -> bool:
    return bool(kind.__weakrefoffset__) and (is_module_class(kind) or is_plain_class(kind))


@functools.lru_cache(256)
def is_object_class(kind: Any) -> bool:
    return kind is SimpleNamespace or is_slotted_class(kind) or can_hold_weakly(kind)


def with_objects(
    transform: Transform,
    positions: Sequence[int],
    source: Any,
    nodes: Sequence[Node | None],
    layout: Layout | None,
    attributes: Attributes,
) -> Any:
    """The transform of the function in `source`, with the objects there back among its arguments."""
    function, *objects = source.args
    layout = layout or flat_layout(len(nodes))
    assert layout.structure is not None
    children, fixed = list(layout.structure.children), list(layout.fixed)
    for position, thing in zip(positions, objects, strict=True):
        leaf = sum(map(trees.count, children[:position]))
        children.insert(position, None)
        earlier = [pair for pair in fixed if pair[0] < leaf]
        fixed = [*earlier, (leaf, thing), *[(at + 1, other) for at, other in fixed[len(earlier) :]]]
    structure = layout.structure._replace(children=tuple(children))
    return transform(function, nodes, layout._replace(structure=structure, fixed=tuple(fixed)), attributes)


def forget(entries: dict[Any, Any], key: Hashable, _: Any) -> None:
    entries.pop(key, None)


class ObjectsEntry(FunctionEntry):
    """It has a further entry for each combination of objects that it is given."""

    def __init__(
        self, name: str, source: Callable[..., Any], transform: Transform, remembers: bool, arrays: int | None
    ) -> None:
        super().__init__(name, source, transform, remembers, arrays)
        self._by_objects: dict[Hashable, FunctionEntry] = {}

    def forget(self) -> None:
        recent.clear()  # so that `empty_cache` lets go of what those functions close over
        super().forget()

    def _missed_outlines(self, key: bytes | None, static: Any, out: Any, accumulate: Any, *args: Any) -> Any:
        if key or not any(map(is_object_class, map(type, args))):
            return super()._missed_outlines(key, static, out, accumulate, *args)
        are_objects = list(map(is_object_class, map(type, args)))
        places = tuple([(i, id(arg)) for i, arg in enumerate(args) if are_objects[i]])
        entry = self._may_pass_on(static) and (self._by_objects.get(places) or self._entry(places, args))
        if not entry:
            return super()._missed_outlines(key, static, out, accumulate, *args)
        rest = [arg for arg, is_object in zip(args, are_objects, strict=True) if not is_object]
        return entry.call_plainly(*rest) if static is PLAIN else entry.call(static, out, accumulate, *rest)

    def _may_pass_on(self, static: Any) -> bool:
        """Within a trace, an object may hold traced values. Rules and registered kernels belong to this entry."""
        if context.is_tracing() or self.rules or (overrides.kernels and self.has_kernels):
            return False
        # Only a plain function's parameters have already been matched with the keywords.
        function = self.source.function if type(self.source) is WeaklyBound else self.source
        is_bound = static is PLAIN or (static[1] is None and type(function) is FunctionType)
        return is_bound and self.remembers and self.arrays is None

    def _entry(self, places: tuple[tuple[int, int], ...], args: Sequence[Any]) -> FunctionEntry | None:
        """Of those that must keep their objects alive, only the latest is remembered, and not for long."""
        latest = recent.find(self._entry, id(self))
        if latest and latest.kept[0] == places:
            entry: FunctionEntry = latest.kept[1]
            return entry
        positions = [position for position, _ in places]
        objects = [args[position] for position in positions]
        if any(map(is_operand, objects)):
            return None
        is_weak = all(can_hold_weakly(type(each)) for each in objects)
        source = WeaklyGiven(self.source, objects) if is_weak else holding(self.source, *objects)
        entry = FunctionEntry(self.name, source, functools.partial(with_objects, self.transform, positions), True, None)
        entry.is_transform = self.is_transform
        entry.expect_one_call(latest and latest.kept[1])
        if not is_weak:
            recent.add(self._entry, id(self), (places, entry))
            return entry
        entry.finalizer = [weakref.ref(each, functools.partial(forget, self._by_objects, places)) for each in objects]
        return remember(self._by_objects, places, entry, MOST_OBJECTS)
