"""The memory of an array that a function has made for itself, on its way from real to traced."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opwright.frontend.arrays import refuse_real_target
from opwright.frontend.numpy import layouts
from opwright.frontend.numpy.operands import strong
from opwright.ir import context, shapes, traced
from opwright.ir.node import Node
from opwright.ir.refusals import refuse
from opwright.ir.traced import Variable

SMALL = 16  # elements. Up to here an array is data, and its extents are never symbolic.


class Formula(NamedTuple):
    make: Callable[[], Any]  # gives a new real array
    steps: int = 1


class _Lease:
    """The base of a real view that other code has been given. It lives as long as any view of that does."""

    def __init__(self, array: Any) -> None:
        self.array, self.__array_interface__ = array, array.__array_interface__


class _Root(Variable):
    __slots__ = ("leases",)
    leases: weakref.WeakSet[_Lease]

    def replace(self, value: Node) -> None:
        if self.leases:
            refuse("Writing a traced value to an array that other code has a view of", "give that code a copy")
        super().replace(value)


class Memory:
    """What an array and its views share. It is in one of these states:

    | State   | `array` | `root`                                       |
    |---------|---------|----------------------------------------------|
    | formula | None    | holds the formula's node                     |
    | real    | real    | None                                         |
    | frozen  | either  | has traced views, so every write is traced   |
    | traced  | stale   | has been written                             |
    """

    def __init__(self, array: Any = None, formula: Formula | None = None) -> None:
        self.array, self.formula = array, formula
        self.trace, self.serial = context.current().identity, traced.next_serial()
        context.current().box.has_made_arrays = True
        self.root: Variable | None = None
        self.first: Node | None = None  # what the root held at first
        self.is_frozen = False
        self.leases: weakref.WeakSet[_Lease] = weakref.WeakSet()

    def start(self, node: Node) -> Variable:
        root = self.root = _Root(node)
        self.first, root.serial, root.leases = node, self.serial, self.leases
        return root

    @property
    def is_concrete(self) -> bool:
        return self.root is None or self.root.latest is self.first

    @property
    def is_current(self) -> bool:
        """False once it has outlived its trace, when it is only a real array."""
        return context.is_tracing() and self.trace is context.current().identity

    @property
    def is_locked(self) -> bool:
        """Whether a write must be traced. One by a step of `ow.scan` or its kin to older memory is then refused."""
        return self.is_frozen or (self.is_current and self.serial < context.current().step_began)

    def real(self) -> Any:
        if self.formula:
            self.array, self.formula = self.formula.make(), None
            self.root = self.root if self.is_frozen else None
        return self.array

    def leased(self, view: Any) -> Any:
        """A real view for other code, which would not see a traced write."""
        self.leases.add(lease := _Lease(view))
        return np.asarray(lease).view(view.dtype, type(view))

    def freeze(self) -> Variable:
        if not self.is_current:
            refuse_real_target()
        self.is_frozen = True
        if self.root is None:
            layouts.note_array(self.start(snapshot(self.array)), self.array)
        assert self.root is not None
        return self.root


def snapshot(array: Any) -> Node:
    """What a real array holds now."""
    if array.size > SMALL and array.flags.forc:
        elements = array.reshape(-1, order="A").view(np.uint8).reshape(array.size, -1)
        if (elements[0] == elements[-1]).all() and (elements[1:] == elements[:-1]).all():
            return shapes.broadcast_to(strong(array.flat[0]), array.shape)
    return context.current().capture(array)
