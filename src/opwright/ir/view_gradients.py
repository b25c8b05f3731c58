"""The transpose of a view: another view, a comparison with its indices, or failing those a scatter."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opwright.dtypes import BOOL, INT32
from opwright.ir import shapes
from opwright.ir.cotangents import Cotangent, Totals, gathered, moved
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node, Pick, Shape


def _inverse(picks: Sequence[Pick], source: Shape, shape: Shape) -> list[Pick] | None:
    """The picks that undo a view, if it reads every element once."""
    inverse = [Pick()] * len(shape)
    for axis, (pick, extent) in enumerate(zip(picks, source, strict=True)):
        if pick.indirect or extent != (1 if pick.axis is None else shape[pick.axis]):
            return None
        if pick.axis is not None and extent > 1:
            if inverse[pick.axis].axis is not None:
                return None
            inverse[pick.axis] = pick._replace(axis=axis)  # the step is 1 or -1
    return inverse


def _by_comparison(node: Node, ct: Cotangent) -> Cotangent | None:
    """The transpose of a view of one element from each row, as elementwise work that fuses with what follows."""
    source, *indices = node.args
    picks: Sequence[Pick] = node.attr
    rows: dict[int | None, int] = {}  # for an axis of the view, the first axis of the source that it runs along
    for axis, pick in enumerate(picks):
        if pick.axis is not None and node.shape[pick.axis] != 1:
            if pick != Pick(0, pick.axis) or node.shape[pick.axis] != source.shape[axis]:
                return None
            rows.setdefault(pick.axis, axis)
    shape = tuple(n if axis in rows.values() else 1 for axis, n in enumerate(source.shape))
    if not rows or node.size != math.prod(shape) or max(source.shape) > INT32.largest:
        return None

    def by_row(x: Node) -> Node:
        whole = shapes.broadcast_to(x, node.shape)
        return shapes.view(whole, [Pick(0, rows.get(axis)) for axis in range(node.ndim)], shape)

    hit, given = None, iter(indices)
    for axis, pick in enumerate(picks):
        if pick.indirect:
            wanted = by_row(cast(next(given), INT32))
        elif shape[axis] == source.shape[axis]:
            continue
        elif pick.axis in rows:  # a diagonal
            wanted = shapes.iota(source.shape, rows[pick.axis], INT32)
        else:
            wanted = shapes.constant(pick.offset, INT32)
        found = OPS["equal"](shapes.iota(source.shape, axis, INT32), wanted)
        hit = found if hit is None else hit & found
    if hit is None:
        return None
    return Cotangent(OPS["where"](hit, by_row(ct.value), 0), None if ct.mask is None else hit & by_row(ct.mask))


def through_view(node: Node, ct: Cotangent, active: set[Node], totals: Totals) -> None:
    source, *indices = node.args
    picks: Sequence[Pick] = node.attr
    if not indices:
        used = {pick.axis for pick in picks}
        repeated = [axis for axis, n in enumerate(node.shape) if axis not in used and n != 1]
        ct = moved(ct, lambda x: gathered(x, repeated))
    if (inverse := _inverse(picks, source.shape, ct.value.shape)) is not None:
        totals.add(source, moved(ct, lambda x: shapes.view(x, inverse, source.shape)))
        return
    # Many comparisons would cost more than scatters do, unless those need an array that is too large.
    is_worthwhile = (indices and source not in totals.compared) or totals.is_enlarged(source)
    if is_worthwhile and ct.value.shape == node.shape and (share := _by_comparison(node, ct)):
        totals.compared.add(source)
        totals.add(source, share)
        return
    # Adding into the total so far keeps a loop over the rows of one array linear in its length.
    earlier = totals.get(source)
    base = earlier or Cotangent(shapes.zeros_like(source), shapes.constant(False, BOOL))
    if indices or not ct.value.size:
        value = shapes.scatter(base.value, ct.value, picks, "sum", indices)
    else:
        value = totals.with_piece(source, ct.value, picks)
    mask = None
    if ct.mask is not None and base.mask is not None:
        masks = shapes.broadcast_to(base.mask, source.shape), shapes.broadcast_to(ct.mask, ct.value.shape)
        mask = shapes.scatter(*masks, picks, "max", indices)
    totals[source] = Cotangent(value, mask)
