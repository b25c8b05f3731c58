"""How a view is read from the array whose memory it shares, and how a write to it changes that array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from opwright.ir import shapes
from opwright.ir.elementwise import from_parts
from opwright.ir.kinds import Derived, Reshape, View
from opwright.ir.node import OPS, Node, Pick, Shape
from opwright.ir.refusals import refuse


class Access(NamedTuple):
    """A kind of view that the nodes do not show."""

    read: Callable[[Node], Node]  # given the base's value
    write: Callable[[Node, Node], Node]  # the base's new value, given its old one and the view's new one


PARTS = {
    "real": Access(lambda z: OPS["real"](z), lambda z, new: from_parts(new, OPS["imag"](z))),
    "imag": Access(lambda z: OPS["imag"](z), lambda z, new: from_parts(OPS["real"](z), new)),
}
# One step from an array to a view of it. A node stands for the same operation on another first argument.
Step: TypeAlias = Access | Node


def _unknown(*_: Node) -> Node:
    refuse("Writing to an array that shares its memory in this way", "write to a copy")


def steps_between(base: Node, view: Node) -> list[Step]:
    """The steps by which `view` was computed from `base`."""
    steps: list[Step] = []
    while view is not base:
        if not isinstance(view, View | Reshape | Derived):
            return [Access(_unknown, _unknown)]
        steps.append(view)
        view = view.args[0]
    return steps[::-1]


def _composed(inner: View, outer: View) -> View:
    """One view that reads what `outer` reads of `inner`. The index arrays of `inner` have one element."""
    given = dict(zip([axis for axis, pick in enumerate(outer.picks) if pick.indirect], outer.indices, strict=True))
    picks, indices, own = [], [], iter(inner.indices)
    for pick in inner.picks:
        if pick.indirect:
            indices.append(shapes.reshape(next(own), ()))
        elif pick.axis in given:
            index, is_plain = given[pick.axis], pick.offset == 0 and pick.step == 1
            indices.append(index if is_plain else OPS["where"](index < 0, index, pick.offset + pick.step * index))
            pick = Pick(indirect=True)
        elif pick.axis is not None:
            along = outer.picks[pick.axis]
            pick = Pick(pick.offset + pick.step * along.offset, along.axis, pick.step * along.step)
        picks.append(pick if pick.axis is not None else pick._replace(step=1))
    return View(outer.shape, (inner.source, *indices), tuple(picks))


def joined(first: Sequence[Step], second: Sequence[Step]) -> list[Step]:
    """With neighbouring views as one, so that a write through them is one scatter."""
    steps = list(first)
    for step in second:
        last = steps[-1] if steps else None
        if type(last) is View and type(step) is View and _can_compose(last, step):
            steps[-1] = _composed(last, step)
        elif type(last) is Reshape and type(step) is Reshape:
            steps[-1] = Reshape(last.source, step.shape)
        else:
            steps.append(step)
    return steps


def _can_compose(inner: View, outer: View) -> bool:
    """An index along an axis that `inner` has added would be lost, and with it whether it is in range."""
    followed = {pick.axis for pick in inner.picks}
    keeps_indices = all(axis in followed for axis, pick in enumerate(outer.picks) if pick.indirect)
    return keeps_indices and all(index.size == 1 for index in inner.indices)


def _read(step: Step, base: Node) -> Node:
    return step.read(base) if isinstance(step, Access) else step.with_args((base, *step.args[1:]))


def read(steps: Sequence[Step], base: Node) -> Node:
    for step in steps:
        base = _read(step, base)
    return base


def _inverse(view: View, shape: Shape) -> list[Pick] | None:
    """The picks that undo a view which has each element of its source once."""
    inverse = [Pick()] * view.ndim
    for axis, (pick, extent) in enumerate(zip(view.picks, shape, strict=True)):
        if pick.indirect or extent != (1 if pick.axis is None else view.shape[pick.axis]):
            return None
        if pick.axis is not None and extent != 1:
            if inverse[pick.axis].axis is not None:
                return None
            inverse[pick.axis] = pick._replace(axis=axis)  # the step is 1 or -1
    return (
        inverse if all(pick.axis is not None or n == 1 for pick, n in zip(inverse, view.shape, strict=True)) else None
    )


def _write(step: Step, base: Node, new: Node) -> Node:
    if isinstance(step, Access):
        return step.write(base, new)
    if not isinstance(step, View):
        return shapes.reshape(new, base.shape)
    if not new.size or not base.size:
        return base
    if (inverse := _inverse(step, base.shape)) is None:
        return shapes.scatter(base, new, step.picks, "set", step.indices)
    is_same = shapes.are_equal(new.shape, base.shape) and all(
        p.axis in (None, i) and p.step == 1 for i, p in enumerate(inverse)
    )
    return new if is_same else shapes.view(new, inverse, base.shape)


def written(steps: Sequence[Step], base: Node, new: Node) -> Node:
    """What `base` holds once its view holds `new`."""
    bases = [base]
    for step in steps[:-1]:
        bases.append(_read(step, bases[-1]))
    for step, old in zip(steps[::-1], bases[::-1], strict=False):
        new = _write(step, old, new)
    return new
