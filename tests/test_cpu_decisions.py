"""Each choice of the CPU's schedules leaves its mark on a plan, or on the instructions of one of its loops."""

import ml_dtypes
import numpy as np
from plans import AVX2, AVX512, THREADS, floats, indices, plan_of

import opwright as ow

N = 100_000
MATRIX = floats(3000, 500)
PREFETCH = r"llvm\.prefetch"


def sines(x, count):
    for _ in range(count):
        x = np.sin(x)
    return x


def first(function, *arguments, target=AVX2):
    return plan_of(function, *arguments, target=target).loops[0]


def scatter(x, count, function=ow.scatter_nd_add):
    """The kernel that scatters so many rows into `x`."""
    return plan_of(function, x, indices(count, 1), floats(count, *x.shape[1:])).kernels[-1]


# Lanes


def test_the_widest_type_fills_a_register():
    lanes = [
        first(np.negative, np.empty(N, dtype), target=target).lanes for target in (AVX2, AVX512) for dtype in "bfd"
    ]
    assert lanes == [32, 8, 4, 64, 16, 8]


def test_a_short_interleaved_axis_is_unrolled_and_the_long_one_takes_the_lanes():
    loop = first(lambda x, w: np.exp(x * w), floats(N, 3), floats(3))
    assert (loop.extents, loop.unrolled, loop.reads, loop.writes) == ((N,), 3, [3, 0], [3])


def test_a_scatter_with_its_indices_on_the_lanes_unrolls_its_row():
    plan = plan_of(
        lambda x, index, u: ow.scatter_nd_add(x, index, np.exp(u.T)), floats(300, 2), indices(N, 1), floats(2, N)
    )
    assert (plan.loops[-1].extents, plan.loops[-1].unrolled) == ((N,), 2)


def test_the_length_of_a_short_row_is_compiled_in():
    assert first(np.add, floats(N, 8), floats(8)).fixed_row == 8


def test_neighbouring_reads_are_one_stream():
    assert first(lambda x: x[2:] + x[1:-1] + x[:-2], floats(N)).reads == [1]


def test_small_strides_are_shuffled_rather_than_gathered():
    assert [first(np.negative, floats(N)[::step]).reads for step in (-1, 2, 40)] == [[-1], [2], [None]]


def test_a_step_takes_as_many_vectors_as_keep_the_cpu_busy():
    x = floats(N)
    assert [first(f, x).vectors for f in (np.negative, np.exp, lambda x: sines(x, 12))] == [4, 2, 0]
    assert first(np.exp, x, target=AVX512).vectors == 4
    assert first(np.negative, x[::40]).vectors == 1
    assert [first(ow.argmax, x, target=target).vectors for target in (AVX2, AVX512)] == [2, 4]


def test_the_longest_reduced_axis_is_next_to_the_lanes():
    assert first(lambda x: x.sum((0, 1)), floats(3000, 5, 400)[:, :3]).extents == (3, 3000, 400)


def test_rows_of_a_reduction_or_a_gather_go_in_batches():
    assert first(lambda x: x.sum(1), floats(3000, 50)).batched == 3000
    assert first(ow.gather_nd, floats(3000, 64), indices(5000, 1)).batched == 5000


# Operands in another memory order


def test_a_map_transposes_an_operand_block_by_block():
    (kernel,) = plan_of(lambda a, b: a + b.T, floats(3000, 5000), floats(5000, 3000)).kernels
    assert (kernel.loops[0].staged, kernel.loops[0].reads, kernel.tiles.get(3000)) == (1, [1, 1], 128)


def test_a_reduction_transposes_an_operand_tile_by_tile():
    plan = plan_of(lambda a, b: (a * b.T).sum(1), MATRIX, floats(500, 3000))
    assert (plan.kinds, plan.loops[1].reads) == (["store reduce store"], [1, 1])
    assert plan.temporary_bytes < MATRIX.nbytes / 100


def test_an_operand_that_is_read_many_times_is_repacked():
    plan = plan_of(lambda x, y: ((x[:, None] - y) ** 2).sum(-1).min(1), floats(3000, 40), floats(5000, 40))
    assert (plan.kinds[0], plan.loops[1].reads) == ("store", [0, 1])


def test_an_operand_is_not_repacked_if_its_axes_merge_or_most_of_it_is_unread():
    assert plan_of(np.multiply, floats(300, 500, 3), floats(500, 3)).loop.extents == (300, 1500)
    assert plan_of(lambda x, w: x * w[:, 0], MATRIX, floats(500, 40)).kinds == ["store"]


def test_a_table_is_repacked_only_if_many_rows_are_taken():
    many, few = (plan_of(ow.gather_nd, floats(64, 300).T, indices(count, 1)) for count in (5000, 50))
    assert (many.kinds, few.kinds) == (["store", "store"], ["store"])
    assert many.loaded == few.loaded


# Tiles and threads


def test_small_work_is_one_launch_without_tiles():
    plan = plan_of(lambda x: x / x.sum(), floats(40))
    assert (plan.kinds, plan.kernels[0].tiles) == (["reduce store"], {})


