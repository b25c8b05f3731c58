"""Plain `for` loops, against the undecorated function and PyTorch's autograd, and whether they became one loop."""

import copy
import dataclasses
import math
import os
import threading
from typing import NamedTuple

import looping_programs
import numpy as np
import pytest
import torch

import opwright as ow
from opwright.frontend.rolling import driver
from opwright.ir import body, counted, limits, trees

N = 20
X = np.random.default_rng(0).normal(size=(N, 3))
SEEDS = range(40) if os.environ.get("OPWRIGHT_TEST_FULL") else None


class Made(NamedTuple):
    length: int | None  # None if it is known only at run time
    carries: list  # their shapes
    checks: int


@pytest.fixture
def loops(monkeypatch):
    """Each loop that is made from now on. However little its steps do, it is worth one."""
    found, build_loop, build_while = [], body.build_loop, counted.build_while

    def counted_one(length, carries, scanned, stacked, checks):
        found.append(Made(length, [carry.initial.shape for carry in carries], len(checks)))
        return build_loop(length, carries, scanned, stacked, checks)

    monkeypatch.setattr(threading, "active_count", lambda: 1)  # or a second trace would confirm the first
    monkeypatch.setattr(driver, "MOST_UNROLLED", 0)
    monkeypatch.setattr(body, "build_loop", counted_one)
    monkeypatch.setattr(counted, "build_while", lambda *args: found.append(Made(None, [], 0)) or build_while(*args))
    return found


def assert_same(function, *args):
    """In its results, the types of Python's numbers among them, and what it writes."""
    mine, theirs = copy.deepcopy(args), copy.deepcopy(args)
    (got, structure), (wanted, expected) = map(
        trees.flatten, [(ow.op(function)(*mine), mine), (function(*theirs), theirs)]
    )
    assert structure == expected
    for a, b in zip(got, wanted, strict=True):
        if hasattr(b, "shape"):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12)
        else:
            assert (type(a), a) == (type(b), b)


def iterates(x):
    total = 0.0
    for row in x:
        total = 0.5 * total + row[0]
    return total, row * 1


def goes_backwards_with_two_counters(x):
    h = np.zeros(3)
    for n, (t, row) in enumerate(zip(reversed(range(N)), x, strict=True), 5):
        h = 0.5 * h + x[t] * row + n
    return h, n, t


def keeps_pythons_numbers(x, dt=0.25):
    time, count, h, seen = 0.0, 0, x[0], []
    table = [n / 8 for n in range(N)]
    for t in range(N):
        h = 0.5 * h + math.gamma(1 + t / N) * time + table[t] + x[count // 2]
        time += dt
        count += 2
        seen.append((t, time))
    return h, time, count, seen


def reads_what_it_has_appended(x):
    rows = [x[0], x[1], x[2]]
    for t in range(N):
        rows.append(0.5 * rows[-3] - 0.25 * rows[t + 1] + x[t])
    return np.stack(rows), len(rows), rows[7]


def rotates_buffers(x):
    a, b, c = x * 1, np.zeros(x.shape), np.zeros(x.shape)
    first = a
    for _ in range(N):
        c[1:] = 0.5 * b[1:] - a[:-1]
        a, b, c = b, c, a
    first += 1
    return a, b, c


@dataclasses.dataclass
class Box:
    value: object


def has_its_state_in_objects(x):
    box, state = Box(x[0]), {"pair": (x[1], x[2])}

    def advance(row):
        box.value = 0.5 * box.value + row * state["pair"][0]

    for row in x:
        advance(row)
        state["pair"] = state["pair"][1], 0.5 * box.value
    return box.value, state


def leaves_a_view_and_a_closure(x):
    for t in range(N):
        row = x[t]
        row *= 2
        last = lambda n=t: n  # noqa: E731
    row += 1
    return last()


def branches_on_its_counter(x):
    h = x[0]
    for t in range(N):
        if t == N - 2:
            break
        h = 0.5 * h + x[t]
        if t < 8:
            continue
        h = h + 1
    else:
        h = -h
    return h, t


def records_every_third_step(x):
    h, kept, times = x[0], [], np.linspace(0, 1, 2 * N)
    for t in range(2 * N):
        h = 0.5 * h + math.sin(times[t])
        if t % 3 == 0:
            kept.append(h)
    return np.array(kept), h


def nests(x):
    x = x[:8] @ x[:10].T
    out = np.empty((6, 8))
    for i in range(6):
        for j in range(8):
            out[i, j] = x[i : i + 3, j : j + 3].sum()
    return out


def solves_a_triangle(x):
    a = x[:8] @ x[:8].T + 8 * np.eye(8)
    for i in range(8):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]
        a[i, i:] *= 1 + 1 / a[i, i:].sum()
    return a


