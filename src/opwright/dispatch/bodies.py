"""The plan for the body of a loop or for a side of a branch, and what it reads from the plan around it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opwright.compiler.packing import row_major
from opwright.compiler.pipeline import specialise
from opwright.compiler.target import Target
from opwright.dispatch.stages import Stages
from opwright.interop.host import CompilationUnit, Plan
from opwright.ir import context, recomputing, shapes
from opwright.ir.elementwise import cast
from opwright.ir.graph import Apply, Graph, Output
from opwright.ir.kinds import Constant, Input, Iota, Map, Product, Reshape, Scatter, View
from opwright.ir.kinds.loop import Carry, Loop, Step
from opwright.ir.kinds.product import source_of
from opwright.ir.nest import Buffer
from opwright.ir.node import Node, walk
from opwright.ir.rewrite import substitute
from opwright.ir.simplify import simplified_since


class Body:
    """The inputs of a body's plan. They begin with its own; the values that it reads from outside follow."""

    def __init__(self, stages: Stages, since: int) -> None:
        self._stages, self._since, self.may_fall_back = stages, since, stages.unit.may_fall_back
        self.layouts: list[Buffer] = []
        self._numbers: set[int] = set()
        self.takes: list[int] = []  # the outer plan's buffers for the values from outside
        self._inputs: dict[Node, Node] = {}

    def own(self, node: Node, layout: Buffer | None = None, is_number: bool = False) -> int:
        """Its position."""
        position = len(self.layouts)
        self.layouts.append(
            replace(layout or row_major(Buffer(node.shape, node.dtype)), role="input", position=position)
        )
        self._inputs[node] = Input(node.shape, node.dtype, position)
        self._numbers.update([position] if is_number else [])
        return position

    def _with_columns_last(self, product: Product) -> None:
        """A right operand that no step changes is packed once, and not in each."""
        right, columns = product.right, product.sides.columns
        order = [*[axis for axis in range(right.ndim) if axis not in columns], *columns]
        (packed,) = simplified_since([shapes.transpose(right, order)], right.serial + 1)
        (buffer,) = self._stages.buffers_of([packed], packed=True)
        self.takes.append(buffer)
        given = Input(packed.shape, packed.dtype, self.own(right, self._stages.layouts[buffer]))
        self._inputs[right] = shapes.transpose(given, [order.index(axis) for axis in range(right.ndim)])

    def read_from_outside(self, roots: Sequence[Node]) -> None:
        """What only rearranges, or would be too large to store, is computed in the body. The rest is stored before."""
        stages, inside = self._stages, set(self._inputs)
        order = walk(roots, lambda node: () if node in inside else node.args, self._since)
        enlarged = recomputing.choose(walk(roots), {*inside, *stages.stored}).enlarged

        if stages.unit.host.device.repeats_plans:
            for product in order:
                if (
                    type(product) is Product
                    and source_of(product.right).size >= product.right.size
                    and product.right not in inside
                    and product.right.serial < self._since
                ):
                    self._with_columns_last(product)
                    inside.add(product.right)

        def stays(node: Node) -> bool:
            is_free = type(node) in (Constant, Iota, Reshape) or (type(node) is View and not node.indices)
            is_cheap = type(node) is Map and node.size == 1
            is_fused = stages.unit.host.device.fuses and (is_free or is_cheap or node in enlarged)
            return node not in stages.stored and (is_fused or type(node) is Constant or node.serial >= self._since)

        read = walk(roots, lambda node: node.args if node not in inside and stays(node) else ())
        kept = [node for node in read if node not in inside and not stays(node)]
        with context.building():  # to store a half type would round it
            widened = [node if node in stages.stored else cast(node, node.dtype.working) for node in kept]
        for node, wide, buffer in zip(kept, widened, stages.buffers_of(widened), strict=True):
            self.own(wide, stages.layouts[buffer], buffer in stages.numbers)
            self._inputs[node] = cast(self._inputs[wide], node.dtype)
            self.takes.append(buffer)

    def unit(self, nodes: Sequence[Node], into: Sequence[int | None]) -> CompilationUnit:
        """Its new arrays are packed by rows."""
        unit, layouts = self._stages.unit, list(self.layouts)
        pairs = zip(substitute(nodes, self._inputs), into, strict=True)
        outputs = [Output(y, order=tuple(range(y.ndim)) if at is None else None, into=at) for y, at in pairs]
        graph = specialise(Graph(None, outputs), Target(unit.host.destination, layouts, True))
        return CompilationUnit(
            unit.op,
            unit.host,
            graph,
            Apply(None, outputs),
            layouts,
            frozenset(self._numbers),
            owns_written=True,
            may_fall_back=self.may_fall_back,
        )


def indented(heading: str, plans: Sequence[Plan], code: bool) -> str:
    return "\n".join([heading, *[f"  {line}" for plan in plans for line in plan.explain(code).splitlines()]])


def heading(loop: Loop, where: str) -> str:
    length = loop.course.length
    return f"repeat {'while a condition holds' if length is None else f'{length} times'}, from {where}:"


def updates_a_part(carry: Carry) -> bool:
    """Whether a step writes to less than half of the carry, which should then stay where it is."""
    node: Node = carry.next
    written = 0
    while isinstance(node, Scatter):
        written += node.updates.size
        node = node.base
    return node is carry.variable and 2 * written < node.size


def blank_stacks(loop: Loop, step: Step) -> list[Node]:
    return [shapes.blank((loop.course.length or 0, *y.shape), y.dtype) for y in step.stacked]
