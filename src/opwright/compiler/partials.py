"""The nest that finishes a reduction whose parts were reduced apart."""

from __future__ import annotations

from collections.abc import Sequence

from opwright.compiler.loops import Loops
from opwright.ir.nest import Address, Buffer, Effect, Nest
from opwright.ir.reducer import Reducer, merging
from opwright.maths.scalar import Value


def merging_loops(reducer: Reducer, partials: Sequence[Buffer], states: Sequence[Buffer]) -> Loops:
    """Each row of a partial buffer is laid out as its state is."""
    extents = partials[0].shape
    values = tuple([Value("load", state.dtype, (), i) for i, state in enumerate(states)])
    nest = Nest(extents, frozenset([0]), Effect("reduce", merging(reducer)), values, [], [], cost=reducer.cost)
    reads = [Address(p, 0, (extents[1] * p.dtype.itemsize, p.dtype.itemsize), ()) for p in partials]
    writes = [Address(state, 0, (0, state.dtype.itemsize), ()) for state in states]
    return Loops(nest, list(extents), [True, False], [None, 0], reads, writes)
