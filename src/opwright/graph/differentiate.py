"""Forward and reverse differentiation. Each rule is written for one direction and transposed for the other."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from opwright.dtypes import BOOL, INT32
from opwright.graph import shapes, sizes
from opwright.graph.elementwise import Elementwise, cast
from opwright.graph.node import OPS, Node, Pick, Shape, walk

Tangents: TypeAlias = Sequence["Node | None"]  # None is zero


@dataclass(frozen=True)
class Rule:
    """The derivative of a composite op, used in place of the derivative of its body."""

    jvp: Callable[[Node, Tangents], Node | None] | None = None  # (result, the operands' tangents)
    vjp: Callable[[Node, Node], Tangents] | None = None  # (result, its cotangent)
    only_moves: bool = False  # whether `vjp` only copies elements, and so can carry a mask too
    masked_vjp: Callable[[Cotangent], Sequence[Cotangent]] | None = None  # for a cotangent that has a mask
    # For an op with several results, made one after the other: all of them, and `vjp` for all their cotangents at once
    together: tuple[Sequence[Node], Callable[[Tangents], Tangents]] | None = None


def derived(result: Node, operands: Sequence[Node], rule: Rule) -> Node:
    return Node("derived", result.shape, result.dtype, (result, *operands), rule)


def with_tangent(result: Node, x: Node, tangent: Callable[[Node, Node], Node]) -> Node:
    """`result` as a function of x alone, with the derivative `tangent(t, result)`."""
    return derived(result, [x], Rule(lambda node, ts: None if ts[0] is None else tangent(ts[0], node)))


def stop_gradient(x: Node) -> Node:
    node = derived(x, (), Rule())
    node.number = x.number
    return node


def alias(x: Node) -> Node:
    """The same values as a node of their own, so that a derivative can be taken with respect to it alone."""
    node = Node("reshape", x.shape, x.dtype, (x,))
    node.number = x.number
    return node


def differentiable_args(node: Node) -> Sequence[Node]:
    if not node.dtype.is_inexact:
        return ()
    return node.args[1:] if node.op == "derived" else node.args


def _between(inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[list[Node], set[Node]]:
    """The nodes by which `outputs` depend on `inputs`, in order; and as a set, together with `inputs`."""
    active, order = set(inputs), []
    for node in walk(outputs, differentiable_args, min((x.serial for x in inputs), default=0)):
        if node not in active and not active.isdisjoint(differentiable_args(node)):
            active.add(node)
            order.append(node)
    return order, active


def _add(a: Node | None, b: Node) -> Node:
    return b if a is None else a + b


def _like(tangent: Node, node: Node) -> Node:
    return shapes.broadcast_to(cast(tangent, node.dtype), node.shape)


def _or_zeros(tangent: Node | None, node: Node) -> Node:
    return shapes.zeros_like(node) if tangent is None else tangent


def push_forward(inputs: Sequence[Node], tangents: Sequence[Node], outputs: Sequence[Node]) -> Tangents:
    known = dict(zip(inputs, tangents, strict=True))
    for node in _between(inputs, outputs)[0]:
        given = [known.get(operand) for operand in differentiable_args(node)]
        tangent = _tangent(node, given) if any(t is not None for t in given) else None
        if tangent is not None:
            known[node] = _like(tangent, node)
    return [known.get(output) for output in outputs]


def _tangent(node: Node, tangents: Tangents) -> Node | None:
    if node.op == "map":
        total = None
        for partial, t in zip(node.attr.partials, tangents, strict=False):
            if partial and t is not None:
                total = _add(total, partial(t, node, *node.args))
        return total
    if node.op == "derived":
        return node.attr.jvp(node, tangents) if node.attr.jvp else _transposed_vjp(node, tangents)
    linear = 2 if node.op == "scatter" else 1
    moved = map(_or_zeros, tangents[:linear], node.args)
    return node.with_args((*moved, *node.args[linear:]))


def _transposed_vjp(node: Node, tangents: Tangents) -> Node | None:
    probe = shapes.zeros_like(node)  # the rule is linear in it, so its value never matters
    pairs = zip(node.attr.vjp(node, probe), tangents, strict=True)
    seeds = [(share, Cotangent(t)) for share, t in pairs if share is not None and t is not None]
    found = _pull(seeds, [probe])[0]
    return found.value if found else None


class Cotangent(NamedTuple):
    """Where `mask` is false, no selected side of a `where` leads here, and `value` is exactly 0."""

    value: Node
    mask: Node | None = None  # broadcasts to the shape of `value`


def pull_back(outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    seeds = [(y, Cotangent(_like(t, y))) for y, t in zip(outputs, cotangents, strict=True) if y.dtype.is_inexact]
    found = _pull(seeds, inputs)
    return [ct.value if ct else shapes.zeros_like(x) for x, ct in zip(inputs, found, strict=True)]


class _Placed(NamedTuple):
    """A total that is so far only pieces which do not overlap, as the gradient of `split` is."""

    total: Node
    zeros: Node
    bounds: Sequence[tuple[int, int]]
    elements: int


class _Totals(dict[Node, Cotangent]):
    def __init__(self) -> None:
        self.compared: set[Node] = set()  # those that have had a share by way of `_by_comparison`
        self._enlarged: dict[Node, bool] = {}
        self._placed: dict[Node, _Placed] = {}

    def is_enlarged(self, node: Node) -> bool:
        if node not in self._enlarged and sizes.rank(node) > 1:
            order = walk([node])
            enlarged = sizes.enlarged(order, ())
            self._enlarged |= {each: each in enlarged for each in order}
        return self._enlarged.get(node, False)

    def with_piece(self, source: Node, piece: Node, picks: Sequence[Pick]) -> Node:
        """The total plus a piece, which is only stored where the total is known to be 0."""
        bounds, earlier = [pick.span(piece.shape) for pick in picks], self.get(source)
        zeros, elements = shapes.zeros_like(source), piece.size
        if earlier:
            placed = self._placed.get(source)
            pairs = list(zip(bounds, placed.bounds, strict=True)) if placed else []
            if not placed or placed.total is not earlier.value or all(a <= d and c <= b for (a, b), (c, d) in pairs):
                return shapes.scatter(earlier.value, piece, picks, "sum")
            bounds = [(min(a, c), max(b, d)) for (a, b), (c, d) in pairs]
            zeros, elements = placed.zeros, elements + placed.elements
        total = shapes.scatter(earlier.value if earlier else zeros, piece, picks, "place")
        self._placed[source] = _Placed(total, zeros, bounds, elements)
        if elements == source.size:
            zeros.op = "blank"  # only these pieces refer to it
        return total

    def add(self, node: Node, share: Cotangent) -> None:
        if earlier := self.get(node):
            mask = None if earlier.mask is None or share.mask is None else earlier.mask | share.mask
            share = Cotangent(earlier.value + share.value, mask)
        self[node] = share


def _pull(seeds: Sequence[tuple[Node, Cotangent]], inputs: Sequence[Node]) -> list[Cotangent | None]:
    order, active = _between(inputs, [node for node, _ in seeds])
    totals = _Totals()
    for node, seed in seeds:
        totals.add(node, seed)
    for node in reversed(order):
        if ct := totals.pop(node, None):
            _TRANSPOSES[node.op](node, ct, active, totals)
    return [totals.get(x) for x in inputs]


def _moved(ct: Cotangent, move: Callable[[Node], Node]) -> Cotangent:
    mask = None if ct.mask is None else move(shapes.broadcast_to(ct.mask, ct.value.shape))
    return Cotangent(move(ct.value), mask)


def _gathered(x: Node, axes: Sequence[int]) -> Node:
    """Undo a broadcast along `axes`, of a cotangent or of its mask."""
    total: Node = OPS["any" if x.dtype is BOOL else "sum"](x, tuple(axes), keepdims=True) if axes else x
    return total


def unbroadcast(x: Node, shape: Shape) -> Node:
    padded = (1,) * (x.ndim - len(shape)) + shape
    return shapes.reshape(_gathered(x, [i for i, n in enumerate(x.shape) if n != padded[i]]), shape)


def _through_map(node: Node, ct: Cotangent, active: set[Node], totals: _Totals) -> None:
    record: Elementwise = node.attr
    for position, (partial, arg) in enumerate(zip(record.partials, node.args, strict=False)):
        if partial is None or arg not in active:
            continue
        value, mask = record.pulled_back(position, ct.value, node, *node.args), ct.mask
        if mask is not None and not record.keeps_zeros:
            value = OPS["where"](mask, value, 0)
        if record.selects:
            chosen = node.args[0] if position == 1 else ~node.args[0]
            mask = chosen if mask is None else mask & chosen
        share = Cotangent(shapes.broadcast_to(cast(value, arg.dtype), node.shape), mask)
        if arg.shape != node.shape:
            share = _moved(share, lambda x: unbroadcast(x, arg.shape))  # noqa: B023  # called at once
        totals.add(arg, share)


def _through_reshape(node: Node, ct: Cotangent, active: set[Node], totals: _Totals) -> None:
    totals.add(node.args[0], _moved(ct, lambda x: shapes.reshape(x, node.args[0].shape)))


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


def _through_view(node: Node, ct: Cotangent, active: set[Node], totals: _Totals) -> None:
    source, *indices = node.args
    picks: Sequence[Pick] = node.attr
    if not indices:
        used = {pick.axis for pick in picks}
        repeated = [axis for axis, n in enumerate(node.shape) if axis not in used and n != 1]
        ct = _moved(ct, lambda x: _gathered(x, repeated))
    if (inverse := _inverse(picks, source.shape, ct.value.shape)) is not None:
        totals.add(source, _moved(ct, lambda x: shapes.view(x, inverse, source.shape)))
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


def _through_scatter(node: Node, ct: Cotangent, active: set[Node], totals: _Totals) -> None:
    base, updates, *indices = node.args
    if base in active:
        totals.add(base, ct)
    if updates in active:
        totals.add(updates, _moved(ct, lambda x: shapes.view(x, node.attr[0], updates.shape, indices)))


def _is_elementwise(y: Node, x: Node) -> bool:
    """Whether each element of y depends on that element of x and on no other."""
    order, active = _between([x], [y])
    return y in active and all(node.op == "map" for node in order) and y.shape == x.shape


def _through_all_results(node: Node, ct: Cotangent, active: set[Node], totals: _Totals) -> None:
    """The last of an op's results takes the cotangents of the others along, so that its rule runs once."""
    results, vjp = node.attr.together
    given = [ct if result is node else totals.pop(result, None) for result in results]
    seed = alias(ct.value)
    joints = vjp([seed if each is ct else each.value if each else None for each in given])
    has_one_mask = ct.mask is not None and sum(each is not None for each in given) == 1
    for operand, joint in zip(node.args[1:], joints, strict=True):
        if joint is not None and operand in active:
            if has_one_mask and _is_elementwise(joint, seed):
                totals.add(operand, Cotangent(OPS["where"](ct.mask, _like(joint, operand), 0), ct.mask))
            else:
                totals.add(operand, Cotangent(_like(joint, operand)))


