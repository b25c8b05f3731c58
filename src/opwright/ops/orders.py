"""The order in which several arrays are multiplied. NumPy's `einsum_path` chooses it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opwright.ir.node import Shape
from opwright.symbolic.size import example

# As in NumPy, each step takes the arrays at some positions out of the list, and puts their product at its end.
Path: TypeAlias = Sequence[Sequence[int]]

_MOST_SEARCHED = 5  # Trying every order takes factorial time, so more arrays than this get the greedy one.
_MOST_LABELS = 52  # NumPy has a letter for each.
_LONGEST_EXACT = 16  # No extent as short as this is symbolic.


def _rounded_up(extent: int) -> int:
    """To one of 24, 32, 48, 64 and so on.

    The order decides the bits, so it must not depend on the size for which a plan happened to be made. One that is
    chosen for rounded extents holds for all that round alike.
    """
    if extent <= _LONGEST_EXACT:
        return max(extent, 1)
    step: int = 1 << (example(extent) - 1).bit_length() - 2
    above: int = -(-example(extent) // step) * step
    _ = above - step < extent <= above  # Each comparison leaves a guard.
    return above


def path_for(shapes: Sequence[Shape], kept: int, optimize: Any) -> Path:
    """For arrays of one rank, whose product is summed over all but the first `kept` axes. `optimize` is NumPy's."""
    if not optimize or len(shapes) < 3 or len(shapes[0]) > _MOST_LABELS:
        return [range(len(shapes))]
    if optimize is True:
        optimize = "optimal" if len(shapes) <= _MOST_SEARCHED else "greedy"
    if isinstance(optimize, str):
        optimize = optimize, sys.maxsize  # NumPy's own limit on memory would rule out cheap orders.
    if optimize[0] == "einsum_path":
        given: Path = optimize[1:]
        return given
    arguments: list[Any] = []
    for shape in shapes:
        axes = [axis for axis, extent in enumerate(shape) if extent != 1]
        arguments += [np.broadcast_to(False, [_rounded_up(shape[axis]) for axis in axes]), axes]
    result = [axis for axis in range(kept) if any(shape[axis] != 1 for shape in shapes)]
    chosen: Path = np.einsum_path(*arguments, result, optimize=optimize)[0][1:]
    return chosen
