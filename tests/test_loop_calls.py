"""What scan, fori_loop, while_loop and cond take, give and refuse, inside and outside an op."""

import collections
import gc
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow

STEPS = 70  # too many to be written out
X = np.random.default_rng(0).normal(size=STEPS)
ROWS = np.random.default_rng(1).normal(size=(STEPS, 100))
Pair = collections.namedtuple("Pair", "old new")

inside_and_outside = pytest.mark.parametrize("wrapped", [ow.op, lambda f: f], ids=["inside", "outside"])


def plain_scan(step, carry, xs, reverse=False):
    ys = {}
    for t in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[t] = step(carry, xs[t])
    return carry, np.stack([ys[t] for t in range(len(xs))])


def in_lanes(carry, x):
    return carry + x, carry * x


def across_lanes(carry, x):
    return carry[::-1] + x, carry * x


@inside_and_outside
def test_trees_keep_their_structure(wrapped):
    def step(carry, x):
        pair = carry["pair"]
        return {"none": None, "pair": Pair(pair.new, pair.old + x["u"])}, [x["v"][1], None]

    def f(x):
        return ow.scan(step, {"pair": Pair(0, 0.0), "none": None}, {"u": x, "v": (None, 2 * x)})

    last, ys = wrapped(f)(X)
    assert (type(last["pair"]), last["none"], ys[1]) == (Pair, None, None)
    assert_allclose(last["pair"], [X[::2].sum(), X[1::2].sum()])
    assert_array_equal(ys[0], 2 * X)


@inside_and_outside
def test_a_list_of_numbers_is_a_tree_in_a_carry_and_an_array_in_xs(wrapped):
    assert wrapped(lambda first: ow.fori_loop(0, 10, lambda i, s: [s[1], s[0] + s[1]], first))([0, 1]) == [55, 89]
    assert_array_equal(wrapped(lambda: ow.scan(lambda c, x: (c + x, c), 0, [1, 2, 3]))()[1], [0, 1, 3])


@inside_and_outside
def test_a_number_in_the_carry_takes_the_type_that_a_step_gives_it(wrapped):
    def f(x):
        return ow.scan(lambda c, x: ((c[0] + x, c[1] + 1, c[2] / 2), None), (0, 0, 1), x)[0]

    total, count, small = wrapped(f)(X.astype(np.float32))
    assert (total.dtype, count.dtype, count, small) == (np.float32, np.int64, STEPS, 0.5**STEPS)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "complex64"])
def test_other_types(dtype):
    x = (np.abs(ROWS[:, :3]) > 1).astype(dtype)
    for got, want in zip(ow.scan(in_lanes, x[0], x), plain_scan(in_lanes, x[0], x), strict=True):
        assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("step", [in_lanes, across_lanes])
@pytest.mark.parametrize(
    "x", [ROWS[:1], ROWS[::-2, ::-1], ROWS.astype(">f8"), ROWS[:, :0]], ids=["one step", "strided", "swapped", "empty"]
)
def test_layouts(step, x):
    for got, want in zip(ow.scan(step, x[0], x, reverse=True), plain_scan(step, x[0], x, True), strict=True):
        assert_array_equal(got, want)


def test_no_steps_give_a_copy_of_the_carry():
    last, ys = ow.scan(in_lanes, ROWS[0], ROWS[:0])
    assert ys.shape == (0, 100) and not np.shares_memory(last, ROWS)
    assert_array_equal(last, ROWS[0])


def summed(lower, upper, x):
    return ow.fori_loop(lower, upper, lambda i, total: total + x[i], 0.0)


def test_bounds_that_are_arrays_share_one_trace(traces):
    f = ow.op(summed)
    for lower, upper in (3, 50), (5, 5), (7, 3):
        assert_allclose(f(np.array(lower), np.array(upper), X), X[lower:upper].sum())
    assert len(traces) == 1


def test_an_index_is_checked_only_in_the_steps_and_branches_that_run():
    with pytest.raises(IndexError, match=f"index is {STEPS}, but"):
        ow.op(summed)(0, STEPS + 1, X)
    with pytest.raises(IndexError, match=f"index is {STEPS}, but"):
        ow.while_loop(lambda i: X[i] < 9, lambda i: i + 1, 0)
    assert ow.while_loop(lambda s: s[0] < 0, lambda s: (s[0] + 1, X[s[0]]), (999, 2.0))[1] == 2
    guarded = ow.op(lambda x, i: ow.cond(i < STEPS, lambda: x[i], lambda: 0.0))
    assert_array_equal(ow.vmap(guarded, (None, 0))(X, np.array([3, 999])), [X[3], 0])


