"""Discrete Fourier transforms by an array library's own routines. They are linear, so each rule is a transform too.

A result is divided by the number of points to the given `power`, which is 0, 1/2 or 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opwright.dtypes import DType
from opwright.ir import shapes
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Rule
from opwright.ir.node import Node
from opwright.ops import hosted
from opwright.ops.composites import choose
from opwright.ops.logic import equal


def _linear(value: Node, x: Node, forward: Callable[[Node], Node], adjoint: Callable[[Node, Node], Node]) -> Node:
    """`adjoint` is given a cotangent and the operand."""
    rule = Rule(
        lambda _, tangents: None if tangents[0] is None else forward(tangents[0]),
        lambda y, cotangent: [adjoint(cotangent, y.operands[0])],
    )
    return Derived(value, [x], rule)


def _mirrored_scaled(half: Node, axis: int, points: int, factor: float) -> Node:
    """Scales the terms of half a spectrum that also stand for their mirror images."""
    position = shapes.iota(half.shape, half.ndim + axis)
    return choose(equal(position, 0) | equal(2 * position, points), half, half * factor)


@dataclass(frozen=True)
class Fourier:
    library: str
    axes: tuple[int, ...]  # counted from the end, each once. A real transform halves the last of them.
    power: float

    @staticmethod
    def along(library: str, x: Node, axes: Sequence[int], power: float) -> Fourier:
        return Fourier(library, tuple([axis - x.ndim for axis in shapes.checked_axes("fft", axes, x.ndim)]), power)

    def _call(self, name: str, x: Node, last: int, dtype: DType, **options: Any) -> Node:
        if not last or not all(x.shape[axis] for axis in self.axes):
            raise ValueError(f"{name}: there are no points along the axes {self.axes} of the shape {x.shape}")
        shape = tuple([last if axis - x.ndim == self.axes[-1] else n for axis, n in enumerate(x.shape)])
        return hosted.call(self.library, name, [x], [(shape, dtype)], axes=self.axes, power=self.power, **options)[0]

    def complex(self, x: Node, is_inverse: bool) -> Node:
        """A real x stays real, since a library may then do half the work."""
        value = self._call("ifft" if is_inverse else "fft", x, x.shape[self.axes[-1]], x.dtype.paired)
        return _linear(value, x, lambda t: self.complex(t, is_inverse), lambda ct, _: self.complex(ct, not is_inverse))

    def of_real(self, x: Node) -> Node:
        def adjoint(cotangent: Node, x: Node) -> Node:
            points = x.shape[self.axes[-1]]
            return self.to_real(_mirrored_scaled(cotangent, self.axes[-1], points, 0.5), points)

        return _linear(self._call("rfft", x, x.shape[self.axes[-1]] // 2 + 1, x.dtype.paired), x, self.of_real, adjoint)

    def to_real(self, x: Node, points: int) -> Node:
        """x has `points // 2 + 1` terms along the last of the axes."""
        x, is_odd = cast(x, x.dtype.paired), bool(points % 2)

        def count(half: Node) -> int:
            return 2 * (half.shape[self.axes[-1]] - 1) + is_odd

        return _linear(
            self._call("irfft", x, points, x.dtype.part, is_odd=is_odd),
            x,
            lambda t: self.to_real(t, count(t)),
            lambda cotangent, x: _mirrored_scaled(self.of_real(cotangent), self.axes[-1], count(x), 2),
        )
