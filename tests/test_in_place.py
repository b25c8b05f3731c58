"""What becomes of a write after tracing: its rules, where it is done, and how it reaches the caller on each host."""

import random

import array_api_strict
import dask.array as da
import jax
import numpy as np
import pytest
import torch
import written_programs
from plans import floats, indices, plan_of
from test_gpu import needs_opencl
from test_vendor import chip  # noqa: F401

import opwright as ow
from opwright.dispatch.entry import Entry
from opwright.interop.foreign import FallbackWarning
from opwright.ir import context, shapes
from opwright.ir.node import Pick

RANDOM = np.random.default_rng(0)
N = 200
INNER = (slice(1, -1), slice(1, -1))


def laplacian(u):
    return u[1:-1, :-2] + u[1:-1, 2:] + u[2:, 1:-1] + u[:-2, 1:-1] - 4 * u[INNER]


def heat(u, c):
    u = u.copy()
    u[INNER] += c[INNER] * laplacian(u)
    return u


def wave(u, before, c):
    after = np.zeros_like(u)
    after[INNER] = 2 * u[INNER] - before[INNER] + c[INNER] * laplacian(u)
    return after


def jacobi(a, b):
    b[INNER] = 0.25 * laplacian(a)
    a[INNER] = 0.25 * laplacian(b)


def large_loops(plan):
    """Those over more than a border."""
    return [loop for loop in plan.loops if np.prod(loop.extents) * loop.unrolled > 8 * N]


# The rules


def set_rows(x, rows, y):
    x = x * 1
    x[rows, 1:] = y
    return (x * x * np.arange(1.0, 4)).sum()


def test_of_repeated_indices_only_the_last_has_a_derivative():
    x, rows, y = RANDOM.random((5, 3)), np.array([1, 3, 1, 1]), RANDOM.random((4, 2))
    for_x, for_y = ow.grad(set_rows, (0, 2))(x, rows, y)
    expected_x, expected_y = 2 * x * [1, 2, 3], 2 * y * [2, 3]
    expected_x[rows, 1:] = expected_y[[0, 2]] = 0
    np.testing.assert_allclose(for_x, expected_x)
    np.testing.assert_allclose(for_y, expected_y)
    tangent = ow.jvp(lambda x, y: set_rows(x, rows, y), (x, y), (x, y))[1]
    np.testing.assert_allclose(tangent, (expected_x * x).sum() + (expected_y * y).sum())


def test_each_example_of_a_batch_has_its_own_winners():
    x, rows, y = RANDOM.random((5, 3)), RANDOM.integers(0, 3, (6, 4)), RANDOM.random((6, 4, 2))
    gradient = ow.grad(set_rows, 2)
    found = ow.vmap(gradient, (None, 0, 0))(x, rows, y)
    np.testing.assert_array_equal(found, [gradient(x, *example) for example in zip(rows, y, strict=True)])


@pytest.mark.parametrize("row", [(), (3,), (40,)])
def test_the_last_of_many_updates_wins_among_threads(row):
    def write(x, index, y):
        x[index] = y

    index = RANDOM.integers(0, 50_000, 100_000) * (RANDOM.random(100_000) < 0.6)
    x, y = np.zeros((50_000, *row), np.float32), RANDOM.random((100_000, *row), np.float32)
    expected = x.copy()
    write(expected, index, y)
    ow.op(write)(x, index, y)
    np.testing.assert_array_equal(x, expected)


# Where it is done


def test_two_half_steps_are_two_kernels_without_a_copy():
    plan = plan_of(jacobi, floats(N, N), floats(N, N))
    assert (plan.kinds, plan.temporary_bytes, plan.tile_bytes) == (["store", "store"], 0, 0)


def test_a_stencil_on_its_own_array_copies_only_the_border():
    plan = plan_of(heat, floats(N, N), floats(N, N))
    assert (len(large_loops(plan)), len(plan.loops), plan.temporary_bytes) == (1, 3, 0)


