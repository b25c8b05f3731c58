"""The interface between Opwright and a device in another package. docs/devices.md is its guide.

The package names a function under the entry point group "opwright.devices". It returns a list of `Device`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from opwright.backends.capabilities import Capabilities

__all__ = ["PRIMITIVES", "VERSION", "Access", "Capabilities", "Device", "Instruction", "Kernel", "Program", "View"]

VERSION = 1

# Floating results are correctly rounded, and integers wrap. Half types are only loaded, bit-cast and stored.
PRIMITIVES = {
    "constant": "the number in the attribute",
    "argument": "the argument of the program at the position in the attribute",
    "load": "the element of the read at the position in the attribute; the operands are its indirect indices",
    "position": "as load, but the distance itself, for a read that has no buffer",
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b; integers round towards zero",
    "fma": "a * b + c, rounded once",
    "neg": "-a",
    "abs": "|a|",
    "sqrt": "the square root",
    "floor": "the greatest integer not above a",
    "rint": "the nearest integer, ties to even",
    "copysign": "|a| with the sign of b",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "shl": "a << b",
    "shr": "a >> b; signed types keep their sign",
    "lt": "a < b",
    "le": "a <= b",
    "eq": "a == b",
    "select": "b if a else c",
    "convert": "a in the instruction's type, as C converts; a float that an integer type cannot hold may give anything",
    "bitcast": "the bits of a as the instruction's type",
    "lookup": "table[a % len(table)], with the table in the attribute",
}


class Instruction(NamedTuple):
    op: str  # one of PRIMITIVES
    dtype: str
    operands: tuple[int, ...]  # positions of earlier instructions
    attribute: Any


class Program(NamedTuple):
    """Straight-line code for one point."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]


class Access(NamedTuple):
    """The element that lies offset + sum(point * strides) + sum(indices * indirect) bytes into a buffer."""

    buffer: int | None  # a position among those that the kernel is run with
    dtype: str
    offset: int
    strides: tuple[int, ...]
    indirect: tuple[int, ...]


class Kernel(NamedTuple):
    """`body` runs at every point of the box `extents`, in any order. What becomes of its results depends on `kind`.

    store: each goes to its write. reduce: those of points that differ only along the `reduced` axes are combined by
    `merge`, in any fixed order, and go to the writes. scatter: the first is combined by `merge` into the element of the
    write whose indirect indices are the others, unless one of them is -1. require: the kernel fails if it is true.
    """

    kind: Literal["store", "reduce", "scatter", "require"]
    extents: tuple[int, ...]
    reduced: tuple[int, ...]
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    body: Program  # its arguments are the numbers that the kernel is run with
    merge: Program | None  # its arguments are one set of results and then another


class View(NamedTuple):
    """Where an array's elements are. Distances are in bytes."""

    memory: Any  # compared with ==, to find overlaps
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class Device(Protocol):
    """Its arrays have `shape` and `dtype`, and their class has the device as `__opwright_device__`."""

    version: int  # the VERSION that it was written for
    capabilities: Capabilities

    def allocate(self, size: int) -> Any:
        """Memory, which is freed when nothing refers to it."""

    def array(self, view: View) -> Any: ...

    def view(self, array: Any) -> View: ...

    def write(self, memory: Any, data: bytes) -> None: ...

    def read(self, memory: Any, offset: int, size: int) -> bytes: ...

    def compile(self, kernel: Kernel) -> Callable[[Sequence[tuple[Any, int]], Sequence[float]], bool | None]:
        """A function of the buffers, each as (memory, offset), and the numbers. It returns True if the kernel fails."""

    def synchronize(self) -> None: ...
