"""The examples at a small size, and the other recipes, each against an outside implementation."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose

import opwright as ow
from opwright import recipes
from opwright.bench import fused

RANDOM = np.random.default_rng(0)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module


def test_wave_speed(example, tmp_path, capsys):
    example("wave_speed").main(tmp_path / "picture.png", iterations=4)
    assert int(re.search(r"error of the map: (\d+)%", capsys.readouterr().out)[1]) < 70
    assert (tmp_path / "picture.png").stat().st_size


def test_colour_transfer(example, tmp_path):
    example("colour_transfer").main(tmp_path / "picture.jpg", samples=200, shrink=8)
    assert importlib.import_module("PIL.Image").open(tmp_path / "picture.jpg").size == (320, 54)


@pytest.mark.parametrize(
    ("name", "sizes", "report"),
    [
        ("hidden_markov", (18, 6, (8, 40)), "40 states"),
        ("token_log_probabilities", (3,), "agree for torch.bfloat16"),
        ("message_passing", (100, 900, 24), "agree"),
        ("birds_eye_view", (20, 4, 18, 20, 16), "agree"),
    ],
)
def test_examples_pass_their_own_checks(example, capsys, name, sizes, report):
    example(name).main(*sizes)
    assert report in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Best performing initialization did not converge")
def test_gaussian_mixture_em():
    from sklearn.mixture import GaussianMixture

    x = RANDOM.standard_normal((600, 2)) + 4 * RANDOM.integers(0, 2, (600, 2))
    parameters = np.log(np.full(4, 0.25)), x[:4], np.ones((4, 2))
    start = {"weights_init": np.full(4, 0.25), "means_init": x[:4], "precisions_init": np.ones((4, 2))}
    theirs = GaussianMixture(4, covariance_type="diag", reg_covar=0, max_iter=10, tol=0, **start).fit(x)
    for _ in range(10):
        parameters = recipes.mixture_em_step(x, *parameters)
    for found, expected in zip(parameters, (np.log(theirs.weights_), theirs.means_, theirs.covariances_), strict=True):
        assert_allclose(found, expected, rtol=1e-9)
    assert recipes.mixture_log_likelihood(x, *parameters) == pytest.approx(theirs.score(x), rel=1e-12)


def test_a_log_likelihood_in_scipys_minimize():
    from sklearn.linear_model import LogisticRegression

    x = RANDOM.standard_normal((500, 5))
    y = RANDOM.random(500) < scipy.special.expit(x @ np.arange(-2, 3))
    found = scipy.optimize.minimize(ow.value_and_grad(recipes.logistic_loss), np.zeros(5), (x, y), jac=True)
    assert_allclose(found.x, LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-10).fit(x, y).coef_[0], atol=1e-5)


def assert_like_torch(recipe, reference, *arrays, **attributes):
    import torch

    result, pullback = ow.vjp(recipe, *arrays, **attributes)
    tensors = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
    expected, cotangent = reference(torch, *tensors), np.asarray(RANDOM.standard_normal(result.shape))
    expected.backward(torch.tensor(cotangent))
    assert_allclose(result, expected.detach(), rtol=1e-11, atol=1e-13)
    for gradient, tensor in zip(pullback(cotangent), tensors, strict=True):
        assert gradient is None if tensor.grad is None else np.allclose(gradient, tensor.grad, rtol=1e-10, atol=1e-12)


def test_rms_norm():
    x, gain = RANDOM.standard_normal((3, 50, 70)), RANDOM.standard_normal(70)
    assert_like_torch(recipes.rms_norm, lambda torch, x, gain: torch.rms_norm(x, [70], gain, 1e-6), x, gain)


def test_cross_entropy_with_an_ignored_index_and_smoothing():
    def reference(torch, logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels, ignore_index=-100, label_smoothing=0.1)

    logits, labels = RANDOM.standard_normal((60, 90)), RANDOM.integers(0, 90, 60)
    labels[::4] = -100
    assert_like_torch(recipes.cross_entropy, reference, logits, labels)
    expected = ow.value_and_grad(recipes.cross_entropy)(logits, labels)
    logits[::4] = np.nan
    for found, wanted in zip(ow.value_and_grad(recipes.cross_entropy)(logits, labels), expected, strict=True):
        assert_allclose(found, wanted, rtol=0)


def test_segment_softmax():
    def reference(torch, scores, segments):
        result = torch.zeros_like(scores)
        for segment in segments.unique():
            result[segments == segment] = scores[segments == segment].softmax(0)
        return result

    segments = RANDOM.integers(0, 30, 200)
    scores = RANDOM.standard_normal((200, 4)) + 100 * segments[:, None]
    assert_like_torch(recipes.segment_softmax, reference, scores, segments, count=35)


def test_bilinear_sampling_with_zero_padding():
    def reference(torch, image, points):
        grid = (2 * points / torch.tensor([19, 29]) - 1).flip(1)[None, None]
        return torch.nn.functional.grid_sample(image.permute(2, 0, 1)[None], grid, align_corners=True)[0, :, 0].T

    image, points = RANDOM.standard_normal((20, 30, 3)), RANDOM.uniform(-3, 32, (300, 2))
    assert_like_torch(recipes.sample_bilinear, reference, image, points)
    expected = scipy.ndimage.map_coordinates(image[..., 0], points.T, order=1, mode="grid-constant")
    assert_allclose(recipes.sample_bilinear(image, points)[:, 0], expected, atol=1e-13)


@pytest.mark.parametrize("case", [c for c in fused.cases(RANDOM, scale=0.01) if c.gradient], ids=lambda c: c.name)
def test_every_peer_of_the_benchmark_does_the_same_work(case):
    from opwright.bench.peers import PEERS

    arguments = case.arguments()
    results = {}
    for name in ("numpy", "torch"):
        peer = PEERS[name]()
        results[name] = case.spellings[name](peer.library)(*map(peer.array, arguments))
        assert_allclose(results[name], results["numpy"], rtol=1e-3, atol=1e-4)