def test_two_such_steps_end_in_the_argument():
    def twice(u):
        u[INNER] += laplacian(u)
        u[INNER] += laplacian(u)

    assert len(large_loops(plan_of(twice, floats(N, N)))) == 2


def test_elementwise_updates_of_several_arguments_take_one_pass():
    def step(p, g, m, v):
        m *= 0.9
        m += 0.1 * g
        v[:] = 0.99 * v + 0.01 * g * g
        p -= m / (np.sqrt(v) + 1e-8)

    plan = plan_of(step, *[floats(1 << 20) for _ in range(4)])
    assert (plan.kinds, plan.temporary_bytes, plan.tile_bytes) == (["store"], 0, 0)


def swap(a, i, j):
    row = a[i].copy()
    a[i] = a[j]
    a[j] = row


def eliminate(a, i, j):
    a[i] -= a[j] * a[i, j]


def shift(a, i, j):
    a[0, 1:] = a[0, :-1]


def change_twice(a, i, j):
    a[i] = 1
    total = a[j].sum()
    a[i] = total


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("function", [swap, eliminate, shift, change_twice])
def test_a_write_to_a_row_does_not_touch_the_rest(function, dtype):
    plan = plan_of(function, np.empty((N, N), dtype), indices(), indices())
    assert not large_loops(plan)


def test_a_pivot_is_stored_so_that_the_whole_can_be_updated_in_place():
    def relax(paths, k):
        paths[:] = np.minimum(paths, paths[:, k, None] + paths[k])

    plan = plan_of(relax, floats(N, N), indices())
    assert len(large_loops(plan)) == 1 and plan.temporary_bytes < 3 * N * 4


def test_even_and_odd_elements_are_apart():
    def relax(u):
        u[1:-1:2] = u[:-2:2] + u[2::2]

    assert plan_of(relax, floats(1001)).kinds == ["store"]


def test_writes_that_are_overwritten_or_only_read_back_vanish():
    def function(x):
        y = np.zeros_like(x)
        y[1:] = x[1:] + 1
        y[1:] *= 3
        y[1:] -= x[:-1]
        return y[1:] * 2

    assert plan_of(function, floats(1000)).kinds == ["store"]


def test_the_gradient_of_writes_to_rows_clears_them_in_place():
    def function(x, i):
        y = np.sin(x)
        y[i] = np.tanh(y[i + 1])
        y[i + 2] = np.tanh(y[i])
        return (y * y).sum()

    plan = plan_of(ow.grad(function), floats(N, N), indices())
    assert not [loop for loop in large_loops(plan) if not loop.ops]  # which would be a copy


@pytest.mark.parametrize("step", [heat, wave])
def test_the_gradient_of_a_stencil_takes_one_pass_for_each_argument(step):
    arrays = [RANDOM.random((40, 50)) for _ in range(step.__code__.co_argcount + 1)]

    def pulled(cotangent, *arguments):
        return ow.vjp(step, *arguments)[1](cotangent)

    plan = plan_of(pulled, *[floats(N, N) for _ in arrays])
    assert len([loop for loop in large_loops(plan) if loop.reads]) == len(arrays) - 1
    assert not plan.temporary_bytes
    for position, gradient in enumerate(ow.op(pulled)(*arrays), 1):
        direction = RANDOM.random((40, 50))
        moved = [x + direction * (i == position) for i, x in enumerate(arrays)]
        change = step(*moved[1:]) - step(*arrays[1:])  # it is linear in each argument
        np.testing.assert_allclose((gradient * direction).sum(), (change * arrays[0]).sum())


