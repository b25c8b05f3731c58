"""A nest's values and addresses at one of its points."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from opwright.backends.gpu.dialect import stored_name, type_name
from opwright.backends.gpu.printer import Printer, outside_loops
from opwright.backends.gpu.source import Source
from opwright.compiler.dependence import bit_mask, dependence
from opwright.compiler.loops import Loops
from opwright.compiler.passed import passer
from opwright.dtypes import BOOL, DType
from opwright.ir.nest import Address, Buffer
from opwright.ir.sizes import SMALL
from opwright.maths.scalar import Value, walk


def axes_mask(axes: Sequence[int]) -> int:
    return sum(1 << axis for axis in axes)


def changes(loops: Loops, roots: Sequence[Value]) -> dict[Value, int]:
    """For each value, a bit for each axis along which it changes."""
    moving = [bit_mask(read.strides) for read in loops.reads]
    return dependence(roots, lambda value: moving[value.attr])


def _from_word(word: str, dtype: DType) -> str:
    return f"as_{type_name(dtype)}((u{dtype.bits}){word})" if dtype.is_float else word


class Body:
    """`point` holds the C expression of the position along each axis. `numbers` are the inputs passed by value."""

    def __init__(self, source: Source, loops: Loops, numbers: Container[Buffer | None]) -> None:
        self.source, self.loops = source, loops
        self.print = Printer(source, self._leaf)
        self._passed = passer(loops.reads, numbers)
        self.values = [*map(self.expanded, loops.nest.values)]
        self.masks = changes(loops, self.values)
        self.eager = walk(self.values, (), outside_loops)
        self.point = ["0"] * len(loops.extents)
        self.guard = ""  # if set, the condition under which the point exists, and so may be read
        self._first_offsets: dict[Address, int] = {}

    def expanded(self, value: Value) -> Value:
        """What the printer knows one of the nest's own values as."""
        return self.print.expand(self._passed(self.print.expand(value)))

    def printed(self, values: Iterable[Value]) -> list[str]:
        return [self.print(self.expanded(value)) for value in values]

    def extent(self, axis: int) -> str:
        return self.source.word(self.loops.extents[axis], (self, axis))

    def move(self, axes: Sequence[int], position: str) -> None:
        """Go to a row-major position in the box of some axes."""
        point = self.source.unflattened(position, [self.extent(axis) for axis in axes])
        for axis, name in zip(axes, point, strict=True):
            self.point[axis] = name

    def hoist(self, axes: Sequence[int]) -> None:
        """Print whatever changes only along `axes`."""
        for value in self.eager:
            if not self.masks[value] & ~axes_mask(axes):
                self.print(value)

    def _distance(self, distance: int, unit: int, key: object) -> str:
        """A few elements are written into the code, where they cost nothing."""
        is_near = abs(distance) <= SMALL * unit and not distance % unit
        return str(distance) if is_near else self.source.word(distance, (self, "distance", key))

    def address(self, address: Address, indices: Sequence[Value] = ()) -> str:
        """A pointer to bytes, or without a buffer the position itself."""
        family, unit = address._replace(offset=0), address.buffer.dtype.itemsize if address.buffer else 1
        first = self._first_offsets.setdefault(family, address.offset)
        terms = [self.source.word(first, (self, family)), self._distance(address.offset - first, unit, address)]
        steps = [
            *zip(self.point, address.strides, strict=True),
            *zip(map(self.print, indices), address.indirect, strict=True),
        ]
        for position, (name, stride) in enumerate(steps):
            if stride:
                terms.append(f"{name} * {self._distance(stride, unit, (family, position))}")
        return " + ".join([self.source.buffer(address.buffer), *terms] if address.buffer else terms)

    def element(self, address: Address, indices: Sequence[Value] = ()) -> str:
        assert address.buffer is not None
        return element_at(self.address(address, indices), address.buffer.dtype)

    def _leaf(self, value: Value) -> str:
        if value.op == "number":
            word = self.source.word(self.loops.nest.numbers[value.attr], (self, "number", value.attr))
            return _from_word(word, value.dtype)
        if value.op == "passed":
            return _from_word(self.source.number(value.attr, value.dtype), value.dtype)
        read = self.loops.reads[value.attr]
        if read.buffer is None:
            return self.address(read, value.args)
        element = self.element(read, value.args) + (" != 0" if value.dtype is BOOL else "")
        return f"{self.guard} ? {element} : 0" if self.guard else element


def element_at(pointer: str, dtype: DType) -> str:
    return f"*(GLOBAL {stored_name(dtype)}*)({pointer})"
