"""Calls that a host library's autograd records.

The backward pass differentiates the graph that the forward pass traced, so it never runs the user's function again.
It is a call like any other, and so is recorded in turn when a higher derivative is wanted.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opwright.graph import differentiate, shapes, trees
from opwright.graph.node import Node, walk
from opwright.graph.recording import Apply, Output, Recording
from opwright.hosts.host import Plan, directly
from opwright.request import Request, is_bare


def _gradients(op: str, result: Any, *arguments: Any) -> tuple[Node | None, ...]:
    """The arguments are the operands, a cotangent for each array of the result, and which operands need one."""
    *given, needs = arguments
    if isinstance(result, Apply):
        raise TypeError(f"{op}: autograd cannot go back through ow.vjp; call the op itself, or use ow.grad")
    outputs = [leaf for leaf in trees.flatten(result)[0] if isinstance(leaf, Node)]
    seeds = [(y, ct) for y, ct in zip(outputs, given[len(needs) :], strict=True) if ct is not None]
    # Each trace has its own node for an operand, and a graph of gradients has those of several.
    operands = [node for node in walk(outputs) if node.op == "input"]
    for node in operands:
        shapes.require_unchanged(op, given[node.attr], node)
    inputs = [node for node in operands if needs[node.attr]]
    shares = differentiate.pull_back([y for y, _ in seeds], [ct for _, ct in seeds], inputs)
    totals: dict[int, Node] = {}
    for node, share in zip(inputs, shares, strict=True):
        totals[node.attr] = totals[node.attr] + share if node.attr in totals else share
    return tuple(map(totals.get, range(len(needs))))


def _constants(result: Any) -> list[int]:
    """The positions of the floating results that no gradient passes through, as with stop_gradient and zeros_like."""
    outputs = [leaf for leaf in trees.flatten(result)[0] if isinstance(leaf, Node)]
    active: set[Node] = set()
    for node in walk(outputs, differentiate.gradient_sources):
        is_variable = node.op == "input" and node.dtype.is_inexact and node.number is None
        if is_variable or not active.isdisjoint(differentiate.gradient_sources(node)):
            active.add(node)
    return [position for position, y in enumerate(outputs) if y.dtype.is_inexact and y not in active]


class RecordedPlan:
    """`plan` takes the captured arrays too, and gives a tuple. `entry_for(name, function)` makes an entry."""

    def __init__(self, request: Request, recording: Recording, plan: Plan, entry_for: Callable[..., Any]) -> None:
        if request.out is not None:
            raise ValueError(f"{request.op}: autograd cannot record a write to out; drop out=, or turn gradients off")
        host: Any = request.host  # a foreign one, since it has autograd
        self._recording, self.explain = recording, plan.explain
        self._constants = _constants(request.result)
        entry = entry_for(f"{request.op}_backward", functools.partial(_gradients, request.op, request.result))

        def backward(needs: Sequence[bool], operands: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            call = entry.call
            return call((needs,), None, False, *operands, *cotangents)

        forward = functools.partial(directly(plan), (), None, False)
        is_array = [not is_bare(operand) for operand in request.operands]
        self._run = run = host.recording(forward, backward, is_array)
        if type(recording.form) is Output and not self._constants and not recording.captured:
            self.direct = lambda static, out, accumulate, *operands: run(*operands)[0]

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        recording = self._recording
        arrays = self._run(*operands, *recording.captured)
        if self._constants:
            arrays = [array.detach() if i in self._constants else array for i, array in enumerate(arrays)]
        return recording.assembled(recording.form, arrays, operands)
