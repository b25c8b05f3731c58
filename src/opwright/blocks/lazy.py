"""Turns a simplified graph into lazy Dask arrays. Nothing is ever gathered into one block."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import dask.array as da
import numpy as np

from opwright.blocks import rowwise, tasks
from opwright.blocks.tasks import Labels, Region, Step
from opwright.dtypes import DType
from opwright.ir.affine import Affine, known_places
from opwright.ir.context import Check
from opwright.ir.kinds import (
    Constant,
    Cumulate,
    Input,
    Iota,
    Map,
    Reduce,
    Reshape,
    Scatter,
    Search,
    Select,
    Sort,
    State,
    View,
)
from opwright.ir.node import Node, Pick, Shape, walk
from opwright.ir.reducer import Reducer
from opwright.maths.combine import COMBINE, identity
from opwright.ops.define import ELEMENTWISE


def _keeps_axes(view: View) -> bool:
    """Whether a view only transposes and broadcasts."""
    axes = [pick.axis for pick in view.picks if pick.axis is not None]
    return len(set(axes)) == len(axes) and all(
        pick == Pick(0, pick.axis) and extent == (1 if pick.axis is None else view.shape[pick.axis])
        for pick, extent in zip(view.picks, view.source.shape, strict=True)
    )


def _is_fused(node: Node) -> bool:
    if isinstance(node, Constant):
        return not node.is_blank
    return isinstance(node, Map) or (isinstance(node, View) and _keeps_axes(node))


def _filled(constant: Constant) -> Any:
    """In blocks of Dask's usual size."""
    return da.full(constant.shape, constant.value, dtype=constant.dtype.working.numpy)


def _unchanged(block: Any, *others: Any, **options: Any) -> Any:
    return block


def _without_empty_blocks(array: Any) -> Any:
    """Filtering leaves them, and a reducer has no state for one."""
    if not isinstance(array, da.Array) or not array.size or all(map(all, array.chunks)):
        return array
    return array.rechunk(tuple(tuple(filter(None, sizes)) for sizes in array.chunks))


def _spread(array: Any, axes: Sequence[int], shape: Shape) -> Any:
    """Broadcast to a shape, among whose axes its own are `axes`."""
    ordered = array.transpose([axes.index(axis) for axis in sorted(axes)])
    return da.broadcast_to(ordered[tuple(slice(None) if i in axes else None for i in range(len(shape)))], shape)


