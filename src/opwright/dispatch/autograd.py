"""Calls that a host library's autograd records.

The backward pass differentiates the graph that the forward pass traced, so it never runs the user's function again.
It is a call like any other, and so is recorded in turn when a higher derivative is wanted.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opwright.dispatch import tape, transformed
from opwright.dispatch.call import BoundCall, is_bare
from opwright.dispatch.families import Forward
from opwright.interop.host import Plan, directly
from opwright.interop.library import Transforms
from opwright.ir import context, differentiate, from_results, residuals, shapes, trees
from opwright.ir.elementwise import as_node
from opwright.ir.graph import Apply, Graph, Output, assembled, with_outputs
from opwright.ir.kinds import Derived, Input
from opwright.ir.kinds.derived import last_recorded
from opwright.ir.node import Node, walk
from opwright.ir.simplify import computed_from
from opwright.symbolic.size import active as active_scope
from opwright.symbolic.size import by_example, is_symbolic

_LARGE = 256 << 10  # bytes of spare results, from which it is worth some microseconds to release them early


class ChangedOperandError(TypeError, RuntimeError):
    """A gradient needs values that have been overwritten. PyTorch and Paddle raise the second kind."""


def _outputs(result: Any) -> list[Node]:
    return [leaf for leaf in trees.flatten(result)[0] if isinstance(leaf, Node)]


def _changed(roots: Sequence[Node], operands: Sequence[Any]) -> Node | None:
    """An operand that the roots are computed from, but whose values are gone."""
    gone = [position for position, operand in enumerate(operands) if operand is None]
    return next(
        (x for x in walk(roots if gone else (), computed_from) if isinstance(x, Input) and x.position in gone), None
    )


def _gradients(op: str, result: Any, kept: Sequence[Node], *arguments: Any) -> tuple[Node | None, ...]:
    """The arguments are the operands, a cotangent for each array of the result, the values of the residuals in `kept`,
    and which operands need a gradient.

    An operand that has been changed in place is None. The arrays of the result then follow the residuals, with None
    for those that were changed or not kept.
    """
    *given, needs = arguments
    if isinstance(result, Apply):
        raise TypeError(f"{op}: autograd cannot go back through ow.vjp; call the op itself, or use ow.grad")
    outputs, operands, rest = _outputs(result), given[: len(needs)], given[len(needs) :]
    seeds = [(y, ct) for y, ct in zip(outputs, rest, strict=False) if ct is not None]
    stored = {x: value for x, value in zip(kept, rest[len(outputs) :], strict=False) if value is not None}
    spares = zip(outputs, rest[len(outputs) + len(kept) :], strict=False)
    results = {y: value for y, value in spares if value is not None and _changed([y], operands) is not None}
    # Each trace has its own node for an operand, and a graph of gradients has those of several.
    inputs = [node for node in walk(outputs) if isinstance(node, Input)]
    pairs: list[tuple[Node, Any]] = [(node, operands[node.position]) for node in inputs]
    for then, now in (*pairs, *results.items(), *stored.items()):
        if now is not None:
            shapes.require_unchanged(op, now, then)
    reached = set(walk([y for y, _ in seeds], differentiate.gradient_sources))  # the others get None, and not zeros
    inputs = [node for node in inputs if needs[node.position] and node in reached]
    if results:
        shares = from_results.pull_back_from(results, seeds, inputs)
    else:
        shares = differentiate.pull_back([y for y, _ in seeds], [ct for _, ct in seeds], inputs)
    shares = residuals.reading(shares, stored) if stored else shares
    if (changed := _changed(shares, operands)) is not None:
        raise ChangedOperandError(
            f"{op}: its gradient needs the {changed.dtype} operand of shape {changed.shape}, which was changed in "
            "place after the call (modified by an inplace operation); pass x.clone(), or write x = x + y for x += y"
        )
    totals: dict[int, Node] = {}
    for node, share in zip(inputs, shares, strict=True):
        totals[node.position] = totals[node.position] + share if node.position in totals else share
    return tuple(map(totals.get, range(len(needs))))


def _active(outputs: Sequence[Node], needs: Sequence[bool]) -> set[Node]:
    """The nodes that a gradient can pass through, as it cannot with stop_gradient and zeros_like."""
    active: set[Node] = set()
    for node in walk(outputs, differentiate.gradient_sources):
        is_variable = isinstance(node, Input) and node.dtype.is_inexact and needs[node.position]
        if is_variable or not active.isdisjoint(differentiate.gradient_sources(node)):
            active.add(node)
    return active


def _unused(outputs: Sequence[Node], needs: Sequence[bool]) -> list[int]:
    """The operands that must stay out of autograd's graph, as a detached state must."""
    if any(isinstance(node, Derived) and node.rule.together for node in walk(outputs)):
        return []  # a user's rule may read one, and then be differentiated in turn
    reached = {node.position for node in walk(outputs, differentiate.gradient_sources) if isinstance(node, Input)}
    return [position for position, is_needed in enumerate(needs) if is_needed and position not in reached]


