"""Each rewrite of the graph, and each choice of what to store and fuse, leaves its mark on a plan."""

import numpy as np
import pytest
from plans import floats, indices, plan_of

import opwright as ow

N = 100_000
MATRIX = floats(300, 500)


def sines(x, count):
    for _ in range(count):
        x = np.sin(x)
    return x


def used_twice(y):
    return y + 1, y * 3


def distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def on_outer(function):
    """The plan of a function of an array that broadcasting has enlarged."""
    return plan_of(lambda x, y: function(x[:, None] * y), floats(30_000), floats(50_000))


# Simplification


def test_equal_values_are_computed_once():
    def maxima(same):
        plan = plan_of(lambda x: x.max(1) + same(x).max(1), MATRIX)
        return [loop.kind for loop in plan.loops].count("reduce")

    assert maxima(lambda x: x) == 1
    assert maxima(lambda x: x.T.T) == 1
    assert maxima(lambda x: x.reshape(500, 300).reshape(300, 500)) == 1


def test_a_view_of_a_constant_is_that_constant():
    def twice(x):
        zeros = ow.grad(lambda unused, y: y.sum())(x, x)
        return (x * zeros[0]).max(1) + (x * zeros[1]).max(1)

    assert plan_of(twice, MATRIX).kinds == ["reduce store"]


def test_a_view_of_joined_arrays_reads_only_its_piece():
    plan = plan_of(lambda x, y: np.concatenate([np.exp(x), np.sin(y)])[:100], floats(300), floats(500))
    assert (plan.loop.extents, plan.ops) == ((100,), {"exp": 1})


def test_a_scatter_of_nothing_does_not_stop_fusion():
    plan = plan_of(lambda x, *none: np.exp(ow.scatter_nd_add(np.sin(x), *none)), floats(300), indices(0, 1), floats(0))
    assert plan.kinds == ["store"]


def test_repeated_elements_of_an_input_are_computed_once():
    repeated = np.broadcast_to(floats(500), (300, 500))
    assert [loop.extents for loop in plan_of(np.exp, repeated).loops if loop.ops] == [(500,)]
    assert plan_of(lambda x: x.sum(0), repeated).loop.extents == (500,)


def test_only_small_round_numbers_are_compiled_in():
    def code(factor):
        return plan_of(lambda x: x * factor, MATRIX).loop.identity

    assert code(0.37) == code(0.38) != code(2) != code(3)


# What is stored, and what is computed again


def test_elementwise_work_is_one_loop_that_writes_the_result():
    plan = plan_of(lambda x, y: np.tanh(x * y + 1) - x, MATRIX, MATRIX)
    assert (plan.kinds, plan.temporary_bytes, plan.tile_bytes) == (["store"], 0, 0)


def test_a_value_with_two_users_is_stored_only_if_it_is_costly():
    costly, cheap = plan_of(lambda x: used_twice(np.exp(x)), MATRIX), plan_of(lambda x: used_twice(x * x), MATRIX)
    assert (costly.kinds, costly.ops["exp"]) == (["store store store"], 1)
    assert (cheap.kinds, cheap.tile_bytes) == (["store store"], 0)


def test_a_broadcast_value_is_stored_only_if_it_is_costly():
    assert [loop.extents for loop in plan_of(lambda x: x * np.exp(x[0]), MATRIX).loops] == [(500,), (300, 500)]
    assert plan_of(lambda x: x * (x[0] + 1), MATRIX).kinds == ["store"]
    assert plan_of(lambda x, scale: x * np.exp(scale), MATRIX, floats()).kinds == ["store"]


def test_a_value_for_each_row_stays_inside_a_written_out_reduction():
    def weighted(x, y):
        return np.argmax(np.broadcast_to(np.exp(y)[:, None], x.shape), 1)

    assert plan_of(weighted, floats(N, 3), floats(N)).kinds == ["store"]


