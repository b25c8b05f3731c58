"""Fits a product to what follows: it skips what a mask rules out, and a pick from its rows needs no stored result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opwright.compiler.target import Target
from opwright.dtypes import BOOL
from opwright.ir import context, recomputing, shapes, sizes
from opwright.ir.cotangents import Cotangent
from opwright.ir.elementwise import Elementwise, floating
from opwright.ir.kinds import Constant, Input, Iota, Map, Product, View
from opwright.ir.kinds.view import by_comparison, inverse_picks
from opwright.ir.node import OPS, Node, Pick, walk
from opwright.ir.simplify import simplify
from opwright.maths.scalar import rarely

_COSTLY = 10  # instructions, which are worth a branch


class _Need(NamedTuple):
    """Only the elements of a node at which `mask` equals `truth` matter."""

    mask: Node
    truth: bool


def _needs(order: Sequence[Node], roots: Sequence[Node]) -> dict[Node, _Need | None]:
    """None stands for all elements."""
    needs: dict[Node, _Need | None] = dict.fromkeys(roots)
    for node in reversed(order):
        for position, arg in enumerate(node.args):
            need = None
            if type(node) is Map and shapes.are_equal(arg.shape, node.shape):
                need = _Need(node.args[0], position == 1) if node.record.selects and position else needs[node]
            needs[arg] = need if needs.get(arg, need) == need else None
    return needs


def _is_of_positions(mask: Node) -> bool:
    """Whether it is known before any product or reduction is."""
    return mask.ndim > 0 and all(type(node) in (Input, Iota, Constant, Map, View) for node in walk([mask]))


def _is_scattered(need: _Need) -> bool:
    """Whether it only leaves out where two arrays meet, as a row's label and the column do. No block is all of that."""
    mask = need.mask
    while type(mask) is View:
        mask = mask.source
    is_equality = type(mask) is Map and mask.record.name == ("not_equal" if need.truth else "equal")
    return is_equality and all(sizes.rank(arg) < sizes.rank(mask) and arg.size > 1 for arg in mask.args)


def _partial(view: View, need: _Need) -> Node | None:
    """The view of a product that computes only the blocks in which something is needed."""
    product = view.source
    inverse = inverse_picks(view.picks, product.shape, view.shape)
    if type(product) is not Product or inverse is None or not _is_of_positions(need.mask) or _is_scattered(need):
        return None
    mask = need.mask if need.truth else ~need.mask
    wanted = shapes.broadcast_to(mask, view.shape)
    order = walk([mask])
    # One that is too large to store must have all the product's axes, so that it can share the tiles.
    if any(type(node) is Map for node in order) and mask in recomputing.choose(order, ()).enlarged:
        wanted = wanted | shapes.constant(False, BOOL)
    args = product.left, product.right, shapes.view(wanted, inverse, product.shape)
    return view.with_args((Product(args, product.sides._replace(is_partial=True)),))


def _picked(view: View) -> Node | None:
    """One element from each row as a reduction, which can take the row tile by tile."""
    true = shapes.constant(True, BOOL, view.shape)
    found = by_comparison(view, Cotangent(true, true))
    if found is None or found.mask is None or not view.dtype.is_float:
        return None
    rows = [pick.axis if pick.axis is not None and view.shape[pick.axis] != 1 else None for pick in view.picks]
    if len(set(rows) - {None}) < sum(axis is not None for axis in rows):
        return None  # a diagonal
    along = tuple([axis for axis, row in enumerate(rows) if row is None])
    greatest = OPS["max"](OPS["where"](found.mask, view.source, -math.inf), along, keepdims=True)
    return shapes.view(greatest, [Pick(0, row) for row in rows], view.shape)


_where_any = Elementwise("where_any", rarely, floating)  # It computes its first side only if some lane takes that.


class _Masked(NamedTuple):
    """Values that are `kept` where `mask` holds, and elsewhere `filled`, which is the same along each row."""

    mask: Node
    kept: Node
    filled: Node


def _selected(node: Map) -> _Masked | None:
    mask, if_true, if_false = node.args
    found = _Masked(mask, if_true, if_false) if not if_false.ndim else _Masked(~mask, if_false, if_true)
    return found if not found.filled.ndim and shapes.are_equal(found.kept.shape, node.shape) else None


def _mapped(node: Map, known: Mapping[Node, _Masked]) -> _Masked | None:
    """For a function of masked values and of values that are the same along each row."""
    masks = {known[x].mask for x in node.args if x in known}
    if len(masks) != 1 or any(x not in known and x.ndim and x.shape[-1] != 1 for x in node.args):
        return None
    kept, filled = (tuple([known[x][side] if x in known else x for x in node.args]) for side in (1, 2))
    rows = shapes.broadcast_shapes(node.record.name, [x.shape for x in filled])
    return _Masked(masks.pop(), node.with_args(kept), Map(rows, node.dtype, filled, node.record))


def _skipping(roots: list[Node]) -> list[Node]:
    """Costly functions of a partial product, such as a softmax's, are skipped where a whole vector is masked."""
    partial: set[Node] = set()  # as far as its `where`
    masked: dict[Node, _Masked] = {}
    moved: dict[Node, Node] = {}
    for old in walk(roots):
        node = moved[old] = old.with_args(tuple([moved[arg] for arg in old.args])) if old.args else old
        follows = not partial.isdisjoint(node.args)
        if type(node) is Map and (
            found := _selected(node) if follows and node.record.selects else _mapped(node, masked)
        ):
            if node.cost() < _COSTLY:
                masked[node] = found
            else:
                moved[old] = Map(node.shape, node.dtype, (*found,), _where_any)
        elif (follows and type(node) in (Map, View)) or (type(node) is Product and node.sides.is_partial):
            partial.add(node)
    return [moved[root] for root in roots]


def fitted(roots: list[Node], target: Target) -> list[Node]:
    if target.destination.backend != "cpu":
        return roots
    order = walk(roots)
    views = [node for node in order if type(node) is View]
    has_masks = any(type(node) is Map and node.record.selects for node in order)
    needs = _needs(order, roots) if has_masks else {}
    gathers = any(view.indices for view in views)
    large = recomputing.from_products(order, recomputing.choose(order, set(roots)).enlarged) if gathers else ()
    readers = [arg for node in order for arg in node.args if type(arg) is Product] + roots
    moved: dict[Node, Node] = {}
    is_changed = False
    with context.building():
        for node in order:
            same = node.with_args(tuple([moved[arg] for arg in node.args])) if is_changed and node.args else node
            new = None
            if type(node) is View and type(same) is View:
                if node.indices and node.source in large:
                    new = _picked(same)
                elif (need := needs.get(node)) and type(node.source) is Product and readers.count(node.source) == 1:
                    new = _partial(same, need)
            moved[node], is_changed = same if new is None else new, is_changed or new is not None
        return simplify(_skipping([moved[root] for root in roots]), keeps_rules=False) if is_changed else roots
