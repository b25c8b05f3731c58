"""The list of steps that every device's plans are made of."""

import operator
import weakref

import numpy as np
import pytest

from opwright.backends.steps import StepPlan, Steps, directly
from opwright.dispatch.call import BoundCall
from opwright.interop import host_of
from opwright.interop.numpy import NUMPY
from opwright.ir.kinds import External


def test_a_buffer_is_released_after_its_last_use_unless_it_is_kept():
    steps, made = Steps(1, ()), []

    def doubled(x):
        made.append(weakref.ref(y := x * 2))
        return y

    kept = steps.call(doubled, steps.call(doubled, steps.inputs[0]))
    steps.kept.add(kept)
    steps.call(np.sum, kept)
    alive = steps.call(lambda: [reference() is not None for reference in made])
    assert StepPlan(steps, alive)((), None, False, np.ones(3)) == [False, True]


def test_captured_arrays_follow_the_operands():
    steps = Steps(2, [5])
    steps.call(divmod, *steps.inputs)
    plan = StepPlan(steps, steps.call(lambda *parts: parts, *steps.unpack(2)[::-1]))
    assert plan((), None, False, 17) == directly(plan)((), None, False, 17) == (2, 3)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_every_nested_plan_gets_the_calls_static_argument(monkeypatch, library):
    x = pytest.importorskip(library).asarray(np.eye(20, dtype=np.float32))
    seen, plan_on_cpu, static = [], NUMPY.plan, object()

    def watched(unit):
        plan = plan_on_cpu(unit)
        run = plan.direct
        plan.direct = lambda *arguments: seen.append(arguments[0]) or run(*arguments)
        return plan

    monkeypatch.setattr(NUMPY, "plan", watched)
    call = BoundCall("test", host_of("test", [x]), None, False, [x])
    graph = call.record(lambda x: External(operator.matmul, [x * 2, x], x.shape, x.dtype) + 1)
    result = call.plan(graph, graph.form, True)(static, None, False, x)
    np.testing.assert_array_equal(result, 2 * np.eye(20) + 1)
    assert seen == [static, static]