def test_a_gather_of_a_few_elements_computes_only_those():
    plan = plan_of(lambda x, index: np.take_along_axis(np.exp(x), index, 1), MATRIX, indices(300, 1))
    assert plan.loop.extents == (300,)


def test_a_short_reduction_is_written_out():
    loop = plan_of(lambda x: np.sqrt((x * x).sum(1)), floats(N, 3)).loop
    assert (loop.kind, loop.extents) == ("store", (N,))


def test_a_short_reduction_is_taken_early_to_free_its_operand():
    plan = plan_of(lambda x: (lambda y: y.sum(-1) / y.max())(np.exp(x)), floats(300, 500, 8))
    assert plan.temporary_bytes < 2 * MATRIX.nbytes


def test_a_long_body_is_cut_into_loops_that_share_code():
    plan = plan_of(lambda x: sines(x, 60), floats(N))
    assert (len(plan.kernels), len(plan.loops), len(plan.loaded)) == (1, 4, 2)


def test_the_steps_of_a_python_loop_share_their_code():
    def relaxed(x, rate):
        for _ in range(60):
            x = x + rate * np.tanh(x.mean() - x[::-1])
        return (x * x).sum()

    assert len(plan_of(ow.grad(relaxed, (0, 1)), floats(300), floats()).loaded) < 25


def test_enlarged_values_are_never_stored_whole():
    assert on_outer(lambda k: (lambda e: (e / e.sum()).max())(np.exp(k))).temporary_bytes < 10_000


def test_users_of_an_enlarged_value_share_its_tiles():
    plan = on_outer(lambda k: (lambda e: (e.sum(1), e.sum(0)))(np.exp(k)))
    assert (plan.kinds[0], plan.ops["exp"]) == ("store reduce reduce", 1)
    assert plan.tile_bytes < 256 << 10


def test_users_of_an_enlarged_value_stay_together_where_one_could_join_another_kernel():
    def sums(x, y, z):
        e = sines(x[:, None] * y, 2)
        return z.max(1), e.sum(1), (e * z).sum(1)

    assert plan_of(sums, floats(3000), floats(5000), floats(3000, 5000)).ops["sin"] == 2


def test_an_enlarged_value_is_inlined_where_no_tile_would_be_shared():
    apart = on_outer(lambda k: (lambda e: (e / e.sum()).max())(np.exp(k)))
    transposed = plan_of(lambda x: (lambda e: (e * e.T).sum())(np.exp(x[:, None] - x)), floats(3000))
    assert apart.kinds[0] == transposed.kinds[0] == "reduce"
    assert apart.tile_bytes == transposed.tile_bytes == 0


def test_a_very_long_chain_of_enlarged_values_is_not_computed_twice():
    plan = on_outer(lambda k: (lambda e: (e / e.sum()).max())(sines(k, 130)))
    assert plan.ops["sin"] < 200


def test_a_long_reduction_no_larger_than_an_input_is_not_computed_twice():
    plan = plan_of(lambda x, y: (lambda d: (d / d.sum()).max())(distances(x, y)), floats(30, 4000), floats(50, 4000))
    assert plan.ops["subtract"] == 1


# Gradients


def test_the_gradient_of_a_stencil_is_one_pass_and_its_borders():
    middle, *borders = plan_of(ow.grad(lambda x: ((x[2:] - 2 * x[1:-1] + x[:-2]) ** 2).sum()), floats(N)).loops
    assert (middle.extents, middle.reads) == ((N - 4,), [1])
    assert [border.extents for border in borders] == [(2,), (2,)]


def test_the_gradient_of_a_transpose_is_a_view():
    assert plan_of(ow.grad(lambda x, w: (np.sin(x).T * w).sum()), MATRIX, floats(500, 300)).kinds == ["store"]


def test_the_gradients_of_pieces_that_cover_an_array_are_only_stored():
    plan = plan_of(ow.grad(lambda x: (x[:400] * x[400:]).sum()), floats(800))
    assert [(loop.extents, loop.reads) for loop in plan.loops] == [((400,), [1])] * 2


