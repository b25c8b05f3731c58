"""Cases for per-sample gradients: `vmap(grad(loss))` of ordinary models, beside JAX's and torch.func's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright.bench.case import Case, Function, Random, about, drawn, new_seed
from opwright.bench.dialects import DIALECTS
from opwright.bench.interfaces import OURS

_EXAMPLES = (32, 512, 8192)
_MOST_ELEMENTS = 1 << 25  # of all the gradients together


def _logistic_regression(xp: Any) -> Function:
    def loss(weights: Any, bias: Any, x: Any, label: Any) -> Any:
        logit = x @ weights + bias
        return xp.softplus(logit) - label * logit

    return loss


def _robust_regression(xp: Any) -> Function:
    def loss(weights: Any, log_scale: Any, x: Any, target: Any) -> Any:
        """Student's t, with four degrees of freedom."""
        residual = (target - x @ weights) * xp.exp(-log_scale)
        return log_scale + 2.5 * xp.log(1 + residual**2 / 4)

    return loss


def _cross_entropy(xp: Any, logits: Any, label: Any) -> Any:
    return -xp.take_along_axis(xp.log_softmax(logits, axis=0), label[None], axis=0)[0]


def _softmax_regression(xp: Any) -> Function:
    return lambda weights, bias, x, label: _cross_entropy(xp, x @ weights + bias, label)


def _mlp(xp: Any) -> Function:
    def loss(inner: Any, inner_bias: Any, outer: Any, outer_bias: Any, x: Any, label: Any) -> Any:
        return _cross_entropy(xp, xp.tanh(x @ inner + inner_bias) @ outer + outer_bias, label)

    return loss


def _gaussian_mixture(xp: Any) -> Function:
    def loss(logits: Any, means: Any, log_scales: Any, x: Any) -> Any:
        log_densities = (-0.5 * ((x - means) * xp.exp(-log_scales)) ** 2 - log_scales).sum(1)
        return -xp.logsumexp(xp.log_softmax(logits, axis=0) + log_densities, axis=0)

    return loss


class _Model(NamedTuple):
    name: str
    loss: Callable[[Any], Function]  # from a library's functions to the loss of the parameters on one example
    parameters: Sequence[tuple[int, ...]]  # their shapes
    features: int
    classes: int | None = None  # Labels are integers below this, or floats if it is 0. None means no labels.


def _models() -> Iterator[_Model]:
    for d in 16, 256:
        yield _Model(f"logistic regression {d}", _logistic_regression, [(d,), ()], d, 0)
        yield _Model(f"robust regression {d}", _robust_regression, [(d,), ()], d, 0)
    for d, k in (16, 4), (128, 10):
        yield _Model(f"softmax regression {d} x {k}", _softmax_regression, [(d, k), (k,)], d, k)
    for d, h, k in (8, 16, 3), (64, 64, 10):
        yield _Model(f"MLP {d} x {h} x {k}", _mlp, [(d, h), (h,), (h, k), (k,)], d, k)
    for k, d in (4, 3), (32, 20):
        yield _Model(f"Gaussian mixture {k} x {d}", _gaussian_mixture, [(k,), (k, d), (k, d)], d)


def _per_sample(model: _Model, peer: str, library: Any) -> Function:
    wanted = tuple(range(len(model.parameters)))
    axes = (*[None for _ in wanted], *((0,) if model.classes is None else (0, 0)))
    loss = library.op(model.loss(library)) if peer == OURS else model.loss(DIALECTS[peer]())
    transforms = library.func if peer == "torch" else library
    function: Function = transforms.vmap(transforms.grad(loss, wanted), axes)
    return function


def _case(model: _Model, examples: int, seed: int) -> Case:
    def arguments() -> list[Any]:
        random = np.random.default_rng(seed)
        arrays = [drawn(random, shape, "float32", -0.3, 0.3) for shape in model.parameters]
        arrays.append(drawn(random, (examples, model.features), "float32", -1, 1))
        if model.classes is not None:
            labels = random.integers(model.classes or 2, size=examples)
            arrays.append(labels if model.classes else labels.astype(np.float32))
        return arrays

    spellings = {peer: functools.partial(_per_sample, model, peer) for peer in (OURS, "jax", "torch")}
    return Case("per-sample gradients", f"{model.name}, {examples} examples", arguments, spellings)


def cases(random: Random, batches: Sequence[int] = _EXAMPLES) -> Iterator[Case]:
    for model in _models():
        most = _MOST_ELEMENTS // sum(map(math.prod, model.parameters))
        for examples in batches:
            yield _case(model, about(random, min(examples, most)), new_seed(random))
