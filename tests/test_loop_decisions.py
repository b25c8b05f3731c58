"""Where each part of a loop runs: inside one kernel, repeated by generated code, or outside the loop altogether."""

import re

import numpy as np
import pytest
from plans import floats, plan_of

import opwright as ow
from opwright.dispatch.planner import Planner

STEPS = 1000


def explained(function, *arguments):
    """The lines of a plan: those inside its loops, and the others."""
    lines = ow.explain(function, *arguments).splitlines()
    inside, depth = [], None
    for line in lines:
        indent = len(line) - len(line.lstrip())
        depth = None if depth is not None and indent <= depth else depth
        inside.append(depth is not None)
        depth = indent if depth is None and line.lstrip().startswith("repeat") else depth
    return ["\n".join(line for line, mine in zip(lines, inside, strict=True) if mine == wanted) for wanted in (1, 0)]


def scans(plan):
    return [loop for loop in plan.loops if loop.kind == "scan"]


def garch(p, returns):
    def step(carry, r):
        variance, total = carry
        return (p[0] + p[1] * r * r + p[2] * variance, total + np.log(variance) + r * r / variance), None

    return ow.scan(step, (p[0], 0.0), returns)[0][1]


def test_a_scalar_carry_stays_in_one_kernel_and_its_logarithm_goes_onto_the_lanes():
    plan = plan_of(garch, floats(3), floats(STEPS))
    (scan,) = scans(plan)
    assert (scan.extents, scan.lanes, plan.host_calls) == ((STEPS, 1), 1, 0)
    assert not scan.ops.keys() & {"log", "divide"}
    assert plan.ops["log"] == 1


def test_value_and_gradient_share_the_forward_loop():
    assert len(scans(plan_of(ow.value_and_grad(garch), floats(3), floats(STEPS)))) == 2


def test_independent_elements_take_the_lanes_and_a_short_axis_is_written_out():
    def selective(decay, xs):
        def step(h, x):
            h = decay * h + x[:, None]
            return h, h.sum(1)

        return ow.scan(step, decay, xs)[1]

    (scan,) = scans(plan_of(selective, floats(500, 4), floats(STEPS, 500)))
    assert (scan.extents, scan.ops["multiply"]) == ((STEPS, 500), 4)
    assert scan.lanes >= 8


def test_a_batch_of_scalar_loops_is_one_loop_on_the_lanes():
    (scan,) = scans(plan_of(ow.vmap(garch), floats(100, 3), floats(100, STEPS)))
    assert scan.extents == (STEPS, 100)


def test_what_nothing_reads_is_dropped():
    def first(x):
        return ow.scan(lambda s, _: ((np.sin(s[0]), np.cos(s[1] + s[0])), np.exp(s[0])), (x, x), None, STEPS)[0][0]

    assert set(plan_of(first, floats(100)).ops) == {"sin"}


def test_a_loop_without_a_recurrence_is_no_loop():
    plan = plan_of(lambda xs: ow.scan(lambda total, x: (total + np.exp(x).sum(), x * 2), 0.0, xs), floats(STEPS, 300))
    assert not scans(plan)
    assert not explained(lambda xs: ow.scan(lambda total, x: (total + x, None), xs[0], xs)[0], floats(STEPS, 300))[0]


def test_a_loop_ends_once_its_mask_is_false_throughout():
    def escape(c):
        def step(z, _):
            return np.where(abs(z) < 2, z * z + c, z), None

        return ow.scan(step, c, None, 10**12)[0]

    np.testing.assert_array_equal(ow.op(escape)(np.array([1.0, 3.0, 0.5])), [2.0, 3.0, 3.1533355712890625])


def rnn(w, xs):
    def step(h, x):
        h = np.tanh(x @ w.T + h @ w)
        return h, h

    return (ow.scan(step, xs[0], xs)[1] ** 2).sum()


def test_only_the_recurrent_products_stay_in_a_network_s_loops():
    inside, outside = explained(ow.grad(rnn), floats(64, 64), floats(100, 32, 64))
    assert inside.count("contract over") == 2
    assert "from Python" not in inside
    assert "64 x 64:" not in inside  # the weights are transposed once, before the backward loop
    assert "contract over 100 x 32 x 64" in outside
    assert outside.count("contract over 100r x 32r x 64 x 64") == 2


def test_a_product_whose_weights_outgrow_the_cache_stays_in_the_loop_s_plan():
    inside = explained(rnn, floats(1000, 1000), floats(100, 32, 1000))[0]
    assert "contract over" in inside
    assert "from Python" not in inside


def smoothed(u, rate, steps=STEPS):
    def step(u, _):
        u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2])
        return u, None

    return (ow.scan(step, u, None, steps)[0] ** 2).sum()


def test_generated_code_repeats_a_stencil_between_two_buffers():
    inside, outside = explained(smoothed, floats(5000), 0.1)
    assert f"repeat {STEPS} times, from generated code" in outside
    assert re.findall(r"store over (\d{3,})", inside) == ["4998"]


def test_a_carry_that_is_only_handed_on_is_not_copied():
    def wave(u):
        def step(both, _):
            old, u = both
            old[1:-1] = u[2:] + u[:-2] - old[1:-1]
            return (u, old), None

        return ow.scan(step, (u, u), None, STEPS)[0][1]

    assert explained(wave, floats(5000))[0].count("store over") == 1


@pytest.mark.parametrize(("argnums", "saves"), [(0, False), (1, True)])
def test_carries_are_saved_only_if_the_gradient_reads_them(argnums, saves):
    text = ow.explain(ow.grad(smoothed, argnums), floats(5000), 0.1)
    most = max(map(int, re.findall(r"(\d+) for results", text)))
    assert (most >= STEPS * 5000 * 4) == saves


def test_large_carries_are_saved_only_at_checkpoints():
    text = ow.explain(ow.value_and_grad(lambda u, rate: smoothed(u, rate, 10_000), 1), floats(1 << 16), 0.1)
    assert max(map(int, re.findall(r"(\d+) for results", text))) < 110 * (4 << 16)
    # One pair of loops gives the value and the checkpoints. The backward loop holds two more.
    assert text.count("repeat 100 times") == 5


def test_a_cheap_branch_is_a_select_and_a_costly_one_is_skipped():
    def chosen(x):
        return ow.cond(x[0] > 0, np.sin, np.cos, x)

    assert "one of these two" not in ow.explain(chosen, floats(10))
    assert "one of these two" in ow.explain(chosen, floats(100_000))


def test_a_loop_in_one_kernel_needs_no_plan_for_a_new_length(monkeypatch):
    function, p, rng = ow.value_and_grad(ow.op(garch)), np.array([0.1, 0.1, 0.8]), np.random.default_rng(0)
    for length in (300, 400, 500):
        function(p, rng.normal(size=length))
    returns = rng.normal(size=444)
    expected = ow.value_and_grad(lambda p, returns: garch(p, returns))(p, returns)
    monkeypatch.setattr(Planner, "prepare", None)
    np.testing.assert_equal(function(p, returns), expected)