def _through_rule(node: Node, ct: Cotangent, active: set[Node], totals: _Totals) -> None:
    rule: Rule = node.attr
    operands = node.args[1:]
    if rule.masked_vjp and ct.mask is not None:
        for operand, masked in zip(operands, rule.masked_vjp(ct), strict=True):
            if operand in active:
                totals.add(operand, masked)
        return
    if rule.together:
        _through_all_results(node, ct, active, totals)
        return
    if rule.vjp:
        masks: Tangents = [None] * len(operands)
        if ct.mask is not None and rule.only_moves:
            masks = rule.vjp(node, shapes.broadcast_to(ct.mask, node.shape))
        for operand, share, mask in zip(operands, rule.vjp(node, ct.value), masks, strict=True):
            if share is not None and operand in active:
                totals.add(operand, Cotangent(_like(share, operand), mask))
        return
    assert rule.jvp is not None
    probes = [shapes.zeros_like(operand) if operand in active else None for operand in operands]
    tangent = rule.jvp(node, probes)
    if tangent is not None:
        wanted = [(operand, probe) for operand, probe in zip(operands, probes, strict=True) if probe is not None]
        shares = _pull([(_like(tangent, node), ct)], [probe for _, probe in wanted])
        for (operand, _), found in zip(wanted, shares, strict=True):
            if found:
                totals.add(operand, found)


_TRANSPOSES = {
    "map": _through_map,
    "reshape": _through_reshape,
    "view": _through_view,
    "scatter": _through_scatter,
    "derived": _through_rule,
}