class Lazy:
    """`operands` are Dask arrays and Python numbers."""

    def __init__(self, op: str, operands: Sequence[Any]) -> None:
        self._op, self._operands = op, operands
        self._arrays: dict[Node, Any] = {}  # of the nodes at which regions begin

    def result(self, root: Node, dtype: DType) -> Any:
        for node in walk([root], lambda node: () if node in self._arrays else node.args):
            if node not in self._arrays and not _is_fused(node):
                self._arrays[node] = _without_empty_blocks(self._cut(node))
        return self._blockwise([root], functools.partial(tasks.stored, dtype), dtype.numpy)

    def checked(self, array: Any, check: Check) -> Any:
        """`array`, of which no block is given out before the check has passed."""
        bad, values = (self.result(node, node.dtype) for node in (check.bad, check.values))
        values = da.broadcast_to(values, bad.shape).rechunk(bad.chunks)
        passed = da.map_blocks(
            functools.partial(tasks.check, check.error), bad, values, chunks=(1,) * bad.ndim, meta=bad._meta
        )
        axes = range(array.ndim)
        return da.blockwise(_unchanged, axes, array, axes, passed.any(), (), meta=array._meta)

    def _stored(self, node: Node) -> Any:
        found = self._arrays.get(node)
        return found if isinstance(found, da.Array) else self.result(node, node.dtype.working)

    def _refuse(self, what: str) -> Exception:
        return TypeError(
            f"{self._op}: {what} cannot run block by block on Dask arrays; use Dask's own function outside the op"
        )

    def _cut(self, node: Node) -> Any:
        match node:
            case Input():
                return self._operands[node.position]
            case Iota():
                return da.arange(node.size, dtype=node.dtype.numpy)
            case State():
                meta = np.empty((0,) * node.ndim, node.dtype.numpy)
                return self._arrays[node.reduction].map_blocks(operator.itemgetter(f"item{node.position}"), meta=meta)
            case Reshape():
                return self._stored(node.source).reshape(node.shape)
            case Reduce(reducer=reducer, axes=axes):
                finish, kind = functools.partial(tasks.reduced, reducer, axes), tasks.record_type(node.state_types)
                return _merged(reducer, self._blockwise(node.args, finish, kind, axes), axes)
            case Cumulate(record=record):
                finish = functools.partial(rowwise.states_in_block, record, node.axis, node.reverse)
                kind = tasks.record_type(record.state_types(tuple([arg.dtype.working for arg in node.args])))
                return rowwise.cumulated(node, self._blockwise(node.args, finish, kind))
            case Select(axis=axis, k=k):
                finish = functools.partial(rowwise.best_in_block, axis, node.record, k)
                kind = tasks.record_type(node.state_types)
                return rowwise.selected(node, self._blockwise(node.args, finish, kind, [axis], most=k))
            case Sort():
                return rowwise.sorted_rows(node, self._stored(node.args[0]))
            case Search():
                return rowwise.searched(node, *map(self._stored, node.args))
            case View() if not node.indices:
                return self._sliced(node)
            case View() if (places := known_places(node)) is not None:
                return self._windows(node, places)
            case View() if (taken := rowwise.taken_along(node, self._stored)) is not None:
                return taken
            case View() if (taken := rowwise.looked_up(node, self._stored)) is not None:
                return taken
            case View():
                raise self._refuse("a gather")
            case Scatter(combine="set"):
                return self._assigned(node)
            case Scatter() if node.indices:
                return self._scattered(node)
            case Scatter(combine="place" | "sum") if not node.meeting_axes():
                return self._assigned(node)
            case Constant():
                return _filled(node)
        raise self._refuse("this op")

    def _key(self, picks: Sequence[Pick], shape: Shape) -> tuple[tuple[Any, ...], list[int]]:
        """The subscript for a view of `shape`, and the view's axis for each axis that the subscript leaves."""
        axes = [pick.axis for pick in picks if pick.axis is not None]
        if len(set(axes)) < len(axes):
            raise self._refuse("a diagonal")
        key: list[Any] = []
        for offset, axis, step, _ in picks:
            stop = None if axis is None else offset + step * shape[axis]
            key.append(offset if stop is None else slice(offset, stop if stop >= 0 else None, step))
        return tuple(key), axes

    def _assigned(self, node: Scatter) -> Any:
        if node.indices:
            raise self._refuse("a write by indices")
        key, axes = self._key(node.picks, node.updates.shape)
        updates = self._stored(node.updates)[tuple(slice(None) if i in axes else 0 for i in range(node.updates.ndim))]
        updates = updates.transpose([sorted(axes).index(axis) for axis in axes])
        result = _filled(node.base) if isinstance(node.base, Constant) else self._stored(node.base).copy()
        result[key] = result[key] + updates if node.combine == "sum" else updates
        return result

    def _sliced(self, node: View) -> Any:
        key, axes = self._key(node.picks, node.shape)
        return _spread(self._stored(node.source)[key], axes, node.shape)

    def _windows(self, node: View, places: Sequence[Affine]) -> Any:
        """Each block is joined with the edge of its neighbour, and its windows are a view of that."""
        shape, spans = node.shape, [place.span(node.shape) for place in places]
        key = [slice(low, high + 1) if place.axes else low for place, (low, high) in zip(places, spans, strict=True)]
        array = self._stored(node.source)[tuple(key)]
        # The longest of the axes that move along one of the source stays in its place, and the others are added.
        moves = [sorted(place.axes.items(), key=lambda move: -shape[move[0]]) for place in places if place.axes]
        found = [each[0] for each in moves]
        for position, each in enumerate(moves):
            for axis, step in each[1:]:
                length = abs(step) * (shape[axis] - 1) + 1
                array = da.lib.stride_tricks.sliding_window_view(array, length, position, automatic_rechunk=False)
                found.append((axis, step))
        axes = [node.ndim + axis for axis, _ in found]
        if len(set(axes)) < len(axes):
            raise self._refuse("a diagonal")
        return _spread(array[tuple([slice(None, None, step) for _, step in found])], axes, shape)

    def _scattered(self, node: Scatter) -> Any:
        """Every block of the updates goes into a blank copy of every block of the base, and the copies are merged."""
        (base, updates, *indices), picks, combine, dtype = node.args, node.picks, node.combine, node.dtype.working
        start = self._stored(base)
        finish = functools.partial(tasks.scattered, picks, combine, identity(combine, dtype))
        meeting = [axis for axis in range(updates.ndim) if axis not in [pick.axis for pick in picks]]
        labels = [~d if pick.axis is None else pick.axis for d, pick in enumerate(picks)]
        ranges = [
            (da.arange(n, chunks=(start.chunks[d],)), (labels[d],))
            for d, n in enumerate(base.shape)
            if picks[d].indirect
        ]
        copies = self._blockwise([updates, *indices], finish, dtype.numpy, meeting, [*meeting, *labels], ranges)
        reducer = Reducer(f"scatter_{combine}", lambda x: [x], lambda a, b: [COMBINE[combine](a[0], b[0])], 1)
        copies = copies.map_blocks(
            np.ndarray.view, tasks.record_type([dtype]), meta=np.empty((0,) * copies.ndim, tasks.record_type([dtype]))
        )
        total = _merged(reducer, copies, range(len(meeting)))["item0"][(0,) * len(meeting)]
        pair = [Input(node.shape, dtype, position) for position in range(2)]
        combined = ELEMENTWISE[{"sum": "add", "max": "maximum", "min": "minimum"}[combine]].record(*pair)
        return Lazy(self._op, [start, total]).result(combined, dtype)

    def _blockwise(
        self,
        roots: Sequence[Node],
        finish: Callable[..., Any],
        kind: Any,
        collapsed: Sequence[int] = (),
        out: Sequence[Any] | None = None,
        extras: Sequence[tuple[Any, Any]] = (),
        most: int = 1,
    ) -> Any:
        """One task for each block of the first root's shape. A block's extent along `collapsed` is cut to `most`."""
        shape, builder = roots[0].shape, _RegionBuilder(self._arrays)
        results = [builder.step(root, tuple(range(len(shape)))) for root in roots]
        for axis in set(range(len(shape))) - {axis for _, labels in builder.operands for axis in labels or ()}:
            builder.operand(da.zeros(shape[axis], dtype=bool), (axis,))  # it only says how long a block is
        payload = cloudpickle.dumps(Region(len(shape), builder.steps, results, finish))
        out = range(len(shape)) if out is None else out
        arguments = [part for pair in (*builder.operands, *extras) for part in pair]
        new_axes = {label: 1 for label in out if label < 0 and (label,) not in [e[1] for e in extras]}
        run = functools.partial(tasks.run, payload, len(collapsed) if extras else 0)
        options = {
            "adjust_chunks": dict.fromkeys(collapsed, 1 if most == 1 else functools.partial(min, most)),
            "new_axes": new_axes,
            "meta": np.empty((0,) * len(out), kind),
        }
        with warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):  # about the outer product
            return da.blockwise(run, tuple(out), *arguments, token=self._op, **options)