def smooths_backwards(x):
    h, forward = x[0], []
    for row in x:
        h = 0.5 * h + row
        forward.append(h)
    for t in range(N - 1, -1, -1):
        h = 0.5 * h + forward[t]
    return h


ROLLED = {
    iterates: [N],
    goes_backwards_with_two_counters: [N],
    keeps_pythons_numbers: [N],
    reads_what_it_has_appended: [N],
    rotates_buffers: [N],
    has_its_state_in_objects: [N],
    leaves_a_view_and_a_closure: [N - 1],
    branches_on_its_counter: [8, N - 10],
    records_every_third_step: [12],
    nests: [8, 8, 6],
    solves_a_triangle: [None, 8],
    smooths_backwards: [N, N],
}


@pytest.mark.parametrize("function", ROLLED)
def test_like_steps_become_one_loop(loops, function):
    assert_same(function, X)
    assert [loop.length for loop in loops] == ROLLED[function]


def test_one_plan_serves_all_lengths(loops, traces):
    @ow.op
    def function(x):
        y = np.zeros_like(x)
        for t in range(1, len(x)):
            y[t] = x[t] + 0.5 * y[t - 1]
        return y

    for n in 30, 40, 50, 60, 77:
        x = np.linspace(0, 1, n)
        before = len(traces)
        np.testing.assert_allclose(function(x), function.__wrapped__(x))
    assert len(traces) == before


def is_given_a_list_of_rows(x):
    h = x[0]
    for row in list(x[:8]):
        h = h + row
    return h


def draws(x):
    rng = np.random.default_rng(0)
    for _ in range(8):
        x = x + rng.normal()
    return x


def counts_its_list(x):
    items = []
    for _ in range(8):
        items.append(x)
        x = x + len(items)
    return x


def changes_a_real_array(x):
    count = np.zeros(1)
    for _ in range(8):
        count += 1
        x = x + count[0]
    return x


def has_a_dictionary_of_steps(x):
    found = {}
    for t in range(8):
        x = found[t] = x + t
    return found


def returns_from_the_symbolic_step(x):
    steps = []
    for t in range(8):
        x = x + t
        steps.append(t)
        if t == 1:
            return x, steps
    return None


def needs_a_real_value(x):
    for t in range(8):
        x = x + (t if np.sin(t) > 0 else 1)
    return x


def appends_what_it_changes(x):
    items = []
    for _ in range(8):
        x += 1
        items.append(x)
    return items[0] * 1


@pytest.mark.parametrize(
    "function",
    [
        draws,
        is_given_a_list_of_rows,
        counts_its_list,
        changes_a_real_array,
        has_a_dictionary_of_steps,
        returns_from_the_symbolic_step,
        needs_a_real_value,
        appends_what_it_changes,
    ],
)
def test_unlike_steps_are_left_as_they_are(loops, function):
    assert_same(function, X)
    assert not loops


def test_a_write_to_what_a_loop_has_shared_reaches_all_its_names(loops):
    def function(x):
        before = x[0]
        for row in x:
            before, step = row, row - before
        before += 1
        return step

    assert_same(function, X[:8])


def test_a_function_that_prints_does_so_in_every_step(loops, capsys):
    @ow.op
    def function(x):
        for _ in range(8):
            print("step")
            x = x + 1
        return x

    function(X[0])
    assert capsys.readouterr().out == "step\n" * 8


