"""Derivatives of a loop or a branch that calls an `ow.external` function, which must run only once.

Differentiation computes steps again. So such a node is made twice. One runs the function, gives the values, and records
all that the function returns. Its twin reads those records in place of the calls, and gives only the derivatives. If
none is taken, the twin is never computed and the records are dropped as unread.
"""

from __future__ import annotations

from collections.abc import Sequence

from opwright.dtypes import BOOL, INT64
from opwright.ir import logs, shapes
from opwright.ir.cotangents import like
from opwright.ir.differentiate import stop_gradient
from opwright.ir.kinds import Item
from opwright.ir.kinds.compound import Results
from opwright.ir.kinds.cond import Cond
from opwright.ir.kinds.derived import Derived, Rule
from opwright.ir.kinds.external import ExternalCall, has_effects
from opwright.ir.kinds.loop import Loop
from opwright.ir.node import Node, walk
from opwright.ir.rewrite import substitute
from opwright.ir.subgraph import Subgraph, stand_in

_AS_TWIN = Rule(lambda node, tangents: tangents[0], lambda node, cotangent: [cotangent], only_moves=True)


class Records:
    """All results of the calls that lead to some outputs, since a rule may read one that nothing else does.

    A loop or a branch in there counts as one call, and its own records are among its results.
    """

    def __init__(self, outputs: Sequence[Node]) -> None:
        self._outputs = outputs
        calls = [x for x in walk(outputs) if isinstance(x, ExternalCall | Loop | Cond) and has_effects(x)]
        self._results = {call: call.results() if isinstance(call, ExternalCall) else call.items() for call in calls}
        self.values = [y for results in self._results.values() for y in results]

    def replayed(self, values: Sequence[Node]) -> list[Node]:
        """The outputs, with these in place of the results."""
        given = iter(values)
        known: dict[Node, Node] = {call: Results([next(given) for _ in ys]) for call, ys in self._results.items()}
        return substitute(self._outputs, known)


def _through_loop(loop: Loop) -> tuple[list[Node], list[Node]]:
    body, varying, records = loop.body, loop.varying, Records(loop.body.outputs)
    recording = Subgraph(body.inputs, [*body.outputs, *records.values])
    values = Loop(loop.args, recording, loop.course, loop.carried, loop.scanned).items()
    rows, stacks = list(map(stand_in, records.values)), map(stop_gradient, values[len(body.outputs) :])
    pure = Subgraph([*body.inputs[:varying], *rows, *body.inputs[varying:]], records.replayed(rows))
    args = (*loop.args[:varying], *stacks, *loop.args[varying:])
    return values, Loop(args, pure, loop.course, loop.carried, loop.scanned + len(rows)).items()


def _through_while(loop: Loop) -> tuple[list[Node], list[Node]]:
    """The twin takes as many steps as were counted, even if rounding would let its own condition say otherwise."""
    body, carried, records, zero = loop.body, loop.carried, Records(loop.body.outputs), shapes.constant(0, INT64)
    number, total, own = stand_in(zero), stand_in(zero), [stand_in(logs.empty()) for _ in records.values]
    following = like(number + 1, zero)

    def with_more(carries: Sequence[Node], invariants: Sequence[Node], nodes: Sequence[Node]) -> tuple[Node, ...]:
        return (*nodes[:carried], *carries, *nodes[carried:], *invariants)

    recording = Subgraph(
        with_more([number, *own], [], body.inputs), [*body.outputs, following, *map(logs.appended, own, records.values)]
    )
    args = with_more([zero, *[logs.empty() for _ in own]], [], loop.args)
    values = Loop(args, recording, loop.course, carried + 1 + len(own), 0).items()
    outputs = records.replayed([logs.item(log, number, y) for log, y in zip(own, records.values, strict=True)])
    going = like(following < total, shapes.constant(False, BOOL))
    pure = Subgraph(with_more([number], [total, *own], body.inputs), [going, *outputs[1:], following])
    args = with_more([zero], values[carried:], [like(values[carried] > 0, going), *loop.args[1:]])
    return values, Loop(args, pure, loop.course, carried + 1, 0).items()


def _through_cond(cond: Cond) -> tuple[list[Node], list[Node]]:
    """Each side gives zeros for the other's records."""
    (if_true, if_false), (first, second) = cond.sides, [Records(side.outputs) for side in cond.sides]
    values = Cond(
        cond.args,
        Subgraph(if_true.inputs, [*if_true.outputs, *first.values, *map(shapes.zeros_like, second.values)]),
        Subgraph(if_false.inputs, [*if_false.outputs, *map(shapes.zeros_like, first.values), *second.values]),
    ).items()
    recorded = values[len(if_true.outputs) :]
    given, count = list(map(stand_in, recorded)), len(first.values)
    twin = Cond(
        (*cond.args, *map(stop_gradient, recorded)),
        Subgraph([*if_true.inputs, *given], first.replayed(given[:count])),
        Subgraph([*if_false.inputs, *given], second.replayed(given[count:])),
    )
    return values, twin.items()


def run_once(results: Sequence[Node]) -> list[Node]:
    """What to use in place of the results of a new loop or branch."""
    node = results[0].compound if results and isinstance(results[0], Item) else None
    if not isinstance(node, Loop | Cond) or not has_effects(node):
        return list(results)
    if isinstance(node, Cond):
        values, twins = _through_cond(node)
    else:
        values, twins = _through_while(node) if node.course.length is None else _through_loop(node)
    pairs = zip(values[: len(results)], twins, strict=False)
    return [Derived(value, [twin], _AS_TWIN) if value.dtype.is_inexact else value for value, twin in pairs]
