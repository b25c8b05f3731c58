"""PyTorch's random operators inside an op, and the operators that run as PyTorch's own."""

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opwright as ow

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "channel dropout": lambda x: F.dropout1d(x[:, None], 0.3),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint_like": lambda x: torch.randint_like(x, -2, 3),
    "bernoulli": torch.bernoulli,
    "normal": lambda x: torch.normal(x, x * 2),
    "uniform_": lambda x: x.clone().uniform_(-3, 5),
    "exponential_": lambda x: x.clone().exponential_(2),
    "poisson": torch.poisson,
    "two draws": lambda x: torch.rand_like(x) - torch.rand_like(x),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(-1, 1, 1)] * 3, dropout_p=0.3),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_fresh_and_seeded_and_have_eager_modes_distribution(name):
    function, x = DRAWS[name], torch.full((8000,), 0.75)
    ours = ow.op(function)
    torch.manual_seed(0)
    first, second, expected = ours(x), ours(x), function(x)
    torch.manual_seed(0)
    assert torch.equal(ours(x), first) and not torch.equal(first, second)
    assert (first.shape, first.dtype) == (expected.shape, expected.dtype)
    samples = [y.flatten().double().round(decimals=4) for y in (first, expected)]
    assert scipy.stats.ks_2samp(*samples).pvalue > 1e-3


def test_a_checkpointed_op_draws_the_same_mask_again():
    ours, x = ow.op(lambda x: F.dropout(x).square()), torch.ones(200, requires_grad=True)
    y = checkpoint(ours, x, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_each_step_of_a_loop_has_its_own_mask():
    @ow.op
    def thinned(x):
        for _ in range(20):
            x = F.dropout(x, 0.05)
        return x

    torch.manual_seed(0)
    assert (thinned(torch.ones(4000)) > 0).float().mean() == pytest.approx(0.95**20, abs=0.03)


def test_a_scan_and_vmap_never_repeat_a_mask():
    def scanned(x):
        return ow.scan(lambda total, row: (total, F.dropout(row)), x[0], x)[1]

    for function in ow.op(scanned), ow.vmap(F.dropout):
        with pytest.raises(TypeError, match="random numbers"):
            function(torch.ones(30, 100))


def test_an_operator_that_we_lack_is_pytorchs_own_with_its_gradients():
    def function(x):
        return torch.linalg.lu(x.exp())[2].sin()

    torch.manual_seed(0)
    x = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
    ours = ow.op(function)
    assert_close(ours(x), function(x))
    assert torch.autograd.gradgradcheck(ours, x)
    assert "PyTorch's aten.linalg_lu" in ow.explain(ours, x)


def test_the_results_of_such_an_operator_take_their_cotangents_together():
    def function(x):
        return torch.native_group_norm(x, None, None, 1, 4, 3, 2, 0.5)

    x = torch.linspace(-1, 2, 12).square().reshape(1, 4, 3).requires_grad_()
    assert_close(*[torch.autograd.grad(sum(y.sin().sum() for y in f(x)), x) for f in (ow.op(function), function)])
