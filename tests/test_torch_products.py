"""PyTorch's products, attention and cross-entropy inside an op, against eager mode."""

import math

import pytest
import torch
import torch.nn.functional as F

import opwright as ow
from opwright.dispatch.planner import Planner

attention = F.scaled_dot_product_attention


def tensors(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype) for shape in shapes]


def with_gradients(function, *given):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in given]
    result = function(*leaves)
    (cotangent,) = tensors(result.shape, dtype=result.dtype)
    return result, *torch.autograd.grad(result, [x for x in leaves if x.requires_grad], cotangent)


def assert_like_eager(function, *given, **tolerances):
    found, expected = with_gradients(ow.op(function), *given), with_gradients(function, *given)
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)


PRODUCTS = {
    "linear": (F.linear, (2, 20, 24), (30, 24), (30,)),
    "addmm": (lambda x, a, b: torch.addmm(x, a, b.T, beta=0.5, alpha=2), (30,), (20, 24), (30, 24)),
    "baddbmm": (lambda x, a, b: torch.baddbmm(x, a, b.mT), (20, 1), (2, 20, 24), (2, 30, 24)),
    "bmm": (lambda a, b: torch.bmm(a.mT, b), (2, 24, 20), (2, 24, 30)),
    "tensordot": (lambda a, b: torch.tensordot(a, b, ([0, 2], [2, 0])), (4, 20, 6), (6, 30, 4)),
    "tensordot that broadcasts": (lambda a, b: torch.tensordot(a, b, 2), (3, 1, 4), (5, 4, 2)),
    "inner": (torch.inner, (2, 20, 24), (3, 10, 24)),
    "bilinear": (F.bilinear, (2, 5, 3), (2, 5, 4), (6, 3, 4), (6,)),
    "multi_dot": (lambda *x: torch.linalg.multi_dot(x), (4,), (4, 5), (5, 3), (3,)),
    "cdist": (lambda a, b: torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist"), (2, 20, 24), (30, 24)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product(name):
    function, *shapes = PRODUCTS[name]
    assert_like_eager(function, *tensors(*shapes))


HEADS = (2, 4, 5, 3), (2, 4, 7, 3), (2, 4, 7, 3)
GROUPS = (2, 6, 5, 3), (2, 2, 7, 3), (2, 2, 7, 3)
ATTENTION = {
    "causal": (lambda *x: attention(*x, is_causal=True, scale=0.3), *HEADS),
    "bias": (attention, *HEADS, (4, 1, 7)),
    "matrices": (attention, (5, 3), (7, 3), (7, 4)),
    "groups": (lambda *x: attention(*x, enable_gqa=True), *GROUPS, (6, 5, 7)),
    "unlike groups": (lambda *x: attention(*x, enable_gqa=True), *GROUPS[:2], (2, 3, 7, 3)),
    "no keys": (attention, (2, 5, 3), (2, 0, 3), (2, 0, 3)),
}


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.sampled(2)
def test_attention(name):
    function, *shapes = ATTENTION[name]
    assert_like_eager(function, *tensors(*shapes))


def test_a_row_that_is_all_masked_gives_zeros():
    mask = tensors((5, 7))[0] > 0
    mask[1] = False
    assert_like_eager(attention, *tensors(*HEADS), mask)
    result, of_queries, *_ = with_gradients(ow.op(attention), *tensors(*HEADS), mask)
    assert not result[:, :, 1].any() and not of_queries[:, :, 1].any()


def test_attention_has_the_memory_order_of_eager_mode():
    def merged(*given):
        return attention(*[x.transpose(1, 2) for x in given]).transpose(1, 2).view(2, 5, 12)

    given = tensors(*[(2, 5, 4, 3)] * 3)
    torch.testing.assert_close(ow.op(merged)(*given), merged(*given))


def test_half_scores_do_not_overflow():
    q, k, v = tensors(*HEADS, dtype=torch.float16)
    torch.testing.assert_close(ow.op(attention)(q * 300, k * 300, v), attention(q * 300, k * 300, v))


def test_bad_attention():
    q, k, v = tensors((1, 5, 4, 3), (1, 2, 4, 3), (1, 2, 4, 3))
    with pytest.raises(RuntimeError, match="must divide"):
        ow.op(lambda *x: attention(*x, enable_gqa=True))(q, k, v)


@pytest.mark.parametrize("shape", [(6,), (5, 6), (3, 6, 4)])
@pytest.mark.parametrize(("reduction", "is_weighted", "smoothing"), [("mean", True, 0.2), ("none", False, 0.0)])
def test_cross_entropy(shape, reduction, is_weighted, smoothing):
    x, weight = tensors(shape, (6,))
    labels = (torch.arange(x.numel() // 6) * 5 % 6).view(shape[:1] + shape[2:] if x.ndim > 1 else ())
    options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": 4}
    weight = weight.abs() if is_weighted else None
    assert_like_eager(lambda x, labels: F.cross_entropy(x, labels, weight, **options), x, labels)


def _loss(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight), labels)


def test_linear_and_cross_entropy_to_second_order():
    x, weight = tensors((20, 24), (30, 24))
    labels = torch.arange(20).where(x[:, 0] > -1, -100)

    def penalty(function):
        def of_gradient(x, weight):
            return torch.autograd.grad(function(x, weight, labels), x, create_graph=True)[0].square()

        return with_gradients(of_gradient, x, weight)

    assert_like_eager(_loss, x, weight, labels)
    torch.testing.assert_close(penalty(ow.op(_loss)), penalty(_loss))


def test_a_dominant_class_keeps_its_tiny_loss_and_gradient():
    x = torch.tensor([[70.0, 40, 35, -math.inf]], requires_grad=True)
    loss = ow.op(F.cross_entropy)(x, torch.tensor([0]))
    shares = [math.exp(-30), math.exp(-35), 0]
    assert loss.item() == pytest.approx(sum(shares), 1e-6, 0)
    assert torch.autograd.grad(loss, x)[0][0].tolist() == pytest.approx([-sum(shares), *shares], 1e-6, 0)


@pytest.mark.parametrize("label", [-1, 30])
def test_a_label_out_of_range(label):
    with pytest.raises(IndexError, match=rf"cross_entropy: .*\[3\] is {label}"):
        ow.op(_loss)(*tensors((20, 24), (30, 24)), torch.arange(20).where(torch.arange(20) != 3, label))


@pytest.mark.parametrize("function", [lambda x, i: attention(x, x, x, is_causal=True), F.cross_entropy])
def test_new_lengths_share_a_plan(function, monkeypatch):
    fused, plans, prepare = ow.op(lambda x, i: function(x, i)), [], Planner.prepare
    monkeypatch.setattr(Planner, "prepare", lambda *args: plans.append(args) or prepare(*args))
    for length in range(33, 45):
        given = *tensors((length, 4)), torch.arange(length) % 4
        torch.testing.assert_close(fused(*given), function(*given))
    assert len(plans) < 6
