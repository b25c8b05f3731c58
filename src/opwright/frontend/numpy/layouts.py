"""The order in memory that NumPy would give an array, which decides whether its `reshape` is a view or a copy.

Only roots have strides of their own, in `Variable.strides`. Most are packed by rows, and until a trace has met another
order nothing is worked out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opwright.dispatch.call import input_buffers
from opwright.ir import context, shapes
from opwright.ir.affine import Affine, affine
from opwright.ir.aliasing import Step
from opwright.ir.differentiate import original
from opwright.ir.kinds import Input, Reshape, View
from opwright.ir.node import Node, Shape
from opwright.ir.traced import Traced, Variable

Strides: TypeAlias = tuple[int, ...]  # in elements
UNKNOWN: Strides = ()  # for an array that has axes


def packed(shape: Shape, order: Sequence[int] | None = None) -> Strides:
    """`order` has the axes, outermost first."""
    order = range(len(shape)) if order is None else order
    return tuple([math.prod([shape[i] for i in order[order.index(axis) + 1 :]]) for axis in range(len(shape))])


def _reshaped(strides: Strides, source: Shape, target: Shape) -> Strides | None:
    """None if NumPy has to copy."""
    found = [0] * len(target)
    for merged, split in shapes.reshape_groups(source, target) if math.prod(source) else ():
        if any(strides[a] != strides[b] * source[b] for a, b in itertools.pairwise(merged)):
            return None
        stride = strides[merged[-1]]
        for axis in reversed(split):
            found[axis], stride = stride, stride * target[axis]
    return tuple(found)


def _merges_axes(step: Step) -> bool:
    groups = shapes.reshape_groups(step.source.shape, step.shape) if isinstance(step, Reshape) and step.size else []
    return any(len(merged) > 1 for merged, _ in groups)


def _followed(strides: Strides, steps: Iterable[Step]) -> Strides | None:
    for step in steps:
        if isinstance(step, View):
            along = [0] * step.ndim
            own = iter(step.indices)
            for pick, stride in zip(step.picks, strides, strict=True):
                if pick.indirect:  # an integer or a slice that moves with a run-time value
                    for axis, factor in (affine(next(own)) or Affine(0)).axes.items():
                        along[axis] += factor * stride
                elif pick.axis is not None:
                    along[pick.axis] += pick.step * stride
            strides = tuple(along)
        elif isinstance(step, Reshape):
            if (found := _reshaped(strides, step.source.shape, step.shape)) is None:
                return None
            strides = found
        elif isinstance(step, tuple):  # a part of complex numbers
            strides = tuple([2 * stride for stride in strides])
    return strides


def strides_of(variable: Variable) -> Strides:
    root = variable.root
    if root.strides == UNKNOWN:
        return UNKNOWN
    return _followed(packed(root.latest.shape) if root.strides is None else root.strides, variable.steps) or UNKNOWN


def is_packed(variable: Variable, order: str) -> bool | None:
    """By rows for "C" and by columns for "F", or None if that is not known."""
    shape, strides = variable.latest.shape, strides_of(variable)
    if shape and strides == UNKNOWN:
        return None
    wanted = packed(shape, None if order == "C" else range(len(shape))[::-1])
    return all(extent == 1 or a == b for extent, a, b in zip(shape, strides, wanted, strict=True))


def is_view(base: Variable, steps: Sequence[Step], needs_packed: bool) -> bool | None:
    """Whether NumPy takes these steps without copying, or None if that is not known. `ravel` `needs_packed`."""
    is_packed_by_rows = base.root is base and base.strides is None and not any(type(step) is View for step in steps)
    if is_packed_by_rows or not (needs_packed or any(map(_merges_axes, steps))):
        return True
    strides = strides_of(base)
    if strides == UNKNOWN and base.latest.ndim:
        return None
    found = _followed(strides, steps)
    return found is not None and not (needs_packed and found != (1,) and base.latest.size > 1)


def _order(strides: Strides, shape: Shape) -> list[int] | None:
    """Of the long axes, outermost first. NumPy's functions each have their own for a broadcast array, so it is None."""
    repeats = strides == UNKNOWN or any(stride == 0 and n != 1 for stride, n in zip(strides, shape, strict=True))
    return None if repeats else sorted([i for i, n in enumerate(shape) if n != 1], key=lambda i: -abs(strides[i]))


