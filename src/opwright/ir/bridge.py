"""TRANSITIONAL. The untyped spellings of nodes, for the modules that have not moved to `kinds/` yet.

Delete this file, and every line in the package that is marked `# bridge`, once nothing uses them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from opwright.ir import kinds

if TYPE_CHECKING:
    from opwright.ir.graph import Graph


class _ByName(type):
    """Makes `Node("input", shape, dtype, args, attr)` an `Input`."""

    def __call__(cls, op: str, shape: Any, dtype: Any, args: Any = (), attr: Any = None) -> Any:
        assert op == "input"
        return kinds.Input(shape, dtype, attr)


class _Typed(_ByName):
    __call__ = type.__call__


class Untyped(metaclass=_ByName):
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        if cls.__name__ != "Node":
            cls.__class__ = _Typed  # type: ignore[assignment, method-assign]

    @property
    def op(self: Any) -> str:
        return "blank" if isinstance(self, kinds.Constant) and self.is_blank else str(self.kind)

    @property
    def attr(self: Any) -> Any:
        return self.value if isinstance(self, kinds.Constant) else self.label

    def __iter__(self) -> Iterator[Any]:
        """For `[found] if type(found) is Node else found`."""
        yield self


after_recording: Callable[[Graph], Graph]  # it runs the passes on the graph, until `BoundCall.record` does