def _backward(entry: Any, needs: Sequence[bool], operands: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    call = entry.call
    return call((needs,), None, False, *operands, *cotangents)


def _sized_forward(plan: Callable[..., Any], *operands: Any) -> Any:
    return plan(operands[-1], None, False, *operands[:-1])


def _sized_backward(
    entry: Any, sizes_in: Callable[[Any], Any], needs: Any, operands: Sequence[Any], cotangents: Sequence[Any]
) -> Any:
    call = entry.call
    return *call((needs[: len(operands) - 1], sizes_in(operands[-1])), None, False, *operands[:-1], *cotangents), None


class _Transforms:
    """The entries for a library's forward mode and `vmap`, each made on first use.

    After the op's own operands may come the call's key, from which `sizes_in` reads its symbols, or a tape.
    """

    def __init__(
        self,
        call: BoundCall,
        kept: Sequence[Node],
        entry_for: Callable[..., Any],
        sizes_in: Callable[[Any], Any] | None,
    ) -> None:
        outputs, op = _outputs(call.result), call.op
        tangents = functools.partial(transformed.tangents_of, outputs)
        batch = functools.partial(transformed.batch_of, op, [*outputs, *kept], call.checks)
        self._tangents = functools.cache(lambda: entry_for(f"jvp({op})", tangents))
        self._batch = functools.cache(lambda: entry_for(f"vmap({op})", batch))
        self._count, self._sizes_in = len(call.operands), sizes_in

    def _call(self, entry: Any, attribute: Any, operands: Sequence[Any], further: Sequence[Any] = ()) -> Any:
        static = (attribute, self._sizes_in(operands[self._count])) if self._sizes_in else (attribute,)
        return entry.call(static, None, False, *operands[: self._count], *further[: self._count])

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
        run = functools.partial(self._call, self._tangents(), self._count, operands, tangents)
        return tape.replayed(operands[-1], run) if type(operands[-1]) is tape.Tape else run()

    def batched(self, operands: Sequence[Any], axes: Sequence[int | None]) -> Any:
        run = functools.partial(self._call, self._batch(), tuple(axes[: self._count]), operands)
        return tape.forward(run, operands[-1]) if type(operands[-1]) is tape.Tape else run()


def _sized_entry(entry_for: Callable[..., Any], forward: Forward, name: str, function: Callable[..., Any]) -> Any:
    """Its last attribute has the values of the forward pass's symbols."""
    return entry_for(name, lambda *arguments: function(*arguments[:-1]), forward=forward)


def _with_residuals(call: BoundCall, graph: Graph, kept: Sequence[Node]) -> Graph:
    """They are further outputs, which its form leaves out."""
    same = {y: replace(y, node=node) for y, node in zip(graph.outputs, _outputs(call.result), strict=True)}
    outputs = [*same.values(), *map(Output, kept)]
    form = with_outputs(graph.form, same)
    return call.specialised(replace(graph, form=form, outputs=outputs, checks=list(call.checks)))


class RecordedPlan:
    """What `plan_for` makes takes the captured arrays too, and gives a tuple.

    `entry_for(name, function)` makes an entry.
    """

    def __init__(
        self, call: BoundCall, graph: Graph, plan_for: Callable[[Graph], Plan], entry_for: Callable[..., Any]
    ) -> None:
        if call.out is not None:
            raise ValueError(f"{call.op}: autograd cannot record a write to out; drop out=, or turn gradients off")
        host: Any = call.host  # a foreign one, since it has autograd
        outputs = _outputs(call.result)
        if (
            graph.outputs
            and not outputs
            and any(x is not host.library.unwrapped(x) for x in call.operands if not is_bare(x))
        ):
            raise TypeError(f"{call.op}: the library's transforms cannot pass through ow.vjp; call it inside an ow.op")
        needs = list(map(host.needs_gradient, call.operands))
        reached = _active(outputs, needs)
        self._unused = _unused(outputs, needs)
        self._constants = [position for position, y in enumerate(outputs) if y.dtype.is_inexact and y not in reached]
        with context.tracing(context.Trace(host.promotion, as_node)):
            with by_example():
                spares = from_results.stand_ins(outputs, reached)
                is_large = sum(outputs[i].size * outputs[i].dtype.itemsize for i in spares) >= _LARGE
            variables = [node for node in reached if isinstance(node, Input)]
            may_keep = call.host.library.keeps_residuals and not tape.is_needed(outputs)
            kept = (
                residuals.choose(outputs, sorted(variables, key=lambda x: x.serial)) if may_keep and variables else []
            )
        graph = _with_residuals(call, graph, kept) if kept else graph
        plan = plan_for(graph)
        self._graph, self.explain = graph, plan.explain
        until = sorted({operand for operands in spares.values() for operand in operands}) if is_large else []
        gradients, name = functools.partial(_gradients, call.op, call.result, kept), f"{call.op}_backward"
        is_array, scope = [not is_bare(operand) for operand in call.operands], active_scope.get()
        if scope is not None and scope.is_open:  # Its derivatives are traced in that very scope.
            entry_for, scope = functools.partial(entry_for, forward=Forward(scope, ())), None
        self._takes_key = scope is not None and bool(outputs)
        forward: Callable[..., Any] = functools.partial(directly(plan), (), None, False)
        sizes_in = None
        if scope is None or not outputs:
            backward = functools.partial(_backward, entry_for(name, gradients))
        else:
            # Autograd keeps the call's key as it keeps a number, as one more operand.
            sizes = [*[buffer.shape for buffer in call.inputs], *[y.shape for y in (*outputs, *kept)]]
            extents = [n for shape in sizes for n in shape if is_symbolic(n)]
            entry_for, sizes_in = functools.partial(_sized_entry, entry_for, Forward(scope, extents)), scope.reader()
            backward = functools.partial(_sized_backward, entry_for(name, gradients), sizes_in)
            forward, is_array = functools.partial(_sized_forward, directly(plan)), [*is_array, False]
        self._takes_tape = tape.is_needed(outputs)  # such a plan is for one size, and so takes no key
        if self._takes_tape:
            forward, backward = functools.partial(tape.forward, forward), functools.partial(tape.backward, backward)
            is_array = [*is_array, False]
        rules = _Transforms(call, kept, entry_for, sizes_in)
        recorded = functools.partial(host.with_autograd, forward, backward, is_array, list(spares), until, len(kept))
        self._run = run = recorded(Transforms(rules.tangents, rules.batched)) if outputs else forward
        if type(graph.form) is Output and not (self._constants or self._unused or graph.captured or self._takes_tape):
            direct = getattr(run, "direct", lambda static, out, accumulate, *operands: run(*operands)[0])
            self.direct = (lambda key, *arguments: direct(key, *arguments, key)) if self._takes_key else direct

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        graph = self._graph
        given = [*operands, *graph.captured]
        for position in self._unused:
            given[position] = given[position].detach()
        if self._takes_tape:
            given.append(tape.Tape())
        arrays = self._run(*given, static) if self._takes_key else self._run(*given)
        if self._constants:
            arrays = [array.detach() if i in self._constants else array for i, array in enumerate(arrays)]
        return graph.assembled(graph.form, arrays, operands)


def needs_split(call: BoundCall) -> bool:
    """Whether the gradient may read an external function's results, in a backward pass that cannot have a tape."""
    is_compiled = not call.host.library.has_values and call.needs_gradient and call.out is None
    return is_compiled and tape.is_needed([*_outputs(call.result), *call.writes.values()])


class SplitPlan:
    """Two calls. The first runs the external functions, and the second takes their results as further operands."""

    def __init__(self, call: BoundCall, graph: Graph, entry_for: Callable[..., Any]) -> None:
        from opwright.ir.replay import Records  # a program without external functions starts sooner without it

        leaves, structure = trees.flatten(call.result)
        nodes, writes, checks = [*_outputs(call.result), *call.writes.values()], call.writes, call.checks
        records, count = Records(nodes), len(call.operands)

        def recorded(*_: Node) -> list[Node]:
            context.current().checks.extend(checks)
            return records.values

        def replayed(*given: Node) -> Any:
            new = dict(zip(nodes, records.replayed(given[count:]), strict=True))
            context.current().writes.update({position: new[final] for position, final in writes.items()})
            return trees.unflatten(structure, [new[leaf] if isinstance(leaf, Node) else leaf for leaf in leaves])

        self._first, self._second = entry_for(call.op, recorded), entry_for(call.op, replayed)
        self._captured = graph.captured

    def explain(self, code: bool) -> str:
        return "backend: two library ops in torch.compile's graph"

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        given = [*operands, *self._captured]
        results = self._first.call((), None, False, *[x if is_bare(x) else x.detach() for x in given])
        return self._second.call((), None, False, *given, *results)


def _is_recorded_write(final: Node) -> bool:
    """False if gradients were off for every write to an operand, given the alias that holds its final value."""
    return not isinstance(last_recorded(final.args[0]), Input)


def _new_results(call: BoundCall) -> list[Node]:
    finals = set(call.writes.values())
    return [y for y in _outputs(call.result) if y not in finals]


def can_write_unseen(call: BoundCall) -> bool:
    """Whether autograd would record nothing of a call that writes, as of an optimiser that turns gradients off."""
    host, needs = call.host, list(map(call.host.needs_gradient, call.operands))
    watched = [operand for operand, is_needed in zip(call.operands, needs, strict=True) if is_needed]
    if not all(host.requires_gradient(x) and host.library.unwrapped(x) is x for x in watched):
        return False  # one of the library's own transforms is running
    recorded = {position: final for position, final in call.writes.items() if _is_recorded_write(final)}
    outputs = [*_new_results(call), *recorded.values()]
    return not any(needs[position] for position in recorded) and _active(outputs, needs).isdisjoint(outputs)


class WritingPlan:
    """A call whose writes the library must see. It gets the final values as results, and copies them into place.

    Autograd then treats views and leaves as it does for any write. The backward pass reads copies of the old values.
    """

    def __init__(
        self, call: BoundCall, graph: Graph, plan_for: Callable[[Graph], Plan], entry_for: Callable[..., Any]
    ) -> None:
        self._op, self._library, self._graph = call.op, call.host.library, graph
        self._check = call.unit(graph, None, True).write_check
        self._outputs = sorted(graph.outputs, key=lambda output: output.into is not None)
        finals = {y.into: call.writes[y.into] for y in self._outputs if y.into is not None}
        self._recorded = {position for position, final in finals.items() if _is_recorded_write(final)}
        pure = copy.copy(call)
        pure.result = [
            *_new_results(call),
            *[y if position in self._recorded else differentiate.stop_gradient(y) for position, y in finals.items()],
        ]
        reached = _active(pure.result, list(map(call.host.needs_gradient, call.operands)))
        self._copied = [] if reached.isdisjoint(pure.result) else list(finals)
        outputs = [replace(output, into=None) for output in self._outputs]
        functional = replace(graph, form=Apply(None, outputs), outputs=outputs, captured=[])
        self._run = RecordedPlan(pure, functional, plan_for, entry_for)
        self.explain = self._run.explain

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        if self._check:
            self._check(static, out, accumulate, *operands)
        library, given = self._library, [*operands, *self._graph.captured]
        old = list(given)
        for position in self._copied:
            old[position] = library.recorded_copy(self._op, given[position])
        arrays = dict(zip(self._outputs, self._run(static, None, False, *old), strict=True))
        for output in self._outputs:
            if output.into is not None:
                library.recorded_write(self._op, given[output.into], arrays[output], output.into in self._recorded)
                arrays[output] = given[output.into]
        return assembled(self._graph.form, arrays, operands)
