"""Keeps small windows over many channels as loops, which on the CPU share their loads. Written out, they could not."""

from __future__ import annotations

import functools
from dataclasses import replace

from opwright.compiler.target import Target
from opwright.ir.kinds import Reduce, View
from opwright.ir.node import Node, walk
from opwright.ir.reducer import Reducer
from opwright.ir.simplify import expanded
from opwright.ir.sizes import SMALL

_LEAST_WINDOW = 9  # elements; smaller windows seldom overlap


@functools.cache
def _looping(reducer: Reducer) -> Reducer:
    return replace(reducer, may_be_written_out=False)


def _has_channels_last(node: Node) -> bool:
    """Whether it reduces windows that slide along several axes, but not along its last, which is long."""
    if type(node) is not Reduce or not node.is_short or node.count < _LEAST_WINDOW or len(node.axes) < 2:
        return False
    indices = [index for x in node.args if type(x) is View and x.is_window for index in x.indices]
    last = max([axis - node.ndim for axis, n in enumerate(node.shape) if n != 1])
    is_across = all(index.ndim < -last or index.shape[last] == 1 for index in indices)
    return len(indices) > 1 and is_across and node.shape[last] > SMALL


def with_looped_windows(roots: list[Node], target: Target) -> list[Node]:
    def looped(node: Node) -> Node | None:
        if type(node) is Reduce and _has_channels_last(node):
            return Reduce(node.args, _looping(node.reducer), node.axes)
        return None

    is_needed = target.destination.backend == "cpu" and any(map(_has_channels_last, walk(roots)))
    return expanded(roots, looped) if is_needed else roots