def test_a_slice_moves_with_the_counter():
    def smoothed(x, steps, width):
        def body(i, y):
            y[2 * i : 2 * i + 2] = x[i : i + width].sum()
            return y

        return ow.fori_loop(0, steps, body, np.zeros(STEPS))

    want = np.convolve(X, np.ones(5), "valid")[: STEPS // 2].repeat(2)
    assert_allclose(ow.op(smoothed)(X, STEPS // 2, 5), want)
    slopes = ow.grad(lambda x: smoothed(x, STEPS // 2, 5).sum())(X)
    assert_array_equal(slopes, 2 * np.convolve(np.arange(STEPS) < STEPS // 2, np.ones(5))[:STEPS])
    with pytest.raises(IndexError, match=f"a slice of 2 starts at {STEPS}, but"):
        ow.op(smoothed)(X, STEPS // 2 + 1, 5)


def test_rules_and_external_functions_in_a_step():
    @ow.external(result=lambda x: (x.shape, x.dtype))
    def sine(x):
        return np.sin(x)

    sine.jvp(lambda primals, tangents, result: 2 * tangents[0] * ow.cos(primals[0]))  # twice the true derivative
    x, slope = 0.3, 1.0
    for _ in range(9):
        x, slope = np.sin(x), 2 * slope * np.cos(x)
    assert_allclose(ow.value_and_grad(lambda x: ow.fori_loop(0, 9, lambda i, x: sine(x), x))(np.array(0.3)), (x, slope))


def test_vjp_jacobian_and_hessian():
    def products(x):
        return ow.scan(lambda c, x: (c * x, c * x), 1.0, x)[1]

    x = 1 + 0.1 * X
    jacobian = np.tril(np.cumprod(x)[:, None] / x)
    assert_allclose(ow.jacobian(products)(x), jacobian)
    assert_allclose(ow.vjp(products, x)[1](X)[0], X @ jacobian)
    hessian = ow.hessian(lambda x: products(x)[-1])(x)
    assert_allclose(hessian, np.prod(x) / np.outer(x, x) * (1 - np.eye(STEPS)), atol=1e-12)


def test_the_gradient_of_a_mapped_while_loop_follows_each_example():
    def grown(x):
        return ow.vmap(lambda x: ow.while_loop(lambda s: s < 100, lambda s: s * 1.1, x))(x).sum()

    x = np.linspace(90, 1, 200)  # the first examples end long before the last
    want = 1.1 ** np.ceil(np.log(100 / x) / np.log(1.1))
    assert_allclose(ow.grad(grown)(x), want)
    assert_allclose(ow.vmap(ow.grad(grown))(x.reshape(2, 100)), want.reshape(2, 100))


def test_a_mask_along_the_last_axis_stops_no_row():
    mask, x = np.arange(40) > 38, ROWS[:40, :40]
    got = ow.op(lambda x, mask: ow.fori_loop(0, STEPS, lambda i, s: ow.where(mask, s + s[:, :1], s), x))(x, mask)
    assert_allclose(got, x + mask * STEPS * x[:, :1])


def rooted(x):
    return ow.cond(x > 0, lambda: ow.sqrt(x), lambda: 0 * x)


def rooted_before(x):
    root = ow.sqrt(x)
    return ow.cond(x > 0, lambda: root, lambda: 0 * x)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: ow.scan(lambda c, x: (c + ow.where(x > 0, ow.sqrt(x), 0), None), 0.0, x)[0],
        lambda x: ow.where(x > 0, ow.scan(lambda c, x: (x, ow.sqrt(x) + 0 * c), 0.0, x)[1], 0).sum(),
        lambda x: ow.scan(lambda c, x: (c + rooted(x), None), 0.0, x)[0],
        lambda x: ow.vmap(rooted)(x).sum(),
        lambda x: ow.vmap(rooted_before)(x).sum(),
    ],
    ids=["where inside", "where after", "cond inside", "cond under vmap", "closed over under vmap"],
)
def test_the_other_side_adds_exactly_zero_to_a_gradient(f):
    assert_allclose(ow.grad(f)(X), np.where(X > 0, 0.5 / np.sqrt(np.abs(X)), 0))


@inside_and_outside
def test_a_step_writes_to_its_own_copy_of_the_carry(wrapped):
    def fill(i, table):
        table[i] = table[i - 1] + i
        return table

    zeros = np.zeros(STEPS)
    assert_array_equal(wrapped(lambda x: ow.fori_loop(1, STEPS, fill, x))(zeros), np.arange(STEPS).cumsum())
    assert not zeros.any()


@inside_and_outside
@pytest.mark.parametrize("made", [np.zeros, lambda n: X[:n] * 0, torch.zeros], ids=["made", "computed", "torch"])
def test_a_write_to_an_array_from_outside_is_refused(wrapped, made):
    def f(x):
        flags = made(3)

        def side():
            flags[0] += 1

        ow.cond(x[0] > 99, side, lambda: None)
        return flags

    with pytest.raises(TypeError, match="Writing to an array from outside"):
        wrapped(f)(X if made is not torch.zeros else torch.tensor(X))


@pytest.mark.parametrize("draw", [np.random.default_rng(0).normal, lambda: np.random.rand(), lambda: torch.rand(())])
def test_random_numbers_in_a_step_are_refused(draw):
    with pytest.raises(TypeError, match="Drawing random numbers in a step of fori_loop"):
        ow.fori_loop(0, 9, lambda i, x: x + draw(), torch.zeros(()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ow.scan(lambda c, x: c + x, 0.0, X), "scan: the step must return a pair"),
        (lambda: ow.scan(lambda c: c, 0.0, X), "takes 1 positional argument but 2"),
        (lambda: ow.scan(lambda c, x: (c[0], x), (0, 1), X), "must be a tuple of 2 here, but it is one array"),
        (lambda: ow.scan(in_lanes, np.float32(0), X), "is float32, but a step makes it float64"),
        (lambda: ow.scan(in_lanes, 0.0, ROWS), r"must have the shape \(\), but it has \(100,\)"),
        (lambda: ow.scan(in_lanes, 0.0, (X, X[1:])), "must be one size, but they are 70 and 69"),
        (lambda: ow.while_loop(lambda s: s > 0, lambda s: s, X), r"one truth, but it is bool of shape \(70,\)"),
        (lambda: ow.fori_loop(0, 2.5, ow.add, 0), "upper must be one integer"),
        (lambda: ow.fori_loop(0, 9, lambda i, s: s + [1, 2][i], 0), "Reading a number that changes inside a loop"),
        (lambda: ow.cond(True, X, X), "cond: it needs a function where it got ndarray"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_function_that_comes_again_keeps_its_trace_and_sees_changes(traces):
    weights, settings = np.ones(3), {"scale": 2.0}

    def step(carry, x):
        return carry + weights.sum() * settings["scale"], None

    for _ in range(5):
        assert ow.scan(step, 0.0, X)[0] == 6 * STEPS
    weights[0] = 2
    traces.clear()
    assert ow.scan(step, 0.0, X)[0] == 8 * STEPS and not traces
    settings["scale"] = 1.0
    assert ow.scan(step, 0.0, X)[0] == 4 * STEPS


def test_a_new_lambda_finds_its_plan_and_is_not_kept(monkeypatch):
    def once(value):
        weights = np.full(30, value)
        assert ow.scan(lambda c, x: (c + weights.sum(), None), 0.0, X)[0] == 30 * STEPS * value
        return weakref.ref(weights)

    first = once(1.0)
    monkeypatch.setattr("opwright.dispatch.call.plan_for", None)
    second = once(2.0)
    gc.collect()
    assert first() is None and second() is None


@pytest.mark.parametrize(
    "endless",
    [
        lambda n: ow.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1][::-1] % 7), (0, ROWS[0])),
        lambda n: ow.fori_loop(0, np.array(n), lambda i, s: s % 7 + 1, 0.0),
    ],
    ids=["repeated plan", "one kernel"],
)
def test_ctrl_c_ends_a_loop(endless):
    endless(3)  # so that the signal does not arrive while it is compiled
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        endless(1 << 62)
    timer.join()


def test_threads_share_a_plan():
    inputs = [ROWS * k for k in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: ow.scan(across_lanes, x[0], x, reverse=True)[1], inputs)
    for x, got in zip(inputs, results, strict=True):
        assert_array_equal(got, plain_scan(across_lanes, x[0], x, True)[1])