def test_the_gradient_of_one_element_of_each_row_is_a_comparison():
    def gradient(picks):
        def picked(x, index):
            return sum(np.take_along_axis(x, index[i], 1).sum() for i in range(picks))

        return plan_of(ow.grad(picked), MATRIX, indices(picks, 300, 1))

    assert "scatter" not in gradient(1).kinds
    assert gradient(1).loops[0].extents == (500,)  # positions are stored in 32 bits, or they would halve the lanes
    assert gradient(3).kinds.count("scatter") == 2  # more comparisons would cost more


def test_the_gradient_of_a_slice_of_an_enlarged_value_stays_small():
    plan = plan_of(ow.grad(lambda x, y: np.diagonal(np.sin(x[:, None] - y)).sum()), floats(3000), floats(3000))
    assert plan.temporary_bytes + plan.tile_bytes < 50_000


def test_a_gradient_is_masked_only_where_a_rule_could_lose_its_zeros():
    assert plan_of(ow.grad(lambda x: np.where(x > 0, -x, 0).sum()), MATRIX).ops.total() == 3


# Matrix products


def test_only_a_product_with_a_long_inner_side_and_no_vector_is_a_contraction():
    def kinds(*shapes):
        plan = plan_of(lambda a, b: a @ b, *[floats(*shape) for shape in shapes])
        assert not plan.host_calls
        return plan.kinds

    assert kinds((300, 50), (50, 70)) == kinds((300, 50), (50, 5)) == kinds((3, 200), (200, 300)) == ["contract"]
    assert "contract" not in " ".join(kinds((300, 3), (3, 70)) + kinds((300, 50), (50,)) + kinds((300, 50), (50, 3)))


@pytest.mark.parametrize("product", [lambda a, b: a @ b.T, lambda a, b: a.T @ b, lambda a, b: a[::-1] @ b[:, ::2]])
def test_a_contraction_reads_a_view_without_a_copy(product):
    plan = plan_of(product, floats(70, 70), floats(70, 70))
    assert (plan.kinds, plan.temporary_bytes) == (["contract"], 0)


def test_reductions_and_scatters_are_saved_across_a_product():
    def around(y, w):
        return np.sin(y) @ w + y

    x, w = floats(300, 50), floats(50, 50)
    centred = plan_of(lambda x, w: around(x - x.max(0), w), x, w)
    scattered = plan_of(lambda w, *rest: around(ow.scatter_nd_add(*rest), w), w, x, indices(700, 1), floats(700, 50))
    assert [loop.kind for loop in centred.loops].count("reduce") == 1
    assert [loop.kind for loop in scattered.loops].count("scatter") == 1


# Kernels


def test_softmax_is_one_kernel_whose_exponentials_stay_in_a_tile():
    plan = plan_of(ow.softmax, floats(3000, 500))
    assert (len(plan.kernels), plan.ops.total()) == (1, 5)
    assert plan.temporary_bytes < 20_000
    assert plan.tile_bytes < 64 << 10


def test_a_kernel_waits_for_work_that_can_join_it():
    plan = plan_of(lambda x, y: (np.exp(x), x / np.exp(y - y.max()).sum()), floats(N), floats(3 * N))
    assert plan.kinds[-1] == "store store"


def test_loops_stay_apart_if_threads_would_have_only_a_short_reduced_axis():
    plan = plan_of(lambda x: (x - x.max(1, keepdims=True)).max(0), floats(200, 500))
    assert [kinds.count("reduce") for kinds in plan.kinds[:2]] == [1, 1]


def test_a_far_smaller_loop_does_not_take_an_axis_from_a_kernel():
    plan = plan_of(lambda x, row: (x + row, np.exp(row)), floats(3000, 500), floats(500))
    assert plan.kinds == ["store", "store"]


