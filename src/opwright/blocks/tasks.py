"""What runs on a worker. A `Region` travels there as bytes, and becomes an entry once."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright import dtypes
from opwright.dispatch.entry import Entry
from opwright.dtypes import INT64, DType
from opwright.ir import shapes, trees
from opwright.ir.elementwise import Elementwise, cast, same
from opwright.ir.kinds import Map
from opwright.ir.node import OPS, Node, Pick
from opwright.ir.reducer import Reducer
from opwright.runtime import threads

Labels = tuple[int | None, ...]  # for each axis of an array, the region's axis that it runs along


class Step(NamedTuple):
    op: str  # "operand", "constant" or "map"
    dtype: Any  # None for an operand
    args: tuple[int, ...]
    attr: Any  # the operand's position and labels, the number, or the record


class Region(NamedTuple):
    """Elementwise steps over a box, and what becomes of some of them: `finish(the nodes, the operands)`."""

    rank: int
    steps: Sequence[Step]
    results: Sequence[int]
    finish: Callable[[Sequence[Node], Sequence[Node]], Any]

    def __call__(self, *operands: Node) -> Any:
        nodes: list[Node] = []
        extents = [1] * self.rank
        for op, dtype, args, attr in self.steps:
            if op == "operand":
                operand, labels = operands[attr[0]], attr[1]
                shape = tuple(operand.shape[labels.index(axis)] if axis in labels else 1 for axis in range(self.rank))
                nodes.append(shapes.view(operand, [Pick(0, label) for label in labels], shape))
                extents = [b if a == 1 else a for a, b in zip(extents, shape, strict=True)]
            elif op == "constant":
                nodes.append(shapes.constant(attr, dtype))
            else:
                given = tuple(nodes[arg] for arg in args)
                nodes.append(Map(shapes.broadcast_shapes("map", [n.shape for n in given]), dtype, given, attr))
        return self.finish([shapes.broadcast_to(nodes[result], tuple(extents)) for result in self.results], operands)


def stored(dtype: DType, nodes: Sequence[Node], operands: Sequence[Node]) -> Node:
    return cast(nodes[0], dtype)


def reduced(reducer: Reducer, axes: Sequence[int], nodes: Sequence[Node], operands: Sequence[Node]) -> Any:
    return tuple(reducer(axes, *nodes))


def scattered(
    picks: Sequence[Pick], combine: str, idle: float, nodes: Sequence[Node], operands: Sequence[Node]
) -> Node:
    """Into one block of the destination. The last operands are that block's positions along each indexed axis."""
    updates, *indices = nodes
    ranges = iter(operands[len(operands) - len(indices) :])
    moved: list[Node] = []
    shape = []
    for pick in picks:
        if not pick.indirect:
            shape.append(1 if pick.axis is None else updates.shape[pick.axis])
            continue
        positions = next(ranges)
        index = indices[len(moved)] - shapes.view(positions, [Pick()], ())
        moved.append(OPS["where"]((index >= 0) & (index < positions.size), index, shapes.constant(-1, INT64)))
        shape.append(positions.size)
    return shapes.scatter(shapes.constant(idle, updates.dtype, tuple(shape)), updates, picks, combine, moved)


@functools.lru_cache(maxsize=256)
def _entry(payload: bytes) -> Entry:
    return Entry("block", pickle.loads(payload))


def alone(entry: Entry, *operands: Any, static: tuple[Any, ...] = ()) -> Any:
    """Dask already runs a task on every core."""
    token = threads.limit.set(1)
    try:
        return entry.call(static, None, False, *operands)
    finally:
        threads.limit.reset(token)


def record_type(types: Sequence[DType]) -> Any:
    """A reducer's state as one element."""
    return np.dtype([(f"item{position}", dtype.numpy) for position, dtype in enumerate(types)], align=True)


def _as_records(items: Sequence[Any]) -> Any:
    records = np.empty(items[0].shape, record_type([dtypes.BY_NAME[item.dtype.name] for item in items]))
    for name, item in zip(records.dtype.names or (), items, strict=True):
        records[name] = item
    return records


def run(payload: bytes, new_axes: int, *blocks: Any) -> Any:
    result = alone(_entry(payload), *blocks)
    result = _as_records(result) if isinstance(result, tuple) else result
    return result.reshape((1,) * new_axes + result.shape)


def merged(reducer: Reducer, *items: Node) -> tuple[Node, ...]:
    """The items of one state and then of another, as one state."""
    count = len(items) // 2

    def item(position: int) -> Node:
        name, like = f"merge_{reducer}_{position}", items[position]
        record = Elementwise(name, lambda *values: reducer.merge(values[:count], values[count:])[position], same(()))
        return Map(like.shape, like.dtype, items, record)

    return tuple(map(item, range(count)))


def merge(payload: bytes, blocks: Any, axis: Any, keepdims: bool) -> Any:
    states = [[block[name] for name in block.dtype.names] for block in trees.flatten(blocks)[0]]
    return _as_records(functools.reduce(lambda a, b: alone(_entry(payload), *a, *b), states))


def check(error: Callable[..., Exception], bad: Any, values: Any, block_info: Any) -> Any:
    if bad.any():
        at = np.unravel_index(bad.argmax(), bad.shape)
        starts = [start for start, _ in block_info[0]["array-location"]]
        raise error(tuple(int(i) + start for i, start in zip(at, starts, strict=True)), values[at].item())
    return np.zeros((1,) * bad.ndim, bool)