def test_a_long_reduction_has_a_partial_state_for_each_of_a_few_blocks():
    small, large = plan_of(ow.sum, floats(40)), plan_of(ow.sum, floats(400 * N))
    assert 8 * THREADS <= large.kernels[0].blocks <= 64
    assert large.temporary_bytes < 2000
    assert small.loaded == large.loaded


def test_a_tile_that_is_read_again_fits_the_cache():
    (kernel,) = plan_of(lambda x: x - x.mean(1, keepdims=True), MATRIX).kernels
    assert list(kernel.tiles) == [3000]
    assert 2 * kernel.tiles[3000] * MATRIX[0].nbytes < 140 << 10


def test_loops_go_apart_if_a_tile_would_not_stay_in_cache():
    assert len(plan_of(ow.softmax, floats(20, 40_000)).kernels) == 1
    assert plan_of(ow.softmax, floats(20, 4_000_000)).kinds[0] == "reduce"


def test_an_axis_that_is_neither_reduced_nor_on_the_lanes_is_cut_first():
    plan = plan_of(lambda x: (sines(x, 3), x.max(0, keepdims=True)), floats(40, 300, 60)[:, :, :50])
    assert list(plan.kernels[0].tiles) == [300, 40]


def test_tiles_along_the_lanes_are_long_for_memory_and_short_for_heavy_work():
    assert plan_of(lambda x: np.exp(x).sum(0), floats(300, 50_000)).kernels[0].tiles == {50_000: 1024}
    assert plan_of(lambda x, w: np.tanh(x @ w), floats(1, 768), floats(768, 3072)).kernels[0].tiles[3072] == 1024
    assert plan_of(lambda x: ow.softmax(x, 0), floats(3000, 5000)).kernels[0].tiles == {5000: 64}


def test_a_tile_has_enough_rows_for_its_schedule():
    batch = plan_of(lambda x, w: sines(x * w, 12), floats(30, 40, 500)[:, :39], floats(500))
    assert batch.kernels[0].tiles[39] == 4
    columns = plan_of(lambda x: (x.sum(0), np.exp(x[0])), floats(3000, 5000))
    assert columns.kernels[0].tiles[3000] == 16


def test_a_tile_uses_the_whole_of_each_cache_line():
    plan = plan_of(lambda x, index: sines(np.take(x, index, 0), 3), floats(5000, 3000).T, indices(300))
    assert plan.kernels[0].tiles[300] == 16


def test_threads_share_a_scatter_by_destination_unless_it_is_tiny():
    assert scatter(floats(N, 64), N).blocks == THREADS
    assert scatter(floats(100), N).blocks == 1


def test_a_scatter_has_long_tiles():
    assert scatter(floats(3000, 64), N).tiles[N] > 1000


def test_a_reduction_stops_once_its_state_is_final():
    loop = first(ow.any, np.empty(N, bool))
    assert loop.ends_early
    assert loop.count(r"\bret\b") > first(ow.sum, np.empty(N, np.int8)).count(r"\bret\b")
    assert not first(ow.sum, floats(N)).ends_early


def test_argwhere_computes_its_mask_as_it_counts_and_divides_no_integers():
    plan = plan_of(ow.argwhere, MATRIX, traced=False)
    assert plan.kinds == ["compact", "compact"]
    assert not plan.loops[1].count(r"\b[su]div\b")


# Memory


def test_a_result_may_go_round_the_cache_but_a_temporary_does_not():
    temporary, result = plan_of(lambda x: x * np.exp(x[0]), MATRIX).loops
    assert (temporary.may_bypass_cache, result.may_bypass_cache) == (False, True)
    assert first(np.negative, floats(N)).count("nontemporal")
    assert first(np.add, floats(N, 8), floats(8)).count("nontemporal")  # short rows are collected first


def test_loops_know_whether_their_operands_are_in_cache():
    assert first(np.negative, MATRIX).read_bytes == MATRIX.nbytes
    near, far = (first(ow.gather_nd, floats(rows, 64), indices(5000, 1)) for rows in (300, N))
    assert (near.prefetches_rows, far.prefetches_rows) == (False, True)


def test_each_schedule_prefetches():
    """Each count is of the places in the code that prefetch."""
    loops = {
        "map": first(np.negative, floats(N)),
        "short rows": first(np.add, floats(3000, 50), floats(50)),
        "gathered rows": first(ow.gather_nd, floats(3000, 64), indices(5000, 1)),
        "gather within rows": first(lambda x, index: np.take_along_axis(x, index, 1), MATRIX, indices(3000, 40)),
        "transpose": first(lambda a, b: a + b.T, MATRIX, floats(500, 3000)),
        "sum": first(ow.sum, floats(N)),
        "scattered elements": scatter(floats(100), N).loops[0],
        "scattered rows": scatter(floats(300, 64), N).loops[0],
    }
    assert [loop.count(PREFETCH) for loop in loops.values()] == [3, 6, 4, 3, 10, 4, 7, 7], list(loops)