def test_a_kernel_that_would_starve_the_threads_is_divided_where_it_costs_least():
    plan = plan_of(lambda x: sines(x - x.max(0), 5), floats(5000, 40))
    assert min(plan.kernels[0].blocks, plan.kernels[-1].blocks) >= 8
    assert "store reduce" in plan_of(ow.softmax, floats(20, 4_000_000)).kinds


def test_joined_arrays_are_written_one_after_the_other():
    plan = plan_of(lambda *both: np.concatenate(both), floats(300, 5000), floats(400, 5000))
    assert [loop.extents for loop in plan.loops] == [(1_500_000,), (2_000_000,)]


def test_an_index_is_checked_in_the_loop_that_reads_it():
    plan = plan_of(ow.gather_nd, floats(3000), indices(5000, 1))
    assert (plan.kinds, plan.loop.checks) == (["store"], 1)


# Buffers


def test_scatters_work_in_the_result():
    operands = floats(3000, 64), indices(5000, 1), floats(5000, 64)
    plan = plan_of(lambda x, *rest: ow.scatter_nd_add(ow.scatter_nd_add(x, *rest), *rest), *operands)
    assert (plan.kinds, plan.temporary_bytes) == (["store", "scatter", "scatter"], 0)
    in_place = plan_of(lambda x, *rest: ow.scatter_nd_add(x, *rest, out=x), *operands, traced=False)
    assert in_place.kinds == ["require", "scatter"]


def test_temporaries_take_each_others_places():
    def steps(x):
        for _ in range(8):
            x = x + np.tanh(x.mean() - x[::-1])
        return x

    x = floats(1 << 16)
    assert plan_of(steps, x).temporary_bytes < 2.1 * x.nbytes


def test_a_temporary_takes_an_odd_number_of_cache_lines():
    assert plan_of(lambda x, w: x * np.exp(w), floats(300, 1024), floats(1024)).temporary_bytes == 4096 + 64


def test_axes_merge_in_whichever_order_memory_has_them():
    plan = plan_of(np.exp, floats(30, 40, 50).transpose(2, 0, 1))
    assert (plan.loop.extents, plan.result_strides) == ((60_000,), [(1, 2000, 50)])


def test_an_operand_that_only_lends_its_layout_does_not_keep_axes_apart():
    loop = plan_of(ow.zeros_like, MATRIX[:, :400]).loop
    assert (loop.extents, loop.reads) == ((120_000,), [])


def test_a_border_takes_the_memory_order_of_what_it_surrounds():
    assert plan_of(lambda x: np.pad(x, 1), MATRIX.T).result_strides == [(1, 502)]


def test_a_reshape_needs_no_division():
    assert plan_of(lambda x: x.reshape(500, 300) + 1, MATRIX).loop.reads == [1]
    assert plan_of(lambda x: x.T.reshape(-1) + 1, MATRIX).loop.extents == (500, 300)


def test_a_temporary_has_its_short_axis_outermost_unless_an_index_finds_its_rows():
    planes = plan_of(lambda x, w: (lambda y: y[:, 0] * y[:, 1] + y.max())(np.exp(x * w)), floats(N, 3), floats(3))
    assert planes.loops[0].writes == [1, 1, 1]
    rows = plan_of(lambda x, w, index: np.exp(x * w)[index], floats(3000, 8), floats(8), indices(N))
    assert [loop.fixed_row for loop in rows.loops] == [8, 8]


def test_the_rows_of_a_scatters_result_are_in_one_piece():
    plan = plan_of(ow.scatter_nd_add, floats(64, 3000).T, indices(5000, 1), floats(5000, 64))
    assert plan.result_strides == [(64, 1)]


def test_complex_numbers_are_shuffled_only_where_their_parts_differ():
    z = np.empty(N, np.complex64)
    assert plan_of(np.add, z, z).loop.extents == (2 * N,)
    assert plan_of(lambda z: used_twice(np.exp(z)), z).loops[0].writes == [1, 1]
