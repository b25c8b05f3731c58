"""A write, or the transpose of a view. It is always the effect of a nest, which `compiler/lower.py` makes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from opwright.dtypes import INT64
from opwright.ir import affine, shapes
from opwright.ir.cotangents import Cotangent, Totals, moved
from opwright.ir.kinds.view import View, batched_picks, inverse_picks, pick_faults, plain_picks
from opwright.ir.node import OPS, Node, Pick, Tangents

if TYPE_CHECKING:
    from opwright.ir.batching import Batch

_LINEAR = ("sum", "place", "set")


class Scatter(Node):
    """`base`, with `updates` combined into the elements that a view with the same picks and indices would read.

    `combine` is sum, max, min, set, or place: a sum with elements that are known to be 0. Where several updates set
    one element, the last in row-major order wins.
    """

    __slots__ = ("combine", "picks")
    kind, is_stored = "scatter", True

    def __init__(self, args: tuple[Node, ...], picks: tuple[Pick, ...], combine: str) -> None:
        Node.__init__(self, args[0].shape, args[0].dtype, args)
        self.picks, self.combine = picks, combine

    @property
    def base(self) -> Node:
        return self.args[0]

    @property
    def updates(self) -> Node:
        return self.args[1]

    @property
    def indices(self) -> tuple[Node, ...]:
        return self.args[2:]

    @property
    def label(self) -> Hashable:
        return self.picks, self.combine

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return Scatter(args, self.picks, self.combine)

    def faults(self) -> Iterator[str]:
        yield from pick_faults(self.picks, self.shape, self.updates.shape, self.indices)
        if self.combine not in (*_LINEAR, "max", "min"):
            yield f"it cannot combine by {self.combine}"
        if self.updates.dtype.working is not self.dtype.working:
            yield "its updates have another type"

    def simplified(self) -> Node:
        if not self.updates.size:
            return self.base
        if self.indices and (direct := affine.folded(self)) is not self:
            return direct.simplified()
        return self._simplified_set() if self.combine == "set" else self

    def _simplified_set(self) -> Node:
        updates = self.updates
        if overwritten := [axis for axis in self.meeting_axes() if axis not in self._indexed_axes()]:
            last = [Pick(n - 1) if axis in overwritten else Pick(0, axis) for axis, n in enumerate(updates.shape)]
            updates = shapes.view(updates, last, shapes.reduced_shape(updates.shape, overwritten)).simplified()
        picks = plain_picks(self.picks, updates.shape)
        if updates.dtype is self.dtype and (inverse := inverse_picks(picks, self.shape, updates.shape)) is not None:
            return shapes.view(updates, inverse, self.shape).simplified()
        simple = Scatter((self.base, updates, *self.indices), picks, "set")
        return self.base if simple._changes_nothing() else simple

    def _changes_nothing(self) -> bool:
        """Whether it sets what is there already, as the last step of `x[i] += y` does."""
        base, updates = self.base, self.updates
        if type(updates) is View and updates.args == (base, *self.indices):
            return plain_picks(updates.picks, updates.shape) == plain_picks(self.picks, updates.shape)
        return type(base) is Scatter and base.args[1:] == self.args[1:] and base.label == self.label

    def as_gather(self) -> Node:
        """A write, as a choice for each element between the base and the last update that reaches it."""
        shape, flat = self.updates.shape, shapes.reshape(self.updates, (self.updates.size,))
        numbers = shapes.reshape(shapes.iota(flat.shape, 0), shape)
        latest = shapes.scatter(shapes.constant(-1, INT64, self.shape), numbers, self.picks, "max", self.indices)
        chosen: Node = OPS["where"](
            latest < 0, self.base, shapes.view(flat, [Pick(indirect=True)], self.shape, [latest])
        )
        return chosen

    def _indexed_axes(self) -> set[int]:
        """The axes of the updates along which some index may change."""
        ndim = self.updates.ndim
        return {ndim - index.ndim + axis for index in self.indices for axis, n in enumerate(index.shape) if n != 1}

    def meeting_axes(self) -> list[int]:
        """The axes along which several updates may reach one element."""
        followed = {pick.axis for pick in self.picks}
        return [axis for axis, n in enumerate(self.updates.shape) if n != 1 and axis not in followed]

    def _winners(self) -> Node | None:
        """Which updates no later one overwrites, or None for all. They are found by scattering their numbers."""
        indexed, whole = self._indexed_axes(), self.updates.shape
        forms = [form for index in self.indices if (form := affine.affine(index)) and len(form.axes) == 1]
        distinct = {len(whole) + axis for form in forms for axis in form.axes}
        meeting = [axis for axis in self.meeting_axes() if axis not in distinct]
        if not meeting or not self.updates.size or not self.size:
            return None
        shape = tuple([n if axis in meeting or axis in indexed else 1 for axis, n in enumerate(whole)])
        numbers = shapes.iota(whole, meeting[0])
        for axis in meeting[1:]:
            numbers = numbers * whole[axis] + shapes.iota(whole, axis)
        picks = [pick if pick.indirect or pick.axis in indexed else Pick() for pick in self.picks]
        table = tuple([1 if pick == Pick() else n for pick, n in zip(picks, self.shape, strict=True)])
        latest = shapes.scatter(
            shapes.constant(0, INT64, table), shapes.broadcast_to(numbers, shape), picks, "set", self.indices
        )
        wins: Node = OPS["equal"](shapes.view(latest, picks, shape, self.indices), numbers)
        return wins

    def tangent(self, tangents: Tangents) -> Node | None:
        if self.combine not in _LINEAR:
            return super().tangent(tangents)
        given = [shapes.zeros_like(x) if t is None else t for t, x in zip(tangents[:2], self.args, strict=False)]
        return self.with_args((*given, *self.indices))

    def transpose(self, ct: Cotangent, totals: Totals) -> None:
        if self.combine not in _LINEAR:
            return super().transpose(ct, totals)
        if self.combine == "set" and self._changes_nothing():
            return totals.add(self.base, ct)
        if self.base in totals.active and self.combine != "set":
            totals.add(self.base, ct)
        if self.updates in totals.active:
            share = moved(ct, lambda x: shapes.view(x, self.picks, self.updates.shape, self.indices))
            if self.combine == "set" and (wins := self._winners()) is not None:
                share = Cotangent(OPS["where"](wins, share.value, 0), wins if share.mask is None else wins & share.mask)
            totals.add(self.updates, share)
        # This comes after the share has been read, so that it can be done in place.
        if self.base in totals.active and self.combine == "set":
            cleared = self.with_args((ct.value, shapes.zeros_like(self.updates), *self.indices))
            totals.add(self.base, Cotangent(cleared, ct.mask))

    def batched(self, batch: Batch) -> Node:
        base, updates = batch.of(self.base), batch.of(self.updates)
        indices = [batch.aligned(index, self.updates.ndim) for index in self.indices]
        return shapes.scatter(base, updates, [Pick(0, 0), *batched_picks(self.picks)], self.combine, indices)
