"""Loops and branches on Dask arrays.

If all that one step touches fits a block, a task runs many steps on the CPU, and hands the carries to the next task.
Otherwise each step adds its own tasks to Dask's graph.
"""

from __future__ import annotations

import functools
import itertools
import operator
import pickle
import uuid
from collections.abc import Sequence
from typing import Any

import cloudpickle
import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from opwright.backends import steps
from opwright.blocks import tasks
from opwright.compiler.recurrences import with_one_condition
from opwright.dispatch.bodies import Body, heading, indented
from opwright.dispatch.entry import Entry
from opwright.dispatch.stages import Stages, plan_for
from opwright.ir import context
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Compound
from opwright.ir.kinds.loop import Course, Loop
from opwright.ir.node import Node, next_serial, walk
from opwright.ir.subgraph import stand_in


def _nbytes(nodes: Sequence[Node]) -> int:
    return sum([node.size * node.dtype.working.itemsize for node in nodes])


def _with_subgraphs(roots: Sequence[Node]) -> list[Node]:
    """Each node comes after all that it refers to."""
    found = []
    for node in walk(roots):
        for body in node.subgraphs():
            found += _with_subgraphs([*body.inputs, *body.outputs])
        found.append(node)
    return found


class _Runner:
    """Runs a loop or a branch on NumPy's arrays. The arguments of its node are placeholders."""

    def __init__(self, node: Compound) -> None:
        self.node, self.token, self._entry = node, uuid.uuid4().hex, Entry("block", self._applied)

    def _applied(self, *arguments: Any) -> tuple[Node, ...]:
        node, (*operands, length) = self.node, arguments
        args = tuple(map(cast, operands, [x.dtype for x in node.args]))
        if isinstance(node, Loop):
            return tuple(Loop(args, node.body, node.course._replace(length=length), node.carried, node.scanned).items())
        moved = node.with_args(args)
        assert isinstance(moved, Compound)
        return tuple(moved.items())

    def __call__(self, length: int | None, before: Sequence[Any], others: Sequence[Any]) -> Any:
        """`before` begins with the carries."""
        carries = before[: self.node.carried if isinstance(self.node, Loop) else 0]
        return tasks.alone(self._entry, *map(np.asarray, (*carries, *others)), static=(length,))

    @functools.cached_property
    def _payload(self) -> bytes:
        """In this order, pickle does not recurse along a chain of nodes."""
        return bytes(cloudpickle.dumps(_with_subgraphs([self.node])))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._payload,)


@functools.lru_cache(maxsize=64)
def _restored(payload: bytes) -> _Runner:
    nodes = pickle.loads(payload)
    for node in sorted(set(nodes), key=operator.attrgetter("serial")):  # they must be older than all that is made here
        node.serial = next_serial()
    return _Runner(nodes[-1])


def _lengths(length: int, scanned: Sequence[Any], most: int) -> tuple[int, ...]:
    """How many steps each task takes. The blocks of the most finely cut array are not joined."""
    given = max([x.chunks[0] for x in scanned], key=len, default=(length,))
    return tuple([min(most, n - start) for n in given for start in range(0, n, most)])


def _key(array: Any, block: int = 0) -> tuple[Any, ...]:
    return array.name, *(block, *[0] * array.ndim)[: array.ndim]


