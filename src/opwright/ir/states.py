"""Functions of the scalar IR that give several values, as elementwise nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opwright.ir import kinds, shapes
from opwright.ir.elementwise import Elementwise, same
from opwright.ir.node import Node
from opwright.maths.scalar import Value

_records: dict[str, Elementwise] = {}  # Equal nodes are shared only if they have the same record.


class StateFunction(NamedTuple):
    """Each item of what `function` gives is an op of its own. The name must tell it from every other function."""

    name: str
    function: Callable[..., Sequence[Value]]
    cost: int = 1

    def _record(self, position: int) -> Elementwise:
        name, function = f"{self.name}_{position}", self.function
        made = Elementwise(name, lambda *values: function(*values)[position], same(()), self.cost)
        return _records.setdefault(name, made)

    def __call__(self, *operands: Node) -> list[Node]:
        shape = shapes.broadcast_shapes(self.name, [x.shape for x in operands])
        items = self.function(*[Value("operand", x.dtype.working) for x in operands])
        return [kinds.Map(shape, item.dtype, operands, self._record(i)) for i, item in enumerate(items)]