@pytest.mark.parametrize(("step", "start"), [(1, 7), (-2, 90)])
def test_an_index_that_is_a_scalar_plus_an_iota_is_strided(step, start):
    def double_window(x, start):
        index, picks = shapes.iota((40,), 0) * step + start, [Pick(indirect=True)]
        window = shapes.view(x, picks, (40,), [index])
        context.current().writes[0] = shapes.scatter(x, window * 2, picks, "set", [index])

    def call(x, start):
        return Entry("double_window", double_window).call((), None, False, x, start)

    x, expected = np.arange(100.0), np.arange(100.0)
    loop = plan_of(call, x, start, traced=False).loop
    assert not loop.batched and (step < 0 or not loop.count("gather"))
    call(x, start)
    expected[start + step * np.arange(40)] *= 2
    np.testing.assert_array_equal(x, expected)
    padded = np.ones(300)
    for outside in -50, 150:  # as in a call whose check fails
        call(padded[100:200], outside)
    assert (padded[:100] == 1).all() and (padded[200:] == 1).all()


def check_random_program(seed, move=lambda array: array, sizes=(6, 22, 37, 300), types=("f8", "i8", "c16")):
    chooser = random.Random(seed)
    n = chooser.choice(sizes)
    text = written_programs.source(chooser, n)
    dtype = types[0] if "max" in text else chooser.choice(types)
    written_programs.check(text, lambda: written_programs.arguments(seed, n, dtype), move)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sampled(2)
def test_random_writes(seed):
    check_random_program(seed)


def test_one_plan_writes_arrays_of_many_sizes(traces):
    op = ow.op(jacobi)
    for n in range(30, 40):
        ours, theirs = ([np.arange(n * (n + 20.0)).reshape(n, -1) ** k for k in (2, 1)] for _ in range(2))
        op(*ours)
        jacobi(*theirs)
        np.testing.assert_array_equal(ours, theirs)
    assert len(traces) <= 3
    with pytest.raises(ValueError, match="shares memory"):
        memory = np.zeros((42, 61))
        op(memory[1:], memory[:-1])


# How it reaches the caller


def add_to(x, y):
    x += y
    x[0] = 1
    return x


def with_product(x, y):
    x[...] = np.outer(x, y) @ np.outer(y, y) @ y


@pytest.mark.parametrize("function", [add_to, with_product])
def test_every_call_is_tested_for_overlap_and_for_being_read_only(function):
    op, memory = ow.op(function), np.ones(100)
    for _ in range(3):
        op(memory[:20], memory[20:40])
        before, frozen = memory.copy(), np.ones(20)
        frozen.flags.writeable = False
        op(np.ones(20), frozen)
        with pytest.raises(ValueError, match="operand 0, which is read-only"):
            op(frozen, memory[:20])
        for start in 20, 1, 39:
            with pytest.raises(ValueError, match="operand 0, which shares memory with operand 1"):
                op(memory[20:40], memory[start : start + 20])
        np.testing.assert_array_equal(memory, before)
        memory[:] = 1


def test_arrays_that_are_interleaved_do_not_overlap():
    op, memory = ow.op(add_to), np.arange(80.0).reshape(40, 2)
    expected = memory.copy()
    for _ in range(3):
        column = memory[:, 0]
        assert op(column, memory[:, 1]) is column
        add_to(expected[:, 0], expected[:, 1])
    np.testing.assert_array_equal(memory, expected)


def test_an_array_that_overlaps_itself_is_not_written():
    with pytest.raises(ValueError, match="share their memory"):
        ow.op(add_to)(np.lib.stride_tricks.as_strided(np.ones(30), (10, 10), (8, 8)), 1.0)


def test_one_overlap_is_found_among_hundreds_of_operands():
    @ow.op
    def update(*arrays):
        for x, y in zip(arrays[::2], arrays[1::2], strict=True):
            x += y

    memory = np.ones((200, 4))
    rows = [memory[i] for i in RANDOM.permutation(200)]
    update(*rows)
    update(*rows[:-1], rows[1])  # those that are only read may be the same
    for position, other in RANDOM.integers(0, 100, (20, 2)):
        with pytest.raises(ValueError, match="shares memory"):
            update(*rows[: 2 * position + 1], rows[2 * other], *rows[2 * position + 2 :])
    assert sorted(memory[:, 0]) == [1] * 100 + [3] * 100


