"""Matrix products and chains of them: their values, their errors, what they skip and what they store."""

import os

import numpy as np
import pytest
import torch
from plans import AVX512, floats, indices, plan_of
from product_programs import check_bits, check_product, check_program
from torch.nn import functional

import opwright as ow

TIMES = 30 if os.environ.get("OPWRIGHT_TEST_FULL") else 1
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("seed", range(40 * TIMES))
@pytest.mark.sampled(3)
def test_a_random_product_is_exact(seed):
    check_product(seed)


@pytest.mark.parametrize("seed", range(14 * TIMES))
@pytest.mark.sampled(3)
def test_a_random_chain_agrees_with_pytorch(seed):
    check_program(seed)


@pytest.mark.parametrize("seed", range(4 * TIMES))
def test_bits_depend_neither_on_threads_nor_on_earlier_sizes(seed):
    check_bits(seed)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mean", [0, 3])
@pytest.mark.parametrize("sides", [(130, 700, 90), (3, 900, 400), (12, 3000, 200), (20, 20_000, 24), (300, 12, 300)])
@pytest.mark.sampled(2)
def test_the_error_is_within_twice_that_of_openblas(sides, mean, dtype):
    m, k, n = sides
    a, b = ((RANDOM.standard_normal(shape) + mean).astype(dtype) for shape in ((m, k), (k, n)))
    exact = a.astype(np.longdouble) @ b.astype(np.longdouble)
    for right in b, np.asfortranarray(b):
        assert np.linalg.norm(ow.matmul(a, right) - exact) <= 2 * np.linalg.norm(a @ right - exact)


@pytest.mark.parametrize("rows", [2, 3, 4])
def test_a_few_rows_share_each_load_of_a_transposed_matrix(rows):
    plan = plan_of(lambda x, w: x @ w.T, floats(rows, 500), floats(300, 500))
    assert (plan.loops[0].kind, plan.loops[0].unrolled, plan.loops[0].extents) == ("reduce", rows, (300, 500))
    x, w = (RANDOM.integers(-9, 9, shape).astype(np.float32) for shape in ((rows, 203), (45, 203)))
    np.testing.assert_array_equal(ow.matmul(x, w.T), x @ w.T)
    np.testing.assert_array_equal(ow.matmul(w, x.T), w @ x.T)


def test_a_transposed_matrix_times_a_few_columns_has_its_rows_on_the_lanes():
    plan = plan_of(lambda x, y: x.T @ y, floats(500, 300), floats(500, 10))
    assert (plan.loops[0].extents[-1], plan.result_strides) == (300, [(10, 1)])


def causal(xp):
    def attention(q, k, v):
        i = np.arange(q.shape[-2])
        scores = np.where(i <= i[:, None], q @ k.mT, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    return attention if xp is np else ow.op(attention)


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(3))
def test_skipping_masked_blocks_changes_no_result(operand, special):
    """A weight of 0 on a value that is not finite gives NaN, though its block is otherwise skipped."""
    given = RANDOM.standard_normal((3, 2, 400, 32)).astype(np.float32)
    given[operand, 1, 350, 5] = special
    with np.errstate(invalid="ignore"):
        expected = causal(np)(*given)
    np.testing.assert_allclose(causal(ow)(*given), expected, atol=1e-4)


def test_a_mask_of_positions_reaches_the_product_that_it_selects_from():
    plan = plan_of(causal(ow), *[floats(2, 3000, 64)] * 3)
    assert [len(loop.reads) for loop in plan.loops if loop.kind == "contract"] == [3, 2]
    assert plan.ops["where_any"] == 1  # which takes no exponentials where a whole vector is masked


def test_arithmetic_on_positions_leaves_the_lanes_to_the_scores():
    def windowed(q, k):
        distance = np.arange(len(q))[:, None] - np.arange(len(k))
        return ow.logsumexp(np.where((distance < 300) & (2 * distance > -300), q @ k.T, -np.inf), axis=1)

    plan = plan_of(windowed, floats(3000, 32), floats(3000, 32))
    assert {loop.lanes for loop in plan.loops if loop.ops["less"]} == {8}


@pytest.mark.parametrize("scale", [1000, 1 << 23, -(1 << 40)])
def test_positions_that_do_not_fit_32_bits_keep_64(scale):
    def masked(x):
        return np.where((np.arange(len(x))[:, None] - np.arange(len(x))) * scale % 7 < 3, x, 0)

    x = RANDOM.standard_normal((1100, 1100))
    np.testing.assert_array_equal(ow.op(masked)(x), masked(x))