def _chained(op: str, runner: _Runner, most_steps: int, *operands: Any) -> list[Any]:
    """The lazy results. A branch, or a loop without a length, is one task."""
    node, arrays = runner.node, list(map(da.asarray, operands))
    carried, varying, course = (
        (node.carried, node.varying, node.course) if isinstance(node, Loop) else (0, 0, Course(None))
    )
    length = course.length
    lengths = (None,) if length is None else _lengths(length, arrays[carried:varying], most_steps)
    is_scanned = [carried <= position < varying for position in range(len(arrays))]
    arrays = [
        x.rechunk((lengths, *x.shape[1:]) if is_cut else x.shape) for x, is_cut in zip(arrays, is_scanned, strict=True)
    ]
    name = f"{op}-{dask.base.tokenize(runner.token, *[x.name for x in arrays])}"
    layer: dict[Any, Any] = {}
    last: Any = [*map(_key, arrays[:carried])]
    for block in range(len(lengths))[:: -1 if course.reverse else 1]:
        others = [_key(x, block if is_cut else 0) for x, is_cut in zip(arrays, is_scanned, strict=True)]
        layer[name, block], last = (runner, lengths[block], last, others[carried:]), (name, block)
    graph, results = HighLevelGraph.from_collections(name, layer, arrays), []
    for position, (shape, dtype) in enumerate(node.result_types()):
        is_stack, own = length is not None and position >= carried, f"{name}-{position}"
        chunks = [lengths if is_stack and not axis else (n,) for axis, n in enumerate(shape)]
        picks = {
            (own, *at): (operator.getitem, (name, at[0]) if is_stack else last, position)
            for at in itertools.product(*[range(len(sizes)) for sizes in chunks])
        }
        whole = HighLevelGraph({**graph.layers, own: picks}, {**graph.dependencies, own: {name}})
        results.append(da.Array(whole, own, tuple(chunks), dtype.numpy))
    return results


def _in_tasks(stages: Stages, node: Compound, block_bytes: int) -> list[int]:
    with context.building():  # to store a half type would round it
        args = [x if x in stages.stored else cast(x, x.dtype.working) for x in node.args]
    alone = node.with_args(tuple(map(stand_in, node.args)))
    assert isinstance(alone, Compound)
    rows: list[Node] = []
    if isinstance(node, Loop):
        rows = [*node.body.inputs[node.carried : node.varying], *node.body.outputs[node.carried :]]
    run = functools.partial(_chained, stages.unit.op, _Runner(alone), block_bytes // max(_nbytes(rows), 1))
    text = f"run a {node.kind} on the CPU, in a task for each block of steps"
    stages.steps.call(run, *stages.buffers_of(args), explain=lambda code: text)
    return stages.steps.unpack(len(node.result_types()))


def _step_by_step(stages: Stages, loop: Loop) -> list[int]:
    """Without a length, the state is computed and kept after each step, since the next depends on the condition."""
    body, length, reverse = Body(stages, next_serial()), loop.course.length, loop.course.reverse
    step = loop.opened() if length is not None else with_one_condition(loop)
    carried, varying = len(step.carries), len(step.variables)
    for variable in step.variables:
        body.own(variable)
    body.read_from_outside(step.outputs)
    plan = plan_for(body.unit(step.outputs, [None] * len(step.outputs)))

    def run(static: Any, *operands: Any) -> Any:
        arrays, invariants = list(map(da.asarray, operands[:varying])), operands[varying:]
        state, rows = arrays[:carried], {}
        while length is None and (state := dask.persist(*state))[0].compute():
            state = plan(static, None, False, *state, *invariants)
        for position in range(length or 0)[:: -1 if reverse else 1]:
            made = plan(static, None, False, *state, *[x[position] for x in arrays[carried:]], *invariants)
            state, rows[position] = made[:carried], made[carried:]
        return [*state, *map(da.stack, zip(*[rows[position] for position in sorted(rows)], strict=True))]

    first = stages.buffers_of([*[carry.initial for carry in step.carries], *[whole for _, whole in step.scanned]])
    explain = functools.partial(indented, heading(loop, "Python"), [plan])
    stages.steps.call(run, steps.STATIC, *first, *body.takes, explain=explain)
    return stages.steps.unpack(len(step.outputs))[carried - loop.carried :]


def add_control(stages: Stages, node: Compound) -> list[int] | None:
    """A large branch is left to the usual way, which computes its predicate."""
    block_bytes = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    if all(_nbytes([*body.inputs, *body.outputs]) <= block_bytes for body in node.subgraphs()):
        return _in_tasks(stages, node, block_bytes)
    return _step_by_step(stages, node) if isinstance(node, Loop) else None