def test_short_loops_stay_unrolled(loops, monkeypatch):
    monkeypatch.setattr(driver, "MOST_UNROLLED", 400)
    ow.explain(ow.op(iterates), X)
    assert not loops


@pytest.mark.parametrize(
    ("step", "error"), [(lambda x, t: x[t + 3], IndexError), (lambda x, t: 1 / (t - 15), ZeroDivisionError)]
)
def test_a_step_that_fails_raises_pythons_error(loops, step, error):
    @ow.op
    def function(x):
        h = x[0]
        for t in range(N):
            h = h + step(x, t)
        return h

    with pytest.raises(error):
        function(X)
    assert len(loops) == 1


def test_a_loop_that_is_too_long_to_unroll_is_refused_with_the_reason(monkeypatch):
    @ow.op
    def function(x):
        for t in range(1000):
            x = x + len(str(t))
        return x

    monkeypatch.setattr(limits, "MOST_NODES", 500)
    with pytest.raises(TypeError, match=r"test_rolling.py:\d+ was not rolled, because Python looks at its counter"):
        function(X)


def test_an_array_that_is_filled_step_by_step_is_not_carried(loops):
    def plain(x):
        y = np.zeros_like(x)
        for t in range(N - 3, -1, -1):
            y[t] = x[t] + 0.5 * y[t + 1] - 0.25 * y[t + 2]
        return y

    def explicit(x):
        def step(t, y):
            y[t] = x[t] + 0.5 * y[t - 1]
            return y

        return ow.fori_loop(1, N, step, x)

    assert_same(plain, X)
    ow.explain(ow.op(explicit), X)
    assert loops == [Made(N - 2, [(3,), (3,)], 0), Made(N - 1, [(3,)], 0)]


def test_the_items_of_a_list_are_stacked_and_added_as_one_array(loops, monkeypatch):
    def function(x):
        rows = []
        for t in range(len(x)):
            rows.append(x[t] * 2)
        return np.stack(rows, 1), np.array(rows), sum(rows)

    monkeypatch.setattr(limits, "MOST_NODES", 150)
    assert_same(function, np.tile(X, (10, 1)))


def test_masked_slices_and_triangular_loops_have_gradients(loops):
    def total(x):
        return solves_a_triangle(x).sum()

    direction = 1e-6 * np.cos(np.arange(X.size)).reshape(X.shape)
    difference = total(X + direction) - total(X - direction)
    np.testing.assert_allclose(2 * (ow.grad(total)(X) * direction).sum(), difference, rtol=1e-5)
    assert loops[0].length is None


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3, dtype=torch.float64)

    def forward(self, x):
        h, outputs, sums = x.new_zeros(3), [], torch.zeros(len(x), dtype=x.dtype)
        for t, row in enumerate(x[1:]):
            h = torch.tanh(self.layer(h) + row)
            sums[t] = x[t : t + 2, 0] @ h[:2]
            outputs.append(h)
        return torch.stack(outputs).sum() + sums.sum()


def writes_ahead_of_its_items(x):
    column = x[:, 0]
    for i, (a, b) in enumerate(zip(column[:-1], x[1:, 0], strict=True)):
        column[i], column[i + 1] = b + 0.1 * a, np.sin(a) + 0.5 * b


def counts_in_an_attribute_of_a_function(x):
    def force(y):
        force.calls += 1
        return y / force.calls

    force.calls, h = 0, x[0]
    for row in x:
        h = h + force(row)
    return h, force.calls


@pytest.mark.parametrize("function", [writes_ahead_of_its_items, counts_in_an_attribute_of_a_function])
def test_a_step_sees_what_the_last_one_has_changed(loops, function):
    assert_same(function, X)
    assert loops


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_a_selection_may_be_updated_in_each_step(loops, convert):
    def decays(x):
        positive = x[x > 0]
        for _ in range(N):
            positive *= 0.9
        return positive.sum()

    assert_same(decays, convert(X))


def test_the_first_step_may_differ_in_needing_a_gradient(loops):
    def warms_up(x):
        h = x[0].detach()
        for row in x:
            h = 0.9 * h + (row if h.requires_grad else 3 * row)
        return h

    x = torch.tensor(X, requires_grad=True)
    torch.testing.assert_close(ow.op(warms_up)(x), warms_up(x))
    assert loops