@pytest.mark.parametrize("shape", [(50, 1), (1, 60), (3, 1, 1), (3, 50, 1), (3, 1, 60)])
def test_rows_and_columns_that_are_not_selected_add_exactly_zero_to_a_gradient(shape):
    a, b, mask = RANDOM.standard_normal((3, 50, 40)), RANDOM.standard_normal((3, 40, 60)), RANDOM.random(shape) < 0.6
    mask.flat[:2] = False, True
    whole = np.broadcast_to(mask, (3, 50, 60))
    expected = whole @ b.mT, a.mT @ whole
    a[~whole.any(2)], b.mT[~whole.any(1)] = np.nan, np.inf
    found = ow.grad(lambda a, b, mask: ow.where(mask, a @ b, 0).sum(), (0, 1))(a, b, mask)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


LENGTH = 4096


def _scores(q, k):
    return q @ k.transpose(-2, -1) / 8


def _distances():
    return torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)


ATTENTIONS = {
    "plain": lambda q, k, mask: _scores(q, k),
    "causal": lambda q, k, mask: torch.where(_distances() >= 0, _scores(q, k), -torch.inf),
    "tril": lambda q, k, mask: _scores(q, k).masked_fill(torch.ones(LENGTH, LENGTH).tril() == 0, -torch.inf),
    "given mask": lambda q, k, mask: _scores(q, k).masked_fill(mask, -torch.inf),
    "in place": lambda q, k, mask: _scores(q, k).masked_fill_(mask, -torch.inf),
    "padding": lambda q, k, mask: _scores(q, k).masked_fill(mask[:2, None, None], -torch.inf),
    "distance": lambda q, k, mask: _scores(q, k) - 0.01 * _distances().abs(),
    "capped": lambda q, k, mask: 30 * torch.tanh(_scores(q, k) / 30),
}


def _bytes_for_gradients(loss, *given):
    wanted = tuple([i for i, x in enumerate(given) if x.is_floating_point()])
    (line,) = [line for line in ow.explain(ow.grad(loss, wanted), *given).splitlines() if line.startswith("bytes")]
    return sum([int(word) for word in line.split() if word.isdigit()][1:])


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.sampled(2)
def test_the_gradient_of_attention_stores_no_scores(name):
    def loss(q, k, v, mask):
        return (ATTENTIONS[name](q, k, mask).softmax(-1) @ v).square().sum()

    q, mask = torch.empty(2, 3, LENGTH, 64), torch.empty(LENGTH, LENGTH, dtype=torch.bool)
    assert _bytes_for_gradients(loss, q, q, q, mask) < 6 * LENGTH**2 * 4 / 4


LOSSES = {
    "cross_entropy": lambda logits, labels: functional.cross_entropy(logits.view(-1, 50_000), labels.view(-1)),
    "nll_loss": lambda logits, labels: functional.nll_loss(logits.log_softmax(-1).flatten(0, 1), labels.flatten()),
    "gather": lambda logits, labels: (logits.logsumexp(-1) - logits.gather(-1, labels[..., None])[..., 0]).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_of_a_linear_layers_loss_stores_no_logits_and_copies_no_weight(name):
    x, weight, labels = torch.empty(4, 175, 256), torch.empty(50_000, 256), torch.zeros(4, 175, dtype=torch.int64)
    found = _bytes_for_gradients(lambda x, w, y: LOSSES[name](functional.linear(x, w), y), x, weight, labels)
    assert found < weight.nbytes / 3


def test_a_bias_and_an_activation_take_each_tile_of_a_product_while_it_is_in_cache():
    plan = plan_of(
        lambda x, w, b: ow.gelu(x @ w.T + b), floats(4000, 128), floats(512, 128), floats(512), target=AVX512
    )
    assert (plan.kinds, plan.temporary_bytes) == (["contract store"], 0)


def test_the_gradient_of_a_transposed_weight_is_written_as_the_weight_lies():
    plan = plan_of(ow.grad(lambda w, x: ow.sum(ow.tanh(x @ w.T))), floats(300, 200), floats(100, 200))
    assert plan.result_strides == [(200, 1)]
    assert plan.loops[-1].kind == "contract"


def test_one_more_row_stores_no_logits_either():
    def loss(x, w, labels):
        return (ow.logsumexp(x @ w.T, axis=1) - ow.take_along_axis(x @ w.T, labels[:, None], axis=1)[:, 0]).sum()

    plans = [plan_of(loss, floats(rows, 64), floats(20_000, 64), indices(rows)) for rows in (2048, 2049)]
    assert plans[0].kinds == plans[1].kinds
    assert plans[1].temporary_bytes < 1 << 20


def test_an_axis_that_neither_operand_has_goes_with_the_rows():
    def product(x, y):
        return np.broadcast_to(x[:, None], (40, 30)).T @ y

    assert plan_of(product, floats(40), floats(40, 200)).loops[0].extents == (30, 40, 200)
    x, y = (RANDOM.integers(-9, 9, shape).astype(np.float32) for shape in (40, (40, 200)))
    np.testing.assert_array_equal(ow.op(product)(x, y), product(x, y))


def test_a_dozen_filters_go_on_the_lanes():
    assert plan_of(ow.conv, floats(2, 3, 30, 30), floats(12, 3, 3, 3)).loops[0].extents[-1] == 12
