"""Sums of products that are too thin for a `Product` node, such as a matrix times a vector."""

from __future__ import annotations

from collections.abc import Sequence

from opwright.ir import shapes
from opwright.ir.cotangents import Cotangent, unbroadcast
from opwright.ir.differentiate import sum_of
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Rule
from opwright.ir.node import Node, Tangents
from opwright.ops import reducers
from opwright.ops.arithmetic import where
from opwright.ops.reduction import total


def dot_total(a: Node, b: Node, axes: Sequence[int]) -> Node:
    """The sum of a * b over some axes, which stay. The two have one rank and type, but half types give float32."""
    if not axes:
        product: Node = a * b
        return product
    if not (a.dtype.is_float and a.size and b.size):
        return total(a * b, tuple(axes))
    a, b = cast(a, a.dtype.working), cast(b, b.dtype.working)
    return Derived(reducers.DOT(axes, a, b)[0], [a, b], _rule(axes))


def _rule(axes: Sequence[int]) -> Rule:
    def jvp(y: Derived, tangents: Tangents) -> Node | None:
        pairs = zip(tangents, y.operands[::-1], strict=True)
        return sum_of([dot_total(t, other, axes) for t, other in pairs if t is not None])

    def vjp(y: Derived, ct: Node) -> list[Node]:
        a, b = y.operands
        return [_share(ct, a, b), _share(ct, b, a)]

    def masked_vjp(y: Derived, ct: Cotangent) -> list[Cotangent]:
        a, b = y.operands
        return [_masked_share(ct, a, b), _masked_share(ct, b, a)]

    return Rule(jvp, vjp, masked_vjp=masked_vjp)


def _share(ct: Node, operand: Node, other: Node) -> Node:
    spread = [axis for axis, (m, n) in enumerate(zip(operand.shape, other.shape, strict=True)) if m == 1 and n != 1]
    return shapes.broadcast_to(dot_total(ct, other, spread), operand.shape)


def _masked_share(ct: Cotangent, operand: Node, other: Node) -> Cotangent:
    """A result that no `where` selected adds exactly 0, even if the other factor is infinite or NaN."""
    assert ct.mask is not None
    share = _share(ct.value, operand, where(ct.mask, other, 0))
    if not ct.mask.shape:
        return Cotangent(share, ct.mask)
    mask = shapes.broadcast_to(ct.mask, ct.value.shape)
    reached = tuple([1 if m == 1 else n for m, n in zip(operand.shape, mask.shape, strict=True)])
    return Cotangent(share, unbroadcast(mask, reached))
