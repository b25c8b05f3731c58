"""Which extents count as large.

What is fused depends only on which extents are small, so that a new size compiles nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from opwright.symbolic.size import assumed

if TYPE_CHECKING:
    from opwright.ir.node import Node, Shape

Span: TypeAlias = frozenset[int]  # axes, counted from the end so that broadcasting keeps their numbers

# An axis of at most this extent is small. It would not fill the widest vector of float32 more than once, so its
# extent may be compiled in, and it is never cut into tiles. No other threshold on an extent may be higher, or a new
# size above this one could need new code.
SMALL = 16
MOST_UNROLLED = 16  # elements of a reduction that is written out; each takes a copy of the operands' code
LONGEST_RUN = 64  # elements that a cumulative op's monoid combines before a carry takes its state over


def rank(node: Node) -> int:
    """How many large axes it has. Of two nodes, the one with fewer is taken to be far smaller."""
    return len(large_axes(node.shape))


def large_axes(shape: Shape) -> Span:
    return frozenset([axis - len(shape) for axis, extent in enumerate(shape) if assumed(extent) > SMALL])


def block_length(length: int, most_blocks: int, least: int) -> int:
    """For a cumulative op. With a power of two, the totals of equal elements are exact, and do not all err alike."""
    size = LONGEST_RUN
    while size < least or size * most_blocks < length:
        size *= 2
    return size
