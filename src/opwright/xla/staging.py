"""Plans a graph for JAX's tracers. Running such a plan writes its steps into the program that JAX is lowering."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback

from opwright.backends.device import Device
from opwright.dispatch.control import Driver, Run
from opwright.dispatch.repeating import Repeater
from opwright.dispatch.stages import Stages, plan_for
from opwright.interop.host import CompilationUnit, Host, Plan
from opwright.interop.numpy import NUMPY
from opwright.ir.graph import nodes_of
from opwright.ir.kinds import Composite, Compound, External
from opwright.ir.kinds.external import has_effects
from opwright.ir.kinds.loop import Course, Loop, Step
from opwright.ir.node import Node, walk
from opwright.xla.calls import CustomCall

# (the arrays, the Python numbers among the operands by position) -> the results
Staged = Callable[[Sequence[Any], dict[int, Any]], Sequence[Any]]


def merged(arrays: Sequence[Any], numbers: dict[int, Any]) -> list[Any]:
    """The operands of a call."""
    given = iter(arrays)
    return [numbers[k] if k in numbers else next(given) for k in range(len(arrays) + len(numbers))]


class _XlaDriver(Driver):
    """What our executor cannot repeat becomes one of XLA's loops, and a branch one of its conditionals."""

    name = "XLA"

    def branch(self, if_true: Run, if_false: Run, is_number: bool) -> Run:
        def run(static: Any, truth: Any, *operands: Any) -> Any:
            sides = [functools.partial(side, static, None, False) for side in (if_true, if_false)]
            return lax.cond(truth, *sides, *operands)

        return run

    def loop(self, run_step: Run, course: Course, count: int) -> Run:
        length, reverse, _ = course

        def run(static: Any, *operands: Any) -> Any:
            def step(number: Any, state: Sequence[Any]) -> Any:
                position = length - 1 - number if length and reverse else number
                return run_step(static, None, False, position, *state, *operands[count:])

            if length is None:
                return lax.while_loop(lambda state: state[0], functools.partial(step, np.int64(0)), operands[:count])
            return lax.fori_loop(np.int64(0), np.int64(length), step, operands[:count])

        return run

    def repeat(self, loop: Loop, step: Step, since: int) -> list[int]:
        return Repeater(self.stages, loop, step, since).natively(_chosen) or self.step_by_step(loop, step, since)


def _chosen(truth: Any, if_true: Sequence[Any], if_false: Sequence[Any]) -> Sequence[Any]:
    return [a if a is b else lax.select(truth != 0, a, b) for a, b in zip(if_true, if_false, strict=True)]


class _Xla(Device[CompilationUnit]):
    """XLA drops a call whose results are unused, so as on a lazy device the results must come with the checks."""

    backend, repeats_plans, is_lazy = "cpu", True, True

    def plan(self, unit: CompilationUnit) -> Plan:
        unit.packed = len(unit.graph.outputs)  # as XLA's arrays are
        return CustomCall(unit)

    def add_control(self, stages: Stages, node: Compound) -> list[int]:
        return _XlaDriver(stages).add(node)


def _all_nodes(roots: Sequence[Node]) -> Iterator[Node]:
    for node in walk(roots):
        yield node
        for body in node.subgraphs():
            yield from _all_nodes(body.outputs)


def _needs_python(node: Node) -> bool:
    """Inside a loop, an op with a registered kernel is still a composite."""
    has_kernel = isinstance(node, Composite) and any(backend == "cpu" for backend, _ in node.offer.kernels)
    return has_kernel or isinstance(node, External)


def _natively(unit: CompilationUnit) -> Staged:
    host = Host(unit.host.library, _Xla())
    host.destination = unit.host.destination  # the passes do for the bodies of loops what they do outside jax.jit
    plan = plan_for(replace(unit, host=host, numbers=frozenset()))

    def run(arrays: Sequence[Any], numbers: dict[int, Any]) -> Any:
        with jax.enable_x64(True):  # for Python's numbers, and for what our own steps hand to each other
            held = {k: np.asarray(0.0 if number is None else number) for k, number in numbers.items()}
            return plan((), None, False, *merged(arrays, held))

    return run


def _by_callback(unit: CompilationUnit) -> Staged:
    """The whole plan runs on NumPy's views, so its external functions keep their order."""
    plan, x64 = plan_for(replace(unit, host=NUMPY)), jax.enable_x64.value
    types = [jax.ShapeDtypeStruct(y.node.shape, y.node.dtype.numpy) for y in unit.graph.outputs]
    must_run = has_effects(*walk(unit.graph.computed))

    def callback(numbers: dict[int, Any], context: Any, results: Sequence[Any], *arrays: Any) -> None:
        with jax.enable_x64(x64):  # the setting belongs to a thread
            found = plan((), None, False, *merged(list(map(np.asarray, arrays)), numbers))
        for result, values in zip(results, found, strict=True):
            np.asarray(result)[...] = values

    def run(arrays: Sequence[Any], numbers: dict[int, Any]) -> Any:
        return buffer_callback(functools.partial(callback, numbers), types, has_side_effect=must_run)(*arrays)

    return run


def staged(unit: CompilationUnit) -> Staged:
    """For a specialised graph whose inputs are packed by rows, and whose form is the tuple of its outputs."""
    nodes = _all_nodes(nodes_of(unit.graph.outputs, unit.graph.checks))
    return _by_callback(unit) if any(map(_needs_python, nodes)) else _natively(unit)
