"""What is stored and what is recomputed, where broadcasting has enlarged a value."""

import itertools

import numpy as np
import pytest
from plans import floats, plan_of

import opwright as ow


def gram(x):
    return np.exp(-((x[:, None] - x) ** 2))


def normalised(rounds, step=lambda k, axis: k / k.sum(axis, keepdims=True)):
    """Sinkhorn's iteration on the matrix itself, in a loop that is not rolled."""

    def loss(x):
        k = gram(x)
        for axis in [1, 0] * rounds:
            k = step(k, axis)
        return (k * k).sum()

    return loss


def in_logarithms(k, axis):
    return k - ow.logsumexp(k, axis, keepdims=True)


@pytest.mark.parametrize("transform", [lambda f: f, ow.grad], ids=["value", "gradient"])
def test_work_is_linear_in_the_length_of_a_chain(transform):
    short, long = (plan_of(transform(normalised(rounds)), floats(500)).ops for rounds in (8, 16))
    assert long["exp"] == short["exp"]
    assert long["divide"] < 2.2 * short["divide"]


def test_a_chain_of_cheap_steps_is_linear_too():
    short, long = (plan_of(normalised(rounds, in_logarithms), floats(500)).ops for rounds in (12, 24))
    assert long["subtract"] < 2.2 * short["subtract"]


def test_a_backward_pass_with_saved_sums_is_linear_too():
    def scaled(rounds):
        def loss(x, scales):
            k, total = [gram(x)], 0
            for scale in [scales[i] for i in range(rounds)]:
                k.append(k[-1] / scale)
            while k:
                total = np.sin(k.pop() + total).sum()
            return total

        return plan_of(loss, floats(500), floats(rounds, 500)).ops["divide"]

    assert scaled(40) < 2.2 * scaled(20)


def test_checkpoints_change_no_value():
    x, direction = np.random.default_rng(0).standard_normal((2, 40))
    loss = normalised(5)
    value, gradient = ow.value_and_grad(loss)(x)
    assert value == pytest.approx(loss(x), rel=1e-12)
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    assert gradient @ direction == pytest.approx(slope, rel=1e-6)


def test_a_larger_matrix_gives_up_its_checkpoints_by_degrees():
    plans = [plan_of(normalised(8), floats(round(1000 * 1.15**step))) for step in range(16)]
    work = [plan.ops["divide"] + 3 * plan.ops["exp"] for plan in plans]
    assert all(larger < 1.5 * smaller for smaller, larger in itertools.pairwise(work))
    assert plans[0].temporary_bytes > 1000 * 1000 * 4
    assert plans[-1].temporary_bytes < 20 << 20


def test_the_checkpoints_of_a_gradient_take_a_few_megabytes_for_each_step():
    assert plan_of(ow.grad(normalised(16)), floats(3000)).temporary_bytes < 32 * (6 << 20)


def test_a_cost_matrix_that_every_step_reads_stays_in_linear_memory():
    def potentials(x):
        k, u = gram(x), x
        for axis in [1, 0] * 10:
            u = 1 / (k * np.expand_dims(u, 1 - axis)).sum(axis)
        return u.sum()

    assert plan_of(ow.grad(potentials), floats(3000)).temporary_bytes < 3000 * 3000


CUBIC = {
    "matmul": lambda k: k @ k,
    "sum": lambda k: (k[:, :, None] * k[None]).sum(1),
    "transposed": lambda k: (k[:, :, None] + k.T[None]).min(1).sum(),
}


@pytest.mark.parametrize("name", CUBIC)
@pytest.mark.parametrize("size", [300, 2049])
def test_nothing_costly_is_computed_inside_a_cubic_loop(name, size):
    plan = plan_of(lambda x: CUBIC[name](gram(x)), floats(size))
    (computing,) = [loop for loop in plan.loops if loop.ops["exp"]]
    assert computing.extents == (size, size)
    assert max(kernel.blocks for kernel in plan.kernels if computing not in kernel.loops) > 1


@pytest.mark.parametrize("view", [np.transpose, lambda k: k[1:]], ids=["transposed", "sliced"])
def test_a_repeated_view_of_a_large_value_is_computed_once_for_each_tile(view):
    plan = plan_of(lambda x, v: (view(gram(x))[:, :, None] * v).sum(1), floats(30_000), floats(30_000, 32))
    assert [len(loop.extents) for loop in plan.loops if loop.ops["exp"]] == [2]
    assert plan.temporary_bytes + plan.tile_bytes < 30 << 20


def test_a_computed_bias_leaves_attention_free_to_take_one_head_at_a_time():
    def attention(q, k, v, t):
        return ow.softmax(q @ k.swapaxes(-1, -2) + np.log1p(abs(t[:, None] - t)), axis=-1) @ v

    plan = plan_of(attention, *[floats(2, 8, 1024, 64)] * 3, floats(1024))
    assert plan.ops["log1p"] == 1
    assert plan.temporary_bytes + plan.tile_bytes < 3 << 20