class _RegionBuilder:
    def __init__(self, arrays: dict[Node, Any]) -> None:
        self._arrays = arrays
        self.steps: list[Step] = []
        self.operands: list[tuple[Any, Any]] = []
        self._known: dict[tuple[Node, Labels], int] = {}

    def operand(self, array: Any, labels: Labels) -> int:
        if isinstance(array, da.Array):
            array = array[tuple(0 if label is None else slice(None) for label in labels)] if None in labels else array
        labels = tuple(label for label in labels if label is not None)
        self.steps.append(Step("operand", None, (), (len(self.operands), labels)))
        self.operands.append((array, labels if isinstance(array, da.Array) else None))
        return len(self.steps) - 1

    def step(self, root: Node, whole: Labels) -> int:
        """Without recursion, since a user's loop can make a very long chain."""
        pending = [_placed(root, whole)]
        while pending:
            key = node, labels = pending[-1]
            args = [] if node in self._arrays else [_placed(arg, _inner(node, labels)) for arg in node.args]
            if missing := [arg for arg in args if arg not in self._known]:
                pending += missing
                continue
            pending.pop()
            if key in self._known:
                continue
            if node in self._arrays:
                self._known[key] = self.operand(self._arrays[node], labels)
            elif isinstance(node, View):
                self._known[key] = self._known[args[0]]
            else:
                self._known[key] = len(self.steps)
                self.steps.append(Step(node.kind, node.dtype, tuple(map(self._known.__getitem__, args)), _sent(node)))
        return self._known[_placed(root, whole)]


def _sent(node: Node) -> Any:
    """What a worker needs to make the node again."""
    if isinstance(node, Map):
        return replace(node.record, partials=(), types=None)  # type: ignore[arg-type]
    assert isinstance(node, Constant)
    return node.value


def _inner(node: Node, labels: Labels) -> Labels:
    return tuple(None if p.axis is None else labels[p.axis] for p in node.picks) if isinstance(node, View) else labels


def _placed(node: Node, labels: Labels) -> tuple[Node, Labels]:
    """`labels` may have the rank of a broadcast."""
    own = labels[len(labels) - node.ndim :]
    return node, tuple(None if extent == 1 else label for extent, label in zip(node.shape, own, strict=True))


def _merged(reducer: Reducer, states: Any, axes: Sequence[int]) -> Any:
    if all(states.numblocks[axis] == 1 for axis in axes):
        return states
    merge = functools.partial(tasks.merge, cloudpickle.dumps(functools.partial(tasks.merged, reducer)))
    options = {"axis": tuple(axes), "keepdims": True, "concatenate": False, "dtype": states.dtype, "meta": states._meta}
    return da.reduction(states, _unchanged, merge, name=f"merge_{reducer}", **options)
