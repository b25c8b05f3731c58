"""Cumulative ops, sorts, selections and searches on Dask arrays. Each gives blocks of records, as a reduction does."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from opwright.blocks import tasks
from opwright.ir import shapes
from opwright.ir.accumulator import Accumulator
from opwright.ir.kinds import Cumulate, Search, Select, Sort, View
from opwright.ir.kinds.rowwise import Order
from opwright.ir.node import Node, Pick
from opwright.ir.reducer import State
from opwright.ir.states import StateFunction
from opwright.maths.scalar import Value

_MERGED = 8  # The states of so many blocks are selected from at a time.
_MOST_IN_TABLE = 1 << 20  # A table of so many elements is far smaller than a usual block.


def _task(function: Any, *arguments: Any) -> Any:
    """It runs `function(*arguments, *nodes)` on blocks."""
    return functools.partial(tasks.run, cloudpickle.dumps(functools.partial(function, *arguments)), 0)


def _meta(ndim: int, types: Any) -> Any:
    return np.empty((0,) * ndim, tasks.record_type(types))


def states_in_block(record: Accumulator, axis: int, reverse: bool, nodes: Sequence[Node], _: Any) -> tuple[Node, ...]:
    unfinished = replace(record, name=f"states_of_{record}", results=lambda *state: state, guess=None)
    return tuple(unfinished(axis, reverse, *nodes))


def _continued(record: Accumulator, count: int, last: tuple[int, int] | None, *items: Node) -> tuple[Node, ...]:
    """From a block's `count` items of state and the carry before it, if any: its results, or the next carry.

    For that, `last` has the axis and the position of the block's last element.
    """

    def function(*values: Value) -> State:
        state, carry = values[:count], values[count:] or record.start(values)
        return record.entered(carry, state) if last else record.results(*record.carrying.applied(carry, state))

    if last:
        whole, (axis, position) = items[0].shape, last
        picks = [Pick(position % whole[axis]) if i == axis else Pick(0, i) for i in range(len(whole))]
        items = (*[shapes.view(x, picks, shapes.reduced_shape(whole, [axis])) for x in items[:count]], *items[count:])
    return tuple(StateFunction(f"{record}_{'carry' if last else 'results'}_of_{len(items)}", function)(*items))


def _on_items(task: Any, *blocks: Any) -> Any:
    return task(*[block[name] for block in blocks for name in block.dtype.names])


def cumulated(node: Cumulate, states: Any) -> Any:
    """A chain of small tasks hands the carry from each block of a row to the next."""
    axis, count = node.axis, len(states.dtype.names)
    results, carries = (_task(_continued, node.record, count, last) for last in (None, (axis, node.reverse - 1)))
    name = f"{node.record}-{tokenize(states, node.record.name, axis, node.reverse)}"
    graph: dict[Any, Any] = {}
    for place in itertools.product(*map(range, states.numblocks)):
        before = place[axis] + (1 if node.reverse else -1)
        blocks = [(states.name, *place)]
        if 0 <= before < states.numblocks[axis]:
            blocks.append((f"carry-{name}", *place[:axis], before, *place[axis + 1 :]))
        graph[name, *place] = (functools.partial(_on_items, results), *blocks)
        graph[f"carry-{name}", *place] = (functools.partial(_on_items, carries), *blocks)
    layers = HighLevelGraph.from_collections(name, graph, [states])
    return da.Array(layers, name, states.chunks, meta=_meta(node.ndim, node.state_types))


def _sorted(axis: int, order: Order, x: Node) -> tuple[Node, ...]:
    return tuple(Sort(x, axis, order).state())


def sorted_rows(node: Sort, array: Any) -> Any:
    """Each task needs its rows whole, so the blocks are cut along the other axes instead."""
    if array.numblocks[node.axis] > 1:
        array = array.rechunk({axis: -1 if axis == node.axis else "auto" for axis in range(node.ndim)})
    return array.map_blocks(_task(_sorted, node.axis, node.record), meta=_meta(node.ndim, node.state_types))


def taken_along(node: View, stored: Callable[[Node], Any]) -> Any:
    """A gather within rows that each lie in one block, as they do after a sort. It is None for any other gather."""
    axes, axis = tuple(range(node.ndim)), next(i for i, pick in enumerate(node.picks) if pick.indirect)
    (positions, *others), whole = node.indices, node.source.shape
    if others or not node.ndim == len(whole) == positions.ndim:
        return None
    if any(i != axis and (node.shape[i] != n or (n > 1 and node.picks[i] != Pick(0, i))) for i, n in enumerate(whole)):
        return None
    source = stored(node.source)
    if source.numblocks[axis] > 1:
        return None
    task, labels = _task(lambda x, at: shapes.taken_along(x, at, axis)), [-1 if i == axis else i for i in axes]
    spread = da.broadcast_to(stored(positions), node.shape)
    return da.blockwise(task, axes, source, labels, spread, axes, concatenate=True, meta=source._meta)


def looked_up(node: View, stored: Callable[[Node], Any]) -> Any:
    """A gather from a small table with one axis, which every task gets whole. It is None for any other gather."""
    if node.source.ndim > 1 or node.source.size > _MOST_IN_TABLE:
        return None
    task, axes = _task(lambda x, at: shapes.view(x, [Pick(indirect=True)], at.shape, [at])), tuple(range(node.ndim))
    table, positions = stored(node.source).rechunk(-1), da.broadcast_to(stored(node.indices[0]), node.shape)
    return da.blockwise(task, axes, table, (-1,), positions, axes, concatenate=True, meta=table._meta)


def best_in_block(axis: int, order: Order, k: int, nodes: Sequence[Node], _: Any = None) -> tuple[Node, ...]:
    return tuple(Select(tuple(nodes), axis, order, min(k, nodes[0].shape[axis])).state())


def selected(node: Select, states: Any) -> Any:
    axis, order, k = node.axis, node.record, node.k
    task = functools.partial(_on_items, _task(lambda *nodes: best_in_block(axis, order, k, nodes)))
    while states.numblocks[axis] > 1:
        sizes = states.chunks[axis]
        joined = tuple([sum(sizes[start : start + _MERGED]) for start in range(0, len(sizes), _MERGED)])
        chunks = [*states.chunks[:axis], tuple([min(k, n) for n in joined]), *states.chunks[axis + 1 :]]
        states = states.rechunk({axis: joined}).map_blocks(task, chunks=chunks, meta=states._meta)
    return states


def _counted(is_right: bool, table: Node, values: Node) -> Node:
    return shapes.reshape(Search(table, values, is_right), (*values.shape, 1))


def searched(node: Search, table: Any, values: Any) -> Any:
    """The counts of the table's blocks add up."""
    axes, meta = tuple(range(table.ndim)), np.empty((0,) * table.ndim, np.int64)
    task = _task(_counted, node.is_right)
    with warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):  # It is about the outer product.
        return da.blockwise(task, axes, table, axes, values, axes[:-1], adjust_chunks={axes[-1]: 1}, meta=meta).sum(-1)