def test_an_array_that_is_closed_over_is_tested_too():
    table = np.ones(20)

    @ow.op
    def accumulate(x):
        x += table[::-1]

    x = np.zeros(20)
    for _ in range(3):
        accumulate(x)
    assert (x == 3).all()
    with pytest.raises(ValueError, match="shares memory"):
        accumulate(table)


@pytest.mark.parametrize("layout", ["swapped", "unaligned"])
def test_a_write_reaches_an_array_of_an_unusual_layout(layout):
    def function(x, rows):
        x[1:, 3:] += x.sum(axis=0)[3:]
        x[rows] = 7

    x = np.zeros((20, 30), ">f8") if layout == "swapped" else np.zeros(4801, np.uint8)[1:].view("f8").reshape(20, 30)
    x[...] = expected = np.arange(600.0).reshape(20, 30)
    ow.op(function)(x, np.array([2, 5]))
    function(expected, np.array([2, 5]))
    np.testing.assert_array_equal(x, expected)


def test_a_failed_check_is_reported_from_the_old_values_and_touches_nothing():
    @ow.op
    def function(x, index):
        x[0] = 5
        x[index] = 1
        index[...] = 0

    memory = np.zeros(60)
    with pytest.raises(IndexError, match="is 25"):
        function(memory[20:40], np.array([3, 25]))
    assert not memory.any()


def test_an_op_that_writes_takes_no_out():
    with pytest.raises(TypeError, match="cannot also take out="):
        ow.op(add_to)(np.ones(3), 1.0, out=np.ones(3))


def write_rows(x, rows, y):
    x[rows, :] = y
    x[::-2, 0] = x[: len(x) // 2, 1] + 1
    return x[0] * 2


def check_rows(move, dtype=np.float32):
    arrays = np.arange(24).reshape(6, 4).astype(dtype), np.array([4, 1, 4]), -np.arange(12).reshape(3, 4).astype(dtype)
    moved, op = [move(array.copy()) for array in arrays], ow.op(write_rows)
    for _ in range(2):
        np.testing.assert_array_equal(ow.to_numpy(op(*moved)), write_rows(*arrays))
        np.testing.assert_array_equal(ow.to_numpy(moved[0]), arrays[0])
    with pytest.raises(ValueError, match="shares memory"):
        ow.op(jacobi)(moved[0], moved[0])


@pytest.mark.parametrize("seed", range(25))
def test_random_writes_on_a_plug_in(seed):
    check_random_program(seed, lambda array: ow.to_device(array, "toy"), (6, 22), ("i8",))


@needs_opencl
def test_writes_on_opencl():
    check_rows(lambda array: ow.to_device(array, "opencl"))
    check_random_program(4, lambda array: ow.to_device(array, "opencl"), (22,), ("f4",))


def test_writes_by_a_vendors_library(chip, monkeypatch):  # noqa: F811
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "error")

    def function(x, rows, y):
        x[rows] = y
        x.T[1:3, ::2] = y[:2, :3]

    ours, theirs = ([torch.arange(24.0).view(6, 4), torch.tensor([4, 1, 4]), torch.eye(3, 4)] for _ in range(2))
    ow.op(function)(*ours)
    function(*[tensor.numpy() for tensor in theirs])
    assert torch.equal(ours[0], theirs[0])


@pytest.mark.filterwarnings("ignore", category=FallbackWarning)
def test_writes_that_fall_back_to_the_cpu():
    check_rows(lambda array: ow.to_device(array, "toy"), np.float64)
    check_rows(array_api_strict.asarray)


def test_lazy_arrays_take_writes_only_to_copies():
    u, c = RANDOM.random((2, 12, 10))
    np.testing.assert_allclose(ow.op(heat)(da.from_array(u, 5), da.from_array(c, 4)).compute(), heat(u, c))
    with pytest.raises(TypeError, match="cannot be written"):
        ow.op(jacobi)(da.from_array(u), da.from_array(c))
    with pytest.raises(TypeError):
        ow.op(jacobi)(jax.numpy.asarray(u), jax.numpy.asarray(c))