def _is_by_rows(strides: Strides, shape: Shape) -> bool:
    return len(shape) < 2 or ((order := _order(strides, shape)) is not None and order == sorted(order))


def is_by_rows(array: Any) -> bool:
    """Whether the axes of a real array lie in memory in their own order."""
    return array.flags.c_contiguous or _is_by_rows(array.strides, array.shape)


def set_strides(variable: Variable, strides: Strides) -> None:
    shape, dialect = variable.latest.shape, context.current().box
    if strides != packed(shape):
        variable.strides = strides
        dialect.has_other_orders |= not _is_by_rows(strides, shape)


def note_array(variable: Variable, array: Any) -> None:
    if not array.flags.c_contiguous:
        set_strides(variable, tuple([stride // array.itemsize for stride in array.strides]))


def note_given(variable: Variable) -> None:
    """For an argument, or the result of one of our own ops."""
    node = variable.latest
    if isinstance(source := original(node), Input) and variable.is_argument and source.position >= 0:
        buffers = input_buffers.get(())
        buffer = buffers[source.position] if source.position < len(buffers) else None
        if buffer and buffer.strides and buffer.shape == node.shape:
            set_strides(variable, tuple([stride // buffer.dtype.itemsize for stride in buffer.strides]))
    elif variable.root is not variable:
        note_view(variable)
    elif node.ndim > 1 and context.current().box.has_other_orders:
        variable.strides = UNKNOWN


def note_view(variable: Variable) -> None:
    node = variable.latest
    while isinstance(node, View | Reshape) and node.serial > variable.root.latest.serial:
        if isinstance(node, View):
            axes = [pick.axis for pick in node.picks if pick.axis is not None]
            repeats = len(axes) < node.ndim and any(i not in axes and n != 1 for i, n in enumerate(node.shape))
            context.current().box.has_other_orders |= axes != sorted(axes) or (repeats and not node.indices)
        node = node.source


def _orders(operands: Iterable[Any]) -> Iterable[tuple[Shape, list[int] | None]]:
    for thing in operands:
        if isinstance(thing, Traced) and (variable := thing.ordered_variable):
            shape, strides = variable.latest.shape, strides_of(variable)
        elif isinstance(thing, np.ndarray):
            shape, strides = thing.shape, thing.strides
        else:
            continue
        if len(shape) > 1:
            yield shape, _order(strides, shape)


def note_result(variable: Variable, operands: Iterable[Any], order: str | None) -> None:
    """`order` is "C", "F", "K" for that of an elementwise function, "?" for any, or None if rows give rows."""
    node: Node = variable.latest
    if order == "C" or (order in ("K", None) and not context.current().box.has_other_orders):
        return
    if order in ("F", "?"):
        set_strides(variable, packed(node.shape, range(node.ndim)[::-1]) if order == "F" else UNKNOWN)
        return
    found = list(_orders(operands))
    others = [axes for _, axes in found if axes is None or axes != sorted(axes)]
    if not others:
        return
    # NumPy follows the operands' order where they agree, and goes by rows where they do not.
    long = [axis for axis, extent in enumerate(node.shape) if extent != 1]
    whole = [axes for shape, axes in found if shapes.are_equal(shape, node.shape) and axes and sorted(axes) == long]
    if order == "K" and long in whole:
        return
    if order == "K" and whole and all(axes is not None and (axes == whole[0] or len(axes) < 2) for _, axes in found):
        set_strides(variable, packed(node.shape, [*[i for i in range(node.ndim) if i not in long], *whole[0]]))
    else:
        set_strides(variable, UNKNOWN)