# Instructions


def test_what_a_loop_does_not_change_is_computed_before_it():
    assert first(lambda x, scale: x * np.sqrt(scale), floats(N), floats()).count(r"llvm\.sqrt") == 1


def test_a_long_row_is_cut_where_a_cache_line_starts():
    assert first(np.negative, floats(N)).count(r"udiv i64 .*, 4$") == 1  # the elements before that line


def test_without_mask_registers_a_tail_overlaps_what_is_done():
    short_rows, flat = first(np.add, floats(N, 5), floats(5)), first(np.negative, floats(N))
    assert not short_rows.count(r"llvm\.masked")
    assert flat.count(r"icmp sle i64 .*, -128$") == 1  # it may if the result lies apart from the operand
    assert first(np.negative, floats(N), target=AVX512).count(r"bmi\.bzhi")


def test_without_mask_registers_a_tail_of_bytes_is_loaded_as_words():
    for step in 1, -1:
        loop = first(np.negative, np.empty(N, np.int8)[::step])
        assert (loop.count(r"masked\.load\.v8i32"), loop.count(r"masked\.\w+\.v32i8")) == (1, 0)


def test_a_wide_step_loads_its_registers_one_by_one():
    assert first(np.negative, floats(N)).count(r"= load .*<8 x float>") == 4


def test_the_fields_of_a_record_share_their_loads():
    assert first(lambda x: x[:, 0] + x[:, 1], floats(N, 2)).count(r"masked\.load") == 2


def test_checked_indices_are_not_guarded_again():
    elements, rows = (first(ow.gather_nd, floats(*shape), indices(5000, 1)) for shape in ([3000], [3000, 64]))
    assert elements.count(r"= select ") <= 11
    assert rows.count(r"= alloca") <= 14  # no room is kept for whether each row's index was in range


def test_an_index_of_elements_has_its_stride_compiled_in():
    def code(table):
        return first(ow.gather_nd, table, indices(5000, 1)).identity

    assert code(floats(3000)) != code(floats(3000, 40)[:, 0]) == code(floats(3000, 50)[:, 0])


def test_argmax_counts_in_32_bits_and_seldom_compares_pairs():
    loop = first(ow.argmax, floats(N))
    assert not loop.count(r"trunc <\d+ x i64>")
    assert loop.count(r"= fcmp") <= 37


def test_a_product_first_tries_plain_multiplication():
    assert first(ow.prod, floats(N)).count(r"masked\.load") == 2  # the guess and the sure way each have a tail


def test_a_written_out_variance_rescales_only_when_in_doubt():
    assert first(lambda x: x.var(1), floats(N, 3)).count("= phi")  # where the two ways meet


def test_a_second_pass_reloads_a_computed_operand_and_rereads_a_plain_one():
    plain, computed = (first(f, floats(N)) for f in (ow.logsumexp, lambda x: ow.logsumexp(np.sqrt(x))))
    assert computed.count("= alloca") == plain.count("= alloca") + 1


def test_short_rows_cross_their_lanes_together():
    assert first(lambda x: x.sum(1), floats(300, 50)).count(r"masked\.store\.v8f32")  # a vector of totals


def test_a_tile_takes_several_rows_that_meet_in_one_state():
    assert first(ow.sum, MATRIX[:, :40]).count("= udiv")  # it works out how many
    assert not first(ow.sum, MATRIX).count("= udiv")


def test_a_row_of_truths_is_left_once_it_is_settled():
    truths = first(lambda x: x.any(1), np.empty((300, 500), bool))
    assert truths.count(r"extractelement <1 x i1>") == 1


def test_a_scatter_of_elements_looks_for_its_busiest_destination():
    assert scatter(floats(100), N).loops[0].count(r"icmp eq <64 x i64>")


def test_a_scattered_maximum_branches_on_nan():
    def branches(how):
        plan = plan_of(lambda *args: ow.scatter_reduce(*args, 0, reduce=how), floats(100), indices(N), floats(N))
        return plan.loops[-1].count(r"= phi")

    assert branches("max") > branches("sum")


def test_tables_are_permuted_in_registers_or_loaded_by_rows():
    assert first(np.log, floats(N)).count(r"avx2\.permps")
    assert first(np.log, floats(N), target=AVX512).count(r"avx512\.(permvar|vpermi2var)")
    assert first(np.log, np.empty(N)).count("= getelementptr") <= 24


def test_the_targets_own_instructions_are_used():
    def count(pattern, function, *arguments, target=AVX512):
        return plan_of(function, *arguments, target=target).loops[-1].count(pattern)

    assert count("scalef", np.exp, floats(N))
    assert count("cvtneps2bf16", np.square, np.empty(N, ml_dtypes.bfloat16))
    assert count("fpext", np.square, np.empty(N, np.float16), target=AVX2)
    assert count(r"mask\.compress", ow.scatter_nd_add, floats(100), indices(N, 1), floats(N))