def swaps_what_it_goes_through(x):
    y, z, total = x[:, 0] * 1, x[:, 1] * 1, 0.0
    for value in y:
        z[:] = 0.9 * y
        y, z, total = z, y, 0.5 * total + value
    return total


def names_a_total_before_it_is_an_array(x):
    total = 0.0
    for row in x:
        before = total
        total += row
        x[0] += before


def changes_a_shape(x):
    y, h = np.zeros((1, 3)), x[0]
    for row in x:
        h, y.shape = 0.9 * h + row * len(y), y.shape[::-1]
    return h


@pytest.mark.parametrize("function", [swaps_what_it_goes_through, names_a_total_before_it_is_an_array, changes_a_shape])
def test_steps_that_only_look_alike(loops, function):
    assert_same(function, X)


def test_a_list_argument_may_give_the_ends_of_an_inner_loop(loops):
    def knapsack(values, weights):
        best = np.zeros(12)
        for value, weight in zip(values, weights, strict=True):
            for room in range(11, weight - 1, -1):
                best[room] = np.maximum(best[room], best[room - weight] + value)
        return best

    fused = ow.op(knapsack)
    for weights in [2, 2, 2, 2, 2, 2, 2, 3], [2, 2, 2, 2, 1, 2, 3, 1]:
        np.testing.assert_allclose(fused(X[:8, 0], weights), knapsack(X[:8, 0], weights))


def test_a_loop_rolls_under_jvp(loops):
    assert ow.jvp(lambda x: iterates(x)[0], (X,), (X,))[1] == pytest.approx(iterates(X)[0])
    assert loops


def test_a_loop_that_writes_keeps_its_trace_beside_parameters(traces):
    layer, x = torch.nn.Linear(3, 3).double(), torch.tensor(X)

    def recurrent(x):
        states = torch.zeros_like(x)
        for t in range(1, N):
            states[t] = torch.tanh(layer(x[t]) + states[t - 1])
        return states.relu_()

    fused = ow.op(recurrent)
    with torch.no_grad():
        fused(x), fused(x), traces.clear()
        torch.testing.assert_close(fused(x), recurrent(x))
    assert "recurrent" not in traces


def test_a_module_rolls_with_its_gradients(loops):
    torch.manual_seed(0)
    module, x = Recurrent(), torch.tensor(X, requires_grad=True)
    got, wanted = (torch.autograd.grad(f(x), [x, *module.parameters()]) for f in (ow.op(module), module))
    torch.testing.assert_close(got, wanted)
    assert loops == [Made(N - 1, [(3,)], 0)]


@pytest.mark.parametrize("is_regular", [True, False])
@pytest.mark.parametrize("seed", SEEDS or [2, 5])
@pytest.mark.sampled(2)
def test_random_programs(loops, seed, is_regular):
    assert_same(looping_programs.program(seed, np, is_regular)[0], *looping_programs.arguments(seed))
    assert loops or not is_regular


@pytest.mark.parametrize("seed", SEEDS or [3])
def test_the_gradients_of_random_programs(loops, seed):
    function, found = looping_programs.program(seed, torch, is_regular=True, is_ragged=False)[0], []
    for each in function, ow.op(function):
        *arrays, rate = looping_programs.arguments(seed)
        leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
        copies = [leaf * 1 for leaf in leaves]
        results = [*each(*copies, rate)[0], *copies]
        found.append([*results, *torch.autograd.grad(sum((y * 1).sin().sum() for y in results), leaves)])
    torch.testing.assert_close(*found)
    assert loops


def test_a_carry_whose_order_in_memory_alternates_aliases_as_in_numpy():
    def program(x):
        x = x + 0
        for _ in range(101):
            x.ravel()[1] += 1  # This writes to a copy while x is packed by columns.
            x = x.T * 0.99
        return x

    x = np.arange(9.0).reshape(3, 3)
    np.testing.assert_allclose(ow.op(program)(x), program(x))
